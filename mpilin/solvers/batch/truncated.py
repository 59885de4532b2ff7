"""Batched truncated Newton steps for a ridge penalty: conjugate gradients per model, with shared products with X."""

from functools import cached_property

import numpy as np

from mpilin.linalg import costs
from mpilin.linalg.model_products import multiply_models, multiply_models_transposed
from mpilin.solvers.batch.evaluation import Parameters, estimate_iteration_seconds
from mpilin.solvers.batch.prox_newton import BatchProxNewton, ModelState
from mpilin.solvers.method import ProblemSpec

# A model that exceeds these limits needs its own preconditioner.
_MAX_NEWTON_STEPS = 25
_MAX_CG_ITERATIONS = 60
_FORCING_TERM = 0.1
_TYPICAL_CG_ITERATIONS = 8
_TINY = np.finfo(float).tiny


def _compute_dots(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return each model's dot product, as models x 1."""
    return np.einsum("mj,mj->m", first, second)[:, None]


class BatchTruncatedNewton(BatchProxNewton):
    """The batched method for a pointwise loss with a ridge penalty, with a diagonal preconditioner."""

    max_batch_size = 256
    max_iterations = _MAX_NEWTON_STEPS

    @classmethod
    def supports_problem(cls, spec: ProblemSpec) -> bool:
        """Return whether `spec` has no l1, and a pointwise loss with at most an intercept."""
        return not spec.has_l1 and spec.is_pointwise_elastic_net

    @classmethod
    def estimate_seconds(cls, spec: ProblemSpec) -> float:
        """Return the time of a few Newton steps and their conjugate gradient iterations."""
        statistics = spec.statistics
        read_seconds = costs.estimate_read_seconds(statistics.entry_count, statistics.is_dense) / 2
        vector_seconds = (statistics.row_count + 4 * statistics.feature_count) * costs.VECTOR_ENTRY_SECONDS
        step_seconds = estimate_iteration_seconds(spec) + _TYPICAL_CG_ITERATIONS * (read_seconds + vector_seconds)
        return (2 + spec.cold_start_factor) * step_seconds

    @cached_property
    def _column_variances(self) -> np.ndarray:
        """Each column's weighted mean square, about its mean if there is a free intercept. Collective."""
        matrix = self.problem.matrix
        weight = np.sum([entry.weight for entry in self.entries], axis=0)
        _, means, squares = matrix.compute_moments(weight, weight) / matrix.row_comm.allreduce_sum(weight.sum())
        return np.maximum(squares - means**2, 0) if self.problem.has_free_intercept else squares

    def minimise_approximations(self, models: list[ModelState]) -> list[Parameters | None]:
        """Run conjugate gradients on each model's Newton system, with the intercept eliminated. Collective."""
        matrix = self.problem.matrix
        curvature = np.array([model.evaluation.point.derivatives.curvature for model in models])
        ridge = np.array([model.objective.penalty.ridge for model in models])
        w = np.array([model.w for model in models])
        curvature_sum = np.maximum(matrix.row_comm.allreduce_sum_inplace(curvature.sum(axis=1, keepdims=True)), _TINY)
        centre = np.zeros(w.shape)
        if self.problem.has_free_intercept:
            centre = multiply_models_transposed(matrix, curvature) / curvature_sum
        inverse_diagonal = 1 / (curvature_sum * self._column_variances + ridge)
        residual = -(np.array([model.evaluation.loss_gradient for model in models]) + ridge * w)
        step = np.zeros(w.shape)
        direction = matrix.comm.broadcast_if_heterogeneous(inverse_diagonal * residual)
        rho = initial_rho = _compute_dots(residual, direction)
        for _ in range(_MAX_CG_ITERATIONS):
            if not (is_active := matrix.comm.broadcast_if_heterogeneous(rho > _FORCING_TERM**2 * initial_rho)).any():
                break
            margins = multiply_models(matrix, direction)
            margins -= _compute_dots(centre, direction)
            margins *= curvature
            product = multiply_models_transposed(matrix, margins) + ridge * direction
            step_length = np.where(is_active, rho / np.maximum(_compute_dots(direction, product), _TINY), 0)
            step += step_length * direction
            residual -= step_length * product
            previous_rho = rho
            rho = _compute_dots(residual, preconditioned := inverse_diagonal * residual)
            direction = preconditioned + np.where(is_active, rho / previous_rho, 0) * direction
            matrix.comm.broadcast_if_heterogeneous(direction)
        step = matrix.comm.broadcast_if_heterogeneous(np.nan_to_num(step))
        intercept_steps = matrix.comm.broadcast_if_heterogeneous(-_compute_dots(centre, step)[:, 0])
        return [
            (model.w + step[index], model.evaluation.unpenalised + intercept_steps[index])
            for index, model in enumerate(models)
        ]
