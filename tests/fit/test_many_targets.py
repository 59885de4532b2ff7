"""Each target of a multi-target fit matches its single-target fit, for any partition over ranks."""

import numpy as np
import pytest
import scipy.sparse
from sklearn.linear_model import ElasticNet, Ridge
from sklearn.svm import LinearSVC

from tests.support.harness import save_dataset

LEAST_SQUARES_OPTIONS = ("--model", "least-squares")


def make_regression_data(row_count=150, feature_count=12, target_count=7):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(row_count, feature_count)) * rng.uniform(0.5, 3, feature_count) + rng.normal(
        size=feature_count
    )
    true_coef = rng.normal(size=(feature_count, target_count)) * (rng.random((feature_count, target_count)) < 0.5)
    return X, X @ true_coef + rng.normal(size=(row_count, target_count)) * np.geomspace(0.3, 30, target_count) + 5


def make_multilabel_data(row_count=400, feature_count=600, label_count=19):
    rng = np.random.default_rng(1)
    X = scipy.sparse.random(row_count, feature_count, 0.03, "csr", random_state=rng)
    margins = X @ rng.normal(size=(feature_count, label_count)) + rng.normal(size=(row_count, label_count))
    return X, (margins > np.linspace(0, 4, label_count)).astype(float)


def train_single_target(cli, X, y, *options, **datasets):
    weight = datasets.pop("weight", 1) * ~np.isnan(y) * 1.0
    return cli.train(
        save_dataset(cli.work_directory / "alone.h5", X, np.nan_to_num(y), weight=weight, **datasets), *options
    )


def assert_matches_single_target_fits(cli, fit, X, Y, target_indices, *options, atol=2e-4, **datasets):
    for target in target_indices:
        single_fit = train_single_target(cli, X, Y[:, target], *options, **datasets)
        for name in ("l1", "l2"):
            assert fit.model[name][target] == pytest.approx(single_fit.summary[name], rel=1e-7), target
        np.testing.assert_allclose(fit.model["coef"][target], single_fit.model["coef"][0], atol=atol)
        np.testing.assert_allclose(fit.model["intercept"][target], single_fit.model["intercept"][0], 1e-5, 10 * atol)
        for name, value in single_fit.summary["metrics"].items():
            if name not in ("auc", "accuracy") and f"targets/scores/{name}" in fit.model:
                assert fit.model[f"targets/scores/{name}"][target] == pytest.approx(value, rel=1e-3), name


@pytest.mark.parametrize(("l1", "l2", "ranks"), [(0, 0, 1), (0, 30, 3), (20, 5, 2)])
def test_least_squares_with_missing_values_matches_scikit_learn(cli, l1, l2, ranks):
    X, Y = make_regression_data()
    Y[::3, 2] = np.nan
    fit = cli.train(
        save_dataset(cli.work_directory / "d.h5", X, Y),
        *LEAST_SQUARES_OPTIONS,
        "--l1",
        l1,
        "--l2",
        l2,
        "--tol",
        1e-11,
        ranks=ranks,
    )
    expected_objective = 0
    for target, y in enumerate(Y.T):
        is_observed = ~np.isnan(y)
        reference = ElasticNet((l1 + l2) / is_observed.sum(), l1_ratio=l1 / (l1 + l2), tol=1e-13) if l1 else Ridge(l2)
        w = reference.fit(X[is_observed], y[is_observed]).coef_
        np.testing.assert_allclose(fit.model["coef"][target], w, atol=1e-4)
        assert fit.model["intercept"][target] == pytest.approx(reference.intercept_, abs=1e-3)
        expected_objective += (
            np.sum((reference.predict(X[is_observed]) - y[is_observed]) ** 2) / 2
            + l1 * np.abs(w).sum()
            + l2 * w @ w / 2
        )
    assert fit.summary["objective"] == pytest.approx(expected_objective, rel=1e-9)


@pytest.mark.parametrize(
    ("options", "ranks"),
    [((), 1), (("--path-over", "l2"), 2), (("--path-over", "l2", "--path", 9, "--choose", "1se"), 3)],
)
def test_penalty_is_selected_per_target(cli, options, ranks):
    X, Y = make_regression_data()
    X[:, 0] = 1.7e9 + 1e5 * X[:, 0]  # Unix times
    Y[::4, 3] = np.nan
    weight = np.arange(len(X)) % 3
    options = (*LEAST_SQUARES_OPTIONS, "--cv", 4, "--tol", 1e-10, *options)
    fit = cli.train(save_dataset(cli.work_directory / "d.h5", X, Y, weight=weight), *options, ranks=ranks)
    assert len(set(fit.model["l1"] + fit.model["l2"])) > 3
    for target in (1, 3, 6):
        single_fit = train_single_target(cli, X, Y[:, target], *options, weight=weight)
        assert fit.model["l1"][target] == pytest.approx(single_fit.summary["l1"], rel=1e-7)
        assert fit.model["l2"][target] == pytest.approx(single_fit.summary["l2"], rel=1e-7)
        assert fit.model["targets/scores/rmse"][target] == pytest.approx(
            single_fit.summary["metrics"]["rmse"], rel=1e-4
        )
        margins = X @ single_fit.model["coef"][0] + single_fit.model["intercept"]
        np.testing.assert_allclose(X @ fit.model["coef"][target] + fit.model["intercept"][target], margins, atol=5e-3)


def test_ridge_handles_unscaled_unix_timestamps(cli):
    X, Y = make_regression_data(target_count=3)
    X[:, 0] = 1e9 + 2e8 * X[:, 0]
    options = (*LEAST_SQUARES_OPTIONS, "--cv", 3, "--penalties", "100,10,1", "--path-over", "l2", "--tol", 1e-9)
    assert_matches_single_target_fits(
        cli, cli.train(save_dataset(cli.work_directory / "d.h5", X, Y), *options), X, Y, [0, 2], *options, atol=2e-3
    )


def test_labels_match_liblinear(cli):
    X, Y = make_multilabel_data()
    options = ("--model", "svm", "-C", 0.5, "--intercept", "penalized", "--tol", 1e-10)
    fit = cli.train(save_dataset(cli.work_directory / "d.h5", X, Y), *options, ranks=2)
    assert fit.summary["solver"] == "dual-lanes" and fit.summary["handed_over"] == 0
    for label in (0, 9, 18):
        reference = LinearSVC(C=0.5, tol=1e-9, max_iter=10**5).fit(X, Y[:, label])
        np.testing.assert_allclose(fit.model["coef"][label], reference.coef_[0], atol=1e-4)


@pytest.mark.parametrize(
    ("options", "ranks"),
    [
        (("--l2", 0.5, "--class-weight", "balanced"), 1),
        (("--l2", 20, "--standardize"), 2),
        (("--cv", 3, "--path", 5, "--path-ratio", 0.1), 3),
        (("--model", "svm", "--l2", 2, "--unpenalized", "x3"), 2),
    ],
)
def test_multilabel_fit_matches_single_target_fits(cli, options, ranks):
    X, Y = make_multilabel_data(label_count=4)
    Y[::5, 1] = np.nan
    fit = cli.train(save_dataset(cli.work_directory / "d.h5", X, Y), *options, "--tol", 1e-10, ranks=ranks)
    assert_matches_single_target_fits(cli, fit, X, Y, [0, 1], *options, "--tol", 1e-10, atol=2e-3)


def test_poisson_with_offset_and_validation_matches_single_target_fit(cli):
    X, Y = make_regression_data(target_count=3)
    Y = np.round(np.abs(Y))
    offset = np.linspace(-1, 1, len(X))
    options = ("--model", "poisson", "--offset", "offset", "--path-over", "l2", "--penalties", "3000,300,30,3")
    validation_path = save_dataset(cli.work_directory / "held.h5", X[100:], Y[100:], offset=offset[100:])
    data = save_dataset(cli.work_directory / "d.h5", X[:100], Y[:100], offset=offset[:100])
    fit = cli.train(data, *options, "--tol", 1e-10, "--validation", validation_path, ranks=2)
    validation_path = save_dataset(cli.work_directory / "held.h5", X[100:], Y[100:, 1], offset=offset[100:])
    assert_matches_single_target_fits(
        cli, fit, X[:100], Y[:100], [1], *options, "--tol", 1e-10, "--validation", validation_path, offset=offset[:100]
    )


def test_shared_penalty_minimizes_mean_loss(cli):
    X, Y = make_regression_data(target_count=3)
    options = (*LEAST_SQUARES_OPTIONS, "--cv", 3, "--path-over", "l2", "--penalties", "3000,300,30,3", "--tol", 1e-10)
    fit = cli.train(save_dataset(cli.work_directory / "d.h5", X, Y), *options, "--shared-penalty", ranks=2)
    curve = np.mean([train_single_target(cli, X, y, *options).model["curve/mean"] for y in Y.T], axis=0)
    np.testing.assert_allclose(fit.model["curve/mean"], curve, rtol=1e-4)
    assert fit.model["l2"].tolist() == 3 * [[3000, 300, 30, 3][curve.argmin()]]


@pytest.mark.parametrize("model", ["least-squares", "logistic"])
def test_degenerate_targets_get_zero_coefficients_and_one_warning(cli, model):
    X, Y = make_regression_data(target_count=5)
    Y = (Y > 5) * 1.0
    Y[:, 0], Y[:, 1], Y[:, 2] = 1, np.nan, np.arange(len(Y)) == 7
    Y[2:, 3] = np.nan
    Y[:2, 3] = 0, 1
    fit = cli.train(save_dataset(cli.work_directory / "d.h5", X, Y), "--model", model, "--cv", 3, "--path", 6, ranks=2)
    assert fit.out.count("2 of 5 targets (0, 1)") + fit.err.count("2 of 5 targets (0, 1)") == 1
    assert not fit.model["coef"][:2].any() and np.isfinite(fit.model["coef"]).all()
    assert fit.model["intercept"][0] >= 1 and fit.model["intercept"][1] == 0


@pytest.mark.parametrize("options", [(), ("--shared-penalty",)])
def test_multi_target_fit_resumes_at_other_rank_counts(cli, options):
    X, Y = make_multilabel_data(label_count=70)
    options = (
        save_dataset(cli.work_directory / "d.h5", X, Y),
        "--model",
        "svm",
        "--cv",
        2,
        "--path-over",
        "l2",
        *options,
    )
    options += ("--penalties", "10,1", "--tol", 1e-9, "--threads", 1)
    uninterrupted_fit = cli.train(*options)
    checkpoint_options = ("--checkpoint", cli.work_directory / "state.h5")
    for rank_count in (1, 2):
        cli.train(*options, *checkpoint_options, "--max-seconds", 0, ranks=rank_count, status=75)
    resumed_fit = cli.train(*options, *checkpoint_options, ranks=3)
    first_count, second_count, third_count = (row["targets"] for row in resumed_fit.summary["history"][:3])
    assert 0 < first_count < second_count < third_count
    np.testing.assert_allclose(resumed_fit.model["coef"], uninterrupted_fit.model["coef"], atol=1e-3)
    np.testing.assert_array_equal(resumed_fit.model["l2"], uninterrupted_fit.model["l2"])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (("--model", "regression-tree"), "--model regression-tree does not combine with many targets"),
        ((*LEAST_SQUARES_OPTIONS, "--path", 5), "add --cv or --validation"),
        ((*LEAST_SQUARES_OPTIONS, "--shared-penalty"), "--shared-penalty needs"),
        ((), "target 0 (counting from 0) has more than two values"),
        (("--model", "poisson"), "needs values of at least 0"),
    ],
)
def test_invalid_multi_target_input_is_rejected(cli, options, message):
    assert message in cli.run_expecting_error(
        "train", save_dataset(cli.work_directory / "d.h5", *make_regression_data()), *options, ranks=2
    )


@pytest.mark.parametrize("model", ["least-squares", "logistic"])
def test_large_data_with_few_targets_uses_rank_groups(cli, model):
    rng = np.random.default_rng(4)
    X = rng.standard_normal((40_000, 200), np.float32)
    Y = (X[:, :2] + rng.normal(size=(len(X), 2)) > 0) * 1.0
    options = (save_dataset(cli.work_directory / "d.h5", X, Y), "--model", model, "--l2", 100, "--cv", 2, "--tol", 1e-9)
    parallel_fit = cli.train(*options, ranks=4)
    serial_fit = cli.train(*options)
    assert "divided among 2 groups of 2 ranks" in parallel_fit.out
    np.testing.assert_allclose(parallel_fit.model["coef"], serial_fit.model["coef"], atol=1e-4)
    assert parallel_fit.summary["metrics"] == pytest.approx(serial_fit.summary["metrics"], rel=1e-4)


def test_coefficients_exceeding_memory_are_rejected(cli):
    rng = np.random.default_rng(5)
    data = save_dataset(
        cli.work_directory / "d.h5",
        scipy.sparse.random(20, 50_000, 0.001, "csr", random_state=rng),
        rng.random((20, 5000)),
    )
    assert "5,000 targets x 50,000 features" in cli.run_expecting_error(
        "train", data, *LEAST_SQUARES_OPTIONS, "--l2", 1, "--memory", "1G", ranks=2
    )
