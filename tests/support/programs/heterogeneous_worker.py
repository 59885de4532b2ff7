"""worker.py with a per-rank thread count: heterogeneous_worker.py THREAD_COUNT PIPE_DIRECTORY.

Even the shortest sum is partitioned among the threads, so that small data rounds differently on each rank, as large
data would. The partitions run sequentially, which is faster and gives bitwise identical results.
"""

import runpy
import sys

from mpilin.cli import command
from mpilin.parallel import threads

thread_count = sys.argv.pop(1)
run_command = command.run
run_partitions = threads.run_partitions


def run_sequentially(task, partition_count, needs_concurrency=False):
    if needs_concurrency:
        return run_partitions(task, partition_count, needs_concurrency)
    thread_count = threads.get_thread_count()
    threads._thread_state.thread_count = 1
    try:
        return [task(partition_index) for partition_index in range(partition_count)]
    finally:
        threads._thread_state.thread_count = thread_count


threads.GRAIN_SIZE = 1
threads.choose_partition_count.__defaults__ = (1,)
threads.run_partitions = run_sequentially
command.run = lambda main, arguments: run_command(main, [*arguments, "--threads", thread_count])
runpy.run_module("tests.support.programs.worker")
