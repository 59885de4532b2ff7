"""The LAR family's paths, against published knots, scikit-learn and the methods' own definitions."""

import numpy as np
import pandas as pd
import pytest
import scipy.linalg
import scipy.sparse
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.harness import require_public_file, save_dataset
from tests.support.lar import (
    SHAPES,
    assert_matches_scikit_learn,
    compute_correlations,
    extract_path,
    load_diabetes,
    train_lar,
)
from tests.support.reference import ReferenceProblem, make_dataset

SYSTEMS = ["local", "distributed", "sgd"]


def assert_lasso_optimal(fit, X, y):
    """Assert optimality at every knot and at each midpoint, which detects a skipped knot."""
    (l1, coef) = extract_path(fit)
    correlations = compute_correlations(fit, X, y)
    assert (np.diff(l1) < -1e-11 * l1[0]).all()
    l1, coef, correlations = (
        np.concatenate([values, (values[1:] + values[:-1]) / 2]) for values in (l1[:, None], coef, correlations)
    )
    kkt_residual = np.where(coef != 0, abs(correlations - l1 * np.sign(coef)), abs(correlations) - l1)
    assert kkt_residual.max() <= 1e-8 * l1.max()


def assert_least_angle(fit, X, y):
    (l1, coef) = extract_path(fit)
    abs_correlations = abs(compute_correlations(fit, X, y))
    is_active = np.maximum.accumulate(coef != 0)
    assert (np.diff(l1) < -1e-11 * l1[0]).all()
    assert (
        np.where(is_active, abs(abs_correlations - l1[:, None]), abs_correlations - l1[:, None]).max() <= 1e-8 * l1[0]
    )


@pytest.mark.parametrize("split", ["rows", "columns"])
@pytest.mark.parametrize("solver", ["lar", "lars"])
def test_diabetes_path_matches_published_knots(cli, solver, split):
    fit = train_lar(cli, *load_diabetes(), "--split", split, solver=solver, ranks=3)
    knots = [949.4353, 889.3160, 452.9010, 316.0741, 130.1309, 88.7824, 68.9652, 19.9813, 5.4775, 5.0892]
    l1, coef = extract_path(fit)
    assert l1 == pytest.approx(knots + [2.1822, 1.3104] * (solver == "lars") + [0], abs=1e-4)
    assert [column + 1 for column in fit.summary["entered"]] == [3, 9, 4, 7, 2, 10, 5, 8, 6, 1]
    assert abs(coef[-1]).sum() == pytest.approx(3460.00, abs=0.005)
    assert solver == "lar" or (coef[9:, 6] != 0).tolist() == [True, False, False, True]
    assert (fit.summary["status"], fit.summary["iterations"]) == ("converged", len(l1) - 1)


@pytest.mark.parametrize("rank_count", [1, 2, 3, 4, 5])
@pytest.mark.parametrize("shape", SHAPES)
def test_knots_match_scikit_learn(cli, shape, rank_count):
    X, y = make_dataset("least-squares", *SHAPES[shape], seed=rank_count)
    X += 3 * (rank_count % 2)
    fit = train_lar(cli, X, y, storage="dense" if rank_count % 2 else "csr", ranks=rank_count)
    assert fit.summary["split"] == ("columns" if shape == "fat" else "rows")
    assert_matches_scikit_learn(fit, X, y)


@pytest.mark.parametrize(
    ("split", "rank_count"), [("columns", 1), ("rows", 2), ("columns", 3), ("rows", 4), ("columns", 5)]
)
@pytest.mark.parametrize("system", ["distributed", "sgd"])
def test_every_system_gives_the_same_knots(cli, system, split, rank_count):
    X, y = make_dataset("least-squares", 16, 15, seed=2)
    fit = train_lar(cli, X, y, "--lar-system", system, "--split", split, ranks=rank_count)
    # So some features left the active set.
    assert fit.summary["lar_system"] == system and fit.summary["iterations"] > 15
    assert all(row["residual"] <= 1e-11 for row in fit.summary["history"] if system == "sgd")
    assert_matches_scikit_learn(fit, X, y)


@pytest.mark.parametrize("rank_count", [1, 2, 5])
@pytest.mark.parametrize("shape", SHAPES)
def test_lar_keeps_the_active_correlations_equal_and_largest(cli, shape, rank_count):
    X, y = make_dataset("least-squares", *SHAPES[shape], seed=rank_count)
    fit = train_lar(cli, X, y, solver="lar", ranks=rank_count)
    assert_least_angle(fit, X, y)
    assert fit.summary["iterations"] == min(len(y) - 1, X.shape[1]) and fit.summary["gap"] is None


@settings(max_examples=20)
@given(data=st.data())
def test_path_stops_at_optimum_for_requested_l1(cli, data):
    seed = data.draw(st.integers(0, 1000))
    (row_count, feature_count) = data.draw(st.sampled_from(list(SHAPES.values())))
    rng = np.random.default_rng(seed)
    (X, y) = make_dataset("least-squares", row_count, feature_count, seed=seed)
    X[:, 1] += 1e4 * data.draw(st.booleans())
    problem = ReferenceProblem(
        "least-squares",
        X,
        y,
        data.draw(st.sampled_from([0.5, 3.0])),
        intercept=data.draw(st.sampled_from(["free", "free", "penalized", "none"])),
        standardize=data.draw(st.booleans()),
        weight=rng.integers(0, 4, row_count) / 2 if data.draw(st.booleans()) else None,
        offset=rng.normal(size=row_count) if data.draw(st.booleans()) else None,
        factor=np.r_[0, rng.uniform(0.5, 2, feature_count - 1)] if data.draw(st.booleans()) else None,
    )
    path = save_dataset(
        cli.work_directory / "data.h5",
        X,
        storage=data.draw(st.sampled_from(["dense", "csr"])),
        **problem.get_dataset_vectors(),
    )
    arguments = ["--split", data.draw(st.sampled_from(["rows", "columns"]))]
    arguments += ["--lar-system", data.draw(st.sampled_from(["auto", "auto", "distributed"]))]
    fit = cli.train(
        path, *problem.to_train_arguments(), "--solver", "lars", *arguments, ranks=data.draw(st.integers(1, 5))
    )
    assert fit.model["path/l1"][-1] == problem.l1 and fit.summary["gap"] < 1e-6
    assert fit.summary["objective"] == pytest.approx(problem.compute_model_objective(fit.model), rel=1e-9)
    assert fit.summary["history"][-1]["objective"] == pytest.approx(fit.summary["objective"], rel=1e-7)
    assert problem.compute_kkt_violation(fit.model) < 1e-5


@pytest.mark.parametrize("solver", ["lar", "lars"])
@pytest.mark.parametrize(("split", "rank_count"), [("rows", 2), ("columns", 3)])
def test_tied_features_enter_at_one_knot(cli, solver, split, rank_count):
    X = scipy.linalg.hadamard(16)[:, 1:8].astype(float)
    y = X @ [3, -1, 3, 1, -3, 2, 0] + 5
    l1, coef = extract_path(train_lar(cli, X, y, "--split", split, solver=solver, ranks=rank_count))
    assert l1 == pytest.approx([48, 32, 16, 0])
    assert np.count_nonzero(coef, axis=1).tolist() == [0, 3, 4, 6]


@settings(max_examples=20)
@given(data=st.data())
def test_tied_and_duplicate_columns_give_valid_complete_path(cli, data):
    rng = np.random.default_rng(data.draw(st.integers(0, 10_000)))
    row_count, feature_count = data.draw(st.sampled_from([(6, 20), (12, 8), (10, 10), (30, 6)]))
    X = rng.integers(0, 2, (row_count, feature_count)).astype(float)
    X = np.column_stack(
        [X, X[:, 0], -X[:, 1], X[:, 2] + X[:, 3], (X[:, 4] + X[:, 5]) / 2, np.ones(row_count), 0 * X[:, 0]]
    )
    y = np.r_[3.0, rng.integers(0, 3, row_count - 1)]
    solver = data.draw(st.sampled_from(["lar", "lars"]))
    arguments = ["--split", data.draw(st.sampled_from(["rows", "columns"]))]
    arguments += ["--lar-system", data.draw(st.sampled_from(SYSTEMS))]
    fit = train_lar(cli, X, y, *arguments, solver=solver, ranks=data.draw(st.integers(1, 3)))
    assert fit.model["path/l1"][-1] == 0
    (assert_lasso_optimal if solver == "lars" else assert_least_angle)(fit, X, y)


@pytest.mark.parametrize("solver", ["lar", "lars", "stagewise"])
@pytest.mark.parametrize("shape", ["tall", "fat"])
def test_constant_y_takes_no_steps(cli, solver, shape):
    X, y = make_dataset("least-squares", *SHAPES[shape])
    fit = train_lar(cli, X, np.full_like(y, 0.1), solver=solver, ranks=2)
    assert fit.model["path/l1"].tolist() == [0] and not fit.model["coef"].any()
    assert fit.model["intercept"] == pytest.approx([0.1]) and fit.summary["status"] == "converged"


@pytest.mark.parametrize("split", ["rows", "columns"])
def test_more_ranks_than_rows_or_features(cli, split):
    X, y = make_dataset("least-squares", 4, 2, density=1)
    assert_matches_scikit_learn(train_lar(cli, X, y, "--split", split, ranks=5), X, y)


@pytest.mark.parametrize("system", ["local", "distributed"])
def test_final_knot_matches_certified_longley_fit(cli, system):
    table = pd.read_csv(require_public_file("tables/longley.csv"))
    X = table[["GNPDEFL", "GNP", "UNEMP", "ARMED", "POP", "YEAR"]].to_numpy(float)
    fit = train_lar(cli, X, table["TOTEMP"].to_numpy(float), "--lar-system", system, ranks=2)
    certified = [15.0618722713733, -0.035819179292591, -2.02022980381683, -1.03322686717359, -0.0511041056535807]
    assert fit.model["coef"][0] == pytest.approx([*certified, 1829.15146461355], rel=1e-7)
    assert fit.model["intercept"][0] == pytest.approx(-3482258.63459582, rel=1e-7)


def test_max_iter_and_penalty_above_first_knot(cli):
    X, y = make_dataset("least-squares", *SHAPES["fat"])
    fit = train_lar(cli, X, y, "--max-iter", 7, ranks=2)
    assert_matches_scikit_learn(fit, X, y, max_steps=7)
    assert (fit.summary["status"], fit.summary["iterations"], fit.summary["l1"]) == (
        "max-iter",
        7,
        extract_path(fit)[0][-1],
    )
    assert fit.summary["gap"] < 1e-12
    fit = train_lar(cli, X, y, "--l1", 1e6)
    assert (fit.summary["status"], fit.summary["nonzeros"], fit.summary["l1"]) == ("converged", 0, 1e6)


def test_interpolated_predictions_match_cd_between_knots(cli):
    X, y = make_dataset("least-squares", *SHAPES["square"])
    fit = train_lar(cli, X, y, ranks=2)
    for l1 in (extract_path(fit)[0][[3, 20]] + extract_path(fit)[0][[4, 21]]) / 2:
        cd_fit = train_lar(cli, X, y, "--l1", l1, "--tol", 1e-13, solver="cd")
        cli.predict(fit.path, cli.work_directory / "data.h5", "--l1", l1, "-o", "out.csv")
        expected = X @ cd_fit.model["coef"][0] + cd_fit.model["intercept"]
        assert pd.read_csv(cli.work_directory / "out.csv")["prediction"].to_numpy() == pytest.approx(expected, abs=1e-5)


def test_nearly_collinear_columns_fall_back_to_block_newton(cli):
    x, difference = np.random.default_rng(0).normal(size=(2, 500))
    path = save_dataset(cli.work_directory / "data.h5", np.c_[x, x + 3e-7 * difference], x + difference)
    fit = cli.train(path, "--model", "least-squares", "--solver", "lars", ranks=2)
    assert fit.summary["solvers"] == ["lars", "block-newton"]
    np.testing.assert_allclose(fit.model["coef"][0], [1 - 1 / 3e-7, 1 / 3e-7], rtol=1e-6)
