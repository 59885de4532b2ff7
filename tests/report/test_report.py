"""The text, CSV and HTML output of `report`, against scikit-learn's metrics and in a browser."""

import html
import itertools
import json
import os
import re
import shutil
import subprocess

import h5py
import numpy as np
import pandas as pd
import pytest
from sklearn import metrics
from sklearn.dummy import DummyClassifier

from mpilin.data.shard import Features, Shard
from mpilin.linalg.storage.blocks import make_dense
from mpilin.model import file
from mpilin.model.linear import LinearModel, RegularisationPath
from mpilin.parallel.communicator import Communicator
from mpilin.problem.coefficients import PathStep
from mpilin.report.coefficients import find_largest_indices
from mpilin.report.held_out import evaluate_model
from tests.support.harness import ROOT, read_datasets, save_dataset
from tests.support.report_pages import extract_plot_texts, find_plot_texts, parse_section_table, read_csv_rows

FEATURE_NAMES = ["<script>alert(1)</script>", "a $b$", "=1+1", "_hidden", "\x1b[2J\x07", "温度", "$\\frac$", "w" * 300]
CLASSES = np.array(["$x^$", "<img src=x onerror=alert(1)>", "@SUM(A1)"])


@pytest.fixture
def data_directory(tmp_path):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(600, len(FEATURE_NAMES)))
    z = X @ np.linspace(2, -1.3, len(FEATURE_NAMES)) + rng.logistic(size=len(X))
    labels = {"y": (z > 0).astype(int), "kind": CLASSES[np.digitize(z, [-1, 1])], "z": z}
    for name, rows in (("train.h5", slice(400)), ("test.h5", slice(400, None))):
        save_dataset(
            tmp_path / name,
            X[rows],
            feature_names=FEATURE_NAMES,
            **{key: values[rows] for key, values in labels.items()},
        )
    return tmp_path


def test_effects_are_ranked_by_displayed_effect_per_sd(cli, data_directory):
    with h5py.File(data_directory / "train.h5") as hdf5_file:
        X = hdf5_file["X"][:] * np.logspace(3, -3, len(FEATURE_NAMES))
        y = hdf5_file["y"][:]
    fit = cli.train(save_dataset(data_directory / "units.h5", X, y, feature_names=FEATURE_NAMES), "--standardize")
    stdout = cli.run("report", fit.path, "--top", 3, ranks=2).out
    coef = fit.model["coef"][0]
    effect_rows = [
        (name[:9], row) for name, row in parse_section_table(stdout, "Effects").items() if "ratio per SD" in row
    ]
    assert [(name, float(row["per SD"]), float(row["coefficient"])) for name, row in effect_rows] == [
        (
            FEATURE_NAMES[feature_index][:9],
            pytest.approx(coef[feature_index] * X[:, feature_index].std(), rel=1e-2),
            pytest.approx(coef[feature_index], rel=1e-5),
        )
        for feature_index in np.argsort(-abs(coef) * X.std(axis=0))[:3]
    ]
    assert np.log(float(effect_rows[0][1]["odds ratio"])) == pytest.approx(
        float(effect_rows[0][1]["coefficient"]), rel=0.03
    )
    assert stdout.count("converged") == 1 and "units.h5 --standardize" in stdout and "standardised columns" in stdout
    assert stdout.index("Base rates") < stdout.index("Effects") < stdout.index("solver")


def test_overview_shows_target_and_null_model_scores(cli, data_directory):
    fit = cli.train("train.h5", "--y", "kind", "--validation", "test.h5", "--l2", 1)
    stdout = cli.run("report", fit.path).out
    train_labels, test_labels = (read_datasets(data_directory / name)["kind"] for name in ("train.h5", "test.h5"))
    null_model = DummyClassifier().fit(train_labels, train_labels)
    assert "predicts kind from 8 features, and was fitted to 400 rows" in stdout and "in their own units" in stdout
    assert f"{100 * np.mean(train_labels == CLASSES[0]):.3g}% are {CLASSES[0]}" in stdout
    assert f"against {null_model.score(test_labels, test_labels):.1%} for the null model" in stdout
    assert re.search(
        rf"validation log_loss +\S+ +{metrics.log_loss(test_labels, null_model.predict_proba(test_labels)):.6g}\n",
        stdout,
    )


def test_quiet_fit_stores_warnings(cli):
    save_dataset(cli.work_directory / "data.h5", np.arange(24.0)[:, None], np.arange(24) // 2)
    cli.run("train", "data.h5", "--model", "tree", "--quiet", "-o", "model.h5", ranks=2)
    assert "Warning: if these 12 classes are measurements" in cli.run("report", "model.h5").out


@pytest.fixture
def panel(tmp_path):
    rng = np.random.default_rng(0)
    person = np.repeat(np.arange(60), 20)
    union = rng.integers(2, size=1200)
    hours = rng.normal(2000, 300, 1200)
    years = rng.uniform(0.5, 2, 1200)
    claims = rng.poisson(years * np.exp(rng.normal(2, 0.7, 60)[person] + 0.02 * union + 1e-4 * hours))
    frame = pd.DataFrame({"person": person, "union": union, "hours": hours, "logs": np.log(years), "y": claims})
    frame.to_csv(tmp_path / "panel.csv", index=False)
    return frame


def test_many_levels_are_collapsed_and_ratios_have_intervals(cli, panel):
    formulas = pytest.importorskip("statsmodels.formula.api")
    reference_fit = formulas.poisson("y ~ C(person) + union + hours", panel, offset=panel.logs).fit(disp=0, maxiter=200)
    arguments = ["--model", "poisson", "--categorical", "person", "--offset", "logs", "--standard-errors"]
    fit = cli.train("panel.csv", *arguments, ranks=2)
    stdout = cli.run("report", fit.path, "--top", 10).out
    effects = parse_section_table(stdout, "Effects")
    errors = parse_section_table(stdout, "Standard errors")
    ratios = np.exp([reference_fit.params["union"], *reference_fit.conf_int().loc["union"]])
    assert [float(effects["union"][key]) for key in ("rate ratio", "95% CI lower", "95% CI upper")] == pytest.approx(
        ratios, rel=1e-3
    )
    assert [row["rows"] for name, row in effects.items() if name.startswith("person")] == ["20", "20", "20", "1,120"]
    assert "person: 56 more levels" in effects and "person=0 (20 rows)" in stdout
    assert list(errors)[:4] == ["(intercept)", "person: 59 levels", "union", "hours"] and "person: 59 levels" in fit.out
    person_effect_std = np.append(0, reference_fit.params.filter(like="person")).std()
    other_effect_stds = abs(reference_fit.params[["union", "hours"]]) @ panel[["union", "hours"]].std(ddof=0)
    assert (
        parse_section_table(stdout, "Feature importance")["person"]["importance"]
        == f"{person_effect_std / (person_effect_std + other_effect_stds):.2%}"
    )
    null_prediction = np.exp(panel.logs) * panel.y.sum() / np.exp(panel.logs).sum()
    deviance_explained = 1 - metrics.mean_poisson_deviance(
        panel.y, np.exp(reference_fit.fittedvalues + panel.logs)
    ) / metrics.mean_poisson_deviance(panel.y, null_prediction)
    assert f"explains {deviance_explained:.1%} of the deviance" in stdout


def test_lift_table_matches_top_decile_predictions(cli, panel):
    fit = cli.train("panel.csv", "--model", "poisson", "--categorical", "person", "--offset", "logs")
    cli.predict(fit.path, "panel.csv", "-o", "out.h5")
    predictions = read_datasets(cli.work_directory / "out.h5")["prediction"]
    top_decile_rows = np.argsort(predictions)[-120:]
    top_decile = parse_section_table(cli.run("report", fit.path, "--data", "panel.csv", ranks=3).out, "Training data")[
        "1"
    ]
    expected = {
        "rows": 120,
        "expected": predictions[top_decile_rows].mean(),
        "lift": panel.y[top_decile_rows].mean() / panel.y.mean(),
    }
    assert {name: float(top_decile[name]) for name in expected} == pytest.approx(expected, rel=3e-3)


def test_precision_and_recall_match_scikit_learn(cli, data_directory):
    fit = cli.train("train.h5", "--y", "kind")
    cli.predict(fit.path, "test.h5", "-o", "out.h5")
    true_labels = read_datasets(data_directory / "test.h5")["kind"]
    predictions = read_datasets(data_directory / "out.h5")["prediction"]
    expected = metrics.classification_report(true_labels, predictions, output_dict=True, zero_division=0)
    class_scores = parse_section_table(cli.run("report", fit.path, "--data", "test.h5", ranks=2).out, "Held-out data")
    for label, score in itertools.product(CLASSES, ("precision", "recall")):
        assert float(class_scores[label][score]) == pytest.approx(expected[label][score], abs=1e-3)


def test_unidentified_feature_shows_no_estimate(cli):
    summary = {"not_identified": ["twin"], "solver": "newton", "solvers": ["lbfgs", "newton"]}
    features = Features(2, ["age", "twin"])
    coef = np.array([[1.5, 0]])
    model = LinearModel(name="least-squares", features=features, coef=coef, intercept=np.zeros(1), summary=summary)
    file.save_model(model, cli.work_directory / "model.h5")
    stdout = cli.run("report", "model.h5").out
    assert (
        parse_section_table(stdout, "Effects")["twin"]["coefficient"] == "not identified"
        and "do not identify twin" in stdout
    )
    assert "lbfgs, then newton" in stdout
    cli.run("report", "model.h5", "-o", "table.csv")
    assert [row["coefficient"] for row in read_csv_rows(cli.work_directory / "table.csv")] == ["0.0", "1.5", ""]


def test_path_plot_labels_largest_standardised_coefficients(cli):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(300, 30))
    y = X @ np.append(10, np.ones(29))
    X[:, 0] *= 1e4
    fit = cli.train(
        save_dataset(cli.work_directory / "data.h5", X, y), "--model", "least-squares", "--standardize", "--path", 5
    )
    cli.run("report", fit.path, "-o", "page.html")
    assert {"x0", "10", "coefficient x standard deviation"} <= set(
        find_plot_texts(extract_plot_texts(cli.work_directory / "page.html"), "Coefficient path")
    )


def test_v1_models_are_reported(cli):
    v1_directory = ROOT / "tests" / "stored" / "v1"
    models = [v1_directory / f"{name}.h5" for name in ("errors", "folds", "ordinal", "softmax", "tree", "dates")]
    assert cli.run("report", *models).out.count(" predicts ") == len(models)


def test_compared_models_are_aligned_by_feature_name(cli, data_directory):
    original_fit = cli.train("train.h5")
    with h5py.File(data_directory / "train.h5") as hdf5_file:
        save_dataset(
            data_directory / "reversed.h5",
            hdf5_file["X"][:][:, ::-1],
            hdf5_file["y"][:],
            feature_names=FEATURE_NAMES[::-1],
        )
    reversed_fit = cli.train("reversed.h5")
    lines = cli.run("report", original_fit.path, reversed_fit.path).out.splitlines()
    values = [float(cell) for cell in next(line for line in lines if line.startswith("=1+1")).split()[1:3]]
    assert values == pytest.approx([original_fit.model["coef"][0, 2]] * 2, rel=1e-2)


def test_csv_has_exact_coefficients_and_escapes_formulas(cli, data_directory):
    fit = cli.train("train.h5", "--y", "kind")
    cli.run("report", fit.path, "-o", "table.csv")
    rows = read_csv_rows(data_directory / "table.csv")
    expected = np.column_stack([fit.model["intercept"], fit.model["coef"]])
    assert [float(row["coefficient"]) for row in rows] == expected.ravel().tolist()
    assert [row["term"] for row in rows[:4]] == ["(intercept)", FEATURE_NAMES[0], "a $b$", "'=1+1"]
    assert rows[-1]["class"] == "'@SUM(A1)"


def test_standard_errors_are_shown_and_exported(cli, data_directory):
    statsmodels = pytest.importorskip("statsmodels.api")
    cli.run("train", "train.h5", "--l2", 0, "--standard-errors", "-o", "fit.h5")
    with h5py.File(data_directory / "train.h5") as hdf5_file:
        reference_fit = statsmodels.Logit(hdf5_file["y"][:], statsmodels.add_constant(hdf5_file["X"][:])).fit(disp=0)
    row = parse_section_table(cli.run("report", "fit.h5").out, "Standard errors")["a $b$"]
    assert [float(row["coefficient"]), float(row["std. error"])] == pytest.approx(
        [reference_fit.params[2], reference_fit.bse[2]], rel=1e-3
    )
    cli.run("report", "fit.h5", "-o", "table.csv")
    assert sorted(float(row["error"]) for row in read_csv_rows(data_directory / "table.csv")) == pytest.approx(
        sorted(reference_fit.bse), rel=1e-5
    )


def test_tree_report_shows_rules_and_importances(cli, data_directory):
    fit = cli.train("train.h5", "--model", "tree", "--max-depth", 2)
    assert f"{FEATURE_NAMES[0]} <= " in cli.run("report", fit.path).out
    cli.run("report", fit.path, "-o", "table.csv")
    assert [float(row["importance"]) for row in read_csv_rows(data_directory / "table.csv")] == fit.model[
        "importances"
    ].tolist()


def test_held_out_metrics_match_scikit_learn():
    rng = np.random.default_rng(1)
    # The scores have many ties.
    X = rng.integers(-40, 40, size=(3000, 1)) / 10
    weight = rng.uniform(0, 2, 3000)
    y = (X[:, 0] + rng.logistic(size=len(X)) > 0).astype(np.int64)
    model = LinearModel(
        name="logistic", features=Features(1), classes=np.arange(2), coef=np.ones((1, 1)), intercept=np.zeros(1)
    )
    assessment = evaluate_model(Communicator(), model, Shard(make_dense(X), Features(1), y, weight))
    assert np.trapezoid(assessment.roc.y, assessment.roc.x) == pytest.approx(
        metrics.roc_auc_score(y, X[:, 0], sample_weight=weight), abs=1e-4
    )
    assert assessment.confusion.weight == pytest.approx(metrics.confusion_matrix(y, X[:, 0] > 0, sample_weight=weight))
    assert assessment.calibration.y == pytest.approx(assessment.calibration.x, abs=0.07)  # the model is the true one


@pytest.mark.parametrize(("ranks", "options"), [(3, ["--y", "kind"]), (2, ["--y", "z", "--model", "least-squares"])])
def test_held_out_html_report_on_multiple_ranks(cli, data_directory, ranks, options):
    fit = cli.train("train.h5", *options)
    cli.run("report", fit.path, "--data", "test.h5", "-o", "page.html", ranks=ranks)
    plot_texts = extract_plot_texts(data_directory / "page.html")
    if "kind" in options:
        texts = find_plot_texts(plot_texts, "Confusion")
        assert sum(int(text) for text in texts if text.isdigit()) == 200 and "$x^$" in texts
    else:
        assert {"label - prediction", "\N{MINUS SIGN}2", "2"} <= set(find_plot_texts(plot_texts, "Residuals"))
    for name, value in cli.predict(fit.path, "test.h5").summary["metrics"].items():
        assert f"held-out {name}</td><td>{value:.6g}" in (data_directory / "page.html").read_text()


@pytest.fixture
def page_path(cli, data_directory):
    models = [cli.train("train.h5", *options).path for options in (["--cv", 3, "--path", 8], ["--model", "tree"])]
    models[0] = models[0].rename(data_directory / "<b>_$x$.h5")
    cli.run("report", *models, "--data", "test.h5", "-o", "page.html")
    return data_directory / "page.html"


def test_html_report_shows_applicable_plots_and_escapes_names(page_path):
    plot_texts = extract_plot_texts(page_path)
    source = page_path.read_text()
    for caption_prefix in ("Convergence", "Time by phase", "Cross-validation", "Calibration", "Confusion"):
        assert find_plot_texts(plot_texts, caption_prefix)
    assert {FEATURE_NAMES[0], "a $b$", "_hidden", "温度", "\\x1b[2J\\x07"} <= set(
        find_plot_texts(plot_texts, "Coefficient path")
    )
    assert any(text.startswith("<b>_$x$: AUC 0.") for text in find_plot_texts(plot_texts, "ROC"))
    assert any("<script>" in text for text in find_plot_texts(plot_texts, "The top of the tree"))
    assert "<script" not in source and "<b>" not in source and "://" not in source


def test_html_report_renders_in_browser_without_overflow(page_path):
    browser = shutil.which("chromium") or pytest.skip("chromium is absent")
    # A headless window cannot be as narrow as a phone screen, but an iframe can.
    frame_path = page_path.with_name("frame.html")
    frame_path.write_text("""<pre id=out></pre><iframe src=page.html onload="
        const page = this.contentDocument, root = page.documentElement;
        const overflow = [360, 1400].map(width => (this.width = width, root.scrollWidth - root.clientWidth));
        out.textContent = JSON.stringify({
            overflow, drawn: [...page.images].map(each => each.naturalWidth), scripts: page.scripts.length,
            narrow: (this.width = 360, root.clientWidth), text: page.body.innerText})"></iframe>""")
    flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking --disable-sync"
    flags += " --disable-component-update --allow-file-access-from-files"
    if os.geteuid() == 0:
        flags += " --no-sandbox"
    command = [
        browser,
        *flags.split(),
        f"--user-data-dir={page_path.with_name('profile')}",
        "--dump-dom",
        frame_path.as_uri(),
    ]
    dom = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True).stdout
    page_state = json.loads(html.unescape(re.search(r'<pre id="out">(.*?)</pre>', dom, re.DOTALL)[1]))
    assert page_state["overflow"] == [0, 0] and page_state["narrow"] <= 360 and page_state["scripts"] == 0
    assert len(page_state["drawn"]) == len(extract_plot_texts(page_path)) and all(page_state["drawn"])
    assert FEATURE_NAMES[0] in page_state["text"] and "温度" in page_state["text"]


def test_html_size_is_bounded_for_ten_million_features(cli):
    coef = np.random.default_rng(2).random((1, 10_000_000))
    coef[0, 9_999_998] = -7
    steps = [PathStep(np.arange(0, 10**7, stride), coef[0, ::stride], np.zeros(1)) for stride in (10**6, 1000, 10)]
    path = RegularisationPath(np.array([4.0, 2, 1]), np.zeros(3), steps)
    model = LinearModel(name="least-squares", features=Features(10**7), coef=coef, intercept=np.zeros(1), path=path)
    file.save_model(model, cli.work_directory / "wide.h5")
    cli.run("report", "wide.h5", "-o", "page.html")
    source = (cli.work_directory / "page.html").read_text()
    assert len(source) < 200_000 and "x9999998</td><td>-7<" in source


def test_report_size_is_bounded_for_ten_thousand_leaves(cli):
    rng = np.random.default_rng(3)
    save_dataset(cli.work_directory / "noise.h5", rng.normal(size=(12_000, 8)), rng.normal(size=12_000))
    fit = cli.train("noise.h5", "--model", "regression-tree", "--min-leaf", 1, "--max-depth", 200)
    assert fit.summary["leaves"] > 10_000
    cli.run("report", fit.path, "-o", "page.html")
    assert (cli.work_directory / "page.html").stat().st_size < 200_000
    assert len(cli.run("report", fit.path).out.splitlines()) < 120


def test_largest_coefficient_order_is_stable_for_ties():
    assert find_largest_indices(np.array([0, 1, -3, 1, 1, 0, 2.0]), 4).tolist() == [2, 6, 1, 3]
    assert find_largest_indices(np.zeros(5), 2).tolist() == []


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["-o", "page.pdf"], ".html or .csv"),
        (["-o", "nowhere/page.html"], "cannot write"),
        (["--data", "test.h5", "-o", "table.csv"], "adds nothing"),
        (["--y", "kind"], "needs --data"),
        (["--data", "absent.h5"], "absent.h5 does not exist"),
        (["--data", "bare.h5"], "no labels"),
        (["--data", "test.h5", "--y", "kind"], "no label in test.h5 is among"),
        (["train.h5"], "not an mpilin model"),
        (["--tpo", "3"], "Did you mean --top?"),
    ],
)
def test_invalid_report_arguments_are_rejected(cli, data_directory, arguments, message):
    save_dataset(data_directory / "bare.h5", np.zeros((3, len(FEATURE_NAMES))))
    assert message in cli.run_expecting_error("report", cli.train("train.h5").path, *arguments, ranks=2)


def test_report_reads_table_with_training_schema_and_skips_unlabelled_rows(cli):
    (cli.work_directory / "train.csv").write_text("town,kind\n" + "York,a\nHull,b\n" * 5)
    (cli.work_directory / "test.csv").write_text("kind,town\na,York\nb,Hull\nb,York\n,Hull\nc,Hull\n")
    stdout = cli.run("report", cli.train("train.csv", "--y", "kind").path, "--data", "test.csv", ranks=2).out
    for pattern in ("held-out rows +4", "held-out accuracy +0.5", "unseen label +1"):
        assert re.search(f"{pattern}( |$)", stdout, re.MULTILINE), stdout


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        (["--model", "tree", "--max-depth", 0], "The tree"),
        (["--y", "z", "--model", "least-squares", "--l1", 1e9], "Residuals"),
        (["--y", "z", "--model", "least-squares", "--solver", "lars", "--cv", 3], "Coefficient path"),
        (["--y", "kind", "--model", "ordinal", "--classes", ",".join(CLASSES)], "Calibration"),
        (["--y", "kind", "--model", "svm", "--path", 3, "--path-over", "l2"], "Coefficient path"),
    ],
)
def test_html_report_has_expected_plot_for_each_model(cli, data_directory, options, expected):
    cli.run("report", cli.train("train.h5", *options).path, "--data", "test.h5", "-o", "page.html")
    assert find_plot_texts(extract_plot_texts(data_directory / "page.html"), expected)


def test_report_accepts_checkpoint(cli, data_directory):
    cli.run("train", "train.h5", "--max-seconds", 0, "--checkpoint", "state.h5", status=75)
    assert "interrupted" in cli.run("report", "state.h5").out
    cli.run("report", "state.h5", "-o", "page.html")
    assert "a $b$" in (data_directory / "page.html").read_text()
