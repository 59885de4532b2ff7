"""Missing markers, Unicode spellings and identifiers in text columns."""

import csv

import h5py
import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf

from mpilin import LinearRegressor
from mpilin.data.labels import build_class_labels
from mpilin.data.shard import Features
from mpilin.errors import InputError
from mpilin.parallel.communicator import Communicator
from tests.support.harness import ROOT, launch_python, read_datasets, save_dataset
from tests.support.reading import read_local_shard, to_dense_array

RNG = np.random.default_rng(0)
LEAST_SQUARES = ("--model", "least-squares")
TABLE = pd.DataFrame({"a": RNG.normal(size=60).round(3), "region": ["Asia", "Europe", "NA"] * 20})
TABLE["y"] = (TABLE.a + np.arange(60) % 3 + RNG.normal(size=60)).round(3)
ROLE_OPTIONS = [
    {},
    {"cluster": "region"},
    {"groups": "region"},
    {"strata": "region"},
    {"absorb": "region"},
    {"y": "region"},
]
NEW_YORK_SPELLINGS = ["New York", "New\u00a0York", "\uff2e\uff45\uff57 York", "New  York", "New\u200b York\ufeff"]


@pytest.mark.parametrize("role_options", ROLE_OPTIONS)
@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_ambiguous_na_requires_na_or_literal_option(tmp_path, role_options, suffix):
    path = tmp_path / f"a.{suffix}"
    getattr(TABLE, f"to_{suffix}")(path, index=False)
    with pytest.raises(InputError, match=r"(line 4|row 3).*'NA' is ambiguous.*--na NA.*--literal region"):
        read_local_shard(path, missing="drop", **role_options)
    assert read_local_shard(path, missing="drop", na="NA", **role_options).row_count == 40
    assert read_local_shard(path, missing="drop", na="NA", literal="region", **role_options).row_count == 60


@pytest.mark.parametrize("role_options", ROLE_OPTIONS)
def test_missing_marker_in_numeric_column_applies_to_text_columns(tmp_path, role_options):
    TABLE.assign(a=TABLE.a.where(TABLE.index > 0)).to_csv(tmp_path / "a.csv", index=False, na_rep="NA")
    assert read_local_shard(tmp_path / "a.csv", missing="drop", **role_options).row_count == 39


def test_na_among_region_codes_stays_ambiguous(tmp_path):
    (tmp_path / "a.csv").write_text("a,country,y\nNA,ZA,0\n1,NA,1\n2,BW,0\n")
    with pytest.raises(InputError, match="line 3, column country: 'NA' is ambiguous"):
        read_local_shard(tmp_path / "a.csv", missing="drop")


@pytest.mark.parametrize("marker", ["?", "N/A", "#N/A", "NaN", "<NA>", "\\N"])
def test_unambiguous_markers_are_missing(tmp_path, marker):
    TABLE.replace("NA", marker).to_csv(tmp_path / "a.csv", index=False)
    assert read_local_shard(tmp_path / "a.csv").features.names == [
        "a",
        "region=Asia",
        "region=Europe",
        "region=(missing)",
    ]


def test_quoting_distinguishes_literal_na_from_missing(tmp_path):
    (tmp_path / "a.csv").write_text('"","country","y"\n"1","ZA",0\n"2",NA,1\n"3","NA",0\n')
    shard = read_local_shard(tmp_path / "a.csv")
    assert shard.features.names == ["country=NA", "country=ZA", "country=(missing)"]
    assert (
        to_dense_array(shard).tolist()
        == to_dense_array(read_local_shard(tmp_path / "a.csv", reference_features=shard.features)).tolist()
    )
    assert to_dense_array(shard).tolist() == [[0, 1, 0], [0, 0, 1], [1, 0, 0]]
    TABLE.to_csv(tmp_path / "a.csv", index=False, quoting=csv.QUOTE_ALL)
    with pytest.raises(InputError, match="ambiguous"):
        read_local_shard(tmp_path / "a.csv")


def write_r_style_csv(table, path):
    path.write_text(table.to_csv(index=False, quoting=csv.QUOTE_NONNUMERIC).replace('"NA"', "NA"))


def test_r_file_matches_statsmodels_on_complete_rows(cli):
    write_r_style_csv(TABLE, cli.work_directory / "a.csv")
    fit = cli.train("a.csv", *LEAST_SQUARES, "--missing", "drop", ranks=3)
    expected = smf.ols("y ~ a + region", TABLE[TABLE.region != "NA"]).fit().params[["a", "region[T.Europe]"]]
    np.testing.assert_allclose(fit.model["coef"][0], expected, atol=1e-6)


def test_convert_preserves_literal_and_categorical_columns(cli):
    TABLE.assign(name=[f"p{row}" for row in range(60)]).to_csv(cli.work_directory / "a.csv", index=False)
    cli.run("convert", "a.csv", "--literal", "region", "--categorical", "name", "-o", "a.h5")
    assert {"region=NA", "name=p59"} <= set(read_local_shard(cli.work_directory / "a.h5").features.names)


def test_stored_levels_keep_their_codes(tmp_path):
    """The schema is as version 0.2 wrote it, with NA and two spellings of one name as levels."""
    levels = ["NA", "New York", "New\u00a0York", "San\u00a0Jose"]
    schema = {"columns": ["city"], "levels": {"city": levels}, "baseline": {}, "roles": {}, "verbatim": ["city"]}
    write_r_style_csv(pd.DataFrame({"city": [*levels, "New  York", "San Jose"], "y": 0}), tmp_path / "a.csv")
    shard = read_local_shard(
        tmp_path / "a.csv", reference_features=Features(4, [f"city={level}" for level in levels], schema=schema)
    )
    assert to_dense_array(shard).tolist() == np.eye(4)[[0, 1, 2, 3, 1, 3]].tolist()


@pytest.mark.parametrize("role_options", ROLE_OPTIONS)
def test_unicode_spellings_are_one_level(tmp_path, role_options):
    TABLE.assign(region=[*NEW_YORK_SPELLINGS, "10\u00b2", "102", "102", "102", "102"] * 6).to_csv(
        tmp_path / "a.csv", index=False
    )
    shard = read_local_shard(tmp_path / "a.csv", **role_options)
    text_columns = [values for values in shard.get_row_vectors().values() if values.dtype.kind == "U"]
    if shard.y.dtype.kind == "U":
        text_columns = [build_class_labels(Communicator(), shard).classes]
    assert set(text_columns[0] if role_options else shard.features.schema["levels"]["region"]) == {
        "New York",
        "10\u00b2",
        "102",
    }


def test_typographic_quotes_and_dashes_normalize_to_ascii(tmp_path):
    (tmp_path / "a.csv").write_text("a,y\nJohn's 18-24,0\nJohn\u2019s 18\u201324,1\n")
    assert read_local_shard(tmp_path / "a.csv").features.names == ["a=John's 18-24"]


def test_unicode_spellings_in_an_array_are_one_class(tmp_path):
    labels = build_class_labels(
        Communicator(), read_local_shard(save_dataset(tmp_path / "a.h5", np.eye(6), [*NEW_YORK_SPELLINGS, "Boston"]))
    )
    assert labels.classes.tolist() == ["Boston", "New York"] and labels.values.tolist() == [1, 1, 1, 1, 1, 0]


@pytest.mark.parametrize("options", [["--y", "region"], [*LEAST_SQUARES, "--absorb", "region"]])
def test_stored_classes_and_absorbed_levels_match_any_spelling(cli, options):
    TABLE.assign(region=["Boston", "New York"] * 30).to_csv(cli.work_directory / "a.csv", index=False)
    TABLE.assign(region=[cell for name in NEW_YORK_SPELLINGS for cell in ("Boston", name)] * 6).to_csv(
        cli.work_directory / "b.csv"
    )
    fit = cli.train("a.csv", *options)
    expected = cli.predict(fit.path, "a.csv").summary["metrics"]
    name = "absorbed/0/levels" if "--absorb" in options else "classes"
    assert read_datasets(fit.path)[name].tolist() == ["Boston", "New York"]
    with h5py.File(fit.path, "a") as file:
        file[name][1] = "New\u00a0York"
    assert cli.predict(fit.path, "b.csv", ranks=2).summary["metrics"] == pytest.approx(expected)


@pytest.mark.parametrize("options", [["--l2", 1], ["--absorb", "region"]])
def test_warning_lists_all_near_duplicate_levels(cli, options):
    levels = ["New York", "new york", "New-York", "St. Paul", "St Paul.", "A+", "A-", "A", "1.5 mg", "15 mg"]
    TABLE.assign(region=np.repeat(levels, 6)).to_csv(cli.work_directory / "a.csv", index=False)
    log = cli.train("a.csv", *LEAST_SQUARES, *options, ranks=3).out
    assert "region: 'New York' and 'New-York' and 'new york'; 'St Paul.' and 'St. Paul' are taken as different" in log


@pytest.mark.parametrize("ranks", [1, 4])
def test_identifier_is_rejected_but_two_rows_per_level_are_accepted(cli, ranks):
    table = TABLE.drop(columns="region").assign(
        zip=[f"z{row % 30}" for row in range(60)],  # unique within each of 4 ranks
        name=[f"person {row}" for row in range(60)],
        note=[f"remark {row}" if row % 2 else "ok" for row in range(60)],
    )
    table.to_csv(cli.work_directory / "a.csv", index=False)
    message = cli.run_expecting_error("train", "a.csv", *LEAST_SQUARES, ranks=ranks)
    assert "name (60 levels in 60 rows)" in message and "--drop name,note, or --categorical name,note" in message
    fit = cli.train("a.csv", *LEAST_SQUARES, "--l2", 1, "--drop", "note", "--categorical", "NAME", ranks=ranks)
    assert fit.summary["features"] == 1 + 30 + 60


def test_identifier_in_data_frame_is_rejected():
    frame = TABLE[["a", "region"]].assign(name=[f"person {row}" for row in range(60)])
    with pytest.raises(InputError, match="pass drop name"):
        LinearRegressor(l2=1).fit(frame, TABLE.y)
    assert "region=NA" in LinearRegressor(l2=1, drop="name").fit(frame, TABLE.y).model_.features.names


def test_level_traffic_is_proportional_to_distinct_levels():
    result = launch_python(4, "-m", "tests.support.programs.distinct_on_ranks", cwd=ROOT)
    assert result.returncode == 0, result.stderr


def test_classes_keep_their_spelling_and_merge_by_normal_form(cli):
    labels = ["Crohn\u2019s", "no disease", "no\u00a0disease", "Crohn\u2019s"] * 5
    rows = (f"{index % 4 in (0, 3):d},{label}\n" for index, label in enumerate(labels))
    (cli.work_directory / "table.csv").write_text("x,y\n" + "".join(rows), "utf-8")
    fit = cli.train("table.csv", ranks=3)
    assert fit.model["classes"].tolist() == labels[:2] and "different levels" not in fit.out
    assert fit.summary["metrics"]["accuracy"] == cli.predict(fit.path, "table.csv").summary["metrics"]["accuracy"] == 1
