"""Peak resident memory stays within the smallest limit that a job accepts, for every model and procedure.

The cases are a covering design: each model, procedure, shape, storage and rank count occurs at least once.
"""

import json
import os
import re
from functools import cache

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest
import scipy.sparse

from tests.support.harness import launch_python, save_dataset

LEAST_SQUARES_OPTIONS = "--model least-squares --y z"
COX_OPTIONS = "--model cox --y positive --event event"

# Runs a command and prints each rank's peak. VmHWM, unlike ru_maxrss, excludes the parent's memory before exec.
MEASURING_SCRIPT = """
import importlib, sys
from mpilin.cli import command
from mpilin.fit.summary import read_peak_memory_bytes
status = command.run(importlib.import_module("mpilin.cli." + sys.argv[1]).main, sys.argv[2:])
sys.stdout.write(f"peak_bytes {read_peak_memory_bytes()}\\n")
sys.exit(status)
"""

SHAPES = {  # rows, features, non-zeros per row (None is dense), targets
    "thin": (400_000, 4, None, 0),
    "tall": (100_000, 60, None, 0),
    "square": (2000, 1200, None, 0),
    "fat": (12, 50_000, None, 0),
    "targets": (30_000, 20, None, 100),
    "sparse_tall": (200_000, 400, 10, 0),
    "sparse_fat": (3000, 500_000, 100, 0),
}


def write_arrays(path, row_count, feature_count, row_length, target_count):
    rng = np.random.default_rng(0)
    if row_length is None:
        X = rng.normal(size=(row_count, feature_count))
    else:
        X = scipy.sparse.random_array(
            (row_count, feature_count), density=row_length / feature_count, format="csr", random_state=rng
        )
    signal = X @ rng.normal(size=feature_count)
    z = (signal - signal.mean()) / signal.std() + rng.normal(size=row_count)
    vectors = {
        "z": z,
        "positive": np.exp(z / 3),
        "count": rng.poisson(np.exp(z / 3) * rng.gamma(2, 0.5, row_count)),
        "grade": np.digitize(z, [-1, -0.3, 0.3, 1]),
        "event": rng.random(row_count) < 0.7,
        "firm": rng.integers(row_count // 10 + 2, size=row_count),
        "feature_group": np.arange(feature_count) // 5,
        "targets": z[:, None] + rng.normal(size=(row_count, target_count)) if target_count else None,
    }
    return save_dataset(path, X, z > 0, **vectors)


def write_table(path, row_count=200_000):
    rng = np.random.default_rng(0)
    numbers = {f"x{index}": rng.normal(size=row_count) for index in range(8)}
    categories = {
        f"c{level_count}": np.char.add("l", rng.integers(level_count, size=row_count).astype(str))
        for level_count in (5, 9000)
    }
    pyarrow.parquet.write_table(pa.table(numbers | categories | {"y": numbers["x0"] > numbers["x1"]}), path)
    return path


def write_numeric_table(path, row_count=200_000):
    values = np.random.default_rng(0).normal(size=(41, row_count))
    values[1, ::7] = np.nan
    pyarrow.parquet.write_table(pa.table(list(values), ["y", *(f"x{index}" for index in range(40))]), path)
    return path


def write_genotypes(path, sample_count=4000, variant_count=40_000):
    rng = np.random.default_rng(0)
    packed_genotypes = np.array([0, 0b10101111, 0b11001011, 0b00111110, 0b11100010, 255], np.uint8)
    codes = rng.integers(len(packed_genotypes), size=sample_count * variant_count // 4, dtype=np.uint8)
    path.write_bytes(b"\x6c\x1b\x01" + packed_genotypes[codes].tobytes())
    path.with_suffix(".bim").write_text("".join(f"1 rs{index} 0 {index + 1} A G\n" for index in range(variant_count)))
    samples = (f"f{index} i{index} 0 0 1 {1 + index % 2}\n" for index in range(sample_count))
    path.with_suffix(".fam").write_text("".join(samples))
    return path


@pytest.fixture(scope="module")
def get_input(tmp_path_factory):
    directory = tmp_path_factory.mktemp("peak_memory")

    @cache
    def write_input(name):
        if name == "table":
            return write_table(directory / "table.parquet")
        if name == "numeric_table":
            return write_numeric_table(directory / "numeric.parquet")
        if name == "genotypes":
            return write_genotypes(directory / "genotypes.bed")
        return write_arrays(directory / f"{name}.h5", *SHAPES[name])

    yield write_input
    for path in directory.iterdir():
        path.unlink()


def measure_peak(cli, rank_count, *arguments, environment=None):
    """Return the largest per-rank peak memory and the output, from fresh processes that compile no kernel."""
    for _ in range(3):
        result = launch_python(rank_count, "-c", MEASURING_SCRIPT, *arguments, cwd=cli.work_directory, env=environment)
        assert result.returncode == 0, result.stderr
        if "compiling kernels" not in result.stdout:
            break
    return max(map(int, re.findall(r"peak_bytes (\d+)", result.stdout))), result.stdout


def query_min_memory_limit(cli, rank_count, arguments, is_streamed=False):
    """Return the minimum memory limit in bytes that `--dry-run` reports, rounded up to MiB."""
    cli.run("train", *arguments, "--dry-run", "--json", "plan.json", ranks=rank_count)
    plan = json.loads((cli.work_directory / "plan.json").read_text())
    return -(-plan["least_memory" if is_streamed else "required_memory"] >> 20) << 20


@pytest.mark.parametrize(
    ("input_name", "rank_count", "is_streamed", "options"),
    [
        ("thin", 1, False, "--cv 3 --path 2 --path-ratio 0.3 --groups firm --max-iter 2"),
        ("thin", 2, False, "--y grade --max-iter 2"),
        ("thin", 1, False, "--model svm --y grade --max-iter 1"),
        ("thin", 1, False, "--model ordinal --y grade --max-iter 1"),
        ("thin", 1, False, "--model negative-binomial --y count --max-iter 2"),
        ("thin", 1, False, "--model poisson --y count --absorb firm --standard-errors --cluster firm"),
        ("thin", 1, False, "--model gamma --y positive --l1 10 --resample 3 --tol 0.01"),
        ("thin", 1, False, "--model regression-tree --y z --min-leaf 2"),
        ("tall", 1, False, f"{COX_OPTIONS} --standard-errors --robust"),
        (
            "tall",
            2,
            False,
            "--model tweedie --power 1.5 --y positive --feature-groups feature_group --l1 99 --max-iter 2",
        ),
        ("tall", 1, True, "--model tree --max-depth 6"),
        ("tall", 2, True, "--model huber --y z --l2 1 --lower 0 --max-iter 1"),
        ("square", 1, False, f"{LEAST_SQUARES_OPTIONS} --standard-errors --robust"),
        ("square", 1, False, "--model hinge-svm --max-iter 2"),
        ("fat", 2, False, f"{LEAST_SQUARES_OPTIONS} --l2 1e4 --resample 60 --tol 0.01"),
        ("fat", 1, False, f"{LEAST_SQUARES_OPTIONS} --solver lar --cv 3"),
        ("targets", 2, False, "--model least-squares --y targets --l2 1 --tol 0.001"),
        ("sparse_tall", 1, True, "--l1 20 --max-iter 2"),
        ("sparse_fat", 1, False, "--cv 3 --path 2 --path-ratio 0.5"),
        ("tall", 1, False, f"--l2 1 --max-iter 1 --unpenalized {','.join(f'x{index}' for index in range(40))}"),
        ("numeric_table", 1, False, "--model least-squares --missing mean --l2 1"),
        ("numeric_table", 1, False, "--model least-squares --missing mean --l2 1 --cv 2"),
        ("table", 1, False, "--max-iter 2"),
        ("genotypes", 2, False, "--l1 50 --max-iter 2"),
    ],
)
def test_training_peak_is_within_smallest_limit(cli, get_input, input_name, rank_count, is_streamed, options):
    arguments = [get_input(input_name), *options.split(), "--threads", 1]
    limit_bytes = query_min_memory_limit(cli, rank_count, arguments, is_streamed)
    peak_bytes, output = measure_peak(
        cli, rank_count, "train", *arguments, "--memory", f"{limit_bytes >> 20}M", "-o", "model.h5"
    )
    assert ("streaming the data" in output) == is_streamed
    assert 0.6 * limit_bytes < peak_bytes <= limit_bytes


def test_validation_peak_is_within_limit(cli, get_input):
    arguments = [get_input("tall"), "--validation", get_input("tall"), "--l2", 1, "--max-iter", 1, "--threads", 1]
    # Enough for scoring, but not for a second copy of X.
    limit_bytes = query_min_memory_limit(cli, 1, arguments) + (20 << 20)
    peak_bytes, output = measure_peak(
        cli, 1, "train", *arguments, "--memory", f"{limit_bytes >> 20}M", "-o", "model.h5"
    )
    assert "streaming the validation data" in output
    assert peak_bytes <= limit_bytes


def test_prediction_peak_is_within_smallest_limit(cli, get_input):
    model = cli.train(get_input("thin"), "--y", "grade", "--max-iter", 0).path
    arguments = ["predict", model, get_input("thin"), "--y", "grade", "--threads", 1, "-o", "predictions.csv"]
    mebibytes = int(re.search(r"--memory (\d+)M", cli.run_expecting_error(*arguments, "--memory", "1M", ranks=2))[1])
    assert measure_peak(cli, 2, *arguments, "--memory", f"{mebibytes}M")[0] <= mebibytes << 20


def test_slurm_allocation_is_the_default_limit(cli, get_input):
    arguments = [get_input("tall"), *COX_OPTIONS.split(), "--l2", 1, "--max-iter", 0, "--threads", 1, "-o", "model.h5"]
    limit_bytes = query_min_memory_limit(cli, 1, arguments)
    environment = os.environ | {"SLURM_MEM_PER_NODE": str(limit_bytes >> 20)}
    assert measure_peak(cli, 1, "train", *arguments, environment=environment)[0] <= limit_bytes
    environment["SLURM_MEM_PER_NODE"] = "250"
    result = launch_python(1, "-m", "mpilin.train", *arguments, cwd=cli.work_directory, env=environment)
    assert result.returncode == 2 and "the SLURM allocation allows 262 MB" in result.stderr


def test_non_streamable_prediction_is_rejected_or_within_limit(cli, get_input):
    model = cli.train(get_input("genotypes"), "--l1", "1e4").path
    arguments = ["predict", model, get_input("genotypes"), "--threads", 1, "-o", "predictions.h5"]
    message = cli.run_expecting_error(*arguments, "--memory", "220M")
    assert "cannot stream" in message
    mebibytes = int(re.search(r"--memory (\d+)M", message)[1])
    assert measure_peak(cli, 1, *arguments, "--memory", f"{mebibytes}M")[0] <= mebibytes << 20
