"""Fits that stream data four times --memory, against the same fits in memory or against Vowpal Wabbit.

A cold run follows the file's eviction from the page cache. Unless the file is larger than the machine's memory, only
its first pass reads the disk. --directory selects the disk. With --gigabytes, each tool reads its own binary format,
written beforehand, from a cold cache; compare their times at equal loss.
"""

import os
import shlex
import subprocess
from functools import partial
from itertools import product
from pathlib import Path

import h5py
import numpy as np
import scipy.sparse

from bench.datasets import draw_sparse_coef
from bench.options import add_shared_options
from bench.timing import ACCURACY, get_work_seconds, run_mpilin, run_train, time_call

MEMORY_LIMIT_BYTES = 400 << 20  # per rank
DENSE_FEATURES = 1000
VOCABULARY_SIZE = 100_000
WORDS_PER_ROW = 400
BATCH_ROWS = 10_000
MAX_TEST_ROWS = 50_000
FITS = {"l2": ["--l2", 10], "l1 path": ["--path", 20, "--path-ratio", 0.1]}
ROW_BYTES = {"dense": 4 * DENSE_FEATURES, "sparse": 8 * WORDS_PER_ROW}


def add_arguments(parser):
    add_shared_options(parser, "--scale")
    parser.add_argument("--ranks", type=int, default=1)
    group = parser.add_argument_group("comparison with Vowpal Wabbit")
    group.add_argument("--gigabytes", type=float, help="run this comparison, on one sparse file of that size")
    group.add_argument("--memory", help="mpilin's --memory (default: the machine's)")
    group.add_argument("--tols", type=float, nargs="+", default=[1e-1, 1e-4], help="mpilin's tolerances")
    group.add_argument("--vw", default="vw", help="Vowpal Wabbit's command, such as 'python -m vowpalwabbit'")
    group.add_argument("--passes", type=int, nargs="+", default=[1, 2], help="its pass counts")
    group.add_argument("--rates", type=float, nargs="+", default=[0.5], help="its learning rates")


def generate_batches(storage, row_count, seed):
    """Yield (X, y) in batches. The true coefficients do not depend on `seed`."""
    feature_count, coef_scale = (DENSE_FEATURES, 0.4) if storage == "dense" else (VOCABULARY_SIZE, 1.5)
    w = draw_sparse_coef(np.random.default_rng(0), feature_count, 0.03) * coef_scale
    rng = np.random.default_rng([1, seed])
    for start in range(0, row_count, BATCH_ROWS):
        count = min(BATCH_ROWS, row_count - start)
        if storage == "dense":
            X = rng.random((count, feature_count), np.float32) * 2 - 1
        else:  # one word from each band of the vocabulary, skewed towards the start of the band
            band_size = VOCABULARY_SIZE // WORDS_PER_ROW
            words = (band_size * rng.random((count, WORDS_PER_ROW), np.float32) ** 4).astype(np.int32)
            words += np.arange(0, VOCABULARY_SIZE, band_size, dtype=np.int32)
            values = rng.random(words.size, np.float32).round(2) + np.float32(0.01)
            indptr = np.arange(count + 1) * WORDS_PER_ROW
            X = scipy.sparse.csr_matrix((values, words.ravel(), indptr), (count, feature_count))
        yield X, X @ w.astype(np.float32) + rng.logistic(size=count) > 0


def write_dataset(path, storage, row_count, seed=0):
    with h5py.File(path, "w") as file:
        y = file.create_dataset("y", (row_count,), np.int8)
        if storage == "dense":
            X = file.create_dataset("X", (row_count, DENSE_FEATURES), np.float32)
        else:
            X = file.create_group("X")
            X.attrs.update({"shape": (row_count, VOCABULARY_SIZE), "encoding-type": "csr_matrix"})
            X["indptr"] = np.arange(row_count + 1) * WORDS_PER_ROW
            for name, dtype in (("data", np.float32), ("indices", np.int32)):
                X.create_dataset(name, (row_count * WORDS_PER_ROW,), dtype)
        stop = 0
        for batch, labels in generate_batches(storage, row_count, seed):
            start, stop = stop, stop + len(labels)
            y[start:stop] = labels
            if storage == "dense":
                X[start:stop] = batch
            else:
                X["data"][start * WORDS_PER_ROW : stop * WORDS_PER_ROW] = batch.data
                X["indices"][start * WORDS_PER_ROW : stop * WORDS_PER_ROW] = batch.indices
    return Path(path)


def drop_page_cache(path):
    with open(path, "rb") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def compare_with_memory(rank_count, scale):
    for storage, row_bytes in ROW_BYTES.items():
        path = write_dataset("data.h5", storage, int(4 * MEMORY_LIMIT_BYTES * rank_count * scale / row_bytes))
        for name, options in FITS.items():
            train = partial(run_train, path, *options, "--tol", ACCURACY, ranks=rank_count, timeout=None)
            limit_bytes = MEMORY_LIMIT_BYTES
            if scale < 1:  # the process's fixed memory does not scale
                limit_bytes = train("--dry-run")["least_memory"] + int(MEMORY_LIMIT_BYTES * scale / 2)
            for is_cold, is_streamed in product((False, True), repeat=2):
                if is_cold:
                    drop_page_cache(path)
                summary = train(*["--memory", f"{limit_bytes >> 10}K"] * is_streamed)
                if not is_streamed:
                    in_memory_seconds = get_work_seconds(summary)
                yield {
                    "fit": f"{storage} {name}",
                    "run": ("streamed" if is_streamed else "in memory") + ", cold" * is_cold,
                    "solver": summary["solver"],
                    "seconds": get_work_seconds(summary),
                    "ratio": get_work_seconds(summary) / in_memory_seconds,
                    "passes": summary.get("passes"),
                    "peak_mib": max(summary["peak_memory"]) >> 20,
                    "limit_mib": limit_bytes >> 20 if is_streamed else None,
                    "objective": summary["objective"],
                }


def generate_vw_text(row_count, seed):
    """Yield the sparse data in Vowpal Wabbit's text format, with fixed-width fields so that numpy can format it."""
    words = np.array([f" {word:05}:" for word in range(VOCABULARY_SIZE)], "S7")
    values = np.array([f"{hundredths / 100:.2f}" for hundredths in range(102)], "S4")
    entry_dtype = np.dtype([("word", "S7"), ("value", "S4")])
    for X, y in generate_batches("sparse", row_count, seed):
        lines = np.empty(len(y), [("label", "S4"), ("entries", entry_dtype, WORDS_PER_ROW), ("end", "S1")])
        lines["label"] = np.where(y, b"+1 |", b"-1 |")
        lines["end"] = b"\n"
        lines["entries"]["word"] = words.take(X.indices).reshape(len(y), -1)
        lines["entries"]["value"] = values.take((100 * X.data + 0.5).astype(np.int32)).reshape(len(y), -1)
        yield lines.tobytes()


def run_vw(program, options, input_chunks=()):
    command = [*shlex.split(program), "--quiet", "--loss_function", "logistic", *options.split()]
    with subprocess.Popen(command, stdin=subprocess.PIPE) as process:
        process.stdin.writelines(input_chunks)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, command)


def compare_with_vw(arguments):
    row_count = int(arguments.gigabytes * 1e9 / ROW_BYTES["sparse"])
    test_row_count = min(MAX_TEST_ROWS, row_count)
    path = write_dataset("data.h5", "sparse", row_count)
    test_path = write_dataset("test.h5", "sparse", test_row_count, 1)
    test_signs = 2.0 * np.concatenate([y for _, y in generate_batches("sparse", test_row_count, 1)]) - 1
    memory_options = ["--memory", arguments.memory] if arguments.memory else []
    for tol in arguments.tols:
        drop_page_cache(path)
        summary = run_train(path, "--l2", 10, "--tol", tol, *memory_options, ranks=arguments.ranks, timeout=None)
        loss = run_mpilin("predict", "model.h5", test_path)["log_loss"]
        row = {"run": f"mpilin --tol {tol:g}", "seconds": get_work_seconds(summary), "passes": summary.get("passes")}
        yield row | {"test_log_loss": loss}
    path.unlink()
    run_vw(arguments.vw, "--noop -d /dev/stdin --cache_file data.cache", generate_vw_text(row_count, 0))
    for pass_count, rate in product(arguments.passes, arguments.rates):
        drop_page_cache("data.cache")
        options = f"--cache_file data.cache --passes {pass_count} --holdout_off -l {rate} -f vw.model"
        seconds, _ = time_call(run_vw, arguments.vw, options)
        run_vw(arguments.vw, "-t -i vw.model -r margins.txt -d /dev/stdin", generate_vw_text(test_row_count, 1))
        loss = np.logaddexp(0, -test_signs * np.loadtxt("margins.txt")).mean()
        yield {"run": f"vw -l {rate}", "seconds": seconds, "passes": pass_count, "test_log_loss": loss}


def run(arguments):
    return compare_with_vw(arguments) if arguments.gigabytes else compare_with_memory(arguments.ranks, arguments.scale)
