"""Removal of feature columns that have no value in any training row."""

from dataclasses import replace

import numpy as np

from mpilin.data.labels import format_list
from mpilin.data.shard import Shard
from mpilin.io.tables.codebook import get_dense_values
from mpilin.linalg.storage.blocks import make_dense
from mpilin.linalg.storage.streamed import iterate_chunks, rewrite_chunks
from mpilin.logger import log
from mpilin.parallel.communicator import Communicator


def _find_empty_columns(comm: Communicator, shard: Shard) -> np.ndarray:
    candidates = np.arange(shard.features.count)
    for _, block in iterate_chunks(shard.X):
        values = get_dense_values(block)
        for rows in (values[:1], values[:1000], values):  # the first rows eliminate nearly every column
            candidates = candidates[np.isnan(rows[:, candidates]).all(axis=0)]
        if not len(candidates):
            break
    is_empty = np.zeros(shard.features.count, np.int32)
    is_empty[candidates] = 1
    return comm.allreduce_min_inplace(is_empty).astype(bool)


def drop_empty_columns(comm: Communicator, shard: Shard) -> None:
    """Remove the empty columns from a table's X and schema, unless all are empty. Collective."""
    features = shard.features
    assert features.schema is not None
    is_empty = _find_empty_columns(comm, shard)
    if is_empty.all() or not is_empty.any():
        return
    empty_names = [features.get_name(index) for index in np.flatnonzero(is_empty).tolist()]
    log.info(f"dropped columns that have no value in any row: {format_list(empty_names, 20)}")
    indices = np.flatnonzero(~is_empty).tolist()
    shard.X = rewrite_chunks(comm, shard.X, lambda _, block: make_dense(get_dense_values(block).take(indices, axis=1)))
    names = [features.get_name(index) for index in indices]
    levels = {
        new_index: features.levels[old_index]
        for new_index, old_index in enumerate(indices)
        if old_index in features.levels
    }
    schema = features.schema | {"columns": names, "columns_with_empty": features.schema["columns"]}
    shard.features = replace(features, count=len(names), names=names, levels=levels, schema=schema)
