"""The scale s_j of each column in the penalty l1 * s_j * |w_j| + l2 / 2 * (s_j * w_j)^2.

The standard deviation of a column that differs from its mode in a fraction p of the rows is about sqrt(p) times the
size of those differences. As a scale it would leave rare indicators and rare counts almost unpenalised, so the
automatic scale measures the differences themselves.
"""

import numpy as np

from mpilin.linalg.column_statistics import ColumnStatistics

_MIN_WEIGHT_FRACTION = 1e-12  # of the total weight; a smaller difference of two sums is rounding error
_MIN_RANGE = 0.01  # a dense column with a smaller range cannot share a penalty with columns of range 1
_MIN_DEVIATION_RATIO = 0.1  # lower limit on a dense column's automatic scale over the largest standard deviation


def compute_auto_variance(statistics: ColumnStatistics) -> np.ndarray:
    """Return the squared automatic scale, which is 0 for a constant column.

    It is the squared range of a column with two values. Otherwise it is the variance, multiplied by (1 - p) / p if
    only a fraction p < 1/2 of the weight differs from 0, from the minimum or from the maximum. Imputed cells count
    neither as a value nor in p.
    """
    observed_weight = np.maximum(statistics.total_weight - statistics.imputed_weight, np.finfo(float).tiny)
    minimum_fraction = statistics.minimum_weight / observed_weight
    maximum_fraction = statistics.maximum_weight / observed_weight
    is_centred = statistics.mean**2 <= _MIN_WEIGHT_FRACTION * statistics.variance  # imputed cells are then zeros
    nonzero_fraction = (statistics.nonzero_weight - statistics.imputed_weight * ~is_centred) / observed_weight
    off_mode_fraction = np.minimum(nonzero_fraction, 1 - np.maximum(minimum_fraction, maximum_fraction))
    inflation = np.maximum(1 / np.maximum(off_mode_fraction, _MIN_WEIGHT_FRACTION) - 1, 1)
    is_binary = minimum_fraction + maximum_fraction >= 1 - _MIN_WEIGHT_FRACTION
    return np.where(is_binary, (statistics.maximum - statistics.minimum) ** 2, statistics.variance * inflation)


def has_common_scale(statistics: ColumnStatistics, max_variance: float) -> bool:
    """Return whether every value lies in [-1, 1], as with TF-IDF and pixels, and no dense column varies far less.

    `max_variance` is over the columns of all ranks.
    """
    is_dense = (2 * statistics.nonzero_weight > statistics.total_weight) & (statistics.variance > 0)
    is_narrow = statistics.maximum - statistics.minimum < _MIN_RANGE
    is_narrow |= compute_auto_variance(statistics) < _MIN_DEVIATION_RATIO**2 * max_variance
    return not ((statistics.minimum < -1) | (statistics.maximum > 1) | (is_dense & is_narrow)).any()
