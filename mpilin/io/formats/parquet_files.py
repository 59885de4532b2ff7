"""The files of a Parquet data set, and the types of their columns. KEY=VALUE subdirectories add columns."""

import re
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from urllib.parse import unquote

import pyarrow as pa
from pyarrow.parquet import ParquetFile

from mpilin.data.column_values import CodedColumn, ColumnType, has_numeric_codes, parse_float
from mpilin.errors import InputError
from mpilin.io.formats import PARQUET_SUFFIXES, vectors
from mpilin.io.formats.arrow import from_arrow, is_numeric_type
from mpilin.io.formats.table_logs import reject_logged_table
from mpilin.io.paths.visibility import list_files

_SAMPLE_ROWS = 4096
_SAMPLE_VECTORS = 256
_INDEX_NAME_PATTERN = re.compile(r"__index_level_\d+__|__null_dask_index__")


@contextmanager
def open_parquet_file(file: Path) -> Iterator[ParquetFile]:
    """Open `file` for buffered reading, converting I/O and Arrow errors in the block to `InputError`."""
    try:
        with pa.OSFile(str(file)) as stream:
            yield ParquetFile(stream, buffer_size=1 << 16, pre_buffer=False)
    except (OSError, pa.ArrowException) as error:
        raise InputError(f"cannot read {file} as Parquet: {error}") from None


def _parse_partition_values(file: Path, directory: str) -> dict[str, str]:
    """Return the KEY=VALUE pairs in the path of `file` as text; Arrow's own discovery would parse 007 as 7."""
    pairs = (component.partition("=") for component in file.relative_to(directory).parts[:-1] if "=" in component)
    return {unquote(key): unquote(value).replace("__HIVE_DEFAULT_PARTITION__", "") for key, _, value in pairs}


def _infer_partition_type(values: list[str], pandas_type: str | None) -> ColumnType:
    """Return a partition column's type from `pandas_type` and its `values`, since directory names are untyped."""
    nonempty_values = [value for value in dict.fromkeys(values) if value]
    if pandas_type == "categorical":
        return ColumnType("text", is_verbatim=True)
    if (
        pandas_type == "unicode"
        or has_numeric_codes(nonempty_values)
        or any(parse_float(value) is None for value in nonempty_values)
    ):
        return ColumnType("text", is_verbatim=True, iterate_cells=partial(iter, [nonempty_values]))
    return ColumnType("numbers")


def _is_text(arrow_type: pa.DataType) -> bool:
    return not (is_numeric_type(arrow_type) or pa.types.is_temporal(arrow_type) or pa.types.is_nested(arrow_type))


class ParquetFileSet:
    """The row counts and merged schema from the footers of a Parquet data set. One rank reads them for all."""

    def __init__(self, path: str) -> None:
        files = list_files(path)
        reject_logged_table(path, files)
        self.files = [file for file in files if file.suffix in PARQUET_SUFFIXES] or files
        if not files:
            raise InputError(f"{path} is a directory with no Parquet file in it")
        self.partition_values = [_parse_partition_values(file, path) for file in self.files]
        self.row_counts: list[int] = []
        self.arrow_types: dict[str, pa.DataType] = {}  # a column is text if it is text in any file
        self._index_names: set[str] = set()  # columns that any file stores as its pandas index
        column_sets: dict[frozenset[str], Path] = {}
        for file, partition_values in zip(self.files, self.partition_values, strict=True):
            with open_parquet_file(file) as parquet:
                schema = parquet.schema_arrow
                self.row_counts.append(parquet.metadata.num_rows)
            for name, count in Counter(schema.names).most_common(1):
                if count > 1:
                    raise InputError(f"{file} has {count} columns named {name}; give each its own name")
            file_types = dict(zip(schema.names, schema.types, strict=True)) | dict.fromkeys(
                partition_values, pa.string()
            )
            metadata = schema.pandas_metadata or {}
            if not self.arrow_types:
                self.pandas_metadata = metadata
            index_names = metadata.get("index_columns", [])
            self._index_names.update(
                name for name in file_types if name in index_names or _INDEX_NAME_PATTERN.fullmatch(name)
            )
            column_sets.setdefault(frozenset(file_types), file)
            for name, arrow_type in file_types.items():
                known_type = self.arrow_types.setdefault(name, arrow_type)
                if pa.types.is_null(known_type) or (_is_text(arrow_type) and not _is_text(known_type)):
                    self.arrow_types[name] = arrow_type
        self._select_common_columns(column_sets)

    def _select_common_columns(self, column_sets: dict[frozenset[str], Path]) -> None:
        """Drop an index that only some files store (a RangeIndex is not stored), and reject other differences."""
        first_columns = next(iter(column_sets))
        for columns, file in column_sets.items():
            if differing_names := ", ".join(sorted((columns ^ first_columns) - self._index_names)):
                raise InputError(f"{file} and {self.files[0]} differ in their columns: {differing_names}")
        common_columns = first_columns.intersection(*column_sets)
        self.arrow_types = {name: arrow_type for name, arrow_type in self.arrow_types.items() if name in common_columns}

    def scan_column(self, name: str, batch_rows: int = _SAMPLE_ROWS) -> Iterator[pa.Array]:
        """Yield the column `name` of all files, in order, in arrays of up to `batch_rows` rows."""
        for file in self.files:
            with open_parquet_file(file) as parquet:
                for batch in parquet.iter_batches(batch_rows, columns=[name], use_threads=False):
                    yield from batch.columns

    def iterate_cells(self, name: str) -> Iterator[list[str]]:
        """Yield the distinct values of the text or integer column `name` as strings, one list per batch."""
        columns = (from_arrow(array, keep_all_digits=True) for array in self.scan_column(name))
        return (column.levels for column in columns if isinstance(column, CodedColumn))

    def infer_vector_shape(self, name: str) -> tuple[int, int]:
        """Return the vector length and the sampled mean of stored entries in column `name`; (0, 0) if it has none."""
        if vectors.is_vector_type(self.arrow_types[name]):
            for array in self.scan_column(name, _SAMPLE_VECTORS):
                if vectors.is_vector_type(array.type) and (lengths := vectors.compute_lengths(array)).any():
                    return int(lengths[lengths > 0][0]), int(vectors.count_stored_entries(array).mean())
        return 0, 0

    def infer_column_types(self) -> dict[str, ColumnType]:
        """Return each column's type by name, from its Arrow type and any pandas metadata."""
        pandas_types = {
            column_metadata.get("field_name"): column_metadata.get("pandas_type")
            for column_metadata in self.pandas_metadata.get("columns", [])
        }
        return {
            name: self._infer_column_type(name, pandas_types.get(name))._replace(is_index=name in self._index_names)
            for name in self.arrow_types
        }

    def _infer_column_type(self, name: str, pandas_type: str | None) -> ColumnType:
        arrow_type = self.arrow_types[name]
        if name in self.partition_values[0]:
            return _infer_partition_type(
                [partition_values.get(name, "") for partition_values in self.partition_values], pandas_type
            )
        if pa.types.is_decimal(arrow_type) and arrow_type.scale == 0:  # its values may exceed 64 bits
            return ColumnType("numbers", iterate_cells=partial(self.iterate_cells, name))
        if is_numeric_type(arrow_type) or vectors.is_vector_type(arrow_type):
            return ColumnType("codes" if pandas_type == "categorical" else "numbers")
        if pa.types.is_temporal(arrow_type):
            return ColumnType("times")
        if pa.types.is_dictionary(arrow_type) and arrow_type.ordered:
            return ColumnType("text", is_verbatim=True, level_order=next(self.iterate_cells(name), []))
        if pa.types.is_nested(arrow_type) or pandas_type == "categorical":
            return ColumnType("text", is_verbatim=True)
        return ColumnType("text", is_verbatim=True, iterate_cells=partial(self.iterate_cells, name))
