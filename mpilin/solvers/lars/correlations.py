"""The columns' correlations with the residual, updated along a piecewise linear coefficient path."""

from abc import ABC, abstractmethod
from typing import NamedTuple

import numpy as np

from mpilin.linalg.products import sum_scaled_majors
from mpilin.linalg.storage.blocks import make_dense
from mpilin.solvers.lars.design import LassoDesign


class CandidateColumns(NamedTuple):
    """A subset of a rank's columns, whose correlations after a step are `values - step_length * decrease_rates`."""

    columns: np.ndarray  # local column indices
    values: np.ndarray  # correlations before the step
    decrease_rates: np.ndarray  # per unit of step length


class Correlations(ABC):
    """The correlations Z' (target - Z beta) of a `LassoDesign`, starting at beta = 0.

    Z is X with the unpenalised columns projected out and each column divided by its penalty scale.
    Features are identified by their global column indices in X. Every method is collective.
    """

    returns_all_columns = False  # whether `find_candidates` always returns every column

    def __init__(self, design: LassoDesign) -> None:
        self.design = design

    @abstractmethod
    def set_direction(self, feature_ids: np.ndarray, direction: np.ndarray) -> None:
        """Set the `direction` in which the coefficients of `feature_ids` move."""

    @abstractmethod
    def find_candidates(self, step_length: float, threshold: float, is_excluded: np.ndarray) -> CandidateColumns:
        """Return at least the columns whose absolute correlation reaches `threshold` after a step of `step_length`.

        Columns in `is_excluded` may be omitted. The result includes all columns returned since `set_direction`.
        """

    @abstractmethod
    def take_step(self, step_length: float) -> None:
        """Move `step_length` along the direction. Call `set_direction` again before `find_candidates`."""

    @abstractmethod
    def set_coefficients(self, feature_ids: np.ndarray, beta: np.ndarray) -> float:
        """Recompute the state for coefficients `beta` of `feature_ids`; return `beta` dotted with its correlations."""

    @abstractmethod
    def compute_gram_row(self, feature: int, feature_ids: np.ndarray) -> np.ndarray:
        """Return the weighted dot products of Z's column `feature` with its columns `feature_ids`."""

    @abstractmethod
    def compute_gram_rows(self, features: np.ndarray, feature_ids: np.ndarray) -> np.ndarray:
        """Return the submatrix of Z'Z with rows `features` and columns `feature_ids`."""


class GramCorrelations(Correlations):
    """Correlations for tall data split by rows. Z'Z is computed once; later calls neither read X nor communicate."""

    returns_all_columns = True

    def __init__(self, design: LassoDesign) -> None:
        super().__init__(design)
        matrix = design.matrix
        rows = np.flatnonzero(design.weight)
        means = None
        products = design.unpenalised_products
        if design.has_intercept:
            means = products[:, 0] / design.unpenalised_gram[0, 0]
            products = products - np.outer(means, design.unpenalised_gram[0])
            means = means * design.scale
        gram = matrix.extract_submatrix(None, rows).compute_gram(design.weight, means)
        gram /= design.scale
        gram /= design.scale[:, None]
        if products.shape[1] > design.has_intercept:
            gram -= products @ design.unpenalised_inverse @ products.T
        self.gram = make_dense(gram)
        self._columns = np.arange(len(gram))
        self.values = design.correlations.copy()

    def set_direction(self, feature_ids: np.ndarray, direction: np.ndarray) -> None:
        """Compute every correlation's rate of decrease from the Gram rows of `feature_ids`."""
        self._decrease_rates = sum_scaled_majors(self.gram, feature_ids, direction)

    def find_candidates(self, step_length: float, threshold: float, is_excluded: np.ndarray) -> CandidateColumns:
        """Return all columns, regardless of the arguments."""
        return CandidateColumns(self._columns, self.values, self._decrease_rates)

    def take_step(self, step_length: float) -> None:
        """Update every correlation for a step of `step_length`."""
        self.values -= step_length * self._decrease_rates

    def set_coefficients(self, feature_ids: np.ndarray, beta: np.ndarray) -> float:
        """Recompute every correlation from the Gram matrix; return `beta` dotted with its correlations."""
        self.values = self.design.correlations - sum_scaled_majors(self.gram, feature_ids, beta)
        return float(beta @ self.values[feature_ids])

    def compute_gram_row(self, feature: int, feature_ids: np.ndarray) -> np.ndarray:
        """Return the entries `feature_ids` of row `feature` of the stored Gram matrix."""
        return self.gram.values[feature, feature_ids]

    def compute_gram_rows(self, features: np.ndarray, feature_ids: np.ndarray) -> np.ndarray:
        """Return the entries `feature_ids` of the rows `features` of the stored Gram matrix."""
        return self.gram.values[features].take(feature_ids, axis=1)
