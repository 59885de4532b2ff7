"""Per-row arguments of `fit` and `predict` other than X and y, given as arrays or as data frame column names."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from mpilin.data.shard import Shard
from mpilin.errors import InputError, format_suggestion
from mpilin.estimators import inputs
from mpilin.io.validation import array_checks
from mpilin.parallel.communicator import Communicator


class RowArguments(NamedTuple):
    """The user's unvalidated per-row arguments, with the role columns removed from `X`."""

    X: Any
    y: Any
    weight: Any
    arrays: dict[str, Any]  # keyed by role, or by "absorbed/NAME"
    options: dict[str, Any]  # the `train` options that would select the same arrays


def _get_column(X: Any, name: str, argument: str) -> Any:
    if not inputs.is_frame(X):
        raise InputError(f"{argument}={name!r} names a column, but X is not a data frame; pass the array itself")
    if name not in X.columns:
        raise InputError(f"{argument}: X has no column {name}.{format_suggestion(name, map(str, X.columns))}")
    return X[name]


def _parse_absorb(X: Any, absorb: Any) -> dict[str, Any]:
    """Return a dictionary from each absorbed effect's name to its array or its column name in `X`."""
    absorb = [absorb] if isinstance(absorb, str) else absorb
    if isinstance(absorb, Mapping) or inputs.is_frame(absorb):
        return {str(name): absorb[name] for name in getattr(absorb, "columns", absorb)}
    if is_column_reference(absorb) and (has_columns(X, absorb) or len(absorb) != np.shape(X)[0]):
        return {name: name for name in absorb}
    if isinstance(absorb, list | tuple) and all(hasattr(item, "__array__") and np.ndim(item) == 1 for item in absorb):
        columns = list(absorb)
    else:
        columns = list(np.transpose(absorb)) if np.ndim(absorb) == 2 else [absorb]
    return {str(getattr(column, "name", None) or f"absorb{index}"): column for index, column in enumerate(columns)}


def _split_times_and_events(y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the times and events of `y`, a two-field structured array as in scikit-survival."""
    fields = sorted(y.dtype.names or (), key=lambda name: y.dtype[name].kind == "b")
    if [y.dtype[name].kind == "b" for name in fields] != [False, True]:
        raise InputError(f"a y with named fields must have a time and a boolean event, not {y.dtype}")
    return y[fields[0]], y[fields[1]]


def is_column_reference(argument: Any) -> bool:
    """Return whether `argument` is a string, or a list or tuple of strings."""
    return isinstance(argument, str) or (
        isinstance(argument, list | tuple) and all(isinstance(item, str) for item in argument)
    )


def has_columns(X: Any, names: list[str]) -> bool:
    """Return whether `X` is a data frame with every column in `names`; False if `names` is empty."""
    return inputs.is_frame(X) and bool(names) and all(name in X.columns for name in names)


def drop_columns(X: Any, names: list[str]) -> Any:
    """Return `X` as a pandas frame without the columns `names`, or unchanged if `names` is empty."""
    return (X if hasattr(X, "iloc") else X.to_pandas()).drop(columns=names) if names else X


def parse_row_arguments(
    X: Any,
    y: Any = None,
    weight: Any = None,
    *,
    categorical: Collection[str] = (),
    absorb: Any = None,
    **role_arguments: Any,
) -> RowArguments:
    """Resolve the column names among the per-row arguments to arrays, and remove those columns from `X`.

    As for table files, the `cluster` column remains a feature if it is listed in `categorical`.
    """
    if isinstance(y, np.ndarray) and y.dtype.names and role_arguments.get("event") is None:
        y, role_arguments["event"] = _split_times_and_events(y)
    arrays = {role: argument for role, argument in role_arguments.items() if argument is not None}
    options: dict[str, Any] = {
        role: argument if isinstance(argument, str) else role for role, argument in arrays.items()
    }
    if absorb is not None and (absorbed := _parse_absorb(X, absorb)):
        arrays |= {f"absorbed/{name}": argument for name, argument in absorbed.items()}
        options["absorb"] = tuple(absorbed)
    named_columns = {role: argument for role, argument in arrays.items() if isinstance(argument, str)}
    arrays |= {role: _get_column(X, name, "absorb" if "/" in role else role) for role, name in named_columns.items()}
    role_columns = {name for role, name in named_columns.items() if not (role == "cluster" and name in categorical)}
    return RowArguments(drop_columns(X, list(role_columns)), y, weight, arrays, options)


def _validate_row_array(values: Any, role: str, shard: Shard) -> np.ndarray:
    name = role.replace("absorbed/", "absorb ")
    if role == "offset":
        return np.asarray(inputs.as_numbers(values, name, shard.local_row_count, weight=shard.weight))
    labels = inputs.as_labels(values, name, shard.local_row_count, shard.weight)
    return array_checks.validate_role_vector(labels, role, lambda row_index: f"{name}[{row_index}]")


def with_row_arrays(comm: Communicator, shard: Shard, arrays: dict[str, Any]) -> Shard:
    """Return `shard` with the per-row `arrays`, validated and cast to one dtype on all ranks. Collective."""
    inputs.check_equal_across_ranks(comm, **{"the per-row arguments given": list(arrays)})
    with inputs.synchronize_errors(comm):
        vectors = {role: _validate_row_array(values, role, shard) for role, values in arrays.items()}
    has_weighted_rows = bool(shard.get_weights().any())
    return shard.with_row_vectors(
        {role: inputs.cast_to_common_dtype(comm, vector, role, has_weighted_rows) for role, vector in vectors.items()}
    )


def match_absorbed_names(shard: Shard, names: tuple[str, ...]) -> Shard:
    """Return `shard` with its absorbed columns keyed by `names`, matched by position if the names differ."""
    if len(shard.absorbed) != len(names):
        expected_effects = (
            f"the effects of {', '.join(names)}; pass the new rows' levels as absorb=" if names else "no effects"
        )
        raise InputError(f"this model absorbed {expected_effects}")
    if set(shard.absorbed) == set(names):
        return shard
    return replace(shard, absorbed=dict(zip(names, shard.absorbed.values(), strict=True)))
