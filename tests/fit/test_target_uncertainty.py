"""Standard errors, resamples and warm starts of many targets match those of single-target fits."""

import numpy as np
import pandas as pd
import pytest

from mpilin import LinearRegressor


def make_frame(row_count=120):
    """Return a table whose target b is missing wherever the column rare is non-zero, and whose target c is constant."""
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.normal(size=(row_count, 3)), columns=["u", "v", "w"])
    frame["rare"] = (np.arange(row_count) % 6 == 0) * rng.normal(size=row_count)
    frame["colour"] = rng.choice(["red", "green", "blue"], row_count)
    frame["site"] = np.arange(row_count) % 15
    frame["a"] = (frame.u + rng.logistic(size=row_count) > 0) * 1.0
    frame["b"] = np.where(frame.rare, np.nan, frame.v + rng.logistic(size=row_count) > 0)
    return frame.assign(c=1.0)


def train_each_target(cli, frame, *options):
    for name in "ab":
        single_frame = frame.drop(columns=[other for other in "abc" if other != name])
        single_frame.assign(weight=frame[name].notna() * 1).fillna(0).to_csv(
            cli.work_directory / "single.csv", index=False
        )
        yield cli.train("single.csv", "--y", name, "--weight", "weight", *options).model


@pytest.mark.parametrize(
    ("options", "ranks"),
    [
        ("--model least-squares --standard-errors --resample 5", 1),
        ("--model logistic --l2 0 --standard-errors --cluster site", 2),
        ("--model poisson --l2 0 --standard-errors --robust", 3),
        ("--model logistic --l1 1 --cv 3 --resample 6 --groups site --tol 1e-11", 2),
    ],
)
def test_each_target_matches_its_single_target_fit(cli, options, ranks):
    frame = make_frame()
    frame.to_csv(cli.work_directory / "many.csv", index=False)
    fit = cli.train("many.csv", "--y", "a,b,c", *options.split(), ranks=ranks)
    cli.run("report", fit.path, "-o", "terms.csv")
    report = cli.run("report", fit.path).out
    assert ("Standard errors for b" in report) == ("--standard-errors" in options)
    assert ("Resamples for b" in report) == ("--resample" in options)
    terms = pd.read_csv(cli.work_directory / "terms.csv")
    assert terms.query("target == 'b' and term == 'v'").filter(["error", "selected"]).to_numpy().min() > 0
    if "--standard-errors" in options:
        assert np.isnan(fit.model["inference/error"][2]).all() and "(c) have no standard errors" in fit.out
    for target, expected in enumerate(train_each_target(cli, frame, *options.split())):
        names = [name for name in expected if name.startswith(("inference/", "resample/", "coef"))]
        assert len(names) > 6
        for name in names:
            actual = fit.model[name] if name == "inference/term" else fit.model[name][target]
            if np.asarray(actual).dtype.kind == "f":
                np.testing.assert_allclose(actual, np.squeeze(expected[name]), 1e-4, 1e-4, err_msg=name)
            else:
                np.testing.assert_array_equal(actual, expected[name])


def test_estimator_tables_have_a_target_index():
    X, Y = np.random.default_rng(0).normal(size=(2, 60, 3))
    many = LinearRegressor(standard_errors=True, resample=4).fit(X, Y)
    single = LinearRegressor(standard_errors=True, resample=4).fit(X, Y[:, 1])
    pd.testing.assert_frame_equal(many.inference().loc[1], single.inference(), atol=1e-6)
    np.testing.assert_allclose(many.coefficients().loc[1].low, single.coefficients().low, atol=1e-6)


def test_init_matches_targets_and_features_by_name(cli):
    frame = make_frame()
    frame.to_csv(cli.work_directory / "first.csv", index=False)
    frame.iloc[:, ::-1].to_csv(cli.work_directory / "second.csv", index=False)
    options = ("--model", "logistic", "--l2", 1)
    first_fit = cli.train("first.csv", "--y", "a,b,c", *options, "--tol", 1e-12)
    initial_path = first_fit.path.rename(cli.work_directory / "initial.h5")
    arguments = ("second.csv", "--y", "c,a,b", *options, "--solver", "gd", "--max-iter", 1, "--init", initial_path)
    second_fit = cli.train(*arguments, ranks=2)
    assert second_fit.summary["status"] == "converged"
    assert second_fit.summary["objective"] == pytest.approx(first_fit.summary["objective"], rel=1e-9)
    message = cli.run_expecting_error(
        "train", "first.csv", "--y", "u,v", "--drop", "b", "--model", "least-squares", "--init", initial_path
    )
    assert "no target name in common" in message
