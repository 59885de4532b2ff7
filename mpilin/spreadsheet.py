"""Protection against spreadsheet formula injection through user-supplied text."""

import re

_FORMULA_PATTERN = re.compile(r"\s*[=+\-@]|[\t\r]")
_NUMBER_PATTERN = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?")


def escape_formula(cell: str) -> str:
    """Return `cell`, prefixed with an apostrophe if a spreadsheet would otherwise evaluate it as a formula."""
    return "'" + cell if _FORMULA_PATTERN.match(cell) and not _NUMBER_PATTERN.fullmatch(cell) else cell
