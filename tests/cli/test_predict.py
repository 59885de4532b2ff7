"""Predictions, metrics, class weights and stopping rules, against scikit-learn."""

import h5py
import numpy as np
import pandas as pd
import pytest
from sklearn import metrics
from sklearn.linear_model import LogisticRegression

from tests.support.harness import read_datasets, save_dataset
from tests.support.reference import ReferenceProblem, make_dataset


@pytest.mark.parametrize("ranks", [1, 2, 5])
def test_binary_predictions_and_metrics_match_scikit_learn(cli, ranks):
    X, y = make_dataset("logistic")
    # Rounding creates many tied scores.
    X = np.round(X[:, :2])
    weight = np.random.default_rng(0).integers(3, size=len(y))
    path = save_dataset(cli.work_directory / "data.h5", X, np.array(["no", "=yes"])[y], weight=weight)
    fit = cli.train(path, "--classes", "no,=yes", "--l2", 1, "--tol", 1e-13)
    p = LogisticRegression(tol=1e-12).fit(X, y, weight).predict_proba(X)
    actual = cli.predict(fit.path, path, "-o", "out.csv", "--threshold", 0.3, ranks=ranks).summary["metrics"]
    table = pd.read_csv(cli.work_directory / "out.csv")
    assert list(table) == ["prediction", "p_no", "p_=yes"]
    assert table.iloc[:, 1:].to_numpy() == pytest.approx(p, abs=1e-6)
    assert table["prediction"].tolist() == np.where(p[:, 1] > 0.3, "'=yes", "no").tolist()
    expected = {
        "accuracy": metrics.accuracy_score(y, p[:, 1] > 0.3, sample_weight=weight),
        "log_loss": metrics.log_loss(y, p, sample_weight=weight),
        "auc": metrics.roc_auc_score(y, p[:, 1], sample_weight=weight),
    }
    assert actual == pytest.approx(expected, rel=1e-6)


@pytest.mark.parametrize("class_weight", [None, "balanced", {2: 3.0, 10: 0.5}])
def test_softmax_with_class_weights(cli, class_weight):
    X, y = make_dataset("logistic", class_count=3)
    y, weight = np.array([2, 10, 9])[y], np.random.default_rng(0).uniform(0.2, 3, len(y))
    path = save_dataset(cli.work_directory / "data.h5", X, y.astype(str), weight=weight)
    arguments = {"None": [], "balanced": ["--class-weight", "balanced"]}.get(
        str(class_weight), ["--class-weight", "2=3,10=.5"]
    )
    fit = cli.train(path, *arguments, "--l2", 1, "--tol", 1e-13, ranks=3)
    reference = LogisticRegression(tol=1e-12, class_weight=class_weight, max_iter=1000).fit(X, y, weight)
    assert fit.model["classes"].tolist() == ["2", "9", "10"]
    assert fit.model["intercept"].sum() == pytest.approx(0, abs=1e-12)
    cli.predict(fit.path, path, "-o", "out.h5", ranks=2)
    output_arrays = read_datasets(cli.work_directory / "out.h5")
    assert output_arrays["probability"] == pytest.approx(reference.predict_proba(X), abs=1e-5)
    assert (output_arrays["prediction"] == reference.predict(X).astype(str)).all()


def test_unpenalised_softmax_uses_first_class_as_baseline(cli):
    fit = cli.train(
        save_dataset(cli.work_directory / "data.h5", *make_dataset("logistic", 300, class_count=3)), "--l2", 0
    )
    assert not fit.model["coef"][0].any() and fit.model["intercept"][0] == 0 and fit.model["coef"][1:].all()


def test_predict_applies_the_offset(cli):
    X, y = make_dataset("poisson")
    exposure = np.log(np.arange(1, 121) / 60)
    path = save_dataset(cli.work_directory / "data.h5", X, y, exposure=exposure)
    fit = cli.train(path, "--model", "poisson", "--offset", "exposure")
    cli.predict(fit.path, save_dataset(cli.work_directory / "new.h5", X, exposure=exposure), "-o", "out.h5", ranks=3)
    means = read_datasets(cli.work_directory / "out.h5")["prediction"]
    assert means == pytest.approx(np.exp(X @ fit.model["coef"][0] + fit.model["intercept"] + exposure))
    assert means.sum() == pytest.approx(y.sum())
    assert "exposure" in cli.run_expecting_error(
        "predict", fit.path, save_dataset(cli.work_directory / "bare.h5", X, y)
    )


def test_predict_rejects_invalid_input(cli):
    X, y = make_dataset("logistic")
    fit = cli.train(path := save_dataset(cli.work_directory / "data.h5", X, y))
    assert "7 features" in cli.run_expecting_error(
        "predict", fit.path, save_dataset(cli.work_directory / "narrow.h5", X[:, 1:], y), ranks=2
    )
    assert "an input" in cli.run_expecting_error("predict", fit.path, path, "-o", fit.path)
    assert "no path" in cli.run_expecting_error("predict", fit.path, path, "--step", 1)
    assert "probability" in cli.run_expecting_error("predict", fit.path, path, "--threshold", 2)
    with h5py.File(fit.path, "a") as file:
        assert (file.attrs["format"], file.attrs["version"]) == ("mpilin-model", 1)
        file.attrs["version"] = 3
    assert "upgrade" in cli.run_expecting_error("predict", fit.path, path)


@pytest.mark.parametrize("rule", ["gradient", "liblinear"])
def test_stop_rule_stops_at_first_satisfying_iteration(cli, rule):
    X, y = make_dataset("logistic", 300, 30)
    path = save_dataset(cli.work_directory / "data.h5", X, y)
    signs = 2 * y - 1

    def is_rule_satisfied(w):
        gradient = w - X.T @ (signs / (1 + np.exp(signs * (X @ w)))) / 0.25
        initial_gradient = X.T @ signs / 2 / 0.25
        if rule == "gradient":
            return abs(gradient).max() <= 1e-3
        return np.linalg.norm(gradient) <= 0.01 * np.bincount(y).min() / len(y) * np.linalg.norm(initial_gradient)

    arguments = [path, "-C", 4, "--intercept", "none", "--solver", "lbfgs", "--stop", rule]
    fit = cli.train(*arguments, ranks=2)
    truncated_fit = cli.train(*arguments, "--max-iter", fit.summary["iterations"] - 1, ranks=2)
    assert is_rule_satisfied(fit.model["coef"][0]) and not is_rule_satisfied(truncated_fit.model["coef"][0])
    assert truncated_fit.summary["status"] == "max-iter"


def test_newton_gradient_rule_overrides_default_gap(cli):
    X, y = make_dataset("logistic", 300, 400)
    fit = cli.train(
        save_dataset(cli.work_directory / "data.h5", 30 * X, y),
        "-C",
        1e4,
        "--stop",
        "gradient",
        "--preconditioner",
        "none",
    )
    assert ReferenceProblem("logistic", 30 * X, y, l2=1e-4).compute_kkt_violation(fit.model) <= 1e-3 * 1e-4 * 1.01


def test_fixed_step_matches_gradient_descent(cli):
    X, y = make_dataset("logistic")
    arguments = [save_dataset(cli.work_directory / "data.h5", X, y), "--intercept", "none", "--solver", "gd", "--step"]
    assert cli.train(*arguments, 0.01, "--max-iter", 1, ranks=3).model["coef"][0] == pytest.approx(
        0.01 * X.T @ (y - 0.5)
    )
    diverged_fit = cli.train(*arguments, 100, status=3)
    assert "--step" in diverged_fit.err
    assert (
        ReferenceProblem("logistic", X, y, l2=1).compute_model_objective(diverged_fit.model)
        <= len(y) * np.log(2) + 1e-9
    )


@pytest.mark.parametrize("ranks", [1, 3])
def test_output_formats_contain_identical_rows(cli, ranks):
    X, y = make_dataset("logistic", class_count=3)
    classes = np.array(['a "b"', "c,d", "e\r\nf\tg"])
    ids = [f'row "{index}",\r{"x" * index}' for index in range(len(y))]
    fit = cli.train(path := save_dataset(cli.work_directory / "data.h5", X, classes[y], name=ids))
    for name in ("out.h5", "out.csv", "out.tsv", "out.parquet", "out.scores"):
        cli.predict(fit.path, path, "-o", name, "--id", "name", ranks=ranks)
    output_arrays = read_datasets(cli.work_directory / "out.h5")
    assert output_arrays["id"].tolist() == ids
    assert (
        output_arrays["prediction"] == classes[(X @ fit.model["coef"].T + fit.model["intercept"]).argmax(axis=1)]
    ).all()
    delimiter_by_name = {"out.csv": ",", "out.tsv": "\t", "out.scores": ","}
    tables = [
        pd.read_csv(cli.work_directory / name, sep=delimiter, float_precision="round_trip")
        for name, delimiter in delimiter_by_name.items()
    ]
    for table in [*tables, pd.read_parquet(cli.work_directory / "out.parquet")]:
        assert list(table) == ["name", "prediction", *(f"p_{label}" for label in classes)]
        assert table["name"].tolist() == ids and (table["prediction"] == output_arrays["prediction"]).all()
        assert (table.iloc[:, 2:].to_numpy() == output_arrays["probability"]).all()


@pytest.mark.parametrize("name", ["out.h5ad", "out.XLSX", "out.csv.gz", "out.npy", "out.json"])
def test_unsupported_output_extension_is_rejected(cli, name):
    assert ".parquet or .h5" in cli.run_expecting_error("predict", "model.h5", "data.h5", "-o", name, ranks=2)


@pytest.mark.parametrize("model", ["logistic", "svm", "tree"])
def test_top_k_classes_are_sorted_by_score(cli, model):
    X, y = make_dataset("logistic", class_count=4)
    fit = cli.train(path := save_dataset(cli.work_directory / "data.h5", X, y), "--model", model)
    cli.predict(fit.path, path, "-o", "all.h5")
    cli.predict(fit.path, path, "-o", "top.csv", "--top", 2, ranks=2)
    all_predictions = read_datasets(cli.work_directory / "all.h5")
    top_predictions = pd.read_csv(cli.work_directory / "top.csv")
    scores = X @ fit.model["coef"].T + fit.model["intercept"] if model == "svm" else all_predictions["probability"]
    assert (top_predictions["prediction_1"] == all_predictions["prediction"]).all()
    assert top_predictions.iloc[:, 2:].to_numpy() == pytest.approx(np.sort(scores)[:, :-3:-1])


def test_anndata_obs_names_are_default_ids(cli):
    anndata = pytest.importorskip("anndata")
    X, y = make_dataset("logistic")
    cell_ids = [f"AAAC-{index}" for index in range(len(y))]
    anndata.AnnData(X, obs=pd.DataFrame({"kind": y}, index=cell_ids)).write_h5ad(cli.work_directory / "cells.h5ad")
    fit = cli.train("cells.h5ad", "--y", "kind")
    assert cli.predict(fit.path, "cells.h5ad", "-o", "out.csv", ranks=3).summary["metrics"]["accuracy"] > 0.7
    assert pd.read_csv(cli.work_directory / "out.csv")["id"].tolist() == cell_ids


def test_large_dense_path_is_omitted_without_all_steps(cli):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(20, 30_000))
    path = save_dataset(cli.work_directory / "data.h5", X, X[:, 0])
    arguments = [path, "--model", "least-squares", "--path", 70, "--path-over", "l2", "--tol", 0.1]
    default_fit, all_steps_fit = (
        cli.train(*arguments, "--validation", path, *extra_arguments) for extra_arguments in ([], ["--all-steps"])
    )
    assert "--all-steps keeps them" in default_fit.out and default_fit.path.stat().st_size < 2e6
    assert (default_fit.model["coef"] == all_steps_fit.model["coef"]).all()
    assert (default_fit.model["curve/at"] == all_steps_fit.model["path/l2"]).all()
    assert "--all-steps" in cli.run_expecting_error("predict", default_fit.path, path, "--step", 0)
