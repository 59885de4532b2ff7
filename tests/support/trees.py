"""Synthetic data for the decision tree tests."""

import numpy as np


def make_mixed_data(rng, row_count, class_count):
    """Return X and y. X has sparse numeric columns, two categorical columns of five levels, and missing values."""
    X = rng.integers(-6, 7, (row_count, 5)) * (rng.random((row_count, 5)) < 0.6) / 2
    X[:, 3:] = rng.integers(5, size=(row_count, 2))
    signal = X[:, 0] * X[:, 1] / 3 + X[:, 3] % 2 + rng.normal(size=row_count)
    X[:, 1::2][rng.random((row_count, 2)) < 0.15] = np.nan
    return X, np.argsort(np.argsort(signal)) * class_count // row_count if class_count else signal
