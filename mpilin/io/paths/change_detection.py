"""Detection of inputs that change during a job. Readers open a file several times and assume the same contents."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

from mpilin.errors import InputError
from mpilin.io.paths.overlap import reject_overlapping_outputs
from mpilin.io.paths.visibility import list_files

_LOG_SUFFIXES = (".log", ".out", ".err")  # the job's own log may be in its data directory

# (inode, size in bytes, mtime in nanoseconds)
_Fingerprint = tuple[int, int, int]


def _read_fingerprint(file: str | os.PathLike[str]) -> _Fingerprint | None:
    try:
        status = os.stat(file)
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns


def _collect_fingerprints(path: str) -> dict[str, _Fingerprint | None]:
    if not os.path.isdir(path):
        return {path: _read_fingerprint(path)}
    return {str(file): _read_fingerprint(file) for file in list_files(path) if file.suffix not in _LOG_SUFFIXES}


class FileChangeDetector:
    """A record of the inode, size and mtime of input files, to detect later changes.

    Call `add_path` before a file or directory is first opened, and `check_unchanged` after the last read on any rank.
    """

    def __init__(self) -> None:
        self._fingerprints: dict[str, dict[str, _Fingerprint | None]] = {}

    def add_path(self, path: str) -> None:
        """Record the fingerprints of the file or directory `path`, unless it was added before.

        Raises `InputError` if one of the command's outputs would overwrite `path` or become part of it.
        """
        if path not in self._fingerprints:
            reject_overlapping_outputs(path)
            self._fingerprints[path] = _collect_fingerprints(path)

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return FileChangeDetector, ()  # fingerprints are not valid on another node

    def check_unchanged(self) -> None:
        """Raise `InputError` if a file under an added path was created, removed, replaced or modified."""
        for path, previous in self._fingerprints.items():
            current = _collect_fingerprints(path)
            for file in (*previous, *current):
                if previous.get(file) != current.get(file):
                    raise InputError(
                        f"{file} was {_describe_change(previous.get(file), current.get(file))} "
                        "while the job was reading it; run the job again once the data is complete"
                    )

    @contextmanager
    def check_on_error(self) -> Iterator[None]:
        """Report a changed file in place of any exception in the block, since a change can cause any failure."""
        try:
            yield
        except Exception:
            self.check_unchanged()
            raise


def _describe_change(previous: _Fingerprint | None, current: _Fingerprint | None) -> str:
    if previous is None or current is None:
        return "removed" if previous else "created"
    (previous_inode, previous_size, _) = previous
    (inode, size, _) = current
    if inode != previous_inode:
        return "replaced"
    return "truncated" if size < previous_size else "changed"
