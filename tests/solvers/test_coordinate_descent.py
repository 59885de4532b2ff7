"""The coordinate descent solvers: cd, bundle-cd and shotgun."""

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.linear_model import LogisticRegression, lasso_path

from mpilin.solvers.coordinate.update import MIN_PARALLEL_ENTRIES
from tests.support.harness import require_public_file, save_dataset
from tests.support.optimality import SMOOTH_MODELS, assert_optimal_fit, draw_problem
from tests.support.reference import ReferenceProblem, make_dataset

SOLVERS = ["cd", "bundle-cd", "shotgun"]


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize(("model", "class_count"), SMOOTH_MODELS)
@settings(max_examples=2)
@given(data=st.data())
def test_fits_are_optimal(cli, model, class_count, solver, data):
    assert_optimal_fit(
        cli, data, data.draw(draw_problem(model, class_count, [(2, 0), (1, 0.5), (0, 3)])), solver, tol=1e-10
    )


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize(("model", "class_count"), [("logistic", 3), ("svm", 2), ("poisson", 2), ("ordinal", 4)])
def test_unpenalised_fits_are_stationary(cli, model, class_count, solver):
    problem = ReferenceProblem(model, *make_dataset(model, 300, 3, class_count))
    path = save_dataset(cli.work_directory / "data.h5", problem.X, problem.y)
    fit = cli.train(path, *problem.to_train_arguments(), "--solver", solver, "--tol", 1e-12, ranks=5)
    assert fit.summary["gap"] is None and problem.compute_kkt_violation(fit.model) < 1e-3


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize("storage", ["dense", "csr"])
def test_uncentred_duplicate_constant_and_empty_columns(cli, solver, storage):
    X, y = make_dataset("logistic", 200, 6)
    X = np.column_stack([X[:, :3] + 40, X[:, 3:], X[:, 3], np.full(200, 0.1), np.zeros(200)])
    problem = ReferenceProblem("logistic", X, y, l1=1)
    path = save_dataset(cli.work_directory / "data.h5", X, y, storage)
    fit = cli.train(path, *problem.to_train_arguments(), "--solver", solver, "--tol", 1e-10, "--max-iter", 150, ranks=2)
    assert fit.summary["status"] == "converged" and problem.compute_kkt_violation(fit.model) < 1e-4
    assert not fit.model["coef"][0, -2:].any()


@pytest.mark.parametrize("solver", SOLVERS)
def test_lasso_path_and_support_match_scikit_learn(cli, solver):
    X, y = make_dataset("least-squares", 50, 80)
    arguments = ["--model", "least-squares", "--path", 5, "--path-ratio", 0.1, "--solver", solver, "--tol", 1e-10]
    model = cli.train(save_dataset(cli.work_directory / "data.h5", X, y), *arguments, ranks=3).model
    csr_arrays = (model[f"path/coef/{name}"] for name in ("data", "indices", "indptr"))
    actual = scipy.sparse.csr_matrix(tuple(csr_arrays), (5, 80)).toarray()
    expected = lasso_path(X - X.mean(axis=0), y - y.mean(), alphas=model["path/l1"] / 50, tol=1e-14)[1].T
    assert actual == pytest.approx(expected, abs=1e-6) and ((actual != 0) == (abs(expected) > 1e-12)).all()


def make_correlated_problem(cli):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(100, 1)) + 0.4 * rng.normal(size=(100, 32))
    problem = ReferenceProblem("least-squares", X, X[:, :3].sum(axis=1) + rng.normal(size=100), l1=8)
    return problem, [
        save_dataset(cli.work_directory / "data.h5", X, problem.y),
        *problem.to_train_arguments(),
        "--tol",
        1e-10,
    ]


def test_shotgun_lowers_its_parallelism_on_correlated_columns(cli):
    problem, arguments = make_correlated_problem(cli)
    fit = cli.train(*arguments, "--solver", "shotgun", "--bundle-size", 32)
    objectives = [row["objective"] for row in fit.summary["history"]]
    assert fit.summary["history"][-1]["parallel"] < 8 and problem.compute_kkt_violation(fit.model) < 1e-5
    assert np.diff(objectives).max() < 1e-12 * objectives[0]


def test_shotgun_detects_oscillation_on_duplicate_columns(cli):
    X, y = make_dataset("least-squares", feature_count=1)
    path = save_dataset(cli.work_directory / "data.h5", X.repeat(2, axis=1), y)
    fit = cli.train(path, "--model", "least-squares", "--l1", 0.01, "--solver", "shotgun", "--bundle-size", 2)
    assert fit.summary["iterations"] < 10 and fit.summary["history"][-1]["parallel"] == 1


def test_backtracked_bundles_give_exact_zeros(cli):
    problem, arguments = make_correlated_problem(cli)
    fit = cli.train(*arguments, "--solver", "bundle-cd", "--bundle-size", 32)
    assert fit.summary["history"][-1]["halved"] > 0.5 and problem.compute_kkt_violation(fit.model) < 1e-5
    assert 0 < fit.summary["nonzeros"] < 16


@pytest.mark.parametrize("model", ["logistic", "poisson", "least-squares"])
def test_bound_skips_line_searches_without_changing_steps(cli, model):
    arguments = [
        save_dataset(cli.work_directory / "data.h5", *make_dataset(model)),
        "--model",
        model,
        "--l1",
        1,
        "--solver",
        "cd",
    ]
    bounded_fit = cli.train(*arguments)
    line_search_fit = cli.train(*arguments, "--no-bound")
    assert bounded_fit.summary["history"][-1]["spared"] > 0.7 and line_search_fit.summary["history"][-1]["spared"] == 0
    assert bounded_fit.model["coef"] == pytest.approx(line_search_fit.model["coef"], abs=1e-12)


def test_collective_count_scales_with_sweeps_not_coordinates(cli):
    path = save_dataset(cli.work_directory / "data.h5", *make_dataset("logistic", 50, 2000))
    history = cli.train(path, "--solver", "cd", "--split", "rows", "--max-iter", 3, ranks=2).summary["history"]
    assert history[-1]["collectives"] - history[0]["collectives"] < 50


@pytest.mark.parametrize("solver_arguments", [["cd"], ["cd", "--no-bound"], ["bundle-cd"], ["shotgun"]], ids=" ".join)
def test_multithreaded_steps_match_single_thread(cli, solver_arguments):
    rng = np.random.default_rng(0)
    row_count = 8 * MIN_PARALLEL_ENTRIES
    X = rng.normal(size=(row_count, 24)) * (rng.random((row_count, 24)) < np.tile([0.9, 0.4, 0.01, 0.3], 6))
    path = save_dataset(cli.work_directory / "data.h5", X, X.sum(axis=1) > rng.logistic(size=row_count), "csr")
    arguments = [
        path,
        "--l1",
        5,
        "--max-iter",
        2,
        "--solver",
        *solver_arguments,
        *["--bundle-size", 5] * (solver_arguments[0] != "cd"),
    ]
    serial_coef, threaded_coef = (
        cli.train(*arguments, "--threads", thread_count).model["coef"] for thread_count in (1, 3)
    )
    assert threaded_coef == pytest.approx(serial_coef, abs=1e-10)


def test_poisson_recovers_from_overflow_in_first_step(cli):
    X, y = make_dataset("poisson")
    problem = ReferenceProblem("poisson", X, np.where(X[:, 0] > 2, 10**6, y), l1=1, intercept="none")
    fit = cli.train(
        save_dataset(cli.work_directory / "data.h5", X, problem.y),
        *problem.to_train_arguments(),
        "--solver",
        "cd",
        ranks=2,
    )
    assert (
        fit.summary["objective"] == pytest.approx(problem.compute_model_objective(fit.model))
        and fit.summary["gap"] <= 1e-6
    )


def test_golub_matches_liblinear(cli):
    table = pd.read_csv(require_public_file("tables/golub.csv"))
    X = table.iloc[:, 3:].to_numpy(float) / 1000
    y = table["cancer"].to_numpy(str)
    reference_estimator = LogisticRegression(
        l1_ratio=1, solver="liblinear", fit_intercept=False, tol=1e-9, random_state=0
    ).fit(X, y)
    arguments = ["--l1", 1, "--intercept", "none", "--solver", "cd", "--tol", 1e-9]
    coef = cli.train(save_dataset(cli.work_directory / "data.h5", X, y), *arguments, ranks=2).model["coef"]
    assert (
        coef == pytest.approx(reference_estimator.coef_, abs=1e-4)
        and ((coef != 0) == (reference_estimator.coef_ != 0)).all()
    )
