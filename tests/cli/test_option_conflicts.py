"""Repeated options accumulate or are rejected, and an option that no input uses is rejected."""

import numpy as np
import pandas as pd
import pytest

from mpilin.cli.train import parse_arguments
from mpilin.errors import InputError
from mpilin.options.declare import override_options
from tests.support.harness import save_dataset
from tests.support.reading import read_local_shard

RNG = np.random.default_rng(0)
TABLE = pd.DataFrame({"a": RNG.normal(size=40).round(2), "b": RNG.normal(size=40).round(2), "y": [0, 1] * 20})


@pytest.mark.parametrize(
    ("option", "first_value", "second_value"),
    [
        *((f"--{name}", "a,b", "c") for name in ("drop", "categorical", "na", "literal", "unpenalized", "classes")),
        ("--class-weight", "a=1", "b=2"),
        ("--penalties", "1", "3,2"),
        ("--absorb", "a", "b"),
    ],
)
def test_list_options_accumulate(option, first_value, second_value):
    base_arguments = ["a.csv", "--model", "least-squares" if option == "--absorb" else "logistic"]
    assert parse_arguments([*base_arguments, option, first_value, option, second_value]) == parse_arguments(
        [*base_arguments, option, f"{first_value},{second_value}"]
    )


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("train a.csv --cluster a --cluster b", "--cluster takes one value, but was given both 'a' and 'b'"),
        ("train a.csv --y a --y=b", "write --y a,b"),
        ("train a.csv --standardize --no-standardize", "--standardize and --no-standardize contradict"),
        ("predict m.h5 a.csv -o p.csv --output q.csv", "--output takes one value"),
        ("convert a.csv -o p.h5 -o q.h5", "-o takes one value"),
        ("report m.h5 --top 1 --top 2", "--top takes one value"),
        ("export m.h5 -o m.onnx --step 1 --step 2", "--step takes one value"),
        ("scale --repeat 1 --repeat 2 -- a.csv", "--repeat takes one value"),
    ],
)
def test_conflicting_scalar_options_are_rejected(cli, arguments, expected):
    assert expected in cli.run_expecting_error(*arguments.split())


def test_repeating_the_same_value_is_accepted():
    assert parse_arguments(["a.csv", "--l2", "2", "--l2", "2"])[1].l2 == 2


def test_override_options_removes_every_spelling():
    arguments = ["a.csv", "--output=m.h5", "--l2", "1", "--lower", "-1", "--quiet", "b.csv", "-C2", "--l1", "3"]
    overrides = ["-o", "n.h5", "--quiet", "--l2", "4", "-C", "5"]
    assert override_options(arguments, overrides) == ["a.csv", "--lower", "-1", "b.csv", "--l1", "3", *overrides]


@pytest.fixture
def data_directory(tmp_path):
    TABLE.to_csv(tmp_path / "a.csv", index=False)
    TABLE.to_csv(tmp_path / "spaces.txt", index=False, sep=" ")
    TABLE.to_parquet(tmp_path / "a.parquet")
    np.save(tmp_path / "records.npy", TABLE.to_records(index=False))
    save_dataset(tmp_path / "a.h5", TABLE[["a", "b"]].to_numpy(), TABLE.y)
    (tmp_path / "a.svm").write_text("".join(f"{y} 0:{a} 1:{b}\n" for a, b, y in TABLE.itertuples(index=False)))
    return tmp_path


TABLE_FILES = ("a.csv", "a.parquet", "records.npy")


@pytest.mark.parametrize(
    ("name", "value", "accepting_files"),
    [
        ("x", "X", ("a.h5", "records.npy")),
        ("covariates", "c.txt", ()),
        ("keep", "k.txt", ()),
        ("drop", "a", TABLE_FILES),
        ("categorical", "a", TABLE_FILES),
        ("na", "none", TABLE_FILES),
        ("literal", "a", (*TABLE_FILES, "a.h5")),
        ("date_order", "dmy", TABLE_FILES),
        ("missing", "mean", TABLE_FILES),
        ("missing", "drop", (*TABLE_FILES, "a.h5")),
        ("header", "yes", ("a.csv",)),
        ("decimal", "point", ("a.csv",)),
        ("delimiter", ",", ("a.csv",)),
        ("encoding", "utf-8", ("a.csv", "a.svm")),
    ],
)
def test_each_format_rejects_unused_options(data_directory, name, value, accepting_files):
    for file in (*TABLE_FILES, "a.h5", "a.svm"):
        if file in accepting_files:
            assert read_local_shard(data_directory / file, **{name: value}).row_count == 40
        else:
            with pytest.raises(InputError, match=f"--{name.replace('_', '-')}.* does not apply to .*{file}"):
                read_local_shard(data_directory / file, **{name: value})


def test_option_is_accepted_if_any_input_uses_it(cli, data_directory):
    for inputs in (["spaces.txt"], ["--validation", "spaces.txt"], ["--labels", "spaces.txt", "--drop", "y"]):
        assert cli.train("a.parquet", *inputs, "--delimiter", " ", "--l2", 1, ranks=2).summary["rows"] in (40, 80)
    for inputs in (["--validation", "a.parquet"], ["--labels", "a.h5"]):
        assert "--delimiter does not apply" in cli.run_expecting_error(
            "train", "a.parquet", *inputs, "--delimiter", " ", ranks=2
        )
    assert "--x does not apply" in cli.run_expecting_error("convert", "a.csv", "--x", "X", "-o", "b.h5")


def test_predict_checks_explicit_options_but_not_inherited_ones(cli, data_directory):
    fit = cli.train("a.h5", "--labels", "a.csv", "--na", "none", "--missing", "drop")
    assert cli.predict(fit.path, "a.svm").summary["rows"] == 40
    assert "--na does not apply to a.svm" in cli.run_expecting_error(
        "predict", fit.path, "a.svm", "--na", "none", ranks=2
    )
