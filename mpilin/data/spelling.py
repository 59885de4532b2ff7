"""The normal form of a level's text, and detection of levels that differ only by case or punctuation."""

import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Mapping, Sequence

from mpilin.data.column_values import normalize_text
from mpilin.logger import log

# Soft hyphen, zero-width characters, direction marks and the byte-order mark.
_INVISIBLE_CHARACTERS = re.compile("[\u00ad\u200b-\u200f\u202a-\u202e\u2060-\u2069\ufeff]")
# NFKC would merge 10² with 102, so superscripts, subscripts, fractions, circled digits and ™ are exempt from it.
_FOLDABLE_RUN = re.compile(
    "[^\u00aa\u00b2\u00b3\u00b9\u00ba\u00bc-\u00be\u2070-\u209f\u2122\u2150-\u215f\u2460-\u24ff]+"
)
# Word processors substitute these for the ASCII apostrophe, quote and hyphen.
_ASCII_PUNCTUATION = str.maketrans("\u2018\u2019\u201c\u201d\u2010\u2012\u2013\u2014\u2212", "''\"\"-----")
# Punctuation is significant in numbers (1.5, 1-5, .5), and a hyphen is when it is a sign (A-, -1).
_IGNORED_PUNCTUATION = re.compile("[.,:;](?!\\d)|(?<=[^\\W\\d])[-.,:;](?=\\w)|(?<=[\\d ])-(?=[^\\W\\d]| )|[ _!?()'\"]")
_MAX_REPORTED_GROUPS = 20
_MAX_REPORTED_SPELLINGS = 10


def normalize_level(text: str) -> str:
    """Return `text` in compatibility form, with ASCII quotes and dashes, single spaces and no invisible character."""
    if not text.isascii():
        text = _INVISIBLE_CHARACTERS.sub("", text)
        if not unicodedata.is_normalized("NFKC", text):
            text = _FOLDABLE_RUN.sub(lambda run: unicodedata.normalize("NFKC", run[0]), text)
        text = text.translate(_ASCII_PUNCTUATION)
    return " ".join(text.split())


def is_normalized_ascii(levels: Sequence[str]) -> bool:
    """Test, without a Python call per level, a sufficient condition for `normalize_level` to change nothing."""
    text = "|".join(["", *levels, ""])
    return text.isascii() and text.isprintable() and not any(spaces in text for spaces in ("  ", "| ", " |"))


def build_aliases(stored_levels: Sequence[str]) -> dict[str, str]:
    """Map spellings to those of a model's `stored_levels` that are not normalized, for `resolve_level`."""
    if is_normalized_ascii(stored_levels):
        return {}
    normal_forms = {level: normalize_level(level) for level in stored_levels}
    irregular_levels = [level for level, normal_form in normal_forms.items() if level != normal_form]
    aliases = {normal_forms[level]: level for level in irregular_levels if normal_forms[level] not in normal_forms}
    return aliases | {level: level for level in irregular_levels}


def resolve_level(text: str, aliases: Mapping[str, str]) -> str:
    """Return the level that `text` denotes. A stored level with exactly that spelling takes precedence."""
    if aliases and (level := aliases.get(normalize_text(text))):
        return level
    normal_form = normalize_level(text)
    return aliases.get(normal_form, normal_form)


def _find_near_duplicates(levels: Collection[str]) -> list[list[str]]:
    text = unicodedata.normalize("NFKC", "\0".join(levels)).casefold()
    keys = _IGNORED_PUNCTUATION.sub("", text).split("\0")
    if len(set(keys)) >= len(levels):
        return []
    groups: dict[str, list[str]] = {key: [] for key, count in Counter(keys).items() if key and count > 1}
    for key, level in zip(keys, levels, strict=False):
        if key in groups:
            groups[key].append(level)
    return sorted(map(sorted, groups.values()))


def warn_of_near_duplicates(column_name: str, levels: Collection[str]) -> None:
    """Log a warning for `levels` that differ only by case or punctuation, which may or may not be typos."""
    if not (groups := _find_near_duplicates(levels)):
        return
    descriptions = [
        " and ".join(repr(level[:60]) for level in group[:_MAX_REPORTED_SPELLINGS])
        for group in groups[:_MAX_REPORTED_GROUPS]
    ]
    if len(groups) > _MAX_REPORTED_GROUPS:
        descriptions.append(f"and {len(groups) - _MAX_REPORTED_GROUPS:,} more such groups")
    log.warning(
        f"{column_name}: {'; '.join(descriptions)} are taken as different levels, though they differ only by case or "
        "punctuation; if they are one level, spell them identically"
    )
