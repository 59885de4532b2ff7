"""Prediction on external data: absent features, different scales, and the training statistics stored for them."""

import json
import re

import h5py
import numpy as np
import pandas as pd
import pytest
from sklearn import metrics

from mpilin.model import file
from tests.support.harness import read_datasets, require_public_file, save_dataset

GENES = np.array([f"gene{index}" for index in range(60)])


def make_cell_counts(seed, row_count=400):
    """Return the count matrix and the cell type labels."""
    rates = np.random.default_rng(0).gamma(0.8, 3, size=(3, len(GENES)))
    rng = np.random.default_rng(seed)
    cell_types = rng.integers(3, size=row_count)
    return rng.poisson(rates[cell_types] ** 0.5 * rng.gamma(2, 1, size=(row_count, len(GENES)))).astype(
        float
    ), cell_types


def save_with_gene_names(path, X, y, storage="dense", selected_columns=slice(None)):
    return save_dataset(path, X[:, selected_columns], y, storage, feature_names=GENES[selected_columns])


@pytest.mark.parametrize(
    ("model", "storage", "ranks"), [("logistic", "dense", 1), ("ordinal", "csr", 3), ("tree", "csc", 2)]
)
def test_absent_features_are_imputed_with_training_means(cli, model, storage, ranks):
    (X, y) = make_cell_counts(1)
    (new_X, cell_types) = make_cell_counts(2)
    X = np.log1p(X)
    new_X = np.log1p(new_X)
    fit = cli.train(save_with_gene_names(cli.work_directory / "train.h5", X, y, storage), "--model", model, ranks=ranks)
    absent_columns = np.argsort(-fit.model["importances"])[3:7] if model == "tree" else np.arange(4)
    selected_columns = np.random.default_rng(0).permutation(np.setdiff1d(np.arange(len(GENES)), absent_columns))
    query = save_with_gene_names(cli.work_directory / "query.h5", new_X, cell_types, storage, selected_columns)
    output = cli.predict(fit.path, query, "-o", "found.h5", ranks=ranks).out
    new_X[:, absent_columns] = X.mean(axis=0)[absent_columns]
    cli.predict(
        fit.path, save_with_gene_names(cli.work_directory / "filled.h5", new_X, cell_types), "-o", "expected.h5"
    )
    actual, expected = (read_datasets(cli.work_directory / name)["probability"] for name in ("found.h5", "expected.h5"))
    assert actual == pytest.approx(expected, abs=1e-12)
    absent_percent = float(re.search(r"lacks 4 of the model's 60 features .* have ([\d.]+)% of", output)[1])
    assert 0 < absent_percent < 20
    if model == "ordinal":
        effects = abs(fit.model["coef"][0]) * X.std(axis=0)
        assert absent_percent == pytest.approx(100 * effects[absent_columns].sum() / effects.sum(), abs=0.06)


def test_too_many_absent_features_are_rejected(cli):
    X, y = make_cell_counts(1)
    fit = cli.train(save_with_gene_names(cli.work_directory / "train.h5", X, y))
    half_path = save_with_gene_names(cli.work_directory / "half.h5", X, y, selected_columns=slice(30))
    assert "exceeds --max-absent 0.2" in cli.run_expecting_error("predict", fit.path, half_path, ranks=2)
    assert "lacks 30" in cli.predict(fit.path, half_path, "--max-absent", 0.9).out
    renamed_path = save_dataset(cli.work_directory / "other.h5", X, y, feature_names=np.char.upper(GENES))
    assert "names such as GENE0" in cli.run_expecting_error("predict", fit.path, renamed_path, "--max-absent", 1)
    with h5py.File(fit.path, "a") as model_file:
        del model_file["training"]
    assert "no training means" in cli.run_expecting_error(
        "predict", fit.path, save_with_gene_names(half_path, X, y, selected_columns=slice(59))
    )


def standardize_columns(X):
    return (X - X.mean(axis=0)) / X.std(axis=0)


@pytest.mark.parametrize(
    ("train_transform", "query_transform", "cause"),
    [
        (np.log1p, np.asarray, "counts that were not log-transformed"),
        (np.log1p, lambda X: 1.37 * X, "far larger"),
        (np.asarray, np.log1p, "as if log-transformed"),
        (standardize_columns, np.log1p, "none of its values is negative"),
        (np.log1p, standardize_columns, "as if centred"),
        (np.log1p, lambda X: np.log1p(X) / 255, "far smaller"),
    ],
)
def test_scale_mismatch_is_rejected_with_cause(cli, train_transform, query_transform, cause):
    (X, y) = make_cell_counts(1)
    (new_X, cell_types) = make_cell_counts(2, 50)
    fit = cli.train(save_dataset(cli.work_directory / "train.h5", train_transform(X), y, "csr"), ranks=2)
    query = save_dataset(cli.work_directory / "query.h5", query_transform(new_X), cell_types)
    message = cli.run_expecting_error("predict", fit.path, query, "-o", "out.csv", ranks=3)
    assert cause in message and "--ignore-scale" in message
    assert cli.predict(fit.path, query, "--ignore-scale").summary["rows"] == 50


@pytest.mark.parametrize("transform", [np.asarray, np.log1p, standardize_columns])
def test_scale_check_accepts_subsets_outliers_and_one_shifted_column(cli, transform):
    X, y = make_cell_counts(1, 1000)
    X = transform(X)
    fit = cli.train(save_dataset(cli.work_directory / "train.h5", X[:500], y[:500]))
    new_X = X[500:]
    order = np.argsort(X[500:].sum(axis=1))
    outlier_X = new_X.copy()
    shifted_X = new_X.copy()
    outlier_X[0] = 1e4 * new_X[0]
    shifted_X[:, 0] = new_X[:, 0] + 1e4
    for rows in (new_X[y[500:] == 1], new_X[order[:10]], new_X[order[-10:]], new_X[:1], outlier_X, shifted_X):
        output = cli.run("predict", fit.path, save_dataset(cli.work_directory / "query.h5", rows), "-o", "out.csv").out
        assert f"wrote {len(rows)} predictions" in output


@pytest.mark.parametrize(("ranks", "options"), [(1, []), (3, ["--l1", 1, "--split", "columns"])])
@pytest.mark.parametrize("names", [GENES, None], ids=["named", "unnamed"])
def test_model_stores_training_statistics(cli, ranks, options, names):
    X, y = make_cell_counts(1)
    weight = np.random.default_rng(0).integers(3, size=len(y))
    path = save_dataset(cli.work_directory / "train.h5", X, y, "csc", weight=weight, feature_names=names)
    model = cli.train(path, *options, ranks=ranks).model
    repeated_X = np.repeat(X, weight, axis=0)
    class_fractions = np.bincount(y, weight) / weight.sum()
    assert model["training/means"] == pytest.approx(repeated_X.mean(axis=0))
    assert model["training/deviations"] == pytest.approx(repeated_X.std(axis=0))
    assert model["training/class_shares"] == pytest.approx(class_fractions)
    metadata = json.loads(model["training/facts"])
    assert metadata["scale"]["values"] == np.count_nonzero(X[weight > 0])
    expected = metrics.log_loss(y, np.tile(class_fractions, (len(y), 1)), sample_weight=weight)
    assert metadata["null_metrics"]["log_loss"] == pytest.approx(expected)


def test_sampled_statistics_are_independent_of_rank_count(cli):
    rng = np.random.default_rng(0)
    path = save_dataset(cli.work_directory / "tall.h5", rng.normal(5, 2, size=(70_000, 2)), rng.normal(size=70_000))
    serial_statistics, parallel_statistics = (
        file.load_model(cli.train(path, "--model", "least-squares", ranks=rank_count).path).training
        for rank_count in (1, 3)
    )
    assert serial_statistics.scale == parallel_statistics.scale and serial_statistics.scale.values < 140_000
    assert serial_statistics.deviations == pytest.approx(parallel_statistics.deviations, rel=1e-10)
    assert serial_statistics.deviations == pytest.approx([2, 2], rel=0.02)


def test_statistics_are_omitted_for_many_unnamed_features(cli):
    (cli.work_directory / "wide.svm").write_text("1 1:1 900000:2\n0 2:1\n" * 5)
    assert not {"training/means", "training/deviations"} & set(cli.train("wide.svm").model)


def test_predict_checks_features_and_scale_on_pbmc_data(cli):
    anndata = pytest.importorskip("anndata")
    cells = anndata.read_h5ad(require_public_file("hdf5/pbmc68k_sparseX.h5ad"))
    query = cells[500:, 35:].copy()
    cells[:500].copy().write_h5ad(cli.work_directory / "atlas.h5ad")
    query.write_h5ad(cli.work_directory / "query.h5ad")
    fit = cli.train("atlas.h5ad", "--y", "bulk_labels")
    result = cli.predict(fit.path, "query.h5ad", "-o", "kinds.csv", ranks=2)
    assert "lacks 35 of the model's 765" in result.out and result.summary["accuracy"] > 0.8
    assert pd.read_csv(cli.work_directory / "kinds.csv")["id"].tolist() == query.obs_names.tolist()
    query.X = query.X.expm1()
    query.write_h5ad(cli.work_directory / "counts.h5ad")
    assert "log-transformed" in cli.run_expecting_error("predict", fit.path, "counts.h5ad")
