"""Session-wide settings, and the `cli` fixture."""

import os
import sys
from pathlib import Path

import pytest
from hypothesis import HealthCheck, Phase, Verbosity, settings

# Before numpy loads: idle BLAS threads busy-wait, and would take a core from the ranks under test.
os.environ["OPENBLAS_NUM_THREADS"] = "1"

from tests.support.harness import CommandRunner

os.environ["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"  # the mpich extra's mpirun
os.environ.pop("PYTHONUNBUFFERED", None)

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    max_examples=25,
    database=None,
    suppress_health_check=list(HealthCheck),
    phases=[Phase.generate],
    verbosity=Verbosity.quiet,
    report_multiple_bugs=False,
)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def worker_pools():
    pools = {}
    yield pools
    for pool in pools.values():
        pool.close()


@pytest.fixture
def cli(worker_pools, tmp_path):
    return CommandRunner(worker_pools, tmp_path)
