"""The memory check of a fit with many targets."""

import numpy as np
import pytest

from mpilin import LinearRegressor


def test_zero_available_bytes_raises_input_error(monkeypatch):
    monkeypatch.setattr("mpilin.fit.planning.planner.compute_available_bytes", lambda comm: 100e6)
    X = np.random.default_rng(0).normal(size=(100, 5))
    with pytest.raises(ValueError, match=r"3 targets x 5 features need .* increase the memory per rank"):
        LinearRegressor(l2=1.0).fit(X, X[:, :3] + 1)
