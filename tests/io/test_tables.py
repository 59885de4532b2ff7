"""Reading of tables: columns, categorical levels and missing values."""

import csv
import gzip
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf

from mpilin.errors import InputError
from mpilin.io.formats.detect import open_source
from mpilin.io.formats.frame import build_frame_shard
from mpilin.io.source import ReadOptions
from mpilin.options.data import DataOptions
from mpilin.parallel.communicator import Communicator
from tests.support.harness import ROOT, read_datasets, require_public_file, save_dataset
from tests.support.reading import make_read_options, read_local_shard, to_dense_array

LEAST_SQUARES = ("--model", "least-squares")


@pytest.fixture
def table():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"age": rng.integers(18, 80, 120), "dose": rng.normal(size=120).round(2)})
    frame["town"] = np.sort(rng.choice(["Århus", "Bern", "Cork"], 120))[::-1]  # so that ranks read different levels
    frame["y"] = (0.1 * frame.age + frame.dose + (frame.town == "Bern") + rng.normal(size=120)).round(2)
    return frame


def format_csv(frame, **csv_options):
    return frame.to_csv(index=False, **csv_options)


DIALECTS = {
    "semicolons": lambda t: format_csv(t, sep=";", decimal=","),
    "tabs": lambda t: format_csv(t, sep="\t"),
    "byte-order mark": lambda t: "\ufeff" + format_csv(t),
    "crlf": lambda t: format_csv(t, lineterminator="\r\n"),
    "cr": lambda t: format_csv(t, lineterminator="\r"),
    "quoted": lambda t: format_csv(t, quoting=csv.QUOTE_ALL),
    "spaces": lambda t: format_csv(t).replace(",", ", "),
    "spaces and quotes": lambda t: format_csv(t, quoting=csv.QUOTE_NONNUMERIC).replace(",", ", "),
    "title": lambda t: "Trial of 2024\n\n" + format_csv(t),
    "title with commas": lambda t: "Trial of x, wave 2, 2024, final\nBy A, B, C, D, and E\n" + format_csv(t),
    "padded title": lambda t: "Trial,,,\n,,,\n" + format_csv(t),
    "empty rows": lambda t: format_csv(t).replace("\n3", "\n\n,,,\n  \n3") + ",,,\n",
    "upper case": lambda t: format_csv(t.rename(columns=str.upper)),
    "row names": lambda t: t.to_csv(),
    "row names as in R": lambda t: t.to_csv(index_label=False),
    "trailing commas": lambda t: format_csv(t).replace("\n", ",\n"),
}


@pytest.mark.parametrize("dialect", DIALECTS)
def test_csv_dialects_read_identically_at_any_split_offset(tmp_path, table, dialect):
    path = tmp_path / "a.csv"
    path.write_bytes(DIALECTS[dialect](table).encode())
    shard = read_local_shard(path)
    assert np.array_equal(to_dense_array(shard), pd.get_dummies(table.drop(columns="y")).to_numpy(float))
    assert np.array_equal(shard.y, table.y)
    source = open_source(str(path), make_read_options())
    for split_offset in [*range(0, 80, 3), source.size - 1]:
        batches = [*source.iterate_batches(0, split_offset), *source.iterate_batches(split_offset, source.size)]
        assert np.array_equal(np.concatenate([batch.shard.y for batch in batches]), table.y)


def write_gzip(table, path):
    path.write_bytes(gzip.compress(format_csv(table).encode()))


def write_partitioned_parquet(table, path):
    table.to_parquet(path, partition_cols=["town"])
    (path / "_SUCCESS").touch()


@pytest.mark.parametrize(
    "ranks, write_file",
    [
        (1, lambda table, path: path.write_text(format_csv(table))),
        (5, lambda table, path: path.write_text(format_csv(table))),
        (2, write_gzip),
        (2, lambda table, path: table.to_csv(path, index=False, compression="zip")),
        (4, lambda table, path: table.to_parquet(path, row_group_size=17)),
        (3, write_partitioned_parquet),
    ],
)
def test_categorical_regression_matches_statsmodels(cli, table, ranks, write_file):
    write_file(table, cli.work_directory / "it's [a]*")
    fit = cli.train("it's [a]*", *LEAST_SQUARES, "--baseline", "town=Cork", ranks=ranks)
    expected = smf.ols("y ~ age + dose + C(town, Treatment('Cork'))", table).fit().params.to_numpy()
    assert fit.model["feature_names"].tolist() == ["age", "dose", "town=Bern", "town=Århus"]
    np.testing.assert_allclose([*fit.model["intercept"], *fit.model["coef"][0]], expected[[0, 3, 4, 1, 2]], atol=1e-6)


@pytest.mark.parametrize("ranks", [1, 2, 3, 4, 5])
def test_quoted_line_breaks_do_not_split_rows(cli, table, ranks):
    table["note"] = ['say "hi",\n' + "1,2,Bern,3,x\n" * (row % 7) for row in range(len(table))]
    (cli.work_directory / "a.csv").write_text(format_csv(table).replace("Cork", 'Co"rk', 1))
    fit = cli.train("a.csv", *LEAST_SQUARES, "--drop", "note,town", ranks=ranks)
    assert fit.summary["rows"] == len(table)
    np.testing.assert_allclose(fit.model["coef"][0], smf.ols("y ~ age + dose", table).fit().params[1:], atol=1e-6)


def test_saheart_matches_published_coefficients(cli):
    path = require_public_file("tables/saheart.csv")
    fit = cli.train(path, "--y", "chd", "--drop", "row.names,adiposity,typea", "--l2", 0, ranks=3)
    expected = [0.0057607, 0.0795256, 0.1847793, 0.9391855, -0.0345434, 0.0006065, 0.0425412]
    np.testing.assert_allclose(fit.model["coef"][0], expected, atol=1e-6)


def test_adult_dataset_reads_without_header_and_skips_comment_line():
    train_shard = read_local_shard(require_public_file("tables/adult.data"), y="-1", na="?", missing="drop")
    test_shard = read_local_shard(
        require_public_file("tables/adult.test"),
        y="15",
        na="?",
        missing="drop",
        reference_features=train_shard.features,
    )
    assert (train_shard.row_count, test_shard.row_count) == (30_162, 15_060)


@pytest.mark.parametrize("row_index", [0, 5, 29_999])
def test_invalid_number_is_rejected_with_line_and_column(cli, table, row_index):
    table = pd.concat([table] * 250, ignore_index=True).astype({"age": str})
    table.loc[row_index, "age"] = "1O4"
    (cli.work_directory / "a.csv").write_text(format_csv(table))
    assert f"line {row_index + 2}, column age: '1O4'" in cli.run_expecting_error(
        "train", "a.csv", *LEAST_SQUARES, ranks=3
    )


@pytest.mark.parametrize(
    "text, options, expected",
    [
        ("a,b,label\n1,2,0\n3,4,1\n", {}, "--y. Its columns are a, b, label"),
        ("a,b,y\n1,2,0\n3,4,1\n", {"drop": "c"}, "no column c"),
        ("1,2,0\n3,4,1\n", {}, "numbered from 1 to 3"),
        ("a,a,y\n1,2,0\n3,4,1\n", {}, "2 columns named a"),
        ("a,b,y\n1,2,0\n3,4\n5,6,1\n7,8,1\n", {}, "line 3 has 2 fields"),
        ("a,b,y\n1,2,0\n3,,1\n", {}, "row 2 .* column b is missing"),
        ("a,b,y\n1,2,0\n3,4,\n", {"missing": "mean"}, "row 2 .* column y is missing"),
        ("a,b,y\n1,2,0\n3,inf,1\n", {}, "line 3, column b is infinity"),
        ("a,w,y\n1,2,0\n3,-1,1\n", {"weight": "w"}, "line 3, column w is negative"),
        ('a,b,y\n1,x,0\n1,x,0\n1,x,0\n3,"x,1\n1,x,0\n', {}, "line 5 opens a quote"),
        ("a\tb\ty\n1,234\t2\t0\n3\t4\t1\n", {}, "decimals or thousands"),
        ('a,b,y\n"$1,200.50",2,0\n$3,4,1\n', {}, "line 2, column a"),
        ("1O4,2,0\n3,4,1\n5,6,1\n", {"y": "3"}, "--header"),
        ("a,long name,y\n1,x\0x,0\n", {}, "line 2, column long name holds a NUL"),
        ("a,y\n1,no\n2," + "x" * 501, {}, "line 3, column y holds more than 500"),
        ("a,b,y\n", {}, "no rows"),
        ("", {}, "no rows"),
        ("a,b,y\n1,caf\udce9,0\n", {}, "--encoding"),
    ],
)
def test_malformed_csv_is_rejected(tmp_path, text, options, expected):
    (tmp_path / "a.csv").write_text(text, errors="surrogateescape")
    with pytest.raises(InputError, match=expected):
        read_local_shard(tmp_path / "a.csv", **options)


def test_unicode_equivalent_levels_merge_and_case_variants_warn(cli):
    (cli.work_directory / "a.csv").write_text("a,y\ncaf\u00e9,0\ncafe\u0301,1\nBar,0\nbar,1\n")
    fit = cli.train("a.csv")
    assert fit.model["feature_names"].tolist() == ["a=Bar", "a=bar", "a=caf\u00e9"]
    assert "'Bar' and 'bar' are taken as different levels" in fit.out


def test_encoding_option_reads_utf_16(tmp_path, table):
    (tmp_path / "a.csv").write_text(format_csv(table), "utf-16")
    assert read_local_shard(tmp_path / "a.csv", encoding="utf-16").features.names[-1] == "town=Århus"


def test_missing_values_are_imputed_dropped_or_passed_to_trees(tmp_path):
    path = tmp_path / "a.csv"
    path.write_text("a,b,w,y\n1,x,3,0\n,z,1,1\n5,,1,1\nNA,x,1,0\n")
    imputed_shard = read_local_shard(path, missing="mean", weight="w")
    assert imputed_shard.features.names == ["a", "b=x", "b=z", "b=(missing)"]
    assert to_dense_array(imputed_shard).tolist() == [[1, 1, 0, 0], [2, 0, 1, 0], [5, 0, 0, 1], [2, 1, 0, 0]]
    assert to_dense_array(read_local_shard(path, missing="drop", weight="w")).tolist() == [[1, 1]]
    tree_shard = read_local_shard(path, for_tree=True, weight="w")
    np.testing.assert_array_equal(tree_shard.X.values, [[1, 0], [np.nan, 1], [5, np.nan], [np.nan, 0]])
    assert tree_shard.features.levels == {1: ["x", "z"]}
    path.write_text("b,a\nz,1\nnew,2\n")
    new_shard = read_local_shard(path, for_tree=True, needs_labels=False, reference_features=tree_shard.features)
    np.testing.assert_array_equal(new_shard.X.values, [[1, 1], [2, np.nan]])


def test_columns_match_by_name_across_files_and_numeric_levels_sort_by_value(tmp_path):
    (tmp_path / "a.csv").write_text("zip,a,y\n10,1,0\n9,2,1\n")
    pd.DataFrame({"y": [1], "a": [3], "zip": [10.0]}).to_parquet(tmp_path / "b.parquet")
    shard = read_local_shard(tmp_path / "a.csv", tmp_path / "b.parquet", categorical="zip")
    assert shard.features.names == ["zip=9", "zip=10", "a"]
    assert to_dense_array(shard).tolist() == [[0, 1, 1], [1, 0, 2], [0, 1, 3]]


def test_data_frame_encoding_matches_csv_encoding(tmp_path, table):
    (tmp_path / "a.csv").write_text(format_csv(table))
    shard = build_frame_shard(
        Communicator(), table.drop(columns="y"), ReadOptions(DataOptions(), needs_labels=False, default_y="")
    )
    assert np.array_equal(to_dense_array(shard), to_dense_array(read_local_shard(tmp_path / "a.csv")))


@pytest.mark.parametrize("ranks", [1, 3])
def test_predict_matches_columns_by_name(cli, table, ranks):
    table["y"] = np.where(table.y > 5, "=1+1", "no")
    (cli.work_directory / "a.csv").write_text(format_csv(table))
    fit = cli.train("a.csv", "--missing", "drop")
    new_table = table[["town", "dose", "age"]].assign(extra="x", who=["@a", *(f"{row:04}" for row in range(1, 120))])
    new_table.loc[3:4, "town"] = "Oslo"
    new_table.loc[7, "dose"] = None
    (cli.work_directory / "b.csv").write_text(format_csv(new_table))
    stdout = cli.predict(fit.path, "b.csv", "--id", "who", "-o", "p.csv", ranks=ranks).out
    assert "2 rows have an unseen level, such as 'Oslo'" in stdout
    X = pd.get_dummies(new_table[["age", "dose", "town"]].fillna(table.dose.mean()))
    margins = X.drop(columns="town_Oslo").to_numpy(float) @ fit.model["coef"][0] + fit.model["intercept"]
    predictions = pd.read_csv(cli.work_directory / "p.csv", dtype={"who": str})
    np.testing.assert_allclose(predictions.p_no, 1 / (1 + np.exp(-margins)))
    assert predictions.who.tolist() == ["'@a", *new_table.who[1:]] and set(predictions.prediction) == {"'=1+1", "no"}
    cli.predict(fit.path, "b.csv", "--id", "who", "-o", "p.h5", ranks=ranks)
    assert read_datasets(cli.work_directory / "p.h5")["id"].tolist() == new_table.who.tolist()
    (cli.work_directory / "b.csv").write_text(format_csv(new_table.drop(columns="age")))
    assert "lacks age" in cli.run_expecting_error("predict", fit.path, "b.csv", "-o", "q.csv", ranks=ranks)


def test_unlabelled_rows_are_predicted_but_not_scored(cli, table):
    (cli.work_directory / "a.csv").write_text(format_csv(table))
    (cli.work_directory / "half.csv").write_text(format_csv(table[:60]))
    (cli.work_directory / "gaps.csv").write_text(format_csv(table.assign(y=table.y[:60])))
    model_path = cli.train("a.csv", *LEAST_SQUARES).path
    summary = cli.predict(model_path, "gaps.csv", "-o", "p.csv", ranks=2).summary
    assert summary["rmse"] == pytest.approx(cli.predict(model_path, "half.csv").summary["rmse"])
    assert len(pd.read_csv(cli.work_directory / "p.csv")) == 120


def test_reading_hdf5_imports_no_table_library(tmp_path):
    save_dataset(tmp_path / "a.h5", np.eye(2), [0, 1])
    code = "import sys, mpilin.io.formats.frame; from tests.support.reading import read_local_shard; "
    code += "read_local_shard(sys.argv[1]); "
    code += "assert not {'duckdb', 'pyarrow', 'pandas'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code, tmp_path / "a.h5"], check=True, cwd=ROOT, timeout=200)
