"""Depth-first growth of one subtree in a single thread."""

import numpy as np

from mpilin.jit.compile import exact_inline, exact_kernel
from mpilin.trees.bins import Bins, Codes
from mpilin.trees.fixed_point import FixedPointTargets, SplitRule
from mpilin.trees.histogram import (
    clear_histogram,
    count_splittable_rows,
    fill_histogram,
    subtract_histogram,
    sum_targets,
)
from mpilin.trees.nodes import COLUMN_COUNT, DEPTH, LEAF, LEFT, SET_SIZE, SET_START, partition_rows
from mpilin.trees.search import NO_SPLIT, find_best_split

_SCRATCH_POOL_INDEX = 0  # the pool's histogram that no node may keep while others are processed


@exact_inline
def _acquire_histogram(is_in_use: np.ndarray) -> int:
    """Mark a free histogram as in use and return its pool index, or `_SCRATCH_POOL_INDEX` if none is free."""
    for pool_index in range(1, len(is_in_use)):
        if not is_in_use[pool_index]:
            is_in_use[pool_index] = True
            return pool_index
    return _SCRATCH_POOL_INDEX


@exact_kernel
def grow_subtree(
    codes: Codes,
    targets: FixedPointTargets,
    rows: np.ndarray,
    depth: int,
    bins: Bins,
    rule: SplitRule,
    windows: np.ndarray,
    identity_order: np.ndarray,
    cells: np.ndarray,
    used_bits: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """Grow a subtree from `rows`, with its root at `depth`, and return its node table and bin sets.

    `cells` and `used_bits` are a pool of histograms, which are zero on entry and on return. The smaller child is
    processed first, so at most log2(rows) nodes are pending at any depth. Its histogram is built from its rows, and the
    larger child's is the parent's minus that one.
    """
    table = np.zeros((2 * (len(rows) // rule.min_leaf) + 1, COLUMN_COUNT), np.int64)
    node_count = 1
    bin_sets = np.empty_like(identity_order)
    left_bins = np.empty_like(identity_order)
    bin_sets_length = 0
    totals = np.empty(rule.channel_count, np.int64)
    label_range = np.empty(2, np.int64)
    is_in_use = np.zeros(len(cells), np.bool_)
    is_single_window = len(windows) == 2
    table[0, DEPTH] = depth
    # Pending nodes, as (node, start in `rows`, stop in `rows`, pool index of its histogram or -1).
    stack = [(0, 0, len(rows), -1)]
    while stack:
        node, start, stop, pool_index = stack.pop()
        split = table[node]
        node_rows = rows[start:stop]
        best_gain = NO_SPLIT
        split[LEFT] = LEAF
        square_sum = sum_targets(targets, node_rows, totals, label_range)
        if count_splittable_rows(rule, totals, label_range, split[DEPTH]):
            has_histogram = pool_index >= 0
            pool_index = pool_index if pool_index >= 0 else _acquire_histogram(is_in_use)
            for index in range(len(windows) - 1):
                window = windows[index : index + 2]
                if index:
                    clear_histogram(cells[pool_index], used_bits[pool_index], rule.channel_count)
                if not has_histogram:
                    fill_histogram(
                        cells[pool_index], used_bits[pool_index], codes, targets, node_rows, window, rule.channel_count
                    )
                best_gain = find_best_split(
                    cells[pool_index],
                    used_bits[pool_index],
                    window,
                    bins,
                    rule,
                    totals,
                    square_sum,
                    identity_order,
                    best_gain,
                    split,
                    left_bins,
                )
        if best_gain > NO_SPLIT:
            if bin_sets_length + split[SET_SIZE] > len(bin_sets):
                bin_sets = np.concatenate((bin_sets, bin_sets))
            for index in range(split[SET_SIZE]):
                bin_sets[bin_sets_length + index] = left_bins[index]
            split[LEFT] = node_count
            split[SET_START] = bin_sets_length
            table[node_count, DEPTH] = table[node_count + 1, DEPTH] = split[DEPTH] + 1
            middle = start + partition_rows(codes, node_rows, table, node, bin_sets)
            small_child = (node_count, start, middle)
            large_child = (node_count + 1, middle, stop)
            if middle - start > stop - middle:
                small_child, large_child = large_child, small_child
            node_count = node_count + 2
            bin_sets_length = bin_sets_length + split[SET_SIZE]
            small_pool_index = -1
            large_pool_index = -1
            can_split = split[DEPTH] + 1 < rule.max_depth and large_child[2] - large_child[1] >= 2 * rule.min_leaf
            if is_single_window and can_split and pool_index != _SCRATCH_POOL_INDEX:
                small_pool_index = _acquire_histogram(is_in_use)
                large_pool_index = pool_index
                pool_index = -1
                child_cells = cells[small_pool_index]
                child_used_bits = used_bits[small_pool_index]
                fill_histogram(
                    child_cells,
                    child_used_bits,
                    codes,
                    targets,
                    rows[small_child[1] : small_child[2]],
                    windows,
                    rule.channel_count,
                )
                subtract_histogram(
                    cells[large_pool_index],
                    used_bits[large_pool_index],
                    child_cells,
                    child_used_bits,
                    rule.channel_count,
                )
            stack.append((*large_child, large_pool_index))
            stack.append((*small_child, small_pool_index))
        if pool_index >= 0:
            clear_histogram(cells[pool_index], used_bits[pool_index], rule.channel_count)
            is_in_use[pool_index] = False
    return table[:node_count].copy(), bin_sets[:bin_sets_length].copy()
