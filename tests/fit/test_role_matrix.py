"""Model and role combinations of docs/roles.md that single-option tests omit, against statsmodels and R."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from sklearn import metrics

from tests.support.bootstrap import draw_counts
from tests.support.r_packages import evaluate_in_r

ROW_COUNT = 240
OTHER_COLUMNS = {"count", "label", "time", "event", "w", "shift", "site", "pair"}


@pytest.fixture
def table(cli):
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.normal(size=(ROW_COUNT, 3)), columns=["a", "b", "shift"])
    table["w"] = rng.uniform(0.2, 3, ROW_COUNT)
    table["site"] = np.arange(ROW_COUNT) % 4
    table["pair"] = np.arange(ROW_COUNT) // 2
    margin = (table.a + table["shift"]) / 2 + table.site / 4
    table["count"] = rng.poisson(np.exp(margin))
    table["label"] = 1 * (margin + rng.logistic(size=ROW_COUNT) > 1.5)
    table["time"] = rng.exponential(np.exp(-margin))
    table["event"] = 1 * (rng.random(ROW_COUNT) < 0.8)
    table.to_csv(cli.work_directory / "table.csv", index=False)
    return table


def fit_table(cli, *options, ranks=2, data="table.csv"):
    unused_columns = ",".join(sorted(OTHER_COLUMNS - set(options)))
    return cli.train(data, "--drop", unused_columns, "--l2", 0, "--tol", 1e-12, *options, ranks=ranks)


def encode_pairs(table):
    """Return the group index of each row; the reader numbers groups in the sort order of their text."""
    return np.unique(table.pair.to_numpy(str), return_inverse=True)[1]


def fit_glm(rows, label, family, weight):
    design = sm.add_constant(rows[["a", "b"]])
    return sm.GLM(rows[label], design, family, offset=rows["shift"], var_weights=weight).fit(tol=1e-13)


def predict_glm(fit, rows):
    return fit.predict(sm.add_constant(rows[["a", "b"]]), offset=rows["shift"])


def predict_by_site(table, label, family, weight):
    fits = (fit_glm(table[table.site != site], label, family, weight[table.site != site]) for site in range(4))
    return pd.concat(predict_glm(fit, table[table.site == site]) for site, fit in enumerate(fits)).sort_index()


def test_weights_and_offsets_in_folds_and_metrics(cli, table):
    options = "--model", "poisson", "--y", "count", "--weight", "w", "--offset", "shift"
    family = sm.families.Poisson()
    predictions_by_procedure = {
        (): predict_glm(fit_glm(table, "count", family, table.w), table),
        ("--cv", 4, "--groups", "site"): predict_by_site(table, "count", family, table.w),
    }
    for procedure, predictions in predictions_by_procedure.items():
        expected = {
            "loss": metrics.mean_poisson_deviance(table["count"], predictions, sample_weight=table.w) / 2,
            "rmse": metrics.root_mean_squared_error(table["count"], predictions, sample_weight=table.w),
        }
        assert fit_table(cli, *options, *procedure).summary["metrics"] == pytest.approx(expected, rel=1e-5)


def test_class_weights_multiply_weights_in_train_metrics(cli, table):
    options = "--y", "label", "--weight", "w", "--offset", "shift", "--class-weight", "1=4"
    family = sm.families.Binomial()
    weight = table.w * (1 + 3 * table.label)
    fitted_values = predict_glm(fit_glm(table, "label", family, weight), table)
    predictions_by_procedure = {
        (): fitted_values,
        ("--validation", "table.csv"): fitted_values,
        ("--cv", 4, "--cluster", "site"): predict_by_site(table, "label", family, weight),
    }
    for procedure, predictions in predictions_by_procedure.items():
        fit = fit_table(cli, *options, *procedure, ranks=3)
        expected = metrics.log_loss(table.label, predictions, sample_weight=weight)
        assert fit.summary["metrics"]["log_loss"] == pytest.approx(expected, rel=1e-5)
    expected = metrics.log_loss(table.label, fitted_values, sample_weight=table.w)
    assert cli.predict(fit.path, "table.csv").summary["metrics"]["log_loss"] == pytest.approx(expected, rel=1e-5)


def test_class_weights_weights_and_offsets_in_resamples(cli, table):
    options = "--y", "label", "--weight", "w", "--offset", "shift", "--class-weight", "1=4", "--resample", 10
    fit = fit_table(cli, *options, "--groups", "pair", ranks=4)
    weight = table.w * (1 + 3 * table.label)
    refits = []
    for index in range(10):
        rows = table.index.repeat(draw_counts(np.ones(ROW_COUNT), index, encode_pairs(table)))
        refits.append(fit_glm(table.loc[rows], "label", sm.families.Binomial(), weight[rows]).params[1:])
    expected = np.percentile(refits, [2.5, 97.5], axis=0)
    np.testing.assert_allclose([fit.model["resample/low"][0], fit.model["resample/high"][0]], expected, atol=1e-5)


def test_groups_do_not_affect_standard_errors(cli, table):
    fit = fit_table(cli, "--model", "least-squares", "--y", "count", "--standard-errors", "--cv", 4, "--groups", "site")
    expected = sm.OLS(table["count"], sm.add_constant(table[["a", "b"]])).fit()
    np.testing.assert_allclose(fit.model["inference/error"], expected.bse, rtol=1e-6)


def test_strata_in_folds_metrics_and_resamples(cli, table):
    options = "--model", "cox", "--y", "time", "--event", "event", "--strata", "pair"
    counts = [draw_counts(np.ones(ROW_COUNT), index, encode_pairs(table)) for index in range(5)]
    table.assign(fold=table.pair % 3, **{f"n{index}": n for index, n in enumerate(counts)}).to_csv(
        cli.work_directory / "r.csv"
    )
    script = """
        d <- read.csv('r.csv'); f <- Surv(time, event) ~ a + b + strata(pair)
        held <- sapply(0:2, function(k) coxph(f, d[d$fold == k, ], init = coef(coxph(f, d[d$fold != k, ])),
                                              control = coxph.control(iter.max = 0))$loglik[1])
        refits <- sapply(0:4, function(k) { d$n <- d[[paste0('n', k)]]; coef(coxph(f, d[d$n > 0, ], weights = n)) })
    """
    expressions = {"loss": "-sum(held) / nrow(d)", "bounds": "apply(refits, 1, quantile, c(0.025, 0.975))"}
    expected = evaluate_in_r(
        cli.work_directory, ["survival"], script, concordance="concordance(coxph(f, d))$concordance", **expressions
    )
    fit = fit_table(cli, *options, "--resample", 5)
    assert fit.summary["metrics"]["concordance"] == pytest.approx(expected["concordance"][0])
    bounds = np.column_stack([fit.model["resample/low"][0], fit.model["resample/high"][0]])
    np.testing.assert_allclose(bounds.ravel(), expected["bounds"], atol=1e-5)
    table.assign(site=table.pair % 3).to_csv(cli.work_directory / "table.csv", index=False)
    fit = fit_table(cli, *options, "--cv", 3, "--groups", "site", ranks=5)
    assert fit.summary["metrics"]["loss"] == pytest.approx(expected["loss"][0], rel=1e-5)


def test_dispersion_is_estimated_in_each_fold(cli, table):
    script = """
        d <- read.csv('table.csv')
        held <- sapply(0:3, function(k) {
            h <- d[d$site == k, ]
            sum((h$count - predict(glm.nb(count ~ a + b, d[d$site != k, ]), h, type = 'response'))^2) })
    """
    expected = evaluate_in_r(cli.work_directory, ["MASS"], script, rmse="sqrt(sum(held) / nrow(d))")
    fit = fit_table(cli, "--model", "negative-binomial", "--y", "count", "--cv", 4, "--groups", "site")
    assert fit.summary["metrics"]["rmse"] == pytest.approx(expected["rmse"][0], rel=1e-5)


def test_weighted_metrics_include_absorbed_effects(cli, table):
    options = "--model", "least-squares", "--y", "count", "--weight", "w", "--offset", "shift", "--absorb", "site"
    design = np.column_stack([table[["a", "b"]], np.eye(4)[table.site]])
    expected = np.sqrt(sm.WLS(table["count"] - table["shift"], design, table.w).fit().ssr / table.w.sum())
    fit = fit_table(cli, *options, ranks=3)
    assert fit.summary["metrics"]["rmse"] == pytest.approx(expected)
    assert cli.predict(fit.path, "table.csv").summary["metrics"]["rmse"] == pytest.approx(expected)


@pytest.mark.parametrize("procedure", [[], ["--cv", 3]])
def test_ordinal_metrics_do_not_depend_on_a_column_origin(cli, table, procedure):
    table["count"] = table["count"].clip(0, 2)
    scores = []
    for origin in (0, 2020):
        table.assign(a=table.a + origin).to_csv(cli.work_directory / "table.csv", index=False)
        scores.append(fit_table(cli, "--model", "ordinal", "--y", "count", *procedure).summary["metrics"])
    assert scores[1] == pytest.approx(scores[0])
