"""An interrupted run resumes at any rank count and matches an uninterrupted run."""

import json
import signal
import subprocess
import sys
import time
from itertools import cycle

import h5py
import numpy as np
import pandas as pd
import pytest

from mpilin import registry
from tests.support.harness import TIMEOUT_SECONDS, launch_python, read_datasets, save_dataset
from tests.support.reference import make_dataset
from tests.support.streaming import build_tight_memory_option

SEPARATELY_TESTED_SOLVERS = ("lar", "lars", "stagewise", "screening")  # they need least squares, or streamed data
STOP_OPTIONS = ["--max-seconds", 0]  # after one iteration
OUTPUT_OPTIONS = ["-o", "model.h5", "--json", "summary.json"]
# These options make the fit run longer than any test.
LONG_RUN_OPTIONS = [
    "--path",
    100_000,
    "--path-over",
    "l2",
    "--cv",
    9,
    "--solver",
    "newton",
    "--tol",
    1e-12,
]


def read_summary(cli):
    return json.loads((cli.work_directory / "summary.json").read_text())


def train_with_interruptions(cli, arguments, stop_count, rows_per_stop=1):
    """Interrupt after each of the first iterations, changing the rank count each time, and then run to completion."""
    rank_counts = cycle([2, 3, 1])
    history = []
    for stop_index in range(stop_count):
        cli.run("train", *arguments, *OUTPUT_OPTIONS, *STOP_OPTIONS, ranks=next(rank_counts), status=75)
        summary = read_summary(cli)
        assert (summary["status"], summary["iterations"]) == ("interrupted", (stop_index + 1) * rows_per_stop)
        assert summary["history"][: len(history)] == history and not (cli.work_directory / "model.h5").exists()
        history = summary["history"]
    assert cli.predict("model.checkpoint.h5", arguments[0]).summary["metrics"]
    cli.run("train", *arguments, *OUTPUT_OPTIONS, ranks=next(rank_counts))
    assert read_summary(cli)["history"][: len(history)] == history
    assert not (cli.work_directory / "model.checkpoint.h5").exists()
    return read_summary(cli), read_datasets(cli.work_directory / "model.h5")


@pytest.mark.parametrize("solver", [name for name in registry.SOLVERS if name not in SEPARATELY_TESTED_SOLVERS])
def test_every_solver_resumes(cli, solver):
    path = save_dataset(
        cli.work_directory / "data.h5",
        *make_dataset("logistic", 200, class_count=2 + (solver == "row-newton")),
        storage="csr",
    )
    model = "hinge-svm" if solver in ("multipliers", "interior-point") else "logistic"
    penalty = "--l1" if solver in ("prox-newton", "active-set", "cd", "bundle-cd", "shotgun") else "--l2"
    arguments = [path, "--model", model, penalty, 1, "--solver", solver, "--tol", 1e-7]
    # row-newton needs only one step.
    summary, _ = train_with_interruptions(cli, arguments, 1 if solver == "row-newton" else 2)
    expected_summary = cli.train(*arguments, ranks=1).summary
    assert summary["objective"] == pytest.approx(expected_summary["objective"], rel=2e-7)


@pytest.mark.parametrize(
    ("model", "class_count", "options", "stop_count"),
    [
        ("logistic", 2, ["--path", 4, "--tol", 1e-10], 3),
        ("logistic", 3, ["--path", 2, "--cv", 2, "--tol", 1e-10, "--standardize", "--split", "rows"], 14),
        ("svm", 3, ["--solver", "newton", "--split", "columns", "--tol", 1e-12], 7),
        ("ordinal", 4, ["--tol", 1e-12], 2),
        ("least-squares", 2, ["--solver", "lar"], 4),
        ("least-squares", 2, ["--solver", "lars", "--cv", 2], 12),
        ("least-squares", 2, ["--solver", "lars", "--split", "columns"], 4),
        ("least-squares", 2, ["--solver", "lars", "--lar-system", "distributed"], 4),
        ("least-squares", 2, ["--solver", "stagewise", "--max-iter", 30], 4),
        ("tree", 3, ["--max-depth", 4, "--local-rows", 20], 4),
        ("tree", 2, ["--max-depth", 3, "--cv", 2, "--local-rows", 0], 7),
    ],
)
def test_paths_folds_and_trees_resume(cli, model, class_count, options, stop_count):
    arguments = [
        save_dataset(cli.work_directory / "data.h5", *make_dataset(model, 200, class_count=class_count)),
        "--model",
        model,
        *options,
    ]
    summary, resumed_model = train_with_interruptions(cli, arguments, stop_count)
    uninterrupted_fit = cli.train(*arguments, ranks=2)
    assert summary["metrics"] == pytest.approx(uninterrupted_fit.summary["metrics"], rel=1e-4)
    for name, values in uninterrupted_fit.model.items():
        if isinstance(values, np.ndarray) and values.dtype.kind in "fiu":
            np.testing.assert_allclose(resumed_model[name], values, atol=1e-3, err_msg=name)


def test_checkpoint_resumes_with_another_solver(cli):
    path = save_dataset(cli.work_directory / "data.h5", *make_dataset("logistic", 200), storage="csr")
    cli.run("train", path, "--solver", "gd", *OUTPUT_OPTIONS, *STOP_OPTIONS, status=75)
    for solver in ("sgd", "dual-cd", "admm", "lbfgs"):
        cli.run("train", path, "--solver", solver, "--tol", 1e-12, *OUTPUT_OPTIONS, *STOP_OPTIONS, ranks=2, status=75)
    cli.run("train", path, *OUTPUT_OPTIONS)
    assert read_summary(cli)["objective"] == pytest.approx(cli.train(path).summary["objective"], rel=2e-6)


def test_resume_rejects_changed_data_or_objective(cli):
    X, y = make_dataset("logistic", 200)
    path = save_dataset(cli.work_directory / "data.h5", X, y)
    options = ["--checkpoint", "state.h5", *OUTPUT_OPTIONS]
    cli.run("train", path, *options, *STOP_OPTIONS, ranks=2, status=75)
    assert "--l2 was 1.0, and is now 2.0" in cli.run_expecting_error("train", path, *options, "--l2", 2, ranks=3)
    assert "--model" in cli.run_expecting_error("train", path, *options, "--model", "svm")
    perturbed_X = X.copy()
    flipped_y = y.copy()
    perturbed_X[77, 3] += 1e-6
    flipped_y[150] ^= 1
    for changed_data in [(perturbed_X, y), (X, flipped_y), (X[:, ::-1], y), (X[::-1], y[::-1]), (X[:-1], y[:-1])]:
        assert "different data" in cli.run_expecting_error(
            "train", save_dataset(cli.work_directory / "other.h5", *changed_data), *options, ranks=3
        )
    assert "different data" in cli.run_expecting_error(
        "train", save_dataset(cli.work_directory / "other.h5", X, y, weight=y + 1.0), *options
    )
    assert (
        "continuing"
        in cli.run("train", save_dataset(cli.work_directory / "same.h5", X, y, "csr"), *options, ranks=3).out
    )
    assert "continuing" not in cli.run("train", path, *options, "--l2", 2).out


def test_resumed_run_keeps_the_default_scale(cli):
    X, y = make_dataset("logistic", 200)
    X = np.column_stack([10 * X, np.arange(200) % 40 == 0])
    arguments = [save_dataset(cli.work_directory / "data.h5", X, y), "--tol", 1e-12]
    summary, _ = train_with_interruptions(cli, arguments, 1)
    assert summary["auto_scale"] and summary["objective"] == pytest.approx(cli.train(*arguments).summary["objective"])


def test_resample_resume_rejects_changed_seed(cli):
    arguments = [
        "train",
        save_dataset(cli.work_directory / "data.h5", *make_dataset("logistic", 200)),
        "--resample",
        4,
        *OUTPUT_OPTIONS,
    ]
    cli.run(*arguments, "--checkpoint", "model.checkpoint.h5", *STOP_OPTIONS, status=75)
    assert "--seed was 0, and is now 1" in cli.run_expecting_error(
        *arguments, "--checkpoint", "model.checkpoint.h5", "--seed", 1
    )
    log = cli.run(*arguments, "--seed", 1).out  # with the default name, it may be another task of a job array
    assert "continuing" not in log and "--seed was 0, and is now 1. It is kept" in log
    assert "continuing" in cli.run(*arguments, ranks=2).out


@pytest.mark.parametrize("validation", [[], ["--validation", "data.csv"]])
def test_fingerprint_ignores_rounding_in_imputed_means(cli, validation):
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.normal(size=(300, 3)), columns=list("abc")).mask(rng.random((300, 3)) < 0.1)
    table = (table - table.mean()) / table.std()
    table.insert(0, "site", rng.choice(list("pqr"), 300))
    table["y"] = table.a.fillna(0) + rng.logistic(size=300) > 0
    table.to_csv(cli.work_directory / "data.csv", index=False)
    arguments = ["data.csv", "--missing", "mean", "--l2", 1, "--solver", "newton", "--tol", 1e-12, *validation]
    arguments += ["--checkpoint", "state.h5", *OUTPUT_OPTIONS]
    cli.run("train", *arguments, *STOP_OPTIONS, ranks=2, status=75)
    for changed_table in (table.fillna({"b": 0.0}), table.assign(c=table.c.shift())):
        changed_table.to_csv(cli.work_directory / "changed.csv", index=False)
        assert "different data" in cli.run_expecting_error("train", "changed.csv", *arguments[1:], ranks=3)
    assert "continuing" in cli.run("train", *arguments, *STOP_OPTIONS, ranks=3, status=75).out
    assert "after 2 iterations" in cli.run("train", *arguments, "--threads", 2).out


@pytest.mark.parametrize(("extra_arguments", "stop_count"), [([], 2), (["--cv", 2, "--split", "rows"], 7)])
@pytest.mark.parametrize("first_storage", ["dense", "csr"])
def test_lasso_path_resumes_between_homotopy_and_descent(cli, first_storage, extra_arguments, stop_count):
    X, y = make_dataset("least-squares", 200)
    paths = [save_dataset(cli.work_directory / f"{storage}.h5", X, y, storage) for storage in ("dense", "csr")]
    first_path, second_path = paths if first_storage == "dense" else reversed(paths)
    arguments = ["--model", "least-squares", "--path", 3, "--tol", 1e-8, *extra_arguments]
    for _ in range(stop_count):
        cli.run("train", first_path, *arguments, *OUTPUT_OPTIONS, *STOP_OPTIONS, status=75)
    assert (read_summary(cli)["solver"] == "lars") == (first_storage == "dense")
    assert "continuing" in cli.run("train", second_path, *arguments, *OUTPUT_OPTIONS, ranks=2).out
    resumed_rows = read_summary(cli)["history"][stop_count:]
    assert (None, 1) not in {(row.get("fold"), row["step"]) for row in resumed_rows} or first_storage == "csr"
    expected = cli.train(first_path, *arguments)
    assert read_summary(cli)["objective"] == pytest.approx(expected.summary["objective"], rel=1e-6)
    assert read_summary(cli)["metrics"] == pytest.approx(expected.summary["metrics"], rel=1e-3)
    np.testing.assert_allclose(
        read_datasets(cli.work_directory / "model.h5")["coef"], expected.model["coef"], atol=1e-3
    )


@pytest.mark.parametrize("model", ["logistic", "least-squares"])
def test_batched_folds_resume_at_each_penalty(cli, model):
    path = save_dataset(cli.work_directory / "data.h5", *make_dataset(model, 200))
    arguments = [path, "--model", model, "--cv", 2, "--penalties", "8,4,2,1", "--tol", 1e-10]
    summary, resumed_model = train_with_interruptions(cli, arguments, 3, rows_per_stop=3)
    expected = cli.train(*arguments, "--split", "rows")
    assert summary["metrics"] == pytest.approx(expected.summary["metrics"], rel=1e-4)
    np.testing.assert_allclose(resumed_model["curve/mean"], expected.model["curve/mean"], rtol=1e-5)


def test_streamed_table_resumes_in_memory(cli):
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.normal(size=(6000, 120)).round(3)).add_prefix("x").mask(rng.random((6000, 120)) < 0.05)
    table -= table.mean()
    table["y"] = table.x0.fillna(0) + rng.normal(size=6000)
    table.to_parquet(cli.work_directory / "data.parquet")
    arguments = ["data.parquet", "--missing", "mean", "--model", "least-squares", "--path", 3, "--threads", 1]
    streaming_options = [*build_tight_memory_option(cli, *arguments), "--scratch", cli.work_directory]
    for _ in range(2):
        cli.run("train", *arguments, *streaming_options, *OUTPUT_OPTIONS, *STOP_OPTIONS, status=75)
    assert read_summary(cli)["streamed"]
    assert (
        "continuing" in cli.run("train", *arguments, *OUTPUT_OPTIONS, ranks=2).out and not read_summary(cli)["streamed"]
    )
    assert read_summary(cli)["objective"] == pytest.approx(cli.train(*arguments).summary["objective"], rel=1e-5)


def test_resume_rejects_tighter_tolerance_after_finished_stages(cli):
    arguments = [
        "train",
        save_dataset(cli.work_directory / "data.h5", *make_dataset("logistic")),
        "--path",
        3,
        *OUTPUT_OPTIONS,
    ]
    cli.run(*arguments, "--tol", 1e-2, *STOP_OPTIONS, status=75)
    assert "--tol" in cli.run_expecting_error(*arguments, "--tol", 1e-9)


def test_invalid_checkpoint_is_rejected_and_preserved(cli):
    path = save_dataset(cli.work_directory / "data.h5", *make_dataset("logistic"))
    (cli.work_directory / "notes.txt").write_text("mine")
    for name in ("notes.txt", cli.train(path).path):
        assert "not a checkpoint file" in cli.run_expecting_error("train", path, "--checkpoint", name, ranks=2)
    cli.run("train", path, *OUTPUT_OPTIONS, *STOP_OPTIONS, status=75)
    with h5py.File(cli.work_directory / "model.checkpoint.h5", "r+") as file:
        file["checkpoint/arrays"][3] ^= 1
    assert "damaged" in cli.run_expecting_error("train", path, *OUTPUT_OPTIONS, ranks=2)


def start_training(directory, rank_count, *arguments):
    launcher = ["mpirun", "-n", rank_count] if rank_count > 1 else []
    command = [*launcher, sys.executable, "-m", "mpilin.train", *arguments, *OUTPUT_OPTIONS]
    popen_kwargs = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen(list(map(str, command)), cwd=directory, **popen_kwargs)


def wait_for_exit(process):
    try:
        return process.communicate(timeout=TIMEOUT_SECONDS)[1]
    finally:
        process.kill()


@pytest.mark.parametrize(
    ("signal_number", "ranks", "trigger_text"),
    [(signal.SIGUSR1, 3, "iteration 3"), (signal.SIGTERM, 2, "mpilin 0"), (signal.SIGINT, 1, "iteration 3")],
)
def test_signal_stops_all_ranks_and_preserves_existing_model(cli, signal_number, ranks, trigger_text):
    path = save_dataset(cli.work_directory / "data.h5", *make_dataset("logistic"))
    (cli.work_directory / "model.h5").write_text("earlier")
    process = start_training(cli.work_directory, ranks, path, *LONG_RUN_OPTIONS)
    next(line for line in process.stdout if trigger_text in line)
    process.send_signal(signal_number)
    assert signal_number.name in wait_for_exit(process) and process.returncode == 75
    assert (cli.work_directory / "model.h5").read_text() == "earlier"
    iteration_count = read_summary(cli)["iterations"]
    cli.run("train", path, *LONG_RUN_OPTIONS, *OUTPUT_OPTIONS, *STOP_OPTIONS, ranks=2, status=75)
    assert read_summary(cli)["iterations"] == iteration_count + 1


def test_signal_during_numba_import_is_handled(cli):
    path = save_dataset(cli.work_directory / "data.h5", *make_dataset("logistic"))
    script = (
        "import os, runpy, signal, sys\n"
        "sys.addaudithook(lambda event, arguments: event == 'import' and arguments[0] in ('numpy', 'numba')"
        " and os.kill(os.getpid(), signal.SIGUSR1))\n"
        "runpy.run_module('mpilin.train', run_name='__main__')"
    )
    assert launch_python(2, "-c", script, path, *OUTPUT_OPTIONS, cwd=cli.work_directory).returncode == 75
    assert read_summary(cli)["iterations"] == 1


def test_help_does_not_import_numba():
    result = subprocess.run([sys.executable, "-X", "importtime", "-m", "mpilin.train", "-h"], capture_output=True)
    assert b"--checkpoint" in result.stdout and b"numba" not in result.stderr


@pytest.mark.parametrize("delay_seconds", [0.0, 0.4])
def test_checkpoint_resumes_after_sigkill(cli, delay_seconds):
    path = save_dataset(cli.work_directory / "data.h5", *make_dataset("logistic"))
    checkpoint_path = cli.work_directory / "state.h5"
    process = start_training(cli.work_directory, 1, path, *LONG_RUN_OPTIONS, "--checkpoint", checkpoint_path)
    while not checkpoint_path.exists() and process.poll() is None:
        time.sleep(0.01)
    time.sleep(delay_seconds)
    process.kill()
    wait_for_exit(process)
    output = cli.run(
        "train",
        path,
        *LONG_RUN_OPTIONS,
        "--checkpoint",
        checkpoint_path,
        *OUTPUT_OPTIONS,
        *STOP_OPTIONS,
        ranks=2,
        status=75,
    ).out
    assert "continuing" in output and read_summary(cli)["iterations"] > 1


def test_full_disk_preserves_last_checkpoint(cli):
    """A file size limit (RLIMIT_FSIZE) simulates the full disk."""
    path = save_dataset(cli.work_directory / "data.h5", *make_dataset("logistic", 200), storage="csr")
    arguments = [path, "--solver", "dual-cd", *OUTPUT_OPTIONS, *STOP_OPTIONS]
    cli.run("train", *arguments, status=75)
    original_contents = {file: file.read_bytes() for file in cli.work_directory.iterdir()}
    script = (
        "import resource, sys\n"
        "from mpilin import train\nfrom mpilin.cli import command\n"
        "from mpilin.parallel.communicator import Communicator\n"
        "Communicator.create_world()\n"
        "resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))\n"
        "sys.exit(command.run(train.main))"
    )
    result = launch_python(2, "-c", script, *arguments, cwd=cli.work_directory)
    assert (
        result.returncode == 1
        and "cannot write model.checkpoint.h5" in result.stderr
        and "Traceback" not in result.stderr
    )
    assert original_contents == {file: file.read_bytes() for file in cli.work_directory.iterdir()}


@pytest.mark.parametrize("storage", ["dense", "csc"])
def test_column_split_data_resumes_at_other_rank_counts(cli, storage):
    X, y = make_dataset("least-squares", 30, 70, density=1)
    X[:, 50] += 1000
    path = save_dataset(cli.work_directory / "data.h5", X, y, storage, factor=np.arange(70) % 40 > 0)
    arguments = [path, "--model", "least-squares", "--solver", "lars", "--max-iter", 9, "--penalty-factor", "factor"]
    _, model = train_with_interruptions(cli, arguments, 4)
    np.testing.assert_allclose(model["coef"], cli.train(*arguments).model["coef"], atol=1e-8)
