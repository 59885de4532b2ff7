"""Input arrays in the file formats of other programs."""

import pickle

import h5py
import numpy as np
import pandas as pd
import pytest
import scipy.sparse

from mpilin.errors import InputError
from mpilin.io.formats.detect import open_source
from mpilin.parallel import threads
from tests.support.harness import read_datasets, require_public_file, save_dataset
from tests.support.reading import make_read_options, read_local_shard, to_dense_array

RNG = np.random.default_rng(0)
X = RNG.normal(size=(60, 6)) * (RNG.random((60, 6)) < 0.6)
Y = X @ np.arange(6) + RNG.normal(size=60)
COEF = np.linalg.lstsq(np.c_[X, np.ones(60)], Y)[0][:6]


def write_hdf5(path, attrs=(), y=Y, X=X, **dataset_options):
    with h5py.File(path, "w") as file:
        file.create_dataset("X", data=X, **dataset_options).attrs.update(attrs)
        file["y"] = y


def write_matlab_sparse(path):
    csc_matrix = scipy.sparse.csc_array(X)
    with h5py.File(path, "w", userblock_size=512) as file:
        file.create_group("X").update(
            data=csc_matrix.data, ir=csc_matrix.indices.astype("u8"), jc=csc_matrix.indptr.astype("u8")
        )
        file["X"].attrs.update(MATLAB_class=np.bytes_("double"), MATLAB_sparse=np.uint64(60))
        file["y"] = Y[None]


def make_file_writer(serialize, *arguments, **keywords):
    def write_file(path):
        with path.open("wb") as stream:
            serialize(stream, *arguments, **keywords)

    return write_file


LAYOUT_WRITERS = {
    "npy": make_file_writer(np.save, X),
    "npy in Fortran order": make_file_writer(np.save, np.asfortranarray(X.astype(">f8"))),
    "npz": make_file_writer(np.savez, X=X, y=Y[:, None]),
    "compressed npz": make_file_writer(np.savez_compressed, X=X.reshape(60, 2, 3), y=Y[None]),
    "structured": make_file_writer(np.save, pd.DataFrame(X).assign(y=Y).to_records(index=False)),
    "csr": make_file_writer(scipy.sparse.save_npz, scipy.sparse.csr_array(X)),
    "csc": make_file_writer(scipy.sparse.save_npz, scipy.sparse.csc_array(X)),
    "coo": make_file_writer(scipy.sparse.save_npz, scipy.sparse.coo_array(X)),
    "images": lambda path: write_hdf5(path, X=X.reshape(60, 3, 2, 1), y=Y[:, None]),
    "chunks of rows": lambda path: write_hdf5(path, chunks=(7, 6), compression="gzip"),
    "chunks of columns": lambda path: write_hdf5(path, chunks=(60, 1), compression="gzip"),
    "matlab": lambda path: write_hdf5(path, {"MATLAB_class": np.bytes_("double")}, Y[None], X.T),
    "matlab sparse": write_matlab_sparse,
}


@pytest.mark.parametrize("case_index, layout", list(enumerate(LAYOUT_WRITERS)))
def test_array_layouts_match_least_squares_solution(cli, case_index, layout):
    LAYOUT_WRITERS[layout](cli.work_directory / "a")
    np.save(cli.work_directory / "y.npy", Y)
    label_arguments = ["--labels", "y.npy"] * (layout in ("npy", "npy in Fortran order", "csr", "csc", "coo"))
    cli.run("convert", "a", *label_arguments, "-o", "b.h5")
    assert np.array_equal(to_dense_array(read_local_shard(cli.work_directory / "b.h5")), X)
    fit = cli.train("a", "--model", "least-squares", *label_arguments, ranks=2 + case_index % 4)
    np.testing.assert_allclose(fit.model["coef"][0], COEF, atol=1e-6)


@pytest.mark.parametrize("name, dataset_name", [("pbmc68k_sparseX.h5ad", "X"), ("pbmc68k_reduced.h5ad", "raw/X")])
def test_public_anndata_files_match_stored_arrays(name, dataset_name):
    shard = read_local_shard(require_public_file(f"hdf5/{name}"), x=dataset_name, y="obs/bulk_labels")
    datasets = read_datasets(require_public_file(f"hdf5/{name}"))
    expected = scipy.sparse.csr_array(
        tuple(datasets[f"{dataset_name}/{array_name}"] for array_name in ("data", "indices", "indptr"))
    )
    assert np.array_equal(to_dense_array(shard), expected.toarray())
    assert shard.features.names == datasets["var/index"].tolist()
    assert np.count_nonzero(shard.y == "Dendritic") == 240


def test_cell_ranger_labels_are_matched_by_barcode(cli):
    path = require_public_file("hdf5/10x_v3_filtered_feature_bc_matrix.h5")
    assert "--labels" in cli.run_expecting_error("train", path)
    barcodes = read_datasets(path)["matrix/barcodes"]
    labels = pd.DataFrame({"Barcode": barcodes, "Cluster": RNG.integers(3, size=1107)})
    labels[::-1].to_csv(cli.work_directory / "l.csv", index=False)
    shard = read_local_shard(path, labels=str(cli.work_directory / "l.csv"), y="Cluster")
    assert to_dense_array(shard).shape == (1107, 507) and np.array_equal(shard.y, labels.Cluster)
    cli.run("convert", path, "-o", "converted.h5")
    labels[::-1].assign(batch="one")[["batch", "Cluster", "Barcode"]].to_csv(cli.work_directory / "l.csv")
    for data_path in (path, cli.work_directory / "converted.h5"):
        assert np.array_equal(
            read_local_shard(data_path, labels=str(cli.work_directory / "l.csv"), y="Cluster").y, labels.Cluster
        )
    labels.assign(Barcode=labels.Barcode.str[:-2]).to_csv(cli.work_directory / "l.csv", index=False)
    assert "spell them identically" in cli.run_expecting_error(
        "train", path, "--labels", "l.csv", "--y", "Cluster", ranks=2
    )
    labels[1:].to_csv(cli.work_directory / "l.csv", index=False)
    assert barcodes[0] in cli.run_expecting_error("train", path, "--labels", "l.csv", "--y", "Cluster", ranks=2)


@pytest.mark.parametrize("text", ["a\nb\nb\na\n", "kind\na\nb\nb\na\n"])
def test_label_file_with_one_label_per_line(tmp_path, text):
    (tmp_path / "l.txt").write_text(text)
    assert read_local_shard(save_dataset(tmp_path / "a.h5", X[:4]), labels=str(tmp_path / "l.txt")).y.tolist() == list(
        "abba"
    )
    with pytest.raises(InputError, match="4 labels, but the data has 5 rows"):
        read_local_shard(save_dataset(tmp_path / "a.h5", X[:5]), labels=str(tmp_path / "l.txt"))


def test_pandas_tables_match_their_csv():
    expected = read_local_shard(require_public_file("tables/saheart.csv"), y="chd", drop="row.names")
    assert np.array_equal(
        to_dense_array(read_local_shard(require_public_file("hdf5/pandas_saheart_table.h5"), y="chd")),
        to_dense_array(expected),
    )
    fixed_format_path = require_public_file("hdf5/pandas_saheart_fixed.h5")
    assert np.array_equal(
        to_dense_array(read_local_shard(fixed_format_path, y="chd", drop="famhist")),
        np.delete(to_dense_array(expected), [4, 5], 1),
    )
    with pytest.raises(InputError, match=r"pickle.*--drop famhist"):
        read_local_shard(fixed_format_path, y="chd")


def test_matlab_arrays_use_matlab_orientation():
    path = require_public_file("hdf5/matlab73_types.mat")
    assert to_dense_array(read_local_shard(path, x="data/arr_two_three", needs_labels=False)).tolist() == [
        [1, 2],
        [3, 4],
        [5, 6],
    ]
    with pytest.raises(InputError, match="MATLAB char"):
        read_local_shard(path, x="data/arr_char", needs_labels=False)


@pytest.mark.parametrize(
    "name, expected_listing",
    [("test_catvnoncat.h5", "test_set_x (50, 64, 64, 3)"), ("basin_mask.nc", "basin (33, 180, 360)")],
)
def test_file_without_x_error_lists_datasets(cli, name, expected_listing):
    assert expected_listing in cli.run_expecting_error("train", require_public_file(f"hdf5/{name}"))


def test_features_are_matched_by_name(tmp_path):
    reference_shard = read_local_shard(save_dataset(tmp_path / "a.h5", X, Y, feature_names=list("abcdef")))
    for storage in ("dense", "csr"):
        path = save_dataset(tmp_path / "b.h5", X[:, ::-1], Y, storage, feature_names=list("fedcba"))
        assert np.array_equal(to_dense_array(read_local_shard(path, reference_features=reference_shard.features)), X)
    with pytest.raises(InputError, match="lacks a"):
        read_local_shard(
            save_dataset(tmp_path / "b.h5", X, Y, feature_names=list("zbcdef")),
            reference_features=reference_shard.features,
        )


class UnpickleDetector:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_pickles_are_rejected_without_loading(tmp_path):
    objects = np.array([UnpickleDetector(tmp_path / "loaded")] * 60)
    np.savez(tmp_path / "a.npz", X=X, y=objects)
    np.save(tmp_path / "b.npy", objects)
    (tmp_path / "c.pkl").write_bytes(pickle.dumps(objects))
    for name in ("a.npz", "b.npy", "c.pkl"):
        with pytest.raises(InputError, match="pickle"):
            read_local_shard(tmp_path / name)
    assert not (tmp_path / "loaded").exists()


@pytest.mark.parametrize("shape, cause", [((10**12, 5), "limit"), ((5, 4 * 10**9), "limit"), ((10**11, 10**4), "GB")])
def test_oversized_shape_is_rejected(cli, shape, cause):
    with h5py.File(cli.work_directory / "a.h5", "w") as file:
        file.create_dataset("X", shape, "f4", chunks=(5, 5))
        file.create_dataset("y", shape[:1], "f4", chunks=(5,))
    assert cause in cli.run_expecting_error("train", "a.h5", ranks=2)


@pytest.mark.parametrize("dtype", ["<f4", ">f4", "<f2", "u1"])
def test_threaded_read_handles_hdf5_user_block(tmp_path, dtype):
    values = RNG.integers(200, size=(3001, 401)).astype(dtype)
    with h5py.File(tmp_path / "a.h5", "w", userblock_size=1024) as file:
        file.update(X=values, y=np.arange(3001))
        file.create_dataset("unwritten", values.shape, dtype, fillvalue=7)
    with threads.use_threads(3):
        assert np.array_equal(to_dense_array(read_local_shard(tmp_path / "a.h5")), values)
        assert (to_dense_array(read_local_shard(tmp_path / "a.h5", x="unwritten")) == 7).all()


def estimate_file_statistics(path):
    return open_source(str(path), make_read_options()).estimate_statistics()


def test_statistics_detect_fractional_labels(tmp_path):
    assert estimate_file_statistics(save_dataset(tmp_path / "a.h5", X, Y)).has_fractional_labels
    assert not estimate_file_statistics(
        save_dataset(tmp_path / "a.h5", X, np.where(Y > 0, 0.5, -0.5))
    ).has_fractional_labels
    pd.DataFrame(X).assign(y=Y).to_csv(tmp_path / "a.csv", index=False)
    assert estimate_file_statistics(tmp_path / "a.csv").has_fractional_labels


def test_statistics_count_classes_of_sorted_rows(tmp_path):
    labels = np.arange(600_000) // 2000
    assert (
        estimate_file_statistics(
            save_dataset(tmp_path / "a.h5", np.ones((len(labels), 1), np.uint8), labels)
        ).class_count
        == 300
    )


def test_text_statistics_sample_beyond_first_lines(tmp_path):
    labels = np.random.default_rng(0).integers(2000, size=8000)
    lines = (f"{label} {row}:1" + " 0:1" * (100 + row // 40) + "\n" for row, label in enumerate(labels))
    (tmp_path / "a.svm").write_text("".join(lines))
    statistics = estimate_file_statistics(tmp_path / "a.svm")
    assert statistics.feature_count == 8000 and statistics.class_count == pytest.approx(len(set(labels)), rel=0.25)
    assert statistics.row_count == pytest.approx(8000, rel=0.25)
