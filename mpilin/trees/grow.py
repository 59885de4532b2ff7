"""Distributed tree growth, following PLANET (Panda et al. 2009).

Large nodes grow together, one level at a time: each thread accumulates its rows into histograms, a reduce-scatter gives
each rank the sums for a range of features, and the ranks compare their best splits. Small nodes are deferred to the
end, when each one's subtree is grown on a single rank.
"""

from collections.abc import Generator
from functools import partial
from itertools import pairwise

import numpy as np

from mpilin.linalg.reshape import compute_starts
from mpilin.linalg.storage.blocks import compute_balanced_bounds, count_bytes, get_major_size
from mpilin.parallel import threads
from mpilin.trees import local
from mpilin.trees.bins import make_codes
from mpilin.trees.histogram import ALL_USED, count_splittable_rows, fill_histogram, sum_targets
from mpilin.trees.local import GrowthContext, OpenNode
from mpilin.trees.nodes import DEPTH, FEATURE, LEAF, LEFT, OPEN, SET_SIZE, NodeTable, make_open_nodes, partition_rows
from mpilin.trees.search import NO_SPLIT, find_best_split

# Subtrees per thread. More improve the load balance, but increase the number of large nodes.
_MIN_SUBTREES = 2
_MAX_SUBTREES = 8
# Minimum ratio of a subtree's row bytes to a histogram's bytes. Below it, large nodes cost more than load imbalance.
_HISTOGRAMS_PER_SUBTREE = 4
_MIN_LOCAL_ROWS = 4096
_BATCH_BYTES = 32 << 20  # bytes of rows that a thread processes between two checkpoint opportunities


def _partition_by_bins(feature_starts: np.ndarray, partition_count: int) -> np.ndarray:
    """Return the feature bounds of `partition_count` ranges with about equal bin counts."""
    return np.array(compute_balanced_bounds(feature_starts - feature_starts[0], partition_count))


class _TreeLevel:
    """The open nodes of one level, and the best splits found for the large ones. The constructor is collective."""

    def __init__(self, context: GrowthContext, nodes: NodeTable, frontier: list[OpenNode], max_local_rows: int) -> None:
        self.context = context
        self.nodes = nodes
        self.partition_count = len(frontier[0].row_partitions)
        self.codes = make_codes(context.binned, context.bins)
        depths = nodes.table[[open_node.node for open_node in frontier], DEPTH]
        # The extra channel is the sum of squares.
        totals = np.empty((self.partition_count, len(frontier), context.rule.channel_count + 1), np.int64)
        label_ranges = np.empty((self.partition_count, len(frontier), 2), np.int64)

        def sum_partition(partition_index: int) -> None:
            for node_index, open_node in enumerate(frontier):
                node_totals = totals[partition_index, node_index]
                node_totals[-1] = sum_targets(
                    context.targets,
                    open_node.row_partitions[partition_index],
                    node_totals[:-1],
                    label_ranges[partition_index, node_index],
                )

        threads.run_partitions(sum_partition, self.partition_count)
        sums = context.comm.allreduce_sum_inplace(totals.sum(axis=0))
        label_range = context.comm.allreduce_max_inplace(label_ranges.max(axis=0))
        self.totals = sums[:, :-1]
        self.square_sums = sums[:, -1]
        self.frontier = [
            open_node._replace(
                row_count=count_splittable_rows(
                    context.rule, self.totals[node_index], label_range[node_index], depths[node_index]
                )
            )
            for node_index, open_node in enumerate(frontier)
        ]
        self.large_indices = [
            node_index for node_index, open_node in enumerate(self.frontier) if open_node.row_count > max_local_rows
        ]
        self.small_nodes = [open_node for open_node in self.frontier if 0 < open_node.row_count <= max_local_rows]
        self.best_gains = dict.fromkeys(self.large_indices, NO_SPLIT)
        self.splits = make_open_nodes(depths)
        # For each frontier index with a split, the bins that go left; empty for a threshold split.
        self.left_bins_by_node: dict[int, np.ndarray] = {}

    def _build_histograms(self, batch: list[int], window: np.ndarray, rank_feature_bounds: np.ndarray) -> np.ndarray:
        """Return the histograms of the frontier indices `batch`, summed over all ranks' rows. Collective.

        Rank r receives the features from `rank_feature_bounds[r]` up to `rank_feature_bounds[r + 1]`.
        """
        context = self.context

        def fill_partition(partition_index: int) -> np.ndarray:
            cells = context.histogram_shape.allocate_cells(len(batch))
            used_bits = np.zeros(context.histogram_shape.word_count, np.uint64)
            for node_cells, node_index in zip(cells, batch, strict=True):
                fill_histogram(
                    node_cells,
                    used_bits,
                    self.codes,
                    context.targets,
                    self.frontier[node_index].row_partitions[partition_index],
                    window,
                    context.rule.channel_count,
                )
            return cells

        summed_cells, *other_partitions = threads.run_partitions(fill_partition, self.partition_count)
        for partition_cells in other_partitions:
            summed_cells += partition_cells
        if context.comm.size == 1:
            return summed_cells
        cell_bounds = (
            context.bins.feature_starts[rank_feature_bounds] - context.bins.feature_starts[window[0]]
        ) * context.rule.channel_count
        send_buffer = np.concatenate([summed_cells[:, start:stop] for start, stop in pairwise(cell_bounds)], axis=None)
        return context.comm.reduce_scatter(send_buffer, (len(batch) * np.diff(cell_bounds)).tolist()).reshape(
            len(batch), -1
        )

    def _search_histogram(
        self,
        histograms: list[tuple[int, np.ndarray]],
        window: np.ndarray,
        identity_order: np.ndarray,
        histogram_index: int,
    ) -> None:
        context = self.context
        (node_index, cells) = histograms[histogram_index]
        used_bits = np.full(context.histogram_shape.word_count, ALL_USED)
        left_bins = np.empty_like(identity_order)
        split = self.splits[node_index]
        best_gain = self.best_gains[node_index]
        sums = (self.totals[node_index], self.square_sums[node_index])
        gain = find_best_split(
            cells, used_bits, window, context.bins, context.rule, *sums, identity_order, best_gain, split, left_bins
        )
        if gain > best_gain:
            self.best_gains[node_index], self.left_bins_by_node[node_index] = gain, left_bins[: split[SET_SIZE]].copy()

    def _allreduce_best_splits(self) -> None:
        """Select each node's best split over all ranks; ties go to the lowest feature index. Collective."""
        local_candidates = [
            (node_index, self.best_gains[node_index], self.splits[node_index].tolist(), left_bins.tolist())
            for node_index, left_bins in self.left_bins_by_node.items()
        ]
        candidates = [
            candidate
            for rank_candidates in self.context.comm.allgather(local_candidates)
            for candidate in rank_candidates
        ]
        best_candidates = {
            candidate[0]: candidate
            for candidate in sorted(candidates, key=lambda candidate: (candidate[1], -candidate[2][FEATURE]))
        }
        for node_index, gain, split, left_bins in best_candidates.values():
            self.best_gains[node_index] = gain
            self.splits[node_index] = split
            self.left_bins_by_node[node_index] = np.array(left_bins, np.int64)

    def find_splits(
        self, parent_histograms: dict[int, np.ndarray], max_histograms: int, identity_order: np.ndarray
    ) -> dict[int, np.ndarray]:
        """Find each large node's best split, and return histograms for the next level by node index. Collective.

        `parent_histograms[k]` is the combined histogram of open nodes 2k and 2k + 1, for this rank's features. The
        returned histograms take at most the memory of `max_histograms` full histograms.
        """
        comm = self.context.comm
        windows = self.context.histogram_shape.windows
        cached_histograms = dict[int, np.ndarray]()
        larger_siblings = {
            2 * pair_index + (self.frontier[2 * pair_index + 1].row_count > self.frontier[2 * pair_index].row_count)
            for pair_index in parent_histograms
        }
        # A larger sibling's histogram is derived as its parent's minus that of its sibling, `node_index ^ 1`.
        derived_indices = larger_siblings & set(self.best_gains)
        direct_indices = [
            node_index ^ 1 if node_index in derived_indices else node_index
            for node_index in self.large_indices
            if node_index ^ 1 not in derived_indices
        ]
        for window in map(np.array, pairwise(windows)):
            rank_feature_bounds = window[0] + _partition_by_bins(
                self.context.bins.feature_starts[window[0] : window[1] + 1], comm.size
            )
            for start in range(0, len(direct_indices), max_histograms):
                batch = direct_indices[start : start + max_histograms]
                histograms = list(zip(batch, self._build_histograms(batch, window, rank_feature_bounds), strict=True))
                for node_index, cells in histograms[: len(batch)]:
                    if node_index ^ 1 in derived_indices:
                        parent_cells = parent_histograms.pop(node_index // 2)
                        histograms.append((node_index ^ 1, np.subtract(parent_cells, cells, out=parent_cells)))
                histograms = [(node_index, cells) for node_index, cells in histograms if node_index in self.best_gains]
                threads.run_partitions(
                    partial(
                        self._search_histogram,
                        histograms,
                        rank_feature_bounds[comm.rank : comm.rank + 2],
                        identity_order,
                    ),
                    len(histograms),
                )
                if len(windows) == 2:
                    cached_histograms |= {
                        node_index: cells.copy()
                        for node_index, cells in histograms[: max_histograms * comm.size - len(cached_histograms)]
                    }
        self._allreduce_best_splits()
        return cached_histograms

    def apply_splits(self) -> tuple[list[int], list[OpenNode]]:
        """Add the splits to the node table; return the frontier indices of the split nodes, and their children."""
        nodes = self.nodes
        split_indices = sorted(self.left_bins_by_node)
        nodes.table[[self.frontier[node_index].node for node_index in self.large_indices], LEFT] = LEAF
        nodes.table[[open_node.node for open_node in self.frontier if not open_node.row_count], LEFT] = LEAF
        if not split_indices:
            return [], []
        # Each split becomes a subtree of 3 nodes: the split node and its two open children.
        subtree_tables = make_open_nodes(np.repeat(self.splits[split_indices, DEPTH] + 1, 3))
        subtree_tables[::3] = self.splits[split_indices]
        subtree_tables[::3, LEFT] = 1
        frontier = [self.frontier[node_index] for node_index in split_indices]
        first_child = len(nodes.table)
        bin_sets = np.concatenate([self.left_bins_by_node[node_index] for node_index in split_indices])
        nodes.attach_subtrees(
            np.array([open_node.node for open_node in frontier]), np.full(len(frontier), 3), subtree_tables, bin_sets
        )

        def partition_nodes(partition_index: int) -> list[np.ndarray]:
            child_rows = []
            for open_node in frontier:
                left_count = partition_rows(
                    self.codes,
                    rows := open_node.row_partitions[partition_index],
                    nodes.table,
                    open_node.node,
                    nodes.sets,
                )
                child_rows += [rows[:left_count], rows[left_count:]]
            return child_rows

        children = zip(*threads.run_partitions(partition_nodes, self.partition_count), strict=True)
        return split_indices, [
            OpenNode(first_child + node_index, list(row_partitions))
            for node_index, row_partitions in enumerate(children)
        ]


def _build_frontier(context: GrowthContext, nodes: NodeTable, rows: np.ndarray, partition_count: int) -> list[OpenNode]:
    if len(nodes.table) == 1 and nodes.table[0, LEFT] == OPEN:
        return [OpenNode(0, np.array_split(rows.copy(), partition_count))]
    leaves = nodes.find_leaves(make_codes(context.binned, context.bins), get_major_size(context.binned))[rows]
    rows = rows[np.argsort(leaves, kind="stable")]
    starts = compute_starts(np.bincount(leaves, minlength=len(nodes.table)))
    open_indices = np.flatnonzero(nodes.table[:, LEFT] == OPEN).tolist()
    return [
        OpenNode(node, np.array_split(rows[starts[node] : starts[node + 1]], partition_count)) for node in open_indices
    ]


def _compute_default_local_rows(context: GrowthContext, thread_rows: float, row_bytes: float) -> int:
    """Return the default for `max_local_rows`, which increases with the histogram size.

    A large node costs every thread a full histogram, however few of the node's rows that thread has.
    """
    histogram_bytes = context.histogram_shape.count_bytes() * (len(context.histogram_shape.windows) - 1)
    subtree_count = thread_rows * row_bytes / (_HISTOGRAMS_PER_SUBTREE * histogram_bytes)
    return max(_MIN_LOCAL_ROWS, int(thread_rows / np.clip(subtree_count, _MIN_SUBTREES, _MAX_SUBTREES)))


def grow_tree(
    context: GrowthContext, nodes: NodeTable, rows: np.ndarray, max_local_rows: int | None
) -> Generator[dict[str, int], None, None]:
    """Grow the open nodes of `nodes` in place from this rank's `rows`, yielding progress counts. Collective.

    Nodes with at most `max_local_rows` rows are grown on a single rank. At every yield, `nodes` is the only state
    needed to resume.
    """
    comm = context.comm
    identity_order = context.make_identity_order()
    worker_count, active_row_count, stored_row_count, binned_bytes = map(
        int,
        comm.allreduce_sums(
            threads.get_thread_count(), len(rows), get_major_size(context.binned), count_bytes(context.binned)
        ),
    )
    row_bytes = binned_bytes / stored_row_count + sum(
        array.itemsize * int(np.prod(array.shape[1:])) for array in context.targets
    )
    if max_local_rows is None:
        max_local_rows = _compute_default_local_rows(context, active_row_count / worker_count, row_bytes)
    histogram_capacity = max(2, context.budget_bytes // context.histogram_shape.count_bytes())
    partition_count = min(histogram_capacity, threads.choose_partition_count(count_bytes(context.binned)))
    max_histograms = histogram_capacity // max(2, int(comm.allreduce_max(partition_count)))
    frontier = _build_frontier(context, nodes, rows, partition_count)
    small_nodes = []
    parent_histograms = dict[int, np.ndarray]()
    while frontier:
        level = _TreeLevel(context, nodes, frontier, max_local_rows)
        cached_histograms = level.find_splits(parent_histograms, max_histograms, identity_order)
        split_indices, frontier = level.apply_splits()
        parent_histograms = {
            pair_index: cached_histograms.pop(node_index)
            for pair_index, node_index in enumerate(split_indices)
            if node_index in cached_histograms
        }
        small_nodes += level.small_nodes
        if split_indices:
            yield {"depth": int(nodes.table[-1, DEPTH]), "leaves": (len(nodes.table) + 1) // 2}
    moved_bytes = sum(open_node.row_count for open_node in small_nodes) * row_bytes
    batch_count = 1 + int(min(len(small_nodes) / _MIN_SUBTREES, moved_bytes / _BATCH_BYTES) / worker_count)
    small_nodes.sort(key=lambda open_node: -open_node.row_count)
    for batch_index in range(min(batch_count, len(small_nodes))):
        local.grow_subtrees(context, nodes, small_nodes[batch_index::batch_count])
        yield {"subtrees": len(small_nodes[batch_index::batch_count]), "leaves": (len(nodes.table) + 1) // 2}
