"""A writer that is interrupted or runs out of disk space leaves the output directory unchanged."""

import os
import resource
import signal
import subprocess
import sys
import time

import numpy as np
import pytest

from tests.support.harness import TIMEOUT_SECONDS, launch_python, save_dataset


def list_file_names(directory):
    return sorted(path.name for path in directory.iterdir())


@pytest.mark.parametrize(
    "command", ["convert a.svm", "convert a.csv", "convert a.h5", "predict model.h5 a.h5", "train a.h5"]
)
def test_full_disk_prints_one_error(cli, command):
    (cli.work_directory / "a.svm").write_text("1 1:0.5 7:0.25\n" * 50_000)
    (cli.work_directory / "a.csv").write_text("y,a\n" + "".join(f"class{row % 3},{row}\n" for row in range(200_000)))
    X = np.random.default_rng(0).normal(size=(3000, 3))
    cli.run("train", save_dataset(cli.work_directory / "a.h5", X, X[:, 0] > X[:, 1] ** 2), "-o", "model.h5")
    (cli.work_directory / "out.h5").write_text("earlier")
    original_names = list_file_names(cli.work_directory)
    (name, *arguments) = command.split()

    def limit_file_size():
        max_file_bytes = 200_000 if "csv" in command else 3000  # a table's first lines are copied to a scratch file
        resource.setrlimit(resource.RLIMIT_FSIZE, (max_file_bytes, max_file_bytes))

    result = launch_python(
        0, "-m", f"mpilin.{name}", *arguments, "-o", "out.h5", cwd=cli.work_directory, preexec_fn=limit_file_size
    )
    assert (result.returncode, result.stderr) == (1, "mpilin: error: cannot write out.h5: File too large\n")
    assert (
        list_file_names(cli.work_directory) == original_names
        and (cli.work_directory / "out.h5").read_text() == "earlier"
    )


KILLED_WRITER_SCRIPT = """
import os, sys
from contextlib import ExitStack
from mpilin.files import create_scratch_directory, replace_atomically
with ExitStack() as stack:
    for name in sys.argv[1:]:
        stack.enter_context(replace_atomically(name)).write_text("half")
    (stack.enter_context(create_scratch_directory("mpilin-scale")) / "model.h5").write_text("half")
    os._exit(0)
"""


def test_every_command_removes_the_partial_files_of_a_killed_run(cli):
    X = np.random.default_rng(0).normal(size=(50, 3))
    save_dataset(cli.work_directory / "a.h5", X, X[:, 0] > X[:, 1] ** 2)
    outputs_by_command = {
        "train a.h5 --json fit.json": ["a.model.0123abcd.h5", "a.model.checkpoint.h5", "fit.json"],
        "predict a.model.h5 a.h5 -o scores.csv --json metrics.json": ["scores.csv", "metrics.json"],
        "export a.model.h5 -o a.onnx": ["a.onnx"],
        "report a.model.h5 -o a.csv": ["a.csv"],
        "convert a.h5 -o b.h5": ["b.h5"],
        "scale --launcher false#{ranks} -- a.h5": ["scale.json", "scale.png", "mpilin-scale"],
    }
    outputs = [name for names in outputs_by_command.values() for name in names]
    launch_python(0, "-c", KILLED_WRITER_SCRIPT, *outputs[:-1], cwd=cli.work_directory, check=True)
    partial_count = len(outputs)
    for command, command_outputs in outputs_by_command.items():
        assert len(list(cli.work_directory.glob(".*.partial"))) == partial_count
        # `scale` fails because its --launcher does not exist.
        cli.run(*command.split(), status=2 if command.startswith("scale") else 0)
        partial_count -= len(command_outputs)
    assert not list(cli.work_directory.glob(".*"))


BLOCKING_CONVERSION_SCRIPT = """
import sys, time
from mpilin.cli import command, convert

def stream_then_block(*arguments, original_stream=convert.stream_dataset):
    yield from original_stream(*arguments)
    open("waiting", "w").close()
    time.sleep(200)

convert.stream_dataset = stream_then_block
sys.exit(command.run(convert.main, ["a.h5", "-o", "b.h5"]))
"""


@pytest.mark.parametrize(
    "launcher, signal_number", [([], signal.SIGTERM), ([], signal.SIGINT), (["mpirun", "-n", "2"], signal.SIGTERM)]
)
def test_signal_leaves_no_partial_file(tmp_path, launcher, signal_number):
    save_dataset(tmp_path / "a.h5", np.eye(3))
    command = [*launcher, sys.executable, "-c", BLOCKING_CONVERSION_SCRIPT]
    with subprocess.Popen(
        command,
        cwd=tmp_path,
        stdin=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # background jobs inherit an ignored SIGINT
    ) as process:
        while not (tmp_path / "waiting").exists():
            assert process.poll() is None
            time.sleep(0.05)
        assert any(name.endswith(".partial") for name in list_file_names(tmp_path))
        os.kill(process.pid, signal_number)
        _, stderr = process.communicate(timeout=TIMEOUT_SECONDS)
    assert process.returncode != 0 and "Traceback" not in stderr
    assert list_file_names(tmp_path) == ["a.h5", "waiting"]
