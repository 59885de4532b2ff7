"""Model-specific output of `report` and `predict`."""

import re

import numpy as np
import pandas as pd
import pytest
from sklearn import metrics

from mpilin.data.shard import Features
from mpilin.model import file
from mpilin.model.linear import LinearModel, ResampleStatistics
from mpilin.model.training import TrainingStatistics
from tests.support.harness import read_datasets, save_dataset
from tests.support.multi_target import (
    COEF,
    MARGINS,
    MISSING_MASK,
    NOISE,
    TARGET_NAMES,
    WEIGHT,
    X,
    compute_reference_scores,
    make_targets_model,
)
from tests.support.reference import make_dataset
from tests.support.report_pages import extract_plot_texts, find_plot_texts, parse_section_table, read_csv_rows


@pytest.mark.parametrize(("ranks", "has_validation"), [(1, False), (3, False), (2, True)])
def test_precision_and_recall_are_reported_without_data_option(cli, ranks, has_validation):
    X, y = make_dataset("logistic", 300, class_count=3)
    scored_rows = slice(200, None) if has_validation else slice(200)
    validation_arguments = (
        ["--validation", save_dataset(cli.work_directory / "held.h5", X[scored_rows], y[scored_rows])]
        if has_validation
        else []
    )
    fit = cli.train(
        save_dataset(cli.work_directory / "data.h5", X[:200], y[:200]), "--l2", 1, *validation_arguments, ranks=ranks
    )
    predictions = (X[scored_rows] @ fit.model["coef"].T + fit.model["intercept"]).argmax(axis=1)
    expected = metrics.classification_report(y[scored_rows], predictions, output_dict=True)
    class_scores = parse_section_table(
        cli.run("report", fit.path).out, "Validation data" if has_validation else "Training data"
    )
    for label in "012":
        scores = [float(class_scores[label][name]) for name in ("precision", "recall")]
        assert scores == pytest.approx([expected[label]["precision"], expected[label]["recall"]], abs=1e-3)


def test_lift_sample_is_independent_of_rank_count(cli):
    X, y = make_dataset("poisson", 20_000, 40)
    path = save_dataset(cli.work_directory / "data.h5", X, y)
    one_rank_fit, three_rank_fit = (cli.train(path, "--model", "poisson", ranks=ranks) for ranks in (1, 3))
    dataset_key = "training/breakdown/tenths/actual"
    assert one_rank_fit.model[dataset_key].sum() == three_rank_fit.model[dataset_key].sum() < y.sum()
    stdout = cli.run("report", three_rank_fit.path).out
    top_decile_rows = np.argsort(X @ three_rank_fit.model["coef"][0])[-2000:]
    assert float(parse_section_table(stdout, "Training data")["1"]["lift"]) == pytest.approx(
        y[top_decile_rows].mean() / y.mean(), rel=0.1
    )
    assert "on a sample of 13,107 of the 20,000 rows" in stdout


def test_cox_report_and_survival_match_statsmodels(cli):
    duration = pytest.importorskip("statsmodels.duration.api")
    rng = np.random.default_rng(0)
    X = rng.normal(size=(240, 2))
    site = rng.integers(2, size=240)
    event = rng.random(240) < 0.8
    time = rng.exponential(np.exp(-X @ [0.8, -0.3] - site))
    frame = pd.DataFrame({"a": X[:, 0], "b": X[:, 1], "site": site, "died": 1 * event, "y": time})
    frame.to_csv(cli.work_directory / "data.csv", index=False)
    frame[["a", "b", "site"]].to_csv(cli.work_directory / "new.csv", index=False)
    fit = cli.train("data.csv", "--model", "cox", "--event", "died", "--strata", "site", ranks=2)
    reference_fit = duration.PHReg(time, X, event, strata=site).fit()
    stdout = cli.run("report", fit.path).out
    effects = parse_section_table(stdout, "Effects")
    assert float(effects["a"]["hazard ratio"]) == pytest.approx(np.exp(reference_fit.params[0]), rel=1e-3)
    assert "(intercept)" not in effects and "its concordance is 0." in stdout
    top_quartile_rows = np.argsort(X @ reference_fit.params)[-60:]
    median = duration.SurvfuncRight(time[top_quartile_rows], event[top_quartile_rows]).quantile(0.5)
    assert float(parse_section_table(stdout, "Training data")["4 (highest)"]["median time"]) == pytest.approx(
        median, rel=1e-3
    )
    cli.predict(fit.path, "new.csv", "--times", "0,0.5", "-o", "out.csv", ranks=3)
    risk = np.exp(X @ reference_fit.params)
    predictions = pd.read_csv(cli.work_directory / "out.csv")
    # Breslow estimator, with no tied times.
    hazard_increments = event / (((site[:, None] == site) & (time[:, None] <= time)) @ risk)
    hazard = np.bincount(site, hazard_increments * (time <= 0.5))[site]
    assert predictions["survival_0.5"].to_numpy() == pytest.approx(np.exp(-hazard * risk), abs=1e-4)
    assert (predictions["survival_0"] == 1).all()


def test_negative_binomial_reports_pseudo_r_squared_instead_of_deviance_explained(cli):
    fit = cli.train(
        save_dataset(cli.work_directory / "data.h5", *make_dataset("poisson")),
        "--model",
        "negative-binomial",
        "--dispersion",
        0.5,
    )
    stdout = cli.run("report", fit.path).out
    assert "pseudo R squared" in stdout and "of the deviance" not in stdout and re.search(r"dispersion +0.5\n", stdout)


def test_multitarget_report_summarizes_score_distribution(cli):
    y = np.where(MISSING_MASK, np.nan, MARGINS + NOISE)
    file.save_model(make_targets_model("least-squares"), cli.work_directory / "model.h5")
    save_dataset(cli.work_directory / "data.h5", X, y, weight=WEIGHT)
    stdout = cli.run("report", "model.h5", "--data", "data.h5", "--top", 4, ranks=2).out
    r2 = compute_reference_scores(y)["r2"]
    assert parse_section_table(stdout, "Over all targets")["r2"]["median"] == f"{np.median(r2):.4g}"
    assert list(parse_section_table(stdout, "By target"))[:4] == [
        TARGET_NAMES[target_index] for target_index in np.argsort(r2)[[-1, -2, 1, 0]]
    ]
    cli.run("report", "model.h5", "--data", "data.h5", "-o", "page.html")
    assert "r2" in find_plot_texts(extract_plot_texts(cli.work_directory / "page.html"), "Targets by their held-out r2")
    cli.run("report", "model.h5", "-o", "table.csv")
    rows = [row for row in read_csv_rows(cli.work_directory / "table.csv") if row["term"] != "(intercept)"]
    assert [float(row["coefficient"]) for row in rows] == COEF.ravel().tolist() and rows[4]["target"] == "'=b"


def test_multitarget_predict_imputes_absent_feature(cli):
    model = make_targets_model(
        "least-squares", training=TrainingStatistics(means=np.arange(4.0), deviations=np.ones(4))
    )
    model.features.names = list("pqrs")
    file.save_model(model, cli.work_directory / "model.h5")
    save_dataset(cli.work_directory / "data.h5", X[:, :3], feature_names=list("pqr"))
    cli.predict("model.h5", "data.h5", "--max-absent", 0.9, "-o", "out.h5", ranks=2)
    assert read_datasets(cli.work_directory / "out.h5")["prediction"] == pytest.approx(
        MARGINS + np.outer(3 - X[:, 3], COEF[:, 3])
    )


def test_report_shows_resample_frequencies_and_intervals(cli):
    coef = np.array([[0.0, 2, -1]])
    resample = ResampleStatistics(np.array([[0, 0.4, 1]]), coef - 0.5, coef + 0.25)
    model = LinearModel(name="least-squares", features=Features(3), coef=coef, intercept=np.zeros(1), resample=resample)
    file.save_model(model, cli.work_directory / "model.h5")
    resample_table = parse_section_table(cli.run("report", "model.h5").out, "Resamples")
    assert list(resample_table)[:2] == ["x2", "x1"] and "x0" not in resample_table
    assert [resample_table["x1"][name] for name in ("selected", "2.5%", "97.5%")] == ["40%", "1.5", "2.25"]
    cli.run("report", "model.h5", "-o", "table.csv")
    assert [row["selected"] for row in read_csv_rows(cli.work_directory / "table.csv")] == ["", "0.0", "0.4", "1.0"]


def test_report_summarizes_absorbed_effects(cli):
    person = np.repeat(np.arange(21), 2)
    x = np.tile([-1.0, 1.0], 21)
    noise = 0.01 * x * (person - 10)
    pd.DataFrame({"person": person, "x": x, "y": person + 2 * x + noise}).to_csv(
        cli.work_directory / "data.csv", index=False
    )
    stdout = cli.run("report", cli.train("data.csv", "--model", "least-squares", "--absorb", "person").path).out
    person_row = parse_section_table(stdout, "Absorbed effects")["person"]
    assert [person_row[name] for name in ("levels", "5%", "95%")] == [
        "21",
        "-9",
        "9",
    ] and "person (21 levels)" in stdout
