"""Merging of survival times that differ only by rounding error, as `timefix` does in R's `coxph`."""

import math

import numpy as np

from mpilin.linalg.levels import Levels
from mpilin.parallel.communicator import Communicator

_FLOAT64_TOLERANCE = math.sqrt(np.finfo(np.float64).eps)
_FLOAT32_TOLERANCE = math.sqrt(np.finfo(np.float32).eps)
_MAX_SCALE_RATIO = 1e3  # limits R's absolute tolerance to this multiple of its relative one, for very small times
_MAX_RUN_WIDTH = 64  # in tolerances; a longer run of close times is densely spaced data, and is split
_MIN_SEPARATION_BITS = 7  # between the binary exponents of float32 rounding errors and of true differences
_EXPONENT_RANGE = 160  # exceeds the magnitude of every float32 exponent


def _estimate_float32_error(comm: Communicator, times: np.ndarray, gaps: np.ndarray, mean_time: float) -> float:
    """Return a bound on the `gaps` that are float32 rounding errors, or 0 if there are none. Collective.

    `_FLOAT32_TOLERANCE` alone would tie most continuous times. So small gaps count as errors only if all `times` are
    float32 values, not all are integers, and every other gap is at least 64 times as large.
    """
    with np.errstate(over="ignore"):
        float64_count, fraction_count = comm.allreduce_sums(
            (times.astype(np.float32) != times).sum(), (times % 1 != 0).sum()
        )
    if float64_count or not fraction_count:
        return 0.0
    histogram = np.bincount(np.frexp(gaps[np.isfinite(gaps)])[1] + _EXPONENT_RANGE, minlength=2 * _EXPONENT_RANGE)
    exponents = np.flatnonzero(comm.allreduce_sum_inplace(histogram)) - _EXPONENT_RANGE
    bounds = np.ldexp(1.0, exponents[:-1][np.diff(exponents) >= _MIN_SEPARATION_BITS])
    return float(bounds[bounds <= _FLOAT32_TOLERANCE * mean_time].max(initial=0))


def _compute_preceding_maximum(comm: Communicator, values: np.ndarray) -> float:
    """Return the maximum of `values` on all lower ranks, or -inf. Collective."""
    maxima = comm.allgatherv(np.array([values.max(initial=-np.inf)]), [1] * comm.size)
    return float(maxima[: comm.rank].max(initial=-np.inf))


def merge_near_ties(comm: Communicator, time: np.ndarray, weight: np.ndarray) -> np.ndarray:
    """Return `time` with each run of nearly equal values replaced by its minimum. Collective.

    Consecutive distinct times are tied if they differ by at most `_FLOAT64_TOLERANCE`, absolutely or relative to the
    mean distinct time. Rows of `weight` 0 are ignored. Each rank processes one range of the distinct times.
    """
    has_weight = weight > 0
    if not comm.allreduce_sum(has_weight.sum()):
        return time
    levels = Levels(comm, time[has_weight])
    times = levels.owned_levels
    gaps = np.diff(times, prepend=_compute_preceding_maximum(comm, times))
    mean_time = comm.allreduce_sum(np.abs(times).sum()) / levels.level_count
    tolerance = _FLOAT64_TOLERANCE * max(mean_time, min(1.0, _MAX_SCALE_RATIO * mean_time))
    tolerance = max(tolerance, _estimate_float32_error(comm, times, gaps, mean_time))
    is_tied = gaps <= tolerance
    if not comm.allreduce_sum(is_tied.sum()):
        return time
    run_starts = np.maximum.accumulate(np.where(is_tied, -np.inf, times))
    run_starts = np.maximum(run_starts, _compute_preceding_maximum(comm, run_starts))
    max_width = math.ldexp(_MAX_RUN_WIDTH, math.frexp(tolerance)[1])  # a power of 2, so equal at any rank count
    merged_time = time.copy()
    merged_time[has_weight] = levels.scatter_to_rows(run_starts + (times - run_starts) // max_width * max_width)
    return merged_time
