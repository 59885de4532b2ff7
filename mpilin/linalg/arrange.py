"""Conversion of a shard's X to the layout that a solver requires."""

from dataclasses import replace

import numpy as np

from mpilin.linalg import ghosts
from mpilin.linalg.matrix import Layout, Matrix, compute_column_bounds
from mpilin.linalg.redistribute import redistribute_by_minor
from mpilin.linalg.reshape import build_index_map, compute_starts, find_used_indices, renumber_indices, transpose_block
from mpilin.linalg.shuffle import RowShuffle
from mpilin.linalg.storage.blocks import Block, get_major_size, make_sparse
from mpilin.linalg.streamed_matrix import get_matrix_class
from mpilin.parallel import threads
from mpilin.parallel.communicator import Communicator

# A feature vector with fewer entries fits in a core's private cache, and is cheap to replicate on every rank.
CACHE_RESIDENT_FEATURES = 1 << 15
_MAX_COUNT_BITS = 64  # bounds the bit length of a column's entry count


def _choose_partition_sizes(comm: Communicator, layout: Layout, column_count: int) -> list[int] | None:
    """Return each rank's number of features if feature vectors are to be distributed, otherwise None."""
    if (
        layout.splits_vectors
        and layout.split == "rows"
        and comm.size > 1
        and column_count * layout.output_count >= CACHE_RESIDENT_FEATURES
    ):
        return np.diff(threads.compute_even_bounds(column_count, comm.size)).tolist()
    return None


def _compact_columns(comm: Communicator, block: Block, layout: Layout, first_id: int, feature_count: int) -> Matrix:
    """Return a matrix without the columns of the column-major `block` that are empty on every rank."""
    lengths = np.diff(block.starts)
    used_columns = np.flatnonzero(comm.allreduce_sum_inplace(lengths) if layout.split == "rows" else lengths)
    block = block._replace(starts=np.append(block.starts[used_columns], block.starts[-1]))
    return Matrix(
        comm,
        block,
        layout,
        used_columns + first_id,
        feature_count,
        _choose_partition_sizes(comm, layout, len(used_columns)),
    )


def _build_ghost_matrix(
    comm: Communicator,
    block: Block,
    layout: Layout,
    local_columns: np.ndarray,
    bit_lengths: np.ndarray,
    inplace: bool,
) -> Matrix:
    """Return a matrix in which each rank numbers only `local_columns`, the columns that its rows use."""
    owner_ranks = ghosts.assign_owners(comm, local_columns, block.minor_size)
    # Order: owned columns, then ghosts by owner rank; within each group, the most frequent columns first.
    group = (owner_ranks + 1).astype(np.min_scalar_type(_MAX_COUNT_BITS * (comm.size + 1))) * (owner_ranks != comm.rank)
    feature_ids = local_columns[
        np.argsort(group * _MAX_COUNT_BITS + (_MAX_COUNT_BITS - 1 - bit_lengths), kind="stable")
    ]
    index_map = build_index_map(feature_ids, block.minor_size)
    exchange = ghosts.GhostExchange(comm, feature_ids, np.bincount(owner_ranks, minlength=comm.size), index_map)
    return Matrix(
        comm,
        renumber_indices(block, index_map, len(feature_ids), inplace),
        layout,
        feature_ids,
        block.minor_size,
        ghosts=exchange,
    )


def _compact_rows(
    comm: Communicator, block: Block, layout: Layout, first_id: int, feature_count: int, inplace: bool
) -> Matrix:
    """Return a matrix without the empty columns of the row-major `block`, and with the most frequent ones first.

    Columns are ordered by the bit length of their entry count, which takes one byte to send and allows a radix sort.
    """
    local_columns, counts = find_used_indices(block)
    local_bit_lengths = np.frexp(counts.astype(np.float32))[1].astype(np.uint8)
    bit_lengths = np.zeros(block.minor_size, np.uint8)
    bit_lengths[local_columns] = local_bit_lengths
    if layout.split == "rows":
        comm.allreduce_max_inplace(bit_lengths)
    partition_sizes = _choose_partition_sizes(comm, layout, used_count := int(np.count_nonzero(bit_lengths)))
    if partition_sizes and ghosts.should_use_ghosts(comm, len(local_columns), used_count):
        return _build_ghost_matrix(comm, block, layout, local_columns, local_bit_lengths, inplace)
    used_columns = np.flatnonzero(bit_lengths != 0)
    used_columns = used_columns[np.argsort(~bit_lengths[used_columns], kind="stable")]
    block = renumber_indices(block, build_index_map(used_columns, block.minor_size), used_count, inplace)
    return Matrix(comm, block, layout, used_columns + first_id, feature_count, partition_sizes)


def _allgather_rows(comm: Communicator, block: Block) -> Block:
    assert not block.is_dense
    values = None if block.is_ones else comm.allgatherv(block.values)
    return make_sparse(
        compute_starts(comm.allgatherv(np.diff(block.starts))), comm.allgatherv(block.indices), values, block.minor_size
    )


def build_matrix(
    comm: Communicator, block_holder: list[Block], layout: Layout, inplace: bool, first_column: int | None, seed: int
) -> Matrix:
    """Build a `Matrix` with `layout` from the row-major block that it pops from `block_holder`. Collective.

    The block holds this rank's rows or, if `first_column` is given, all rows of the columns from that index on.
    `inplace` allows the block to be overwritten. `seed` determines the row shuffle, if `layout` has one.
    """
    assert first_column is None or layout.split == "columns"
    if block_holder[0].is_packed:  # its kernels are fast only along columns
        layout = Layout("columns", is_column_major=True)
    if layout.replicated:
        block_holder.append(_allgather_rows(comm, block_holder.pop()))
        replica = build_matrix(Communicator(), block_holder, replace(layout, replicated=False), True, None, seed)
        replica.reader_comm = comm
        return replica
    feature_count = (
        block_holder[0].minor_size if first_column is None else int(comm.allreduce_sum(block_holder[0].minor_size))
    )
    if layout.split == "columns" and comm.size > 1 and first_column is None:
        bounds = compute_column_bounds(comm, block_holder[0])
        block_holder.append(redistribute_by_minor(comm, block_holder, bounds))
        first_column = bounds[comm.rank]
        inplace = True
    first_id = first_column or 0
    column_count = block_holder[0].minor_size
    shuffle = RowShuffle(comm, get_major_size(block_holder[0]), seed) if layout.is_shuffled and comm.size > 1 else None
    if shuffle:
        block_holder.append(shuffle.shuffle_block(block_holder))
        inplace = True
    block = transpose_block(block_holder.pop()) if layout.is_column_major else block_holder.pop()
    if block.is_dense or not layout.is_compact or column_count < CACHE_RESIDENT_FEATURES:
        feature_ids = np.arange(first_id, first_id + column_count)
        matrix = get_matrix_class(block)(
            comm, block, layout, feature_ids, feature_count, _choose_partition_sizes(comm, layout, column_count)
        )
    elif layout.is_column_major:
        matrix = _compact_columns(comm, block, layout, first_id, feature_count)
    else:
        matrix = _compact_rows(comm, block, layout, first_id, feature_count, inplace)
    matrix.shuffle = shuffle
    return matrix
