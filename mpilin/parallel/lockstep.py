"""Threads that run one kernel concurrently and synchronize inside it with a spin barrier.

Dispatching to the thread pool takes tens of microseconds, longer than most columns take to process. This barrier takes
a fraction of a microsecond: each thread increments a counter on its own cache line and polls the other counters.
"""

import time
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import numpy as np
from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic

from mpilin.clock import WORK_CLOCK
from mpilin.jit.compile import exact_inline, inline
from mpilin.parallel import threads

T = TypeVar("T")

_THREAD_STRIDE = 16  # array elements per thread, so that threads use separate cache lines
_UNTIMED_SPINS = 1 << 9  # these take about as long as timing the wait would
_MAX_SPINS = 1 << 14  # before calling sched_yield
_WAIT_SECONDS_SLOT = _THREAD_STRIDE - 1  # the column of `shared_slots` that accumulates a thread's wait time
_THREAD_CLOCK = time.CLOCK_THREAD_CPUTIME_ID
_EXITED_COUNT = 1 << 62  # the barrier count of a thread that has exited, so that no thread waits for it


class ThreadContext(NamedTuple):
    """A thread's index, and the arrays that all threads share for barriers and reductions."""

    thread_index: int
    thread_count: int
    barrier_counts: np.ndarray
    shared_slots: np.ndarray


def run_in_lockstep(task: Callable[[ThreadContext], T], thread_count: int) -> list[T]:
    """Run `task` concurrently on up to `thread_count` available threads, and return the results in thread order."""
    thread_count = min(thread_count, threads.get_thread_count())
    barrier_counts = np.zeros(thread_count * _THREAD_STRIDE, np.int64)
    shared_slots = np.zeros((thread_count, _THREAD_STRIDE))

    def run_thread(thread_index: int) -> T:
        try:
            return task(ThreadContext(thread_index, thread_count, barrier_counts, shared_slots))
        finally:
            barrier_counts[thread_index * _THREAD_STRIDE] = _EXITED_COUNT
            WORK_CLOCK.seconds -= float(shared_slots[thread_index, _WAIT_SECONDS_SLOT])

    return threads.run_partitions(run_thread, thread_count, needs_concurrency=True)


def _emit_element_pointer(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    return builder.gep(context.make_array(signature.args[0])(context, builder, arguments[0]).data, [arguments[1]])


@intrinsic
def _load_acquire(typing_context: Any, array: Any, index: Any) -> Any:
    def codegen(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.load_atomic(_emit_element_pointer(context, builder, signature, arguments), "acquire", 8)

    return types.int64(array, types.int64), codegen


@intrinsic
def _store_release(typing_context: Any, array: Any, index: Any, value: Any) -> Any:
    def codegen(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        builder.store_atomic(arguments[2], _emit_element_pointer(context, builder, signature, arguments), "release", 8)
        return context.get_dummy_value()

    return types.void(array, types.int64, types.int64), codegen


@intrinsic
def _yield_cpu(typing_context: Any) -> Any:
    def codegen(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        function_type = ir.FunctionType(ir.IntType(32), [])
        return builder.call(cgutils.get_or_insert_function(builder.module, function_type, "sched_yield"), [])

    return types.int32(), codegen


@intrinsic
def _read_thread_nanoseconds(typing_context: Any) -> Any:
    def codegen(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        int32 = ir.IntType(32)
        int64 = ir.IntType(64)
        timespec = cgutils.alloca_once(builder, ir.ArrayType(int64, 2))
        function_type = ir.FunctionType(int32, [int32, timespec.type])
        clock_gettime = cgutils.get_or_insert_function(builder.module, function_type, "clock_gettime")
        builder.call(clock_gettime, [int32(_THREAD_CLOCK), timespec])
        seconds, nanoseconds = cgutils.unpack_tuple(builder, builder.load(timespec), 2)
        return builder.add(builder.mul(seconds, int64(10**9)), nanoseconds)

    return types.int64(), codegen


@inline
def wait_at_barrier(thread: ThreadContext) -> None:
    """Wait until all threads reach the barrier, after which their earlier writes are visible to all."""
    barrier_count = thread.barrier_counts[thread.thread_index * _THREAD_STRIDE] + 1
    _store_release(thread.barrier_counts, thread.thread_index * _THREAD_STRIDE, barrier_count)
    spin_count = start_nanoseconds = 0
    for other_index in range(thread.thread_count):
        while _load_acquire(thread.barrier_counts, other_index * _THREAD_STRIDE) < barrier_count:
            spin_count += 1
            if spin_count == _UNTIMED_SPINS:
                start_nanoseconds = _read_thread_nanoseconds()
            elif spin_count > _MAX_SPINS:
                _yield_cpu()
    if spin_count >= _UNTIMED_SPINS:
        thread.shared_slots[thread.thread_index, _WAIT_SECONDS_SLOT] += 1e-9 * (
            _read_thread_nanoseconds() - start_nanoseconds
        )


@exact_inline
def allreduce_pair(thread: ThreadContext, first: float, second: float) -> tuple[float, float]:
    """Return the sums of `first` and `second` over threads, bitwise identical on each. All threads must call it."""
    # Double buffering: a slow thread may still be reading the slots of the previous call.
    slot = 2 * (thread.barrier_counts[thread.thread_index * _THREAD_STRIDE] & 1)
    thread.shared_slots[thread.thread_index, slot] = first
    thread.shared_slots[thread.thread_index, slot + 1] = second
    wait_at_barrier(thread)
    first = second = 0.0
    for other_index in range(thread.thread_count):
        first += thread.shared_slots[other_index, slot]
        second += thread.shared_slots[other_index, slot + 1]
    return first, second


@inline
def compute_thread_range(thread: ThreadContext, start: int, stop: int) -> tuple[Any, Any]:
    """Return the unsigned bounds of this thread's partition of `range(start, stop)`."""
    offset = np.int64(start)
    length = np.int64(stop) - np.int64(start)
    return (
        np.uint64(offset + length * thread.thread_index // thread.thread_count),
        np.uint64(offset + length * (thread.thread_index + 1) // thread.thread_count),
    )
