"""Cox times that differ by rounding error are tied, as in R's coxph."""

import numpy as np
import pandas as pd
import pytest

from mpilin.parallel.communicator import Communicator
from mpilin.problem.tied_times import merge_near_ties
from tests.support.harness import save_dataset
from tests.support.r_packages import evaluate_in_r
from tests.support.streaming import build_tight_memory_option

COX = ("--model", "cox", "--event", "event")


def make_survival_data(dtype=np.float64):
    """Return X, the exact times, the times as differences of ages in `dtype`, and the events."""
    rng = np.random.default_rng(0)
    X = rng.normal(size=(200, 2))
    exact_time = np.ceil(4 * rng.exponential(np.exp(-X @ [0.6, -0.4]))) / 10
    entry_age = rng.integers(200, 800, 200) / 10
    return X, exact_time, (entry_age + exact_time).astype(dtype) - entry_age.astype(dtype), rng.random(200) < 0.7


@pytest.fixture(scope="module")
def coxph_fit(tmp_path_factory):
    directory = tmp_path_factory.mktemp("ties")
    X, _, time, event = make_survival_data()
    table = pd.DataFrame({"a": X[:, 0], "b": X[:, 1], "y": time, "event": 1 * event})
    table.to_csv(directory / "ties.csv", index=False)
    script = """m <- coxph(Surv(y, event) ~ a + b, read.csv("ties.csv"), eps = 1e-13, toler.chol = 1e-14)
        b <- basehaz(m, centered = FALSE); b <- b[b$hazard > 0 & !duplicated(b$hazard), ]"""
    expressions = {"coef": "coef(m)", "error": "sqrt(diag(vcov(m)))", "hazard": "b$hazard"}
    return evaluate_in_r(directory, ["survival"], script, concordance="m$concordance['concordance']", **expressions)


@pytest.mark.parametrize(("rank_count", "dtype"), [(1, np.float64), (5, np.float64), (3, np.float32)])
def test_near_ties_match_coxph(cli, coxph_fit, rank_count, dtype):
    X, exact_time, time, event = make_survival_data(dtype)
    assert len(np.unique(time)) > len(np.unique(exact_time)) + 10
    path = save_dataset(cli.work_directory / "data.h5", X, time, event=event)
    fit = cli.train(path, *COX, "--standard-errors", ranks=rank_count)
    assert fit.model["coef"][0] == pytest.approx(coxph_fit["coef"], rel=1e-7)
    assert fit.model["inference/error"] == pytest.approx(coxph_fit["error"], rel=1e-7)
    assert fit.model["baseline/cumulative_hazard"] == pytest.approx(coxph_fit["hazard"], rel=1e-6)
    assert fit.summary["metrics"]["concordance"] == pytest.approx(coxph_fit["concordance"][0])
    assert cli.predict(fit.path, path, ranks=rank_count).summary["metrics"] == pytest.approx(fit.summary["metrics"])


@pytest.mark.parametrize("selection", ["--cv", "--validation"])
def test_held_out_metrics_and_survival_match_exact_times(cli, selection):
    X, exact_time, _, event = make_survival_data()
    results = []
    for time in (exact_time, exact_time + np.random.default_rng(1).uniform(1e-13, 1e-12, len(exact_time))):
        path = save_dataset(cli.work_directory / f"data{len(results)}.h5", X, time, event=event)
        fit = cli.train(path, *COX, "--path", 4, selection, 3 if selection == "--cv" else path, ranks=3)
        cli.predict(fit.path, path, "--times", 0.3, "-o", output := f"survival{len(results)}.csv")
        results.append([*fit.summary["metrics"].values(), *pd.read_csv(cli.work_directory / output)["survival_0.3"]])
    assert results[1] == pytest.approx(results[0], rel=1e-8)


def test_streamed_fit_merges_near_ties(cli):
    X, exact_time, time, event = (np.concatenate([values] * 50) for values in make_survival_data())
    X = np.hstack([X, np.random.default_rng(1).normal(size=(len(X), 100))])
    expected = cli.train(save_dataset(cli.work_directory / "exact.h5", X, exact_time, event=event), *COX, "--l2", 1)
    arguments = save_dataset(cli.work_directory / "data.h5", X, time, event=event), *COX, "--l2", 1
    fit = cli.train(
        *arguments, *build_tight_memory_option(cli, *arguments, ranks=2), "--scratch", cli.work_directory, ranks=2
    )
    assert fit.summary["streamed"]
    assert fit.summary["objective"] == pytest.approx(expected.summary["objective"], rel=1e-5)


def test_estimator_merges_near_ties(coxph_fit):
    from mpilin import LinearRegressor

    X, _, time, event = make_survival_data(np.float32)
    estimator = LinearRegressor(model="cox", tol=1e-12).fit(X, time, event=event)
    assert estimator.coef_ == pytest.approx(coxph_fit["coef"], rel=1e-5)
    assert estimator.score(X, time, event=event) == pytest.approx(coxph_fit["concordance"][0])


@pytest.mark.parametrize(
    "time",
    [
        np.random.default_rng(0).exponential(size=2000).astype(np.float32).astype(np.float64),
        np.array([1e6, 1e6 + 1, 2e6, 3e6]),
        np.arange(1, 50) * 1e-10,
        np.zeros(3),
    ],
    ids=["continuous float32", "integers", "small unit", "zeros"],
)
def test_distinct_times_are_unchanged(time):
    assert merge_near_ties(Communicator(), time, np.ones(len(time))) == pytest.approx(
        time, rel=0, abs=3e-8 * time.max()
    )


def test_dense_times_do_not_collapse_into_one_tie():
    time = 1 + np.arange(10_000) * 1e-8
    assert merge_near_ties(Communicator(), time, np.ones(len(time))) == pytest.approx(time, abs=2e-6)
