"""The choice of covariance estimator for a fit, and its table of Wald tests."""

import math
from collections.abc import Callable

import h5py
import numpy as np
import scipy

from mpilin.data.labels import Labels
from mpilin.errors import InputError
from mpilin.linalg.lapack import load_scipy_linalg
from mpilin.logger import log
from mpilin.options.training import Options
from mpilin.parallel.communicator import Communicator
from mpilin.problem.family import Family
from mpilin.problem.loss import NO_PARAMETERS, MarginLoss

# Of the scaled information matrix. Below it, rounding error dominates the standard errors.
_MIN_RECIPROCAL_CONDITION = 1e-15
_OVERDISPERSION_THRESHOLD = 1.1  # Pearson dispersion at which model-based Poisson errors are 5% too small
# Critical value of the overdispersion test: a false positive once in several hundred fits.
_OVERDISPERSION_Z_SCORE = 3
_INTEGER_TOLERANCE = 1e-6  # relative, for a count that was stored as a rate
_TINY = np.finfo(float).tiny
_CHUNK_ROWS = 1 << 15  # so that a chunk fits in the CPU cache


def compute_inverse_root(information: np.ndarray) -> np.ndarray:
    """Return R such that `R @ R.T` is the inverse of `information`, which is overwritten."""
    if not len(information):
        return information
    scale = np.sqrt(np.maximum(information.diagonal(), _TINY))
    information /= scale
    information /= scale[:, None]
    norm = load_scipy_linalg().lapack.dlange("1", information.T)
    upper, lapack_info = load_scipy_linalg().lapack.dpotrf(information.T, overwrite_a=True)
    if lapack_info or not load_scipy_linalg().lapack.dpocon(upper, norm)[0] > _MIN_RECIPROCAL_CONDITION:
        raise InputError("no standard errors exist: the columns are collinear on the rows that affect the fit")
    return load_scipy_linalg().lapack.dtrtri(upper, overwrite_c=True)[0] / scale[:, None]


def compute_unscaled_errors(root_rows: np.ndarray, sandwich_middle: np.ndarray | None) -> np.ndarray:
    """Return the standard errors, before the variance factor, for `root_rows`: linear combinations of rows of R.

    R is from `compute_inverse_root`. `sandwich_middle` is `R.T @ score_products @ R`, or None for model-based errors.
    """
    right_factor = root_rows if sandwich_middle is None else root_rows @ sandwich_middle
    return np.sqrt(np.maximum(np.einsum("...i,...i", root_rows, right_factor), 0))


def compute_expected_curvature(family: Family, margins: np.ndarray, weight: np.ndarray) -> np.ndarray:
    """Return a regression's per-row curvature with each label at its mean: the Fisher information, as in R."""
    assert family.pointwise_loss is not None
    return (
        MarginLoss(family.pointwise_loss, family.compute_mean(np.where(weight > 0, margins, 0)), weight)
        .compute_derivatives(margins)
        .curvature
    )


class WaldTest:
    """A builder of the Wald table. `covariance_type` is model, robust or clustered. Every method is collective."""

    def __init__(
        self,
        comm: Communicator,
        family: Family,
        options: Options,
        labels: Labels,
        margins: np.ndarray,
        parameter_count: int,
    ) -> None:
        assert family.likelihood is not None
        self._comm = comm
        self._family = family
        self._likelihood = family.likelihood
        self._parameter_count = parameter_count
        row_selector = slice(None) if labels.weight.all() else labels.weight > 0
        self._y = labels.values[row_selector]
        self._weight = labels.weight[row_selector]
        self._observation_counts = labels.count_observations()[row_selector]
        self._weight_type = labels.weight_type
        self._observation_count, total_weight = comm.allreduce_sums(self._observation_counts.sum(), self._weight.sum())
        # Sampling weights are normalised to mean 1, so that no statistic depends on their scale.
        self._weight_scale = self._observation_count / total_weight if labels.weight_type == "sampling" else 1.0
        self._deviance_shift = 0.0
        if labels.event is not None:  # in a partial likelihood, the scale is also inside each event's logarithm
            self._deviance_shift = 2 * comm.allreduce_sum(labels.weight @ labels.event) * math.log(self._weight_scale)
        self._dispersion = math.nan
        is_robust = options.robust or labels.weight_type == "sampling"
        self.covariance_type = "clustered" if options.cluster else "robust" if is_robust else "model"
        self._estimated_option_count = len(family.list_estimated_parameters(vars(options)))
        is_poisson = options.model == "poisson"
        if self._likelihood.estimates_dispersion or options.cluster:
            self._check_row_count()
        if (self._likelihood.estimates_dispersion or is_poisson) and self._observation_count > parameter_count:
            self._dispersion = (
                self._weight_scale
                * self._compute_pearson_statistic(margins[row_selector])
                / (self._observation_count - parameter_count)
            )
        if (
            is_poisson
            and self.covariance_type == "model"
            and (violation := self._describe_poisson_violation(margins[row_selector]))
        ):
            log.warning(f"{violation}, so model-based standard errors are invalid; using robust ones (HC0)")
            self.covariance_type = "robust"

    def _check_row_count(self) -> None:
        if self._observation_count <= self._parameter_count:
            reason = ": a frequency weight of k is k copies of a row" if self._weight_type == "frequency" else ""
            raise InputError(
                f"--standard-errors needs more than {self._parameter_count:,} rows to estimate the variance, and these "
                f"count as {self._observation_count:g}{reason}"
            )

    def _sum_over_chunks(self, sum_chunk: Callable[..., float], *extra_vectors: np.ndarray) -> float:
        """Sum `sum_chunk(y, weight, *extra_vectors)` over all ranks, in row chunks to avoid large temporaries."""
        chunks = (slice(start, start + _CHUNK_ROWS) for start in range(0, len(self._y), _CHUNK_ROWS))
        return self._comm.allreduce_sum(
            sum(sum_chunk(*(vector[rows] for vector in (self._y, self._weight, *extra_vectors))) for rows in chunks)
        )

    def _compute_pearson_statistic(self, margins: np.ndarray) -> float:
        def sum_chunk(y: np.ndarray, weight: np.ndarray, margins: np.ndarray) -> float:
            loss_derivative = (
                self._family.build_margin_losses(y, weight, 0)[0]
                .compute_derivatives(margins, NO_PARAMETERS)
                .loss_derivative
            )
            return float(
                loss_derivative
                @ (loss_derivative / np.maximum(compute_expected_curvature(self._family, margins, weight), _TINY))
            )

        return self._sum_over_chunks(sum_chunk, margins)

    def _describe_poisson_violation(self, margins: np.ndarray) -> str:
        """Return why the labels are not Poisson distributed (non-integer or overdispersed), or an empty string.

        The score test uses (y - mean)^2 / mean - y / mean, which has variance 2 however small the mean is.
        """
        y = self._y
        weight = self._weight
        comm = self._comm
        has_fractions = [
            (np.abs(values - np.round(values)) > _INTEGER_TOLERANCE * np.maximum(values, 1)).any()
            for values in (y, y * weight)
        ]
        if all(comm.allreduce_sums(*has_fractions)):
            return "the labels are not counts"
        pearson = self._dispersion * (self._observation_count - self._parameter_count)
        is_positive = y > 0
        ratio_sum = comm.allreduce_sum(
            self._observation_counts[is_positive] @ (y[is_positive] / np.exp(margins[is_positive]))
        )
        excess = pearson + self._parameter_count - ratio_sum
        if self._dispersion > _OVERDISPERSION_THRESHOLD and excess > _OVERDISPERSION_Z_SCORE * math.sqrt(
            2 * self._observation_count
        ):
            return f"the counts are overdispersed, with {self._dispersion:.3g} times Poisson's variance"
        return ""

    def _compute_variance_factor(self, cluster_count: int, nested_parameter_count: int) -> float:
        """Return the factor on the variances: a small-sample correction, the dispersion, or 1."""
        observation_count = self._observation_count
        degrees_of_freedom = self._observation_count - self._parameter_count
        if self.covariance_type == "clustered":
            return (
                cluster_count
                / (cluster_count - 1)
                * (observation_count - 1)
                / (degrees_of_freedom + nested_parameter_count)
            )
        if self.covariance_type == "robust":
            return observation_count / degrees_of_freedom if self._family.is_quadratic else 1.0
        return self._dispersion if self._likelihood.estimates_dispersion else 1.0

    def _compute_aic(self, deviance: float) -> float:
        dispersion = deviance / self._observation_count if self._likelihood.estimates_dispersion else 1.0
        if dispersion <= 0:
            return -math.inf

        def sum_saturated(y: np.ndarray, weight: np.ndarray) -> float:
            if self._weight_type == "precision" and self._likelihood.estimates_dispersion:
                return self._likelihood.compute_saturated(y, dispersion / weight).sum()
            return self._weight_scale * weight @ self._likelihood.compute_saturated(y, dispersion)

        saturated_log_likelihood = self._sum_over_chunks(sum_saturated)
        return (
            deviance / dispersion
            - 2 * saturated_log_likelihood
            + 2 * (self._parameter_count + self._estimated_option_count)
        )

    def build_table(
        self,
        names: list[str],
        estimates: np.ndarray,
        errors: np.ndarray,
        deviance: float,
        cluster_count: int = 0,
        nested_parameter_count: int = 0,
    ) -> dict[str, np.ndarray]:
        """Return the model file's group `inference`, given `errors` from `compute_unscaled_errors`.

        `nested_parameter_count` is the number of absorbed parameters that are nested within the clusters.
        """
        deviance = self._weight_scale * (deviance + self._deviance_shift)
        errors = errors * math.sqrt(self._compute_variance_factor(cluster_count, nested_parameter_count))
        degrees_of_freedom = math.inf
        if self._likelihood.estimates_dispersion:
            degrees_of_freedom = cluster_count - 1 if cluster_count else self._observation_count - self._parameter_count
        statistic = estimates / errors
        half_width = scipy.special.stdtrit(degrees_of_freedom, 0.975) * errors
        terms = np.array([name.encode() for name in names], np.bytes_)
        fit_statistics = {
            "deviance": deviance,
            "aic": self._compute_aic(deviance),
            "degrees_of_freedom": float(degrees_of_freedom),
        }
        fit_statistics |= {
            "rows": self._observation_count,
            "dispersion": self._dispersion,
            "clusters": cluster_count or math.nan,
        }
        return {
            "term": terms.astype(h5py.string_dtype("utf-8", terms.itemsize)),
            "estimate": estimates,
            "error": errors,
            "statistic": statistic,
            "p_value": 2 * scipy.special.stdtr(degrees_of_freedom, -np.abs(statistic)),
            "low": estimates - half_width,
            "high": estimates + half_width,
            "kind": np.array(self.covariance_type, np.bytes_),
            **{name: np.array(value) for name, value in fit_statistics.items() if not math.isnan(value)},
        }
