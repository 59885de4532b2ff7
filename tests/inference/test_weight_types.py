"""Standard errors under each `--weight-type`, against statsmodels and R."""

import numpy as np
import pytest
import statsmodels.api as sm

from mpilin import LinearRegressor
from tests.support.bootstrap import draw_counts
from tests.support.harness import save_dataset
from tests.support.inference import SETUPS, prepare_arguments, run_inference
from tests.support.r_packages import evaluate_in_r, load_r_dataset

FAMILIES = {
    "logistic": sm.families.Binomial(),
    "poisson": sm.families.Poisson(),
    "gamma": sm.families.Gamma(sm.families.links.Log()),
}


@pytest.fixture(scope="module")
def card_table():
    """Load Card's survey of young men, whose sampling weights are integers near 300,000."""
    table = load_r_dataset("wooldridge", "card")
    return table.assign(region=table.filter(regex="^reg66").to_numpy().argmax(axis=1))


def extract_design(table):
    return table[["educ", "exper", "black"]].to_numpy(float)


def test_integer_weights_require_weight_type(cli, card_table):
    data = save_dataset(
        cli.work_directory / "card.h5", extract_design(card_table), card_table.lwage, weight=card_table.weight
    )
    for procedure in (["--standard-errors"], ["--resample", 5]):
        message = cli.run_expecting_error("train", data, "--model", "least-squares", *procedure, ranks=2)
        assert all(f"--weight-type {name}" in message for name in ("frequency", "sampling", "precision"))
    expected = cli.train(data, "--model", "least-squares").model["coef"]
    for name in ("frequency", "sampling", "precision"):
        np.testing.assert_allclose(
            cli.train(data, "--model", "least-squares", "--weight-type", name).model["coef"], expected
        )


def test_weight_type_without_weights_is_rejected(cli, card_table):
    arguments = prepare_arguments(cli, "least-squares", extract_design(card_table), card_table.lwage)
    assert "no weights" in cli.run_expecting_error("train", *arguments, "--weight-type", "sampling")


@pytest.mark.parametrize(("setup", "factor"), list(zip(SETUPS[:3], [1, 1e-9, 1e3], strict=True)))
def test_sampling_weights_give_robust_errors_at_any_scale(cli, card_table, setup, factor):
    X = extract_design(card_table)
    options = ["--weight-type", "sampling"] * (factor >= 1)  # the default for fractional weights
    reference = sm.WLS(card_table.lwage, sm.add_constant(X), card_table.weight / card_table.weight.mean())
    actual = run_inference(
        cli, "least-squares", X, card_table.lwage, *options, setup=setup, weight=factor * card_table.weight
    )
    expected = reference.fit(cov_type="HC1", use_t=True)
    assert (actual["kind"], actual["rows"], actual["degrees_of_freedom"]) == ("robust", 3010, 3006)
    np.testing.assert_allclose(actual["error"], expected.bse, rtol=1e-5)
    assert (actual["deviance"], actual["dispersion"]) == pytest.approx((expected.ssr, expected.scale))
    options += "--cluster", "region"
    actual = run_inference(
        cli,
        "least-squares",
        X,
        card_table.lwage,
        *options,
        setup=setup,
        weight=factor * card_table.weight,
        region=card_table.region,
    )
    expected = reference.fit(cov_type="cluster", cov_kwds={"groups": card_table.region}, use_t=True)
    np.testing.assert_allclose([actual["error"], actual["p_value"]], [expected.bse, expected.pvalues], rtol=1e-4)


@pytest.mark.filterwarnings("ignore:cov_type not fully supported")
@pytest.mark.parametrize(("model", "ranks"), [("logistic", 4), ("poisson", 5), ("gamma", 1)])
def test_weighted_glm_errors_match_statsmodels(cli, card_table, model, ranks):
    X = extract_design(card_table)
    y = {"logistic": card_table.lwage > 6.3, "poisson": card_table.lwage > 6.5, "gamma": card_table.wage}[
        model
    ].to_numpy(float)
    weight = card_table.weight.to_numpy() / 1e5
    reference = sm.GLM(y, sm.add_constant(X), FAMILIES[model], var_weights=weight)
    setup = ranks, "dense", "rows", "newton"
    actual = run_inference(cli, model, X, y, setup=setup, weight=weight)
    np.testing.assert_allclose(actual["error"], reference.fit(cov_type="HC0", tol=1e-13).bse, rtol=1e-5)
    actual = run_inference(cli, model, X, y, "--weight-type", "precision", setup=setup, weight=weight)
    if model != "poisson":  # Poisson rates with fractional weights are not counts, so they get robust errors
        np.testing.assert_allclose(actual["error"], reference.fit(tol=1e-13).bse, rtol=1e-5)


def test_precision_weights_match_r(cli, card_table):
    table = card_table[["lwage", "educ", "exper", "black", "weight"]].assign(
        weight=card_table.weight * (card_table.index % 7 > 0)
    )
    table.to_csv(cli.work_directory / "card.csv", index=False)
    script = "d <- read.csv('card.csv'); fit <- lm(lwage ~ educ + exper + black, d, weights = weight)"
    expected = evaluate_in_r(
        cli.work_directory, ["stats"], script, table="coef(summary(fit))[, c(2, 4)]", aic="AIC(fit) - 2"
    )
    options = "--weight-type", "precision"
    actual = run_inference(
        cli,
        "least-squares",
        extract_design(card_table),
        card_table.lwage,
        *options,
        setup=SETUPS[2],
        weight=table.weight,
    )
    np.testing.assert_allclose(np.append(actual["error"], actual["p_value"]), expected["table"], rtol=1e-4)
    assert (actual["kind"], actual["rows"], actual["aic"]) == ("model", 2580, pytest.approx(expected["aic"][0]))


def test_poisson_rates_with_precision_weights_equal_counts_with_exposures(cli):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(400, 2))
    exposure = rng.uniform(5, 50, 400)
    counts = rng.poisson(exposure * np.exp(X[:, 0] / 2))
    actual = run_inference(cli, "poisson", X, counts / exposure, "--weight-type", "precision", weight=exposure)
    expected = sm.GLM(counts, sm.add_constant(X), sm.families.Poisson(), exposure=exposure).fit()
    assert actual["kind"] == "model" and actual["error"] == pytest.approx(expected.bse, rel=1e-5)


@pytest.mark.filterwarnings("ignore:cov_type not fully supported")
def test_class_weights_act_as_sampling_weights_with_frequency_weights(cli, card_table):
    X = extract_design(card_table)
    y = (card_table.lwage > 7).to_numpy(int)
    frequency = np.arange(len(y)) % 4
    options = "--class-weight", "1=20", "--weight-type", "frequency"
    actual = run_inference(cli, "logistic", X, y, *options, setup=SETUPS[2], weight=frequency)
    X = X.repeat(frequency, axis=0)
    y = y.repeat(frequency)
    expected = sm.GLM(y, sm.add_constant(X), sm.families.Binomial(), var_weights=1 + 19 * y).fit(cov_type="HC0")
    assert actual["rows"] == len(y) and actual["error"] == pytest.approx(expected.bse, rel=1e-5)
    assert run_inference(cli, "logistic", X, y, *options[:2])["error"] == pytest.approx(expected.bse, rel=1e-5)


def test_cox_with_sampling_weights_matches_r(cli):
    table = load_r_dataset("survival", "flchain")[:800].assign(w=lambda table: 0.3 + table.index % 5)
    table.to_csv(cli.work_directory / "flchain.csv", index=False)
    script = (
        "d <- read.csv('flchain.csv'); fit <- coxph(Surv(futime, death) ~ age + kappa + strata(sex), d, weights = w)"
    )
    aic = "AIC(update(fit, weights = w / mean(w)))"
    expected = evaluate_in_r(cli.work_directory, ["survival"], script, error="sqrt(diag(vcov(fit)))", aic=aic)
    columns = {"e": table.death, "s": table.sex.to_numpy(str), "weight": table.w}
    options = "--event", "e", "--strata", "s"
    actual = run_inference(
        cli, "cox", table[["age", "kappa"]], table.futime, *options, setup=(3, "dense", "rows", "auto"), **columns
    )
    assert [*actual["error"], actual["aic"]] == pytest.approx([*expected["error"], *expected["aic"]], rel=1e-5)


@pytest.mark.parametrize(("weight_type", "covariance"), [("sampling", "HC1"), ("precision", "nonrobust")])
def test_weighted_errors_with_absorbed_effects_match_statsmodels(cli, weight_type, covariance):
    """The last worker has one row, which is a singleton whatever its weight."""
    rng = np.random.default_rng(1)
    worker = np.append(np.arange(120) % 30, 30)
    X = rng.normal(size=(121, 2))
    y = X[:, 0] + np.sin(worker) + rng.normal(size=121)
    weight = rng.integers(2, 9, 121)
    data = save_dataset(cli.work_directory / "data.h5", X, y, weight=weight, worker=worker)
    options = "--absorb", "worker", "--standard-errors", "--weight-type", weight_type
    fit = cli.train(data, "--model", "least-squares", *options, ranks=3)
    design = np.column_stack([X, np.eye(31)[worker]])[:120, :-1]
    expected = sm.WLS(y[:120], design, weight[:120]).fit(cov_type=covariance)
    assert fit.model["inference/error"] == pytest.approx(expected.bse[:2], rel=1e-6)


@pytest.mark.parametrize("weight_type", ["frequency", "sampling"])
def test_resampling_unit_depends_on_weight_type(cli, weight_type):
    rng = np.random.default_rng(2)
    X = rng.normal(size=(80, 1))
    y = X[:, 0] + rng.normal(size=80)
    weight = rng.integers(0, 90, 80)
    options = "--model", "least-squares", "--resample", 30, "--weight-type", weight_type
    fit = cli.train(save_dataset(cli.work_directory / "data.h5", X, y, weight=weight), *options, ranks=2)
    frequencies = weight if weight_type == "frequency" else np.ones(80)
    refit_weights = (
        draw_counts(frequencies, index) * (1 if weight_type == "frequency" else weight) for index in range(30)
    )
    refits = [sm.WLS(y, sm.add_constant(X), refit_weight).fit().params[1] for refit_weight in refit_weights]
    actual = fit.model["resample/low"].item(), fit.model["resample/high"].item()
    assert actual == pytest.approx(np.percentile(refits, [2.5, 97.5]), rel=1e-5)


def test_estimator_accepts_weight_type(card_table):
    X = extract_design(card_table)
    with pytest.raises(ValueError, match="weight_type='sampling'"):
        LinearRegressor(standard_errors=True).fit(X, card_table.lwage, card_table.weight)
    estimator = LinearRegressor(standard_errors=True, weight_type="sampling").fit(
        X, card_table.lwage, card_table.weight
    )
    expected = sm.WLS(card_table.lwage, sm.add_constant(X), card_table.weight).fit(cov_type="HC1")
    np.testing.assert_allclose(estimator.inference()["error"], expected.bse, rtol=1e-5)
