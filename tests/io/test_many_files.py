"""Multi-file datasets: which rank opens each file, and that the rows read are the same."""

import gzip
import json
from collections import Counter

import numpy as np
import pandas as pd
import pytest

from tests.support.harness import launch_python, read_datasets, save_dataset

RNG = np.random.default_rng(0)
X = RNG.normal(size=(1200, 3))
Y = np.round(10 * (X @ [1, 2, 3] + RNG.normal(size=len(X))))
COEF = np.linalg.lstsq(np.c_[X, np.ones(len(X))], Y)[0][:3]
FRAME = pd.DataFrame(X, columns=list("abc")).assign(y=Y)

RECORD_OPENS_SCRIPT = """
import json, os, sys
import pyarrow
from mpilin import train
from mpilin.cli import command
from mpilin.parallel.communicator import Communicator

opened_paths = []
sys.addaudithook(lambda event, arguments: event == "open" and opened_paths.append(str(arguments[0])))
pyarrow.OSFile = lambda path, original=pyarrow.OSFile: opened_paths.append(path) or original(path)
statuses = [command.run(train.main, arguments) for arguments in json.loads(sys.argv[1])]
with open(f"opens{Communicator.create_world().rank}", "w") as file:
    json.dump(opened_paths, file)
sys.exit(max(statuses))
"""


def test_rank_opens_only_files_it_reads(tmp_path):
    (tmp_path / "folder").mkdir()
    for file_index, rows in enumerate(np.split(np.arange(len(X)), 40)):
        FRAME.iloc[rows].to_csv(tmp_path / f"{file_index:02}.csv", index=False)
        FRAME.iloc[rows].to_csv(tmp_path / f"{file_index:02}.csv.gz", index=False)
        FRAME.iloc[rows].to_parquet(tmp_path / "folder" / f"{file_index:02}.parquet", index=False)
        save_dataset(tmp_path / f"{file_index:02}.h5", X[rows], Y[rows], "csc")
    np.save(tmp_path / "X.npy", X)
    np.save(tmp_path / "y.npy", Y)
    inputs = {
        extension: [f"{file_index:02}.{extension}" for file_index in range(40)] for extension in ("csv", "csv.gz", "h5")
    }
    inputs |= {"parquet": ["folder"], "labels": ["X.npy", "--labels", "y.npy"]}
    jobs = [[*paths, "--model", "least-squares", "-o", f"{input_name}.model"] for input_name, paths in inputs.items()]
    result = launch_python(4, "-c", RECORD_OPENS_SCRIPT, json.dumps(jobs), cwd=tmp_path)
    assert result.returncode == 0 and "rank 0 reads it" not in result.stdout, result.stdout + result.stderr
    for input_name in inputs:
        np.testing.assert_allclose(read_datasets(tmp_path / f"{input_name}.model")["coef"][0], COEF, atol=1e-5)
    for rank in range(4):
        opened_paths = {path.removeprefix("folder/") for path in json.loads((tmp_path / f"opens{rank}").read_text())}
        open_counts = Counter(path[3:] for path in opened_paths if path[:2].isdigit())
        assert all(9 <= open_counts[extension] <= 12 for extension in ("csv", "csv.gz", "h5")), open_counts
        assert rank == 0 or 9 <= open_counts["parquet"] <= 12
        assert ("y.npy" in opened_paths) == (rank == 0)


@pytest.mark.parametrize("ranks", [1, 2, 3, 5])
def test_mixed_format_files_preserve_row_order(cli, ranks):
    def format_libsvm_rows(rows):
        return "".join(f"{y} 0:{a} 1:{b} 2:{c}\n" for (a, b, c), y in zip(X[rows], Y[rows], strict=True)).encode()

    save_dataset(cli.work_directory / "0", X[:0], Y[:0], "csr")
    save_dataset(cli.work_directory / "1", X[:10], Y[:10].astype(int), "csr")
    (cli.work_directory / "2").write_bytes(gzip.compress(format_libsvm_rows(np.s_[10:150])))
    save_dataset(cli.work_directory / "3", X[150:1190], Y[150:1190], "csc")
    save_dataset(cli.work_directory / "4", X[:0], Y[:0], "csr")
    (cli.work_directory / "5").write_bytes(format_libsvm_rows(np.s_[1190:]))
    fit = cli.train(*"012345", "--model", "least-squares", ranks=ranks)
    np.testing.assert_allclose(fit.model["coef"][0], COEF, atol=1e-5)
    cli.predict(fit.path, *"012345", "-o", "scores.h5", ranks=ranks)
    expected = X @ fit.model["coef"][0] + fit.model["intercept"]
    np.testing.assert_allclose(read_datasets(cli.work_directory / "scores.h5")["prediction"], expected, atol=1e-9)


def test_files_with_different_datasets_are_rejected_across_ranks(cli):
    save_dataset(cli.work_directory / "a.h5", X, Y, weight=np.ones(len(X)))
    save_dataset(cli.work_directory / "b.h5", X, Y)
    assert "must both hold weight" in cli.run_expecting_error(
        "train", "a.h5", "b.h5", "--model", "least-squares", ranks=2
    )


def test_dry_run_estimates_row_count_from_file_sample(cli):
    paths = [
        save_dataset(cli.work_directory / f"{file_index}.h5", X[: 10 + file_index], Y[: 10 + file_index])
        for file_index in range(40)
    ]
    assert cli.train(*paths, "--model", "least-squares", "--dry-run", ranks=3).summary["rows"] == sum(range(10, 50))
