"""The default feature scale preserves the penalty on indicators and rare counts."""

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.metrics import log_loss

from tests.support import filesets
from tests.support.harness import save_dataset
from tests.support.r_packages import load_r_dataset


def compute_expected_scale(X):
    """Return the scale that docs/models.md defines, for rows of equal weight."""
    scales = []
    for observed, column in zip(X.T, filesets.impute_dosages(X).T, strict=True):
        observed = observed[~np.isnan(observed)]
        minority_fraction = min(np.mean(observed != value) for value in (0, column.min(), column.max()))
        is_binary = len(set(observed)) == 2
        scales.append(
            np.ptp(column)
            if is_binary
            else column.std() * np.sqrt(max((1 - minority_fraction) / minority_fraction, 1))
            if minority_fraction
            else 1
        )
    return np.array(scales)


def fit_ridge(X, y, l2):
    scale = compute_expected_scale(X)
    ridge = Ridge(l2).fit(filesets.impute_dosages(X) / scale, y)
    return ridge.coef_ / scale, ridge.intercept_


def make_mixed_columns(row_count=300):
    rng = np.random.default_rng(0)
    is_rare = rng.random((row_count, 5)) < 0.04
    counts = rng.integers(1, 6, row_count)
    columns = [50 * rng.normal(size=row_count), is_rare[:, 0], 7 - 2 * is_rare[:, 1], is_rare[:, 2] * counts]
    columns += [9 - is_rare[:, 3] * counts, is_rare[:, 4] * rng.normal(size=row_count), np.full(row_count, 3)]
    X = np.column_stack(columns).astype(float)
    return X, X[:, 0] / 50 + X[:, 1:].sum(axis=1) + rng.normal(size=row_count)


@pytest.mark.parametrize(
    ("ranks", "storage", "split"), [(1, "dense", "rows"), (3, "csr", "rows"), (4, "csc", "columns")]
)
def test_auto_scale_follows_its_definition(cli, ranks, storage, split):
    X, y = make_mixed_columns()
    weight = np.arange(len(y)) % 3
    options = "--model", "least-squares", "--l2", 10, "--auto-scale", "--tol", 1e-13, "--split", split
    fit = cli.train(save_dataset(cli.work_directory / "data.h5", X, y, storage, weight=weight), *options, ranks=ranks)
    expected, _ = fit_ridge(X.repeat(weight, axis=0), y.repeat(weight), 10)
    np.testing.assert_allclose(fit.model["coef"][0], expected, atol=1e-5)
    assert fit.summary["auto_scale"]


@pytest.mark.parametrize("target_count", [1, 2])
def test_scale_is_computed_per_fold(cli, target_count):
    """Multi-target fits use the Gram matrix code path."""
    X, y = make_mixed_columns()
    site = np.arange(len(y)) % 3
    data = save_dataset(cli.work_directory / "data.h5", X, np.column_stack([y] * target_count).squeeze(), site=site)
    options = "--model", "least-squares", "--l2", 30, "--auto-scale", "--cv", 3, "--groups", "site", "--tol", 1e-12
    fits = (fit_ridge(X[site != fold], y[site != fold], 20) for fold in range(3))
    errors = np.concatenate([(X @ coef + intercept - y)[site == fold] for fold, (coef, intercept) in enumerate(fits)])
    assert cli.train(data, *options, ranks=2).summary["metrics"]["rmse"] == pytest.approx(np.sqrt(np.mean(errors**2)))


def test_genotype_scale_is_independent_of_counted_allele(cli):
    dosages = filesets.make_genotypes(200, 8)
    dosages[:, ::2] = 2 - dosages[:, ::2]
    y = np.nansum(dosages, axis=1) + 0.5
    filesets.write_fileset(cli.work_directory / "cohort.bed", dosages, phenotypes=y)
    fit = cli.train("cohort.bed", "--model", "least-squares", "--l2", 20, "--auto-scale", "--tol", 1e-13, ranks=2)
    np.testing.assert_allclose(fit.model["coef"][0], fit_ridge(dosages, y, 20)[0], atol=1e-5)


def test_default_classifier_matches_scikit_learn_on_rare_levels(cli):
    table = load_r_dataset("lme4", "InstEval").sample(8000, random_state=0)[["s", "d", "studage", "y"]]
    table["y"] = 1 * (table.y > 3)
    table[:4000].to_csv(cli.work_directory / "train.csv", index=False)
    table[4000:].to_csv(cli.work_directory / "test.csv", index=False)
    fit = cli.train("train.csv", "--categorical", "s,d", ranks=2)
    indicators = scipy.sparse.csr_array(pd.get_dummies(table[["s", "d"]].astype(str)).to_numpy())
    age = table[["studage"]] / table.studage[:4000].std(ddof=0)
    X = scipy.sparse.hstack([indicators, age], "csr", float)
    reference = LogisticRegression(tol=1e-8, max_iter=1000).fit(X[:4000], table.y[:4000])
    expected = log_loss(table.y[4000:], reference.predict_proba(X[4000:]))
    assert cli.predict(fit.path, "test.csv").summary["metrics"]["log_loss"] == pytest.approx(expected, rel=1e-3)


def test_low_variance_column_is_scaled_when_indicators_are_present(cli):
    rng = np.random.default_rng(1)
    X = np.column_stack([0.01 * rng.normal(size=400), rng.random(400) < 0.5])
    fit = cli.train(save_dataset(cli.work_directory / "data.h5", X, 300 * X[:, 0] + rng.logistic(size=400) > 0))
    assert fit.summary["auto_scale"] and fit.summary["metrics"]["log_loss"] < 0.45


def test_explicit_standardize_divides_by_standard_deviation(cli):
    X, y = make_mixed_columns()
    arguments = (
        save_dataset(cli.work_directory / "data.h5", X[:, :-1], y),
        "--model",
        "least-squares",
        "--l2",
        10,
        "--standardize",
    )
    deviations = X[:, :-1].std(axis=0)
    expected = Ridge(10).fit(X[:, :-1] / deviations, y).coef_ / deviations
    np.testing.assert_allclose(cli.train(*arguments, "--tol", 1e-13).model["coef"][0], expected, atol=1e-5)
    assert "give one" in cli.run_expecting_error("train", *arguments, "--auto-scale")


@pytest.mark.parametrize(("ranks", "options"), [(1, []), (3, ["--split", "columns"])])
def test_imputed_indicator_is_not_scaled(cli, ranks, options):
    X, y = make_mixed_columns()
    table = pd.DataFrame({"number": X[:, 0], "rare": X[:, 1], "y": y})
    table.loc[::3, "rare"] = np.nan
    table.to_csv(cli.work_directory / "table.csv", index=False)
    options = "--model", "least-squares", "--missing", "mean", "--l2", 10, "--auto-scale", "--tol", 1e-13, *options
    scale = np.array([X[:, 0].std(), 1])
    expected = Ridge(10).fit(table.fillna(table.mean())[["number", "rare"]] / scale, y).coef_ / scale
    np.testing.assert_allclose(cli.train("table.csv", *options, ranks=ranks).model["coef"][0], expected, atol=1e-5)
