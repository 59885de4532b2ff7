"""Warm starts along a regularisation path, by polynomial extrapolation of the previous solutions."""

import math
from collections.abc import Callable

import numpy as np


class PathExtrapolator:
    """The latest solutions of a path, from which the next is predicted.

    A solution is a tuple of arrays, such as w and the loss gradient. All get the same weights, which sum to 1, so a
    predicted gradient matches the predicted w to first order even where the path has a kink.
    """

    def __init__(self, degree: int) -> None:
        self._degree = degree
        self._strengths: list[tuple[float, float]] = []
        self._solutions: list[tuple[np.ndarray, ...]] = []

    def record_solution(self, l1: float, l2: float, *arrays: np.ndarray) -> None:
        """Record `arrays`, which must not be modified later, as the solution at the strengths `l1` and `l2`."""
        if self._strengths and not (l1, l2) < self._strengths[-1]:  # a new path begins
            self._strengths.clear()
            self._solutions.clear()
        self._strengths = [*self._strengths[-self._degree :], (l1, l2)]
        self._solutions = [*self._solutions[-self._degree :], arrays]

    def map_solutions(self, function: Callable[..., tuple[np.ndarray, ...]]) -> None:
        """Replace each recorded solution by `function(*solution)`."""
        self._solutions = [function(*solution) for solution in self._solutions]

    def predict_solution(self, l1: float, l2: float) -> list[np.ndarray] | None:
        """Return the arrays at `l1` and `l2`, or None if the previous solutions do not support a prediction.

        The polynomial is in l1, in which a lasso path is nearly linear, or in log(l2) if l1 is constant.
        """
        if len(self._strengths) < 2 or not (0, 0) < (l1, l2) < self._strengths[-1]:
            return None
        strengths = [*self._strengths, (l1, l2)]
        *nodes, target = (pair[0] if l1 < self._strengths[-1][0] else math.log(pair[1]) for pair in strengths)
        if nodes[-1] - target > nodes[0] - nodes[-1] + 1e-6 * abs(nodes[-1]) or len(set(nodes)) < len(nodes):
            return None  # the step is longer than the range that the solutions cover
        weights = [math.prod((target - other) / (node - other) for other in nodes if other != node) for node in nodes]
        return [
            sum(weight * array for weight, array in zip(weights, arrays, strict=True))  # type: ignore[misc]
            for arrays in zip(*self._solutions, strict=True)
        ]
