"""Every command, solver, reader and estimator at two sizes a factor of ten apart.

Wall time includes start-up. Work time is the sum of the summary's `read` and `solve`. Peak memory needs GNU time.
"""

import sys
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import scipy.sparse
from sklearn import linear_model, tree
from sklearn.datasets import dump_svmlight_file

import mpilin
from bench import datasets
from bench.timing import get_work_seconds, read_summary, run_process, run_train, time_call
from mpilin import registry


def add_arguments(parser):
    parser.add_argument("words", nargs="*", default=[""], metavar="WORD", help="run only jobs with a WORD in the name")


def make_dense(rows=20_000, features=50, classes=2):
    rng = np.random.default_rng(0)
    X = datasets.draw_correlated(rng, rows, features)
    scores = X @ rng.normal(size=(features, classes)) / np.sqrt(features) + rng.gumbel(size=(rows, classes))
    return X, scores.argmax(axis=1)


def make_sparse(rows=10_000, features=20_000):
    return datasets.make_text(np.random.default_rng(0), rows, features)


def make_gamma(rows=20_000, targets=1):
    X = make_dense(rows)[0]
    rng = np.random.default_rng(1)
    return X, np.squeeze(rng.gamma(2, np.exp(X @ rng.normal(size=(X.shape[1], targets)) / 20)))


def save_with_roles(path, X, y):
    rng = np.random.default_rng(2)
    roles = {"event": rng.random(len(y)) < 0.7, "firm": rng.integers(len(y) // 20, size=len(y))}
    datasets.save_dataset(path, X, y, **roles, group=np.arange(X.shape[1]) // 5)


def to_frame(X, y):
    return pd.DataFrame(X.round(4)).add_prefix("x").assign(y=y)


WRITERS = {
    "h5": save_with_roles,
    "npz": lambda path, X, y: np.savez(path, X=X, y=y),
    "csv": lambda path, X, y: to_frame(X, y).to_csv(path, index=False),
    "parquet": lambda path, X, y: to_frame(X, y).to_parquet(path),
    "svm": lambda path, X, y: dump_svmlight_file(scipy.sparse.csr_matrix(X), y, path),
}
REGRESSION_OPTIONS = {
    "gamma": "--model gamma",
    "cox": "--model cox --event event",
    "group lasso": "--model least-squares --feature-groups group --path 20",
    "bounds": "--model least-squares --lower 0",
    "clustered errors": "--model least-squares --standard-errors --cluster firm",
    "absorbed effects": "--model least-squares --absorb firm",
    "--resample 20": "--model least-squares --l1 100 --resample 20",
}
ESTIMATORS = {
    "LinearClassifier": (mpilin.LinearClassifier(), linear_model.LogisticRegression(tol=1e-6)),
    "LinearRegressor": (mpilin.LinearRegressor(), linear_model.LinearRegression()),
    "TreeClassifier": (mpilin.TreeClassifier(max_depth=8), tree.DecisionTreeClassifier(max_depth=8)),
    "TreeRegressor": (mpilin.TreeRegressor(max_depth=8), tree.DecisionTreeRegressor(max_depth=8)),
}


def write_input(make_data, suffix="h5", **shape):
    path = "-".join([make_data.__name__, *(f"{key}{size}" for key, size in shape.items())]) + f".{suffix}"
    if not Path(path).exists():
        WRITERS[suffix](path, *make_data(**shape))
    return path


def measure_command(*arguments):
    command = ["time", "-f", "%M", "-o", "peak", sys.executable, "-m", "mpilin", *arguments]
    seconds, _ = time_call(run_process, *command)
    work_seconds = get_work_seconds(read_summary()) if arguments[0] == "train" else None
    return {"wall_seconds": seconds, "work_seconds": work_seconds, "peak_mb": int(Path("peak").read_text()) / 1000}


def measure_train(path, options=""):
    return measure_command("train", path, *options.split(), "-o", "model.h5", "--json", "summary.json")


def measure_after_training(path, command, *arguments):
    run_train(path)
    return measure_command(command, "model.h5", *arguments)


def choose_solver_options(solver):
    if registry.get_solver_class(solver).defines_path:
        return "--model least-squares --max-iter 200"
    if solver in ("multipliers", "interior-point"):
        return "--model hinge-svm"
    return "--l1 1" if solver in ("prox-newton", "cd", "bundle-cd", "shotgun") else ""


def list_jobs():
    """Return a function of the size factor for each job, keyed by the job's name and the dimension that grows."""
    jobs = {}

    def add_training(name, options, make_data, dimension, size, **input_options):
        jobs[f"{name}, {dimension}"] = lambda factor: measure_train(
            write_input(make_data, **input_options, **{dimension: size * factor}), options
        )

    for solver in registry.SOLVERS:
        options = f"--solver {solver} {choose_solver_options(solver)}"
        if solver == "row-newton":
            add_training(solver, options, make_dense, "rows", 2000, classes=3)
        elif solver != "screening":  # which needs streamed data
            add_training(solver, options, make_sparse, "rows", 10_000)
    for suffix in WRITERS:
        add_training(f"from .{suffix}", "", make_dense, "rows", 20_000, suffix=suffix)
    for name, options in REGRESSION_OPTIONS.items():
        add_training(name, options, make_gamma, "rows", 50_000)
    add_training("auto on dense data", "", make_dense, "features", 100)
    add_training("auto on sparse data", "", make_sparse, "features", 100_000, rows=50_000)
    add_training("softmax", "", make_dense, "classes", 10)
    add_training("svm", "--model svm", make_dense, "classes", 10)
    add_training("--cv 5", "--cv 5", make_dense, "rows", 20_000)
    add_training("ridge with --cv 5", "--model least-squares --cv 5 --path-over l2", make_gamma, "targets", 100)
    for dimension, size in {"rows": 200_000, "features": 100, "classes": 10}.items():
        add_training("tree", "--model tree", make_dense, dimension, size)
    write_dense = partial(write_input, make_dense)
    return jobs | {
        "l1 path, steps": lambda factor: measure_train(write_input(make_sparse), f"--path {30 * factor}"),
        "predict to CSV, rows": lambda factor: measure_after_training(
            write_dense(rows=200_000), "predict", write_dense(rows=200_000 * factor), "-o", "out.csv"
        ),
        "convert CSV, rows": lambda factor: measure_command(
            "convert", write_dense("csv", rows=20_000 * factor), "-o", "out.h5"
        ),
        "report, features": lambda factor: measure_after_training(
            write_input(make_sparse, rows=50_000, features=100_000 * factor), "report", "-o", "out.html"
        ),
    }


def measure_estimators(name, factor):
    X, y = make_dense(10_000 * factor)
    seconds = [time_call(lambda model: model.fit(X, y).predict(X), estimator)[0] for estimator in ESTIMATORS[name]]
    return dict(zip(("seconds", "sklearn_seconds"), seconds, strict=True))


def run(arguments):
    jobs = list_jobs() | {name: partial(measure_estimators, name) for name in ESTIMATORS}
    for name, measure_job in jobs.items():
        if any(word in name for word in arguments.words):
            measure_job(1)  # compiles the kernels
            small, large = measure_job(1), measure_job(10)
            row = {"job": name}
            for key in small:
                row |= {key: small[key], f"{key}_10x": large[key]}
            yield row
