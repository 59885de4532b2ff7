"""Atomic file writes and output path checks, which protect existing files from corruption and overwriting."""

import glob
import io
import os
import re
import shutil
import signal
import socket
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path, PosixPath
from typing import Any
from uuid import uuid4
from zlib import crc32

from mpilin.errors import InputError

_FATAL_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1, signal.SIGXCPU)
_MAX_BUFFERED_WRITE_BYTES = 1 << 20  # a larger failed write holds only dataset values, so it is not buffered
_STALE_SECONDS = 24 * 3600  # a partial file that is unmodified for this long is considered stale

_active_partial_paths: set[Path] = set()
_declared_outputs: list[Path] = []


class DeferredErrorFile(io.FileIO):
    """A file that defers write errors to `raise_deferred_error` or context exit, since HDF5 crashes after one."""

    def __init__(self, path: Path) -> None:
        super().__init__(path, "w+")
        self._deferred_error: OSError | None = None
        self._failed_writes: list[tuple[int, bytes]] = []  # (offset, data), since HDF5 must read its metadata back

    def write(self, data: Any) -> int:
        """Write `data` and return its full length; after an error, buffer small writes in memory instead."""
        offset = self.tell()
        view = memoryview(data).cast("B")
        remaining = view
        try:
            while remaining and not self._deferred_error:
                remaining = remaining[super().write(remaining) :]
        except OSError as error:
            self._deferred_error = error
        if self._deferred_error and len(view) <= _MAX_BUFFERED_WRITE_BYTES:
            self._failed_writes.append((offset, view.tobytes()))
        return len(view)

    def readinto(self, buffer: Any) -> int:
        """Fill `buffer` from the file, zero-padded past its end and overlaid with the buffered failed writes."""
        offset = self.tell()
        view = memoryview(buffer).cast("B")
        byte_count = super().readinto(view) or 0
        view[byte_count:] = bytes(len(view) - byte_count)
        for write_offset, data in self._failed_writes:
            start = max(write_offset, offset)
            stop = min(write_offset + len(data), offset + len(view))
            if start < stop:
                view[start - offset : stop - offset] = data[start - write_offset : stop - write_offset]
        return len(view)

    def truncate(self, size: int | None = None) -> int:
        """Resize the file to `size` bytes, deferring any OSError."""
        try:
            return super().truncate(size)
        except OSError as error:
            self._deferred_error = self._deferred_error or error
            return size or 0

    def raise_deferred_error(self) -> None:
        """Raise the first deferred OSError, if there is one."""
        if self._deferred_error:
            raise self._deferred_error

    def __exit__(self, *exception: Any) -> None:
        self.close()
        self.raise_deferred_error()


class _PartialPath(PosixPath):
    def open(self, mode: str = "r", *arguments: Any, **keyword_arguments: Any) -> Any:
        """Open the file, as a `DeferredErrorFile` for mode "w+b", which only the HDF5 writers use."""
        return DeferredErrorFile(self) if mode == "w+b" else super().open(mode, *arguments, **keyword_arguments)


def _clean_up_and_exit(signal_number: int, _: object) -> None:
    for partial_path in list(_active_partial_paths):
        partial_path.unlink(missing_ok=True)
    signal.signal(signal_number, signal.SIG_DFL)
    signal.raise_signal(signal_number)


@contextmanager
def _remove_on_exit(partial_path: Path) -> Iterator[None]:
    """Delete `partial_path` when the block exits or a fatal signal arrives.

    The signal still terminates the process. A signal that already has a handler is not intercepted.
    """
    is_main_thread = threading.current_thread() is threading.main_thread()
    handled_signals = [
        signal_number
        for signal_number in _FATAL_SIGNALS
        if is_main_thread and signal.getsignal(signal_number) == signal.SIG_DFL
    ]
    _active_partial_paths.add(partial_path)
    try:
        for signal_number in handled_signals:
            signal.signal(signal_number, _clean_up_and_exit)
        yield
    finally:
        partial_path.unlink(missing_ok=True)
        _active_partial_paths.remove(partial_path)
        for signal_number in handled_signals:
            signal.signal(signal_number, signal.SIG_DFL)


def _compute_host_id() -> str:
    return f"{crc32(socket.gethostname().encode()):08x}"


def _make_partial_path(target: Path) -> Path:
    """Return a unique hidden path beside `target`, whose name contains the writer's host id and process id."""
    return target.with_name(f".{target.name[:100]}.{_compute_host_id()}-{os.getpid()}-{uuid4().hex[:8]}.partial")


def _is_stale(partial_path: Path) -> bool:
    """Return whether the writer has exited or the file is older than `_STALE_SECONDS`.

    A process on another host cannot be queried, so only the age applies to its files.
    """
    host_id, pid, _ = partial_path.suffixes[-2][1:].split("-")
    if host_id == _compute_host_id():
        try:
            os.kill(int(pid), 0)
        except ProcessLookupError:
            return True
    return time.time() - partial_path.stat().st_mtime > _STALE_SECONDS


def make_variant_path(path: str | Path, content_id: str) -> str:
    """Return `path` with the 8 hex digits of `content_id` before its suffix."""
    return str(Path(path).with_suffix(f".{content_id}{Path(path).suffix}"))


def list_variants(path: str | Path) -> list[str]:
    """Return the existing files that `make_variant_path` gives for `path` and any id."""
    pattern = make_variant_path(glob.escape(Path(path).name), "[0-9a-f]" * 8)
    return sorted(map(str, Path(path).parent.glob(pattern)))


def remove_stale_partials(path: str | Path) -> None:
    """Delete the partial files of `path` and its variants that killed runs left, except those still in use."""
    target = Path(path).resolve()
    name_pattern = rf"{re.escape(target.name[:100])}|{re.escape(target.stem)}\.[0-9a-f]{{8}}{re.escape(target.suffix)}"
    pattern = rf"\.({name_pattern})\.[0-9a-f]{{8}}-\d{{1,9}}-[0-9a-f]{{8}}\.partial"
    for partial_path in target.parent.glob(".*.partial"):
        with suppress(FileNotFoundError, PermissionError):  # its job has just finished, or it belongs to another user
            if re.fullmatch(pattern, partial_path.name) and _is_stale(partial_path):
                (shutil.rmtree if partial_path.is_dir() else os.unlink)(partial_path)


@contextmanager
def create_scratch_directory(name: str) -> Iterator[Path]:
    """Yield a new hidden directory in the working directory. If the process is killed, the next call removes it."""
    remove_stale_partials(name)
    directory = _make_partial_path(Path(name))
    directory.mkdir()
    try:
        yield directory
    finally:
        shutil.rmtree(directory)


def _is_stream(path: Path) -> bool:
    """Return whether `path` is a device or pipe, such as /dev/stdout, which is written in place and not replaced."""
    return path.is_char_device() or path.is_fifo()


@contextmanager
def replace_atomically(path: str | Path) -> Iterator[Path]:
    """Yield a temporary path that atomically replaces `path` if the block exits without an exception.

    For a device or pipe, yield `path` itself.
    """
    if _is_stream(Path(path)):
        yield Path(path)
        return
    target = Path(path).resolve()
    partial_path = _PartialPath(_make_partial_path(target))
    with _remove_on_exit(partial_path):
        yield partial_path
        with partial_path.open("rb") as stream:
            os.fsync(stream.fileno())
        if target.exists():
            partial_path.chmod(target.stat().st_mode)
        partial_path.replace(target)


def is_same_file(first: Path, second: Path) -> bool:
    """Return whether `first` and `second` refer to the same file, following symbolic and hard links."""
    return first.resolve() == second.resolve() or (first.exists() and second.exists() and first.samefile(second))


def _list_file_outputs(outputs: Iterable[str | None]) -> list[Path]:
    return [Path(name) for name in outputs if name is not None and not _is_stream(Path(name))]


def declare_outputs(outputs: Iterable[str | None]) -> None:
    """Register the running command's `outputs`, against which readers check each file or directory that they open."""
    _declared_outputs[:] = _list_file_outputs(outputs)


def get_declared_outputs() -> list[Path]:
    """Return the paths registered by `declare_outputs`, excluding devices and pipes."""
    return _declared_outputs


def check_outputs(outputs: Iterable[str | None], inputs: Iterable[str | None]) -> None:
    """Raise InputError if one of `outputs` is not writable or would overwrite an input or another output.

    Call it before any computation. It also deletes the outputs' stale partial files.
    """
    reserved_paths = [(Path(name), "an input") for name in inputs if name]
    for path in _list_file_outputs(outputs):
        for other_path, role in reserved_paths:
            if is_same_file(path, other_path):
                raise InputError(f"cannot write {path}: it is also {role}")
        if path.is_dir():
            raise InputError(f"cannot write {path}: it is a directory")
        if path.exists() and not os.access(path, os.W_OK):
            raise InputError(f"cannot write {path}: it is read-only")
        probe_path = _make_partial_path(path.resolve())
        try:
            remove_stale_partials(path)
            probe_path.touch()
            probe_path.unlink()
        except OSError as error:
            raise InputError(f"cannot write {path}: {error.strerror}") from None
        reserved_paths.append((path, "another output"))
