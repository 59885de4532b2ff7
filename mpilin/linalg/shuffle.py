"""Row shuffling across ranks, so that each rank has a representative sample even if the file is sorted."""

import numpy as np

from mpilin.jit.random import generate_uniforms
from mpilin.linalg.redistribute import exchange_block
from mpilin.linalg.reshape import stack_blocks, take_major
from mpilin.linalg.storage.blocks import Block
from mpilin.parallel.communicator import Communicator


class RowShuffle:
    """A round-robin assignment of each `comm.size` consecutive rows to the ranks, starting at a random rank."""

    def __init__(self, comm: Communicator, row_count: int, seed: int) -> None:
        """Choose a destination rank for each of this rank's `row_count` rows. Collective."""
        self._comm = comm
        first_row = sum(comm.allgather(row_count)[: comm.rank])
        group_indices, group_offsets = np.divmod(np.arange(first_row, first_row + row_count), comm.size)
        start_ranks = (comm.size * generate_uniforms(first_row // comm.size, row_count // comm.size + 2, ~seed)).astype(
            np.int64
        )
        destinations = (group_offsets + start_ranks[group_indices - first_row // comm.size]) % comm.size
        self._rows_by_rank = np.split(
            np.argsort(destinations, kind="stable"), np.bincount(destinations, minlength=comm.size).cumsum()[:-1]
        )

    def shuffle_vector(self, row_values: np.ndarray) -> np.ndarray:
        """Send each of `row_values` to its row's destination rank, and return those received. Collective."""
        return np.concatenate(self._comm.alltoall([row_values[rows] for rows in self._rows_by_rank]))

    def shuffle_block(self, block_holder: list[Block]) -> Block:
        """Pop a row-major block from `block_holder`, send its rows, and return those received. Collective."""
        comm = self._comm
        block = block_holder.pop()
        received_blocks = {
            source: exchange_block(
                comm, take_major(block, self._rows_by_rank[destination]), destination, source, block.minor_size
            )
            for destination, source in comm.iterate_peer_pairs()
        }
        del block
        return stack_blocks([received_blocks.pop(source) for source in range(comm.size)])
