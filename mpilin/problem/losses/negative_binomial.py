"""Negative binomial regression with a log link, for counts whose variance is mean + dispersion * mean^2."""

import math
from functools import cache
from typing import NamedTuple

import numpy as np
import scipy

from mpilin.data.labels import Labels
from mpilin.jit.compile import inline_methods
from mpilin.jit.elementary import exp, log
from mpilin.parallel.communicator import Communicator
from mpilin.problem.family import Family, Likelihood
from mpilin.problem.loss import MarginLoss

_MIN_DISPERSION = 1e-10
_MAX_DISPERSION = 1e6
_MIN_ASYMPTOTIC_SHAPE = 1e3  # above this the digamma difference cancels, and its asymptotic series is accurate
_INITIAL_BRACKET_WIDTH = 0.05  # in log dispersion, starting from the previous estimate


@inline_methods
class NegativeBinomial(NamedTuple):
    """Half the negative binomial deviance: l(y, z) = y log(y / mean) - (y + r) log((y + r) / (mean + r)).

    Here mean = exp(z), and the shape is r = 1 / `dispersion`.
    """

    dispersion: float = 1.0
    max_curvature: float = np.inf
    curvature_growth: float = 1.0

    def compute_derivatives(self, y: float, z: float) -> tuple[float, float, float]:
        """Return the loss and its derivatives r (mean - y) / (mean + r) and r mean (y + r) / (mean + r)^2."""
        shape = 1 / self.dispersion
        mean = exp(z)
        abs_log_ratio = math.log1p(abs(mean - y) / (shape + min(mean, y)))
        value = y * (log(abs(y)) - z) + (y + shape) * (abs_log_ratio if mean > y else -abs_log_ratio)
        probability = shape / (mean + shape)
        return value, probability * (mean - y), probability * (y + shape) * (mean / (mean + shape))

    def compute_conjugate(self, y: float, loss_derivative: float) -> float:
        """Return (y + u) log(y + u) - y log y + (r - u) log(1 - u / r), for u = `loss_derivative`."""
        count = abs(y + loss_derivative)
        scaled_derivative = loss_derivative * self.dispersion
        shape_term = (
            (1 - scaled_derivative) * math.log1p(-scaled_derivative) / self.dispersion if scaled_derivative < 1 else 0.0
        )
        return count * log(count) - y * log(abs(y)) + shape_term


def _compute_saturated(y: np.ndarray, scale: float, dispersion: float = 1.0) -> np.ndarray:
    shape = 1 / dispersion
    log_binomial = -scipy.special.betaln(y + 1, shape) - np.log(y + shape)
    return log_binomial - shape * np.log1p(y / shape) + scipy.special.xlogy(y, y / (y + shape))


def _compute_digamma_remainders(y: np.ndarray, shape: float) -> np.ndarray:
    """Return the terms of the log-likelihood's derivative with respect to `shape` that do not depend on the mean."""
    total = shape + y
    if shape < _MIN_ASYMPTOTIC_SHAPE:
        return scipy.special.digamma(total) - scipy.special.digamma(shape) - np.log1p(y / shape)
    return y / (2 * shape * total) * (1 + (shape + total) / (6 * shape * total))


def _estimate_dispersion(comm: Communicator, loss: MarginLoss, margins: np.ndarray) -> dict[str, float]:
    """Return the maximum likelihood dispersion at `margins`, bracketing outward from that of `loss`. Collective."""
    has_weight = loss.weight > 0
    y = loss.y[has_weight]
    weight = loss.weight[has_weight]
    mean = np.exp(margins[has_weight])
    residuals = y - mean
    distinct_y, distinct_indices = np.unique(y, return_inverse=True)  # counts have few values, and digamma is slow
    distinct_weight = np.bincount(distinct_indices, weight)

    @cache  # brentq evaluates the ends of the bracket again
    def compute_likelihood_derivative(log_dispersion: float) -> float:
        shape = math.exp(-log_dispersion)
        relative_residuals = residuals / (shape + mean)
        shape_derivative = weight @ (np.log1p(relative_residuals) - relative_residuals)
        shape_derivative += distinct_weight @ _compute_digamma_remainders(distinct_y, shape)
        return -comm.allreduce_sum(shape_derivative) * shape * (1 + shape)

    bracket_start, width = math.log(loss.pointwise_loss.dispersion), _INITIAL_BRACKET_WIDTH  # type: ignore[attr-defined]
    sign = math.copysign(1, compute_likelihood_derivative(bracket_start))
    limit = _MAX_DISPERSION if sign > 0 else _MIN_DISPERSION
    while (max_width := sign * (math.log(limit) - bracket_start)) > 1e-9:
        bracket_end = bracket_start + sign * min(width, max_width)
        if sign * compute_likelihood_derivative(bracket_end) <= 0:
            return {
                "dispersion": comm.broadcast_if_heterogeneous(
                    math.exp(
                        scipy.optimize.brentq(compute_likelihood_derivative, bracket_start, bracket_end, xtol=1e-11)
                    )
                )
            }
        bracket_start = bracket_end
        width = 4 * width
    return {"dispersion": limit}


def _compute_constant(family: Family, y: np.ndarray, weight: np.ndarray) -> float:
    """Return the constant that turns the loss into the full negative log-likelihood.

    That is what is reported, because deviances at different dispersions are not comparable.
    """
    assert family.likelihood is not None
    return -float(weight @ family.likelihood.compute_saturated(y, 1.0))


def _compute_metrics(family: Family, comm: Communicator, labels: Labels, margins: np.ndarray) -> dict[str, float]:
    y = labels.values
    weight = labels.weight
    assert family.pointwise_loss is not None
    loss = MarginLoss(family.pointwise_loss, y, weight).compute_derivatives(margins).value + _compute_constant(
        family, y, weight
    )
    residuals = np.where(weight > 0, y - np.exp(margins), 0)
    loss, squared_error, total_weight = comm.allreduce_sums(loss, weight @ residuals**2, weight.sum())
    return {"rmse": math.sqrt(squared_error / total_weight), "loss": loss / total_weight}


FAMILY = Family(
    NegativeBinomial(),
    link="log",
    min_label=0,
    has_asymptote=True,
    likelihood=Likelihood(_compute_saturated),
    options=("dispersion",),
    estimate_parameters=_estimate_dispersion,
    compute_constant=_compute_constant,
    extra_metrics=_compute_metrics,
)
