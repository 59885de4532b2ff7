"""The data options that each type of input uses. An option that none of a job's inputs uses is rejected."""

from collections.abc import Collection, Iterable
from typing import NamedTuple

from mpilin.options.data import DataOptions

_CELL_OPTIONS = frozenset({"na", "literal", "date_order"})
_TABLE_OPTIONS = _CELL_OPTIONS | {"drop", "categorical", "baseline", "missing"}
_CSV_OPTIONS = frozenset({"header", "decimal", "delimiter", "encoding"})
LABEL_FILE_OPTIONS = _CELL_OPTIONS | _CSV_OPTIONS
DROP_MISSING = "missing=drop"


class InputType(NamedTuple):
    """A type of input: its description in messages, and the data options that apply to it.

    `options` holds field names of `DataOptions`, or `name=value` where only one value applies.
    """

    description: str
    options: frozenset[str]


CSV = InputType("a CSV table", _TABLE_OPTIONS | _CSV_OPTIONS)
PARQUET = InputType("a Parquet table", _TABLE_OPTIONS)
PARQUET_MATRIX = InputType("a sparse matrix in Parquet", _CELL_OPTIONS | {"drop", DROP_MISSING})
STORED_TABLE = InputType("a table in an array file", _TABLE_OPTIONS | {"x"})
MATRIX = InputType("a matrix, not a table", frozenset({"x", "literal", DROP_MISSING}))
LIBSVM = InputType("LIBSVM text", frozenset({"encoding"}))
GENOTYPES = InputType("a PLINK fileset", _TABLE_OPTIONS | _CSV_OPTIONS | {"covariates", "keep"})

# Every other option names a column or array, and each reader raises if it has none of that name.
_FORMAT_OPTIONS = CSV.options | STORED_TABLE.options | GENOTYPES.options


def find_unused_options(options: DataOptions, names: Iterable[str], used_options: Collection[str]) -> list[str]:
    """Return those of `names` that depend on the format and are not among `used_options`."""
    return [
        name
        for name in names
        if name in _FORMAT_OPTIONS
        and name not in used_options
        and f"{name}={getattr(options, name)}" not in used_options
    ]
