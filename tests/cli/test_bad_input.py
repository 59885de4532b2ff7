"""Invalid input gives one error message and exit status 2 on every rank, and changes no file."""

import h5py
import numpy as np
import pytest

from tests.support.harness import launch_python, save_dataset
from tests.support.reference import make_dataset


@pytest.fixture
def data_path(cli):
    (cli.work_directory / "data.model.h5").write_text("an earlier model")
    return save_dataset(cli.work_directory / "data.h5", *make_dataset("logistic"), storage="csr")


@pytest.mark.parametrize("storage", ["dense", "csr", "csc"])
@pytest.mark.parametrize(("value", "name"), [(np.nan, "NaN"), (-np.inf, "-infinity")])
def test_non_finite_value_is_rejected(cli, data_path, storage, value, name):
    X, y = make_dataset("logistic")
    X[101, 5] = value
    message = cli.run_expecting_error("train", save_dataset(data_path, X, y, storage), ranks=3)
    assert "row 101, column 5" in message and name in message


@pytest.mark.parametrize("index", [8, -1, 2**32 + 1])
def test_out_of_range_index_is_rejected(cli, data_path, index):
    with h5py.File(data_path, "a") as file:
        indices = file.pop("X/indices")[:].astype(np.int64)
        indices[-1] = index
        file["X/indices"] = indices
    assert f"row 119, column {index}" in cli.run_expecting_error("train", data_path, ranks=2)


@pytest.mark.parametrize(
    ("vectors", "options", "expected"),
    [
        ({"y": np.arange(119) % 2}, [], "119"),
        ({"y": np.ones(120)}, [], "same class"),
        ({"y": np.arange(120) / 7}, [], "least-squares"),
        ({"y": np.r_[np.arange(119) % 2, np.nan]}, [], "row 119"),
        ({"weight": np.r_[np.ones(119), -1]}, [], "negative"),
        ({"weight": np.zeros(120)}, [], "weight is zero"),
        ({"y": np.r_[np.ones(119), -1]}, ["--model", "poisson"], "row 119"),
        ({"y": np.array(["a", "b"] * 60)}, ["--model", "least-squares"], "'a'"),
    ],
)
def test_invalid_labels_and_weights_are_rejected(cli, data_path, vectors, options, expected):
    X, y = make_dataset("logistic")
    assert expected in cli.run_expecting_error(
        "train", save_dataset(data_path, X, **{"y": y, **vectors}), *options, ranks=4
    )


def test_truncated_file_is_rejected(cli, data_path):
    data_path.write_bytes(data_path.read_bytes()[:-2000])
    assert "truncated" in cli.run_expecting_error("train", data_path, ranks=2)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        (["-o", "nowhere/model.h5"], "nowhere/model.h5"),
        (["-o", "data.h5"], "an input"),
        (["--json", "./data.h5"], "an input"),
        (["-o", "same", "--json", "same"], "another output"),
        (["absent.h5"], "does not exist"),
        (["--l2", "-1"], "--l2"),
        (["--tol", "nan"], "--tol"),
        (["--sovler", "gd"], "Did you mean --solver?"),
        (["--solver", "newtn"], "Did you mean newton?"),
        (["--solver", "newton", "--l1", 1], "prox-newton"),
        (["--solver", "dual-cd", "--split", "columns"], "newton"),
        (["--model", "hinge-svm", "--l2", 0], "l2 > 0"),
        (["--model", "hinge-svm", "--solver", "lbfgs"], "dual-cd"),
        (["--max-depth", 3], "tree"),
        (["--rho", 1], "admm"),
        (["-C", 1, "--l2", 1], "both"),
        (["--path", 5, "--l1", 1], "--path"),
        (["--classes", "0,2"], "--classes"),
        (["--class-weight", "7=2"], "--class-weight"),
        (["--class-weight", "1=2", "--class-weight", "1=3"], "both 2 and 3"),
        (["--cv", 500], "500 rows"),
        (["--init", "data.h5"], "not an mpilin model"),
    ],
)
def test_invalid_options_are_rejected(cli, data_path, options, expected):
    assert expected in cli.run_expecting_error("train", data_path, *options, ranks=2)


def test_options_without_data_are_rejected(cli):
    assert "no DATA" in cli.run_expecting_error("train", "--l2", 1)


def test_more_features_than_rows_requires_penalty(cli):
    path = save_dataset(cli.work_directory / "data.h5", *make_dataset("least-squares", 10, 20))
    assert "--l2" in cli.run_expecting_error("train", path, "--model", "least-squares", ranks=2)


def test_mpi_job_prints_one_error_and_exits_2(tmp_path):
    result = launch_python(3, "-m", "mpilin.train", "absent.h5", cwd=tmp_path)
    assert (result.returncode, result.stderr) == (2, "mpilin: error: absent.h5 does not exist\n")


def test_exception_on_one_rank_aborts_job(tmp_path):
    program = "from mpilin.cli import command; command.run(lambda comm, _: comm.allreduce_sum(1 / (comm.rank - 1)))"
    result = launch_python(3, "-c", program, cwd=tmp_path)
    assert result.returncode == 1 and "ZeroDivisionError" in result.stderr
