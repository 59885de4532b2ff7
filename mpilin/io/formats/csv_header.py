"""Inference of a CSV file's dialect, header, data offset and column types from its first lines."""

import csv
import re
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import islice, pairwise
from pathlib import Path
from typing import Any, NamedTuple

from mpilin.data.column_values import NUMERIC_MISSING_MARKERS, NumberFormat, parse_float
from mpilin.errors import InputError
from mpilin.io.formats.csv_quoting import find_quoted_columns
from mpilin.io.formats.text import TextFile
from mpilin.io.source import ReadOptions
from mpilin.io.tables.layout import TYPE_SAMPLE_SIZE
from mpilin.io.tables.number_format import infer_number_formats

_SAMPLE_CELLS = 50_000
_KNOWN_SCHEMA_SAMPLE_CELLS = 1_000  # for a file whose columns are known from a model or the first file
_SNIFFED_BYTES = 1 << 14
_MAX_TITLE_ROWS = 10
_DIALECT_SAMPLE_LINES = 20

# Matches more than the parser accepts, so that a column of "$1,200" or "5 %" is rejected, not read as categorical.
_NUMBER_LIKE = re.compile(
    r"[(+\-\u2212\u2013]?[$€£¥]?\s?[+\-\u2212]?(\d+|\d{1,3}([.,'\u2019\s]\d{2,3})+|(?=[.,]\d))([.,]\d*)?([eE][-+\u2212]?\d+)?"
    r"\s?[%$€£)\-]?|[+-]?(?i:inf(inity)?)"
)
_MARKERS = frozenset(NUMERIC_MISSING_MARKERS)
_QUOTED = re.compile(rb'"[^"]*"')
_PADDING = re.compile(rb"(?<![^\r\n ]) +| +(?=[\r\n])")


class Dialect(NamedTuple):
    """The delimiter and escape character of a CSV file."""

    delimiter: str
    escape: str | None

    def strip_padding(self, text: bytes) -> bytes:
        """Remove from `text` the extra spaces that align columns, if the delimiter is a space."""
        return _PADDING.sub(b"", text) if self.delimiter == " " else text

    def iterate_rows(self, text: bytes) -> Iterator[tuple[list[str], int]]:
        """Yield the stripped cells of each non-empty row of `text`, and the 0-based index of its first line."""
        csv.field_size_limit(sys.maxsize)  # `MAX_LINE_BYTES` already limits a field
        lines = (line.decode(errors="replace") for line in self.strip_padding(text).splitlines(keepends=True))
        reader = csv.reader(
            lines, delimiter=self.delimiter, escapechar=self.escape, skipinitialspace=self.delimiter != " "
        )
        line_index = 0
        for row in reader:
            if any(cells := [*map(str.strip, row)]):
                yield cells, line_index
            line_index = reader.line_num


class CsvHeader(NamedTuple):
    """The layout and column types of a CSV file, as inferred from its first lines."""

    dialect: Dialect
    names: list[str] | None
    is_text: list[bool]
    sample_cells: list[list[str]]  # distinct cells of each column, in the first rows
    has_decimal_comma: bool  # whether the decimal mark is a comma
    title_line_count: int  # lines above the table
    data_offset: int  # byte offset of the first data row
    number_formats: list[NumberFormat]
    quoted_columns: set[int]  # see `find_quoted_columns`
    numeric_markers: set[str]  # the missing-value markers that occur in numeric columns


def _detect_dialect(sample: bytes, delimiter: str | None) -> Dialect:
    """Detect the dialect with DuckDB, which gets only a temporary copy of the first lines and loads no extension."""
    lines = sample.splitlines()[: max(4, len(sample[:_SNIFFED_BYTES].splitlines()) - 1)]
    if len(longest_line := max(lines, key=len, default=b"")) > _SNIFFED_BYTES:  # DuckDB needs much memory per column
        lines = [longest_line[:_SNIFFED_BYTES].decode(errors="ignore").replace('"', "").encode()]
    import duckdb

    duckdb_config: dict[str, Any] = {"autoinstall_known_extensions": False, "autoload_known_extensions": False}
    duckdb_config |= {"threads": 1, "async_threads": 0}  # the default is two threads per core of the node
    detected_dialect = ",", ""
    with tempfile.TemporaryDirectory() as directory, duckdb.connect(config=duckdb_config) as database:
        sample_path = Path(directory, "sample.csv")
        sample_path.write_bytes(b"\n".join(lines) + b"\n")
        for ignore_errors in (False, True):  # with a ragged row, strict sniffing finds only one column
            query = "select Delimiter, Escape, len(Columns) from sniff_csv(?, all_varchar = true, ignore_errors = ?)"
            try:
                separator, escape, column_count = database.execute(query, [str(sample_path), ignore_errors]).fetchall()[
                    0
                ]
            except duckdb.Error:
                continue
            if column_count > 1:
                detected_dialect = separator, escape
                break
    return Dialect(delimiter or detected_dialect[0], "\\" if detected_dialect[1] == "\\" else None)


def _infer_unambiguous_dialect(sample: bytes, read_options: ReadOptions) -> Dialect | None:
    """Return the dialect if only one delimiter occurs, or only one gives the expected column count; else None.

    The expected count comes from the model or the first file.
    """
    if b'\\"' in sample:
        return None
    lines = _QUOTED.sub(b"x", sample[:_SNIFFED_BYTES]).splitlines()[:-1][:_DIALECT_SAMPLE_LINES]
    user_delimiter = read_options.options.delimiter
    schema = read_options.reference_features and read_options.reference_features.schema
    counts = {
        separator: {line.count(separator.encode()) for line in lines}
        for separator in ([user_delimiter] if user_delimiter else ",;\t|")
    }
    if not schema and sum(line_counts != {0} for line_counts in counts.values()) > 1:
        return None
    min_count = max(len(schema["columns"]) - 1, 1) if schema else 1
    candidates = [
        separator
        for separator, line_counts in counts.items()
        if len(line_counts) == 1 and min(line_counts) >= min_count
    ]
    return Dialect(candidates[0], None) if len(candidates) == 1 else None


def _is_number(cell: str) -> bool:
    return bool(_NUMBER_LIKE.fullmatch(cell))


def _is_title(row: list[str], next_row: list[str], column_count: int) -> bool:
    """Return whether `row` looks like a title line above a table of `column_count` columns."""
    nonempty_cells = [cell for cell in row if cell]
    if len(nonempty_cells) >= column_count or all(map(_is_number, nonempty_cells)):
        return False
    if len(row) == column_count:
        return (
            not row[-1] and bool(row[0]) and not _is_number(row[0]) and len(nonempty_cells) <= max(1, column_count // 3)
        )
    # A row that is one cell short may be a header, since R writes no heading for its row names.
    return not (len(nonempty_cells) == column_count - 1 > 1 and any(map(_is_number, next_row)))


def _is_text_column(cells: Counter[str], na_markers: Sequence[str]) -> bool:
    """Return whether most non-missing `cells` are non-numeric, so that one typo cannot change a column's type."""
    votes = (
        count if _is_number(cell) else -count
        for cell, count in cells.most_common(TYPE_SAMPLE_SIZE)
        if cell not in (*NUMERIC_MISSING_MARKERS, *na_markers)
    )
    return sum(votes) < 0


def _is_numeric_header(first_row: list[str], columns: list[Counter[str]]) -> bool:
    """Return whether `first_row` holds increasing numbers (such as years) mostly outside their columns' ranges."""
    pairs = [
        (number, column_values)
        for cell, column in islice(zip(first_row, columns, strict=True), TYPE_SAMPLE_SIZE)
        if (number := parse_float(cell)) is not None and column.total() >= 10
        if (
            column_values := [
                value
                for value in map(parse_float, islice(column, TYPE_SAMPLE_SIZE))
                if value is not None and value == value
            ]
        )
    ]
    is_outlier = [not min(column_values) <= number <= max(column_values) for number, column_values in pairs]
    is_increasing = [left < right for (left, _), (right, _) in pairwise(pairs)]
    return len(pairs) > 2 and sum(is_increasing) >= max(2, len(is_increasing) - 1) and 2 * sum(is_outlier) > len(pairs)


def _get_label_names(read_options: ReadOptions) -> set[str]:
    name = read_options.options.y or read_options.default_y
    return {name.casefold()} if name and not _is_number(name) else set()


def _count_title_rows(rows: list[list[str]], column_count: int, read_options: ReadOptions) -> int:
    """Return the number of title rows above the table."""
    for row_index, (row, next_row) in enumerate(pairwise(rows[:_MAX_TITLE_ROWS])):
        if len(row) == column_count and 2 * sum(map(_is_number, row)) >= column_count:
            break
        names = {cell.casefold() for cell in row}
        is_header_like = (
            len(names) == len(row) == column_count and not any(map(_is_number, row)) and any(map(_is_number, next_row))
        )
        if is_header_like and names & _get_label_names(read_options) and read_options.options.header != "no":
            return row_index  # the rows above are titles, however many delimiters they contain
    title_count = 0
    while title_count + 1 < len(rows) and _is_title(rows[title_count], rows[title_count + 1], column_count):
        title_count += 1
    return title_count


def _is_header(
    path: str, first_row: list[str], columns: list[Counter[str]], is_text: list[bool], read_options: ReadOptions
) -> bool:
    """Return whether `first_row` is a header, raising `InputError` if that is ambiguous and --header is not set."""
    if read_options.options.header:
        return read_options.options.header == "yes"
    reference_features = read_options.reference_features
    expected_names = reference_features.schema["columns"] if reference_features and reference_features.schema else ()
    is_repeated = [
        cell in column
        for cell, column, is_text_column in zip(first_row, columns, is_text, strict=True)
        if is_text_column
    ]
    known_names = _get_label_names(read_options) | {
        name.casefold() for name in expected_names if name and not _is_number(name)
    }
    if any(
        cell.casefold() in known_names and cell not in column for cell, column in zip(first_row, columns, strict=True)
    ):
        return True
    cells = [
        cell
        for cell, is_text_column in zip(first_row, is_text, strict=True)
        if not is_text_column and cell not in (*NUMERIC_MISSING_MARKERS, *read_options.options.na)
    ]
    words = [cell for cell in cells if not _is_number(cell)]
    if not cells:
        return 2 * sum(is_repeated) < len(is_repeated)
    if len(words) > 1 or len(words) == len(cells):
        return True
    is_index_sequence = len(cells) > 2 and any(
        cells == [str(index + base) for index in range(len(cells))] for base in (0, 1)
    )
    has_few_levels = all(
        10 * len(column) < column.total()
        for column, is_text_column in zip(columns, is_text, strict=True)
        if is_text_column
    )
    if (
        words
        or is_index_sequence
        or _is_numeric_header(first_row, columns)
        or (is_repeated and not any(is_repeated) and has_few_levels)
    ):
        preview = ", ".join(first_row[:8]) + "".join(f", with {word!r} above numbers" for word in words)
        raise InputError(
            f"{path}: the first row ({preview}) could be a header or data; pass --header yes or --header no"
        )
    return False


def make_encoding_error(path: str) -> InputError:
    """Return the error for a text file that is not UTF-8, which suggests --encoding."""
    return InputError(
        f"{path} is not UTF-8 text; if it is a table, name its encoding, as in --encoding cp1252 or utf-16"
    )


def read_header(file: TextFile, read_options: ReadOptions) -> CsvHeader:
    """Infer the `CsvHeader` of `file` from its first lines, raising `InputError` if the layout is ambiguous."""
    sample = file.sample
    options = read_options.options
    path = file.path
    if b"\0" in sample.text[:16] or sample.text.decode(errors="replace").encode() != sample.text:
        raise make_encoding_error(path)
    inferred_dialect = _infer_unambiguous_dialect(sample.text, read_options)
    dialect = inferred_dialect or _detect_dialect(sample.text, options.delimiter)
    row_iterator = dialect.iterate_rows(sample.text)
    rows = list(islice(row_iterator, 50))
    if not rows:
        raise InputError(f"{path} is empty: there are no rows")
    has_known_schema = inferred_dialect and read_options.reference_features and read_options.reference_features.schema
    has_decimal_points = has_known_schema and dialect.delimiter == "," and not re.search(rb'"[-+\d]*,\d', sample.text)
    rows += islice(
        row_iterator, (_KNOWN_SCHEMA_SAMPLE_CELLS if has_decimal_points else _SAMPLE_CELLS) // len(rows[-1][0])
    )
    column_count = Counter(len(row) for row, _ in reversed(rows)).most_common(1)[0][0]
    if len(rows[0][0]) > column_count and all(rows[0][0]) and len(rows) <= 3:
        column_count = len(rows[0][0])
    title_count = _count_title_rows([row for row, _ in rows], column_count, read_options)
    (first_row, line_index) = rows[title_count]
    body = [row for row, _ in rows[title_count + 1 :] if len(row) == column_count]
    columns = [Counter(cells) for cells in zip(*body, strict=True)] or [Counter() for _ in range(column_count)]
    if len(first_row) == column_count - 1:
        first_row = ["", *first_row] if any(columns[-1]) else [*first_row, ""]
    if len(first_row) < column_count or any(first_row[column_count:]):
        raise InputError(
            f"{path}: line {line_index + 1} has {len(first_row)} fields, but the rows below it have {column_count}"
        )
    if not options.delimiter and body and all(re.search(r"\d[;\t][-\d]", "|".join(row)) for row in body):
        raise InputError(f"{path}: it is not clear what separates the columns; pass --delimiter ';' or --delimiter tab")
    if (
        column_count == 1
        and not read_options.is_label_file
        and re.search(r"\S\s+\S", first_row[0])
        and not options.delimiter
    ):
        raise InputError(
            f"{path} is neither LIBSVM text nor a table of several columns: "
            f"line {line_index + 1} is {first_row[0][:60]!r}. If spaces separate its columns, pass --delimiter ' '"
        )
    first_row = first_row[:column_count]
    is_text = [_is_text_column(column, options.na) for column in columns]
    has_header = _is_header(path, first_row, columns, is_text, read_options)
    while not has_header and title_count and is_text[0] and len(rows[title_count - 1][0]) == column_count:
        title_count, line_index = title_count - 1, rows[title_count - 1][1]
        if options.header != "no":
            raise InputError(
                f"{path}: line {line_index + 1} could be a title, or a row with values missing; "
                "pass --header no to read it as a row, or remove it"
            )
    lines = sample.text.splitlines(keepends=True)
    first_data_line = (
        (rows[title_count + 1][1] if title_count + 1 < len(rows) else len(lines)) if has_header else line_index
    )
    numeric_cells = [
        [] if is_text_column else list(column) for column, is_text_column in zip(columns, is_text, strict=True)
    ]
    has_decimal_comma, number_formats = infer_number_formats(path, numeric_cells, dialect.delimiter, options.decimal)
    markers = {
        word
        for cells in numeric_cells
        if len(column_markers := _MARKERS.intersection(cells)) < len(cells)
        for word in column_markers
    }
    quoted_columns = find_quoted_columns(lines[first_data_line:], dialect.delimiter, is_text)
    cells = [[*column] if has_header else [cell, *column] for cell, column in zip(first_row, columns, strict=True)]
    first_byte = sample.offset + sum(map(len, lines[:first_data_line]))
    return CsvHeader(
        dialect,
        first_row if has_header else None,
        is_text,
        cells,
        has_decimal_comma,
        line_index if title_count else 0,
        first_byte,
        number_formats,
        quoted_columns,
        markers - {""},
    )
