"""The face of a penalty at w: the entries in which it is smooth, and the region where it remains smooth."""

from collections.abc import Callable

import numpy as np


class Face:
    """The face of a penalty that, apart from its ridge term, is linear between `lower` and `upper` in each entry.

    `mask` marks the entries of `w` that lie strictly between those breakpoints.
    """

    def __init__(self, w: np.ndarray, lower: np.ndarray, upper: np.ndarray) -> None:
        self.w = w
        self._lower = lower
        self._upper = upper
        self.mask = (lower < w) & (w < upper)

    def compute_max_step_lengths(self, step: np.ndarray) -> np.ndarray:
        """Return, for each entry, the multiple of `step` at which it reaches the boundary of the face."""
        distances = np.where(step > 0, self._upper, self._lower) - self.w
        return np.divide(distances, step, out=np.full(step.shape, np.inf), where=step != 0)

    def apply_step(self, step: np.ndarray, step_length: float) -> np.ndarray:
        """Return `w + step_length * step`, with entries that would leave the face set exactly to its boundary."""
        clipped_w = np.clip(self.w + step_length * step, self._lower, self._upper)
        return np.where(
            self.compute_max_step_lengths(step) <= step_length, np.where(step > 0, self._upper, self._lower), clipped_w
        )

    def hessian_matvec(self, change: np.ndarray) -> np.ndarray:
        """Return the Hessian of the penalty without its ridge term times `change`: zero on a linear face."""
        return np.zeros(change.shape)

    def add_hessian(self, hessian: np.ndarray) -> None:
        """Add the Hessian of the penalty without its ridge term to `hessian`, a matrix over the entries in `mask`."""

    def make_preconditioner(self, diagonal: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
        """Return a function that applies the inverse of the face's Hessian plus `diag(diagonal)`, within `mask`."""
        factors = np.divide(1, diagonal, out=np.zeros(diagonal.shape), where=self.mask & (diagonal > 0))
        return lambda residual: factors * residual
