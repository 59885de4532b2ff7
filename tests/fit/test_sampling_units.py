"""Folds and resamples never split groups, clusters or small strata."""

import numpy as np
import pandas as pd
import pytest
import scipy.stats
import statsmodels.api as sm

from tests.support.bootstrap import draw_counts
from tests.support.harness import save_dataset

LEAST_SQUARES_OPTIONS = ("--model", "least-squares", "--tol", 1e-12)
COX_OPTIONS = ("--model", "cox", "--event", "event", "--strata", "stratum")


def make_panel(patient_count=24, visit_count=6):
    rng = np.random.default_rng(0)
    patient = rng.permutation(np.arange(patient_count).repeat(visit_count))
    X = np.column_stack([rng.normal(size=patient_count)[patient], rng.normal(size=len(patient))])
    return X, 2 * rng.normal(size=patient_count)[patient] + X[:, 1] + rng.normal(size=len(patient)), patient


def make_matched_sets(stratum_sizes):
    rng = np.random.default_rng(1)
    stratum = np.arange(len(stratum_sizes)).repeat(stratum_sizes)
    X = rng.normal(size=(len(stratum), 3))
    return X, rng.exponential(np.exp(-X[:, 0])), {"stratum": stratum, "event": np.ones(len(stratum))}


def get_intervals(fit):
    return np.array([fit.model["resample/low"][0], fit.model["resample/high"][0]])


def refit_least_squares(X, y, counts):
    return sm.OLS(y.repeat(counts), sm.add_constant(X.repeat(counts, axis=0), has_constant="add")).fit().params[1:]


@pytest.mark.parametrize(
    ("ranks", "options"),
    [(1, ["--groups", "id", "--cv", 4]), (3, ["--cluster", "id"]), (4, ["--groups", "id", "--split", "columns"])],
)
def test_bootstrap_resamples_by_group(cli, ranks, options):
    X, y, patient = make_panel()
    data = save_dataset(cli.work_directory / "data.h5", X, y, id=np.char.mod("p%03d", patient))
    fit = cli.train(data, *LEAST_SQUARES_OPTIONS, "--l2", 0, "--resample", 40, *options, ranks=ranks)
    refits = [refit_least_squares(X, y, draw_counts(np.ones(len(y)), index, patient)) for index in range(40)]
    np.testing.assert_allclose(get_intervals(fit), np.percentile(refits, [2.5, 97.5], axis=0), atol=1e-5)
    error = sm.OLS(y, sm.add_constant(X)).fit(cov_type="cluster", cov_kwds={"groups": patient}).bse[1]
    assert np.ptp(get_intervals(fit)[:, 0]) == pytest.approx(2 * 1.96 * error, rel=0.35)


@pytest.mark.parametrize("ranks", [2, 5])
def test_folds_do_not_split_clusters_or_nested_groups(cli, ranks):
    X, y, patient = make_panel()
    data = save_dataset(cli.work_directory / "data.h5", X, y, patient=patient, clinic=patient // 3)
    arguments = data, *LEAST_SQUARES_OPTIONS, "--l2", 0, "--cv", 4
    expected = cli.train(*arguments, "--groups", "clinic").summary["metrics"]
    for options in (["--cluster", "clinic"], ["--groups", "patient", "--cluster", "clinic"]):
        assert cli.train(*arguments, *options, ranks=ranks).summary["metrics"] == pytest.approx(expected)


def test_multi_target_folds_do_not_split_clusters(cli):
    X, y, patient = make_panel()
    options = *LEAST_SQUARES_OPTIONS, "--l2", 1, "--cv", 4, "--cluster", "patient"
    fit = cli.train(
        save_dataset(cli.work_directory / "both.h5", X, np.column_stack([y, y**2]), patient=patient), *options, ranks=2
    )
    expected = cli.train(save_dataset(cli.work_directory / "first.h5", X, y, patient=patient), *options).summary[
        "metrics"
    ]["rmse"]
    assert fit.model["targets/scores/rmse"][0] == pytest.approx(expected)


def test_crossed_groups_and_clusters_are_rejected(cli):
    X, y, patient = make_panel()
    data = save_dataset(cli.work_directory / "data.h5", X, y, patient=patient, month=np.arange(len(y)) % 12)
    message = cli.run_expecting_error(
        "train", data, *LEAST_SQUARES_OPTIONS, "--cv", 4, "--groups", "patient", "--cluster", "month", ranks=3
    )
    assert "there are 1 groups of rows, from --groups patient and --cluster month" in message


@pytest.mark.parametrize(("ranks", "stratum_sizes"), [(1, [2] * 80), (3, [2, 3, 6] * 20)])
def test_folds_do_not_split_small_strata(cli, ranks, stratum_sizes):
    X, time, columns = make_matched_sets(stratum_sizes)
    arguments = (
        save_dataset(cli.work_directory / "data.h5", X, time, **columns),
        *COX_OPTIONS,
        "--cv",
        10,
        "--penalties",
        "100,10,1",
    )
    fit = cli.train(*arguments, ranks=ranks)
    expected = cli.train(*arguments, "--groups", "stratum")
    np.testing.assert_allclose(fit.model["curve/mean"], expected.model["curve/mean"], rtol=1e-3)
    assert fit.model["coef"][0, 0] > 0.5


def test_folds_split_large_strata(cli):
    X, time, columns = make_matched_sets([100, 100, 2, 2, 2])
    fit = cli.train(
        save_dataset(cli.work_directory / "data.h5", X, time, **columns), *COX_OPTIONS, "--cv", 10, "--l2", 1, ranks=2
    )
    assert "folds do not split the 203 groups" in fit.out and fit.summary["metrics"]["concordance"] > 0.65


def test_cox_folds_without_comparable_rows_are_rejected(cli):
    X, time, columns = make_matched_sets([20])
    data = save_dataset(cli.work_directory / "data.h5", X, time, **columns)
    assert "fewer folds" in cli.run_expecting_error(
        "train", data, *COX_OPTIONS, "--cv", 20, "--penalties", "10,1", ranks=2
    )


@pytest.mark.parametrize(("ranks", "options"), [(1, []), (3, ["--l2", 1e-9, "--unpenalized", "colour"])])
@pytest.mark.filterwarnings("ignore:The design matrix is rank-deficient")
def test_intervals_exclude_unidentified_refits(cli, ranks, options):
    """Without the two rows of the baseline level, neither other level has a contrast with it."""
    rng = np.random.default_rng(2)
    table = pd.DataFrame({"x": rng.normal(size=60), "colour": ["a"] * 2 + ["b"] + ["c"] * 57})
    table["y"] = table.x + 9 * (table.colour != "a") + rng.normal(size=60)
    table.to_csv(cli.work_directory / "table.csv", index=False)
    fit = cli.train(
        "table.csv", *LEAST_SQUARES_OPTIONS, "--baseline", "colour=a", "--resample", 40, *options, ranks=ranks
    )
    X = pd.get_dummies(table[["x", "colour"]], drop_first=True).to_numpy(float)
    refits = []
    for counts in (draw_counts(np.ones(60), index) for index in range(40)):
        is_identified = [True, counts[:2].any() and counts[2] > 0, counts[:2].any()]
        refits.append(np.where(is_identified, refit_least_squares(X, table.y.to_numpy(), counts), np.nan))
    assert np.isnan(refits).any(axis=0).tolist() == [False, True, True]
    np.testing.assert_allclose(get_intervals(fit), np.nanpercentile(refits, [2.5, 97.5], axis=0), atol=1e-4)
    assert (fit.model["resample/selected"] == 1).all()


@pytest.mark.parametrize("mean", [0.3, 1, 7, 50, 51, 4000])
def test_bootstrap_counts_follow_the_poisson_distribution(mean):
    frequencies = np.full(100_000, mean)
    counts = draw_counts(frequencies, 3)
    values = np.unique(counts)
    empirical_cdf = np.searchsorted(np.sort(counts), values, "right") / len(counts)
    assert np.abs(empirical_cdf - scipy.stats.poisson(mean).cdf(values)).max() < 0.006
    assert abs(np.corrcoef(counts, draw_counts(frequencies, 4))[0, 1]) < 0.02


def test_missing_marker_in_an_array_of_clusters_is_ambiguous(cli):
    X, y, patient = make_panel()
    data = save_dataset(cli.work_directory / "data.h5", X, y, region=np.array(["EU", "AS", "NA"])[patient % 3])
    arguments = data, *LEAST_SQUARES_OPTIONS, "--standard-errors", "--cluster", "region"
    assert "--literal region" in cli.run_expecting_error("train", *arguments, ranks=2)
    assert cli.train(*arguments, "--literal", "region").model["inference/clusters"] == 3


def test_unpenalised_category_gets_intervals_of_contrasts(cli):
    rng = np.random.default_rng(3)
    table = pd.DataFrame({"x": rng.normal(size=90), "colour": np.array(["a", "b", "c"])[np.arange(90) % 3]})
    table["y"] = table.x + (table.colour == "c") + rng.normal(size=90)
    table.to_csv(cli.work_directory / "table.csv", index=False)
    arguments = "table.csv", *LEAST_SQUARES_OPTIONS, "--resample", 20
    fit = cli.train(*arguments, "--l2", 1e-9, "--unpenalized", "colour", ranks=2)
    expected = cli.train(*arguments).model["resample/low"][0]
    np.testing.assert_allclose(fit.model["resample/contrasts/low"][0, [0, 2, 3]], expected, atol=1e-5)


def test_bounded_intervals_exclude_refits_with_absent_indicator(cli):
    rng = np.random.default_rng(4)
    X = np.column_stack([rng.normal(size=60), np.arange(60) == 0])
    data = save_dataset(cli.work_directory / "data.h5", X, X @ [1, 9] + rng.normal(size=60) / 10)
    assert get_intervals(cli.train(data, *LEAST_SQUARES_OPTIONS, "--resample", 30, "--lower", 0))[0, 1] > 8


def test_empty_resample_is_redrawn(cli):
    X, y, patient = make_panel()
    assert any(not draw_counts(np.ones(len(y)), index, patient % 2).any() for index in range(20))
    data = save_dataset(cli.work_directory / "data.h5", X, np.digitize(y, [-1, 1]), half=patient % 2)
    assert (cli.train(data, "--groups", "half", "--resample", 20, ranks=2).model["resample/selected"] == 1).all()


def test_small_stratum_preserves_frequency_weights_of_other_rows(cli):
    X, time, columns = make_matched_sets([100, 100, 2])
    weight = np.where(columns["stratum"] < 2, 50, 1)
    options = *COX_OPTIONS, "--weight-type", "frequency", "--resample", 40, "--standard-errors"
    fit = cli.train(save_dataset(cli.work_directory / "data.h5", X, time, weight=weight, **columns), *options, ranks=2)
    np.testing.assert_allclose(np.ptp(get_intervals(fit), axis=0), 2 * 1.96 * fit.model["inference/error"], rtol=0.4)


@pytest.mark.parametrize("weight", [1, 3])
def test_separated_matched_pairs_have_no_optimum(cli, weight):
    X, _, columns = make_matched_sets([2] * 20)
    data = save_dataset(cli.work_directory / "data.h5", X, np.exp(-X[:, 0]), weight=np.full(40, weight), **columns)
    assert "no finite optimum" in cli.train(data, *COX_OPTIONS, ranks=2, status=3).err


def test_connected_groups_and_clusters_form_one_unit(cli):
    rows = np.arange(3 * 2000)
    chain, position = np.divmod(rows, 2000)
    columns = {"group": 2000 * chain + position // 2, "cluster": 2000 * chain + (position + 1) // 2}
    data = save_dataset(cli.work_directory / "data.h5", np.sin(rows)[:, None], np.cos(rows), **columns)
    fit = cli.train(
        data, *LEAST_SQUARES_OPTIONS, "--l2", 0, "--cv", 3, "--groups", "group", "--cluster", "cluster", ranks=5
    )
    assert "folds do not split the 3 groups" in fit.out
