"""The choices of --solver auto, pinned for typical shapes of data."""

import pytest

from mpilin.cli.train import parse_arguments
from mpilin.fit.planning.planner import choose_plan
from mpilin.fit.planning.set_planner import plan_folds_and_classes, plan_independent_models
from mpilin.io.source import DataStatistics
from mpilin.parallel.communicator import Communicator
from mpilin.parallel.costs import NetworkLink
from mpilin.solvers.method import ProblemSpec

_TEXT = DataStatistics(200_000, 100_000, 20_000_000, False, 12, True)
SHAPES = {
    "tall": DataStatistics(100_000, 50, 5_000_000, True, 8, True),
    "fat": DataStatistics(1000, 20_000, 20_000_000, True, 8, True),
    "one-hot": DataStatistics(100_000, 300, 1_500_000, False, 12, True),
    "text": _TEXT,
    "fat text": DataStatistics(5000, 500_000, 2_000_000, False, 12, True),
    "streamed": _TEXT._replace(is_streamed=True),
    "genotypes": DataStatistics(5000, 100_000, 500_000_000, True, 0.25, True, is_packed=True),
}


def build_spec(shape, arguments, class_count=2, rank_count=1):
    options = parse_arguments(["data.h5", *arguments.split(), *["--split", "columns"] * (shape == "genotypes")])[1]
    statistics = SHAPES[shape]._replace(class_count=class_count)
    return ProblemSpec(options, statistics, 0, rank_count, 1, NetworkLink(2e-6, 4e9), 16e9, True)


@pytest.mark.parametrize(
    ("shape", "arguments", "class_count", "rank_count", "solver", "split"),
    [
        ("tall", "--l2 1", 2, 16, "newton", "rows"),
        ("tall", "--l2 0", 2, 1, "newton", "rows"),
        ("tall", "--l1 1", 2, 16, "prox-newton", "rows"),
        ("tall", "--l1 1", 5, 1, "block-newton", "rows"),
        ("tall", "--l2 1", 50, 1, "lbfgs", "rows"),
        ("tall", "--l2 1 --lower 0", 2, 2, "active-set", "rows"),
        ("tall", "--model cox --event event", 0, 2, "active-set", "rows"),
        ("tall", "--model hinge-svm -C 1", 2, 1, "multipliers", "rows"),
        ("tall", "--model least-squares --path 20", 0, 2, "lars", "rows"),
        ("fat", "--model least-squares --path 20", 0, 2, "lars", "columns"),
        ("fat", "--l1 1", 2, 2, "prox-newton", "columns"),
        ("one-hot", "--l2 1", 50, 1, "newton", "rows"),
        ("one-hot", "--l1 1", 5, 1, "prox-newton", "rows"),
        ("text", "--l2 1", 2, 2, "dual-cd", "rows"),
        ("text", "--l2 1", 2, 16, "lbfgs", "rows"),
        ("text", "--l2 0", 2, 16, "newton", "rows"),
        ("text", "--l1 1", 2, 1, "prox-newton", "columns"),
        ("text", "--l1 1", 2, 2, "lbfgs", "rows"),
        ("text", "--model poisson --l2 1", 0, 16, "newton", "rows"),
        ("text", "--model hinge-svm -C 1", 2, 2, "dual-cd", "rows"),
        ("text", "--model hinge-svm -C 1", 2, 16, "multipliers", "rows"),
        ("fat text", "--l2 1", 2, 16, "newton", "columns"),
        ("fat text", "--l2 1", 5, 2, "row-newton", "columns"),
        ("fat text", "--l1 1", 2, 16, "prox-newton", "columns"),
        ("streamed", "--l2 1", 2, 2, "lbfgs", "rows"),
        ("streamed", "--l2 0", 2, 2, "newton", "rows"),
        ("streamed", "--l1 1", 2, 2, "screening", "rows"),
        ("streamed", "--model hinge-svm -C 1", 2, 2, "multipliers", "rows"),
        ("genotypes", "--l2 1", 2, 16, "newton", "columns"),
        ("genotypes", "--l1 1", 2, 16, "prox-newton", "columns"),
    ],
)
def test_single_model_solver(shape, arguments, class_count, rank_count, solver, split):
    plan = choose_plan(build_spec(shape, arguments, class_count, rank_count))
    assert (plan.name, plan.split) == (solver, split)


@pytest.mark.parametrize(
    ("shape", "arguments", "class_count", "path_solver"),
    [
        ("tall", "--l1 1", 2, None),
        ("tall", "--cv 5 --path-over l1", 2, "quasi-newton-lanes"),
        ("tall", "--cv 5 --path-over l1", 5, "quasi-newton-lanes"),
        ("tall", "--cv 5 --path-over l2", 2, "quasi-newton-lanes"),
        ("tall", "--cv 5 --feature-groups group", 2, "quasi-newton-lanes"),
        ("tall", "--cv 5 --path-over l1 --lower 0", 2, "quasi-newton-lanes"),
        ("tall", "--cv 5 --path-over l1 --model cox --event event", 0, "quasi-newton-lanes"),
        ("tall", "--cv 5 --path-over l1 --model least-squares", 0, "gram"),
        ("tall", "--cv 5 --solver lbfgs", 2, None),
        ("tall", "--cv 5 --model hinge-svm", 2, None),
        ("one-hot", "--path 50", 2, "quasi-newton-lanes"),
        ("fat", "--cv 5 --path-over l1", 2, "quasi-newton-lanes"),
        ("fat", "--cv 5 --path-over l2", 2, "newton-lanes"),
        ("fat", "--cv 5 --path-over l1 --model least-squares", 0, "lars"),
        ("fat", "--path 50 --model cox --event event", 0, None),
        ("fat", "--cv 5 --feature-groups group", 2, None),
        ("text", "--path 50", 2, None),
        ("text", "--cv 5 --path-over l1", 2, "prox-newton-lanes"),
        ("text", "--cv 5 --path-over l2", 2, "dual-lanes"),
        ("genotypes", "--cv 5 --path-over l1", 2, None),
    ],
)
def test_path_solver_of_folds_and_classes(shape, arguments, class_count, path_solver):
    plan = choose_plan(build_spec(shape, arguments, class_count))
    assert plan_folds_and_classes(Communicator(), plan).path_solver == path_solver


@pytest.mark.parametrize(
    ("shape", "arguments", "path_solver"),
    [
        ("tall", "--l2 1", "newton-lanes"),
        ("tall", "--l1 1", "quasi-newton-lanes"),
        ("text", "--model svm -C 1", "dual-lanes"),
        ("text", "--l1 1", "prox-newton-lanes"),
    ],
)
def test_path_solver_of_targets_and_resamples(shape, arguments, path_solver):
    assert plan_independent_models(Communicator(), build_spec(shape, arguments), 500).path_solver == path_solver
