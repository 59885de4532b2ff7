"""Default output paths, which concurrent jobs may share without overwriting each other's results.

A job writes its result to a unique path that contains the result's id. It then renames the file to the default path,
unless another job has written there since this one started. An earlier, different result at the default path is first
renamed to its own unique path.
"""

import os
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from mpilin.cli import command
from mpilin.files import make_variant_path, replace_atomically

_STALE_LOCK_SECONDS = 600


def _get_version(path: Path) -> tuple[int, int, int] | None:
    """Return a value that changes whenever the file is written or replaced; None if there is no file."""
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns


@contextmanager
def _try_lock(path: Path) -> Iterator[bool]:
    """Yield whether the lock on `path` was acquired, without blocking.

    The lock is a file, because many cluster file systems do not support `flock`.
    """
    lock_path = path.with_name(f".{path.name}.lock")
    with suppress(FileNotFoundError):
        if time.time() - lock_path.stat().st_mtime > _STALE_LOCK_SECONDS:
            lock_path.unlink()
    try:
        lock_path.touch(exist_ok=False)
    except FileExistsError:
        yield False
        return
    try:
        yield True
    finally:
        lock_path.unlink(missing_ok=True)


class DefaultOutput:
    """A default output path. Construct it at job start, so that later writes by other jobs are detected."""

    def __init__(self, path: str) -> None:
        self._name = path
        self._path = Path(path).resolve() if Path(path).is_symlink() else Path(path)
        self._initial_version = _get_version(self._path)

    def get_unique_path(self, result_id: str) -> str:
        """Return the path to which the result `result_id` must be written before `publish`."""
        return make_variant_path(self._path, result_id)

    def publish(self, result_id: str, read_id: Callable[[Path], str]) -> str:
        """Move the result to the default path if no other result is lost, and return the path to report.

        `read_id` returns the id of the result in an existing file.
        """
        unique_path = self.get_unique_path(result_id)
        with _try_lock(self._path) as is_locked:
            version = _get_version(self._path)
            previous_id = read_id(self._path) if is_locked and version else result_id
            if not is_locked or (version != self._initial_version and previous_id != result_id):
                command.print_error(f"another job has written {self._name}, so this job's result is {unique_path}")
                return unique_path
            if not os.path.exists(unique_path):  # a job with the same result has just published it
                return self._name
            if version:
                shutil.copymode(self._path, unique_path)
            if previous_id != result_id:
                self._path.replace(self.get_unique_path(previous_id))
                command.log.info(f"renamed the previous {self._name} to {self.get_unique_path(previous_id)}")
            if "SLURM_ARRAY_TASK_ID" not in os.environ:
                os.replace(unique_path, self._path)
                return self._name
            # A later array task will replace the default path, so `unique_path` is kept and reported.
            with replace_atomically(self._path) as temporary_path:
                shutil.copy(unique_path, temporary_path)
        command.log.info(f"{self._name} is a copy of {unique_path}, until another task replaces it")
        return unique_path
