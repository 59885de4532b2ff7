"""`mpilin train FILE --cv 5` against `cv.glmnet(nfolds = 5)`, as whole commands with default options.

mpilin uses every core, and glmnet one. Both times include start-up and reading. R reads the CSV file with `read.csv`,
and other data as raw binary arrays, which is faster than any format that its users would have. glmnet is given
mpilin's folds, so that the held-out losses are comparable. glmnet limits a probability to 1e-5 and mpilin to 1e-15,
which matters on spam.csv. Cox losses are on different scales, and are not compared.
"""

import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import scipy.sparse

from bench import datasets, timing
from bench.options import add_name_selection, add_shared_options
from mpilin.fit.selection.folds import assign_folds
from mpilin.options.training import Options
from mpilin.parallel.communicator import Communicator

GLMNET_PROGRAM = """
suppressMessages(library(glmnet))
family <- commandArgs(TRUE)[1]
read <- function(name, type) readBin(name, type, file.size(name) / if (type == "double") 8 else 4)
if (file.exists("data.csv")) {
  table <- read.csv("data.csv")
  y <- table$spam
  X <- as.matrix(table[, !names(table) %in% c("spam", "test")])
} else {
  y <- read("y", "double")
  X <- if (!file.exists("p")) matrix(read("x", "double"), length(y)) else
    Matrix::sparseMatrix(i = read("i", "integer"), p = read("p", "integer"), x = read("x", "double"), index1 = FALSE,
                         dims = c(length(y), length(read("p", "integer")) - 1))
}
if (family == "cox") y <- cbind(time = y, status = read("event", "double"))
cat(min(cv.glmnet(X, y, family = family, foldid = read("folds", "integer") + 1)$cvm) / 2)
"""
GLMNET_FAMILIES = {"logistic": "binomial", "softmax": "multinomial", "least-squares": "gaussian"}
PUBLIC_FILES = {"a9a": "logistic", "w8a": "logistic", "dna.scale": "softmax"}
SYNTHETIC_CASES = {
    "logistic": ("logistic", 200_000, 50),
    "poisson": ("poisson", 200_000, 50),
    "softmax": ("softmax", 20_000, 50),
    "cox": ("cox", 30_000, 50),
}
CASE_NAMES = (*PUBLIC_FILES, "spam.csv", *SYNTHETIC_CASES)
CLASS_COUNT = 5
CLASSIFIERS = ("logistic", "softmax", "ordinal")


def draw_labels(rng, X, model):
    """Return `y`, and `event` for Cox, from margins of standard deviation 1.5 that depend on half the columns."""
    output_count = CLASS_COUNT if model == "softmax" else 1
    shape = (X.shape[1], output_count)
    margins = X @ (rng.normal(size=shape) * (rng.random(shape) < min(0.5, 30 / X.shape[1])))
    margins = 1.5 * (margins - margins.mean(axis=0)) / margins.std(axis=0)
    z = margins[:, 0]
    if model == "cox":
        event_time = rng.exponential(np.exp(-z))
        censoring_time = rng.exponential(2, len(z))
        return {"y": np.minimum(event_time, censoring_time), "event": 1.0 * (event_time <= censoring_time)}
    draw_functions = {
        "softmax": lambda: (margins + rng.gumbel(size=margins.shape)).argmax(axis=1),
        "ordinal": lambda: np.digitize(z + rng.logistic(size=len(z)), [-2, -0.5, 0.5, 2]),
        "poisson": lambda: rng.poisson(np.exp(z / 3)),
        "negative-binomial": lambda: rng.poisson(np.exp(z / 3) * rng.gamma(2, 0.5, len(z))),
        "gamma": lambda: rng.gamma(2, np.exp(z / 3) / 2),
        "tweedie": lambda: rng.gamma(rng.poisson(np.exp(z / 6)), np.exp(z / 6)),
        "least-squares": lambda: z + rng.normal(size=len(z)),
        "huber": lambda: z + rng.standard_t(3, len(z)),
    }
    return {"y": 1.0 * draw_functions.get(model, lambda: z > rng.logistic(size=len(z)))()}


def write_folds(model, y):
    """Write the fold of each row that `--cv 5` draws with the default seed."""
    classes, codes = np.unique(y, return_inverse=True)
    labels = SimpleNamespace(values=codes, weight=np.ones(len(y)), classes=classes if model in CLASSIFIERS else None)
    assign_folds(Communicator(), None, labels, 5, Options().seed).astype(np.int32).tofile("folds")


def write_for_r(model, X, labels):
    write_folds(model, labels["y"])
    for name, values in labels.items():
        np.asarray(values, float).tofile(name)
    if scipy.sparse.issparse(X):
        X = scipy.sparse.csc_matrix(X, dtype=float)
        X.indices.astype(np.int32).tofile("i")
        X.indptr.astype(np.int32).tofile("p")
    (X.data if scipy.sparse.issparse(X) else np.asarray(X, float).T).tofile("x")


def list_model_arguments(model):
    return ["--model", "logistic" if model == "softmax" else model, *(["--event", "event"] if model == "cox" else [])]


def prepare_case(name, rng, scale):
    """Write the inputs of both programs, and return the model and mpilin's data arguments."""
    for file_name in ("data.csv", "p"):
        Path(file_name).unlink(missing_ok=True)
    if name == "spam.csv":
        shutil.copy(datasets.PUBLIC_DIRECTORY / "tables" / name, "data.csv")
        write_folds("logistic", pd.read_csv("data.csv")["spam"])
        return "logistic", ["data.csv", "--y", "spam", "--drop", "test"]
    if name in PUBLIC_FILES:
        from sklearn.datasets import load_svmlight_file

        path = datasets.PUBLIC_DIRECTORY / "libsvm" / name
        X, y = load_svmlight_file(str(path))
        write_for_r(PUBLIC_FILES[name], X, {"y": y})
        return PUBLIC_FILES[name], [path]
    model, row_count, column_count = SYNTHETIC_CASES[name]
    X = datasets.draw_correlated(rng, int(row_count * scale), column_count).astype(float)
    labels = draw_labels(rng, X, model)
    write_for_r(model, X, labels)
    return model, [datasets.save_dataset("data.h5", X, **labels)]


def time_mpilin(*arguments):
    """Return the wall time and the summary of the faster of two runs; the first may compile kernels."""
    runs = [timing.time_call(timing.run_train, *arguments, "--cv", 5) for _ in range(2)]
    return min(runs, key=lambda run: run[0])


def time_glmnet(model):
    """Return the wall time of `cv.glmnet` on the files of `write_for_r`, and half its smallest mean deviance."""
    Path("peer.R").write_text(GLMNET_PROGRAM)
    seconds, output = timing.time_call(timing.run_process, "Rscript", "peer.R", GLMNET_FAMILIES.get(model, model))
    return seconds, None if model == "cox" else float(output)


def get_held_out_loss(summary):
    return summary["metrics"].get("log_loss") or summary["metrics"]["loss"]


def add_arguments(parser):
    add_name_selection(parser, CASE_NAMES)
    add_shared_options(parser, "--scale", "--seed")


def run(arguments):
    rows = []
    for name in arguments.names:
        model, data_arguments = prepare_case(name, np.random.default_rng(arguments.seed), arguments.scale)
        seconds, summary = time_mpilin(*data_arguments, *list_model_arguments(model))
        peer_seconds, peer_loss = time_glmnet(model)
        losses = {"loss": get_held_out_loss(summary), "peer_loss": peer_loss}
        rows.append({"data": name, **timing.compare_times(seconds, "glmnet", peer_seconds), **losses})
        yield rows[-1]
    yield timing.average_ratios(rows, "ratio")
