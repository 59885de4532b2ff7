"""Tables in HDF5: the output of `convert`, and pandas' fixed and table formats. Pickles are never loaded."""

import json
import pickletools
import re
from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any

import h5py
import numpy as np

from mpilin.data.column_values import CodedColumn, Column, ColumnType, normalize_integer_text, parse_float
from mpilin.errors import InputError
from mpilin.io.formats.hierarchy import get_attribute
from mpilin.io.formats.store import StoredTable, as_column, as_strings

# Attributes of a converted table's X: the name of the levels group, and the roles and schema as JSON.
# The first release wrote no schema.
LEVELS_ATTRIBUTE = "levels"
ROLES_ATTRIBUTE = "roles"
SCHEMA_ATTRIBUTE = "schema"
_SAMPLE_ROWS = 4096
_TIME_DTYPES = ("datetime64", "timedelta64")


def _decode_categorical(codes: np.ndarray, levels: list[str]) -> CodedColumn:
    if (codes >= len(levels)).any() or (codes < -1).any():
        raise ValueError("a category code is out of range")
    return CodedColumn(np.nan_to_num(codes, nan=-1).astype(np.int64), levels)


def _is_text(level: str) -> bool:
    return parse_float(level) is None or normalize_integer_text(level) != level


def open_converted_table(X: h5py.Dataset) -> StoredTable:
    """Return the table that `convert` wrote around the dataset `X`: its feature columns, then its role columns."""
    file = X.file
    feature_count = X.shape[1]
    names = as_strings(file["feature_names"][:]).tolist()
    roles = json.loads(get_attribute(X, ROLES_ATTRIBUTE))
    levels = {
        int(column_index): as_strings(dataset[:]).tolist()
        for column_index, dataset in file[get_attribute(X, LEVELS_ATTRIBUTE)].items()
    }
    role_datasets = {name: file[role] for role, name in roles.items()}
    vectors = list(role_datasets.values())
    if len(names) != feature_count or any(vector.shape != X.shape[:1] for vector in vectors):
        raise ValueError(f"its feature names or labels do not match X, which has shape {X.shape}")

    def read(row_slice: slice) -> Callable[[int], Column]:
        values = X[row_slice]

        def get_column(column_index: int) -> Column:
            if column_index >= feature_count:
                return as_column(vectors[column_index - feature_count][row_slice])
            return (
                _decode_categorical(values[:, column_index], levels[column_index])
                if column_index in levels
                else values[:, column_index]
            )

        return get_column

    schema = json.loads(get_attribute(X, SCHEMA_ATTRIBUTE) or "{}")
    times = schema.get("times", {})
    orders = schema.get("orders", {})
    types = list[Any]()
    declared_categories = schema.get("declared_categories")  # absent where missing markers were stored as levels
    for column_index, name in enumerate([*names, *role_datasets]):
        if column_index in levels or (
            column_index >= feature_count and vectors[column_index - feature_count].dtype.kind == "O"
        ):
            is_spelling_significant = column_index not in levels or any(map(_is_text, levels[column_index]))
            is_verbatim = name in schema["verbatim"] if schema else is_spelling_significant
            types.append(
                ColumnType(
                    "text",
                    is_verbatim,
                    orders.get(name, ()),
                    is_literal=declared_categories is not None,
                    is_declared_category=name in (declared_categories or ()),
                )
            )
        else:
            types.append(
                ColumnType(
                    "times" if name in times else "numbers", False, orders.get(name, ()), date_order=times.get(name)
                )
            )
    return StoredTable([*names, *role_datasets], types, len(X), read, roles)


def _scan_pickle_literals(pickle: Any) -> list[Any]:
    """Return the strings, integers and booleans in `pickle`, in order, without executing it."""
    literals: list[Any] = []
    memo: dict[Any, Any] = {}
    for opcode, argument, _ in pickletools.genops(bytes(pickle)):
        if opcode.name.endswith(("UNICODE", "STRING", "INT")):
            literals.append(argument)
        elif opcode.name == "PUT":
            memo[argument] = literals[-1] if literals else None
        elif opcode.name == "GET":
            literals.append(memo.get(argument))
    return literals


def _read_raw_rows(dataset: h5py.Dataset, row_slice: slice) -> np.ndarray:
    """Read `row_slice` without type conversion: pandas stores booleans as bit fields, which HDF5 cannot convert."""
    start, stop, _ = row_slice.indices(len(dataset))
    stored_type = dataset.id.get_type()
    values = np.empty((stop - start, *dataset.shape[1:]), dataset.dtype)
    if values.dtype.hasobject or stored_type.get_size() != values.itemsize or not values.size:
        return dataset[row_slice]
    file_space = dataset.id.get_space()
    file_space.select_hyperslab((start, *[0] * (values.ndim - 1)), values.shape)
    dataset.id.read(h5py.h5s.create_simple(values.shape), file_space, values, stored_type)
    return values


def _to_time_values(values: np.ndarray, declared_dtype: str) -> np.ndarray:
    """View `values` as `declared_dtype` if it is temporal; pandas stores times as integers, in UTC."""
    if not declared_dtype.startswith(_TIME_DTYPES):
        return values
    unit_match = re.search(r"\[(\w+)", declared_dtype)
    return values.view(f"{declared_dtype.partition('[')[0]}[{unit_match[1] if unit_match else 'ns'}]")


def _open_appendable_table(group: h5py.Group) -> StoredTable:
    table = group["table"]
    columns = []
    types = list[Any]()
    index_names = (
        _scan_pickle_literals(group.attrs["levels"]) if "multiframe" in get_attribute(group, "table_type") else []
    )
    info_literals = _scan_pickle_literals(group.attrs["info"]) if "info" in group.attrs else []
    ordered_fields = {
        info_literals[position - 1]
        for position in range(1, len(info_literals) - 1)
        if info_literals[position : position + 2] == ["ordered", True]
    }

    def extract_values(rows: np.ndarray, field: str, block_column: int) -> np.ndarray:
        values = rows[field] if rows[field].ndim == 1 else rows[field][:, block_column]
        return np.where(values == b"nan", b"", values) if values.dtype.kind == "S" else values

    def iterate_cells(field: str, block_column: int) -> Iterator[list[str]]:
        for start in range(0, len(table), _SAMPLE_ROWS):
            rows = _read_raw_rows(table, slice(start, start + _SAMPLE_ROWS))
            yield as_strings(np.unique(extract_values(rows, field, block_column))).tolist()

    for field in table.dtype.names[1:]:  # field 0 is the index
        names = [str(literal) for literal in _scan_pickle_literals(table.attrs[f"{field}_kind"])]
        levels = None
        if len(names) != np.prod(table.dtype[field].shape):
            raise ValueError(f"the names of the columns in {field} are neither text nor integers")
        declared_dtype = get_attribute(table, f"{field}_dtype")
        column_type = ColumnType("times" if declared_dtype.startswith(_TIME_DTYPES) else "numbers")
        if get_attribute(table, f"{field}_meta") == "category":
            stored_levels = group[f"meta/{field}/meta/table"]["values"]
            levels = as_strings(stored_levels).astype(str).tolist()
            is_text = stored_levels.dtype.kind == "S"
            order = (
                [level if is_text else normalize_integer_text(level) for level in levels]
                if field in ordered_fields
                else ()
            )
            column_type = ColumnType("text" if is_text else "codes", is_text, order)
        for block_column, name in enumerate(names):
            if table.dtype[field].base.kind == "S":
                column_type = ColumnType(
                    "text", is_verbatim=True, iterate_cells=partial(iterate_cells, field, block_column)
                )
            columns.append((name, field, block_column, levels, declared_dtype))
            types.append(column_type._replace(is_index=name in index_names))

    def read(row_slice: slice) -> Callable[[int], Column]:
        rows = _read_raw_rows(table, row_slice)

        def get_column(column_index: int) -> Column:
            _, field, block_column, levels, declared_dtype = columns[column_index]
            values = extract_values(rows, field, block_column)
            if levels is not None:
                return _decode_categorical(values, levels)
            return (
                _to_time_values(values, declared_dtype)
                if declared_dtype.startswith(_TIME_DTYPES)
                else as_column(values)
            )

        return get_column

    return StoredTable([name for name, *_ in columns], types, len(table), read)


def _open_fixed_table(path: str, group: h5py.Group) -> StoredTable:
    names = as_strings(group["axis0"][:]).astype(str).tolist()
    column_locations = {}
    for block_index in range(int(group.attrs["nblocks"])):
        for block_column, name in enumerate(as_strings(group[f"block{block_index}_items"][:]).astype(str)):
            column_locations[name] = group[f"block{block_index}_values"], block_column

    def read(row_slice: slice) -> Callable[[int], Column]:
        read_block = cache(lambda block: _read_raw_rows(block, row_slice))

        def get_column(column_index: int) -> Column:
            block, block_column = column_locations[names[column_index]]
            if block.dtype.kind == "O":
                raise InputError(
                    f"{path}: column {names[column_index]} is stored as a pickle, "
                    "which could run any code and is never loaded; "
                    f'pass --drop {names[column_index]}, or save the table with format="table" or as Parquet'
                )
            return _to_time_values(read_block(block)[:, block_column], get_attribute(block, "value_type"))

        return get_column

    def infer_column_type(block: h5py.Dataset) -> Any:
        if get_attribute(block, "value_type").startswith(_TIME_DTYPES):
            return ColumnType("times")
        return ColumnType("text" if block.dtype.kind == "O" else "numbers")

    return StoredTable(
        names, [infer_column_type(column_locations[name][0]) for name in names], len(group["axis1"]), read
    )


def open_pandas_table(path: str, group: h5py.Group) -> StoredTable:
    """Return the pandas data frame in `group` as a table, raising `InputError` for any other pandas object."""
    pandas_type = get_attribute(group, "pandas_type")
    if pandas_type not in ("frame", "frame_table"):
        raise InputError(f"{path}: {group.name} is a pandas {pandas_type}, not a data frame")
    return _open_fixed_table(path, group) if pandas_type == "frame" else _open_appendable_table(group)
