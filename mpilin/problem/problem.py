"""Construction of objectives from a data shard, and conversion between points and original-scale coefficients."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import ClassVar, Self

import numpy as np

from mpilin import registry
from mpilin.data.labels import Labels
from mpilin.data.shard import Shard
from mpilin.errors import InputError
from mpilin.linalg import columns
from mpilin.linalg.arrange import build_matrix
from mpilin.linalg.column_statistics import compute_statistics
from mpilin.linalg.imputed import ImputedCells, compute_imputed_statistics, reimpute_block
from mpilin.linalg.matrix import Layout, Matrix
from mpilin.linalg.reshape import append_ones, to_dense_array, transpose_array
from mpilin.linalg.storage.blocks import Block, get_major_size, make_dense
from mpilin.linalg.streamed_matrix import get_matrix_class
from mpilin.options.training import Options
from mpilin.parallel.communicator import Communicator
from mpilin.problem.coefficients import Coefficients, PathStep
from mpilin.problem.family import Family
from mpilin.problem.loss import Loss
from mpilin.problem.objective import Objective, Point
from mpilin.problem.penalty import Penalty, PenaltyStructure
from mpilin.problem.penalty_scale import compute_auto_variance
from mpilin.problem.unpenalised import UnpenalisedParameters

MAX_UNPENALISED_FEATURES = 1000


def wrap_shard_block(comm: Communicator, shard: Shard, block: Block) -> Matrix:
    """Wrap `block`, the X of `shard`, as a matrix in the layout in which it was read. Collective."""
    layout = Layout("columns" if shard.is_column_shard else "rows")
    first_column = shard.first_column or 0
    return get_matrix_class(block)(
        comm, block, layout, np.arange(first_column, first_column + block.minor_size), shard.features.count
    )


def build_penalty_structure(
    shard: Shard, options: Options, unpenalised_features: np.ndarray, feature_ids: np.ndarray
) -> PenaltyStructure:
    """Return the groups or bounds of `feature_ids`. A penalised intercept is last, unbounded and its own group."""
    feature_count = shard.features.count
    if shard.feature_groups is not None:
        groups = np.append(np.unique(shard.feature_groups, return_inverse=True)[1], feature_count)
        groups[unpenalised_features] = -1  # excludes them from every group's size
        return PenaltyStructure(groups=groups[feature_ids])
    if not options.has_bounds:
        return PenaltyStructure()
    lower, upper = (
        np.append(np.full(feature_count, default_bound) if bound is None else bound, default_bound)[feature_ids]
        for bound, default_bound in ((shard.lower, -np.inf), (shard.upper, np.inf))
    )
    return PenaltyStructure(lower=lower, upper=upper)


def _has_reference_class(objective: Objective) -> bool:
    """Return whether class 0 is stored with zero coefficients, as in an unpenalised softmax model."""
    return objective.loss.is_shift_invariant and not objective.penalty


@dataclass
class Problem:
    """The laid-out data, family and options from which objectives are built.

    Per-row arrays are row vectors of `matrix`. A penalised intercept is the last feature of `matrix`.
    """

    is_reordered: ClassVar[bool] = False  # whether the rows differ from those of the problem that selected them

    matrix: Matrix
    family: Family
    options: Options
    labels: Labels
    offset: np.ndarray | None
    penalty_factors: np.ndarray | None  # multiplier of the penalty for each of `matrix.feature_ids`
    unpenalised_features: np.ndarray  # indices with penalty factor 0, whose columns move from `matrix` to `design`
    # dense rows x unpenalised columns, with the free intercept's column of ones first
    design: np.ndarray
    shifts: np.ndarray | None  # subtracted from the columns
    has_free_intercept: bool
    structure: PenaltyStructure = field(default_factory=PenaltyStructure)
    imputed_cells: ImputedCells | None = None

    @classmethod
    def build(
        cls,
        comm: Communicator,
        shard: Shard,
        labels: Labels,
        options: Options,
        layout: Layout,
        find_excluded_columns: Callable[[Matrix], np.ndarray] | None = None,
    ) -> Self:
        """Build the problem in `layout`, taking ownership of the shard's X. Collective.

        `find_excluded_columns` returns a mask of the columns whose coefficients are fixed at 0.
        """
        family = registry.get_family(options.model).with_parameters(vars(options))
        block_holder = [shard.release_matrix()]
        inplace = shard.owns_matrix
        penalty_factors = shard.penalty_factor
        column_comm = comm if shard.is_column_shard else Communicator()
        local_columns = slice(shard.first_column or 0, (shard.first_column or 0) + block_holder[0].minor_size)
        shifts = None
        if options.intercept == "free":
            shifts = columns.compute_exact_shifts(
                wrap_shard_block(comm, shard, block_holder[0]), column_comm.allgatherv(labels.weight)
            )
            if shifts is not None:
                block_holder.append(columns.shift_columns(block_holder.pop(), shifts, inplace))
                shifts = column_comm.allgatherv(shifts)
        has_free_intercept = options.intercept == "free" and not (family.is_ordinal or family.is_survival)
        design = np.ones((get_major_size(block_holder[0]), int(has_free_intercept)))
        unpenalised_features = (
            np.zeros(0, np.int64) if penalty_factors is None else np.flatnonzero(penalty_factors == 0)
        )
        if len(unpenalised_features) > MAX_UNPENALISED_FEATURES:
            raise InputError(
                f"{len(unpenalised_features):,} features have no penalty; the limit is {MAX_UNPENALISED_FEATURES:,}"
            )
        if penalty_factors is not None and len(unpenalised_features):
            unpenalised_columns = to_dense_array(
                block_holder[0], np.arange(len(design)), np.flatnonzero(penalty_factors[local_columns] == 0)
            )
            design = np.hstack([design, column_comm.allgatherv(unpenalised_columns.T).T])
            block_holder.append(columns.zero_columns(block_holder.pop(), penalty_factors[local_columns] == 0, inplace))
        if (
            find_excluded_columns
            and (excluded_mask := find_excluded_columns(wrap_shard_block(comm, shard, block_holder[0]))).any()
        ):
            block_holder.append(columns.zero_columns(block_holder.pop(), excluded_mask, inplace))
        if options.intercept == "penalized" and column_comm.rank == column_comm.size - 1:
            block_holder.append(append_ones(block_holder.pop(), inplace))
        matrix = build_matrix(comm, block_holder, layout, inplace, shard.first_column, options.seed)
        if penalty_factors is not None:
            penalty_factors = np.append(np.where(penalty_factors == 0, 1, penalty_factors), 1)[matrix.feature_ids]
        labels = labels.map_row_vectors(matrix.from_shard)
        structure = build_penalty_structure(shard, options, unpenalised_features, matrix.feature_ids)
        offset = None if shard.offset is None else matrix.from_shard(shard.offset)
        design = np.ascontiguousarray(design) if shard.is_column_shard else matrix.from_shard(design)
        cells = shard.imputed_cells and shard.imputed_cells.map_rows(matrix.from_shard)
        return cls(
            matrix,
            family,
            options,
            labels,
            offset,
            penalty_factors,
            unpenalised_features,
            design,
            shifts,
            has_free_intercept,
            structure,
            cells,
        )

    def reimpute(self, row_counts: np.ndarray) -> "Problem":
        """Return the problem with missing cells imputed by means that count row i `row_counts[i]` times.

        Collective.
        """
        if self.imputed_cells is None:
            return self
        matrix = self.matrix
        cells = self.imputed_cells.reweight(row_counts)
        features = matrix.scatter_features(matrix.feature_ids)
        block = reimpute_block(matrix.row_comm, matrix.stored_block, features, cells, matrix.is_column_major)
        design = self.design
        if len(self.unpenalised_features):
            features = np.append([-1] * self.has_free_intercept, self.unpenalised_features)
            design = reimpute_block(matrix.row_comm, make_dense(design), features, cells).values
        return replace(self, matrix=matrix.with_block(block), design=design)

    @property
    def depends_on_rows(self) -> bool:
        """Whether a fold or resample needs its own problem from `select_rows`, and not only its row weights."""
        return self.imputed_cells is not None

    def select_rows(self, row_counts: np.ndarray | None) -> "Problem":
        """Return the problem of a model that counts row i `row_counts[i]` times, or of the full data. Collective."""
        return self if row_counts is None else self.reimpute(row_counts)

    @property
    def reimputed_bytes(self) -> float:
        """The bytes that `reimpute` allocates on an average rank."""
        if self.imputed_cells is None:
            return 0
        copied_bytes = 0 if self.matrix.stored_block.is_packed else self.matrix.nbytes
        return copied_bytes / self.matrix.comm.size + 8 * self.design.shape[1] * max(self.matrix.row_counts)

    @property
    def feature_count(self) -> int:
        """The number of features in the data, which excludes a penalised intercept."""
        return self.matrix.feature_count - (self.options.intercept == "penalized")

    @property
    def class_count(self) -> int:
        """The number of classes, or 0 if the labels are numeric."""
        return 0 if self.labels.classes is None else len(self.labels.classes)

    def build_losses(self, weight: np.ndarray, loss_index: int | None = None) -> list[Loss]:
        """Return the losses under the row weights `weight`: one, or one per class for one-vs-rest. Collective.

        With `loss_index`, the result has only that one.
        """
        y = self.labels.values
        class_count = self.class_count
        if self.family.make_coupled_loss:
            return [self.family.make_coupled_loss(self.matrix.row_comm, self.labels, weight)]
        if joint_loss := self.family.get_joint_loss(class_count):
            return [
                joint_loss.make_loss(
                    y,
                    weight,
                    self.matrix.row_comm.allreduce_sum_inplace(np.bincount(y, weight, class_count).astype(np.float64)),
                )
            ]
        return self.family.build_margin_losses(y, weight, class_count, loss_index)

    def build_penalty(self, weight: np.ndarray) -> Penalty:
        """Return the penalty with l1 = l2 = 0 and each feature's scales computed under `weight`. Collective.

        A `weight` other than that of `labels` selects a fold.
        """
        matrix = self.matrix
        lasso_scale = ridge_scale = (
            np.ones(len(matrix.feature_ids)) if self.penalty_factors is None else self.penalty_factors
        )
        if self.options.standardize:
            if self.options.auto_scale:
                variance = compute_auto_variance(compute_imputed_statistics(matrix, weight, self.imputed_cells))
            else:
                variance = compute_statistics(matrix, weight).variance
            variance = matrix.sync_feature_vector(variance[matrix.local_entries])
            variance = np.where(variance > 0, variance, 1)
            lasso_scale = lasso_scale * np.sqrt(variance)
            ridge_scale = ridge_scale * variance
        if (output_count := self.family.count_outputs(self.class_count)) > 1:
            shares_scale = lasso_scale is ridge_scale
            lasso_scale = np.repeat(lasso_scale[:, None], output_count, axis=1)
            ridge_scale = lasso_scale if shares_scale else np.repeat(ridge_scale[:, None], output_count, axis=1)
        structure = self.structure._replace(comm=matrix.vector_comm if matrix.vector_comm.size > 1 else None)
        return registry.get_penalty_class(self.options).from_scales(lasso_scale, ridge_scale, structure)

    def compute_objective_constant(self, loss: Loss) -> float:
        """Return the reported objective minus the minimised one, which does not depend on w. Collective."""
        local_constant = (
            self.family.compute_constant(self.family, loss.y, loss.weight) if self.family.compute_constant else 0.0
        )
        return self.matrix.row_comm.allreduce_sum(local_constant - loss.constant_shift)

    def build_objectives(self, weight: np.ndarray, penalty: Penalty, loss_index: int | None = None) -> list[Objective]:
        """Return one objective with `penalty` for each result of `build_losses(weight, loss_index)`. Collective."""
        comm = self.matrix.row_comm
        pairs = (
            (loss, UnpenalisedParameters(comm, loss, self.design, self.has_free_intercept))
            for loss in self.build_losses(weight, loss_index)
        )
        return [
            Objective(self.matrix, self.family, loss, penalty, unpenalised, self.offset) for loss, unpenalised in pairs
        ]

    def compute_margin_shift(self, coef: np.ndarray) -> np.ndarray:
        """Return `coef @ shifts`, the amount by which shifting the columns lowered each output's margins.

        It is computed in long double, because it cancels against the intercept.
        """
        if self.shifts is None:
            return np.zeros(len(coef))
        shifted_columns = np.flatnonzero(self.shifts)
        return coef[:, shifted_columns].astype(np.longdouble) @ self.shifts[shifted_columns]

    def to_coefficients(self, point: Point) -> Coefficients:
        """Convert `point` to stored coefficients, which are identical on every rank. Collective."""
        objective = point.objective
        output_count = point.objective.loss.output_count
        global_w = self.matrix.gather_global_vector(point.w)
        coef = global_w[None] if global_w.ndim == 1 else transpose_array(global_w)
        unpenalised = objective.unpenalised.get_coefficients(point.unpenalised).reshape(-1, output_count)
        intercept = unpenalised[0] if self.has_free_intercept else np.zeros(output_count)
        if self.options.intercept == "penalized":
            coef, intercept = coef[:, :-1], coef[:, -1]
        coef[:, self.unpenalised_features] = unpenalised[self.has_free_intercept :].T
        if _has_reference_class(objective):
            coef = coef - coef[0]
            intercept = intercept - intercept[0]
        # centre the unpenalised features over the outputs: their common part is not identified
        elif objective.loss.is_shift_invariant:
            coef[:, self.unpenalised_features] -= coef[:, self.unpenalised_features].mean(axis=0)
        cutpoints = objective.loss.to_cutpoints(objective.unpenalised.get_auxiliary(point.unpenalised))
        if cutpoints is not None:
            return Coefficients(coef, intercept, (cutpoints + self.compute_margin_shift(coef)).astype(np.float64))
        if self.has_free_intercept:
            intercept = intercept - self.compute_margin_shift(coef)
        if objective.loss.is_shift_invariant and objective.penalty and self.has_free_intercept:
            intercept = intercept - intercept.mean()
        return Coefficients(coef, intercept.astype(np.float64))

    def make_step(self, feature_ids: np.ndarray, w: np.ndarray, unpenalised: np.ndarray) -> PathStep:
        """Return a model of one output without cutpoints, given `w` for `feature_ids` and 0 elsewhere.

        Unlike `to_coefficients`, this does not communicate and allocates no vector of all features.
        """
        nonzero_indices = np.flatnonzero(w != 0)
        feature_ids = np.append(feature_ids[nonzero_indices], self.unpenalised_features)
        values = np.append(w[nonzero_indices], unpenalised[self.has_free_intercept :])
        intercept = unpenalised[0] if self.has_free_intercept else 0.0
        is_stored = values != 0
        if self.options.intercept == "penalized":
            is_stored &= feature_ids != self.matrix.feature_count - 1
            intercept = values[~is_stored].sum()
        if self.shifts is not None:
            intercept -= values.astype(np.longdouble) @ self.shifts[feature_ids]
        order = np.flatnonzero(is_stored)[feature_ids[is_stored].argsort(kind="stable")]
        return PathStep(feature_ids[order], values[order], np.array([intercept], np.float64))

    def compute_margins(self, coefficients: Coefficients) -> np.ndarray:
        """Return the margins of `coefficients`, on the shifted columns if there are cutpoints. Collective."""
        margins = self.matrix.matvec(self._extract_w(coefficients))
        design_coefficients = coefficients.coef[:, self.unpenalised_features].T
        if self.has_free_intercept:
            intercept = coefficients.intercept + self.compute_margin_shift(coefficients.coef)
            design_coefficients = np.vstack([intercept.astype(np.float64), design_coefficients])
        margins += (self.design @ design_coefficients).reshape(margins.shape)
        return margins if self.offset is None else (margins.T + self.offset).T

    def _extract_w(self, coefficients: Coefficients) -> np.ndarray:
        coef = coefficients.coef
        feature_ids = self.matrix.feature_ids
        w = (np.column_stack([coef, coefficients.intercept]) if self.options.intercept == "penalized" else coef).T[
            feature_ids
        ]
        if len(self.unpenalised_features):
            w[np.isin(feature_ids, self.unpenalised_features)] = 0
        return np.ascontiguousarray(w[:, 0] if len(coef) == 1 else w)

    def _extract_unpenalised(self, coefficients: Coefficients, loss: Loss) -> np.ndarray:
        shift = self.compute_margin_shift(coefficients.coef)
        auxiliary = loss.from_cutpoints(None if coefficients.cutpoints is None else coefficients.cutpoints - shift)
        intercept = [coefficients.intercept + shift] if self.has_free_intercept else []
        feature_coefficients = coefficients.coef[:, self.unpenalised_features].T.ravel()
        return np.concatenate([*intercept, feature_coefficients, auxiliary]).astype(np.float64)

    def to_parameters(self, coefficients: Coefficients, loss: Loss) -> tuple[np.ndarray, np.ndarray]:
        """Convert stored `coefficients` to w and the unpenalised parameters: the inverse of `to_coefficients`."""
        return self._extract_w(coefficients), self._extract_unpenalised(coefficients, loss)

    def evaluate_stored_point(self, point: Point, coefficients: Coefficients) -> Point:
        """Evaluate `coefficients`, the stored form of `point`, with margins computed directly from X. Collective."""
        objective = point.objective
        unpenalised = self._extract_unpenalised(coefficients, point.objective.loss)
        if _has_reference_class(objective):  # otherwise w is stored bit for bit
            return objective.evaluate_unprofiled(self._extract_w(coefficients), unpenalised)
        if point.exact_margins is not None and not len(unpenalised):
            return point
        return objective.evaluate_unprofiled(point.w, unpenalised, point.exact_margins)
