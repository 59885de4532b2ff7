"""The solvers with dual variables, and the hinge loss that needs them."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.svm import SVC, LinearSVC

from tests.support.harness import require_public_file, save_dataset
from tests.support.optimality import draw_problem
from tests.support.reference import ReferenceProblem, make_dataset


@pytest.mark.parametrize("solver", ["dual-cd", "multipliers"])
def test_hinge_matches_liblinear(cli, solver):
    X, y = make_dataset("hinge-svm", 200)
    reference_estimator = LinearSVC(loss="hinge", tol=1e-9, max_iter=10**6, random_state=0).fit(X, y)
    problem = ReferenceProblem("hinge-svm", X, y, l2=1, intercept="penalized")
    expected_objective = problem.compute_model_objective(
        {"coef": reference_estimator.coef_, "intercept": reference_estimator.intercept_}
    )
    fit = cli.train(
        save_dataset(cli.work_directory / "data.h5", X, y), *problem.to_train_arguments(), "--solver", solver, ranks=3
    )
    assert problem.compute_model_objective(fit.model) == pytest.approx(expected_objective, rel=1e-6)


@pytest.mark.parametrize("rank_count", [1, 2, 5])
@pytest.mark.parametrize("solver", ["dual-cd", "multipliers"])
def test_hinge_with_free_intercept_matches_libsvm(cli, solver, rank_count):
    X, y = make_dataset("hinge-svm", 200)
    weight = np.random.default_rng(0).uniform(0.5, 2, len(y))
    reference_estimator = SVC(kernel="linear", tol=1e-8).fit(X, y, weight)
    problem = ReferenceProblem("hinge-svm", X, y, l2=1, weight=weight)
    expected_objective = problem.compute_model_objective(
        {"coef": reference_estimator.coef_, "intercept": reference_estimator.intercept_}
    )
    path = save_dataset(cli.work_directory / "data.h5", X, **problem.get_dataset_vectors())
    fit = cli.train(path, *problem.to_train_arguments(), "--solver", solver, ranks=rank_count)
    assert problem.compute_model_objective(fit.model) == pytest.approx(fit.summary["objective"], rel=1e-9)
    assert fit.summary["objective"] * (1 - fit.summary["gap"]) <= expected_objective
    assert fit.summary["objective"] <= expected_objective * (1 + 1e-6)


@pytest.mark.parametrize("solver", ["auto", "dual-cd"])
def test_hinge_reaches_default_gap_on_a9a(cli, solver):
    fit = cli.train(require_public_file("libsvm/a9a"), "--model", "hinge-svm", "--solver", solver, ranks=2)
    assert fit.summary["gap"] <= 1e-6


@pytest.mark.parametrize(("model", "class_count"), [("logistic", 2), ("svm", 3), ("hinge-svm", 2), ("poisson", 2)])
@settings(max_examples=4)
@given(data=st.data())
def test_dual_cd_agrees_with_newton(cli, model, class_count, data):
    problem = data.draw(draw_problem(model, class_count, [(0, 1), (0, 20)]))
    problem.factor = None if problem.factor is None else problem.factor + 0.5
    path = save_dataset(
        cli.work_directory / "data.h5",
        problem.X,
        storage=data.draw(st.sampled_from(["dense", "csr"])),
        **problem.get_dataset_vectors(),
    )
    newton_fit = cli.train(path, *problem.to_train_arguments(), "--split", "columns", "--tol", 1e-8, ranks=2)
    dual_fit = cli.train(path, *problem.to_train_arguments(), "--solver", "dual-cd", ranks=data.draw(st.integers(1, 5)))
    assert problem.compute_model_objective(dual_fit.model) == pytest.approx(
        problem.compute_model_objective(newton_fit.model), rel=1.1e-6
    )
    assert dual_fit.summary["objective"] * (1 - dual_fit.summary["gap"]) <= newton_fit.summary["objective"] * (
        1 + 1e-12
    )


@pytest.mark.parametrize("rank_count", [1, 3])
def test_hinge_intercept_converges_quickly_under_strong_penalty(cli, rank_count):
    path = save_dataset(cli.work_directory / "data.h5", *make_dataset("svm", 3000, 50), storage="csr")
    fit = cli.train(path, "--model", "hinge-svm", "--solver", "dual-cd", "--l2", 1e6, ranks=rank_count)
    assert fit.summary["status"] == "converged" and fit.summary["iterations"] < 60
