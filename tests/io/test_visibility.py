"""Files that differ between ranks. Each rank runs in its own directory, which simulates node-local storage."""

import json
import os
import shutil

import numpy as np
import pandas as pd

from tests.support.harness import launch_python, read_datasets, save_dataset

PER_RANK_DIRECTORY_SCRIPT = """
import json, os, sys
from mpilin.cli import command
from mpilin import train
from mpilin.parallel.communicator import Communicator
os.chdir(f"node{Communicator.create_world().rank}")
statuses = [command.run(train.main, arguments) for arguments in json.loads(sys.argv[1])]
open("statuses", "w").write(json.dumps(statuses))
"""


def run_in_rank_directories(directory, *commands):
    result = launch_python(3, "-c", PER_RANK_DIRECTORY_SCRIPT, json.dumps(commands), cwd=directory)
    assert result.returncode == 0, result.stderr
    (statuses,) = {(directory / f"node{rank}" / "statuses").read_text() for rank in range(3)}
    return json.loads(statuses), result


def test_rank_0_scatters_unshared_files_and_differing_copies_are_rejected(tmp_path):
    node_directories = [tmp_path / f"node{rank}" for rank in range(3)]
    for node_directory in node_directories:
        node_directory.mkdir()
    rng = np.random.default_rng(0)
    X = rng.normal(size=(20_000, 4))
    y = X @ [1, 2, 3, 4] + rng.normal(size=len(X))
    for storage in ("dense", "csr", "csc"):
        save_dataset(node_directories[0] / f"{storage}.h5", X, y, storage)
    pd.DataFrame(X).assign(y=y).to_csv(node_directories[0] / "table.csv", index=False)
    (node_directories[0] / "bad.svm").write_text("1 1:1\n" * 100_000 + "1 1:x\n" + "1 1:1\n" * 900_000)
    for rank, node_directory in enumerate(node_directories):
        os.utime(shutil.copy(node_directories[0] / "dense.h5", node_directory / "same.h5"), (0, 100 * rank))
        modified_X = X.copy()
        modified_X[700, 0] += rank == 2
        os.utime(save_dataset(node_directory / "differs.h5", modified_X, y), (0, 100 * rank))

    names = ["dense.h5", "csr.h5", "csc.h5", "table.csv", "same.h5", "bad.svm", "differs.h5"]
    statuses, result = run_in_rank_directories(tmp_path, *([name, "--model", "least-squares"] for name in names))
    assert statuses == [0, 0, 0, 0, 0, 2, 2], result.stderr
    assert result.stdout.count("scatters") == 5
    assert "line 100001" in result.stderr and "differs.h5 is not the same file" in result.stderr
    expected = np.linalg.lstsq(np.c_[X, np.ones(len(X))], y)[0][:4]
    for name in names[:5]:
        np.testing.assert_allclose(
            read_datasets(node_directories[0] / f"{name.split('.')[0]}.model.h5")["coef"][0], expected, atol=1e-6
        )


COUNT_CHECKSUMS_SCRIPT = """
import os
from mpilin.io.paths import visibility
from mpilin.parallel.communicator import Communicator
comm = Communicator.create_world()
read_all_flags = []
os.chdir(f"node{comm.rank // 2}")
original = visibility._compute_checksum
visibility._compute_checksum = lambda file, read_all: read_all_flags.append(read_all) or original(file, read_all)
checker = visibility.VisibilityChecker(comm, ["copied", "../shared"], lambda path: None)
assert not checker.find_inaccessible_files([0, 1])
assert comm.allgather(read_all_flags) == [[False, True], [], [False, True], []]
"""


def test_copies_are_checksummed_once_and_shared_files_never(tmp_path):
    (tmp_path / "shared").write_text("1 1:1\n")
    for node_index in range(2):
        (tmp_path / f"node{node_index}").mkdir()
        os.utime(shutil.copy(tmp_path / "shared", tmp_path / f"node{node_index}" / "copied"), (0, node_index))
    result = launch_python(4, "-c", COUNT_CHECKSUMS_SCRIPT, cwd=tmp_path)
    assert result.returncode == 0, result.stderr
