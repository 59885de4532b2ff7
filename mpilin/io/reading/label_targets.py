"""Multiple targets from the --labels file, passed between ranks as shards without features."""

import numpy as np

from mpilin.data.shard import Features, Shard, take_rows
from mpilin.errors import InputError
from mpilin.io.reading.concatenation import concatenate_shards
from mpilin.io.validation.missing_values import mark_missing
from mpilin.linalg.storage.blocks import make_dense
from mpilin.parallel.communicator import Communicator


def concatenate_targets(shards: list[Shard]) -> Shard:
    """Return one shard with no features that holds the targets of all `shards`."""
    target_shards = [
        Shard(
            make_dense(np.zeros((shard.local_row_count, 0))),
            Features(0),
            targets=shard.targets,
            target_names=shard.target_names,
            target_columns=shard.target_columns,
        )
        for shard in shards
    ]
    return concatenate_shards(Communicator(), target_shards, Features(0))


def take_targets(target_shard: Shard, row_indices: np.ndarray, missing_mask: np.ndarray, path: str) -> Shard:
    """Return the rows `row_indices` of `target_shard`, with every target missing where `missing_mask` is True."""
    selected_shard = take_rows(target_shard, row_indices)
    if selected_shard.targets is not None and selected_shard.targets.is_dense:
        selected_shard.targets.values[missing_mask] = np.nan
    elif selected_shard.targets is not None and missing_mask.any():
        raise InputError(
            f"{path} lacks {missing_mask.sum():,} of the data's rows, and sparse targets cannot be missing"
        )
    return selected_shard.with_row_vectors(
        {key: mark_missing(values, missing_mask) for key, values in selected_shard.get_row_vectors().items()}
    )


def attach_targets(shard: Shard, target_shard: Shard) -> None:
    """Assign the target block, names and columns of `target_shard` to `shard`, without copying."""
    shard.targets = target_shard.targets
    shard.target_names = target_shard.target_names
    shard.target_columns = target_shard.target_columns
