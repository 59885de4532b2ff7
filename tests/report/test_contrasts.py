"""Reports show a category's levels as contrasts with a named reference level."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import logit

from mpilin.data.shard import Features
from mpilin.model import file
from mpilin.model.contrasts import choose_references, compute_contrast_resample
from mpilin.model.effects import compute_column_importances
from mpilin.model.linear import LinearModel, ResampleStatistics
from tests.support.harness import ROOT
from tests.support.report_pages import extract_plot_texts, find_plot_texts, parse_section_table


@pytest.fixture
def survey(tmp_path):
    """Write a survey table in which the first level of `town`, Aby, is rare and York is the most frequent."""
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"gender": rng.choice(["female", "male"], 400), "age": rng.normal(size=400)})
    table["town"] = ["Aby"] * 4 + list(rng.choice(["Hull", "Leeds", "York"], 396, p=[0.2, 0.3, 0.5]))
    table["score"] = (table.gender == "male") - (table.town == "Hull") * 1.0 + table.age + rng.logistic(size=400)
    table["y"] = 1 * (table.score > 0)
    table["grade"] = np.digitize(table.score, [-1, 1])
    table["visits"] = np.ceil(np.exp(-table.score / 2))
    table.to_csv(tmp_path / "survey.csv", index=False)
    return table


def train_on_survey(cli, labels, *options, **keywords):
    unused_columns = sorted({"score", "y", "grade", "visits"} - {*labels.split(","), *options})
    return cli.train("survey.csv", "--y", labels, "--drop", ",".join(unused_columns), *options, **keywords)


def read_coefficient_file(cli, path):
    cli.run("report", path, "-o", "coefficients.csv")
    return pd.read_csv(cli.work_directory / "coefficients.csv")


@pytest.mark.parametrize(("options", "reference"), [([], "York"), (["--baseline", "town=Leeds"], "Leeds")])
def test_odds_ratios_equal_ratios_of_predicted_odds(cli, survey, options, reference):
    fit = train_on_survey(cli, "y", *options, ranks=2)
    rows = {"gender": ["female", "male", "female"], "age": 0, "town": [reference, reference, "Hull"]}
    pd.DataFrame(rows).to_csv(cli.work_directory / "new.csv", index=False)
    cli.predict(fit.path, "new.csv", "-o", "predictions.csv")
    intercept, male_logit, hull_logit = logit(pd.read_csv(cli.work_directory / "predictions.csv")["p_1"])
    text = cli.run("report", fit.path).out
    effects = parse_section_table(text, "Effects")
    assert float(effects["gender=male"]["odds ratio"]) == pytest.approx(np.exp(male_logit - intercept), rel=1e-3)
    assert float(effects["town=Hull"]["odds ratio"]) == pytest.approx(np.exp(hull_logit - intercept), rel=1e-3)
    assert float(effects["(intercept)"]["coefficient"]) == pytest.approx(intercept, rel=1e-4)
    assert "gender=female" not in effects and f"town={reference} ({(survey.town == reference).sum()} rows)" in text
    table = read_coefficient_file(cli, fit.path).set_index("term")
    assert table.coefficient[1:].tolist() == pytest.approx(fit.model["coef"][0])
    assert table.contrast[["(intercept)", "gender=male"]].tolist() == pytest.approx(
        [intercept, male_logit - intercept], 1e-4
    )
    assert table.reference[["gender=male", "town=Hull"]].tolist() == ["female", reference]


@pytest.mark.parametrize(
    ("labels", "options"),
    [
        ("grade", []),
        ("grade", ["--model", "ordinal"]),
        ("visits", ["--model", "cox", "--event", "y"]),
        ("score,visits", ["--model", "least-squares"]),
    ],
    ids=["softmax", "ordinal", "cox", "targets"],
)
def test_weakly_penalised_contrasts_match_baseline_fit(cli, survey, labels, options):
    options = *options, "--l2", 1e-4, "--tol", 1e-11
    fits = [
        train_on_survey(cli, labels, *options, *baselines)
        for baselines in ([], ["--baseline", "gender=female", "--baseline", "town=York"])
    ]
    actual, expected = (read_coefficient_file(cli, fit.path) for fit in fits)
    actual = actual[~actual.term.isin(["gender=female", "town=York"])]
    is_comparable = (expected.term != "town=Aby").to_numpy()  # four rows may separate a class
    assert actual.contrast[is_comparable].tolist() == pytest.approx(
        expected.coefficient[is_comparable].tolist(), abs=2e-3
    )
    importances = [compute_column_importances(file.load_model(fit.path))[1] for fit in fits]
    assert importances[0] == pytest.approx(importances[1], abs=0.02)
    title = "Effects on score" if "," in labels else "Effects"
    assert "female" in cli.run("report", fits[0].path).out.split(title)[1].split("gender=male")[1].splitlines()[0]


def test_compared_models_share_a_reference(cli, survey):
    fits = [train_on_survey(cli, "y", "--l2", 1e-3, *options) for options in ([], ["--baseline", "gender=male"])]
    lines = cli.run("report", *(fit.path for fit in fits)).out.splitlines()
    _, reference, first_contrast, second_contrast, _ = next(
        line for line in lines if line.startswith("gender=female")
    ).split()
    assert reference == "male" and float(first_contrast) == pytest.approx(float(second_contrast), abs=0.01)


def test_plots_and_resamples_show_contrasts(cli, survey):
    fit = train_on_survey(cli, "y", "--path", 3, "--path-over", "l2", "--resample", 10)
    cli.run("report", fit.path, "-o", "page.html")
    for caption in ("Coefficient path", "Coefficients, with 95% percentile"):
        labels = find_plot_texts(extract_plot_texts(cli.work_directory / "page.html"), caption)
        assert "gender=male vs female" in labels and not any(label.startswith("gender=female") for label in labels)
    row = parse_section_table(cli.run("report", fit.path).out, "Resamples")["gender=male vs female"]
    assert float(row["coefficient"]) == pytest.approx(np.diff(fit.model["coef"][0, :2])[0], rel=1e-3)
    assert row.get("to") != f"{fit.model['resample/high'][0, 1]:.4g}"


@pytest.mark.parametrize(
    ("counts", "expected"), [([30, 170, 100], "a"), ([40, 100, 5000], "c"), ([3, 20, 9], "b"), ([3, 4, 5], "a")]
)
def test_rare_first_level_is_not_chosen_as_reference(counts, expected):
    features = Features(3, schema={"columns": ["x"], "levels": {"x": ["a", "b", "c"]}, "baseline": {}})
    assert choose_references(features, np.array(counts))[0].level == expected


def test_v1_model_report_includes_contrasts(cli):
    table = read_coefficient_file(cli, ROOT / "tests" / "stored" / "v1" / "softmax.h5").dropna(subset="reference")
    level_coefficients = table.set_index(["class", "term"]).coefficient
    reference_terms = table.term.str.partition("=")[0] + "=" + table.reference
    expected = (
        table.coefficient.to_numpy()
        - level_coefficients[list(zip(table["class"], reference_terms, strict=True))].to_numpy()
    )
    assert expected.any() and table.contrast.to_numpy() == pytest.approx(expected)


def test_estimator_ratios_use_contrasts(survey):
    from mpilin import LinearClassifier

    estimator = LinearClassifier().fit(survey[["gender", "age"]], survey.y)
    row = estimator.coefficients().loc["gender=male"]
    odds = np.exp(estimator.decision_function(pd.DataFrame({"gender": ["female", "male"], "age": 0.0})))
    assert (row["reference"], row["ratio"]) == ("female", pytest.approx(odds[1] / odds[0]))


def test_stored_intervals_apply_only_if_reference_is_always_zero():
    schema = {"columns": ["a", "b"], "levels": {"a": ["x", "y"], "b": ["x", "y"]}, "baseline": {}}
    coef = np.array([[-1.0, 1, 0, 2]])
    resample = ResampleStatistics(np.array([[0.5, 1, 0, 1]]), coef - 0.5, coef + 0.5)
    model = LinearModel(
        name="logistic", features=Features(4, schema=schema), coef=coef, intercept=np.zeros(1), resample=resample
    )
    upper_bounds = compute_contrast_resample(model, choose_references(model.features, None)).high
    np.testing.assert_array_equal(upper_bounds, [[0, np.nan, 0, 2.5]])
