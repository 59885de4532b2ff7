"""Fits satisfy the optimality conditions, whatever the loss, storage, split, solver and rank count."""

import numpy as np
import pytest
import scipy.sparse
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.harness import save_dataset
from tests.support.optimality import SMOOTH_MODELS, assert_optimal_fit, draw_problem
from tests.support.reference import ReferenceProblem, make_dataset

SMOOTH_SOLVERS = ["newton", "trust-region", "lbfgs", "gd"]


@pytest.mark.parametrize("solver", SMOOTH_SOLVERS)
@pytest.mark.parametrize(("model", "class_count"), SMOOTH_MODELS)
@settings(max_examples=3)
@given(data=st.data())
def test_ridge_fits_are_optimal(cli, model, class_count, solver, data):
    assert_optimal_fit(cli, data, data.draw(draw_problem(model, class_count, [(0, 0.3), (0, 5)])), solver)


@pytest.mark.parametrize("solver", SMOOTH_SOLVERS)
@pytest.mark.parametrize(("model", "class_count"), SMOOTH_MODELS)
def test_unpenalised_fits_are_stationary_and_report_no_gap(cli, model, class_count, solver):
    problem = ReferenceProblem(model, *make_dataset(model, 300, 6, class_count))
    path = save_dataset(cli.work_directory / "data.h5", problem.X, problem.y)
    fit = cli.train(path, *problem.to_train_arguments(), "--solver", solver, "--tol", 1e-12, ranks=3)
    assert fit.summary["gap"] is None
    assert problem.compute_kkt_violation(fit.model) < 1e-3


@pytest.mark.parametrize("iteration_count", [1, 2, 4])
@pytest.mark.parametrize(("model", "class_count"), SMOOTH_MODELS)
def test_gap_bounds_error_far_from_optimum(cli, model, class_count, iteration_count):
    path = save_dataset(cli.work_directory / "data.h5", *make_dataset(model, class_count=class_count))
    optimal_objective = cli.train(path, "--model", model, "--l2", 5, "--tol", 1e-12).summary["objective"]
    early_summary = cli.train(
        path, "--model", model, "--l2", 5, "--solver", "gd", "--max-iter", iteration_count, ranks=2
    ).summary
    assert 0 < (early_summary["objective"] - optimal_objective) / early_summary["objective"] <= early_summary["gap"]


@pytest.mark.parametrize(("model", "class_count"), SMOOTH_MODELS)
@settings(max_examples=6)
@given(data=st.data())
def test_lasso_and_elastic_net_fits_are_optimal(cli, model, class_count, data):
    assert_optimal_fit(
        cli, data, data.draw(draw_problem(model, class_count, [(0.3, 0), (4, 0), (1, 1)])), "prox-newton", tol=1e-9
    )


@pytest.mark.parametrize("rank_count", [1, 2, 5])
@settings(max_examples=2)
@given(data=st.data())
def test_row_newton_is_optimal(cli, rank_count, data):
    problem = data.draw(draw_problem("logistic", 4, [(0, 0.3)]))
    path = save_dataset(cli.work_directory / "data.h5", problem.X, storage="csr", **problem.get_dataset_vectors())
    fit = cli.train(path, *problem.to_train_arguments(), "--solver", "row-newton", "--tol", 1e-11, ranks=rank_count)
    assert fit.summary["objective"] == pytest.approx(problem.compute_model_objective(fit.model), rel=1e-10)
    assert problem.compute_kkt_violation(fit.model) < 1e-3


@pytest.mark.parametrize(("rank_count", "split"), [(1, "rows"), (3, "rows"), (4, "columns")])
def test_lasso_converges_on_collinear_one_hot_features(cli, rank_count, split):
    rng = np.random.default_rng(0)
    level_counts = np.array([2, 3, 5, 8, 3000])
    columns = rng.integers(level_counts, size=(20_000, len(level_counts))) + level_counts.cumsum() - level_counts
    X = scipy.sparse.csr_array(
        (np.ones(columns.size), columns.ravel(), np.arange(0, columns.size + 1, len(level_counts)))
    )
    path = save_dataset(
        cli.work_directory / "data.h5", X, X @ rng.normal(size=X.shape[1]) + rng.logistic(size=len(columns)) > 0
    )
    fit = cli.train(path, "--l1", 1, "--solver", "prox-newton", "--split", split, ranks=rank_count)
    assert fit.summary["gap"] <= 1e-6 and sum(row["sweeps"] for row in fit.summary["history"]) < 300


@pytest.mark.parametrize(("model", "class_count"), SMOOTH_MODELS)
@settings(max_examples=4)
@given(data=st.data())
def test_default_paths_end_at_an_optimum(cli, model, class_count, data):
    problem = data.draw(draw_problem(model, class_count, [(0.3, 0), (1, 1)]))
    storage = data.draw(st.sampled_from(["dense", "csr", "csc"]))
    path = save_dataset(cli.work_directory / "data.h5", problem.X, storage=storage, **problem.get_dataset_vectors())
    arguments = problem.to_train_arguments()
    arguments[2:4] = "--penalties", ",".join(str(problem.l1 * factor) for factor in (16, 8, 4, 2, 1))
    fit = cli.train(path, *arguments, "--tol", 1e-9, ranks=data.draw(st.integers(1, 5)))
    assert fit.summary["status"] == "converged" and fit.summary["gap"] <= 1e-9
    assert fit.summary["objective"] == pytest.approx(problem.compute_model_objective(fit.model), rel=1e-10)
    assert problem.compute_kkt_violation(fit.model) < 1e-3
