"""Partitioning of a data set's files among ranks. Each rank opens only the files that it reads."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from itertools import accumulate
from typing import TYPE_CHECKING

from mpilin import progress
from mpilin.data.shard import Shard
from mpilin.errors import InputError
from mpilin.io.reading.read_plan import ReadPlan
from mpilin.io.reading.scan import DatasetMetadata
from mpilin.io.reading.scatter import scatter_rows
from mpilin.io.source import RowBatch, Source, UnsplittableError
from mpilin.logger import log

if TYPE_CHECKING:
    from mpilin.io.reading.spill import Spool


# A rank's bound may move by this fraction of its range, so that one rank gets all of an unsplittable file.
_MAX_BOUND_SHIFT_FRACTION = 0.25
# Up to this many ranks can each scan a whole column-major file faster than all ranks can redistribute it.
_MAX_INDEPENDENT_READERS = 3

ShardsByFile = dict[int, list[Shard]]  # keyed by file index


class PartitionedReader:
    """A reader that concatenates the files' position ranges (`Source.size`) and gives each rank an equal part."""

    def __init__(self, metadata: DatasetMetadata, plan: ReadPlan, spool: "Spool | None" = None) -> None:
        """Compute the ranks' ranges. With a `spool`, no batch's X stays in memory."""
        self._plan = plan
        self._spool = spool
        self._metadata = metadata
        self._comm = metadata.comm
        self._files = metadata.files
        self._file_offsets = [0, *accumulate(file.size for file in self._files)]
        rank_count = self._comm.size
        self._rank_bounds = [
            self._align_bound(self._file_offsets[-1] * rank // rank_count) for rank in range(rank_count + 1)
        ]

    def _align_bound(self, bound: int) -> int:
        """Move a `bound` inside an unsplittable file to the nearer end of that file, if that is close enough."""
        file_index = bisect_right(self._file_offsets, bound) - 1
        if file_index == len(self._files) or self._files[file_index].is_splittable:
            return bound
        nearest_offset = min(self._file_offsets[file_index : file_index + 2], key=lambda offset: abs(offset - bound))
        return (
            nearest_offset
            if abs(nearest_offset - bound) <= _MAX_BOUND_SHIFT_FRACTION * self._file_offsets[-1] / self._comm.size
            else bound
        )

    def _get_start_in_file(self, file_index: int, rank: int) -> int:
        """Return the start of `rank`'s range as a position in file `file_index`, clipped to that file."""
        return min(max(self._rank_bounds[rank] - self._file_offsets[file_index], 0), self._files[file_index].size)

    def _get_local_range(self, file_index: int) -> tuple[int, int]:
        return self._get_start_in_file(file_index, self._comm.rank), self._get_start_in_file(
            file_index, self._comm.rank + 1
        )

    def _find_reader_ranks(self, file_index: int) -> range:
        """Return the ranks that read part of file `file_index`: at least one, and including rank 0 for file 0."""
        rank_count = self._comm.size
        if len(self._files) == 1:
            return range(rank_count)
        first_rank = (
            min(bisect_right(self._rank_bounds, self._file_offsets[file_index]), rank_count) - 1 if file_index else 0
        )
        return range(
            first_rank, max(bisect_left(self._rank_bounds, self._file_offsets[file_index + 1]), first_rank + 1)
        )

    def _should_read_collectively(self, file_index: int) -> bool:
        return self._files[file_index].is_read_collectively and len(self._find_reader_ranks(file_index)) > min(
            _MAX_INDEPENDENT_READERS, self._comm.size - 1
        )

    def _prepare_source(self, file_index: int) -> Source:
        """Return the source of file `file_index`, with `max_batch_entries` set from the plan."""
        source = self._metadata.get_source(file_index)
        source.max_batch_entries = self._plan.compute_batch_limit(source, self._metadata)
        return source

    def read(self) -> ShardsByFile:
        """Return this rank's batches of rows, by file index. Collective.

        `ReadPlan.by_columns` requests a column shard, which is possible only for a single file.
        """
        metadata = self._metadata
        file_indices = range(len(self._files))
        scattered_files = {
            file_index
            for file_index in file_indices
            if not self._files[file_index].is_splittable and len(self._find_reader_ranks(file_index)) > 1
        }
        collective_files = {
            file_index for file_index in file_indices if self._should_read_collectively(file_index) and not self._spool
        }
        required_files = {
            file_index
            for file_index in file_indices
            if self._comm.rank in self._find_reader_ranks(file_index) or file_index in collective_files
        } - scattered_files
        inaccessible_files = metadata.visibility.find_inaccessible_files(required_files)
        self._log_scatter_reason(inaccessible_files, "not every rank can see {}")
        scattered_files |= inaccessible_files
        with metadata.synchronize_errors():
            sources = {
                file_index: self._prepare_source(file_index)
                for file_index in sorted(required_files - inaccessible_files)
            }
        should_read_columns = self._plan.by_columns and len(file_indices) == 1
        if should_read_columns and sources and (shard := sources[0].read_columns(self._comm)):
            return {0: [shard]}
        shards_by_file, unsplittable_files = self._read_independently(sorted(sources.keys() - collective_files))
        self._log_scatter_reason(unsplittable_files, "{} has line breaks within quotes")
        for file_index in sorted(collective_files - scattered_files):
            shards_by_file[file_index] = sources[file_index].read(self._comm, *self._get_local_range(file_index))
        for file_index in sorted(scattered_files | unsplittable_files):
            shards_by_file[file_index] = self._scatter_file(file_index)
        return dict(sorted(shards_by_file.items()))

    def _log_scatter_reason(self, file_indices: set[int], reason: str) -> None:
        if file_indices:
            suffix = f" (also {len(file_indices) - 1:,} more files)" if len(file_indices) > 1 else ""
            log.info(
                f"{reason.format(self._metadata.paths[min(file_indices)])}, "
                f"so rank 0 reads it and scatters its rows{suffix}"
            )

    def _iterate_batches(self, file_index: int, start: int, stop: int) -> Iterator[RowBatch]:
        source = self._prepare_source(file_index)
        spool = self._spool
        if spool is None:
            return source.read_independently(start, stop)
        return (RowBatch(spool.store_shard(shard, source), end) for shard, end in source.iterate_batches(start, stop))

    def _read_independently(self, file_indices: list[int]) -> tuple[ShardsByFile, set[int]]:
        """Return this rank's batches by file index, and the indices of files found to be unsplittable. Collective.

        Only the lowest failing rank's error counts for each file, since later ranges may have started inside a row.
        """
        rank_start, rank_stop = self._rank_bounds[self._comm.rank : self._comm.rank + 2]
        shards_by_file: ShardsByFile = {file_index: [] for file_index in file_indices}
        failures: dict[int, InputError] = {}
        for file_index in file_indices:
            start, stop = self._get_local_range(file_index)
            try:
                with self._metadata.change_detector.check_on_error():
                    for batch in self._iterate_batches(file_index, start, stop):
                        shards_by_file[file_index].append(batch.shard)
                        progress.report_progress(
                            (self._file_offsets[file_index] + batch.end - rank_start) / max(rank_stop - rank_start, 1)
                        )
            except InputError as error:
                failures[file_index] = error
                if start == 0 and not isinstance(error, UnsplittableError):
                    break
        first_failures: dict[int, InputError] = {}
        for rank_failures in self._comm.allgather(failures):
            first_failures = rank_failures | first_failures
        for _, failure in sorted(first_failures.items()):
            if not isinstance(failure, UnsplittableError):
                raise failure
        return shards_by_file, set(first_failures)

    def _scatter_file(self, file_index: int) -> list[Shard]:
        with self._metadata.synchronize_errors():
            source = self._prepare_source(file_index) if self._comm.rank == 0 else None
        bounds = [self._get_start_in_file(file_index, rank) for rank in range(self._comm.size + 1)]
        if spool := self._spool:
            return scatter_rows(self._comm, source, bounds, self._metadata.change_detector, spool.store_shard)
        return scatter_rows(self._comm, source, bounds, self._metadata.change_detector)
