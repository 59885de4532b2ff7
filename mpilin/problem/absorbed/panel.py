"""The distribution of rows by their level of the largest factor, so that each such group is on one rank.

The other factors' levels are numbered consecutively, the small factors' first, and each rank owns a range of them.
"""

from typing import NamedTuple

import numpy as np

from mpilin.linalg.exchange import CODE_DTYPE, OwnerExchange
from mpilin.linalg.levels import Levels, factorize_values
from mpilin.linalg.redistribute import exchange_block
from mpilin.linalg.reshape import compute_starts, stack_blocks, take_major, transpose_block
from mpilin.linalg.storage.blocks import Block, Ones
from mpilin.parallel import threads
from mpilin.parallel.communicator import Communicator

_MAX_SMALL_LEVELS = 256  # total over the small factors; one rank inverts their dense matrix in milliseconds


def _sort_by_code(codes: np.ndarray, code_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the start offset of each code and the indices that sort `codes`, by counting sort."""
    by_code = transpose_block(Ones(np.arange(len(codes) + 1), codes, code_count))
    assert isinstance(by_code, Ones)
    return by_code.starts, by_code.indices


class RowRedistributor:
    """An exchange that sends rows to the ranks that own their levels, sorted by level. Every method is collective."""

    def __init__(self, levels: Levels, is_retained: np.ndarray, shard_rows: np.ndarray | None) -> None:
        """Plan the exchange of the rows of `levels` in the mask `is_retained`.

        `shard_rows` maps the rows of `levels` to rows of the shard; None means the identity.
        """
        self._comm = comm = levels.comm
        exchange = levels.exchange
        ones = [1] * comm.size
        starts, order = _sort_by_code(
            np.where(is_retained, levels.codes, CODE_DTYPE(levels.local_level_count)), levels.local_level_count + 1
        )
        self._rows = order[: starts[-2]].astype(np.int64)
        self._shard_rows = self._rows if shard_rows is None else shard_rows[self._rows]
        self._bounds = starts[compute_starts(np.array(exchange.send_counts))]
        self._send_counts = np.diff(self._bounds).tolist()
        self._receive_counts = comm.alltoallv(np.array(self._send_counts), ones, ones).tolist()
        sizes = comm.alltoallv(np.diff(starts[:-1]), exchange.send_counts, exchange.receive_counts)
        self.starts = starts[:-1]
        self._order = None
        if comm.size > 1:
            self.starts, order = _sort_by_code(np.repeat(exchange.owned_indices, sizes), exchange.owned_count)
            self._order = order.astype(np.int64)

    def redistribute_vector(self, row_vector: np.ndarray) -> np.ndarray:
        """Return `row_vector`, which has one entry per row of `levels`, in the panel's row order."""
        received_values = self._comm.alltoallv(row_vector.take(self._rows), self._send_counts, self._receive_counts)
        return received_values if self._order is None else received_values.take(self._order)

    def redistribute_block(self, block_holder: list[Block]) -> Block:
        """Return the shard's block in the panel's row order, popping it from `block_holder` to free it early."""
        comm = self._comm
        block = block_holder.pop()
        rows_by_rank = np.split(self._shard_rows, self._bounds[1:-1])
        received_blocks = {
            source: exchange_block(
                comm, take_major(block, rows_by_rank[destination]), destination, source, block.minor_size
            )
            for destination, source in comm.iterate_peer_pairs()
        }
        del block
        stacked_block = stack_blocks([received_blocks.pop(source) for source in range(comm.size)])
        return stacked_block if self._order is None else take_major(stacked_block, self._order)


class RowGroups(NamedTuple):
    """Rows in contiguous groups that share a level of the largest factor. A group may be empty."""

    starts: np.ndarray
    codes: np.ndarray  # other factors x rows: indices into `level_ids`
    level_ids: np.ndarray  # global ids of the other factors' levels in these rows, and of all small factors' levels
    exchange: OwnerExchange


class Panel:
    """The group and level indices of the redistributed rows. Construction is collective.

    A mover is a group whose rows span several levels of a large factor; any other group is a stayer.
    """

    def __init__(self, factors: list[Levels], largest_index: int, redistributor: RowRedistributor) -> None:
        self.comm: Communicator = factors[0].comm
        self.largest_index = largest_index
        self.other_indices = sorted(
            (factor_index for factor_index in range(len(factors)) if factor_index != largest_index),
            key=lambda factor_index: factors[factor_index].level_count,
        )
        self.level_offsets = compute_starts(
            np.array([factors[factor_index].level_count for factor_index in self.other_indices], np.int64)
        )
        self.small_factor_count = int(np.count_nonzero(self.level_offsets[1:] <= _MAX_SMALL_LEVELS))
        self.small_level_count = small_level_count = int(self.level_offsets[self.small_factor_count])
        self.has_large_factors = self.small_factor_count < len(self.other_indices)
        self.bounds = small_level_count + np.array(
            threads.compute_even_bounds(int(self.level_offsets[-1]) - small_level_count, self.comm.size)
        )
        self.bounds[0] = 0  # so rank 0 owns the small factors
        starts = redistributor.starts
        sizes = np.diff(redistributor.starts)
        self.row_groups = np.repeat(np.arange(len(sizes), dtype=CODE_DTYPE), sizes)  # the group index of each row
        codes = np.empty((len(self.other_indices), starts[-1]), CODE_DTYPE)
        level_ids = [np.arange(small_level_count)]
        for factor_position, factor_index in enumerate(self.other_indices):
            row_levels = (
                redistributor.redistribute_vector(factors[factor_index].gather_global_codes())
                + self.level_offsets[factor_position]
            )
            self._encode_factor(factor_position, row_levels, codes, level_ids)
        self.all_groups = self._build_groups(starts, codes, level_ids)
        self.is_mover = self._find_movers(codes[self.small_factor_count :], len(sizes))
        self.is_mover_row = np.repeat(self.is_mover, sizes)
        codes = codes[:, self.is_mover_row].copy()
        level_ids = [np.arange(small_level_count)]
        for factor_position in range(len(self.other_indices)):
            self._encode_factor(factor_position, self.all_groups.level_ids[codes[factor_position]], codes, level_ids)
        self.mover_groups = self._build_groups(compute_starts(sizes[self.is_mover]), codes, level_ids)

    def _encode_factor(
        self, factor_position: int, row_levels: np.ndarray, codes: np.ndarray, level_ids: list[np.ndarray]
    ) -> None:
        if factor_position < self.small_factor_count:
            codes[factor_position] = row_levels
        else:
            used_levels, codes[factor_position] = factorize_values(row_levels)
            codes[factor_position] += CODE_DTYPE(sum(map(len, level_ids)))
            level_ids.append(used_levels)

    def _build_groups(self, starts: np.ndarray, codes: np.ndarray, level_ids: list[np.ndarray]) -> RowGroups:
        used_levels = np.concatenate(level_ids)
        return RowGroups(starts, codes, used_levels, OwnerExchange.from_indices(self.comm, used_levels, self.bounds))

    def _find_movers(self, codes: np.ndarray, group_count: int) -> np.ndarray:
        """Return the mask of groups whose rows span several levels of a large factor, like workers who change firm."""
        has_level_change = (codes[:, 1:] != codes[:, :-1]).any(axis=0) & (self.row_groups[1:] == self.row_groups[:-1])
        is_mover = np.zeros(group_count, bool)
        is_mover[self.row_groups[1:][has_level_change]] = True
        return is_mover
