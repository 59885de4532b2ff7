"""A lower bound on a fit's time: its passes over X at the memory bandwidth, or its arithmetic at the peak rate."""

from concurrent.futures import ThreadPoolExecutor
from functools import cache

import h5py
import numpy as np

from bench.problems import TREE_DEPTH
from bench.timing import CORE_COUNT, time_best


@cache
def measure_machine():
    """Return the memory bandwidth in GB/s and the float64 rate in GFLOP/s, on all cores."""
    chunks = np.ones((CORE_COUNT, 1 << 26), np.uint64)
    square = np.ones((2048, 2048))
    with ThreadPoolExecutor(CORE_COUNT) as pool:
        read_seconds = time_best(5, lambda: list(pool.map(np.max, chunks)))
    gigaflops = 2 * len(square) ** 3 / time_best(5, lambda: square @ square.copy()) / 1e9
    return {"gigabytes_per_second": chunks.nbytes / read_seconds / 1e9, "gigaflops": gigaflops}


def _count_passes(summary):
    history = summary["history"]
    if summary["solver"] == "histogram":  # binning, then one-byte codes for the smaller half of the rows at each level
        return 1 + (1 + TREE_DEPTH / 2) / 4
    if summary["solver"] == "lars":  # the initial correlations and the final gap; screening reads are not counted
        return 2
    inner_count = sum(row.get("cg", 0) + row.get("passes", 0) for row in history)
    return 1 + len(history) + inner_count + max((row.get("epochs", 0) for row in history), default=0)


def estimate_min_seconds(summary, data_path):
    with h5py.File(data_path) as file:
        X = file["X"]
        if isinstance(X, h5py.Dataset):
            entry_count, pass_bytes = X.size, X.nbytes
        else:
            entry_count = len(X["indices"])
            pass_bytes = X["indices"].nbytes + X["data"].nbytes * bool((X["data"][:] != 1).any())
        flop_count = 0
        if summary["solver"] == "lars" and summary["rows"] > summary["features"]:
            flop_count = entry_count * summary["features"]  # one triangle of X.T @ X
        elif summary["solver"] in ("newton", "row-newton"):  # halved, because float32 has twice the rate
            flop_count = _count_passes(summary) * 4 * entry_count * len(np.unique(file["y"])) / 2
    machine = measure_machine()
    pass_seconds = pass_bytes / 1e9 / machine["gigabytes_per_second"]
    return max(_count_passes(summary) * pass_seconds, flop_count / 1e9 / machine["gigaflops"])
