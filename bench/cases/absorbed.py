"""Absorbed worker, firm and year effects with clustered errors, against pyfixest.

Both tools are timed from data in memory to standard errors. mpilin's time is the better of one rank and one rank per
core. `max_difference` compares their estimates and errors, in units of the smallest standard error.
"""

from time import process_time

import h5py
import numpy as np

from bench import timing
from bench.datasets import save_dataset
from bench.environments import call_in_subprocess, install_environment
from bench.options import add_shared_options

YEAR_COUNT = 10
FEATURE_COUNT = 5
MOVE_PROBABILITY = 0.02  # per worker and year
FACTORS = ("worker", "firm", "year")


def add_arguments(parser):
    add_shared_options(parser, "--scale", "--seed", "--ranks", "--peer-python")
    parser.add_argument("--nearby", action="store_true", help="move only to the next 5 firms, which makes long chains")
    parser.add_argument("--poisson", action="store_true", help="fit Poisson regression instead of least squares")


def write_panel(arguments):
    rng = np.random.default_rng(arguments.seed)
    worker_count = round(300_000 * arguments.scale)
    firm_count = round(20_000 * arguments.scale)
    jumps = rng.integers(1, 6 if arguments.nearby else firm_count, (worker_count, YEAR_COUNT))
    jumps *= rng.random(jumps.shape) < MOVE_PROBABILITY
    firm = ((rng.integers(firm_count, size=(worker_count, 1)) + jumps.cumsum(axis=1)) % firm_count).ravel()
    worker, year = np.divmod(np.arange(worker_count * YEAR_COUNT), YEAR_COUNT)
    effect = rng.normal(size=worker_count)[worker] + rng.normal(size=firm_count)[firm] + year / YEAR_COUNT
    X = rng.normal(size=(len(firm), FEATURE_COUNT)) + effect[:, None] / 2
    margins = X @ np.linspace(-1, 1, FEATURE_COUNT) + effect
    y = rng.poisson(np.exp(margins / 4)) if arguments.poisson else margins + rng.normal(size=len(firm))
    return save_dataset("panel.h5", X, y, worker=worker, firm=firm, year=year)


def measure_pyfixest(path, is_poisson):
    """Run in pyfixest's environment. Return the wall time, the CPU time, and the estimates with their errors."""
    import pandas as pd
    import pyfixest

    with h5py.File(path) as file:
        table = pd.DataFrame(file["X"][:]).add_prefix("x").assign(**{key: file[key][:] for key in ("y", *FACTORS)})
    table["cluster"] = table["firm"]  # under the same name, pyfixest sometimes treats another factor as nested too
    formula = f"y ~ {' + '.join(table.columns[:FEATURE_COUNT])} | {' + '.join(FACTORS)}"
    options = {"vcov": {"CRV1": "cluster"}, "demeaner": pyfixest.LsmrDemeaner(), "copy_data": False, "lean": True}
    fit = pyfixest.fepois if is_poisson else pyfixest.feols
    fit(formula, table[:2000], **options)  # warm-up
    cpu_start = process_time()
    seconds, model = timing.time_call(fit, formula, table, **options)
    return seconds, process_time() - cpu_start, [model.coef(), model.se()]


def run(arguments):
    path = write_panel(arguments)
    job = [path, "--model", "poisson" if arguments.poisson else "least-squares", "--absorb", ",".join(FACTORS)]
    job += ["--standard-errors", "--cluster", "firm"]
    serial, parallel = timing.simulate_scaling(*job, ranks=arguments.ranks)
    yield {
        "rows": serial["rows"],
        "peak_mb": serial["peak_memory"][0] / 1e6,
        **timing.predict_speedup(serial, parallel),
    }
    seconds = timing.measure_best_solve(*job)
    python = arguments.peer_python or install_environment("pyfixest")
    peer_seconds, cpu_seconds, expected = call_in_subprocess(python, measure_pyfixest, path, arguments.poisson)
    with h5py.File("model.h5") as file:
        actual = np.array([file["inference/estimate"], file["inference/error"]])
    yield {
        **timing.compare_times(seconds, "pyfixest", peer_seconds),
        "peer_cpu_seconds": cpu_seconds,
        "max_difference": np.abs(actual - expected).max() / actual[1].min(),
    }
