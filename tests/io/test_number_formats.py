"""CSV with formatted numbers or empty columns gives the values of the clean file, or an error message."""

import numpy as np
import pandas as pd
import pytest

from mpilin.errors import InputError
from tests.support.reading import read_local_shard, to_dense_array

VALUES = [1086.14, -0.289, 12.5, -1234567.25, 950, 2000]
FORMATTED_VALUES = [
    "1,086.14|-0.289|12.5|-1,234,567.25|950|2,000",
    "1.086,14|-0,289|12,5|-1.234.567,25|950|2.000",
    "1 086,14|-0,289|12,5|-1\u202f234\u00a0567,25|950|2 000",
    "1'086.14|-0.289|12.5|-1\u2019234\u2019567.25|950|2'000",
    "1,086.14|(0.289)|12.5|(12,34,567.25)|950|2000",
    "1086.14|\u22122.89e\u221201|12.5|1234567.25-|950|2000",
]


def write_column(path, cells, other_cell="0.5", delimiter=","):
    pd.DataFrame({"a": cells, "b": other_cell, "y": cells}).to_csv(path, index=False, sep=delimiter)
    return path


@pytest.mark.parametrize(("delimiter", "other_cell"), [(",", "0.5"), (";", "0,5")])
@pytest.mark.parametrize("formatted_values", FORMATTED_VALUES)
def test_formatted_numbers_equal_unformatted_values(tmp_path, formatted_values, delimiter, other_cell):
    shard = read_local_shard(write_column(tmp_path / "a.csv", formatted_values.split("|"), other_cell, delimiter))
    assert to_dense_array(shard).tolist() == [[value, 0.5] for value in VALUES] and shard.y.tolist() == VALUES


def test_other_columns_or_decimal_option_resolve_ambiguous_separator(tmp_path):
    cells = ["950", "1,086"]
    assert read_local_shard(write_column(tmp_path / "a.csv", cells, "0.5")).y.tolist() == [950, 1086]
    assert read_local_shard(write_column(tmp_path / "a.csv", cells, "0,5")).y.tolist() == [950, 1.086]
    assert read_local_shard(write_column(tmp_path / "a.csv", cells, "5"), decimal="point").y.tolist() == [950, 1086]


@pytest.mark.parametrize(
    ("cells", "other_cell", "expected"),
    [
        ("950|1,086", "5", "'1,086' could mark decimals or thousands"),
        ("0.25|0.75|1,086", "0.5", "line 4, column a: '1,086' .* decimals or thousands"),
        ("0,25|0,75|1.086", "0.5", "line 4, column a: '1.086' .* decimals or thousands"),
        ("(0.25)|(0.75)", "0.5", r"line 2, column a: '\(0.25\)' is not a number"),
        ("0.25|0.75|10,86.14", "0.5", "line 4, column a: '10,86.14' is not a number"),
    ],
)
def test_ambiguous_numbers_are_rejected(tmp_path, cells, other_cell, expected):
    with pytest.raises(InputError, match=expected):
        read_local_shard(write_column(tmp_path / "a.csv", cells.split("|"), other_cell))


@pytest.mark.parametrize(("file_name", "options"), [("empty.csv", []), ("empty.parquet", ["--missing", "drop"])])
def test_empty_column_is_dropped(cli, file_name, options):
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"a": rng.normal(size=30), "town": ["p", "q"] * 15, "y": rng.normal(size=30)})
    table.to_csv(cli.work_directory / "clean.csv", index=False)
    table.insert(0, "notes", None)
    table.to_csv(cli.work_directory / "empty.csv", index=False)
    table.to_parquet(cli.work_directory / "empty.parquet")
    fit = cli.train(file_name, "--model", "least-squares", *options, ranks=3)
    expected = cli.train("clean.csv", "--model", "least-squares")
    assert fit.model["feature_names"].tolist() == ["a", "town=q"]
    np.testing.assert_allclose(fit.model["coef"], expected.model["coef"], atol=1e-6)
    assert cli.predict(fit.path, "clean.csv").summary["metrics"] == pytest.approx(expected.summary["metrics"])


def test_column_empty_on_some_ranks_is_not_dropped(cli):
    (cli.work_directory / "a.csv").write_text("a,b,y\n" + "1,,0\n2,,1\n" * 20 + "3,4,1\n")
    assert "column b is missing" in cli.run_expecting_error("train", "a.csv", ranks=3)


def test_headerless_file_preserves_column_indices_after_empty_column(tmp_path):
    (tmp_path / "train.csv").write_text("0,5,7,\n1,6,9,\n")
    (tmp_path / "test.csv").write_text("5,7,\n6,9,\n")
    features = read_local_shard(tmp_path / "train.csv", y="1").features
    assert to_dense_array(
        read_local_shard(tmp_path / "test.csv", reference_features=features, needs_labels=False)
    ).tolist() == [
        [5, 7],
        [6, 9],
    ]
