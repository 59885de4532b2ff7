"""Sums over risk sets that span the ranks, without gathering the rows on any rank.

Rows that share a stratum and a time form a *cell*. Cells are ordered by stratum and then by descending time, so that a
risk set is a prefix of its stratum. Each rank owns a range of cells. Rows are not moved: a rank sends its partial sum
for each cell to that cell's owner.
"""

import numpy as np

from mpilin.jit.compile import exact_kernel
from mpilin.linalg.exchange import sum_by_code
from mpilin.linalg.levels import Levels
from mpilin.parallel.communicator import Communicator

MIN_MARGIN = -1e300  # below every real margin, but finite so that subtracting it from itself gives 0
_SAMPLE_CELLS_PER_RANK = 64  # sample size for choosing the owners' ranges


@exact_kernel
def _accumulate_maximum(values: np.ndarray, strata: np.ndarray) -> None:
    for cell in range(1, len(values)):
        if strata[cell] == strata[cell - 1]:
            values[cell] = max(values[cell], values[cell - 1])


@exact_kernel
def _scan_linear_recurrence(
    rescale_factors: np.ndarray, values: np.ndarray, is_reversed: bool, carry: np.ndarray, out: np.ndarray
) -> None:
    """Write the rescaled cumulative sums of `values` to `out`.

    `carry` holds the sum from the preceding rank on entry, and the sum for the following rank on return.
    """
    if len(carry) == 1:  # keep the sum in a register, since each step waits for the last
        total = carry[0]
        for step in range(len(rescale_factors)):
            index = np.uint64(len(rescale_factors) - 1 - step if is_reversed else step)
            factor = rescale_factors[index]
            if not is_reversed and factor != 1:
                total *= factor
            total = out[index, 0] = total + values[index, 0]
            if is_reversed and factor != 1:
                total *= factor
        carry[0] = total
        return
    for step in range(len(rescale_factors)):
        cell = len(rescale_factors) - 1 - step if is_reversed else step
        for column in range(len(carry)):
            if is_reversed:
                out[cell, column] = values[cell, column] + carry[column]
                carry[column] = rescale_factors[cell] * out[cell, column]
            else:
                carry[column] = out[cell, column] = values[cell, column] + rescale_factors[cell] * carry[column]


def encode_strata(comm: Communicator, strata: np.ndarray | None, row_count: int) -> np.ndarray:
    """Return each row's stratum index in sorted order, or zeros if `strata` is None. Collective."""
    return np.zeros(row_count, np.int64) if strata is None else Levels(comm, strata).gather_global_codes()


def _compute_grouped_maximum(group_indices: np.ndarray, values: np.ndarray, group_count: int) -> np.ndarray:
    out = np.full(group_count, MIN_MARGIN)
    np.maximum.at(out, group_indices, values)
    return out


class RiskSets:
    """The distributed risk sets of survival data. Every method is collective.

    A per-cell array covers the cells that this rank owns.
    """

    def __init__(self, comm: Communicator, time: np.ndarray, event: np.ndarray, strata: np.ndarray | None) -> None:
        self.comm = comm
        self.is_event = event > 0
        stratum_codes = encode_strata(comm, strata, len(time))
        # Complex numbers sort lexicographically: by stratum, then by descending time.
        keys, self._cell_indices = np.unique(stratum_codes - 1j * time, return_inverse=True)
        self._slot_indices = 2 * self._cell_indices + self.is_event
        self._local_cell_count = len(keys)
        sample = np.sort(comm.allgatherv(keys[:: max(1, len(keys) // _SAMPLE_CELLS_PER_RANK)]))
        bounds = np.searchsorted(keys, sample[len(sample) * np.arange(1, comm.size) // comm.size])
        self._send_counts = np.diff(bounds, prepend=0, append=len(keys)).tolist()
        received_keys = comm.alltoall(np.split(keys, bounds))
        self._receive_counts = [len(rank_keys) for rank_keys in received_keys]
        owned_keys, self._owned_indices = np.unique(np.concatenate(received_keys), return_inverse=True)
        self.strata = np.ascontiguousarray(owned_keys.real)
        self.times = 0 - owned_keys.imag
        self.stratum_factors = self.compute_max_margins(np.zeros(len(time)))[2]  # 0 at a stratum's first cell, else 1

    def sum_by_cell(self, row_values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the per-cell sums of `row_values` (rows x columns) over all rows, and over the event rows."""
        column_count = row_values.shape[1]
        sums = sum_by_code(self._slot_indices, row_values, 2 * self._local_cell_count).reshape(
            self._local_cell_count, 2 * column_count
        )
        if self.comm.size > 1:
            sums = sum_by_code(
                self._owned_indices, self.comm.alltoallv(sums, self._send_counts, self._receive_counts), len(self.times)
            )
        return sums[:, :column_count] + sums[:, column_count:], sums[:, column_count:]

    def _scatter_from_owners(self, cell_values: np.ndarray) -> np.ndarray:
        if self.comm.size == 1:
            return cell_values
        return self.comm.alltoallv(
            cell_values.take(self._owned_indices, axis=0), self._receive_counts, self._send_counts
        )

    def scatter_to_rows(self, censored_values: np.ndarray, event_values: np.ndarray) -> np.ndarray:
        """Return each row's entry of `event_values` or `censored_values`, which are cells x columns."""
        slot_values = self._scatter_from_owners(np.concatenate([censored_values, event_values], axis=1))
        return slot_values.reshape(2 * self._local_cell_count, event_values.shape[1]).take(self._slot_indices, axis=0)

    def compute_max_margins(self, margins: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the maximum margin in each risk set, per row and per cell, and the per-cell rescale factors.

        Exponentials relative to that maximum cannot overflow, and their sum cannot underflow. A rescale factor converts
        a sum from the previous cell's maximum to this cell's, and is 0 at the start of a stratum.
        """
        comm = self.comm
        strata = self.strata
        max_margins = _compute_grouped_maximum(self._cell_indices, margins, self._local_cell_count)
        if comm.size > 1:
            max_margins = _compute_grouped_maximum(
                self._owned_indices, comm.alltoallv(max_margins, self._send_counts, self._receive_counts), len(strata)
            )
        _accumulate_maximum(max_margins, strata)
        last_cell = [strata[-1], max_margins[-1]] if len(strata) else [np.nan, MIN_MARGIN]
        preceding_cells = comm.allgatherv(np.array([last_cell]), [1] * comm.size)[: comm.rank]
        carried_maximum = preceding_cells[np.isin(preceding_cells[:, 0], strata[:1]), 1].max(initial=-np.inf)
        first_stratum = slice(0, np.searchsorted(strata, strata[0], "right") if len(strata) else 0)
        max_margins[first_stratum] = np.maximum(max_margins[first_stratum], carried_maximum)
        previous_maxima = np.append(carried_maximum, np.where(strata[1:] == strata[:-1], max_margins[:-1], -np.inf))[
            : len(strata)
        ]
        return (
            self._scatter_from_owners(max_margins)[self._cell_indices],
            max_margins,
            np.exp(previous_maxima - max_margins),
        )

    def compute_cumulative_sums(
        self, rescale_factors: np.ndarray, cell_values: np.ndarray, is_reversed: bool = False
    ) -> np.ndarray:
        """Sum `cell_values` over each cell's risk set or, if `is_reversed`, the cells whose risk sets contain it.

        `rescale_factors` are those of `compute_max_margins`.
        """
        comm = self.comm
        cell_values = np.ascontiguousarray(cell_values)
        out = np.empty(cell_values.shape)
        carry = np.zeros(cell_values.shape[1])
        _scan_linear_recurrence(rescale_factors, cell_values, is_reversed, carry, out)
        if comm.size > 1:
            rank_carries = comm.allgatherv(np.append(rescale_factors.prod(), carry)[None], [1] * comm.size)
            carry[:] = 0
            for rank_carry in rank_carries[: comm.rank : -1] if is_reversed else rank_carries[: comm.rank]:
                carry = rank_carry[0] * carry + rank_carry[1:]
            _scan_linear_recurrence(rescale_factors, cell_values, is_reversed, carry, out)
        return out
