"""Results on 16 ranks match those on one: held-out accuracy for every applicable solver, and the optimum."""

import pytest

from mpilin.registry import SOLVERS
from tests.support.harness import require_public_file, save_dataset
from tests.support.reference import make_dataset

_HINGE = ["--model", "hinge-svm"]
_PROBLEMS = {"multipliers": _HINGE, "interior-point": _HINGE, "prox-newton": ["--l1", 1]}
# These need three classes, streamed data or a regression.
_INAPPLICABLE_SOLVERS = ("row-newton", "screening", "lar", "lars", "stagewise")


@pytest.mark.parametrize("solver", [name for name in SOLVERS if name not in _INAPPLICABLE_SOLVERS])
def test_accuracy_on_sixteen_ranks_matches_single_rank(cli, solver):
    arguments = [
        require_public_file("libsvm/a9a"),
        "--validation",
        require_public_file("libsvm/a9a.t"),
        "--solver",
        solver,
    ]
    arguments += _PROBLEMS.get(solver, [])
    if solver in ("cd", "bundle-cd", "shotgun"):  # a tighter --tol costs most of the epochs and changes no prediction
        arguments += ["--tol", 1e-3]
    serial_accuracy, distributed_accuracy = (
        cli.train(*arguments, ranks=rank_count).summary["metrics"]["accuracy"] for rank_count in (1, 16)
    )
    assert distributed_accuracy == pytest.approx(serial_accuracy, abs=0.003 if solver == "sgd" else 0.001)
    assert serial_accuracy > 0.848


@pytest.mark.parametrize("split", ["rows", "columns"])
def test_sixteen_ranks_are_optimal_and_bitwise_reproducible(cli, split):
    path = save_dataset(cli.work_directory / "data.h5", *make_dataset("logistic", 400, 30), "csr")
    optimal_objective = cli.train(path, "--tol", 1e-13).summary["objective"]
    first, second = (cli.train(path, "--split", split, ranks=16) for _ in range(2))
    assert -1e-12 <= first.summary["objective"] / optimal_objective - 1 <= 1e-6
    assert first.model["coef"].tobytes() == second.model["coef"].tobytes()
