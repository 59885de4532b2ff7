"""Cross-validation, many targets and large logistic fits against their peers.

mpilin runs at --tol 1e-4 on one rank or one rank per core, whichever is faster; its time is `seconds.solve`. Each peer
runs at its defaults (oneDAL at a tolerance of 1e-5), with the data in memory in its preferred format. The time of a
single-threaded peer is divided by the core count. --scale applies to the targets or classes if there are many, and
otherwise to the rows. --ranks 0 skips the simulated run.
"""

import warnings

import numpy as np

from bench import datasets, roofline, timing
from bench.environments import call_in_subprocess, install_environment
from bench.options import add_name_selection, add_shared_options
from bench.timing import ACCURACY, CORE_COUNT, time_call

RIDGE_PENALTIES = np.logspace(0, 5, 11)
L2 = 10
GLMNET_PROGRAM = """
suppressMessages(library(glmnet))
read <- function(name, type) readBin(name, type, file.size(name))
y <- read("y", "double")
X <- Matrix::sparseMatrix(i = read("i", "integer"), p = read("p", "integer"), x = read("x", "double"), index1 = FALSE,
                          dims = c(length(y), length(read("p", "integer")) - 1))
cat(system.time(cv.glmnet(X, y, family = "binomial", nfolds = 5, nlambda = 100, lambda.min.ratio = 0.01,
                          standardize = FALSE))[["elapsed"]])
"""


def sample_reviews(rng, row_count):
    X, y = datasets.read_public_matrix("imdb_train")
    row_indices = np.sort(rng.permutation(len(y))[:row_count])
    return X[row_indices], y[row_indices]


def make_tall(rng, row_count):
    return datasets.make_regression(rng, row_count, 500, 100)


def make_voxels(rng, target_count):
    X = datasets.draw_correlated(rng, 6_000, 1_000)
    coef = rng.standard_normal((1_000, target_count), np.float32)
    Y = X @ (coef * rng.uniform(0.001, 0.05, target_count).astype(np.float32))
    return X, Y + rng.standard_normal(Y.shape, np.float32)


def make_topics(rng, label_count):
    """Text with labels whose frequencies range from 0.002 to 0.2."""
    X = datasets.make_text(rng, 40_000, 50_000)[0]
    labels = []
    for frequency in np.geomspace(0.002, 0.2, label_count):
        margins = X @ datasets.draw_sparse_coef(rng, 50_000, 0.1)
        margins += rng.logistic(size=len(margins)) * margins.std() / 4
        labels.append(margins > np.quantile(margins, 1 - frequency))
    return X, np.column_stack(labels).astype(np.float32)


def time_lasso_cv(X, y):
    from sklearn.linear_model import LassoCV

    return time_call(LassoCV(eps=1e-3, cv=10).fit, np.asfortranarray(X), y)[0]


def time_glmnet(X, y):
    X = X.tocsc()
    for name, values in {"i": X.indices, "p": X.indptr, "x": X.data, "y": y}.items():
        values.astype(np.int32 if name in "ip" else np.float64).tofile(name)
    return float(timing.run_process("Rscript", "-", input=GLMNET_PROGRAM)) / CORE_COUNT


def time_ridge_cv(X, Y):
    from sklearn.linear_model import RidgeCV

    return time_call(RidgeCV(RIDGE_PENALTIES, alpha_per_target=True).fit, X, Y)[0]


def time_liblinear(X, Y):
    from liblinear.liblinearutil import parameter, problem, train

    data = problem(np.ones(len(Y)), X.astype(np.float64))
    seconds = 0.0
    for y in Y.T:
        np.ctypeslib.as_array(data.y, (len(y),))[:] = 2 * y - 1
        seconds += time_call(train, data, parameter("-q -s 1 -c 1 -B 1"))[0]
    return seconds / CORE_COUNT


def time_onedal(X, y):
    from sklearnex.linear_model import LogisticRegression

    return time_call(LogisticRegression(C=1 / L2, tol=1e-5, max_iter=10_000).fit, X, y)[0]


_RIDGE_OPTIONS = f"--model least-squares --cv 5 --path-over l2 --penalties {','.join(map(str, RIDGE_PENALTIES))}"
STUDIES = {  # data generator, its size argument at --scale 1, mpilin's options, and the peer
    "lasso-cv": (make_tall, 200_000, "--model least-squares --cv 10 --path 100 --path-ratio 1e-3", time_lasso_cv),
    "logistic-cv": (sample_reviews, 25_000, "--cv 5 --path 100 --path-ratio 0.01", time_glmnet),
    "ridge-targets": (make_voxels, 10_000, _RIDGE_OPTIONS, time_ridge_cv),
    "svm-labels": (make_topics, 200, "--model svm -C 1", time_liblinear),
    "softmax": (datasets.make_embeddings, 300, f"--l2 {L2}", time_onedal),
    "dense-logistic": (datasets.make_dense_logistic, 1_000_000, f"--l2 {L2}", time_onedal),
}


def add_arguments(parser):
    add_name_selection(parser, STUDIES)
    add_shared_options(parser, "--scale", "--seed", "--ranks", "--peer-python")
    parser.add_argument("--growth", action="store_true", help="time ten times the targets or folds, without peers")


def prepare_job(name, seed, scale):
    """Write the study's data to data.h5, and return the arguments of `mpilin train`."""
    make_data, size, options, _ = STUDIES[name]
    path = datasets.save_dataset("data.h5", *make_data(np.random.default_rng(seed), int(size * scale)))
    return [path, *options.split(), "--no-standardize", "--tol", ACCURACY]


def time_peer(name):
    with warnings.catch_warnings(action="ignore"):
        return STUDIES[name][-1](*datasets.load_dataset("data.h5"))


def compare_with_peer(name, arguments):
    job = prepare_job(name, arguments.seed, arguments.scale)
    scaling = timing.predict_speedup(*timing.simulate_scaling(*job, ranks=arguments.ranks)) if arguments.ranks else {}
    seconds = timing.measure_best_solve(*job)
    peer = STUDIES[name][-1].__name__.removeprefix("time_")
    if peer == "onedal":
        peer_seconds = call_in_subprocess(arguments.peer_python or install_environment("main"), time_peer, name)
    else:
        peer_seconds = time_peer(name)
    return {"study": name, **timing.compare_times(seconds, peer, peer_seconds), **scaling}


def measure_growth(name, arguments):
    from mpilin.options.declare import override_options  # the peer environments import this module, and lack mpilin

    varies_folds = name.endswith("-cv")
    if varies_folds:
        job = prepare_job(name, arguments.seed, arguments.scale)
        jobs = [override_options(list(map(str, job)), ["--cv", fold_count]) for fold_count in ("3", "30")]
        summaries = [timing.run_train(*variant) for variant in jobs]
    else:
        scales = 0.1 * arguments.scale, arguments.scale
        summaries = [timing.run_train(*prepare_job(name, arguments.seed, scale)) for scale in scales]
    small, large = map(timing.get_solve_seconds, summaries)
    dimension = "folds" if varies_folds else "targets"
    return {"study": name, "dimension": dimension, "seconds": small, "seconds_10x": large, "growth": large / small}


def run(arguments):
    if arguments.growth:
        yield from (measure_growth(name, arguments) for name in arguments.names if name != "dense-logistic")
        return
    yield roofline.measure_machine()
    rows = []
    for name in arguments.names:
        rows.append(compare_with_peer(name, arguments))
        yield rows[-1]
    yield timing.average_ratios(rows, "ratio")
