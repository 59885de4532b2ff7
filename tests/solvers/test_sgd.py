"""Parallel SGD ends near the optimum without tuning, for any row order."""

import numpy as np
import pytest
import scipy.sparse
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.harness import save_dataset
from tests.support.reference import ReferenceProblem, make_dataset
from tests.support.slow_networks import (
    MODELS,
    assert_gap_bounds_error,
    compute_optimal_objective,
    draw_problem_case,
    write_sorted_unscaled_data,
)

SGD = ["--solver", "sgd"]


def make_sparse_text_data(row_count=6000, column_count=3000):
    """Return sparse data sorted by label, whose columns have very different non-zero counts."""
    rng = np.random.default_rng(0)
    indices = (column_count ** rng.random(row_count * 60)).astype(int) - 1
    X = scipy.sparse.csr_matrix(
        (np.full(len(indices), 0.1), indices, np.arange(row_count + 1) * 60), (row_count, column_count)
    )
    X.sum_duplicates()
    margins = X @ rng.normal(size=column_count)
    y = 3 * (margins - margins.mean()) > rng.logistic(size=row_count)
    order = np.argsort(y, kind="stable")
    return X[order], y[order].astype(int)


@pytest.mark.parametrize(("model", "class_count"), MODELS)
@settings(max_examples=2)
@given(data=st.data())
def test_sgd_is_near_optimal_and_gap_bounds_error(cli, model, class_count, data):
    problem, path, rank_count = draw_problem_case(cli, data, model, class_count)
    fit = cli.train(path, *problem.to_train_arguments(), *SGD, ranks=rank_count)
    optimal_objective = compute_optimal_objective(cli, path, *problem.to_train_arguments())
    assert fit.summary["objective"] <= 1.02 * optimal_objective
    assert_gap_bounds_error(fit, problem, optimal_objective)


@pytest.mark.parametrize(("model", "class_count"), MODELS)
def test_defaults_are_near_optimal_on_unscaled_rows_sorted_by_label(cli, model, class_count):
    path = write_sorted_unscaled_data(cli, model, class_count, 20_000 if class_count == 2 else 3000)
    summary = cli.train(path, "--model", model, *SGD, ranks=4).summary
    assert summary["objective"] <= 1.005 * compute_optimal_objective(cli, path, "--model", model)


@pytest.mark.parametrize("penalty", [("--l2", 0.1), ("--l1", 0.5)])
def test_threaded_sparse_fits_are_bitwise_reproducible(cli, penalty):
    arguments = [save_dataset(cli.work_directory / "data.h5", *make_sparse_text_data()), *penalty]
    first_fit, repeated_fit, reseeded_fit = (
        cli.train(*arguments, *SGD, "--threads", 2, "--seed", seed) for seed in (0, 0, 1)
    )
    np.testing.assert_array_equal(first_fit.model["coef"], repeated_fit.model["coef"])
    assert (first_fit.model["coef"] != reseeded_fit.model["coef"]).any()
    assert first_fit.summary["objective"] <= 1.005 * compute_optimal_objective(cli, *arguments)


def test_averaging_preserves_l1_sparsity(cli):
    arguments = [save_dataset(cli.work_directory / "data.h5", *make_sparse_text_data()), "--l1", 0.5]
    actual = cli.train(*arguments, *SGD, ranks=3).summary
    expected = cli.train(*arguments).summary
    assert actual["nonzeros"] == pytest.approx(expected["nonzeros"], rel=0.1) and expected["nonzeros"] < 1000


@pytest.mark.parametrize("penalty", [("--l2", 1), ("--l1", 1)])
@pytest.mark.parametrize(("averaging_interval", "round_count"), [(0.25, 12), (1, 12), (2.5, 5), (0, 12)])
def test_average_every_sets_round_count(cli, averaging_interval, round_count, penalty):
    arguments = [write_sorted_unscaled_data(cli, "logistic", 2, 4000), *penalty]
    summary = cli.train(*arguments, *SGD, "--epochs", 12, "--average-every", averaging_interval, ranks=3).summary
    history = summary["history"]
    assert (summary["status"], len(history), history[-1]["epochs"]) == ("max-iter", round_count, 12)
    assert summary["objective"] <= 1.005 * compute_optimal_objective(cli, *arguments)
    if not averaging_interval:  # between the first and last epoch, the only collective is the stop check
        assert history[-2]["collectives"] - history[0]["collectives"] <= len(history) - 2


@pytest.mark.parametrize(("model", "class_count"), [("logistic", 3), ("ordinal", 4), ("hinge-svm", 2)])
def test_one_shot_averaging_supports_other_models(cli, model, class_count):
    arguments = [write_sorted_unscaled_data(cli, model, class_count, 3000), "--model", model]
    summary = cli.train(*arguments, *SGD, "--average-every", 0, ranks=2).summary
    assert summary["objective"] <= 1.02 * compute_optimal_objective(cli, *arguments)


def test_tolerance_overrides_epoch_schedule_along_path(cli):
    arguments = [
        save_dataset(cli.work_directory / "data.h5", *make_dataset("logistic", 300, 12)),
        "--path",
        5,
        "--path-ratio",
        0.1,
        "--tol",
        1e-7,
    ]
    actual = cli.train(*arguments, *SGD, ranks=3)
    expected = cli.train(*arguments).model
    assert actual.summary["status"] == "converged"
    np.testing.assert_array_equal(actual.model["path/coef/indptr"], expected["path/coef/indptr"])
    np.testing.assert_allclose(actual.model["path/coef/data"], expected["path/coef/data"], atol=2e-3)


def test_shuffle_preserves_fold_assignment(cli):
    arguments = [write_sorted_unscaled_data(cli, "logistic", 2, 300), "--l2", 1, "--cv", 3, "--tol", 1e-8]
    actual = cli.train(*arguments, *SGD, ranks=3).summary
    expected = cli.train(*arguments).summary
    assert actual["metrics"]["log_loss"] == pytest.approx(expected["metrics"]["log_loss"], rel=1e-3)


@pytest.mark.parametrize("model", ["least-squares", "poisson"])
def test_defaults_handle_outliers_and_large_weights(cli, model):
    X, y = make_dataset(model, 3000, 10)
    rng = np.random.default_rng(0)
    X[:5, 0] *= 300
    problem = ReferenceProblem(model, X, y * 50, weight=rng.lognormal(0, 2, len(y)))
    arguments = [
        save_dataset(cli.work_directory / "data.h5", X, **problem.get_dataset_vectors()),
        *problem.to_train_arguments(),
    ]
    assert problem.compute_model_objective(
        cli.train(*arguments, *SGD, ranks=2).model
    ) <= 1.02 * compute_optimal_objective(cli, *arguments)


@pytest.mark.parametrize("averaging_interval", [0, 1])
def test_more_ranks_than_rows(cli, averaging_interval):
    path = save_dataset(cli.work_directory / "data.h5", np.array([[1.0, 2], [2, 1], [3, 5]]), np.array([0, 1, 1]))
    summary = cli.train(path, *SGD, "--average-every", averaging_interval, ranks=5).summary
    assert summary["objective"] <= (1.02 if averaging_interval else 1.5) * compute_optimal_objective(cli, path)


@pytest.mark.parametrize("averaging_interval", [0, 1])
def test_schedule_resumes_with_different_rank_count(cli, averaging_interval):
    path = write_sorted_unscaled_data(cli, "logistic", 2, 4000)
    arguments = [
        path,
        *SGD,
        "--epochs",
        10,
        "--average-every",
        averaging_interval,
        "--checkpoint",
        cli.work_directory / "state.h5",
    ]
    for rank_count in (3, 1, 2):
        cli.train(*arguments, "--max-seconds", 0, ranks=rank_count, status=75)
    summary = cli.train(*arguments, ranks=4).summary
    assert [row["epochs"] for row in summary["history"]] == list(range(1, 11))
    assert summary["objective"] <= 1.005 * compute_optimal_objective(cli, path)
