"""Communication, column reads and memory use of the LAR solvers."""

from types import SimpleNamespace

import numpy as np
import pytest
import scipy.sparse

from mpilin.data.shard import Features, Shard
from mpilin.fit import job
from mpilin.fit.planning import planner
from mpilin.fit.run import Run
from mpilin.linalg.storage.blocks import make_dense
from mpilin.options import rules
from mpilin.options.training import Options
from mpilin.parallel import threads
from mpilin.parallel.communicator import Communicator
from mpilin.solvers.lars import grid
from mpilin.solvers.lars.homotopy import GRAM_MEMORY_FRACTION
from mpilin.solvers.lars.screening import ScreenedCorrelations
from mpilin.solvers.lars.systems import CholeskySystem, DistributedSystem
from tests.support.harness import launch_python, read_datasets, save_dataset
from tests.support.lar import assert_matches_scikit_learn, train_lar
from tests.support.reference import make_dataset


def fit_in_process(X, y, **options):
    shard = Shard(make_dense(X), Features(X.shape[1]), y, row_count=len(y), owns_matrix=False)
    return job.fit(
        Run(Communicator(), rules.resolve_options(Options(model="least-squares", solver="lars", **options))), shard
    )


@pytest.mark.parametrize("extra_arguments", [[], ["--lar-system", "distributed"]])
def test_tall_data_traffic_is_order_p_squared(cli, extra_arguments):
    sent_bytes = [
        train_lar(cli, *make_dataset("least-squares", row_count, 40), *extra_arguments, solver="lar", ranks=3).summary[
            "bytes"
        ]
        for row_count in (200, 8000)
    ]
    assert sent_bytes[1] < 1.2 * sent_bytes[0] and sent_bytes[1] < 8 * 40**2 * (12 if extra_arguments else 2)


@pytest.mark.parametrize("storage", ["dense", "csc", "csr"])
def test_wide_data_traffic_is_order_n_squared(cli, storage):
    datasets = (make_dataset("least-squares", 40, p) for p in (200, 8000))
    summaries = [train_lar(cli, *dataset, solver="lar", storage=storage, ranks=3).summary for dataset in datasets]
    # CSR is read by rows and then redistributed.
    sent_bytes = [summary["bytes"] - summary["layout_bytes"] * (storage == "csr") for summary in summaries]
    assert sent_bytes[1] < 1.2 * sent_bytes[0] and sent_bytes[1] < 8 * 40**2 * 5


@pytest.mark.parametrize("thread_count", [1, 3])
def test_screening_skips_most_columns_without_missing_knots(monkeypatch, thread_count):
    column_read_counts = []
    original_dots = ScreenedCorrelations._compute_dots
    monkeypatch.setattr(
        ScreenedCorrelations,
        "_compute_dots",
        lambda *arguments: column_read_counts.append(len(arguments[1])) or original_dots(*arguments),
    )
    monkeypatch.setattr(threads.choose_partition_count, "__defaults__", (256,))
    X, y = make_dataset("least-squares", 200, 4000, density=1)
    X = X.astype(np.float32)
    with threads.use_threads(thread_count):
        path = fit_in_process(X, y, max_iter=100).model.path
    assert 0 < sum(column_read_counts) < 20 * 4000
    for l1, step in zip(path.l1, path.steps, strict=True):
        residual = y - X @ step.to_dense_coef(4000)[0] - step.intercept
        assert abs(residual @ X).max() == pytest.approx(l1, rel=1e-10)


def test_binary_matrix_with_many_empty_columns_stays_sparse(cli):
    rng = np.random.default_rng(0)
    compact_X = (rng.random((60, 150)) < 0.2).astype(float)
    y = rng.normal(size=60)
    expansion_matrix = scipy.sparse.csr_matrix(
        (np.ones(150), np.arange(150) * 20_000, np.arange(151)), (150, 3_000_000)
    )
    fit = train_lar(
        cli, scipy.sparse.csr_matrix(compact_X) @ expansion_matrix, y, "--max-iter", 30, storage="csr", ranks=2
    )
    fit.model["path/coef/indices"] //= 20_000
    fit.model["coef"] = fit.model["coef"][:, ::20_000]
    assert_matches_scikit_learn(fit, compact_X, y, max_steps=30)


def test_auto_drops_gram_matrix_and_factor_when_memory_is_low(monkeypatch):
    X, y = make_dataset("least-squares", 60, 30)
    default_result = fit_in_process(X, y)
    monkeypatch.setattr(
        planner, "compute_available_bytes", lambda comm: CholeskySystem.estimate_bytes(10, 1) / GRAM_MEMORY_FRACTION
    )
    monkeypatch.setattr(grid, "GramCorrelations", None)
    low_memory_result = fit_in_process(X, y)
    assert (default_result.details["lar_system"], low_memory_result.details["lar_system"]) == ("local", "sgd")
    np.testing.assert_allclose(low_memory_result.model.path.l1, default_result.model.path.l1, rtol=1e-7)


_LOW_MEMORY_SCRIPT = """
import sys
from mpilin.cli import command
from mpilin import train
from mpilin.fit.planning import planner
from mpilin.solvers.lars.homotopy import GRAM_MEMORY_FRACTION
planner.compute_available_bytes = lambda comm: {memory} / GRAM_MEMORY_FRACTION
sys.exit(command.run(train.main))
"""


def test_auto_distributes_factor_that_exceeds_rank_memory(cli):
    X, y = make_dataset("least-squares", 30, 40)
    script = _LOW_MEMORY_SCRIPT.format(memory=DistributedSystem.estimate_bytes(30, 4))
    arguments = [save_dataset(cli.work_directory / "data.h5", X, y), "--model", "least-squares", "--solver", "lars"]
    process = launch_python(
        4, "-c", script, *arguments, "-o", cli.work_directory / "tight.h5", "--json", cli.work_directory / "tight.json"
    )
    assert process.returncode == 0, process.stderr
    assert '"distributed"' in (cli.work_directory / "tight.json").read_text()
    assert_matches_scikit_learn(SimpleNamespace(model=read_datasets(cli.work_directory / "tight.h5")), X, y)
