"""The kernel cache key depends on all of a kernel's compilation inputs, and on nothing else."""

import importlib
import os
import sys

import llvmlite
import numba
import numpy as np
import pytest

from mpilin.jit import cache
from tests.support.harness import launch_python

SOURCES = {
    "constants": """
import numpy as np
IMPORTED = 1
ATTRIBUTE = 20
DEFAULT = 300
METHOD_SCALE = 4000
ARRAY = np.array([50000.0])
UNUSED = 6
""",
    "helpers": """
from typing import NamedTuple
import constants
from mpilin.jit.compile import exact_inline, inline, inline_methods
@inline
def add_default(value, default=constants.DEFAULT):
    return value + default
@inline_methods
class Scaler(NamedTuple):
    factor: int
    def apply_scale(self):
        return self.factor * constants.METHOD_SCALE
def format_label():
    return "label"
""",
    "kernels": """
import constants, helpers
from constants import ARRAY, IMPORTED
from mpilin.jit.compile import exact_kernel, kernel
@kernel
def compute_sum(scaler):
    return helpers.add_default(IMPORTED) + constants.ATTRIBUTE + scaler.apply_scale() + ARRAY[0]
""",
}


def write_sources(directory, old="", new=""):
    assert any(old in source for source in SOURCES.values())
    for name, source in SOURCES.items():
        (directory / f"{name}.py").write_text(source.replace(old, new))


@pytest.fixture
def get_cache_path(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def import_and_get_path(old="", new=""):
        write_sources(tmp_path, old, new)
        importlib.invalidate_caches()
        cache._describe_toolchain.cache_clear()
        kernels = importlib.import_module("kernels")
        path = kernels.compute_sum._cache._get_path((numba.typeof(kernels.helpers.Scaler(1)),))
        for name in SOURCES:
            del sys.modules[name]
        return path

    yield import_and_get_path
    cache._describe_toolchain.cache_clear()


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("IMPORTED = 1", "IMPORTED = 1.0"),
        ("ATTRIBUTE = 20", "ATTRIBUTE = 21"),
        ("DEFAULT = 300", "DEFAULT = 301"),
        ("METHOD_SCALE = 4000", "METHOD_SCALE = 4001"),
        ("50000.0", "50000.000000001"),
        ("value + default", "value - default"),
        ("self.factor *", "self.factor +"),
        ("@inline\n", "@exact_inline\n"),
        ("@kernel", "@exact_kernel"),
    ],
)
def test_key_changes_with_a_dependency(get_cache_path, old, new):
    assert get_cache_path(old, new) != get_cache_path()


@pytest.mark.parametrize(("old", "new"), [("UNUSED = 6", "UNUSED = 7"), ('"label"', '"x"'), ("@kernel", "\n\n@kernel")])
def test_key_ignores_unrelated_edits(get_cache_path, old, new):
    assert get_cache_path(old, new) == get_cache_path()


@pytest.mark.parametrize(
    ("module", "name"), [(np, "__version__"), (llvmlite, "__version__"), (numba, "__version__"), (numba.config, "OPT")]
)
def test_key_changes_with_the_toolchain(get_cache_path, monkeypatch, module, name):
    original_path = get_cache_path()
    monkeypatch.setattr(module, name, "0")
    assert get_cache_path() != original_path


def test_warm_cache_recompiles_after_constant_change(tmp_path):
    environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path), "PYTHONDONTWRITEBYTECODE": "1"}
    script = "import helpers, kernels; print(kernels.compute_sum(helpers.Scaler(1)))"
    for value, expected in [(20, "54321.0\n"), (90, "54391.0\n")]:
        write_sources(tmp_path, "ATTRIBUTE = 20", f"ATTRIBUTE = {value}")
        assert launch_python(0, "-c", script, cwd=tmp_path, env=environment).stdout == expected
