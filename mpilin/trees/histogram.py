"""Node histograms, which hold the sums over a node's rows for each bin.

A histogram consists of `cells`, a flattened bins x channels array, and `used_bits`, a bitmap of the bins that may be
non-empty. The bitmap makes a small node's cost proportional to its entries. One histogram covers a window of features,
which bounds its memory.
"""

from typing import Any, NamedTuple

import numpy as np
from numba.cpython.unsafe.numbers import trailing_zeros

from mpilin.errors import InputError
from mpilin.jit.compile import exact_inline, exact_kernel
from mpilin.jit.intrinsics import cast_to_float, prefetch
from mpilin.trees.bins import Bins, Codes
from mpilin.trees.fixed_point import HIGH, LABEL_BITS, FixedPointTargets, SplitRule
from mpilin.trees.nodes import PREFETCH_DISTANCE

WINDOW_BYTES = 16 << 20
_MAX_FEATURE_BYTES = 1 << 30  # limit on one feature's histogram
_MAX_WORDWISE_CHANNELS = 16  # up to this count, processing a word's 64 bins together is faster than one by one
ALL_USED = np.uint64(2**64 - 1)


class HistogramShape(NamedTuple):
    """The feature windows, and the size and dtype of one histogram."""

    windows: np.ndarray  # window i covers the features in [windows[i], windows[i + 1])
    word_count: int  # length of `used_bits`, in 64-bit words
    channel_count: int
    dtype: type

    def count_bytes(self) -> int:
        """Return the size of one histogram's `cells`, in bytes."""
        return 64 * self.word_count * self.channel_count * np.dtype(self.dtype).itemsize

    def allocate_cells(self, *leading_shape: int) -> np.ndarray:
        """Return zero-filled `cells` for an array of histograms with shape `leading_shape`."""
        return np.zeros((*leading_shape, 64 * self.word_count * self.channel_count), self.dtype)


def compute_histogram_shape(bins: Bins, rule: SplitRule, row_count: int) -> HistogramShape:
    """Return the histogram shape for `row_count` rows, with feature windows of about `WINDOW_BYTES` each."""
    dtype = np.int32 if rule.channel_count == rule.class_count and row_count < 2**31 else np.int64
    bin_bytes = rule.channel_count * np.dtype(dtype).itemsize
    feature_count = len(bins.zero_bin)
    if (max_bin_count := np.diff(bins.feature_starts).max(initial=0)) * bin_bytes > _MAX_FEATURE_BYTES:
        raise InputError(
            f"the histogram of a feature with {max_bin_count:,} bins or levels needs {bin_bytes:,} bytes per bin, "
            "which exceeds the limit of 1 GiB per feature"
        )
    window_starts = np.flatnonzero(np.diff(bins.feature_starts[:-1] * bin_bytes // WINDOW_BYTES, prepend=-1))
    windows = np.append(window_starts, feature_count)
    return HistogramShape(
        windows, int(np.diff(bins.feature_starts[windows]).max(initial=0)) // 64 + 1, rule.channel_count, dtype
    )


@exact_inline
def _add_row(cells: np.ndarray, cell_offset: Any, targets: FixedPointTargets, row: Any, channel_count: Any) -> None:
    for channel in range(np.uint64(min(targets.increments.shape[1], LABEL_BITS))):
        cells[cell_offset + np.uint64(targets.first_channel[row]) + channel] += targets.increments[row, channel]
    cells[cell_offset + channel_count - np.uint64(1)] += 1


@exact_kernel
def sum_targets(targets: FixedPointTargets, rows: np.ndarray, totals: np.ndarray, label_range: np.ndarray) -> int:
    """Write the channel sums of `rows` to `totals`; return a regression's approximate weighted sum of squares.

    `label_range` receives the maxima of the labels' bit patterns and of their complements, which show whether all the
    labels are equal.
    """
    totals[:] = square_sum = 0
    max_label = max_complement = np.int64(np.iinfo(np.int64).min)
    for row in rows:
        if targets.increments.shape[1]:
            _add_row(totals, np.uint64(0), targets, row, np.uint64(len(totals)))
        else:
            totals[targets.first_channel[row]] += 1
        label = (
            targets.increments[row, LABEL_BITS]
            if targets.increments.shape[1] > 1
            else np.int64(targets.first_channel[row])
        )
        max_label = max(max_label, label)
        max_complement = max(max_complement, ~label)
        if targets.increments.shape[1] > 1:
            square_sum += int(targets.increments[row, HIGH] * cast_to_float(label))
    label_range[0] = max_label
    label_range[1] = max_complement
    return square_sum


@exact_inline
def count_bin_rows(rule: SplitRule, cells: np.ndarray, bin_index: int) -> Any:
    """Return the number of rows in bin `bin_index` of `cells`."""
    start = np.uint64(bin_index * rule.channel_count)
    row_count = 0
    if rule.channel_count != rule.class_count:
        return np.int64(cells[start + np.uint64(rule.channel_count - 1)])
    for channel in range(np.uint64(rule.channel_count)):
        row_count += cells[start + channel]
    return row_count


@exact_kernel
def count_splittable_rows(rule: SplitRule, totals: np.ndarray, label_range: np.ndarray, depth: int) -> int:
    """Return the row count of a node, or 0 if it must be a leaf because it is too deep, too small or pure."""
    row_count = count_bin_rows(rule, totals, 0)
    return (
        row_count
        if depth < rule.max_depth and row_count // 2 >= rule.min_leaf and label_range[0] != ~label_range[1]
        else 0
    )


@exact_kernel
def fill_histogram(
    cells: np.ndarray,
    used_bits: np.ndarray,
    codes: Codes,
    targets: FixedPointTargets,
    rows: np.ndarray,
    window: np.ndarray,
    channel_count: int,
) -> None:
    """Add `rows` to the histogram `cells` and `used_bits`, for the features in [`window[0]`, `window[1]`)."""
    feature_start = window[0]
    feature_stop = window[1]
    stride = np.uint64(channel_count)
    bin_offset = np.uint64(codes.feature_starts[feature_start])
    remaining_bit_updates = codes.feature_starts[feature_stop] - codes.feature_starts[feature_start]
    for position in range(len(rows)):
        row = rows[position]
        prefetched_row = rows[min(position + PREFETCH_DISTANCE, len(rows) - 1)]
        codes.prefetch_row(prefetched_row, feature_start, feature_stop)
        start, stop = codes.get_entry_range(row, feature_start, feature_stop)
        if remaining_bit_updates >= 0:
            for entry_index in range(start, stop):
                bin_index = codes.get_entry_bin(row, entry_index) - bin_offset
                used_bits[bin_index >> np.uint64(6)] |= np.uint64(1) << (bin_index & np.uint64(63))
            remaining_bit_updates -= np.int64(stop - start)
        if targets.increments.shape[1]:
            prefetch(targets.increments, np.int64(prefetched_row) * targets.increments.shape[1])
            for entry_index in range(start, stop):
                _add_row(cells, (codes.get_entry_bin(row, entry_index) - bin_offset) * stride, targets, row, stride)
        else:
            channel = np.uint64(targets.first_channel[row])
            for entry_index in range(start, stop):
                cells[(codes.get_entry_bin(row, entry_index) - bin_offset) * stride + channel] += 1
    if remaining_bit_updates < 0:  # with more entries than bins, scanning every bin is cheaper than marking them
        used_bits[:] = ALL_USED


@exact_inline
def find_next_used_bin(used_bits: np.ndarray, bin_index: int) -> Any:
    """Return the first bin from `bin_index` whose bit is set in `used_bits`, or an index past the last bin."""
    while bin_index < 64 * len(used_bits):
        bits = used_bits[np.uint64(bin_index >> 6)] >> np.uint64(bin_index & 63)
        if bits != 0:
            return bin_index + np.int64(trailing_zeros(bits))
        bin_index = (bin_index | 63) + 1
    return bin_index


@exact_inline
def _get_run_end(bin_index: int, channel_count: int) -> int:
    """Return the end of the bins to process together with `bin_index`: its word's end, if channels are few."""
    return (bin_index | 63 if channel_count <= _MAX_WORDWISE_CHANNELS else bin_index) + 1


@exact_kernel
def clear_histogram(cells: np.ndarray, used_bits: np.ndarray, channel_count: int) -> None:
    """Set `cells` and `used_bits` to zero, skipping the bins that are marked as empty."""
    bin_index = find_next_used_bin(used_bits, 0)
    while bin_index < 64 * len(used_bits):
        for cell in range(
            np.uint64(bin_index * channel_count), np.uint64(_get_run_end(bin_index, channel_count) * channel_count)
        ):
            cells[cell] = 0
        bin_index = find_next_used_bin(used_bits, _get_run_end(bin_index, channel_count))
    used_bits[:] = 0


@exact_kernel
def subtract_histogram(
    cells: np.ndarray, used_bits: np.ndarray, child_cells: np.ndarray, child_used_bits: np.ndarray, channel_count: int
) -> None:
    """Subtract the child's histogram from `cells` in place, and add its used bins to `used_bits`."""
    bin_index = find_next_used_bin(child_used_bits, 0)
    while bin_index < 64 * len(used_bits):
        for cell in range(
            np.uint64(bin_index * channel_count), np.uint64(_get_run_end(bin_index, channel_count) * channel_count)
        ):
            cells[cell] -= child_cells[cell]
        bin_index = find_next_used_bin(child_used_bits, _get_run_end(bin_index, channel_count))
    for word in range(len(used_bits)):
        used_bits[word] |= child_used_bits[word]
