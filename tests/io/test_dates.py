"""Dates, timestamps and durations are converted to days."""

import datetime

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from pyarrow.parquet import write_table

from mpilin import LinearRegressor
from mpilin.data.shard import Features
from mpilin.errors import InputError
from mpilin.io.tables.times import is_time_column, parse_time_candidates
from tests.support.harness import launch_python
from tests.support.reading import read_local_shard, to_dense_array

DATES = pd.Series(pd.date_range("2024-03-04", periods=40))
EPOCH_DAYS = 19786.0 + np.arange(40)  # `date -ud 2024-03-04 +%s` / 86400
LEAST_SQUARES = ("--model", "least-squares")


def write_date_csv(path, cells, **csv_options):
    pd.DataFrame({"when": cells, "y": np.arange(len(cells), dtype=float)}).to_csv(path, index=False, **csv_options)
    return path


@pytest.mark.parametrize(
    "date_format",
    [
        *("%Y-%m-%d", "%Y/%m/%d", "%Y%m%d", "%d.%m.%Y", "%d/%m/%Y", "%-m/%-d/%Y", "%-m/%-d/%y", "%d/%m/%y", "%d-%m-%Y"),
        *("%-d-%b-%y", "%d%b%Y", "%B %-d, %Y", "%A, %-d %B %Y", "%b. %d %Y", "%-m/%-d/%y %-I:%M %p", "%d.%m.%Y %H:%M"),
        *("%Y-%m-%dT%H:%M:%SZ", "%Y-%m-%d 05:30:00+05:30", "%Y-%m-%d 00:00:00 UTC", "%a, %d %b %Y 01:00:00 +0100"),
        *("%a %b %e %H:%M:%S %Y", "%d/%b/%Y:00:00:00 +0000", "%Y-%m-%d 09:00 Asia/Tokyo"),
    ],
)
def test_date_formats_parse_to_same_epoch_days(tmp_path, date_format):
    shard = read_local_shard(write_date_csv(tmp_path / "a.csv", DATES.dt.strftime(date_format)))
    assert to_dense_array(shard)[:, 0].tolist() == EPOCH_DAYS.tolist()


@pytest.mark.parametrize(
    "text, hours",
    [
        *(("1 days 12:00:00", 36), ("1 day, 6:00:00", 30), ("-1 days +23:00:00", -1), ("36:30:00", 36.5)),
        *(("-0:30:00", -0.5), ("P1DT1H30M", 25.5), ("1h30m", 1.5), ("90 min", 1.5), ("2 weeks", 336)),
        *(
            ("2. März 1970", 1440),
            ("2 de enero de 1970", 24),
            ("19700101063000", 6.5),
            ("1970-01-01 0:00 Etc/GMT+5", 5),
        ),
        *(("1:30 PM", 13.5), ("12:00 AM", 0), ("1970-01-01 00:00 EST", 5), ("January 2nd, 1970 at 6:00", 30)),
    ],
)
def test_durations_and_times_parse_to_days(text, hours):
    assert parse_time_candidates(text) == {hours / 24}


@pytest.mark.parametrize(
    "cells",
    [
        ["1.2.10", "1.3.11", "2.0.12"],
        ["2010-11", "2011-12", "2012-13"],
        ["3d", "2d", "5s"],
        ["May", "June", "July"],
        ["10-19", "20-29", "30-39"],
        ["555-12-1234", "555-13-1234", "123-45-6789"],
        ["12 High 2024", "13 High 2024"],
        ["never", "2 weeks", "30 minutes", "daily"],
        ["1:1", "4:3", "16:10"],
    ],
)
def test_codes_are_not_detected_as_times(cells):
    assert not is_time_column(cells)


ARROW_TIME_ARRAYS = {
    **{unit: pa.array(DATES).cast(pa.timestamp(unit)) for unit in ("s", "ms", "us", "ns")},
    "zone": pa.array(DATES.dt.tz_localize("UTC").dt.tz_convert("America/New_York")),
    "date": pa.array(DATES.dt.date),
    "duration": pa.array(DATES - pd.Timestamp(0)),
    "text": pa.array(DATES.dt.strftime("%d/%m/%Y")),
}


@pytest.mark.parametrize("type_name", ARROW_TIME_ARRAYS)
def test_arrow_time_types_read_as_days_in_parquet_and_frames(tmp_path, type_name):
    table = pa.table(
        {
            "when": pa.concat_arrays([ARROW_TIME_ARRAYS[type_name], pa.nulls(1, ARROW_TIME_ARRAYS[type_name].type)]),
            "y": np.arange(41.0),
        }
    )
    write_table(table, tmp_path / "a.parquet")
    np.testing.assert_array_equal(
        to_dense_array(read_local_shard(tmp_path / "a.parquet", for_tree=True))[:, 0], [*EPOCH_DAYS, np.nan]
    )
    for frame in (table.to_pandas(), table.to_pandas(types_mapper=pd.ArrowDtype)):
        estimator = LinearRegressor(l2=0).fit(frame[["when"]], frame.y, sample_weight=frame.when.notna())
        assert estimator.predict(pd.DataFrame({"when": [datetime.date(2025, 3, 4)]})) == pytest.approx([365])


def test_predict_uses_training_date_order(cli):
    write_date_csv(cli.work_directory / "a.csv", DATES.dt.strftime("%d.%m.%Y"))
    fit = cli.train("a.csv", *LEAST_SQUARES, ranks=3)
    assert fit.model["coef"][0] == pytest.approx([1])
    write_date_csv(cli.work_directory / "b.csv", ["01.05.2024", "2024-05-02"])
    cli.predict(fit.path, "b.csv", "-o", "p.csv")
    assert pd.read_csv(cli.work_directory / "p.csv").prediction.tolist() == pytest.approx([58, 59])
    for cell, expected_message in (("05.13.2024", "in the order dmy"), ("45355", "not a date")):
        write_date_csv(cli.work_directory / "b.csv", [cell, "02.05.2024"])
        assert expected_message in cli.run_expecting_error("predict", fit.path, "b.csv")


def test_ambiguous_date_order_requires_option(tmp_path):
    path = write_date_csv(tmp_path / "a.csv", ["03/03/2024", "04/03/2024", "05/03/2024"])
    with pytest.raises(InputError, match=r"line 3, column when: '04/03/2024'.*--date-order dmy"):
        read_local_shard(path)
    assert np.diff(to_dense_array(read_local_shard(path, date_order="dmy"))[:, 0]).tolist() == [1, 1]
    assert np.diff(to_dense_array(read_local_shard(path, date_order="mdy"))[:, 0]).tolist() == [31, 30]
    assert read_local_shard(path, categorical="when").features.count == 3


def test_date_order_is_inferred_from_last_row(tmp_path):
    path = write_date_csv(tmp_path / "a.csv", ["04/03/2024"] * 30_000 + ["13/03/2024"])
    pd.read_csv(path).to_parquet(tmp_path / "a.parquet")
    for input_path in (path, tmp_path / "a.parquet"):
        assert to_dense_array(read_local_shard(input_path))[[0, -1], 0].tolist() == [EPOCH_DAYS[0], EPOCH_DAYS[9]]


def test_invalid_date_is_rejected_with_line_and_column(tmp_path):
    with pytest.raises(InputError, match="line 42, column when: '2024-02-30' is not a date"):
        read_local_shard(write_date_csv(tmp_path / "a.csv", [*DATES.astype(str), "2024-02-30"]))


def test_dates_in_partition_keys_and_duration_labels_read_as_days(tmp_path):
    table = pd.DataFrame({"when": DATES.astype(str), "y": DATES - DATES[0]})[:5]
    table.to_parquet(tmp_path / "parts", partition_cols=["when"])
    table.to_csv(tmp_path / "a.csv", index=False)
    for shard in (read_local_shard(tmp_path / "parts"), read_local_shard(tmp_path / "a.csv")):
        assert to_dense_array(shard)[:, 0].tolist() == EPOCH_DAYS[:5].tolist() and shard.y.tolist() == [0, 1, 2, 3, 4]


@pytest.mark.parametrize("suffix, level", [("csv", "2024-03-05"), ("parquet", "2024-03-05 00:00:00.000000")])
def test_v1_date_levels_remain_categorical(tmp_path, suffix, level):
    table = pd.DataFrame({"when": DATES.dt.as_unit("us")[:3], "y": 0.0})
    getattr(table, f"to_{suffix}")(tmp_path / "a", index=False)
    schema = {"columns": ["when"], "levels": {"when": [level]}, "roles": {"y": "y"}, "baseline": {}, "means": [0]}
    shard = read_local_shard(tmp_path / "a", reference_features=Features(1, [f"when={level}"], {}, schema))
    assert to_dense_array(shard).tolist() == [[0], [1], [0]]


def test_date_order_inferred_on_one_rank_applies_to_all_ranks():
    code = """
import numpy as np, pandas as pd
from mpi4py import MPI
from mpilin import LinearRegressor
days = [[], [4, 5, 6], [7, 13]][MPI.COMM_WORLD.rank]
frame = pd.DataFrame({"when": [f"{day:02}/03/2024" for day in days]})
estimator = LinearRegressor(l2=0, comm=MPI.COMM_WORLD).fit(frame, 2.0 * np.array(days))
assert np.allclose(estimator.predict(pd.DataFrame({"when": ["01/04/2024"]})), 64)
"""
    result = launch_python(3, "-c", code)
    assert result.returncode == 0, result.stderr
