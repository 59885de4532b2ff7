"""The standard errors of --absorb count the rank of the effects, as a fit with explicit indicators does."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm

from mpilin.fit.absorbed import indicator_rank
from mpilin.linalg.levels import Levels
from mpilin.parallel.communicator import Communicator
from tests.support.absorbed import build_indicator_design, train_absorbed


def make_panel():
    """Workers move only among the firms of their region, so workers and firms form 6 connected components."""
    rng = np.random.default_rng(0)
    worker, year = np.divmod(np.arange(240), 4)
    table = pd.DataFrame({"worker": worker, "year": year, "household": worker // 2, "region": worker // 10})
    table["firm"] = 3 * table.region + rng.integers(3, size=240)
    table["duplicate"] = "w" + (100 - table.worker).astype(str)
    table["age"] = worker % 7 + year  # a linear function of the worker and the year
    table["region_year"] = 4 * table.region + year
    table["batch"] = rng.integers(12, size=240)
    table[["a", "b"]] = rng.normal(size=(240, 2))
    table["y"] = 1 + rng.poisson(np.exp(1 + table.a / 3))
    return table.sample(frac=1, random_state=0)


def compute_rank(table, columns):
    return build_indicator_design(table, columns).shape[1] - 2


@pytest.mark.parametrize(
    ("absorbed_names", "ranks"),
    [
        ("worker,household", 1),
        ("household,duplicate,worker", 2),
        ("firm,worker", 5),
        ("region,year,firm,worker", 3),
        ("age,worker,year", 4),
        ("region_year,firm,worker", 2),
    ],
)
def test_errors_match_explicit_indicators(cli, absorbed_names, ranks):
    columns = absorbed_names.split(",")
    table = make_panel()[["y", "a", "b", *columns]].reset_index(drop=True)
    table.loc[0, "worker"] = 1000 if absorbed_names != "household,duplicate,worker" else table.worker[0]  # a singleton
    expected = sm.OLS(table.y, build_indicator_design(table, columns)).fit()
    fit = train_absorbed(cli, table, "least-squares", absorbed_names, "--standard-errors", ranks=ranks)
    assert fit.model["inference/degrees_of_freedom"] == expected.df_resid
    assert fit.model["inference/error"] == pytest.approx(expected.bse[:2].to_numpy(), rel=1e-7)


@pytest.mark.parametrize("model", ["least-squares", "poisson"])
@pytest.mark.parametrize(
    ("absorbed_names", "cluster", "nested_names", "ranks"),
    [
        ("household,worker,firm", "batch", [], 2),
        ("household,worker,year", "duplicate", ["worker"], 3),
        ("firm,household,worker,year", "region", ["firm", "worker"], 1),
    ],
)
def test_clustered_errors_match_explicit_indicators(cli, model, absorbed_names, cluster, nested_names, ranks):
    columns = absorbed_names.split(",")
    table = make_panel()[["y", "a", "b", cluster, *columns]]
    design = build_indicator_design(table, columns)
    family = sm.families.Poisson() if model == "poisson" else sm.families.Gaussian()
    covariance = {"groups": pd.factorize(table[cluster])[0], "use_correction": False}
    expected = sm.GLM(table.y, design, family).fit(cov_type="cluster", cov_kwds=covariance, tol=1e-12)
    parameter_count = design.shape[1] - (compute_rank(table, nested_names) - 1 if nested_names else 0)
    cluster_count = table[cluster].nunique()
    correction = cluster_count / (cluster_count - 1) * (len(table) - 1) / (len(table) - parameter_count)
    fit = train_absorbed(cli, table, model, absorbed_names, "--standard-errors", "--cluster", cluster, ranks=ranks)
    assert fit.model["inference/error"] == pytest.approx(np.sqrt(correction) * expected.bse[:2].to_numpy(), rel=1e-5)


@pytest.mark.parametrize(
    ("absorbed_names", "rank_excess"),
    [("year,firm,household,worker", 0), ("batch,firm,worker", 0), ("age,worker,year", 1)],
)
def test_pairwise_bound_for_many_levels(monkeypatch, absorbed_names, rank_excess):
    monkeypatch.setattr(indicator_rank, "_MAX_DENSE_LEVELS", 0)
    table = make_panel()
    factors = [Levels(Communicator(), table[name].to_numpy()) for name in absorbed_names.split(",")]
    level_counts = [factor.level_count for factor in factors]
    actual = indicator_rank.compute_indicator_rank(factors, level_counts, np.ones(len(table), bool))
    assert actual == compute_rank(table, absorbed_names.split(",")) + rank_excess
