"""The lasso, paths, cross-validation and warm starts."""

import warnings

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from sklearn.linear_model import LogisticRegression, Ridge, lasso_path

from tests.support.harness import require_public_file, save_dataset
from tests.support.optimality import SMOOTH_MODELS
from tests.support.paths import iterate_path_steps
from tests.support.reference import ReferenceProblem, make_dataset


@pytest.mark.parametrize(("row_count", "feature_count"), [(120, 8), (40, 300)])
@pytest.mark.parametrize(("model", "class_count"), SMOOTH_MODELS)
def test_path_starts_at_zero_and_every_step_is_optimal(cli, model, class_count, row_count, feature_count):
    X, y = make_dataset(model, row_count, feature_count, class_count)
    weight = np.random.default_rng(0).uniform(0.5, 2, row_count)
    path = save_dataset(cli.work_directory / "data.h5", X, y, weight=weight)
    fit = cli.train(path, "--model", model, "--path", 8, "--standardize", "--tol", 1e-9, ranks=2)
    l1_values = fit.model["path/l1"]
    steps = list(iterate_path_steps(fit.model))
    assert l1_values[-1] / l1_values[0] == pytest.approx(1e-4 if row_count > feature_count else 1e-2)
    assert not steps[0]["coef"].any() and (steps[-1]["coef"] == fit.model["coef"]).all()
    for l1, step in zip(l1_values, steps, strict=True):
        assert ReferenceProblem(model, X, y, l1, standardize=True, weight=weight).compute_kkt_violation(step) < 1e-3
    for factor, has_nonzeros in [(1.5, False), (0.999, True)]:
        single_fit = cli.train(path, "--model", model, "--l1", factor * l1_values[0], "--standardize", "--tol", 1e-10)
        assert single_fit.model["coef"].any() == has_nonzeros


@pytest.mark.parametrize("shape", [(200, 20), (30, 400)])
def test_lasso_path_matches_scikit_learn(cli, shape):
    X, y = make_dataset("least-squares", *shape)
    fit = cli.train(
        save_dataset(cli.work_directory / "data.h5", X, y),
        "--model",
        "least-squares",
        "--intercept",
        "none",
        "--path",
        10,
        "--tol",
        1e-11,
        ranks=3,
    )
    expected = lasso_path(X, y, alphas=fit.model["path/l1"] / len(y), tol=1e-13, max_iter=100_000)[1].T
    assert np.array([step["coef"][0] for step in iterate_path_steps(fit.model)]) == pytest.approx(expected, abs=1e-5)


def test_ridge_path_matches_scikit_learn(cli):
    X, y = make_dataset("least-squares")
    options = ["--model", "least-squares", "--path", 6, "--path-over", "l2", "--tol", 1e-13]
    fit = cli.train(save_dataset(cli.work_directory / "data.h5", X, y), *options, ranks=2)
    for l2, step in zip(fit.model["path/l2"], iterate_path_steps(fit.model), strict=True):
        assert step["coef"][0] == pytest.approx(Ridge(l2).fit(X, y).coef_, abs=1e-6)


@pytest.mark.parametrize("split", ["rows", "columns"])
@pytest.mark.parametrize("storage", ["dense", "csr"])
def test_lasso_handles_duplicate_constant_and_empty_columns(cli, storage, split):
    X, y = make_dataset("logistic")
    X = np.column_stack([X, X[:, :3], np.full(len(y), 2.5), np.zeros(len(y))])
    fit = cli.train(
        save_dataset(cli.work_directory / "data.h5", X, y, storage),
        "--l1",
        0.5,
        "--split",
        split,
        "--tol",
        1e-10,
        ranks=3,
    )
    assert ReferenceProblem("logistic", X, y, l1=0.5).compute_kkt_violation(fit.model) < 1e-4
    assert not fit.model["coef"][0, -2:].any()


def test_cross_validation_is_independent_of_rank_count(cli):
    X, y = make_dataset("logistic", 150, 30, 3)
    y[:2] = 3  # a class that most folds do not hold out
    path = save_dataset(cli.work_directory / "data.h5", X, y, "csr")
    options = ["--cv", 4, "--path", 6, "--path-ratio", 0.01, "--tol", 1e-10]
    serial_fit = cli.train(path, *options)
    for parallel_fit in (cli.train(path, *options, ranks=3), cli.train(path, *options, "--split", "columns", ranks=2)):
        assert parallel_fit.model["curve/mean"] == pytest.approx(serial_fit.model["curve/mean"], rel=1e-5)
    assert (cli.train(path, *options, "--seed", 1).model["curve/mean"] != serial_fit.model["curve/mean"]).any()
    assert serial_fit.summary["l1"] == serial_fit.model["path/l1"][np.argmin(serial_fit.model["curve/mean"])]
    assert cli.train(path, *options, "--choose", "1se").summary["l1"] >= serial_fit.summary["l1"]


def test_cross_validation_over_groups_equals_separate_fits(cli):
    """With one fold per group the folds are known, so each can be standardised and fitted separately."""
    X, y = make_dataset("logistic")
    groups = np.arange(len(y)) % 3
    X[groups == 0, 0] *= 20
    path = save_dataset(cli.work_directory / "data.h5", X, y, subject=groups)
    fit = cli.train(path, "--cv", 3, "--groups", "subject", "--l1", 3, "--standardize", "--tol", 1e-11, ranks=2)
    losses = []
    for is_test in (groups == group for group in range(3)):
        files = (
            save_dataset(cli.work_directory / "train.h5", X[~is_test], y[~is_test]),
            save_dataset(cli.work_directory / "test.h5", X[is_test], y[is_test]),
        )
        fold_fit = cli.train(files[0], "--validation", files[1], "--l1", 2, "--standardize", "--tol", 1e-11)
        losses.append(fold_fit.summary["metrics"]["log_loss"])
    assert fit.summary["metrics"]["log_loss"] == pytest.approx(np.mean(losses), rel=1e-6)


@pytest.mark.parametrize(("model", "class_count"), [("ordinal", 4), ("logistic", 3), ("svm", 3), ("hinge-svm", 2)])
def test_cross_validation_allows_class_absent_from_fold(cli, model, class_count):
    X, y = make_dataset(model, class_count=class_count)
    y = 2 * y
    y[5] = 1
    fit = cli.train(save_dataset(cli.work_directory / "data.h5", X, y), "--model", model, "--cv", 3, "--l2", 1, ranks=2)
    assert 1 / (class_count + 1) < fit.summary["metrics"]["accuracy"] < 1


def test_validation_selects_step_with_lowest_rmse(cli):
    X, y = make_dataset("least-squares", 100, 40)
    train_path = save_dataset(cli.work_directory / "train.h5", X[:50], y[:50])
    test_path = save_dataset(cli.work_directory / "test.h5", X[50:], y[50:])
    fit = cli.train(train_path, "--model", "least-squares", "--path", 7, "--validation", test_path, ranks=2)
    errors = [cli.predict(fit.path, test_path, "--step", step).summary["metrics"]["rmse"] for step in range(7)]
    assert fit.summary["metrics"]["rmse"] == pytest.approx(min(errors)) and 0 < np.argmin(errors) < 6
    assert cli.predict(fit.path, test_path).summary["metrics"]["rmse"] == pytest.approx(min(errors))


@pytest.mark.parametrize(("model", "class_count"), SMOOTH_MODELS)
def test_warm_start_at_optimum_takes_zero_iterations(cli, model, class_count):
    path = save_dataset(cli.work_directory / "data.h5", *make_dataset(model, class_count=class_count))
    initial_fit = cli.train(path, "--model", model, "--l1", 1, "--tol", 1e-10)
    assert cli.train(path, "--model", model, "--l1", 1, "--init", initial_fit.path, ranks=2).summary["iterations"] == 0


def compute_liblinear_objective(X, y, l1):
    with warnings.catch_warnings(action="ignore"):
        reference = LogisticRegression(
            l1_ratio=1, C=1 / l1, solver="liblinear", tol=1e-6, fit_intercept=False, max_iter=500
        )
        w = reference.fit(X, y).coef_[0]
    return np.logaddexp(0, np.where(y == y.max(), -1, 1) * (X @ w)).sum() + l1 * abs(w).sum()


def test_golub_objective_matches_liblinear(cli):
    table = pd.read_csv(require_public_file("tables/golub.csv"))
    X = table.iloc[:, 3:].to_numpy(float)
    y = (table["cancer"] == "AML").to_numpy(int)
    expected = compute_liblinear_objective(X, y, 100)
    for rank_count in (1, 4):
        summary = cli.train(
            save_dataset(cli.work_directory / "golub.h5", X, y), "--l1", 100, "--intercept", "none", ranks=rank_count
        ).summary
        # LIBLINEAR stops slightly before the optimum.
        assert expected * (1 - 1e-3) <= summary["objective"] <= expected * (1 + 1e-6)


def test_imdb_objective_matches_liblinear(cli):
    with np.load(require_public_file("sparse/imdb_train.npz")) as archive:
        X = scipy.sparse.csr_matrix((archive["data"], archive["indices"], archive["indptr"]), tuple(archive["shape"]))
        y = archive["y"]
    expected = compute_liblinear_objective(X, y, 1)
    summary = cli.train(
        save_dataset(cli.work_directory / "imdb.h5", X, y), "--l1", 1, "--intercept", "none", ranks=2
    ).summary
    assert expected * (1 - 1e-4) <= summary["objective"] <= expected * (1 + 1e-6)


@pytest.mark.parametrize(("ranks", "thread_count", "split"), [(1, 3, "columns"), (2, 1, "columns"), (3, 2, "rows")])
def test_parallel_sweeps_with_synchronization_converge(cli, ranks, thread_count, split):
    rng = np.random.default_rng(0)
    X = scipy.sparse.random_array((2000, 2500), density=0.6, format="csr", rng=rng, dtype=np.float32)
    y = X @ rng.normal(size=2500) + rng.normal(size=2000)
    problem = ReferenceProblem("least-squares", X.toarray().astype(float), y, l1=30, l2=300)
    options = ["--solver", "prox-newton", "--split", split, "--threads", thread_count, "--tol", 1e-11]
    fit = cli.train(
        save_dataset(cli.work_directory / "data.h5", X, y), *problem.to_train_arguments(), *options, ranks=ranks
    )
    assert fit.summary["nonzeros"] > 1000 and problem.compute_kkt_violation(fit.model) < 1e-2
