"""Batched proximal quasi-Newton: each model keeps an explicit Hessian of its working set along the path.

BFGS corrections keep a Hessian usable over many penalties. It is computed again when a feature outside the working set
becomes active, or when the extra iterations since the last time have cost as much as that would. The Hessian also
corrects the extrapolated start for the features that enter or leave, so a penalty takes two or three passes. Each
model's subproblem is solved on one rank.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from mpilin.linalg import costs
from mpilin.problem.hessian import compute_profiled_hessian, estimate_hessian_seconds
from mpilin.problem.problem import Problem
from mpilin.solvers.batch.evaluation import Evaluation, Parameters, estimate_iteration_seconds, map_models
from mpilin.solvers.batch.prox_newton import BatchProxNewton, ModelState
from mpilin.solvers.method import ProblemSpec
from mpilin.solvers.path_solver import ModelEntry
from mpilin.solvers.proximal.quadratic_model import QuadraticModel
from mpilin.solvers.working_set import WorkingSetRule

MAX_HESSIAN_SIZE = 2048  # entries of w
_MAX_RISK_SET_HESSIAN_SIZE = 512  # it takes a pass for every few columns, instead of one matrix product
_RULE = WorkingSetRule(threshold=0.0, base_size=48, growth=1.5)
_MIN_FULL_FRACTION = 0.75  # of the features; a working set this large takes them all, and is never outgrown
_DAMPING = 1e-9
_MIN_SHARED_ROWS = 200  # per feature
_ITERATIONS_PER_SAVING = 2.5  # a new Hessian saves one in this many of the other iterations
_UNAVOIDABLE_ITERATIONS = 2  # per penalty, even with an exact Hessian
_MAX_STALLED_ITERATIONS = 3  # before the Hessian is computed again


def _count_max_entries(spec: ProblemSpec) -> int:
    """Return the number of entries of w that can be nonzero. A lasso selects at most one feature per row."""
    statistics = spec.statistics
    is_lasso = spec.has_l1 and not spec.has_l2 and "groups" not in spec.requirements
    return spec.output_count * min(
        statistics.feature_count, statistics.row_count if is_lasso else statistics.feature_count
    )


@dataclass
class _Approximation:
    """A model's Hessian, and what it has cost."""

    entry_ids: np.ndarray  # indices into the flattened w of all columns
    response: np.ndarray  # of the unpenalised parameters to w
    quadratic: QuadraticModel | None  # None on the ranks that do not own the model
    remaining_iterations: float  # extra iterations after which a new Hessian would have been cheaper
    secant: tuple[np.ndarray, np.ndarray, bool] | None = None  # the arguments of a pending `update_hessian`


class BatchQuasiNewton(BatchProxNewton):
    """The batched method for any smooth loss, if few enough features are active for an explicit Hessian."""

    max_batch_size = 32
    extrapolation_degree = 2

    def __init__(self, problem: Problem, entries: Sequence[ModelEntry], spec: ProblemSpec, tol: float) -> None:
        super().__init__(problem, entries, spec, tol)
        self._approximations: dict[int, _Approximation] = {}
        self._quadratic_class = QuadraticModel
        if "groups" in spec.requirements:
            from mpilin.solvers.proximal.group_model import GroupQuadraticModel

            self._quadratic_class = GroupQuadraticModel
        self._weight_sums = problem.matrix.row_comm.allreduce_sums(*(entry.weight.sum() for entry in entries))
        # Folds of many dense rows have nearly proportional Hessians. A sparse column's may differ much more.
        self._is_hessian_shared = (
            entries[0].row_folds is not None
            and all(entry.loss_index == 0 for entry in entries)
            and len({objective.unpenalised.size for objective in self.objectives}) == 1
            and problem.matrix.is_dense
            and problem.matrix.row_count >= _MIN_SHARED_ROWS * problem.matrix.feature_count
            and self.models[0].w.size <= MAX_HESSIAN_SIZE
        )

    @classmethod
    def supports_problem(cls, spec: ProblemSpec) -> bool:
        """Return whether the Hessian of the features that can be active fits the size limit."""
        return _count_max_entries(spec) <= (_MAX_RISK_SET_HESSIAN_SIZE if spec.family.is_survival else MAX_HESSIAN_SIZE)

    @classmethod
    def estimate_seconds(cls, spec: ProblemSpec) -> float:
        """Return the time of a few iterations and a share of a Hessian. About half the features are active with l1."""
        statistics = spec.statistics
        size = _count_max_entries(spec) / (2 if spec.has_l1 else 1)
        row_length = size if statistics.is_dense else statistics.entry_count / statistics.row_count * spec.output_count
        hessian_seconds = costs.estimate_gram_seconds(statistics.row_count, row_length, size)
        factor_seconds = size**3 * costs.CHOLESKY_FLOP_SECONDS / 3 if spec.has_l2 else 0
        iteration_seconds = estimate_iteration_seconds(spec) + size**2 * costs.VECTOR_ENTRY_SECONDS / 2
        return (
            factor_seconds
            + spec.cold_start_factor**2 * hessian_seconds / 4
            + spec.cold_start_factor * 4 * iteration_seconds
        )

    @classmethod
    def estimate_model_bytes(cls, spec: ProblemSpec) -> float:
        """Return the bytes of a Hessian and its factor."""
        return (
            2
            * 8
            * min(spec.statistics.feature_count * spec.output_count, 2 * _count_max_entries(spec), MAX_HESSIAN_SIZE)
            ** 2
        )

    def _locate_entries(self, model: ModelState) -> np.ndarray | slice:
        """Return the indices of a model's working set in its flattened w."""
        entry_ids = self._approximations[model.index].entry_ids
        if len(entry_ids) == model.w.size:
            return slice(None)
        if self.columns is None:
            return entry_ids
        feature_ids, outputs = np.divmod(entry_ids, self.spec.output_count)
        return np.searchsorted(self.columns, feature_ids) * self.spec.output_count + outputs

    def _select_new_entries(self, model: ModelState, gradient: np.ndarray) -> np.ndarray | None:
        """Return the working set for a new Hessian, or None if the current one is still adequate."""
        penalty = model.objective.penalty
        approximation = self._approximations.get(model.index)
        is_current = (
            approximation is not None
            and approximation.remaining_iterations > 0
            and model.stalled_count != _MAX_STALLED_ITERATIONS
        )
        if approximation and is_current and len(approximation.entry_ids) == model.w.size:
            return None
        scores = model.objective.matrix.sync_feature_vector(penalty.compute_screening_scores(model.w, gradient)).ravel()
        is_required = scores > penalty.l1
        if is_current and np.count_nonzero(is_required) == np.count_nonzero(is_required[self._locate_entries(model)]):
            return None
        entries = _RULE.select_indices(scores, penalty.l1)
        is_nearly_full = _MIN_FULL_FRACTION * len(scores) <= len(entries) and len(scores) <= MAX_HESSIAN_SIZE
        return np.arange(len(scores)) if is_nearly_full or not (penalty.l1 and len(entries)) else entries

    def _compute_hessian(self, model: ModelState, entries: np.ndarray) -> None:
        """Set the approximation of `model`, or of every model if they share it. Collective."""
        matrix = model.objective.matrix
        output_count = self.spec.output_count
        entry_features, outputs = np.divmod(entries, output_count)
        features, positions = np.unique(entry_features, return_inverse=True)
        if len(features) * output_count > MAX_HESSIAN_SIZE:
            return
        hessian, response = compute_profiled_hessian(model.evaluation.point, features)
        if len(entries) < len(hessian):
            positions = positions * output_count + outputs
            hessian = hessian.take(positions, 0).take(positions, 1)
            response = response[:, positions]
        receivers = self.models if self._is_hessian_shared else [model]
        iteration_seconds = estimate_iteration_seconds(self.spec) + hessian.size * costs.VECTOR_ENTRY_SECONDS / 2
        iteration_count = estimate_hessian_seconds(model.objective, len(features)) / iteration_seconds / len(receivers)
        for receiver in receivers:
            quadratic = None
            if receiver.index % matrix.comm.size == matrix.comm.rank:
                weight_ratio = self._weight_sums[receiver.index] / self._weight_sums[model.index]
                quadratic = self._quadratic_class(weight_ratio * hessian, _DAMPING)
            entry_ids = matrix.feature_ids[entry_features] * output_count + outputs
            self._approximations[receiver.index] = _Approximation(
                entry_ids, response, quadratic, _ITERATIONS_PER_SAVING * iteration_count
            )

    def _update_hessians(self, models: list[ModelState], gradients: list[np.ndarray]) -> None:
        """Compute new Hessians where they are due. A model that has outgrown the size limit is left without one."""
        requests = []
        for model, gradient in zip(models, gradients, strict=True):
            if (entries := self._select_new_entries(model, gradient)) is not None:
                self._approximations.pop(model.index, None)
                requests.append((model, entries))
        self._is_hessian_shared &= all(model.stalled_count < _MAX_STALLED_ITERATIONS for model in models)
        if requests and self._is_hessian_shared:
            self._compute_hessian(requests[0][0], np.arange(models[0].w.size))
        elif requests:
            objective = models[0].objective
            seconds = estimate_hessian_seconds(objective, len(requests[0][1]) // self.spec.output_count)
            work = seconds / costs.SPARSE_ENTRY_SECONDS
            map_models(lambda request: self._compute_hessian(*request), requests, work, objective.matrix.comm.size > 1)

    def _minimise_locally(self, model: ModelState, anchor_w: np.ndarray, anchor_gradient: np.ndarray) -> np.ndarray:
        """Return the minimiser of the approximation that has `anchor_gradient` at `anchor_w`; 0 if it is not owned."""
        approximation = self._approximations.get(model.index)
        if approximation is None or (quadratic := approximation.quadratic) is None:
            return np.zeros(model.w.shape)
        if approximation.secant:
            quadratic.update_hessian(*approximation.secant)
            approximation.secant = None
        entries = self._locate_entries(model)
        w = model.w.flatten()
        gradient = anchor_gradient.ravel()[entries]
        if anchor_w is not model.w:
            gradient = gradient + quadratic.hessian @ (w - anchor_w.ravel())[entries]
        w[entries] = quadratic.minimise_entries(model.objective.penalty, entries, w[entries], gradient)
        return w.reshape(model.w.shape)

    def refine_predictions(
        self, models: list[ModelState], predictions: list[list[np.ndarray]]
    ) -> list[Parameters | None]:
        """Return the minimiser of each model's approximation about the given (w, gradient, unpenalised)."""
        comm = self.problem.matrix.comm
        self._update_hessians(models, [gradient for _, gradient, _ in predictions])
        work = max((len(approximation.entry_ids) ** 2 for approximation in self._approximations.values()), default=0)
        pairs = list(zip(models, predictions, strict=True))
        w = np.array(map_models(lambda pair: self._minimise_locally(pair[0], *pair[1][:2]), pairs, 2 * work))
        is_finite = np.isfinite(comm.allreduce_sum_inplace(w)).reshape(len(w), -1).all(axis=1)
        trials: list[Parameters | None] = [None] * len(models)
        for index, (model, (anchor_w, _, unpenalised)) in enumerate(pairs):
            if (approximation := self._approximations.get(model.index)) and is_finite[index]:
                change = approximation.response @ (w[index] - anchor_w).ravel()[self._locate_entries(model)]
                trials[index] = w[index], comm.broadcast_if_heterogeneous(unpenalised + change)
        return trials

    def minimise_approximations(self, models: list[ModelState]) -> list[Parameters | None]:
        """Return the minimiser of each model's approximation about its current point."""
        return self.refine_predictions(
            models, [[model.w, model.evaluation.loss_gradient, model.evaluation.unpenalised] for model in models]
        )

    def observe_step(self, model: ModelState, trial: Evaluation) -> None:
        """Record the secant pair of the step, and charge the Hessian for an avoidable iteration."""
        approximation = self._approximations[model.index]
        approximation.remaining_iterations -= model.iteration_count > _UNAVOIDABLE_ITERATIONS
        if approximation.quadratic and not model.objective.family.is_quadratic:
            entries = self._locate_entries(model)
            step = (trial.point.w - model.w).ravel()[entries]
            gradient_change = (trial.loss_gradient - model.evaluation.loss_gradient).ravel()[entries]
            # The first step is long, and mainly shows how the curvature of all rows drifts along the path.
            approximation.secant = step, gradient_change, model.iteration_count == 1
