"""Tweedie, negative binomial, Cox, group and bounded fits, on ill-conditioned data and after interruption."""

import os
from dataclasses import replace

import numpy as np
import pytest
import scipy

from tests.support import realistic_problems
from tests.support.harness import save_dataset

LONG_DOUBLE = np.longdouble
CASES = [  # the generating model, the fitted model, and the penalty structure
    ("least-squares", "least-squares", "groups"),
    ("logistic", "logistic", "groups"),
    ("least-squares", "least-squares", "bounds"),
    ("logistic", "logistic", "bounds"),
    ("poisson", "tweedie", None),
    ("poisson", "negative-binomial", "groups"),
    ("poisson", "tweedie", "bounds"),
    ("gamma", "cox", None),
    ("gamma", "cox", "groups"),
    ("gamma", "cox", "bounds"),
]


def compute_loss(model, z, y, weight, event):
    if model == "cox":  # assumes no tied times
        order = np.argsort(-y)
        return (weight * event)[order] @ (np.logaddexp.accumulate((z + np.log(weight))[order]) - z[order])
    if model == "negative-binomial":  # at a dispersion of 1
        return weight @ ((1 + y) * np.logaddexp(0, z) - y * z)
    if model == "tweedie":
        return 2 * weight @ ((np.exp(z / 2) - np.sqrt(y.astype(LONG_DOUBLE))) ** 2 / np.exp(z / 2))
    return weight @ (np.logaddexp(0, (1 - 2 * y) * z) if model == "logistic" else (z - y) ** 2 / 2)


def compute_objective(problem, arrays, model_datasets):
    X = problem.X.astype(LONG_DOUBLE)
    w = model_datasets["coef"][0].astype(LONG_DOUBLE)
    weight = problem.weight.astype(LONG_DOUBLE)
    centre = weight @ X / weight.sum()
    std = np.sqrt(weight @ (X - centre) ** 2 / weight.sum())
    scaled_coef = w * np.where(problem.standardize & (np.ptp(X, axis=0) > 0), std, 1)
    groups = arrays.get("group", np.arange(len(w)))
    norms = np.sqrt(np.bincount(groups) * np.bincount(groups, scaled_coef.astype(float) ** 2))
    z = (X - centre) @ w + (centre @ w + model_datasets["intercept"][0]) * (problem.model != "cox")
    penalty = problem.l1 * norms.sum() + problem.l2 * scaled_coef @ scaled_coef / 2
    return compute_loss(problem.model, z, problem.y, weight, arrays.get("event")) + penalty


@pytest.mark.parametrize("case_index", range(int(os.environ.get("MPILIN_PROBLEMS", 20))))
def test_reported_objective_and_gap_are_valid(cli, case_index):
    generator_model, model, structure = CASES[case_index % len(CASES)]
    problem = realistic_problems.make_problem(
        case_index * len(realistic_problems.MODELS) + realistic_problems.MODELS.index(generator_model)
    )
    problem = replace(problem, model=model, intercept=problem.intercept or model == "cox")
    rng = np.random.default_rng(case_index)
    (row_count, feature_count) = problem.X.shape
    arrays = {}
    options = ["--dispersion", 1] if model == "negative-binomial" else []
    if model == "cox":
        arrays["event"] = rng.random(row_count) < 0.7
        options = ["--event", "event"]
        problem.l2 = problem.l2 or 1e-3 * (not problem.l1)  # a rare level may have no event, and so no optimum
    if structure == "groups":
        arrays["group"] = rng.integers(feature_count // 2 + 1, size=feature_count)
        problem.l1 = problem.l1 or 1.0
        options += ["--feature-groups", "group"]
    if structure == "bounds":
        bound_scale = 0.1 / np.maximum(problem.X.std(axis=0, dtype=float), 1e-3)
        arrays["lower"], arrays["upper"] = (
            bound_scale * rng.choice(choices, feature_count) for choices in ([-np.inf, 0], [1, np.inf])
        )
        options += ["--lower", "lower", "--upper", "upper"]
    path = save_dataset(
        cli.work_directory / "data.h5", problem.X, problem.y, problem.storage, weight=problem.weight, **arrays
    )
    arguments = path, *problem.to_model_options(), *options
    loose_fit = cli.train(*arguments, "--tol", 1e-2, ranks=1 + case_index % 3)
    tight_fit = cli.train(*arguments)
    loose_objective, tight_objective = (
        float(compute_objective(problem, arrays, fit.model)) for fit in (loose_fit, tight_fit)
    )
    assert tight_fit.summary["objective"] == pytest.approx(tight_objective, rel=1e-7)
    constant_shift = 0.0
    if model == "cox":  # the relative gap uses an objective shifted to be non-negative
        constant_shift = -np.minimum(scipy.special.xlogy(problem.weight, problem.weight), 0) @ arrays["event"]
    assert loose_objective - tight_objective <= (
        (loose_fit.summary["gap"] or 1e-2 * (loose_fit.summary["gap"] is None)) + 1e-8
    ) * (loose_objective + constant_shift)


@pytest.mark.parametrize(
    "options",
    [
        "--model negative-binomial --feature-groups group --path 3 --path-ratio 0.1 --cv 2",
        "--model cox --event event --lower 0.01 --path 6 --path-ratio 0.1 --validation data.h5",
    ],
)
def test_checkpoint_resumes_with_different_rank_count(cli, options):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(200, 6))
    y = rng.poisson(np.exp(X[:, 0] - X[:, 2]) * rng.exponential(size=200))
    arguments = (
        save_dataset(cli.work_directory / "data.h5", X, y, event=rng.random(200) < 0.7, group=np.arange(6) // 2),
        *options.split(),
    )
    arguments += "--tol", 1e-9
    for rank_count in (1, 2, 3, 1):
        cli.train(*arguments, "--checkpoint", "state.h5", "--max-seconds", 0, ranks=rank_count, status=75)
    resumed_fit = cli.train(*arguments, "--checkpoint", "state.h5", ranks=2)
    uninterrupted_fit = cli.train(*arguments)
    assert resumed_fit.model["coef"] == pytest.approx(uninterrupted_fit.model["coef"], abs=1e-4)
    assert resumed_fit.summary["metrics"] == pytest.approx(uninterrupted_fit.summary["metrics"], rel=1e-4)
