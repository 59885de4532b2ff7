"""Launch of one `train` job at a given rank and thread count, and the measurements from its summary."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass, fields
from pathlib import Path

from mpilin import exit_status
from mpilin.errors import InputError
from mpilin.files import create_scratch_directory
from mpilin.options.declare import override_options
from mpilin.parallel.costs import CLUSTER_LINK, NetworkLink

_MAX_CPU_WAIT_FRACTION = 0.1
_MAX_WALL_TO_CPU_RATIO = 1.25
_WALL_TIME_NOISE_SECONDS = 0.01


@dataclass
class RunMeasurement:
    """Timings and communication counts of one run. Field names are keys of the summary and of the study's JSON."""

    ranks: int
    threads: int
    rows: int
    solver: str
    split: str
    iterations: int
    collectives: int
    bytes: int
    traffic: dict[str, int]
    hosts: int
    link: NetworkLink | None
    seconds: float  # wall time of the solve phase
    communicate: float
    critical_path: float
    oversubscribed: bool
    standardize: bool = False
    auto_scale: bool = False
    streamed: bool = False
    cpu_wait_fraction: float = 0.0

    @property
    def worker_count(self) -> int:
        """The total number of threads over all ranks."""
        return self.ranks * self.threads

    @property
    def is_disturbed(self) -> bool:
        """Whether other processes on the hosts increased the wall time.

        False for an oversubscribed run, which is timed by CPU time.
        """
        if self.oversubscribed:
            return False
        max_compute_seconds = _MAX_WALL_TO_CPU_RATIO * self.critical_path + _WALL_TIME_NOISE_SECONDS
        # A streamed run is exempt, because it waits for disk I/O.
        is_stalled = self.seconds - self.communicate > max_compute_seconds and not self.streamed
        return is_stalled or self.cpu_wait_fraction > _MAX_CPU_WAIT_FRACTION

    def predict_times(self, link: NetworkLink = CLUSTER_LINK) -> tuple[float, float]:
        """Return the predicted (total, communication) seconds over `link`, with one core per thread."""
        communication_seconds = link.estimate_seconds(self.ranks, self.collectives, sum(self.traffic.values()))
        return self.critical_path + communication_seconds, communication_seconds

    def estimate_times(self, link: NetworkLink = CLUSTER_LINK) -> tuple[float, float]:
        """Return the measured (total, communication) seconds, or `predict_times` if the run was oversubscribed."""
        return self.predict_times(link) if self.oversubscribed else (self.seconds, self.communicate)


class JobFailedError(Exception):
    """Failure of a launched `train` job for a reason other than invalid input."""


def choose_default_launcher() -> str:
    """Return the launch command template: `srun` inside a SLURM allocation, and otherwise `mpirun`."""
    if "SLURM_JOB_ID" in os.environ:
        return "srun --mpi=pmi2 --kill-on-bad-exit --ntasks {ranks} --cpus-per-task {threads}"
    bundled_mpirun = shutil.which("mpirun", path=Path(sys.executable).parent)  # installed by the mpich extra
    return f"{shlex.quote(bundled_mpirun or 'mpirun')} -n {{ranks}}"


def _build_launch_command(launcher: str, rank_count: int, thread_count: int) -> list[str]:
    try:
        launch_command = shlex.split(
            launcher.replace("{ranks}", str(rank_count)).replace("{threads}", str(thread_count))
        )
    except ValueError as error:
        raise InputError(f"--launcher cannot be parsed as a command line: {error}") from None
    if "{ranks}" not in launcher:
        raise InputError("--launcher must contain {ranks}, as in 'mpirun -n {ranks}'")
    if not shutil.which(launch_command[0]):
        raise InputError(f"launcher {launch_command[0]} was not found; pip install mpich, or give --launcher")
    return launch_command


def _build_environment(worker_count: int) -> dict[str, str]:
    """Return the environment of a run on `worker_count` cores.

    Under `--mem-per-cpu`, a step gets only its own CPUs' memory, so small runs would stream where large ones do not.
    `srun` takes SLURM_MEM_PER_NODE as `--mem`, which gives each step the job's memory on its nodes.
    """
    environment = {"MPILIN_TURNS": "1", **os.environ}
    cpu_counts = [int(count) for count in re.findall(r"(?:^|,)(\d+)", environment.get("SLURM_JOB_CPUS_PER_NODE", ""))]
    if "SLURM_MEM_PER_CPU" in environment and cpu_counts and min(cpu_counts) >= min(worker_count, max(cpu_counts)):
        environment["SLURM_MEM_PER_NODE"] = str(int(environment.pop("SLURM_MEM_PER_CPU")) * min(cpu_counts))
    return environment


def measure_run(launcher: str, rank_count: int, thread_count: int, arguments: Sequence[str]) -> RunMeasurement:
    """Run `train` with `arguments` through `launcher`, and return the measurements from its summary."""
    # Created in the working directory, which unlike /tmp is shared by all nodes.
    with create_scratch_directory("mpilin-scale") as scratch_directory:
        output_arguments = ["-o", f"{scratch_directory}/model.h5", "--json", f"{scratch_directory}/summary.json"]
        overrides = [*output_arguments, "--threads", str(thread_count), "--quiet"]
        train_command = [sys.executable, "-m", "mpilin.train", *override_options(arguments, overrides)]
        launch_command = [*_build_launch_command(launcher, rank_count, thread_count), *train_command]
        environment = _build_environment(rank_count * thread_count)
        process = subprocess.run(
            launch_command,
            stdin=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            env=environment,
            text=True,
            errors="replace",
        )
        if process.returncode not in (exit_status.SUCCESS, exit_status.NOT_CONVERGED):
            error_text = process.stderr.strip().removeprefix("mpilin: error: ")
            message = (
                f"on {rank_count} ranks x {thread_count} threads, "
                f"train ended with status {process.returncode}: {error_text}"
            )
            raise InputError(message) if process.returncode == exit_status.BAD_INPUT else JobFailedError(message)
        sys.stderr.write(process.stderr)
        summary = json.loads(Path(output_arguments[-1]).read_text())
    summary |= {
        "standardize": bool(summary.get("standardize")),
        "auto_scale": bool(summary.get("auto_scale")),
        "link": summary["link"] and NetworkLink(**summary["link"]),
        "seconds": summary["seconds"]["solve"],
        "communicate": summary["seconds"]["communicate"],
        "critical_path": summary["seconds"]["critical_path"],
    }
    return RunMeasurement(**{field.name: summary[field.name] for field in fields(RunMeasurement)})
