"""Model families: the description of each `--model` choice that the rest of the package uses."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, Protocol

import numpy as np

from mpilin.data.labels import Labels
from mpilin.parallel import threads
from mpilin.parallel.communicator import Communicator
from mpilin.problem.loss import Loss, MarginLoss, PointwiseLoss


class Likelihood(NamedTuple):
    """The likelihood of a family whose loss is half the deviance at dispersion 1."""

    # Each row's saturated log-likelihood, from its label, the dispersion and the family's parameters.
    compute_saturated: Callable[..., np.ndarray] = lambda y, dispersion: np.zeros(len(y))
    estimates_dispersion: bool = False


class JointLossSpec(NamedTuple):
    """The description of a loss over all classes jointly, which replaces one-vs-rest losses."""

    # Arguments: class indices, row weights and the total weight of each class.
    make_loss: Callable[[np.ndarray, np.ndarray, np.ndarray], Loss]
    min_class_count: int
    has_margin_per_class: bool


class NonsmoothLoss(Protocol):
    """The operations that solvers need from a pointwise loss that has no second derivative."""

    def solve_dual_coordinate(self, y: float, margin: float, loss_derivative: float, hessian_diagonal: float) -> float:
        """Return the new dual variable after one step of dual coordinate descent. Kernels call it.

        It is the subgradient s of the loss at `margin - hessian_diagonal * (s - loss_derivative)`.
        """

    def make_moreau_envelope(self, smoothing: float) -> PointwiseLoss:
        """Return the Moreau envelope of the loss: a smooth approximation with curvature at most `1 / smoothing`."""


def _encode_signs(y: np.ndarray, positive_class: int) -> np.ndarray:
    return threads.map_rows(lambda labels: 2.0 * (labels == positive_class) - 1, y, cost=2)


@dataclass(frozen=True)
class Family:
    """The loss, link function, label domain and capabilities of one `--model` choice.

    Each model's module in `mpilin.problem.losses` defines one as `FAMILY`. No method is collective.

    Attributes
    ----------
    pointwise_loss : PointwiseLoss or None
        The loss of one row, for regression or two classes. None if the family has only a joint or coupled loss.
    is_classifier : bool
        Whether the labels are classes.
    joint_loss : JointLossSpec or None
        The loss over all classes. Without one, more than two classes are fitted one-vs-rest.
    is_ordinal : bool
        Whether the classes are ordered, with cutpoints between them instead of an intercept.
    compute_probabilities : callable or None
        `(margins, cutpoints)` to class probabilities of shape (rows, classes).
    link : {"identity", "log", "logit"}
        The function that maps the mean to the margin.
    min_label : float
        The lower limit of a label.
    is_min_exclusive : bool
        Whether a label must be strictly greater than `min_label`.
    nonsmooth_loss : NonsmoothLoss or None
        The operations for dual solvers, if the loss is not differentiable.
    is_quadratic : bool
        Whether the loss is quadratic in the margin.
    has_asymptote : bool
        Whether the loss can decrease without reaching a minimum, so that an unpenalised fit may have no optimum.
    likelihood : Likelihood or None
        The likelihood, if the loss is half a deviance.
    options : tuple of str
        The names of the options that set the `pointwise_loss` fields of the same names.
    estimate_parameters : callable or None
        `(comm, loss, margins)` to estimates, by name, of the parameters that the options do not set. Collective.
    make_coupled_loss : callable or None
        `(comm, labels, weight)` to a loss over risk sets. Collective.
    compute_constant : callable or None
        `(family, y, weight)` to this rank's part of a constant that is added to the reported objective.
    extra_metrics : callable or None
        `(family, comm, labels, margins)` to additional metrics by name. Collective.
    """

    pointwise_loss: PointwiseLoss | None
    is_classifier: bool = False
    joint_loss: JointLossSpec | None = None
    is_ordinal: bool = False
    compute_probabilities: Callable[[np.ndarray, Any], np.ndarray] | None = None
    link: str = "identity"
    min_label: float = -np.inf
    is_min_exclusive: bool = False
    nonsmooth_loss: NonsmoothLoss | None = None
    is_quadratic: bool = False
    has_asymptote: bool = False
    likelihood: Likelihood | None = None
    options: tuple[str, ...] = ()
    estimate_parameters: Callable[..., dict[str, float]] | None = None
    make_coupled_loss: Callable[[Communicator, Labels, np.ndarray], Loss] | None = None
    compute_constant: Callable[..., float] | None = None
    extra_metrics: Callable[..., dict[str, float]] | None = None

    @property
    def is_survival(self) -> bool:
        """Whether the labels are times compared within risk sets, so a common shift of all margins has no effect."""
        return self.make_coupled_loss is not None

    @property
    def metrics(self) -> Callable[[Communicator, Labels, Any], dict[str, float]] | None:
        """`extra_metrics` bound to this family, as a function of `(comm, labels, margins)`, or None."""
        return self.extra_metrics and partial(self.extra_metrics, self)

    @property
    def is_smooth(self) -> bool:
        """Whether the loss is differentiable in the margin."""
        return self.nonsmooth_loss is None

    @property
    def default_l2(self) -> float:
        """The l2 strength when no penalty is given: 1 for a classifier, 0 for a regression."""
        return float(self.is_classifier)

    def compute_mean(self, margins: np.ndarray) -> np.ndarray:
        """Return a regression's predicted mean: the inverse link function of `margins`."""
        return np.exp(margins) if self.link == "log" else margins

    def get_parameters(self) -> dict[str, float]:
        """Return the current value of each loss parameter that `options` names."""
        return {name: getattr(self.pointwise_loss, name) for name in self.options}

    def with_parameters(self, values: Mapping[str, Any]) -> "Family":
        """Return the family with each loss parameter replaced by its entry in `values`, unless absent or None."""
        parameters = {name: float(values[name]) for name in self.options if values.get(name) is not None}
        if not parameters:
            return self
        likelihood = self.likelihood
        if likelihood:
            likelihood = likelihood._replace(compute_saturated=partial(likelihood.compute_saturated, **parameters))
        pointwise_loss = self.pointwise_loss._replace(**parameters)  # type: ignore[union-attr]
        return replace(self, pointwise_loss=pointwise_loss, likelihood=likelihood)

    def list_estimated_parameters(self, values: Mapping[str, Any]) -> list[str]:
        """Return the names of the loss parameters that `values` does not set and that the family can estimate."""
        return [name for name in self.options if self.estimate_parameters and values.get(name) is None]

    def get_joint_loss(self, class_count: int) -> JointLossSpec | None:
        """Return `joint_loss` if it applies to `class_count` classes, otherwise None."""
        return self.joint_loss if self.joint_loss and class_count >= self.joint_loss.min_class_count else None

    def count_outputs(self, class_count: int) -> int:
        """Return the number of margins per row in one loss: `class_count` for softmax, otherwise 1."""
        joint_loss = self.get_joint_loss(class_count)
        return class_count if joint_loss and joint_loss.has_margin_per_class else 1

    def count_losses(self, class_count: int) -> int:
        """Return the number of separately fitted losses: `class_count` for one-vs-rest, otherwise 1."""
        return class_count if class_count > 2 and not self.get_joint_loss(class_count) else 1

    def build_margin_losses(
        self, y: np.ndarray, weight: np.ndarray, class_count: int, loss_index: int | None = None
    ) -> list[Loss]:
        """Return one loss for a regression or two classes (class 1 is positive), or else one-vs-rest losses."""
        assert self.pointwise_loss is not None
        if not self.is_classifier:
            return [MarginLoss(self.pointwise_loss, y, weight)]
        positive_classes = [1] if class_count == 2 else range(class_count) if loss_index is None else [loss_index]
        return [
            MarginLoss(self.pointwise_loss, _encode_signs(y, positive_class), weight)
            for positive_class in positive_classes
        ]
