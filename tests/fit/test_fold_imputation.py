"""Each fold and resample imputes and scales from its own training rows, as a scikit-learn pipeline does."""

import numpy as np
import pandas as pd
import pytest
from sklearn.impute import SimpleImputer
from sklearn.linear_model import Lasso, LinearRegression, Ridge
from sklearn.model_selection import LeaveOneGroupOut, cross_val_predict
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from mpilin import LinearRegressor
from tests.support import filesets
from tests.support.bootstrap import draw_counts
from tests.support.streaming import build_tight_memory_option

SITE_FOLD_OPTIONS = ("--cv", 3, "--groups", "site")
LEAST_SQUARES_OPTIONS = ("--model", "least-squares", "--missing", "mean", "--tol", 1e-12)


def make_table(row_count=120, has_category=False):
    """Return a table whose sites differ in mean, so that the overall mean differs from that of any two sites."""
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"site": np.arange(row_count) % 3})
    if has_category:
        table["colour"] = rng.choice(["red", "green", "blue"], row_count)
    table["a"] = rng.normal(size=row_count) + 3 * table.site
    table["far"] = 1e6 + rng.normal(size=row_count) - table.site
    table["sign"] = np.where(table.site == 0, 2.0, -1.0)
    table["y"] = table.a - 2 * (table.far - 1e6) + rng.normal(size=row_count)
    table.loc[rng.random(row_count) < 0.3, "a"] = np.nan
    table.loc[rng.random(row_count) < 0.2, "far"] = np.nan
    table.loc[:29, "sign"] = np.nan  # its mean over all rows is exactly 0
    return table


def compute_held_out_rmse(table, *steps, label="y"):
    X = pd.get_dummies(table.drop(columns=["site", "y", "z"], errors="ignore")).astype(float)
    pipeline = make_pipeline(SimpleImputer(), *steps)
    predictions = cross_val_predict(pipeline, X, table[label], groups=table.site, cv=LeaveOneGroupOut())
    return np.sqrt(np.mean((predictions - table[label]) ** 2))


def save_table(cli, table):
    table.to_csv(cli.work_directory / "table.csv", index=False)
    return "table.csv"


@pytest.mark.parametrize(
    ("ranks", "has_category", "options"),
    [
        (1, False, []),
        (2, True, ["--split", "columns"]),
        (3, True, []),
        (4, False, ["--solver", "sgd", "--epochs", 400]),
    ],
)
def test_ridge_folds_match_a_pipeline(cli, ranks, has_category, options):
    table = make_table(has_category=has_category)
    fit = cli.train(
        save_table(cli, table), *LEAST_SQUARES_OPTIONS, *SITE_FOLD_OPTIONS, "--l2", 30, *options, ranks=ranks
    )
    assert fit.summary["metrics"]["rmse"] == pytest.approx(compute_held_out_rmse(table, Ridge(20)), rel=1e-4)


def test_scale_is_computed_after_imputing_the_fold(cli):
    table = make_table()
    fit = cli.train(
        save_table(cli, table), *LEAST_SQUARES_OPTIONS, *SITE_FOLD_OPTIONS, "--l2", 30, "--standardize", ranks=2
    )
    expected = compute_held_out_rmse(table, StandardScaler(), Ridge(20))
    assert fit.summary["metrics"]["rmse"] == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize(("ranks", "solver"), [(1, "auto"), (5, "prox-newton")])
def test_lasso_path_matches_a_pipeline(cli, ranks, solver):
    table = make_table()
    options = "--penalties", "60,6", "--solver", solver
    fit = cli.train(save_table(cli, table), *LEAST_SQUARES_OPTIONS, *SITE_FOLD_OPTIONS, *options, ranks=ranks)
    expected = [compute_held_out_rmse(table, Lasso(l1 / 120, tol=1e-12, max_iter=10**5)) for l1 in (60, 6)]
    np.testing.assert_allclose(np.sqrt(2 * fit.model["curve/mean"]), expected, rtol=1e-5)


def test_unpenalised_columns_are_imputed_per_fold(cli):
    table = make_table().drop(columns="sign")
    fit = cli.train(
        save_table(cli, table), *LEAST_SQUARES_OPTIONS, *SITE_FOLD_OPTIONS, "--l2", 1e-9, "--unpenalized", "a", ranks=2
    )
    assert fit.summary["metrics"]["rmse"] == pytest.approx(compute_held_out_rmse(table, LinearRegression()), rel=1e-5)


def test_many_targets_match_a_pipeline(cli):
    table = make_table()
    table["z"] = table.y**2 / 10
    fit = cli.train(
        save_table(cli, table), *LEAST_SQUARES_OPTIONS, *SITE_FOLD_OPTIONS, "--y", "y,z", "--l2", 30, ranks=2
    )
    expected = [compute_held_out_rmse(table, Ridge(20), label=label) for label in "yz"]
    np.testing.assert_allclose(fit.model["targets/scores/rmse"], expected, rtol=1e-5)


def test_streamed_folds_match_a_pipeline(cli):
    table = make_table(3000).join(
        pd.DataFrame(np.random.default_rng(1).normal(size=(3000, 300))).round(2).add_prefix("x")
    )
    arguments = [save_table(cli, table), *LEAST_SQUARES_OPTIONS, *SITE_FOLD_OPTIONS, "--l2", 30, "--threads", 1]
    fit = cli.train(*arguments, *build_tight_memory_option(cli, *arguments), "--scratch", cli.work_directory)
    assert fit.summary["streamed"]
    assert fit.summary["metrics"]["rmse"] == pytest.approx(compute_held_out_rmse(table, Ridge(20)), rel=1e-5)


def test_estimator_matches_a_pipeline():
    table = make_table()
    estimator = LinearRegressor(l2=30, folds=3, missing="mean", tol=1e-12)
    estimator.fit(table.drop(columns=["y", "site"]), table.y, groups=table.site)
    assert estimator.summary_["metrics"]["rmse"] == pytest.approx(compute_held_out_rmse(table, Ridge(20)), rel=1e-5)


def test_tree_folds_match_separate_fits(cli):
    table = make_table()[["site", "a", "y"]]
    options = "--model", "regression-tree", "--missing", "mean", "--max-depth", 2, "--min-leaf", 1
    fit = cli.train(save_table(cli, table), *options, *SITE_FOLD_OPTIONS, ranks=2)
    squared_errors = []
    for site in range(3):
        table[table.site != site].to_csv(cli.work_directory / "train.csv", index=False)
        table[table.site == site].to_csv(cli.work_directory / "test.csv", index=False)
        model = cli.train("train.csv", "--drop", "site", *options).path
        squared_errors.append(cli.predict(model, "test.csv").summary["metrics"]["rmse"] ** 2)
    assert fit.model["curve/mean"][-1] == pytest.approx(np.sqrt(np.mean(squared_errors)))


def test_missing_genotypes_are_imputed_with_fold_mean(cli):
    dosages = filesets.make_genotypes(90, 12, missing_rate=0.3)
    table = pd.DataFrame(dosages).add_prefix("rs").assign(site=np.arange(90) % 3, y=np.nansum(dosages[:, :4], axis=1))
    filesets.write_fileset(cli.work_directory / "cohort.bed", dosages)
    filesets.write_sample_table(cli.work_directory / "traits.txt", range(90), y=table.y + 0.5, site=table.site)
    options = "--labels", "traits.txt", "--y", "y", "--model", "least-squares", "--l2", 3, "--tol", 1e-12
    fit = cli.train("cohort.bed", *options, *SITE_FOLD_OPTIONS, ranks=2)
    assert fit.summary["metrics"]["rmse"] == pytest.approx(compute_held_out_rmse(table, Ridge(2)), rel=1e-5)


def test_imputation_is_computed_per_resample(cli):
    table = make_table().drop(columns="site")
    fit = cli.train(save_table(cli, table), *LEAST_SQUARES_OPTIONS, "--l2", 1, "--resample", 10, ranks=3)
    resamples = (table.loc[table.index.repeat(draw_counts(np.ones(120), index))] for index in range(10))
    refits = [make_pipeline(SimpleImputer(), Ridge(1)).fit(rows.drop(columns="y"), rows.y) for rows in resamples]
    expected = np.percentile([refit[-1].coef_ for refit in refits], [2.5, 97.5], axis=0)
    np.testing.assert_allclose([fit.model["resample/low"][0], fit.model["resample/high"][0]], expected, atol=1e-5)


def test_imputed_constant_column_stays_constant(cli):
    table = make_table().assign(third=1 / 3)
    table.loc[::2, "third"] = np.nan
    assert cli.train(save_table(cli, table), *LEAST_SQUARES_OPTIONS, "--drop", "site").summary["not_identified"] == [
        "third"
    ]
