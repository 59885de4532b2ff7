"""Counter-based random numbers, which depend only on a seed and a row index, and shuffles."""

import numpy as np

from mpilin.jit.compile import inline, kernel
from mpilin.jit.intrinsics import prefetch

_MAX_RUN_LENGTH = 8
_MIN_RUN_COUNT = 8192


@inline
def hash_integer(number: int, seed: int) -> np.uint64:
    """Return a 64-bit hash of `number` and `seed`, computed with the SplitMix64 finaliser."""
    bits = np.uint64(number) * np.uint64(0x9E3779B97F4A7C15) + np.uint64(seed + 1) * np.uint64(0xD1B54A32D192ED03)
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> np.uint64(31))


@kernel
def generate_uniforms(first_row: int, row_count: int, seed: int) -> np.ndarray:
    """Return a uniform number in [0, 1) for each of `row_count` rows from `first_row`, independent of the rank."""
    out = np.empty(row_count)
    for index in range(row_count):
        out[index] = (hash_integer(first_row + index, seed) >> np.uint64(11)) * 2.0**-53
    return out


@inline
def _shuffle_inplace(order: np.ndarray, seed: int) -> None:
    for index in range(len(order) - 1, 0, -1):
        swap_index = ((hash_integer(index, seed) >> np.uint64(32)) * np.uint64(index + 1)) >> np.uint64(32)
        order[index], order[swap_index] = order[swap_index], order[index]


@kernel
def shuffle_in_runs(rows: np.ndarray, seed: int) -> np.ndarray:
    """Return a shuffled copy of `rows`, in which runs of up to `_MAX_RUN_LENGTH` adjacent entries stay together.

    Runs are used only for many rows. Loading adjacent rows from memory costs little more than loading one.
    """
    run_length = min(_MAX_RUN_LENGTH, 1 + len(rows) // _MIN_RUN_COUNT)
    starts = np.arange(0, len(rows), run_length)
    out = np.empty_like(rows)
    output_count = 0
    _shuffle_inplace(starts, seed)
    for run_index in range(len(starts)):
        prefetch(rows, starts[min(run_index + 8, len(starts) - 1)])
        for index in range(starts[run_index], min(starts[run_index] + run_length, len(rows))):
            out[output_count] = rows[index]
            output_count += 1
    return out
