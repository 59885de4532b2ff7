"""Batched fits of folds, classes and resamples match sequential fits."""

import numpy as np
import pytest
import scipy.sparse
from sklearn.linear_model import Lasso

from tests.support.bootstrap import draw_counts
from tests.support.harness import PROGRAMS, launch_python, save_dataset

LEAST_SQUARES_OPTIONS = ("--model", "least-squares")


def make_tall_data():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(50_000, 20)) + rng.normal(size=(50_000, 1))
    y = X[:, :8] @ rng.normal(size=8) + 30 * rng.normal(size=len(X))
    X[:, 0], X[:, 19] = 1.7e9 + 1e5 * X[:, 0], np.arange(len(X)) == 11  # Unix times, and a level that a fold lacks
    return X, y


def make_sparse_data(class_count=2):
    rng = np.random.default_rng(1)
    X = scipy.sparse.csr_matrix((rng.random((4000, 1300)) < 0.2) * np.float32(0.1))
    margins = X[:, :60] @ rng.normal(size=(60, class_count)) * 3 + rng.gumbel(size=(4000, class_count))
    return X, margins.argmax(axis=1)


def assert_fits_match(batched_fit, sequential_fit, atol):
    assert batched_fit.summary["solver"] == "lanes" != sequential_fit.summary["solver"]
    assert batched_fit.summary["objective"] == pytest.approx(sequential_fit.summary["objective"], rel=1e-7)
    assert batched_fit.summary["metrics"] == pytest.approx(sequential_fit.summary["metrics"], rel=1e-3)
    for name in {"curve/at", "curve/mean"} & sequential_fit.model.keys():
        np.testing.assert_allclose(batched_fit.model[name], sequential_fit.model[name], rtol=1e-4)
    np.testing.assert_allclose(batched_fit.model["coef"], sequential_fit.model["coef"], atol=atol)


@pytest.mark.parametrize(
    ("options", "ranks"), [((), 3), (("--path-over", "l2"), 1), (("--l1-ratio", 0.5, "--path", 8), 5)]
)
def test_gram_least_squares_matches_sequential(cli, options, ranks):
    options = (
        save_dataset(cli.work_directory / "d.h5", *make_tall_data()),
        *LEAST_SQUARES_OPTIONS,
        "--cv",
        3,
        "--tol",
        1e-9,
        *options,
    )
    batched_fit = cli.train(*options, ranks=ranks)
    assert_fits_match(batched_fit, cli.train(*options, "--split", "rows"), 1e-2)
    assert batched_fit.summary["collectives"] < 250  # about one per penalty


@pytest.mark.parametrize(
    ("class_count", "options", "ranks"),
    [
        (2, ("--cv", 3, "--path", 6, "--path-ratio", 0.2), 2),
        (4, ("--model", "svm", "--l2", 20), 1),
        (3, ("--model", "svm", "--cv", 2, "--path-over", "l2", "--penalties", "100,10"), 3),
    ],
)
def test_batched_sparse_folds_and_classes_match_sequential(cli, class_count, options, ranks):
    options = (save_dataset(cli.work_directory / "d.h5", *make_sparse_data(class_count)), "--tol", 1e-8, *options)
    assert_fits_match(cli.train(*options, ranks=ranks), cli.train(*options, "--split", "rows"), 5e-3)


@pytest.mark.parametrize("ranks", [1, 4])
def test_batched_folds_of_wide_data_match_sequential(cli, ranks):
    rng = np.random.default_rng(2)
    X = rng.normal(size=(80, 4000))
    path = save_dataset(cli.work_directory / "d.h5", X, X[:, :4].sum(axis=1) > rng.logistic(size=80) / 2)
    options = (path, "--cv", 3, "--path", 8, "--path-ratio", 0.2, "--tol", 1e-9)
    assert_fits_match(cli.train(*options, ranks=ranks), cli.train(*options, "--split", "rows"), 5e-3)


def test_batched_path_resumes_at_another_rank_count(cli):
    options = (
        save_dataset(cli.work_directory / "d.h5", *make_tall_data()),
        *LEAST_SQUARES_OPTIONS,
        "--cv",
        3,
        "--path",
        12,
        "--tol",
        1e-9,
    )
    checkpoint_options = ("--checkpoint", cli.work_directory / "state.h5")
    cli.train(*options, *checkpoint_options, "--max-seconds", 0, ranks=2, status=75)
    resumed_fit = cli.train(*options, *checkpoint_options, ranks=3)
    assert [row["step"] for row in resumed_fit.summary["history"]] == sorted(list(range(12)) * 4)
    np.testing.assert_allclose(resumed_fit.model["curve/mean"], cli.train(*options).model["curve/mean"], rtol=1e-6)


@pytest.mark.parametrize(
    ("options", "ranks"), [(("--l1", 30), 1), (("--cv", 3), 3), (("--solver", "lars", "--l1", 9), 2)]
)
def test_resamples_match_scikit_learn_at_any_rank_count(cli, options, ranks):
    rng = np.random.default_rng(2)
    X = rng.normal(size=(200, 10))
    y = X[:, :3] @ [2, -0.5, 0.2] + rng.normal(size=200)
    options = (*LEAST_SQUARES_OPTIONS, "--no-standardize", "--resample", 20, "--tol", 1e-11, *options)
    fit = cli.train(save_dataset(cli.work_directory / "d.h5", X, y), *options, ranks=ranks)
    refits = []
    for resample_index in range(20):
        rows = np.repeat(np.arange(200), draw_counts(np.ones(200), resample_index))
        refits.append(Lasso(fit.summary["l1"] / len(rows), tol=1e-13).fit(X[rows], y[rows]).coef_)
    np.testing.assert_array_equal(fit.model["resample/selected"][0], np.mean(np.array(refits) != 0, axis=0))
    bounds = [fit.model[f"resample/{name}"][0] for name in ("low", "high")]
    np.testing.assert_allclose(bounds, np.percentile(refits, [2.5, 97.5], axis=0), atol=1e-4)


@pytest.mark.parametrize("model", ["logistic", "svm", "ordinal"])
def test_multiclass_resamples_are_independent_of_rank_count(cli, model):
    rng = np.random.default_rng(3)
    X = rng.normal(size=(300, 4))
    data = save_dataset(cli.work_directory / "d.h5", X, np.digitize(X[:, 0] + rng.normal(size=300), [-0.5, 0.5]))
    serial_model, parallel_model = (
        cli.train(data, "--model", model, "--resample", 30, "--tol", 1e-10, ranks=rank_count).model
        for rank_count in (1, 2)
    )
    np.testing.assert_allclose(serial_model["resample/low"], parallel_model["resample/low"], atol=1e-4)
    assert (
        (serial_model["resample/low"] < serial_model["coef"]) & (serial_model["coef"] < serial_model["resample/high"])
    ).all()


def test_shared_array_is_allocated_once_per_host():
    result = launch_python(5, PROGRAMS / "shared_memory_on_ranks.py")
    assert result.returncode == 0, result.stderr
