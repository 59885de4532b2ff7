"""Published tables, reproduced from HDF5 files."""

import numpy as np
import pandas as pd
import pytest

from tests.support.harness import require_public_file, save_dataset

SPLITS = [(1, "rows"), (3, "rows"), (4, "columns")]


def concatenate_parameters(fit):
    return np.r_[fit.model["intercept"], fit.model["coef"][0]]


@pytest.mark.parametrize(("rank_count", "split"), SPLITS)
def test_longley_matches_certified_values(cli, rank_count, split):
    table = pd.read_csv(require_public_file("tables/longley.csv"))
    path = save_dataset(
        cli.work_directory / "longley.h5", table.drop(columns="TOTEMP").to_numpy(float), table["TOTEMP"]
    )
    certified_values = [-3482258.63459582, 15.0618722713733, -0.0358191792925910, -2.02022980381683, -1.03322686717359]
    certified_values += [-0.0511041056535807, 1829.15146461355]
    fit = cli.train(path, "--model", "least-squares", "--split", split, ranks=rank_count)
    assert concatenate_parameters(fit) == pytest.approx(certified_values, rel=1e-8)


@pytest.mark.parametrize(("rank_count", "split"), SPLITS)
def test_prostate_matches_published_values(cli, rank_count, split):
    table = pd.read_csv(require_public_file("tables/prostate.csv"))
    X = table.iloc[:, 1:9]
    is_train = table["train"] == "T"
    path = save_dataset(
        cli.work_directory / "prostate.h5", ((X - X.mean()) / X.std())[is_train].to_numpy(), table["lpsa"][is_train]
    )
    published_values = [
        2.4649329,
        0.6795281,
        0.2630531,
        -0.1414648,
        0.2101466,
        0.3052006,
        -0.2884928,
        -0.0213050,
        0.2669558,
    ]
    fit = cli.train(path, "--model", "least-squares", "--split", split, ranks=rank_count)
    assert concatenate_parameters(fit) == pytest.approx(published_values, abs=6e-8)


@pytest.mark.parametrize("solver", ["newton", "trust-region"])
@pytest.mark.parametrize(("rank_count", "split"), SPLITS)
def test_saheart_matches_published_values(cli, rank_count, split, solver):
    table = pd.read_csv(require_public_file("tables/saheart.csv"))
    table["famhist"] = table["famhist"] == "Present"
    X = table[["sbp", "tobacco", "ldl", "famhist", "obesity", "alcohol", "age"]].to_numpy(float)
    path = save_dataset(cli.work_directory / "saheart.h5", X, table["chd"])
    published_values = [-4.1295997, 0.0057607, 0.0795256, 0.1847793, 0.9391855, -0.0345434, 0.0006065, 0.0425412]
    fit = cli.train(path, "--l2", 0, "--split", split, "--solver", solver, ranks=rank_count)
    assert concatenate_parameters(fit) == pytest.approx(published_values, abs=1e-7)
    assert 2 * fit.summary["objective"] == pytest.approx(483.17403, abs=1e-5)


@pytest.mark.parametrize(("rank_count", "split"), SPLITS)
def test_ordinal_housing_matches_published_values(cli, rank_count, split):
    table = pd.read_csv(require_public_file("tables/mass_housing.csv"))
    levels = [("Infl", "Medium"), ("Infl", "High"), ("Type", "Apartment"), ("Type", "Atrium"), ("Type", "Terrace")]
    X = np.column_stack([table[column] == level for column, level in [*levels, ("Cont", "High")]])
    path = save_dataset(cli.work_directory / "housing.h5", X, table["Sat"].to_numpy(str), weight=table["Freq"])
    fit = cli.train(
        path, "--model", "ordinal", "--l2", 0, "--classes", "Low,Medium,High", "--split", split, ranks=rank_count
    )
    published_values = [0.5663937, 1.2888191, -0.5723501, -0.3661866, -1.0910149, 0.3602841]
    assert fit.model["coef"][0] == pytest.approx(published_values, abs=2e-6)
    assert fit.model["cutpoints"] == pytest.approx([-0.4961353, 0.6907083], abs=2e-6)
    assert 2 * fit.summary["objective"] == pytest.approx(3479.149, abs=1e-3)


def test_ordinal_applications_match_published_values(cli):
    table = pd.read_csv(require_public_file("tables/ucla_ologit.csv"))
    path = save_dataset(
        cli.work_directory / "apply.h5", table[["pared", "public", "gpa"]].to_numpy(), table["apply"].to_numpy(str)
    )
    assert "--classes" in cli.run_expecting_error("train", path, "--model", "ordinal")
    fit = cli.train(path, "--model", "ordinal", "--l2", 0, "--classes", "unlikely,somewhat likely,very likely", ranks=2)
    assert fit.model["coef"][0] == pytest.approx([1.047664, -0.0586828, 0.6157458], abs=2e-6)
    assert fit.model["cutpoints"] == pytest.approx([2.203323, 4.298767], abs=2e-6)
