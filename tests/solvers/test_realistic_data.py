"""On realistic unscaled columns with default options, the stored model is optimal and accurate."""

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score

from tests.support import realistic_problems
from tests.support.harness import save_dataset

ROW_COUNT = 600
RNG = np.random.default_rng(0)
CUSTOMERS = pd.DataFrame(
    {
        "age": RNG.integers(18, 80, ROW_COUNT),
        "income": np.exp(10.8 + 0.5 * RNG.normal(size=ROW_COUNT)).round(),
        "balance": np.exp(9 + 1.5 * RNG.normal(size=ROW_COUNT)).round(2),
        "signup": RNG.integers(1_500_000_000, 1_700_000_000, ROW_COUNT),
        "visits": RNG.poisson(2, ROW_COUNT),
    }
)
STANDARDIZED = ((CUSTOMERS - CUSTOMERS.mean()) / CUSTOMERS.std(ddof=0)).to_numpy()
SIGNAL = STANDARDIZED @ [0.9, 0.4, 0, 0, 0.5]
NOISY_SIGNAL = SIGNAL + RNG.logistic(size=ROW_COUNT)
PURCHASED = (NOISY_SIGNAL > 0).astype(int)
GRADE = np.digitize(NOISY_SIGNAL, [-1, 1])
PRICE = np.exp(12 + NOISY_SIGNAL / 3).round()


def make_customers(time_unit):
    return CUSTOMERS.assign(signup=CUSTOMERS.signup * time_unit)


def assert_converges(cli, problem, rank_count, max_iterations=200):
    fit = cli.train(*problem.write_train_input(cli.work_directory), ranks=rank_count)
    assert fit.summary["status"] == "converged" and fit.summary["iterations"] <= max_iterations
    assert not realistic_problems.find_summary_error(problem, fit.summary, fit.model)
    return fit


def make_problem(model, X, y, l1=0.0, l2=0.0, standardize=False, storage="dense"):
    return realistic_problems.RealisticProblem(
        model, np.asarray(X, float), y, np.ones(len(y)), l1, l2, standardize, True, storage
    )


@pytest.mark.parametrize(
    ("problem", "max_iterations"),
    [
        (make_problem("hinge-svm", CUSTOMERS, PURCHASED, l2=1e-4, standardize=True), 60),
        (make_problem("softmax", CUSTOMERS, GRADE, l1=1), 12),
        (make_problem("logistic", make_customers(10**9), PURCHASED, l2=1), 12),
        (make_problem("poisson", CUSTOMERS, PRICE, l1=1), 12),
        (make_problem("least-squares", make_customers(1000), PRICE, l1=1), 12),
    ],
    ids=lambda value: getattr(value, "model", ""),
)
@pytest.mark.parametrize("rank_count", [1, 3])
def test_unscaled_amounts_and_timestamps_converge(cli, problem, max_iterations, rank_count):
    assert_converges(cli, problem, rank_count, max_iterations)


@pytest.mark.parametrize("with_time", [False, True])
def test_softmax_summary_matches_stored_model_on_word_counts(cli, with_time):
    rng = np.random.default_rng(0)
    X = realistic_problems.draw_word_counts(rng, 100)
    y = np.arange(100) % 3
    X[:, -1] = rng.integers(1.70e9, 1.73e9, len(y)) * 1000 if with_time else 0
    fit = assert_converges(cli, make_problem("softmax", X, y, l2=1, storage="csr"), rank_count=1)
    assert cli.predict(fit.path, "realistic.h5").summary["metrics"] == pytest.approx(fit.summary["metrics"])


@pytest.mark.parametrize("seed", [*range(30), 141, 184, 214])
def test_seeded_problems_converge_for_every_model(cli, seed):
    """`python -m bench robustness` runs 600 problems. The last few seeds here were the hardest of those."""
    problem = realistic_problems.make_problem(seed)
    assert_converges(
        cli, problem, rank_count=3 if seed % 3 == 2 else 1, max_iterations=np.inf if problem.model == "lars" else 200
    )


def test_cross_validated_auc_is_invariant_to_units(cli):
    reference_auc = roc_auc_score(
        PURCHASED, LogisticRegression().fit(STANDARDIZED, PURCHASED).decision_function(STANDARDIZED)
    )
    scores = []
    for time_unit in (1, 1000):
        make_customers(time_unit).assign(y=PURCHASED).to_csv(cli.work_directory / "data.csv", index=False)
        fit = cli.train("data.csv", "--cv", 5)
        scores.append(fit.summary["metrics"]["auc"])
    assert scores[0] == pytest.approx(scores[1], abs=1e-4) and scores[0] > reference_auc - 0.01


def test_offset_not_on_log_scale_is_rejected(cli):
    path = save_dataset(cli.work_directory / "data.h5", CUSTOMERS[["age"]], CUSTOMERS.visits, people=CUSTOMERS.income)
    assert "Take its log" in cli.run_expecting_error("train", path, "--model", "poisson", "--offset", "people", ranks=2)


@pytest.mark.parametrize(("model", "rank_count"), [("least-squares", 1), ("poisson", 3)])
def test_column_collinear_with_category_is_reported_and_dropped(cli, model, rank_count):
    rng = np.random.default_rng(0)
    person = np.arange(120) // 6
    table = pd.DataFrame({"schooling": rng.integers(8, 18, 20)[person], "union": rng.integers(2, size=120)})
    table.assign(person=person, y=1 + rng.poisson(3 + table.union)).to_csv(cli.work_directory / "data.csv", index=False)
    arguments = ["data.csv", "--model", model, "--categorical", "person"]
    fit = cli.train(*arguments, ranks=rank_count)
    reduced_fit = cli.train(*arguments, "--drop", "schooling")
    assert fit.summary["not_identified"] == ["schooling"] and "schooling" in fit.out + fit.err
    assert fit.model["coef"][0] == pytest.approx(np.r_[0, reduced_fit.model["coef"][0]], abs=1e-6)
