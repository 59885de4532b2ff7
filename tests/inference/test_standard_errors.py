"""--standard-errors, against published tables and statsmodels."""

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import statsmodels.api as sm
from statsmodels.miscmodels.ordinal_model import OrderedModel

from tests.support.harness import require_public_file, save_dataset
from tests.support.inference import SETUPS, prepare_arguments, run_inference
from tests.support.reference import make_dataset

parametrize_setups = pytest.mark.parametrize("setup", SETUPS, ids=lambda setup: "-".join(map(str, setup)))


def assert_inference_matches(actual, reference, deviance):
    low, high = np.reshape(reference.conf_int(), (-1, 2)).T
    expected = {
        "estimate": reference.params,
        "error": reference.bse,
        "statistic": reference.tvalues,
        "low": low,
        "high": high,
    }
    for name, values in expected.items():
        assert actual[name] == pytest.approx(values.T.ravel(), rel=1e-4, abs=1e-4), name
    assert actual["p_value"] == pytest.approx(reference.pvalues.T.ravel(), rel=1e-2)
    assert (actual["deviance"], actual["aic"]) == pytest.approx((deviance, reference.aic), rel=1e-8)


@parametrize_setups
@pytest.mark.parametrize(("model", "family"), [("logistic", sm.families.Binomial), ("poisson", sm.families.Poisson)])
def test_weights_and_offsets_match_statsmodels(cli, model, family, setup):
    X, y = make_dataset(model, 200, 4)
    X[:, 1] += 1000
    weight = np.arange(200) % 4
    offset = np.sin(np.arange(200)) / 3
    repeated_rows = np.repeat(np.arange(200), weight)
    reference = sm.GLM(y[repeated_rows], sm.add_constant(X[repeated_rows]), family(), offset[repeated_rows]).fit(
        tol=1e-13
    )
    actual = run_inference(cli, model, X, y, "--weight-type", "frequency", setup=setup, weight=weight, offset=offset)
    assert_inference_matches(actual, reference, reference.deviance)
    assert actual["term"].tolist() == ["(intercept)", "x0", "x1", "x2", "x3"] and actual["degrees_of_freedom"] == np.inf


@parametrize_setups
@pytest.mark.parametrize("intercept", ["free", "penalized", "none"])
def test_least_squares_uses_t_and_the_estimated_variance(cli, intercept, setup):
    X, y = make_dataset("least-squares", 15, 4)
    weight = 1 + np.arange(15) % 2
    design = X if intercept == "none" else sm.add_constant(X)
    reference = sm.OLS(y.repeat(weight), design.repeat(weight, axis=0)).fit()
    actual = run_inference(
        cli, "least-squares", X, y, "--intercept", intercept, "--weight-type", "frequency", setup=setup, weight=weight
    )
    assert_inference_matches(actual, reference, reference.ssr)
    assert actual["degrees_of_freedom"] == reference.df_resid


@parametrize_setups
def test_softmax_uses_first_class_as_baseline(cli, setup):
    X, y = make_dataset("logistic", 300, 2, 3)
    reference = sm.MNLogit(y, sm.add_constant(X)).fit(disp=False)
    actual = run_inference(cli, "logistic", X, np.array(["a", "b", "é"])[y], setup=setup)
    assert_inference_matches(actual, reference, -2 * reference.llf)
    assert actual["term"][2:4].tolist() == ["b: x1", "é: (intercept)"]


@parametrize_setups
def test_ordinal_errors_include_the_cutpoints(cli, setup):
    X, y = make_dataset("ordinal", 300, 3, 3)
    reference = OrderedModel(y, X, distr="logit").fit(method="newton", disp=False)
    # statsmodels' parameters are the first cutpoint and a log increment, for columns shifted by 500.
    jacobian = np.eye(5)
    jacobian[3:, 0] = 500
    jacobian[4, 3:] = [1, np.exp(reference.params[4])]
    actual = run_inference(cli, "ordinal", X + np.array([500, 0, 0]), y, setup=setup)
    assert actual["error"] == pytest.approx(np.sqrt(np.diag(jacobian @ reference.cov_params() @ jacobian.T)), rel=1e-3)
    assert actual["aic"] == pytest.approx(reference.aic) and actual["term"].tolist() == ["x0", "x1", "x2", "0|1", "1|2"]


def test_saheart_matches_published_errors(cli):
    table = pd.read_csv(require_public_file("tables/saheart.csv"))
    table["famhist"] = table["famhist"] == "Present"
    X = table[["sbp", "tobacco", "ldl", "famhist", "obesity", "alcohol", "age"]].to_numpy(float)
    fit = cli.train(*prepare_arguments(cli, "logistic", X, table["chd"]), ranks=4)
    assert fit.model["inference/error"].round(3).tolist() == [0.964, 0.006, 0.026, 0.057, 0.225, 0.029, 0.004, 0.010]
    assert fit.model["inference/deviance"] == pytest.approx(483.17403, abs=1e-5)


def test_longley_errors_are_numerically_accurate(cli):
    table = pd.read_csv(require_public_file("tables/longley.csv"))
    y = table.pop("TOTEMP").to_numpy(float)
    X = table.to_numpy(float)
    fit = cli.train(*prepare_arguments(cli, "least-squares", X, y), ranks=3)
    assert fit.model["inference/error"] == pytest.approx(sm.OLS(y, sm.add_constant(X)).fit().bse, rel=1e-9)


def test_empty_column_has_nan_error_and_does_not_affect_others(cli):
    X, y = make_dataset("least-squares", 30, 3)
    unpadded_inference, padded_inference = (
        run_inference(cli, "least-squares", design, y, setup=SETUPS[1]) for design in (X, np.pad(X, [(0, 0), (1, 0)]))
    )
    assert np.isnan(padded_inference["error"][1]) and np.delete(padded_inference["error"], 1) == pytest.approx(
        unpadded_inference["error"]
    )
    assert padded_inference["aic"] == pytest.approx(unpadded_inference["aic"])


@pytest.mark.parametrize(("model", "class_count"), [("least-squares", 2), ("logistic", 3), ("ordinal", 3)])
@pytest.mark.parametrize("combination", [[2, 0, -1, 0], [0, 0, 0, 0]])
def test_collinear_column_is_reported_and_does_not_affect_other_errors(cli, model, class_count, combination):
    X, y = make_dataset(model, 200, 4, class_count)
    arguments = prepare_arguments(
        cli, model, np.column_stack([X, X @ combination + 0.3]), y, feature_names=list("abcde")
    )
    fit = cli.train(*arguments, ranks=2)
    assert fit.summary["not_identified"] == ["e"]
    is_dropped = np.array([term.split(": ")[-1] == "e" for term in fit.model["inference/term"]])
    assert np.isnan(fit.model["inference/estimate"][is_dropped]).all()
    assert fit.model["inference/error"][~is_dropped] == pytest.approx(run_inference(cli, model, X, y)["error"])


def test_unsupported_standard_errors_are_rejected(cli):
    X, y = make_dataset("logistic", 30, 3)
    assert "needs a likelihood" in cli.run_expecting_error("train", *prepare_arguments(cli, "svm", X, y))
    assert "no penalty" in cli.run_expecting_error("train", *prepare_arguments(cli, "logistic", X, y), "--l1", 1)
    fractional_weights = np.full(30, 1 / 30)
    arguments = *prepare_arguments(cli, "least-squares", X, y, weight=fractional_weights), "--weight-type", "frequency"
    assert "k copies" in cli.run_expecting_error("train", *arguments, ranks=2)
    wide_X = scipy.sparse.eye_array(1_000_010, 1_000_000, format="csr")
    arguments = prepare_arguments(cli, "least-squares", wide_X, np.arange(wide_X.shape[0]))
    assert "memory per rank allows at most" in cli.run_expecting_error("train", *arguments)


def test_all_collinear_columns_are_detected_in_wide_design(cli):
    """Each of 100 counties is the sum of its 31 zip codes, and one zip code is collinear with the intercept."""
    zip_code = np.arange(6200) % 3100
    X = scipy.sparse.hstack([scipy.sparse.eye_array(3100).tocsr()[zip_code], np.eye(100)[zip_code // 31]], "csr")
    y = np.random.default_rng(0).normal(size=6200)
    fit = cli.train(save_dataset(cli.work_directory / "data.h5", X, y), "--model", "least-squares", ranks=2)
    assert fit.summary["not_identified"] == [f"x{index}" for index in range(3099, 3200)]
    means = (y[:3100] + y[3100:]) / 2
    np.testing.assert_allclose(fit.model["coef"][0, :3100], means - means[-1], atol=1e-4)
