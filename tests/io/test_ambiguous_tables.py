"""Ambiguous tables are reported, and the same table is read identically from different formats."""

import numpy as np
import pandas as pd
import pytest

from mpilin.errors import InputError
from tests.support.harness import read_datasets
from tests.support.reading import read_local_shard, to_dense_array

RNG = np.random.default_rng(0)
TABLE = pd.DataFrame({"a": RNG.normal(size=90).round(3), "b": RNG.normal(size=90).round(3), "y": [0, 1] * 45})


def test_frequent_text_marker_in_numeric_column_is_rejected(tmp_path):
    TABLE.assign(a=TABLE.a.astype(str).where(TABLE.index >= 55, "<0.01")).to_csv(
        path := tmp_path / "a.csv", index=False
    )
    with pytest.raises(InputError, match=r"line 2, column a: '<0.01' is not a number"):
        read_local_shard(path)
    assert np.isnan(to_dense_array(read_local_shard(path, na="<0.01", for_tree=True))[:, 0]).sum() == 55
    assert read_local_shard(path, categorical="a").features.count > 30


def test_invalid_number_in_parquet_text_column_is_reported(tmp_path):
    TABLE.assign(a=TABLE.a.astype(str).where(TABLE.index != 70, "1O4")).to_parquet(path := tmp_path / "a.parquet")
    with pytest.raises(InputError, match=r"row 71 .* column a: '1O4'"):
        read_local_shard(path)


def test_numeric_header_requires_header_option(tmp_path):
    TABLE.set_axis([400, 410, 420], axis=1).to_csv(path := tmp_path / "a.csv", index=False)
    with pytest.raises(InputError, match="--header yes"):
        read_local_shard(path, y="-1")
    assert read_local_shard(path, y="420", header="yes").row_count == 90


def test_incomplete_first_row_requires_header_option(tmp_path):
    (path := tmp_path / "a.csv").write_text("p,,\n" + "p,1.5,0\nq,2.5,1\n" * 5)
    with pytest.raises(InputError, match="line 1 could be a title"):
        read_local_shard(path, needs_labels=False, for_tree=True)
    assert read_local_shard(path, needs_labels=False, for_tree=True, header="no").row_count == 11


def test_space_aligned_columns_are_parsed(tmp_path):
    (path := tmp_path / "a.txt").write_text(TABLE.to_string(index=False) + "  \n")
    assert np.array_equal(to_dense_array(read_local_shard(path, delimiter=" ")), TABLE[["a", "b"]])


def test_class_named_na_must_be_declared(cli):
    TABLE.assign(y=["no", "yes", "NA"] * 30).to_csv(cli.work_directory / "a.csv", index=False)
    assert "--na NA" in cli.run_expecting_error("train", "a.csv", "--missing", "drop", ranks=2)
    assert cli.train("a.csv", "--na", "NA", "--missing", "drop").model["classes"].tolist() == ["no", "yes"]
    assert len(cli.train("a.csv", "--classes", "no,yes,NA").model["classes"]) == 3


@pytest.mark.parametrize(
    ("train_format", "predict_format"), [("csv", "parquet"), ("parquet", "csv"), ("csv", "semicolons")]
)
def test_booleans_and_numeric_levels_match_across_formats(cli, train_format, predict_format):
    table = TABLE.assign(a=TABLE.a > 0, b=RNG.choice([0.5, 3.0], 90), y=TABLE.a + TABLE.b > 0)
    table.to_csv(cli.work_directory / "csv", index=False)
    table.to_csv(cli.work_directory / "semicolons", index=False, sep=";", decimal=",")
    table.to_parquet(cli.work_directory / "parquet")
    fit = cli.train(train_format, "--categorical", "b")
    result = cli.predict(fit.path, predict_format)
    assert "unseen" not in result.out and result.summary["metrics"] == pytest.approx(fit.summary["metrics"])


def test_report_ranks_table_features_by_effect_and_detects_training_data(cli):
    table = TABLE.assign(a=1000 * TABLE.a, town=["p", "q", "r"] * 30)
    table.assign(y=table.a / 100 + table.b).to_csv(cli.work_directory / "a.csv", index=False)
    path = cli.train("a.csv", "--model", "least-squares", ranks=2).path
    assert read_datasets(path)["coef"][0, :2] == pytest.approx([0.01, 1])
    text = cli.run("report", path, "--top", 1, "--data", "a.csv").out
    assert "\na " in text and "\nb " not in text and "held-out" not in text
