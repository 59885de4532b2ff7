"""Detection of dead ranks. Without -K, srun leaves the other ranks waiting until the job's time limit."""

import sys
from collections.abc import Callable
from threading import Event, Thread

from mpilin.parallel import launcher

_POLL_SECONDS = 2


class Watchdog:
    """A monitor that calls `abort` if a process in `pids` has exited while this rank `is_waiting`.

    It runs in a thread, because a rank that is blocked in MPI cannot poll.
    """

    def __init__(self, pids: dict[int, int], is_waiting: Callable[[], bool], abort: Callable[[int], object]) -> None:
        self._pids = pids
        self._is_waiting = is_waiting
        self._abort = abort
        self._stop_event = Event()
        Thread(target=self._poll_processes, daemon=True).start()

    def _poll_processes(self) -> None:
        while not self._stop_event.wait(_POLL_SECONDS):
            if (rank := launcher.find_dead_rank(self._pids)) is not None and self._is_waiting():
                print(f"mpilin: error: rank {rank} has died, possibly out of memory", file=sys.stderr, flush=True)
                self._abort(1)

    def stop(self) -> None:
        """Signal the monitoring thread to exit."""
        self._stop_event.set()
