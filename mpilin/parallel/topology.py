"""The placement of ranks on hosts, and the division of a host's cores among its ranks."""

import os
import socket
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from mpilin.parallel import cgroups, launcher

CPU_DIRECTORY = Path("/sys/devices/system/cpu")


class RankPlacement(NamedTuple):
    """The host, CPU affinity, CPU quotas and process of one rank."""

    host: str
    cores: frozenset[int]  # logical CPUs: each hyperthread counts as one
    quotas: dict[str, float]  # in cores, by cgroup path
    process: launcher.ProcessId


class CoreAllocation(NamedTuple):
    """The cores allocated to one rank."""

    core_count: int  # rounded down, so 0 if ranks outnumber cores
    cores: list[int]  # CPU ids, hyperthreads last; empty unless they divide evenly among the ranks that may use them
    physical_core_count: int  # the number of `cores` before the hyperthreads
    is_bound: bool  # whether the launcher has bound this rank to them exclusively


class _Cpu(NamedTuple):
    socket: int
    core: int  # the lowest CPU id among its hyperthreads
    cpu_id: int


def get_allowed_cores() -> frozenset[int]:
    """Return the CPU ids in this thread's affinity mask, or all CPU ids if the platform has no affinity."""
    return frozenset(os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1))


def detect_placement() -> RankPlacement:
    """Return the placement of this process."""
    return RankPlacement(
        socket.gethostname(), get_allowed_cores(), cgroups.read_cpu_quotas(), launcher.get_current_process()
    )


def _read_cpu_topology(cpu_id: int) -> _Cpu:
    directory = CPU_DIRECTORY / f"cpu{cpu_id}" / "topology"
    try:
        first_sibling = (directory / "thread_siblings_list").read_text().replace("-", ",").split(",")[0]
        return _Cpu(int((directory / "physical_package_id").read_text()), int(first_sibling), cpu_id)
    except OSError:  # some sandboxes hide the topology in /sys
        return _Cpu(0, cpu_id, cpu_id)


def _order_hyperthreads_last(cpus: Iterable[_Cpu]) -> tuple[list[int], int]:
    first_cpu_by_core: dict[int, int] = {}
    sibling_cpus = [cpu.cpu_id for cpu in cpus if first_cpu_by_core.setdefault(cpu.core, cpu.cpu_id) != cpu.cpu_id]
    return [*first_cpu_by_core.values(), *sibling_cpus], len(first_cpu_by_core)


def compute_core_allocation(placements: Sequence[RankPlacement], rank: int) -> CoreAllocation:
    """Return the share of `rank` in its host's cores.

    Cores are assigned in order of socket and core, so that a rank's threads share caches and memory.
    """
    local_placement = placements[rank]
    host_placements = {
        other_rank: placement
        for other_rank, placement in enumerate(placements)
        if placement.host == local_placement.host
    }
    sharing_ranks = [
        other_rank for other_rank, placement in host_placements.items() if placement.cores & local_placement.cores
    ]
    cores_per_rank, remainder = divmod(len(local_placement.cores), len(sharing_ranks))
    quota_limits = (
        quota // sum(group in placement.quotas for placement in host_placements.values())
        for group, quota in local_placement.quotas.items()
    )
    core_count = int(min([cores_per_rank, *quota_limits]))
    if (
        remainder
        or any(host_placements[other_rank].cores != local_placement.cores for other_rank in sharing_ranks)
        or not hasattr(os, "sched_setaffinity")
    ):
        return CoreAllocation(core_count, [], 0, False)
    start = sharing_ranks.index(rank) * cores_per_rank
    cores, physical_core_count = _order_hyperthreads_last(
        sorted(map(_read_cpu_topology, local_placement.cores))[start : start + cores_per_rank]
    )
    return CoreAllocation(
        core_count,
        cores,
        physical_core_count,
        core_count > 0 and len(sharing_ranks) == 1 and cores_per_rank < (os.cpu_count() or 1),
    )


def count_usable_cores(placements: Sequence[RankPlacement]) -> int:
    """Return the number of cores that the ranks of one host can use together, given affinities and CPU quotas."""
    cores = frozenset().union(*(placement.cores for placement in placements))
    shared_quotas = [quota for group, quota in placements[0].quotas.items() if group in placements[-1].quotas]
    return max(1, int(min([len(cores), *shared_quotas])))


def compute_arithmetic_fingerprint() -> str:
    """Return a string that identifies what determines rounding: the CPU, and the BLAS, numpy and numba code paths."""
    import scipy.linalg  # noqa: F401  (loads its BLAS)
    from llvmlite import binding
    from threadpoolctl import threadpool_info

    blas = sorted((str(library["version"]), str(library.get("architecture"))) for library in threadpool_info())
    overrides = sorted(item for item in os.environ.items() if item[0].startswith(("NUMBA_CPU", "NUMBA_ENABLE", "NPY_")))
    return repr(
        (binding.get_host_cpu_name(), binding.get_host_cpu_features().flatten(), blas, np.__version__, overrides)
    )
