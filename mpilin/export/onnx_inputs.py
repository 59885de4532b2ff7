"""ONNX graph inputs, with the same table encoding and imputation as `mpilin.io.tables`."""

import unicodedata
from collections.abc import Collection, Sequence

import numpy as np

from mpilin.data.column_values import parse_float
from mpilin.export.graph import ROW_DIMENSION, GraphBuilder, to_tensor_type
from mpilin.io.tables.markers import AMBIGUOUS_MARKERS, MISSING_MARKERS
from mpilin.model.model import Model


def _get_schema_columns(model: Model, key: str) -> Collection[str]:
    return (model.features.schema or {}).get(key, ())


def _get_levels(model: Model, name: str) -> Collection[str]:
    """Return all of a category's training levels, including its baseline."""
    return (model.features.schema or {}).get("levels", {}).get(name, ())


def add_matrix_input(graph: GraphBuilder, model: Model) -> str:
    """Declare the float64 input `X`, of shape (rows, features), and return its name."""
    return graph.add_input("X", np.float64, (ROW_DIMENSION, model.features.count))


def add_numeric_input(graph: GraphBuilder, model: Model, name: str, fill_value: float | None) -> str:
    """Declare the numeric column `name`, and return it with missing values set to `fill_value` (None: NaN)."""
    unit = "days, for a date since 1970-01-01 UTC; " if name in _get_schema_columns(model, "times") else ""
    values = graph.add_input(name, np.float64, doc=f"{unit}NaN if missing")
    is_missing = graph.IsNaN(values)
    for missing_marker in map(parse_float, model.get_option("na") or ()):
        if missing_marker is not None and np.isfinite(missing_marker):
            is_missing = graph.Or(is_missing, graph.Equal(values, missing_marker))
    return graph.Where(is_missing, np.nan if fill_value is None else fill_value, values)


def _list_spellings(level: str, is_verbatim: bool) -> list[str]:
    """Return the alternative spellings that the table readers also map to `level`."""
    spellings = [unicodedata.normalize("NFD", level), level.replace(" ", "\u00a0")]
    number = None if is_verbatim and level.lower() not in ("false", "true") else parse_float(level)
    if number is not None and number.is_integer():
        spellings += [str(int(number)), f"{int(number)}.0"]
    if number in (0, 1):
        spellings += [str(bool(number)), str(bool(number)).lower(), str(bool(number)).upper()]
    return spellings


def add_categorical_input(
    graph: GraphBuilder, model: Model, name: str, levels: Sequence[str], missing_code: int, unseen_code: int
) -> str:
    """Declare the categorical column `name` as a string input, and return its indices into `levels`."""
    is_verbatim = name in _get_schema_columns(model, "verbatim")  # typed as text in its file, so 007 is not 7
    lookup_table = {
        spelling: code for code, level in enumerate(levels) for spelling in _list_spellings(level, is_verbatim)
    }
    is_literal = name in _get_schema_columns(model, "literal")
    if not is_literal:
        lookup_table |= dict.fromkeys(
            sorted((MISSING_MARKERS | AMBIGUOUS_MARKERS).difference(_get_levels(model, name))), missing_code
        )
    lookup_table |= {level: code for code, level in enumerate(levels)}
    lookup_table |= dict.fromkeys(["", *(() if is_literal else model.get_option("na") or ())], missing_code)
    return graph.add_lookup(graph.add_input(name, object, doc="empty if missing"), lookup_table, unseen_code)


def cast_to_float64(graph: GraphBuilder, integers: str) -> str:
    """Add a node that casts the graph value `integers` to float64, and return its output."""
    return graph.Cast(integers, to=to_tensor_type(np.float64))


def add_offset_input(graph: GraphBuilder, model: Model) -> str | None:
    """Declare the offset or exposure input under its training name, and return the offset or None."""
    roles = (model.features.schema or {}).get("roles", {})
    if name := model.get_option("exposure"):
        return graph.Log(graph.add_input(roles.get("offset") or name, np.float64))
    if name := model.get_option("offset"):
        return graph.add_input(roles.get("offset") or name, np.float64)
    return None
