"""Estimation of a column's number of levels from its first rows."""

import math

import numpy as np

_HEAVY_TAIL_RATIO = 10  # row count of the most frequent level, divided by the mean row count


def estimate_level_count(sample: np.ndarray, row_count: int) -> int:
    """Estimate the number of distinct levels in `row_count` rows from a `sample` of level codes and NaN.

    For roughly uniform frequencies the count saturates, and Chao's estimator applies. For heavy-tailed frequencies, or
    rows sorted by level, it grows as a power of the row count (Heaps' law).
    """
    codes = np.nan_to_num(sample, nan=-1)
    counts = np.unique(codes[codes >= 0], return_counts=True)[1]
    if not len(counts) or row_count <= len(codes):
        return len(counts)
    first_half = codes[: (len(codes) + 1) // 2]
    growth_exponent = min(math.log2(len(counts) / max(len(np.unique(first_half[first_half >= 0])), 1)), 1)
    singleton_count = int(np.sum(counts == 1))
    doubleton_count = int(np.sum(counts == 2))
    is_uniform = (
        counts.max() <= _HEAVY_TAIL_RATIO * counts.mean() and singleton_count >= growth_exponent * len(counts) / 2
    )
    if not is_uniform or singleton_count < 2:
        return round(len(counts) * (row_count / len(codes)) ** growth_exponent)
    unseen_count = singleton_count * (singleton_count - 1) / (2 * doubleton_count + 2)
    return round(
        len(counts) - unseen_count * math.expm1(-singleton_count / len(codes) * (row_count - len(codes)) / unseen_count)
    )
