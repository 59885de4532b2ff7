"""Predictions, scores and reports of multi-target models, against scikit-learn's metrics."""

import h5py
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from scipy.special import expit
from sklearn import metrics

from mpilin.data.shard import Features, Shard
from mpilin.errors import InputError
from mpilin.linalg.storage.blocks import make_dense
from mpilin.model import file, target_scoring, targets
from mpilin.model.target_scoring import MultiTargetScorer
from mpilin.parallel.communicator import Communicator
from tests.support.harness import read_datasets, save_dataset
from tests.support.multi_target import (
    COEF,
    INTERCEPT,
    MARGINS,
    MISSING_MASK,
    NOISE,
    TARGET_NAMES,
    WEIGHT,
    X,
    compute_reference_scores,
    make_targets_model,
)


@pytest.mark.parametrize("ranks", [1, 3])
def test_regression_with_missing_targets_in_every_output_format(cli, ranks):
    file.save_model(make_targets_model("least-squares"), cli.work_directory / "model.h5")
    y = np.where(MISSING_MASK, np.nan, MARGINS + NOISE)
    ids = [f"é{'x' * index}" for index in range(90)]
    save_dataset(cli.work_directory / "data.h5", X, y, weight=WEIGHT, name=ids)
    for name in ("out.h5", "out.csv", "out.parquet"):
        actual = cli.predict("model.h5", "data.h5", "-o", name, "--id", "name", ranks=ranks).summary
        for score, expected in compute_reference_scores(y).items():
            assert actual["targets"][score] == pytest.approx(expected)
            assert actual["metrics"][score] == pytest.approx(np.mean(expected))
    output_arrays = read_datasets(cli.work_directory / "out.h5")
    assert output_arrays["prediction"] == pytest.approx(MARGINS)
    assert (output_arrays["targets"].tolist(), output_arrays["id"].tolist()) == (TARGET_NAMES, ids)
    csv_table = pd.read_csv(cli.work_directory / "out.csv")
    parquet_table = pd.read_parquet(cli.work_directory / "out.parquet")
    assert list(parquet_table) == ["name", *TARGET_NAMES] and list(csv_table)[2] == "'=b"
    for table in (csv_table, parquet_table):
        assert table.iloc[:, 1:].to_numpy() == pytest.approx(MARGINS) and table["name"].tolist() == ids


@pytest.mark.parametrize("ranks", [1, 3])
def test_multilabel_top_k_and_threshold_predictions(cli, ranks):
    file.save_model(make_targets_model("logistic"), cli.work_directory / "model.h5")
    y = MARGINS + NOISE > 0
    with h5py.File(save_dataset(cli.work_directory / "data.h5", X), "a") as data:
        labels = scipy.sparse.csr_matrix(y.astype(float))
        data.create_group("y").update(data=labels.data, indices=labels.indices, indptr=labels.indptr)
        data["y"].attrs.update({"shape": y.shape, "encoding-type": "csr_matrix"})
    actual = cli.predict("model.h5", "data.h5", "-o", "top.h5", "--top", 2, ranks=ranks).summary["metrics"]
    order = np.argsort(-MARGINS, axis=1)
    output_arrays = read_datasets(cli.work_directory / "top.h5")
    assert (output_arrays["prediction"] == np.array(TARGET_NAMES)[order[:, :2]]).all()
    assert output_arrays["probability"] == pytest.approx(expit(np.take_along_axis(MARGINS, order[:, :2], 1)))
    expected = {f"precision_at_{k}": np.take_along_axis(y, order[:, :k], 1).mean() for k in (1, 2, 3, 5)}
    expected["accuracy"] = np.mean(y == (MARGINS > 0))
    expected |= {f"f1_{average}": metrics.f1_score(y, MARGINS > 0, average=average) for average in ("micro", "macro")}
    assert actual == pytest.approx(expected | {"log_loss": metrics.log_loss(y.ravel(), expit(MARGINS).ravel())})
    cli.predict("model.h5", "data.h5", "-o", "all.h5", "--threshold", 0.3, ranks=ranks)
    output_arrays = read_datasets(cli.work_directory / "all.h5")
    assert output_arrays["probability"] == pytest.approx(expit(MARGINS))
    assert (output_arrays["prediction"] == (expit(MARGINS) > 0.3)).all()


def test_string_targets_are_predicted_as_strings(cli):
    file.save_model(make_targets_model("svm", {"a": ["no", "yes"]}), cli.work_directory / "model.h5")
    cli.predict("model.h5", save_dataset(cli.work_directory / "data.h5", X), "-o", "out.csv", ranks=2)
    table = pd.read_csv(cli.work_directory / "out.csv")
    assert (table["a"] == np.where(MARGINS[:, 0] > 0, "yes", "no")).all() and (table["d"] == (MARGINS[:, 3] > 0)).all()


def test_scores_are_independent_of_tile_size(tmp_path, monkeypatch):
    monkeypatch.setattr(targets, "CHUNK_CELLS", 40)
    monkeypatch.setattr(target_scoring, "_MAX_BATCH_ROWS", 16)
    monkeypatch.setattr(target_scoring, "_MAX_CACHED_COEFFICIENTS", 0)
    file.save_model(make_targets_model("least-squares", intercept=INTERCEPT + 1e8), tmp_path / "numbers.h5")
    y = np.where(MISSING_MASK, np.nan, MARGINS + NOISE)
    shard = Shard(make_dense(X), Features(4), weight=WEIGHT, targets=make_dense(y + 1e8))
    by_target, _ = MultiTargetScorer(file.load_model(tmp_path / "numbers.h5"), shard).compute_scores(Communicator())
    for score, expected in compute_reference_scores(y).items():
        assert by_target[score] == pytest.approx(expected, abs=1e-6)
    file.save_model(make_targets_model("svm"), tmp_path / "labels.h5")
    output = MultiTargetScorer(
        file.load_model(tmp_path / "labels.h5"), Shard(make_dense(X), Features(4)), top_k=3
    ).build_output()
    assert (np.vstack([batch[0] for batch in output.iterate_chunks()]) == np.argsort(-MARGINS, axis=1)[:, :3]).all()


def test_model_replaced_while_in_use_is_rejected(tmp_path):
    file.save_model(make_targets_model("svm"), tmp_path / "model.h5")
    model = file.load_model(tmp_path / "model.h5")
    file.save_model(make_targets_model("svm", coef=2 * COEF), tmp_path / "model.h5")
    with pytest.raises(InputError, match="changed while it was in use"):
        model.gather_global_model()


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("least-squares", ["--top", 1], "--top needs a classifier"),
        ("logistic", ["--top", 8], "exceeds the model's 7"),
        ("logistic", ["--top", 2, "--threshold", 0.2], "not both"),
        ("logistic", ["--step", 0], "only each target's selected step"),
        ("logistic", [], "no labels"),
    ],
)
def test_invalid_predict_options_are_rejected(cli, name, options, message):
    file.save_model(make_targets_model(name), cli.work_directory / "model.h5")
    assert message in cli.run_expecting_error(
        "predict", "model.h5", save_dataset(cli.work_directory / "data.h5", X), *options, ranks=2
    )


def test_train_and_predict_agree_on_single_class_targets(cli):
    y = np.column_stack([(MARGINS + NOISE)[:, 0] > 0, np.zeros(90), np.ones(90)])
    fit = cli.train(path := save_dataset(cli.work_directory / "data.h5", X, y), "--l2", 1)
    actual = cli.predict(fit.path, path, "-o", "out.h5").summary["targets"]
    assert actual["log_loss"] == pytest.approx(fit.model["targets/scores/log_loss"])
    assert (read_datasets(cli.work_directory / "out.h5")["prediction"][:, 1:] == y[:, 1:]).all()


def test_id_column_is_renamed_on_collision_with_target(cli):
    file.save_model(make_targets_model("least-squares"), cli.work_directory / "model.h5")
    save_dataset(cli.work_directory / "data.h5", X, MARGINS, a=np.arange(90))
    cli.predict("model.h5", "data.h5", "-o", "out.csv", "--id", "a")
    table = pd.read_csv(cli.work_directory / "out.csv")
    assert table["id_a"].tolist() == list(range(90)) and table["a"].to_numpy() == pytest.approx(MARGINS[:, 0])
