"""Memory limits per rank, from the node, cgroups, SLURM, ulimit and --memory."""

import ctypes
import math
import os
import resource
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from mpilin.parallel import cgroups
from mpilin.parallel.communicator import Communicator

_MIB = 1 << 20
MEMORY_FLAG = "--memory"


class MemoryLimit(NamedTuple):
    """A memory limit, the number of ranks that share it, and a description of its source."""

    total_bytes: int
    rank_count: int
    source: str

    @property
    def bytes_per_rank(self) -> float:
        """The limit divided evenly among the ranks that share it."""
        return self.total_bytes / self.rank_count

    def format_description(self) -> str:
        """Return the per-rank limit as a phrase for messages, such as "--memory 500M" or "its 2.0 GB of the node"."""
        return (
            format_memory_option(self.total_bytes)
            if self.source == MEMORY_FLAG
            else f"its {format_bytes(self.bytes_per_rank)} of {self.source}"
        )


def format_bytes(size_bytes: float) -> str:
    """Format `size_bytes` in decimal units: GB from 1e9 bytes, and otherwise MB."""
    return f"{size_bytes / 1e9:,.1f} GB" if size_bytes >= 1e9 else f"{size_bytes / 1e6:,.0f} MB"


def format_memory_option(size_bytes: float) -> str:
    """Format `size_bytes` as a --memory argument, rounded up to a multiple of 1 MiB."""
    return f"{MEMORY_FLAG} {math.ceil(size_bytes / _MIB)}M"


def read_resident_bytes() -> int:
    """Return the resident set size of this process."""
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def trim_heap() -> None:
    """Return the free pages of glibc's heap to the kernel, so that they no longer count as resident."""
    if malloc_trim := getattr(ctypes.CDLL(None), "malloc_trim", None):  # musl and macOS have none
        malloc_trim(0)


def retain_heap() -> None:
    """Make glibc reuse freed arrays of up to 30 MB, instead of unmapping them and faulting their pages in again.

    Freeing a large block raises its thresholds for both, as it would in any program that had such an array.
    """
    np.empty(30_000_000, np.uint8)


def _iterate_limits() -> Iterator[tuple[int, str]]:
    """Yield (bytes, source) for each limit; ranks of one host with the same source share it. Unset if bytes <= 0."""
    yield os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), "the node"
    for group, (limit_text,) in cgroups.read_settings("memory", ["memory.limit_in_bytes"], ["memory.max"]):
        yield int(limit_text) if limit_text.isdigit() else 0, f"the cgroup {group}"
    node_mib, mib_per_cpu, cpu_count = (
        int(os.environ.get(f"SLURM_{name}", 0)) for name in ("MEM_PER_NODE", "MEM_PER_CPU", "CPUS_ON_NODE")
    )
    yield _MIB * (node_mib or mib_per_cpu * cpu_count), "the SLURM allocation"
    yield resource.getrlimit(resource.RLIMIT_AS)[0], f"ulimit -v in process {os.getpid()}"


def find_tightest_limit(comm: Communicator, user_limit_bytes: int | None = None) -> MemoryLimit:
    """Return the limit with the fewest bytes per rank. `user_limit_bytes` is --memory, per rank. Collective."""
    host = comm.placements[comm.rank].host
    limits_by_rank = comm.allgather(
        [(host, size_bytes, source) for size_bytes, source in _iterate_limits() if size_bytes > 0]
    )
    rank_counts = Counter(limit for limits in limits_by_rank for limit in limits)
    limits = [
        MemoryLimit(size_bytes, rank_count, source) for (_, size_bytes, source), rank_count in rank_counts.items()
    ]
    return min(
        [MemoryLimit(user_limit_bytes, 1, MEMORY_FLAG), *limits] if user_limit_bytes else limits,
        key=lambda limit: limit.bytes_per_rank,
    )


def compute_available_bytes(comm: Communicator) -> float:
    """Return the smallest per-rank memory limit of any rank, ignoring --memory. Collective."""
    return find_tightest_limit(comm).bytes_per_rank
