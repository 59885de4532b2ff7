"""The estimators' Python conventions: data frames, warnings and parameter names."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf

from mpilin import LinearClassifier, LinearRegressor, TreeClassifier, load


@pytest.fixture
def income_data():
    rng = np.random.default_rng(0)
    X = pd.DataFrame({"income": rng.normal(5e4, 1e4, 500), "town": rng.choice(["Bath", "Hull", "York"], 500)})
    return X, (X.income / 1e4 - 5 + (X.town == "York") + rng.logistic(size=500) > 0).astype(int)


def test_coefficients_inference_and_importances_match_statsmodels(income_data, tmp_path):
    X, y = income_data
    reference_fit = smf.logit("y ~ income + town", X.assign(y=y)).fit(disp=0)
    LinearClassifier(l2=0, standard_errors=True).fit(X, y).save(tmp_path / "model.h5")
    model = load(tmp_path / "model.h5")
    coefficients = model.coefficients()
    inference = model.inference()
    assert list(coefficients.index) == ["income", "town=Hull", "town=York"]
    assert coefficients.per_sd["income"] == pytest.approx(
        reference_fit.params["income"] * X.income.std(ddof=0), rel=1e-5
    )
    assert coefficients.ratio["town=York"] == pytest.approx(np.exp(reference_fit.params["town[T.York]"]), rel=1e-5)
    assert coefficients.rows["town=York"] == (X.town == "York").sum() and np.isnan(coefficients.rows["income"])
    interval = np.exp(reference_fit.conf_int().loc["town[T.York]"]).tolist()
    assert inference.loc["town=York", ["ratio_low", "ratio_high"]].tolist() == pytest.approx(interval, rel=1e-5)
    assert inference.attrs["aic"] == pytest.approx(reference_fit.aic)
    town_effects = X.town.map(
        {"Bath": 0, "Hull": reference_fit.params["town[T.Hull]"], "York": reference_fit.params["town[T.York]"]}
    )
    effect_stds = np.array([(reference_fit.params["income"] * X.income).std(), town_effects.std()])
    expected = dict(zip(["income", "town"], effect_stds / effect_stds.sum(), strict=True))
    assert model.importances().importance.to_dict() == pytest.approx(expected, rel=1e-5)


def test_multiclass_coefficients_have_one_row_per_class_and_feature():
    rng = np.random.default_rng(0)
    model = LinearClassifier().fit(rng.normal(size=(60, 2)), rng.choice(["a", "b", "c"], 60))
    assert (model.coefficients().coefficient.unstack().to_numpy() == model.coef_).all()
    for method, expected_hint in ((model.inference, "standard_errors=True"), (model.curve, "folds=K")):
        with pytest.raises(ValueError, match=expected_hint):
            method()


def test_validation_curve_marks_selected_step(income_data):
    model = LinearClassifier(folds=3, path=6).fit(*income_data)
    curve = model.curve()
    assert list(curve) == ["l1", "log_loss", "error", "chosen"]
    assert curve.l1[curve.chosen].item() == model.l1_ == curve.l1[curve.log_loss.idxmin()]
    tree = TreeClassifier(folds=3).fit(*income_data)
    assert tree.curve().query("chosen").leaves.item() == tree.n_leaves_


def test_warnings_are_python_warnings_attributed_to_caller(income_data, caplog):
    X, y = income_data
    with pytest.warns(UserWarning, match="different levels") as fit_warnings:
        model = LinearClassifier().fit(X.assign(town=X.town.replace("Hull", "york")), y)
    with pytest.warns(UserWarning, match="unseen level") as predict_warnings:
        model.predict(X)
    assert {warning.filename for warning in [*fit_warnings, *predict_warnings]} == {__file__} and not caplog.records
    assert "different levels" in model.model_.training.warnings[0]


def test_predict_warns_of_feature_scale_mismatch():
    counts = np.random.default_rng(0).poisson(4, size=(100, 30))
    model = LinearRegressor().fit(np.log1p(counts), counts[:, 0])
    with pytest.warns(UserWarning, match="not log-transformed"):
        model.predict(counts)


def test_error_messages_use_parameter_names(income_data):
    X, y = income_data
    for model, features, labels, expected in [
        (LinearClassifier(), X.assign(income=X.income.mask(X.index == 3)), y, "missing='mean'"),
        (LinearClassifier(choose="1se", path=3), X, y, "needs folds"),
        (LinearClassifier(model="ordinal"), X, X.town, "needs classes"),
        (LinearClassifier(folds=1), X, y, "folds takes"),
    ]:
        with pytest.raises(ValueError, match=expected) as exception_info:
            model.fit(features, labels)
        assert "--" not in str(exception_info.value)
