"""Redistribution of blocks among ranks."""

from collections.abc import Sequence

import numpy as np

from mpilin.linalg.reshape import slice_minor, stack_blocks, to_sparse
from mpilin.linalg.storage.blocks import Block, get_values, make_dense, make_sparse
from mpilin.parallel.communicator import Communicator


def to_common_storage(comm: Communicator, block: Block) -> Block:
    """Convert `block` to a storage format and dtype that can represent every rank's block. Collective."""
    values = get_values(block)
    formats = comm.allgather((type(block), np.dtype(np.uint8) if values is None else values.dtype))
    if len({storage for storage, _ in formats}) > 1:
        formats = comm.allgather((type(block := to_sparse(block)), block.values.dtype))
    if block.is_ones:
        return block
    return block._replace(values=block.values.astype(np.result_type(*{dtype for _, dtype in formats}), copy=False))


def exchange_block(comm: Communicator, block: Block, destination: int, source: int, minor_size: int) -> Block:
    """Send `block` to rank `destination`, and return the block of `minor_size` received from rank `source`."""
    values = get_values(block)
    if block.is_dense:
        return make_dense(comm.sendrecv(block.values, destination, source))
    starts = comm.sendrecv(block.starts, destination, source)
    indices = comm.sendrecv(block.indices, destination, source)
    return make_sparse(
        starts, indices, None if values is None else comm.sendrecv(values, destination, source), minor_size
    )


def redistribute_by_minor(comm: Communicator, block_holder: list[Block], bounds: Sequence[int]) -> Block:
    """Return all ranks' major slices, in rank order, restricted to this rank's range of minor indices. Collective.

    Rank r receives the indices `bounds[r]:bounds[r + 1]`. The input is popped from `block_holder`, so it can be freed.
    """
    block = block_holder.pop()
    if comm.size == 1 and (bounds[0], bounds[1]) == (0, block.minor_size):
        return block
    minor_size = bounds[comm.rank + 1] - bounds[comm.rank]
    received_blocks = {
        source: exchange_block(
            comm, slice_minor(block, bounds[destination], bounds[destination + 1]), destination, source, minor_size
        )
        for destination, source in comm.iterate_peer_pairs()
    }
    del block
    return stack_blocks([received_blocks.pop(source) for source in range(comm.size)])
