"""--exposure in every input format."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm

from tests.support.harness import read_datasets, save_dataset

RNG = np.random.default_rng(0)
X = RNG.normal(size=(80, 2))
EXPOSURE = RNG.integers(10, 1000, 80).astype(float)
Y = RNG.poisson(EXPOSURE * np.exp(X @ [0.3, -0.2] - 3))
REFERENCE_FIT = sm.GLM(Y, sm.add_constant(X), sm.families.Poisson(), exposure=EXPOSURE).fit(tol=1e-12)
POISSON_ARGUMENTS = ("--model", "poisson", "--l2", 0, "--tol", 1e-10, "--exposure", "people")


def write_dataset(path, rows=slice(None), **vectors):
    vectors = {name: values[rows] for name, values in ({"y": Y, "people": EXPOSURE} | vectors).items()}
    if path.suffix == ".h5":
        save_dataset(path, X[rows], **vectors)
    elif path.suffix == ".npz":
        np.savez(path, X=X[rows], **vectors)
    else:
        frame = pd.DataFrame(X[rows], columns=["a", "b"]).assign(**vectors)
        frame.to_csv(path, index=False) if path.suffix == ".csv" else frame.to_parquet(path)
    return path


@pytest.mark.parametrize("file_name", ["a.h5", "a.npz", "a.csv", "a.parquet"])
def test_exposure_matches_statsmodels_in_train_predict_and_convert(cli, file_name):
    cli.run("convert", write_dataset(cli.work_directory / file_name), "--exposure", "people", "-o", "converted.h5")
    for data_path in (file_name, "converted.h5"):
        fit = cli.train(data_path, *POISSON_ARGUMENTS, ranks=3)
        np.testing.assert_allclose(fit.model["coef"][0], REFERENCE_FIT.params[1:], atol=1e-6)
        cli.predict(fit.path, data_path, "-o", "scores.h5", ranks=2)
        np.testing.assert_allclose(
            read_datasets(cli.work_directory / "scores.h5")["prediction"], REFERENCE_FIT.fittedvalues, rtol=1e-5
        )


@pytest.mark.parametrize(
    "extension, expected_location", [("h5", "row 45 (counting from 0)"), ("csv", "row 46 (counting from 1)")]
)
def test_exposure_must_be_positive_unless_weight_is_zero(cli, extension, expected_location):
    weight = np.where(np.arange(80) == 75, 0.0, 1.0)
    rows_by_file = {f"a.{extension}": np.s_[:30], f"b.{extension}": np.s_[30:]}
    for name, rows in rows_by_file.items():
        write_dataset(cli.work_directory / name, rows, people=EXPOSURE * weight)
    assert f"b.{extension}: {expected_location}, people is 0" in cli.run_expecting_error(
        "train", *rows_by_file, *POISSON_ARGUMENTS, ranks=4
    )
    path = write_dataset(cli.work_directory / f"c.{extension}", people=EXPOSURE * weight, w=weight)
    has_weight = weight > 0
    reference_fit = sm.GLM(
        Y[has_weight], sm.add_constant(X[has_weight]), sm.families.Poisson(), exposure=EXPOSURE[has_weight]
    ).fit(tol=1e-12)
    fit = cli.train(path, *POISSON_ARGUMENTS, "--weight", "w", ranks=2)
    np.testing.assert_allclose(fit.model["coef"][0], reference_fit.params[1:], atol=1e-6)
