"""The problems of --absorb: the data in the shard's row order, and a panel for the full data, a fold or a resample.

Each model needs its own panel, because its rows determine which levels are singletons or have only zeros.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple, cast

import numpy as np

from mpilin.data.labels import Labels
from mpilin.data.shard import Shard
from mpilin.fit.absorbed.effects import FixedEffects
from mpilin.fit.linear.identification import compute_elimination_order, compute_pivots
from mpilin.linalg.cholesky import Cholesky
from mpilin.linalg.matrix import Layout, Matrix
from mpilin.linalg.reshape import take_major
from mpilin.model.absorbed import AbsorbedEffects
from mpilin.options import rules
from mpilin.options.training import Options
from mpilin.parallel.communicator import Communicator
from mpilin.problem.absorbed.design import AbsorbedDesign
from mpilin.problem.absorbed.parameters import EffectParameters
from mpilin.problem.coefficients import Coefficients
from mpilin.problem.objective import Objective, Point
from mpilin.problem.penalty import Penalty
from mpilin.problem.problem import Problem, build_penalty_structure

# Residual fraction of a column's sum of squares, below which it is absorbed. Its square root is about the rounding
# error of float32.
_ABSORPTION_TOLERANCE = 1e-13
_NULL_SUPPORT_THRESHOLD = 1e-3  # a column's magnitude in a null vector, relative to that of the dropped column
_JITTER = 1e-15


def find_absorbed_columns(gram: np.ndarray, total_squares: np.ndarray) -> np.ndarray:
    """Return the mask of the columns that the effects explain, given the Gram matrix of their residuals."""
    return gram.diagonal() <= _ABSORPTION_TOLERANCE * total_squares


def _find_dropped_columns(
    comm: Communicator, order: np.ndarray, gram: np.ndarray, total_squares: np.ndarray
) -> np.ndarray:
    """Return the mask of the absorbed columns, and of those in `order` that earlier ones explain. Collective."""
    is_dropped = find_absorbed_columns(gram, total_squares)
    order = order[~is_dropped[order]]
    pivots = comm.broadcast_if_heterogeneous(compute_pivots(gram[np.ix_(order, order)]))
    is_dropped[order] = pivots * gram.diagonal()[order] <= _ABSORPTION_TOLERANCE * total_squares[order]
    return is_dropped


class RecoveredEffects(NamedTuple):
    """A solution as it is stored, with its fixed effects."""

    coefficients: Coefficients
    effects: AbsorbedEffects
    removed_margins: np.ndarray  # of this rank's perfectly fitted rows


@dataclass
class _PanelCache:
    """What the shallow copies of a `PanelProblem` share."""

    coef: np.ndarray | None = None  # of the latest solution
    values: np.ndarray | None = None  # its unpenalised parameters
    level_codes: list[np.ndarray] | None = None  # of the shard's rows


@dataclass(kw_only=True)
class AbsorbingProblem(Problem):
    """The data in the shard's row order, from which `select_rows` builds each model's `PanelProblem`."""

    shard: Shard = field(default=None)  # type: ignore[assignment]  # without X; `from_shard` sets it
    free_features: np.ndarray = field(default_factory=lambda: np.arange(0))  # with penalty factor 0; they stay in X
    full_problem: "PanelProblem | None" = None

    @classmethod
    def from_shard(
        cls,
        comm: Communicator,
        shard: Shard,
        labels: Labels,
        options: Options,
        find_excluded_columns: Callable[[Matrix], np.ndarray] | None,
    ) -> "AbsorbingProblem":
        """Build the problem, taking ownership of the shard's X and absorbed columns. Collective."""
        free_features = np.arange(0)
        if shard.penalty_factor is not None:
            free_features = np.flatnonzero(shard.penalty_factor == 0)
            shard.penalty_factor = np.where(shard.penalty_factor == 0, 1, shard.penalty_factor)
        problem = cls.build(comm, shard, labels, options, Layout(), find_excluded_columns)
        problem.shard = shard
        problem.free_features = free_features
        problem.structure = build_penalty_structure(shard, options, free_features, problem.matrix.feature_ids)
        return problem

    @property
    def depends_on_rows(self) -> bool:
        """True, since each fold or resample has its own levels."""
        return True

    def select_rows(self, row_counts: np.ndarray | None) -> "PanelProblem":
        """Return the panel for `row_counts`. That of the full data is cached, and frees X unless there are folds."""
        if row_counts is not None:
            source = cast(AbsorbingProblem, self.reimpute(row_counts))
            return PanelProblem.from_source(source, row_counts)
        if self.full_problem is None:
            self.full_problem = PanelProblem.from_source(self, None)
        return self.full_problem

    def extract_shard(self, is_final: bool) -> Shard:
        """Return a shard with X for `FixedEffects` to consume. If `is_final`, this problem no longer holds them."""
        shard = replace(self.shard, X=self.matrix.stored_block, absorbed=dict(self.shard.absorbed))
        if is_final:
            self.matrix = self.matrix.with_block(take_major(shard.X, np.arange(0)))
            self.design = self.design[:0].copy()
            self.shard.absorbed.clear()
        return shard


@dataclass(kw_only=True)
class PanelProblem(Problem):
    """One model's rows in the order of its `FixedEffects`. Treat every method as collective."""

    is_reordered = True

    source: AbsorbingProblem
    effects: FixedEffects
    parameters: EffectParameters
    penalty: Penalty  # with l1 = l2 = 0
    cache: _PanelCache = field(default_factory=_PanelCache)

    @classmethod
    def from_source(cls, source: AbsorbingProblem, row_counts: np.ndarray | None) -> "PanelProblem":
        """Build the panel that counts row i of `source` `row_counts[i]` times, or once if that is None."""
        comm = source.matrix.comm
        options = source.options
        family = source.family
        labels = source.labels
        if row_counts is not None:
            labels = replace(labels, weight=labels.weight * row_counts)
        penalty = source.build_penalty(labels.weight)
        shard = source.extract_shard(is_final=row_counts is None and not options.cv)
        needs_inference = options.standard_errors and row_counts is None
        shard.cluster = shard.cluster if needs_inference else None
        effects = FixedEffects(comm, shard, labels, family, needs_inference)
        order = compute_elimination_order(shard.features)
        if rules.is_penalised(options) or options.has_bounds:  # a column in the span of others is then not redundant
            order = order[np.isin(order, source.free_features)]
        design = AbsorbedDesign(effects.panel, effects.X, partial(_find_dropped_columns, comm, order))
        (loss,) = family.build_margin_losses(effects.labels.values, effects.labels.weight, 0, None)
        parameters = EffectParameters(comm, family, loss, effects.offset, design, source.free_features)
        return cls(
            matrix=source.matrix.with_block(effects.X),
            family=family,
            options=options,
            labels=effects.labels,
            offset=effects.offset,
            penalty_factors=source.penalty_factors,
            unpenalised_features=source.free_features,
            design=parameters.design,
            shifts=source.shifts,
            has_free_intercept=True,
            source=replace(source, full_problem=None),  # a copy, since a reference cycle would delay freeing X
            effects=effects,
            parameters=parameters,
            penalty=penalty,
        )

    def get_feature_names(self, mask: np.ndarray) -> list[str]:
        """Return the names of the features in `mask`. Not collective."""
        return [self.source.shard.features.get_name(index) for index in np.flatnonzero(mask).tolist()]

    def build_penalty(self, weight: np.ndarray) -> Penalty:
        """Return the penalty, whose scales come from the model's rows before any was removed."""
        return self.penalty

    def build_objectives(self, weight: np.ndarray, penalty: Penalty, loss_index: int | None = None) -> list[Objective]:
        """Return the only objective. `weight` must be that of `labels`."""
        return [Objective(self.matrix, self.family, self.parameters.loss, penalty, self.parameters, self.offset)]

    def to_coefficients(self, point: Point) -> Coefficients:
        """Return the coefficients with the mean effect as the intercept, and cache the effects of `point`."""
        parameters = self.parameters.unpack_values(point.unpenalised, point.w)
        coef = parameters.coef[None]
        self.cache.coef = coef.copy()
        self.cache.values = point.unpenalised
        intercept = sum(self.effects.compute_mean_effects(parameters)[1]) - self.compute_margin_shift(coef)
        return Coefficients(coef, intercept.astype(np.float64))

    def evaluate_stored_point(self, point: Point, coefficients: Coefficients) -> Point:
        """Return `point` with margins computed directly from X."""
        return point.objective.evaluate_unprofiled(point.w, point.unpenalised)

    def _solve_effects(self, coefficients: Coefficients) -> np.ndarray:
        """Return the unpenalised parameters for `coefficients`: the cached ones, or else the optimal ones."""
        if not np.array_equal(self.cache.coef, coefficients.coef):  # type: ignore[arg-type]
            self.parameters.identify_columns()
            (objective,) = self.build_objectives(self.labels.weight, self.penalty)
            self.cache.values = objective.evaluate_point(self._extract_w(coefficients)).unpenalised
            self.cache.coef = coefficients.coef.copy()
        assert self.cache.values is not None
        return self.cache.values

    def evaluate_solution(self, coefficients: Coefficients) -> Point:
        """Return the point at `coefficients` and their effects, without a penalty."""
        (objective,) = self.build_objectives(self.labels.weight, self.penalty)
        return objective.evaluate_unprofiled(self._extract_w(coefficients), self._solve_effects(coefficients))

    def recover_effects(self, coefficients: Coefficients) -> RecoveredEffects:
        """Return `coefficients` with the effects of all levels."""
        parameters = self.parameters.unpack_values(self._solve_effects(coefficients), self._extract_w(coefficients))
        effects, intercept, removed_margins = self.effects.build_stored_effects(parameters)
        coef = parameters.coef[None]
        stored_intercept = (intercept - self.compute_margin_shift(coef)).astype(np.float64)
        return RecoveredEffects(Coefficients(coef, stored_intercept), effects, removed_margins)

    def compute_margins(self, coefficients: Coefficients) -> np.ndarray:
        """Return the margins for scoring all rows of `source`, in their order."""
        coefficients, effects, _ = self.recover_effects(coefficients)
        self.cache.level_codes = self.cache.level_codes or effects.encode_levels(self.source.shard)
        margins = self.source.compute_margins(coefficients) + effects.sum_effects(self.cache.level_codes)
        return effects.mask_all_zero_levels(self.cache.level_codes, margins) if self.family.link == "log" else margins

    def find_non_estimable(self, reference_indices: np.ndarray) -> np.ndarray:
        """Return the unpenalised features that the rows do not determine, if `reference_indices` are fixed at 0."""
        order = np.arange(self.feature_count)
        if rules.is_penalised(self.options):
            order = np.setdiff1d(self.unpenalised_features, reference_indices)
        comm = self.matrix.comm
        gram = self.parameters.identify_columns()
        total_squares = self.parameters.absorbed_design.total_squares
        is_dropped = _find_dropped_columns(comm, order, gram, total_squares)
        basis = order[~is_dropped[order]]
        dependent = order[(is_dropped & ~find_absorbed_columns(gram, total_squares))[order]]
        if len(dependent):
            norms = np.sqrt(gram.diagonal())
            root = Cholesky(gram[np.ix_(basis, basis)], _JITTER).compute_inverse_factor()
            null_vectors = root @ (root.T @ gram[np.ix_(basis, dependent)])
            magnitudes = np.abs(null_vectors) * norms[basis, None] / norms[dependent]
            is_dropped[basis] = comm.broadcast_if_heterogeneous(magnitudes).max(axis=1) > _NULL_SUPPORT_THRESHOLD
        return order[is_dropped[order]]
