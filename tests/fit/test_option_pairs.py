"""Every pair of model, penalty, procedure, role, storage and rank count gives the dense one-rank fit, or is refused."""

import random
from itertools import combinations, product

import numpy as np
import pytest

from tests.support.filesets import make_genotypes, write_fileset, write_sample_table
from tests.support.harness import save_dataset
from tests.support.streaming import build_tight_memory_option

SHAPE = (600, 12)
STREAMED_SHAPE = (4000, 120)  # a smaller X would fit in the least memory that a job accepts
MODELS = {
    "logistic": "--y binary",
    "softmax": "--y grade",
    "one-vs-rest": "--model svm --y grade",
    "hinge": "--model hinge-svm --y binary",
    "ordinal": "--model ordinal --y grade",
    "least squares": "--model least-squares --y real",
    "poisson": "--model poisson --y count",
    "negative binomial": "--model negative-binomial --y count",
    "cox": "--model cox --y time --event binary",
    "targets": "--model least-squares --y real,count",
}
PENALTIES = {  # the options at one strength, and on a path
    "unpenalised": ("--l2 0", None),
    "ridge": ("--l2 20", "--path-over l2"),
    "lasso": ("--l1 8", "--path-over l1"),
    "elastic net": ("--l1 8 --l2 20", "--l1-ratio 0.5"),
    "groups": ("--l1 8 --feature-groups group", "--path-over l1 --feature-groups group"),
    "bounds": ("--l2 20 --lower 0", "--path-over l2 --lower 0"),
}
PROCEDURES = {
    "single": "",
    "path": "--penalties 30,8",
    "cv": "--cv 3",
    "resample": "--resample 4",
    "standard errors": "--standard-errors",
}
ROLES = {"no role": "", "weight": "--weight row_weight", "offset": "--offset shift", "absorb": "--absorb site"}
STORAGES = ("dense", "csr", "csc", "by columns", "streamed", "genotypes")
FACTORS = (tuple(MODELS), tuple(PENALTIES), tuple(PROCEDURES), tuple(ROLES), STORAGES, (1, 2, 3, 4, 5))
MEANINGLESS_PAIRS = {("unpenalised", "path")}
# The table "Options that do not combine" of docs/models.md, with a part of each message.
REFUSED_PAIRS = {
    **dict.fromkeys(product(["hinge"], ["unpenalised", "lasso", "elastic net"]), "needs l2 > 0 and takes no l1"),
    **dict.fromkeys(product(["hinge"], ["groups", "bounds"]), "is not for hinge-svm"),
    ("hinge", "standard errors"): "needs a fit with no penalty",
    ("hinge", "genotypes"): "solved one sample at a time",
    ("one-vs-rest", "standard errors"): "needs a likelihood",
    **dict.fromkeys(product(["ridge", "lasso", "elastic net", "groups"], ["standard errors"]), "a penalty biases"),
    ("bounds", "standard errors"): "not valid at an active bound",
    **{(model, "absorb"): "--absorb is for" for model in MODELS if model not in ("least squares", "poisson")},
    ("targets", "absorb"): "does not combine with many targets",
    ("targets", "path"): "does not combine with many targets",
    ("targets", "by columns"): "does not combine with many targets",
    ("absorb", "by columns"): "partitions rows by level",
    ("absorb", "streamed"): "cannot stream",
    ("absorb", "genotypes"): "holds genotypes",
    ("groups", "genotypes"): "holds genotypes",
}


def list_pairs(case):
    return set(combinations(case, 2))


def generate_cases():
    """Return valid cases that cover every valid pair, by a seeded greedy search, and one case for each refused pair."""
    cases = [case for case in product(*FACTORS) if not list_pairs(case) & MEANINGLESS_PAIRS]
    random.Random(0).shuffle(cases)
    valid_cases = {case: pairs for case in cases if not (pairs := list_pairs(case)) & REFUSED_PAIRS.keys()}
    uncovered_pairs = set().union(*valid_cases.values())
    covering_cases = []
    while uncovered_pairs:
        covering_cases.append(max(valid_cases, key=lambda case: len(valid_cases[case] & uncovered_pairs)))
        uncovered_pairs -= valid_cases[covering_cases[-1]]
    refusals = {case: list_pairs(case) & REFUSED_PAIRS.keys() for case in cases}
    refused_cases = {
        pair: min((case for case in cases if pair in refusals[case]), key=lambda case: (len(refusals[case]), case[-1]))
        for pair in REFUSED_PAIRS
    }
    return covering_cases, refused_cases


VALID_CASES, REFUSED_CASES = generate_cases()


def write_data(directory, model, storage, shape):
    """Write the same data set in any `storage`, and return the options that name its files and labels."""
    rng = np.random.default_rng(0)
    row_count, feature_count = shape
    X = make_genotypes(row_count, feature_count, missing_rate=0)
    site = rng.integers(0, 12, row_count)
    shift = rng.normal(size=row_count) / 4
    margins = (X - X.mean(axis=0))[:, :8] @ np.linspace(-0.3, 0.5, 8) + shift + site / 24
    columns = {
        "binary": 1 * (margins + rng.logistic(size=row_count) > 0),
        "grade": np.digitize(margins + rng.logistic(size=row_count), [-0.5, 1]) + 3,
        "real": margins + rng.normal(size=row_count),
        "count": rng.poisson(np.exp(margins) * rng.gamma(2, 0.5, row_count)),
        "time": rng.exponential(np.exp(-margins)),
        "row_weight": rng.uniform(0.5, 2, row_count),
        "shift": shift,
        "site": site,
    }
    model_options = MODELS[model].split()
    if storage == "genotypes":
        labels_path = write_sample_table(directory / "labels.txt", range(row_count), **columns)
        return [write_fileset(directory / "data.bed", X), "--labels", labels_path, *model_options]
    columns |= {
        "real,count": np.column_stack([columns["real"], columns["count"]]),
        "group": np.arange(feature_count) // 3,
    }
    file_storage = storage if storage in ("csr", "csc") else "dense"
    path = save_dataset(directory / f"{file_storage}.h5", X, None, file_storage, **columns)
    return [path, *model_options, *["--split", "columns"] * (storage == "by columns")]


def build_arguments(cli, model, penalty, procedure, role, storage, shape=SHAPE):
    is_path = procedure in ("path", "cv") and penalty != "unpenalised"
    options = [PENALTIES[penalty][is_path], PROCEDURES[procedure], PROCEDURES["path"] * (is_path and procedure == "cv")]
    data_options = write_data(cli.work_directory, model, storage, shape)
    return [*data_options, *" ".join([*options, ROLES[role]]).split(), "--tol", 1e-10]


@pytest.mark.parametrize("case", VALID_CASES, ids=lambda case: "-".join(map(str, case)))
def test_valid_pairs_give_the_dense_one_rank_fit(cli, case):
    *settings, storage, ranks = case
    shape = STREAMED_SHAPE if storage == "streamed" else SHAPE
    expected = cli.train(*build_arguments(cli, *settings, "dense", shape))
    arguments = build_arguments(cli, *settings, storage, shape)
    if storage == "streamed":
        arguments += build_tight_memory_option(cli, *arguments, ranks=ranks, extra_bytes=2000)
    fit = cli.train(*arguments, ranks=ranks)
    assert fit.summary["status"] == "converged" and fit.summary["streamed"] == (storage == "streamed")
    assert fit.summary["objective"] == pytest.approx(expected.summary["objective"], rel=1e-7)
    assert fit.summary["metrics"] == pytest.approx(expected.summary["metrics"], rel=1e-3)
    for name in {"coef", "intercept", "inference/error", "resample/low", "resample/high"} & expected.model.keys():
        np.testing.assert_allclose(fit.model[name], expected.model[name], atol=2e-4, err_msg=name)


@pytest.mark.parametrize("pair", REFUSED_PAIRS, ids="-".join)
def test_refused_pairs_state_their_reason(cli, pair):
    *settings, storage, ranks = REFUSED_CASES[pair]
    arguments = build_arguments(cli, *settings, storage) + ["--memory", "10M"] * ("streamed" in pair)
    assert REFUSED_PAIRS[pair] in cli.run_expecting_error("train", *arguments, ranks=ranks)
