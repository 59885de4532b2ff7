"""Detection of new data on a different scale from the training data, such as counts without a log transform.

A subpopulation of the training data, a few outliers or one drifted column must all pass the check. Magnitudes are
therefore compared with the training data's full range, and most features must have shifted in the same direction.
"""

import numpy as np

from mpilin.data.shard import Shard
from mpilin.linalg.storage.blocks import count_entries
from mpilin.model.sample import RowSample
from mpilin.model.training import ScaleStatistics, TrainingStatistics
from mpilin.parallel.communicator import Communicator

_MAX_SAMPLE_ENTRIES = 1 << 16  # takes 1 to 2 ms
_MIN_VALUE_COUNT = 100  # fewer values are inconclusive
_MIN_FEATURE_COUNT = 20  # with fewer, all-integer or single-sign values may be a grid of test cases
_MIN_SIGNIFICANT_RATIO = 1.5  # a ratio of magnitudes that is too large to be sampling noise
_DROPPED_BITS = 21  # keeps a float32's exponent and 2 mantissa bits, which gives 4 bins per power of 2
_BIN_COUNT = 1 << (31 - _DROPPED_BITS)


def compute_scale_statistics(comm: Communicator, sample: RowSample) -> ScaleStatistics | None:
    """Return the statistics of the non-zero values in `sample`, or None if there are too few. Collective."""
    counts = np.zeros(_BIN_COUNT)
    integer_count = 0
    negative_count = 0
    max_magnitude = 0.0
    for values in sample.iterate_values():
        values = values[np.abs(values) > 0]
        magnitudes = np.abs(values)
        bins = np.minimum(magnitudes, np.finfo(np.float32).max).astype(np.float32).view(np.int32) >> _DROPPED_BITS
        counts += np.bincount(bins, minlength=_BIN_COUNT)
        integer_count += int(np.count_nonzero(values == np.rint(values)))
        negative_count += int(np.count_nonzero(values < 0))
        max_magnitude = max(max_magnitude, magnitudes.max(initial=0))
    counts, integer_count, negative_count = comm.allreduce_sums(counts, integer_count, negative_count)
    max_magnitude = comm.allreduce_max(max_magnitude)
    value_count = int(counts.sum())
    if value_count < _MIN_VALUE_COUNT:
        return None
    quantile_bins = np.searchsorted(np.cumsum(counts), [0.75 * value_count, 0.99 * value_count]).astype(np.int32)
    quartile, percentile = (quantile_bins << _DROPPED_BITS).view(np.float32).tolist()
    return ScaleStatistics(
        value_count, integer_count / value_count, negative_count / value_count, quartile, percentile, max_magnitude
    )


def _detect_majority_shift(training: TrainingStatistics, sample: RowSample) -> tuple[bool, bool]:
    """Return whether most features' RMS is significantly larger than in training, and whether smaller. Collective."""
    if training.means is None or training.deviations is None:
        return True, True  # the features are so numerous that a few cannot determine the scale
    training_rms = np.hypot(training.means, training.deviations)
    new_rms = np.sqrt(sample.compute_moments()[1])
    is_comparable = (training_rms > 0) & (new_rms > 0)
    ratios = new_rms[is_comparable] / training_rms[is_comparable]
    majority = max(1, len(ratios) / 2)
    return int((ratios > _MIN_SIGNIFICANT_RATIO).sum()) > majority, int(
        (ratios < 1 / _MIN_SIGNIFICANT_RATIO).sum()
    ) > majority


def _describe_mismatch(
    training_scale: ScaleStatistics,
    new_scale: ScaleStatistics,
    has_many_features: bool,
    is_larger: bool,
    is_smaller: bool,
) -> str | None:
    if (
        (has_many_features or is_larger)
        and new_scale.whole == 1
        and training_scale.whole < 0.5
        and new_scale.largest > _MIN_SIGNIFICANT_RATIO * training_scale.largest
    ):
        return (
            f"its values are integers up to {new_scale.largest:.4g}, "
            "like counts that were not log-transformed or normalised, "
            f"and the training data's were non-integers up to {training_scale.largest:.4g}"
        )
    if (
        (has_many_features or is_smaller)
        and training_scale.whole == 1
        and new_scale.whole < 0.5
        and new_scale.largest < training_scale.largest / _MIN_SIGNIFICANT_RATIO
    ):
        return (
            f"its values are non-integers up to {new_scale.largest:.4g}, as if log-transformed or normalised, "
            f"and the training data's were integers up to {training_scale.largest:.4g}"
        )
    if has_many_features and training_scale.negative > 0.25 and new_scale.negative == 0:
        negative_share = f"{training_scale.negative:.0%}"
        return f"none of its values is negative, and {negative_share} of the training data's were, as if centred"
    if has_many_features and new_scale.negative > 0.25 and training_scale.negative == 0:
        return (
            f"{new_scale.negative:.0%} of its values are negative, as if centred, and none of the training data's was"
        )
    is_too_large = is_larger and new_scale.top_percentile > _MIN_SIGNIFICANT_RATIO * training_scale.largest
    is_too_small = is_smaller and new_scale.largest < training_scale.upper_quartile / _MIN_SIGNIFICANT_RATIO
    if is_too_large or is_too_small:
        return (
            f"its values are far {'larger' if is_too_large else 'smaller'}, up to {new_scale.largest:.4g} against "
            f"{training_scale.largest:.4g}, as if in other units, or log-transformed or standardised differently"
        )
    return None


def detect_scale_mismatch(comm: Communicator, training: TrainingStatistics | None, shard: Shard) -> str | None:
    """Return a description of how the scale of `shard` clearly differs from `training`, or None. Collective."""
    if training is None or training.scale is None or comm.allreduce_sum(count_entries(shard.X)) < _MIN_VALUE_COUNT:
        return None
    sample = RowSample(comm, shard, _MAX_SAMPLE_ENTRIES)
    if (scale := compute_scale_statistics(comm, sample)) is None:
        return None
    has_many_features = shard.features.count >= _MIN_FEATURE_COUNT
    return _describe_mismatch(training.scale, scale, has_many_features, *_detect_majority_shift(training, sample))
