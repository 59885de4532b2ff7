"""Integrity of the checkpoint and of the previous model under SIGKILL at random times.

Each run saves after every iteration, so that most kills interrupt a save. It resumes from the previous run's
checkpoint on one or two ranks. The final run must reach the path of an uninterrupted run.
"""

import os
import random
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

from bench.datasets import save_dataset
from bench.timing import TRAIN_COMMAND, build_launcher, run_process
from mpilin.model.file import load_model

# Prints its process ID, then trains with no interval between saves.
FREQUENT_SAVE_PROGRAM = """
import os, sys
from unittest.mock import patch
from mpilin.cli import command, train
from mpilin.fit import run
patch.multiple(run, _SAVE_INTERVAL_FACTOR=0, _FIRST_SAVE_SECONDS=0, _MAX_BASE_SAVE_INTERVAL_SECONDS=0).start()
os.write(1, f"pid {os.getpid()}\\n".encode())
sys.exit(command.run(train.main))
"""
JOB = "data.h5 --path 1000 --path-over l2 --solver newton --tol 1e-12 --threads 1 -o model.h5"
FEATURE_COUNT = 20


def add_arguments(parser):
    parser.add_argument("kills", type=int, nargs="?", default=100, help="number of kills (default: %(default)s)")


def run_to_completion(*options):
    run_process(*TRAIN_COMMAND, *JOB.split(), *options, "--quiet", timeout=600)
    return load_model("model.h5")


def kill_run(rng):
    command = [*build_launcher(rng.choice([1, 2])), sys.executable, "-c", FREQUENT_SAVE_PROGRAM, *JOB.split()]
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen([*command, "--checkpoint", "state.h5"], **pipes) as process:
        lines = []
        for line in process.stdout:
            lines.append(line)
            if "] iteration" in line:
                break
        else:
            raise SystemExit(f"the run ended before it logged an iteration:\n{''.join(lines)}")
        time.sleep(rng.uniform(0, 0.1))
        os.kill(rng.choice([int(line.split()[1]) for line in lines if line.startswith("pid ")]), signal.SIGKILL)
        process.communicate(timeout=60)  # the other rank must exit too


def run(arguments):
    data_rng = np.random.default_rng(0)
    X = data_rng.normal(size=(500, FEATURE_COUNT))
    save_dataset("data.h5", X, X[:, 0] > data_rng.normal(size=500))
    expected_model = run_to_completion()
    model_bytes = Path("model.h5").read_bytes()
    rng = random.Random(0)
    iteration_count = 0
    for _ in range(arguments.kills):
        kill_run(rng)
        assert Path("model.h5").read_bytes() == model_bytes, "a killed run changed model.h5"
        if iteration_count or Path("state.h5").exists():
            previous_count, iteration_count = iteration_count, load_model("state.h5").summary["iterations"]
            assert iteration_count >= previous_count, f"checkpoint went from {previous_count} to {iteration_count}"
    interrupted_count = len(list(Path().glob(".*.partial")))
    resumed_model = run_to_completion("--checkpoint", "state.h5")
    for actual, expected in zip(resumed_model.path.steps, expected_model.path.steps, strict=True):
        np.testing.assert_allclose(
            actual.to_dense_coef(FEATURE_COUNT), expected.to_dense_coef(FEATURE_COUNT), atol=1e-4
        )
    assert sorted(os.listdir()) == ["data.h5", "model.h5"], f"unexpected files among {os.listdir()}"
    yield {"kills": arguments.kills, "interrupted_saves": interrupted_count, "iterations": iteration_count}
