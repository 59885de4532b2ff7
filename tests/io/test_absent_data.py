"""Unwritten or missing data that HDF5 would silently read as zeros."""

import h5py
import numpy as np
import pytest
import scipy.sparse

from mpilin.errors import InputError
from tests.support.harness import ROOT, launch_python, save_dataset
from tests.support.reading import read_local_shard, to_dense_array

RNG = np.random.default_rng(0)
X = RNG.normal(size=(40, 3))
Y = X @ [1, 2, 3] + RNG.normal(size=40)
COEF = np.linalg.lstsq(np.c_[X, np.ones(40)], Y)[0][:3]


def write_partial_dataset(path, name, written_slice, chunks, **dataset_options):
    """Replace a dataset with a partially written one."""
    with h5py.File(path, "a") as file:
        values = file[name][:]
        attributes = dict(file[name].attrs)
        del file[name]
        dataset = file.create_dataset(name, values.shape, values.dtype, chunks=chunks, **dataset_options)
        dataset.attrs.update(attributes)
        if written_slice is not None:
            dataset[written_slice] = values[written_slice]


@pytest.mark.parametrize(
    "storage, name, written_slice, chunks, expected_range",
    [
        ("dense", "X", np.s_[:20], (10, 3), "rows 20 to 39"),
        ("dense", "X", np.s_[10:], (10, 3), "rows 0 to 9"),
        ("dense", "X", np.s_[:, :2], (40, 1), "rows 0 to 39"),
        ("dense", "X", None, None, "rows 0 to 39"),
        ("dense", "y", np.s_[:32], (8,), "rows 32 to 39"),
        ("dense", "weight", None, None, "rows 0 to 39"),
        ("csr", "X/data", np.s_[:100], (10,), "rows 33 to 39"),
        ("csr", "X/indices", np.s_[30:], (10,), "rows 0 to 9"),
        ("csr", "X/indptr", np.s_[:30], (10,), "rows 30 to 40"),
        ("csc", "X/data", np.s_[:80], (10,), "columns 2 to 2"),
    ],
)
def test_unwritten_data_is_rejected_with_dataset_name_and_range(
    cli, storage, name, written_slice, chunks, expected_range
):
    write_partial_dataset(
        save_dataset(cli.work_directory / "a.h5", X, Y, storage, weight=np.ones(40)), name, written_slice, chunks
    )
    for command in (["train", "--model", "least-squares"], ["convert", "-o", "b.h5"]):
        assert f"a.h5: {name}: data is absent in {expected_range} " in cli.run_expecting_error(
            *command, "a.h5", ranks=3
        )


def test_fill_value_counts_as_data_except_in_netcdf(tmp_path):
    write_partial_dataset(
        path := save_dataset(tmp_path / "a.h5", X, Y), "X", np.s_[:20], (10, 3), fillvalue=0, compression="gzip"
    )
    assert np.array_equal(to_dense_array(read_local_shard(path)), np.r_[X[:20], np.zeros((20, 3))])
    with h5py.File(path, "a") as file:
        file["X"].attrs["_FillValue"] = 0
    with pytest.raises(InputError, match="rows 20 to 39"):
        read_local_shard(path)


def test_absent_row_range_uses_matlab_orientation(tmp_path):
    with h5py.File(path := save_dataset(tmp_path / "a.mat", X.T, Y[None]), "a") as file:
        file["X"].attrs["MATLAB_class"] = np.bytes_("double")
    for name, chunks in (("y", (1, 10)), ("X", (3, 10))):
        write_partial_dataset(path, name, np.s_[:, :30], chunks)
        with pytest.raises(InputError, match=f"{name}: data is absent in rows 30 to 39"):
            read_local_shard(path)


def test_unwritten_chunks_of_converted_table_are_rejected(cli):
    (cli.work_directory / "a.csv").write_text("y,a\n" + "".join(f"{row % 2},{row}\n" for row in range(40)))
    cli.run("convert", "a.csv", "-o", "a.h5")
    write_partial_dataset(cli.work_directory / "a.h5", "X", np.s_[:20], (10, 1))
    assert "X: data is absent in rows 20 to 39" in cli.run_expecting_error("train", "a.h5")


def write_virtual_dataset(directory, source_indices=(0, 1), **dataset_options):
    layout = h5py.VirtualLayout(X.shape, X.dtype)
    for source_index in source_indices:
        save_dataset(directory / f"part{source_index}.h5", X[20 * source_index :][:20])
        source = h5py.VirtualSource(f"part{source_index}.h5", "X", (20, 3))
        layout[20 * source_index : 20 * source_index + 20] = source[:20] if source_index else source
    with h5py.File(directory / "a.h5", "w") as file:
        file.create_virtual_dataset("X", layout, **dataset_options)
        file["y"] = Y
    return directory / "a.h5"


def test_virtual_dataset_requires_all_sources(cli):
    path = write_virtual_dataset(cli.work_directory, fillvalue=0)
    assert np.array_equal(to_dense_array(read_local_shard(path)), X)
    np.testing.assert_allclose(cli.train(path, "--model", "least-squares", ranks=3).model["coef"][0], COEF, atol=1e-6)
    source_path = cli.work_directory / "part1.h5"
    for corrupt_source, cause in [
        (lambda: write_partial_dataset(source_path, "X", np.s_[:10], (5, 3)), "lacks rows 10 to 19"),
        (lambda: save_dataset(source_path, X[:15]), "has the shape (15, 3)"),
        (lambda: h5py.File(source_path, "w").close(), "has no dataset X"),
        (lambda: source_path.write_text("nothing"), "cannot be read"),
        (source_path.unlink, "is missing"),
    ]:
        corrupt_source()
        message = cli.run_expecting_error("train", path, "--model", "least-squares", ranks=2)
        assert "rows 20 to 39" in message and "part1.h5" in message and cause in message


def test_unlimited_virtual_dataset_requires_equal_source_lengths(tmp_path):
    layout = h5py.VirtualLayout((40, 6), X.dtype, maxshape=(None, 6))
    rows = np.s_[: h5py.h5s.UNLIMITED]
    for source_index in range(2):
        source = h5py.VirtualSource(
            save_dataset(tmp_path / f"part{source_index}.h5", X), "X", X.shape, maxshape=(None, 3)
        )
        layout[rows, 3 * source_index : 3 * source_index + 3] = source[rows]
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_virtual_dataset("X", layout)
        file["y"] = Y
    assert np.array_equal(to_dense_array(read_local_shard(tmp_path / "a.h5")), np.c_[X, X])
    save_dataset(tmp_path / "part1.h5", X[:30])
    with pytest.raises(InputError, match=r"part1\.h5: X has the shape \(30, 3\)"):
        read_local_shard(tmp_path / "a.h5")


def test_unmapped_virtual_rows_require_fill_value(tmp_path):
    with pytest.raises(InputError, match=r"rows 20 to 39 .* maps no source"):
        read_local_shard(write_virtual_dataset(tmp_path, [0]))
    assert (to_dense_array(read_local_shard(write_virtual_dataset(tmp_path, [0], fillvalue=7)))[20:] == 7).all()


@pytest.mark.parametrize("name", ["X", "y", "weight"])
def test_broken_external_link_is_rejected(tmp_path, name):
    target_path = save_dataset(tmp_path / "other.h5", X, Y, weight=np.arange(40))
    with h5py.File(path := save_dataset(tmp_path / "a.h5", X, Y), "a") as file:
        file.pop(name, None)
        file[name] = h5py.ExternalLink("other.h5", name)
    shard = read_local_shard(path)
    assert np.array_equal(to_dense_array(shard), X) and np.array_equal(shard.y, Y)
    target_path.unlink()
    with pytest.raises(InputError, match=f"{name} is a link to {name} in other.h5"):
        read_local_shard(path)


def test_truncated_or_missing_external_storage_is_rejected(tmp_path):
    X.tofile(raw_path := tmp_path / "raw")
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("X", X.shape, X.dtype, external=[(raw_path, 0, h5py.h5f.UNLIMITED)])
        file["y"] = Y
    assert np.array_equal(to_dense_array(read_local_shard(tmp_path / "a.h5")), X)
    X[:25].tofile(raw_path)
    with pytest.raises(InputError, match=r"rows 25 to 39 .*raw, which is truncated"):
        read_local_shard(tmp_path / "a.h5")
    raw_path.unlink()
    with pytest.raises(InputError, match=r"rows 0 to 39 .*raw, which is missing"):
        read_local_shard(tmp_path / "a.h5")


def test_compression_plugins_are_imported_lazily(tmp_path):
    import hdf5plugin

    matrix = scipy.sparse.csr_array(np.tile(X, (50, 1)))
    save_dataset(tmp_path / "plain.h5", matrix, np.tile(Y, 50))
    save_dataset(tmp_path / "packed.h5", matrix, np.tile(Y, 50))
    plugins = {"X/data": "Zstd", "X/indices": "Blosc", "X/indptr": "Bitshuffle", "y": "LZ4"}
    for name, plugin in plugins.items():
        write_partial_dataset(tmp_path / "packed.h5", name, np.s_[:], (1000,), **getattr(hdf5plugin, plugin)())
    program = """
import sys
from tests.support.reading import to_dense_array, read_local_shard
plain_shard = read_local_shard(sys.argv[1])
assert "hdf5plugin" not in sys.modules and "zarr" not in sys.modules
compressed_shard = read_local_shard(sys.argv[2])
assert (to_dense_array(compressed_shard) == to_dense_array(plain_shard)).all()
assert (compressed_shard.y == plain_shard.y).all()
"""
    result = launch_python(0, "-c", program, tmp_path / "plain.h5", tmp_path / "packed.h5", cwd=ROOT)
    assert result.returncode == 0, result.stderr


def test_oversized_shape_with_fill_value_is_rejected_by_all_commands(cli):
    model_path = cli.train(save_dataset(cli.work_directory / "a.h5", X, Y), "--model", "least-squares").path
    with h5py.File(cli.work_directory / "vast.h5", "w") as file:
        file.create_dataset("X", (10**11, 3), "f8", chunks=(5, 3), fillvalue=1)
        file.create_dataset("y", (10**11,), "f8", chunks=(5,), fillvalue=1)
    for command in (
        ["train", "vast.h5", "--model", "least-squares"],
        ["train", "a.h5", "--validation", "vast.h5", "--model", "least-squares"],
        ["predict", model_path, "vast.h5"],
        ["report", model_path, "--data", "vast.h5"],
    ):
        assert " GB" in cli.run_expecting_error(*command, ranks=2)
    assert "no space left" in cli.run_expecting_error("convert", "vast.h5", "-o", "b.h5")
