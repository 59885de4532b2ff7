"""The critical path and the predicted time. Only CPU time is compared, which a busy machine does not change."""

import os
import threading
from time import sleep, thread_time

import numpy as np
import pytest

from mpilin.clock import WORK_CLOCK
from mpilin.jit.compile import kernel
from mpilin.parallel import threads
from mpilin.parallel.costs import predict_seconds
from mpilin.parallel.lockstep import run_in_lockstep, wait_at_barrier
from tests.support.harness import PROGRAMS, launch_python, save_dataset
from tests.support.reference import make_dataset


def consume_cpu(seconds):
    deadline = thread_time() + seconds
    while thread_time() < deadline:
        pass


@pytest.mark.parametrize("rank_count", [1, 5])
def test_critical_path_sums_slowest_rank_per_interval(rank_count):
    process = launch_python(rank_count, PROGRAMS / "critical_path_on_ranks.py")
    assert process.stdout.count("agreed") == rank_count, process.stderr


def test_parallel_work_time_is_that_of_slowest_thread():
    with threads.use_threads(6):
        initial_seconds = WORK_CLOCK.get_seconds()
        threads.run_partitions(lambda partition_index: consume_cpu(0.06 if partition_index == 4 else 0.03), 6)
        assert 0.06 <= WORK_CLOCK.get_seconds() - initial_seconds < 0.085


@kernel
def enter_barrier(member):
    wait_at_barrier(member)


def test_barrier_spin_time_is_not_counted_as_work():
    def measure_barrier_wait(member):
        if member.thread_index == 1:
            sleep(0.3)
        start_seconds = thread_time()
        enter_barrier(member)
        return thread_time() - start_seconds

    with threads.use_threads(2):
        run_in_lockstep(enter_barrier, 2)
        initial_seconds = WORK_CLOCK.get_seconds()
        spin_seconds = run_in_lockstep(measure_barrier_wait, 2)[0]
        assert 0 < WORK_CLOCK.get_seconds() - initial_seconds < spin_seconds / 2


def test_oversubscribed_threads_run_one_at_a_time():
    running_threads = set()
    concurrency_counts = []

    def record_concurrency(_):
        running_threads.add(threading.get_ident())
        sleep(0.002)
        concurrency_counts.append(len(running_threads))
        running_threads.remove(threading.get_ident())

    with threads.use_threads(5, [min(os.sched_getaffinity(0))]):
        threads.run_partitions(record_concurrency, 5)
    assert concurrency_counts == [1] * 5


def test_predicted_seconds_follow_from_summary(cli):
    path = save_dataset(cli.work_directory / "data.h5", *make_dataset("logistic"))
    serial_summary, distributed_summary = (
        cli.train(path, "--solver", "newton", "--threads", 1, ranks=rank_count).summary for rank_count in (1, 4)
    )
    assert (
        0
        < predict_seconds(serial_summary)
        == serial_summary["seconds"]["critical_path"]
        <= 1.01 * serial_summary["seconds"]["solve"]
    )
    communication_seconds = (
        distributed_summary["collectives"] * 5e-6 * np.log2(4)
        + (distributed_summary["traffic"]["shared"] + distributed_summary["traffic"]["swapped"]) / 3e9
    )
    assert predict_seconds(distributed_summary) == pytest.approx(
        distributed_summary["seconds"]["critical_path"] + communication_seconds
    )
    assert distributed_summary["traffic"]["shared"] > 0 and distributed_summary["seconds"]["critical_path"] > 0
