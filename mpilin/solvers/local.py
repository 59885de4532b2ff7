"""Centring and curvature estimates for the solvers that optimise each rank's rows separately (ADMM and SGD)."""

import numpy as np

from mpilin.problem.objective import Objective, Point


def compute_full_column_means(objective: Objective) -> np.ndarray | None:
    """Return the weighted mean of each column that every row stores, and 0 for other columns. Collective.

    Return None if no column can be centred. The unpenalised parameters absorb the shift, and sparsity is preserved.
    """
    matrix = objective.matrix
    weight = objective.loss.weight
    if not objective.is_centred or matrix.is_ones or not (is_full := matrix.column_lengths == matrix.row_count).any():
        return None
    return np.where(is_full, matrix.transpose_matvec(weight) / matrix.row_comm.allreduce_sum(weight.sum()), 0)


def compute_damped_curvature(point: Point) -> np.ndarray:
    """Return each local row's curvature, shrunk halfway to the global mean. Collective.

    A row with no curvature at `point` may have some after the next step.
    """
    objective = point.objective
    curvature = point.derivatives.curvature
    weight = objective.loss.weight
    if curvature.ndim > 1:
        curvature = 2 * curvature.max(axis=1)
    total_curvature, total_weight = objective.matrix.row_comm.allreduce_sums(curvature.sum(), weight.sum())
    return (curvature + weight * (total_curvature / total_weight or 1.0)) / 2
