"""Least angle regression: memory per rank by rank count, and one lasso by `lars`, `shotgun` and `sgd`."""

import numpy as np
import scipy.sparse

from bench.datasets import cache_dataset, save_dataset
from bench.options import add_shared_options, to_absolute_path
from bench.plots import create_figure
from bench.timing import get_solve_seconds, run_train

RANK_COUNTS = {"local": (2, 6), "distributed": (2, 4, 6)}  # by --lar-system
SOLVERS = ("lars", "shotgun", "sgd")
L1_RATIO = 0.1  # of the smallest penalty that gives w = 0


def add_arguments(parser):
    parser.add_argument("--active", type=int, default=1500, help="active features of the memory measurement")
    parser.add_argument("--ranks", type=int, default=2, help="rank count of the solver comparison")
    parser.add_argument("--tall", type=to_absolute_path, metavar="FILE", help="data to replace 200,000 x 500")
    parser.add_argument("--fat", type=to_absolute_path, metavar="FILE", help="data to replace 1,000 x 50,000")
    add_shared_options(parser, "--plot")


def measure_memory(active_count):
    """Yield peak memory above that of a one-step fit, on square data so sparse that the linear system dominates."""
    rng = np.random.default_rng(0)
    size = 2 * active_count
    path = save_dataset("square.h5", scipy.sparse.random(size, size, 20 / size, "csr", rng=rng), rng.normal(size=size))

    def measure_peaks(system, rank_count, step_count):
        job = [path, "--model", "least-squares", "--solver", "lar", "--split", "columns", "--lar-system", system]
        return np.array(run_train(*job, "--max-iter", step_count, ranks=rank_count)["peak_memory"]) / 1e6

    for system, rank_counts in RANK_COUNTS.items():
        measure_peaks(system, 2, 1)  # compiles the kernels, which takes memory too
        root_baseline, other_baseline = measure_peaks(system, 2, 1)
        for rank_count in rank_counts:
            root_peak, *other_peaks = measure_peaks(system, rank_count, active_count)
            row = {"system": system, "ranks": rank_count}
            yield row | {"rank_0_mb": root_peak - root_baseline, "other_ranks_mb": max(other_peaks) - other_baseline}


def compare_solvers(arguments):
    for name in ("tall", "fat"):
        job = [getattr(arguments, name) or cache_dataset(name), "--model", "least-squares"]
        l1 = L1_RATIO * run_train(*job, "--solver", "lars", "--max-iter", 0, ranks=arguments.ranks)["l1"]
        runs = {solver: run_train(*job, "--solver", solver, "--l1", l1, ranks=arguments.ranks) for solver in SOLVERS}
        for solver, summary in runs.items():
            yield {
                "data": name,
                "solver": solver,
                "seconds": get_solve_seconds(summary),
                "sent_mb": summary["bytes"] / 1e6,
                "layout_mb": summary["layout_bytes"] / 1e6 if solver == "lars" else None,
                "nonzeros": summary["nonzeros"],
                "error": summary["objective"] / runs["lars"]["objective"] - 1,
            }


def plot_results(memory_rows, solver_rows, active_count, path):
    with create_figure(path, (13, 3.6)) as figure:
        memory_axes, *solver_axes = figure.subplots(1, 4, width_ratios=[1.5, 1, 1, 1])
        for (system, rank_counts), color in zip(RANK_COUNTS.items(), ("C3", "C4"), strict=True):
            for key, style, label in [("other_ranks_mb", "o-", system), ("rank_0_mb", "o:", f"{system}, rank 0")]:
                peaks = [row[key] for row in memory_rows if row["system"] == system]
                memory_axes.plot(rank_counts, peaks, style, color=color, label=label)
        memory_axes.set(title=f"Memory for {active_count:,} active features", xlabel="ranks", ylabel="MB per rank")
        memory_axes.set(xticks=RANK_COUNTS["distributed"], ylim=(0, 1.4 * memory_axes.get_ylim()[1]))
        memory_axes.legend(fontsize="small", ncols=2, loc="upper right")
        titles = {"seconds": "Seconds", "sent_mb": "MB sent", "nonzeros": "Non-zeros"}
        for axes, (key, title) in zip(solver_axes, titles.items(), strict=True):
            for index, solver in enumerate(SOLVERS):
                heights = [row[key] for row in solver_rows if row["solver"] == solver]
                bars = axes.bar(np.arange(2) + (index - 1) / 4, heights, 0.24, label=solver)
                axes.bar_label(bars, fmt=lambda x: f"{x:.2g}" if x < 10 else f"{x:.0f}", fontsize="x-small")
            axes.set(title=title, xticks=[0, 1], xticklabels=["tall", "fat"])
        figure.legend(*solver_axes[0].get_legend_handles_labels(), loc="outside right upper")


def run(arguments):
    yield from (memory_rows := list(measure_memory(arguments.active)))
    yield from (solver_rows := list(compare_solvers(arguments)))
    if arguments.plot:
        plot_results(memory_rows, solver_rows, arguments.active, arguments.plot)
