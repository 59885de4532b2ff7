"""Handling of rows with missing values, and conversion of exposures to offsets."""

import numpy as np

from mpilin.data.roles import get_role
from mpilin.data.shard import Shard, take_rows
from mpilin.errors import InputError
from mpilin.io.reading.targets import assemble_targets
from mpilin.io.source import ReadOptions
from mpilin.io.validation.feature_attributes import fill_feature_attributes
from mpilin.io.validation.missing_values import fill_with_zero, is_missing
from mpilin.linalg.storage.blocks import Block, get_major_size, get_values
from mpilin.linalg.storage.streamed import iterate_chunks
from mpilin.logger import log
from mpilin.parallel.communicator import Communicator

_MIN_EXPOSURE = np.finfo(np.float64).tiny  # gives a mean of about 0 with a finite offset


def _find_nan_rows(block: Block) -> np.ndarray:
    """Return the mask of the rows of `block` that contain NaN."""
    if block.is_dense:
        return np.isnan(block.values).any(axis=1)
    has_nan = np.zeros(get_major_size(block), bool)
    if (values := get_values(block)) is not None:
        has_nan[np.searchsorted(block.starts, np.flatnonzero(np.isnan(values)), "right") - 1] = True
    return has_nan


def allows_missing_values(read_options: ReadOptions, key: str) -> bool:
    """Return whether the vector of the role `key` may have missing values in rows of non-zero weight."""
    role = get_role(key)
    if role.is_scoring_only:
        return read_options.allows_missing_labels
    return role.allows_missing or read_options.keeps_missing or read_options.drops_missing


def _get_required_vectors(shard: Shard) -> dict[str, np.ndarray]:
    return {key: values for key, values in shard.get_row_vectors().items() if not get_role(key).allows_missing}


def _drop_incomplete_rows(comm: Communicator, shard: Shard, source_name: str) -> Shard:
    missing_masks = map(is_missing, _get_required_vectors(shard).values())
    has_nan = np.concatenate([_find_nan_rows(block) for _, block in iterate_chunks(shard.X)])
    is_incomplete = np.logical_or.reduce([has_nan, *missing_masks])
    original_row_count = shard.row_count
    if is_incomplete.any():
        shard = take_rows(shard, np.flatnonzero(~is_incomplete))
    if shard.assign_row_numbers(comm).row_count == 0:
        raise InputError(f"{source_name}: every row has a missing value")
    log.info(
        f"dropped {original_row_count - shard.row_count:,} of {original_row_count:,} rows, which have a missing value"
    )
    return shard


def _mask_unlabelled_rows(comm: Communicator, shard: Shard) -> None:
    """Give rows without a label weight 0, or remove the labels if no row has one. Collective."""
    missing_masks = [
        is_missing(values) for key, values in shard.get_row_vectors().items() if get_role(key).is_scoring_only
    ]
    is_unlabelled = np.logical_or.reduce(missing_masks)
    unlabelled_count = int(comm.allreduce_sum(is_unlabelled.sum()))
    if unlabelled_count == shard.row_count:
        log.warning(f"{unlabelled_count:,} of {shard.row_count:,} rows have no label")
        shard.y = shard.event = None
    elif unlabelled_count:
        log.warning(f"{unlabelled_count:,} of {shard.row_count:,} rows have no label, and are not scored")
        shard.weight = np.where(is_unlabelled, 0, shard.get_weights())


def handle_missing_values(comm: Communicator, shard: Shard, read_options: ReadOptions, source_name: str) -> Shard:
    """Return `shard` with incomplete rows dropped, or their missing role values set to 0. Collective.

    Targets keep their missing values. The readers have already rejected those that `read_options` does not allow.
    """
    if read_options.drops_missing:
        return _drop_incomplete_rows(comm, shard, source_name)
    if read_options.keeps_all_rows and shard.y is not None:
        _mask_unlabelled_rows(comm, shard)
    if shard.weight is None:  # any remaining missing value is in a row of weight 0
        return shard
    return shard.with_row_vectors(
        {key: fill_with_zero(values, is_missing(values)) for key, values in _get_required_vectors(shard).items()}
    )


def add_targets_and_attributes(comm: Communicator, shard: Shard, read_options: ReadOptions, source_name: str) -> Shard:
    """Return `shard`, whose rows and features are final, with its targets and feature attributes set. Collective."""
    assemble_targets(comm, shard, read_options, source_name)
    if not read_options.reference_features:
        fill_feature_attributes(shard, read_options.options)
    return shard


def finalize_shard(comm: Communicator, shard: Shard, read_options: ReadOptions, source_name: str) -> Shard:
    """Handle missing values, targets and feature attributes of a matrix, as `encode_table` does for a table.

    Collective.
    """
    return add_targets_and_attributes(
        comm, handle_missing_values(comm, shard, read_options, source_name), read_options, source_name
    )


def convert_exposure_to_offset(shard: Shard, read_options: ReadOptions, path: str, first_row: int) -> None:
    """Replace the exposures in `shard.offset` by their logarithms, keeping NaN for missing ones.

    Raises `InputError` for a non-positive exposure in a row of non-zero weight. `first_row` is the shard's row index in
    the file `path`.
    """
    assert shard.offset is not None
    exposure = shard.offset
    has_zero_weight = shard.get_weights() == 0
    if (is_invalid := (exposure <= 0) & ~has_zero_weight).any():
        row_index = int(np.argmax(is_invalid))
        index_base = 1 if shard.features.schema else 0
        raise InputError(
            f"{path}: row {first_row + row_index + index_base} (counting from {index_base}), "
            f"{read_options.options.exposure} is {exposure[row_index]:g}, but an exposure must be positive; "
            "leave the row out, or give it the weight 0"
        )
    shard.offset = np.log(np.maximum(exposure, _MIN_EXPOSURE))
