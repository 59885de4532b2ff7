"""Hypothesis strategies for small problems, and optimality assertions on their fits."""

import numpy as np
import pytest
from hypothesis import strategies as st

from tests.support.harness import save_dataset
from tests.support.reference import ReferenceProblem, make_dataset

SMOOTH_MODELS = [
    ("logistic", 2),
    ("logistic", 4),
    ("svm", 2),
    ("svm", 3),
    ("least-squares", 2),
    ("poisson", 2),
    ("huber", 2),
    ("ordinal", 4),
]


@st.composite
def draw_problem(draw, model, class_count, penalties):
    seed = draw(st.integers(0, 1000))
    rng = np.random.default_rng(seed)
    (row_count, feature_count) = draw(st.sampled_from([(120, 8), (40, 60)]))
    X, y = make_dataset(model, row_count, feature_count, class_count, seed)
    l1, l2 = draw(st.sampled_from(penalties))
    factor = np.r_[0, rng.uniform(0.5, 2, feature_count - 1)]
    return ReferenceProblem(
        model,
        X,
        y,
        l1,
        l2,
        intercept="free" if model == "ordinal" else draw(st.sampled_from(["free", "penalized", "none"])),
        standardize=draw(st.booleans()),
        weight=rng.uniform(0.2, 3, row_count) if draw(st.booleans()) else None,
        offset=rng.normal(size=row_count) / 3 if draw(st.booleans()) else None,
        factor=factor if draw(st.booleans()) else None,
    )


def assert_optimal_fit(cli, data, problem, solver, tol=1e-11, max_violation=1e-3):
    storage = data.draw(st.sampled_from(["dense", "csr", "csc"]))
    split = data.draw(st.sampled_from(["rows", "columns"]))
    path = save_dataset(cli.work_directory / "data.h5", problem.X, storage=storage, **problem.get_dataset_vectors())
    arguments = ["--solver", solver, "--split", split, "--tol", tol]
    fit = cli.train(path, *problem.to_train_arguments(), *arguments, ranks=data.draw(st.integers(1, 5)))
    assert fit.summary["status"] == "converged" and fit.summary["gap"] <= tol
    assert fit.summary["objective"] == pytest.approx(problem.compute_model_objective(fit.model), rel=1e-10)
    assert problem.compute_kkt_violation(fit.model) < max_violation
