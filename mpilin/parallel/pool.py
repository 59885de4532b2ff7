"""The thread pool behind `threads.run_partitions`.

Each worker is woken through its own lock, and the last to finish wakes the caller.
"""

import os
from collections.abc import Callable, Sequence
from queue import SimpleQueue
from threading import Lock, Thread
from typing import Any, TypeVar

from mpilin.clock import WORK_CLOCK

T = TypeVar("T")


def _create_acquired_lock() -> Lock:
    lock = Lock()
    lock.acquire()
    return lock


class _PoolJob:
    """One parallel call, in which worker w of n runs partitions w, w + n, w + 2n and so on."""

    def __init__(
        self, task: Callable[[int], Any], partition_count: int, worker_count: int, core_tokens: SimpleQueue[None] | None
    ) -> None:
        self._task = task
        self._worker_count = worker_count
        self._core_tokens = core_tokens
        self._countdown = iter(range(worker_count - 1, -1, -1))  # `next` is atomic, so exactly one worker gets 0
        self.results: list[Any] = [None] * partition_count
        self.worker_seconds = [0.0] * worker_count
        self.errors: dict[int, BaseException] = {}

    def run_worker(self, worker_index: int) -> bool:
        """Run the partitions of `worker_index`, and return whether this worker was the last to finish."""
        if self._core_tokens:
            self._core_tokens.get()
        start_time = WORK_CLOCK.get_seconds()
        try:
            for partition in range(worker_index, len(self.results), self._worker_count):
                self.results[partition] = self._task(partition)
        except BaseException as error:
            self.errors[worker_index] = error
        self.worker_seconds[worker_index] = WORK_CLOCK.get_seconds() - start_time
        if self._core_tokens:
            self._core_tokens.put(None)
        return next(self._countdown) == 0


class ThreadPool:
    """A pool in which the caller is worker 0 and the other threads start on first use.

    At most `core_count` workers run at once, unless a task needs concurrency.
    """

    def __init__(self, core_count: int, pinned_cores: Sequence[int] = ()) -> None:
        self._core_count = core_count
        self._pinned_cores = pinned_cores
        self._threads: list[Thread] = []
        self._wake_locks: list[Lock] = []
        self._job: _PoolJob | None = None
        self._completion_lock = _create_acquired_lock()
        self._core_tokens: SimpleQueue[None] = SimpleQueue()
        for _ in range(core_count):
            self._core_tokens.put(None)

    def _run_worker_loop(self, worker_index: int, wake_lock: Lock) -> None:
        if self._pinned_cores:
            os.sched_setaffinity(0, {self._pinned_cores[worker_index]})
        while wake_lock.acquire() and self._job:
            if self._job.run_worker(worker_index):
                self._completion_lock.release()

    def _start_workers(self, worker_count: int) -> None:
        for worker_index in range(len(self._threads) + 1, worker_count):
            wake_lock = _create_acquired_lock()
            thread = Thread(target=self._run_worker_loop, args=(worker_index, wake_lock), daemon=True)
            thread.start()
            self._wake_locks.append(wake_lock)
            self._threads.append(thread)

    def run(
        self, task: Callable[[int], T], partition_count: int, worker_count: int, needs_concurrency: bool
    ) -> list[T]:
        """Return `task(partition)` for each partition, computed by `worker_count` workers.

        The caller's work clock advances by the time to wake the workers plus the slowest worker's time.
        """
        if worker_count > len(self._threads) + 1:
            self._start_workers(worker_count)
        job = self._job = _PoolJob(
            task,
            partition_count,
            worker_count,
            None if needs_concurrency or worker_count <= self._core_count else self._core_tokens,
        )
        for wake_lock in self._wake_locks[: worker_count - 1]:
            wake_lock.release()
        dispatch_time = WORK_CLOCK.get_seconds()
        if not job.run_worker(0):
            self._completion_lock.acquire()
        WORK_CLOCK.advance_to(dispatch_time + max(job.worker_seconds))
        self._job = None
        if job.errors:
            raise job.errors[min(job.errors)]
        return job.results

    def close(self) -> None:
        """Stop and join the worker threads."""
        self._job = None
        for wake_lock in self._wake_locks:
            if wake_lock.locked():
                wake_lock.release()
        for thread in self._threads:
            thread.join()
