"""Assignment of cores to a rank's threads on mock topologies, and the thread pool."""

import os

import pytest

from mpilin.parallel import cgroups, threads, topology
from mpilin.parallel.communicator import Communicator
from mpilin.parallel.launcher import get_current_process
from mpilin.parallel.topology import RankPlacement, compute_core_allocation

ALL_CPUS = frozenset(range(16))


def write_file(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"{text}\n")


@pytest.fixture(autouse=True)
def two_socket_topology(tmp_path, monkeypatch):
    """Mock two sockets of four cores. Even CPU numbers share a socket, and n + 8 is the hyperthread of n."""
    for cpu in ALL_CPUS:
        write_file(tmp_path / f"cpu{cpu}/topology/physical_package_id", cpu % 2)
        write_file(tmp_path / f"cpu{cpu}/topology/thread_siblings_list", f"{cpu % 8},{cpu % 8 + 8}")
    monkeypatch.setattr(topology, "CPU_DIRECTORY", tmp_path)
    monkeypatch.setattr(topology, "get_allowed_cores", lambda: ALL_CPUS)
    monkeypatch.setattr(os, "cpu_count", lambda: len(ALL_CPUS))
    monkeypatch.setattr(cgroups, "ROOT", tmp_path)
    monkeypatch.setattr(cgroups, "MEMBERSHIP_PATH", tmp_path / "membership")
    monkeypatch.delenv("SLURM_CPUS_PER_TASK", raising=False)


def compute_allotments(masks, **quotas):
    placements = [RankPlacement("node", frozenset(mask), quotas, get_current_process()) for mask in masks]
    return [compute_core_allocation(placements, rank) for rank in range(len(masks))]


def test_cores_are_assigned_by_socket_with_hyperthreads_last():
    assert [allocation.cores for allocation in compute_allotments([ALL_CPUS] * 2)] == [
        [0, 2, 4, 6, 8, 10, 12, 14],
        [1, 3, 5, 7, 9, 11, 13, 15],
    ]
    assert [allocation.cores for allocation in compute_allotments([ALL_CPUS] * 8)] == [
        [core, core + 8] for core in (0, 2, 4, 6, 1, 3, 5, 7)
    ]
    assert Communicator().allocate_cores(8) == (8, [0, 2, 4, 6, 1, 3, 5, 7])
    assert sorted(Communicator().allocate_cores(2)[1]) == sorted(ALL_CPUS), "another job may be using the first two"


def test_only_ranks_with_exclusive_affinity_are_bound():
    assert [allocation.is_bound for allocation in compute_allotments([{0, 8}, {1, 9}, {2}, {2}])] == [
        True,
        True,
        False,
        False,
    ]
    assert not any(
        allocation.is_bound
        for allocation in compute_allotments([ALL_CPUS] * 2) + compute_allotments([{0}, {1}], pod=1.0)
    )


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        ("0::/pod/job", {"pod/cpu.max": "350000 100000", "pod/job/cpu.max": "max 100000"}),
        (
            "4:cpu,cpuacct:/job\n3:cpuset:/job",
            {
                "cpu,cpuacct/cpu.cfs_quota_us": -1,
                "cpu,cpuacct/cpu.cfs_period_us": 100000,
                "cpu,cpuacct/job/cpu.cfs_quota_us": 150000,
                "cpu,cpuacct/job/cpu.cfs_period_us": 50000,
            },
        ),
    ],
)
def test_thread_count_respects_cpu_quota(tmp_path, membership, files):
    for name, text in {"membership": membership, **files}.items():
        write_file(tmp_path / name, text)
    assert Communicator().allocate_cores(None)[0] == 3
    assert [
        allocation.core_count for allocation in compute_allotments([ALL_CPUS] * 2, **cgroups.read_cpu_quotas())
    ] == [1, 1]


def test_thread_pool_preserves_order_and_recovers_from_errors():
    def raise_in_some_partitions(partition_index):
        if partition_index in (2, 4):
            raise ValueError(partition_index)

    with threads.use_threads(5):
        with pytest.raises(ValueError, match="2"):
            threads.run_partitions(raise_in_some_partitions, 5)
        for partition_count in list(range(12)) * 50:
            assert threads.run_partitions(lambda partition_index: partition_index, partition_count) == list(
                range(partition_count)
            )
        assert threads.run_partitions(lambda _: threads.get_thread_count(), 2) == [1, 1]
