"""Tweedie and negative binomial regression."""

import numpy as np
import pytest
import scipy

from mpilin.problem.loss import MarginLoss
from mpilin.problem.losses.negative_binomial import NegativeBinomial
from mpilin.problem.losses.tweedie import Tweedie
from tests.support.harness import save_dataset
from tests.support.r_packages import evaluate_in_r, load_r_dataset

NEGATIVE_BINOMIAL = ("--model", "negative-binomial")


def concatenate_parameters(fit):
    return np.r_[fit.model["intercept"], fit.model["coef"][0]]


def write_visits_data(cli):
    table = load_r_dataset("AER", "NMES1988")
    X = table[["hospital", "chronic", "age", "school", "income"]].to_numpy(float)
    table.to_csv(cli.work_directory / "visits.csv", index=False)
    return save_dataset(cli.work_directory / "visits.h5", X, table["visits"]), X, table["visits"].to_numpy(float)


def write_count_data(cli, dispersion=0.7):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(500, 8))
    y = rng.poisson(np.exp(1 + X[:, :3] @ [0.6, -0.4, 0.2]) * rng.gamma(1 / dispersion, dispersion, len(X)))
    return save_dataset(cli.work_directory / "counts.h5", X, y), X, y


@pytest.mark.parametrize(
    "pointwise_loss", [Tweedie(1.01), Tweedie(1.5), Tweedie(1.99), NegativeBinomial(3.0), NegativeBinomial(1e-9)]
)
def test_derivatives_and_conjugate(pointwise_loss):
    for y, z in [(0.0, -3.0), (0.0, 2.0), (1.0, 0.1), (0.01, 6.0), (900.0, -4.0), (7.0, 2.0)]:
        loss = MarginLoss(pointwise_loss, np.array([y]), np.ones(1))
        derivatives_below, derivatives, derivatives_above = (
            loss.compute_derivatives(np.array([z + step])) for step in (-1e-4, 0, 1e-4)
        )
        assert derivatives.loss_derivative[0] == pytest.approx(
            (derivatives_above.value - derivatives_below.value) / 2e-4, rel=1e-6
        )
        assert derivatives.curvature[0] == pytest.approx(
            (derivatives_above.loss_derivative - derivatives_below.loss_derivative)[0] / 2e-4, rel=1e-5
        )
        assert loss.compute_dual_value(derivatives, 1.0) == pytest.approx(
            derivatives.value - z * derivatives.loss_derivative[0], rel=1e-9
        )


@pytest.mark.parametrize(("rank_count", "power"), [(1, 1.5), (3, 1.1)])
def test_tweedie_matches_statsmodels(cli, rank_count, power):
    sm = pytest.importorskip("statsmodels.api")
    path, X, y = write_visits_data(cli)
    expected = sm.GLM(y, sm.add_constant(X), sm.families.Tweedie(var_power=power)).fit(tol=1e-13)
    fit = cli.train(path, "--model", "tweedie", "--power", power, "--standard-errors", ranks=rank_count)
    assert concatenate_parameters(fit) == pytest.approx(expected.params, rel=1e-6)
    assert fit.model["inference/error"] == pytest.approx(expected.bse, rel=1e-6)
    assert fit.summary["objective"] == pytest.approx(expected.deviance / 2)
    likelihood = expected.family.loglike(y, expected.mu, scale=expected.deviance / len(y))
    assert fit.model["inference/aic"] == pytest.approx(-2 * likelihood + 12, abs=2.01)


def test_tweedie_gap_bounds_error(cli):
    path, X, y = write_count_data(cli)
    arguments = path, "--model", "tweedie", "--power", 1.3, "--l1", 20
    early_fit = cli.train(*arguments, "--max-iter", 1)
    converged_fit = cli.train(*arguments, "--tol", 1e-11, ranks=2)
    assert 0 < 1 - converged_fit.summary["objective"] / early_fit.summary["objective"] <= early_fit.summary["gap"]
    w = converged_fit.model["coef"][0]
    mean = np.exp(X @ converged_fit.model["coef"][0] + converged_fit.model["intercept"])
    gradient = X.T @ ((mean - y) * mean**-0.3)
    assert gradient == pytest.approx(np.where(w == 0, gradient.clip(-20, 20), -20 * np.sign(w)), abs=1e-5)


@pytest.mark.parametrize("rank_count", [1, 4])
def test_negative_binomial_matches_r_mass(cli, rank_count):
    path, *_ = write_visits_data(cli)
    script = """m <- glm.nb(visits ~ hospital + chronic + age + school + income, read.csv("visits.csv"),
        control = glm.control(epsilon = 1e-13, maxit = 100))"""
    expressions = {
        "coef": "coef(m)",
        "error": "sqrt(diag(vcov(m)))",
        "shape": "m$theta",
        "aic": "AIC(m)",
        "ll": "logLik(m)",
    }
    expected = evaluate_in_r(cli.work_directory, ["MASS"], script, **expressions)
    fit = cli.train(path, *NEGATIVE_BINOMIAL, "--standard-errors", ranks=rank_count)
    assert concatenate_parameters(fit) == pytest.approx(expected["coef"], rel=1e-5)
    assert fit.model["inference/error"] == pytest.approx(expected["error"], rel=1e-5)
    assert fit.summary["dispersion"] == pytest.approx(1 / expected["shape"][0], rel=1e-6)
    assert [fit.summary["objective"], fit.model["inference/aic"]] == pytest.approx(
        [-expected["ll"][0], expected["aic"][0]]
    )


def test_dispersion_is_estimated_per_path_step(cli):
    path, X, y = write_count_data(cli)
    assert cli.train(path, *NEGATIVE_BINOMIAL, "--path", 2, "--path-ratio", 0.99).model[
        "path/coef/indptr"
    ].tolist() == [0, 0, 1]
    selected_fit = cli.train(
        path, *NEGATIVE_BINOMIAL, "--path", 6, "--path-ratio", 0.01, "--cv", 3, "--tol", 1e-9, ranks=2
    )
    mean = np.exp(X @ selected_fit.model["coef"][0] + selected_fit.model["intercept"])

    def compute_loss(dispersion):
        return -scipy.stats.nbinom.logpmf(y, 1 / dispersion, 1 / (1 + dispersion * mean)).mean()

    minimum = scipy.optimize.minimize_scalar(compute_loss, bounds=(0.01, 10), options={"xatol": 1e-9})
    assert selected_fit.summary["dispersion"] == pytest.approx(minimum.x, rel=1e-5)
    assert cli.predict(selected_fit.path, path).summary["metrics"]["loss"] == pytest.approx(minimum.fun)
    fixed_arguments = "--l1", selected_fit.summary["l1"], "--dispersion", minimum.x, "--standardize", "--tol", 1e-9
    assert concatenate_parameters(cli.train(path, *NEGATIVE_BINOMIAL, *fixed_arguments)) == pytest.approx(
        concatenate_parameters(selected_fit), abs=1e-5
    )


def test_underdispersed_counts_reduce_to_poisson(cli):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(400, 2))
    path = save_dataset(cli.work_directory / "narrow.h5", X, rng.binomial(10, scipy.special.expit(X[:, 0] / 3)))
    fit = cli.train(path, *NEGATIVE_BINOMIAL)
    assert fit.summary["dispersion"] <= 1e-9
    assert concatenate_parameters(fit) == pytest.approx(
        concatenate_parameters(cli.train(path, "--model", "poisson")), abs=1e-7
    )


@pytest.mark.parametrize("model", ["tweedie", "negative-binomial"])
def test_negative_label_error_names_row(cli, model):
    path = save_dataset(cli.work_directory / "bad.h5", np.eye(6, 2), [1, 0, 2, 3, -1, 2])
    assert "row 4" in cli.run_expecting_error("train", path, "--model", model, ranks=2)
