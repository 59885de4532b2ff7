"""Validation of multi-target labels and options, and distribution of the labels to the groups that fit them."""

from dataclasses import replace
from itertools import pairwise

import numpy as np

from mpilin import registry
from mpilin.data.labels import Labels, format_list, parse_numeric_labels
from mpilin.data.shard import Shard
from mpilin.errors import InputError
from mpilin.fit.scheduling.groups import RankGroups
from mpilin.fit.weights import resolve_weight_type
from mpilin.linalg.redistribute import exchange_block
from mpilin.linalg.reshape import compute_starts, stack_blocks, take_minor, to_dense_array, transpose_block
from mpilin.linalg.storage.blocks import get_major_size, make_dense
from mpilin.metrics.multitarget import TargetColumns
from mpilin.options import rules
from mpilin.options.declare import format_flag
from mpilin.options.training import Options
from mpilin.parallel.communicator import Communicator
from mpilin.problem.family import Family

_SINGLE_TARGET_OPTIONS = ("classes", "absorb", "all_steps")
_TILE_ENTRIES = 1 << 20  # labels validated per tile


def check_options(options: Options) -> None:
    """Raise `InputError` if `options` are incompatible with a multi-target fit."""

    def make_error(feature_description: str, advice: str = "fit them one at a time") -> InputError:
        return InputError(f"{feature_description} does not combine with many targets; {advice}")

    family = None if options.model in registry.TREES else registry.get_family(options.model)
    if family is None or family.is_ordinal or family.is_survival:
        raise make_error(f"--model {options.model}")
    for name in options.list_non_default_options():
        if name in _SINGLE_TARGET_OPTIONS:
            raise make_error(format_flag(name))
    for name in family.list_estimated_parameters(vars(options)):
        raise make_error(f"estimating {options.model}'s {name}", f"give {format_flag(name)}")
    if rules.uses_homotopy(options):
        raise make_error(f"--solver {options.solver}", "omit --solver")
    if options.split == "columns":
        raise make_error("--split columns", "the work is split by targets, then by rows")
    if options.has_path and not options.has_held_out:
        raise make_error(
            "storing a full regularisation path", "add --cv or --validation to select a penalty, or give --l1 or --l2"
        )


def make_placeholder_labels(
    comm: Communicator, shard: Shard, options: Options, resolves_weight_type: bool = False
) -> Labels:
    """Return constant `Labels` with the row weights and label type that all targets share. Collective."""
    check_options(options)
    if not comm.allreduce_sum(shard.get_weights().sum()):
        raise InputError("every row's weight is zero")
    if rules.is_classifier(options.model):
        labels = Labels(np.zeros(shard.local_row_count, np.int64), shard.get_weights(), np.arange(2))
    else:
        labels = Labels(np.ones(shard.local_row_count), shard.get_weights(), None)
    return resolve_weight_type(comm, shard, labels, options) if resolves_weight_type else labels


def partition_targets(target_count: int, rank_count: int) -> list[range]:
    """Return each rank's range of targets.

    The remainder goes to the first ranks, so that a small number of targets is spread over different groups.
    """
    lengths = target_count // rank_count + (np.arange(rank_count) < target_count % rank_count)
    return [range(start, stop) for start, stop in pairwise(compute_starts(lengths).tolist())]


def _split_row_tiles(shard: Shard) -> list[np.ndarray]:
    assert shard.targets is not None
    rows = np.flatnonzero(shard.get_weights())
    return np.array_split(rows, 1 + len(rows) * shard.targets.minor_size // _TILE_ENTRIES)


def _compute_min_max(comm: Communicator, shard: Shard) -> np.ndarray:
    """Return 2 x targets: each target's minimum and maximum, or infinities if it has no values. Collective."""
    block = shard.targets
    assert block is not None
    if not block.is_dense:
        return np.outer([0.0, 1.0], np.ones(block.minor_size))
    minima = np.full((2, block.minor_size), np.inf)
    for rows in _split_row_tiles(shard):
        tile = block.values[rows]
        minima = np.fmin(minima, [np.fmin.reduce(tile, initial=np.inf), -np.fmax.reduce(tile, initial=-np.inf)])
    return comm.allreduce_min_inplace(minima) * [[1], [-1]]


def find_target_classes(comm: Communicator, shard: Shard, family: Family, options: Options) -> np.ndarray | None:
    """Return targets x 2 class values for a classifier, and None for a regression. Collective.

    Raises `InputError` for labels outside the domain of the loss.
    """
    block = shard.targets
    names = shard.target_names

    def format_target(target: int) -> str:
        return f"the target {names[target]}" if names else f"target {target} (counting from 0)"

    if not family.is_classifier and family.min_label == -np.inf:
        return None
    low, high = _compute_min_max(comm, shard)
    if not family.is_classifier:
        for target_index in np.flatnonzero(
            low <= family.min_label if family.is_min_exclusive else low < family.min_label
        )[:1]:
            requirement = f"{'above' if family.is_min_exclusive else 'of at least'} {family.min_label:g}"
            raise InputError(
                f"{format_target(target_index)} has the value {low[target_index]:g}, "
                f"but {options.model} needs values {requirement}"
            )
        return None
    if block is not None and block.is_dense:
        has_third_value = np.zeros(block.minor_size, np.int64)
        for rows in _split_row_tiles(shard):
            has_third_value |= ((block.values[rows] > low) & (block.values[rows] < high)).any(axis=0)
        for target_index in np.flatnonzero(comm.allreduce_max_inplace(has_third_value))[:1]:
            raise InputError(
                f"{format_target(target_index)} has more than two values, from {low[target_index]:g} to "
                f"{high[target_index]:g}, but a multi-target classifier needs binary targets. "
                "Fit it separately or, for continuous values, give --model least-squares"
            )
    classes = np.column_stack([low, high])
    classes[low > high] = 0
    return classes


def _parse_class_weights(class_weights: tuple[str, ...], classes: np.ndarray) -> np.ndarray:
    """Return the targets x 2 weight factors that the `CLASS=X` strings in `class_weights` assign to `classes`."""
    factors = np.ones(classes.shape)
    for pair in class_weights:
        label, factor = parse_numeric_labels(np.array(pair.rpartition("=")[::2]))
        if not (factor > 0 and (classes == label).any()):
            class_list = format_list([f"{class_value:g}" for class_value in np.unique(classes)])
            raise InputError(
                f"--class-weight takes balanced, or CLASS=X with X > 0 and CLASS among {class_list}; not {pair!r}"
            )
        factors[classes == label] = factor
    return factors


def allgather_labels(comm: Communicator, shard: Shard) -> Shard:
    """Return a copy of `shard` with the targets, weights and groups of all ranks. Collective."""
    assert shard.targets is not None
    global_vectors = {
        key: comm.allgatherv(values) for key, values in shard.get_row_vectors().items() if key in ("weight", "groups")
    }
    return replace(shard, targets=make_dense(comm.allgatherv(shard.targets.values))).with_row_vectors(global_vectors)


class GroupTargets:
    """The targets assigned to a group's ranks, on the rows of this rank's pool.

    The constructor is collective on all ranks.
    """

    def __init__(
        self, groups: RankGroups, shard: Shard, ranges: list[range], classes: np.ndarray | None, options: Options
    ) -> None:
        block = shard.targets
        pool_comm = groups.pool_comm
        self._comm = groups.comm
        self._classes = classes
        assert block is not None
        weight = np.ones(get_major_size(block)) if shard.weight is None else shard.weight
        ids_by_group = [
            np.concatenate(
                [
                    np.arange(target_range.start, target_range.stop)
                    for target_range in ranges[group_index :: pool_comm.size]
                ]
            )
            for group_index in range(pool_comm.size)
        ]
        self.ids = ids_by_group[pool_comm.rank]
        self.weight = groups.allgather_rows(weight)
        if pool_comm.size > 1:
            received_blocks = {
                source: exchange_block(
                    pool_comm, take_minor(block, ids_by_group[destination]), destination, source, len(self.ids)
                )
                for destination, source in pool_comm.iterate_peer_pairs()
            }
            block = stack_blocks([received_blocks.pop(source) for source in range(pool_comm.size)])
        self._block = block if block.is_dense else transpose_block(block)
        self._fill_value = max(registry.get_family(options.model).min_label + 1, 0)  # a label in the domain of the loss
        self._is_balanced = options.class_weight == ("balanced",)
        self._class_factors = None
        if options.class_weight and not self._is_balanced and classes is not None:
            self._class_factors = _parse_class_weights(options.class_weight, classes)

    def get_values(self, target_indices: np.ndarray) -> np.ndarray:
        """Return the raw labels of the targets at `target_indices`, as rows x targets."""
        if not self._block.is_dense:
            return np.ascontiguousarray(to_dense_array(self._block, target_indices).T)
        is_contiguous = target_indices[-1] - target_indices[0] + 1 == len(target_indices)
        return self._block.values[
            :, slice(target_indices[0], target_indices[-1] + 1) if is_contiguous else target_indices
        ]

    def find_complete_targets(self, target_indices: np.ndarray) -> np.ndarray:
        """Return a mask of the `target_indices` that are not constant and have no missing value.

        Collective in the group.
        """
        values = (
            self.get_values(target_indices) if self.weight.all() else self.get_values(target_indices)[self.weight > 0]
        )
        extremes = np.array([values.max(axis=0, initial=-np.inf), -values.min(axis=0, initial=np.inf)], np.float64)
        high, negated_low, has_missing = self._comm.allreduce_max_inplace(
            np.vstack([np.nan_to_num(extremes), np.isnan(extremes[0])])
        )
        return (high > -negated_low) & (has_missing == 0)

    def build_columns(self, target_indices: np.ndarray) -> TargetColumns:
        """Return the encoded labels and row weights of the targets at `target_indices`. Collective in the group."""
        values = self.get_values(target_indices).astype(np.float64, order="C")
        weight = np.broadcast_to(self.weight[:, None], values.shape)
        if self._classes is None:
            if (is_missing := np.isnan(values)).any() or not self.weight.all():
                weight = np.where(is_missing, 0, weight)
                values[weight == 0] = self._fill_value
            return TargetColumns(values, weight)
        low, high = self._classes[self.ids[target_indices]].T
        weight = np.where((values == low) | (values == high), weight, 0)
        is_second_class = (values == high) & ((low < high) | (high > 0))
        factors = None if self._class_factors is None else self._class_factors[self.ids[target_indices]].T
        if self._is_balanced:
            class_totals = self._comm.allreduce_sum_inplace(
                np.array([(weight * ~is_second_class).sum(axis=0), (weight * is_second_class).sum(axis=0)])
            )
            factors = np.where(class_totals.all(axis=0), class_totals.mean(axis=0) / class_totals, 1)
        return TargetColumns(
            is_second_class * 1.0,
            weight if factors is None else weight * np.where(is_second_class, factors[1], factors[0]),
        )
