"""Directories of Parquet files and Zarr stores are read completely or refused."""

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import zarr

from mpilin.errors import InputError
from tests.support.reading import read_local_shard, to_dense_array

RNG = np.random.default_rng(0)
TABLE = pd.DataFrame({"a": np.arange(12.0), "_year": [2020] * 6 + [2021] * 6, "y": np.arange(12.0)})
X = RNG.normal(size=(200, 2))
CHUNK_ROWS = 50


@pytest.mark.parametrize(
    ("log_file", "expected"),
    [
        ("_delta_log/00000000000000000000.json", "Delta Lake"),
        ("metadata/v1.metadata.json", "Iceberg"),
        (".hoodie/hoodie.properties", "Hudi"),
        ("_spark_metadata/0", "Spark stream"),
    ],
)
def test_table_with_transaction_log_is_rejected_at_any_depth(tmp_path, log_file, expected):
    root = tmp_path / "lake" / "table"
    TABLE.to_parquet(root / "data", partition_cols=["_year"])
    (root / log_file).parent.mkdir()
    (root / log_file).write_text("{}")
    file = next(root.rglob("*.parquet"))
    for path in (root.parent, root, file.parent, file):
        with pytest.raises(InputError, match=expected):
            read_local_shard(path)


def test_partition_key_may_start_with_underscore(cli):
    TABLE.to_parquet(cli.work_directory / "parts", partition_cols=["_year"])
    TABLE.to_parquet(cli.work_directory / "parts" / "_temporary", partition_cols=["_year"])
    assert np.array_equal(to_dense_array(read_local_shard(cli.work_directory / "parts")), TABLE[["a", "_year"]])
    assert cli.train("parts", "--model", "least-squares", "--l2", 1, ranks=2).summary["rows"] == 12


@pytest.mark.parametrize("index_name", [None, "row"])
@pytest.mark.parametrize("file_names", ["ab", "ba"])
def test_index_stored_in_only_some_files_is_ignored(tmp_path, index_name, file_names):
    table = TABLE.rename_axis(index_name)
    table[:6].to_parquet(tmp_path / f"{file_names[0]}.parquet")
    table.iloc[[6, 7, 9]].to_parquet(tmp_path / f"{file_names[1]}.parquet")
    shard = read_local_shard(tmp_path)
    assert shard.features.names == ["a", "_year"] and sorted(shard.y) == [*range(8), 9]


def write_zarr_store(path, zarr_format=3, **arrays):
    group = zarr.open_group(path, zarr_format=zarr_format)
    for name, values in arrays.items():
        chunks = (CHUNK_ROWS, *values.shape[1:])
        group.create_array(name, shape=values.shape, dtype=values.dtype, chunks=chunks, fill_value=0)[:] = values
    return group


def delete_chunk(path, index):
    sorted(file for file in path.rglob("[0-9]*") if file.is_file())[index].unlink()


@pytest.mark.parametrize(
    ("name", "values", "chunk_index"),
    [
        ("y", 2 * X[:, 0], 1),
        ("y", RNG.integers(0, 2, 200), 0),
        ("y", RNG.poisson(2, 200), 3),
        ("y", np.repeat([1, 2], [25, 175]), 2),
        ("weight", np.ones(200), 0),
        ("X", X, 2),
    ],
)
def test_missing_zarr_chunk_is_rejected(tmp_path, name, values, chunk_index):
    write_zarr_store(tmp_path, 2 + chunk_index % 2, **{"X": X, "y": X[:, 0], name: values})
    delete_chunk(tmp_path / name, chunk_index)
    with pytest.raises(InputError, match=f"{name}: data is absent in rows {CHUNK_ROWS * chunk_index} to .*implausible"):
        read_local_shard(tmp_path)


def test_missing_zarr_chunk_fails_on_all_ranks(cli):
    write_zarr_store(cli.work_directory / "a.zarr", X=X, y=2 * X[:, 0])
    delete_chunk(cli.work_directory / "a.zarr" / "y", 3)
    assert "y: data is absent in rows 150" in cli.run_expecting_error(
        "train", "a.zarr", "--model", "least-squares", ranks=3
    )


def test_array_without_chunks_is_rejected_as_labels_but_valid_as_offset(tmp_path):
    write_zarr_store(tmp_path, X=X, y=X[:, 0], zeros=np.zeros(200))
    assert not read_local_shard(tmp_path, offset="zeros").offset.any()
    with pytest.raises(InputError, match="zeros: data is absent"):
        read_local_shard(tmp_path, y="zeros")


@pytest.mark.parametrize(
    "labels",
    [np.repeat([0, 1], 100), np.repeat([0, 1], [51, 149]), np.repeat([1, 0, 2], [60, 90, 50]), np.arange(200) == 70],
)
def test_omitted_chunks_of_sorted_or_rare_labels_are_valid(tmp_path, labels):
    assert write_zarr_store(tmp_path, X=X, y=labels)["y"].nchunks_initialized < 4
    assert np.array_equal(read_local_shard(tmp_path).y, labels)


@pytest.mark.parametrize("empty_row_count", [0, 49, 120])
def test_omitted_leading_indptr_chunk_is_valid_only_for_empty_rows(tmp_path, empty_row_count):
    matrix = scipy.sparse.random_array((200, 5000), density=1e-3, random_state=0).toarray()
    matrix[:empty_row_count] = 0
    csr = scipy.sparse.csr_array(matrix)
    csr_arrays = {f"X/{name}": getattr(csr, name) for name in ("data", "indices", "indptr")}
    group = write_zarr_store(tmp_path, y=X[:, 0], **csr_arrays)
    group["X"].attrs.update({"shape": csr.shape, "encoding-type": "csr_matrix"})
    assert np.array_equal(to_dense_array(read_local_shard(tmp_path)), matrix)
    delete_chunk(tmp_path / "X" / "indptr", 0)
    with pytest.raises(InputError, match="indptr: data is absent"):
        read_local_shard(tmp_path)
