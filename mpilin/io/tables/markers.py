"""Missing-value markers in text columns."""

import re
from collections.abc import Collection, Mapping
from types import MappingProxyType
from typing import NamedTuple

R_MARKER = "NA"
MISSING_MARKERS = frozenset({"N/A", "n/a", "#N/A", "NaN", "nan", "<NA>", "\\N", "?"})
AMBIGUOUS_MARKERS = frozenset({R_MARKER, "NULL", "null", "."})  # also plausible as the name of a level

_REGION_CODE = re.compile("[A-Z]{2}")


class TextRules(NamedTuple):
    """The rules that convert the cells of one text column to levels or missing values."""

    missing_markers: frozenset[str] = frozenset()
    ambiguous_markers: frozenset[str] = frozenset()  # these raise `InputError`
    aliases: Mapping[str, str] = MappingProxyType({})  # see `spelling.build_aliases`
    should_normalize: bool = True  # False for row names, which must match another file's exactly
    level_advice: str = ""  # the option that makes an ambiguous marker a level


def find_missing_markers(numeric_markers: Collection[str], sampled_levels: Collection[str]) -> frozenset[str]:
    """Return the strings that unambiguously denote a missing value in a text column.

    These include `numeric_markers`, which the file's numeric columns use, except for NA if all `sampled_levels` are
    two-letter codes.
    """
    markers = MISSING_MARKERS.union(numeric_markers)
    has_region_codes = bool(sampled_levels) and all(map(_REGION_CODE.fullmatch, sampled_levels))
    return markers - {R_MARKER} if has_region_codes else markers
