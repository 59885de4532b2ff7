"""Consensus ADMM reaches its duality gap tolerance for every model and row partition."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.harness import save_dataset
from tests.support.optimality import SMOOTH_MODELS
from tests.support.reference import ReferenceProblem, make_dataset
from tests.support.slow_networks import (
    MODELS,
    assert_gap_bounds_error,
    compute_optimal_objective,
    draw_problem_case,
    write_sorted_unscaled_data,
)

ADMM = ["--solver", "admm"]


@pytest.mark.parametrize(("model", "class_count"), MODELS)
@settings(max_examples=2)
@given(data=st.data())
def test_admm_converges_and_gap_bounds_error(cli, model, class_count, data):
    problem, path, rank_count = draw_problem_case(cli, data, model, class_count)
    fit = cli.train(path, *problem.to_train_arguments(), *ADMM, ranks=rank_count)
    assert fit.summary["status"] == "converged" and fit.summary["gap"] <= 1e-3
    assert_gap_bounds_error(fit, problem, compute_optimal_objective(cli, path, *problem.to_train_arguments()))


@pytest.mark.parametrize(("model", "class_count"), MODELS)
def test_defaults_converge_on_unscaled_rows_sorted_by_label(cli, model, class_count):
    path = write_sorted_unscaled_data(cli, model, class_count, 2000)
    summary = cli.train(path, "--model", model, *ADMM, ranks=4).summary
    assert summary["status"] == "converged"
    assert summary["objective"] == pytest.approx(compute_optimal_objective(cli, path, "--model", model), rel=1.1e-3)


@pytest.mark.parametrize(("model", "class_count"), SMOOTH_MODELS)
def test_unpenalised_fits_are_stationary(cli, model, class_count):
    problem = ReferenceProblem(model, *make_dataset(model, 300, 6, class_count))
    path = save_dataset(cli.work_directory / "data.h5", problem.X, problem.y)
    fit = cli.train(path, *problem.to_train_arguments(), *ADMM, "--tol", 1e-10, ranks=3)
    assert fit.summary["gap"] is None and problem.compute_kkt_violation(fit.model) < 1e-2


@pytest.mark.parametrize(
    ("model", "class_count", "local_solver"),
    [("logistic", 2, local_solver) for local_solver in ("newton", "cd", "dual-cd", "sgd")]
    + [("hinge-svm", 2, local_solver) for local_solver in ("newton", "sgd")]
    + [(model, 3, local_solver) for model in ("logistic", "ordinal") for local_solver in ("cd", "sgd")],
)
def test_every_local_solver_converges(cli, model, class_count, local_solver):
    problem = ReferenceProblem(model, *make_dataset(model, 200, 8, class_count), l2=2)
    path = save_dataset(cli.work_directory / "data.h5", problem.X, problem.y)
    fit = cli.train(path, *problem.to_train_arguments(), *ADMM, "--local-solver", local_solver, ranks=3)
    assert fit.summary["gap"] <= 1e-3
    assert_gap_bounds_error(fit, problem, compute_optimal_objective(cli, path, *problem.to_train_arguments()))


def test_unsupported_local_solver_and_column_split_are_rejected(cli):
    path = save_dataset(cli.work_directory / "data.h5", *make_dataset("logistic", class_count=3))
    message = cli.run_expecting_error("train", path, *ADMM, "--local-solver", "dual-cd", ranks=2)
    assert "several classes; those that do: newton, cd, sgd" in message
    assert "split by columns" in cli.run_expecting_error("train", path, *ADMM, "--split", "columns", ranks=2)


def test_l1_path_has_exact_zeros(cli):
    path = save_dataset(cli.work_directory / "data.h5", *make_dataset("logistic", 300, 12))
    arguments = [path, "--path", 5, "--path-ratio", 0.1, "--tol", 1e-7]
    actual = cli.train(*arguments, *ADMM, ranks=3).model
    expected = cli.train(*arguments).model
    assert actual["path/coef/indptr"][1] == 0 and np.count_nonzero(actual["coef"]) < 12
    np.testing.assert_array_equal(actual["path/coef/indices"], expected["path/coef/indices"])
    np.testing.assert_allclose(actual["path/coef/data"], expected["path/coef/data"], atol=2e-3)


def test_cross_validation_agrees_with_newton(cli):
    arguments = [
        save_dataset(cli.work_directory / "data.h5", *make_dataset("logistic")),
        "--l2",
        1,
        "--cv",
        3,
        "--tol",
        1e-8,
    ]
    actual = cli.train(*arguments, *ADMM, ranks=2).summary
    expected = cli.train(*arguments).summary
    assert actual["metrics"]["log_loss"] == pytest.approx(expected["metrics"]["log_loss"], rel=1e-3)


def test_history_records_residuals_and_rho_adapts_unless_fixed(cli):
    arguments = [write_sorted_unscaled_data(cli, "logistic", 2, 500), *ADMM, "--tol", 1e-8]
    adaptive_history, fixed_history = (
        cli.train(*arguments, *extra_arguments, ranks=4).summary["history"] for extra_arguments in ([], ["--rho", 0.5])
    )
    assert len({row["rho"] for row in adaptive_history}) > 1 and {row["rho"] for row in fixed_history} == {0.5}
    for name in ("primal_residual", "dual_residual"):
        assert adaptive_history[-1][name] < 1e-2 * adaptive_history[0][name]
    assert np.median(np.diff([row["collectives"] for row in adaptive_history])) <= 4


@pytest.mark.parametrize("model", ["logistic", "hinge-svm", "ordinal"])
def test_more_ranks_than_rows(cli, model):
    X = np.array([[1.0, 2], [2, 1], [3, 5]])
    y = np.array([0, 1, 1])
    path = save_dataset(cli.work_directory / "data.h5", X, y)
    summary = cli.train(path, "--model", model, *ADMM, ranks=5).summary
    assert summary["objective"] == pytest.approx(compute_optimal_objective(cli, path, "--model", model), rel=1.1e-3)


@pytest.mark.parametrize(("model", "class_count"), [("logistic", 3), ("hinge-svm", 2)])
def test_checkpoint_resumes_with_different_rank_count(cli, model, class_count):
    path = save_dataset(cli.work_directory / "data.h5", *make_dataset(model, 300, 8, class_count))
    arguments = [path, "--model", model, *ADMM, "--checkpoint", cli.work_directory / "state.h5"]
    for rank_count in (3, 2):
        cli.train(*arguments, "--max-seconds", 0, ranks=rank_count, status=75)
    summary = cli.train(*arguments, ranks=4).summary
    assert summary["objective"] == pytest.approx(compute_optimal_objective(cli, path, "--model", model), rel=1.1e-3)
    assert [row["iteration"] for row in summary["history"][:3]] == [1, 2, 3]
