"""Anderson acceleration: the affine combination of recent iterates that minimises the combined residual."""

import numpy as np

from mpilin.linalg import vectors

_GRAM_RIDGE = 1e-8  # added to the diagonal of the normalised Gram matrix of the residuals


class AndersonAccelerator:
    """The last `history_size` iterates and residuals of a fixed-point iteration.

    Residuals may be partitioned among ranks. The caller allreduces their inner products, together with its other data.
    """

    def __init__(self, history_size: int) -> None:
        self._history_size = history_size
        self.clear_history()

    def clear_history(self) -> None:
        """Discard all stored iterates and residuals."""
        self._residuals: list[np.ndarray] = []
        self._iterates: list[tuple[np.ndarray, ...]] = []
        self._gram = np.zeros((0, 0))

    def __len__(self) -> int:
        return len(self._iterates)

    @property
    def latest_iterate(self) -> tuple[np.ndarray, ...]:
        """The components of the most recently stored iterate, without extrapolation."""
        return self._iterates[-1]

    def compute_inner_products(self, residual: np.ndarray) -> np.ndarray:
        """Return the local inner products of `residual` with each stored residual, and then with itself."""
        return np.array([vectors.dot(residual, other) for other in (*self._residuals, residual)])

    def extrapolate_iterate(
        self, residual: np.ndarray, inner_products: np.ndarray, *iterate: np.ndarray
    ) -> list[np.ndarray]:
        """Store `iterate` and `residual`, and return the extrapolation of each component of `iterate`.

        `inner_products` is the result of `compute_inner_products(residual)`, summed over ranks.
        """
        gram = np.block([[self._gram, inner_products[:-1, None]], [inner_products]])
        self._gram = gram = gram[-self._history_size :, -self._history_size :]
        self._residuals = [*self._residuals, residual][-self._history_size :]
        self._iterates = [*self._iterates, iterate][-self._history_size :]
        scale = np.sqrt(np.maximum(gram.diagonal(), np.finfo(float).tiny))
        scaled_ones = scale.min() / scale
        weights = scaled_ones * np.linalg.solve(
            gram / scale / scale[:, None] + _GRAM_RIDGE * np.eye(len(gram)), scaled_ones
        )
        extrapolation = [np.zeros(component.shape) for component in iterate]
        for weight, past_iterate in zip(weights / weights.sum(), self._iterates, strict=True):
            for total, component in zip(extrapolation, past_iterate, strict=True):
                vectors.add_scaled_inplace(total, weight, component)
        return extrapolation
