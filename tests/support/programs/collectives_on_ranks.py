"""Run under mpirun by test_collectives.py: every collective in every wait mode, chunked and unchunked."""

import numpy as np

from mpilin.parallel import transport
from mpilin.parallel.communicator import Communicator

comm = Communicator.create_world()
RANKS = range(comm.size)


def make_block(sender, receiver, row_count, dtype=np.float64):
    return np.random.default_rng([sender, receiver]).integers(0, 100, (row_count, 3)).astype(dtype)


def check_collectives(scale):
    """Check every collective against numpy, with a mix of empty, short and long per-rank buffers."""
    local_rank = comm.rank
    assert_equal = np.testing.assert_array_equal
    lengths = [scale * (rank % 3) + rank for rank in RANKS]
    vectors = [make_block(rank, 0, sum(lengths)) for rank in RANKS]
    assert_equal(comm.allreduce_sum_inplace(vectors[local_rank].copy()), sum(vectors))
    assert_equal(comm.allreduce_max_inplace(vectors[local_rank].astype(np.int32)), np.max(vectors, axis=0))
    assert_equal(
        comm.reduce_scatter(vectors[local_rank], lengths), np.split(sum(vectors), np.cumsum(lengths))[local_rank]
    )
    assert_equal(comm.broadcast_array(vectors[local_rank].copy(), comm.size - 1), vectors[-1])
    assert_equal(
        comm.allgatherv(make_block(local_rank, 0, lengths[local_rank])),
        np.concatenate([make_block(rank, 0, lengths[rank]) for rank in RANKS]),
    )
    assert comm.allgather("x" * lengths[local_rank]) == ["x" * length for length in lengths]
    assert comm.broadcast_object({local_rank: "y" * scale}, comm.size - 1) == {comm.size - 1: "y" * scale}

    def make_message(sender, receiver):
        return make_block(sender, receiver, lengths[(sender + 2 * receiver) % comm.size], np.int16)

    initial_collective_count = comm.collective_count
    received = comm.alltoall([make_message(local_rank, rank) for rank in RANKS])
    assert comm.collective_count - initial_collective_count <= 2
    for destination, source in comm.iterate_peer_pairs():
        assert_equal(received[source], make_message(source, local_rank))
        assert_equal(
            comm.sendrecv(make_message(local_rank, destination), destination, source), make_message(source, local_rank)
        )


class SizeLimitedComm:
    """A communicator proxy that asserts that no buffer exceeds `MAX_MESSAGE_BYTES`."""

    def __init__(self, mpi_comm):
        self.mpi_comm = mpi_comm

    def __getattr__(self, name):
        def call_with_size_check(*arguments):
            buffers = [argument[0] if isinstance(argument, list) else argument for argument in arguments]
            assert all(getattr(buffer, "nbytes", 0) <= transport.MAX_MESSAGE_BYTES for buffer in buffers), name
            return getattr(self.mpi_comm, name)(*arguments)

        return call_with_size_check


comm = Communicator(SizeLimitedComm(comm._mpi_comm))
for max_message_bytes, scale in ((transport.MAX_MESSAGE_BYTES, 3000), (256, 25)):
    transport.MAX_MESSAGE_BYTES, transport._LONG_MESSAGE_BYTES = (
        max_message_bytes,
        min(max_message_bytes // 4, transport._LONG_MESSAGE_BYTES),
    )
    for is_bound, has_excess_ranks in ((False, True), (False, False), (True, False)):
        comm._transport.is_bound = is_bound
        comm._transport.has_excess_ranks = has_excess_ranks
        check_collectives(scale)
total, count, array = comm.allreduce_sums(0.5, True, np.full((2, 1), comm.rank))
assert (total, count, array.tolist()) == (comm.size / 2, comm.size, [[sum(RANKS)]] * 2)
assert (
    comm.allreduce_sums(np.float32(1), comm.rank) == [comm.size, sum(RANKS)]
    and comm.allreduce_max(comm.rank) == comm.size - 1
)
print("agreed")
