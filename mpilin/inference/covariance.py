"""Standard errors of an unpenalised fit, from the inverse information matrix or a sandwich estimator.

Both use centred columns and scaling to a unit diagonal, so that neither units nor large means reduce the precision.
"""

import math
from itertools import pairwise
from typing import Any, cast

import numpy as np

from mpilin import registry
from mpilin.data.labels import Labels
from mpilin.data.shard import Shard
from mpilin.errors import InputError
from mpilin.inference import sandwich
from mpilin.inference.wald import WaldTest, compute_expected_curvature, compute_inverse_root, compute_unscaled_errors
from mpilin.linalg.reshape import to_dense_array
from mpilin.model.linear import LinearModel
from mpilin.parallel.communicator import Communicator
from mpilin.problem.coupled_hessian import iterate_column_batches
from mpilin.problem.hessian import compute_joint_hessian
from mpilin.problem.loss import MarginLoss
from mpilin.problem.objective import Point
from mpilin.problem.problem import Problem
from mpilin.solvers.method import MemoryEstimate, ProblemSpec

INFERENCE_TOL = 1e-12  # for every solver, because the estimates are reported to many digits
NOT_CONVERGED_WARNING = "no standard errors were computed, because the fit did not converge to the optimum"
# Peak number of terms x terms matrices: per rank, and additionally per thread.
_MATRIX_COPIES = 3
_MATRIX_COPIES_PER_THREAD = 5
_INTERCEPT_NAME = "(intercept)"


def estimate_bytes_per_entry(spec: ProblemSpec) -> float:
    """Return the peak bytes per rank for each entry of the terms x terms matrix, over all its copies."""
    return 8 * (_MATRIX_COPIES + _MATRIX_COPIES_PER_THREAD * spec.thread_count)


def add_inference_memory(spec: ProblemSpec, estimate: MemoryEstimate) -> MemoryEstimate:
    """Return a fit's `estimate` with standard errors, whose matrices are allocated after the solver's are freed."""
    options = spec.options
    statistics = spec.statistics
    term_count = (statistics.feature_count + 1) * spec.output_count
    matrix_bytes = estimate_bytes_per_entry(spec) * term_count**2
    if options.cluster:
        matrix_bytes += sandwich.estimate_cluster_bytes(statistics.row_count, term_count)
    has_score_residuals = spec.family.is_survival and (options.robust or options.cluster or options.weight)
    estimate = estimate._replace(other_bytes=max(estimate.other_bytes, matrix_bytes))
    return estimate.add(row_vectors=term_count if has_score_residuals else 0)


def check_problem(spec: ProblemSpec) -> None:
    """Raise `InputError` if the model has no likelihood, or its dense Hessian does not fit in memory."""
    if spec.family.likelihood is None:
        alternatives = ", ".join(name for name in registry.LOSSES if registry.get_family(name).likelihood)
        model = spec.options.model
        raise InputError(f"--standard-errors needs a likelihood, which {model} lacks; these have one: {alternatives}")
    if spec.statistics.feature_count * spec.output_count > (
        max_coefficient_count := math.isqrt(int(spec.memory_bytes / estimate_bytes_per_entry(spec)))
    ):
        size_description = f"{spec.statistics.feature_count:,} features" + (
            f" x {spec.output_count} classes" if spec.output_count > 1 else ""
        )
        raise InputError(
            f"--standard-errors inverts a dense Hessian, and the memory per rank allows "
            f"at most {max_coefficient_count:,} coefficients, not {size_description}. "
            "Run fewer ranks and threads per node, or --absorb the large categories"
        )


def encode_shard_clusters(comm: Communicator, shard: Shard, labels: Labels) -> np.ndarray | None:
    """Return the global cluster id of each shard row, or None without clusters. Collective."""
    return None if shard.cluster is None else sandwich.encode_clusters(comm, shard.cluster, labels.weight)


class _CovarianceDesign:
    """The terms of the covariance matrix: intercept, centred identified columns, and cutpoints.

    The constructor and the public methods are collective.
    """

    def __init__(self, problem: Problem, point: Point, is_dropped: np.ndarray) -> None:
        self._problem = problem
        self._point = point
        self._loss = point.objective.loss
        matrix = problem.matrix
        local_indices = np.flatnonzero(np.isin(matrix.feature_ids, np.flatnonzero(~is_dropped)))
        self._feature_count = len(is_dropped)
        self._used_features = matrix.vector_comm.allgatherv(matrix.feature_ids[local_indices])
        self._columns = matrix.extract_submatrix(local_indices, np.flatnonzero(self._loss.weight))
        self._has_intercept = problem.options.intercept != "none"
        cutpoint_count = len(self._loss.initial_auxiliary)
        self._is_estimated = np.ones((1 + len(self._used_features), self._loss.output_count), bool)
        self._is_estimated[0] = self._has_intercept and not (cutpoint_count or self._loss.couples_rows)
        self._is_estimated[:, 0] &= not self._loss.is_shift_invariant
        self._term_count = self._is_estimated.size + cutpoint_count
        self._estimated_indices = np.flatnonzero(np.append(self._is_estimated, np.ones(cutpoint_count, bool)))
        self.parameter_count = len(self._estimated_indices)
        self._centre = (
            self._columns.compute_means(point.row_curvature)
            if self._has_intercept
            else np.zeros(len(self._used_features))
        )

    def _compute_gram(self, weight: np.ndarray) -> np.ndarray:
        """Return the weighted Gram matrix of the intercept and centred columns, without densifying sparse rows."""
        gram = np.pad(self._columns.compute_gram(weight, self._centre), (1, 0))
        gram[0, 0] = self._problem.matrix.row_comm.allreduce_sum(weight.sum())
        gram[0, 1:] = gram[1:, 0] = gram[0, 0] * (self._columns.compute_means(weight) - self._centre)
        return gram

    def compute_information(self, use_expected: bool) -> np.ndarray:
        """Return the information matrix: expected for a regression if `use_expected`, and otherwise observed.

        A sandwich estimator uses the observed one, which is valid even if the mean is misspecified.
        """
        point = self._point
        family = self._problem.family
        if not isinstance(self._loss, MarginLoss):
            ones = np.ones((self._problem.matrix.local_row_count, 1))
            return compute_joint_hessian(point.objective, point.derivatives, ones, self._columns, self._centre)
        if use_expected and not family.is_classifier:
            return self._compute_gram(compute_expected_curvature(family, point.margins, self._loss.weight))
        return self._compute_gram(point.derivatives.curvature)

    def _compute_scores(self, row_indices: np.ndarray) -> np.ndarray:
        """Return the rows x terms scores at `row_indices`, which index this rank's rows of the submatrix."""
        columns = self._columns
        derivatives = self._point.derivatives
        rows = columns.rows[row_indices]
        entries = to_dense_array(columns.block, columns.block_rows[row_indices], columns.block_columns)
        design = np.column_stack([np.ones(len(rows)), entries - self._centre])
        scores = (design[:, :, None] * derivatives.loss_derivative[rows].reshape(len(rows), 1, -1)).reshape(
            len(rows), -1
        )
        return (
            np.hstack([scores, self._loss.compute_auxiliary_gradients(derivatives, rows)])
            if len(self._loss.initial_auxiliary)
            else scores
        )

    def _compute_score_residuals(self) -> np.ndarray:
        """Return the Cox score residuals of all local rows at once, because each depends on the other rows."""
        batches = iterate_column_batches(
            np.ones((len(self._loss.weight), 1)), self._columns, self._centre, self._problem.matrix.column_comm
        )
        residuals = np.empty((len(self._columns.rows), self._term_count))
        start = 0
        for batch in batches:
            stop = start + batch.shape[1]
            residuals[:, start:stop] = cast(Any, self._loss).compute_score_residuals(self._point.derivatives, batch)[
                self._columns.rows
            ]
            start = stop
        return residuals

    def compute_score_products(self, clusters: np.ndarray | None) -> tuple[np.ndarray, int]:
        """Return the sum of the scores' outer products, and the cluster count (0 if `clusters` is None)."""
        comm = self._columns.comm
        rows = self._columns.rows
        observation_counts = self._problem.labels.count_observations()
        compute_scores = (
            self._compute_score_residuals().__getitem__ if self._loss.couples_rows else self._compute_scores
        )
        if clusters is not None:
            return sandwich.sum_cluster_products(comm, compute_scores, clusters[rows], self._term_count)
        if isinstance(self._loss, MarginLoss):
            return self._compute_gram(
                self._point.derivatives.loss_derivative**2 / np.where(observation_counts > 0, observation_counts, 1)
            ), 0
        return sandwich.sum_row_products(comm, compute_scores, observation_counts[rows], self._term_count), 0

    def compute_unscaled_errors(self, score_products: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
        """Return the errors of [intercept, features] x outputs and of the cutpoints, before the variance factor.

        Terms that are not estimated get NaN: dropped columns, an absent intercept, and softmax's baseline class.
        """
        is_estimated = self._is_estimated
        problem = self._problem
        information = self.compute_information(use_expected=score_products is None)[
            np.ix_(self._estimated_indices, self._estimated_indices)
        ]
        root = np.zeros((self._term_count, self.parameter_count))
        with problem.matrix.comm.synchronize_errors():
            root[self._estimated_indices] = compute_inverse_root(information)
        del information
        sandwich_middle = None if score_products is None else root.T @ score_products @ root
        column_root = root[: is_estimated.size].reshape(*is_estimated.shape, self.parameter_count)
        cutpoint_root = root[is_estimated.size :]
        shifts = 0 if problem.shifts is None else problem.shifts[self._used_features]
        # Centring shifted every margin; undo that in the intercept and the cutpoints.
        centring_correction = np.tensordot(self._centre + shifts, column_root[1:], 1)
        column_root[0] -= centring_correction
        coefficient_errors = compute_unscaled_errors(root[: is_estimated.size], sandwich_middle).reshape(
            is_estimated.shape
        )
        errors = np.full((1 + self._feature_count, self._loss.output_count), np.nan)
        errors[np.append(0, 1 + self._used_features)] = np.where(is_estimated, coefficient_errors, np.nan)
        return errors, compute_unscaled_errors(cutpoint_root + centring_correction[0], sandwich_middle)


def _collect_terms(
    problem: Problem,
    point: Point,
    model: LinearModel,
    is_dropped: np.ndarray,
    errors: np.ndarray,
    auxiliary_errors: np.ndarray,
) -> tuple[list[str], np.ndarray, np.ndarray]:
    """Return the names, estimates and standard errors of the reported terms."""
    first_term_index = int(
        problem.options.intercept == "none" or model.cutpoints is not None or problem.family.is_survival
    )
    names = [
        _INTERCEPT_NAME,
        *(model.features.get_name(feature_index) for feature_index in range(model.features.count)),
    ][first_term_index:]
    estimates = np.column_stack([model.intercept, np.where(is_dropped, np.nan, model.coef)])[:, first_term_index:]
    errors = errors.T[:, first_term_index:]
    classes = [] if model.classes is None else model.classes.tolist()
    if point.objective.loss.is_shift_invariant:
        names = [f"{label}: {name}" for label in classes[1:] for name in names]
        estimates = estimates[1:]
        errors = errors[1:]
    cutpoint_errors = point.objective.loss.to_cutpoints(auxiliary_errors)
    if model.cutpoints is not None and cutpoint_errors is not None:
        names += [f"{lower_class}|{upper_class}" for lower_class, upper_class in pairwise(classes)]
        estimates = np.append(estimates, model.cutpoints)
        errors = np.append(errors, np.where(np.isfinite(cutpoint_errors), cutpoint_errors, np.nan))
    return names, estimates.ravel(), errors.ravel()


def compute_inference(
    problem: Problem, point: Point, model: LinearModel, is_dropped: np.ndarray, clusters: np.ndarray | None = None
) -> dict[str, np.ndarray]:
    """Return the model file's group `inference`. `clusters` comes from `encode_shard_clusters`. Collective."""
    matrix = problem.matrix
    design = _CovarianceDesign(problem, point, is_dropped)
    wald = WaldTest(
        matrix.row_comm, problem.family, problem.options, problem.labels, point.margins, design.parameter_count
    )
    score_products = None
    cluster_count = 0
    if wald.covariance_type != "model":
        score_products, cluster_count = design.compute_score_products(
            None if clusters is None else matrix.from_shard(clusters)
        )
    terms = _collect_terms(problem, point, model, is_dropped, *design.compute_unscaled_errors(score_products))
    return wald.build_table(
        *terms,
        2 * (point.loss_value - matrix.row_comm.allreduce_sum(point.objective.loss.constant_shift)),
        cluster_count,
    )
