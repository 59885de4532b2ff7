"""Ranks with different CPUs or thread counts round differently, but must take the same control flow."""

import sys

import numpy as np
import pytest

from mpilin import registry
from tests.support.harness import PROGRAMS, ROOT, CommandRunner, WorkerPool, save_dataset
from tests.support.reference import ReferenceProblem, make_dataset

WORKER = [sys.executable, PROGRAMS / "heterogeneous_worker.py"]
ENVIRONMENT = ["env", f"PYTHONPATH={ROOT}"]
PROGRAMS = [[*ENVIRONMENT, *WORKER, "1"], [*ENVIRONMENT, "OPENBLAS_CORETYPE=Nehalem", *WORKER, "3"]]

RIDGE = {"model": "logistic", "l2": 1}
LASSO = {"model": "logistic", "l1": 1}
HINGE = {"model": "hinge-svm", "l2": 1}
LEAST_SQUARES_LASSO = {"model": "least-squares", "l1": 1}
# A problem for each solver that does not support RIDGE, and extra problems that cover other code paths.
PROBLEMS = {
    "newton": [RIDGE, RIDGE | {"classes": 3}, {"model": "ordinal", "classes": 3}],
    "row-newton": [RIDGE | {"classes": 3}],
    "block-newton": [RIDGE, LASSO | {"classes": 3}],
    "prox-newton": [LASSO, LASSO | {"classes": 3}, LEAST_SQUARES_LASSO],
    "lbfgs": [RIDGE, RIDGE | {"classes": 3}],
    "dual-cd": [RIDGE, HINGE],
    "admm": [RIDGE, LASSO],
    **{name: [HINGE] for name in ("multipliers", "interior-point")},
    **{name: [LASSO] for name in ("active-set", "cd", "bundle-cd", "shotgun")},
    "lars": [LEAST_SQUARES_LASSO],
    "screening": [],  # for streamed data
    "lar": [],
    "stagewise": [],
}


@pytest.fixture(scope="module")
def heterogeneous_pools():
    pools = {}
    yield pools
    pools[2].close()


@pytest.fixture
def heterogeneous_cli(heterogeneous_pools, tmp_path):
    if not heterogeneous_pools or heterogeneous_pools[2].process.poll() is not None:
        heterogeneous_pools[2] = WorkerPool(2, PROGRAMS)
    return CommandRunner(heterogeneous_pools, tmp_path)


@pytest.mark.parametrize(
    ("solver", "split", "case"),
    [
        pytest.param(name, split, case, id=f"{name}-{split}-{case_index}")
        for name in registry.SOLVERS
        for case_index, case in enumerate(PROBLEMS.get(name, [RIDGE]))
        for split in registry.get_solver_class(name).splits
    ],
)
def test_every_solver_converges_on_heterogeneous_ranks(heterogeneous_cli, solver, split, case):
    case = dict(case)
    X, y = make_dataset(case["model"], 150, 24, case.pop("classes", 2))
    problem = ReferenceProblem(X=X, y=y, standardize="l1" in case, **case)
    arguments = ["--solver", solver, "--split", split, "--tol", 1e-7 if solver == "admm" else 1e-10]
    fit = heterogeneous_cli.train(
        save_dataset(heterogeneous_cli.work_directory / "data.h5", X, y, "csr"),
        *problem.to_train_arguments(),
        *arguments,
        ranks=2,
    )
    assert fit.summary["status"] == "converged" and fit.summary["solver"] == solver
    assert fit.summary["objective"] == pytest.approx(problem.compute_model_objective(fit.model), rel=1e-11)
    assert problem.model == "hinge-svm" or problem.compute_kkt_violation(fit.model) < 1e-2


@pytest.mark.parametrize(
    ("model", "feature_count", "arguments"),
    [
        ("logistic", 12, ["--cv", 2, "--path", 6, "--path-ratio", 0.01]),
        ("logistic", 300, ["--path", 4, "--split", "columns"]),
        ("logistic", 300, ["--l1", 1, "--split", "rows"]),
        ("logistic", 300, ["--l2", 1, "--split", "columns"]),
        ("poisson", 12, ["--standard-errors"]),
        ("least-squares", 12, ["--cv", 2]),
        ("least-squares", 12, ["--solver", "lar", "--cv", 2]),
        ("least-squares", 12, ["--solver", "lars", "--lar-system", "distributed"]),
        ("least-squares", 300, ["--solver", "lars", "--max-iter", 30, "--split", "columns"]),
        ("least-squares", 12, ["--solver", "stagewise", "--max-iter", 30]),
        ("least-squares", 12, ["--absorb", "firm", "--standard-errors", "--cluster", "firm"]),
        ("least-squares", 12, ["--l1", 20, "--feature-groups", "pairs"]),
        ("least-squares", 12, ["--lower", 0]),
        ("least-squares", 12, ["--y", "targets", "--cv", 2]),
        ("negative-binomial", 12, ["--l2", 1]),
        ("cox", 12, ["--event", "event", "--l1", 1]),
        ("tree", 12, ["--cv", 2]),
    ],
)
def test_heterogeneous_ranks_match_single_rank_model(heterogeneous_cli, cli, model, feature_count, arguments):
    X, y = make_dataset({"negative-binomial": "poisson", "cox": "gamma"}.get(model, model), 150, feature_count)
    y = y**2 if model == "negative-binomial" else y
    extra_arrays = {"firm": np.arange(150) % 9, "event": np.arange(150) % 4 > 0, "pairs": np.arange(feature_count) // 2}
    arguments = [
        save_dataset(cli.work_directory / "data.h5", X, y, targets=np.c_[y, y**2, y > 1], **extra_arrays),
        "--model",
        model,
        *arguments,
    ]
    arguments += [] if model == "tree" else ["--tol", 1e-10]
    serial_model = cli.train(*arguments).model
    distributed_model = heterogeneous_cli.train(*arguments, ranks=2).model
    for name, values in serial_model.items():
        if isinstance(values, np.ndarray) and values.dtype.kind == "f":
            np.testing.assert_allclose(distributed_model[name], values, rtol=1e-3, atol=1e-3, err_msg=name)
