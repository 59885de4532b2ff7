"""A digest of everything that numba compiles into a kernel: bytecode, constants, arrays, callees and compile flags.

It is computed from the objects in memory, so it stays exact if the source files change after import. An edit to code
that is unreachable from the kernel leaves it unchanged.
"""

import dis
import re
import sys
from collections.abc import Iterable
from functools import cache
from hashlib import sha256
from types import CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

import numpy as np
from numba.core.dispatcher import Dispatcher
from numba.core.extending import _Intrinsic

# Packages whose objects are identified by name only, since the cache key includes their versions.
_VERSIONED_PACKAGES = frozenset({"numpy", "numba", "llvmlite", *sys.stdlib_module_names})
_ADDRESS_PATTERN = re.compile(r" at 0x[0-9a-f]+")
_LOAD_GLOBAL = dis.opmap["LOAD_GLOBAL"]
_MAX_SHORT_OPERAND_NAMES = 128  # with more names, an operand needs EXTENDED_ARG instructions


class _CodeSummary(NamedTuple):
    digest: str
    global_names: list[str]
    attribute_names: list[str]  # a superset of the attribute names used


def _is_versioned(module_name: str | None) -> bool:
    return (module_name or "").partition(".")[0] in _VERSIONED_PACKAGES


def _describe_constant(constant: Any) -> str:
    if isinstance(constant, CodeType):
        return _summarise_code(constant).digest
    return repr(sorted(map(repr, constant)) if isinstance(constant, frozenset) else constant)


def _list_global_names(code: CodeType) -> set[str]:
    """Return the operands of LOAD_GLOBAL. `dis.get_instructions` would double the time that a cache lookup takes."""
    if len(code.co_names) > _MAX_SHORT_OPERAND_NAMES:
        return set(code.co_names)
    instructions = zip(code.co_code[::2], code.co_code[1::2], strict=True)
    return {code.co_names[operand >> 1] for opcode, operand in instructions if opcode == _LOAD_GLOBAL}


@cache
def _summarise_code(code: CodeType) -> _CodeSummary:
    """Return the digest and referenced names of `code` and its nested functions, ignoring file name and lines."""
    global_names = _list_global_names(code)
    attribute_names = set(code.co_names)
    for nested in (_summarise_code(constant) for constant in code.co_consts if isinstance(constant, CodeType)):
        global_names.update(nested.global_names)
        attribute_names.update(nested.attribute_names)
    signature = code.co_argcount, code.co_kwonlyargcount, code.co_flags, code.co_varnames, code.co_freevars
    body = code.co_code, code.co_exceptiontable, code.co_names, [*map(_describe_constant, code.co_consts)]
    return _CodeSummary(
        sha256(repr((signature, body)).encode()).hexdigest(), sorted(global_names), sorted(attribute_names)
    )


class _DependencyWalker:
    def __init__(self) -> None:
        self._indices: dict[int, int] = {}  # visit order of the functions and namespaces seen so far, by id()
        self._namespaces: list[type | ModuleType] = []
        self._attribute_names: set[str] = set()

    def describe_value(self, value: Any) -> Any:
        """Return a structure whose repr is equal in all processes in which `value` compiles to the same code."""
        if isinstance(value, Dispatcher):
            return self.describe_value((value.py_func, value.targetoptions, value.locals))
        if isinstance(value, _Intrinsic):  # include the types and data models that its module registers
            members = vars(sys.modules[value.__module__]).values()
            classes = [
                member for member in members if isinstance(member, type) and member.__module__ == value.__module__
            ]
            return self.describe_value(
                (value._defn, value._ctor_kwargs, [vars(cls).get("__init__") for cls in classes])
            )
        if isinstance(value, FunctionType | type | ModuleType):
            return self._describe_definition(value)
        if isinstance(value, np.ndarray):
            return value.dtype.descr, value.shape, value.strides, sha256(value.tobytes()).hexdigest()
        if isinstance(value, tuple | list):
            return self.describe_value(type(value)), [self.describe_value(member) for member in value]
        if isinstance(value, dict):
            return [(repr(key), self.describe_value(member)) for key, member in value.items()]
        if isinstance(value, set | frozenset):
            return sorted(map(repr, value))
        return value if isinstance(value, str) else _ADDRESS_PATTERN.sub("", repr(value)), type(value).__name__

    def _describe_definition(self, value: FunctionType | type | ModuleType) -> Any:
        name = (value.__name__,) if isinstance(value, ModuleType) else (value.__module__, value.__qualname__)
        if _is_versioned(name[0]):
            return name
        if id(value) in self._indices:
            return self._indices[id(value)]
        self._indices[id(value)] = len(self._indices)
        if not isinstance(value, FunctionType):
            self._namespaces.append(value)
            return name, getattr(value, "_fields", None), self.describe_value(getattr(value, "_field_defaults", None))
        code = _summarise_code(value.__code__)
        self._attribute_names.update(code.attribute_names)
        global_values = {key: value.__globals__[key] for key in code.global_names if key in value.__globals__}
        cell_values = [cell.cell_contents for cell in value.__closure__ or ()]
        return (
            name,
            code.digest,
            self.describe_value((global_values, cell_values, value.__defaults__, value.__kwdefaults__)),
        )

    def describe_attributes(self) -> list[Any]:
        """Describe each attribute of the visited modules and classes whose name occurs in the visited code."""
        descriptions = []
        visited: set[tuple[int, str]] = set()
        while pending := sorted(self._list_attributes() - visited):
            visited.update(pending)
            descriptions += [
                (index, name, self.describe_value(getattr(self._namespaces[index], name))) for index, name in pending
            ]
        return descriptions

    def _list_attributes(self) -> set[tuple[int, str]]:
        return {
            (index, name)
            for index, namespace in enumerate(self._namespaces)
            for owner in (namespace.__mro__ if isinstance(namespace, type) else [namespace])
            for name in self._attribute_names.intersection(vars(owner))
        }


def compute_digest(roots: Iterable[Any]) -> str:
    """Return the SHA-256 hex digest of `roots` and of everything that their code references, transitively."""
    walker = _DependencyWalker()
    return sha256(repr((walker.describe_value(list(roots)), walker.describe_attributes())).encode()).hexdigest()
