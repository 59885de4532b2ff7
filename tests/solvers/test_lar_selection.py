"""Stagewise, choosing a point on the path, and resuming."""

import numpy as np
import pytest
from sklearn.linear_model import Lasso, lars_path

from tests.support.harness import save_dataset
from tests.support.lar import SHAPES, compute_correlations, extract_path, load_diabetes, train_lar
from tests.support.reference import ReferenceProblem, make_dataset


@pytest.mark.parametrize(("split", "rank_count"), [("rows", 4), ("columns", 1)])
def test_stagewise_matches_monotone_lasso_path_and_ends_at_least_squares(cli, split, rank_count):
    X, y = load_diabetes()
    fit = train_lar(cli, X, y, "--split", split, solver="stagewise", ranks=rank_count)
    (l1, coef) = extract_path(fit)
    (alphas, _, knots) = lars_path(X, y - y.mean(), method="lasso")
    lasso_coef = np.column_stack([np.interp(-l1, -alphas * len(y), row) for row in knots])
    assert (np.diff(l1) <= 0).all() and abs(coef - lasso_coef)[l1 > 20].max() < 6
    assert coef[-1] == pytest.approx(knots[:, -1], abs=0.5)
    assert (fit.summary["status"], l1[-1], fit.summary["gap"]) == ("converged", 0, None)


@pytest.mark.parametrize(
    ("shape", "storage", "rank_count"),
    [("tall", "csr", 2), ("fat", "dense", 3), ("fat", "csr", 5), ("fat", "dense", 1)],
)
def test_fixed_step_updates_most_correlated_feature(cli, shape, storage, rank_count):
    X, y = make_dataset("least-squares", *SHAPES[shape])
    fit = train_lar(
        cli, X, y, "--step", 0.005, "--max-iter", 120, solver="stagewise", storage=storage, ranks=rank_count
    )
    correlations = compute_correlations(fit, X, y)[:-1]
    expected = np.zeros((120, X.shape[1]))
    max_correlation_indices = np.arange(120), abs(correlations).argmax(axis=1)
    expected[max_correlation_indices] = 0.005 * np.sign(correlations[max_correlation_indices])
    np.testing.assert_allclose(np.diff(extract_path(fit)[1], axis=0), expected, atol=1e-12)
    assert fit.summary["history"][-1]["objective"] == pytest.approx(fit.summary["objective"])


@pytest.mark.parametrize("shape", ["tall", "fat"])
def test_stagewise_stops_where_the_largest_correlation_is_l1(cli, shape):
    X, y = make_dataset("least-squares", *SHAPES[shape])
    fit = train_lar(cli, X, y, "--l1", 6, solver="stagewise", ranks=2)
    assert fit.summary["l1"] == 6 and abs(compute_correlations(fit, X, y)[-1]).max() == pytest.approx(6, rel=1e-5)


def test_stagewise_reports_stall(cli):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(30, 1)) + 1e-3 * rng.normal(size=(30, 2))
    fit = train_lar(cli, X, 1e3 * (X[:, 0] - X[:, 1]), solver="stagewise", status=3)
    assert fit.summary["status"] == "stalled" and "--solver lars" in fit.err


@pytest.mark.parametrize(
    ("shape", "extra_arguments", "rank_count"),
    [
        ("tall", [], 3),
        ("tall", ["--lar-system", "distributed"], 2),
        ("fat", [], 4),
        ("fat", ["--lar-system", "distributed"], 5),
    ],
)
def test_cross_validation_scores_match_separate_lasso_fits(cli, shape, extra_arguments, rank_count):
    X, y = make_dataset("least-squares", *SHAPES[shape])
    X[:, 1] += 1e4
    groups = np.arange(len(y)) % 3
    offset = np.cos(np.arange(len(y)))
    extra_arguments = [*extra_arguments, "--cv", 3, "--groups", "group", "--offset", "offset", "--l1", 1]
    fit = train_lar(cli, X, y + offset, *extra_arguments, ranks=rank_count, group=groups, offset=offset)
    l1, coef = extract_path(fit)
    errors = np.zeros(len(l1))
    for is_held_out in groups == np.arange(3)[:, None]:
        for step, penalty in enumerate(l1):
            reference_estimator = Lasso(penalty / len(y), tol=1e-12, max_iter=100_000).fit(
                X[~is_held_out], y[~is_held_out]
            )
            errors[step] += ((reference_estimator.predict(X[is_held_out]) - y[is_held_out]) ** 2).sum() / len(y)
    np.testing.assert_allclose(fit.model["curve/mean"], errors / 2, rtol=1e-6)
    assert fit.summary["metrics"]["rmse"] == pytest.approx(np.sqrt(errors.min()))
    assert fit.summary["l1"] == l1[errors.argmin()] and (fit.model["coef"] == coef[errors.argmin()]).all()
    assert fit.summary["objective"] == pytest.approx(
        ReferenceProblem("least-squares", X, y, fit.summary["l1"]).compute_model_objective(fit.model)
    )


@pytest.mark.parametrize("solver", ["lar", "lars", "stagewise"])
def test_validation_data_select_path_step(cli, solver):
    X, y = make_dataset("least-squares", 80, 30)
    validation_path = save_dataset(cli.work_directory / "held.h5", X[40:], y[40:])
    fit = train_lar(cli, X[:40], y[:40], "--validation", validation_path, "--l1", 0.5, solver=solver, ranks=3)
    errors = np.sqrt(((extract_path(fit)[1] @ X[40:].T + fit.model["path/intercept"] - y[40:]) ** 2).mean(axis=1))
    assert 0 < errors.argmin() < len(errors) - 1 and fit.summary["metrics"]["rmse"] == pytest.approx(errors.min())
    assert (fit.model["coef"] == extract_path(fit)[1][errors.argmin()]).all()


@pytest.mark.parametrize(
    ("shape", "extra_arguments"),
    [
        ("tall", ["--solver", "lars", "--cv", 2, "--l1", 15]),
        ("fat", ["--solver", "lars"]),
        ("fat", ["--solver", "lar", "--lar-system", "distributed", "--max-iter", 12]),
        ("square", ["--solver", "lars", "--lar-system", "sgd", "--max-iter", 8]),
        ("fat", ["--solver", "stagewise", "--max-iter", 10]),
    ],
)
def test_resuming_every_step_with_different_rank_counts_gives_same_path(cli, shape, extra_arguments):
    arguments = [
        save_dataset(cli.work_directory / "data.h5", *make_dataset("least-squares", *SHAPES[shape])),
        "--model",
        "least-squares",
        *extra_arguments,
    ]
    uninterrupted_fit = cli.train(*arguments)
    arguments += ["--checkpoint", "state.h5"]
    for step in range(uninterrupted_fit.summary["iterations"] - 1):
        cli.run("train", *arguments, "--max-seconds", 0, ranks=1 + step % 3, status=75)
    assert cli.predict("state.h5", arguments[0]).summary["rmse"] > 0
    resumed_fit = cli.train(*arguments, ranks=2)
    assert resumed_fit.summary["iterations"] == uninterrupted_fit.summary["iterations"]
    assert resumed_fit.summary["metrics"] == pytest.approx(uninterrupted_fit.summary["metrics"], abs=1e-9)
    for actual, expected in zip(extract_path(resumed_fit), extract_path(uninterrupted_fit), strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-8)
