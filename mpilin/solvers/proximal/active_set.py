"""Active-set proximal Newton, for any penalty that implements `make_face` and any loss with Hessian-vector products.

A step copies the active and nearly active columns and solves the problem on them, so all of X is read only to check
optimality of the other columns.
"""

import math
from dataclasses import replace

import numpy as np

from mpilin.linalg import costs
from mpilin.linalg.matrix import Layout
from mpilin.problem.coupled_hessian import count_batch_vectors
from mpilin.problem.duality import DualPoint, compute_gap_divisor
from mpilin.problem.objective import Point
from mpilin.solvers.method import MemoryEstimate, ProblemSpec
from mpilin.solvers.proximal.face_descent import FaceDescent
from mpilin.solvers.proximal.newton_method import ModelStep, ProximalNewtonSolver
from mpilin.solvers.working_set import WorkingSetRule

_WORKING_SET_RULE = WorkingSetRule(threshold=0.97, base_size=256, growth=2)
_MAX_COPY_FRACTION = 0.5  # of X; a larger copy saves too little time
_MAX_NEWTON_STEPS = 8  # per working set, before the other features are checked again
_MAX_HESSIAN_SIZE = 2048  # entries of w in an explicit Hessian
_INITIAL_PASS_ESTIMATE = 20  # assumed passes per Newton step, until one has been measured
_FACTORIZATIONS_PER_STEP = 3  # estimate; each change of face needs a new factorisation
_RISK_SET_COST = 30  # per row and column of a Hessian that couples rows, in units of VECTOR_ENTRY_SECONDS
# Row vectors that a Cox fit allocates, and additional ones for computing its concordance.
_RISK_SET_VECTORS = 42
_CONCORDANCE_VECTORS = 36
_INNER_TOL_FACTOR = 0.5
_MAX_FORCING_TERM = 0.1
_MIN_FORCING_TERM = 1e-5


def _get_local_slice(point: Point) -> slice:
    """Return this rank's range in the concatenation of every rank's w. Collective."""
    start = sum(point.vector_comm.allgather_counts(len(point.w))[: point.vector_comm.rank])
    return slice(start, start + len(point.w))


class ActiveSetNewton(ProximalNewtonSolver):
    """The `active-set` solver: proximal Newton on a working set, supporting groups, bounds and the Cox loss."""

    capabilities = frozenset({"groups", "bounds", "risk sets"})
    unpenalised_tol = 1e-12
    predicts_gradient = True
    _last_pass_count = _INITIAL_PASS_ESTIMATE  # of the last Newton step without an explicit Hessian
    _gap_ratio = math.inf  # of the point at which the next model is built

    @classmethod
    def supports_problem(cls, spec: ProblemSpec) -> bool:
        """Return whether the loss is smooth and the stopping rule is `--stop gap`."""
        return spec.family.is_smooth and spec.options.stop == "gap"

    @classmethod
    def is_fastest(cls, spec: ProblemSpec) -> bool:
        """Return whether `spec` has groups, bounds or risk sets, which no other solver supports."""
        return bool(spec.requirements)

    @classmethod
    def choose_split(cls, spec: ProblemSpec) -> str:
        """Return "rows": with a column split, every rank evaluates the loss on all rows."""
        return "rows"

    @classmethod
    def choose_layout(cls, spec: ProblemSpec, split: str) -> Layout:
        """Return a layout that keeps all columns, and replicates feature vectors if `split` is "rows"."""
        return Layout(split, is_column_major=split == "columns")

    @classmethod
    def estimate_memory(cls, spec: ProblemSpec, layout: Layout) -> MemoryEstimate:
        """Return the peak memory, including the working set's copy of X, its Hessian and any Cox vectors."""
        hessian_size = min(spec.statistics.feature_count * spec.output_count, _MAX_HESSIAN_SIZE)
        row_vectors = 20
        if spec.family.is_survival:
            local_row_count = spec.statistics.row_count / (spec.rank_count if layout.split == "rows" else 1)
            batch_vectors = count_batch_vectors(local_row_count, spec.statistics.feature_count)
            row_vectors = _RISK_SET_VECTORS + max(batch_vectors, _CONCORDANCE_VECTORS)
        return MemoryEstimate(row_vectors, 26, 1 + _MAX_COPY_FRACTION, 8 * 4 * hessian_size**2)

    def get_fallback(self) -> None:
        """Return None: no other solver supports groups, bounds or risk sets."""
        return None

    def _select_working_set(self) -> np.ndarray | None:
        """Return the feature indices of the working set, or None for all features.

        The features of a group share one screening score, so a threshold selects all or none of them.
        """
        point = self.point
        matrix = self.objective.matrix
        if not (matrix.supports_subsetting or matrix.is_column_major):
            return None
        screening_scores = self.objective.compute_screening_scores(
            point.w, self.prediction[1] if self.prediction else point.loss_gradient
        )
        comm = matrix.vector_comm
        is_selected = np.zeros(len(scores := comm.allgatherv(screening_scores)), bool)
        is_selected[_WORKING_SET_RULE.select_indices(scores, self.objective.penalty.l1)] = True
        features = np.flatnonzero(is_selected[_get_local_slice(point)])
        entry_count = comm.allreduce_sum(matrix.column_lengths[features].sum())
        return features if 0 < entry_count <= _MAX_COPY_FRACTION * matrix.entry_count else None

    def _restrict_point(self, features: np.ndarray) -> Point:
        point = self.point
        objective = replace(
            self.objective.restrict_features(features), cached_value_at_zero=self.objective.value_at_zero
        )
        gradient = point.loss_gradient[features]
        return replace(point, objective=objective, w=point.w[features], cached_gradient=gradient, cached_moments=None)

    def _should_form_hessian(self, point: Point) -> bool:
        matrix = point.objective.matrix
        size = point.vector_comm.allreduce_sum(point.w.size)
        row_length = matrix.entry_count / max(matrix.row_count, 1) if point.objective.has_diagonal_curvature else size
        row_seconds = min(size**2 * costs.BLAS_FLOP_SECONDS, row_length**2 * costs.SPARSE_ENTRY_SECONDS)
        if point.objective.loss.couples_rows:
            row_seconds += size * _RISK_SET_COST * costs.VECTOR_ENTRY_SECONDS
        hessian_seconds = (
            matrix.row_count * row_seconds / matrix.comm.size
            + _FACTORIZATIONS_PER_STEP * size**3 * costs.CHOLESKY_FLOP_SECONDS
        )
        read_seconds = costs.estimate_read_seconds(
            matrix.entry_count, matrix.is_dense, point.objective.loss.output_count
        )
        return size <= _MAX_HESSIAN_SIZE and hessian_seconds <= self._last_pass_count * (
            read_seconds / matrix.comm.size + costs.PASS_OVERHEAD_SECONDS
        )

    def _compute_gap_ratio(self, point: Point) -> float:
        """Return the duality gap divided by the inner tolerance, or infinity if either is unavailable."""
        if not (self.objective.penalty and self.tol and (dual := DualPoint.from_point(point))):
            return math.inf
        point.compute_column_moments()  # needed by the next step; computes the gradient in the same pass
        return dual.compute_gap(point) / (_INNER_TOL_FACTOR * self.tol * compute_gap_divisor(point))

    def minimise_model(self, point: Point) -> ModelStep | None:
        """Minimise the model at `point` by `FaceDescent`; return None if it does not decrease. Collective."""
        use_explicit_hessian = self._should_form_hessian(point)
        model = FaceDescent.from_point(point, use_explicit_hessian)
        relative_violation = (
            0.0
            if point.objective.family.is_quadratic
            else model.compute_violation() / math.sqrt(compute_gap_divisor(point))
        )
        model.minimise_model(
            _MIN_FORCING_TERM
            if use_explicit_hessian
            else float(
                np.clip(max(relative_violation, 1 / max(self._gap_ratio, 1)), _MIN_FORCING_TERM, _MAX_FORCING_TERM)
            )
        )
        self.diagnostics["cg"] += model.pass_count
        w = model.w
        decrease = model.decrease
        if use_explicit_hessian:  # each rank has solved for all of w
            broadcast = point.objective.matrix.comm.broadcast_if_heterogeneous
            decrease = broadcast(decrease)
            w = broadcast(w)[_get_local_slice(point)]
        else:
            self._last_pass_count = model.pass_count
        return ModelStep(point.make_direction(w - point.w), -decrease, w) if decrease > 0 else None

    def step(self) -> bool:
        """Select a working set and take proximal Newton steps on it; return False if none succeeds. Collective."""
        full_point = self.point
        features = self._select_working_set()
        point = start_point = full_point if features is None else self._restrict_point(features)
        has_prediction = self.prediction is not None
        point = self.apply_prediction(point, slice(None) if features is None else features)
        self.diagnostics = {"working_set": int(point.vector_comm.allreduce_sum(len(point.w))), "cg": 0}
        for _ in range(1 if features is None or not self.objective.penalty else _MAX_NEWTON_STEPS):
            self._gap_ratio = self._compute_gap_ratio(point)
            if (self._gap_ratio <= 1 and point is not start_point) or not (step := self.take_newton_step(point)):
                break
            point = step[0]
        if point is start_point:
            # The predicted working set may have omitted active features, so retry without the prediction.
            return has_prediction and self.step()
        if features is not None:
            w = full_point.objective.expand_features(point.w, features)
            point = full_point.objective.evaluate_point(w, point.unpenalised, point.objective.compute_margins(point.w))
        self.point = point
        return True
