"""The L-BFGS correction pairs, and the search direction computed from them.

The two-loop recursion (Nocedal 1980) uses only inner products, so a direction needs one small allreduce however the
vectors are partitioned among ranks (Chen, Wang and Zhou, "Large-scale L-BFGS using MapReduce", 2014).
"""

import numpy as np

from mpilin.jit.compile import kernel
from mpilin.linalg import vectors
from mpilin.parallel import threads
from mpilin.parallel.communicator import Communicator

MAX_CORRECTION_PAIRS = 8
# Rows of `LbfgsHistory._changes` that follow the gradient differences.
_GRADIENT_ROW = MAX_CORRECTION_PAIRS
_RANK_ONE_ROW = MAX_CORRECTION_PAIRS + 1
_TILE_SIZE = 256  # entries per tile, so that one tile of every vector fits in the L1 cache
_ACCESSES_PER_ENTRY = 4  # cost of one entry across all vectors, in memory accesses


@kernel
def _compute_inner_products(
    start: int, stop: int, steps: np.ndarray, changes: np.ndarray, inverse_diagonal: np.ndarray
) -> np.ndarray:
    """Return two matrices of inner products over the entries from `start` to `stop`.

    The first is `steps @ changes.T` over the entries where `inverse_diagonal` is positive. The second is the upper
    triangle of `changes @ diag(inverse_diagonal) @ changes.T`.
    """
    out = np.zeros((2, len(changes), len(changes)))
    weighted = np.empty((2, _TILE_SIZE))
    for tile_start in range(start, stop, _TILE_SIZE):
        tile_stop = min(tile_start + _TILE_SIZE, stop)
        scale = inverse_diagonal[tile_start:tile_stop]
        for column in range(len(changes)):
            change = changes[column, tile_start:tile_stop]
            for index in range(len(scale)):
                weighted[0, index] = change[index] if scale[index] > 0 else 0.0
                weighted[1, index] = change[index] * scale[index]
            for term_index, rows in enumerate((steps, changes[: column + 1])):
                for row in range(len(rows)):
                    vector = rows[row, tile_start:tile_stop]
                    total = 0.0
                    for index in range(len(vector)):
                        total += vector[index] * weighted[term_index, index]
                    out[term_index, row, column] += total
    return out


@kernel
def _combine_vectors(
    start: int,
    stop: int,
    steps: np.ndarray,
    changes: np.ndarray,
    inverse_diagonal: np.ndarray,
    coefficients: np.ndarray,
    out: np.ndarray,
) -> None:
    for tile_start in range(start, stop, _TILE_SIZE):
        tile_stop = min(tile_start + _TILE_SIZE, stop)
        tile = out[tile_start:tile_stop]
        scale = inverse_diagonal[tile_start:tile_stop]
        tile[:] = 0
        for term_index, rows in enumerate((changes, steps)):
            for row in range(len(rows)):
                vector = rows[row, tile_start:tile_stop]
                coefficient = coefficients[term_index, row]
                for index in range(len(tile)):
                    tile[index] += coefficient * vector[index]
            for index in range(len(tile)):
                tile[index] *= scale[index] if term_index == 0 else np.float64(scale[index] > 0)


class LbfgsHistory:
    """The last `MAX_CORRECTION_PAIRS` pairs of a step and its gradient difference.

    Vectors have `length` local entries, of which the last `replicated_count` are identical on every rank.
    """

    def __init__(self, comm: Communicator, length: int, replicated_count: int) -> None:
        self._comm = comm
        self._owned_count = length - replicated_count if comm.rank else length
        self._steps = np.zeros((MAX_CORRECTION_PAIRS, length))
        self._changes = np.zeros((MAX_CORRECTION_PAIRS + 2, length))
        self._rank_one_term: np.ndarray | None = None
        self._order: list[int] = []  # row indices of the pairs, oldest first

    def __bool__(self) -> bool:
        return bool(self._order)

    def clear(self) -> None:
        """Discard all correction pairs."""
        self._order.clear()
        self._steps[:] = 0
        self._changes[:MAX_CORRECTION_PAIRS] = 0

    def remap_entries(
        self, length: int, replicated_count: int, old_indices: np.ndarray, new_indices: np.ndarray
    ) -> "LbfgsHistory":
        """Return a history for vectors of `length`, with `old_indices` moved to `new_indices` and 0 elsewhere."""
        history = LbfgsHistory(self._comm, length, replicated_count)
        for row in self._order:
            history._steps[row, new_indices] = self._steps[row, old_indices]
            history._changes[row, new_indices] = self._changes[row, old_indices]
        history._order = self._order
        return history

    def record_pair(
        self, x: np.ndarray, new_x: np.ndarray, gradient: np.ndarray, new_gradient: np.ndarray
    ) -> np.ndarray:
        """Store the pair s = `new_x - x`, y = `new_gradient - gradient`, evicting the oldest if full.

        Return this rank's terms of [s'g, s'y], where g is the gradient last passed to `compute_direction`.
        """
        row = self._order.pop(0) if len(self._order) == MAX_CORRECTION_PAIRS else len(self._order)
        self._order.append(row)
        step = self._steps[row]
        change = self._changes[row]

        def compute_differences(start: int, stop: int) -> list[float]:
            chunk = slice(start, stop)
            owned_chunk = slice(start, min(stop, self._owned_count))
            np.subtract(new_x[chunk], x[chunk], step[chunk])
            np.subtract(new_gradient[chunk], gradient[chunk], change[chunk])
            return [
                step[owned_chunk] @ self._changes[_GRADIENT_ROW, owned_chunk],
                step[owned_chunk] @ change[owned_chunk],
            ]

        return np.sum(threads.map_even_ranges(len(x), compute_differences, cost=2), axis=0)

    def compute_direction(
        self, gradient: np.ndarray, inverse_diagonal: np.ndarray, rank_one_term: np.ndarray | None
    ) -> np.ndarray:
        """Return the quasi-Newton direction, minus the approximate inverse Hessian times `gradient`. Collective.

        The initial Hessian is `diag(1 / inverse_diagonal) + outer(rank_one_term, rank_one_term)`. The direction is 0
        wherever `inverse_diagonal` is 0.
        """
        steps = self._steps[: len(self._order)]
        changes = self._changes
        vectors.copy(gradient, changes[_GRADIENT_ROW])
        if rank_one_term is not self._rank_one_term:
            vectors.copy(
                np.broadcast_to(0.0, len(gradient)) if rank_one_term is None else rank_one_term, changes[_RANK_ONE_ROW]
            )
            self._rank_one_term = rank_one_term
        partial_products = threads.map_even_ranges(
            self._owned_count,
            lambda start, stop: _compute_inner_products(start, stop, steps, changes, inverse_diagonal),
            _ACCESSES_PER_ENTRY,
        )
        cross_products, weighted_products = self._comm.allreduce_sums(*np.sum(partial_products, axis=0))
        weighted_products = weighted_products + np.triu(weighted_products, 1).T
        # Apply the rank-one term by the Sherman-Morrison formula.
        correction = weighted_products[_RANK_ONE_ROW] / (1 + weighted_products[_RANK_ONE_ROW, _RANK_ONE_ROW])
        weighted_products = weighted_products - np.outer(weighted_products[_RANK_ONE_ROW], correction)
        coefficients = np.zeros((2, len(changes)))
        curvature = cross_products.diagonal()
        change_factors, step_factors = coefficients
        valid_rows = [row for row in self._order if curvature[row] > 0 and weighted_products[row, row] > 0]
        change_factors[_GRADIENT_ROW] = -1
        for row in reversed(valid_rows):
            change_factors[row] = -(cross_products[row] @ change_factors) / curvature[row]
        alphas = -change_factors
        if valid_rows:
            change_factors *= curvature[valid_rows[-1]] / weighted_products[valid_rows[-1], valid_rows[-1]]
        for row in valid_rows:
            step_factors[row] = (
                alphas[row]
                - (weighted_products[row] @ change_factors + cross_products[:, row] @ step_factors) / curvature[row]
            )
        change_factors[_RANK_ONE_ROW] = -correction @ change_factors
        out = np.empty(len(gradient))
        self._comm.broadcast_if_heterogeneous(coefficients)
        threads.map_even_ranges(
            len(out),
            lambda start, stop: _combine_vectors(start, stop, steps, changes, inverse_diagonal, coefficients, out),
            _ACCESSES_PER_ENTRY,
        )
        return out
