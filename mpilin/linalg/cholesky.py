"""Cholesky solver for positive semidefinite matrices that may be badly scaled."""

import numpy as np

from mpilin.linalg.lapack import load_scipy_linalg


class Cholesky:
    """Cholesky factorisation of a matrix that is first scaled to a unit diagonal.

    An unknown whose diagonal entry is 0 is 0 in every solution.
    """

    def __init__(self, matrix: np.ndarray, jitter: float) -> None:
        """Factorise `matrix`, overwriting it. `jitter` is added to the unit diagonal, and grows until that succeeds."""
        diagonal = matrix.diagonal()
        self._scale = np.divide(1, np.sqrt(np.abs(diagonal)), out=np.zeros(len(matrix)), where=diagonal > 0)
        matrix *= self._scale
        matrix *= self._scale[:, None]
        self._lower = matrix
        has_failed = len(matrix) > 0
        while has_failed and jitter < len(matrix):
            np.fill_diagonal(matrix, 1 + jitter)
            self._lower, has_failed = load_scipy_linalg().lapack.dpotrf(matrix.T, lower=True, clean=False)
            jitter *= 30
        if has_failed:
            self._lower = np.eye(len(matrix))

    def compute_inverse_factor(self) -> np.ndarray:
        """Return the upper triangular T for which `T @ T.T` is the inverse of the matrix."""
        return self._scale[:, None] * np.tril(load_scipy_linalg().lapack.dtrtri(self._lower, lower=True)[0]).T

    def solve(self, rhs: np.ndarray) -> np.ndarray:
        """Return the vector x that solves `matrix @ x = rhs`."""
        if not len(rhs):
            return rhs.copy()
        forward_solution = load_scipy_linalg().blas.dtrsv(self._lower, self._scale * rhs, lower=True)
        return self._scale * load_scipy_linalg().blas.dtrsv(self._lower, forward_solution, lower=True, trans=True)
