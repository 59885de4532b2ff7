"""A fitted tree as flat arrays, and the kernels that route rows to its leaves."""

from typing import Any, NamedTuple

import numpy as np

from mpilin.jit.compile import exact_inline, exact_kernel, inline_methods
from mpilin.linalg.storage.blocks import Block, find_lower_bound, get_major_size
from mpilin.linalg.storage.streamed import iterate_chunks
from mpilin.parallel import threads

_TILE_ROWS = 64  # rows that descend together, so that their memory latencies overlap


class Tree(NamedTuple):
    """A fitted binary decision tree, as arrays with one entry per node.

    Nodes are in level order, with the root at index 0. At internal node i, a row whose value of `feature[i]` is x goes
    to `left[i]` if the condition below holds, and otherwise to `left[i] + 1`::

        missing_left[i]            if x is NaN
        x in get_left_levels(i)    if the split is categorical
        x <= threshold[i]          otherwise

    Every rank stores the full tree, and no operation on it is collective.

    Attributes
    ----------
    left : ndarray of shape (nodes,)
        The index of the left child, or -1 at a leaf.
    feature : ndarray of shape (nodes,)
        The index of the split feature, or -1 at a leaf.
    threshold : ndarray of shape (nodes,)
        The largest value that goes left; NaN at a leaf and at a categorical split.
    missing_left : ndarray of bool, of shape (nodes,)
        Whether missing values go left.
    level_starts : ndarray of shape (nodes + 1,)
        Offsets into `levels`: node i sends `levels[level_starts[i] : level_starts[i + 1]]` left.
    levels : ndarray of shape (level_starts[-1],)
        The level codes of all categorical splits, ascending within each node.
    rows : ndarray of shape (nodes,)
        The number of training rows that reach the node.
    weight : ndarray of shape (nodes,)
        The total weight of those rows.
    value : ndarray of shape (nodes, classes) or (nodes, 1)
        Each class's fraction of the weight, or the mean label for a regression.
    impurity : ndarray of shape (nodes,)
        The Gini impurity, the entropy in bits, or the variance.
    """

    left: np.ndarray
    feature: np.ndarray
    threshold: np.ndarray
    missing_left: np.ndarray
    level_starts: np.ndarray
    levels: np.ndarray
    rows: np.ndarray
    weight: np.ndarray
    value: np.ndarray
    impurity: np.ndarray

    def get_left_levels(self, node: int) -> np.ndarray:
        """Return the ascending level codes that `node` sends left; empty unless its split is categorical."""
        return self.levels[self.level_starts[node] : self.level_starts[node + 1]]


@exact_inline
def contains_sorted(sorted_values: np.ndarray, start: Any, stop: Any, value: Any) -> bool:
    """Return whether `value` occurs in `sorted_values[start:stop]`, by binary search."""
    index = find_lower_bound(sorted_values, start, stop, value)
    return index < np.int64(stop) and sorted_values[index] == value


@exact_inline
def _get_feature_value(block: Block, row: int, feature: int) -> Any:
    entry_index = block.seek_index(row, feature)
    if entry_index < block.get_span(row)[1] and np.int64(block.get_entry(row, entry_index)[0]) == feature:
        return np.float64(block.get_entry(row, entry_index)[1])
    return 0.0


@inline_methods
class _ValueRouter(NamedTuple):
    block: Block
    tree: Tree

    def get_left_child(self, node: Any) -> Any:
        return self.tree.left[node]

    def should_go_left(self, row: Any, node: Any) -> Any:
        tree = self.tree
        value = _get_feature_value(self.block, row, tree.feature[node])
        threshold = tree.threshold[node]
        if value != value:
            return tree.missing_left[node]
        if threshold != threshold:
            return contains_sorted(tree.levels, tree.level_starts[node], tree.level_starts[np.int64(node) + 1], value)
        return value <= threshold


@exact_kernel
def _traverse_range(router: Any, row_start: int, row_stop: int, leaves: np.ndarray) -> None:
    active_rows = np.empty(_TILE_ROWS, np.uint64)
    for tile_start in range(row_start, row_stop, _TILE_ROWS):
        active_count = min(_TILE_ROWS, row_stop - tile_start)
        for index in range(active_count):
            active_rows[index] = tile_start + index
            leaves[tile_start + index] = 0
        while active_count and router.get_left_child(0) >= 0:
            next_active_count = 0
            for index in range(active_count):
                row = active_rows[np.uint64(index)]
                node = np.uint64(leaves[row])
                child = router.get_left_child(node) + 1 - np.int64(router.should_go_left(np.int64(row), node))
                leaves[row] = child
                active_rows[np.uint64(next_active_count)] = row
                next_active_count += router.get_left_child(np.uint64(child)) >= 0
            active_count = next_active_count


def traverse_tree(router: Any, row_count: int) -> np.ndarray:
    """Return the leaf index of each of `row_count` rows. `router` provides `get_left_child` and `should_go_left`."""
    leaves = np.empty(row_count, np.uint32)
    threads.map_even_ranges(
        row_count, lambda row_start, row_stop: _traverse_range(router, row_start, row_stop, leaves), cost=16
    )
    return leaves


def find_leaves(tree: Tree, block: Block) -> np.ndarray:
    """Return the index of the leaf of `tree` that each row of `block` reaches."""
    chunk_leaves = [
        traverse_tree(_ValueRouter(chunk, tree), get_major_size(chunk)) for _, chunk in iterate_chunks(block)
    ]
    return chunk_leaves[0] if len(chunk_leaves) == 1 else np.concatenate(chunk_leaves)
