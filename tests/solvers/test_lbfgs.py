"""L-BFGS, which `auto` selects for many workers, against independently computed optimality conditions."""

import numpy as np
import pytest
import scipy.sparse
from scipy.special import expit, softmax

from mpilin.parallel.communicator import Communicator
from mpilin.solvers.gradient.history import MAX_CORRECTION_PAIRS, LbfgsHistory
from tests.support.harness import save_dataset


def make_sparse_text_data(row_count=3000, feature_count=40_000):
    """Return sparse data wide enough for the ranks to partition their vectors and exchange ghost features."""
    rng = np.random.default_rng(0)
    indices = (feature_count ** rng.random((row_count, 30))).astype(int) - 1
    indices[:, :14] = rng.permutation(row_count * 14).reshape(row_count, 14) % feature_count
    X = scipy.sparse.csr_matrix(
        (rng.random(indices.size), indices.ravel(), 30 * np.arange(row_count + 1)), (row_count, feature_count)
    )
    X.sum_duplicates()
    return X, np.where(X @ rng.normal(size=feature_count) + rng.logistic(size=row_count) > 0, 1.0, -1.0)


def test_direction_matches_dense_bfgs_update():
    rng = np.random.default_rng(1)
    size = 12
    hessian_factor = rng.normal(size=(30, size))
    inverse_diagonal = rng.random(size) + 0.1
    rank_one_term = rng.normal(size=size)
    inverse_diagonal[:3] = 0
    history = LbfgsHistory(Communicator(), size, 0)
    gradient = rng.normal(size=size)
    pairs = []
    for step in rng.normal(size=(MAX_CORRECTION_PAIRS + 3, size)) * (inverse_diagonal > 0):
        history.record_pair(np.zeros(size), step, np.zeros(size), hessian_factor.T @ hessian_factor @ step)
        pairs.append((step[3:], (hessian_factor.T @ hessian_factor @ step)[3:]))
    inverse_hessian = np.linalg.inv(np.diag(1 / inverse_diagonal[3:]) + np.outer(rank_one_term[3:], rank_one_term[3:]))
    step, gradient_change = pairs[-1]
    inverse_hessian *= step @ gradient_change / (gradient_change @ inverse_hessian @ gradient_change)
    for step, gradient_change in pairs[-MAX_CORRECTION_PAIRS:]:
        projection = np.eye(size - 3) - np.outer(step, gradient_change) / (step @ gradient_change)
        inverse_hessian = projection @ inverse_hessian @ projection.T + np.outer(step, step) / (step @ gradient_change)
    assert history.compute_direction(gradient, inverse_diagonal, rank_one_term) == pytest.approx(
        np.r_[0, 0, 0, -inverse_hessian @ gradient[3:]]
    )


@pytest.mark.parametrize(("rank_count", "intercept"), [(1, "free"), (2, "none"), (3, "free"), (4, "none"), (5, "free")])
def test_lasso_is_optimal_with_exact_zeros(cli, rank_count, intercept):
    X, y = make_sparse_text_data()
    arguments = ["--solver", "lbfgs", "--split", "rows", "--l1", 1.5, "--intercept", intercept, "--tol", 1e-9]
    fit = cli.train(save_dataset(cli.work_directory / "data.h5", X, y), *arguments, ranks=rank_count)
    w = fit.model["coef"][0]
    fitted_intercept = fit.model["intercept"][0]
    gradient = X.T @ (-y * expit(-y * (X @ w + fitted_intercept)))
    assert fit.summary["solvers"] == ["lbfgs"] and 20 < np.count_nonzero(w) < 1000
    assert gradient[w != 0] == pytest.approx(-1.5 * np.sign(w[w != 0]), abs=1e-3)
    assert np.abs(gradient[w == 0]).max() <= 1.5 * (1 + 1e-6)


@pytest.mark.parametrize("model", ["svm", "hinge-svm", "logistic"])
def test_five_ranks_match_single_rank_dual_cd(cli, model):
    arguments = [
        save_dataset(cli.work_directory / "data.h5", *make_sparse_text_data()),
        "--model",
        model,
        "--l2",
        3,
        "--tol",
        1e-7,
    ]
    serial = cli.train(*arguments, "--solver", "dual-cd").summary
    distributed = cli.train(*arguments, "--split", "rows", ranks=5).summary
    assert distributed["solvers"] == ["multipliers" if model == "hinge-svm" else "lbfgs"]
    assert distributed["objective"] == pytest.approx(serial["objective"], rel=2e-7)


@pytest.mark.parametrize("rank_count", [1, 3])
def test_many_classes_are_whitened(cli, rank_count):
    rng = np.random.default_rng(2)
    y = rng.integers(130, size=2000)
    X = ((rng.normal(size=(130, 260))[y] / 4 + rng.normal(size=(2000, 260))) / np.arange(1, 261) + 1).astype(np.float32)
    fit = cli.train(save_dataset(cli.work_directory / "data.h5", X, y), "--l2", 1, "--tol", 1e-9, ranks=rank_count)
    residuals = softmax(X.astype(float) @ fit.model["coef"].T + fit.model["intercept"], axis=1) - np.eye(130)[y]
    assert fit.summary["solvers"] == ["lbfgs"] and fit.summary["iterations"] < 12
    assert np.abs(residuals.T @ X + fit.model["coef"]).max() < 5e-3 and np.abs(residuals.sum(axis=0)).max() < 1e-6


def test_small_lasso_path_uses_few_collectives(cli):
    arguments = [
        save_dataset(cli.work_directory / "data.h5", *make_sparse_text_data()),
        "--path",
        8,
        "--path-ratio",
        0.1,
    ]
    serial = cli.train(*arguments)
    distributed = cli.train(*arguments, ranks=3)
    assert np.array_equal(serial.model["coef"], distributed.model["coef"])
    assert distributed.summary["collectives"] < 50 + 2 * distributed.summary["iterations"]


def test_one_hot_features_converge_in_few_iterations(cli):
    rng = np.random.default_rng(0)
    level_counts = np.array([2, 3, 5, 8, 20, 60, 300, 3000])
    columns = rng.integers(level_counts, size=(100_000, len(level_counts))) + level_counts.cumsum() - level_counts
    X = scipy.sparse.csr_array(
        (np.ones(columns.size), columns.ravel(), np.arange(0, columns.size + 1, len(level_counts)))
    )
    path = save_dataset(
        cli.work_directory / "data.h5", X, X @ rng.normal(size=X.shape[1]) + rng.logistic(size=len(columns)) > 0
    )
    serial, distributed = (
        cli.train(path, "--l1", 1, "--intercept", "none", ranks=rank_count).summary for rank_count in (1, 4)
    )
    assert distributed["solver"] == "lbfgs" and distributed["iterations"] < 20
    assert distributed["objective"] == pytest.approx(serial["objective"], rel=1e-6)
