"""Lasso fits on a penalty grid, by stepping directly between penalties or by following the exact path."""

import numpy as np
import pytest

from mpilin.data.shard import Features, Shard
from mpilin.fit import driver
from mpilin.fit.lar import fitter  # noqa: F401  (before a test patches what it imports)
from mpilin.fit.run import Run
from mpilin.linalg.storage.blocks import make_dense
from mpilin.options import rules
from mpilin.options.training import Options
from mpilin.parallel.communicator import Communicator
from mpilin.solvers.lars import systems
from tests.support.harness import save_dataset
from tests.support.reference import ReferenceProblem, make_dataset


def fit_on_grid(X, y, **options):
    run = Run(Communicator(), rules.resolve_options(Options(model="least-squares", path=12, **options)))
    return driver.fit(
        run, Shard(make_dense(X), Features(X.shape[1]), y, row_count=len(y), owns_matrix=False), None
    ), run.history


@pytest.mark.parametrize("options", [{"intercept": "none"}, {"standardize": True}])
@pytest.mark.parametrize(("row_count", "feature_count", "ratio"), [(150, 12, 1e-4), (20, 70, 0.01)])
def test_every_step_is_optimal(row_count, feature_count, ratio, options):
    X, y = make_dataset("least-squares", row_count, feature_count)
    fit, history = fit_on_grid(X, y, **options)
    path = fit.model.path
    assert path.l1 == pytest.approx(np.geomspace(path.l1[0], ratio * path.l1[0], 12))
    assert fit.status == "converged" and len(path.steps[0].indices) == 0 < len(path.steps[1].indices)
    for l1, step, row in zip(path.l1, path.steps, history, strict=True):
        problem = ReferenceProblem("least-squares", X, y, l1, **options)
        model_datasets = {"coef": step.to_dense_coef(feature_count)}
        model_datasets["intercept"] = step.intercept
        assert problem.compute_kkt_violation(model_datasets) < 1e-9 and row["gap"] < 1e-11
        assert row["objective"] == pytest.approx(problem.compute_model_objective(model_datasets))


@pytest.mark.parametrize("shape", [(150, 12), (20, 70)])
def test_suboptimal_step_is_detected_by_gap_and_refitted(monkeypatch, shape):
    monkeypatch.setattr(systems, "DEPENDENCE_TOLERANCE", 0.97)  # rejects features that should enter the active set
    X, y = make_dataset("least-squares", *shape)
    fit, history = fit_on_grid(X, y)
    assert fit.status == "converged" and "block-newton" in fit.details["solvers"] and history[-1]["gap"] <= 1e-6
    for l1, step in zip(fit.model.path.l1, fit.model.path.steps, strict=True):
        model_datasets = {"coef": step.to_dense_coef(shape[1]), "intercept": step.intercept}
        assert ReferenceProblem("least-squares", X, y, l1).compute_kkt_violation(model_datasets) < 1e-4


def test_cross_validation_on_the_grid_agrees_with_coordinate_descent():
    X, y = make_dataset("least-squares", 30, 40)
    run = Run(
        Communicator(), rules.resolve_options(Options(model="least-squares", path=12, cv=3, solver="cd", tol=1e-12))
    )
    expected = driver.fit(run, Shard(make_dense(X), Features(40), y, row_count=30, owns_matrix=False), None).model
    actual = fit_on_grid(X, y, cv=3)[0].model
    np.testing.assert_allclose(actual.curve.mean, expected.curve.mean, rtol=1e-4)
    np.testing.assert_allclose(actual.coef, expected.coef, atol=1e-4)


@pytest.mark.parametrize(
    ("shape", "rank_count", "ratio"), [((40, 300), 3, 1e-4), ((300, 40), 2, 1e-4), ((60, 60), 5, 0.01)]
)
def test_coarse_grid_with_duplicate_columns_is_optimal(cli, shape, rank_count, ratio):
    X, y = make_dataset("least-squares", *shape)
    X[:, -10:] = X[:, :10]
    arguments = [
        save_dataset(cli.work_directory / "data.h5", X, y),
        "--model",
        "least-squares",
        "--path",
        5,
        "--path-ratio",
        ratio,
    ]
    fit = cli.train(*arguments, ranks=rank_count)
    assert fit.summary["solvers"] == ["lars"] and not fit.model["coef"][0, -10:].any()
    assert ReferenceProblem("least-squares", X, y, fit.summary["l1"]).compute_kkt_violation(fit.model) < 1e-7


def test_constant_y_gives_zero_coefficients():
    X, y = make_dataset("least-squares")
    fit, _ = fit_on_grid(X, np.full_like(y, 0.1))
    assert fit.status == "converged" and len(fit.model.path.l1) == 12 and not fit.model.coef.any()
