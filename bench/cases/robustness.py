"""Convergence of `auto` on seeded problems with realistic columns.

tests/support/realistic_problems.py generates the problems and verifies each summary in long double. A run is listed if
it is unsolved or its summary is incorrect, or if --seeds names it.
"""

import shlex
from collections import Counter
from contextlib import ExitStack, closing
from pathlib import Path

from bench.timing import read_summary
from mpilin import exit_status
from tests.support.harness import WorkerPool, read_datasets
from tests.support.realistic_problems import find_summary_error, make_problem

MAX_ITERATIONS = 200  # a run that needs more counts as unsolved, except for LARS


def add_arguments(parser):
    parser.add_argument("first", type=int, nargs="?", default=0, help="first seed")
    parser.add_argument("count", type=int, nargs="?", default=600, help="number of seeds")
    parser.add_argument("--seeds", type=int, nargs="*", help="run only these seeds")
    parser.add_argument("--ranks", default="1,3", help="rank counts (default: %(default)s)")
    parser.add_argument("--train-options", default="", help="for `mpilin train`, as in --train-options='--tol 1e-4'")


def solve_problem(pools, problem, train_options):
    """Yield the result on each rank count of `pools`."""
    command = ["train", *problem.write_train_input(Path.cwd()), *train_options]
    fits = []
    for pool in pools:
        result = pool.run(Path.cwd(), [*command, "-o", "model.h5", "--json", "summary.json", "--quiet"])
        assert result.status in (exit_status.SUCCESS, exit_status.NOT_CONVERGED), result.err
        fits.append((read_summary(), read_datasets("model.h5")))
    min_objective = min(summary["objective"] for summary, _ in fits)  # each is verified against its model below
    for summary, model in fits:
        is_within_limit = summary["iterations"] <= MAX_ITERATIONS or problem.model == "lars"
        yield {
            "problem": str(problem),
            **{key: summary[key] for key in ("ranks", "solvers", "status", "iterations", "gap")},
            "cpu_seconds": summary["seconds"]["critical_path"],
            "solved": summary["status"] == "converged" and is_within_limit,
            "summary_error": find_summary_error(problem, summary, model, min_objective),
        }


def run(arguments):
    totals = {int(rank_count): Counter() for rank_count in arguments.ranks.split(",")}
    with ExitStack() as stack:
        pools = [stack.enter_context(closing(WorkerPool(rank_count))) for rank_count in totals]
        for seed in arguments.seeds or range(arguments.first, arguments.first + arguments.count):
            for row in solve_problem(pools, make_problem(seed), shlex.split(arguments.train_options)):
                totals[row["ranks"]].update(
                    problems=1,
                    solved=int(row["solved"]),
                    fallbacks=int(len(row["solvers"]) > 1),
                    incorrect=int(bool(row["summary_error"])),
                    cpu_seconds=row["cpu_seconds"],
                )
                if row["summary_error"] or not row["solved"] or arguments.seeds:
                    yield {"seed": seed, **row}
    for rank_count, counts in totals.items():
        yield {"ranks": rank_count, **counts}
