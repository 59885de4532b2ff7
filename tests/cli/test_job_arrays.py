"""Jobs that share a data file and default output names do not overwrite each other's files."""

import os
import subprocess
import sys

import numpy as np
import pytest

from mpilin.data.shard import Features, Shard
from mpilin.files import remove_stale_partials, replace_atomically
from mpilin.fit.checkpointing import fingerprint
from mpilin.linalg.storage.blocks import make_dense
from mpilin.options.training import Options
from mpilin.parallel.communicator import Communicator
from tests.support.harness import save_dataset
from tests.support.reference import make_dataset

KILLED_WRITER_SCRIPT = """
import os, socket, sys
from mpilin.files import replace_atomically
if sys.argv[2] == "remote-host":
    socket.gethostname = lambda: "remote-host"
with replace_atomically(sys.argv[1]) as partial_path:
    partial_path.write_text("half")
    os._exit(0)
"""


def test_jobs_use_separate_checkpoints(cli):
    path = save_dataset(cli.work_directory / "data.h5", *make_dataset("logistic", 200))
    jobs = [["train", path, "--l2", l2, "--tol", 1e-12] for l2 in (1, 2, 3)]
    for job in jobs * 2:
        cli.run(*job, "--max-seconds", 0, ranks=2, status=75)
    for finished_count, job in enumerate(jobs):
        assert len(list(cli.work_directory.glob("*checkpoint*"))) == 3 - finished_count
        assert "continuing" not in cli.run("train", path, "--l2", 9).out
        assert "after 2 iterations" in next(line for line in cli.run(*job).out.splitlines() if "continuing" in line)
    assert not list(cli.work_directory.glob("*checkpoint*"))
    assert len(list(cli.work_directory.glob("data.model*.h5"))) == 4  # one for each --l2


def test_finishing_job_preserves_partial_file_of_running_job(cli):
    path = save_dataset(cli.work_directory / "data.h5", *make_dataset("logistic"))
    model = cli.work_directory / "data.model.h5"
    with replace_atomically(model) as partial_path:
        partial_path.write_text("the slower job's")
        cli.run("train", path)
    assert model.read_text() == "the slower job's"


def test_stale_partial_files_are_removed(tmp_path):
    for host in ("local-host", "remote-host"):
        subprocess.run([sys.executable, "-c", KILLED_WRITER_SCRIPT, tmp_path / "model.h5", host], check=True)
    assert len(list(tmp_path.iterdir())) == 2
    remove_stale_partials(tmp_path / "model.h5")
    (remote_partial_path,) = tmp_path.iterdir()
    os.utime(remote_partial_path, (0, 0))
    remove_stale_partials(tmp_path / "model.h5")
    assert not list(tmp_path.iterdir())


def compute_digest(feature_names=None, options=None, **fields):
    shard = Shard(make_dense(np.eye(3)), Features(3, feature_names), row_count=3, **fields)
    return fingerprint.compute_data_checksums(Communicator(), shard).compute_digest(options or Options())


def test_digest_covers_roles_label_order_and_unpenalised_names():
    values = np.array([0.0, 1, 1])
    digests = [compute_digest(**{role: values}) for role in ("event", "strata", "cluster")]
    digests += [compute_digest(y=values, label_order=order) for order in [("0", "1"), ("1", "0")]]
    digests += [compute_digest(list(names), Options(unpenalized="a")) for names in ("abc", "bac")]
    assert len(set(digests)) == len(digests)
    assert compute_digest(list("abc")) == compute_digest(list("bac"))


@pytest.mark.parametrize("field_name", ["event", "strata", "absorbed", "targets", "feature_groups", "lower", "upper"])
def test_digest_depends_on_every_shard_field(field_name):
    def compute_field_digest(values):
        values = {"absorbed": {"firm": values}, "targets": make_dense(values[:, None])}.get(field_name, values)
        return compute_digest(**{field_name: values})

    first_values = np.array([0.0, 1, 1])
    second_values = np.array([1.0, 0, 1])
    assert (
        compute_field_digest(first_values)
        == compute_field_digest(first_values.copy())
        != compute_field_digest(second_values)
    )
