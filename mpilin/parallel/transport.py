"""MPI calls for arrays of any size, and the policy for waiting in them.

An MPI library tunes its blocking collectives but busy-waits in them, which starves working ranks on shared cores. So:

- ranks that the launcher bound to dedicated cores always use blocking calls;
- other ranks poll short messages, for which the algorithm hardly matters, and for a long message poll a barrier and
  then block;
- if ranks outnumber cores, they poll every call.
"""

import os
from collections.abc import Sequence
from itertools import accumulate, pairwise
from time import perf_counter, sleep
from typing import Any

import numpy as np

from mpilin.parallel import mpi

MAX_MESSAGE_BYTES = 1 << 30  # Open MPI's counts and displacements are limited to 2^31
_LONG_MESSAGE_BYTES = 1 << 15  # from this size, a tuned algorithm is worth an extra barrier
# Time to poll before sleeping between polls, which adds latency but frees the core.
_SPIN_SECONDS = 0.1
_OVERSUBSCRIBED_SPIN_SECONDS = 0.002
_MIN_SLEEP_SECONDS = 0.0002
_MAX_SLEEP_SECONDS = 0.002
_SLEEP_FRACTION = 1 / 32  # of the elapsed wait; without backoff, the wakeups of many ranks would occupy a core


def as_bytes(array: np.ndarray) -> np.ndarray:
    """Return a flat uint8 view of the C-contiguous `array`."""
    assert array.flags.c_contiguous
    return array.reshape(-1).view(np.uint8)


def _split_message(array: np.ndarray) -> list[np.ndarray]:
    assert array.flags.c_contiguous
    flat = array.reshape(-1)
    chunk_length = MAX_MESSAGE_BYTES // array.itemsize
    return [flat[start : start + chunk_length] for start in range(0, flat.size, chunk_length)]


def _split_by_counts(flat: np.ndarray, counts: Sequence[int]) -> list[np.ndarray]:
    return [flat[start:stop] for start, stop in pairwise(accumulate(counts, initial=0))]


class Transport:
    """Low-level MPI operations that split messages larger than `MAX_MESSAGE_BYTES`.

    Reductions take numeric arrays, and the other operations take bytes. Each call returns once its buffers can be
    reused.
    """

    def __init__(self, mpi_comm: Any) -> None:
        self._comm = mpi_comm
        self._rank = mpi_comm.Get_rank()
        self._size = mpi_comm.Get_size()
        self._in_place = mpi.load_module().IN_PLACE
        self._operations = {name: getattr(mpi.load_module(), name) for name in ("SUM", "MAX", "MIN")}
        # Both flags must be the same on every rank: blocking and nonblocking collectives do not match each other.
        self.is_bound = False
        self.has_excess_ranks = True

    def _poll_request(self, request: Any, spin_seconds: float = 0) -> None:
        start_time = perf_counter()
        spin_seconds = spin_seconds or (_OVERSUBSCRIBED_SPIN_SECONDS if self.has_excess_ranks else _SPIN_SECONDS)
        while not request.Test():
            if (elapsed_seconds := perf_counter() - start_time) < spin_seconds:
                os.sched_yield()
            else:
                sleep(min(max(_MIN_SLEEP_SECONDS, _SLEEP_FRACTION * elapsed_seconds), _MAX_SLEEP_SECONDS))

    def _call_collective(self, blocking_call: Any, nonblocking_call: Any, message_bytes: int, *arguments: Any) -> None:
        """Run the blocking or the nonblocking form of a collective. `message_bytes` must be equal on all ranks."""
        if self.is_bound:
            blocking_call(*arguments)
        elif message_bytes < _LONG_MESSAGE_BYTES:
            self._poll_request(nonblocking_call(*arguments))
        else:
            self._poll_request(self._comm.Ibarrier())
            if self.has_excess_ranks:
                # All ranks have passed the barrier, so spinning starves none.
                self._poll_request(nonblocking_call(*arguments), _SPIN_SECONDS)
            else:
                blocking_call(*arguments)

    def allreduce(self, array: np.ndarray, operation: str) -> None:
        """Reduce `array` in place with `operation`, which is "SUM", "MAX" or "MIN". Collective."""
        comm = self._comm
        operator = self._operations[operation]
        if array.nbytes < _LONG_MESSAGE_BYTES and not self.is_bound:  # fast path for the common case
            self._poll_request(comm.Iallreduce(self._in_place, array, operator))
            return
        for chunk in (array,) if array.nbytes <= MAX_MESSAGE_BYTES else _split_message(array):
            self._call_collective(comm.Allreduce, comm.Iallreduce, chunk.nbytes, self._in_place, chunk, operator)

    def broadcast_bytes(self, data: np.ndarray, root: int) -> None:
        """Overwrite `data` with that of rank `root`. Collective."""
        for chunk in _split_message(data):
            self._call_collective(self._comm.Bcast, self._comm.Ibcast, chunk.nbytes, chunk, root)

    def reduce_scatter(self, array: np.ndarray, local_sum: np.ndarray, counts: list[int]) -> None:
        """Sum `array` over ranks, and write this rank's `counts[rank]` elements to `local_sum`. Collective."""
        comm = self._comm
        sum_operator = self._operations["SUM"]
        if array.nbytes <= MAX_MESSAGE_BYTES:
            self._call_collective(comm.Reduce_scatter, comm.Ireduce_scatter, array.nbytes, array, local_sum, counts)
            return
        for root, segment in enumerate(_split_by_counts(array.reshape(-1), counts)):
            for chunk_index, chunk in enumerate(_split_message(segment)):
                receive_chunk = _split_message(local_sum)[chunk_index] if root == self._rank else None
                self._call_collective(comm.Reduce, comm.Ireduce, chunk.nbytes, chunk, receive_chunk, sum_operator, root)

    def allgatherv(self, data: np.ndarray, receive_buffer: np.ndarray, counts: list[int]) -> None:
        """Concatenate every rank's `data`, of `counts[rank]` bytes, into `receive_buffer`. Collective."""
        if receive_buffer.nbytes <= MAX_MESSAGE_BYTES:
            self._call_collective(
                self._comm.Allgatherv, self._comm.Iallgatherv, receive_buffer.nbytes, data, [receive_buffer, counts]
            )
            return
        segments = _split_by_counts(receive_buffer, counts)
        segments[self._rank][:] = data
        for root, segment in enumerate(segments):
            self.broadcast_bytes(segment, root)

    def allgather(self, data: np.ndarray, receive_buffer: np.ndarray) -> None:
        """Gather a few bytes, equally many from each rank, into `receive_buffer`. Collective."""
        self._call_collective(self._comm.Allgather, self._comm.Iallgather, 0, data, receive_buffer)

    def alltoall(self, data: np.ndarray, receive_buffer: np.ndarray) -> None:
        """Exchange a few bytes, equally many for each pair of ranks, into `receive_buffer`. Collective."""
        self._call_collective(self._comm.Alltoall, self._comm.Ialltoall, 0, data, receive_buffer)

    def alltoallv(
        self, data: np.ndarray, send_counts: list[int], receive_buffer: np.ndarray, receive_counts: list[int]
    ) -> None:
        """Send `send_counts[r]` bytes to each rank r, and receive `receive_counts[r]` bytes from it. Collective.

        No rank knows all the counts, so a segment that could overflow them is sent point to point. Its sender and
        receiver both determine that from its length.
        """
        comm = self._comm
        max_segment_bytes = MAX_MESSAGE_BYTES // self._size
        if max(send_counts) <= max_segment_bytes and max(receive_counts) <= max_segment_bytes:
            self._call_collective(
                comm.Alltoallv, comm.Ialltoallv, 0, [data, send_counts], [receive_buffer, receive_counts]
            )
            return
        outgoing = _split_by_counts(data, send_counts)
        incoming = _split_by_counts(receive_buffer, receive_counts)
        short_out = [segment if len(segment) <= max_segment_bytes else segment[:0] for segment in outgoing]
        short_in = [segment if len(segment) <= max_segment_bytes else segment[:0] for segment in incoming]
        counts = [len(segment) for segment in short_in]
        short_buffer = np.empty(sum(counts), np.uint8)
        self.alltoallv(np.concatenate(short_out), [len(segment) for segment in short_out], short_buffer, counts)
        for segment, received_segment in zip(short_in, _split_by_counts(short_buffer, counts), strict=True):
            segment[:] = received_segment
        self.exchange_messages(
            {rank: segment for rank, segment in enumerate(outgoing) if len(segment) > max_segment_bytes},
            {rank: segment for rank, segment in enumerate(incoming) if len(segment) > max_segment_bytes},
        )

    def exchange_messages(self, outgoing: dict[int, np.ndarray], incoming: dict[int, np.ndarray]) -> None:
        """Send `outgoing` and fill `incoming` point to point. Both map a peer's rank to a buffer."""
        requests = [self._comm.Irecv(chunk, rank) for rank, data in incoming.items() for chunk in _split_message(data)]
        requests += [self._comm.Isend(chunk, rank) for rank, data in outgoing.items() for chunk in _split_message(data)]
        for request in requests:
            self._poll_request(request)
