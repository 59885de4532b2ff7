"""Growth of small nodes: each node's rows are sent to one rank, where one thread grows its subtree."""

from collections import deque
from collections.abc import Sequence
from heapq import heapreplace
from typing import NamedTuple

import numpy as np

from mpilin.linalg.redistribute import exchange_block
from mpilin.linalg.reshape import compute_starts, stack_blocks, take_major
from mpilin.linalg.storage.blocks import Block
from mpilin.parallel import threads
from mpilin.parallel.communicator import Communicator
from mpilin.trees.bins import Bins, make_codes
from mpilin.trees.fixed_point import FixedPointTargets, SplitRule
from mpilin.trees.histogram import HistogramShape
from mpilin.trees.nodes import COLUMN_COUNT, DEPTH, NodeTable
from mpilin.trees.subtree import grow_subtree

# Bounds on the size of a thread's histogram pool. Each slot of the pool holds one histogram for sibling subtraction.
_MIN_POOL_SIZE = 4
MAX_SLOTS = 32


class GrowthContext(NamedTuple):
    """The binned data, split rule and histogram settings from which trees are grown."""

    comm: Communicator
    binned: Block
    bins: Bins
    targets: FixedPointTargets
    rule: SplitRule
    histogram_shape: HistogramShape
    budget_bytes: int  # memory for histograms; equal on all ranks

    def make_identity_order(self) -> np.ndarray:
        """Return the identity permutation of a feature's bins: 0 to the largest bin count of any feature, inclusive."""
        return np.arange(np.diff(self.bins.feature_starts).max(initial=0) + 1)


class OpenNode(NamedTuple):
    """A node that may still be split, and its rows."""

    node: int  # index in the `NodeTable`
    row_partitions: list[np.ndarray]  # its row indices on this rank, one array per thread
    row_count: int = 0  # total over all ranks; 0 until counted


def _assign_nodes(frontier: Sequence[OpenNode], rank_count: int) -> list[list[OpenNode]]:
    """Assign each open node, in descending order of row count, to the rank with the fewest rows so far."""
    nodes_by_rank: list[list[OpenNode]] = [[] for _ in range(rank_count)]
    rank_loads = [(0, rank) for rank in range(rank_count)]
    for open_node in sorted(frontier, key=lambda open_node: -open_node.row_count):
        load, rank = rank_loads[0]
        nodes_by_rank[rank].append(open_node)
        heapreplace(rank_loads, (load + open_node.row_count, rank))
    return nodes_by_rank


def _exchange_rows(
    context: GrowthContext, nodes_by_rank: list[list[OpenNode]]
) -> tuple[Block, FixedPointTargets, list[np.ndarray]]:
    """Return the binned rows and targets of this rank's assigned nodes, and each node's row indices. Collective.

    The rows are copied even on a single rank, for cache locality.
    """
    comm = context.comm
    blocks_by_source = []
    targets = []
    counts_by_source = []
    for destination, source in comm.iterate_peer_pairs():
        rows = np.concatenate(
            [
                np.zeros(0, np.uint32),
                *(partition for open_node in nodes_by_rank[destination] for partition in open_node.row_partitions),
            ]
        )
        row_counts = np.array(
            [sum(map(len, open_node.row_partitions)) for open_node in nodes_by_rank[destination]], np.int64
        )
        blocks_by_source.append(
            exchange_block(comm, take_major(context.binned, rows), destination, source, context.binned.minor_size)
        )
        targets.append([comm.sendrecv(array.take(rows, axis=0), destination, source) for array in context.targets])
        counts_by_source.append(comm.sendrecv(row_counts, destination, source))
    # A segment is the received rows of one node from one source rank. Segments are ordered by source, then by node.
    segment_starts = compute_starts(np.concatenate(counts_by_source))
    segments_by_node = [
        np.arange(node_index, len(segment_starts) - 1, len(counts_by_source[0]))
        for node_index in range(len(counts_by_source[0]))
    ]
    rows_by_node = [
        np.concatenate(
            [np.arange(segment_starts[segment], segment_starts[segment + 1], dtype=np.uint32) for segment in segments]
        )
        for segments in segments_by_node
    ]
    return (
        stack_blocks(blocks_by_source),
        FixedPointTargets(*map(np.concatenate, zip(*targets, strict=True))),
        rows_by_node,
    )


def grow_subtrees(context: GrowthContext, nodes: NodeTable, frontier: Sequence[OpenNode]) -> None:
    """Grow the subtree of each node in `frontier` on one rank, and attach all of them to `nodes`. Collective."""
    comm = context.comm
    histogram_shape = context.histogram_shape
    identity_order = context.make_identity_order()
    nodes_by_rank = _assign_nodes(frontier, comm.size)
    binned, targets, rows_by_node = _exchange_rows(context, nodes_by_rank)
    codes = make_codes(binned, context.bins)
    node_queue = deque([*range(len(rows_by_node)), *[-1] * threads.get_thread_count()])
    histogram_pool_size = int(
        np.clip(
            context.budget_bytes // threads.get_thread_count() // histogram_shape.count_bytes(),
            _MIN_POOL_SIZE,
            MAX_SLOTS,
        )
    )
    empty_table = np.zeros((0, COLUMN_COUNT), np.int64)
    empty_bin_sets = np.zeros(0, np.int64)
    subtree_tables = [empty_table] * len(rows_by_node)
    subtree_bin_sets = [empty_bin_sets] * len(rows_by_node)

    def run_worker(_: int) -> None:
        # Idle threads pop nodes until the sentinel -1. A subtree does not depend on which thread grows it.
        cells = histogram_shape.allocate_cells(histogram_pool_size)
        used_bits = np.zeros((histogram_pool_size, histogram_shape.word_count), np.uint64)
        for node_index in iter(node_queue.popleft, -1):
            depth = nodes.table[nodes_by_rank[comm.rank][node_index].node, DEPTH]
            subtree_tables[node_index], subtree_bin_sets[node_index] = grow_subtree(
                codes,
                targets,
                rows_by_node[node_index],
                depth,
                context.bins,
                context.rule,
                histogram_shape.windows,
                identity_order,
                cells,
                used_bits,
            )

    threads.run_partitions(run_worker, min(threads.get_thread_count(), len(rows_by_node)))
    subtree_node_counts = np.array([len(table) for table in subtree_tables], np.int64)
    subtree_arrays = map(
        comm.allgatherv,
        (
            subtree_node_counts,
            np.concatenate([empty_table, *subtree_tables]),
            np.concatenate([empty_bin_sets, *subtree_bin_sets]),
        ),
    )
    nodes.attach_subtrees(
        np.array([open_node.node for rank_nodes in nodes_by_rank for open_node in rank_nodes]), *subtree_arrays
    )
