"""Decorators that compile Python functions with numba, as cached kernels or inlined helpers."""

import inspect
from collections.abc import Callable
from contextlib import ExitStack
from functools import cache
from typing import Any, TypeVar

import numba
from numba.core import sigutils, types
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import CPUDispatcher
from numba.extending import overload_method

from mpilin.clock import CLOCK
from mpilin.jit.cache import KernelCache
from mpilin.logger import log

F = TypeVar("F", bound=Callable[..., Any])
C = TypeVar("C", bound=type)

# Sums may be reassociated, which lets them vectorise. NaN and infinity keep their IEEE semantics.
_FASTMATH_FLAGS = {"reassoc", "contract", "nsz", "arcp"}
_INLINE_OPTIONS = {"forceinline": True, "error_model": "numpy", "_nrt": False}
_METHOD_OPTIONS = {"fastmath": _FASTMATH_FLAGS, **_INLINE_OPTIONS}


@cache
def _log_compilation_once() -> None:
    log.info("compiling kernels for this data and processor; later runs reuse them")


class _KernelDispatcher(CPUDispatcher):
    def compile(self, signature: Any) -> Any:
        arguments = tuple(sigutils.normalize_signature(signature)[0])
        with global_compiler_lock, CLOCK.time_phase("compile"), ExitStack() as stack:
            if arguments not in self.overloads and not self._cache.has_entry(arguments):
                _log_compilation_once()
                stack.enter_context(self._cache.lock_entry(arguments))
            return super().compile(arguments)


def _make_cached_kernel(function: F, **options: Any) -> F:
    options |= {"nopython": True, "nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True}
    dispatcher = _KernelDispatcher(py_func=function, locals={}, targetoptions=options)
    dispatcher._cache = KernelCache(function, [dict(options), _METHOD_OPTIONS])
    return dispatcher


def kernel(function: F) -> F:
    """Return `function` as a kernel that is compiled on first use and cached on disk.

    The kernel releases the GIL, so `threads.run_partitions` can run it in parallel.
    """
    return _make_cached_kernel(function, fastmath=_FASTMATH_FLAGS)


def exact_kernel(function: F) -> F:
    """Return `function` as a `kernel` without fast-math, whose arithmetic is evaluated exactly as written."""
    return _make_cached_kernel(function, fastmath=False)


def _make_inline_function(function: F, fastmath: set[str] | bool) -> F:
    return numba.njit(function, fastmath=fastmath, no_cpython_wrapper=True, no_cfunc_wrapper=True, **_INLINE_OPTIONS)


def inline(function: F) -> F:
    """Return `function` as an inlined helper that only kernels can call.

    Reference counting is disabled in it, so it must not allocate or return an array.
    """
    return _make_inline_function(function, _FASTMATH_FLAGS)


def exact_inline(function: F) -> F:
    """Return `function` as an `inline` helper without fast-math."""
    return _make_inline_function(function, False)


@cache
def _get_method_table(name: str, signature: inspect.Signature) -> dict[type, Any]:
    """Return the class-to-implementation table of method `name`, registering it with numba on first use."""
    methods: dict[type, Any] = {}

    def select_method(self: Any, *arguments: Any) -> Any:
        return methods.get(self.instance_class)

    select_method.__signature__ = signature  # type: ignore[attr-defined]
    overload_method(types.BaseNamedTuple, name, jit_options=dict(_METHOD_OPTIONS))(select_method)
    return methods


def inline_methods(cls: C) -> C:
    """Make the public methods of the NamedTuple `cls` callable from kernels, where they are inlined.

    One kernel source then serves every such type with no dispatch overhead. Methods with the same name must have the
    same signature in every class, and a class needs at least one field. If `cls` has `kernel_methods`, only the
    methods that it names are registered.
    """
    for name, method in inspect.getmembers(cls, inspect.isfunction):
        if not name.startswith("_") and name in getattr(cls, "kernel_methods", [name]):
            _get_method_table(name, inspect.signature(method))[cls] = method
    return cls
