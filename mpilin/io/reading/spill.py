"""Reading of a data set for streaming: each batch of X stays in its input file or is written to scratch space."""

import os
import shutil
from collections import Counter
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import numpy as np

from mpilin.data.shard import Features, Shard
from mpilin.errors import InputError
from mpilin.io.reading.concatenation import align_features, concatenate_shards
from mpilin.io.reading.scan import DatasetMetadata
from mpilin.io.source import Source
from mpilin.io.tables.codebook import Codebook
from mpilin.linalg.reshape import take_major
from mpilin.linalg.storage.blocks import Block, get_major_size, make_dense
from mpilin.linalg.storage.scratch import ScratchFile
from mpilin.linalg.storage.streamed import (
    NO_ROWS,
    StreamChunk,
    StreamContext,
    StreamedBlock,
    as_streamed,
    to_uniform_storage,
)
from mpilin.parallel.memory import format_bytes

_MEMORY_FILE_SYSTEMS = ("tmpfs", "ramfs")
_TABLE_COPIES = 2  # copies on disk at once while a table is encoded


def _detect_file_system(directory: str) -> str:
    device = os.stat(directory).st_dev
    mounts = (line.split() for line in Path("/proc/self/mountinfo").read_text().splitlines())
    device_id = f"{os.major(device)}:{os.minor(device)}"
    return next((fields[fields.index("-") + 1] for fields in mounts if fields[2] == device_id), "")


def estimate_scratch_bytes(metadata: DatasetMetadata) -> float:
    """Return the scratch bytes that all ranks together need to stream the data. Requires `metadata.statistics`."""
    statistics = metadata.statistics
    sizes = [file.size for file in metadata.files]
    copied_fraction = sum(file.size for file in metadata.files if not file.can_be_reopened) / max(sum(sizes), 1)
    return copied_fraction * statistics.nbytes * (_TABLE_COPIES if metadata.is_table else 1)


class Spool:
    """The handler of one rank's batches while a streamed data set is read, which keeps their X on disk."""

    def __init__(self, metadata: DatasetMetadata, streaming: StreamContext) -> None:
        """Raise `InputError` if scratch space is needed but is missing, memory-backed or too small. Collective."""
        self._metadata = metadata
        self._comm = metadata.comm
        self._streaming = streaming
        self._codebook: Codebook | None = None
        if required_bytes := estimate_scratch_bytes(metadata):
            self._check_scratch_space(required_bytes / self._comm.size)

    def _check_scratch_space(self, bytes_per_rank: float) -> None:
        comm = self._comm
        directory = self._streaming.scratch_directory
        hint = "specify a directory on disk with --scratch DIR"
        with comm.synchronize_errors():
            if not os.path.isdir(directory):
                raise InputError(f"the scratch directory {directory} does not exist; {hint}")
            if (file_system := _detect_file_system(directory)) in _MEMORY_FILE_SYSTEMS:
                raise InputError(
                    f"the data must be streamed from scratch space, "
                    f"but {directory} is memory-backed ({file_system}); {hint}"
                )
        disk = comm.placements[comm.rank].host, os.stat(directory).st_dev
        required_bytes = bytes_per_rank * Counter(comm.allgather(disk))[disk]
        free_bytes = shutil.disk_usage(directory).free
        with comm.synchronize_errors():
            if required_bytes > free_bytes:
                raise InputError(
                    f"streaming needs about {format_bytes(required_bytes)} of scratch space on {disk[0]}, "
                    f"but {directory} has {format_bytes(free_bytes)} free; "
                    "specify another directory with --scratch DIR, or run mpilin convert first"
                )

    @cached_property
    def _scratch(self) -> ScratchFile:
        return ScratchFile(self._streaming.scratch_directory)

    def store_shard(self, shard: Shard, source: Source | None = None) -> Shard:
        """Return `shard` with a streamed X, backed by `source` if that can be reopened, else by the scratch file.

        `source` is None if another rank read the batch.
        """
        if source and source.can_be_reopened:
            chunk = StreamChunk.from_block(shard.X, source, (shard.first_row, shard.first_row + shard.local_row_count))
            self._streaming.check_files = self._metadata.change_detector.check_unchanged
            return replace(shard, X=StreamedBlock(self._streaming, [chunk], take_major(shard.X, NO_ROWS)))
        if shard.features.schema:
            self._codebook = self._codebook or Codebook(shard.features)
            block = self._codebook.remap_batch(shard)
            shard = replace(shard, X=block, features=replace(shard.features, levels={}))
        return replace(shard, X=StreamedBlock.write_to_scratch(self._streaming, self._scratch, shard.X))

    def build_table_features(self, first_features: Features) -> Features:
        """Return `first_features` with the levels that this rank's category codes refer to. Collective."""
        levels = self._codebook.build_features().levels if self._codebook else {}
        columns = max(self._comm.allgather(list(levels)), key=len)
        return replace(first_features, levels={column: levels.get(column, []) for column in columns})

    def _to_streamed(self, block: Block) -> StreamedBlock:
        return as_streamed(block) or StreamedBlock(self._streaming, [], block)

    def align_features(self, shard: Shard, path: str, features: Features) -> Block:
        """Return `shard.X` as a streamed block that is aligned to `features` whenever a chunk is read."""
        shard_features = shard.features
        return self._to_streamed(shard.X).with_transform(
            lambda block: align_features(Shard(block, shard_features), path, features)
        )

    def concatenate_shards(self, shards: list[Shard], features: Features) -> Shard:
        """Concatenate `shards` into one whose X is streamed, without loading it. Collective."""
        stream = StreamedBlock.concatenate_streams([self._to_streamed(shard.X) for shard in shards])
        for shard in shards:
            shard.X = make_dense(np.zeros((get_major_size(shard.X), 0)))
        return replace(concatenate_shards(self._comm, shards, features), X=stream)

    def to_common_storage(self, block: Block) -> Block:
        """Return `block` as a stream whose chunks have the same storage type on all ranks. Collective."""
        self._streaming.check_errors(self._comm)
        return to_uniform_storage(self._comm, self._to_streamed(block))
