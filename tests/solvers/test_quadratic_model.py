"""The explicit quadratic subproblem of the batched quasi-Newton method, against its optimality conditions."""

import numpy as np
import pytest

from mpilin.problem.penalty import LASSO, LOWER, RIDGE, UPPER
from mpilin.solvers.proximal.quadratic_model import QuadraticModel

SIZE = 30


def draw_entry_table(rng, has_ridge, has_bounds):
    table = np.empty((SIZE, 4))
    table[:, LASSO] = rng.uniform(1, 6, SIZE) * (np.arange(SIZE) >= 3)
    table[:, RIDGE] = rng.uniform(0, 2, SIZE) * has_ridge
    table[:, LOWER] = rng.choice([-np.inf, -0.1, 0], SIZE) if has_bounds else -np.inf
    table[:, UPPER] = rng.choice([np.inf, 0.2], SIZE) if has_bounds else np.inf
    return table


def compute_fixed_point_error(table, w, gradient):
    """Return the length of a proximal gradient step, which is 0 only at a minimiser."""
    target = w - gradient - table[:, RIDGE] * w
    shrunk = np.sign(target) * np.maximum(abs(target) - table[:, LASSO], 0)
    return abs(np.clip(shrunk, table[:, LOWER], table[:, UPPER]) - w).max()


@pytest.mark.parametrize("row_count", [15, 200])
@pytest.mark.parametrize("has_ridge", [False, True])
@pytest.mark.parametrize("has_bounds", [False, True])
def test_minimisers_are_optimal_through_penalty_and_hessian_updates(row_count, has_ridge, has_bounds):
    rng = np.random.default_rng(row_count)
    X = rng.normal(size=(row_count, SIZE)) + rng.normal(size=(row_count, 1))
    X[:, 5] = X[:, 4]
    y = X[:, :8] @ rng.normal(size=8) + rng.normal(size=row_count)
    model = QuadraticModel(X.T @ X, 1e-9)
    table = draw_entry_table(rng, has_ridge, has_bounds)
    w = np.zeros(SIZE)
    for step_index in range(8):
        gradient = X.T @ (X @ w - y)
        minimiser = model.minimise(table, w, gradient)
        assert compute_fixed_point_error(table, minimiser, gradient + model.hessian @ (minimiser - w)) < 1e-5
        step = minimiser - w
        gradient_change = X.T @ (rng.uniform(0.7, 1.3, row_count) * (X @ step))
        model.update_hessian(step, gradient_change, only_scales=step_index == 2)
        if step_index != 2:
            np.testing.assert_allclose(model.hessian @ step, gradient_change, atol=1e-6)
        table[:, LASSO] *= 0.7
        w = minimiser


def test_hessian_that_rounding_made_indefinite_gives_a_minimiser():
    rng = np.random.default_rng(0)
    X = np.hstack([np.eye(3)[rng.integers(3, size=500)] for _ in range(SIZE // 3)])
    hessian = X.T @ X - 1e-8 * np.eye(SIZE)
    table = np.tile([0.01, 0, -np.inf, np.inf], (SIZE, 1))
    w = rng.normal(size=SIZE)
    gradient = X.T @ (X @ w - rng.normal(size=len(X)))
    minimiser = QuadraticModel(hessian.copy(), 1e-14).minimise(table, w, gradient)
    assert compute_fixed_point_error(table, minimiser, gradient + hessian @ (minimiser - w)) < 1e-5
