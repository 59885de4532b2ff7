"""Timers for per-thread CPU time and for wall-clock time per phase."""

import threading
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from time import perf_counter, thread_time


class WorkClock(threading.local):
    """A thread's CPU time, excluding pauses for waiting, compiling or reading. Pauses may nest."""

    def __init__(self) -> None:
        self.seconds = 0.0  # accumulated up to `_resume_time`
        self._resume_time = thread_time()
        self._pause_depth = 0

    def pause_timing(self) -> float:
        """Pause the clock and return the CPU seconds accumulated so far."""
        if not self._pause_depth:
            self.seconds += thread_time() - self._resume_time
        self._pause_depth += 1
        return self.seconds

    def resume_timing(self) -> None:
        """End one pause; the clock runs again when all nested pauses have ended."""
        self._pause_depth -= 1
        if not self._pause_depth:
            self._resume_time = thread_time()

    def get_seconds(self) -> float:
        """Return the CPU seconds accumulated so far, without pausing the clock."""
        return self.seconds if self._pause_depth else self.seconds + thread_time() - self._resume_time

    def advance_to(self, seconds: float) -> None:
        """Set the clock to `seconds`, the reading at which awaited worker threads finished. No-op while paused."""
        if not self._pause_depth:
            self.seconds = seconds
            self._resume_time = thread_time()


WORK_CLOCK = WorkClock()


class PhaseClock:
    """Wall-clock time per phase, attributed to the innermost phase so that compiling never counts as solving."""

    def __init__(self) -> None:
        self.restart_timing()

    def restart_timing(self) -> None:
        """Reset the start time and discard all phases and their recorded times."""
        self._start_time = self._last_record_time = perf_counter()
        self._phase_stack = ["other"]
        self._seconds_by_phase: dict[str, float] = defaultdict(float)

    @contextmanager
    def time_phase(self, name: str) -> Iterator[None]:
        """Attribute the time in the block to phase `name`. Every phase but "solve" pauses `WORK_CLOCK`."""
        self._record_elapsed()
        self._phase_stack.append(name)
        if name != "solve":
            WORK_CLOCK.pause_timing()
        try:
            yield
        finally:
            if name != "solve":
                WORK_CLOCK.resume_timing()
            self._record_elapsed()
            if len(self._phase_stack) > 1:
                self._phase_stack.pop()

    def _record_elapsed(self) -> None:
        now = perf_counter()
        self._seconds_by_phase[self._phase_stack[-1]] += now - self._last_record_time
        self._last_record_time = now

    @property
    def current_phase(self) -> str:
        """The name of the innermost active phase, or "other" if there is none."""
        return self._phase_stack[-1]

    def get_phase_seconds(self, name: str) -> float:
        """Return the wall-clock seconds spent so far in phase `name`, excluding nested phases."""
        self._record_elapsed()
        return self._seconds_by_phase[name]

    def get_elapsed_seconds(self) -> float:
        """Return the wall-clock seconds since the last `restart_timing`."""
        return perf_counter() - self._start_time


CLOCK = PhaseClock()
