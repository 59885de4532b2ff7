"""`export`: onnxruntime's predictions match those of `predict`."""

import json

import numpy as np
import pandas as pd
import pytest

from mpilin import registry
from mpilin.options import rules
from tests.support.harness import ROOT, read_datasets, save_dataset

onnx = pytest.importorskip("onnx")
onnxruntime = pytest.importorskip("onnxruntime")

MODELS = [*registry.LOSSES, *registry.TREES]
CASES = [(model, y) for model in MODELS for y in (["two", "three"] if rules.is_classifier(model) else ["amount"])]


def make_labels(z, rng):
    z = z + rng.logistic(size=len(z))
    amount = 1.0 + rng.poisson(np.exp(z.clip(-3, 3) / 2))
    return {
        "two": np.where(z > 0, "sí", "no"),
        "three": 10 * np.digitize(z, [-1, 1]),
        "amount": amount,
        "event": z.round() % 2,
    }


def assert_onnx_matches_predict(cli, model_path, data_path, get_input, *options):
    """Compare onnxruntime with `predict`; `get_input(name, is_text)` returns each input array."""
    cli.run("export", model_path, "-o", "model.onnx", *options, ranks=2)
    cli.run("predict", model_path, data_path, "-o", "expected.h5", *options)
    expected = read_datasets(cli.work_directory / "expected.h5")
    onnx.checker.check_model(cli.work_directory / "model.onnx", full_check=True)
    session = onnxruntime.InferenceSession(cli.work_directory / "model.onnx")
    inputs = {
        node_arg.name: get_input(node_arg.name, node_arg.type == "tensor(string)") for node_arg in session.get_inputs()
    }
    output_names = [node_arg.name for node_arg in session.get_outputs()]
    assert output_names == [name for name in ("prediction", "probability") if name in expected]
    for name, actual in zip(output_names, session.run(None, inputs), strict=True):
        if actual.dtype.kind == "f":
            np.testing.assert_allclose(actual, expected[name], rtol=1e-10, atol=1e-14)
        else:
            assert actual.tolist() == expected[name].tolist()
    if "classes" in expected:
        assert json.loads(session.get_modelmeta().custom_metadata_map["classes"]) == expected["classes"].tolist()
    return list(inputs)


def make_input_getter(frame):
    def get_input(name, is_text):
        column = frame[name]
        return column.astype(str).where(column.notna(), "").to_numpy(object) if is_text else column.to_numpy(float)

    return get_input


@pytest.mark.parametrize(("model", "label_name"), CASES)
def test_onnx_matches_predict_on_arrays(cli, model, label_name):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(300, 4))
    label_arrays = make_labels(X @ [2, -1, 0.5, 0], rng)
    if model in registry.TREES:
        X[:, 0] = 1e9 + X[:, 0]  # float32 cannot distinguish these values
        X[rng.random(X.shape) < 0.1] = np.nan
    path = save_dataset(cli.work_directory / "data.h5", X, **label_arrays)
    class_arguments = ["--classes", "sí,no"] if label_name == "two" else []
    event_arguments = ["--event", "event"] if model == "cox" else []
    fit = cli.train(path, "--model", model, "--y", label_name, *class_arguments, *event_arguments)
    assert assert_onnx_matches_predict(cli, fit.path, path, lambda *_: X) == ["X"]
    if label_name == "two":
        assert_onnx_matches_predict(cli, fit.path, path, lambda *_: X, "--threshold", 0.8)


@pytest.mark.parametrize("model", ["logistic", "svm", "poisson"])
def test_onnx_matches_predict_on_multiple_targets(cli, model):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(200, 4))
    path = save_dataset(cli.work_directory / "data.h5", X, (X[:, :3] + rng.normal(size=(200, 3)) > 0) * [1, 1, 5])
    fit = cli.train(path, "--model", model, "--l2", 1)
    assert_onnx_matches_predict(cli, fit.path, path, lambda *_: X)
    if model != "poisson":
        assert_onnx_matches_predict(cli, fit.path, path, lambda *_: X, "--threshold", 0.8)


def make_table(seed, towns):
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(
        {
            "age": rng.normal(size=400),
            "town": rng.choice(np.array(towns, object), 400),
            "zip": rng.choice([10, 20, 30, np.nan], 400),
            "dose": rng.choice([1, 2.5, 4, -999], 400),
            "same": "always",
            "years": rng.uniform(0.5, 2, 400),
        }
    )
    z = frame.age + 2 * frame.town.isin(["Köln", None]) - (frame.zip == 20) + (frame.dose > 2) - 1
    return frame.assign(age=frame.age.where(rng.random(400) > 0.1), **make_labels(z.to_numpy(), rng))


@pytest.mark.parametrize(
    ("label_name", "options"),
    [
        ("two", ["--missing", "mean"]),
        ("three", ["--missing", "drop", "--l2", 0, "--baseline", "town=York"]),
        ("three", ["--missing", "mean", "--model", "ordinal"]),
        ("amount", ["--missing", "mean", "--model", "poisson", "--offset", "years"]),
        ("amount", ["--missing", "mean", "--model", "poisson", "--exposure", "years"]),
        ("three", ["--model", "tree", "--min-leaf", 3]),
        ("two", ["--model", "tree", "--max-depth", 0]),
        ("amount", ["--model", "regression-tree", "--missing", "mean"]),
    ],
)
def test_onnx_matches_predict_with_missing_values_and_unseen_levels(cli, label_name, options):
    towns = ["York", "Köln", "a=b", "Hull", None, "unknown"]
    make_table(0, towns).to_csv(cli.work_directory / "train.csv", index=False)
    new_table = make_table(1, [*towns, "Bath"])
    new_table.to_csv(cli.work_directory / "new.csv", index=False)
    unused_columns = ",".join(sorted({"two", "three", "amount", "event"} - {label_name}))
    fit = cli.train(
        "train.csv", "--y", label_name, "--drop", unused_columns, "--categorical", "zip", "--na=-999,unknown", *options
    )
    assert assert_onnx_matches_predict(cli, fit.path, "new.csv", make_input_getter(new_table)) == [
        "age",
        "town",
        "zip",
        "dose",
        "same",
        "years",
    ]


def test_literal_column_selected_by_index_preserves_na_level(cli):
    frame = make_table(0, ["York", "unknown", "Hull"])[["years", "town", "amount"]]
    frame.to_csv(cli.work_directory / "train.csv", index=False, header=False)
    options = ["--header", "no", "--y", 3, "--literal", 2, "--na", "unknown", "--model", "least-squares", "--l2", 1]
    fit = cli.train("train.csv", *options)
    assert "column2=unknown" in fit.model["feature_names"]
    assert_onnx_matches_predict(
        cli, fit.path, "train.csv", make_input_getter(frame.set_axis(["column1", "column2", "column3"], axis=1))
    )


@pytest.mark.parametrize("model", ["least-squares", "regression-tree"])
def test_onnx_takes_dates_as_days_and_text_as_strings(cli, model):
    rng = np.random.default_rng(0)
    days = rng.integers(19_000, 20_000, 200)
    codes = rng.choice(["007", "8", "x"], 200)
    frame = pd.DataFrame({"day": pd.to_datetime(days, unit="D"), "code": codes, "y": days / 500 + (codes == "007")})
    frame.to_parquet(cli.work_directory / "train.parquet")
    new_frame = frame.replace({"code": {"8": "7"}})
    new_frame.to_parquet(cli.work_directory / "new.parquet")
    fit = cli.train("train.parquet", "--model", model, *(["--l2", 1] if model == "least-squares" else []))
    assert assert_onnx_matches_predict(cli, fit.path, "new.parquet", make_input_getter(new_frame.assign(day=days))) == [
        "day",
        "code",
    ]


@pytest.mark.parametrize("model", ["least-squares", "poisson"])
def test_onnx_matches_predict_with_absorbed_effects_and_unseen_levels(cli, model):
    rng = np.random.default_rng(0)
    arrays = {
        "X": rng.normal(size=(200, 2)),
        "firm": rng.integers(0, 9, 200),
        "town": rng.choice(["Köln", "York"], 200),
    }
    y = rng.poisson(3 + arrays["firm"])
    fit = cli.train(
        save_dataset(cli.work_directory / "data.h5", y=y, **arrays), "--model", model, "--absorb", "firm,town"
    )
    arrays["firm"][0] = 77
    arrays["town"][1] = "Bath"
    path = save_dataset(cli.work_directory / "new.h5", **arrays)
    input_names = assert_onnx_matches_predict(
        cli, fit.path, path, lambda name, is_text: arrays[name].astype(object) if is_text else arrays[name]
    )
    assert input_names == ["X", "firm", "town"]


def test_onnx_exports_path_step_with_offset_input(cli):
    rng = np.random.default_rng(0)
    arrays = {"X": rng.normal(size=(100, 5)), "shift": rng.normal(size=100)}
    path = save_dataset(cli.work_directory / "data.h5", y=arrays["X"].sum(axis=1), **arrays)
    fit = cli.train(path, "--model", "least-squares", "--path", 5, "--offset", "shift")
    assert assert_onnx_matches_predict(cli, fit.path, path, lambda name, _: arrays[name], "--step", 1) == ["X", "shift"]


@pytest.mark.parametrize("name", ["tree", "dates", "errors"])
def test_onnx_matches_predict_for_v1_models(cli, name):
    v1_directory = ROOT / "tests" / "stored" / "v1"
    assert_onnx_matches_predict(
        cli,
        v1_directory / f"{name}.h5",
        v1_directory / "table.csv",
        make_input_getter(pd.read_csv(v1_directory / "table.csv")),
    )


def test_invalid_export_arguments_are_rejected(cli):
    (cli.work_directory / "data.csv").write_text("prediction,y\n" + "1,a\n2,b\n" * 5)
    model_path = cli.train("data.csv").path
    assert "its column prediction has the name of an output" in cli.run_expecting_error(
        "export", model_path, "-o", "m.onnx", ranks=2
    )
    assert "ends in .onnx" in cli.run_expecting_error("export", model_path, "-o", "model.pmml")
    assert "ends in .onnx" in cli.run_expecting_error("export", model_path)
    assert "no path" in cli.run_expecting_error("export", model_path, "-o", "m.onnx", "--step", 1)
    assert "does not exist" in cli.run_expecting_error("export", "absent.h5", "-o", "m.onnx")
