"""Penalty interfaces: a nonsmooth term of strength l1 plus a smooth ridge term of strength l2."""

from abc import ABC, abstractmethod
from copy import copy
from functools import cached_property
from typing import Any, NamedTuple, Protocol, Self

import numpy as np

from mpilin.linalg import vectors
from mpilin.options.training import Options
from mpilin.parallel.communicator import Communicator
from mpilin.problem.face import Face

LASSO, RIDGE, LOWER, UPPER = range(4)  # columns of `Penalty.entry_table`


class EntryPenalty(Protocol):
    """A separable penalty on selected entries of w, for kernels: a NamedTuple decorated with `inline_methods`."""

    @property
    def table(self) -> np.ndarray:
        """One row per entry, whose first two columns are its lasso and ridge weights."""

    def _replace(self, *, table: np.ndarray) -> Self: ...

    def minimize_entry(self, entry_index: int, w: float, gradient: float, curvature: float) -> float:
        """Return the minimiser of the entry's penalty plus a quadratic with `gradient` and `curvature` at `w`."""

    def compute_change(self, entry_index: int, w: float, step: float) -> float:
        """Return the entry's penalty at `w + step` minus that at `w`, without cancellation for a small `step`."""


class PenaltyStructure(NamedTuple):
    """The group and the bounds of each feature. A field is None unless the options require it."""

    groups: np.ndarray | None = None
    lower: np.ndarray | None = None
    upper: np.ndarray | None = None
    comm: Communicator | None = None  # the ranks among which the features are partitioned, if there are several


class Penalty(ABC):
    """The penalty P(w) = l1 N(lasso_scale * w) + l2 / 2 sum_j ridge_scale_j w_j^2, for a subclass's norm N.

    A subclass may also constrain w. It covers one rank's entries of w, and the caller reduces scalar results over
    `Matrix.vector_comm`. Methods are collective only if a group spans ranks. Array arguments have the shape of w.

    Parameters
    ----------
    l1, l2 : float
        The strengths of the nonsmooth term and of the ridge term.
    lasso_scale, ridge_scale : ndarray
        Positive multipliers with the shape of w, which include standardisation and penalty factors.
    """

    lower: Any = -np.inf  # the bounds: numbers, or arrays shaped like w
    upper: Any = np.inf

    def __init__(self, l1: float, l2: float, lasso_scale: np.ndarray, ridge_scale: np.ndarray) -> None:
        self.l1 = float(l1)
        self.l2 = float(l2)
        self.lasso_scale = lasso_scale
        self.ridge_scale = ridge_scale

    @classmethod
    def matches_options(cls, options: Options) -> bool:
        """Return whether `options` select this penalty class. The default accepts any options."""
        return True

    @classmethod
    def from_scales(cls, lasso_scale: np.ndarray, ridge_scale: np.ndarray, structure: PenaltyStructure) -> Self:
        """Build the penalty with l1 = l2 = 0, to be set later by `with_strengths`. Collective over `structure.comm`."""
        return cls(0, 0, lasso_scale, ridge_scale)

    def __bool__(self) -> bool:
        """Return whether the penalty admits a duality gap."""
        return self.l1 > 0 or self.has_finite_conjugate

    @property
    def has_finite_conjugate(self) -> bool:
        """Whether the convex conjugate is finite at every gradient, which a ridge term ensures."""
        return self.l2 > 0

    def _with_attributes(self, **changes: object) -> Self:
        """Return a shallow copy with the attributes in `changes` replaced and the cached properties cleared."""
        penalty = copy(self)
        cached_names = {name for name in vars(self) if isinstance(getattr(type(self), name, None), cached_property)}
        penalty.__dict__ = {name: value for name, value in vars(self).items() if name not in cached_names} | changes
        return penalty

    def with_strengths(self, l1: float, l2: float) -> Self:
        """Return the penalty with the strengths `l1` and `l2`, sharing its scale arrays."""
        return self if (l1, l2) == (self.l1, self.l2) else self._with_attributes(l1=float(l1), l2=float(l2))

    def select_features(self, features: np.ndarray) -> Self:
        """Return the penalty restricted to the indices `features` of w."""
        return self._with_attributes(lasso_scale=self.lasso_scale[features], ridge_scale=self.ridge_scale[features])

    def allgather_features(self, comm: Communicator) -> Self:
        """Return the penalty on the features of all ranks of `comm`, in rank order. Collective."""
        return self._with_attributes(
            lasso_scale=comm.allgatherv(self.lasso_scale), ridge_scale=comm.allgatherv(self.ridge_scale)
        )

    @cached_property
    def lasso(self) -> np.ndarray:
        """The lasso weight of each entry, `l1 * lasso_scale`."""
        return self.l1 * self.lasso_scale

    @cached_property
    def ridge(self) -> np.ndarray:
        """The ridge weight of each entry, `l2 * ridge_scale`."""
        return self.l2 * self.ridge_scale

    def add_gradient(self, gradient: np.ndarray, w: np.ndarray) -> np.ndarray:
        """Add the gradient of the ridge term at `w` to `gradient` in place, and return it."""
        if self.l2:
            vectors.add_product(gradient, self.ridge, w)
        return gradient

    def project_feasible(self, w: np.ndarray) -> np.ndarray:
        """Return the feasible point nearest to `w`, which is `w` itself without bounds."""
        return w

    def find_active_bounds(self, w: np.ndarray, gradient: np.ndarray) -> np.ndarray:
        """Return a mask of the entries of `w` that are at a bound which blocks descent along `-gradient`."""
        return np.zeros(w.shape, bool)

    def project_gradient(self, w: np.ndarray, loss_gradient: np.ndarray) -> np.ndarray:
        """Return `loss_gradient` with 0 in the entries that `find_active_bounds` marks."""
        return loss_gradient

    def compute_conjugate(self, gradient: np.ndarray, scale: float) -> float:
        """Return the convex conjugate of the penalty without its ridge term, at `scale * gradient`.

        The caller must choose `scale` so that the scaled result of `project_gradient` has a dual norm of at most l1.
        """
        return 0.0

    def list_gap_terms(self, comm: Communicator, w: np.ndarray, loss_gradient: np.ndarray) -> list[tuple[float, float]]:
        """Return the multiples of the dual variables that are worth trying, each with the penalty's Fenchel gap there.

        `loss_gradient` is X.T times the dual variables. Unlike the other methods, this one reduces over `comm`.
        """
        terms = []
        if self.has_finite_conjugate:
            terms.append((1.0, comm.allreduce_sum(self.compute_fenchel_gap(w, loss_gradient))))
        if self.l1:  # scale the dual variables down until the conjugate is finite
            dual_norm = comm.allreduce_max(self.compute_dual_norm(self.project_gradient(w, loss_gradient)))
            scale = self.l1 / max(dual_norm, self.l1)
            gap = (
                self.compute_value(w)
                + scale * vectors.dot(w, loss_gradient)
                + self.compute_conjugate(loss_gradient, -scale)
            )
            terms.append((scale, comm.allreduce_sum(gap)))
        return terms

    def compute_screening_scores(self, w: np.ndarray, loss_gradient: np.ndarray) -> np.ndarray:
        """Return, for each entry, the l1 below which it becomes nonzero; infinity if it already is."""
        return np.where(w != 0, np.inf, np.abs(self.project_gradient(w, loss_gradient)) / self.lasso_scale)

    def find_breakpoints(self, w: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the nearest nonsmooth point or bound at or below each entry of `w`, and that at or above it."""
        zero_breakpoint = 0.0 if self.l1 else np.inf
        return np.where(w >= 0, 0.0 - zero_breakpoint, -np.inf), np.where(w <= 0, zero_breakpoint, np.inf)

    @cached_property
    def entry_table(self) -> np.ndarray:
        """One row per entry of the flattened w: its lasso and ridge weights, and its lower and upper bounds."""
        table = np.empty((self.lasso.size, 4))
        table[:, LASSO] = self.lasso.ravel()
        table[:, RIDGE] = self.ridge.ravel()
        table[:, LOWER], table[:, UPPER] = map(np.ravel, (self.lower, self.upper))
        return table

    def make_face(self, w: np.ndarray) -> Face:
        """Return the face that contains `w`: the region in which the penalty is smooth."""
        return Face(w, *self.find_breakpoints(w))

    def clip_to_face(self, w: np.ndarray, new_w: np.ndarray) -> np.ndarray:
        """Return `new_w`, with the entries that would leave the face of `w` set to its boundary."""
        face = self.make_face(w)
        return face.apply_step(face.mask * (new_w - w), 1.0)

    @abstractmethod
    def compute_value(self, w: np.ndarray) -> float:
        """Return P(w) over this rank's entries."""

    @abstractmethod
    def compute_change(self, w: np.ndarray, step: np.ndarray) -> float:
        """Return P(w + step) - P(w), without cancellation for a small `step`."""

    @abstractmethod
    def prox(self, w: np.ndarray, gradient: np.ndarray, curvature: np.ndarray) -> np.ndarray:
        """Return the minimiser of the penalty plus a separable quadratic model of the loss.

        Parameters
        ----------
        w : ndarray
            The point about which the model is expanded.
        gradient, curvature : ndarray
            The model's first derivatives and Hessian diagonal at `w`, excluding the ridge term.

        Returns
        -------
        ndarray
            The v that minimises P(v) + gradient . (v - w) + sum_j curvature_j (v_j - w_j)^2 / 2.
        """

    @abstractmethod
    def compute_fenchel_gap(self, w: np.ndarray, loss_gradient: np.ndarray) -> float:
        """Return P(w) + P*(-loss_gradient) + loss_gradient . w, where P* is the convex conjugate.

        It requires `has_finite_conjugate`.
        """

    @abstractmethod
    def compute_dual_norm(self, loss_gradient: np.ndarray) -> float:
        """Return the smallest l1 at which w = 0 is optimal for `loss_gradient`, ignoring any bounds."""

    @abstractmethod
    def project_subdifferential(self, w: np.ndarray, loss_gradient: np.ndarray) -> np.ndarray:
        """Return the gradient nearest to `loss_gradient` among the loss gradients for which `w` is optimal."""

    @abstractmethod
    def make_entry_penalty(self, entry_indices: np.ndarray) -> EntryPenalty:
        """Return the kernel form of the penalty for `entry_indices`, which index the flattened w."""
