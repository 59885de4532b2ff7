"""Parquet input: one file, or a directory of files."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np
import pyarrow as pa
from pyarrow.parquet import ParquetFile

from mpilin.data.column_values import CellDescriber, CodedColumn, Column, ColumnType
from mpilin.data.labels import get_declared_order
from mpilin.data.shard import Features, Shard
from mpilin.errors import InputError
from mpilin.io.formats import vectors
from mpilin.io.formats.arrow import as_times, from_arrow, to_level_column
from mpilin.io.formats.parquet_files import ParquetFileSet, open_parquet_file
from mpilin.io.source import BATCH_ENTRIES, DataStatistics, ReadOptions, RowBatch, Source
from mpilin.io.tables.layout import TableLayout
from mpilin.io.tables.names import make_entry_names
from mpilin.io.validation import array_checks
from mpilin.io.validation.input_types import PARQUET, PARQUET_MATRIX
from mpilin.io.validation.missing_values import is_missing
from mpilin.io.validation.usable_rows import allows_missing_values
from mpilin.linalg.storage.blocks import count_entries

_MIN_BATCH_ROWS = 256  # amortises the setup cost of each column
# above usual embedding sizes; longer vectors are mostly zeros, which a table would store
_MAX_EXPANDED_VECTOR_LENGTH = 4096
_SPARSE_ENTRY_BYTES = 12


class ParquetSource(Source):
    """A source for a Parquet table, or for a sparse matrix stored as one column of long vectors.

    A column of vectors of up to `_MAX_EXPANDED_VECTOR_LENGTH` entries expands to one table column per entry.
    """

    def __init__(self, path: str, read_options: ReadOptions) -> None:
        self._read_options = read_options
        self._file_set = ParquetFileSet(path)
        shapes = {name: self._file_set.infer_vector_shape(name) for name in self._file_set.arrow_types}
        self._vector_lengths = {name: length for name, (length, _) in shapes.items()}
        self._column_sources: list[tuple[str, int | None]] = []  # per column: (Parquet field, index in its vector)
        names = list[str]()
        types = list[ColumnType]()
        for name, column_type in self._file_set.infer_column_types().items():
            length = self._vector_lengths[name] if self._vector_lengths[name] <= _MAX_EXPANDED_VECTOR_LENGTH else 0
            self._column_sources += [(name, entry_index) for entry_index in range(length)] if length else [(name, None)]
            names += make_entry_names(name, length) or [name]
            types += [column_type] * max(length, 1)
        long_columns = [name for name, length in self._vector_lengths.items() if length > _MAX_EXPANDED_VECTOR_LENGTH]
        if (reference_features := read_options.reference_features) and long_columns and not reference_features.names:
            matching_columns = [
                name for name in long_columns if self._vector_lengths[name] == reference_features.count
            ] or long_columns
            read_options = replace(read_options, reference_features=Features(1, matching_columns[:1]))
        self._layout = TableLayout(path, read_options, names, types)
        self._matrix_column = next(
            (
                names[column_index]
                for column_index in self._layout.feature_columns
                if names[column_index] in long_columns
            ),
            None,
        )
        if self._matrix_column and len(self._layout.feature_columns) > 1:
            raise InputError(
                f"{path}: column {self._matrix_column} holds vectors of more than "
                f"{_MAX_EXPANDED_VECTOR_LENGTH:,} entries, which must be the only features; "
                "--drop the other columns, or join them to the vectors"
            )
        self._entries_per_row = len(names) + (shapes[self._matrix_column][1] if self._matrix_column else 0)
        array_checks.check_shape(
            (
                sum(self._file_set.row_counts),
                self._vector_lengths[self._matrix_column] if self._matrix_column else len(names),
            ),
            path,
        )
        self.size = sum(self._file_set.row_counts) * self._entries_per_row
        self.input_type = PARQUET_MATRIX if self._matrix_column else PARQUET
        self.columns = None if self._matrix_column else self._layout.features

    def estimate_statistics(self) -> DataStatistics:
        """Return statistics from the footers' row counts and a sample of the first rows."""
        row_count = sum(self._file_set.row_counts)
        sample = next(self.iterate_batches(0, min(self.size, BATCH_ENTRIES // 64))).shard
        if not self._matrix_column:
            return self._layout.estimate_statistics(sample, row_count, is_exact=True)
        entry_count = count_entries(sample.X) * row_count // max(sample.local_row_count, 1)
        statistics = DataStatistics(row_count, sample.X.minor_size, entry_count, False, _SPARSE_ENTRY_BYTES, False)
        return statistics.with_labels(sample.y)._replace(target_count=len(sample.target_columns))

    def iterate_batches(self, start: int, stop: int) -> Iterator[RowBatch]:
        """Yield the rows from position `start` to `stop`, opening only the files that hold them."""
        row_start, row_stop = (-(-position // self._entries_per_row) for position in (start, stop))
        file_set = self._file_set
        row_offset = 0
        if row_start == row_stop:
            empty_batch = pa.RecordBatch.from_arrays(
                [pa.nulls(0, arrow_type) for arrow_type in file_set.arrow_types.values()], [*file_set.arrow_types]
            )
            yield RowBatch(self._build_shard(file_set.files[0], empty_batch, {}, 0), stop)
            return
        for file, partition_values, row_count in zip(
            file_set.files, file_set.partition_values, file_set.row_counts, strict=True
        ):
            if max(row_start, row_offset) < min(row_stop, row_offset + row_count):
                with open_parquet_file(file) as parquet:
                    for row, batch in self._read_record_batches(
                        parquet, partition_values, max(row_start - row_offset, 0), row_stop - row_offset
                    ):
                        yield RowBatch(
                            self._build_shard(file, batch, partition_values, row),
                            (row_offset + row + len(batch)) * self._entries_per_row,
                        )
            row_offset += row_count

    def _read_record_batches(
        self, parquet: ParquetFile, partition_values: dict[str, str], row_start: int, row_stop: int
    ) -> Iterator[tuple[int, pa.RecordBatch]]:
        """Yield `(first_row, batch)` for rows `row_start` to `row_stop`, reading only the overlapping row groups."""
        metadata = parquet.metadata
        starts = np.cumsum([0, *(metadata.row_group(group).num_rows for group in range(metadata.num_row_groups))])
        groups = np.flatnonzero((starts[1:] > row_start) & (starts[:-1] < row_stop)).tolist()
        required_names = dict.fromkeys(
            self._column_sources[column_index][0] for column_index in self._layout.list_required_columns()
        )
        names = [name for name in required_names if name not in partition_values]
        row = int(starts[groups[0]])
        batch_rows = min(row_stop - row_start, min(BATCH_ENTRIES, self.max_batch_entries) // self._entries_per_row)
        for batch in parquet.iter_batches(max(batch_rows, _MIN_BATCH_ROWS), groups, names, use_threads=False):
            if row + len(batch) > row_start:
                yield max(row, row_start), batch[max(row_start - row, 0) : row_stop - row]
            if (row := row + len(batch)) >= row_stop:
                return

    def _build_shard(
        self, file: Path, batch: pa.RecordBatch, partition_values: dict[str, str], row_start: int
    ) -> Shard:
        def make_locator(name: str) -> CellDescriber:
            return lambda row: f"{file}: row {row_start + row + 1} (counting from 1), column {name}"

        def get_vector_array(name: str) -> pa.Array:
            if not vectors.is_vector_type(arrow_type := batch[name].type):
                raise InputError(f"{file}: column {name} holds {arrow_type}, but other files have vectors")
            return batch[name]

        @cache
        def expand_vectors(name: str) -> np.ndarray:
            return vectors.as_columns(get_vector_array(name), self._vector_lengths[name], make_locator(name))

        def get_column(column_index: int) -> Column:
            name, entry_index = self._column_sources[column_index]
            if name in partition_values:
                return CodedColumn(np.zeros(len(batch), np.int32), [partition_values[name]])
            if name == self._matrix_column or not len(batch):
                return np.zeros(len(batch))
            if entry_index is not None:
                return expand_vectors(name)[entry_index]
            if pa.types.is_nested(arrow_type := batch[name].type):
                raise InputError(f"{file}: column {name} holds {arrow_type}, not numbers or text; pass it to --drop")
            if column_index in self._layout.time_columns and pa.types.is_temporal(arrow_type):
                return as_times(batch[name])
            if column_index in self._layout.integer_level_columns:
                return to_level_column(batch[name])
            return from_arrow(batch[name], self._layout.needs_exact_integers(column_index))

        shard = self._layout.parse_row_range(get_column, row_start, row_start + len(batch), str(file))
        return (
            self._with_matrix(shard, get_vector_array(self._matrix_column), make_locator)
            if self._matrix_column
            else shard
        )

    def _with_matrix(self, shard: Shard, array: pa.Array, make_locator: Callable[[str], CellDescriber]) -> Shard:
        """Return `shard` with the vectors in `array` as its sparse X.

        Missing values are rejected here, since a matrix does not pass through `encode_table`.
        """
        assert self._matrix_column
        read_options = self._read_options
        length = self._vector_lengths[self._matrix_column]
        has_weight = shard.get_weights() != 0
        for key, values in shard.get_row_vectors().items():
            if not allows_missing_values(read_options, key) and (missing_mask := is_missing(values) & has_weight).any():
                location = make_locator(self._layout.names[self._layout.roles[key]])(int(np.argmax(missing_mask)))
                raise InputError(f"{location} is missing; --missing drop leaves such rows out of a fit")
        is_ignored = ~has_weight & (not read_options.keeps_all_rows)
        allows_nan = read_options.for_tree or read_options.drops_missing
        block = vectors.as_block(array, length, make_locator(self._matrix_column), is_ignored, allows_nan)
        return replace(shard, X=block, features=Features(length), label_order=tuple(get_declared_order(shard)))
