"""Collectives of any size, under both MPI libraries."""

import os
import shutil
import subprocess
import sys

import pytest

from tests.support.harness import PROGRAMS, TIMEOUT_SECONDS, launch_python

SCRIPT = PROGRAMS / "collectives_on_ranks.py"


@pytest.mark.parametrize("rank_count", [2, 5])
def test_collectives_with_and_without_chunking(rank_count):
    process = launch_python(rank_count, SCRIPT)
    assert process.stdout.count("agreed") == rank_count, process.stderr


@pytest.mark.parametrize(
    ("launcher", "variables", "domain_count"),
    [
        ("mpirun", {"MPIR_CVAR_NOLOCAL": "1"}, 3),
        ("mpirun.openmpi", {}, 1),
        ("mpirun.openmpi", {"OMPI_MCA_osc": "^sm"}, 3),
    ],
)
def test_shared_array_falls_back_to_private_copies(launcher, variables, domain_count):
    script = (
        "import numpy as np\n"
        "from mpilin.parallel.communicator import Communicator\n"
        "comm = Communicator.create_world()\n"
        "with comm.allgatherv_shared(np.full(2, comm.rank)) as gathered:\n"
        "    assert gathered.tolist() == [0, 0, 1, 1, 2, 2]\n"
        f"assert len(set(comm.shared_memory_domains)) == {domain_count}\n"
        "comm.close()"
    )
    command = [shutil.which(launcher) or pytest.skip(f"{launcher} is absent"), "-n", "3"]
    if launcher == "mpirun.openmpi":
        command += ["--allow-run-as-root", "--oversubscribe", "-x", "MPI4PY_LIBMPI=libmpi.so.40"]
    command += [sys.executable, "-c", script]
    result = subprocess.run(
        command, capture_output=True, text=True, env=os.environ | variables, timeout=TIMEOUT_SECONDS
    )
    assert result.returncode == 0, result.stderr


def test_collectives_under_open_mpi():
    launcher = shutil.which("mpirun.openmpi") or pytest.skip("Debian's Open MPI is absent")
    command = [launcher, "--allow-run-as-root", "--oversubscribe", "-n", "3", sys.executable, SCRIPT]
    environment = os.environ | {"MPI4PY_LIBMPI": "libmpi.so.40"}
    process = subprocess.run(command, capture_output=True, text=True, env=environment, timeout=TIMEOUT_SECONDS)
    assert process.stdout.count("agreed") == 3, process.stderr
