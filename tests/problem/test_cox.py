"""Cox regression, against R's survival and glmnet, and against a direct partial likelihood implementation."""

import numpy as np
import pandas as pd
import pytest
import scipy

from tests.support.harness import read_datasets, save_dataset
from tests.support.r_packages import evaluate_in_r, load_r_dataset

COX = ("--model", "cox", "--event", "event")


def compute_partial_likelihood(X, w, time, event, strata, weight, offset):
    """Return the negative log partial likelihood and its gradient."""
    z = X @ w + offset
    value = 0.0
    gradient = np.zeros(len(w))
    has_event = (event > 0) & (weight > 0)
    for stratum, event_time in set(zip(strata[has_event], time[has_event], strict=True)):
        risk = weight * np.exp(z) * ((strata == stratum) & (time >= event_time))
        is_tied = has_event & (strata == stratum) & (time == event_time)
        value = value - weight[is_tied] @ z[is_tied]
        gradient = gradient - weight[is_tied] @ X[is_tied]
        for fraction in np.arange(is_tied.sum()) / is_tied.sum():
            remaining_risk = risk * (1 - fraction * is_tied)
            value += weight[is_tied].mean() * np.log(remaining_risk.sum())
            gradient += weight[is_tied].mean() * (remaining_risk @ X) / remaining_risk.sum()
    return value, gradient


def make_survival_data(row_count, feature_count):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(row_count, feature_count))
    time = np.ceil(8 * rng.exponential(np.exp(-X[:, :3] @ [0.8, -0.5, 0.3])))
    weight = rng.uniform(0.1, 2, row_count) * (rng.random(row_count) < 0.9)
    row_vectors = {"event": rng.random(row_count) < 0.7, "strata": rng.integers(3, size=row_count), "weight": weight}
    return X, time, row_vectors | {"offset": rng.normal(size=row_count) / 3}


@pytest.fixture(scope="module")
def flchain(tmp_path_factory):
    directory = tmp_path_factory.mktemp("flchain")
    table = load_r_dataset("survival", "flchain")
    table = table.rename(columns={"death": "event", "futime": "y", "sample.yr": "year", "flc.grp": "decile"})
    table = table[["y", "event", "age", "year", "kappa", "mgus", "sex", "decile"]]
    table.assign(y=table["y"] // 30, w=1 + np.arange(len(table)) % 3 / 2).to_csv(directory / "flchain.csv", index=False)
    script = """d <- read.csv("flchain.csv")
        f <- Surv(y, event) ~ age + year + kappa + mgus + strata(sex)
        m <- coxph(f, d, weights = w, robust = FALSE, eps = 1e-13, toler.chol = 1e-14)
        b <- basehaz(m, centered = FALSE); b <- b[b$hazard > 0 & !duplicated(b[c("hazard", "strata")]), ]"""
    expressions = {"coef": "coef(m)", "error": "sqrt(diag(vcov(m)))", "likelihood": "logLik(m)", "aic": "AIC(m)"}
    expressions |= {"concordance": "concordance(m)$concordance", "hazard": "b$hazard", "time": "b$time"}
    expressions |= {"clustered": "sqrt(diag(vcov(coxph(f, d, weights = w, cluster = decile))))"}
    return directory / "flchain.csv", evaluate_in_r(directory, ["survival"], script, **expressions)


@pytest.mark.parametrize("rank_count", [1, 2, 5])
def test_cox_matches_r_survival(cli, flchain, rank_count):
    path, expected = flchain
    arguments = path, *COX, "--strata", "sex", "--weight", "w", "--weight-type", "precision", "--standard-errors"
    fit = cli.train(*arguments, "--drop", "decile", ranks=rank_count)
    assert fit.model["inference/term"].tolist() == ["age", "year", "kappa", "mgus"] and fit.model["intercept"] == 0
    assert fit.model["coef"][0] == pytest.approx(expected["coef"], rel=1e-7)
    assert fit.model["inference/error"] == pytest.approx(expected["error"], rel=1e-7)
    assert fit.summary["objective"] == pytest.approx(-expected["likelihood"][0], rel=1e-11)
    assert fit.model["inference/aic"] == pytest.approx(expected["aic"][0], rel=1e-11)
    assert fit.summary["metrics"]["concordance"] == pytest.approx(expected["concordance"][0], rel=1e-6)
    assert fit.model["baseline/time"].tolist() == expected["time"].tolist()
    assert fit.model["baseline/cumulative_hazard"] == pytest.approx(expected["hazard"], rel=1e-5, abs=0)
    assert fit.model["baseline/stratum"][[0, -1]].tolist() == ["F", "M"]
    assert cli.predict(fit.path, path, ranks=rank_count).summary["metrics"] == pytest.approx(fit.summary["metrics"])
    clustered_fit = cli.train(*arguments, "--cluster", "decile", ranks=rank_count)
    row_count = fit.model["inference/rows"]
    small_sample_factor = np.sqrt(10 / 9 * (row_count - 1) / (row_count - 4))  # R omits this factor
    assert clustered_fit.model["inference/error"] == pytest.approx(
        small_sample_factor * expected["clustered"], rel=1e-6
    )


@pytest.mark.parametrize(
    ("shape", "storage", "l1", "l2", "rank_count"),
    [((150, 600), "dense", 12, 0, 3), ((200, 12), "dense", 6, 2, 4), ((100, 300), "csr", 0, 30, 1)],
)
def test_penalised_fits_are_optimal(cli, shape, storage, l1, l2, rank_count):
    X, time, row_vectors = make_survival_data(*shape)
    path = save_dataset(cli.work_directory / "data.h5", X, time, storage, **row_vectors)
    arguments = path, *COX, "--strata", "strata", "--offset", "offset", "--unpenalized", "x4", "--l1", l1, "--l2", l2
    fit = cli.train(*arguments, "--tol", 1e-11, ranks=rank_count)
    w = fit.model["coef"][0]
    factor = np.arange(shape[1]) != 4
    value, gradient = compute_partial_likelihood(X, w, time, **row_vectors)
    assert fit.summary["objective"] == pytest.approx(value + factor @ (l1 * abs(w) + l2 / 2 * w**2), rel=1e-11)
    expected_gradient = factor * np.where(w == 0, gradient.clip(-l1, l1), -l1 * np.sign(w) - l2 * w)
    assert gradient == pytest.approx(expected_gradient, abs=1e-3)
    initial_summary = cli.train(*arguments, "--max-iter", 0).summary
    assert 1 - fit.summary["objective"] / initial_summary["objective"] <= initial_summary["gap"]


def test_path_and_cross_validation_match_glmnet(cli):
    X, time, row_vectors = make_survival_data(300, 20)
    time += np.arange(300) / 1000  # remove ties, for which glmnet uses Breslow's method
    np.savetxt(cli.work_directory / "data.txt", np.column_stack([time, row_vectors["event"], X]))
    arguments = (
        save_dataset(cli.work_directory / "data.h5", X, time, event=row_vectors["event"]),
        *COX,
        "--path",
        10,
        "--cv",
        3,
        "--tol",
        1e-10,
    )
    fit = cli.train(*arguments, "--path-ratio", 0.01)
    distributed_fit = cli.train(*arguments, "--path-ratio", 0.01, ranks=3)
    assert distributed_fit.summary["metrics"] == pytest.approx(fit.summary["metrics"])
    assert fit.summary["metrics"]["concordance"] > 0.65 and fit.model["coef"][0, :3].all()
    script = f"""d <- as.matrix(read.table("data.txt"))
        m <- glmnet(d[, -(1:2)], cbind(time = d[, 1], status = d[, 2]), "cox",
                    lambda = {fit.summary["l1"] / 300!r}, thresh = 1e-15)"""
    assert fit.model["coef"][0] == pytest.approx(
        evaluate_in_r(cli.work_directory, ["glmnet"], script, w="m$beta")["w"], abs=1e-5
    )


def test_matched_pairs_equal_logistic_regression_on_differences(cli):
    """Each pair is a stratum. Features constant within a pair are unidentified, and any per-pair offset cancels."""
    rng = np.random.default_rng(0)
    X = rng.normal(size=(2, 150, 2))
    first_has_event = rng.random(150) < scipy.special.expit((X[0] - X[1]) @ [1, -1])
    pairs = {"pair": np.tile(np.arange(150), 2), "shared": np.tile(rng.normal(size=150), 2)}
    table = pd.DataFrame(X.reshape(300, 2), columns=["a", "b"]).assign(
        y=1, event=1 * np.r_[first_has_event, ~first_has_event], **pairs
    )
    table.assign(far=2000 * table["shared"]).to_csv(path := cli.work_directory / "pairs.csv", index=False)
    fit = cli.train(path, *COX, "--strata", "pair", "--offset", "far", ranks=3)
    logistic_fit = cli.train(
        save_dataset(cli.work_directory / "differences.h5", X[0] - X[1], first_has_event),
        "--l2",
        0,
        "--intercept",
        "none",
    )
    assert fit.summary["not_identified"] == ["shared"]
    assert fit.model["coef"][0] == pytest.approx([*logistic_fit.model["coef"][0], 0], rel=1e-6)


def test_cox_reports_monotone_likelihood(cli):
    X, time, row_vectors = make_survival_data(100, 3)
    X[:, 2] = ~row_vectors["event"] & (X[:, 2] > 0)  # rows with this feature have no event
    path = save_dataset(cli.work_directory / "data.h5", X, time, event=row_vectors["event"])
    assert "no finite optimum" in cli.train(path, *COX, status=3, ranks=2).err


def test_invalid_cox_input_is_rejected(cli):
    path = save_dataset(
        cli.work_directory / "data.h5", np.eye(4, 2), [1, 2, 3, 4], event=[1, 0, 1, 0], none=[0] * 4, bad=[1, 2, -3, 4]
    )
    assert "needs --event" in cli.run_expecting_error("train", path, "--model", "cox")
    assert "is for --model cox" in cli.run_expecting_error("train", path, "--model", "poisson", "--event", "event")
    assert "every time is censored" in cli.run_expecting_error(
        "train", path, "--model", "cox", "--event", "none", ranks=2
    )
    assert "row 2" in cli.run_expecting_error("train", path, *COX, "--y", "bad", ranks=2)
    assert "--intercept is not for cox" in cli.run_expecting_error("train", path, *COX, "--intercept", "penalized")
    assert "active-set" in cli.run_expecting_error("train", path, *COX, "--l1", 1, "--solver", "cd")


def test_fewer_rows_than_ranks_and_prediction_without_labels(cli):
    X = np.array([[0.5], [-1], [2], [0]])
    time = np.array([2, 1, 2, 3])
    event = np.array([1, 1, 1, 0])
    fit = cli.train(
        save_dataset(cli.work_directory / "data.h5", X, time, event=event),
        *COX,
        "--robust",
        "--standard-errors",
        ranks=5,
    )
    value, gradient = compute_partial_likelihood(X, fit.model["coef"][0], time, event, np.zeros(4), np.ones(4), 0)
    assert [fit.summary["objective"], gradient[0]] == pytest.approx([value, 0], abs=1e-8)
    cli.predict(fit.path, save_dataset(cli.work_directory / "new.h5", X), "-o", "risk.h5")
    assert read_datasets(cli.work_directory / "risk.h5")["prediction"] == pytest.approx(X @ fit.model["coef"][0])
    cli.run("report", fit.path, "-o", "report.html")
    assert "oncordance" in (cli.work_directory / "report.html").read_text()
