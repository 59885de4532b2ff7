"""Launcher variables that a batch job inherits from the step or `mpirun` in which `sbatch` was called.

They describe another job's ranks, so MPI_Init would fail on them and `launcher` would miscount the processes.
"""

import os
from contextlib import suppress
from pathlib import Path

# For each process manager: a variable that it always sets, and the prefixes of all that it sets.
_VARIABLE_GROUPS = {
    "PMI_RANK": ("PMI_", "MPI_LOCAL"),
    "PMIX_RANK": ("PMIX_", "OMPI_COMM_WORLD_"),
    "SLURM_STEP_NUM_TASKS": ("SLURM_STEP",),
}


def _read_batch_environment() -> dict[str, str]:
    """Return the initial environment of the batch script, or an empty dict if this process belongs to a job step."""
    task_directory = Path("/proc", os.environ.get("SLURM_TASK_PID", "none"))
    with suppress(OSError):
        parent_directory = Path("/proc", (task_directory / "stat").read_text().rpartition(")")[2].split()[1])
        if (
            b"/slurm_script" in (task_directory / "cmdline").read_bytes()
            or b".batch]" in (parent_directory / "cmdline").read_bytes()
        ):
            entries = os.fsdecode((task_directory / "environ").read_bytes()).split("\0")
            return {name: value for name, _, value in (entry.partition("=") for entry in entries)}
    return {}


def _is_slurm_task() -> bool:
    """Return whether SLURM started this process directly, with no other launcher or wrapper in between."""
    return os.environ.get("SLURM_TASK_PID") == str(os.getpid())


def _is_pmi_of_other_job() -> bool:
    """Return whether an unconnected PMI_FD is another job's, rather than one that a wrapper script has closed."""
    job_id, separator, _ = os.environ.get("PMI_JOBID", "").partition(".")  # JOB.STEP under `srun --mpi=pmi2`
    return _is_slurm_task() or (bool(separator) and job_id != os.environ["SLURM_JOB_ID"])


def _is_pmix_of_other_job() -> bool:
    step_prefix = f"slurm.pmix.{os.environ['SLURM_JOB_ID']}."
    is_from_slurm = os.environ.get("PMIX_NAMESPACE", "").startswith(step_prefix)
    return _is_slurm_task() and "OMPI_COMM_WORLD_RANK" in os.environ and not is_from_slurm


def remove_inherited_variables() -> None:
    """Remove from `os.environ` each group of launcher variables that no launcher in this job has set."""
    if "SLURM_JOB_ID" not in os.environ:
        return
    batch_environment = _read_batch_environment()
    has_pmi_socket = Path("/proc/self/fd", os.environ.get("PMI_FD", "")).is_socket()
    for marker, prefixes in _VARIABLE_GROUPS.items():
        names = [name for name in os.environ if name.startswith(prefixes) and "_MCA_" not in name]
        is_inherited = marker in batch_environment and all(
            os.environ[name] == batch_environment.get(name) for name in names
        )
        # This job's steps inherit both groups too, and each overwrites only that of its own interface.
        if marker == "PMI_RANK":
            is_disconnected = "PMI_FD" in os.environ and not has_pmi_socket
            is_inherited = is_disconnected and (is_inherited or _is_pmi_of_other_job())
        elif marker == "PMIX_RANK":
            is_inherited = is_inherited or has_pmi_socket or _is_pmix_of_other_job()
        for name in names if is_inherited else []:
            del os.environ[name]
