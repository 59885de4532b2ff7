"""Ranks exchange only shared (ghost) features, and choose the split from the network's performance."""

from types import SimpleNamespace

import numpy as np
import pytest
import scipy.sparse
from scipy.special import expit, softmax

from mpilin.fit.planning.planner import _estimate_rounded_link
from mpilin.io.source import DataStatistics
from mpilin.options.training import Options
from mpilin.parallel.communicator import NetworkLink
from mpilin.solvers.method import ProblemSpec
from tests.support.harness import save_dataset

ROW_COUNT = 3000
FEATURE_COUNT = 60_000


def make_banded_data(class_count):
    """Return sparse X and labels. Each row has 5 of 50 common columns and 30 columns in a diagonal band."""
    rng = np.random.default_rng(0)
    band_columns = (
        np.arange(ROW_COUNT)[:, None] * (FEATURE_COUNT // ROW_COUNT) + rng.integers(200, size=(ROW_COUNT, 30))
    ) % FEATURE_COUNT
    columns = np.hstack([1000 * rng.integers(50, size=(ROW_COUNT, 5)), band_columns])
    X = scipy.sparse.csr_matrix(
        (rng.random(columns.size), columns.ravel(), 35 * np.arange(ROW_COUNT + 1)), (ROW_COUNT, FEATURE_COUNT)
    )
    X.sum_duplicates()
    return X, rng.integers(class_count, size=ROW_COUNT)


@pytest.mark.parametrize(("rank_count", "class_count"), [(2, 2), (3, 3), (5, 2)])
def test_ghost_exchange_reduces_traffic_and_is_optimal(cli, rank_count, class_count):
    X, y = make_banded_data(class_count)
    arguments = ["--l2", 1, "--solver", "newton", "--split", "rows", "--tol", 1e-12]
    fit = cli.train(save_dataset(cli.work_directory / "data.h5", X, y), *arguments, ranks=rank_count)
    margins = X @ fit.model["coef"].T + fit.model["intercept"]
    loss_derivatives = (
        expit(margins) - y[:, None] if class_count == 2 else softmax(margins, axis=1) - np.eye(class_count)[y]
    )
    assert np.abs(X.T @ loss_derivatives + fit.model["coef"].T).max() < 1e-4
    pass_count = sum(row["cg"] + 1 for row in fit.summary["history"])
    assert fit.summary["bytes"] < 0.5 * pass_count * 8 * FEATURE_COUNT * margins.shape[1]


def test_standardised_fit_matches_single_rank(cli):
    path = save_dataset(cli.work_directory / "data.h5", *make_banded_data(2))
    arguments = ["--solver", "newton", "--split", "rows", "--standardize", "--l2", 1000, "--tol", 1e-12]
    serial_objective, distributed_objective = (
        cli.train(path, *arguments, ranks=rank_count).summary["objective"] for rank_count in (1, 3)
    )
    assert distributed_objective == pytest.approx(serial_objective, rel=1e-10)


def choose_cheaper_split(host_count, gigabits_per_second, row_count, feature_count):
    placements = [SimpleNamespace(host=rank % host_count) for rank in range(2)]
    link = _estimate_rounded_link(
        SimpleNamespace(placements=placements, link=NetworkLink(1e-4, gigabits_per_second * 1e9 / 8))
    )
    statistics = DataStatistics(
        row_count, feature_count, 140 * row_count, is_dense=False, bytes_per_entry=8, is_exact=True, class_count=2
    )
    return ProblemSpec(
        Options(), statistics, False, rank_count=2, thread_count=1, link=link, memory_bytes=1e9
    ).cheaper_split


@pytest.mark.parametrize("bandwidth_factor", [0.5, 1, 2.5])
def test_slow_link_selects_split_with_shorter_vector(bandwidth_factor):
    assert choose_cheaper_split(2, bandwidth_factor, 25_000, 90_000) == "columns"
    assert choose_cheaper_split(2, 100 * bandwidth_factor, 25_000, 90_000) == "rows"
    assert choose_cheaper_split(1, bandwidth_factor, 25_000, 90_000) == "rows"
    assert choose_cheaper_split(2, bandwidth_factor, 90_000, 25_000) == "rows"
