"""Cluster costs: checkpoints, the plan of `auto` on a slow link, and the accuracy of predicted times.

`auto` and `model` need root, iproute2 and the launcher tools/mpirun-on-hosts beside the public data directory. It runs
ranks in network namespaces that are joined by shaped links. --plot applies to `billion`.
"""

import json
import os
import shlex
import sys
from contextlib import redirect_stderr
from io import StringIO
from pathlib import Path
from unittest.mock import patch

from bench.datasets import PUBLIC_DIRECTORY, cache_dataset
from bench.options import add_name_selection, add_shared_options
from bench.timing import run_process
from mpilin.parallel.costs import NetworkLink
from mpilin.scaling.forecast import ScalingForecast
from mpilin.scaling.runs import choose_default_launcher, measure_run
from mpilin.scaling.study import ScalingStudy

HOSTS_LAUNCHER = PUBLIC_DIRECTORY.parent / "tools" / "mpirun-on-hosts"
L2_ARGUMENTS = ("--l2", 0.0625)
NEWTON_SPLIT = (*L2_ARGUMENTS, "--solver", "newton", "--split")
CHECKPOINT_RUN_SECONDS = 12

# Trains, then prints the duration of each checkpoint save except the final one.
SAVE_TIMING_PROGRAM = """
import time
from mpilin.cli import command, train
from mpilin.fit.run import Run
durations, save_checkpoint = [], Run._save_checkpoint
def time_save(*arguments, **options):
    start_time = time.perf_counter()
    result = save_checkpoint(*arguments, **options)
    durations.append(time.perf_counter() - start_time)
    return result
Run._save_checkpoint = time_save
command.run(train.main)
print(durations[:-1])
"""


def measure_best_run(*arguments, ranks, threads=1, link_rate=None, repeat_count=2):
    """Return the fastest run: on this host, or with `link_rate` on two network namespaces."""
    launcher = choose_default_launcher()
    if link_rate:  # HOSTS_LAUNCHER looks up mpirun in PATH, and needs the bundled MPICH's
        search_path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
        launcher = shlex.join(["env", f"PATH={search_path}", str(HOSTS_LAUNCHER), "2", link_rate]) + " -n {ranks}"
    runs = (measure_run(launcher, ranks, threads, list(map(str, arguments))) for _ in range(repeat_count))
    with redirect_stderr(StringIO() if link_rate else sys.stderr):  # HOSTS_LAUNCHER prints byte counts; failures raise
        return min(runs, key=lambda run: run.estimate_times()[0])


def measure_checkpoints(arguments):
    job = [cache_dataset("imdb"), "--path", 100, "--cv", 10, "--max-seconds", CHECKPOINT_RUN_SECONDS, "--quiet"]
    durations = json.loads(run_process(sys.executable, "-c", SAVE_TIMING_PROGRAM, *job, "--checkpoint", "state.h5"))
    yield {
        "saves": len(durations),
        "checkpoint_mb": Path("state.h5").stat().st_size / 1e6,
        "percent_of_run": 100 * sum(durations) / CHECKPOINT_RUN_SECONDS,
    }


def compare_plans(arguments):
    """IMDB on two hosts at 1 Gbit/s."""
    plans = {"auto": L2_ARGUMENTS, "rows": [*NEWTON_SPLIT, "rows"], "columns": [*NEWTON_SPLIT, "columns"]}
    for name, options in plans.items():
        best = measure_best_run(cache_dataset("imdb"), *options, ranks=2, link_rate="1gbit")
        yield {"plan": name, "solver": best.solver, "split": best.split, "seconds": best.seconds}


def check_cost_model(arguments):
    """Compare wall time with the critical path where each thread has a core, and with predictions for shaped links."""

    def build_row(name, seconds, predicted):
        return {"run": name, "seconds": seconds, "predicted_seconds": predicted, "error": predicted / seconds - 1}

    path = cache_dataset("documents")
    jobs = {"l2": [path, *NEWTON_SPLIT, "rows"], "l1": [path, "--l1", 1, "--tol", 1e-3]}
    for name, job in jobs.items():
        for ranks, threads in ((1, 1), (2, 1), (1, 2)):
            best = measure_best_run(*job, ranks=ranks, threads=threads)
            yield build_row(f"{name}, {ranks} ranks x {threads} threads", best.seconds, best.critical_path)
    local_run = measure_best_run(*jobs["l2"], ranks=2, repeat_count=1)
    for link_rate, gigabits in (("200mbit", 0.2), ("1gbit", 1.0)):
        best = measure_best_run(*jobs["l2"], ranks=2, link_rate=link_rate, repeat_count=1)
        predicted, _ = local_run.predict_times(NetworkLink(best.link.latency, gigabits * 1e9 / 8))
        yield build_row(f"l2, 2 hosts at {link_rate}", best.seconds, predicted)


def measure_core_semaphore(arguments):
    """Measure the effect of MPILIN_TURNS on the wall time and the critical path of a simulated run on 16 ranks."""
    for setting in ("0", "1"):
        with patch.dict(os.environ, MPILIN_TURNS=setting):
            best = measure_best_run(cache_dataset("clicks"), *NEWTON_SPLIT, "rows", "--tol", 1e-2, ranks=16)
        yield {"MPILIN_TURNS": setting, "seconds": best.seconds, "critical_path": best.critical_path}


def extrapolate_to_billion(arguments):
    """Dense logistic regression, on nodes of 32 ranks that share 100 Gbit/s."""
    runs = [measure_best_run(cache_dataset("million"), "--solver", "newton", ranks=ranks) for ranks in (1, 2)]
    study = ScalingStudy(runs, is_weak=False, link=NetworkLink(5e-6, 100e9 / 8 / 32))
    study.predict(ScalingForecast(runs), [16, 64, 256, 1024, 4096, 16384], 10**9)
    for source, points in (("measured", study.measured_points), ("extrapolated", study.extrapolated_points)):
        for point in points:
            keys = ("ranks", "rows", "seconds", "speedup", "efficiency", "communication_share")
            yield {"source": source} | {key: point[key] for key in keys}
    if arguments.plot:
        from mpilin.scaling.plot import plot_study

        arguments.plot.parent.mkdir(parents=True, exist_ok=True)
        title = "logistic regression, 100 features: a million rows measured, a billion predicted"
        plot_study(study, title, str(arguments.plot))


MEASUREMENTS = {
    "checkpoint": measure_checkpoints,
    "auto": compare_plans,
    "model": check_cost_model,
    "turns": measure_core_semaphore,
    "billion": extrapolate_to_billion,
}


def add_arguments(parser):
    add_name_selection(parser, MEASUREMENTS)
    add_shared_options(parser, "--plot")


def run(arguments):
    for name in arguments.names:
        yield from MEASUREMENTS[name](arguments)
