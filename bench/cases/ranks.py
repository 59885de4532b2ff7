"""Predicted speed-up over one core, from simulated runs on more ranks and threads.

Each problem runs with `auto` at --tol 1e-4. Workers may exceed the cores, though 64 ranks then take minutes. The time
is that of `mpilin.parallel.costs.predict_seconds`, which ignores memory bandwidth and congestion.
"""

from bench.datasets import cache_dataset
from bench.options import add_name_selection, add_shared_options
from bench.plots import create_figure
from bench.problems import PROBLEMS, BenchmarkProblem
from bench.timing import average_ratios, run_train
from mpilin.parallel.costs import predict_seconds

SHORT_RUN_SECONDS = 15  # a run with a shorter wall time is repeated, and the better one counts
DEFAULT_PROBLEMS = {
    "l2-large-text": BenchmarkProblem("large_text", "logistic", l2=1 / 16),
    "l2-large-clicks": BenchmarkProblem("large_clicks", "logistic", l2=10),
    "l1-large-text": BenchmarkProblem("large_text", "logistic", l1=1),
    "l1-large-clicks": BenchmarkProblem("large_clicks", "logistic", l1=4),
    "hinge-large-text": BenchmarkProblem("large_text", "hinge-svm", l2=1),
    "softmax-300": BenchmarkProblem("embeddings", "logistic", l2=10),
}
ALL_PROBLEMS = {
    **DEFAULT_PROBLEMS,
    "l2-large-dense": BenchmarkProblem("large_dense", "logistic", l2=1),
    "large-ordinal": BenchmarkProblem("large_ordinal", "ordinal"),
    "lars-large": BenchmarkProblem("large_tall", "lars"),
    "path-text": BenchmarkProblem("text", "logistic", path_ratio=0.003),
    **PROBLEMS,
}


def add_arguments(parser):
    add_name_selection(parser, ALL_PROBLEMS, DEFAULT_PROBLEMS)
    parser.add_argument("--workers", default="4,16,64,1x16,4x4", help="RANKS or RANKSxTHREADS (default: %(default)s)")
    add_shared_options(parser, "--seed", "--plot")


def predict_time(problem, workers, seed):
    ranks, _, threads = workers.partition("x")
    job = [cache_dataset(problem.dataset, seed), *problem.build_arguments(), *problem.tolerance_arguments]
    job += ["--threads", threads or 1]
    runs = [run_train(*job, ranks=int(ranks))]
    if runs[0]["seconds"]["total"] < SHORT_RUN_SECONDS:
        runs.append(run_train(*job, ranks=int(ranks)))
    return min(map(predict_seconds, runs))


def plot_speedups(rows, rank_counts, path):
    with create_figure(path, (7, 4.5)) as figure:
        axes = figure.subplots()
        for row in rows:
            speedups = [row[f"speedup_{count}"] for count in rank_counts]
            axes.plot([1, *rank_counts], [1, *speedups], marker="o", label=row["problem"])
        axes.plot([1, 64], [1, 64], color="grey", linestyle=":", label="linear speed-up")
        axes.set(xscale="log", yscale="log", xlabel="single-threaded ranks", ylabel="predicted speed-up over one core")
        ticks = [1, 2, 4, 8, 16, 32, 64]
        axes.set_xticks(ticks, map(str, ticks))
        axes.set_yticks(ticks, map(str, ticks))
        axes.minorticks_off()
        axes.grid(alpha=0.3)
        axes.legend(frameon=False)


def run(arguments):
    columns = {f"speedup_{workers}": workers for workers in arguments.workers.split(",")}
    rows = []
    for name in arguments.names:
        serial_seconds = predict_time(ALL_PROBLEMS[name], "1", arguments.seed)
        row = {"problem": name, "one_core_seconds": serial_seconds}
        for key, workers in columns.items():
            row[key] = serial_seconds / predict_time(ALL_PROBLEMS[name], workers, arguments.seed)
        rows.append(row)
        yield row
    yield average_ratios(rows, *columns)
    if arguments.plot:
        plot_speedups(rows, sorted(int(workers) for workers in columns.values() if workers.isdigit()), arguments.plot)
