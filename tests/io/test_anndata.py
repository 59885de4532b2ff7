"""AnnData in HDF5 and Zarr, in each of its encodings, and missing values in arrays."""

import warnings

import anndata
import h5py
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import zarr
from sklearn.linear_model import LogisticRegression

from mpilin.errors import InputError
from tests.support.harness import read_datasets, save_dataset
from tests.support.reading import read_local_shard, to_dense_array

RNG = np.random.default_rng(0)
X = RNG.normal(size=(60, 3)) * (RNG.random((60, 3)) < 0.8)
CODES = np.where(np.arange(60) % 9 == 4, -1, X @ [1, -1, 1] + RNG.normal(size=60) > 0).astype(np.int8)
IS_LABELLED = CODES >= 0
REFERENCE_MODEL = LogisticRegression(tol=1e-10).fit(X[IS_LABELLED], CODES[IS_LABELLED])
CELL_NAMES = [f"cell{cell_index}" for cell_index in range(60)]
GENE_NAMES = ["CD3", "CD4", "CD8"]
LARGE_INTEGER = 2**60


def write_anndata(path, matrix=X, zarr_format=3, chunks=None):
    cell_types = pd.Categorical.from_codes(CODES, ["B", "T"])
    obs = pd.DataFrame({"kind": cell_types, "text": pd.array(cell_types, "string")}, CELL_NAMES)
    obs["flag"] = pd.arrays.BooleanArray(CODES == 1, ~IS_LABELLED)
    obs["long"] = pd.arrays.IntegerArray(LARGE_INTEGER + CODES.astype(np.int64), ~IS_LABELLED)
    obs["number"] = np.where(IS_LABELLED, CODES, np.nan)
    obs["coded"] = pd.Categorical.from_codes(CODES, [10, 20])
    obs["digits"] = pd.Categorical.from_codes(CODES, ["2.1", "2.10"])
    obs["stage"] = pd.Categorical.from_codes(1 - np.abs(CODES), ["low", "high", "unmet"], ordered=True)
    adata = anndata.AnnData(matrix, obs, pd.DataFrame(index=GENE_NAMES))
    with anndata.settings.override(allow_write_nullable_strings=True), warnings.catch_warnings(action="ignore"):
        if path.suffix == ".zarr":  # `write_zarr` cannot choose the format in anndata 0.14
            store = zarr.open_group(path, mode="w", zarr_format=zarr_format)
            anndata.io.write_elem(store, "/", adata)
            if chunks:
                anndata.io.write_elem(store, "X", matrix, dataset_kwargs={"chunks": chunks})
            zarr.consolidate_metadata(store.store)
        else:
            adata.write_h5ad(path, convert_strings_to_categoricals=False)
    return path


def write_anndata_0_7(path):
    with h5py.File(save_dataset(path, X, storage="csr"), "a") as file:
        file.update(
            {"obs/_index": CELL_NAMES, "var/_index": GENE_NAMES, "obs/kind": CODES, "obs/__categories/kind": ["B", "T"]}
        )
        file["obs"].attrs["_index"] = file["var"].attrs["_index"] = "_index"
        file["obs/kind"].attrs["categories"] = file["obs/__categories/kind"].ref


def write_anndata_0_6(path):
    with h5py.File(save_dataset(path, X, storage="csc"), "a") as file:
        file["X"].attrs.clear()
        file["X"].attrs.update(h5sparse_format="csc", h5sparse_shape=X.shape)
        file["obs"] = np.rec.fromarrays([np.array(CELL_NAMES, "S"), CODES], names="index,kind")
        file["var"] = np.rec.fromarrays([np.array(GENE_NAMES, "S")], names="index")
        file["uns/kind_categories"] = np.array(["B", "T"], "S")


STORE_WRITERS = {
    "dense.h5ad": write_anndata,
    "0.7.h5ad": write_anndata_0_7,
    "0.6.h5ad": write_anndata_0_6,
    "dense2.zarr": lambda path: write_anndata(path, zarr_format=2, chunks=(7, 2)),
    "dense3.zarr": write_anndata,
    "csr2.zarr": lambda path: write_anndata(path, scipy.sparse.csr_matrix(X), zarr_format=2),
    "csc3.zarr": lambda path: write_anndata(path, scipy.sparse.csc_matrix(X)),
}
FIT_ARGUMENTS = ("--missing", "drop", "--l2", 1, "--tol", 1e-10)


@pytest.mark.parametrize("case_index, file_name", list(enumerate(STORE_WRITERS)))
def test_unlabelled_cells_are_dropped_in_training_and_predicted(cli, case_index, file_name):
    STORE_WRITERS[file_name](cli.work_directory / file_name)
    ranks = 1 + case_index % 3
    label_name = ["obs/kind", "kind"][case_index % 2]
    message = cli.run_expecting_error("train", file_name, "--y", label_name, ranks=ranks)
    assert "kind: row 4 (counting from 0) is missing; --missing drop" in message
    cli.run("convert", file_name, "--y", label_name, "-o", "converted.h5")
    for data_arguments in (["converted.h5"], [file_name, "--y", label_name]):
        fit = cli.train(*data_arguments, *FIT_ARGUMENTS, ranks=ranks)
        assert fit.model["classes"].tolist() == ["B", "T"] and fit.model["feature_names"].tolist() == GENE_NAMES
        np.testing.assert_allclose(fit.model["coef"], REFERENCE_MODEL.coef_, atol=1e-5)
    summary = cli.predict(fit.path, file_name, "-o", "scores.h5", ranks=ranks).summary
    assert summary["accuracy"] == pytest.approx(REFERENCE_MODEL.score(X[IS_LABELLED], CODES[IS_LABELLED]))
    assert (
        read_datasets(cli.work_directory / "scores.h5")["prediction"].tolist()
        == np.array(["B", "T"])[REFERENCE_MODEL.predict(X)].tolist()
    )


@pytest.mark.parametrize("file_name", ["a.h5ad", "a.zarr"])
def test_obs_column_dtypes_preserve_label_values(cli, file_name):
    write_anndata(cli.work_directory / file_name)
    classes = {
        "text": ["B", "T"],
        "flag": [0, 1],
        "long": [LARGE_INTEGER, LARGE_INTEGER + 1],
        "number": [0, 1],
        "coded": [10, 20],
    }
    for column, expected in (classes | {"digits": ["2.1", "2.10"]}).items():
        fit = cli.train(file_name, "--y", column, *FIT_ARGUMENTS, ranks=3)
        assert fit.model["classes"].tolist() == expected
        np.testing.assert_allclose(fit.model["coef"], REFERENCE_MODEL.coef_, atol=1e-5)
        accuracy = cli.predict(fit.path, file_name, ranks=2).summary["accuracy"]
        assert accuracy == pytest.approx(REFERENCE_MODEL.score(X[IS_LABELLED], CODES[IS_LABELLED]))


@pytest.mark.parametrize("file_name", ["a.h5ad", "a.zarr"])
def test_ordered_categorical_sets_class_order(cli, file_name):
    cli.run("convert", write_anndata(cli.work_directory / file_name), "--y", "stage", "-o", "converted.h5")
    np.save(cli.work_directory / "X.npy", X)
    for data_arguments in (
        [file_name, "--y", "stage"],
        ["converted.h5"],
        ["X.npy", "--labels", file_name, "--y", "obs/stage"],
    ):
        assert cli.train(*data_arguments, ranks=2).model["classes"].tolist() == ["low", "high"]


def test_cells_missing_from_label_file_require_missing_drop(cli):
    write_anndata(cli.work_directory / "a.h5ad")
    labels = pd.DataFrame({"cell": CELL_NAMES, "y": np.array(["B", "T", ""])[CODES]})
    for rows in (labels[::-1], labels[IS_LABELLED]):
        rows.to_csv(cli.work_directory / "labels.csv", index=False)
        assert "--missing drop" in cli.run_expecting_error("train", "a.h5ad", "--labels", "labels.csv", ranks=2)
        fit = cli.train("a.h5ad", "--labels", "labels.csv", *FIT_ARGUMENTS, ranks=3)
        np.testing.assert_allclose(fit.model["coef"], REFERENCE_MODEL.coef_, atol=1e-5)
        accuracy = cli.predict(fit.path, "a.h5ad", "--labels", "labels.csv", ranks=2).summary["accuracy"]
        assert accuracy == pytest.approx(REFERENCE_MODEL.score(X[IS_LABELLED], CODES[IS_LABELLED]))


@pytest.mark.parametrize("storage", ["dense", "csr", "csc"])
def test_zero_weight_rows_are_ignored_and_nan_rows_can_be_dropped(cli, storage):
    nonfinite_X = np.where(IS_LABELLED[:, None], X, [np.nan, np.inf, 1])
    offset = np.where(IS_LABELLED, 0, -np.inf)
    save_dataset(
        cli.work_directory / "a.h5",
        nonfinite_X,
        np.where(IS_LABELLED, CODES, np.nan),
        storage,
        weight=IS_LABELLED,
        logs=offset,
    )
    save_dataset(cli.work_directory / "b.h5", np.where(IS_LABELLED[:, None], X, [1, np.nan, 1]), np.abs(CODES), storage)
    for arguments in (["a.h5", "--offset", "logs", *FIT_ARGUMENTS[2:]], ["b.h5", *FIT_ARGUMENTS]):
        np.testing.assert_allclose(cli.train(*arguments, ranks=3).model["coef"], REFERENCE_MODEL.coef_, atol=1e-5)
    save_dataset(cli.work_directory / "c.h5", nonfinite_X, np.abs(CODES), storage, weight=np.arange(60) != 4)
    assert "row 13, column 0 (counting from 0) is NaN" in cli.run_expecting_error("train", "c.h5")


def test_uint64_labels_are_exact(cli):
    save_dataset(cli.work_directory / "a.h5", X, np.array([2**64 - 3, 2**64 - 2], np.uint64)[np.abs(CODES)])
    assert cli.train("a.h5", ranks=2).model["classes"].tolist() == [2**64 - 3, 2**64 - 2]


@pytest.mark.parametrize("zarr_format", [2, 3])
def test_omitted_zarr_chunks_are_zeros_if_dense_and_errors_if_sparse(tmp_path, zarr_format):
    half_zero_X = np.where(np.arange(60)[:, None] < 30, X, 0)
    path = write_anndata(tmp_path / "dense.zarr", half_zero_X, zarr_format, chunks=(10, 3))
    assert zarr.open_array(path / "X").nchunks_initialized == 3
    assert np.array_equal(to_dense_array(read_local_shard(path, y="stage")), half_zero_X)
    assert np.array_equal(to_dense_array(read_local_shard(path / "X", needs_labels=False)), half_zero_X)
    path = write_anndata(tmp_path / "sparse.zarr", scipy.sparse.csr_matrix(X), zarr_format)
    chunk_path = path / "X" / "data" / ("0" if zarr_format == 2 else "c/0")
    chunk_path.write_bytes(chunk_path.read_bytes()[:200])
    with pytest.raises(InputError, match=r"cannot read .*sparse\.zarr|X/data/0 is truncated"):
        read_local_shard(path, y="stage")
    chunk_path.unlink()
    with pytest.raises(InputError, match=r"X/data: data is absent in rows 0 to 59 .* is missing"):
        read_local_shard(path, y="stage")
    with pytest.raises(InputError, match=r"It holds: X \(60, 3\), .*obs/kind \(60,\)"):
        read_local_shard(path)


def test_zarr_array_without_fill_value_requires_all_chunks(tmp_path):
    group = zarr.open_group(tmp_path / "a.zarr", zarr_format=2)
    group.create_array("X", shape=X.shape, dtype=X.dtype, chunks=(10, 3), fill_value=None)[:40] = X[:40]
    with pytest.raises(InputError, match="X: data is absent in rows 40 to 49"):
        read_local_shard(tmp_path / "a.zarr", needs_labels=False)
