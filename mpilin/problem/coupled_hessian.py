"""Dense Hessians of a loss that couples rows, built from Hessian-vector products."""

from collections.abc import Iterator

import numpy as np

from mpilin.linalg.products import transpose_matvec
from mpilin.linalg.reshape import to_dense_array
from mpilin.linalg.storage.blocks import get_major_size
from mpilin.linalg.submatrix import Submatrix
from mpilin.parallel.communicator import Communicator
from mpilin.problem.loss import NO_PARAMETERS, Loss, LossDerivatives

_MIN_BATCH_COLUMNS = 4
_MAX_BATCH_COLUMNS = 16
_BATCH_ENTRIES = 1 << 20  # rows x columns per batch, unless that gives fewer than _MIN_BATCH_COLUMNS
_BATCH_COPIES = 12  # peak number of batch-sized arrays during a Hessian product


def _choose_batch_size(row_count: float) -> int:
    return int(np.clip(_BATCH_ENTRIES // max(row_count, 1), _MIN_BATCH_COLUMNS, _MAX_BATCH_COLUMNS))


def count_batch_vectors(row_count: float, column_count: int) -> int:
    """Return the peak number of vectors of length `row_count` in a Hessian product with one batch of columns."""
    return _BATCH_COPIES * min(_choose_batch_size(row_count), column_count)


def _expand_rows(values: np.ndarray, rows: np.ndarray, row_count: int) -> np.ndarray:
    """Return an array of `row_count` rows with `values` at the ascending indices `rows`, and 0 elsewhere."""
    if len(rows) == row_count:
        return values
    expanded = np.zeros((row_count, values.shape[1]))
    expanded[rows] = values
    return expanded


def iterate_column_batches(
    design: np.ndarray, submatrix: Submatrix, centre: np.ndarray, column_comm: Communicator
) -> Iterator[np.ndarray]:
    """Yield `design`, then dense batches of the `submatrix` columns minus `centre`, over all local rows.

    Rows outside `submatrix` are 0. All ranks of `column_comm` share their rows, and get equal batches. Collective.
    """
    batch_size = _choose_batch_size(submatrix.comm.allreduce_max(len(design)))
    yield design
    indices = np.arange(submatrix.column_count) if submatrix.block_columns is None else submatrix.block_columns
    for first in range(0, submatrix.column_count, batch_size):
        batch = slice(first, first + batch_size)
        values = to_dense_array(submatrix.block, submatrix.block_rows, indices[batch]) - centre[batch]
        values = _expand_rows(values, submatrix.rows, len(design))
        yield column_comm.allreduce_sum_inplace(values) if column_comm.size > 1 else values


def compute_coupled_hessian(
    loss: Loss,
    derivatives: LossDerivatives,
    design: np.ndarray,
    submatrix: Submatrix,
    centre: np.ndarray,
    column_comm: Communicator,
) -> np.ndarray:
    """Return the loss's Hessian in the coefficients of `design` and of `submatrix` minus `centre`. Collective."""
    hessian_columns = []
    for batch in iterate_column_batches(design, submatrix, centre, column_comm):
        if batch.shape[1]:
            change = loss.hessian_matvec(derivatives, batch, NO_PARAMETERS)[0]
            rows = slice(None) if len(submatrix.rows) == len(design) else submatrix.rows
            change = change[rows]
            block_change = _expand_rows(change, submatrix.block_rows, get_major_size(submatrix.block))
            products = transpose_matvec(submatrix.block, block_change)[
                slice(None) if submatrix.block_columns is None else submatrix.block_columns
            ]
            hessian_columns.append(
                np.vstack([design[rows].T @ change, products - np.outer(centre, change.sum(axis=0))])
            )
    hessian = submatrix.comm.allreduce_sum_inplace(np.hstack(hessian_columns)) if hessian_columns else np.zeros((0, 0))
    return (hessian + hessian.T) / 2
