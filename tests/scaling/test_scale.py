"""Scaling studies, and the performance model that extrapolates from them."""

import json
import math
import os
import subprocess
import sys
from dataclasses import replace

import pytest

from mpilin.parallel.costs import NetworkLink
from mpilin.scaling.forecast import ScalingForecast
from mpilin.scaling.runs import RunMeasurement
from mpilin.scaling.study import ScalingStudy, resolve_link
from tests.support.harness import TIMEOUT_SECONDS, save_dataset
from tests.support.reference import make_dataset

LINK = NetworkLink(20e-6, 1e9)


def compute_expected_seconds(rank_count, row_count=1e6, link=LINK):
    """Return the total and communication seconds of a run with 100 allreduces of 1 MB."""
    communication_seconds = 100 * (
        link.latency * math.log2(rank_count) + 2e6 * (rank_count - 1) / rank_count / link.bandwidth
    )
    return 0.5 + 1e-4 * row_count / rank_count + communication_seconds, communication_seconds


def make_ideal_run(rank_count, slowdown=1):
    seconds, communication_seconds = compute_expected_seconds(rank_count)
    counts = (10, 100, 10**8, {"shared": 2e8 * (1 - 1 / rank_count), "swapped": 0})
    link = LINK if rank_count > 1 else None
    times = slowdown * seconds, slowdown * communication_seconds, seconds - communication_seconds
    return RunMeasurement(rank_count, 1, 10**6, "newton", "rows", *counts, rank_count, link, *times, slowdown > 1)


def test_simulated_runs_and_forecast_match_known_cost_model():
    runs = [make_ideal_run(1), make_ideal_run(2), make_ideal_run(4), make_ideal_run(64, slowdown=16)]
    forecast = ScalingForecast(runs)
    slow_link = NetworkLink(1e-3, 1e8)
    assert resolve_link(runs, None, None) == LINK and resolve_link(runs[:1], 1000, None) == (1e-3, 3e9)
    assert forecast.predict(1024, 1, 1e9, slow_link) == pytest.approx(compute_expected_seconds(1024, 1e9, slow_link))
    study = ScalingStudy(runs, False, slow_link)
    study.predict(forecast, [64], None)
    assert [point["predicted"] for point in study.measured_points] == [False, False, False, True]
    assert study.measured_points[2]["seconds"] == compute_expected_seconds(4)[0]
    for point in (study.measured_points[3], study.extrapolated_points[0]):
        assert point["seconds"] == pytest.approx(compute_expected_seconds(64, link=slow_link)[0])
    assert study.fastest_point["ranks"] == min(
        (2**k for k in range(17)), key=lambda n: compute_expected_seconds(n, link=slow_link)[0]
    )


def test_busy_host_is_flagged_and_does_not_inflate_predicted_efficiency():
    idle_runs = [make_ideal_run(1), make_ideal_run(2), make_ideal_run(64, slowdown=16)]
    busy_runs = [
        replace(idle_runs[0], seconds=3 * idle_runs[0].seconds),
        replace(idle_runs[1], cpu_wait_fraction=0.5),
        idle_runs[2],
    ]
    idle_study = ScalingStudy(idle_runs, False, LINK)
    busy_study = ScalingStudy(busy_runs, False, LINK)
    for study in (idle_study, busy_study):
        study.predict(ScalingForecast(idle_runs), [128], None)
        assert study.measured_points[2]["speedup"] == pytest.approx(
            compute_expected_seconds(1)[0] / compute_expected_seconds(64)[0]
        )
        assert study.extrapolated_points[0]["speedup"] == pytest.approx(
            compute_expected_seconds(1)[0] / compute_expected_seconds(128)[0]
        )
    assert [point["disturbed"] for point in busy_study.measured_points] == [True, True, False]
    assert "disturbed" in busy_study.format_table() and "disturbed" not in idle_study.format_table()


def test_streamed_run_is_flagged_and_excluded_from_forecast():
    runs = [replace(make_ideal_run(1), streamed=True, critical_path=900.0), make_ideal_run(2), make_ideal_run(4)]
    assert ScalingForecast(runs).predict(64, 1, 1e6, LINK) == pytest.approx(compute_expected_seconds(64))
    assert "Only some runs streamed" in ScalingStudy(runs, False, LINK).format_table()


def run_scale_command(directory, *arguments):
    command = [sys.executable, "-m", "mpilin.scale", *map(str, arguments)]
    return subprocess.run(command, cwd=directory, capture_output=True, text=True, timeout=TIMEOUT_SECONDS)


def test_weak_scaling_replicates_rows_and_preserves_iteration_count(tmp_path):
    save_dataset(tmp_path / "data.h5", *make_dataset("logistic", 500))
    (tmp_path / "scale.json").write_text("an earlier study")
    process = run_scale_command(
        tmp_path, "--ranks", "1,3", "--weak", "--predict", 300, "--", "data.h5", "--solver", "gd"
    )
    assert process.returncode == 0, process.stderr
    results = json.loads((tmp_path / "scale.json").read_text())
    one_rank_run, three_rank_run = results["measured"]
    assert (one_rank_run["rows"], three_rank_run["rows"], results["prediction"]["points"][0]["rows"]) == (
        500,
        1500,
        150_000,
    )
    assert (
        one_rank_run["iterations"] == three_rank_run["iterations"]
        and one_rank_run["standardize"]
        and three_rank_run["standardize"]
    )
    assert three_rank_run["efficiency"] == pytest.approx(
        one_rank_run["critical_path" if three_rank_run["predicted"] else "seconds"] / three_rank_run["seconds"]
    )
    assert one_rank_run["streamed"] is False and 0 <= one_rank_run["cpu_wait_fraction"] <= 1
    assert (
        three_rank_run["oversubscribed"] == (len(os.sched_getaffinity(0)) < 3) == ("oversubscribed" in process.stdout)
    )
    assert (
        three_rank_run["predicted"]
        == three_rank_run["oversubscribed"]
        == ("predicted by simulated run" in process.stdout)
    )
    communication_seconds = (
        three_rank_run["collectives"] * 5e-6 * math.log2(3) + sum(three_rank_run["traffic"].values()) / 3e9
    )
    simulated_seconds = three_rank_run["critical_path"] + communication_seconds
    assert three_rank_run["seconds"] == pytest.approx(
        simulated_seconds if three_rank_run["predicted"] else three_rank_run["elapsed"]
    )
    (backup_path,) = tmp_path.glob("scale.*.json")
    assert backup_path.read_text() == "an earlier study"
    assert {path.name for path in tmp_path.iterdir()} == {"data.h5", "scale.json", "scale.png", backup_path.name}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["data.h5"], "after --"),
        (["--ranks", "0,2", "--", "data.h5"], "--ranks"),
        (["--", "data.h5", "--l2", -1], "--l2"),
        (["--", "data.h5", "--checkpoint", "state.h5"], "--checkpoint"),
        (["--json", "data.h5", "--", "data.h5"], "also an input"),
        (["--launcher", "mpirun", "--", "data.h5"], "{ranks}"),
        (["--ranks", "2,3", "--weak", "--", "data.h5"], "multiple"),
    ],
)
def test_invalid_scale_arguments_are_rejected(cli, arguments, message):
    save_dataset(cli.work_directory / "data.h5", *make_dataset("logistic"))
    assert message in cli.run_expecting_error("scale", *arguments)
