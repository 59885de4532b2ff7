"""Entry points that scan a data set's files and read this rank's shard."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from mpilin.clock import CLOCK
from mpilin.data.shard import Features, Shard, take_rows
from mpilin.errors import InputError
from mpilin.io.reading.concatenation import align_features, check_compatible, concatenate_shards
from mpilin.io.reading.label_file import scatter_labels
from mpilin.io.reading.partition import PartitionedReader, ShardsByFile
from mpilin.io.reading.read_plan import DEFAULT_READ_PLAN, ReadPlan
from mpilin.io.reading.scan import DatasetMetadata
from mpilin.io.source import ReadOptions
from mpilin.io.tables.codebook import Codebook
from mpilin.io.tables.empty_columns import drop_empty_columns
from mpilin.io.tables.encoding import encode_table
from mpilin.io.tables.levels import warn_of_near_duplicate_roles
from mpilin.io.validation.usable_rows import convert_exposure_to_offset, finalize_shard
from mpilin.linalg.redistribute import to_common_storage
from mpilin.linalg.storage.streamed import get_storage_template
from mpilin.parallel.communicator import Communicator
from mpilin.parallel.memory import compute_available_bytes

if TYPE_CHECKING:
    from mpilin.io.reading.spill import Spool


def read_shard(
    comm: Communicator,
    paths: Sequence[str],
    read_options: ReadOptions,
    metadata: DatasetMetadata | None = None,
    plan: ReadPlan = DEFAULT_READ_PLAN,
) -> Shard:
    """Read this rank's shard of the data set formed by concatenating `paths`. Collective.

    The ranks read consecutive ranges of about equal cost. Tables are encoded, and missing values, exposures and the
    --labels file are handled as `read_options` specifies.

    Parameters
    ----------
    comm : Communicator
        The ranks that share the data set.
    paths : sequence of str
        Input files or directories, in row order. The same on all ranks.
    read_options : ReadOptions
        How to read the data, and what it must contain.
    metadata : DatasetMetadata, optional
        The result of `scan_dataset` for the same arguments. Without it, the files are opened here.
    plan : ReadPlan
        Whether to stream X or to read it by columns. Streaming requires `metadata` from `scan_dataset`.

    Returns
    -------
    Shard
        This rank's consecutive rows, with X of shape (local_row_count, feature_count). In a column shard, X instead has
        all rows of a range of columns. X has the same storage type on all ranks.

    Raises
    ------
    InputError
        On all ranks, if an input is invalid, has no rows or changes while it is read.
    """
    with CLOCK.time_phase("read"):
        metadata = metadata or DatasetMetadata(comm, paths, read_options)
        if metadata.genotypes:
            metadata.close()
            shard = metadata.genotypes.read(metadata.visibility)
            metadata.check_unchanged()
            return shard
        spool = None
        if plan.streaming:
            from mpilin.io.reading.spill import Spool

            spool = Spool(metadata, plan.streaming)
        elif read_options.reference_features:  # training data has already passed the plan's stricter memory check
            _check_available_memory(metadata)
        with metadata.detect_changes():
            shards_by_file = PartitionedReader(metadata, plan, spool).read()
            metadata.close()
            if read_options.options.exposure:
                _convert_exposures(comm, paths, shards_by_file, read_options)
            shard = _merge_shards(comm, paths, shards_by_file, read_options, spool)
            if shard.assign_row_numbers(comm).row_count == 0:
                raise InputError(f"{_format_paths(paths)}: there are no rows")
            if read_options.options.labels:
                scatter_labels(comm, shard, replace(read_options, change_detector=metadata.change_detector))
        metadata.check_unchanged()
        if not read_options.reference_features:
            warn_of_near_duplicate_roles(comm, shard)
            if metadata.is_table:
                drop_empty_columns(comm, shard)
        shard = (encode_table if metadata.is_table else finalize_shard)(comm, shard, read_options, _format_paths(paths))
        shard.X = spool.to_common_storage(shard.X) if spool else to_common_storage(comm, shard.release_matrix())
        return shard


def _format_paths(paths: Sequence[str]) -> str:
    return ", ".join(paths) if len(paths) <= 3 else f"{paths[0]} and {len(paths) - 1:,} more files"


def _check_available_memory(metadata: DatasetMetadata) -> None:
    """Raise `InputError` if the declared shapes exceed available memory; even a tiny file can declare a huge one."""
    required_bytes = sum(file.declared_bytes for file in metadata.files) / metadata.comm.size
    if required_bytes > (available_bytes := compute_available_bytes(metadata.comm)):
        raise InputError(
            f"{_format_paths(metadata.paths)}: the data needs {required_bytes / 1e9:,.0f} GB of memory per rank, "
            f"but {available_bytes / 1e9:,.1f} GB is available; use more nodes"
        )


def _convert_exposures(
    comm: Communicator, paths: Sequence[str], shards_by_file: ShardsByFile, read_options: ReadOptions
) -> None:
    row_offsets = Counter[int]()
    for rank_row_counts in comm.allgather(
        {
            file_index: sum(shard.local_row_count for shard in shards_by_file[file_index])
            for file_index in shards_by_file
        }
    )[: comm.rank]:
        row_offsets.update(rank_row_counts)
    with comm.synchronize_errors():
        for file_index in shards_by_file:
            for shard in shards_by_file[file_index]:
                convert_exposure_to_offset(shard, read_options, paths[file_index], row_offsets[file_index])
                row_offsets[file_index] += shard.local_row_count


def _find_widest_features(comm: Communicator, shards: list[Shard], has_multiple_files: bool) -> Features:
    local_features = max((shard.features for shard in shards), key=lambda features: features.count)
    feature_counts = comm.allgather(local_features.count)
    return (
        comm.broadcast_object(local_features, int(np.argmax(feature_counts)))
        if has_multiple_files
        else replace(local_features, count=max(feature_counts))
    )


def _make_empty_shard(shard: Shard) -> Shard:
    empty_shard = take_rows(shard, np.arange(0))
    return replace(empty_shard, X=get_storage_template(empty_shard.X))


def _merge_codebooks(comm: Communicator, shards: list[Shard]) -> Features:
    codebook = Codebook(shards[0].features)
    with comm.synchronize_errors():
        for shard in shards:
            shard.X = codebook.remap_batch(shard)
    return codebook.build_features()


def _merge_shards(
    comm: Communicator,
    paths: Sequence[str],
    shards_by_file: ShardsByFile,
    read_options: ReadOptions,
    spool: "Spool | None",
) -> Shard:
    """Concatenate this rank's batches, emptying `shards_by_file`. A table's X is not yet encoded. Collective."""
    path_shard_pairs = [
        (paths[file_index], shard) for file_index in list(shards_by_file) for shard in shards_by_file.pop(file_index)
    ]
    if len(paths) > 1:  # broadcast the first file's schema, for the ranks that have none of its rows
        path_shard_pairs.insert(
            0, (paths[0], comm.broadcast_object(_make_empty_shard(path_shard_pairs[0][1]) if comm.rank == 0 else None))
        )
    first_shard = path_shard_pairs[0][1]
    with comm.synchronize_errors():
        for path, shard in path_shard_pairs:
            check_compatible(paths[0], first_shard, path, shard)
    shards = [shard for _, shard in path_shard_pairs]
    if not first_shard.features.schema:
        features = read_options.reference_features or _find_widest_features(comm, shards, len(paths) > 1)
        with comm.synchronize_errors():
            for path, shard in path_shard_pairs:
                shard.X = (spool.align_features if spool else align_features)(shard, path, features)
    else:
        features = spool.build_table_features(first_shard.features) if spool else _merge_codebooks(comm, shards)
    return spool.concatenate_shards(shards, features) if spool else concatenate_shards(comm, shards, features)
