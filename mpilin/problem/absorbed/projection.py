"""Weighted least-squares projection of columns on the fixed effects.

The largest factor is eliminated exactly by subtracting its group means. Preconditioned conjugate gradients solve the
remaining system, the Schur complement S. A large factor's block of S is the Laplacian of the graph in which movers
connect levels, so a product reads only the movers' rows: the stayers add only a dense block for the small factors.
"""

from collections.abc import Callable
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse

from mpilin.jit.compile import exact_kernel, kernel
from mpilin.parallel import threads
from mpilin.problem.absorbed import laplacian
from mpilin.problem.absorbed.panel import Panel, RowGroups

# Squared residual norm relative to the column's within-group sum of squares: ten digits of accuracy.
_CG_TOLERANCE = 1e-20
# Eigenvalues of the small factors' block, scaled by the level weights, are rounding error below this.
_NULL_EIGENVALUE_TOLERANCE = 1e-11
# times the mean row weight, so that an edge of vanishing weight does not amplify rounding error
_MIN_RELATIVE_PIVOT = 1e-8
# After _MIN_JACOBI_STEPS, Jacobi falls back to the Laplacian factor if a digit takes over _MAX_STEPS_PER_DIGIT steps.
_MIN_JACOBI_STEPS = 24
_MAX_STEPS_PER_DIGIT = 8
_MAX_CG_STEPS = 20_000


@exact_kernel
def _add_deviations(
    starts: np.ndarray, codes: np.ndarray, weight: np.ndarray, values: np.ndarray, means: np.ndarray, sums: np.ndarray
) -> float:
    """Write the group means of `values` to `means`, and return the within-group sum of squares.

    Each row's weighted deviation from its group mean is added to `sums` at the row's levels.
    """
    sum_of_squares = 0.0
    for group in range(len(starts) - 1):
        start = np.uint64(starts[group])
        stop = np.uint64(starts[group + 1])
        if start == stop:
            continue
        # Centring on this row makes a constant group exactly 0, and avoids cancellation with a large mean.
        max_weight_row: Any = start
        for row in range(start, stop):
            if weight[row] > weight[max_weight_row]:
                max_weight_row = row
        reference_value = values[max_weight_row]
        weighted_sum = 0.0
        weight_sum = 0.0
        for row in range(start, stop):
            weighted_sum += weight[row] * (values[row] - reference_value)
            weight_sum += weight[row]
        shift = weighted_sum / weight_sum
        means[group] = reference_value + shift
        for row in range(start, stop):
            deviation = (values[row] - reference_value) - shift
            sum_of_squares += weight[row] * deviation * deviation
            for factor in range(len(codes)):
                sums[codes[factor, row]] += weight[row] * deviation
    return sum_of_squares


@kernel
def add_effects(codes: np.ndarray, effects: np.ndarray, out: np.ndarray) -> None:
    """Add `effects[codes[factor, row]]` to `out[row]` for every factor and row."""
    for factor in range(len(codes)):
        for row in range(len(out)):
            out[row] += effects[codes[factor, row]]


@kernel
def _compute_small_blocks(
    starts: np.ndarray,
    codes: np.ndarray,
    weight: np.ndarray,
    is_mover: np.ndarray,
    group_start: int,
    group_stop: int,
    level_count: int,
) -> tuple[np.ndarray, np.ndarray]:
    """Return the stayers' and the movers' terms in the small factors' block of S, stacked, and the level weights."""
    blocks = np.zeros((2, level_count, level_count))
    level_weights = np.zeros(level_count)
    weight_in_group = np.zeros(level_count)
    group_levels = np.empty(level_count, np.uint32)
    for group in range(group_start, group_stop):
        block_index = np.uint64(is_mover[group])
        group_level_count = 0
        weight_sum = 0.0
        for row in range(np.uint64(starts[group]), np.uint64(starts[group + 1])):
            weight_sum += weight[row]
            for factor in range(len(codes)):
                level = codes[factor, row]
                if weight_in_group[level] == 0:
                    group_levels[group_level_count] = level
                    group_level_count += 1
                weight_in_group[level] += weight[row]
                for other_index in range(len(codes)):
                    blocks[block_index, level, codes[other_index, row]] += weight[row]
        for index in range(group_level_count):
            share = weight_in_group[group_levels[index]] / weight_sum
            for other_index in range(group_level_count):
                blocks[block_index, group_levels[index], group_levels[other_index]] -= (
                    share * weight_in_group[group_levels[other_index]]
                )
        for index in range(group_level_count):
            level_weights[group_levels[index]] += weight_in_group[group_levels[index]]
            weight_in_group[group_levels[index]] = 0
    return blocks, level_weights


class ProjectionResult(NamedTuple):
    """The fitted effects and sums of squares, with one row or entry per projected column."""

    group_effects: np.ndarray  # effects of the largest factor's levels on this rank
    other_effects: np.ndarray  # effects of the other factors' levels that this rank owns
    explained_squares: np.ndarray  # the sum of squares of the fitted values
    total_squares: np.ndarray  # the sum of squares of the column, about its mean


class EffectProjection:
    """The projection on the fixed effects for one vector of positive weights. Construction and `fit` are collective."""

    def __init__(self, panel: Panel, weight: np.ndarray, previous_projection: "EffectProjection | None" = None) -> None:
        self._panel = panel
        self._comm = panel.comm
        self._weight = weight
        self._mover_weights = weight[panel.is_mover_row]
        self._group_weights = np.bincount(panel.row_groups, weight, len(panel.is_mover))
        self._total_weight, row_count = self._comm.allreduce_sums(self._group_weights.sum(), len(weight))
        self._min_pivot = _MIN_RELATIVE_PIVOT * self._total_weight / row_count
        self._small_levels = slice(0, panel.small_level_count if self._comm.rank == 0 else 0)
        self._stayer_block, self._small_inverse = self._compute_small_matrices()
        self._diagonal = self._compute_large_diagonal()
        self._inverse_diagonal = np.where(self._diagonal > 0, 1 / (self._diagonal + self._min_pivot), 0)
        # A fallback from Jacobi to the Laplacian preconditioner persists across weight updates.
        self.uses_laplacian: bool = previous_projection is not None and previous_projection.uses_laplacian
        self.step_count = 0
        self.has_converged = True

    def _compute_small_matrices(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the stayers' term in the small factors' block of S, and that block's pseudo-inverse."""
        panel = self._panel
        if not panel.small_level_count:
            return np.zeros((0, 0)), np.zeros((0, 0))
        arrays = (
            panel.all_groups.starts,
            panel.all_groups.codes[: panel.small_factor_count],
            self._weight,
            panel.is_mover,
        )
        partial_results = threads.map_even_ranges(
            len(panel.is_mover),
            lambda start, stop: _compute_small_blocks(*arrays, start, stop, panel.small_level_count),
            cost=64,
        )
        blocks, level_weights = self._comm.allreduce_sums(
            *(np.sum(addends, axis=0) for addends in zip(*partial_results, strict=True))
        )
        blocks = blocks[:, self._small_levels, self._small_levels]
        level_weights = level_weights[self._small_levels]
        scale = np.where(level_weights > 0, level_weights**-0.5, 0)
        eigenvalues, eigenvectors = np.linalg.eigh(blocks.sum(axis=0) * scale * scale[:, None])
        eigenvectors = eigenvectors[:, eigenvalues > _NULL_EIGENVALUE_TOLERANCE] * scale[:, None]
        return blocks[0], eigenvectors / eigenvalues[eigenvalues > _NULL_EIGENVALUE_TOLERANCE] @ eigenvectors.T

    def _build_star_graphs(self) -> list[scipy.sparse.csr_array]:
        """Return, for each large factor, the movers x levels matrix of total row weights."""
        movers = self._panel.mover_groups
        stars = []
        for codes in movers.codes[self._panel.small_factor_count :]:
            shape = len(movers.starts) - 1, len(movers.level_ids)
            stars.append(scipy.sparse.csr_array((self._mover_weights, codes, movers.starts), shape, copy=True))
            stars[-1].sum_duplicates()
        return stars

    def _compute_large_diagonal(self) -> np.ndarray:
        diagonal = np.zeros(len(self._panel.mover_groups.level_ids))
        for stars in self._build_star_graphs():
            group_weights = np.repeat(stars.sum(axis=1), np.diff(stars.indptr))
            diagonal += np.bincount(stars.indices, stars.data * (1 - stars.data / group_weights), len(diagonal))
        return self._panel.mover_groups.exchange.reduce_to_owners(diagonal)

    @cached_property
    def _laplacian_inverse(self) -> laplacian.LaplacianInverse:
        """The Laplacian preconditioner, replicated on every rank.

        It is needed only if there are few movers, or they connect few pairs of levels.
        """
        comm = self._comm
        panel = self._panel
        vertex_count = int(self._panel.bounds[-1])
        trees = (
            laplacian.eliminate_stars(
                stars.indptr.astype(np.int64), panel.mover_groups.level_ids[stars.indices], stars.data
            )
            for stars in self._build_star_graphs()
        )
        endpoints, weights = map(np.concatenate, zip(*trees, strict=True))
        endpoints, weights = laplacian.merge_parallel_edges(endpoints, weights, vertex_count)
        endpoints, weights = laplacian.merge_parallel_edges(
            comm.allgatherv(endpoints), comm.allgatherv(weights), vertex_count
        )
        return laplacian.LaplacianInverse(endpoints, weights, comm.allgatherv(self._diagonal), self._min_pivot)

    def _apply_preconditioner(self, residuals: np.ndarray) -> np.ndarray:
        if self.uses_laplacian:
            inverse = self._laplacian_inverse
            bounds = self._panel.bounds
            rank = self._comm.rank
            global_residuals = self._comm.allgatherv(residuals.T, np.diff(bounds).tolist()).T
            out = np.array(
                threads.run_partitions(
                    lambda column_index: inverse.matvec(global_residuals[column_index])[
                        bounds[rank] : bounds[rank + 1]
                    ],
                    len(global_residuals),
                )
            )
        else:
            out = residuals * self._inverse_diagonal
        out[:, self._small_levels] = residuals[:, self._small_levels] @ self._small_inverse
        return out

    def _eliminate_groups(
        self,
        groups: RowGroups,
        weight: np.ndarray,
        get_column: Callable[[int], np.ndarray],
        column_count: int,
        should_sum_levels: bool = True,
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return each column's group means, local sums of deviations by level, and local within-group squares."""
        means = np.zeros((column_count, len(groups.starts) - 1))
        sums = np.zeros((column_count, len(groups.level_ids)))
        codes = groups.codes if should_sum_levels else groups.codes[:0]
        squares = threads.run_partitions(
            lambda column_index: _add_deviations(
                groups.starts, codes, weight, get_column(column_index), means[column_index], sums[column_index]
            ),
            column_count,
        )
        return means, sums, np.array(squares)

    @staticmethod
    def _make_row_expander(groups: RowGroups, effects: np.ndarray) -> Callable[[int], np.ndarray]:
        used_effects = np.ascontiguousarray(groups.exchange.scatter_from_owners(effects.T).T)

        def expand_column(column_index: int) -> np.ndarray:
            add_effects(groups.codes, used_effects[column_index], out := np.zeros(groups.codes.shape[1]))
            return out

        return expand_column

    def _multiply_schur(self, effects: np.ndarray) -> np.ndarray:
        movers = self._panel.mover_groups
        sums = self._eliminate_groups(
            movers, self._mover_weights, self._make_row_expander(movers, effects), len(effects)
        )[1]
        product = np.ascontiguousarray(movers.exchange.reduce_to_owners(sums.T).T)
        product[:, self._small_levels] += effects[:, self._small_levels] @ self._stayer_block
        return product

    def _compute_dots(self, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        return self._comm.allreduce_sum_inplace(np.einsum("ij,ij->i", first, second))

    def _solve_cg(self, effects: np.ndarray, rhs: np.ndarray, tolerance: np.ndarray) -> bool:
        """Solve `S @ effects = rhs` in place by conjugate gradients, batched over the unconverged columns.

        Return False if it converges too slowly or breaks down.
        """
        residual = rhs - self._multiply_schur(effects)
        direction = self._apply_preconditioner(residual)
        squared_norm = initial_squared_norm = self._compute_dots(residual, direction)
        active_columns = np.arange(len(effects))
        can_fall_back = not self.uses_laplacian and self._panel.has_large_factors
        for step in range(_MAX_CG_STEPS):
            if not (is_unconverged := squared_norm > tolerance[active_columns]).all():
                active_columns, squared_norm, residual, direction = (
                    array[is_unconverged] for array in (active_columns, squared_norm, residual, direction)
                )
            if not len(active_columns):
                return True
            is_slow = step >= _MIN_JACOBI_STEPS and (
                squared_norm / initial_squared_norm[active_columns]
            ).max() > 0.1 ** (step / _MAX_STEPS_PER_DIGIT)
            if can_fall_back and self._comm.broadcast_if_heterogeneous(bool(is_slow)):
                break
            product = self._multiply_schur(direction)
            if not ((curvature := self._compute_dots(direction, product)) > 0).all():
                break
            step_length = (squared_norm / curvature)[:, None]
            effects[active_columns] += step_length * direction
            residual -= step_length * product
            preconditioned_residual = self._apply_preconditioner(residual)
            previous_squared_norm = squared_norm
            squared_norm = self._compute_dots(residual, preconditioned_residual)
            direction = preconditioned_residual + (squared_norm / previous_squared_norm)[:, None] * direction
            self.step_count += 1
        return False

    def fit(
        self, get_column: Callable[[int], np.ndarray], column_count: int, initial_effects: np.ndarray | None = None
    ) -> ProjectionResult:
        """Project `column_count` columns on the effects.

        `get_column(k)` returns column k, with one entry per local row. `initial_effects` is a warm start for
        `ProjectionResult.other_effects`.
        """
        comm = self._comm
        groups = self._panel.all_groups
        means, sums, within_squares = self._eliminate_groups(groups, self._weight, get_column, column_count)
        within_squares, totals = comm.allreduce_sums(within_squares, means @ self._group_weights)
        between_squares = (means - (totals / self._total_weight)[:, None]) ** 2 @ self._group_weights
        rhs = np.ascontiguousarray(groups.exchange.reduce_to_owners(sums.T).T)
        explained_squares = means**2 @ self._group_weights
        effects = np.zeros(rhs.shape) if initial_effects is None else initial_effects * (within_squares > 0)[:, None]
        if self._panel.other_indices:
            has_converged = self._solve_cg(effects, rhs, _CG_TOLERANCE * within_squares)
            if not has_converged and self._panel.has_large_factors:
                self.uses_laplacian = True
                has_converged = self._solve_cg(effects, rhs, _CG_TOLERANCE * within_squares)
            self.has_converged &= has_converged
            means -= self._eliminate_groups(
                groups, self._weight, self._make_row_expander(groups, effects), column_count, should_sum_levels=False
            )[0]
        explained_squares, between_squares = comm.allreduce_sums(
            explained_squares + np.einsum("ij,ij->i", effects, rhs), between_squares
        )
        return ProjectionResult(means, effects, explained_squares, within_squares + between_squares)
