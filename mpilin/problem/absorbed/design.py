"""The columns of X minus their projection on the fixed effects, as in the Frisch-Waugh-Lovell theorem.

A Newton step needs only the Gram matrix of the columns' residuals after projection on the effects. The projections
are stored by level and subtracted in row chunks, so X is never copied and sparse rows stay sparse.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from mpilin.jit.compile import exact_kernel
from mpilin.linalg.products import matvec, sum_partials
from mpilin.linalg.storage.blocks import Block
from mpilin.parallel import threads
from mpilin.problem.absorbed.panel import Panel
from mpilin.problem.absorbed.projection import EffectProjection, add_effects

_BATCH_COLUMNS = 16  # columns solved together, which share each message
_CHUNK_ENTRIES = 1 << 16  # residuals per chunk, so that a chunk fits in the CPU cache


@exact_kernel
def _extract_column(block: Block, column: int, out: np.ndarray) -> None:
    for row in range(len(out)):
        entry_index = block.seek_index(row, column)
        if entry_index < block.get_span(row)[1]:
            entry_column, value = block.get_entry(row, entry_index)
            out[row] = value if np.int64(entry_column) == column else 0


@exact_kernel
def _compute_residual_rows(
    block: Block,
    rows: np.ndarray,
    row_groups: np.ndarray,
    codes: np.ndarray,
    group_effects: np.ndarray,
    other_effects: np.ndarray,
    out: np.ndarray,
) -> None:
    for output_row in range(len(rows)):
        row = np.uint64(rows[output_row])
        for column in range(block.minor_size):
            out[output_row, column] = -group_effects[row_groups[row], column]
        start, stop = block.get_span(rows[output_row])
        for entry_index in range(start, stop):
            entry_column, value = block.get_entry(rows[output_row], entry_index)
            out[output_row, entry_column] += value
        for factor in range(len(codes)):
            for column in range(block.minor_size):
                out[output_row, column] -= other_effects[codes[factor, row], column]


class AbsorbedParameters(NamedTuple):
    """The coefficients, which are replicated, and this rank's fixed effects."""

    coef: np.ndarray
    of_groups: np.ndarray  # effects of the largest factor's levels on this rank
    of_others: np.ndarray  # effects of the other factors' levels that this rank owns


# Maps a Gram matrix of residuals, and the columns' total sums of squares, to the mask of columns to fix at 0.
ColumnFilter = Callable[[np.ndarray, np.ndarray], np.ndarray]


class AbsorbedDesign:
    """The design matrix of X and the effects under the current weights.

    The methods that multiply by it or solve with it are collective.
    """

    def __init__(self, panel: Panel, block: Block, find_dropped_columns: ColumnFilter) -> None:
        self._panel = panel
        self._block = block
        self._find_dropped_columns = find_dropped_columns
        feature_count = block.minor_size
        self._group_effects = np.zeros((len(panel.is_mover), feature_count))
        self._owned_effects = np.zeros((feature_count, panel.all_groups.exchange.owned_count))
        self._other_effects = np.zeros((0, feature_count))
        self._projection = list[EffectProjection]()
        self._weight = np.zeros(0)
        self._gram: np.ndarray | None = None
        # The first `compute_gram` call sets these three.
        self.initial_gram: np.ndarray | None = None
        self.total_squares = np.zeros(feature_count)
        self.is_dropped = np.zeros(feature_count, bool)

    @property
    def projection(self) -> EffectProjection:
        """The projection on the effects for the last `set_weights` call."""
        return self._projection[0]

    def make_zero_parameters(self) -> AbsorbedParameters:
        """Return coefficients and local effects that are all 0."""
        return AbsorbedParameters(
            np.zeros(self._block.minor_size), np.zeros(len(self._group_effects)), np.zeros(self._owned_effects.shape[1])
        )

    def matvec(self, parameters: AbsorbedParameters) -> np.ndarray:
        """Return `X @ parameters.coef` plus each row's effects, for this rank's rows."""
        has_coef = parameters.coef.any()
        margins = matvec(self._block, parameters.coef) if has_coef else np.zeros(len(self._panel.row_groups))
        groups = self._panel.all_groups
        add_effects(self._panel.row_groups[None], parameters.of_groups, margins)
        add_effects(groups.codes, groups.exchange.scatter_from_owners(parameters.of_others), margins)
        return margins

    def compute_residuals(self, rows: np.ndarray) -> np.ndarray:
        """Return `rows` of X minus their projection on the effects, as a dense array. Not collective."""
        out = np.empty((len(rows), self._block.minor_size))
        panel = self._panel
        _compute_residual_rows(
            self._block, rows, panel.row_groups, panel.all_groups.codes, self._group_effects, self._other_effects, out
        )
        return out

    def _sum_over_rows(
        self, compute_term: Callable[[slice, np.ndarray], np.ndarray], shape: tuple[int, ...]
    ) -> np.ndarray:
        """Return the sum of `compute_term(rows, residuals)` over the row chunks of all ranks."""
        chunk_size = max(_CHUNK_ENTRIES // max(self._block.minor_size, 1), self._block.minor_size)

        def sum_range(start: int, stop: int) -> np.ndarray:
            total = np.zeros(shape)
            for first_row in range(start, stop, chunk_size):
                rows = np.arange(first_row, min(first_row + chunk_size, stop))
                total += compute_term(slice(rows[0], rows[-1] + 1), self.compute_residuals(rows))
            return total

        return self._panel.comm.allreduce_sum_inplace(
            sum_partials(
                threads.map_even_ranges(len(self._panel.row_groups), sum_range, cost=1 + self._block.minor_size)
            )
        )

    def set_weights(self, weight: np.ndarray) -> None:
        """Build `projection` for the positive `weight`, unless it is the array of the previous call."""
        if weight is not self._weight:
            self._weight = weight
            self._gram = None
            self._projection = [EffectProjection(self._panel, weight, *self._projection)]

    def compute_gram(self) -> np.ndarray:
        """Return the Gram matrix of the columns' residuals, projecting the columns if the weights have changed.

        The first call also determines which columns are identified.
        """
        if self._gram is not None:
            return self._gram
        feature_count = self._block.minor_size
        weight = self._weight
        total_squares = np.zeros(feature_count)
        active_columns = np.flatnonzero(~self.is_dropped)
        for start in range(0, len(active_columns), _BATCH_COLUMNS):
            batch = active_columns[start : start + _BATCH_COLUMNS]

            def extract_column(batch_index: int, batch: np.ndarray = batch) -> np.ndarray:
                _extract_column(self._block, batch[batch_index], out := np.zeros(len(weight)))
                return out

            projection_result = self.projection.fit(extract_column, len(batch), self._owned_effects[batch])
            self._group_effects[:, batch] = projection_result.group_effects.T
            self._owned_effects[batch] = projection_result.other_effects
            total_squares[batch] = projection_result.total_squares
        self._other_effects = self._panel.all_groups.exchange.scatter_from_owners(self._owned_effects.T)
        self._gram = self._sum_over_rows(lambda rows, x: (x.T * weight[rows]) @ x, (feature_count, feature_count))
        if self.initial_gram is None:
            self.initial_gram = self._gram
            self.total_squares = total_squares
            self.is_dropped = self._find_dropped_columns(self._gram, total_squares)
        return self._gram

    def multiply_residuals(self, row_vector: np.ndarray) -> np.ndarray:
        """Return the product of each column's residuals with `row_vector`."""
        self.compute_gram()
        return self._sum_over_rows(lambda rows, x: row_vector[rows] @ x, self.is_dropped.shape)

    def compensate_coef(self, coef: np.ndarray) -> AbsorbedParameters:
        """Return `coef` with the effects that cancel the projection of `X @ coef`, as of `compute_gram`."""
        return AbsorbedParameters(coef, -(self._group_effects @ coef), -(coef @ self._owned_effects))
