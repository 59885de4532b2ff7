"""The result of a fit, and its summary of time, communication and memory."""

import resource
import sys
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from mpilin.clock import CLOCK
from mpilin.data.shard import Shard
from mpilin.model.model import Model
from mpilin.options.training import Options
from mpilin.parallel import threads
from mpilin.parallel.communicator import Communicator
from mpilin.version import __version__


@dataclass
class FitResult:
    """A fitted model with its solver, split and convergence status."""

    model: Model
    solver: str
    split: str
    status: str = "converged"  # or max-iter, stalled or interrupted
    reason: str = ""  # why it stalled or was interrupted
    details: dict[str, Any] = field(default_factory=dict)  # summary entries, such as objective, gap and metrics


def read_peak_memory_bytes() -> int:
    """Return the peak resident set size of this process in bytes.

    On Linux it reads VmHWM, because getrusage would include the launcher's memory before its exec.
    """
    if sys.platform == "linux":
        return 1024 * int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def _get_traffic_counts(comm: Communicator) -> np.ndarray:
    return np.array([comm.payload_bytes, comm.collective_count, comm.shared_bytes, comm.exchanged_bytes], np.int64)


class CostTracker:
    """A tracker of the time and communication since its construction, which is collective."""

    def __init__(self, comm: Communicator, options: Options, shard: Shard) -> None:
        self._comm = comm
        self._options = options
        self._shape = {"rows": shard.row_count, "features": shard.features.count}
        self._initial_counts = _get_traffic_counts(comm)
        self._initial_comm_seconds = comm.communication_seconds
        self._initial_critical_path = comm.measure_critical_path()

    def attach_summary(self, result: FitResult, history: list[dict[str, Any]]) -> None:
        """Set `result.model.summary` and `result.model.origin`. Collective."""
        comm = self._comm
        options = self._options
        counts = _get_traffic_counts(comm) - self._initial_counts
        critical_path = comm.measure_critical_path() - self._initial_critical_path
        seconds = {phase: CLOCK.get_phase_seconds(phase) for phase in ("read", "compile", "solve")}
        seconds |= {
            "critical_path": critical_path,
            "communicate": comm.communication_seconds - self._initial_comm_seconds,
        }
        seconds["total"] = CLOCK.get_elapsed_seconds()
        sent_bytes = int(counts[0])
        collective_count, shared_bytes, swapped_bytes = comm.allreduce_max_inplace(counts[1:]).tolist()
        result.model.summary = {
            "status": result.status,
            "model": options.model,
            "solver": result.solver,
            "split": result.split,
            "ranks": comm.size,
            "threads": threads.get_thread_count(),
            **self._shape,
            "objective": None,
            "gap": None,
            "iterations": len(history),
            "nonzeros": None,
            "metrics": {},
            **result.details,
            "collectives": collective_count,
            "bytes": sent_bytes,
            "traffic": {"shared": shared_bytes, "swapped": swapped_bytes},
            "peak_memory": comm.allgather(read_peak_memory_bytes()),
            "seconds": seconds,
            "history": history,
        }
        changed_names = options.list_non_default_options()
        user_options = {name: value for name, value in asdict(options).items() if name in changed_names}
        result.model.origin = {"version": __version__, "options": user_options}
