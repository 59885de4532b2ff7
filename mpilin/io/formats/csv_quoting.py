"""Detection of R's quoting convention, in which text is quoted and a missing value is an unquoted NA."""

import re
from collections.abc import Sequence

from mpilin.io.tables.markers import R_MARKER

QUOTED_MARKER = f'"{R_MARKER}"'.encode()
_QUOTED_FIELD = re.compile(rb'"(?:[^"]|"")*+"')
_SAMPLED_LINES = 200


def find_quoted_columns(lines: Sequence[bytes], delimiter: str, is_text: Sequence[bool]) -> set[int]:
    """Return the text columns in which every value is quoted, unless the file quotes its numbers too."""
    text = b"".join(lines[:_SAMPLED_LINES])
    if b'"' not in text:
        return set()
    # A quoted field becomes one quote, or two if it is the marker.
    masked_text = _QUOTED_FIELD.sub(lambda field: b'""' if field[0] == QUOTED_MARKER else b'"', text)
    rows = [
        fields for line in masked_text.splitlines() if len(fields := line.split(delimiter.encode())) == len(is_text)
    ]
    columns = [set(map(bytes.strip, fields)) - {b""} for fields in zip(*rows, strict=True)]
    numeric_fields = set().union(
        *(fields for fields, is_text_column in zip(columns, is_text, strict=False) if not is_text_column)
    )
    if b'""' in numeric_fields or not set().union(*columns) - {b'"', b'""'}:
        return set()
    return {
        index
        for index, fields in enumerate(columns)
        if is_text[index] and b'"' in fields and fields <= {b'"', b'""', R_MARKER.encode()}
    }
