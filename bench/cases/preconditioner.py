"""Error against conjugate-gradient iterations, with and without the diagonal preconditioner.

This repeats the study of Chin et al., "A Note on Diagonal Preconditioner in Large-scale Logistic Regression", at C = 16
with a penalised intercept.
"""

from functools import partial
from itertools import product

import numpy as np

from bench.datasets import cache_dataset
from bench.options import add_name_selection, add_shared_options
from bench.plots import create_figure
from bench.timing import run_train

STOPPING_RULES = {"liblinear": "LIBLINEAR's rule", "gradient": "max |gradient| <= 0.001"}
SOLVER_COLORS = {"newton": "C0", "trust-region": "C1"}
PRECONDITIONER_STYLES = {"diagonal": "-", "none": "--"}
MAX_ITERATIONS = 12
MIN_ERROR = 1e-15


def add_arguments(parser):
    add_name_selection(parser, ("imdb", "text", "shirts"))
    add_shared_options(parser, "--plot")


def measure_curves(name):
    """Return the error at each stopping rule, and (CG iterations, errors) for each solver and preconditioner."""
    train = partial(run_train, cache_dataset(name), "-C", 16, "--intercept", "penalized")
    optimum = train("--solver", "newton", "--tol", 1e-13)["objective"]
    rule_errors = {rule: max(train("--stop", rule)["objective"] / optimum - 1, MIN_ERROR) for rule in STOPPING_RULES}
    curves = {}
    for solver, preconditioner in product(SOLVER_COLORS, PRECONDITIONER_STYLES):
        options = ["--solver", solver, "--preconditioner", preconditioner, "--tol", 1e-8, "--max-iter", MAX_ITERATIONS]
        history = train(*options)["history"]
        errors = np.maximum([row["objective"] / optimum - 1 for row in history], MIN_ERROR)
        curves[solver, preconditioner] = np.cumsum([row["cg"] for row in history]), errors
    return rule_errors, curves


def plot_curves(results, path):
    with create_figure(path, (11, 4), dpi=100) as figure:
        panels = figure.subplots(1, len(results), sharey=True, squeeze=False)[0]
        for axes, (name, (rule_errors, curves)) in zip(panels, results.items(), strict=True):
            for rule, error in rule_errors.items():
                axes.axhline(error, color="grey", linestyle=":")
                position = {"xy": (1, error), "xycoords": ("axes fraction", "data"), "ha": "right", "va": "bottom"}
                axes.annotate(STOPPING_RULES[rule], **position, fontsize=8)
            for (solver, preconditioner), curve in curves.items():
                style = PRECONDITIONER_STYLES[preconditioner]
                axes.semilogy(*curve, style, color=SOLVER_COLORS[solver], label=f"{solver}, {preconditioner}")
            axes.set(title=name, xlabel="CG iterations")
        panels[0].set_ylabel("(F - F*) / F*")
        figure.legend(*panels[0].get_legend_handles_labels(), loc="outside upper center", ncols=4, frameon=False)


def run(arguments):
    results = {}
    for name in arguments.names:
        rule_errors, curves = results[name] = measure_curves(name)
        targets = {"cg_to_liblinear_stop": rule_errors["liblinear"], "cg_to_1e-4": 1e-4, "cg_to_1e-8": 1e-8}
        for (solver, preconditioner), (cg_counts, errors) in curves.items():
            row = {"data": name, "solver": solver, "preconditioner": preconditioner, "cg_total": cg_counts[-1]}
            yield row | {key: min(cg_counts[errors <= target], default=None) for key, target in targets.items()}
    if arguments.plot:
        plot_curves(results, arguments.plot)
