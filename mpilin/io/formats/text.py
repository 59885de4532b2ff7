"""Reading of plain or compressed text files in blocks of complete lines."""

import bz2
import codecs
import gzip
import io
import lzma
import re
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property
from itertools import chain, count
from pathlib import Path
from threading import Lock
from typing import IO, Any, NamedTuple

from mpilin.data.shard import Shard
from mpilin.errors import InputError
from mpilin.io.source import RowBatch
from mpilin.parallel import threads

MAX_LINE_BYTES = 1 << 28
BLOCK_BYTES = 1 << 22
_BLOCKS_PER_THREAD = 4
ZIP_SIGNATURE = b"PK\3\4"
_SAMPLE_BYTES = 1 << 18
_SAMPLE_LINES = 20

LINE_END_PATTERN = re.compile(rb"\r\n?|\n")


def list_zip_members(zip_file: IO[bytes] | str) -> list[str]:
    """Return the names of the files in `zip_file`, except those in the __MACOSX directory that macOS adds."""
    with zipfile.ZipFile(zip_file) as archive:
        return [name for name in archive.namelist() if not name.endswith("/") and not name.startswith("__MACOSX/")]


def _open_zip_member(raw_stream: IO[bytes]) -> IO[bytes]:
    try:
        return zipfile.ZipFile(raw_stream).open(list_zip_members(raw_stream)[0])
    except RuntimeError as error:  # encrypted, or an unsupported compression method
        raise zipfile.BadZipFile(error) from None


_OPENERS: dict[bytes, Any] = {
    b"\x1f\x8b": gzip.open,
    b"BZh": bz2.open,
    b"\xfd7zXZ\0": lzma.open,
    ZIP_SIGNATURE: _open_zip_member,
}


class TextBlock(NamedTuple):
    """Consecutive complete lines of a text file, and their position."""

    text: bytes  # ends with a line terminator
    offset: int  # of its first byte, in the decompressed and decoded text
    end: int  # bytes of the stored file read so far
    is_remainder: bool = False  # whether it is the unterminated text after the last boundary


class TextSample(NamedTuple):
    """The first lines of a text file."""

    text: bytes
    offset: int  # bytes skipped for a byte-order mark
    size_ratio: float  # approximate size of the whole text divided by that of the sample


def find_last_line_end(text: bytes) -> int:
    """Return the offset just past the last line terminator in `text`, or 0 if there is none."""
    line_feed_index = text.rfind(b"\n")
    return max(line_feed_index, text.rfind(b"\r", line_feed_index + 1, -1)) + 1  # a final CR may be half of a CRLF


def count_lines(text: bytes) -> int:
    """Return the number of LF, CR and CRLF line terminators in `text`."""
    return text.count(b"\n") + text.count(b"\r") - text.count(b"\r\n")


def parse_blocks(blocks: Iterator[TextBlock], parse: Callable[[TextBlock], Shard], stop: int) -> Iterator[RowBatch]:
    """Yield a batch for each of `blocks`, in order, applying `parse` in parallel threads.

    Each round takes `_BLOCKS_PER_THREAD` blocks per thread; one thread reads while the others parse. The `InputError`
    of the earliest failing block is raised.
    """
    blocks = chain([next(blocks, TextBlock(b"\n", 0, stop))], blocks)  # an empty range still yields one batch
    read_lock = Lock()
    block_counter = count()

    def parse_next(_: int) -> tuple[int, RowBatch | InputError] | None:
        try:
            with read_lock:
                block_index = next(block_counter)
                lines = next(blocks, None)
            return None if lines is None else (block_index, RowBatch(parse(lines), lines.end))
        except InputError as error:
            return block_index, error

    while results := dict(
        filter(None, threads.run_partitions(parse_next, _BLOCKS_PER_THREAD * threads.get_thread_count()))
    ):
        for _, result in sorted(results.items()):
            if isinstance(result, InputError):
                raise result
            yield result


class TextFile:
    """A text file, optionally compressed with gzip, bzip2, xz or zip, or in an `encoding` other than UTF-8."""

    def __init__(self, path: str, encoding: str | None = None) -> None:
        self.path = path
        self.size = Path(path).stat().st_size
        self._encoding = encoding
        with open(path, "rb") as stream:
            magic = stream.read(8)
        self._opener = next((opener for signature, opener in _OPENERS.items() if magic.startswith(signature)), None)
        self.is_splittable = self._opener is None and encoding is None

    @contextmanager
    def _open_stream(self) -> Iterator[tuple[IO[bytes], Callable[[int], bytes]]]:
        try:
            with (
                open(self.path, "rb") as raw_stream,
                self._opener(raw_stream) if self._opener else raw_stream as stream,
            ):
                if self._encoding:
                    text_stream = io.TextIOWrapper(stream, self._encoding, newline="")
                    yield raw_stream, lambda length: text_stream.read(length).encode()
                else:
                    yield raw_stream, stream.read
        except (OSError, EOFError, zlib.error, lzma.LZMAError, UnicodeError, LookupError, zipfile.BadZipFile) as error:
            raise InputError(f"cannot read {self.path}: {error}") from None

    def _make_line_length_error(self) -> InputError:
        return InputError(
            f"{self.path} has a line of more than {MAX_LINE_BYTES >> 20} MB, which is the limit, or an unclosed quote"
        )

    def _find_line_start(self, raw_stream: IO[bytes], position: int) -> int:
        """Return the byte offset of the first line that starts at or after `position`."""
        if position == 0:
            return 0
        for chunk_start in range(position - 1, min(self.size, position + MAX_LINE_BYTES), 1 << 16):
            raw_stream.seek(chunk_start)
            match = LINE_END_PATTERN.search(raw_stream.read((1 << 16) + 1))
            if match and match.start() < 1 << 16:
                return chunk_start + match.end()
        if position + MAX_LINE_BYTES < self.size:
            raise self._make_line_length_error()
        return self.size

    def iterate_blocks(
        self,
        start: int,
        stop: int,
        block_bytes: int = BLOCK_BYTES,
        find_boundary: Callable[[bytes], int] = find_last_line_end,
    ) -> Iterator[TextBlock]:
        """Yield the lines that start between bytes `start` and `stop`, in blocks of about `block_bytes`.

        Unless the file `is_splittable`, the range must be the whole file. `find_boundary` chooses each block's end.
        """
        with self._open_stream() as (raw_stream, read):
            if self.is_splittable:
                start = self._find_line_start(raw_stream, start)
                stop = self._find_line_start(raw_stream, stop)
                raw_stream.seek(start)
            offset = start
            remainder = b""
            while True:
                # For a long line the buffer doubles, up to `MAX_LINE_BYTES`.
                read_bytes = min(max(block_bytes, len(remainder)), MAX_LINE_BYTES - len(remainder))
                if not (chunk := read(min(read_bytes, stop - raw_stream.tell()) if self.is_splittable else read_bytes)):
                    break
                text = remainder + chunk
                if offset == 0 and text.startswith(codecs.BOM_UTF8):
                    text = text[3:]
                    offset = 3
                boundary = find_boundary(text)
                if len(text) - boundary >= MAX_LINE_BYTES:
                    raise self._make_line_length_error()
                if boundary:
                    yield TextBlock(
                        text[:boundary], offset, offset + boundary if self.is_splittable else raw_stream.tell()
                    )
                offset = offset + boundary
                remainder = text[boundary:]
            if remainder:
                yield TextBlock(remainder + b"\n", offset, stop, True)

    @cached_property
    def sample(self) -> TextSample:
        """The first lines: at least `_SAMPLE_BYTES` and `_SAMPLE_LINES` where the file and a size cap allow."""
        text = b""
        offset = 0
        end = 0
        for lines in self.iterate_blocks(0, self.size, _SAMPLE_BYTES):
            if (len(text) >= _SAMPLE_BYTES and count_lines(text) >= _SAMPLE_LINES) or len(text) >= 4 * BLOCK_BYTES:
                return TextSample(text, offset, self.size / max(end, 1))
            text, offset, end = text + lines.text, offset if text else lines.offset, lines.end
        return TextSample(text, offset, 1)

    def find_line_number(self, offset: int) -> int:
        """Return the 1-based number of the line at byte `offset`. For error messages: it reads all preceding text."""
        line_number = 1
        for lines in self.iterate_blocks(0, self.size):
            line_number += count_lines(lines.text[: max(0, offset - lines.offset)])
            if lines.offset + len(lines.text) >= offset:
                break
        return line_number
