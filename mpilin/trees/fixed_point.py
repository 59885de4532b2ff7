"""Fixed-point sums. Integer addition is associative, so a tree does not depend on how the rows are distributed."""

from typing import NamedTuple

import numpy as np

from mpilin.data.labels import Labels
from mpilin.parallel.communicator import Communicator

GINI, ENTROPY, VARIANCE = range(3)
# Columns of a regression's increments: the high and low int64 limbs of weight * label, the weight, and the label's
# float64 bit pattern. The first three are also its channels.
HIGH, LOW, WEIGHT, LABEL_BITS = range(4)


class SplitRule(NamedTuple):
    """The split criterion, the stopping limits, and the channel layout of sums over rows.

    A channel is one integer accumulator of a sum. There is one per class, or HIGH, LOW and WEIGHT for a regression.
    A final channel counts the rows, except in unweighted classification, where the class channels already count them.
    """

    criterion: int
    class_count: int
    channel_count: int
    low_unit: float  # the value of 1 in channel LOW, in units of channel HIGH
    min_leaf: int
    max_depth: int


class FixedPointTargets(NamedTuple):
    """Each row's fixed-point `increments`, which are added to consecutive channels from its `first_channel`."""

    first_channel: np.ndarray
    increments: np.ndarray  # rows x 0 for unweighted classes, rows x 1 for weighted classes, rows x 4 for regression


def compute_fraction_bits(row_count: int) -> int:
    """Return the number of fraction bits for which `row_count` values of magnitude <= 1 sum within an int64."""
    return 62 - row_count.bit_length()


def compute_exponent_bound(max_magnitude: np.ndarray | float) -> np.ndarray:
    """Return the smallest exponent e with `max_magnitude` < 2**e (0 for 0), but at least -900."""
    return np.maximum(np.frexp(max_magnitude)[1], -900)  # the lower bound keeps the scale factors finite


def _split_into_limbs(scaled: np.ndarray, fraction_bits: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the integer part of `scaled`, and its fractional part times 2**`fraction_bits`, both as int64."""
    high = np.trunc(scaled)
    return high.astype(np.int64), ((scaled - high) * 2.0**fraction_bits).astype(np.int64)


def quantize_targets(comm: Communicator, labels: Labels, is_weighted: bool, row_count: int) -> FixedPointTargets:
    """Convert the labels and weights of this rank's rows to fixed point. Collective.

    `row_count` is the total over all ranks. Regression labels must have magnitude at most 1.
    """
    local_row_count = len(labels.values)
    fraction_bits = compute_fraction_bits(row_count)
    if labels.classes is not None and not is_weighted:
        return FixedPointTargets(labels.values.astype(np.uint16), np.empty((local_row_count, 0), np.int64))
    scale_exponent = fraction_bits - compute_exponent_bound(comm.allreduce_max(labels.weight.max(initial=0)))
    weight = np.maximum(np.rint(np.ldexp(labels.weight, scale_exponent)), 1)
    if labels.classes is not None:
        return FixedPointTargets(labels.values.astype(np.uint16), weight.astype(np.int64).reshape(local_row_count, 1))
    increments = np.empty((local_row_count, 4), np.int64)
    increments[:, HIGH], increments[:, LOW] = _split_into_limbs(weight * labels.values, fraction_bits)
    increments[:, WEIGHT] = weight
    increments[:, LABEL_BITS] = (labels.values + 0.0).view(np.int64)
    return FixedPointTargets(np.zeros(local_row_count, np.uint16), increments)


def compute_group_maxima(
    comm: Communicator, groups: np.ndarray, values: np.ndarray, group_count: int, initial_value: float
) -> np.ndarray:
    """Return the maximum of `initial_value` and all ranks' `values` in each of `group_count` groups. Collective."""
    maxima = np.full(group_count, initial_value)
    np.maximum.at(maxima, groups, values)
    return comm.allreduce_max_inplace(maxima)


def compute_group_sums(
    comm: Communicator, groups: np.ndarray, values: np.ndarray, group_count: int, row_count: int
) -> np.ndarray:
    """Return the fixed-point sum of all ranks' `values` in each of `group_count` groups, as floats. Collective.

    Each group has its own scale, so that groups of small values keep their precision. `row_count` bounds the total
    number of values.
    """
    fraction_bits = compute_fraction_bits(row_count)
    scale = np.ldexp(
        1.0,
        fraction_bits - compute_exponent_bound(compute_group_maxima(comm, groups, np.abs(values), group_count, 0.0)),
    )
    sums = np.zeros((2, group_count), np.int64)
    for total, limb in zip(sums, _split_into_limbs(values * scale[groups], fraction_bits), strict=True):
        np.add.at(total, groups, limb)
    high, low = comm.allreduce_sum_inplace(sums)
    return (high + low * 2.0**-fraction_bits) / scale
