"""Raw column values from a file format: numbers with NaN for missing values, numpy times, or coded text."""

import math
import re
import unicodedata
from collections.abc import Callable, Collection, Iterator, Sequence
from itertools import islice
from typing import Literal, NamedTuple

import numpy as np

NUMERIC_MISSING_MARKERS = (
    "",
    "NA",
    "N/A",
    "n/a",
    "#N/A",
    "NaN",
    "nan",
    "NAN",
    "null",
    "NULL",
    "None",
    "?",
    ".",
    "<NA>",
    "\\N",
)

MAX_EXACT_INTEGER = 2**53  # above this, float64 cannot represent every integer

_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?|[+-]?inf(inity)?", re.ASCII | re.IGNORECASE)
_INTEGER = re.compile(r"([+-]?\d{1,4000})(\.0*)?", re.ASCII)  # Python limits the digits that int() converts
_NUMERIC_CODE = re.compile(r"0\d+|\d{20,}")
_BOOLEAN_LITERALS = ("false", "true")
# Thresholds of `is_mostly_numeric`, both in distinct values.
_MAX_NON_NUMERIC_LEVELS = 3
_MIN_NUMBERS_PER_NON_NUMERIC = 10
SWAP_DECIMAL_MARKS = str.maketrans(",.", ".,")


class CodedColumn(NamedTuple):
    """A dictionary-encoded text column."""

    codes: np.ndarray  # indices into `levels`, or -1 for a missing value
    levels: list[str]


class NumberFormat(NamedTuple):
    """The notation of the numbers in one CSV column."""

    decimal_comma: bool = False
    groups_thousands: bool = False  # whether 1,086 (with a decimal comma, 1.086) is known to mean 1086
    accounting_negatives: bool = True  # whether (5) and 5- mean -5


class ColumnType(NamedTuple):
    """The type and metadata that a file gives for a column.

    The `value_type` "codes" is for numbers that the file declares to be categorical.
    """

    value_type: Literal["numbers", "codes", "text", "times"]
    is_verbatim: bool = False  # stored as text, so that 250 and 250.0 differ
    level_order: Sequence[str] = ()  # the levels, if the file declares them to be ordered
    is_index: bool = False
    date_order: str | None = None  # the date order of a converted table's source file
    # For text with no declared type: yields the distinct cells of each batch.
    iterate_cells: Callable[[], Iterator[Collection[str]]] | None = None
    number_format: NumberFormat | None = None
    is_quoted: bool = False  # every value is quoted, so that an unquoted NA is missing and "NA" is a level
    is_literal: bool = False  # missing values are already resolved, so every string is a level
    is_declared_category: bool = False  # --categorical named it when the table was converted


Column = np.ndarray | CodedColumn
CellDescriber = Callable[[int], str]  # maps a row index to the cell's location, for error messages


def factorize_values(values: np.ndarray) -> CodedColumn:
    """Dictionary-encode an array of numbers, bytes or strings. NaN becomes the empty level."""
    levels, codes = np.unique(values, return_inverse=True)
    if values.dtype.kind == "f":
        return CodedColumn(codes, ["" if level != level else str(level + 0) for level in levels])
    return CodedColumn(codes, [level.decode() if isinstance(level, bytes) else str(level) for level in levels.tolist()])


def to_days(times: np.ndarray) -> np.ndarray:
    """Convert timedelta64 values to days, or datetime64 values to days since 1970-01-01."""
    return (times - np.zeros((), times.dtype)) / np.timedelta64(1, "D")


def parse_float(text: str, decimal_comma: bool = False) -> float | None:
    """Parse a number or boolean. Return NaN for a missing-value marker, and None for any other `text`."""
    if text in NUMERIC_MISSING_MARKERS:
        return math.nan
    if is_boolean_literal(text):
        return float(_BOOLEAN_LITERALS.index(text.lower()))
    text = text.translate(SWAP_DECIMAL_MARKS) if decimal_comma else text
    return float(text) if _NUMBER.fullmatch(text) else None


def parse_value(text: str) -> str | int | float:
    """Parse `text` as an exact int, or else as a float. Return `text` itself if it is not a number."""
    if integer_match := _INTEGER.fullmatch(text):
        return int(integer_match[1])
    number = parse_float(text)
    return text if number is None or math.isnan(number) else number


def normalize_integer_text(text: str) -> str:
    """Strip a zero fraction from an integer ("3.0" becomes "3"), so that its storage type does not matter."""
    return integer_match[1] if (integer_match := _INTEGER.fullmatch(text)) else text


def is_boolean_literal(text: str) -> bool:
    """Return whether `text` is "true" or "false", in any letter case."""
    return text.lower() in _BOOLEAN_LITERALS


def has_numeric_codes(cells: Collection[str]) -> bool:
    """Return whether all `cells` are numbers but parsing would lose information, as with 007, or 2.1 and 2.10."""
    spellings = set(map(normalize_integer_text, cells))
    values = set(map(parse_value, spellings))
    if any(isinstance(value, str) for value in values):
        return False
    fractions = [cell for cell in spellings if "." in cell]
    return any(map(_NUMERIC_CODE.fullmatch, spellings)) or len(set(map(parse_value, fractions))) < len(fractions)


def is_mostly_numeric(levels: list[str]) -> bool:
    """Return whether `levels` are numbers except for a few strings, such as a typo or "<0.01"."""
    non_numeric_count = len(
        list(islice((level for level in levels if parse_float(level) is None), _MAX_NON_NUMERIC_LEVELS + 1))
    )
    return (
        0
        < non_numeric_count
        <= min(_MAX_NON_NUMERIC_LEVELS, (len(levels) - non_numeric_count) // _MIN_NUMBERS_PER_NON_NUMERIC)
    )


def normalize_text(text: str) -> str:
    """Return `text` without surrounding whitespace, in Unicode normal form NFC."""
    return unicodedata.normalize("NFC", text.strip())
