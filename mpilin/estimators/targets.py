"""Conversion of a multi-target `y` of shape (rows, targets): an array, a sparse matrix or a data frame."""

from dataclasses import replace
from typing import Any

import numpy as np
import scipy.sparse

from mpilin.data.shard import Shard
from mpilin.errors import InputError
from mpilin.estimators import inputs
from mpilin.io.reading.concatenation import concatenate_shards
from mpilin.io.reading.targets import as_targets, assemble_targets, check_target_count
from mpilin.io.source import ReadOptions
from mpilin.io.validation import array_checks
from mpilin.parallel.communicator import Communicator


def count_targets(y: Any) -> int:
    """Return the number of columns of `y`, or 0 if it has one label per row."""
    shape = y.shape if hasattr(y, "shape") else np.asarray(y).shape
    return shape[1] if len(shape) == 2 and shape[1] > 1 else 0


def _convert_column(values: np.ndarray, name: str) -> np.ndarray:
    """Convert an object or string column, with None or NaN for missing values, to str or float64."""
    cells = [np.nan if cell is None else cell for cell in values.tolist()]
    if any(isinstance(cell, str | bytes) for cell in cells):
        strings = (cell.decode() if isinstance(cell, bytes) else str(cell) if cell == cell else "" for cell in cells)
        return np.array(list(strings), str)
    numbers = np.array(cells, np.float64)
    array_checks.validate_numbers(
        np.where(np.isnan(numbers), 0, numbers), lambda row_index: f"y[{row_index}], target {name}"
    )
    return numbers


def _with_local_targets(shard: Shard, y: Any, is_columnwise: bool) -> Shard:
    names = list(map(str, y.columns)) if inputs.is_frame(y) else None
    if names:
        y = y.to_numpy(object if is_columnwise else np.float64, na_value=np.nan)
    check_target_count(y.shape[1], "y")
    if y.shape[0] != shard.local_row_count:
        raise InputError(f"y has {y.shape[0]:,} rows, but X has {shard.local_row_count:,}")
    if not is_columnwise:
        block = inputs.validate_block(inputs.zero_unweighted_nonfinite(y, shard.weight), "y", allow_missing=True)
        return replace(shard, targets=as_targets(block, array_checks.BlockLocator("y")), target_names=names)
    names = names or [str(target_index) for target_index in range(y.shape[1])]
    if len(set(names)) < len(names):
        raise InputError("y has duplicate column names; make them unique")
    return replace(
        shard,
        target_columns={name: _convert_column(y[:, target_index], name) for target_index, name in enumerate(names)},
    )


def with_targets(comm: Communicator, read_options: ReadOptions, shard: Shard, y: Any) -> Shard:
    """Return `shard` with the columns of the 2-D `y` as its validated targets. Collective."""
    with inputs.synchronize_errors(comm):
        if inputs.is_frame(y):
            y = y if hasattr(y, "iloc") else y.to_pandas()
        else:
            y = scipy.sparse.csr_array(y) if scipy.sparse.issparse(y) else np.asarray(y)
    is_numeric = inputs.is_numeric_frame(y) if inputs.is_frame(y) else y.dtype.kind in "biufc"
    inputs.check_equal_across_ranks(
        comm, targets=list(getattr(y, "columns", ())), **{"whether y is sparse": hasattr(y, "indptr")}
    )
    is_columnwise = bool(comm.allreduce_max(not is_numeric))
    with inputs.synchronize_errors(comm):
        shard = _with_local_targets(shard, y, is_columnwise)
    assemble_targets(comm, shard := concatenate_shards(comm, [shard], shard.features), read_options, "y")
    return shard
