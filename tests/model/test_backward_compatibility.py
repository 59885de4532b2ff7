"""Files from each release load fully, predict identically and resume. tests/stored/make.py generates them."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from tests.support.harness import read_datasets

RELEASE_DIRECTORIES = sorted((Path(__file__).parents[1] / "stored").glob("v*"))
COMMANDS = {
    directory / name: arguments
    for directory in RELEASE_DIRECTORIES
    for name, arguments in json.loads((directory / "commands.json").read_text()).items()
}
CHECKPOINT_CASES = [case_path for case_path in COMMANDS if case_path.with_suffix(".finished.h5").exists()]
PREDICTION_CASES = [case_path for case_path in COMMANDS if case_path.with_suffix(".expected.h5").exists()]


def format_test_id(case_path):
    return f"{case_path.parent.name}-{case_path.name}"


@pytest.fixture(autouse=True)
def copy_inputs(cli):
    for name in ("words.svm", "table.csv", "trial.csv", "missing.csv", "centred.csv"):
        shutil.copy(RELEASE_DIRECTORIES[-1] / name, cli.work_directory)


def assert_arrays_match(actual, expected, tolerance):
    for name, values in expected.items():
        if isinstance(values, np.ndarray) and values.dtype.kind == "f":
            np.testing.assert_allclose(actual[name], values, rtol=tolerance, atol=tolerance, err_msg=name)
        elif isinstance(values, np.ndarray):
            np.testing.assert_array_equal(actual[name], values, err_msg=name)


@pytest.mark.parametrize("case_path", PREDICTION_CASES, ids=format_test_id)
def test_released_model_or_checkpoint_reproduces_predictions(cli, case_path):
    cli.predict(case_path.with_suffix(".h5"), COMMANDS[case_path][0], "-o", "out.h5", ranks=2)
    assert_arrays_match(
        read_datasets(cli.work_directory / "out.h5"), read_datasets(case_path.with_suffix(".expected.h5")), 1e-12
    )
    assert cli.run("report", case_path.with_suffix(".h5")).out


@pytest.mark.parametrize("case_path", CHECKPOINT_CASES, ids=format_test_id)
@pytest.mark.parametrize(("ranks", "options"), [(1, []), (3, ["--checkpoint", "model.checkpoint.h5"])])
def test_released_checkpoint_resumes_to_expected_result(cli, case_path, ranks, options):
    checkpoint_path = Path(shutil.copy(case_path.with_suffix(".h5"), cli.work_directory / "model.checkpoint.h5"))
    history = json.loads(read_datasets(checkpoint_path)["summary"])["history"]
    cli.run("train", *COMMANDS[case_path], *options, "-o", "model.h5", ranks=ranks)
    actual_model = read_datasets(cli.work_directory / "model.h5")
    expected_model = read_datasets(case_path.with_suffix(".finished.h5"))
    summary, expected_summary = (json.loads(model["summary"]) for model in (actual_model, expected_model))
    assert summary["history"][: len(history)] == history and not checkpoint_path.exists()
    assert summary["metrics"] == pytest.approx(expected_summary["metrics"], rel=1e-3)
    assert_arrays_match(actual_model, expected_model, 5e-3)


def test_released_checkpoint_with_a_hashed_name_resumes_and_keeps_its_seed(cli):
    case_path = RELEASE_DIRECTORIES[-1] / "resamples-stopped"
    checkpoint_path = Path(
        shutil.copy(case_path.with_suffix(".h5"), cli.work_directory / "model.checkpoint.0123abcd.h5")
    )
    assert "--seed was 0" in cli.run_expecting_error(
        "train", *COMMANDS[case_path], "--checkpoint", checkpoint_path, "--seed", 1
    )
    assert "continuing" in cli.run("train", *COMMANDS[case_path], "-o", "model.h5").out and not checkpoint_path.exists()


@pytest.mark.parametrize(
    ("converted_name", "source_arguments"),
    [("words", ["words.svm"]), ("table", ["table.csv", "--y", "amount", "--drop", "grade,day"])],
)
@pytest.mark.parametrize("release", RELEASE_DIRECTORIES, ids=lambda directory: directory.name)
def test_released_converted_file_matches_source(cli, release, converted_name, source_arguments):
    options = ["--model", "least-squares", "--l2", 1, "--tol", 1e-12]
    fit = cli.train(release / f"{converted_name}.converted.h5", *options, ranks=2)
    assert_arrays_match(fit.model, cli.train(*source_arguments, *options).model, 1e-6)
    assert cli.predict(fit.path, source_arguments[0]).summary["metrics"] == pytest.approx(fit.summary["metrics"])


def test_checkpoint_with_fold_leakage_restarts(cli):
    arguments = ["missing.csv", "--y", "amount", "--model", "least-squares", "--missing", "mean", "--path", 4]
    arguments += ["--cv", 3, "--solver", "prox-newton"]
    checkpoint_path = shutil.copy(RELEASE_DIRECTORIES[1] / "leaking-folds.h5", cli.work_directory / "state.h5")
    resumed_fit = cli.train(*arguments, "--checkpoint", checkpoint_path, ranks=2)
    assert "starting from iteration 0" in resumed_fit.out and not Path(checkpoint_path).exists()
    expected = cli.train(*arguments, "--standardize")  # the scale that the checkpoint's release chose
    np.testing.assert_allclose(resumed_fit.model["curve/mean"], expected.model["curve/mean"], rtol=1e-3)
