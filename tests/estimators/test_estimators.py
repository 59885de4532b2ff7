"""The Python interface, against scikit-learn's own checks and fits, and against the commands."""

import csv
import re
import subprocess
import sys
import tracemalloc

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from sklearn import linear_model, metrics, svm
from sklearn.exceptions import ConvergenceWarning
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator

import mpilin
from mpilin import LinearClassifier, LinearRegressor, TreeClassifier, TreeRegressor
from tests.support.harness import PROGRAMS, ROOT, launch_python, save_dataset

RNG = np.random.default_rng(0)
X = RNG.normal(size=(300, 6)) * [1, 2, 1, 0.5, 1, 3] + 0.3
Z = X @ [1, -0.5, 0, 2, 0, 0.1] + RNG.logistic(size=len(X))
BINARY_Y = (Z > 0).astype(int)
MULTICLASS_Y = np.digitize(Z, [-1, 1.5])
POISSON_Y = RNG.poisson(np.exp(Z / 8))
ROW_COUNT = len(X)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("estimator_class", [LinearClassifier, LinearRegressor, TreeClassifier, TreeRegressor])
def test_estimators_pass_scikit_learn_checks(estimator_class):
    results = check_estimator(estimator_class(), on_fail=None)
    assert len(results) > 40
    assert {result["check_name"]: result["exception"] for result in results if result["status"] == "failed"} == {}


STRICT_CONVERGENCE = {"tol": 1e-10, "max_iter": 100_000}
SKLEARN_EQUIVALENTS = {  # the table in docs/migrating.md
    "logistic": (BINARY_Y, linear_model.LogisticRegression(C=0.1, **STRICT_CONVERGENCE), LinearClassifier(l2=10)),
    "softmax": (MULTICLASS_Y, linear_model.LogisticRegression(C=0.1, **STRICT_CONVERGENCE), LinearClassifier(C=0.1)),
    "balanced": (
        MULTICLASS_Y,
        linear_model.LogisticRegression(class_weight="balanced", **STRICT_CONVERGENCE),
        LinearClassifier(C=1, class_weight="balanced"),
    ),
    "logistic net": (
        BINARY_Y,
        linear_model.LogisticRegression(C=0.1, l1_ratio=0.7, solver="saga", **STRICT_CONVERGENCE),
        LinearClassifier(l1=7, l2=3),
    ),
    "svm": (
        MULTICLASS_Y,
        svm.LinearSVC(C=0.1, **STRICT_CONVERGENCE),
        LinearClassifier(model="svm", C=0.1, intercept="penalized"),
    ),
    "hinge": (BINARY_Y, svm.SVC(kernel="linear", C=0.1, tol=1e-8), LinearClassifier(model="hinge-svm", C=0.1)),
    "least squares": (Z, linear_model.LinearRegression(), LinearRegressor()),
    "ridge": (Z, linear_model.Ridge(30), LinearRegressor(l2=30)),
    "lasso": (Z, linear_model.Lasso(0.2, **STRICT_CONVERGENCE), LinearRegressor(l1=0.2 * ROW_COUNT)),
    "net": (
        Z,
        linear_model.ElasticNet(0.2, l1_ratio=0.7, **STRICT_CONVERGENCE),
        LinearRegressor(l1=0.14 * ROW_COUNT, l2=0.06 * ROW_COUNT),
    ),
    "lars": (Z, linear_model.LassoLars(0.2), LinearRegressor(solver="lars", l1=0.2 * ROW_COUNT)),
    "poisson": (
        POISSON_Y,
        linear_model.PoissonRegressor(alpha=0.1, **STRICT_CONVERGENCE),
        LinearRegressor(model="poisson", l2=30),
    ),
}


@pytest.mark.parametrize("name", SKLEARN_EQUIVALENTS)
def test_documented_equivalents_match_scikit_learn(name):
    y, reference, estimator = SKLEARN_EQUIVALENTS[name]
    estimator.set_params(tol=None if name == "lars" else 1e-10).fit(X, y)
    reference.fit(X, y)
    assert estimator.coef_ == pytest.approx(reference.coef_, abs=2e-4)
    assert estimator.intercept_ == pytest.approx(reference.intercept_, abs=2e-3)


def test_pipeline_grid_search_matches_scikit_learn():
    grids = {"linearclassifier__C": [1e-3, 1]}, {"logisticregression__C": [1e-3, 1]}
    actual, expected = (
        GridSearchCV(make_pipeline(StandardScaler(), estimator), grid, cv=3, scoring="neg_log_loss").fit(
            X, MULTICLASS_Y
        )
        for estimator, grid in zip((LinearClassifier(), linear_model.LogisticRegression()), grids, strict=True)
    )
    assert actual.cv_results_["mean_test_score"] == pytest.approx(expected.cv_results_["mean_test_score"], rel=2e-3)


@pytest.mark.parametrize("labels", [["9", "10"], ["2", "10", "9"], [False, True], [1.0, 2.0, 3.0]])
def test_classes_preserve_dtype_and_are_sorted(labels):
    y = np.array(labels)[BINARY_Y if len(labels) == 2 else MULTICLASS_Y]
    estimator = LinearClassifier(C=1, tol=1e-10).fit(X, y)
    reference = linear_model.LogisticRegression(**STRICT_CONVERGENCE).fit(X, y)
    assert estimator.classes_.dtype == y.dtype and (estimator.predict(X) == reference.predict(X)).all()
    for method in ("predict_proba", "decision_function"):
        assert getattr(estimator, method)(X) == pytest.approx(getattr(reference, method)(X), abs=1e-3)
    assert estimator.coef_ == pytest.approx(reference.coef_, abs=1e-3)


def test_ordered_categorical_sets_ordinal_class_order():
    y = pd.Series(pd.Categorical.from_codes(MULTICLASS_Y, ["low", "mid", "high"], ordered=True))
    categorical_model, integer_model = (
        LinearClassifier(model="ordinal").fit(X, labels) for labels in (y, MULTICLASS_Y)
    )
    assert categorical_model.cutpoints_ == pytest.approx(
        integer_model.cutpoints_
    ) and categorical_model.coef_ == pytest.approx(integer_model.coef_)
    assert metrics.log_loss(y, categorical_model.predict_proba(X)) == pytest.approx(
        integer_model.summary_["metrics"]["log_loss"]
    )


@pytest.mark.parametrize("make_matrix", [np.asarray, scipy.sparse.csr_array])
def test_x_is_not_copied_or_modified(make_matrix):
    large_X = make_matrix(np.random.default_rng(1).normal(size=(40_000, 100)))
    values = large_X if make_matrix is np.asarray else large_X.data
    y = np.arange(40_000) % 2
    original_values = values.copy()
    values.flags.writeable = False
    LinearClassifier(solver="lbfgs").fit(large_X[:2000], y[:2000])  # loads the kernels
    tracemalloc.start()
    LinearClassifier(solver="lbfgs").fit(large_X, y).predict(large_X)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < values.nbytes / 2 and (values == original_values).all()


@pytest.fixture
def frame():
    colour = np.array(["red", "green", "blue"])[np.arange(ROW_COUNT) % 3]
    return pd.DataFrame({"y": X[:, 0], "colour": colour, "code": pd.Categorical(np.arange(ROW_COUNT) % 4)})


def test_text_and_categories_are_encoded(frame):
    estimator = LinearRegressor(l2=2, tol=1e-12).fit(frame, Z)
    encoded_frame = pd.get_dummies(frame, dtype=float)
    expected = linear_model.Ridge(2).fit(encoded_frame, Z).predict(encoded_frame)
    assert estimator.predict(frame[::-1][["code", "y", "colour"]]) == pytest.approx(expected[::-1], abs=1e-4)
    is_green = frame.colour == "green"
    tree = TreeClassifier().fit(frame, is_green)
    assert tree.n_leaves_ == 2 and "colour in {" in tree.rules() and (tree.predict(frame) == is_green).all()


@pytest.mark.parametrize("estimator_class", [LinearRegressor, TreeRegressor])
@pytest.mark.parametrize("layout", ["array", "numbers", "text"])
def test_predict_reads_a_saved_estimator(cli, frame, estimator_class, layout):
    data = {"array": X, "numbers": pd.DataFrame(X, columns=list("abcdef")), "text": frame}[layout]
    estimator = estimator_class().fit(data, Z)
    estimator.save(cli.work_directory / "model.h5")
    if layout == "array":
        path = save_dataset(cli.work_directory / "new.h5", X)
    else:
        data.iloc[:, ::-1].to_csv(path := cli.work_directory / "new.csv", index=False)
    cli.run("predict", "model.h5", path, "-o", "out.csv", ranks=2)
    with open(cli.work_directory / "out.csv") as stream:
        assert [float(row["prediction"]) for row in csv.DictReader(stream)] == pytest.approx(estimator.predict(data))
    assert mpilin.load(cli.work_directory / "model.h5").predict(data) == pytest.approx(estimator.predict(data))


@pytest.mark.parametrize("options", [["--l2", 3], ["--model", "tree", "--max-depth", 3]])
def test_load_reads_model_written_by_train(cli, options):
    y = np.array(["b", "c", "a"])[MULTICLASS_Y]
    fit = cli.train(save_dataset(cli.work_directory / "data.h5", X, y), *options, ranks=2)
    estimator = mpilin.load(fit.path)
    assert estimator.score(X, y) == pytest.approx(fit.summary["metrics"]["accuracy"])
    assert metrics.log_loss(y, estimator.predict_proba(X)) == pytest.approx(fit.summary["metrics"]["log_loss"])
    assert estimator.get_params()[options[-2][2:].replace("-", "_")] == 3


def test_offset_penalty_factor_and_validation_are_applied():
    exposure = RNG.uniform(1, 3, ROW_COUNT)
    estimator = LinearRegressor(model="poisson").fit(X, POISSON_Y, offset=np.log(exposure))
    reference = linear_model.PoissonRegressor(alpha=0, **STRICT_CONVERGENCE).fit(X, POISSON_Y / exposure, exposure)
    assert estimator.predict(X, offset=np.log(exposure)) == pytest.approx(exposure * reference.predict(X), rel=1e-4)
    with pytest.raises(ValueError, match="fitted with an offset"):
        estimator.predict(X)
    assert np.flatnonzero(LinearRegressor(l1=1e6, penalty_factor=[1, 1, 0, 1, 1, 1]).fit(X, Z).coef_).tolist() == [2]
    validated_model = LinearRegressor(path=10).fit(X[:200], Z[:200], validation=(X[200:], Z[200:]))
    rmse = metrics.root_mean_squared_error(Z[200:], validated_model.predict(X[200:]))
    assert validated_model.summary_["metrics"]["rmse"] == pytest.approx(rmse)


def test_fit_warns_of_separable_data_and_default_l2():
    with pytest.warns(ConvergenceWarning, match="separable"):
        LinearClassifier(l2=0).fit(X, X[:, 0] > 0)
    with pytest.warns(UserWarning, match="l2=1 is used"):
        assert LinearRegressor().fit(X[:4], Z[:4]).l2_ == 1


@pytest.mark.parametrize(
    ("estimator", "message"),
    [
        (LinearClassifier(solver="newtn"), "^solver takes .* Did you mean newton"),
        (LinearClassifier(C=1, l2=1), "^l2 and C both"),
        (LinearClassifier(model="poisson"), "fits logistic"),
        (LinearRegressor(penalty_factor=[1], l1=1), r"shape \(6,\)"),
        (TreeRegressor(max_depth=-1), "^max_depth takes"),
        (TreeRegressor(drop=["a"]), "for data frames"),
    ],
)
def test_invalid_parameters_raise_value_error(estimator, message):
    with pytest.raises(ValueError, match=message):
        estimator.fit(X, BINARY_Y)


def test_import_is_lazy_and_serial_fit_does_not_initialize_mpi():
    code = (
        "import sys, mpilin; assert not {'numpy', 'numba', 'sklearn'} & set(sys.modules);"
        "mpilin.LinearRegressor().fit([[0.], [2.], [3.]], [1, 2, 4]); assert 'mpi4py.MPI' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True, timeout=240)


@pytest.mark.parametrize("ranks", [3, 5])
def test_estimators_fit_rank_local_rows(ranks):
    result = launch_python(ranks, PROGRAMS / "estimators_on_ranks.py", cwd=ROOT)
    assert result.returncode == 0 and result.stdout.count("agreed") == ranks, result.stderr[-3000:]


def test_documented_examples_run(tmp_path):
    serial_code, panel_code, mpi_code = re.findall(
        r"```python\n(.*?)```", (ROOT / "docs" / "python.md").read_text(), re.DOTALL
    )
    exec(panel_code, namespace := {})
    assert namespace["model"].coef_ == pytest.approx([0.1], abs=0.05)
    for ranks, code, model_file in ((1, serial_code, "cancer.h5"), (2, mpi_code, "tree.h5")):
        result = launch_python(ranks, "-c", code, cwd=tmp_path)
        assert result.returncode == 0, result.stderr
        assert mpilin.load(tmp_path / model_file).summary_["metrics"]["accuracy"] > 0.9
