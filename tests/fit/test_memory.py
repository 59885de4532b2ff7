"""Memory estimates, and the rejection of jobs that exceed the memory limit."""

import json
import re
from functools import partial

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet
import pytest
import scipy.sparse

from mpilin.fit.planning.memory_estimate import estimate_peak_memory
from mpilin.fit.planning.memory_messages import build_memory_error
from mpilin.fit.planning.planner import build_problem_spec, choose_plan
from mpilin.io.source import DataStatistics
from mpilin.io.tables.level_count import estimate_level_count
from mpilin.options.rules import resolve_options
from mpilin.options.training import Options
from mpilin.parallel import cgroups, memory
from mpilin.parallel.communicator import Communicator
from tests.support.harness import launch_python, save_dataset
from tests.support.reference import make_dataset


def write_unallocated_dataset(path, row_count, feature_count):
    """Write an HDF5 dataset with unallocated chunks, which uses no disk space."""
    with h5py.File(path, "w") as file:
        file.create_dataset("X", (row_count, feature_count), np.float32, chunks=(100, feature_count))
        file.create_dataset("y", (row_count,), np.int8, chunks=(100,))
    return path


def run_dry_run(cli, *arguments, **run_kwargs):
    cli.run("train", *arguments, "--dry-run", "--json", "plan.json", **run_kwargs)
    return json.loads((cli.work_directory / "plan.json").read_text())


def measure_peak_memory(cli, rank_count, *arguments):
    """Return the largest per-rank peak memory in bytes of `train` in fresh processes."""
    result = launch_python(
        rank_count, "-m", "mpilin.train", *arguments, "--threads", 1, "--json", "run.json", cwd=cli.work_directory
    )
    assert result.returncode == 0, result.stderr
    return max(json.loads((cli.work_directory / "run.json").read_text())["peak_memory"])


def write_arrays(directory, row_count, features, classes=2):
    X = np.random.default_rng(0).random((row_count, features))
    return save_dataset(directory / "data.h5", X, (X[:, 0] * classes).astype(int))


def write_wide_table(directory, row_count):
    values = np.random.default_rng(0).integers(1000, size=(3000, row_count)) / 100
    table = pa.table({f"c{index}": column for index, column in enumerate(values)} | {"y": values[0] > 5})
    pyarrow.parquet.write_table(table, directory / "data.parquet")
    return directory / "data.parquet"


def write_high_cardinality_table(directory, row_count):
    rng = np.random.default_rng(0)
    user = np.char.add("user", rng.integers(row_count, size=row_count).astype(str))
    table = pa.table({"x": rng.random(row_count).round(3), "user": user, "y": rng.integers(2, size=row_count)})
    pyarrow.csv.write_csv(table, directory / "data.csv")
    return directory / "data.csv"


@pytest.mark.parametrize(
    ("write_input", "row_count", "ranks", "options"),
    [
        (partial(write_arrays, features=100), 400_000, 2, ["--solver", "newton", "--split", "columns"]),
        (partial(write_arrays, features=4), 2_000_000, 2, ["--solver", "gd"]),
        (partial(write_arrays, features=20, classes=60), 40_000, 1, []),
        (write_wide_table, 5000, 1, []),
        (write_high_cardinality_table, 600_000, 1, ["--solver", "newton"]),
    ],
    ids=["columns", "tall", "classes", "wide table", "levels"],
)
def test_estimate_is_within_25_percent_of_peak(cli, write_input, row_count, ranks, options):
    options = [*options, "--l2", 1, "--max-iter", 2]
    # Warm-up, since compilation uses extra memory.
    cli.train(write_input(cli.work_directory, 300), *options, ranks=ranks)
    path = write_input(cli.work_directory, row_count)
    estimate = run_dry_run(cli, path, *options, "--ranks", ranks, "--threads", 1)["estimated_memory"]
    assert estimate == pytest.approx(measure_peak_memory(cli, ranks, path, *options), rel=0.25)
    path.unlink()


@pytest.mark.parametrize("options", [["--l2", 1, "--max-iter", 1], ["--model", "tree", "--max-depth", 2]])
def test_peak_memory_decreases_with_rank_count(cli, options):
    cli.train(write_arrays(cli.work_directory, 5000, 50), *options, ranks=3)
    baseline_bytes = measure_peak_memory(cli, 3, "data.h5", *options)
    path = write_arrays(cli.work_directory, 900_000, 50)
    one_rank_bytes, three_rank_bytes = (measure_peak_memory(cli, rank_count, path, *options) for rank_count in (1, 3))
    assert three_rank_bytes - baseline_bytes < 1.25 * (one_rank_bytes - baseline_bytes) / 3
    assert run_dry_run(cli, path, *options, "--threads", 1)["estimated_memory"] == pytest.approx(
        one_rank_bytes, rel=0.25
    )
    path.unlink()


def test_streaming_peak_is_below_memory_limit(cli):
    limit_bytes = 270 << 20
    chunk = np.random.default_rng(0).random((1000, 500))
    options = ["--l2", 1, "--max-iter", 1]
    row_count = 1000 * (4 * limit_bytes // chunk.nbytes + 1)
    cli.train(
        save_dataset(path := cli.work_directory / "data.h5", chunk, chunk[:, 0] > 0.5), *options, "--solver", "lbfgs"
    )
    with h5py.File(path, "w") as file:
        file["y"], X = np.resize(chunk[:, 0] > 0.5, row_count), file.create_dataset("X", (row_count, 500), np.float64)
        for start in range(0, row_count, 1000):
            X[start : start + 1000] = chunk
    assert measure_peak_memory(cli, 1, path, *options, "--memory", f"{limit_bytes >> 20}M") < limit_bytes
    path.unlink()


@pytest.mark.parametrize("distribution", ["even", "zipf", "sorted", "identifiers", "few"])
def test_level_count_is_estimated_from_first_rows(distribution):
    rng = np.random.default_rng(0)
    row_count = 500_000
    codes = {
        "even": rng.integers(100_000, size=row_count),
        "zipf": rng.zipf(1.3, row_count),
        "sorted": np.arange(row_count) // 7,
        "identifiers": np.arange(row_count),
        "few": rng.integers(30, size=row_count),
    }[distribution]
    assert estimate_level_count(codes[:8000].astype(float), row_count) == pytest.approx(len(np.unique(codes)), rel=0.25)


def test_dry_run_plans_without_reading_data(cli):
    plan = run_dry_run(
        cli, write_unallocated_dataset(cli.work_directory / "data.h5", 10**9, 1000), "--ranks", 1024, ranks=2
    )
    assert (plan["solver"], plan["split"], plan["ranks"]) == ("newton", "rows", 1024)
    assert 1 < plan["estimated_memory"] / (4e12 / 1024) < 1.25
    assert sorted(path.name for path in cli.work_directory.iterdir()) == ["data.h5", "plan.json"]


def test_memory_error_reports_required_node_count(cli):
    message = cli.run_expecting_error(
        "train", write_unallocated_dataset(cli.work_directory / "data.h5", 10**10, 1000), ranks=2
    )
    node_count = int(re.search(r"takes ([\d,]+) such nodes", message)[1].replace(",", ""))
    assert 1 < node_count * memory.find_tightest_limit(Communicator()).total_bytes / 4e13 < 1.5


def test_empty_columns_do_not_cause_memory_error(cli):
    X, y = make_dataset("logistic")
    X = scipy.sparse.csr_matrix(X)
    X.resize(len(y), 4_000_000)
    assert cli.train(save_dataset(cli.work_directory / "data.h5", X, y), "--solver", "newton").summary["nonzeros"] == 8


@pytest.mark.parametrize(
    ("cgroup_entry", "limit_file"),
    [("0::/job/step", "job/memory.max"), ("4:memory:/job/step", "memory/job/memory.limit_in_bytes")],
)
def test_parent_cgroup_limit_applies(tmp_path, monkeypatch, cgroup_entry, limit_file):
    (tmp_path / "cgroup").write_text(f"5:cpu,cpuacct:/other\n{cgroup_entry}\n")
    (tmp_path / limit_file).parent.mkdir(parents=True)
    (tmp_path / limit_file).write_text("300000000\n")
    (tmp_path / "memory.max").write_text("max\n")
    monkeypatch.setattr(cgroups, "MEMBERSHIP_PATH", tmp_path / "cgroup")
    monkeypatch.setattr(cgroups, "ROOT", tmp_path)
    assert memory.find_tightest_limit(Communicator()) == (300_000_000, 1, "the cgroup /job")
    monkeypatch.setenv("SLURM_MEM_PER_NODE", "100")
    assert memory.find_tightest_limit(Communicator()) == (100 << 20, 1, "the SLURM allocation")


@pytest.mark.parametrize("file_name", ["data.h5", "data.csv"])
@pytest.mark.parametrize(("class_count", "expected"), [(10_001, "more than 10,000 classes"), (9000, "9,000 classes")])
def test_class_limit_is_not_masked_by_memory(cli, file_name, class_count, expected):
    x = np.random.default_rng(0).random(3 * class_count).round(2)
    y = np.arange(len(x)) % class_count
    save_dataset(cli.work_directory / "data.h5", x[:, None], y)
    pyarrow.csv.write_csv(pa.table({"x": x, "y": y}), cli.work_directory / "data.csv")
    assert expected in cli.run_expecting_error("train", file_name, "--memory", "400M", ranks=2)


def test_memory_error_reports_level_limit():
    statistics = DataStatistics(10**8, 2 * 10**7, 10**8, False, 12, False, 2, is_table=True)
    plan = choose_plan(build_problem_spec(Communicator(), resolve_options(Options()), statistics, 1))
    error = build_memory_error(plan, memory.MemoryLimit(10**9, 1, memory.MEMORY_FLAG), "", estimate_peak_memory(plan))
    assert "the limit for a category is 10,000,000 levels" in str(error)


def test_dry_run_reports_node_count_for_requested_ranks(cli):
    output = cli.run("train", write_arrays(cli.work_directory, 100, 3), "--dry-run", "--ranks", 16).out
    assert "1 such node, with --ntasks-per-node=16" in output
    node_bytes = memory.find_tightest_limit(Communicator()).total_bytes
    # Three ranks use 90% of a node's memory.
    path = write_unallocated_dataset(cli.work_directory / "vast.h5", int(16 * 0.3 * node_bytes / 4000), 1000)
    assert "6 such nodes, with --ntasks-per-node=3" in cli.run("train", path, "--dry-run", "--ranks", 16).out
    assert "--ranks 2 is too few" in cli.run("train", path, "--dry-run", "--ranks", 2).out


def test_sparse_columns_are_counted_after_reading(cli):
    X = scipy.sparse.random_array((2000, 10**6), density=5e-4, format="csr", random_state=np.random.default_rng(0))
    y = np.arange(2000) % 2
    arguments = ["train", "data.h5", "--l2", 1, "--max-iter", 1, "--solver", "newton", "--split", "columns"]
    arguments += ["--threads", 1, "--memory", "320M"]
    save_dataset(cli.work_directory / "data.h5", X, y)
    assert "the estimate before reading was lower" in cli.run_expecting_error(*arguments)
    X.indices[:] = np.concatenate([np.arange(length) for length in np.diff(X.indptr)])
    save_dataset(cli.work_directory / "data.h5", X, y)
    cli.run(*arguments)
