"""A counting semaphore that lets one rank per core run between collectives, on a host with more ranks than cores.

A rank then keeps its core's caches for a whole superstep, so its CPU time is close to that on a dedicated core. A token
is a byte in a pipe that the host's ranks share, as in the jobserver of GNU make.
"""

import os
from contextlib import suppress

# With fewer ranks per core, the cores that idle at the end of each superstep would slow a real (not simulated) run.
_MIN_RANKS_PER_CORE = 4


def should_enable(rank_count: int, core_count: int) -> bool:
    """Return whether `rank_count` ranks on `core_count` cores should use the semaphore.

    MPILIN_TURNS=0 disables it, and any other non-empty value enables it whenever ranks outnumber cores.
    """
    if override := os.environ.get("MPILIN_TURNS"):
        return rank_count > core_count and override != "0"
    return rank_count >= _MIN_RANKS_PER_CORE * core_count


class CoreSemaphore:
    """An inter-process semaphore with one token per core. `token` is the byte that this rank holds, or empty."""

    def __init__(self) -> None:
        self._pipe: int | None = None
        self.token = b""

    def create_pipe(self, token_count: int) -> str:
        """Create the pipe with `token_count` tokens, and return its path for `open_pipe`. Call on one rank per host."""
        read_fd, write_fd = os.pipe()
        os.write(write_fd, bytes(token_count))
        self.open_pipe(f"/proc/self/fd/{read_fd}")
        os.close(read_fd)
        os.close(write_fd)
        return f"/proc/{os.getpid()}/fd/{self._pipe}"

    def open_pipe(self, path: str) -> None:
        """Open the pipe at `path`. The semaphore stays disabled if that fails."""
        with suppress(OSError):  # this rank then runs without a token
            self._pipe = os.open(path, os.O_RDWR)

    def is_enabled(self) -> bool:
        """Return whether the pipe is open."""
        return self._pipe is not None

    def acquire_token(self) -> None:
        """Block until a token is available, and take it. Do nothing if the semaphore is disabled."""
        if self._pipe is not None:
            self.token = os.read(self._pipe, 1)

    def release_token(self) -> None:
        """Write this rank's token back to the pipe, if it holds one."""
        if self.token and self._pipe is not None:
            os.write(self._pipe, self.token)
            self.token = b""

    def close(self) -> None:
        """Release any token and close the pipe."""
        self.release_token()
        if self._pipe is not None:
            os.close(self._pipe)
            self._pipe = None


CORE_SEMAPHORE = CoreSemaphore()  # one per process, so that a wait in any communicator releases the token
