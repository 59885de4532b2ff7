"""`cd` with and without its curvature bound, against `bundle-cd` at its best bundle size.

The problem is L1 logistic regression on all cores. The case also measures the speed-up from sharing a column among
threads, by column length.
"""

import os

import numpy as np

from bench.datasets import cache_dataset
from bench.options import add_shared_options
from bench.plots import create_figure
from bench.timing import CORE_COUNT, run_train, time_call
from mpilin.linalg.storage.blocks import INDEX_DTYPE, make_sparse
from mpilin.parallel import threads
from mpilin.problem.loss import MarginLoss
from mpilin.problem.losses.logistic import Logistic
from mpilin.problem.penalties.elastic_net import ElasticNetEntryPenalty
from mpilin.solvers.coordinate.cd import sweep_sequentially
from mpilin.solvers.coordinate.update import COORDINATE_DTYPE, MIN_PARALLEL_ENTRIES, RowState
from mpilin.solvers.coordinate.working_set import CoordinateGroup

# The l1 penalty and the candidate bundle sizes of each data set.
SETTINGS = {"imdb": (0.25, (64, 1024, 16384)), "shirts": (4, (2, 8, 32)), "text": (1, (64, 1024, 16384))}
TRIAL_STEPS = 3  # iterations over which bundle sizes are compared
TARGET_ERROR = 1e-2


def add_arguments(parser):
    parser.add_argument("--sets", nargs="+", choices=SETTINGS, default=["imdb", "shirts"])
    parser.add_argument("--steps", type=int, default=20, help="iterations of each run")
    add_shared_options(parser, "--plot")


def time_sweep(column_length, is_shared, row_count=100_000, entry_count=1 << 20):
    """Return the best time of three sweeps over random sparse columns of `column_length` entries."""
    rng = np.random.default_rng(0)
    columns = np.arange(entry_count // column_length)
    indices = np.concatenate([np.sort(rng.choice(row_count, column_length, replace=False)) for _ in columns])
    values = rng.standard_normal(len(indices), np.float32)
    block = make_sparse(np.arange(len(columns) + 1) * column_length, indices.astype(INDEX_DTYPE), values, row_count)
    loss = MarginLoss(Logistic(), rng.choice([-1.0, 1.0], row_count), np.ones(row_count))
    ridge = ElasticNetEntryPenalty(np.array([[0.0, 1.0]]))
    min_parallel_entries = 1 if is_shared else row_count + 1
    times = []
    for _ in range(3):
        coordinates = np.zeros(len(columns), COORDINATE_DTYPE)
        coordinates["column"] = columns
        coordinates["max_deviation"] = 5
        coordinates["centred_squares"] = column_length
        derivatives = loss.compute_derivatives(np.zeros(row_count))
        vectors = loss.y, loss.weight, np.zeros(row_count), derivatives.loss_derivative, derivatives.curvature
        state = RowState(loss.pointwise_loss, 1.0, 1.0, *vectors)
        group = CoordinateGroup(block, columns, coordinates, ridge, np.full(len(columns), column_length))
        times.append(time_call(sweep_sequentially, group, columns, state, min_parallel_entries=min_parallel_entries)[0])
    return min(times)


def extract_curve(summary):
    return np.array([(row["seconds"], row["objective"]) for row in summary["history"]]).T


def compare_methods(name, step_count, curves):
    """Yield a row per method, and store its times and errors in `curves`."""
    l1, bundle_sizes = SETTINGS[name]

    def run_method(method, max_iter):
        job = [cache_dataset(name), "--l1", l1, "--intercept", "none", "--max-iter", max_iter]
        return run_train(*job, "--solver", *method.split())

    methods = [f"bundle-cd --bundle-size {size}" for size in bundle_sizes]
    trials = {method: extract_curve(run_method(method, TRIAL_STEPS)) for method in methods}
    common_seconds = min(seconds[-1] for seconds, _ in trials.values())
    best_bundle = min(trials, key=lambda method: np.interp(common_seconds, *trials[method], left=np.inf))
    runs = {method: run_method(method, step_count) for method in ("cd", "cd --no-bound", best_bundle)}
    optimum = min(summary["objective"] for summary in [*runs.values(), run_method("auto", 100)])
    for method, summary in runs.items():
        seconds, objectives = extract_curve(summary)
        errors = objectives / optimum - 1
        curves[method] = seconds, errors
        yield {
            "data": name,
            "method": method,
            f"seconds_to_{TARGET_ERROR:g}": seconds[errors <= TARGET_ERROR].min(initial=np.inf),
            "seconds": seconds[-1],
            "last_error": errors[-1],
            "searches_skipped": summary["history"][-1]["spared"] if method == "cd" else None,
        }


def plot_curves(curves, path):
    with create_figure(path, (5 * len(curves), 4)) as figure:
        for name, axes in zip(curves, figure.subplots(1, len(curves), squeeze=False)[0], strict=True):
            for method, (seconds, errors) in curves[name].items():
                axes.semilogy(seconds, np.maximum(errors, 1e-9), marker=".", label=method)
            title = f"{name}, l1 = {SETTINGS[name][0]}, {CORE_COUNT} threads"
            axes.set(title=title, xlabel="seconds", ylabel="(F - F*) / F*")
            axes.legend()


def run(arguments):
    with threads.use_threads(CORE_COUNT, sorted(os.sched_getaffinity(0))):
        for length in 2 ** np.arange(6, 15):
            speedup = time_sweep(length, False) / time_sweep(length, True)
            yield {"column_entries": length, "sharing_speedup": speedup, "cd_shares": length >= MIN_PARALLEL_ENTRIES}
    curves = {name: {} for name in arguments.sets}
    for name in curves:
        yield from compare_methods(name, arguments.steps, curves[name])
    if arguments.plot:
        plot_curves(curves, arguments.plot)
