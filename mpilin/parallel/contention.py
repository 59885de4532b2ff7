"""Measurement of the time that ranks wait for a core that another process is using."""

from contextlib import suppress
from pathlib import Path
from time import perf_counter

from mpilin.parallel.communicator import Communicator


def _read_run_queue_seconds() -> float:
    """Return the time that this thread has been runnable but not running; 0 where the kernel does not count it."""
    with suppress(OSError):
        return int(Path("/proc/thread-self/schedstat").read_text().split()[1]) / 1e9
    return 0.0


class ContentionMeter:
    """A meter of the calling thread's run-queue wait time since the meter was constructed."""

    def __init__(self) -> None:
        self._start_time = perf_counter()
        self._initial_wait_seconds = _read_run_queue_seconds()

    def measure_wait_fraction(self, comm: Communicator) -> float:
        """Return the largest fraction of the elapsed time that a rank's main thread waited for a core. Collective."""
        return comm.allreduce_max(
            (_read_run_queue_seconds() - self._initial_wait_seconds) / (perf_counter() - self._start_time)
        )
