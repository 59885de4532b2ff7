"""The batch scripts under a real SLURM, a multi-host fit, and Open MPI."""

import json
import os
import shutil
import subprocess
import sys

import pytest

from tests.support.harness import PROGRAMS, PUBLIC_DATA_DIRECTORY, ROOT, TIMEOUT_SECONDS, read_datasets, save_dataset
from tests.support.reference import ReferenceProblem, make_dataset


def require_cluster_tool(name, *programs):
    """Return the path of a private-cluster tool, or skip. The tools are next to the public data and need root."""
    tool = PUBLIC_DATA_DIRECTORY.parent / "tools" / name
    if not (tool.exists() and os.geteuid() == 0 and all(map(shutil.which, programs))):
        pytest.skip(f"{name} is absent, or cannot run here")
    if subprocess.run(["unshare", "--net", "--mount", "true"], capture_output=True).returncode:
        pytest.skip("network namespaces are not allowed here")
    return tool


def run_command(*command, **run_kwargs):
    command = ["timeout", "-k", "20", str(TIMEOUT_SECONDS), *map(str, command)]
    result = subprocess.run(command, capture_output=True, text=True, stdin=subprocess.DEVNULL, **run_kwargs)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def make_standardised_data():
    """Return standardised data, on which the default penalty is l2 = 1."""
    X, y = make_dataset("logistic")
    return X / X.std(axis=0), y


def test_every_batch_script_under_slurm(tmp_path):
    """A single test, so that all jobs share one cluster."""
    tool = require_cluster_tool("with-slurm", "slurmctld", "slurmd", "munged", "ip")
    (X, y) = make_standardised_data()
    save_dataset(tmp_path / "data.h5", X, y)
    # A killed MPICH job leaves shared memory named after its job number, which every new cluster would use again.
    unshare_prefix = ["unshare", "--mount", "sh", "-c", 'mount -t tmpfs tmpfs /dev/shm && exec "$@"', "sh"]
    jobs = json.loads(run_command(*unshare_prefix, tool, sys.executable, PROGRAMS / "slurm_jobs.py", tmp_path))

    def read_summary(job, name="run.json"):
        return json.loads((tmp_path / job / name).read_text())

    def is_optimal(path, l2):
        return ReferenceProblem("logistic", X, y, 0, l2).compute_kkt_violation(read_datasets(tmp_path / path)) < 0.05

    for job in ("one-node", "many-nodes"):
        assert jobs[job]["exits"] == ["0:0"], jobs[job]["log"]
        assert (read_summary(job)["ranks"], read_summary(job)["threads"]) == (2, 1) and "MPICH" in jobs[job]["log"]
        assert is_optimal(f"{job}/data.model.h5", 1)
    assert is_optimal("penalties/l2-0.1.model.h5", 0.1) and is_optimal("penalties/l2-1.model.h5", 1)
    (scaling_path,) = (tmp_path / "scaling").glob("scale-*.json")
    assert [point["ranks"] for point in read_summary("scaling", scaling_path.name)["measured"]] == [1, 2]

    assert jobs["unconnected"]["exits"] == ["2:0"] and jobs["unconnected"]["log"].count("srun --mpi=pmi2") == 1
    assert not (tmp_path / "unconnected" / "data.model.h5").exists()
    assert jobs["killed"]["exits"] != ["0:0"] and "rank 1 has died" in jobs["killed"]["log"]
    assert jobs["stopped"]["exits"] == ["75:0"] and (tmp_path / "stopped" / "data.model.checkpoint.h5").exists()
    assert [read_summary(".", name)["ranks"] for name in ("alone.json", "two.json")] == [1, 2]
    nested_rank_counts = [
        read_summary(".", f"nested-{launcher}.json")["ranks"] for launcher in ("alone", "mpirun", "srun")
    ]
    assert nested_rank_counts == [1, 2, 2]
    for job in (name for name in jobs if name.startswith("long-run")):
        log_before_resume, _, log_after_resume = jobs[job]["log"].partition("continuing")
        assert "stopped by SIGUSR1" in log_before_resume and read_summary(job)["status"] == "interrupted"
        assert int(log_after_resume.split()[3]) >= 3
        if job == "long-run-open-mpi":  # Open MPI kills its ranks just after SIGTERM
            assert "Open MPI" in log_before_resume
        else:
            assert read_summary(job)["iterations"] > int(log_after_resume.split()[3]), "the cancelled job saved too"


def test_site_mpirun_takes_precedence_and_uses_full_allocation(tmp_path):
    for directory in ("site", ".venv/bin"):
        (tmp_path / directory).mkdir(parents=True)
        (tmp_path / directory / "mpirun").write_text(f'#!/bin/sh\necho {directory} "$SRUN_CPUS_PER_TASK" "$@"\n')
        (tmp_path / directory / "mpirun").chmod(0o755)
    shutil.copytree(ROOT / "jobs", tmp_path / "jobs")
    environment = {"PATH": f"{tmp_path}/site:/usr/bin:/bin", "LAUNCH": "mpirun", "SLURM_CPUS_PER_TASK": "16"}
    output = run_command(
        "bash", "jobs/many-nodes.sbatch", "data.h5", cwd=tmp_path, env=environment | {"MPILIN": str(tmp_path)}
    )
    assert output.split() == ["site", "python", "-m", "mpilin.train", "data.h5"]


def test_slow_network_link_is_logged(tmp_path):
    tool = require_cluster_tool("mpirun-on-hosts", "ip", "tc")
    (X, y) = make_standardised_data()
    train_command = [
        sys.executable,
        "-m",
        "mpilin.train",
        save_dataset(tmp_path / "data.h5", X, y),
        "--json",
        "run.json",
    ]
    log = run_command(tool, 2, "100mbit", "-n", 2, *train_command, cwd=tmp_path)
    summary = json.loads((tmp_path / "run.json").read_text())
    assert summary["hosts"] == 2 and summary["link"]["bandwidth"] < 2 * 100e6 / 8
    assert "Gbit/s" in log and f"--solver {summary['solver']} --split {summary['split']}" in log
    assert (
        ReferenceProblem("logistic", X, y, 0, 1).compute_kkt_violation(read_datasets(tmp_path / "data.model.h5")) < 0.05
    )


def test_site_open_mpi_requires_mpi4py_libmpi(tmp_path):
    launcher = shutil.which("mpirun.openmpi") or pytest.skip("Debian's Open MPI is absent")
    (X, y) = make_standardised_data()
    command = [launcher, "--allow-run-as-root", "--oversubscribe", "-n", "2", sys.executable, "-m", "mpilin.train"]
    command.append(save_dataset(tmp_path / "data.h5", X, y))
    failed_result = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path, timeout=TIMEOUT_SECONDS)
    assert failed_result.returncode == 2 and failed_result.stderr.count("MPI4PY_LIBMPI") == 1
    assert "Open MPI" in run_command(*command, cwd=tmp_path, env=os.environ | {"MPI4PY_LIBMPI": "libmpi.so.40"})
    assert (
        ReferenceProblem("logistic", X, y, 0, 1).compute_kkt_violation(read_datasets(tmp_path / "data.model.h5")) < 0.05
    )
