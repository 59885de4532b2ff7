"""F1 and precision at k of multi-label fits, against scikit-learn."""

import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import f1_score

from mpilin.data.labels import Labels
from mpilin.fit.selection import folds
from mpilin.parallel.communicator import Communicator
from tests.support.filesets import impute_dosages, make_genotypes, write_fileset, write_sample_table
from tests.support.harness import save_dataset


def make_labels(row_count=160, label_count=7):
    """Return X, Y and row weights. No row has the last label."""
    rng = np.random.default_rng(0)
    X = rng.normal(size=(row_count, 6))
    Y = X @ rng.normal(size=(6, label_count)) + rng.logistic(size=(row_count, label_count)) > 2
    Y[:, -1] = False
    return X, Y.astype(float), rng.integers(4, size=row_count).astype(float)


def compute_expected_metrics(Y, margins, weight):
    is_observed = ~np.isnan(Y)
    arrays = Y == 1, (margins > 0) & is_observed
    expected = {
        f"f1_{average}": f1_score(*arrays, average=average, sample_weight=weight, zero_division=0)
        for average in ("micro", "macro")
    }
    hits = np.take_along_axis(
        Y == 1, np.argsort(-np.where(is_observed, margins, -np.inf), axis=1, kind="stable"), axis=1
    )
    return expected | {f"precision_at_{k}": np.average(hits[:, :k].mean(axis=1), weights=weight) for k in (1, 3, 5)}


def assert_metrics(summary, expected):
    assert {name: summary["metrics"][name] for name in expected} == pytest.approx(expected)


@pytest.mark.parametrize(("ranks", "has_validation"), [(1, False), (2, True), (3, False), (4, True), (5, False)])
def test_train_and_predict_match_scikit_learn(cli, ranks, has_validation):
    X, Y, weight = make_labels()
    Y[::5, 1] = np.nan
    rows = slice(100, None) if has_validation else slice(100)
    scoring_path = save_dataset(cli.work_directory / "scored.h5", X[rows], Y[rows], weight=weight[rows])
    options = (
        ["--validation", scoring_path, "--path", 3, "--path-over", "l2"]
        if has_validation
        else ["--class-weight", "balanced"]
    )
    fit = cli.train(
        save_dataset(cli.work_directory / "data.h5", X[:100], Y[:100], weight=weight[:100]), *options, ranks=ranks
    )
    expected = compute_expected_metrics(Y[rows], X[rows] @ fit.model["coef"].T + fit.model["intercept"], weight[rows])
    assert_metrics(fit.summary, expected)
    assert_metrics(cli.predict(fit.path, scoring_path, ranks=ranks).summary, expected)
    assert f"{'held-out' if has_validation else 'training'} f1_micro {expected['f1_micro']:.6g}" in fit.out
    assert "accuracy" in fit.summary["metrics"]
    assert f"micro-averaged F1 is {expected['f1_micro']:.3f}" in cli.run("report", fit.path).out


@pytest.mark.parametrize(("ranks", "options"), [(1, []), (3, ["--choose", "1se"]), (2, ["--shared-penalty"])])
def test_cross_validation_scores_out_of_fold_predictions(cli, ranks, options):
    X, Y, _ = make_labels()
    Y = Y[:, :-1]
    path_options = "--path-over", "l2", "--penalties", "100,30,10,3,1,0.3,0.1", "--no-standardize", "--tol", 1e-12
    fit = cli.train(
        save_dataset(cli.work_directory / "data.h5", X, Y), "--cv", 3, "--seed", 1, *path_options, *options, ranks=ranks
    )
    margins = np.empty(Y.shape)
    for target, (y, l2) in enumerate(zip(Y.T.astype(np.int64), fit.model["l2"], strict=True)):
        fold_indices = folds.assign_folds(Communicator(), None, Labels(y, np.ones(len(y)), np.arange(2)), 3, 1)
        for is_test in fold_indices == np.arange(3)[:, None]:
            reference = LogisticRegression(C=1 / (l2 * np.mean(~is_test)), solver="newton-cholesky", tol=1e-12)
            margins[is_test, target] = reference.fit(X[~is_test], y[~is_test]).decision_function(X[is_test])
    assert_metrics(fit.summary, compute_expected_metrics(Y, margins, None))
    assert fit.model["targets/scores/f1"] == pytest.approx(f1_score(Y, margins > 0, average=None))


def test_metrics_are_correct_after_resume_at_other_rank_counts(cli):
    X, Y, weight = make_labels()
    arguments = (
        save_dataset(cli.work_directory / "data.h5", X, Y, weight=weight),
        "--solver",
        "newton",
        "--checkpoint",
        "state.h5",
    )
    for rank_count in (2, 1):
        cli.train(*arguments, "--threads", 1, "--max-seconds", 0, ranks=rank_count, status=75)
    fit = cli.train(*arguments, ranks=3)
    assert_metrics(fit.summary, compute_expected_metrics(Y, X @ fit.model["coef"].T + fit.model["intercept"], weight))


def test_genotypes_with_case_control_traits(cli):
    _, Y, _ = make_labels(60, 6)
    Y = Y[:, :-1]
    dosages = make_genotypes(60, 40)
    write_sample_table(
        cli.work_directory / "traits.txt", range(60), **dict(zip("abcde", Y.T.astype(int) + 1, strict=True))
    )
    fit = cli.train(
        write_fileset(cli.work_directory / "g.bed", dosages), "--labels", "traits.txt", "--y", "a,b,c,d,e", ranks=3
    )
    expected = compute_expected_metrics(Y, impute_dosages(dosages) @ fit.model["coef"].T + fit.model["intercept"], None)
    assert_metrics(fit.summary, expected)
    assert_metrics(cli.predict(fit.path, "g.bed", "--labels", "traits.txt", ranks=2).summary, expected)


def test_estimator_summary():
    from mpilin import LinearClassifier

    X, Y, weight = make_labels()
    estimator = LinearClassifier().fit(X, Y, sample_weight=weight)
    assert_metrics(estimator.summary_, compute_expected_metrics(Y, estimator.decision_function(X), weight))
