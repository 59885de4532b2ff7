"""Logistic regression: log(1 + exp(-y z)) for two classes, and softmax for more."""

from typing import NamedTuple

import numpy as np

from mpilin.jit.compile import inline, inline_methods
from mpilin.jit.elementary import exp, log, log1p
from mpilin.problem.family import Family, JointLossSpec, Likelihood
from mpilin.problem.losses.softmax import Softmax, compute_softmax


@inline
def compute_softplus(x: float) -> tuple[float, float, float]:
    """Return log(1 + exp(x)) and its first and second derivatives, without overflow."""
    odds = exp(-abs(x))
    max_probability = 1 / (1 + odds)
    return (
        max(x, 0.0) + log1p(odds),
        max_probability if x > 0 else odds * max_probability,
        odds * max_probability * max_probability,
    )


@inline
def compute_negative_entropy(p: float) -> float:
    """Return p log p + (1 - p) log(1 - p), the convex conjugate of softplus."""
    complement = max(1 - p, 0.0)
    return p * log(abs(p)) + complement * log(complement)


@inline_methods
class Logistic(NamedTuple):
    """The logistic loss: l(y, z) = log(1 + exp(-y z)), for y = -1 or +1."""

    max_curvature: float = 0.25
    curvature_growth: float = 1.0

    def compute_derivatives(self, y: float, z: float) -> tuple[float, float, float]:
        """Return the loss and its derivatives -y p and p (1 - p), where p = sigmoid(-y z)."""
        value, error_probability, curvature = compute_softplus(-y * z)
        return value, -y * error_probability, curvature

    def compute_conjugate(self, y: float, loss_derivative: float) -> float:
        """Return the negative binary entropy of `-y * loss_derivative`."""
        return compute_negative_entropy(-y * loss_derivative)


def _compute_probabilities(margins: np.ndarray, cutpoints: None) -> np.ndarray:
    if margins.ndim == 2:
        return compute_softmax(margins)
    with np.errstate(over="ignore"):
        return (1 / (1 + np.exp([margins, -margins]))).T


FAMILY = Family(
    Logistic(),
    is_classifier=True,
    joint_loss=JointLossSpec(Softmax, min_class_count=3, has_margin_per_class=True),
    compute_probabilities=_compute_probabilities,
    link="logit",
    has_asymptote=True,
    likelihood=Likelihood(),
)
