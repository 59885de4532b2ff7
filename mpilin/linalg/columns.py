"""Shifting and zeroing columns of X."""

import numpy as np

from mpilin.linalg.column_statistics import compute_statistics
from mpilin.linalg.matrix import Matrix
from mpilin.linalg.reshape import to_sparse
from mpilin.linalg.storage.blocks import Block, overridable

# Below this ratio of standard deviation to mean, a variance computed from sums of squares suffers cancellation.
_MIN_RELATIVE_STD = 1e-2


def compute_exact_shifts(matrix: Matrix, weight: np.ndarray) -> np.ndarray | None:
    """Return the shift to subtract from each column whose mean is large relative to its spread. Collective.

    The result is 0 for the other columns, and may be None if no column needs a shift. A free intercept absorbs the
    shifts. Each is one of the column's values, within a factor of two of all the others, so that the subtraction is
    exact in the stored dtype.
    """
    if matrix.is_ones:
        return None
    _, sums, squares = matrix.compute_moments(weight, weight)
    total_weight = matrix.row_comm.allreduce_sum(weight.sum())
    if not matrix.comm.allreduce_max((squares * total_weight < (1 + _MIN_RELATIVE_STD**2) * sums**2).any()):
        return None
    mean, variance, minimum, maximum, *_ = compute_statistics(matrix, weight)
    inner_extreme = np.where(minimum > 0, minimum, maximum)
    outer_extreme = np.where(minimum > 0, maximum, minimum)
    needs_shift = (
        (variance < (_MIN_RELATIVE_STD * mean) ** 2)
        & (inner_extreme * outer_extreme > 0)
        & (np.abs(outer_extreme) <= 2 * np.abs(inner_extreme))
    )
    return np.where(needs_shift, inner_extreme, 0)


@overridable
def shift_columns(block: Block, shifts: np.ndarray, inplace: bool) -> Block:
    """Return the row-major `block` with `shifts[j]` subtracted from the stored entries of each column j."""
    if not block.is_resident:
        return block.with_transform(lambda chunk: shift_columns(chunk, shifts, True))
    values = block.values if inplace else block.values.copy()
    shifts = shifts.astype(values.dtype)
    if block.is_dense:
        values -= shifts
    else:
        entry_indices = np.flatnonzero((shifts != 0)[block.indices])
        values[entry_indices] -= shifts[block.indices[entry_indices]]
    return block._replace(values=values)


@overridable
def zero_columns(block: Block, column_mask: np.ndarray, inplace: bool) -> Block:
    """Return the row-major `block` with zeros in the columns where `column_mask` is true."""
    if not block.is_resident:
        return block.with_transform(lambda chunk: zero_columns(chunk, column_mask, True))
    explicit_block = block if block.is_dense else to_sparse(block)
    values = explicit_block.values if inplace else explicit_block.values.copy()
    values[..., column_mask if explicit_block.is_dense else column_mask[explicit_block.indices]] = 0
    return explicit_block._replace(values=values)
