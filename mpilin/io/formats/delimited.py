"""CSV and TSV input. Each rank splits its byte range into blocks of complete rows, which Arrow parses."""

import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from itertools import islice

import numpy as np
import pyarrow as pa
from pyarrow import csv

from mpilin.data.column_values import MAX_EXACT_INTEGER, NUMERIC_MISSING_MARKERS, CodedColumn, Column, ColumnType
from mpilin.data.shard import Shard
from mpilin.errors import InputError
from mpilin.io.formats.arrow import from_arrow, to_level_column
from mpilin.io.formats.csv_header import make_encoding_error, read_header
from mpilin.io.formats.csv_quoting import QUOTED_MARKER
from mpilin.io.formats.text import BLOCK_BYTES, TextBlock, TextFile, find_last_line_end, parse_blocks
from mpilin.io.source import DataStatistics, ReadOptions, RowBatch, Source, UnsplittableError
from mpilin.io.tables.layout import TableLayout
from mpilin.io.tables.markers import R_MARKER
from mpilin.io.validation.input_types import CSV
from mpilin.io.validation.missing_values import is_missing
from mpilin.jit.compile import exact_kernel
from mpilin.linalg.storage.blocks import get_major_size
from mpilin.logger import log

_QUOTE, _SPACE, _LINE_FEED, _CARRIAGE_RETURN = b'" \n\r'
_TEXT_TYPE = pa.dictionary(pa.int32(), pa.string())
_BYTES_PER_COLUMN = 1 << 12  # block bytes per column, to amortise the setup cost of each column


@exact_kernel
def _find_last_row_end(text: np.ndarray, delimiter: int, escape: int) -> tuple[int, bool]:
    """Return the end offset of the last complete row in `text`, and whether a quote is still open after it.

    A quote opens only at the start of a field.
    """
    end = 0
    is_quoted = False
    may_open_quote = True
    is_escaped = False
    for position in range(len(text)):
        byte = text[position]
        if is_escaped or byte == escape:
            is_escaped = not is_escaped
        elif byte == _QUOTE and (is_quoted or may_open_quote):
            # a doubled quote closes and reopens the quoted field
            is_quoted = not is_quoted
            may_open_quote = True
        elif not is_quoted:
            may_open_quote = (
                (byte == delimiter)
                | (byte == _LINE_FEED)
                | (byte == _CARRIAGE_RETURN)
                | (may_open_quote & (byte == _SPACE))
            )
            if byte == _LINE_FEED or (byte == _CARRIAGE_RETURN and position + 1 < len(text)):
                end = position + 1
    return end, is_quoted


class DelimitedSource(Source):
    """A source for a delimited text table, whose positions are byte offsets in the file."""

    input_type = CSV

    def __init__(self, file: TextFile, read_options: ReadOptions) -> None:
        self._file = file
        self.size = file.size
        self.is_splittable = file.is_splittable
        self._header = header = read_header(file, read_options)
        self._delimiter = header.dialect.delimiter.encode()
        self._empty_row_pattern = re.compile(rb'(?<![^\r\n])(?:[ \t%s]|"")+(?=[\r\n])' % re.escape(self._delimiter))
        self._padded_quote_pattern = re.compile(rb'(?<![^\r\n%s]) *("(?:[^"]|"")*+")' % re.escape(self._delimiter))
        types = [
            ColumnType(
                "text" if is_text else "numbers",
                iterate_cells=partial(self._iterate_cells, column_index),
                number_format=None if is_text else header.number_formats[column_index],
                is_quoted=column_index in header.quoted_columns,
            )
            for column_index, is_text in enumerate(header.is_text)
        ]
        self._layout = TableLayout(
            file.path,
            read_options,
            header.names,
            types,
            decimal_comma=header.has_decimal_comma,
            numeric_markers=header.numeric_markers,
        )
        self.columns = self._layout.features

    def _iterate_cells(self, column_index: int) -> Iterator[list[str]]:
        """Yield a column's distinct cells: the sample's, then lazily each block's, while the caller needs more."""
        yield self._header.sample_cells[column_index]
        for lines in self._file.iterate_blocks(0, self.size, find_boundary=lambda text: self._scan_rows(text)[0]):
            with suppress(pa.ArrowInvalid):  # `_parse_shard` reports the error when it reads these rows
                column = self._read_arrow_table(self._strip_header(lines), {column_index: _TEXT_TYPE})[0](column_index)
                yield column.levels if isinstance(column, CodedColumn) else []

    def _strip_header(self, lines: TextBlock) -> bytes:
        return self._header.dialect.strip_padding(lines.text[max(0, self._header.data_offset - lines.offset) :])

    def _scan_rows(self, text: bytes) -> tuple[int, bool]:
        """Return the end offset of the last complete row in `text`, and whether a quote is still open after it."""
        if b'"' not in text:
            return find_last_line_end(text), False
        escape = self._header.dialect.escape
        return _find_last_row_end(np.frombuffer(text, np.uint8), self._delimiter[0], ord(escape) if escape else -1)

    def estimate_statistics(self) -> DataStatistics:
        """Return statistics extrapolated from the first lines of the file."""
        text, offset, size_ratio = self._file.sample
        sample = self._parse_shard(TextBlock(text[: self._scan_rows(text)[0]], offset, 0), False)
        return self._layout.estimate_statistics(sample, round(get_major_size(sample.X) * size_ratio), is_exact=False)

    def iterate_batches(self, start: int, stop: int) -> Iterator[RowBatch]:
        """Yield the rows that start between bytes `start` and `stop`, parsing blocks in parallel threads."""
        if self._header.title_line_count and start == 0:
            log.info(f"{self._file.path}: skipped {self._header.title_line_count} line(s) above the table")
        block_bytes = min(max(BLOCK_BYTES, _BYTES_PER_COLUMN * len(self._layout.names)), 16 * BLOCK_BYTES)
        blocks = self._file.iterate_blocks(start, stop, block_bytes, lambda text: self._scan_rows(text)[0])
        return parse_blocks(blocks, lambda lines: self._parse_shard(lines, stop < self.size), stop)

    def _parse_shard(self, lines: TextBlock, has_more_data: bool) -> Shard:
        if lines.is_remainder and (scan_result := self._scan_rows(lines.text))[1]:
            location = f"{self._file.path}: line {self._file.find_line_number(lines.offset + scan_result[0])}"
            raise (UnsplittableError if has_more_data else InputError)(f"{location} opens a quote that is never closed")
        text = self._strip_header(lines)
        offset = max(lines.offset, self._header.data_offset)

        def format_location(row: int) -> str:
            _, line_index = next(islice(self._header.dialect.iterate_rows(text), row, None), (None, 0))
            return f"{self._file.path}: line {self._file.find_line_number(offset) + line_index}"

        cleaned_text = (
            self._padded_quote_pattern.sub(rb"\1", text) if b'"' in text and self._delimiter + b' "' in text else text
        )
        try:
            get_column, row_count = self._parse_columns(cleaned_text, strict=True)
            first_column = get_column(self._layout.list_required_columns()[0])
            if (
                not all(map(str.strip, first_column.levels))
                if isinstance(first_column, CodedColumn)
                else is_missing(first_column).any()
            ):
                cleaned_text, empty_row_count = self._empty_row_pattern.subn(b"", cleaned_text)
                get_column, row_count = (
                    self._parse_columns(cleaned_text, strict=True) if empty_row_count else (get_column, row_count)
                )
        except pa.ArrowInvalid:  # parse as text, so that each cell can be trimmed, or rejected with its location
            cleaned_text = self._empty_row_pattern.sub(b"", cleaned_text)
            get_column, row_count = self._parse_as_text(cleaned_text, format_location)
        return self._layout.parse_rows(
            self._mask_unquoted_markers(get_column, cleaned_text), row_count, format_location
        )

    def _mask_unquoted_markers(self, get_column: Callable[[int], Column], text: bytes) -> Callable[[int], Column]:
        """Return `get_column` with R's unquoted NA as an empty cell. `text` is parsed again only if it has "NA" too."""
        indices = self._layout.unquoted_na_columns
        if not indices or R_MARKER.encode() not in text:
            return get_column
        if QUOTED_MARKER in text:
            get_nullable_column, _ = self._read_arrow_table(
                text, dict.fromkeys(indices, _TEXT_TYPE), unquoted_na_is_null=True
            )
            return lambda index: (get_nullable_column if index in indices else get_column)(index)

        def get_blanked_column(index: int) -> Column:
            column = get_column(index)
            if index not in indices or not isinstance(column, CodedColumn):
                return column
            return column._replace(levels=["" if level.strip() == R_MARKER else level for level in column.levels])

        return get_blanked_column

    def _parse_as_text(self, text: bytes, format_location: Callable[[int], str]) -> tuple[Callable[[int], Column], int]:
        try:
            return self._parse_columns(text, strict=False)
        except pa.ArrowInvalid as error:
            column_count = len(self._layout.names)
            for row, (cells, _) in enumerate(self._header.dialect.iterate_rows(text)):
                if len(cells) != column_count:
                    raise InputError(
                        f"{format_location(row)} has {len(cells)} fields, but the table has {column_count} columns"
                    ) from None
            if "UTF8" in str(error):
                raise make_encoding_error(self._file.path) from None
            raise InputError(f"cannot read {self._file.path}: {str(error)[:200]}") from None

    def _is_arrow_parsable(self, index: int) -> bool:
        """Return whether Arrow, which uses one decimal mark for all columns, can parse column `index` as numbers."""
        return (
            self._layout.is_numeric(index)
            and self._header.number_formats[index].decimal_comma == self._header.has_decimal_comma
        )

    def _parse_columns(self, text: bytes, strict: bool) -> tuple[Callable[[int], Column], int]:
        layout = self._layout
        y_index = self._layout.roles.get("y")
        types = {
            column_index: pa.float64() if strict and self._is_arrow_parsable(column_index) else _TEXT_TYPE
            for column_index in layout.list_required_columns()
        }
        if strict:
            types |= {column_index: pa.string() for column_index in layout.integer_level_columns}
        get_column, row_count = self._read_arrow_table(text, types)
        if (
            y_index is not None
            and not isinstance(labels := get_column(y_index), CodedColumn)
            and (np.abs(labels) >= MAX_EXACT_INTEGER).any()
        ):
            return self._read_arrow_table(text, types | {y_index: _TEXT_TYPE})
        return get_column, row_count

    def _read_arrow_table(
        self, text: bytes, types: dict[int, pa.DataType], unquoted_na_is_null: bool = False
    ) -> tuple[Callable[[int], Column], int]:
        if not text or text.isspace():
            return lambda column_index: np.zeros(0), 0
        dialect = self._header.dialect
        names = [str(column_index) for column_index in range(len(self._header.is_text))]
        null_markers = (R_MARKER,) if unquoted_na_is_null else NUMERIC_MISSING_MARKERS
        table = csv.read_csv(
            pa.BufferReader(text),
            csv.ReadOptions(use_threads=False, block_size=len(text) + 1, column_names=names),
            csv.ParseOptions(delimiter=dialect.delimiter, escape_char=dialect.escape or False, newlines_in_values=True),
            csv.ConvertOptions(
                column_types={names[column_index]: arrow_type for column_index, arrow_type in types.items()},
                include_columns=[names[column_index] for column_index in types],
                null_values=[space + marker for marker in null_markers for space in ("", " ")],
                strings_can_be_null=unquoted_na_is_null,
                quoted_strings_can_be_null=not unquoted_na_is_null,
                decimal_point="," if self._header.has_decimal_comma else ".",
            ),
        )
        columns = dict(zip(types, table.columns, strict=True))
        return lambda column_index: (to_level_column if types[column_index] == pa.string() else from_arrow)(
            columns[column_index]
        ), table.num_rows
