"""Multiple targets as one block: floating-point `Dense` with NaN where missing, or `Ones` for label sets."""

from dataclasses import replace

import numpy as np

from mpilin.data.column_values import is_boolean_literal
from mpilin.data.labels import (
    AMBIGUOUS_LABELS,
    encode_labels_leniently,
    find_unique_labels,
    format_list,
    parse_numeric_labels,
    sort_levels_naturally,
)
from mpilin.data.shard import Shard, TargetMetadata
from mpilin.errors import InputError
from mpilin.io.source import ReadOptions
from mpilin.io.validation import array_checks
from mpilin.io.validation.missing_values import is_missing
from mpilin.linalg.redistribute import to_common_storage
from mpilin.linalg.reshape import compute_starts, slice_minor
from mpilin.linalg.storage.blocks import Block, Ones, get_major_size, make_dense
from mpilin.logger import log
from mpilin.parallel.communicator import Communicator

MAX_TARGETS = 10_000_000
_MAX_LISTED_VALUES = 4  # in the error for a target with more than two classes


def check_target_count(target_count: int, name: str) -> None:
    """Raise `InputError` unless `target_count` is between 1 and `MAX_TARGETS`."""
    if not 0 < target_count <= MAX_TARGETS:
        raise InputError(
            f"{name} has {target_count:,} targets; it needs at least one, and the limit is {MAX_TARGETS:,}"
        )


def as_targets(block: Block, locator: array_checks.EntryLocator) -> Block:
    """Convert `block`, validated as X is, to floating-point `Dense`, or to `Ones` if it is sparse with 0/1 values."""
    if block.is_dense:
        return make_dense(block.values.astype(np.promote_types(block.values.dtype, np.float32), copy=False))
    if block.is_ones:
        return block
    is_one = block.values == 1
    for entry_index in np.flatnonzero(~is_one & (block.values != 0))[:1]:
        location = locator(
            int(np.searchsorted(block.starts, entry_index, "right")) - 1, int(block.indices[entry_index])
        )
        raise InputError(
            f"{location} is {block.values[entry_index]:g}, but sparse targets are 0 or 1; store others densely"
        )
    return Ones(compute_starts(is_one)[block.starts], block.indices[is_one], block.minor_size)


def _sample_distinct_values(column: np.ndarray, has_weight: np.ndarray) -> list[str]:
    """Return up to `_MAX_LISTED_VALUES` distinct values of `column`, non-numeric ones first."""
    distinct_values = find_unique_labels(column[has_weight & ~is_missing(column)])
    return distinct_values[np.argsort(~np.isnan(parse_numeric_labels(distinct_values)), kind="stable")][
        :_MAX_LISTED_VALUES
    ].tolist()


def _infer_target_classes(comm: Communicator, shard: Shard, source_name: str) -> dict[str, list[str]]:
    """Return the classes, at most two, of each non-numeric text target, by name. Collective."""
    has_weight = shard.get_weights() > 0
    columns = shard.target_columns
    local_values = {
        name: _sample_distinct_values(column, has_weight)
        for name, column in columns.items()
        if column.dtype.kind == "U"
    }
    all_values = comm.allgather(local_values)
    classes = {}
    for name in local_values:
        values = sort_levels_naturally({value for rank_values in all_values for value in rank_values[name]})
        if not any(map(is_boolean_literal, values)) and not np.isnan(parse_numeric_labels(np.array(values, str))).any():
            continue
        if len(values) > 2 or AMBIGUOUS_LABELS.intersection(values):
            raise InputError(
                f"{source_name}: the target {name} holds {format_list(values, _MAX_LISTED_VALUES)}, "
                "but with multiple targets each must be numeric or have two classes. "
                "Fit it separately or, if one of these marks a missing value, pass it to --na"
            )
        classes[name] = values
    if classes:
        log.info(
            f"targets' classes: {format_list([f'{name} ({format_list(values)})' for name, values in classes.items()])}"
        )
    return classes


def _encode_column(column: np.ndarray, classes: list[str] | None) -> np.ndarray:
    """Return `column` as numbers or indices into `classes`, with NaN for missing and unrecognised values."""
    if classes:
        codes = encode_labels_leniently(column, np.array(classes))
        return np.where(codes < 0, np.nan, codes)
    return parse_numeric_labels(column) if column.dtype.kind == "U" else np.where(is_missing(column), np.nan, column)


def _match_target_indices(
    names: list[str] | None, target_count: int, reference_targets: TargetMetadata, source_name: str
) -> list[int]:
    """Return the index in `reference_targets` of each new target: by name if all `names` match, else by position."""
    index_by_name = {name.casefold(): target_index for target_index, name in enumerate(reference_targets.names or ())}
    target_indices = [index_by_name.get(name.casefold()) for name in names or ()]
    if target_indices and None not in target_indices and len(index_by_name) == reference_targets.size:
        return [target_index for target_index in target_indices if target_index is not None]
    if target_count != reference_targets.size or any(
        target_index not in (None, position) for position, target_index in enumerate(target_indices)
    ):
        raise InputError(
            f"{source_name} has {target_count:,} targets ({format_list(names or ['not named'])}), "
            f"but the training data has {reference_targets.size:,} "
            f"({format_list(reference_targets.names or ['not named'])})"
        )
    return list(range(target_count))


def _build_target_block(comm: Communicator, shard: Shard, targets: TargetMetadata, source_name: str) -> Block:
    """Return `shard.target_columns` as a dense block; a target that the shard lacks is all NaN. Collective."""
    columns = shard.target_columns
    has_weight = shard.get_weights() > 0
    values = np.full((shard.local_row_count, targets.size), np.nan)
    local_unseen_count = 0
    for target_index, column in zip(
        _match_target_indices([*columns], len(columns), targets, source_name), columns.values(), strict=True
    ):
        values[:, target_index] = _encode_column(
            column, targets.classes.get(targets.names[target_index]) if targets.names else None
        )
        local_unseen_count += int(np.sum(np.isnan(values[:, target_index]) & ~is_missing(column) & has_weight))
    if unseen_count := int(comm.allreduce_sum(local_unseen_count)):
        log.warning(
            f"{source_name}: {unseen_count:,} target values are unknown classes or non-numeric text, and are not scored"
        )
    return make_dense(values)


def _align_target_block(block: Block, names: list[str] | None, targets: TargetMetadata, source_name: str) -> Block:
    """Return `block` with its columns in the order of `targets`.

    Unnamed label sets are padded or truncated, since their column count often only reflects the largest label present.
    """
    if block.is_ones and not (names and targets.names):
        return (
            slice_minor(block, 0, targets.size)
            if block.minor_size > targets.size
            else block._replace(minor_size=targets.size)
        )
    target_indices = _match_target_indices(names, block.minor_size, targets, source_name)
    if target_indices == list(range(targets.size)):
        return block
    if not block.is_dense:
        raise InputError(f"{source_name} must have the training data's targets, in the same order")
    values = np.full((get_major_size(block), targets.size), np.nan, block.values.dtype)
    values[:, target_indices] = block.values
    return make_dense(values)


def assemble_targets(comm: Communicator, shard: Shard, read_options: ReadOptions, source_name: str) -> None:
    """Assemble multiple targets in `shard.targets`, ordered and encoded as in the training data. Collective."""
    targets = read_options.reference_features.targets if read_options.reference_features else None
    if shard.targets is None and not shard.target_columns:
        if targets and shard.y is not None:
            raise InputError(f"{source_name} has one label per row, but the training data has {targets.size:,} targets")
        return
    if read_options.reference_features and not targets and not read_options.keeps_all_rows:
        raise InputError(f"{source_name} has multiple targets, but the training data has one label per row")
    if shard.targets is None:
        names = list(shard.target_columns)
        targets = targets or TargetMetadata(len(names), names, _infer_target_classes(comm, shard, source_name))
        block = _build_target_block(comm, shard, targets, source_name)
    else:
        targets = targets or TargetMetadata(int(comm.allreduce_max(shard.targets.minor_size)), shard.target_names, {})
        block = to_common_storage(comm, _align_target_block(shard.targets, shard.target_names, targets, source_name))
    shard.targets = block
    shard.target_names = targets.names
    shard.target_columns = {}
    if not read_options.reference_features:
        shard.features = replace(shard.features, targets=targets)
