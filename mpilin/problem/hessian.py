"""Dense Hessians of the loss over a few columns, replicated on every rank. Every function is collective."""

import math

import numpy as np

from mpilin.jit.random import generate_uniforms
from mpilin.linalg import costs
from mpilin.linalg.products import sum_partials
from mpilin.linalg.submatrix import Submatrix
from mpilin.parallel import threads
from mpilin.problem.coupled_hessian import compute_coupled_hessian
from mpilin.problem.loss import LossDerivatives
from mpilin.problem.objective import Objective, Point
from mpilin.problem.unpenalised import compute_pseudo_inverse

_RISK_SET_COST = 6  # per row and column of a Hessian that couples rows, in units of VECTOR_ENTRY_SECONDS


def estimate_hessian_seconds(objective: Objective, feature_count: int) -> float:
    """Estimate the time on one core to compute and factorise the exact Hessian of `feature_count` features."""
    matrix = objective.matrix
    size = feature_count * objective.loss.output_count
    row_length = min(matrix.entry_count / max(matrix.row_count, 1), size) if objective.has_diagonal_curvature else size
    coupling_seconds = (
        objective.loss.couples_rows * matrix.row_count * size * _RISK_SET_COST * costs.VECTOR_ENTRY_SECONDS
    )
    return costs.estimate_gram_seconds(matrix.row_count, row_length, size) + coupling_seconds


def compute_sampled_hessian(
    objective: Objective,
    curvature: np.ndarray,
    feature_indices: np.ndarray | None,
    sample_size: float = math.inf,
    seed: int = 0,
) -> np.ndarray:
    """Return `X.T @ diag(curvature) @ X` over `feature_indices`, with X centred if `objective.is_centred`.

    It is estimated from about `sample_size` rows, drawn with probability proportional to `curvature`.
    """
    matrix = objective.matrix
    threshold = 0.0
    curvature = matrix.sync_row_vector(curvature)
    if sample_size < matrix.row_count:
        # Rows whose curvature reaches the threshold are always sampled.
        threshold = matrix.row_comm.allreduce_sum(curvature.sum()) / sample_size
    is_sampled = curvature > (
        threshold and threshold * generate_uniforms(matrix.first_row, matrix.local_row_count, seed)
    )
    submatrix = matrix.extract_submatrix(feature_indices, np.flatnonzero(is_sampled))
    weight = np.maximum(curvature, threshold)
    return submatrix.compute_gram(
        weight, submatrix.compute_means(weight) if objective.is_centred else None, use_float32=threshold > 0
    )


def compute_joint_hessian(
    objective: Objective, derivatives: LossDerivatives, design: np.ndarray, submatrix: Submatrix, centre: np.ndarray
) -> np.ndarray:
    """Return the Hessian in the coefficients of `design`, of `submatrix` minus `centre`, and auxiliary parameters.

    The parameters are in that order, and the outputs of one column are adjacent.
    """
    loss = objective.loss
    if loss.couples_rows:
        return compute_coupled_hessian(loss, derivatives, design, submatrix, centre, objective.matrix.column_comm)
    parameter_count = (design.shape[1] + submatrix.column_count) * loss.output_count + len(loss.initial_auxiliary)

    def compute_partial(first: int, last: int) -> np.ndarray:
        hessian = np.zeros((parameter_count, parameter_count))
        for rows, entries in submatrix.iterate_dense_chunks(first, last):
            hessian += loss.compute_hessian(derivatives, rows, np.column_stack([design[rows], entries - centre]))
        return hessian

    return submatrix.comm.allreduce_sum_inplace(
        sum_partials(threads.map_even_ranges(len(submatrix.rows), compute_partial, cost=parameter_count))
    )


def compute_profiled_hessian(point: Point, feature_indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the Hessian over every rank's `feature_indices`, with the unpenalised parameters profiled out.

    The second result is the derivative of those parameters' optimum in w, as parameters x entries.
    """
    objective = point.objective
    unpenalised = objective.unpenalised
    output_count = objective.loss.output_count
    curvature = objective.matrix.sync_row_vector(point.row_curvature)
    rows = np.flatnonzero(curvature > 0 if objective.has_diagonal_curvature else objective.loss.weight)
    submatrix = objective.matrix.extract_submatrix(feature_indices, rows)
    centre = submatrix.compute_means(curvature) if objective.is_centred else np.zeros(submatrix.column_count)
    if objective.has_diagonal_curvature:
        return submatrix.compute_gram(curvature, centre), -centre[None][: unpenalised.size]
    hessian = compute_joint_hessian(objective, point.derivatives, unpenalised.design, submatrix, centre)
    start = unpenalised.design.shape[1] * output_count
    w_entries = slice(start, start + submatrix.column_count * output_count)
    unpenalised_indices = np.r_[:start, w_entries.stop : len(hessian)]
    cross_block = hessian[unpenalised_indices, w_entries]
    response = -compute_pseudo_inverse(hessian[np.ix_(unpenalised_indices, unpenalised_indices)]) @ cross_block
    hessian = hessian[w_entries, w_entries] + cross_block.T @ response
    shift_steps = np.transpose([unpenalised.compute_shift_step(shift) for shift in np.eye(output_count)])
    response -= (centre[:, None] * shift_steps[:, None, :]).reshape(response.shape)
    return objective.matrix.comm.broadcast_if_heterogeneous(hessian), response


def compute_exact_hessian(point: Point, feature_indices: np.ndarray) -> np.ndarray:
    """Return the first result of `compute_profiled_hessian`."""
    return compute_profiled_hessian(point, feature_indices)[0]
