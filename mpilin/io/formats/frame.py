"""Input from in-memory data frames: pandas, or any frame that has `to_pandas`."""

from decimal import Decimal
from functools import partial
from typing import Any

import numpy as np

from mpilin.data.column_values import CodedColumn, Column, ColumnType, normalize_integer_text
from mpilin.data.shard import Shard
from mpilin.errors import InputError
from mpilin.io.reading.concatenation import concatenate_shards
from mpilin.io.source import ReadOptions
from mpilin.io.tables.encoding import encode_table
from mpilin.io.tables.layout import TYPE_SAMPLE_SIZE, TableLayout
from mpilin.io.tables.names import make_entry_names
from mpilin.io.tables.times import is_time_column, strip_time_of_day
from mpilin.linalg.redistribute import to_common_storage
from mpilin.parallel.communicator import Communicator
from mpilin.parallel.distinct_strings import allreduce_counts

_SOURCE_NAME = "the data frame"
_SAMPLE_ROWS = 4096


def _factorize_series(series: Any) -> CodedColumn:
    try:
        codes, levels = series.factorize()
    except TypeError:
        raise InputError(
            f"column {series.name} of {_SOURCE_NAME} holds neither numbers nor text; pass it to --drop"
        ) from None
    return CodedColumn(codes, [_format_level(level) for level in levels])


def _format_level(level: Any) -> str:
    return level if isinstance(level, str) else normalize_integer_text(str(level))


def _convert_series(series: Any, layout: TableLayout, column_index: int) -> Column:
    dtype_kind = series.dtype.kind
    if dtype_kind == "c":
        raise InputError(f"Complex data not supported: column {series.name} of {_SOURCE_NAME}")
    if dtype_kind in "mM" and column_index in layout.time_columns and isinstance(series.values, np.ndarray):
        return series.values  # in UTC
    if dtype_kind in "iu" and not series.hasnans:
        return series.to_numpy(np.uint64 if dtype_kind == "u" else np.int64)
    if dtype_kind in "bf" or (dtype_kind in "iu" and not layout.needs_exact_integers(column_index)):
        return series.to_numpy(np.float64, na_value=np.nan)
    return _factorize_series(series)


def _find_first_valid(series: Any) -> Any:
    return series.iloc[int(series.notna().argmax())] if len(series) else None


def _infer_vector_length(series: Any) -> int:
    cell: Any = _find_first_valid(series) if series.dtype.kind == "O" else None
    is_vector = isinstance(cell, list | np.ndarray) and np.ndim(cell) == 1 and np.asarray(cell).dtype.kind in "biuf"
    return len(cell) if is_vector else 0


def _split_vector_column(series: Any, length: int) -> list[Any]:
    values = np.full((len(series), length), np.nan)
    for row in np.flatnonzero(series.notna()):
        if np.shape(cell := series.iloc[row]) != (length,):
            raise InputError(f"row {series.index[row]}, column {series.name} is not a vector of {length:,} numbers")
        values[row] = cell
    return [type(series)(column) for column in values.T]


def _infer_local_type(series: Any) -> tuple[ColumnType, list[str]] | None:
    """Return the type of this rank's `series` and a sample of any text, or None if it is numeric or all missing.

    A column that is all missing on this rank may have any type on the others.
    """
    dtype = series.dtype
    if dtype.kind in "biufc" or not series.notna().any():
        return None
    if dtype.kind in "mM":
        return ColumnType("times"), []
    if hasattr(dtype, "categories"):
        order = [_format_level(level) for level in dtype.categories] if dtype.ordered else ()
        return ColumnType("text", is_verbatim=dtype.categories.dtype.kind == "O", level_order=order), []
    cell = _find_first_valid(series)
    if isinstance(cell, Decimal):
        return None
    sample = (
        []
        if isinstance(cell, list | dict | np.ndarray)
        else _factorize_series(series.dropna().head(_SAMPLE_ROWS)).levels
    )
    return ColumnType("text", is_verbatim=isinstance(cell, str)), sample[:TYPE_SAMPLE_SIZE]


def _infer_column_types(comm: Communicator, columns: list[Any]) -> list[ColumnType]:
    """Return the type of each of `columns`, identical on all ranks. Collective."""
    with comm.synchronize_errors():
        local_types = [_infer_local_type(series) for series in columns]
    types = []
    for series, rank_results in zip(columns, zip(*comm.allgather(local_types), strict=True), strict=True):
        rank_types, samples = (
            zip(*filter(None, rank_results), strict=True) if any(rank_results) else ([ColumnType("numbers")], [])
        )
        cell_batches = [list(dict.fromkeys(cell for sample in samples for cell in sample))]
        if is_time_column(cell_batches[0]):  # only rows outside the sample may reveal the day/month order
            dates = {strip_time_of_day(cell) for cell in _factorize_series(series).levels}
            cell_batches.append(sorted(allreduce_counts(comm, dict.fromkeys(dates, 1))))
        types.append(
            rank_types[0]._replace(iterate_cells=partial(iter, cell_batches)) if cell_batches[0] else rank_types[0]
        )
    return types


def build_frame_shard(
    comm: Communicator, frame: Any, read_options: ReadOptions, weight: np.ndarray | None = None
) -> Shard:
    """Return the encoded shard of `frame`, which holds this rank's rows. Collective."""
    frame = (frame if hasattr(frame, "iloc") else frame.to_pandas()).infer_objects()
    named_series = [(str(name), series) for name, series in frame.items()]
    local_schema = [name for name, _ in named_series], [_infer_vector_length(series) for _, series in named_series]
    all_names, all_lengths = zip(*comm.allgather(local_schema), strict=True)
    if any(rank_names != all_names[0] for rank_names in all_names):
        raise InputError("the ranks' data frames must have the same columns, in the same order")
    names = []
    columns = []
    with comm.synchronize_errors():
        for (name, series), length in zip(named_series, np.max(all_lengths, axis=0), strict=True):
            length = 0 if name in read_options.options.drop else length
            names += make_entry_names(name, length) or [name]
            columns += _split_vector_column(series, length) if length else [series]
    # A frame has true nulls, so text such as "NA" is a level, unless a model trained on a file treats it as missing.
    types = [
        column_type._replace(is_literal=not read_options.reference_features)
        for column_type in _infer_column_types(comm, columns)
    ]
    with comm.synchronize_errors():
        layout = TableLayout(_SOURCE_NAME, read_options, names, types)
        shard = layout.parse_rows(
            lambda column_index: _convert_series(columns[column_index], layout, column_index),
            len(frame),
            lambda row: f"row {frame.index[row]}",
            weight,
        )
    if shard.assign_row_numbers(comm).row_count == 0:
        raise InputError(f"{_SOURCE_NAME} has no rows")
    shard = encode_table(comm, concatenate_shards(comm, [shard], shard.features), read_options, _SOURCE_NAME)
    shard.X = to_common_storage(comm, shard.release_matrix())
    return shard
