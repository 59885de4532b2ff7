"""An on-disk cache of compiled kernels.

numba's own cache does not detect edits to inlined functions or corrupt files, and takes twice as long to load the first
kernel. Its index has no lock, so two ranks that save different signatures can swap their code. Here, a file's name is a
digest of all compilation inputs, and its first bytes are a checksum of the rest.
"""

import fcntl
import os
import pickle
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from hashlib import sha256
from pathlib import Path
from typing import Any

import llvmlite
import numba
import numpy as np
from numba.core import caching, compiler, serialize, types
from numba.core.registry import cpu_target
from numba.core.runtime import rtsys

from mpilin.files import remove_stale_partials, replace_atomically
from mpilin.jit.dependencies import compute_digest
from mpilin.logger import log

_CHECKSUM_BYTES = sha256().digest_size
_CODEGEN_SETTINGS = (
    "BOUNDSCHECK",
    "DEBUGINFO_DEFAULT",
    "DEBUG_NRT",
    "DISABLE_INTEL_SVML",
    "ENABLE_AVX",
    "LOOP_VECTORIZE",
    "OPT",
    "SLP_VECTORIZE",
)


def get_cache_directory() -> Path:
    """Return the `mpilin` subdirectory of $NUMBA_CACHE_DIR, or else of $XDG_CACHE_HOME, or else of ~/.cache."""
    home = os.environ.get("NUMBA_CACHE_DIR") or os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(home) / "mpilin"


@cache
def _warn_unwritable(reason: str | None) -> None:
    log.warning(
        f"cannot cache compiled kernels in {get_cache_directory()} ({reason}), so every run compiles them again; "
        "set NUMBA_CACHE_DIR to a writable directory"
    )


@cache
def _describe_toolchain() -> str:
    """Return a string that identifies the CPU, and the versions and settings that affect code generation."""
    settings = [repr(getattr(numba.config, name, None)) for name in _CODEGEN_SETTINGS]
    versions = sys.version, numba.__version__, llvmlite.__version__, np.__version__
    return repr((cpu_target.target_context.codegen().magic_tuple(), versions, settings))


def _iterate_named_tuples(argument: Any) -> Iterator[Any]:
    if isinstance(argument, types.BaseNamedTuple):
        yield argument.instance_class
    if isinstance(argument, types.BaseTuple):
        for member in argument:
            yield from _iterate_named_tuples(member)


class KernelCache(caching.NullCache):
    """The on-disk cache of one kernel, with one file per signature, behind numba's cache interface."""

    def __init__(self, function: Callable[..., Any], compile_options: list[dict[str, Any]]) -> None:
        """Create the cache of `function`; `compile_options` covers it and the methods that it may inline."""
        self._function = function
        self._compile_options = compile_options
        self._file_names: dict[tuple[Any, ...], str] = {}

    def _get_path(self, signature: tuple[Any, ...]) -> Path:
        if signature not in self._file_names:
            classes = [cls for argument in signature for cls in _iterate_named_tuples(argument)]
            key = [self._function, self._compile_options, classes, *map(str, signature), _describe_toolchain()]
            self._file_names[signature] = f"{self._function.__name__}-{compute_digest(key)[:32]}"
        return get_cache_directory() / self._file_names[signature]

    def _read_payload(self, signature: tuple[Any, ...]) -> bytes | None:
        try:
            contents = self._get_path(signature).read_bytes()
        except OSError:
            return None
        payload = contents[_CHECKSUM_BYTES:]
        return payload if sha256(payload).digest() == contents[:_CHECKSUM_BYTES] else None

    def has_entry(self, signature: tuple[Any, ...]) -> bool:
        """Return whether a file with a valid checksum exists for `signature`."""
        return self._read_payload(signature) is not None

    @contextmanager
    def lock_entry(self, signature: tuple[Any, ...]) -> Iterator[None]:
        """Hold an exclusive file lock on `signature`, so that one process compiles and the others load its file."""
        with ExitStack() as stack:
            with suppress(OSError):  # without a cache directory or file locking, each process compiles separately
                get_cache_directory().mkdir(parents=True, exist_ok=True)
                fcntl.flock(
                    stack.enter_context(self._get_path(signature).with_suffix(".lock").open("w")), fcntl.LOCK_EX
                )
                # NFS caches a failed lookup until the directory is opened again.
                os.scandir(get_cache_directory()).close()
            yield

    def load_overload(self, signature: tuple[Any, ...], context: Any) -> Any:
        """Return the cached `CompileResult` for `signature`, or None if its file is missing or corrupt."""
        payload = self._read_payload(signature)
        if payload is None:
            return None
        rtsys.initialize(context)
        return compiler.CompileResult._rebuild(context, *pickle.loads(payload))

    def save_overload(self, signature: tuple[Any, ...], result: Any) -> None:
        """Write the compiled `result` for `signature` atomically, or log a warning if that fails."""
        assert not result.library.has_dynamic_globals, f"{self._function.__name__} embeds a process-specific address"
        payload = serialize.dumps(result._reduce())
        try:
            remove_stale_partials(self._get_path(signature))
            with replace_atomically(self._get_path(signature)) as path:
                path.write_bytes(sha256(payload).digest() + payload)
        except OSError as error:
            _warn_unwritable(error.strerror)
