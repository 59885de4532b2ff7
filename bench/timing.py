"""Timing of calls and of mpilin commands. Peer environments import this module, so it imports mpilin lazily."""

import json
import os
import shutil
import subprocess
import sys
import timeit
from pathlib import Path
from statistics import geometric_mean
from time import perf_counter

CORE_COUNT = len(os.sched_getaffinity(0))
ACCURACY = 1e-4  # target of the relative error (F - F*) / F*
TIMEOUT_SECONDS = 1200
MPIRUN = shutil.which("mpirun", path=Path(sys.executable).parent) or "mpirun"
TRAIN_COMMAND = (sys.executable, "-m", "mpilin.train")


def time_call(function, *arguments, **options):
    """Return the wall time of one call, and its result."""
    start_time = perf_counter()
    result = function(*arguments, **options)
    return perf_counter() - start_time, result


def time_best(repeat_count, function, *arguments, **options):
    """Return the minimum wall time of `repeat_count` calls."""
    return min(timeit.repeat(lambda: function(*arguments, **options), number=1, repeat=repeat_count))


def run_process(*command, **options):
    """Run `command` to completion and return its standard output. A non-zero exit status raises."""
    stdin = None if "input" in options else subprocess.DEVNULL
    options = {"stdin": stdin, "stdout": subprocess.PIPE, "text": True} | options
    return subprocess.run(list(map(str, command)), check=True, **options).stdout


def build_launcher(rank_count):
    return [MPIRUN, "-n", str(rank_count)] if rank_count > 1 else []


def run_mpilin(command, *arguments, ranks=1, timeout=TIMEOUT_SECONDS):
    """Run an mpilin command on `ranks` ranks, and return its JSON summary."""
    launch_command = [*build_launcher(ranks), sys.executable, "-m", f"mpilin.{command}"]
    run_process(*launch_command, *arguments, "--quiet", "--json", "summary.json", timeout=timeout)
    return read_summary()


def read_summary():
    return json.loads(Path("summary.json").read_text())


def run_train(*arguments, **options):
    """Train `model.h5` in the working directory, and return the summary."""
    return run_mpilin("train", *arguments, "-o", "model.h5", **options)


def get_solve_seconds(summary):
    return summary["seconds"]["solve"]


def get_work_seconds(summary):
    return summary["seconds"]["read"] + summary["seconds"]["solve"]


def measure_best_solve(*arguments):
    """Return the solve time on one rank or on one rank per core, whichever is faster."""
    return min(get_solve_seconds(run_train(*arguments, ranks=rank_count)) for rank_count in {1, CORE_COUNT})


def simulate_scaling(*arguments, ranks):
    """Return the summaries of single-threaded runs on one rank and on `ranks` ranks, which may share cores."""
    return [run_train(*arguments, "--threads", 1, ranks=rank_count) for rank_count in (1, ranks)]


def predict_speedup(serial_summary, parallel_summary):
    """Return result columns for the times that the cost model predicts with one core per rank."""
    from mpilin.parallel.costs import predict_seconds

    return format_speedup(predict_seconds(serial_summary), predict_seconds(parallel_summary))


def format_speedup(serial_seconds, parallel_seconds):
    return {
        "one_core_seconds": serial_seconds,
        "predicted_seconds": parallel_seconds,
        "predicted_speedup": serial_seconds / parallel_seconds,
    }


def compare_times(seconds, peer, peer_seconds):
    """Return result columns for mpilin's time against that of `peer`. `peer_seconds` may be None."""
    ratio = peer_seconds and peer_seconds / seconds
    return {"peer": peer, "peer_seconds": peer_seconds, "seconds": seconds, "ratio": ratio}


def average_ratios(rows, *keys):
    """Return a row with the geometric mean of each column in `keys`, skipping missing values."""
    columns = {key: [row[key] for row in rows if row[key]] for key in keys}
    return {"statistic": "geometric mean"} | {
        key: geometric_mean(values) if values else None for key, values in columns.items()
    }
