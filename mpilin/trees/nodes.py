"""The node table of a tree during growth, with splits expressed in bin indices."""

from typing import Any, NamedTuple

import numpy as np

from mpilin.jit.compile import exact_inline, exact_kernel, inline_methods
from mpilin.linalg.reshape import compute_starts
from mpilin.trees.bins import Bins, Codes
from mpilin.trees.tree import contains_sorted, traverse_tree

# Columns of the node table. LEFT is the left child's index. A threshold split sends left the bins up to CUT, and
# EXTRA_LEFT_BIN (the missing-value bin, or -1). A categorical split has SET_SIZE > 0, and sends left its bin set,
# `NodeTable.sets[SET_START : SET_START + SET_SIZE]`.
LEFT, DEPTH, FEATURE, CUT, EXTRA_LEFT_BIN, MISSING_LEFT, SET_START, SET_SIZE = range(8)
COLUMN_COUNT = 8
# Sentinels in the column LEFT. An open node may still be split.
LEAF = -1
OPEN = -2
PREFETCH_DISTANCE = 16  # rows processed during the latency of one memory load


@exact_inline
def _should_go_left(codes: Codes, row: Any, table: np.ndarray, node: Any, bin_sets: np.ndarray) -> bool:
    bin_index = codes.get_feature_bin(row, table[node, FEATURE])
    if table[node, SET_SIZE]:
        return contains_sorted(
            bin_sets, table[node, SET_START], table[node, SET_START] + table[node, SET_SIZE], bin_index
        )
    return (bin_index <= table[node, CUT]) | (bin_index == table[node, EXTRA_LEFT_BIN])


@exact_kernel
def partition_rows(codes: Codes, rows: np.ndarray, table: np.ndarray, node: int, bin_sets: np.ndarray) -> Any:
    """Partition `rows` in place by the split of `node`, left rows first, and return the number of left rows.

    The partition is stable, which preserves memory locality.
    """
    right_rows = np.empty_like(rows)
    feature = table[node, FEATURE]
    left_count = np.uint64(0)
    for index in range(np.uint64(len(rows))):
        codes.prefetch_row(
            rows[np.minimum(np.int64(index) + 2 * PREFETCH_DISTANCE, len(rows) - 1)], feature, feature + 1
        )
        row = rows[index]
        rows[left_count] = row
        right_rows[index - left_count] = row
        left_count += np.uint64(_should_go_left(codes, row, table, np.uint64(node), bin_sets))
    for index in range(left_count, np.uint64(len(rows))):
        rows[index] = right_rows[index - left_count]
    return np.int64(left_count)


@inline_methods
class _BinRouter(NamedTuple):
    codes: Codes
    table: np.ndarray
    sets: np.ndarray

    def get_left_child(self, node: Any) -> Any:
        return self.table[node, LEFT]

    def should_go_left(self, row: Any, node: Any) -> Any:
        return _should_go_left(self.codes, row, self.table, node, self.sets)


def _append_with_growth(array: np.ndarray, used_count: int, new_items: np.ndarray) -> np.ndarray:
    if used_count + len(new_items) > len(array):
        old_array = array
        array = np.empty((2 * (used_count + len(new_items)), *array.shape[1:]), array.dtype)
        array[:used_count] = old_array[:used_count]
    array[used_count : used_count + len(new_items)] = new_items
    return array


def make_open_nodes(depths: np.ndarray) -> np.ndarray:
    """Return a table with one open node for each of `depths`."""
    table = np.zeros((len(depths), COLUMN_COUNT), np.int64)
    table[:, LEFT] = OPEN
    table[:, DEPTH] = depths
    return table


class NodeTable:
    """The nodes and categorical bin sets of a growing tree, identical on all ranks.

    `table` has one row per node. `sets` concatenates the bin sets: the bins that each categorical split sends left.
    A node's right child is at the index of its left child plus 1.
    """

    def __init__(self, table: np.ndarray | None = None, sets: np.ndarray | None = None) -> None:
        """Take ownership of `table` and `sets`, since every rank would repeat any copy of a deep tree's table."""
        self._table_buffer = self.table = make_open_nodes(np.zeros(1)) if table is None else table
        self._sets_buffer = self.sets = np.zeros(0, np.int64) if sets is None else sets

    def get_arrays(self) -> dict[str, np.ndarray]:
        """Return the constructor arguments `table` and `sets` by name, without copying them."""
        return {"table": self.table, "sets": self.sets}

    def attach_subtrees(
        self, node_indices: np.ndarray, node_counts: np.ndarray, subtree_tables: np.ndarray, bin_sets: np.ndarray
    ) -> None:
        """Replace each of `node_indices` by a subtree from the concatenated `subtree_tables` and `bin_sets`.

        Subtree i has `node_counts[i]` nodes, whose node and set indices start from 0. `subtree_tables` is modified.
        """
        root_indices = compute_starts(node_counts)[:-1]
        child_index_offsets = np.repeat(len(self.table) + root_indices - np.arange(len(node_counts)) - 1, node_counts)
        subtree_tables[:, LEFT] += np.where(subtree_tables[:, LEFT] >= 0, child_index_offsets, 0)
        subtree_tables[:, SET_START] += len(self.sets) + np.repeat(
            compute_starts(subtree_tables[:, SET_SIZE])[root_indices], node_counts
        )
        self.table[node_indices] = subtree_tables[root_indices]
        descendants = np.delete(subtree_tables, root_indices, axis=0)
        self._table_buffer = _append_with_growth(self._table_buffer, len(self.table), descendants)
        self._sets_buffer = _append_with_growth(self._sets_buffer, len(self.sets), bin_sets)
        self.table, self.sets = (
            self._table_buffer[: len(self.table) + len(descendants)],
            self._sets_buffer[: len(self.sets) + len(bin_sets)],
        )

    def find_leaves(self, codes: Codes, row_count: int) -> np.ndarray:
        """Return the index of the leaf or open node that each of the `row_count` rows of `codes` reaches."""
        return traverse_tree(_BinRouter(codes, self.table, self.sets), row_count)

    def to_level_order(self) -> "NodeTable":
        """Return a copy with the nodes in level order, which is independent of the order of growth."""
        levels = [np.zeros(1, np.int64)]
        while len(left := (left := self.table[levels[-1], LEFT])[left >= 0]):
            levels.append(np.column_stack([left, left + 1]).ravel())
        table = self.table.take(np.concatenate(levels), axis=0)
        is_internal = table[:, LEFT] >= 0
        table[:, LEFT] = np.where(is_internal, 2 * np.cumsum(is_internal) - 1, LEAF)
        starts = compute_starts(table[:, SET_SIZE])
        set_indices = np.arange(starts[-1]) + np.repeat(table[:, SET_START] - starts[:-1], table[:, SET_SIZE])
        table[:, SET_START] = starts[:-1]
        return NodeTable(table, self.sets[set_indices])

    def build_split_arrays(self, bins: Bins) -> dict[str, np.ndarray]:
        """Return the fields of `Tree` that define the splits, by name. The table must be in level order."""
        table = self.table
        is_internal = self.table[:, LEFT] >= 0
        is_numeric = is_internal & (table[:, SET_SIZE] == 0)
        threshold = np.full(len(table), np.nan)
        threshold[is_numeric] = bins.upper_edge[table[is_numeric, CUT]]
        return {
            "left": table[:, LEFT].copy(),
            "feature": np.where(is_internal, table[:, FEATURE], -1),
            "threshold": threshold,
            "missing_left": is_numeric & (table[:, MISSING_LEFT] > 0),
            "level_starts": compute_starts(table[:, SET_SIZE]),
            "levels": self.sets - bins.feature_starts[bins.feature[self.sets]],
        }
