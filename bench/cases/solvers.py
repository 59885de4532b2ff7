"""Each solver's error against time and against collectives, on text sorted by label."""

import numpy as np

from bench.datasets import make_text, save_dataset
from bench.options import add_name_selection, add_shared_options
from bench.plots import create_figure
from bench.timing import CORE_COUNT, run_train
from mpilin.registry import SOLVERS

# These need another model or streamed data.
EXCLUDED_SOLVERS = ("multipliers", "interior-point", "row-newton", "screening", "lar", "lars", "stagewise")
MIN_ERROR = 1e-8
TARGET_ERROR = 1e-3


def add_arguments(parser):
    add_name_selection(parser, [name for name in SOLVERS if name not in EXCLUDED_SOLVERS])
    parser.add_argument("--rows", type=int, default=30_000)
    parser.add_argument("--ranks", type=int, default=max(2, CORE_COUNT))
    parser.add_argument("--max-iter", type=int, default=60)
    add_shared_options(parser, "--plot")


def extract_curves(summary, optimum):
    """Return the seconds, collective count and relative error after each iteration."""
    history = summary["history"]
    seconds, collectives, objectives = (
        np.array([row[key] for row in history]) for key in ("seconds", "collectives", "objective")
    )
    collectives -= collectives[-1] - summary["collectives"]  # approximately those of reading
    return seconds, np.maximum(collectives, 1), np.maximum(objectives / optimum - 1, MIN_ERROR)


def plot_curves(curves, title, path):
    with create_figure(path, (11, 4.5), dpi=100) as figure:
        time_axes, collective_axes = figure.subplots(1, 2, sharey=True)
        for index, (name, (seconds, collectives, errors)) in enumerate(curves.items()):
            style = {"color": f"C{index % 10}", "linestyle": "--" if index >= 10 else "-", "marker": "."}
            time_axes.loglog(seconds, errors, label=name, **style)
            collective_axes.loglog(collectives, errors, **style)
        time_axes.set(xlabel="seconds", ylabel="(F - F*) / F*")
        collective_axes.set(xlabel="collectives")
        for axes in (time_axes, collective_axes):
            axes.tick_params(axis="x", which="minor", labelrotation=45, labelsize="x-small")
        figure.legend(loc="outside right")
        figure.suptitle(title)


def run(arguments):
    X, y = make_text(np.random.default_rng(0), arguments.rows, arguments.rows)
    order = np.argsort(y, kind="stable")
    job = [save_dataset("text.h5", X[order], y[order]), "--l2", 1]
    optimum = run_train(*job, "--tol", 1e-10)["objective"]
    curves = {}
    for name in arguments.names:
        summary = run_train(
            *job, "--tol", 1e-6, "--max-iter", arguments.max_iter, "--solver", name, ranks=arguments.ranks
        )
        seconds, collectives, errors = curves[name] = extract_curves(summary, optimum)
        costs = {"iterations": np.arange(len(errors)) + 1, "seconds": seconds, "collectives": collectives}
        yield {"solver": name, "last_error": errors[-1]} | {
            f"{key}_to_{TARGET_ERROR:g}": min(cost[errors <= TARGET_ERROR], default=None) for key, cost in costs.items()
        }
    if arguments.plot:
        title = f"Logistic regression, l2 = 1, on {len(y):,} rows of text sorted by label; {arguments.ranks} ranks"
        plot_curves(curves, title, arguments.plot)
