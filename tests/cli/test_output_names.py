"""No output overwrites an input, and no model with a default name overwrites a different model."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import h5py
import pandas as pd
import pytest
import zarr

from mpilin.cli.default_output import DefaultOutput
from tests.support.harness import TIMEOUT_SECONDS, read_datasets, save_dataset
from tests.support.reference import make_dataset

X, y = make_dataset("logistic", 120)


def read_tree(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


@pytest.fixture
def inputs(cli):
    """Create directories and files that refer to other files, and a model that is compatible with all of them."""
    table = pd.DataFrame(X).add_prefix("x").assign(y=y)
    for name in ("parts", "bare", "linked", "elsewhere"):
        (cli.work_directory / name).mkdir()
    for name in ("parts/p0.parquet", "parts/p1.parquet", "bare/000000_0", "elsewhere/p.parquet"):
        table.to_parquet(cli.work_directory / name)
    (cli.work_directory / "linked/p0.parquet").symlink_to("../elsewhere/p.parquet")
    (cli.work_directory / "alias").symlink_to("parts")
    os.link(cli.work_directory / "parts/p1.parquet", cli.work_directory / "hard.parquet")
    store = zarr.open_group(cli.work_directory / "store.zarr", mode="w")
    store["X"] = X
    store["y"] = y
    for name, rows in [("first.h5", slice(60)), ("second.h5", slice(60, None))]:
        save_dataset(cli.work_directory / name, X[rows], y[rows])
    with h5py.File(cli.work_directory / "external.h5", "w") as file:
        file.update(X=h5py.ExternalLink("first.h5", "X"), y=y[:60])
    with h5py.File(cli.work_directory / "virtual.h5", "w") as file:
        layout = h5py.VirtualLayout(X.shape, X.dtype)
        layout[:60] = h5py.VirtualSource("first.h5", "X", X[:60].shape)
        layout[60:] = h5py.VirtualSource("second.h5", "X", X[60:].shape)
        file.create_virtual_dataset("X", layout)
        file["y"] = y
    cli.run("train", "first.h5", "-o", "m.h5")


def test_outputs_that_modify_inputs_are_rejected(cli, inputs):
    original_contents = read_tree(cli.work_directory)
    for command in [
        "predict m.h5 parts -o parts/p0.parquet",
        "predict m.h5 parts -o parts/new.parquet",
        "predict m.h5 parts -o alias/new.parquet",
        "predict m.h5 alias -o parts/p0.parquet",
        "predict m.h5 parts -o hard.parquet",
        "predict m.h5 linked -o elsewhere/p.parquet",
        "predict m.h5 parts bare -o bare/scores.csv",
        "predict m.h5 store.zarr --json store.zarr/X/zarr.json",
        "predict m.h5 virtual.h5 -o second.h5",
        "report m.h5 --data bare -o bare/report.html",
        "convert bare -o bare/all.h5",
        "convert external.h5 -o first.h5",
        "train bare -o bare/model.h5",
        "train store.zarr --json store.zarr/zarr.json",
        "train store.zarr --checkpoint store.zarr/y/state.h5",
        "train parts --validation bare --json bare/fit.json",
        "train virtual.h5 -o second.h5",
    ]:
        message = cli.run(*command.split(), ranks=2, status=2).err
        assert message.count("mpilin: error:") == 1, message
        assert f"cannot write {command.split()[-1]}" in message and "input" in message, command
    assert "input directory" in cli.run_expecting_error("scale", "--json", "bare/study.json", "--", "bare")
    assert read_tree(cli.work_directory) == original_contents


def test_output_ignored_by_readers_is_allowed_in_input_directory(cli, inputs):
    for output in ("parts/scores.csv", "parts/scores.csv", "parts/_scores.parquet"):
        assert cli.predict("m.h5", "parts", "-o", output).summary["rows"] == 240


def read_penalty(path):
    return json.loads(read_datasets(path)["summary"])["l2"]


def test_rerun_uses_default_name_and_renames_different_model(cli):
    save_dataset(cli.work_directory / "data.h5", X, y)
    cli.run("train", "data.h5", "--l2", 1)
    assert "renamed" not in cli.run("train", "data.h5", "--l2", 1, ranks=3).out
    assert sorted(path.name for path in cli.work_directory.iterdir()) == ["data.h5", "data.model.h5"]
    log = cli.run("train", "data.h5", "--l2", 100, ranks=2).out
    assert "wrote data.model.h5" in log and read_penalty(cli.work_directory / "data.model.h5") == 100
    assert read_penalty(cli.work_directory / re.search(r"renamed the previous \S+ to (\S+)", log)[1]) == 1


def test_concurrent_jobs_report_distinct_model_files(tmp_path):
    save_dataset(tmp_path / "data.h5", X, y)
    command = [sys.executable, "-m", "mpilin.train", "data.h5", "--l2"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    processes = {l2: subprocess.Popen([*command, str(l2)], cwd=tmp_path, text=True, **pipes) for l2 in (1, 100)}
    names = {
        l2: re.search(r"wrote (\S+)", process.communicate(timeout=TIMEOUT_SECONDS)[0])[1]
        for l2, process in processes.items()
    }
    assert {l2: read_penalty(tmp_path / name) for l2, name in names.items()} == {1: 1, 100: 100}
    assert "data.model.h5" in names.values()


def publish_text(output, result_id):
    Path(output.get_unique_path(result_id)).write_text(result_id)
    return Path(output.publish(result_id, Path.read_text))


def test_array_task_outputs_are_not_overwritten(tmp_path, monkeypatch):
    monkeypatch.setenv("SLURM_ARRAY_TASK_ID", "0")
    result_ids = ["aaaaaaaa", "bbbbbbbb", "cccccccc"]
    paths = [publish_text(DefaultOutput(str(tmp_path / "m.h5")), result_id) for result_id in result_ids]
    assert [path.read_text() for path in paths] == result_ids
    assert (tmp_path / "m.h5").read_text() == result_ids[-1]


def test_lock_is_respected_until_it_is_stale(tmp_path):
    lock = tmp_path / ".m.h5.lock"
    lock.touch()
    assert publish_text(DefaultOutput(str(tmp_path / "m.h5")), "aaaaaaaa").name == "m.aaaaaaaa.h5"
    os.utime(lock, (0, 0))
    assert publish_text(DefaultOutput(str(tmp_path / "m.h5")), "bbbbbbbb").name == "m.h5" and not lock.exists()
