"""Options for the memory limit and for streaming data that exceeds it."""

import re
from dataclasses import dataclass
from typing import Any

from mpilin.options.declare import OptionGroup, define_option

_UNITS = "KMGT"  # powers of 1024, as in SLURM


def _parse_size(raw_value: Any) -> int:
    """Parse a size such as "2G" to bytes. A string with no unit is rejected, since in SLURM it means megabytes."""
    if isinstance(raw_value, int) and raw_value > 0:
        return raw_value
    match = re.fullmatch(rf"(\d{{1,15}}(?:\.\d*)?) ?([{_UNITS}])(?:I?B)?", str(raw_value).strip().upper())
    if not match or not (size_bytes := int(float(match[1]) * 1024 ** (1 + _UNITS.index(match[2])))):
        raise ValueError(f"takes a size with its unit, such as 500M or 2G; not {raw_value!r}")
    return size_bytes


@dataclass(kw_only=True)
class MemoryOptions(OptionGroup):
    """The memory limit per rank and the scratch directory for streaming."""

    help_title = "data larger than memory"

    memory: int | None = define_option(
        None, "maximum resident memory per rank, such as 2G (default: its share of the node)", "SIZE", _parse_size
    )
    scratch: str | None = define_option(
        None, "directory for streamed copies of text, tables and compressed data (default TMPDIR)", "DIR"
    )
