"""Helpers that run commands under mpirun and write their input files."""

import fcntl
import json
import os
import select
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import h5py
import numpy as np
import pytest
import scipy.sparse

ROOT = Path(__file__).parents[2]
PROGRAMS = Path(__file__).parent / "programs"
PUBLIC_DATA_DIRECTORY = Path(os.environ.get("MPILIN_DATA", ROOT.parent / "shared" / "data"))
TIMEOUT_SECONDS = 240
MULTI_RANK_LOCK_PATH = Path(tempfile.gettempdir()) / f"mpilin-tests-{os.getuid()}.lock"


def require_data_path(path):
    """Return `path`. If it is absent, skip the test, or fail it when MPILIN_REQUIRE_DATA is set, as in .ci/run."""
    if not path.exists():
        (pytest.fail if os.environ.get("MPILIN_REQUIRE_DATA") else pytest.skip)(f"{path} is absent")
    return path


def require_public_file(name):
    """Return the path of the public data file `name`, subject to `require_data_path`."""
    return require_data_path(PUBLIC_DATA_DIRECTORY / name)


def launch_python(rank_count, *arguments, **run_options):
    """Run `mpirun -n RANK_COUNT python ARGUMENTS` to completion; with `rank_count` 0, run without mpirun."""
    launcher = ["mpirun", "-n", str(rank_count)] if rank_count else []
    command = ["timeout", "-k", "5", str(TIMEOUT_SECONDS), *launcher, sys.executable, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, stdin=subprocess.DEVNULL, **run_options)


def save_dataset(path, X, y=None, storage=None, **extra_arrays):
    """Write an HDF5 data file. `storage` is dense, csr or csc, and defaults to the format of X."""
    storage = storage or (X.format if scipy.sparse.issparse(X) else "dense")
    with h5py.File(path, "w") as file:
        if storage == "dense":
            file["X"] = X.toarray() if scipy.sparse.issparse(X) else X
        else:
            X = getattr(scipy.sparse, f"{storage}_matrix")(X)
            file.create_group("X").update(data=X.data, indices=X.indices, indptr=X.indptr)
            file["X"].attrs.update({"shape": X.shape, "encoding-type": f"{storage}_matrix"})
        for name, values in {"y": y, **extra_arrays}.items():
            if values is not None:
                values = np.asarray(values)
                file[name] = values.astype(h5py.string_dtype()) if values.dtype.kind == "U" else values
    return path


def read_datasets(path):
    """Return every dataset of an HDF5 file, keyed by its path."""
    datasets = {}

    def collect_dataset(name, item):
        if isinstance(item, h5py.Dataset):
            datasets[name] = item.asstr("utf-8")[()] if h5py.check_string_dtype(item.dtype) else item[()]

    with h5py.File(path) as file:
        file.visititems(collect_dataset)
    return datasets


@dataclass
class CommandResult:
    """The exit status and output of a command, with its summary and model where it wrote them."""

    status: int
    out: str
    err: str
    summary: dict | None = None
    model: dict | None = None  # as returned by `read_datasets`
    path: Path | None = None


class WorkerPool:
    """A persistent mpirun of programs/worker.py, or of `programs`, one per rank, each of which then runs it."""

    def __init__(self, rank_count, programs=()):
        self.worker_rank_count = rank_count
        self.temporary_pipe_directory = tempfile.TemporaryDirectory()
        self.pipe_directory = Path(self.temporary_pipe_directory.name)
        self.job_pipes, self.result_pipes = (
            [self._create_pipe(f"{name}{rank}") for rank in range(rank_count)] for name in ("jobs", "results")
        )
        command = ["mpirun", "-n", str(rank_count), sys.executable, PROGRAMS / "worker.py", self.pipe_directory]
        if programs:
            command = [
                "mpirun",
                *(argument for program in programs for argument in ("-n", "1", *program, self.pipe_directory, ":")),
            ][:-1]
        self.process = subprocess.Popen(command, stdin=subprocess.DEVNULL)

    def _create_pipe(self, name):
        os.mkfifo(self.pipe_directory / name)
        return os.open(self.pipe_directory / name, os.O_RDWR)

    def _read_worker_errors(self):
        return "".join(path.read_text() for path in sorted(self.pipe_directory.glob("errors*")))

    def run(self, directory, arguments):
        """Run one command on all ranks. Only one xdist worker at a time runs a command on several ranks.

        If two such jobs shared the cores, each collective would wait for a time slice, and both would take longer
        than they do in turn.
        """
        with open(MULTI_RANK_LOCK_PATH, "w") as lock_file:
            if self.worker_rank_count > 1:
                fcntl.flock(lock_file, fcntl.LOCK_EX)
            return self._exchange_messages(directory, arguments)

    def _exchange_messages(self, directory, arguments):
        for pipe in self.job_pipes:
            os.write(pipe, json.dumps([str(directory), *map(str, arguments)]).encode() + b"\n")
        deadline = time.monotonic() + TIMEOUT_SECONDS
        replies = dict.fromkeys(self.result_pipes, b"")
        while pending_pipes := [pipe for pipe, reply in replies.items() if not reply.endswith(b"\n")]:
            for pipe in select.select(pending_pipes, [], [], 0.2)[0]:
                replies[pipe] += os.read(pipe, 1 << 20)
            if self.process.poll() is not None or time.monotonic() > deadline:
                self.process.kill()
                self.process.wait()
                pytest.fail(f"the job died or hung: {arguments}\n{self._read_worker_errors()}", pytrace=False)
        statuses, outputs = zip(*map(json.loads, replies.values()), strict=True)
        assert len(set(statuses)) == 1, f"ranks ended with {statuses}"
        return CommandResult(statuses[0], "".join(outputs), self._read_worker_errors())

    def close(self):
        for pipe in self.job_pipes + self.result_pipes:
            os.close(pipe)
        self.process.wait(TIMEOUT_SECONDS)
        self.temporary_pipe_directory.cleanup()


class CommandRunner:
    """A runner of mpilin commands in a test's directory. It asserts that every rank exits with `status`."""

    def __init__(self, worker_pools, work_directory):
        self.pools_by_rank_count = worker_pools
        self.work_directory = work_directory
        self.train_call_count = 0

    def run(self, *arguments, ranks=1, status=0):
        if ranks not in self.pools_by_rank_count or self.pools_by_rank_count[ranks].process.poll() is not None:
            self.pools_by_rank_count[ranks] = WorkerPool(ranks)
        result = self.pools_by_rank_count[ranks].run(self.work_directory, arguments)
        assert result.status == status, result.out + result.err
        return result

    def train(self, *arguments, **run_options):
        self.train_call_count += 1
        model_path, summary_path = (
            self.work_directory / f"fit{self.train_call_count}.{suffix}" for suffix in ("h5", "json")
        )
        result = self.run("train", *arguments, "-o", model_path, "--json", summary_path, **run_options)
        result.summary = json.loads(summary_path.read_text()) if summary_path.exists() else None
        result.model = read_datasets(model_path) if model_path.exists() else None
        result.path = model_path
        return result

    def predict(self, *arguments, **run_options):
        summary_path = self.work_directory / "metrics.json"
        result = self.run("predict", *arguments, "--json", summary_path, **run_options)
        result.summary = json.loads(summary_path.read_text()) if result.status == 0 else None
        return result

    def run_expecting_error(self, *arguments, ranks=1):
        """Return the error message of a command that must exit with status 2 and change no file."""
        modification_times = {path: path.stat().st_mtime_ns for path in self.work_directory.iterdir()}
        message = self.run(*arguments, ranks=ranks, status=2).err
        assert message.count("mpilin: error:") == 1 and "Traceback" not in message, message
        assert modification_times == {path: path.stat().st_mtime_ns for path in self.work_directory.iterdir()}
        return message
