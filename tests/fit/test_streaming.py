"""Streamed fits of data that exceeds --memory match in-memory fits."""

import gzip
import os
import re
import threading
import time

import h5py
import numpy as np
import pandas as pd
import pytest
from sklearn.datasets import dump_svmlight_file
from sklearn.linear_model import LogisticRegression

from mpilin.linalg.storage.blocks import make_dense
from mpilin.linalg.storage.scratch import ScratchFile
from mpilin.linalg.storage.streamed import StreamContext, StreamedBlock
from tests.support.harness import read_datasets, save_dataset
from tests.support.streaming import build_tight_memory_option


def make_data(row_count=8000, feature_count=150, density=1.0, seed=0):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(row_count, feature_count)) * (rng.random((row_count, feature_count)) < density)
    return X, X[:, :8] @ np.linspace(-1, 1, 8) + rng.logistic(size=row_count)


def train_in_memory_and_streamed(cli, *arguments, ranks=1, extra_bytes=200_000):
    """Return an in-memory fit on one rank and a streamed fit."""
    arguments = [*arguments, "--threads", 1 + (ranks == 2)]
    memory_option = build_tight_memory_option(cli, *arguments, ranks=ranks, extra_bytes=extra_bytes)
    in_memory_fit = cli.train(*arguments)
    streamed_fit = cli.train(*arguments, *memory_option, "--scratch", cli.work_directory, ranks=ranks)
    assert streamed_fit.summary["streamed"] and not in_memory_fit.summary["streamed"]
    assert "streaming the data" in streamed_fit.out and streamed_fit.summary["status"] == "converged"
    return in_memory_fit, streamed_fit


def assert_fits_match(in_memory_fit, streamed_fit, name="coef", tolerance=2e-4):
    assert streamed_fit.summary["objective"] == pytest.approx(in_memory_fit.summary["objective"], rel=1e-8)
    np.testing.assert_allclose(streamed_fit.model[name], in_memory_fit.model[name], atol=tolerance)


@pytest.mark.parametrize(("ranks", "storage"), [(1, "dense"), (2, "csr"), (3, "csc"), (4, "dense"), (5, "dense")])
def test_streamed_ridge_matches_scikit_learn(cli, ranks, storage):
    X, z = make_data()
    path = save_dataset(cli.work_directory / "data.h5", X, z > 0, storage)
    in_memory_fit, streamed_fit = train_in_memory_and_streamed(cli, path, "--l2", 3, "--tol", 1e-10, ranks=ranks)
    assert_fits_match(in_memory_fit, streamed_fit)
    reference = LogisticRegression(C=1 / 3, tol=1e-10).fit(X, z > 0)
    np.testing.assert_allclose(streamed_fit.model["coef"], reference.coef_, atol=1e-4)
    assert streamed_fit.summary["gap"] <= 1e-10 and 3 < streamed_fit.summary["passes"] < 50


@pytest.mark.parametrize(("ranks", "feature_count", "storage"), [(1, 150, "dense"), (3, 2500, "csr")])
def test_streamed_hinge_svm_matches_in_memory_fit(cli, ranks, feature_count, storage):
    X, z = make_data(4000, feature_count, 150 / feature_count)
    path = save_dataset(cli.work_directory / "data.h5", X, z > 0, storage)
    in_memory_fit, streamed_fit = train_in_memory_and_streamed(
        cli, path, "--model", "hinge-svm", "--l2", 100, "--tol", 1e-5, ranks=ranks
    )
    assert streamed_fit.summary["solver"] == "multipliers" and streamed_fit.summary["gap"] <= 1e-5
    assert streamed_fit.summary["objective"] == pytest.approx(in_memory_fit.summary["objective"], rel=1e-5)


def test_cached_chunks_are_read_once(tmp_path):
    X = make_data(400, 10)[0]
    streaming = StreamContext(str(tmp_path), X.nbytes // 8, os.sched_getaffinity(0), available_bytes=X.nbytes / 2)
    stream = StreamedBlock.write_to_scratch(streaming, ScratchFile(str(tmp_path)), make_dense(X))
    assert not list(tmp_path.iterdir())  # so SIGKILL cannot leave a scratch file
    first_pass, second_pass = ([block.values for _, block in stream.iterate_chunks()] for _ in range(2))
    assert [first_chunk is second_chunk for first_chunk, second_chunk in zip(first_pass, second_pass, strict=True)] == [
        True
    ] * 4 + [False] * 4
    np.testing.assert_array_equal(np.vstack(second_pass), X)
    assert streaming.pass_count == 2


@pytest.mark.parametrize("options", [["--intercept", "penalized", "--standardize"], ["--unpenalized", "x1,x5"]])
def test_column_transforms_apply_in_every_pass(cli, options):
    X, z = make_data()
    X[:, 3] += 0 if "--intercept" in options else 1e4
    X[::7, 2] = np.nan
    path = save_dataset(cli.work_directory / "data.h5", X, np.digitize(z, [-1, 1]), weight=np.arange(len(z)) % 3)
    assert_fits_match(
        *train_in_memory_and_streamed(cli, path, "--l2", 3, "--tol", 1e-10, "--missing", "drop", *options, ranks=3)
    )


@pytest.mark.parametrize(("ranks", "storage"), [(1, "dense"), (3, "csr")])
def test_lasso_path_takes_fewer_passes_than_penalties(cli, ranks, storage):
    X, z = make_data(1500, 2500, 0.5)
    path = save_dataset(cli.work_directory / "data.h5", X, z > 0, storage)
    arguments = [path, "--path", 30, "--path-ratio", 0.35, "--tol", 1e-9]
    in_memory_fit, streamed_fit = train_in_memory_and_streamed(
        cli, *arguments, ranks=ranks, extra_bytes=10_000_000 // ranks
    )
    assert_fits_match(in_memory_fit, streamed_fit)
    np.testing.assert_array_equal(streamed_fit.model["path/coef/indices"], in_memory_fit.model["path/coef/indices"])
    assert streamed_fit.summary["solvers"] == ["screening"] and streamed_fit.summary["passes"] < 20


@pytest.mark.parametrize("options", [["--lower", 0], ["--model", "cox", "--event", "event"]])
def test_streaming_supports_bounds_and_cox(cli, options):
    X, z = make_data()
    path = save_dataset(
        cli.work_directory / "data.h5", X, np.exp(z) if "cox" in options else z > 0, event=np.arange(len(z)) % 3 > 0
    )
    assert_fits_match(*train_in_memory_and_streamed(cli, path, "--l1", 30, "--tol", 1e-10, *options))


def test_oversized_working_set_falls_back_to_lbfgs(cli):
    X, z = make_data()
    in_memory_fit, streamed_fit = train_in_memory_and_streamed(
        cli, save_dataset(cli.work_directory / "data.h5", X, z), "--model", "least-squares", "--l1", 20, "--tol", 1e-10
    )
    assert_fits_match(in_memory_fit, streamed_fit)
    assert streamed_fit.summary["solvers"][:2] == ["screening", "lbfgs"]


@pytest.mark.parametrize("options", [["--cv", 3], ["--validation", "other.h5"]])
def test_streamed_model_selection_matches_in_memory_fit(cli, options):
    for seed, name in enumerate(("data.h5", "other.h5")):
        X, z = make_data(2000, 800, seed=seed)
        save_dataset(cli.work_directory / name, X, z > 0)
    in_memory_fit, streamed_fit = train_in_memory_and_streamed(
        cli, "data.h5", "--path", 6, "--path-ratio", 0.2, "--tol", 1e-9, *options, ranks=2, extra_bytes=3_500_000
    )
    assert_fits_match(in_memory_fit, streamed_fit)
    assert streamed_fit.summary["metrics"] == pytest.approx(in_memory_fit.summary["metrics"], rel=1e-4)
    assert ("streaming the validation data" in streamed_fit.out) == ("other.h5" in options)


def test_streamed_table_with_missing_values_matches_in_memory_fit(cli):
    X, z = make_data(6000, 100)
    table = pd.DataFrame(X).add_prefix("x").assign(y=z > 0, w=np.arange(len(z)) % 4)
    table["town"] = [f"t{row * 9 // len(z)}" for row in range(len(z))]  # each chunk has different levels
    table.loc[::11, "x2"] = np.nan
    table[:3500].to_csv(cli.work_directory / "a.csv", index=False)
    table[3500:].to_csv(
        cli.work_directory / "b.csv.gz", index=False, compression={"method": "gzip", "compresslevel": 1}
    )
    input_arguments = ["a.csv", "b.csv.gz", "--missing", "mean"]
    in_memory_fit, streamed_fit = train_in_memory_and_streamed(
        cli, *input_arguments, "--weight", "w", "--weight-type", "frequency", "--l2", 0, "--standard-errors", ranks=3
    )
    assert_fits_match(in_memory_fit, streamed_fit, tolerance=1e-7)
    assert_fits_match(in_memory_fit, streamed_fit, "inference/error", 1e-7)
    expected = cli.predict(in_memory_fit.path, *input_arguments, "-o", "held.h5")
    message = cli.run_expecting_error("predict", in_memory_fit.path, *input_arguments, "--memory", "1M", ranks=2)
    memory_limit = re.search(r"--memory (\d+M)", message)[1]
    actual = cli.predict(
        in_memory_fit.path,
        *input_arguments,
        "-o",
        "streamed.h5",
        "--memory",
        memory_limit,
        "--scratch",
        cli.work_directory,
        ranks=2,
    )
    assert "streaming" in actual.out and actual.summary["metrics"] == pytest.approx(expected.summary["metrics"])
    np.testing.assert_allclose(
        *(read_datasets(cli.work_directory / name)["probability"] for name in ("held.h5", "streamed.h5"))
    )


def test_compressed_text_leaves_no_scratch_files(cli):
    X, z = make_data(density=0.9)
    X[:4000] = X[:4000] > 0  # the first chunks are binary
    with gzip.open(cli.work_directory / "data.svm.gz", "wb", compresslevel=1) as file:
        dump_svmlight_file(X, z > 0, file)
    assert_fits_match(*train_in_memory_and_streamed(cli, "data.svm.gz", "--l2", 30, "--tol", 1e-10, ranks=2))
    assert not list(cli.work_directory.glob("mpilin*"))
    memory_option = build_tight_memory_option(cli, "data.svm.gz", "--l2", 30)
    assert "/dev/shm is memory" in cli.run_expecting_error(
        "train", "data.svm.gz", "--l2", 30, *memory_option, "--scratch", "/dev/shm"
    )
    assert "nowhere does not exist" in cli.run_expecting_error(
        "train", "data.svm.gz", "--l2", 30, *memory_option, "--scratch", "nowhere"
    )


def test_insufficient_scratch_space_is_rejected(cli):
    with h5py.File(cli.work_directory / "vast.h5", "w") as file:
        file.create_dataset("X", (10**7, 10**6), np.float32, chunks=(1, 10**6), compression="gzip")
        file.create_dataset("y", (10**7,), np.int8, chunks=True)
    message = cli.run_expecting_error("train", "vast.h5", "--l2", 1, "--scratch", cli.work_directory, ranks=2)
    assert "40,000.0 GB of scratch space" in message


@pytest.mark.parametrize(("ranks", "storage"), [(1, "dense"), (3, "csr")])
def test_streamed_tree_matches_in_memory_tree(cli, ranks, storage):
    X, z = make_data(density=0.7)
    X[:, :4] = X[:, :4].round(1)
    path = save_dataset(cli.work_directory / "data.h5", X, z > 0, storage)
    in_memory_fit, streamed_fit = train_in_memory_and_streamed(
        cli, path, "--model", "tree", "--max-depth", 5, ranks=ranks
    )
    for name in ("feature", "threshold", "value"):
        np.testing.assert_array_equal(streamed_fit.model[f"tree/{name}"], in_memory_fit.model[f"tree/{name}"])


def test_unsupported_streaming_options_report_cause(cli):
    X, z = make_data()
    path = save_dataset(cli.work_directory / "data.h5", X, z > 0)
    arguments = ["train", path, "--l2", 1, *build_tight_memory_option(cli, path, "--l2", 1, ranks=2)]
    assert "those that can: lbfgs, newton" in cli.run_expecting_error(*arguments, "--solver", "dual-cd", ranks=2)
    assert "with its unit" in cli.run_expecting_error(*arguments[:-1], "500")
    required_memory = re.search(
        r"still need --memory (\d+M)", cli.run_expecting_error(*arguments[:-1], "50M", ranks=2)
    )[1]
    assert cli.train(*arguments[1:-1], required_memory, ranks=2).summary["streamed"]


@pytest.mark.parametrize("change", ["truncated", "changed"])
def test_input_modified_during_training_is_reported(cli, change):
    X, z = make_data()
    path = save_dataset(cli.work_directory / "data.h5", X, z > 0)
    arguments = [path, "--l2", 1, "--solver", "gd", "--step", 1e-9, "--checkpoint", "state.h5", "--max-seconds", 100]

    def modify_input_after_checkpoint():
        deadline = time.monotonic() + 100
        while not (cli.work_directory / "state.h5").exists() and time.monotonic() < deadline:
            time.sleep(0.02)
        os.truncate(path, 5_000_000) if change == "truncated" else os.utime(path)

    memory_option = build_tight_memory_option(cli, *arguments, ranks=3)
    threading.Thread(target=modify_input_after_checkpoint).start()
    result = cli.train(*arguments, *memory_option, ranks=3, status=2)
    assert result.err.count(f"data.h5 was {change} while") == 1 and result.model is None


@pytest.mark.parametrize(
    ("options", "solver", "ranks"),
    [
        ("--model least-squares --l2 5 --cv 3", "gram", 2),
        ("--model logistic --l2 5", "newton-lanes", 1),
        ("--model logistic --l1 30", "screening", 3),
    ],
)
def test_streamed_targets_match_in_memory_fit(cli, options, solver, ranks):
    X, z = make_data(20_000, 100)
    path = save_dataset(cli.work_directory / "data.h5", X, (z[:, None] > [-1, 0, 1]) * 1.0)
    in_memory_fit, streamed_fit = train_in_memory_and_streamed(
        cli, path, *options.split(), "--tol", 1e-10, ranks=ranks, extra_bytes=12_000_000 // ranks**2
    )
    assert streamed_fit.summary["solver"] == solver
    assert_fits_match(in_memory_fit, streamed_fit)
    assert streamed_fit.summary["metrics"] == pytest.approx(in_memory_fit.summary["metrics"], rel=1e-4)
    if ranks == 2:
        expected = cli.predict(streamed_fit.path, path, "-o", "held.h5")
        message = cli.run_expecting_error("predict", streamed_fit.path, path, "--memory", "1M", ranks=2)
        memory_limit = re.search(r"--memory (\d+M)", message)[1]
        actual = cli.predict(streamed_fit.path, path, "-o", "streamed.h5", "--memory", memory_limit, ranks=2)
        assert "streaming" in actual.out and actual.summary["metrics"] == pytest.approx(expected.summary["metrics"])
        np.testing.assert_allclose(
            *(read_datasets(cli.work_directory / name)["prediction"] for name in ("held.h5", "streamed.h5"))
        )


def test_streamed_resamples_match_in_memory_fit(cli):
    X, z = make_data()
    path = save_dataset(cli.work_directory / "data.h5", X, z > 0)
    fits = train_in_memory_and_streamed(cli, path, "--l2", 3, "--resample", 3, "--tol", 1e-10, ranks=2)
    assert_fits_match(*fits, "resample/low")
