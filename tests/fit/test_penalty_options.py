"""--l1-ratio, --penalties, --unpenalized and --delta, and gamma under every penalty, by the optimality conditions."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm

from mpilin.fit.selection.penalty_grid import PenaltySchedule
from mpilin.options.training import Options
from tests.support.harness import save_dataset
from tests.support.paths import iterate_path_steps
from tests.support.reference import ReferenceProblem, make_dataset

TIGHT_TOLERANCE = ["--tol", 1e-11]


def assert_every_step_optimal(fit, model, X, y, **reference_kwargs):
    for l1, l2, step in zip(fit.model["path/l1"], fit.model["path/l2"], iterate_path_steps(fit.model), strict=True):
        assert ReferenceProblem(model, X, y, l1, l2, **reference_kwargs).compute_kkt_violation(step) < 1e-3


@pytest.mark.parametrize("ratio", [0, 0.3, 1])
@pytest.mark.parametrize(("model", "class_count"), [("logistic", 2), ("logistic", 3), ("gamma", 2)])
def test_l1_ratio_is_constant_along_path(cli, model, class_count, ratio):
    X, y = make_dataset(model, class_count=class_count)
    fit = cli.train(
        save_dataset(cli.work_directory / "data.h5", X, y),
        "--model",
        model,
        "--l1-ratio",
        ratio,
        "--path",
        5,
        *TIGHT_TOLERANCE,
    )
    l1 = fit.model["path/l1"]
    l2 = fit.model["path/l2"]
    assert l1 / (l1 + l2) == pytest.approx(ratio) and len(l1) == 5
    assert next(iterate_path_steps(fit.model))["coef"].any() == (ratio == 0)
    assert_every_step_optimal(fit, model, X, y)


@pytest.mark.parametrize(
    ("options", "l1", "l2"),
    [
        ([], [9, 2, 0.5], 0),
        (["--l2", 3], [9, 2, 0.5], 3),
        (["--path-over", "l2", "--l1", 1], 1, [9, 2, 0.5]),
        (["--l1-ratio", 0.2], [9, 2, 0.5], [36, 8, 2]),
        (["--cv", 3], [9, 2, 0.5], 0),
    ],
)
def test_explicit_penalties_define_path_without_scaling(cli, options, l1, l2):
    X, y = make_dataset("gamma")
    X[:, 0] *= 50
    fit = cli.train(
        save_dataset(cli.work_directory / "data.h5", X, y),
        "--model",
        "gamma",
        "--penalties",
        "2,9,0.5",
        *options,
        *TIGHT_TOLERANCE,
        ranks=2,
    )
    assert fit.model["path/l1"] == pytest.approx(l1) and fit.model["path/l2"] == pytest.approx(l2)
    assert_every_step_optimal(fit, "gamma", X, y)


@pytest.mark.parametrize(("model", "class_count"), [("logistic", 2), ("logistic", 3), ("least-squares", 2)])
def test_unpenalized_accepts_feature_or_categorical_column(cli, model, class_count):
    X, y = make_dataset(model, 150, 4, class_count)
    table = pd.DataFrame(X, columns=list("abcd")).assign(town=["p", "q", "r"] * 50, y=y)
    table.to_csv(cli.work_directory / "data.csv", index=False)
    fit = cli.train("data.csv", "--model", model, "--unpenalized", "b,town", "--path", 4, *TIGHT_TOLERANCE, ranks=2)
    town_indicators = pd.get_dummies(table.town).to_numpy(float)[:, 7 - fit.model["coef"].shape[1] :]
    penalty_factor = np.r_[1, 0, 1, 1, np.zeros(town_indicators.shape[1])]
    assert_every_step_optimal(fit, model, np.c_[X, town_indicators], y, factor=penalty_factor)
    first_coef = next(iterate_path_steps(fit.model))["coef"]
    assert first_coef[:, 1].all() and not first_coef[:, penalty_factor > 0].any()
    assert "'twon'" in cli.run_expecting_error(
        "train", "data.csv", "--model", model, "--l1", 1, "--unpenalized", "twon"
    )


@pytest.mark.parametrize(("l1", "l2"), [(0, 0), (1, 0), (0, 1)])
@pytest.mark.parametrize("delta", [0.05, 4])
def test_delta_sets_huber_threshold(cli, delta, l1, l2):
    X, y = make_dataset("huber")
    problem = ReferenceProblem("huber", X, 3 * y, l1 * delta, l2, delta=delta)
    fit = cli.train(
        save_dataset(cli.work_directory / "data.h5", X, problem.y),
        *problem.to_train_arguments(),
        *TIGHT_TOLERANCE,
        ranks=2,
    )
    assert fit.summary["objective"] == pytest.approx(problem.compute_model_objective(fit.model), rel=1e-10)
    assert problem.compute_kkt_violation(fit.model) < 1e-3
    assert cli.predict(fit.path, "data.h5").summary["metrics"] == pytest.approx(fit.summary["metrics"])


def test_gamma_estimates_and_errors_match_statsmodels(cli):
    X, y = make_dataset("gamma")
    fit = cli.train(
        save_dataset(cli.work_directory / "data.h5", X, y), "--model", "gamma", "--standard-errors", ranks=3
    )
    reference = sm.GLM(y, sm.add_constant(X), sm.families.Gamma(sm.families.links.Log())).fit(tol=1e-13)
    assert np.r_[fit.model["intercept"], fit.model["coef"][0]] == pytest.approx(reference.params, abs=1e-7)
    assert fit.model["inference/error"] == pytest.approx(reference.bse, rel=1e-5)


@pytest.mark.parametrize("model", ["least-squares", "logistic"])
@pytest.mark.parametrize(("ranks", "split"), [(1, "rows"), (2, "rows"), (3, "columns")])
def test_lasso_gives_exact_zeros_for_complementary_indicators(cli, model, ranks, split):
    """Either of two indicators that sum to 1 may carry the effect; no coefficient may be mere rounding error."""
    for seed in range(4):
        X, y = make_dataset(model, 200, 4, seed=seed)
        X = np.c_[X[:, 1:], X[:, 0] > 0.5, X[:, 0] <= 0.5]
        fit = cli.train(
            save_dataset(cli.work_directory / "data.h5", X, y),
            "--model",
            model,
            "--path",
            10,
            "--split",
            split,
            ranks=ranks,
        )
        assert np.abs(fit.model["path/coef/data"]).min() > 1e-9


@pytest.mark.parametrize(
    ("loss_increase", "final_decrease", "expected_step_count"), [(0.05, 0, 50), (0.005, 0, 60), (0.005, 1e-4, 100)]
)
def test_path_stops_early_after_validation_loss_minimum(loss_increase, final_decrease, expected_step_count):
    steps_past_minimum = np.arange(100) - 30
    losses = np.where(
        steps_past_minimum < 0,
        1 - steps_past_minimum / 100,
        1 + loss_increase * np.minimum(steps_past_minimum / 10, 1) - final_decrease * steps_past_minimum / 10,
    )
    steps = PenaltySchedule(Options(cv=5, path_over="l1"), False, 1.0)
    while steps.should_continue(losses[None, : (step_count := steps.add_batch().stop)], np.ones((1, step_count))):
        pass
    assert step_count == expected_step_count
