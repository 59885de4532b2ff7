"""The unpenalised parameters: intercepts, cutpoints and features whose penalty factor is 0.

They are few, and optimising them for given margins needs no pass over X. The objective therefore keeps them optimal at
every point (profiles them out), so that solvers see a function of w only. This also makes the duality gap valid.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from mpilin.linalg import vectors
from mpilin.linalg.lapack import load_scipy_linalg
from mpilin.parallel import threads
from mpilin.parallel.communicator import Communicator
from mpilin.problem.loss import Loss, LossDerivatives, MarginLoss

_DECREMENT_TOLERANCE = 1e-22  # Newton decrement, as a fraction of the loss
_RELATIVE_NOISE = 1e-8  # a decrease below this fraction of the loss cannot be verified by comparing values
_MAX_LINEARISED_CHANGE = 1e-6  # relative to the largest derivative; the second-order term is then below rounding
_LARGE_PARAMETER_COUNT = 100  # above this, the Hessian and its inverse cost more than evaluating the loss
_MAX_NEWTON_STEPS = 200
_ARMIJO_FRACTION = 1e-4  # of the decrease that the directional derivative predicts
# A step is extended if its decrease exceeds this multiple of the predicted one. On an exponential the ratio is 1.26.
_STEP_EXPANSION_RATIO = 1.2
_CHUNK_ENTRIES = 1 << 17  # entries of `design` that are weighted at a time


def compute_pseudo_inverse(hessian: np.ndarray) -> np.ndarray:
    """Return a pseudo-inverse of the semidefinite `hessian`, scaled first so that units do not affect its rank."""
    if hessian.shape == (1, 1) and hessian[0, 0] > 1e-200:
        return 1 / hessian
    scale = np.sqrt(np.maximum(hessian.diagonal(), 1e-200))
    eigenvalues, eigenvectors = np.linalg.eigh(hessian / scale / scale[:, None])
    is_positive = eigenvalues > 1e-13 * max(eigenvalues.max(initial=0), 1)
    eigenvectors = eigenvectors[:, is_positive] / scale[:, None]
    return eigenvectors / eigenvalues[is_positive] @ eigenvectors.T


def _compute_generalised_inverse(hessian: np.ndarray) -> np.ndarray:
    """Return a generalised inverse by pivoted Cholesky, in a fifth of the time of `compute_pseudo_inverse`.

    It gives redundant parameters a zero step, whereas the pseudo-inverse distributes the step among them.
    """
    scale = np.sqrt(np.maximum(hessian.diagonal(), 1e-200))
    factor, pivots, rank, _ = load_scipy_linalg().lapack.dpstrf(
        hessian / scale / scale[:, None], tol=1e-13 * len(hessian)
    )
    inverse = np.zeros(hessian.shape)
    basis_indices = pivots[:rank] - 1
    if rank:
        upper = np.triu(load_scipy_linalg().lapack.dpotri(factor[:rank, :rank])[0])
        inverse[np.ix_(basis_indices, basis_indices)] = upper + np.triu(upper, 1).T
    return inverse / scale / scale[:, None]


class ProfileState(NamedTuple):
    """The margins and the loss at a fixed w and the unpenalised parameters `values`."""

    margins: np.ndarray
    values: np.ndarray
    derivatives: LossDerivatives
    loss_value: float  # summed over all ranks
    inverse_hessian: np.ndarray | None = None  # in the unpenalised parameters; None unless `values` are optimal


class NewtonStep(NamedTuple):
    """A Newton step in the unpenalised parameters."""

    step: np.ndarray
    decrement: float  # twice the predicted decrease of the loss
    inverse_hessian: np.ndarray


class UnpenalisedParameters:
    """The layout and Newton solver of the unpenalised parameters.

    A `values` vector has the coefficients of `design` (the intercept first), then the loss's auxiliary parameters.
    """

    def __init__(self, comm: Communicator, loss: Loss, design: np.ndarray, has_intercept: bool) -> None:
        self.comm = comm
        self.loss = loss
        self.design = design
        self.has_intercept = has_intercept
        self._coefficient_shape = (design.shape[1], loss.output_count)[: 1 + (loss.output_count > 1)]
        self._coefficient_count = design.shape[1] * loss.output_count
        self.size = self._coefficient_count + len(loss.initial_auxiliary)
        self.is_intercept_only = design.shape[1] == has_intercept and not len(loss.initial_auxiliary)

    def get_coefficients(self, values: np.ndarray) -> np.ndarray:
        """Return a view of the `design` coefficients in `values`: a vector, or columns x outputs."""
        return values[: self._coefficient_count].reshape(self._coefficient_shape)

    def get_auxiliary(self, values: np.ndarray) -> np.ndarray:
        """Return a view of the loss's auxiliary parameters in `values`."""
        return values[self._coefficient_count :]

    def add_to_margins(self, margins: np.ndarray, values: np.ndarray) -> np.ndarray:
        """Return `margins + design @ get_coefficients(values)`, without modifying `margins`."""
        if not self._coefficient_count:
            return margins
        coefficients = self.get_coefficients(values)
        if self.is_intercept_only:
            return vectors.add_to_rows(margins, coefficients[0])
        return margins + self.design @ coefficients

    def compute_local_gradient(self, loss_derivative: np.ndarray, auxiliary_gradient: np.ndarray) -> np.ndarray:
        """Return this rank's part of the gradient of the loss in the unpenalised parameters."""
        return np.concatenate([(self.design.T @ loss_derivative).ravel(), auxiliary_gradient])

    def _compute_local_hessian(self, derivatives: LossDerivatives) -> np.ndarray:
        if not self.size:
            return np.zeros((0, 0))
        if self.is_intercept_only and isinstance(self.loss, MarginLoss):
            return (derivatives.curvature @ self.design)[None]
        if self.loss.couples_rows:
            return self.design.T @ self.loss.hessian_matvec(derivatives, self.design, self.loss.initial_auxiliary)[0]

        def compute_partial(first: int, last: int) -> np.ndarray:
            chunk_size = max(1024, _CHUNK_ENTRIES // (self._coefficient_count + 1))
            chunks = (slice(start, min(start + chunk_size, last)) for start in range(first, last, chunk_size))
            zero = np.zeros((self.size, self.size))
            return sum((self.loss.compute_hessian(derivatives, rows, self.design[rows]) for rows in chunks), zero)

        return np.sum(threads.map_even_ranges(len(self.design), compute_partial, cost=self.size), axis=0)

    def compute_local_system(self, derivatives: LossDerivatives) -> np.ndarray:
        """Return this rank's part of the loss, its gradient and its flattened Hessian, concatenated."""
        if not (np.isfinite(derivatives.value) or self.loss.couples_rows):
            return np.full(1 + self.size + self.size**2, np.inf)
        gradient = self.compute_local_gradient(derivatives.loss_derivative, derivatives.auxiliary_gradient)
        return np.concatenate([[derivatives.value], gradient, self._compute_local_hessian(derivatives).ravel()])

    def _compute_step(self, gradient: np.ndarray, inverse_hessian: np.ndarray) -> NewtonStep:
        step = self.comm.broadcast_if_heterogeneous(-inverse_hessian @ gradient)
        return NewtonStep(step, self.comm.broadcast_if_heterogeneous(float(-gradient @ step)), inverse_hessian)

    def solve_system(self, system: np.ndarray) -> NewtonStep | None:
        """Return the Newton step for the sum of `compute_local_system`, or None if that is not finite. Collective."""
        if not np.isfinite(system).all():
            return None
        gradient = system[1 : 1 + self.size]
        hessian = system[1 + self.size :].reshape(self.size, self.size)
        # Far from the optimum the curvature can vanish; damping then keeps the step a descent direction.
        if (is_flat := hessian.diagonal() <= _DECREMENT_TOLERANCE * np.abs(gradient)).any():
            hessian = hessian + np.diag(is_flat * np.abs(gradient))
        invert = _compute_generalised_inverse if self.size > _LARGE_PARAMETER_COUNT else compute_pseudo_inverse
        return self._compute_step(
            gradient, self.comm.broadcast_if_heterogeneous(invert(hessian)) if self.size else hessian
        )

    def shift_derivatives(self, derivatives: LossDerivatives, step: np.ndarray, out: np.ndarray) -> LossDerivatives:
        """Return `derivatives` after `step`, to first order, with `out` as their `loss_derivative`."""
        if not self.size:
            out[...] = derivatives.loss_derivative
            return replace(derivatives, loss_derivative=out)
        coefficients = self.get_coefficients(step)
        if self.is_intercept_only and isinstance(self.loss, MarginLoss):
            vectors.add_scaled(derivatives.loss_derivative, step[0], derivatives.curvature, out=out)
            return LossDerivatives(derivatives.value, out, derivatives.curvature)
        margins = np.broadcast_to(coefficients[0], out.shape) if self.is_intercept_only else self.design @ coefficients
        return self.loss.shift_derivatives(derivatives, margins, self.get_auxiliary(step), out)

    def compute_initial_values(self, margins: np.ndarray) -> np.ndarray:
        """Return starting values at which the loss is finite for `margins`. Collective."""
        values = np.concatenate([np.zeros(self._coefficient_count), self.loss.initial_auxiliary])
        if self.has_intercept:
            max_margin = self.comm.allreduce_max(margins[self.loss.weight > 0].max(initial=-np.inf))
            self.get_coefficients(values)[0] = self.loss.initial_intercept - max_margin
        return self.comm.broadcast_if_heterogeneous(values)

    def compute_shift_step(self, shift: np.ndarray) -> np.ndarray:
        """Return the change of the values that is equivalent to adding `shift`, one per output, to every margin."""
        change = np.zeros(self.size)
        if self.has_intercept:
            self.get_coefficients(change)[:1] = shift
        self.get_auxiliary(change)[:] = -np.ravel(shift)[0]
        return change

    def propagate_margin_change(
        self, derivatives: LossDerivatives, inverse_hessian: np.ndarray | None, margins: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the total change of the margins and that of these parameters, for a change `margins`. Collective.

        The parameters move so as to stay optimal, to first order. They do not move if `inverse_hessian` is None.
        """
        if not self.size or inverse_hessian is None:
            return margins, np.zeros(self.size)
        gradient = self.compute_local_gradient(
            *self.loss.hessian_matvec(derivatives, margins, np.zeros(len(self.loss.initial_auxiliary)))
        )
        change = self.comm.broadcast_if_heterogeneous(-inverse_hessian @ self.comm.allreduce_sum_inplace(gradient))
        return self.add_to_margins(margins, change), change

    def _apply_final_step(self, derivatives: LossDerivatives, step: np.ndarray) -> None:
        """Apply the last, very small `step` to `derivatives.loss_derivative`, to first order.

        Any residual sum of the derivatives would enter the gradient multiplied by each column's mean.
        """
        margins = self.add_to_margins(np.zeros(derivatives.loss_derivative.shape), step)
        change = self.loss.hessian_matvec(derivatives, margins, self.get_auxiliary(step))[0]
        max_norms = self.comm.allreduce_max_inplace(
            np.array([np.abs(array).max(initial=0) for array in (change, derivatives.loss_derivative)])
        )
        if max_norms[0] <= _MAX_LINEARISED_CHANGE * max_norms[1]:
            derivatives.loss_derivative += change

    def evaluate_loss(
        self, margins: np.ndarray, values: np.ndarray, derivatives: LossDerivatives | None = None
    ) -> ProfileState:
        """Return the state at `values`, which `margins` already include, without optimising them. Collective."""
        derivatives = derivatives or self.loss.compute_derivatives(margins, self.get_auxiliary(values))
        return ProfileState(margins, values, derivatives, self.comm.allreduce_sum(derivatives.value))

    def _changes_values(self, values: np.ndarray, step: np.ndarray) -> bool:
        """Return whether `step` exceeds the rounding error of any of `values`."""
        return bool((values + step != values).any())

    def compute_newton_step(self, derivatives: LossDerivatives) -> NewtonStep | None:
        """Return the Newton step at `derivatives`, or None if they are not finite. Collective."""
        return self.solve_system(self.comm.allreduce_sum_inplace(self.compute_local_system(derivatives)))

    def _search_step_length(
        self, initial_state: ProfileState, step: np.ndarray, decrement: float
    ) -> ProfileState | None:
        """Return the state after a backtracking or expanding line search along `step`, or None if it fails."""

        def evaluate_step(step_length: float) -> ProfileState:
            return self.evaluate_loss(
                self.add_to_margins(initial_state.margins, step_length * step),
                initial_state.values + step_length * step,
            )

        step_length = 1.0
        noise = _RELATIVE_NOISE * initial_state.loss_value
        while (
            not (state := evaluate_step(step_length)).loss_value
            <= initial_state.loss_value - _ARMIJO_FRACTION * step_length * decrement + noise
        ):
            step_length /= 2 if state.loss_value < 10 * initial_state.loss_value else 16
            if not self._changes_values(initial_state.values, step_length * step):
                return None
        if (
            step_length == 1
            and initial_state.loss_value - state.loss_value > _STEP_EXPANSION_RATIO * decrement / 2 + noise
        ):
            while (expanded_state := evaluate_step(2 * step_length)).loss_value < state.loss_value - noise:
                state = expanded_state
                step_length = 2 * step_length
        return state

    def profile_out(self, state: ProfileState) -> ProfileState:
        """Minimise the loss over the unpenalised parameters by Newton's method, starting at `state`. Collective.

        The result's `inverse_hessian` is None if the method did not converge.
        """
        if not self.size:
            return state._replace(inverse_hessian=np.zeros((0, 0)))
        previous_decrement = np.inf
        inverse_hessian = np.zeros((0, 0))
        for _ in range(_MAX_NEWTON_STEPS):
            derivatives = state.derivatives
            # Near convergence, reuse the previous inverse of a large Hessian.
            if (
                len(inverse_hessian) > _LARGE_PARAMETER_COUNT
                and previous_decrement <= _RELATIVE_NOISE * state.loss_value
            ):
                gradient = self.compute_local_gradient(derivatives.loss_derivative, derivatives.auxiliary_gradient)
                newton_step = self._compute_step(self.comm.allreduce_sum_inplace(gradient), inverse_hessian)
            elif solution := self.compute_newton_step(derivatives):
                newton_step = solution
            else:
                break
            step, decrement, inverse_hessian = newton_step
            is_below_noise = decrement <= _RELATIVE_NOISE * state.loss_value
            is_stalled = not self._changes_values(state.values, step)
            if (
                decrement <= _DECREMENT_TOLERANCE * state.loss_value
                or (is_below_noise and previous_decrement <= decrement)
                or is_stalled
            ):
                self._apply_final_step(derivatives, step)
                return state._replace(inverse_hessian=inverse_hessian)
            if (next_state := self._search_step_length(state, step, decrement)) is None:
                return state._replace(inverse_hessian=inverse_hessian if is_below_noise else None)
            state = next_state
            previous_decrement = decrement
        return state
