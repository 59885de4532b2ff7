"""Problems and checks that the tests of admm and sgd share."""

import numpy as np
import pytest
from hypothesis import strategies as st

from tests.support.harness import save_dataset
from tests.support.optimality import SMOOTH_MODELS, draw_problem
from tests.support.reference import make_dataset

MODELS = [*SMOOTH_MODELS, ("hinge-svm", 2)]


def draw_problem_case(cli, data, model, class_count):
    """Draw a small problem with any penalty, intercept, weights and storage; return it, its path and a rank count."""
    penalties = [(0, 0.5), (0, 5)] if model == "hinge-svm" else [(0, 0.5), (1.5, 0), (1, 2)]
    problem = data.draw(draw_problem(model, class_count, penalties))
    storage = data.draw(st.sampled_from(["dense", "csr"]))
    path = save_dataset(cli.work_directory / "data.h5", problem.X, storage=storage, **problem.get_dataset_vectors())
    return problem, path, data.draw(st.integers(1, 5))


def write_sorted_unscaled_data(cli, model, class_count, row_count):
    """Write rows sorted by label, with correlated, uncentred columns of very different scales."""
    X, y = make_dataset(model, row_count, 10, class_count, density=1)
    rng = np.random.default_rng(1)
    order = np.argsort(y, kind="stable")
    X = (X + X[:, :1] / 2 + rng.uniform(0, 30, 10)) * 10 ** rng.uniform(-2, 2, 10)
    return save_dataset(cli.work_directory / "sorted.h5", X[order], y[order])


def compute_optimal_objective(cli, path, *arguments):
    """Return the optimal objective F*, computed by a second-order solver."""
    return cli.train(path, *arguments, "--tol", 1e-8).summary["objective"]


def assert_gap_bounds_error(fit, problem, optimal_objective):
    """Assert that the reported objective is the model's, and that the gap bounds its suboptimality."""
    objective = problem.compute_model_objective(fit.model)
    assert fit.summary["objective"] == pytest.approx(objective, rel=1e-9)
    assert (objective - optimal_objective) / objective <= fit.summary["gap"] + 1e-12
