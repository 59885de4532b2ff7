"""Checks that each rank that needs a file sees the same file as rank 0."""

import os
import stat
import zlib
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from mpilin.errors import InputError
from mpilin.parallel.communicator import Communicator

# ranges per file in a sampled checksum
_SAMPLE_RANGE_COUNT = 16
_SAMPLE_BYTES = 1 << 14
_READ_BYTES = 1 << 22

# (inode, size in bytes, mtime, ctime)
_FileIdentity = tuple[int, int, int, int]


class _Checksums(NamedTuple):
    contents: int
    mtimes: int


def list_files(path: str) -> list[Path]:
    """Return `[path]` for a file, or a directory's files, recursively, except hidden ones and markers like _SUCCESS."""
    if not Path(path).is_dir():
        return [Path(path)]
    files = sorted(file for file in Path(path).rglob("*") if file.is_file())
    return [file for file in files if not _is_hidden(file.relative_to(path))]


def _is_hidden(file: Path) -> bool:
    """Return whether a component of `file` starts with "." or "_", except a Spark partition such as _year=2024."""
    names = [file.name, *(name for name in file.parts[:-1] if not (name.startswith("_") and "=" in name))]
    return any(name.startswith((".", "_")) for name in names)


def _read_identity(path: str) -> _FileIdentity | None:
    """Return a key that identifies `path` across nodes and differs for a copy, or None if `path` is unreadable.

    The key omits the device number, which varies between the nodes of a shared file system.
    """
    try:
        status = os.stat(path)
    except OSError:
        return None
    if not (stat.S_ISREG(status.st_mode) or stat.S_ISDIR(status.st_mode)) or not os.access(path, os.R_OK):
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _compute_checksum(file: Path, read_all: bool) -> int:
    size = file.stat().st_size
    checksum = 0
    chunk_bytes = _READ_BYTES if read_all else _SAMPLE_BYTES
    with file.open("rb") as stream:
        for offset in range(
            0, size, chunk_bytes if read_all else max(chunk_bytes, (size - chunk_bytes) // _SAMPLE_RANGE_COUNT)
        ):
            stream.seek(offset)
            checksum = zlib.crc32(stream.read(chunk_bytes), checksum)
    return checksum


def _compute_checksums(path: str, read_all: bool) -> _Checksums:
    try:
        files = list_files(path)
        contents = [(file.name, file.stat().st_size, _compute_checksum(file, read_all)) for file in files]
        return _Checksums(zlib.crc32(ascii(contents).encode()), hash(tuple(file.stat().st_mtime_ns for file in files)))
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None


class VisibilityChecker:
    """A check of which `paths` each rank can read, and that node-local copies match rank 0's.

    A shared file costs one `stat` per rank. Each distinct copy is checksummed by one of the ranks that see it.
    `on_copy` is called with a path before this rank reads it for a checksum.
    """

    def __init__(self, comm: Communicator, paths: Sequence[str], on_copy: Callable[[str], None]) -> None:
        self._comm = comm
        self._paths = paths
        self._on_copy = on_copy
        self._root_identities = [_read_identity(path) for path in paths] if comm.rank == 0 and comm.size > 1 else []
        self._compared_copies: set[tuple[int, _FileIdentity]] = set()

    def find_inaccessible_files(self, required_files: Iterable[int]) -> set[int]:
        """Return the indices of the files that some rank requires but cannot read. Collective.

        `required_files` holds this rank's indices into `paths`. Raises `InputError` if a copy differs from rank 0's.
        """
        comm = self._comm
        local_identities = (
            dict(enumerate(self._root_identities))
            if comm.rank == 0
            else {file_index: _read_identity(self._paths[file_index]) for file_index in required_files}
        )
        root_identities, *peer_identities = comm.allgather(local_identities)
        inaccessible_files = set()
        copies = dict[int, list[int]]()
        for rank, identities in enumerate(peer_identities, 1):
            for file_index, identity in identities.items():
                if identity is None or root_identities[file_index] is None:
                    inaccessible_files.add(file_index)
                elif identity != root_identities[file_index] and (file_index, identity) not in self._compared_copies:
                    self._compared_copies.add((file_index, identity))
                    copies.setdefault(file_index, [0]).append(rank)
        if copies and (mtime_mismatches := self._compare_copies(copies, read_all=False)):
            self._compare_copies(mtime_mismatches, read_all=True)
        return inaccessible_files

    def _compare_copies(self, copies: dict[int, list[int]], read_all: bool) -> dict[int, list[int]]:
        """Raise `InputError` if checksums differ, and return the `copies` whose mtimes differ from rank 0's.

        `copies` maps a file index to one rank per distinct copy. Collective.
        """
        comm = self._comm
        local_checksums = {}
        with comm.synchronize_errors():
            for file_index in (file_index for file_index, ranks in copies.items() if comm.rank in ranks):
                self._on_copy(self._paths[file_index])
                local_checksums[file_index] = _compute_checksums(self._paths[file_index], read_all)
        rank_checksums = comm.allgather(local_checksums)
        mtime_mismatches = dict[int, list[int]]()
        for file_index, ranks in copies.items():
            for rank in ranks:
                if rank_checksums[rank][file_index].contents != rank_checksums[0][file_index].contents:
                    raise InputError(
                        f"{self._paths[file_index]} is not the same file for rank 0 on {comm.placements[0].host} "
                        f"and rank {rank} on {comm.placements[rank].host}. "
                        "Copy it again, or give each part a distinct path"
                    )
                if rank_checksums[rank][file_index].mtimes != rank_checksums[0][file_index].mtimes:
                    mtime_mismatches.setdefault(file_index, [0]).append(rank)
        return mtime_mismatches
