"""Distributed factorisation of a categorical column, such as firm ids, whose levels may not fit on one rank.

Each rank owns a range of the levels. Levels are numbered in sorted order, so codes do not depend on the rank count.
"""

from typing import Any

import numpy as np

from mpilin.jit.compile import kernel
from mpilin.jit.random import hash_integer
from mpilin.linalg.exchange import CODE_DTYPE, OwnerExchange, count_per_bucket, send_keys_to_owners, sum_by_code
from mpilin.linalg.reshape import compute_starts
from mpilin.parallel.communicator import Communicator

_SAMPLE_ROWS_PER_RANK = 1024  # enough to balance the owners' ranges to within a few percent


@kernel
def _assign_codes(words: np.ndarray, hash_table: np.ndarray, codes: np.ndarray, first_rows: np.ndarray) -> int:
    """Assign codes to the distinct rows of `words` in order of first appearance, and return their count.

    `hash_table` stores code + 1, so that 0 marks an empty slot.
    """
    level_count = 0
    mask = np.uint64(len(hash_table) - 1)
    for row in range(len(words)):
        row_hash: Any = np.uint64(0)
        for word_index in range(words.shape[1]):
            row_hash = row_hash * np.uint64(0x100000001B3) + np.uint64(words[row, word_index])
        slot = hash_integer(row_hash, 0) & mask
        while hash_table[slot]:
            first_row = first_rows[hash_table[slot] - 1]
            differs = False
            for word_index in range(words.shape[1]):
                differs |= words[row, word_index] != words[first_row, word_index]
            if not differs:
                break
            slot = (slot + np.uint64(1)) & mask
        if not hash_table[slot]:
            first_rows[level_count] = row
            level_count += 1
            hash_table[slot] = level_count
        codes[row] = hash_table[slot] - 1
    return level_count


def _factorize_integer_range(values: np.ndarray, min_value: int, range_size: int) -> tuple[np.ndarray, np.ndarray]:
    offsets = values - min_value if min_value else values
    is_present = np.zeros(range_size, bool)
    is_present[offsets] = True
    return np.flatnonzero(is_present) + min_value, (np.cumsum(is_present, dtype=CODE_DTYPE) - CODE_DTYPE(1))[offsets]


def factorize_values(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return `np.unique(values, return_inverse=True)`, computed by sorting only the distinct values."""
    row_count = len(values)
    if not row_count:
        return values, np.zeros(0, CODE_DTYPE)
    if (
        values.dtype == np.int64
        and (range_size := int(values.max()) - (min_value := int(values.min())) + 1) <= 4 * row_count
    ):
        return _factorize_integer_range(values, min_value, range_size)
    codes = np.empty(row_count, CODE_DTYPE)
    first_rows = np.empty(row_count, CODE_DTYPE)
    hash_table = np.zeros(2 << row_count.bit_length(), CODE_DTYPE)
    level_count = _assign_codes(
        np.ascontiguousarray(values).view(np.uint32).reshape(row_count, -1), hash_table, codes, first_rows
    )
    keys = values[first_rows[:level_count]]
    sorted_codes = np.empty(level_count, CODE_DTYPE)
    order = np.argsort(keys)
    sorted_codes[order] = np.arange(level_count)
    return keys[order], sorted_codes[codes]


def _normalize_dtype(comm: Communicator, values: np.ndarray) -> np.ndarray:
    """Convert `values` to a dtype that all ranks share, in which equal values have equal bits. Collective."""
    dtype = np.result_type(*comm.allgather(values.dtype))
    if dtype.kind == "f":
        return values.astype(np.float64, copy=False) + 0.0  # adding 0.0 turns -0.0 into 0.0
    return values.astype(dtype if dtype.kind == "U" or dtype == np.uint64 else np.int64, copy=False)


class Levels:
    """The distinct values of a column, partitioned into ranges of about equal row count, one per rank.

    Every method is collective.
    """

    def __init__(self, comm: Communicator, values: np.ndarray) -> None:
        """Factorise `values`: one number or numpy string per local row. At least one rank must have a row."""
        values = _normalize_dtype(comm, values)
        local_levels, self.codes = factorize_values(values)  # each row's index in `local_levels`
        sample = np.sort(comm.allgatherv(values[:: len(values) // _SAMPLE_ROWS_PER_RANK + 1]))
        splitters = sample[len(sample) * np.arange(1, comm.size) // comm.size]
        send_counts, receive_counts, received_levels = send_keys_to_owners(
            comm, local_levels, count_per_bucket(local_levels, splitters)
        )
        self.owned_levels, owned_indices = (
            factorize_values(received_levels)
            if comm.size > 1
            else (local_levels, np.arange(len(local_levels), dtype=CODE_DTYPE))
        )
        self.comm = comm
        self.exchange = OwnerExchange(comm, send_counts, receive_counts, owned_indices, len(self.owned_levels))
        self.bounds = compute_starts(comm.allgatherv(np.array([len(self.owned_levels)]), [1] * comm.size))
        self.level_count = int(self.bounds[-1])
        self.local_level_count = len(local_levels)

    def gather_global_codes(self, rows: np.ndarray | slice = slice(None)) -> np.ndarray:
        """Return the level of each of `rows`, as an index into the sorted levels of all ranks."""
        return self.scatter_to_rows(np.arange(*self.bounds[self.comm.rank : self.comm.rank + 2]), rows)

    def scatter_to_rows(self, level_values: np.ndarray, rows: np.ndarray | slice = slice(None)) -> np.ndarray:
        """Return, for each of `rows`, its level's entry of `level_values`, which is indexed by owned level."""
        return self.exchange.scatter_from_owners(level_values)[self.codes[rows]]

    def sum_by_level(self, row_values: np.ndarray, rows: np.ndarray | slice = slice(None)) -> np.ndarray:
        """Return the sum of `row_values` for each owned level. `row_values` is aligned with `rows`."""
        return self.exchange.reduce_to_owners(sum_by_code(self.codes[rows], row_values, self.local_level_count))

    def compute_minima(self, row_values: np.ndarray) -> np.ndarray:
        """Return the minimum of the integers `row_values` over each owned level's rows."""
        local_minima = np.full(self.local_level_count, np.iinfo(np.int64).max)
        np.minimum.at(local_minima, self.codes, row_values)
        minima = np.full(len(self.owned_levels), np.iinfo(np.int64).max)
        np.minimum.at(minima, self.exchange.owned_indices, self.exchange.send_to_owners(local_minima))
        return minima

    def is_constant_within_levels(self, row_values: np.ndarray, rows: np.ndarray | slice = slice(None)) -> bool:
        """Return whether the integers `row_values`, aligned with `rows`, are constant within every level."""
        codes = self.codes[rows]
        representatives = np.zeros((self.local_level_count, 2))
        representatives[:, 0][codes] = row_values
        representatives[:, 1][codes] = 1
        totals, rank_counts = self.exchange.scatter_from_owners(self.exchange.reduce_to_owners(representatives)).T
        return not self.comm.allreduce_max(((totals / np.maximum(rank_counts, 1))[codes] != row_values).any())
