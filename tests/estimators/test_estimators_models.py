"""Losses, penalties, standard errors and multiple targets in the estimators, against the commands."""

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from sklearn import linear_model, metrics

import mpilin
from mpilin import LinearClassifier, LinearRegressor
from tests.support.harness import read_datasets

RNG = np.random.default_rng(0)
ROW_COUNT = 240
X = RNG.normal(size=(ROW_COUNT, 4))
Z = X @ [0.6, -0.4, 0, 0.2]
FEATURE_FRAME = pd.DataFrame(X, columns=list("abcd"))
COLUMNS = {
    "y": Z + RNG.normal(size=ROW_COUNT),
    "count": RNG.negative_binomial(2, 2 / (2 + np.exp(Z))),
    "time": RNG.exponential(np.exp(-Z)).round(1) + 0.1,
    "dead": RNG.random(ROW_COUNT) < 0.7,
    "site": RNG.choice(["north", "south"], ROW_COUNT),
    "firm": 2**60 + RNG.integers(20, size=ROW_COUNT),
    "year": RNG.integers(2001, 2005, size=ROW_COUNT),
}
Y = X @ RNG.normal(size=(4, 3)) + RNG.normal(size=(ROW_COUNT, 3))


def format_flags(**options):
    flag_values = {"cv" if name == "folds" else name.replace("_", "-"): value for name, value in options.items()}
    argument_groups = [[f"--{name}"] if value is True else [f"--{name}={value}"] for name, value in flag_values.items()]
    return [argument for group in argument_groups for argument in group]


def train_with_cli(cli, frame, **options):
    """Fit a data frame with the `train` command and load the model as an estimator."""
    frame.to_csv(cli.work_directory / "data.csv", index=False)
    cli.run("train", "data.csv", *format_flags(**options), "-o", "model.h5")
    return mpilin.load(cli.work_directory / "model.h5")


CASES = {  # the label, the parameters, and the columns that `fit` takes
    "tweedie": ("count", {"model": "tweedie", "power": 1.4, "l2": 1}, {}),
    "negative binomial": ("count", {"model": "negative-binomial"}, {}),
    "cox": ("time", {"model": "cox", "standard_errors": True}, {"event": "dead", "strata": "site"}),
    "robust": ("y", {"standard_errors": True, "robust": True}, {}),
    "clustered": ("count", {"model": "poisson", "standard_errors": True}, {"cluster": "firm"}),
    "bounds": ("y", {"lower": -0.1, "upper": 0.3}, {}),
    "resampled": ("y", {"l1": 20, "resample": 8}, {}),
}


@pytest.mark.parametrize("case", CASES)
def test_estimator_fit_matches_cli_fit(case, cli):
    label_name, parameters, roles = CASES[case]
    frame = FEATURE_FRAME.assign(**{name: COLUMNS[name] for name in roles.values()})
    y = COLUMNS[label_name]
    arrays = {role: COLUMNS[name] for role, name in roles.items()}
    cli_model = train_with_cli(cli, frame.assign(y=y), **{"model": "least-squares"} | parameters, **roles)
    column_role_model = LinearRegressor(**parameters).fit(frame, y, **roles)
    array_role_model = LinearRegressor(**parameters)
    for estimator in (column_role_model, array_role_model.fit(FEATURE_FRAME, y, **arrays)):
        assert estimator.coef_ == pytest.approx(cli_model.coef_, abs=1e-6)
        assert estimator.dispersion_ == pytest.approx(cli_model.dispersion_)
        assert estimator.predict(FEATURE_FRAME) == pytest.approx(cli_model.predict(frame), abs=1e-5)
        pd.testing.assert_frame_equal(estimator.coefficients(), cli_model.coefficients(), atol=1e-5)
        if "standard_errors" in parameters:
            pd.testing.assert_frame_equal(estimator.inference(), cli_model.inference(), atol=1e-5)
    assert {name: cli_model.get_params()[name] for name in parameters} == parameters
    assert column_role_model.predict(frame) == pytest.approx(array_role_model.predict(FEATURE_FRAME))


def test_cox_score_is_concordance_and_supports_validation():
    time = COLUMNS["time"]
    event = COLUMNS["dead"]
    survival_records = np.rec.fromarrays([event, time], names="status,days")
    model = LinearRegressor(model="cox").fit(X, survival_records)
    risk = X @ model.coef_
    is_comparable = event[:, None] & ((time[:, None] < time) | ((time[:, None] == time) & ~event))
    assert model.score(X, time, event=event) == pytest.approx((risk[:, None] > risk)[is_comparable].mean())
    assert model.score(X, survival_records) == model.score(X, time, event=event)
    with pytest.raises(ValueError, match="needs the rows' event"):
        model.score(X, time)
    with pytest.raises(ValueError, match=r"event\[\d+\] is 2"):
        model.fit(X, time, event=event + 1)
    path_model = LinearRegressor(model="cox", path=4)
    with pytest.raises(ValueError, match="validation rows need their event"):
        path_model.fit(X[:150], time[:150], event=event[:150], validation=(X[150:], time[150:]))
    path_model.fit(X[:150], time[:150], event=event[:150], validation=(X[150:], time[150:], {"event": event[150:]}))
    assert path_model.summary_["metrics"]["concordance"] == pytest.approx(
        path_model.score(X[150:], survival_records[150:])
    )


def test_absorbed_effects_match_cli_and_dummy_regression(cli):
    frame = FEATURE_FRAME.assign(firm=COLUMNS["firm"], year=COLUMNS["year"])
    y = COLUMNS["y"]
    options = {"model": "least-squares", "standard_errors": True}
    cli_model = train_with_cli(cli, frame.assign(y=y), **options, absorb="firm,year", cluster="firm")
    estimator = LinearRegressor(**options).fit(frame, y, absorb=["firm", "year"], cluster="firm")
    pd.testing.assert_frame_equal(estimator.inference(), cli_model.inference(), atol=1e-6)
    dummies = pd.get_dummies(frame, columns=["firm", "year"])
    expected = linear_model.LinearRegression().fit(dummies, y).predict(dummies)
    levels = frame[["firm", "year"]].to_numpy()
    array_role_model = LinearRegressor().fit(X, y, absorb=levels)
    for predictions in (estimator.predict(frame), cli_model.predict(frame), array_role_model.predict(X, absorb=levels)):
        assert predictions == pytest.approx(expected, abs=1e-3)
    with pytest.raises(ValueError, match="pass the new rows' levels as absorb="):
        array_role_model.predict(X)


def test_categorical_cluster_column_remains_a_feature():
    frame = FEATURE_FRAME.assign(year=COLUMNS["year"])
    model = LinearRegressor(standard_errors=True, categorical="year")
    assert model.fit(frame, COLUMNS["y"], cluster="year").coef_names_[-1] == "year=2004"
    assert model.predict(frame).mean() == pytest.approx(COLUMNS["y"].mean())


def test_feature_groups_and_bounds_are_applied_and_validated(cli):
    frame = FEATURE_FRAME.assign(site=COLUMNS["site"])
    y = COLUMNS["y"] > 0
    cli_model = train_with_cli(cli, frame.assign(y=y), l1=2, feature_groups="columns")
    for groups in ("columns", [0, 1, 2, 3, 4, 4]):
        assert LinearClassifier(l1=2, feature_groups=groups).fit(frame, y).coef_ == pytest.approx(
            cli_model.coef_, abs=1e-5
        )
    reference = linear_model.LinearRegression(positive=True).fit(X, COLUMNS["y"])
    assert LinearRegressor(lower=np.zeros(4), tol=1e-12).fit(X, COLUMNS["y"]).coef_ == pytest.approx(
        reference.coef_, abs=1e-5
    )
    with pytest.raises(ValueError, match="x1 has the lower bound 2"):
        LinearRegressor(lower=[0, 2, 0, 0], upper=1).fit(X, COLUMNS["y"])
    with pytest.raises(ValueError, match="lower takes an array"):
        LinearRegressor(lower="low").fit(X, COLUMNS["y"])


def test_get_params_omits_inapplicable_parameters():
    assert {"power", "delta", "dispersion"}.isdisjoint(LinearClassifier().get_params())
    assert {"resample", "lower", "robust", "shared_penalty"}.isdisjoint(mpilin.TreeRegressor().get_params())


def test_multitarget_regression_matches_scikit_learn_and_cli(cli):
    estimator = LinearRegressor(l2=3, tol=1e-12).fit(X, Y)
    reference = linear_model.Ridge(3).fit(X, Y)
    assert estimator.coef_ == pytest.approx(reference.coef_, abs=1e-5) and estimator.intercept_.shape == (3,)
    assert estimator.predict(X) == pytest.approx(reference.predict(X), abs=1e-5)
    assert estimator.score(X, Y) == pytest.approx(reference.score(X, Y))
    incomplete_targets = pd.DataFrame(np.where(np.arange(Y.size).reshape(Y.shape) % 7, Y, np.nan), columns=list("pqr"))
    options = {"model": "least-squares", "folds": 3, "path": 4, "shared_penalty": True}
    cli_model = train_with_cli(cli, FEATURE_FRAME.join(incomplete_targets), y="p,q,r", **options)
    estimator = LinearRegressor(**options).fit(FEATURE_FRAME, incomplete_targets)
    assert estimator.coef_ == pytest.approx(cli_model.coef_, abs=1e-5) and len(set(estimator.l1_)) == 1
    assert (
        estimator.target_names_ == list("pqr")
        and estimator.coefficients().loc[("q", "b"), "coefficient"] == estimator.coef_[1, 1]
    )
    predictions = pd.DataFrame(estimator.predict(FEATURE_FRAME), columns=list("pqr"))
    target_scores = [
        metrics.r2_score(incomplete_targets[name].dropna(), predictions[name][incomplete_targets[name].notna()])
        for name in incomplete_targets
    ]
    assert cli_model.score(FEATURE_FRAME, incomplete_targets[list("rqp")]) == pytest.approx(
        np.mean(target_scores), abs=1e-5
    )


def test_multilabel_classification_matches_scikit_learn_and_cli(cli):
    labels = Y > 0
    reference_models = [linear_model.LogisticRegression(tol=1e-10).fit(X, column) for column in labels.T]
    for y in (labels, scipy.sparse.csr_array(labels)):
        estimator = LinearClassifier(l2=1, tol=1e-10).fit(X, y)
        assert estimator.coef_ == pytest.approx(
            np.vstack([reference.coef_ for reference in reference_models]), abs=1e-3
        )
        assert estimator.predict(X).dtype == bool and (estimator.predict(X) == (estimator.predict_proba(X) > 0.5)).all()
        assert estimator.score(X, y) == metrics.accuracy_score(labels, estimator.predict(X))
    text_labels = pd.DataFrame(np.where(labels, "yes", "no"), columns=list("pqr"))
    text_label_model = LinearClassifier(l2=1).fit(FEATURE_FRAME, text_labels)
    cli_model = train_with_cli(cli, FEATURE_FRAME.join(text_labels), y="p,q,r", l2=1)
    assert (text_label_model.predict(FEATURE_FRAME) == np.where(estimator.predict(X), "yes", "no")).all()
    assert (cli_model.predict(FEATURE_FRAME) == text_label_model.predict(FEATURE_FRAME)).all()
    text_label_model.save(cli.work_directory / "saved.h5")
    cli.predict("saved.h5", "data.csv", "-o", "p.h5")
    assert read_datasets(cli.work_directory / "p.h5")["probability"] == pytest.approx(
        text_label_model.predict_proba(FEATURE_FRAME)
    )
