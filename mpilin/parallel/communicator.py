"""The `Communicator`: MPI collectives on numpy arrays and Python objects, with traffic and time counters."""

import math
import os
import pickle
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from itertools import accumulate, pairwise
from time import perf_counter, sleep
from typing import Any, NoReturn, SupportsFloat, TypeVar, cast

import numpy as np

from mpilin.clock import CLOCK, WORK_CLOCK
from mpilin.errors import InputError
from mpilin.parallel import core_semaphore, launcher, mpi, nested_job, shared_memory, topology
from mpilin.parallel.core_semaphore import CORE_SEMAPHORE
from mpilin.parallel.costs import CriticalPath, NetworkLink
from mpilin.parallel.transport import Transport, as_bytes
from mpilin.parallel.watchdog import Watchdog

T = TypeVar("T")

_PROBE_LENGTH = 1 << 17
_SHARED_MEMORY_PATH = "/dev/shm"
# of the free space, since MPI also uses it
_MAX_SHARED_MEMORY_FRACTION = 0.5


def _compute_row_bytes(array: np.ndarray) -> int:
    return array.itemsize * math.prod(array.shape[1:])


def _scale_counts(lengths: Sequence[int], factor: int) -> list[int]:
    return [int(length) * factor for length in lengths]


def _serialize_object(item: Any) -> np.ndarray:
    return np.frombuffer(pickle.dumps(item, pickle.HIGHEST_PROTOCOL), np.uint8)


def get_shared_memory_capacity() -> float:
    """Return the number of bytes that may be allocated in /dev/shm.

    Containers often allow little, and a process that exceeds the limit is killed.
    """
    return (
        _MAX_SHARED_MEMORY_FRACTION * shutil.disk_usage(_SHARED_MEMORY_PATH).free
        if os.path.isdir(_SHARED_MEMORY_PATH)
        else 0
    )


class Communicator:
    """A group of ranks whose collectives are counted and timed.

    Every rank must call the collective methods in the same order. `Communicator()` is a single process and does not
    load MPI.

    Parameters
    ----------
    mpi_comm : mpi4py.MPI.Comm, optional
        The communicator to wrap, or None for a single process.

    Attributes
    ----------
    rank : int
        The index of this process, from 0 to `size - 1`.
    size : int
        The number of ranks.
    collective_count : int
        The number of communication calls so far.
    payload_bytes : int
        The bytes that this rank has passed to those calls.
    communication_seconds : float
        The wall time that this rank has spent in them, including waiting.
    shared_bytes : float
        The traffic of collectives on vectors to which all ranks contribute, such as allreduce. Traffic is the larger
        of the bytes that this rank sends to other ranks and the bytes that it receives from them.
    exchanged_bytes : int
        The traffic of redistributing data: `alltoall`, `sendrecv` and `allgatherv_shared`.
    is_heterogeneous : bool
        Whether the same floating-point computation may round differently on another rank. Set by `allocate_cores`.
    is_oversubscribed : bool
        Whether any rank has more threads than cores. Set by `allocate_cores`.
    """

    def __init__(self, mpi_comm: Any = None) -> None:
        self._mpi_comm = mpi_comm
        self.rank: int = 0 if mpi_comm is None else mpi_comm.Get_rank()
        self.size: int = 1 if mpi_comm is None else mpi_comm.Get_size()
        self.collective_count = 0
        self.payload_bytes = 0
        self.communication_seconds = 0.0
        self.shared_bytes = 0.0
        self.exchanged_bytes = 0
        self.is_heterogeneous = False
        self.is_oversubscribed = False
        self._remote_fraction = 1 - 1 / self.size  # of an evenly partitioned vector, the fraction on other ranks
        self._is_waiting = self._uses_core_semaphore = False
        self._watchdog: Watchdog | None = None
        if self.size > 1:
            self._transport = Transport(mpi_comm)
            self._critical_path = CriticalPath(self._transport)

    @classmethod
    def create_world(cls) -> "Communicator":
        """Return a communicator of all ranks that the launcher started, or of this process alone. Collective."""
        nested_job.remove_inherited_variables()
        return cls(mpi.initialize_world() if launcher.is_present() else None)

    @classmethod
    @contextmanager
    def duplicate_from(cls, mpi_comm: Any) -> Iterator["Communicator"]:
        """Yield a duplicate of `mpi_comm`, whose messages cannot match the caller's. Collective.

        If `mpi_comm` is None, the communicator is a single process.
        """
        comm = cls(None if mpi_comm is None else mpi_comm.Dup())
        try:
            yield comm
        finally:
            comm.close()
            if mpi_comm is not None:
                comm._mpi_comm.Free()

    def close(self) -> None:
        """Stop the watchdog thread and close the core semaphore."""
        if self._watchdog:
            self._watchdog.stop()
        if self._uses_core_semaphore:
            CORE_SEMAPHORE.close()

    @contextmanager
    def _free_collectively(self, handle: Any) -> Iterator[None]:
        """Free the MPI `handle` when the block exits without an exception.

        Freeing is collective, so it would deadlock after an exception that only one rank raised.
        """
        yield
        if handle is not None:
            self._run_communication(handle.Free, is_global=False)

    @contextmanager
    def split(self, colour: int) -> Iterator["Communicator"]:
        """Yield a communicator of the ranks that pass the same `colour`. Collective.

        Its traffic is added to this communicator's counters.
        """
        member_ranks = [rank for rank, rank_colour in enumerate(self.allgather(colour)) if rank_colour == colour]
        if len(member_ranks) == self.size:
            yield self
            return
        mpi_comm = self._run_communication(self._mpi_comm.Split, colour, self.rank)
        with self._free_collectively(mpi_comm):
            yield _SubCommunicator(self, mpi_comm, member_ranks) if len(member_ranks) > 1 else Communicator()

    @cached_property
    def shared_memory_domains(self) -> list[int]:
        """For each rank, the lowest rank with which it can share memory. Collective on first access."""
        leader = 0 if self.size == 1 else self._run_communication(shared_memory.find_domain_leader, self._mpi_comm)
        keys = list(
            zip(self.allgather(leader), (placement.process.pid_namespace for placement in self.placements), strict=True)
        )
        return [keys.index(key) for key in keys]

    @contextmanager
    def _allocate_window(self, byte_count: int) -> Iterator[Any]:
        """Yield a shared-memory window, or None for one rank or if MPI cannot allocate it. Collective."""
        window = (
            None
            if self.size == 1
            else self._run_communication(shared_memory.allocate_window, self._mpi_comm, byte_count)
        )
        with self._free_collectively(window):
            yield window

    @contextmanager
    def allgatherv_shared(self, array: np.ndarray) -> Iterator[np.ndarray]:
        """Yield the result of `allgatherv(array)`, stored once per shared-memory domain if possible. Collective.

        The caller must not modify the result, or use it after the `with` block.
        """
        bounds = list(accumulate(self.allgather_counts(len(array)), initial=0))
        shape = (bounds[-1], *array.shape[1:])
        total_bytes = bounds[-1] * _compute_row_bytes(array)
        if self.size == 1 or not total_bytes or self.allreduce_max(total_bytes > get_shared_memory_capacity()):
            yield self.allgatherv(array, np.diff(bounds).tolist())
            return
        domains = self.shared_memory_domains
        leaders = sorted(set(domains))
        with (
            self.split(domains[self.rank]) as domain_comm,
            self.split(self.rank in leaders) as leader_comm,
            domain_comm._allocate_window(total_bytes) as window,
        ):
            if self.allreduce_max(window is None and domain_comm.size > 1):
                yield self.allgatherv(array, np.diff(bounds).tolist())
                return
            memory = np.empty(total_bytes, np.uint8) if window is None else window.Shared_query(0)[0]
            global_array = np.frombuffer(memory, np.uint8, total_bytes).view(array.dtype).reshape(shape)
            global_array[bounds[self.rank] : bounds[self.rank + 1]] = array
            self._record_traffic(array.nbytes, exchanged_bytes=total_bytes - array.nbytes)
            del array
            shared_memory.synchronize_stores(window, lambda: domain_comm.allreduce_sum(0))
            if len(leaders) > 1 and self.rank in leaders:
                for rank, (start, stop) in enumerate(pairwise(bounds)):
                    leader_comm.broadcast_array(global_array[start:stop], leaders.index(domains[rank]))
            shared_memory.synchronize_stores(window, lambda: self.allreduce_sum(0))
            yield global_array

    def get_library_version(self) -> str:
        """Return the MPI library's name and version, or "no MPI"."""
        return "no MPI" if self._mpi_comm is None else mpi.get_library_version()

    @cached_property
    def link(self) -> NetworkLink:
        """The latency and bandwidth, measured from the fastest of a few allreduces. Collective on first access.

        The measurement is excluded from the counters.
        """
        saved_counters = self.collective_count, self.payload_bytes, self.communication_seconds, self.shared_bytes

        def time_allreduce(length: int, attempt_count: int) -> float:
            probe = np.zeros(length)
            durations = np.zeros(attempt_count)
            for attempt in range(attempt_count):
                start_time = perf_counter()
                self.allreduce_sum_inplace(probe)
                durations[attempt] = perf_counter() - start_time
            # The first attempt is excluded: it opens connections and consumes any burst allowance.
            return float(self.allreduce_max_inplace(durations)[1:].min())

        short_seconds = time_allreduce(1, 8)
        long_seconds = time_allreduce(_PROBE_LENGTH, 3)
        self.collective_count, self.payload_bytes, self.communication_seconds, self.shared_bytes = saved_counters
        sent_bytes = 16 * _PROBE_LENGTH * self._remote_fraction
        return NetworkLink(
            short_seconds / max(1, math.log2(self.size)),
            sent_bytes / max(long_seconds - short_seconds, long_seconds / 2),
        )

    @cached_property
    def placements(self) -> list[topology.RankPlacement]:
        """The host, cores and process of each rank. Collective on first access, which starts the watchdog."""
        placements = self.allgather(topology.detect_placement())
        if neighbour_pids := launcher.find_neighbour_pids([placement.process for placement in placements]):
            self._watchdog = Watchdog(neighbour_pids, lambda: self._is_waiting, self.abort)
        return placements

    def allocate_cores(self, thread_count: int | None) -> tuple[int, list[int]]:
        """Divide each host's cores among its ranks, and set `is_oversubscribed` and `is_heterogeneous`. Collective.

        Parameters
        ----------
        thread_count : int or None
            The requested number of threads. None selects this rank's share of the cores, up to SLURM_CPUS_PER_TASK.

        Returns
        -------
        thread_count : int
            The number of threads to run.
        cores : list of int
            The CPU ids reserved for this rank; empty if the cores cannot be divided evenly.
        """
        allocation = topology.compute_core_allocation(self.placements, self.rank)
        thread_count = thread_count or max(
            1, min(allocation.core_count, int(os.environ.get("SLURM_CPUS_PER_TASK", allocation.core_count)))
        )
        self.is_oversubscribed = thread_count > allocation.core_count
        if self.size > 1:
            self.is_heterogeneous = (
                len(set(self.allgather((thread_count, topology.compute_arithmetic_fingerprint())))) > 1
            )
            global_flags = self.allreduce_max_inplace(
                np.array([self.is_oversubscribed, allocation.core_count == 0, not allocation.is_bound], np.int64)
            )
            self.is_oversubscribed, has_excess_ranks, is_unbound = map(bool, global_flags)
            self._transport.has_excess_ranks = has_excess_ranks
            self._transport.is_bound = not is_unbound
            if has_excess_ranks:
                self._configure_core_semaphore()
        # With fewer threads than physical cores, threads stay unpinned, since another job may use the other cores.
        return thread_count, allocation.cores[
            :thread_count
        ] if thread_count >= allocation.physical_core_count else allocation.cores

    def _configure_core_semaphore(self) -> None:
        pid_namespace = self.placements[self.rank].process.pid_namespace
        host_ranks = [
            rank for rank, placement in enumerate(self.placements) if placement.process.pid_namespace == pid_namespace
        ]
        core_count = topology.count_usable_cores([self.placements[rank] for rank in host_ranks])
        self._uses_core_semaphore = core_semaphore.should_enable(len(host_ranks), core_count)
        CORE_SEMAPHORE.close()
        is_leader = self._uses_core_semaphore and self.rank == host_ranks[0]
        path = self.allgather(CORE_SEMAPHORE.create_pipe(core_count) if is_leader else "")[host_ranks[0]]
        if self._uses_core_semaphore and not is_leader:
            CORE_SEMAPHORE.open_pipe(path)
        self.allreduce_sum(0)  # barrier: the /proc path is valid only while the leader is running

    def broadcast_if_heterogeneous(self, value: T) -> T:
        """Return rank 0's copy of a `value` that every rank has computed redundantly. Collective.

        Such a value must pass through this method before it affects control flow, or ranks could diverge. Nothing is
        sent unless `is_heterogeneous`.

        Parameters
        ----------
        value : number or ndarray
            This rank's copy. An array is overwritten in place.

        Returns
        -------
        number or ndarray
            A value that is bitwise identical on all ranks.
        """
        if not self.is_heterogeneous:
            return value
        if not isinstance(value, np.ndarray):
            return cast(T, self.broadcast_array(np.array([value]))[0].item())
        value[...] = self.broadcast_array(np.array(value, order="C"))
        return value

    @cached_property
    def replica_comm(self) -> "Communicator":
        """The communicator for data that is replicated on every rank, whose reductions sum nothing across ranks."""
        return _ReplicaCommunicator(self)

    def measure_critical_path(self) -> float:
        """Return the critical-path time in seconds since an arbitrary origin. Collective.

        This is the time that would elapse with one core per thread and zero communication cost.
        """
        if self.size == 1:
            return WORK_CLOCK.get_seconds()
        return cast(float, self._run_communication(self._critical_path.compute_seconds))

    def _run_communication(self, operation: Callable[..., Any], *arguments: Any, is_global: bool = True) -> Any:
        """Return `operation(*arguments)`, timed as communication rather than work.

        Every call that waits for other ranks goes through here. If `is_global`, all ranks take part, which ends a
        superstep.
        """
        work_seconds = WORK_CLOCK.pause_timing()
        start_time = perf_counter()
        self._is_waiting = True
        if CORE_SEMAPHORE.token:
            CORE_SEMAPHORE.release_token()
        try:
            if is_global:
                self._critical_path.finish_superstep(work_seconds)
            result = operation(*arguments)
            if self._uses_core_semaphore and CLOCK.current_phase == "solve":
                CORE_SEMAPHORE.acquire_token()
            return result
        finally:
            self._is_waiting = False
            self.communication_seconds += perf_counter() - start_time
            WORK_CLOCK.resume_timing()

    def _record_traffic(self, payload_bytes: int, shared_bytes: float = 0, exchanged_bytes: int = 0) -> None:
        self.collective_count += 1
        self.payload_bytes += payload_bytes
        self.shared_bytes += shared_bytes
        self.exchanged_bytes += exchanged_bytes

    def _allreduce(self, array: np.ndarray, operation: str) -> np.ndarray:
        self.collective_count += 1  # `_record_traffic`, inlined to avoid the call overhead
        self.payload_bytes += array.nbytes
        if self.size > 1:
            self.shared_bytes += 2 * self._remote_fraction * array.nbytes  # a reduce-scatter and an allgather
            self._run_communication(self._transport.allreduce, array, operation)
        return array

    def allreduce_sum_inplace(self, array: np.ndarray) -> np.ndarray:
        """Overwrite `array` with its elementwise sum over ranks, and return it. Collective."""
        return self._allreduce(array, "SUM")

    def allreduce_max_inplace(self, array: np.ndarray) -> np.ndarray:
        """Overwrite `array` with its elementwise maximum over ranks, and return it. Collective."""
        return self._allreduce(array, "MAX")

    def allreduce_min_inplace(self, array: np.ndarray) -> np.ndarray:
        """Overwrite `array` with its elementwise minimum over ranks, and return it. Collective."""
        return self._allreduce(array, "MIN")

    def allreduce_sum(self, number: SupportsFloat) -> float:
        """Return the sum of `number` over ranks, as a float. Collective."""
        return self._allreduce(np.array([float(number)]), "SUM").item()

    def allreduce_max(self, number: SupportsFloat) -> float:
        """Return the maximum of `number` over ranks, as a float. Collective."""
        return self._allreduce(np.array([float(number)]), "MAX").item()

    def allreduce_sums(self, *values: Any) -> list[Any]:
        """Return the sum over ranks of each of `values`, using one allreduce. Collective.

        Parameters
        ----------
        *values : number or ndarray
            Scalars or small arrays, with the same shapes on every rank.

        Returns
        -------
        list
            A float for each scalar, and a float64 array of the same shape for each array.
        """
        shapes = [getattr(value, "shape", ()) for value in values]
        if not any(shapes):
            return self._allreduce(np.array(values, np.float64), "SUM").tolist()
        buffer = self._allreduce(np.concatenate(values, axis=None, dtype=np.float64), "SUM")
        sums = []
        start = 0
        for shape in shapes:
            stop = start + math.prod(shape)
            sums.append(buffer[start:stop].reshape(shape) if shape else buffer.item(start))
            start = stop
        return sums

    def reduce_scatter(self, array: np.ndarray, counts: Sequence[int]) -> np.ndarray:
        """Return this rank's slice of the sum of `array` over ranks. Collective.

        Parameters
        ----------
        array : ndarray of shape (sum(counts), ...)
            This rank's term of the sum.
        counts : sequence of int
            The length of each rank's slice along the first axis.

        Returns
        -------
        ndarray of shape (counts[rank], ...)
        """
        if self.size == 1:
            return self.allreduce_sum_inplace(array)
        local_sum = np.empty((counts[self.rank], *array.shape[1:]), array.dtype)
        self._record_traffic(array.nbytes, array.nbytes - local_sum.nbytes)
        self._run_communication(
            self._transport.reduce_scatter, array, local_sum, _scale_counts(counts, math.prod(array.shape[1:]))
        )
        return local_sum

    def _alltoallv(
        self, array: np.ndarray, send_counts: Sequence[int], receive_counts: Sequence[int]
    ) -> tuple[np.ndarray, int]:
        """Return the received array and the traffic in bytes, without updating the traffic counters."""
        if self.size == 1:
            return array, 0
        receive_buffer = np.empty((sum(receive_counts), *array.shape[1:]), array.dtype)
        row_bytes = _compute_row_bytes(array)
        send_bytes = _scale_counts(send_counts, row_bytes)
        receive_bytes = _scale_counts(receive_counts, row_bytes)
        self._run_communication(
            self._transport.alltoallv, as_bytes(array), send_bytes, as_bytes(receive_buffer), receive_bytes
        )
        return receive_buffer, max(array.nbytes, receive_buffer.nbytes) - send_bytes[self.rank]

    def alltoallv(self, array: np.ndarray, send_counts: Sequence[int], receive_counts: Sequence[int]) -> np.ndarray:
        """Send a slice of `array` to each rank, and return the slices received. Collective.

        Parameters
        ----------
        array : ndarray of shape (sum(send_counts), ...)
            The outgoing slices, concatenated in rank order.
        send_counts, receive_counts : sequence of int
            The length along the first axis of the slice for each rank, and of the slice from each rank.

        Returns
        -------
        ndarray of shape (sum(receive_counts), ...)
            The incoming slices, concatenated in rank order.
        """
        receive_buffer, traffic_bytes = self._alltoallv(np.ascontiguousarray(array), send_counts, receive_counts)
        self._record_traffic(array.nbytes, traffic_bytes)
        return receive_buffer

    def alltoall(self, chunks: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Send `chunks[r]` to rank r, and return the chunks received. Collective.

        Parameters
        ----------
        chunks : sequence of ndarray
            One array per rank. All have the same dtype, and the same shape apart from the first axis.

        Returns
        -------
        list of ndarray
            The chunk from each rank, in rank order.
        """
        if self.size == 1:
            return list(chunks)
        send_counts = np.array([len(chunk) for chunk in chunks], np.int64)
        receive_counts = np.empty(self.size, np.int64)
        self._record_traffic(send_counts.nbytes, self._remote_fraction * send_counts.nbytes)
        self._run_communication(self._transport.alltoall, send_counts, receive_counts)
        send_buffer = np.ascontiguousarray(np.concatenate(chunks))
        counts = receive_counts.tolist()
        receive_buffer, traffic_bytes = self._alltoallv(send_buffer, send_counts.tolist(), counts)
        self._record_traffic(send_buffer.nbytes, exchanged_bytes=traffic_bytes)
        return [receive_buffer[start:stop] for start, stop in pairwise(accumulate(counts, initial=0))]

    def allgather_counts(self, local_count: int) -> list[int]:
        """Return every rank's `local_count`, in rank order. Collective."""
        counts = np.full(self.size, local_count, np.int64)
        self._record_traffic(counts.itemsize, self._remote_fraction * counts.nbytes)
        if self.size > 1:
            self._run_communication(self._transport.allgather, np.array([local_count], np.int64), counts)
        return counts.tolist()

    def allgatherv(self, array: np.ndarray, counts: Sequence[int] | None = None) -> np.ndarray:
        """Return every rank's `array`, concatenated along the first axis in rank order. Collective.

        Parameters
        ----------
        array : ndarray of shape (local_length, ...)
            This rank's rows. The dtype and the other axes must be the same on every rank.
        counts : sequence of int, optional
            Every rank's `local_length`. Passing it saves one collective.

        Returns
        -------
        ndarray of shape (sum(counts), ...)
        """
        if counts is None:
            counts = self.allgather_counts(len(array))
        global_array = array = np.ascontiguousarray(array)
        if self.size > 1:
            global_array = np.empty((sum(counts), *array.shape[1:]), array.dtype)
            byte_counts = _scale_counts(counts, _compute_row_bytes(array))
            self._run_communication(self._transport.allgatherv, as_bytes(array), as_bytes(global_array), byte_counts)
        self._record_traffic(array.nbytes, global_array.nbytes - array.nbytes)
        return global_array

    def broadcast_array(self, array: np.ndarray, root: int = 0) -> np.ndarray:
        """Overwrite the C-contiguous `array` with that of rank `root`, and return it. Collective."""
        self._record_traffic(array.nbytes if self.rank == root else 0, array.nbytes if self.size > 1 else 0)
        if self.size > 1:
            self._run_communication(self._transport.broadcast_bytes, as_bytes(array), root)
        return array

    def allgather(self, item: T) -> list[T]:
        """Return every rank's `item`, a small picklable object, in rank order. Collective."""
        if self.size == 1:
            self._record_traffic(0)
            return [item]
        buffer = _serialize_object(item)
        byte_counts = self.allgather_counts(len(buffer))
        global_buffer = self.allgatherv(buffer, byte_counts).data
        return [pickle.loads(global_buffer[start:stop]) for start, stop in pairwise(accumulate(byte_counts, initial=0))]

    def broadcast_object(self, item: T | None, root: int = 0) -> T:
        """Return the picklable `item` of rank `root`; the other ranks' `item` is ignored. Collective."""
        if self.size == 1:
            self._record_traffic(0)
        elif self.rank == root:
            buffer = _serialize_object(item)
            self.broadcast_array(np.array([len(buffer)], np.int64), root)
            self.broadcast_array(buffer, root)
        else:
            length = self.broadcast_array(np.empty(1, np.int64), root).item()
            item = pickle.loads(self.broadcast_array(np.empty(length, np.uint8), root).data)
        return cast(T, item)

    def sendrecv(self, array: np.ndarray, destination: int, source: int) -> np.ndarray:
        """Send `array` to one rank and receive an array from another. Only the ranks involved call it.

        Parameters
        ----------
        array : ndarray
            The data to send.
        destination, source : int
            The ranks to send to and to receive from.

        Returns
        -------
        ndarray
            The array of `source`, which must have the dtype and `ndim` of `array` but may have any length.
        """
        if destination == source == self.rank:
            return array
        array = np.ascontiguousarray(array)

        def exchange_arrays() -> np.ndarray:
            header = np.array([WORK_CLOCK.seconds - self._critical_path.superstep_start, *array.shape], np.float64)
            peer_header = np.empty_like(header)
            self._transport.exchange_messages({destination: header}, {source: peer_header})
            receive_buffer = np.empty(peer_header[1:].astype(np.int64), array.dtype)
            self._transport.exchange_messages({destination: as_bytes(array)}, {source: as_bytes(receive_buffer)})
            # Later work depends on the sender's, so this superstep is at least as long as the sender's.
            self._critical_path.superstep_start -= max(0.0, peer_header.item(0) - header.item(0))
            return receive_buffer

        receive_buffer = self._run_communication(exchange_arrays, is_global=False)
        self._record_traffic(array.nbytes, exchanged_bytes=max(array.nbytes, receive_buffer.nbytes))
        return cast(np.ndarray, receive_buffer)

    def iterate_peer_pairs(self) -> Iterator[tuple[int, int]]:
        """Yield (destination, source) pairs for `sendrecv` so that each rank sends to every rank exactly once."""
        return (((self.rank + shift) % self.size, (self.rank - shift) % self.size) for shift in range(self.size))

    def gather_chunks(self, array: np.ndarray, chunk_length: int = 1 << 20) -> Iterator[np.ndarray]:
        """Yield every rank's `array` on rank 0, in rank order and in chunks. Collective.

        Every rank must exhaust the iterator, although it yields nothing on the other ranks.

        Parameters
        ----------
        array : ndarray of shape (local_length, ...)
            This rank's rows.
        chunk_length : int
            The maximum number of elements per chunk. A chunk has at least one row.

        Yields
        ------
        ndarray of shape (chunk_rows, ...)
        """
        chunk_length = max(1, chunk_length // max(math.prod(array.shape[1:]), 1))
        for source, count in enumerate(self.allgather_counts(len(array))):
            for start in range(0, count, chunk_length):
                if self.rank == 0:
                    yield self.sendrecv(
                        array[start : start + chunk_length] if source == 0 else array[:0], source, source
                    )
                elif self.rank == source:
                    self.sendrecv(array[start : start + chunk_length], 0, 0)

    @contextmanager
    def synchronize_errors(self) -> Iterator[None]:
        """Raise on every rank the `InputError` of the lowest rank that raises one in the block. Collective.

        The block must not call a collective.
        """
        message = None
        try:
            yield
        except InputError as error:
            message = str(error)
        first_failed_rank = self.allreduce_min_inplace(np.array([self.size if message is None else self.rank])).item()
        if first_failed_rank < self.size:
            raise InputError(self.broadcast_object(message, first_failed_rank))

    def abort(self, status: int) -> NoReturn:
        """Terminate all ranks with exit code `status`. One rank may call it alone."""
        if self.size > 1:
            sleep(0.2)  # otherwise MPI_Abort can end the job before the error message is delivered
            self._mpi_comm.Abort(status)
        raise SystemExit(status)


class _SubCommunicator(Communicator):
    """A subset of the ranks of `parent`, which keeps the counters and the watchdog."""

    def __init__(self, parent: Communicator, mpi_comm: Any, member_ranks: list[int]) -> None:
        super().__init__(mpi_comm)
        self._parent = parent
        self.is_heterogeneous = parent.is_heterogeneous
        self.is_oversubscribed = parent.is_oversubscribed
        self._transport.is_bound = parent._transport.is_bound
        self._transport.has_excess_ranks = parent._transport.has_excess_ranks
        self.placements = [parent.placements[rank] for rank in member_ranks]

    def _run_communication(self, operation: Callable[..., Any], *arguments: Any, is_global: bool = True) -> Any:
        return self._parent._run_communication(operation, *arguments, is_global=False)

    def _record_traffic(self, payload_bytes: int, shared_bytes: float = 0, exchanged_bytes: int = 0) -> None:
        self._parent._record_traffic(payload_bytes, shared_bytes, exchanged_bytes)

    def _allreduce(self, array: np.ndarray, operation: str) -> np.ndarray:
        self._record_traffic(array.nbytes, 2 * self._remote_fraction * array.nbytes)
        self._run_communication(self._transport.allreduce, array, operation)
        return array


class _ReplicaCommunicator(Communicator):
    """A communicator of size 1 whose scalar reductions return bitwise identical results on all ranks of `parent`.

    This applies to `allreduce_sum`, `allreduce_sums` and `allreduce_max`. The `_inplace` reductions leave their array
    unchanged: a sum over replicated rows may still be specific to this rank's columns.
    """

    def __init__(self, parent: Communicator) -> None:
        super().__init__()
        self._parent = parent

    def broadcast_if_heterogeneous(self, value: T) -> T:
        """Return rank 0's `value`, broadcast over the parent communicator if that is heterogeneous. Collective."""
        return self._parent.broadcast_if_heterogeneous(value)

    def _allreduce(self, array: np.ndarray, operation: str) -> np.ndarray:
        return self._parent.broadcast_if_heterogeneous(array)

    def allreduce_sum_inplace(self, array: np.ndarray) -> np.ndarray:
        """Return `array` unchanged, without communication."""
        return array

    allreduce_max_inplace = allreduce_min_inplace = allreduce_sum_inplace
