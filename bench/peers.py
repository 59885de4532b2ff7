"""Adapters for other tools, which run in their own environments.

An adapter `prepare_*(problem, X, y)` converts the data to the peer's preferred format, which is not timed. It returns
`fit(setting)` and the settings to try, from loosest to tightest.
"""

from functools import partial

import numpy as np
import scipy.sparse

from bench.problems import LARS_STEPS, MIN_LEAF, TREE_DEPTH
from bench.timing import ACCURACY, CORE_COUNT, time_call


def find_loosest_setting(fit, settings, compute_error):
    """Return the setting, time and error of the first fit within `ACCURACY`, or else of the last fit."""
    for setting in settings:
        seconds, result = time_call(fit, setting)
        if (error := float(compute_error(result))) <= ACCURACY:
            break
    return {"setting": setting, "seconds": seconds, "error": error}


def list_settings(loosest, divisor=3):
    return [loosest / divisor**step for step in range(12)]


EPOCH_COUNTS = [round(epoch_count) for epoch_count in list_settings(8, 1 / 1.5)]


def to_column_major(X, dtype):
    return X.tocsc().astype(dtype) if scipy.sparse.issparse(X) else np.asfortranarray(X, dtype)


def prepare_liblinear(problem, X, y, solver_code=None, loosest=1.0):
    """`solver_code` defaults to the dual solver of the problem's model."""
    from liblinear import liblinearutil

    if solver_code is None:
        solver_code = {"logistic": 7, "svm": 1, "hinge-svm": 3}[problem.model]
    data = liblinearutil.problem(y.astype(float), scipy.sparse.csr_matrix(X, dtype=np.float64))
    options = f"-q -s {solver_code} -c {1 / (problem.l1 or problem.l2)}" + f" -m {CORE_COUNT}" * (solver_code != 7)

    def fit(tolerance):
        model = liblinearutil.train(data, liblinearutil.parameter(f"{options} -e {tolerance}"))
        return np.ctypeslib.as_array(model.w, (X.shape[1],)) * model.get_labels()[0]

    return fit, list_settings(loosest)


def prepare_snapml(problem, X, y, dual):
    import snapml

    if problem.model == "logistic":
        create_model = partial(snapml.LogisticRegression, dual=dual, penalty="l1" if problem.l1 else "l2")
    else:
        loss = "hinge" if problem.model == "hinge-svm" else "squared_hinge"
        create_model = partial(snapml.SupportVectorMachine, loss)
    options = {"regularizer": problem.l1 or problem.l2, "n_jobs": CORE_COUNT, "tol": 1e-9}
    X = X if dual else to_column_major(X, np.float32)
    return lambda epoch_count: np.ravel(create_model(max_iter=epoch_count, **options).fit(X, y).coef_), EPOCH_COUNTS


def prepare_cyanure(problem, X, y):
    from cyanure.estimators import Classifier

    options = {"loss": "multiclass-logistic" if len(np.unique(y)) > 2 else "logistic", "fit_intercept": False}
    options |= {"penalty": "l1" if problem.l1 else "l2", "lambda_1": (problem.l1 or problem.l2) / len(y)}
    options |= {"tol": 1e-12, "verbose": False, "n_threads": CORE_COUNT}

    def fit(epoch_count):
        model = Classifier(max_iter=epoch_count, duality_gap_interval=epoch_count, **options).fit(X, y)
        return np.reshape(model.coef_, (X.shape[1], -1))

    return fit, EPOCH_COUNTS


def prepare_skglm(problem, X, y):
    from skglm import SparseLogisticRegression

    X = to_column_major(X, np.float64)
    SparseLogisticRegression(1e-4, fit_intercept=False).fit(X[::100, ::100], y[::100])  # compiles the kernels
    create_model = partial(SparseLogisticRegression, problem.l1 / len(y), fit_intercept=False)
    return lambda tol: np.ravel(create_model(tol=tol).fit(X, y).coef_), list_settings(0.1 * problem.l1 / len(y))


def prepare_onedal(problem, X, y):
    from sklearnex.linear_model import LogisticRegression

    options = {"C": 1 / problem.l2, "fit_intercept": False, "max_iter": 10_000}
    return lambda tol: LogisticRegression(tol=tol, **options).fit(X, y).coef_.T, list_settings(1e-3)


def prepare_scipy_ordinal(problem, X, y):
    from scipy.optimize import minimize
    from scipy.special import expit

    X = X.astype(np.float64)
    feature_count = X.shape[1]
    class_count = y.max() + 1

    def evaluate_objective(parameters):
        z = X @ parameters[:feature_count]
        edges = np.r_[-np.inf, parameters[feature_count:], np.inf]
        upper = expit(edges[y + 1] - z)
        lower = expit(edges[y] - z)
        probability = np.maximum(upper - lower, 1e-300)
        upper_term = upper * (1 - upper) / probability
        lower_term = lower * (1 - lower) / probability
        cutpoint_gradient = np.bincount(y, lower_term, class_count)[1:] - np.bincount(y, upper_term, class_count)[:-1]
        return -np.log(probability).mean(), np.r_[X.T @ (upper_term - lower_term), cutpoint_gradient] / len(y)

    def fit(tolerance):
        start = np.r_[np.zeros(feature_count), np.linspace(-1, 1, class_count - 1)]
        return minimize(evaluate_objective, start, jac=True, method="L-BFGS-B", options={"ftol": tolerance}).x

    return fit, list_settings(1e-3)


def prepare_adelie(problem, X, y, dtype=np.float64):
    import adelie

    options = {"lmda_path": (problem.compute_penalties(X, y) / len(y)).astype(dtype), "intercept": False}
    options |= {"early_exit": False, "progress_bar": False, "n_threads": CORE_COUNT}
    X = to_column_major(X, dtype)
    matrix = (adelie.matrix.sparse if scipy.sparse.issparse(X) else adelie.matrix.dense)(X, n_threads=CORE_COUNT)

    def fit(tolerance):
        return adelie.grpnet(matrix, adelie.glm.gaussian(y.astype(dtype)), tol=tolerance, **options).betas.T

    return fit, list_settings(1e-5, 10)


def prepare_sklearn_path(problem, X, y, dtype=np.float64):
    from sklearn.linear_model import lasso_path

    penalties = problem.compute_penalties(X, y) / len(y)
    X = to_column_major(X, dtype)
    y = y.astype(dtype)
    return lambda tol: lasso_path(X, y, alphas=penalties, tol=tol, max_iter=10**5)[1], list_settings(1e-2, 10)


def prepare_sklearn_lars(problem, X, y):
    from sklearn.linear_model import lars_path

    X = to_column_major(X, np.float64)
    gram = "auto" if len(y) > X.shape[1] else None
    return lambda _: lars_path(X, y, Gram=gram, method="lasso", max_iter=LARS_STEPS)[2][:, -1], [None]


_SINGLE_TREE_OPTIONS = {"n_estimators": 1, "learning_rate": 1, "max_depth": TREE_DEPTH, "n_jobs": CORE_COUNT}


def prepare_lightgbm(problem, X, y):
    from lightgbm import LGBMClassifier

    options = {"num_leaves": 2**TREE_DEPTH, "min_child_samples": MIN_LEAF, "verbose": -1}
    return lambda _: LGBMClassifier(**_SINGLE_TREE_OPTIONS, **options).fit(X, y), [None]


def prepare_xgboost(problem, X, y):
    from xgboost import XGBClassifier

    options = {"min_child_weight": MIN_LEAF / 4, "reg_lambda": 0}
    options |= {"multi_strategy": "multi_output_tree"} if y.max() > 1 else {}  # one tree for all classes
    return lambda _: XGBClassifier(**_SINGLE_TREE_OPTIONS, **options).fit(X, y), [None]


def prepare_snapml_tree(problem, X, y):
    from snapml import DecisionTreeClassifier

    options = {"max_depth": TREE_DEPTH, "min_samples_leaf": MIN_LEAF, "n_jobs": CORE_COUNT}
    return lambda _: DecisionTreeClassifier(**options).fit(X, y), [None]


def prepare_sklearn_tree(problem, X, y):
    from sklearn.tree import DecisionTreeClassifier

    return lambda _: DecisionTreeClassifier(max_depth=TREE_DEPTH, min_samples_leaf=MIN_LEAF).fit(X, y), [None]


ADAPTERS = {
    "liblinear-dual": prepare_liblinear,
    "liblinear-newton": partial(prepare_liblinear, solver_code=0, loosest=0.01),
    "liblinear-l1": partial(prepare_liblinear, solver_code=6, loosest=0.01),
    "snapml-dual": partial(prepare_snapml, dual=True),
    "snapml-primal": partial(prepare_snapml, dual=False),
    "cyanure": prepare_cyanure,
    "skglm": prepare_skglm,
    "onedal": prepare_onedal,
    "scipy-lbfgs": prepare_scipy_ordinal,
    "adelie": prepare_adelie,
    "adelie-float32": partial(prepare_adelie, dtype=np.float32),
    "sklearn-path": prepare_sklearn_path,
    "sklearn-path-float32": partial(prepare_sklearn_path, dtype=np.float32),
    "sklearn-lars": prepare_sklearn_lars,
    "lightgbm": prepare_lightgbm,
    "xgboost": prepare_xgboost,
    "snapml-tree": prepare_snapml_tree,
    "sklearn-tree": prepare_sklearn_tree,
}
