"""A linear model's parameters as they are stored, in dense and sparse form."""

from typing import NamedTuple

import numpy as np

from mpilin.linalg import vectors


class Coefficients(NamedTuple):
    """A linear model's parameters as they are stored, on the original scale of the features."""

    coef: np.ndarray  # outputs x features
    intercept: np.ndarray
    cutpoints: np.ndarray | None = None


class PathStep(NamedTuple):
    """The coefficients at one step of a regularisation path, in sparse form."""

    indices: np.ndarray  # ascending indices into coef.ravel()
    values: np.ndarray
    intercept: np.ndarray
    cutpoints: np.ndarray | None = None

    @classmethod
    def from_coefficients(cls, coefficients: Coefficients) -> "PathStep":
        """Return the step that holds the non-zero entries of `coefficients`."""
        flat_coef = coefficients.coef.ravel()
        indices = np.flatnonzero(flat_coef != 0)
        return cls(
            indices,
            flat_coef if len(indices) == len(flat_coef) else flat_coef[indices],
            coefficients.intercept,
            coefficients.cutpoints,
        )

    def to_coefficients(self, feature_count: int) -> Coefficients:
        """Return this step as dense `Coefficients` with `feature_count` features."""
        return Coefficients(self.to_dense_coef(feature_count), self.intercept, self.cutpoints)

    def to_dense_coef(self, feature_count: int) -> np.ndarray:
        """Return this step's coefficients as a new array of shape (outputs, `feature_count`)."""
        if len(self.values) == len(self.intercept) * feature_count:
            return vectors.copy(self.values).reshape(len(self.intercept), feature_count)
        coef = np.zeros((len(self.intercept), feature_count))
        coef.reshape(-1)[self.indices] = self.values
        return coef


def concatenate_steps(steps: list[PathStep], feature_count: int) -> PathStep:
    """Concatenate one-vs-rest `steps` into one step with an output per class."""
    indices = np.concatenate([step.indices + class_index * feature_count for class_index, step in enumerate(steps)])
    values = np.concatenate([step.values for step in steps])
    intercept = np.concatenate([step.intercept for step in steps])
    return PathStep(indices, values, intercept, steps[0].cutpoints)
