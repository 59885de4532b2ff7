"""LIBSVM text: a label or a set of labels, then index:value pairs. Index k is column k, and label k is target k."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numba import uint64

from mpilin.data.roles import get_role_names
from mpilin.data.shard import Features, Shard
from mpilin.errors import InputError
from mpilin.io.formats.decimals import PARSE_FAILED, UNDECIDED, read_decimal, to_digit
from mpilin.io.formats.text import TextBlock, TextFile, parse_blocks
from mpilin.io.reading.targets import MAX_TARGETS
from mpilin.io.source import DataStatistics, ReadOptions, RowBatch, Source, to_float32_if_exact
from mpilin.io.validation import array_checks
from mpilin.io.validation.array_checks import MAX_FEATURES
from mpilin.io.validation.feature_attributes import get_array_names
from mpilin.io.validation.input_types import LIBSVM
from mpilin.jit.compile import exact_inline, exact_kernel
from mpilin.linalg.reshape import compute_starts
from mpilin.linalg.storage.blocks import INDEX_DTYPE, Ones, count_entries, get_major_size

_SPACE, _TAB, _LINE_FEED, _CARRIAGE_RETURN, _HASH, _COLON, _COMMA, _Q, _I, _D = b" \t\n\r#:,qid"
_TOKEN = re.compile(rb"[^ \t\r\n#]*")
_PAIRS = re.compile(rb"(?:^|[\r\n])[ \t]*(?:[-+.,\w]+[ \t]+)?(?:qid|-?\d+):[^\s:,;]*(?:[ \t]+\w+:|[ \t]*[\r\n#])")
# matched so that the parser reports the commas
_PAIRS_WITH_COMMAS = re.compile(rb"\s*[-+,\d]+(?:[ \t]+\d+:[-,\d]+){2}")
_LABEL_SET = re.compile(rb"(?:^|[\r\n])[ \t]*\d+,[ \t]*\d")
_LABELLED_LINE = re.compile(rb"(?:^|[\r\n])[ \t]*[^\s#:]+[\s#]")
# ranges sampled to estimate the statistics and to detect label sets
_SAMPLE_RANGE_COUNT = 16
_SAMPLE_BYTES = 1 << 16
_OK, _BAD_LABEL, _BAD_PAIR, _LARGE_INDEX, _BAD_SET = range(5)
_ERROR_MESSAGES = {
    _BAD_LABEL: "is not a label: a line begins with one number, or a set such as 3,7 if a sampled line has one",
    _BAD_SET: f"is not a set of labels such as 3,7,12: integers from 0 to {MAX_TARGETS - 1:,}",
    _BAD_PAIR: "is not index:value, with a non-negative integer index and a finite value",
    _LARGE_INDEX: f"has too large an index: the limit is {MAX_FEATURES:,} features",
}


class _ParseBuffers(NamedTuple):
    labels: np.ndarray
    query_ids: np.ndarray
    starts: np.ndarray
    indices: np.ndarray
    values: np.ndarray
    undecided: np.ndarray  # per number left to Python: (entry index, or -1 - row for a label; byte offset)
    set_starts: np.ndarray  # row offsets into `set_members`
    set_members: np.ndarray


@exact_inline
def _is_line_end(byte: Any) -> bool:
    return (byte == _LINE_FEED) | (byte == _CARRIAGE_RETURN) | (byte == _HASH)


@exact_inline
def _is_blank(byte: Any) -> bool:
    return (byte == _SPACE) | (byte == _TAB)


@exact_kernel
def _parse_label_set(text: np.ndarray, position: Any, members: np.ndarray, member_count: int) -> tuple[Any, int]:
    """Append the label set at `position`, if there is one, to `members`.

    Returns the position after it and the new `member_count`, which is -1 if the set is malformed.
    """
    one = uint64(1)
    end = position
    while not (_is_blank(text[end]) or _is_line_end(text[end])):
        if text[end] == _COLON:
            return position, member_count
        end += one
    while to_digit(text[position]) <= uint64(9):
        label = uint64(0)
        while to_digit(text[position]) <= uint64(9):
            label = min(label * uint64(10) + to_digit(text[position]), uint64(MAX_TARGETS))
            position = position + one
        members[member_count] = label
        member_count = member_count + 1
        if label == uint64(MAX_TARGETS):
            break
        if text[position] != _COMMA:
            return position, member_count if _is_blank(text[position]) or _is_line_end(text[position]) else -1
        position += one
        while _is_blank(text[position]):
            position += one
    return position, -1


@exact_kernel
def _parse_lines(
    text: np.ndarray, has_labels: bool, has_sets: bool, buffers: _ParseBuffers
) -> tuple[int, int, int, int, Any]:
    """Parse `text`, which must end with a line terminator, into `buffers`.

    Returns `(row_count, entry_count, undecided_count, error_code, error_position)`.
    """
    labels, query_ids, starts, indices, values, undecided, set_starts, set_members = buffers
    one = uint64(1)
    position = uint64(0)
    row_count = 0
    entry_count = 0
    undecided_count = 0
    is_line_start = True
    starts[0] = set_starts[0] = 0
    while position < uint64(len(text)):
        if _is_blank(text[position]):
            position += one
            continue
        if _is_line_end(text[position]):
            while text[position] != _LINE_FEED and text[position] != _CARRIAGE_RETURN:
                position += one
            starts[row_count] = entry_count
            position = position + one
            is_line_start = True
            continue
        token_start = np.int64(position)
        index = uint64(0)
        is_label = is_line_start and has_labels
        is_query = False
        if is_line_start:
            query_ids[row_count] = -1
            row_count = row_count + 1
            is_line_start = False
            if has_sets:
                position, set_starts[row_count] = _parse_label_set(
                    text, position, set_members, set_starts[row_count - 1]
                )
                if set_starts[row_count] < 0:
                    return row_count, entry_count, undecided_count, _BAD_SET, token_start
                continue
        if not is_label:
            is_query = text[position] == _Q and text[position + one] == _I and text[position + uint64(2)] == _D
            position += uint64(3 * is_query)
            while not is_query and to_digit(text[position]) <= uint64(9):
                index = min(index * uint64(10) + to_digit(text[position]), uint64(MAX_FEATURES))
                position = position + one
            if text[position] != _COLON or np.int64(position) == token_start:
                return row_count, entry_count, undecided_count, _BAD_PAIR, token_start
            if index >= uint64(MAX_FEATURES):
                return row_count, entry_count, undecided_count, _LARGE_INDEX, token_start
            position += one
        number_start = np.int64(position)
        value, position, status = read_decimal(text, position)
        if status == PARSE_FAILED or not (_is_blank(text[position]) or _is_line_end(text[position])):
            return row_count, entry_count, undecided_count, _BAD_LABEL if is_label else _BAD_PAIR, token_start
        if status == UNDECIDED and not is_query:
            undecided[undecided_count, 0] = -row_count if is_label else entry_count
            undecided[undecided_count, 1] = number_start
            undecided_count += 1
        if is_label:
            labels[row_count - 1] = value
        elif is_query:
            query_ids[row_count - 1] = value
        elif value != 0:
            indices[uint64(entry_count)] = index
            values[uint64(entry_count)] = value
            entry_count += 1
    return row_count, entry_count, undecided_count, _OK, 0


def _extract_token(text: bytes, position: int) -> bytes:
    match = _TOKEN.match(text, position)
    return match[0] if match else b""


def _build_label_sets(starts: np.ndarray, members: np.ndarray) -> Ones:
    """Return the label sets as a `Ones` block, with each row's labels sorted and deduplicated."""
    rows = np.repeat(np.arange(len(starts) - 1), np.diff(starts))
    rows, labels = np.divmod(np.unique(rows * MAX_TARGETS + members[: starts[-1]]), MAX_TARGETS)
    starts = compute_starts(np.bincount(rows, minlength=len(starts) - 1))
    return Ones(starts, labels.astype(INDEX_DTYPE), int(labels.max(initial=0)) + 1)


class LibsvmSource(Source):
    """A source for LIBSVM text, whose positions are byte offsets in the file."""

    input_type = LIBSVM

    def __init__(self, file: TextFile, read_options: ReadOptions) -> None:
        self._file = file
        self._read_options = read_options
        self.size = file.size
        self.is_splittable = file.is_splittable
        options = read_options.options
        roles = get_role_names(options, read_options.id_column)
        self._qid_roles = [key for key, name in roles.items() if name == "qid" and key in ("groups", "ids")]
        unsupported_names = [roles[key] for key in roles if key not in self._qid_roles]
        for name in filter(None, [*unsupported_names, *get_array_names(options).values()]):
            raise InputError(f"{file.path} is LIBSVM text, which has labels, features and qid, but no {name}")
        first_token = re.search(rb"(?:^|[\r\n])[ \t]*([^\s#]+)", file.sample.text)
        self._has_sets = self._detect_label_sets()
        self._has_labels = not self._has_sets and (not first_token or b":" not in first_token[1])
        if read_options.needs_labels and not (self._has_labels or self._has_sets):
            raise InputError(f"{file.path} has no labels: its lines begin with index:value; give them with --labels")

    def _detect_label_sets(self) -> bool:
        """Return whether sampled lines start with label sets. For a multi-target model, a single label is a set too."""
        sample = self._file.sample
        reference_features = self._read_options.reference_features
        texts = [sample.text]
        if self.is_splittable and sample.size_ratio != 1:
            texts += [lines.text for lines in self._sample_blocks()]
        if reference_features and reference_features.targets:
            return self._read_options.needs_labels or any(map(_LABELLED_LINE.search, texts))
        return any(b"," in text and _LABEL_SET.search(text) for text in texts)

    def estimate_statistics(self) -> DataStatistics:
        """Return statistics extrapolated from ranges across the file, or from its first lines if it is unsplittable."""
        text, offset, size_ratio = self._file.sample
        is_exact = size_ratio == 1
        if self.is_splittable and not is_exact and (sampled_blocks := [*self._sample_blocks()]):
            samples = [*map(self._parse_shard, sampled_blocks)]
            size_ratio = self.size / sum(len(lines.text) for lines in sampled_blocks)
        else:
            samples = [self._parse_shard(TextBlock(text, offset, 0))]
        blocks = [sample.X for sample in samples]
        row_count, entry_count = (
            round(sum(map(count_function, blocks)) * size_ratio) for count_function in (get_major_size, count_entries)
        )
        value_bytes = max(0 if block.is_ones else block.values.itemsize for block in blocks)
        statistics = DataStatistics(
            row_count, max(block.minor_size for block in blocks), entry_count, False, 4 + value_bytes, is_exact
        )
        statistics = statistics._replace(
            target_count=max(0 if sample.targets is None else sample.targets.minor_size for sample in samples)
        )
        return statistics.with_labels(np.concatenate([sample.y for sample in samples]) if self._has_labels else None)

    def _sample_blocks(self) -> Iterator[TextBlock]:
        """Yield evenly spaced blocks: rows are often sorted by class, and features numbered by first occurrence."""
        sample_bytes = min(_SAMPLE_BYTES, self.size // _SAMPLE_RANGE_COUNT)
        for sample_index in range(_SAMPLE_RANGE_COUNT):
            start = (self.size - sample_bytes) * sample_index // (_SAMPLE_RANGE_COUNT - 1)
            yield from self._file.iterate_blocks(start, start + sample_bytes)

    def iterate_batches(self, start: int, stop: int) -> Iterator[RowBatch]:
        """Yield the rows that start between bytes `start` and `stop`, parsing blocks in parallel threads."""
        return parse_blocks(self._file.iterate_blocks(start, stop), self._parse_shard, stop)

    def _make_parse_error(self, lines: TextBlock, position: int, message: str) -> InputError:
        token = _extract_token(lines.text, position)[:60].decode(errors="replace")
        return InputError(
            f"{self._file.path}: line {self._file.find_line_number(lines.offset + position)}: {token!r} {message}"
        )

    def _parse_shard(self, lines: TextBlock) -> Shard:
        max_tokens = len(lines.text) // 2 + 2  # an upper bound; pages that are never written use no memory
        dtypes = (np.float64, np.float64, np.int64, INDEX_DTYPE, np.float64)
        set_buffers = np.empty(max_tokens, np.int64), np.empty(max_tokens, INDEX_DTYPE)
        buffers = _ParseBuffers._make(
            [*(np.empty(max_tokens, dtype) for dtype in dtypes), np.empty((max_tokens, 2), np.int64), *set_buffers]
        )
        text = np.frombuffer(lines.text, np.uint8)
        row_count, entry_count, undecided_count, error_code, error_position = _parse_lines(
            text, self._has_labels, self._has_sets, buffers
        )
        for slot, position in buffers.undecided[:undecided_count].tolist():
            value = float(_extract_token(lines.text, position))
            if not np.isfinite(value):
                raise self._make_parse_error(lines, position, "overflows float64 to infinity")
            (buffers.labels if slot < 0 else buffers.values)[~slot if slot < 0 else slot] = value
        if error_code:
            raise self._make_parse_error(lines, error_position, _ERROR_MESSAGES[error_code])
        starts = buffers.starts[: row_count + 1]
        indices = buffers.indices[:entry_count]
        values = buffers.values[:entry_count]
        if undecided_count and not values.all():  # drop the values that underflowed to 0
            starts = compute_starts(values != 0)[starts]
            indices = indices[values != 0]
            values = values[values != 0]
        feature_count = int(indices.max(initial=0)) + 1
        values = to_float32_if_exact(values)
        block = array_checks.validate_sparse(
            starts.copy(),
            indices.copy(),
            values if values.flags.owndata else values.copy(),
            feature_count,
            lambda row, index: f"{self._file.path}: the sum of a line's values for index {index}",
        )
        shard = Shard(block, Features(feature_count), buffers.labels[:row_count].copy() if self._has_labels else None)
        if self._has_sets:
            shard.targets = _build_label_sets(buffers.set_starts[: row_count + 1], buffers.set_members)
        if self._qid_roles:
            if not (buffers.query_ids[:row_count] >= 0).all():
                raise InputError(f"{self._file.path}: not every line has a qid")
            query_ids = buffers.query_ids[:row_count].astype(np.int64)
            shard.groups = query_ids if self._read_options.options.groups else None
            shard.ids = query_ids.astype(str) if self._read_options.id_column else None
        return shard


def _is_libsvm(file: TextFile) -> bool:
    suffixes = set(Path(file.path.lower()).suffixes[-2:])
    if suffixes & {".svm", ".libsvm", ".svmlight"}:
        return True
    sample = file.sample.text
    if suffixes & {".csv", ".tsv"} or re.match(rb"\s*[A-Za-z\"](?!id:)[^:\r\n]*[\r\n]", sample):
        return False
    return bool(_PAIRS.search(sample) or _PAIRS_WITH_COMMAS.match(sample))


def open_libsvm(file: TextFile, read_options: ReadOptions) -> Source | None:
    """Return the source for `file` if its suffix or first lines indicate LIBSVM data, else None."""
    return LibsvmSource(file, read_options) if not read_options.is_label_file and _is_libsvm(file) else None
