"""Detection of the MPI launcher, of a mismatch between launcher and library, and of dead ranks."""

import os
import socket
from collections.abc import Sequence
from pathlib import Path
from time import sleep
from typing import NamedTuple

from mpilin.errors import InputError

# SLURM_NTASKS is excluded: it is also set for a plain `python` in a batch script.
_SIZE_VARIABLES = ("PMI_SIZE", "OMPI_COMM_WORLD_SIZE", "SLURM_STEP_NUM_TASKS")
_RANK_VARIABLES = ("PMI_RANK", "OMPI_COMM_WORLD_RANK", "PMIX_RANK", "SLURM_PROCID")
_MPIRUN_VARIABLES = ("MPI_LOCALRANKID", "OMPI_COMM_WORLD_SIZE")
_EXIT_DELAY_SECONDS = 3
_MONITORED_RANK_COUNT = 2


def _get_first_env_integer(names: Sequence[str]) -> int:
    return next((int(os.environ[name]) for name in names if name in os.environ), 0)


def get_process_count() -> int:
    """Return the number of processes that the launcher's environment variables report, or 0 if none is set."""
    return _get_first_env_integer(_SIZE_VARIABLES)


def _is_in_interactive_task() -> bool:
    """Return whether this process runs in the shell of `srun --pty bash`.

    It then inherits the shell's launcher variables, but is a single process.
    """
    task_pid = os.environ.get("SLURM_TASK_PID")
    if task_pid in (None, str(os.getpid())) or any(name in os.environ for name in _MPIRUN_VARIABLES):
        return False
    return os.path.realpath(f"/proc/{task_pid}/fd/0").startswith("/dev/pts/")


def is_present() -> bool:
    """Return whether an MPI launcher, such as mpirun or srun, started this process."""
    has_variables = get_process_count() > 0 or any(
        name.startswith(("PMI_", "PMIX_")) and "_MCA_" not in name for name in os.environ
    )
    return has_variables and not _is_in_interactive_task()


def is_open_mpi() -> bool:
    """Return whether the launcher is Open MPI's mpirun."""
    return "OMPI_COMM_WORLD_SIZE" in os.environ and "PMI_SIZE" not in os.environ


def build_launch_error(message: str) -> InputError:
    """Return an `InputError` with `message` on the launcher's rank 0; on other ranks, exit silently with status 2.

    They exit after a delay, because their exit makes the launcher kill rank 0, which must first print the message.
    """
    if _get_first_env_integer(_RANK_VARIABLES):
        sleep(_EXIT_DELAY_SECONDS)
        raise SystemExit(2)
    return InputError(message)


def build_mismatch_error(library: str) -> InputError:
    """Return the launch error for an MPI `library` that is incompatible with the launcher."""
    interface = "pmix" if library.startswith("Open MPI") else "pmi2"
    return build_launch_error(
        f"the launcher started {get_process_count()} processes that {library} cannot connect. "
        f"Use that library's own mpirun, or srun --mpi={interface}, "
        "or name the launcher's libmpi.so in MPI4PY_LIBMPI"
    )


class ProcessId(NamedTuple):
    """A process identifier that is unique across hosts and containers."""

    pid_namespace: tuple[str, int]  # the host name and the inode of the PID namespace
    pid: int


def get_current_process() -> ProcessId:
    """Return the host name, PID namespace and PID of this process."""
    namespace = Path("/proc/self/ns/pid")
    return ProcessId((socket.gethostname(), namespace.stat().st_ino if namespace.exists() else 0), os.getpid())


def find_neighbour_pids(processes: Sequence[ProcessId]) -> dict[int, int]:
    """Return the PIDs, by rank, of the next `_MONITORED_RANK_COUNT` ranks in this PID namespace.

    The order is cyclic, so every rank of a host is monitored by another.
    """
    current_process = get_current_process()
    host_processes = [
        (rank, process.pid)
        for rank, process in enumerate(processes)
        if process.pid_namespace == current_process.pid_namespace
    ]
    next_index = [pid for _, pid in host_processes].index(current_process.pid) + 1
    return {
        rank: pid
        for rank, pid in (host_processes[next_index:] + host_processes[: next_index - 1])[:_MONITORED_RANK_COUNT]
        if _is_alive(pid)
    }


def _is_alive(pid: int) -> bool:
    try:
        os.kill(pid, 0)
    except OSError:
        return False
    return True


def find_dead_rank(pids: dict[int, int]) -> int | None:
    """Return the first rank in `pids` whose process has exited, or None."""
    return next((rank for rank, pid in pids.items() if not _is_alive(pid)), None)
