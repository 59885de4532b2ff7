"""Search for the best split in a histogram. Ties go to the lowest feature index, then to the lowest threshold."""

import math
from typing import Any, NamedTuple

import numpy as np

from mpilin.jit.compile import exact_inline, exact_kernel
from mpilin.trees.bins import Bins
from mpilin.trees.fixed_point import GINI, HIGH, LOW, VARIANCE, WEIGHT, SplitRule
from mpilin.trees.histogram import count_bin_rows, find_next_used_bin
from mpilin.trees.nodes import CUT, EXTRA_LEFT_BIN, FEATURE, MISSING_LEFT, SET_SIZE

NO_SPLIT = -np.inf
_MAX_EXHAUSTIVE_LEVELS = 10
_MAX_ORDERING_CLASSES = 16
_MAX_UNPENALISED_LEVELS = 16  # up to this count, a set split gains no more by chance than a threshold split
_XLOGX_TABLE = np.array([count * math.log(count or 1) for count in range(2048)])  # covers most nodes, which are small


class _SplitWorkspace(NamedTuple):
    """A node's histogram and totals, with scratch arrays for searching one feature."""

    rule: SplitRule
    cells: np.ndarray
    totals: np.ndarray
    square_sum: int
    row_count: int
    bin_indices: np.ndarray  # histogram indices of the feature's non-empty bins
    row_counts: np.ndarray  # row count of each of those bins
    left_sums: np.ndarray  # running channel sums of the left side


@exact_inline
def _sum_bin_weight(rule: SplitRule, cells: np.ndarray, bin_index: int) -> Any:
    total = np.int64(cells[bin_index * rule.channel_count + WEIGHT]) if rule.criterion == VARIANCE else 0
    for channel in range(rule.class_count):
        total += cells[bin_index * rule.channel_count + channel]
    return total


@exact_inline
def _compute_mean(rule: SplitRule, high: Any, low: Any, weight: Any) -> float:
    return (np.float64(high) + np.float64(low) * rule.low_unit) / np.float64(weight)


@exact_inline
def _compute_xlogx(weight: int) -> float:
    return _XLOGX_TABLE[np.uint64(weight)] if weight < len(_XLOGX_TABLE) else weight * math.log(weight)


@exact_inline
def _compute_gain(rule: SplitRule, left_sums: np.ndarray, totals: np.ndarray) -> float:
    """Return the split's impurity decrease, up to an offset and a factor common to all splits of the node."""
    if rule.criterion == VARIANCE:
        right_weight_sum = totals[WEIGHT] - left_sums[WEIGHT]
        mean_difference = _compute_mean(rule, left_sums[HIGH], left_sums[LOW], left_sums[WEIGHT])
        mean_difference -= _compute_mean(
            rule, totals[HIGH] - left_sums[HIGH], totals[LOW] - left_sums[LOW], right_weight_sum
        )
        return np.float64(left_sums[WEIGHT]) * np.float64(right_weight_sum) * (mean_difference * mean_difference)
    left_weight = right_weight = 0
    left_purity = right_purity = 0.0
    for channel in range(np.uint64(rule.class_count)):
        left_class_weight = left_sums[channel]
        right_class_weight = totals[channel] - left_sums[channel]
        left_weight = left_weight + left_class_weight
        right_weight = right_weight + right_class_weight
        if rule.criterion == GINI:
            left_purity = left_purity + np.float64(left_class_weight) ** 2
            right_purity = right_purity + np.float64(right_class_weight) ** 2
        else:
            left_purity = left_purity + _compute_xlogx(left_class_weight)
            right_purity = right_purity + _compute_xlogx(right_class_weight)
    if rule.criterion == GINI:
        return left_purity / left_weight + right_purity / right_weight
    return (left_purity - _compute_xlogx(left_weight)) + (right_purity - _compute_xlogx(right_weight))


@exact_inline
def _move_bin(workspace: _SplitWorkspace, position: int, sign: int) -> int:
    """Add the bin at `position` to the left side (`sign` 1) or remove it (-1); return the change in row count."""
    start = np.uint64(workspace.bin_indices[np.uint64(position)] * workspace.rule.channel_count)
    for channel in range(np.uint64(workspace.rule.channel_count)):
        workspace.left_sums[channel] += sign * workspace.cells[start + channel]
    return sign * workspace.row_counts[np.uint64(position)]


@exact_inline
def _clear_left(workspace: _SplitWorkspace) -> None:
    for channel in range(workspace.rule.channel_count):
        workspace.left_sums[channel] = 0


@exact_inline
def _sweep_bins(
    workspace: _SplitWorkspace, order: np.ndarray, bin_count: int, initial_position: int, best_gain: float
) -> tuple[float, int]:
    """Move bins to the left side in `order`, after the bin at `initial_position` unless that is -1.

    Return the best gain and its position in `order`, or `best_gain` and -1 if no split exceeds `best_gain`.
    """
    _clear_left(workspace)
    left_row_count = _move_bin(workspace, initial_position, 1) if initial_position >= 0 else 0
    best_position = -1
    for position in range(bin_count):
        left_row_count += _move_bin(workspace, order[np.uint64(position)], 1)
        if workspace.row_count - left_row_count < workspace.rule.min_leaf:
            break
        gain = (
            _compute_gain(workspace.rule, workspace.left_sums, workspace.totals)
            if left_row_count >= workspace.rule.min_leaf
            else NO_SPLIT
        )
        if gain > best_gain:
            best_gain = gain
            best_position = position
    return best_gain, best_position


@exact_inline
def _is_left_heavier(workspace: _SplitWorkspace, weight: int) -> bool:
    return weight >= _sum_bin_weight(workspace.rule, workspace.totals, 0) - weight


@exact_inline
def _find_threshold_split(
    workspace: _SplitWorkspace,
    identity_order: np.ndarray,
    bin_count: int,
    bins: Bins,
    bin_offset: int,
    best_gain: float,
    split: np.ndarray,
) -> float:
    """Write a numeric feature's best split to `split` if it exceeds `best_gain`, and return the best gain."""
    feature = bins.feature[bin_offset + workspace.bin_indices[0]]
    missing_bin = bins.missing_bin[feature]
    value_bin_count = bin_count - (bin_offset + workspace.bin_indices[bin_count - 1] == missing_bin)
    for missing_left in range(1 + bin_count - value_bin_count):
        best_gain, best_position = _sweep_bins(
            workspace, identity_order, value_bin_count, value_bin_count if missing_left else -1, best_gain
        )
        if best_position < 0:
            continue
        weight = 0
        for position in range(best_position + 1):
            weight += _sum_bin_weight(workspace.rule, workspace.cells, workspace.bin_indices[position])
        goes_left = missing_left > 0 if value_bin_count < bin_count else _is_left_heavier(workspace, weight)
        # If empty bins separate the two sides, the threshold is the median of their edges.
        cut = (
            bin_offset + (workspace.bin_indices[best_position] + workspace.bin_indices[best_position + 1] - 1) // 2
            if best_position + 1 < value_bin_count
            else missing_bin - 1
        )
        split[FEATURE] = feature
        split[CUT] = cut
        split[SET_SIZE] = 0
        split[MISSING_LEFT] = goes_left
        split[EXTRA_LEFT_BIN] = missing_bin if goes_left else -1
    return best_gain


@exact_kernel
def _find_best_set(workspace: _SplitWorkspace, bin_count: int, best_gain: float) -> tuple[float, np.ndarray]:
    """Return the best gain and the mask of the bins on one side, which is all false if none exceeds `best_gain`.

    For two classes or a regression, the best set is a prefix of the levels sorted by mean label (Breiman et al. 1984).
    For more classes, a few levels are searched exhaustively, and many are sorted by their proportion of each of the
    heaviest classes in turn.
    """
    rule = workspace.rule
    is_member = np.zeros(bin_count, np.bool_)
    sort_keys = np.empty(bin_count)
    if rule.class_count > 2 and bin_count <= _MAX_EXHAUSTIVE_LEVELS:
        _clear_left(workspace)
        left_row_count = member_bits = 0
        for step in range(1, 1 << (bin_count - 1)):  # Gray code order: one level changes sides per step
            position = 0
            while not (step >> position) & 1:
                position += 1
            member_bits ^= 1 << position
            left_row_count += _move_bin(workspace, position, 1 if (member_bits >> position) & 1 else -1)
            is_allowed = min(left_row_count, workspace.row_count - left_row_count) >= rule.min_leaf
            gain = _compute_gain(rule, workspace.left_sums, workspace.totals) if is_allowed else NO_SPLIT
            if gain > best_gain:
                best_gain = gain
                for position in range(bin_count):
                    is_member[position] = (member_bits >> position) & 1
        return best_gain, is_member
    class_order = np.argsort(-workspace.totals[: max(rule.class_count, 1)].astype(np.float64), kind="mergesort")
    for channel in class_order[: _MAX_ORDERING_CLASSES if rule.class_count > 2 else 1]:
        if rule.class_count and not workspace.totals[channel]:
            break
        for position in range(bin_count):
            start = workspace.bin_indices[position] * rule.channel_count
            low = 0 if rule.class_count else workspace.cells[start + LOW]
            sort_keys[position] = _compute_mean(
                rule,
                workspace.cells[start + channel],
                low,
                _sum_bin_weight(rule, workspace.cells, workspace.bin_indices[position]),
            )
        order = np.argsort(sort_keys, kind="mergesort")
        best_gain, best_position = _sweep_bins(workspace, order, bin_count, -1, best_gain)
        if best_position >= 0:
            for order_index in range(bin_count):
                is_member[order[order_index]] = order_index <= best_position
    return best_gain, is_member


@exact_inline
def _estimate_null_gain(workspace: _SplitWorkspace) -> tuple[float, float]:
    """Return the gain of not splitting, and the expected extra gain per level of an uninformative feature."""
    rule = workspace.rule
    totals = workspace.totals
    weight = np.float64(_sum_bin_weight(workspace.rule, workspace.totals, 0))
    if rule.criterion == VARIANCE:
        variance = workspace.square_sum / weight - _compute_mean(rule, totals[HIGH], totals[LOW], weight) ** 2
        return 0.0, max(variance, 0.0) * weight**2 / workspace.row_count
    square_sum = xlogx_sum = max_class_weight = 0.0
    for channel in range(rule.class_count):
        square_sum = square_sum + np.float64(totals[channel]) ** 2
        xlogx_sum = xlogx_sum + _compute_xlogx(totals[channel])
        max_class_weight = max(max_class_weight, totals[channel])
    if rule.criterion == GINI:  # both arguments of min() bound the labels' variance in any one direction
        return square_sum / weight, min(weight - square_sum / weight, max_class_weight) / workspace.row_count
    return xlogx_sum - weight * math.log(weight), math.log(2) * weight / workspace.row_count


@exact_kernel
def _find_set_split(
    workspace: _SplitWorkspace,
    bin_count: int,
    bins: Bins,
    bin_offset: int,
    best_gain: float,
    split: np.ndarray,
    left_bins: np.ndarray,
) -> float:
    """Write a categorical split that exceeds `best_gain` to `split` and `left_bins`, and return the best gain.

    The set that goes left is the side without the missing values, or else the lighter side; all other levels go right.
    With many levels, some set always has a high gain by chance, and on an identifier it splits perfectly, so the gain
    attributable to chance is subtracted.
    """
    min_gain = best_gain
    gain_penalty = 0.0
    if bin_count > _MAX_UNPENALISED_LEVELS:
        unsplit_gain, gain_per_level = _estimate_null_gain(workspace)
        min_gain = max(best_gain, unsplit_gain)
        # The mean plus 3 standard deviations of a chi-squared variable with `bin_count` degrees of freedom.
        gain_penalty = (bin_count + 3 * math.sqrt(2 * bin_count)) * gain_per_level
    gain, is_member = _find_best_set(workspace, bin_count, min_gain)
    if gain - gain_penalty > min_gain:
        best_gain = gain - gain_penalty
        feature = bins.feature[bin_offset + workspace.bin_indices[0]]
        weight = 0
        member_count = 0
        for position in range(bin_count):
            weight += is_member[position] * _sum_bin_weight(
                workspace.rule, workspace.cells, workspace.bin_indices[position]
            )
        has_missing = bin_offset + workspace.bin_indices[bin_count - 1] == bins.missing_bin[feature]
        is_member_on_right = is_member[bin_count - 1] if has_missing else _is_left_heavier(workspace, weight)
        for position in range(bin_count):
            if is_member[position] != is_member_on_right:
                left_bins[member_count] = bin_offset + workspace.bin_indices[position]
                member_count += 1
        split[FEATURE] = feature
        split[SET_SIZE] = member_count
    return best_gain


@exact_inline
def _add_zero_bin(workspace: _SplitWorkspace, bin_count: int, zero_bin: int) -> int:
    """Fill a sparse feature's `zero_bin` with the node totals minus its other bins; return the new bin count.

    Return 0 if the other bins have fewer than `min_leaf` rows.
    """
    _clear_left(workspace)
    zero_row_count = workspace.row_count
    for position in range(bin_count):
        zero_row_count -= _move_bin(workspace, position, 1)
    if workspace.row_count - zero_row_count < workspace.rule.min_leaf:
        return 0
    if zero_row_count == 0:
        return bin_count
    for channel in range(workspace.rule.channel_count):
        workspace.cells[zero_bin * workspace.rule.channel_count + channel] = (
            workspace.totals[channel] - workspace.left_sums[channel]
        )
    position = bin_count
    while position and workspace.bin_indices[position - 1] > zero_bin:
        workspace.bin_indices[position] = workspace.bin_indices[position - 1]
        workspace.row_counts[position] = workspace.row_counts[position - 1]
        position -= 1
    workspace.bin_indices[position] = zero_bin
    workspace.row_counts[position] = zero_row_count
    return bin_count + 1


@exact_kernel
def find_best_split(
    cells: np.ndarray,
    used_bits: np.ndarray,
    window: np.ndarray,
    bins: Bins,
    rule: SplitRule,
    totals: np.ndarray,
    square_sum: int,
    identity_order: np.ndarray,
    best_gain: float,
    split: np.ndarray,
    left_bins: np.ndarray,
) -> float:
    """Search the features in `window`, and return the maximum of `best_gain` and their best split's gain.

    A split that exceeds `best_gain` is written to `split`, and its bin set to `left_bins`. `identity_order` holds the
    indices from 0 to the largest bin count of any feature. The bits of empty bins are cleared in `used_bits`.
    """
    bin_indices = np.empty_like(identity_order)
    row_counts = np.empty_like(identity_order)
    left_sums = np.empty_like(totals)
    workspace = _SplitWorkspace(
        rule, cells, totals, square_sum, count_bin_rows(rule, totals, 0), bin_indices, row_counts, left_sums
    )
    bin_offset = bins.feature_starts[window[0]]
    bin_index = find_next_used_bin(used_bits, 0)
    window_stop = bins.feature_starts[window[1]] - bin_offset
    while bin_index < window_stop:
        feature = bins.feature[bin_offset + bin_index]
        bin_count = 0
        feature_bin_stop = bins.feature_starts[feature + 1] - bin_offset
        zero_bin = bins.zero_bin[feature] - bin_offset
        while bin_index < feature_bin_stop:
            row_count = 0 if bin_index == zero_bin else count_bin_rows(rule, cells, bin_index)
            bin_indices[np.uint64(bin_count)] = bin_index
            row_counts[np.uint64(bin_count)] = row_count
            bin_count += row_count > 0
            if row_count == 0:
                used_bits[np.uint64(bin_index >> 6)] &= ~(np.uint64(1) << np.uint64(bin_index & 63))
            bin_index = find_next_used_bin(used_bits, bin_index + 1)
        if zero_bin >= 0:
            bin_count = _add_zero_bin(workspace, bin_count, zero_bin)
        if bin_count > 1 and bins.is_categorical[feature]:
            best_gain = _find_set_split(workspace, bin_count, bins, bin_offset, best_gain, split, left_bins)
        elif bin_count > 1:
            best_gain = _find_threshold_split(workspace, identity_order, bin_count, bins, bin_offset, best_gain, split)
        if zero_bin >= 0:
            for channel in range(rule.channel_count):
                cells[zero_bin * rule.channel_count + channel] = 0
    return best_gain
