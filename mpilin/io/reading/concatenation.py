"""Concatenation of row batches, possibly from different files, into one shard."""

from dataclasses import replace

import numpy as np

from mpilin.data.roles import get_role
from mpilin.data.shard import Features, Shard
from mpilin.errors import InputError
from mpilin.io.validation.missing_values import is_missing, mark_missing
from mpilin.linalg.reshape import slice_minor, stack_blocks, take_major, transpose_block
from mpilin.linalg.storage.blocks import Block, get_major_size, make_dense
from mpilin.parallel.communicator import Communicator


def _reorder_columns(block: Block, names: list[str], path: str, expected_names: list[str]) -> Block:
    index_by_name = {name: index for index, name in enumerate(names)}
    missing_names = [name for name in expected_names if name not in index_by_name]
    if missing_names or len(index_by_name) < len(names) or len(set(expected_names)) < len(expected_names):
        cause = (
            f"it lacks {', '.join(missing_names[:8])}"
            if missing_names
            else "some are repeated, so their order must be the same"
        )
        raise InputError(f"{path} has other feature names than the model or the first file: {cause}")
    order = np.array([index_by_name[name] for name in expected_names])
    if block.is_dense:
        return make_dense(block.values[:, order])
    return transpose_block(take_major(transpose_block(block), order))


def align_features(shard: Shard, path: str, features: Features) -> Block:
    """Release `shard.X` and return it with the columns of `features`, matched by name if both have names.

    A sparse block is padded or truncated to `features.count`, since its column count often only reflects the largest
    index that its file uses.
    """
    block = shard.release_matrix()
    if shard.features.names and features.names and shard.features.names != features.names:
        return _reorder_columns(block, shard.features.names, path, features.names)
    if shard.features.count == features.count:
        return block
    if block.is_dense or features.schema:
        raise InputError(f"{path} has {block.minor_size} features, where {features.count} are expected")
    if block.minor_size > features.count:
        return slice_minor(block, 0, features.count)
    return block._replace(minor_size=features.count)


def _classify_values(key: str, values: np.ndarray | None) -> str | None:
    if values is None:
        return None
    if get_role(key).value_type == "levels" and values.dtype.kind == "i":
        return "integers"  # integers can be cast to text, so they are compatible with both types
    return "text" if values.dtype.kind == "U" else "numbers"


def _get_target_schema(shard: Shard) -> tuple[int | None, list[str] | None] | None:
    if shard.targets is None:
        return None
    return shard.targets.minor_size if shard.targets.is_dense else None, shard.target_names


def check_compatible(first_path: str, first_shard: Shard, path: str, shard: Shard) -> None:
    """Raise `InputError` unless `shard` and `first_shard` have the same targets and compatible row vectors."""
    if _get_target_schema(first_shard) != _get_target_schema(shard):
        raise InputError(f"{first_path} and {path} must both hold the same targets in the same format, or both one y")
    first_vectors = first_shard.get_row_vectors()
    vectors = shard.get_row_vectors()
    for key in first_vectors | vectors:
        value_types = {_classify_values(key, first_vectors.get(key)), _classify_values(key, vectors.get(key))}
        if None in value_types or value_types == {"text", "numbers"}:
            name = key.partition("/")[2] or key
            raise InputError(f"{first_path} and {path} must both hold {name}, as numbers or as text, or both lack it")


def cast_vector(values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Return `values` as `dtype`, translating the missing-value markers."""
    if values.dtype.kind == dtype.kind:
        return values.astype(dtype, copy=False)
    return mark_missing(values.astype(dtype), is_missing(values))


def concatenate_shards(comm: Communicator, shards: list[Shard], features: Features) -> Shard:
    """Concatenate compatible `shards` into one with `features`, releasing their matrices. Collective.

    Each row vector gets the same dtype on all ranks, whichever files they read.
    """
    shard_vectors = [shard.get_row_vectors() for shard in shards]
    vectors = {}
    all_dtypes = comm.allgather(
        {key: {row_vectors[key].dtype for row_vectors in shard_vectors} for key in shard_vectors[0]}
    )
    for key in shard_vectors[0]:
        dtype = np.result_type(*set().union(*(rank_dtypes[key] for rank_dtypes in all_dtypes)))
        chunks = [cast_vector(row_vectors[key], dtype) for row_vectors in shard_vectors]
        vectors[key] = chunks[0] if len(chunks) == 1 else np.concatenate(chunks)
    nonempty_shards = [shard for shard in shards if get_major_size(shard.X)] or shards[:1]
    block = stack_blocks([shard.release_matrix() for shard in nonempty_shards])
    targets = [shard.targets for shard in nonempty_shards if shard.targets is not None]
    for shard in shards:
        shard.targets = None  # so that each is freed once it is copied
    combined_shard = replace(shards[0], X=block, features=features, targets=stack_blocks(targets) if targets else None)
    return combined_shard.with_row_vectors(vectors)
