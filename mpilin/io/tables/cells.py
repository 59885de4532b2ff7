"""Parsing of one batch of a column as numbers, days, level codes or text."""

import math
import re
from collections.abc import Callable, Collection
from typing import NamedTuple

import numpy as np

from mpilin.data.column_values import (
    MAX_EXACT_INTEGER,
    NUMERIC_MISSING_MARKERS,
    SWAP_DECIMAL_MARKS,
    CellDescriber,
    CodedColumn,
    Column,
    NumberFormat,
    factorize_values,
    normalize_integer_text,
    normalize_text,
    parse_float,
    parse_value,
    to_days,
)
from mpilin.data.spelling import is_normalized_ascii, resolve_level
from mpilin.errors import InputError
from mpilin.io.tables.markers import TextRules
from mpilin.io.tables.number_format import describe_ambiguous_mark, parse_number
from mpilin.io.tables.times import parse_time_candidates
from mpilin.io.validation import array_checks
from mpilin.io.validation.missing_values import fill_with_zero, is_missing, mark_missing

MAX_LEVEL_LENGTH = 1_000_000  # characters; every rank holds each level, and the model stores it
MAX_LABEL_LENGTH = 500  # characters; a numpy string array pads every row to the longest
_CANONICAL_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,18}")  # as `str(int)` formats it


class ColumnParser(NamedTuple):
    """A parser for one batch of a column.

    An invalid cell raises `InputError`, or becomes a missing value in a row where `has_zero_weight` is true.
    """

    column: Column
    describe_cell: CellDescriber
    na: Collection[str]
    decimal_comma: bool
    has_zero_weight: np.ndarray | bool
    number_format: NumberFormat | None = None  # None accepts only plain numbers
    text_rules: TextRules = TextRules()

    def _find_first_invalid_row(self, is_invalid: np.ndarray) -> int | None:
        is_invalid = is_invalid & np.logical_not(self.has_zero_weight)
        return int(np.argmax(is_invalid)) if is_invalid.any() else None

    def _parse_coded_column(
        self, column: CodedColumn, parse: Callable[[str], float | None], describe_error: Callable[[str], str]
    ) -> np.ndarray:
        texts = [*map(str.strip, column.levels), ""]
        numbers = [math.nan if text in self.na or text in NUMERIC_MISSING_MARKERS else parse(text) for text in texts]
        if (
            row := self._find_first_invalid_row(np.array([number is None for number in numbers])[column.codes])
        ) is not None:
            text = texts[column.codes[row]]
            raise InputError(f"{self.describe_cell(row)}: {text[:60]!r} {describe_error(text)}")
        return np.array(numbers, np.float64)[column.codes]

    def _parse_number(self, text: str) -> float | None:
        return parse_number(text, self.number_format) if self.number_format else parse_float(text, self.decimal_comma)

    def _describe_non_number(self, text: str, advice: str) -> str:
        ambiguity = self.number_format and describe_ambiguous_mark(text)
        return f"has a separator that {ambiguity}" if ambiguity else f"is not a number{advice}"

    def parse_numbers(self, advice: str = "", allow_negative: bool = True) -> np.ndarray:
        """Return the cells as finite numbers, with NaN for missing values. `advice` ends the error for a non-number."""
        values = self.column
        if isinstance(values, CodedColumn):
            values = self._parse_coded_column(
                values, self._parse_number, lambda text: self._describe_non_number(text, advice)
            )
        if na_numbers := [
            na_number for text in self.na if (na_number := parse_float(text, self.decimal_comma)) is not None
        ]:
            values = np.where(np.isin(values, na_numbers), np.nan, values)
        if values.dtype.kind == "f" and (is_infinite := np.isinf(values)).any():
            if (row := self._find_first_invalid_row(is_infinite)) is not None:
                raise InputError(f"{self.describe_cell(row)} is {array_checks.format_nonfinite(values[row])}")
            values = np.where(is_infinite, np.nan, values)
        if not allow_negative and (row := self._find_first_invalid_row(values < 0)) is not None:
            raise InputError(f"{self.describe_cell(row)} is negative ({values[row]:g})")
        return values

    def parse_exact_numbers(self, advice: str) -> np.ndarray:
        """Return the cells as float64, or as long double (which also has NaN) if an integer would lose digits."""
        values = self.parse_numbers(advice).astype(np.float64)
        if not (is_large := np.abs(values) >= MAX_EXACT_INTEGER).any():
            return values
        if isinstance(self.column, CodedColumn):
            level_values = (parse_value(text.strip()) for text in [*self.column.levels, ""])
            exact_values = np.array(
                [value if isinstance(value, int) else np.nan for value in level_values], np.longdouble
            )
            exact_values = exact_values[self.column.codes]
        else:
            exact_values = self.column.astype(np.longdouble)
        return np.where(is_large & ~np.isnan(exact_values), exact_values, values)

    def parse_events(self) -> np.ndarray:
        """Return the event indicators as float64 0 or 1, with NaN for missing values."""
        values = self.parse_numbers(f"; {array_checks.EVENT_HINT}").astype(np.float64)
        is_invalid = array_checks.find_invalid_events(values)
        if (row := self._find_first_invalid_row(is_invalid)) is not None:
            raise InputError(f"{self.describe_cell(row)} is {values[row]:g}, but {array_checks.EVENT_HINT}")
        return np.where(is_invalid, np.nan, values)

    def parse_levels(self, verbatim: bool) -> np.ndarray:
        """Return the levels as int64 if all are integers and not `verbatim`, and otherwise as `parse_text` does.

        Formatting the integers gives the strings that `parse_text` would return.
        """
        values = self.column
        if isinstance(values, CodedColumn) or verbatim:
            column = self.encode_levels(verbatim, MAX_LABEL_LENGTH)
            if verbatim or not all(map(_is_canonical_integer, column.levels)):
                return decode_levels(column)
            return mark_missing(np.array([*map(int, column.levels), 0], np.int64)[column.codes], column.codes < 0)
        if values.dtype.kind == "f":
            values = self.parse_numbers()
        na_masks = [values == na_value for na_value in map(parse_value, self.na) if isinstance(na_value, int)]
        missing_mask = np.logical_or.reduce([is_missing(values), *na_masks])
        values = fill_with_zero(values, missing_mask)
        if (
            values.dtype.kind == "f"
            and (row := self._find_first_invalid_row(np.abs(values) >= MAX_EXACT_INTEGER)) is not None
        ):
            raise InputError(
                f"{self.describe_cell(row)} is 2^53 or more in magnitude, so it is not exact as a float; "
                "store it as an integer"
            )
        levels = array_checks.validate_levels(values, self.describe_cell)
        return mark_missing(self.parse_text(verbatim=False) if levels.dtype.kind == "f" else levels, missing_mask)

    def parse_days(self, order: str | None) -> np.ndarray:
        """Return durations in days and dates in days since 1970-01-01. `order` is the date order, if it is known."""
        if not isinstance(self.column, CodedColumn) and self.column.dtype.kind in "mM":
            return to_days(self.column)

        def parse_time(text: str) -> float | None:
            candidates = parse_time_candidates(text, order)
            return candidates.pop() if len(candidates) == 1 else math.nan if text == "NaT" else None

        def describe_error(text: str) -> str:
            if parse_float(text) is not None and not parse_time_candidates(text):
                return "is a number, not a date or duration; if a spreadsheet wrote it, format the column as dates"
            if not parse_time_candidates(text):
                return (
                    "is not a date or duration; correct it, or pass the column to --categorical, or the value to --na"
                )
            if order:
                return f"is not a date in the order {order}, as the others are; correct it, or pass --date-order"
            return (
                "could have its day or its month first; pass --date-order dmy or --date-order mdy "
                "(ymd if the year comes first), or the column to --categorical if it holds no dates"
            )

        return self._parse_coded_column(
            self.column if isinstance(self.column, CodedColumn) else self.encode_levels(), parse_time, describe_error
        )

    def encode_levels(self, verbatim: bool = False, max_length: int = MAX_LEVEL_LENGTH) -> CodedColumn:
        """Return the cells as codes of distinct, normalized levels. Unless `verbatim`, 3.0 and 3 are one level."""
        codes, levels = self.column if isinstance(self.column, CodedColumn) else factorize_values(self.column)
        if not isinstance(self.column, CodedColumn):
            codes = np.where(is_missing(self.column), -1, codes)
        rules = self.text_rules
        missing_markers = {"", *self.na, *rules.missing_markers}
        if verbatim and is_normalized_ascii(levels) and not rules.aliases:  # avoids a Python loop over the levels
            distinct_levels = set(levels)
            if len(distinct_levels) == len(levels) and distinct_levels.isdisjoint(
                missing_markers | rules.ambiguous_markers
            ):
                return self._validate_levels(CodedColumn(codes, levels), max_length)
        missing_markers |= {resolve_level(marker, rules.aliases) for marker in self.na}
        level_codes: dict[str, int] = {}
        new_codes = []
        for text in levels:
            level = resolve_level(text, rules.aliases) if rules.should_normalize else normalize_text(text)
            if not verbatim and level not in missing_markers:
                is_fraction = self.decimal_comma and "," in level and parse_float(level, decimal_comma=True) is not None
                level = normalize_integer_text(level.translate(SWAP_DECIMAL_MARKS) if is_fraction else level)
            new_codes.append(-1 if level in missing_markers else level_codes.setdefault(level, len(level_codes)))
        column = CodedColumn(np.array([*new_codes, -1], np.int32)[codes], list(level_codes))
        self._reject_ambiguous_markers(
            column, [level_codes[marker] for marker in level_codes.keys() & rules.ambiguous_markers]
        )
        return self._validate_levels(column, max_length)

    def _reject_ambiguous_markers(self, column: CodedColumn, marker_codes: list[int]) -> None:
        if marker_codes and (row := self._find_first_invalid_row(np.isin(column.codes, marker_codes))) is not None:
            marker = column.levels[column.codes[row]]
            raise InputError(
                f"{self.describe_cell(row)}: {marker!r} is ambiguous: it could be a missing value or a level. "
                f"Pass --na {marker} if it is missing, or {self.text_rules.level_advice} if it is a level"
            )

    def _validate_levels(self, column: CodedColumn, max_length: int) -> CodedColumn:
        if "\0" not in "".join(column.levels) and max(map(len, column.levels), default=0) <= max_length:
            return column
        is_invalid = np.array([*("\0" in level or len(level) > max_length for level in column.levels), False])
        if (row := self._find_first_invalid_row(is_invalid[column.codes])) is not None:
            is_long = len(column.levels[column.codes[row]]) > max_length
            reason = f"more than {max_length:,} characters" if is_long else "a NUL character"
            raise InputError(f"{self.describe_cell(row)} holds {reason}")
        levels = [
            level for level, is_invalid_level in zip(column.levels, is_invalid, strict=False) if not is_invalid_level
        ]
        return CodedColumn(
            np.where(is_invalid, -1, np.append(np.cumsum(~is_invalid[:-1]) - 1, -1))[column.codes], levels
        )

    def parse_text(self, verbatim: bool) -> np.ndarray:
        """Return the normalized levels as numpy strings, which are empty for missing values."""
        return decode_levels(self.encode_levels(verbatim, MAX_LABEL_LENGTH))

    def to_raw_text(self) -> np.ndarray:
        """Return the cells as numpy strings, without normalizing text or applying missing-value markers."""
        if isinstance(self.column, CodedColumn):
            return decode_levels(self._validate_levels(self.column, MAX_LABEL_LENGTH))
        return self._replace(na=(), text_rules=TextRules()).parse_text(verbatim=False)


def _is_canonical_integer(text: str) -> bool:
    return bool(_CANONICAL_INTEGER.fullmatch(text)) and abs(int(text)) <= np.iinfo(np.int64).max


def decode_levels(column: CodedColumn) -> np.ndarray:
    """Return each row's level as a numpy string of at most `MAX_LABEL_LENGTH` characters, empty if it is missing."""
    return np.array([*(level[:MAX_LABEL_LENGTH] for level in column.levels), ""])[column.codes]
