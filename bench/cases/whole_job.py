"""Wall time of complete jobs, and strong scaling and peak memory on the text set.

`libsvm` needs the program liblinear-train.
"""

import os
import sys
from pathlib import Path

import numpy as np

from bench.datasets import cache_dataset, load_dataset, save_dataset
from bench.options import add_name_selection
from bench.timing import (
    CORE_COUNT,
    MPIRUN,
    TRAIN_COMMAND,
    compare_times,
    get_solve_seconds,
    run_process,
    run_train,
    time_best,
)

NEWTON_ARGUMENTS = ("-C", 16, "--solver", "newton")


def measure_startup():
    imports = "import numba, h5py, scipy.linalg; from mpi4py import MPI"
    yield {"job": "imports only", "seconds": time_best(5, run_process, sys.executable, "-c", imports)}
    yield {"job": "tiny job", "seconds": time_best(5, run_process, *TRAIN_COMMAND, "tiny.h5")}


def measure_compilation():
    for rank_count in (1, 16):
        environment = os.environ | {"NUMBA_CACHE_DIR": str(Path.cwd() / f"cache{rank_count}")}
        seconds = time_best(1, run_process, MPIRUN, "-n", rank_count, *TRAIN_COMMAND, env=environment)
        yield {"job": f"first demo on {rank_count} ranks", "seconds": seconds}


def cache_libsvm_file(name):
    path = cache_dataset(name).with_suffix(".svm")
    if not path.exists():
        X, y = load_dataset(cache_dataset(name))
        with path.with_suffix(".partial").open("w") as stream:
            for label, start, stop in zip(y, X.indptr, X.indptr[1:], strict=False):
                entries = zip((X.indices[start:stop] + 1).tolist(), X.data[start:stop].tolist(), strict=True)
                print(int(label), " ".join([f"{index}:{value:.6g}" for index, value in entries]), file=stream)
        path.with_suffix(".partial").rename(path)
    return path


def compare_with_liblinear():
    path = cache_libsvm_file("text")
    seconds = time_best(2, run_process, *TRAIN_COMMAND, path, "-C", 16, "--intercept", "none", "--tol", 1e-4)
    peer_seconds = time_best(1, run_process, "liblinear-train", "-s", 7, "-c", 16, path, "liblinear.model")
    yield {"job": "LIBSVM file to model", **compare_times(seconds, "liblinear-train -s 7", peer_seconds)}


def measure_scaling():
    for rank_count in dict.fromkeys([1, CORE_COUNT, 16]):
        runs = [run_train(cache_dataset("text"), *NEWTON_ARGUMENTS, "--threads", 1, ranks=rank_count) for _ in range(2)]
        yield {"job": f"newton on {rank_count} ranks", "solve_seconds": min(map(get_solve_seconds, runs))}


def measure_memory():
    path = cache_dataset("text")
    baseline_bytes = max(run_train("tiny.h5", "--threads", 1, ranks=2)["peak_memory"])
    for options in (NEWTON_ARGUMENTS, ["-C", 16], ["--l1", 1]):
        _, summary = (run_train(path, *options, "--threads", 1, ranks=2) for _ in range(2))  # the first may compile
        ratio = (max(summary["peak_memory"]) - baseline_bytes) / (path.stat().st_size / 2)
        yield {"job": f"{summary['solver']} on 2 ranks", "peak_to_shard_ratio": ratio}


MEASUREMENTS = {
    "startup": measure_startup,
    "compile": measure_compilation,
    "libsvm": compare_with_liblinear,
    "scaling": measure_scaling,
    "memory": measure_memory,
}


def add_arguments(parser):
    add_name_selection(parser, MEASUREMENTS)


def run(arguments):
    rng = np.random.default_rng(0)
    save_dataset("tiny.h5", rng.normal(size=(100, 5)), rng.integers(2, size=100))
    for name in arguments.names:
        yield from MEASUREMENTS[name]()
