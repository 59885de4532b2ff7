"""Parsing of spreadsheet and locale number formats, and inference of each CSV column's format."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from mpilin.data.column_values import SWAP_DECIMAL_MARKS, NumberFormat, parse_float
from mpilin.data.spelling import normalize_level
from mpilin.errors import InputError

_ASCII_SYMBOLS = str.maketrans("\u2212\u2013\u2019", "--'")
# These two match text whose decimal mark is a point. The second alternative is the Indian grouping, 12,34,567.
_GROUPED_NUMBER = re.compile(r"[+-]?([1-9]\d{0,2}([, '])\d{3}(\2\d{3})*|[1-9]\d?(,\d\d)+,\d{3})(\.\d*)?")
_SINGLE_GROUP = re.compile(r"[+-]?[1-9]\d{0,2},\d{3}")
_GROUP_SEPARATOR = re.compile("[, ']")
_ACCOUNTING_NEGATIVE = re.compile(r"\( ?([\d.,].*?) ?\)|([\d.,].*)-")


def _compile_cell_pattern(number: str) -> re.Pattern[str]:
    return re.compile(rf"^[-+(\u2212\u2013]?{number}[-)]?$", re.MULTILINE)


# These three match whole lines, and find evidence that the point is the decimal mark.
_AMBIGUOUS_NUMBER = _compile_cell_pattern(r"[1-9]\d{0,2}\.\d{3}")
_FRACTION = _compile_cell_pattern(r"(?:\d{1,3}(?:[^\S\n]\d{3}|['\u2019]\d{3})+|\d*)\.\d+(?:[eE][-+\u2212]?\d+)?")
_COMMA_GROUPED_NUMBER = _compile_cell_pattern(r"[1-9]\d{0,2}(?:(?:,\d{2,3})*,\d{3}\.\d+|(?:,\d{2,3})+,\d{3})")


def parse_number(text: str, number_format: NumberFormat) -> float | None:
    """Parse `text` as `parse_float` does, also accepting digit grouping, a Unicode minus, and (5) or 5- for -5."""
    if (number := parse_float(text, number_format.decimal_comma)) is not None:
        return number
    text = normalize_level(text).translate(_ASCII_SYMBOLS)
    if number_format.accounting_negatives and (negative_match := _ACCOUNTING_NEGATIVE.fullmatch(text)):
        text = f"-{negative_match[1] or negative_match[2]}"
    if number_format.decimal_comma:
        text = text.translate(SWAP_DECIMAL_MARKS)
    if _GROUPED_NUMBER.fullmatch(text) and (number_format.groups_thousands or not _SINGLE_GROUP.fullmatch(text)):
        text = _GROUP_SEPARATOR.sub("", text)
    return parse_float(text)


def describe_ambiguous_mark(text: str) -> str | None:
    """Return advice if the one point or comma in `text` could be a decimal mark or a thousands separator."""
    if not _AMBIGUOUS_NUMBER.fullmatch(text.replace(",", ".")):
        return None
    mark, other_mark = ("comma", "point") if "," in text else ("point", "comma")
    return (
        f"could mark decimals or thousands; pass --decimal {mark} for decimals, or --decimal {other_mark} for thousands"
    )


class _DecimalMarkEvidence(NamedTuple):
    """Counts of one column's cells that are consistent with one decimal mark."""

    fraction_count: int  # 0.5
    grouped_count: int  # 1,086.14 or 1,234,567
    ambiguous_count: int  # 1.086

    @classmethod
    def count_cells(cls, lines: str) -> "_DecimalMarkEvidence":
        """Count the cells in `lines`, one per line, that are consistent with a decimal point."""
        ambiguous_count = len(_AMBIGUOUS_NUMBER.findall(lines))
        return cls(
            len(_FRACTION.findall(lines)) - ambiguous_count, len(_COMMA_GROUPED_NUMBER.findall(lines)), ambiguous_count
        )

    @property
    def vote_count(self) -> int:
        """The number of cells that are unambiguous evidence for this decimal mark."""
        return self.fraction_count + self.grouped_count


def infer_number_formats(
    path: str, columns: Sequence[Sequence[str]], delimiter: str, decimal: str | None
) -> tuple[bool, list[NumberFormat]]:
    """Return whether the file's usual decimal mark is a comma, and each column's format.

    `columns` holds sampled cells of each numeric column, and none of the others. `decimal` is the option's value.
    A column's own unambiguous cells decide its mark; without any, the other columns' do, if they agree.
    """
    texts = ["\n".join(cells) for cells in columns]
    accounting_flags = [_allows_accounting_negatives(cells, text) for cells, text in zip(columns, texts, strict=True)]
    if decimal or (delimiter != ";" and not any("," in text for text in texts)):
        return decimal == "comma", [
            NumberFormat(decimal == "comma", bool(decimal), allows_accounting) for allows_accounting in accounting_flags
        ]
    point_evidence = [_DecimalMarkEvidence.count_cells(text) for text in texts]
    comma_evidence = [_DecimalMarkEvidence.count_cells(text.translate(SWAP_DECIMAL_MARKS)) for text in texts]
    point_votes = sum(point.vote_count for point in point_evidence)
    comma_votes = sum(comma.vote_count for comma in comma_evidence)
    is_unanimous = bool(point_votes) != bool(comma_votes)
    formats = []
    for cells, point, comma, allows_accounting in zip(
        columns, point_evidence, comma_evidence, accounting_flags, strict=True
    ):
        has_votes = bool(point.vote_count or comma.vote_count)
        if not (has_votes or is_unanimous) and (comma.ambiguous_count or (point.ambiguous_count and delimiter == ";")):
            cell = next(filter(describe_ambiguous_mark, cells))
            raise InputError(f"{path}: the separator in {cell!r} {describe_ambiguous_mark(cell)}")
        decimal_comma = comma.vote_count > point.vote_count if has_votes else comma_votes > point_votes
        evidence = comma if decimal_comma else point
        is_integer_column = is_unanimous and not has_votes and not evidence.ambiguous_count
        formats.append(
            NumberFormat(decimal_comma, bool(evidence.grouped_count) or is_integer_column, allows_accounting)
        )
    return comma_votes > point_votes, formats


def _allows_accounting_negatives(cells: Sequence[str], text: str) -> bool:
    """Return False if every number is parenthesized, since the column may then hold standard errors or codes."""
    return "(" not in text or not all(cell.startswith("(") for cell in cells if any(map(str.isdigit, cell)))
