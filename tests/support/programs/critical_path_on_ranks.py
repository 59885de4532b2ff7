"""Run under mpirun by test_critical_path.py. Work is measured in ticks of a mock clock."""

import numpy as np

from mpilin import clock
from mpilin.clock import CLOCK
from mpilin.parallel import costs
from mpilin.parallel.communicator import Communicator

ticks = 0


def advance_clock(tick_count):
    global ticks
    ticks += tick_count


def measure_job_critical_path(job):
    initial_seconds = comm.measure_critical_path()
    with CLOCK.time_phase("solve"):
        job()
    return comm.measure_critical_path() - initial_seconds


def run_imbalanced_intervals():
    for interval_index in range(20):
        advance_clock(5 if interval_index % comm.size == comm.rank else 1)
        comm.allreduce_sum(0)


def run_read_and_compile_phases():
    advance_clock(comm.rank)
    with CLOCK.time_phase("read"), CLOCK.time_phase("compile"):
        advance_clock(100)
        comm.allreduce_sum(0)
        advance_clock(100)
    advance_clock(1)


def run_sequential_chain():
    """Make each rank wait for the previous rank, so that the critical path is the sum of their work."""
    if comm.rank > 0:
        comm.sendrecv(np.zeros(0), comm.rank - 1, comm.rank - 1)
    advance_clock(3)
    if comm.rank < comm.size - 1:
        comm.sendrecv(np.zeros(1), comm.rank + 1, comm.rank + 1)


def measure_job_traffic(job):
    initial_shared_bytes = comm.shared_bytes
    initial_swapped_bytes = comm.exchanged_bytes
    job()
    return (
        comm.allreduce_max_inplace(
            np.array([comm.shared_bytes - initial_shared_bytes, comm.exchanged_bytes - initial_swapped_bytes])
        )
        .round()
        .tolist()
    )


clock.thread_time = lambda: float(ticks)
costs.MAX_BUFFERED_SUPERSTEPS = 7
clock.WORK_CLOCK.__init__()
comm = Communicator.create_world()
comm.allocate_cores(1)
rank_count = comm.size
peer_count = comm.size - 1
assert measure_job_critical_path(run_imbalanced_intervals) == 100
assert measure_job_critical_path(run_read_and_compile_phases) == rank_count
assert measure_job_critical_path(run_sequential_chain) == 3 * rank_count
assert measure_job_traffic(lambda: comm.allreduce_sum_inplace(np.zeros(rank_count))) == [16 * peer_count, 0]
assert measure_job_traffic(lambda: comm.allgatherv(np.zeros(5), [5] * rank_count)) == [40 * peer_count, 0]
assert (
    measure_job_traffic(
        lambda: comm.alltoall([np.zeros(10 * (destination == peer_count)) for destination in range(rank_count)])
    )[1]
    == 80 * peer_count
)
print("agreed")
