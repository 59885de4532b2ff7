"""A table's column types and metadata are respected, and rows of weight 0 are ignored."""

import pickle
from decimal import Decimal

import h5py
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import scipy.sparse
import statsmodels.api as sm
from pyarrow.parquet import write_table

from mpilin import LinearClassifier, LinearRegressor, TreeClassifier
from mpilin.data import labels
from mpilin.data.shard import Features, Shard
from mpilin.errors import InputError
from mpilin.linalg.storage.blocks import make_dense
from mpilin.parallel.communicator import Communicator
from tests.support.harness import save_dataset
from tests.support.reading import read_local_shard, to_dense_array

LARGE_INTEGERS = [2**53, 2**53 + 1, 2**53 + 2]


def write_csv(table, path):
    table.to_csv(path, index=False)


def write_parquet(table, path):
    table.to_parquet(path)


def write_partitioned_parquet(table, path):
    table.to_parquet(path, partition_cols=[name for name in ("code", "y") if table[name].dtype == object])


def write_untyped_partitions(table, path):
    """Write a partitioned dataset as Spark does, without type metadata for the partition keys."""
    for (code, y), partition in table.groupby(["code", "y"]):
        (directory := path / f"code={code}" / f"y={y}").mkdir(parents=True)
        write_table(pa.table({"a": partition.a.to_numpy()}), directory / "part-0.parquet")


def encode_class_labels(shard, **class_options):
    return labels.build_class_labels(Communicator(), shard, **class_options)


@pytest.mark.parametrize("write_file", [write_csv, write_parquet, write_partitioned_parquet, write_untyped_partitions])
def test_numeric_looking_text_is_preserved(tmp_path, write_file):
    table = pd.DataFrame({"a": 1, "code": ["250", "250.0", "250.00", "V10"] * 3, "y": ["007", "2.1", "2.10"] * 4})
    write_file(table, tmp_path / "a")
    shard = read_local_shard(tmp_path / "a", categorical="code")
    assert shard.features.names == ["a", "code=250", "code=250.0", "code=250.00", "code=V10"]
    assert encode_class_labels(shard).classes.tolist() == ["2.1", "2.10", "007"]
    (tmp_path / "b.csv").write_text("a,code,y\n1,250.0,2.10\n1,250.000,2.10\n")
    new_shard = read_local_shard(tmp_path / "b.csv", reference_features=shard.features)
    assert (
        to_dense_array(new_shard).tolist() == [[1, 0, 1, 0, 0], [1, 0, 0, 0, 0]]
        and new_shard.y.tolist() == ["2.10"] * 2
    )


def test_estimators_preserve_numeric_looking_text():
    frame = pd.DataFrame({"code": ["250", "250.0", "250.00"] * 4})
    y = ["007", "2.1", "2.10"] * 4
    assert TreeClassifier().fit(frame, y).predict(frame).tolist() == y


@pytest.mark.parametrize("write_file", [write_csv, write_parquet])
def test_large_integers_are_exact(tmp_path, write_file):
    large_integers = pd.array([*LARGE_INTEGERS * 2, None], "Int64")
    write_file(pd.DataFrame({"code": large_integers, "group": large_integers, "y": large_integers}), tmp_path / "a")
    shard = read_local_shard(tmp_path / "a", categorical="code", groups="group", missing="drop")
    assert shard.y.tolist() == LARGE_INTEGERS * 2 == [int(group) for group in shard.groups]
    assert shard.features.names == [f"code={number}" for number in LARGE_INTEGERS]


def test_large_integer_labels_on_some_ranks_are_exact(cli):
    y = [1] * 60 + LARGE_INTEGERS * 4
    write_csv(pd.DataFrame({"a": np.unique(y, return_inverse=True)[1], "y": y}), cli.work_directory / "a.csv")
    cli.run("convert", "a.csv", "-o", "a.h5")
    save_dataset(cli.work_directory / "x.h5", np.unique(y, return_inverse=True)[1][:, None] * 1.0)
    for data_arguments in (["a.csv"], ["a.h5"], ["x.h5", "--labels", "a.csv"]):
        fit = cli.train(*data_arguments, "--model", "tree", ranks=3)
        assert fit.model["classes"].tolist() == [1, *LARGE_INTEGERS]
        assert cli.predict(fit.path, "a.csv", ranks=3).summary["accuracy"] == 1


@pytest.mark.parametrize("min_label", [2**63 + 5, 10**25])
def test_labels_beyond_int64_are_exact(tmp_path, min_label):
    (tmp_path / "a.csv").write_text("a,y\n" + "".join(f"1,{min_label + row_index}\n" for row_index in range(3)))
    write_table(
        pa.table({"a": [1] * 3, "y": [Decimal(min_label + row_index) for row_index in range(3)]}),
        tmp_path / "a.parquet",
    )
    for name in ("a.csv", "a.parquet"):
        assert list(map(int, encode_class_labels(read_local_shard(tmp_path / name)).classes)) == [
            min_label,
            min_label + 1,
            min_label + 2,
        ]


def test_estimators_preserve_large_integers():
    frame = pd.DataFrame({"code": pd.array([*LARGE_INTEGERS * 4, None], "Int64")})
    for y in (pd.Series([*LARGE_INTEGERS * 4, 1], dtype="Int64"), np.array([*LARGE_INTEGERS * 4, 1], object)):
        assert TreeClassifier(categorical="code").fit(frame, y).predict(frame).tolist() == list(y)


@pytest.mark.parametrize("index_columns", [["row"], ["row", "name"]])
def test_stored_index_is_not_a_feature(tmp_path, index_columns):
    table = pd.DataFrame({"row": [0, 1, 2, 4], "name": list("pqrs"), "a": [1, 0, 1, 0], "y": [0.0, 1, 2, 4]})
    table[[*index_columns, "a", "y"]].set_index(index_columns).to_parquet(tmp_path / "a.parquet")
    assert read_local_shard(tmp_path / "a.parquet").features.names == ["a"]
    assert read_local_shard(tmp_path / "a.parquet", groups="row").groups.tolist() == ["0", "1", "2", "4"]


def test_ordered_categorical_sets_level_and_class_order(tmp_path):
    order = ["low", "unused", "mid", "high"]
    ordered_column = pd.Categorical(["mid", "high", "low"] * 2, order, ordered=True)
    table = pd.DataFrame({"size": ordered_column, "zone": pd.Categorical([7, 9] * 3), "y": ordered_column})
    table.to_parquet(tmp_path / "a.parquet", row_group_size=2)
    shard = read_local_shard(tmp_path / "a.parquet")
    assert shard.features.names == ["size=low", "size=mid", "size=high", "zone=7", "zone=9"]
    class_labels = encode_class_labels(shard)
    assert (
        class_labels.is_ordered
        and class_labels.classes.tolist() == ["low", "mid", "high"]
        and class_labels.values.tolist() == [1, 2, 0] * 2
    )
    assert encode_class_labels(shard, order=["high", "mid", "low"]).classes[0] == "high"
    assert LinearRegressor(l2=1).fit(table[["size"]], range(6)).model_.features.names == shard.features.names[:3]
    table.astype(str).to_parquet(tmp_path / "a.parquet")
    assert not encode_class_labels(read_local_shard(tmp_path / "a.parquet")).is_ordered


def test_pandas_hdf5_table_format_preserves_types(tmp_path):
    """The file has the layout of `to_hdf(format="table")`."""
    rows = np.zeros(3, [("index", "i8"), ("when", "i8"), ("y", "i1"), ("code", "S5"), ("key", "i8")])
    rows["when"] = [0, 86_400, 129_600]
    rows["y"] = [2, 0, 1]
    rows["code"] = [b"1", b"1.0", b"1"]
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["frame/table"] = rows
        file["frame/meta/y/meta/table"] = np.array([(b"3",), (b"2",), (b"1",)], [("values", "S1")])
        file["frame/table"].attrs.update(when_dtype="datetime64[s]", y_meta="category")
        for name in rows.dtype.names[1:]:
            file["frame/table"].attrs[f"{name}_kind"] = np.bytes_(pickle.dumps([name], 0))
        attributes = {"levels": ["key"], "info": {"other": {"ordered": False}, "y": {"ordered": True}}}
        file["frame"].attrs.update({name: np.bytes_(pickle.dumps(value, 0)) for name, value in attributes.items()})
        file["frame"].attrs.update(pandas_type="frame_table", table_type="appendable_multiframe")
    shard = read_local_shard(tmp_path / "a.h5")
    assert shard.features.names == ["when", "code=1", "code=1.0"] and to_dense_array(shard)[:, 0].tolist() == [
        0,
        1,
        1.5,
    ]
    assert encode_class_labels(shard).classes.tolist() == ["3", "2", "1"]


def test_fractional_labels_are_classes_with_classes_option(cli):
    table = pd.DataFrame({"a": [0, 1, 2, 3, 4, 5], "y": [1, 1.5, 1, 2, 1.5, 2]})
    write_csv(table, cli.work_directory / "a.csv")
    write_csv(table.assign(y=2 * table.y), cli.work_directory / "b.csv")
    fit = cli.train("a.csv", "--model", "ordinal", "--classes", "1,1.5,2", "--l2", 1)
    assert fit.model["coef"] == pytest.approx(cli.train("b.csv", "--model", "ordinal", "--l2", 1).model["coef"])
    estimator = LinearClassifier(model="ordinal", classes=[1, 1.5, 2], l2=1).fit(table[["a"]], table.y)
    assert estimator.coef_ == pytest.approx(fit.model["coef"], rel=1e-4)


def test_zero_weight_rows_are_ignored_regardless_of_content(cli):
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"a": rng.normal(size=30), "town": ["p", "q"] * 15, "w": 1, "logs": rng.random(30)})
    table["y"] = rng.poisson(3, 30)
    invalid_rows = "oops,r,0,-inf,-3\n,,0,,\ninf,p,0,1e6,none\n1e300,q\0,0,x,inf\n"
    (cli.work_directory / "a.csv").write_text(table.to_csv(index=False) + invalid_rows)
    fit = cli.train("a.csv", "--model", "poisson", "--weight", "w", "--offset", "logs", "--l2", 0, ranks=2)
    design = np.c_[np.ones(30), table.a, table.town == "q"]
    expected = sm.GLM(table.y, design, sm.families.Poisson(), offset=table.logs).fit().params[1:].tolist()
    assert fit.model["coef"][0] == pytest.approx(expected, abs=1e-5)
    frame = pd.concat([table, pd.DataFrame({"a": [np.inf], "town": "r", "w": 0, "logs": -np.inf, "y": np.nan})])
    estimator = LinearRegressor(model="poisson", l2=0).fit(frame[["a", "town"]], frame.y, frame.w, offset=frame.logs)
    assert np.ravel(estimator.coef_) == pytest.approx(expected, abs=1e-5)
    (cli.work_directory / "b.csv").write_text(table.to_csv(index=False) + "oops,p,0,-inf,-3\n")
    result = cli.predict(fit.path, "b.csv")
    assert "1 rows of weight 0" in result.out and result.summary["metrics"] == pytest.approx(fit.summary["metrics"])


def test_out_of_range_label_is_reported():
    shard = Shard(make_dense(np.zeros((3, 1))), Features(1), np.array([1.0, 0.0, -1.0]), np.array([1.0, 1.0, 0.0]))
    assert labels.build_numeric_labels(Communicator(), shard, 0).values[:2].tolist() == [1, 0]
    with pytest.raises(InputError, match=r"row 1 .* the label 0, but this model needs labels above 0"):
        labels.build_numeric_labels(Communicator(), shard, 0, is_min_exclusive=True)


def test_balanced_weights_are_independent_of_row_order():
    rng = np.random.default_rng(0)
    y = rng.integers(0, 3, 999)
    weight = rng.lognormal(0, 3, 999)
    permutation = rng.permutation(999)
    original_weight, permuted_weight = (
        encode_class_labels(
            Shard(make_dense(np.zeros((999, 1))), Features(1), y[row_indices], weight[row_indices]),
            class_weight=["balanced"],
        ).weight
        for row_indices in (np.arange(999), permutation)
    )
    assert original_weight[permutation].tolist() == permuted_weight.tolist()
    assert np.bincount(y, original_weight) == pytest.approx([weight.sum() / 3] * 3, rel=1e-12)


VALUES = [[0.5, 0, -1], [1, 2, 3], [0, 0, 0]]
SPARK_VECTORS = [
    {"type": 0, "size": 3, "indices": [0, 2], "values": [0.5, -1]},
    {"type": 1, "size": None, "indices": None, "values": [1, 2, 3]},
    {"type": 0, "size": 3, "indices": [], "values": []},
]


@pytest.mark.parametrize(
    "vectors", [pa.array(VALUES), pa.array(VALUES, pa.list_(pa.float32(), 3)), pa.array(SPARK_VECTORS)]
)
def test_vector_column_expands_to_one_feature_per_entry(tmp_path, vectors):
    write_table(pa.table({"v": vectors, "a": [7, 8, 9], "y": [0, 1, 0]}), tmp_path / "a.parquet")
    shard = read_local_shard(tmp_path / "a.parquet")
    assert shard.features.names == ["v[0]", "v[1]", "v[2]", "a"] and to_dense_array(shard)[:, :3].tolist() == VALUES
    assert read_local_shard(tmp_path / "a.parquet", drop="v").features.names == ["a"]


def test_vector_column_fits_in_frame_and_unequal_lengths_are_rejected(tmp_path):
    frame = pd.DataFrame({"v": [*VALUES, [1, 1, 0], [2, 0, 1]]})
    estimator = LinearRegressor(l2=0).fit(frame, np.array(frame.v.tolist()) @ [1, 2, 3])
    assert np.ravel(estimator.coef_) == pytest.approx([1, 2, 3])
    write_table(pa.table({"v": [*VALUES, [1]], "y": [0, 1, 0, 1]}), tmp_path / "a.parquet")
    with pytest.raises(InputError, match=r"row 4 .* column v has 1 entries, but the first has 3"):
        read_local_shard(tmp_path / "a.parquet")


def test_wide_sparse_vector_column_matches_csr_fit(cli):
    X = scipy.sparse.random(40, 1 << 18, 1e-5, "csr", random_state=0)
    y = np.arange(40) % 2
    rows = [{"type": 0, "size": X.shape[1], "indices": row.indices.tolist(), "values": row.data.tolist()} for row in X]
    table = pa.table({"name": [f"row {row_index}" for row_index in range(40)], "v": rows, "y": y})
    write_table(table, cli.work_directory / "a.parquet", row_group_size=7)
    assert "must be the only features" in cli.run_expecting_error("train", "a.parquet")
    fit = cli.train("a.parquet", "--drop", "name", "--l2", 1, ranks=3)
    expected = cli.train(save_dataset(cli.work_directory / "a.h5", X, y, "csr"), "--l2", 1)
    assert fit.summary["objective"] == pytest.approx(expected.summary["objective"])
    assert cli.predict(fit.path, "a.parquet", ranks=2).summary["metrics"] == pytest.approx(fit.summary["metrics"])
    write_table(table[:1], cli.work_directory / "a.parquet")
    assert cli.predict(fit.path, "a.parquet", ranks=2).summary["rows"] == 1


def test_convert_and_label_files_preserve_dates_text_and_class_order(cli):
    order = ["3", "2.10", "2.1"]
    y = pd.Categorical(order * 4, order, ordered=True)
    table = pd.DataFrame({"when": [f"{day}/03/2024" for day in range(5, 17)], "code": ["1", "1.0"] * 6, "y": y})
    table.to_parquet(cli.work_directory / "a.parquet")
    cli.run("convert", "a.parquet", "-o", "a.h5")
    shard = read_local_shard(cli.work_directory / "a.h5")
    assert shard.features == read_local_shard(cli.work_directory / "a.parquet").features
    assert shard.features.schema["times"] == {"when": "dmy"}
    labelled_shard = read_local_shard(
        save_dataset(cli.work_directory / "x.h5", np.eye(12)), labels=str(cli.work_directory / "a.parquet")
    )
    assert encode_class_labels(shard).classes.tolist() == order == encode_class_labels(labelled_shard).classes.tolist()


@pytest.mark.parametrize("make_matrix", [np.array, scipy.sparse.csr_array, pd.DataFrame])
def test_estimators_ignore_nan_in_zero_weight_rows(make_matrix):
    X = make_matrix(np.array([[1.0], [2.0], [np.nan], [4.0]]))
    estimator = LinearRegressor(l2=0).fit(X, [3, 5, np.nan, 9], [1, 1, 0, 1])
    assert np.ravel(estimator.coef_) == pytest.approx([2])


def test_pandas_fixed_format_reads_booleans_and_durations(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        frame = file.create_group("frame")
        frame.attrs.update(pandas_type="frame", nblocks=2)
        frame.update(axis0=[b"wait", b"y"], axis1=[0, 1], block0_items=[b"wait"], block1_items=[b"y"])
        frame["block0_values"] = [[0], [43_200 * 10**9]]
        frame["block0_values"].attrs["value_type"] = "timedelta64"
        bitfield_dataset = h5py.h5d.create(
            frame.id, b"block1_values", h5py.h5t.STD_B8LE, h5py.h5s.create_simple((2, 1))
        )
        bitfield_dataset.write(h5py.h5s.ALL, h5py.h5s.ALL, np.array([[1], [0]], np.uint8), h5py.h5t.STD_B8LE)
    shard = read_local_shard(tmp_path / "a.h5")
    assert to_dense_array(shard).tolist() == [[0], [0.5]] and shard.y.tolist() == [1, 0]
