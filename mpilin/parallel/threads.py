"""Deterministic thread parallelism within a rank.

Kernels are serial and release the GIL, and one pool runs them in parallel. BLAS is limited to one thread and
parallelized through the same pool, so no two pools compete for a core. Scheduling is static and results are returned
in partition order, so a repeated run adds the same numbers in the same order.
"""

import os
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from functools import cache
from typing import Any, TypeVar

import numpy as np
from threadpoolctl import ThreadpoolController

from mpilin.parallel import topology
from mpilin.parallel.core_semaphore import CORE_SEMAPHORE
from mpilin.parallel.pool import ThreadPool

T = TypeVar("T")

# Dispatching work to a thread takes about as long as this many memory accesses.
GRAIN_SIZE = 1 << 17


class _ThreadState(threading.local):
    thread_count = 1
    pool: Any = None


_thread_state = _ThreadState()


@cache
def _get_threadpool_controller() -> ThreadpoolController:
    """Return a cached controller: finding the libraries takes milliseconds, which matters in small calls."""
    return ThreadpoolController()


@contextmanager
def use_threads(thread_count: int, cores: Sequence[int] = ()) -> Iterator[None]:
    """Provide a pool of `thread_count` threads on `cores` inside the block, and limit BLAS to one thread.

    With exactly one core per thread, threads are pinned, because Linux often wakes a thread on the waker's core.
    """
    with ExitStack() as stack:
        stack.enter_context(_get_threadpool_controller().limit(limits=1, user_api="blas"))
        stack.callback(vars(_thread_state).update, thread_count=_thread_state.thread_count, pool=_thread_state.pool)
        core_count = len(cores) or (1 if CORE_SEMAPHORE.is_enabled() else len(topology.get_allowed_cores()))
        pinned_cores = cores if len(cores) == thread_count else ()
        if cores:
            stack.callback(os.sched_setaffinity, 0, os.sched_getaffinity(0))
            os.sched_setaffinity(0, pinned_cores[:1] or cores)
        _thread_state.thread_count = thread_count
        _thread_state.pool = stack.enter_context(closing(ThreadPool(core_count, pinned_cores)))
        yield


def get_thread_count() -> int:
    """Return the number of threads that the caller may use, which is 1 inside a parallel region."""
    return _thread_state.thread_count


def choose_partition_count(work: float, grain_size: float = GRAIN_SIZE) -> int:
    """Return `work // grain_size`, clipped to between 1 and the thread count. `work` counts memory accesses."""
    return int(max(1, min(_thread_state.thread_count, work // grain_size)))


def run_partitions(task: Callable[[int], T], partition_count: int, needs_concurrency: bool = False) -> list[T]:
    """Run `task(0)` to `task(partition_count - 1)` in parallel, and return the results in order.

    Tasks that wait for each other must pass `needs_concurrency`, so that they run at once even on fewer cores.
    """
    thread_count = _thread_state.thread_count
    if thread_count == 1 or partition_count <= 1:
        return [task(partition) for partition in range(partition_count)]
    _thread_state.thread_count = 1
    try:
        return _thread_state.pool.run(task, partition_count, min(thread_count, partition_count), needs_concurrency)
    finally:
        _thread_state.thread_count = thread_count


def map_ranges(bounds: Sequence[int], task: Callable[[int, int], T]) -> list[T]:
    """Return `task(start, stop)` for each pair of consecutive `bounds`, computed in parallel."""
    return run_partitions(lambda partition: task(bounds[partition], bounds[partition + 1]), len(bounds) - 1)


def compute_even_bounds(length: int, partition_count: int) -> list[int]:
    """Return `partition_count + 1` bounds that split `range(length)` into partitions of nearly equal size."""
    return [length * partition // partition_count for partition in range(partition_count + 1)]


def map_even_ranges(length: int, task: Callable[[int, int], T], cost: float = 1) -> list[T]:
    """Return `task(start, stop)` for even partitions of `length` items that take `cost` memory accesses each."""
    return map_ranges(compute_even_bounds(length, choose_partition_count(length * cost)), task)


def map_rows(function: Callable[[np.ndarray], np.ndarray], rows: np.ndarray, cost: float = 1) -> np.ndarray:
    """Return `function(rows)`, computed in parallel chunks. `function` must process each row independently."""
    if choose_partition_count(len(rows) * cost) == 1:
        return function(rows)
    first_result = function(rows[:1])
    out = np.empty((len(rows), *first_result.shape[1:]), first_result.dtype)
    map_slices(lambda chunk, out_chunk: np.copyto(out_chunk, function(chunk)), (rows, out), cost=cost)
    return out


def map_slices(function: Callable[..., T], arrays: Sequence[Any], *extra_arguments: Any, cost: float = 1) -> list[T]:
    """Return `function(*slices, *extra_arguments)` for each partition of `arrays`, which have equal lengths."""
    if (
        _thread_state.thread_count == 1 or len(arrays[0]) * cost < 2 * GRAIN_SIZE
    ):  # the usual case, in a tenth of the time
        return [function(*arrays, *extra_arguments)]
    return map_even_ranges(
        len(arrays[0]), lambda start, stop: function(*(array[start:stop] for array in arrays), *extra_arguments), cost
    )
