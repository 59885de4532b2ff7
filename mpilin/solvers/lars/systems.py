"""Solvers for G d = s, updated as features enter and exit the active set.

G is the Gram matrix of the active features, s the signs of their correlations, and d the path direction.
"""

from abc import ABC, abstractmethod

import numpy as np

from mpilin.jit.compile import kernel
from mpilin.parallel import threads
from mpilin.parallel.communicator import Communicator

# A column is dependent if at most this fraction of its squared norm is outside the span of the active columns.
DEPENDENCE_TOLERANCE = 1e-12
_GROWTH_FACTOR = 1.2  # of a buffer's capacity when it is full


class SystemAccuracyError(Exception):
    """The active system cannot be solved accurately enough to continue the path."""


class ActiveSystem(ABC):
    """The active features' linear system. Updates and solves are collective, with vectors replicated on all ranks."""

    name: str
    relative_error = 1e-12  # error bound of a correlation, relative to its largest possible value
    size = 0
    residual: float | None = None  # relative residual of the last solve, if the method is iterative

    @staticmethod
    @abstractmethod
    def estimate_bytes(size: int, rank_count: int) -> float:
        """Return the peak bytes per rank for `size` active features."""

    @abstractmethod
    def add_feature(self, feature: int, gram_row: np.ndarray) -> bool:
        """Add `feature`; if it is linearly dependent, return False and leave the system unchanged.

        `gram_row` holds its dot products with the active columns, followed by its squared norm.
        """

    @abstractmethod
    def remove_feature(self, active_index: int) -> None:
        """Remove the feature at `active_index` in the order of entry."""

    @abstractmethod
    def solve(self, signs: np.ndarray) -> np.ndarray:
        """Return the direction d with G d = `signs`. A feature's sign must not change while it is active."""


@kernel
def _solve_lower_triangular(packed_factor: np.ndarray, vector: np.ndarray, solved_prefix: np.ndarray) -> np.ndarray:
    """Solve L x = `vector` by forward substitution, given the leading entries of x in `solved_prefix`."""
    out = vector.copy()
    for row in range(len(solved_prefix)):
        out[row] = solved_prefix[row]
    for row in range(len(solved_prefix), len(out)):
        factor_row = packed_factor[row * (row + 1) // 2 :]
        total = 0.0
        for column in range(row):
            total += factor_row[column] * out[column]
        out[row] = (out[row] - total) / factor_row[row]
    return out


@kernel
def _solve_upper_triangular(packed_factor: np.ndarray, vector: np.ndarray) -> np.ndarray:
    out = vector.copy()
    for row in range(len(out) - 1, -1, -1):
        factor_row = packed_factor[row * (row + 1) // 2 :]
        out[row] = value = out[row] / factor_row[row]
        for column in range(row):
            out[column] -= value * factor_row[column]
    return out


@kernel
def _delete_row(packed_factor: np.ndarray, size: int, deleted_row: int) -> None:
    """Delete `deleted_row` from the factor in place, and restore its triangular form by Givens rotations."""
    cosines = np.empty(size)
    sines = np.empty(size)
    for row in range(deleted_row, size - 1):
        new_row = packed_factor[row * (row + 1) // 2 :]
        old_row = packed_factor[(row + 1) * (row + 2) // 2 :]
        for column in range(deleted_row):
            new_row[column] = old_row[column]
        carry = old_row[deleted_row]
        for column in range(deleted_row, row):
            new_row[column] = cosines[column] * carry + sines[column] * old_row[column + 1]
            carry = cosines[column] * old_row[column + 1] - sines[column] * carry
        new_row[row] = np.hypot(carry, old_row[row + 1])
        cosines[row] = carry / new_row[row]
        sines[row] = old_row[row + 1] / new_row[row]


class CholeskySystem(ActiveSystem):
    """The Cholesky factorisation G = L L', replicated on every rank, with L in packed row-major storage."""

    name = "local"

    def __init__(self, comm: Communicator) -> None:
        self._comm = comm
        self._packed_factor = np.zeros(0)
        self._forward_solution = np.zeros(0)  # solution of L x = signs, which stays valid as features enter

    @staticmethod
    def estimate_bytes(size: int, rank_count: int) -> float:
        """Return the bytes of the packed factor for `size` features, including its growth capacity."""
        return 4 * _GROWTH_FACTOR * size**2

    def add_feature(self, feature: int, gram_row: np.ndarray) -> bool:
        """Append a row to L; return False if the pivot shows that the feature is dependent."""
        row = _solve_lower_triangular(self._packed_factor, gram_row[:-1], np.zeros(0))
        pivot = self._comm.broadcast_if_heterogeneous(float(gram_row[-1] - row @ row))
        if not self._comm.broadcast_if_heterogeneous(bool(pivot > DEPENDENCE_TOLERANCE * gram_row[-1])):
            return False
        start = self.size * (self.size + 1) // 2
        diagonal_index = start + self.size
        if diagonal_index >= len(self._packed_factor):
            self._packed_factor.resize(int(_GROWTH_FACTOR * diagonal_index) + 1, refcheck=False)
        self._packed_factor[start:diagonal_index] = row
        self._packed_factor[diagonal_index] = np.sqrt(pivot)
        self.size += 1
        return True

    def remove_feature(self, active_index: int) -> None:
        """Delete the row of L at `active_index`, and truncate the cached forward solution."""
        _delete_row(self._packed_factor, self.size, active_index)
        self._forward_solution = self._forward_solution[:active_index]
        self.size -= 1

    def solve(self, signs: np.ndarray) -> np.ndarray:
        """Solve G d = `signs`, reusing the forward substitution of the previous call."""
        self._forward_solution = _solve_lower_triangular(self._packed_factor, signs, self._forward_solution)
        return _solve_upper_triangular(self._packed_factor, self._forward_solution)

    def solve_rhs(self, vector: np.ndarray) -> np.ndarray:
        """Solve G x = `vector` for an arbitrary right-hand side."""
        return _solve_upper_triangular(
            self._packed_factor, _solve_lower_triangular(self._packed_factor, vector, np.zeros(0))
        )


@kernel
def _apply_reflection(rows: np.ndarray, scales: np.ndarray, vector: np.ndarray, deleted_column: int) -> None:
    """Subtract `outer(scales, vector)` from `rows` in place, and delete `deleted_column` by shifting left."""
    for row in range(len(rows)):
        for column in range(len(vector)):
            rows[row, column] -= scales[row] * vector[column]
        for column in range(deleted_column, len(vector) - 1):
            rows[row, column] = rows[row, column + 1]
        rows[row, len(vector) - 1] = 0


class DistributedSystem(ActiveSystem):
    """The factorisation inv(G) = T'T, with T's rows distributed cyclically. Each operation is one allreduce.

    The rows of T combine the active columns into an orthonormal basis, so reflecting the rows leaves T'T unchanged.
    """

    name = "distributed"

    def __init__(self, comm: Communicator) -> None:
        self._comm = comm
        self._buffer = np.zeros((0, 0))

    @staticmethod
    def estimate_bytes(size: int, rank_count: int) -> float:
        """Return the bytes of one rank's rows of T for `size` features, including their growth capacity."""
        return 8 * (_GROWTH_FACTOR * size) ** 2 / rank_count

    def _get_local_rows(self) -> np.ndarray:
        return self._buffer[: len(range(self._comm.rank, self.size, self._comm.size))]

    def _apply_inverse(self, vector: np.ndarray) -> tuple[np.ndarray, float]:
        """Return `T.T @ T @ vector` and the squared norm of `T @ vector`."""

        def multiply_rows(rows: np.ndarray) -> np.ndarray:
            product = rows @ vector
            return np.append(product @ rows, product @ product)

        sums = self._comm.allreduce_sum_inplace(
            np.sum(
                threads.map_slices(multiply_rows, [self._get_local_rows()[:, : self.size]], cost=self.size / 2), axis=0
            )
        )
        return sums[:-1], sums[-1]

    def add_feature(self, feature: int, gram_row: np.ndarray) -> bool:
        """Append a row to T by Gram-Schmidt; return False if the pivot shows that the feature is dependent."""
        coefficients, explained_squared_norm = self._apply_inverse(gram_row[:-1])
        pivot = gram_row[-1] - explained_squared_norm
        if not pivot > DEPENDENCE_TOLERANCE * gram_row[-1]:
            return False
        if self.size == self._buffer.shape[1]:
            rows = self._get_local_rows()
            capacity = int(_GROWTH_FACTOR * self.size) + 1
            self._buffer = np.zeros((capacity // self._comm.size + 1, capacity))
            self._buffer[: len(rows), : self.size] = rows
        row, owner_rank = divmod(self.size, self._comm.size)
        self.size += 1
        if owner_rank == self._comm.rank:
            self._buffer[row, : self.size] = np.append(-coefficients, 1) / np.sqrt(pivot)
        return True

    def remove_feature(self, active_index: int) -> None:
        """Confine column `active_index` of T to the last row by a Householder reflection, and delete both."""
        rows = self._get_local_rows()
        size = self.size
        reflector = rows[:, active_index].copy()
        owns_last_row = (size - 1) % self._comm.size == self._comm.rank
        inverse_gram_column, last_row = self._comm.allreduce_sums(
            reflector @ rows[:, :size], rows[-1, :size] if owns_last_row else np.zeros(size)
        )
        signed_norm = np.copysign(np.sqrt(inverse_gram_column[active_index]), last_row[active_index])
        scales = reflector / (signed_norm * (signed_norm + last_row[active_index]))
        threads.map_slices(
            _apply_reflection, (rows, scales), inverse_gram_column + signed_norm * last_row, active_index, cost=size / 2
        )
        self.size -= 1

    def solve(self, signs: np.ndarray) -> np.ndarray:
        """Return `T.T @ T @ signs`."""
        return self._apply_inverse(signs)[0]
