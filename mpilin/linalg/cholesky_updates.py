"""Kernels that update a Cholesky factor in O(size^2), instead of computing it again.

The factor is the upper triangle R of `factor[:size, :size]`, for the matrix R' R. Inner loops run along its rows.
"""

import math

import numpy as np

from mpilin.jit.compile import inline

_MIN_PIVOT_FRACTION = 1e-14  # of the diagonal entry; below it, a squared pivot is rounding error


@inline
def _substitute_forward(factor: np.ndarray, size: int, vector: np.ndarray) -> None:
    for row in range(size):
        value = vector[row] = vector[row] / factor[row, row]
        for column in range(np.uint64(row + 1), np.uint64(size)):
            vector[column] -= value * factor[row, column]


@inline
def solve_inplace(factor: np.ndarray, size: int, vector: np.ndarray) -> None:
    """Overwrite `vector` with the x that solves R' R x = `vector`."""
    _substitute_forward(factor, size, vector)
    for row in range(size - 1, -1, -1):
        total = 0.0
        for column in range(np.uint64(row + 1), np.uint64(size)):
            total += factor[row, column] * vector[column]
        vector[row] = (vector[row] - total) / factor[row, row]


@inline
def append_column(factor: np.ndarray, size: int, column: np.ndarray, diagonal: float) -> None:
    """Extend the matrix by the off-diagonal entries `column`, which is overwritten, and a positive `diagonal`."""
    _substitute_forward(factor, size, column)
    squared_pivot = diagonal
    for row in range(size):
        factor[row, size] = column[row]
        squared_pivot -= column[row] * column[row]
    factor[size, size] = math.sqrt(max(squared_pivot, _MIN_PIVOT_FRACTION * diagonal))


@inline
def delete_column(factor: np.ndarray, size: int, index: int) -> None:
    """Remove row and column `index` from the matrix, by Givens rotations."""
    for row in range(size):
        for column in range(np.uint64(max(index, row - 1)), np.uint64(size - 1)):
            factor[row, column] = factor[row, column + np.uint64(1)]
    for row in range(index, size - 1):
        norm = math.sqrt(factor[row, row] ** 2 + factor[row + 1, row] ** 2)
        cosine = factor[row, row] / norm
        sine = factor[row + 1, row] / norm
        for column in range(np.uint64(row), np.uint64(size - 1)):
            upper = factor[row, column]
            lower = factor[row + 1, column]
            factor[row, column] = cosine * upper + sine * lower
            factor[row + 1, column] = cosine * lower - sine * upper


@inline
def add_outer_product(factor: np.ndarray, size: int, vector: np.ndarray, sign: float) -> bool:
    """Add `sign * outer(vector, vector)` to the matrix, overwriting `vector`.

    Return False, and leave the factor invalid, if the result is not numerically positive definite.
    """
    for row in range(size):
        sine = vector[row] / factor[row, row]
        squared_cosine = 1 + sign * sine * sine
        if not squared_cosine > _MIN_PIVOT_FRACTION:
            return False
        cosine = math.sqrt(squared_cosine)
        inverse_cosine = 1 / cosine
        factor[row, row] *= cosine
        for column in range(np.uint64(row + 1), np.uint64(size)):
            value = factor[row, column] = (factor[row, column] + sign * sine * vector[column]) * inverse_cosine
            vector[column] = cosine * vector[column] - sine * value
    return True
