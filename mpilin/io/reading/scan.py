"""The initial scan of a data set's files, which are divided among the ranks."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

from mpilin.clock import CLOCK
from mpilin.data.shard import Features
from mpilin.errors import InputError
from mpilin.io.formats.detect import open_source
from mpilin.io.paths.change_detection import FileChangeDetector
from mpilin.io.paths.visibility import VisibilityChecker
from mpilin.io.reading.label_file import open_label_source
from mpilin.io.source import DataStatistics, ReadOptions, Source
from mpilin.io.validation.input_types import DROP_MISSING, GENOTYPES, LABEL_FILE_OPTIONS, InputType, find_unused_options
from mpilin.options.declare import format_flag
from mpilin.parallel.communicator import Communicator

if TYPE_CHECKING:
    from mpilin.io.plink.genotype_set import GenotypeSet

_MAX_SAMPLED_FILES = 16  # files sampled for `DataStatistics`; the rest are extrapolated by size


class FileMetadata(NamedTuple):
    """The attributes of one file's `Source` that every rank knows."""

    size: int
    is_splittable: bool
    is_read_collectively: bool
    declared_bytes: int
    holds_genotypes: bool
    can_be_reopened: bool
    input_type: InputType


def make_source_options(read_options: ReadOptions) -> ReadOptions:
    """Return `read_options` as a `Source` needs them, with a new change detector.

    Sources handle neither --exposure, which they read as the offset, nor --labels, for which they read row names.
    """
    read_options = replace(read_options, change_detector=FileChangeDetector())
    if read_options.options.exposure:
        read_options = replace(
            read_options, options=replace(read_options.options, offset=read_options.options.exposure, exposure=None)
        )
    if read_options.options.labels:
        read_options = replace(
            read_options, options=replace(read_options.options, y=None), needs_labels=False, reads_row_names=True
        )
    return read_options


def open_subsequent_source(path: str, read_options: ReadOptions, first_path: str, first_is_table: bool) -> Source:
    """Open a file after the first, raising `InputError` if only one of `path` and `first_path` is a table."""
    source = open_source(path, read_options)
    if (source.columns is not None) != first_is_table:
        raise InputError(f"{first_path} and {path} cannot make one data set: only one of them is a table")
    return source


def get_input_type(source: Source) -> InputType:
    """Return `source.input_type`, or `GENOTYPES` for a PLINK fileset."""
    return GENOTYPES if source.holds_genotypes else source.input_type


def reject_unused_options(
    path: str, input_types: Sequence[InputType], read_options: ReadOptions, columns: Features | None
) -> None:
    """Raise `InputError` for an option that neither the data nor the --labels or --validation files use.

    `path` and `columns` are those of the first data file. The other files are opened only if the data leaves an option
    unused.
    """
    # The options of validation data were already checked with the training data.
    if read_options.reference_features and not read_options.keeps_all_rows:
        return
    options = read_options.options
    unused_options = [name for name in options.list_non_default_options() if name not in read_options.inherited_options]
    for used_options in _iterate_used_options(input_types, read_options, columns):
        if not (unused_options := find_unused_options(options, unused_options, used_options)):
            return
    value = f" {options.missing}" if unused_options[0] == "missing" else ""
    raise InputError(
        f"{format_flag(unused_options[0])}{value} does not apply to {path}, which is {input_types[0].description}"
    )


def _iterate_used_options(
    input_types: Sequence[InputType], read_options: ReadOptions, columns: Features | None
) -> Iterator[frozenset[str]]:
    yield from (input_type.options for input_type in input_types)
    if GENOTYPES in input_types:
        return
    if read_options.options.labels:
        yield (open_label_source(read_options).input_type.options & LABEL_FILE_OPTIONS) | {DROP_MISSING}
    validation_options = replace(read_options.options, penalty_factor=None, labels=None)
    for path in getattr(read_options.options, "validation", ()):
        validation_read_options = make_source_options(
            replace(read_options, options=validation_options, reference_features=columns)
        )
        yield get_input_type(open_source(path, validation_read_options)).options


class DatasetMetadata:
    """The sizes, formats and open sources of a data set's files. Construction is collective.

    Each rank opens its share of the files and keeps those sources, since they are mostly the files that it will read.
    """

    statistics: DataStatistics

    def __init__(self, comm: Communicator, paths: Sequence[str], read_options: ReadOptions) -> None:
        self.comm = comm
        self.paths = paths
        self._read_options = make_source_options(read_options)
        self.change_detector = self._read_options.change_detector
        self._sources: dict[int, Source] = {}
        with self.detect_changes():
            with self.synchronize_errors():
                if comm.rank == 0:
                    self._open_first_source()
            self.visibility = VisibilityChecker(comm, paths, self.change_detector.add_path)
            columns = self._sources[0].columns if comm.rank == 0 else None
            self.is_table, self._columns = comm.broadcast_object(
                (columns is not None, columns if len(paths) > 1 else None)
            )
            self._local_file_indices = self._assign_local_files()
            self.files = self._gather_file_metadata()
            with self.synchronize_errors():
                if comm.rank == 0:
                    reject_unused_options(paths[0], [file.input_type for file in self.files], read_options, columns)
            self.genotypes = self._open_genotypes(replace(read_options, change_detector=self.change_detector))

    def _open_genotypes(self, read_options: ReadOptions) -> "GenotypeSet | None":
        if self.files[0].holds_genotypes:
            from mpilin.io.plink.genotype_set import GenotypeSet

            return GenotypeSet(
                self.comm,
                self.paths,
                dict(zip(self._local_file_indices, self.local_sources, strict=True)),
                read_options,
            )
        return None

    def _open_first_source(self) -> None:
        """Open the first file, which defines the columns that the other tables must have."""
        if self._read_options.options.labels:
            self.change_detector.add_path(self._read_options.options.labels)
        self._sources[0] = open_source(self.paths[0], self._read_options)

    def _assign_local_files(self) -> list[int]:
        comm = self.comm
        file_count = len(self.paths)
        local_files = [
            file_index for file_index in range(file_count) if file_index * comm.size // file_count == comm.rank
        ]
        inaccessible_files = self.visibility.find_inaccessible_files(local_files) if file_count > 1 else set()
        return sorted({*local_files, *inaccessible_files} if comm.rank == 0 else {*local_files} - inaccessible_files)

    def _gather_file_metadata(self) -> list[FileMetadata]:
        files = {}
        directory_sources = {}
        with self.synchronize_errors():
            for file_index in self._local_file_indices:
                source = self.get_source(file_index)
                files[file_index] = FileMetadata(
                    source.size,
                    source.is_splittable,
                    source.should_read_collectively(self.comm.size),
                    source.declared_bytes,
                    source.holds_genotypes,
                    source.can_be_reopened,
                    get_input_type(source),
                )
                # Opening a directory may open all its files, so one rank does it and shares the source.
                if os.path.isdir(self.paths[file_index]):
                    directory_sources[file_index] = source
        for rank_files, rank_sources in self.comm.allgather((files, directory_sources)):
            files |= rank_files
            self._sources = rank_sources | self._sources if rank_sources else self._sources
        return [files[file_index] for file_index in range(len(self.paths))]

    def get_source(self, file_index: int) -> Source:
        """Return the source of file `file_index`, opening it on first use."""
        if file_index == 0 and file_index not in self._sources:
            self._sources[file_index] = open_source(self.paths[file_index], self._read_options)
        elif file_index not in self._sources:
            read_options = replace(
                self._read_options, reference_features=self._read_options.reference_features or self._columns
            )
            self._sources[file_index] = open_subsequent_source(
                self.paths[file_index], read_options, self.paths[0], self.is_table
            )
        return self._sources[file_index]

    @property
    def local_sources(self) -> list[Source]:
        """The sources of the files that this rank scans."""
        return [self.get_source(file_index) for file_index in self._local_file_indices]

    def close(self) -> None:
        """Discard the open sources, to free the samples that text sources hold."""
        self._sources.clear()

    def estimate_statistics(self) -> None:
        """Set `statistics` by extrapolating from up to `_MAX_SAMPLED_FILES` evenly spaced files. Collective."""
        if self.genotypes:
            self.statistics = self.genotypes.statistics
            return
        file_count = len(self.paths)
        sampled_files = {
            sample_index * (file_count - 1) // (_MAX_SAMPLED_FILES - 1) for sample_index in range(_MAX_SAMPLED_FILES)
        }
        with self.detect_changes(), self.synchronize_errors():
            local_statistics = [
                self.get_source(file_index).estimate_statistics()
                for file_index in self._local_file_indices
                if file_index in sampled_files
            ]
        file_statistics = [
            statistics for rank_statistics in self.comm.allgather(local_statistics) for statistics in rank_statistics
        ]
        size_ratio = max(sum(file.size for file in self.files), 1) / max(
            sum(self.files[file_index].size for file_index in sampled_files), 1
        )
        self.statistics = DataStatistics(
            row_count=round(size_ratio * sum(statistics.row_count for statistics in file_statistics)),
            feature_count=max(statistics.feature_count for statistics in file_statistics),
            entry_count=round(size_ratio * sum(statistics.entry_count for statistics in file_statistics)),
            is_dense=all(statistics.is_dense for statistics in file_statistics),
            bytes_per_entry=max(statistics.bytes_per_entry for statistics in file_statistics),
            is_exact=len(sampled_files) == file_count and all(statistics.is_exact for statistics in file_statistics),
            class_count=max(statistics.class_count for statistics in file_statistics),
            has_fractional_labels=any(statistics.has_fractional_labels for statistics in file_statistics),
            is_table=self.is_table,
            target_count=max(statistics.target_count for statistics in file_statistics),
        )

    @contextmanager
    def synchronize_errors(self) -> Iterator[None]:
        """Wrap rank-local file access, so that an error or the file change behind it reaches all ranks. Collective."""
        with self.comm.synchronize_errors(), self.change_detector.check_on_error():
            yield

    @contextmanager
    def detect_changes(self) -> Iterator[None]:
        """Wrap collective file access, so that a changed file is reported in place of any `InputError`."""
        try:
            yield
        except InputError:
            self.check_unchanged()
            raise

    def check_unchanged(self) -> None:
        """Raise `InputError` on all ranks if a file that any rank opened has changed. Collective."""
        with self.comm.synchronize_errors():
            self.change_detector.check_unchanged()


def scan_dataset(comm: Communicator, paths: Sequence[str], read_options: ReadOptions) -> DatasetMetadata:
    """Return the metadata of `paths`, with `statistics` estimated from shapes or a small sample. Collective."""
    with CLOCK.time_phase("read"):
        metadata = DatasetMetadata(comm, paths, read_options)
        metadata.estimate_statistics()
        return metadata
