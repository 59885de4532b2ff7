"""Exact minimisation of an explicit quadratic plus an elastic net with bounds, by a primal active-set method.

The face is the set of entries that are neither at 0 nor at a bound. Its Cholesky factor is updated as entries enter and
leave and as the Hessian receives BFGS corrections, so a solve near the previous one takes O(size^2) operations.
"""

from contextlib import suppress

import numpy as np

from mpilin.jit.compile import inline, kernel
from mpilin.linalg.cholesky_updates import add_outer_product, append_column, delete_column, solve_inplace
from mpilin.problem.penalty import LASSO, LOWER, RIDGE, UPPER, Penalty

_MAX_ROUNDS = 100  # each minimises over one face
# Entries join the face if their violation is this fraction of the largest; most of the others would leave again.
_ENTRY_FRACTION = 0.3
# A duplicate or complement of an active column has a gradient equal to the lasso weight, up to rounding error.
_TIE_TOLERANCE = 1e-12
_DAMPING_MARGIN = 300  # a relative pivot or violation within this multiple of the damping may be due to it alone
_DAMPING_GROWTH = 100  # after a solve that fails
_MAX_DAMPING = 1e-7
_DESCENT_TOLERANCE = 1e-9  # of a step's first-order terms
_MAX_SCALE_FACTOR = 1.3  # a larger change of curvature along a step is unlikely to hold in other directions
_MIN_CURVATURE_RATIO = 1e-3  # of observed to modelled curvature along a step, for a BFGS update


@inline
def _add_product(hessian: np.ndarray, change: np.ndarray, out: np.ndarray) -> None:
    for row in range(len(change)):
        if change[row] != 0:
            value = change[row]
            for column in range(len(out)):
                out[column] += value * hessian[row, column]


@inline
def _is_at_breakpoint(table: np.ndarray, w: np.ndarray, entry: int) -> bool:
    return w[entry] <= table[entry, LOWER] or w[entry] >= table[entry, UPPER] or (w[entry] == 0 < table[entry, LASSO])


@kernel
def _minimise_by_faces(
    hessian: np.ndarray,
    table: np.ndarray,
    gradient: np.ndarray,
    w: np.ndarray,
    factor: np.ndarray,
    face: np.ndarray,
    size: int,
    damping: float,
) -> int:
    """Update `w`, `gradient`, `factor` and `face[:size]` in place, and return the new size of the face."""
    entry_count = len(w)
    signs = np.zeros(entry_count)  # of the entries in the face; 0 for the others
    step, residual, change, violations = np.zeros((4, entry_count))
    is_tied = np.zeros(entry_count, np.bool_)
    has_new_tie = False
    for position in range(size - 1, -1, -1):
        entry = face[position]
        signs[entry] = 1.0 if w[entry] > 0 else -1.0
        if _is_at_breakpoint(table, w, entry):
            signs[entry] = 0.0
            delete_column(factor, size, position)
            size -= 1
            for later in range(position, size):
                face[later] = face[later + 1]
    for round_index in range(_MAX_ROUNDS):
        for position in range(size):
            entry = face[position]
            residual[position] = gradient[entry] + table[entry, RIDGE] * w[entry] + table[entry, LASSO] * signs[entry]
        for entry in range(entry_count):
            change[entry] = -w[entry]
        while size:  # step to the optimum of the face, or to its boundary
            for position in range(size):
                step[position] = -residual[position]
            solve_inplace(factor, size, step)
            step_length = 1.0
            blocking_position = -1
            blocking_value = 0.0
            for position in range(size):
                entry = face[position]
                boundary = table[entry, UPPER if step[position] > 0 else LOWER]
                if table[entry, LASSO] > 0 and signs[entry] * step[position] < 0 and signs[entry] * boundary < 0:
                    boundary = 0.0
                if abs(boundary - w[entry]) < step_length * abs(step[position]):
                    step_length = abs((boundary - w[entry]) / step[position])
                    blocking_position = position
                    blocking_value = boundary
            for position in range(size):
                w[face[position]] += step_length * step[position]
                residual[position] *= 1 - step_length
            if blocking_position < 0:
                break
            w[face[blocking_position]] = blocking_value
            signs[face[blocking_position]] = 0.0
            delete_column(factor, size, blocking_position)
            size -= 1
            for later in range(blocking_position, size):
                face[later] = face[later + 1]
                residual[later] = residual[later + 1]
        has_moved = False
        for entry in range(entry_count):
            change[entry] += w[entry]
            has_moved |= change[entry] != 0
        if round_index and not (has_moved or has_new_tie):
            break
        _add_product(hessian, change, gradient)
        max_violation = 0.0
        for entry in range(entry_count):
            slope = gradient[entry] + table[entry, RIDGE] * w[entry] + table[entry, LASSO] * np.sign(w[entry])
            excess = abs(slope) - table[entry, LASSO] * (_TIE_TOLERANCE + (w[entry] == 0))
            is_blocked = w[entry] <= table[entry, LOWER] if slope > 0 else w[entry] >= table[entry, UPPER]
            diagonal = hessian[entry, entry] + table[entry, RIDGE]
            can_enter = signs[entry] == 0 and excess > 0 and diagonal > 0 and not (is_blocked or is_tied[entry])
            violations[entry] = np.copysign(excess / np.sqrt(diagonal), -slope) if can_enter else 0.0
            max_violation = max(max_violation, abs(violations[entry]))
        if max_violation == 0:
            break
        optimal_size = size
        has_new_tie = False
        for entry in range(entry_count):
            is_optional = _is_at_breakpoint(table, w, entry)
            if abs(violations[entry]) <= _ENTRY_FRACTION * max_violation * is_optional:
                continue
            for position in range(size):
                step[position] = hessian[entry, face[position]]
            diagonal = hessian[entry, entry] + table[entry, RIDGE]
            append_column(factor, size, step, diagonal)
            # A column in the span of the face, such as a complementary indicator, may only replace another. Its
            # violation shows whether it should once the face is optimal; otherwise the two would share a coefficient.
            if is_optional and factor[size, size] ** 2 <= _DAMPING_MARGIN * damping * diagonal:
                excess = abs(violations[entry]) * np.sqrt(diagonal)
                is_tied[entry] = size == optimal_size and excess <= _DAMPING_MARGIN * damping * table[entry, LASSO]
                has_new_tie |= is_tied[entry]
                if is_tied[entry] or size > optimal_size:
                    continue
            signs[entry] = np.sign(w[entry] if w[entry] != 0 else violations[entry])
            face[size] = entry
            size += 1
    return size


@kernel
def _apply_bfgs_update(
    hessian: np.ndarray, step: np.ndarray, gradient_change: np.ndarray, factor: np.ndarray, face: np.ndarray, size: int
) -> int:
    """Update `hessian` and `factor` in place; return `size`, or 0 if the factor is no longer valid."""
    product, buffer = np.zeros((2, len(step)))
    _add_product(hessian, step, product)
    modelled_curvature = observed_curvature = 0.0
    for entry in range(len(step)):
        modelled_curvature += step[entry] * product[entry]
        observed_curvature += step[entry] * gradient_change[entry]
    if not 0 < _MIN_CURVATURE_RATIO * modelled_curvature < observed_curvature < np.inf:
        return size
    for row in range(len(step)):
        added = gradient_change[row] / observed_curvature
        removed = product[row] / modelled_curvature
        for column in range(len(step)):
            hessian[row, column] += added * gradient_change[column] - removed * product[column]
    for sign in (1.0, -1.0):
        vector = gradient_change if sign > 0 else product
        scale = 1 / np.sqrt(observed_curvature if sign > 0 else modelled_curvature)
        for position in range(size):
            buffer[position] = scale * vector[face[position]]
        if not add_outer_product(factor, size, buffer, sign):
            return 0
    return size


@kernel
def _is_descent(
    table: np.ndarray, w: np.ndarray, gradient: np.ndarray, new_w: np.ndarray, new_gradient: np.ndarray
) -> bool:
    """Return whether the step from `w` to `new_w` is finite and, beyond rounding error, does not increase the model."""
    increase = magnitude = 0.0
    for entry in range(len(w)):
        change = new_w[entry] - w[entry]
        slope = gradient[entry] + new_gradient[entry] + table[entry, RIDGE] * (w[entry] + new_w[entry])
        increase += change * slope / 2 + table[entry, LASSO] * (abs(new_w[entry]) - abs(w[entry]))
        magnitude += abs(change * gradient[entry])
    return increase <= _DESCENT_TOLERANCE * magnitude < np.inf


class QuadraticModel:
    """A symmetric positive semidefinite Hessian, with the factor of the face of its latest minimiser."""

    def __init__(self, hessian: np.ndarray, damping: float) -> None:
        """Take ownership of `hessian`, and multiply its diagonal by `1 + damping`, since columns may be collinear."""
        self.hessian = np.ascontiguousarray(hessian)
        np.fill_diagonal(self.hessian, (1 + damping) * np.abs(hessian.diagonal()))
        self._damping = damping
        self._factor = np.zeros(hessian.shape)
        self._face = np.empty(len(hessian), np.int64)
        self._face_size = 0
        self._ridge = np.zeros(len(hessian))  # the diagonal term that the factor includes

    def _factorise_face(self, table: np.ndarray, w: np.ndarray) -> None:
        is_interior = (table[:, LOWER] < w) & (w < table[:, UPPER]) & ((w != 0) | (table[:, LASSO] == 0))
        self._ridge = table[:, RIDGE]
        face = np.flatnonzero(is_interior & (self.hessian.diagonal() + self._ridge > 0))
        face_hessian = self.hessian.take(face, 0).take(face, 1)
        face_hessian.flat[:: len(face) + 1] += self._ridge[face]
        self._face_size = 0
        with suppress(np.linalg.LinAlgError):  # the kernel then adds the entries itself, with bounded pivots
            self._factor[: len(face), : len(face)] = np.linalg.cholesky(face_hessian).T
            self._face[: len(face)] = face
            self._face_size = len(face)

    def minimise(self, table: np.ndarray, w: np.ndarray, gradient: np.ndarray) -> np.ndarray:
        """Return the minimiser of the quadratic that has `gradient` at the feasible `w`, plus the penalty.

        `table` has the rows of `Penalty.entry_table`.
        """
        while True:
            if not self._face_size or (table[:, RIDGE] != self._ridge).any():
                self._factorise_face(table, w)
            new_w = w.copy()
            new_gradient = gradient.copy()
            self._face_size = _minimise_by_faces(
                self.hessian, table, new_gradient, new_w, self._factor, self._face, self._face_size, self._damping
            )
            if _is_descent(table, w, gradient, new_w, new_gradient) or self._damping >= _MAX_DAMPING:
                return new_w
            # Rounding error has made the Hessian of collinear columns indefinite.
            self._damping *= _DAMPING_GROWTH
            np.fill_diagonal(self.hessian, (1 + self._damping) * self.hessian.diagonal())
            self._face_size = 0

    def minimise_entries(
        self, penalty: Penalty, entries: np.ndarray | slice, w: np.ndarray, gradient: np.ndarray
    ) -> np.ndarray:
        """Return `minimise` for the `entries` of the flattened w of `penalty`, which the Hessian covers."""
        return self.minimise(penalty.entry_table[entries], w, gradient)

    def reset_face(self) -> None:
        """Discard the factor, before a solve that is unrelated to the last."""
        self._face_size = 0

    def update_hessian(self, step: np.ndarray, gradient_change: np.ndarray, only_scales: bool = False) -> None:
        """Apply the BFGS correction, after which `hessian @ step` equals `gradient_change`.

        With `only_scales`, multiply the Hessian by the factor that matches the curvature along `step` instead.
        """
        if only_scales:
            ratio = step @ gradient_change / (step @ self.hessian @ step)
            if 1 / _MAX_SCALE_FACTOR < ratio < _MAX_SCALE_FACTOR:
                self.hessian *= ratio
                self._factor[: self._face_size, : self._face_size] *= np.sqrt(ratio)
                self._ridge = ratio * self._ridge
                return
        self._face_size = _apply_bfgs_update(
            self.hessian, step, gradient_change, self._factor, self._face, self._face_size
        )
