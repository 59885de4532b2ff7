"""On-the-fly conversion of PLINK's text files to the delimited text that the table reader parses."""

import re
from collections.abc import Callable, Iterator
from pathlib import Path

from mpilin.errors import InputError
from mpilin.io.formats.csv_header import Dialect
from mpilin.io.formats.text import BLOCK_BYTES, TextBlock, TextFile, find_last_line_end

_COMMENT = re.compile(rb"(?<![^\r\n])##[^\r\n]*")
_NON_BLANK_LINE = re.compile(rb"[^\r\n]*\S[^\r\n]*")
_QUOTED_FIELD = re.compile(rb'("[^"\r\n]*")')
_DELIMITER_AFTER_FIRST_FIELD = re.compile(rb"\s*[^\s,;]*([,;])")
_PADDING = (b"  ", b" \n", b"\n ", b" \r", b"\r ")
_DECIMAL_COMMA = re.compile(rb"\d,\d")
_DECIMAL_POINT = re.compile(rb"\b0\.\d|\d\.(\d\d?|\d{4,})(?![\d.])")  # which cannot be a thousands separator
_UTF16_NAME = re.compile("utf[-_]?16", re.IGNORECASE)
_MAX_SAMPLED_LINES = 1000


def _detect_delimiter(lines: list[bytes], delimiter_option: str | None) -> str:
    """Return the delimiter of `lines`, where " " stands for any run of spaces and tabs.

    `delimiter_option` is --delimiter. One value serves several files, so it applies only if the first line contains it.
    """
    if delimiter_option and (delimiter_option == " " or delimiter_option.encode() in lines[0]):
        return delimiter_option
    lines = [_QUOTED_FIELD.sub(b"x", line) for line in lines]
    if b"\t" not in lines[0]:
        match = _DELIMITER_AFTER_FIRST_FIELD.match(lines[0])
        return match[1].decode() if match else " "
    whitespace_field_counts = {len(line.split()) for line in lines}
    tab_field_counts = {len(line.split(b"\t")) for line in lines}
    return " " if len(whitespace_field_counts) == 1 and whitespace_field_counts != tab_field_counts else "\t"


def _convert_whitespace_to_tabs(text: bytes) -> bytes:
    text = text.replace(b"\t", b" ")
    if text.startswith(b" ") or any(padding in text for padding in _PADDING):
        text = Dialect(" ", None).strip_padding(text)
    segments = _QUOTED_FIELD.split(text) if b'"' in text else [text]
    segments[::2] = [segment.replace(b" ", b"\t") for segment in segments[::2]]
    return b"".join(segments)


class SampleText(TextFile):
    """A text file with `##` comments blanked and whitespace delimiters turned into tabs. It must be read in full."""

    def __init__(self, path: str, encoding: str | None, delimiter: str | None) -> None:
        if not Path(path).is_file():
            raise InputError(f"{path} is not a file" if Path(path).exists() else f"{path} does not exist")
        if encoding and _UTF16_NAME.match(encoding) and b"\0" not in TextFile(path).sample.text:
            encoding = None  # --encoding is then meant for another file
        super().__init__(path, encoding)
        sample = _COMMENT.sub(b"", TextFile(path, encoding).sample.text)
        lines = [line for line in sample.splitlines() if line.strip()][:_MAX_SAMPLED_LINES]
        if not lines:
            lines = [b""]
        delimiter = _detect_delimiter(lines, delimiter)
        self._splits_at_whitespace = delimiter == " "
        self._header = b""
        self._skips_first_row = False
        self._extra_fields: re.Pattern[bytes] | None = None
        self.dialect = Dialect("\t" if self._splits_at_whitespace else delimiter, None)
        self.first_row: list[str] = next(self.dialect.iterate_rows(self._normalize_text(lines[0] + b"\n")), ([], 0))[0]
        self.has_decimal_points = bool(_DECIMAL_POINT.search(sample)) and not _DECIMAL_COMMA.search(sample)

    def insert_header(self, names: list[str], skip_first_row: bool) -> None:
        """Prepend a header line of `names`, and optionally blank the first row. Call it before the first read."""
        self._header = self.dialect.delimiter.join(names).encode() + b"\n"
        self._skips_first_row = skip_first_row

    def truncate_rows_to_ids(self) -> None:
        """Cut each row after its second field, so that rows may differ in length. Call it before the first read."""
        delimiter = re.escape(self.dialect.delimiter).encode()
        field = rb"[^%s\r\n]*" % delimiter
        self._extra_fields = re.compile(rb"(?<![^\r\n])(%s)%s[^\r\n]*" % (field + delimiter + field, delimiter))
        self.first_row = self.first_row[:2]

    def _normalize_text(self, text: bytes) -> bytes:
        if b"##" in text:
            text = _COMMENT.sub(b"", text)
        if self._splits_at_whitespace:
            text = _convert_whitespace_to_tabs(text)
        return self._extra_fields.sub(rb"\1", text) if self._extra_fields else text

    def iterate_blocks(
        self,
        start: int,
        stop: int,
        block_bytes: int = BLOCK_BYTES,
        find_boundary: Callable[[bytes], int] = find_last_line_end,
    ) -> Iterator[TextBlock]:
        """Yield blocks of converted text, including any inserted header. Offsets refer to the converted text."""
        offset = 0
        for lines in super().iterate_blocks(start, stop, block_bytes, find_boundary):
            text = self._normalize_text(lines.text)
            if offset == 0:
                text = self._header + (_NON_BLANK_LINE.sub(b"", text, count=1) if self._skips_first_row else text)
            yield lines._replace(text=text, offset=offset)
            offset += len(text)

    def find_line_number(self, offset: int) -> int:
        """Return the original file's line number at `offset`, which does not count an inserted header."""
        return super().find_line_number(offset) - bool(self._header)

    def list_row_line_numbers(self) -> list[int]:
        """Return the line number of each row below the header. For messages: it parses the whole file."""
        text = b"".join(lines.text for lines in self.iterate_blocks(0, self.size))
        first_line_number = self.find_line_number(0)
        return [first_line_number + line_index for _, line_index in self.dialect.iterate_rows(text)][1:]
