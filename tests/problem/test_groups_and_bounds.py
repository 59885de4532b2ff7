"""The group lasso and bounds, against their optimality conditions and against other programs."""

import numpy as np
import pandas as pd
import pytest
import scipy

from tests.support.harness import save_dataset
from tests.support.r_packages import evaluate_in_r

LEAST_SQUARES = ("--model", "least-squares")
TIGHT_TOLERANCE = ("--tol", 1e-11)


def make_correlated_data(row_count, feature_count, model, storage="dense"):
    rng = np.random.default_rng(row_count)
    X = (rng.normal(size=(row_count, feature_count)) + rng.normal(size=(row_count, 1))) * rng.uniform(
        0.3, 3, feature_count
    )
    X *= rng.random(X.shape) < (1 if storage == "dense" else 0.2)
    z = X[:, :6] @ [0.5, -0.5, 0.3, 0, 0.2, -0.3] + rng.normal(size=row_count)
    y = {"least-squares": z, "logistic": 1.0 * (z > 0), "softmax": np.digitize(z, [-1, 1]), "poisson": np.round(abs(z))}
    return X, y[model], rng


def compute_loss_gradient(model, X, y, weight, fit):
    """Return the loss gradient, of shape (features, outputs)."""
    z = X @ fit.model["coef"].T + fit.model["intercept"]
    if model == "softmax":
        loss_derivative = scipy.special.softmax(z, axis=1) - np.eye(3)[y]
    else:
        loss_derivative = {"least-squares": np.copy, "logistic": scipy.special.expit, "poisson": np.exp}[model](z) - y[
            :, None
        ]
    assert weight @ loss_derivative == pytest.approx(0, abs=1e-6)
    return X.T @ (weight[:, None] * loss_derivative)


def make_model_arguments(model):
    return "--model", "logistic" if model == "softmax" else model


@pytest.mark.parametrize(
    ("model", "shape", "storage", "l1", "l2", "rank_count"),
    [
        ("least-squares", (80, 900), "dense", 8, 0, 1),
        ("least-squares", (300, 30), "dense", 20, 5, 3),
        ("logistic", (200, 700), "csr", 1.5, 0, 2),
        ("poisson", (300, 30), "dense", 10, 0, 5),
        ("softmax", (300, 30), "dense", 8, 1, 4),
    ],
)
def test_group_lasso_is_optimal(cli, model, shape, storage, l1, l2, rank_count):
    X, y, rng = make_correlated_data(*shape, model, storage)
    groups = 7 * rng.integers(shape[1] // 3, size=shape[1])
    weight = rng.uniform(0.5, 2, shape[0])
    factor = rng.uniform(0.5, 2, shape[1]) * (np.arange(shape[1]) != 7)
    path = save_dataset(cli.work_directory / "data.h5", X, y, storage, groups=groups, weight=weight, factor=factor)
    arguments = (
        path,
        *make_model_arguments(model),
        "--feature-groups",
        "groups",
        "--penalty-factor",
        "factor",
        "--standardize",
    )
    arguments += "--l1", l1, "--l2", l2
    fit = cli.train(*arguments, *TIGHT_TOLERANCE, ranks=rank_count)
    w = fit.model["coef"].T
    std = np.sqrt(np.cov(X.T, aweights=weight, ddof=0).diagonal())
    gradient = compute_loss_gradient(model, X, y, weight, fit)
    scale = (factor * std)[:, None]
    gradient += l2 * scale * std[:, None] * w
    assert gradient[7] == pytest.approx(0, abs=1e-6)
    group_is_active = []
    for is_member in ((groups == group) & (factor > 0) for group in np.unique(groups[factor > 0])):
        subgradient = -gradient[is_member] / scale[is_member] / l1 / np.sqrt(is_member.sum())
        scaled_coef = (scale * w)[is_member]
        group_is_active.append(scaled_coef.any())
        if scaled_coef.any():
            assert subgradient == pytest.approx(scaled_coef / np.linalg.norm(scaled_coef), abs=1e-4)
        else:
            assert np.linalg.norm(subgradient) <= 1 + 1e-6
    assert 1 < sum(group_is_active) < len(group_is_active)
    for iteration_count in (0, 1):
        early_summary = cli.train(*arguments, "--max-iter", iteration_count, *TIGHT_TOLERANCE).summary
        assert 1 - fit.summary["objective"] / early_summary["objective"] <= early_summary["gap"]


@pytest.mark.parametrize(
    ("model", "shape", "storage", "options", "rank_count"),
    [
        ("least-squares", (60, 900), "dense", "--feature-groups groups --l1 25 --l2 1", 3),
        ("softmax", (200, 12), "csr", "--feature-groups groups --path 5 --path-ratio 0.1 --cv 3", 2),
        ("logistic", (200, 12), "dense", "--lower lower --upper 0.2 --l2 0", 2),
        ("poisson", (100, 300), "csr", "--lower lower --l1 6", 1),
        ("cox", (100, 6), "dense", "--event event --l1 4 --feature-groups groups", 5),
    ],
)
def test_column_split_matches_one_rank(cli, model, shape, storage, options, rank_count):
    X, y, rng = make_correlated_data(*shape, "least-squares" if model == "cox" else model, storage)
    arrays = {
        "groups": rng.integers(shape[1] // 3, size=shape[1]),
        "lower": np.append(np.full(shape[1] - 1, -0.1), -np.inf),  # only the last rank has an infinite bound
        "weight": rng.integers(3, size=shape[0]),
        **({"event": rng.integers(2, size=shape[0])} if model == "cox" else {}),
    }
    path = save_dataset(cli.work_directory / "data.h5", X, np.exp(y) if model == "cox" else y, storage, **arrays)
    arguments = path, *make_model_arguments(model), *options.split(), *TIGHT_TOLERANCE
    expected = cli.train(*arguments)
    actual = cli.train(*arguments, "--split", "columns", ranks=rank_count)
    assert actual.summary["split"] == "columns" and actual.model["coef"].any()
    assert actual.model["coef"] == pytest.approx(expected.model["coef"], abs=1e-5)
    assert actual.summary["metrics"] == pytest.approx(expected.summary["metrics"], rel=1e-4)


def test_singleton_groups_match_lasso(cli):
    X, y, _ = make_correlated_data(100, 400, "logistic")
    path = save_dataset(cli.work_directory / "data.h5", X, y, groups=np.arange(400))
    arguments = path, "--path", 8, "--path-ratio", 0.1, "--cv", 3, "--tol", 1e-10
    lasso_fit = cli.train(*arguments)
    group_fit = cli.train(*arguments, "--feature-groups", "groups", ranks=2)
    assert group_fit.model["path/l1"] == pytest.approx(lasso_fit.model["path/l1"])
    assert group_fit.model["coef"] == pytest.approx(lasso_fit.model["coef"], abs=1e-5)
    assert group_fit.summary["metrics"] == pytest.approx(lasso_fit.summary["metrics"], rel=1e-5)


def test_levels_of_a_category_are_selected_together(cli):
    rng = np.random.default_rng(0)
    table = pd.DataFrame({name: rng.choice(list("abcd"), 400) for name in ("town", "noise")})
    table["y"] = 2.0 * (table["town"] == "a") + rng.normal(size=400)
    table.to_csv(path := cli.work_directory / "table.csv", index=False)
    fit = cli.train(path, *LEAST_SQUARES, "--feature-groups", "columns", "--l1", 25, ranks=2)
    assert (fit.model["coef"][0] != 0).tolist() == [True] * 4 + [False] * 4


@pytest.mark.parametrize(
    ("model", "shape", "storage", "l1", "l2", "has_finite_bounds", "rank_count"),
    [
        ("least-squares", (80, 600), "dense", 5, 0, False, 1),
        ("least-squares", (300, 30), "dense", 0, 0, True, 3),
        ("logistic", (300, 30), "dense", 0, 0, False, 2),
        ("logistic", (200, 700), "csr", 0, 2, False, 4),
        ("poisson", (300, 30), "dense", 10, 1, True, 1),
        ("softmax", (300, 30), "dense", 3, 0, False, 5),
    ],
)
def test_bounded_fits_are_optimal(cli, model, shape, storage, l1, l2, has_finite_bounds, rank_count):
    X, y, rng = make_correlated_data(*shape, model, storage)
    X[:, 8] = 0
    widest_bound = 1e3 if has_finite_bounds else np.inf
    lower = rng.choice([-widest_bound, -0.1, 0], shape[1])
    upper = rng.choice([widest_bound, 0.1], shape[1])
    # These bounds exclude 0.
    lower[[7, 8, 9]] = 0.05
    upper[[9, 10]] = [0.05, -0.02]
    lower[10] = -widest_bound
    path = save_dataset(cli.work_directory / "data.h5", X, y, storage, lower=lower, upper=upper)
    arguments = path, *make_model_arguments(model), "--lower", "lower", "--upper", "upper", "--l1", l1, "--l2", l2
    fit = cli.train(*arguments, *TIGHT_TOLERANCE, ranks=rank_count)
    w = fit.model["coef"].T
    gradient_step = w - (compute_loss_gradient(model, X, y, np.ones(len(y)), fit) + l2 * w) / len(y)
    thresholded = np.sign(gradient_step) * np.maximum(abs(gradient_step) - l1 / len(y), 0)
    assert w == pytest.approx(thresholded.clip(lower[:, None], upper[:, None]), abs=1e-5)
    assert (lower[:, None] <= w).all() and (w <= upper[:, None]).all()
    if l1 or l2 or has_finite_bounds:
        early_summary = cli.train(*arguments, "--max-iter", 0).summary
        assert 1 - fit.summary["objective"] / early_summary["objective"] <= early_summary["gap"]
    else:
        assert fit.summary["gap"] is None


@pytest.mark.parametrize("shape", [(200, 20), (30, 40)])
def test_non_negative_least_squares(cli, shape):
    X, y, _ = make_correlated_data(*shape, "least-squares")
    X[:, 9] = -X[:, 1]  # collinear, yet needed
    fit = cli.train(
        save_dataset(cli.work_directory / "data.h5", X, y), *LEAST_SQUARES, "--lower", 0, "--intercept", "none", ranks=2
    )
    assert fit.summary["objective"] == pytest.approx(scipy.optimize.nnls(X, y)[1] ** 2 / 2, rel=1e-9)


def test_bounded_path_matches_glmnet(cli):
    X, y, _ = make_correlated_data(300, 30, "logistic")
    np.savetxt(cli.work_directory / "data.txt", np.column_stack([y, X]))
    fit = cli.train(
        save_dataset(cli.work_directory / "data.h5", X, y), "--lower", 0, "--upper", 0.3, "--path", 10, *TIGHT_TOLERANCE
    )
    assert fit.model["path/coef/indptr"][1] == 0 < fit.model["path/coef/indptr"][2]
    script = f"""d <- as.matrix(read.table("data.txt"))
        m <- glmnet(d[, -1], d[, 1], "binomial", lambda = {fit.summary["l1"] / 300!r}, standardize = FALSE,
                    lower.limits = 0, upper.limits = 0.3, thresh = 1e-16)"""
    assert fit.model["coef"][0] == pytest.approx(
        evaluate_in_r(cli.work_directory, ["glmnet"], script, w="m$beta")["w"], abs=1e-5
    )


def test_bound_gives_separable_data_a_finite_optimum(cli):
    x = np.linspace(-1, 1, 40)
    path = save_dataset(cli.work_directory / "separable.h5", x[:, None], x > 0)
    assert cli.train(path, "--l2", 0, "--upper", 50).model["coef"] == 50
    assert "no finite optimum" in cli.train(path, "--l2", 0, "--lower", 0, status=3).err


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        ("--feature-groups groups --l2 1", "needs --l1"),
        ("--feature-groups groups --l1 1 --lower 0", "does not combine"),
        ("--feature-groups groups --l1 1 --solver prox-newton", "active-set"),
        ("--lower 0 --model least-squares --solver lars", "active-set"),
        ("--lower 0 --l2 0 --standard-errors", "does not combine"),
        ("--lower 0 --unpenalized x1", "x1 is unpenalised"),
        ("--upper 0 --model tree", "does not apply to trees"),
        ("--upper 0 --model hinge-svm", "not for hinge-svm"),
    ],
)
def test_invalid_group_and_bound_options_are_rejected(cli, options, expected_message):
    X, y, _ = make_correlated_data(40, 6, "logistic")
    assert expected_message in cli.run_expecting_error(
        "train", save_dataset(cli.work_directory / "data.h5", X, y, groups=np.arange(6) // 2), *options.split()
    )
