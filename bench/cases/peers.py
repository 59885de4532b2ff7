"""mpilin against the fastest other tool on each benchmark problem.

Each tool runs at its loosest setting that reaches (F - F*) / F* <= 1e-4, as computed by bench/problems.py. mpilin's
time is `seconds.solve` with `auto`, on one rank or one rank per core, whichever is faster. `certified_seconds` is its
time at --tol 1e-4, and `min_seconds` is the bound of bench/roofline.py.
"""

import signal
import subprocess
import sys

import h5py
import numpy as np

from bench import datasets, roofline
from bench.environments import call_in_subprocess, install_environment
from bench.options import add_name_selection, add_shared_options
from bench.peers import ADAPTERS, find_loosest_setting
from bench.plots import create_figure
from bench.problems import PROBLEMS
from bench.timing import (
    ACCURACY,
    CORE_COUNT,
    average_ratios,
    compare_times,
    get_solve_seconds,
    run_mpilin,
    run_train,
    time_call,
)

PEER_TIMEOUT_SECONDS = 30  # per fit
SHORT_RUN_SECONDS = 1.5  # shorter runs are noisy, and are repeated
MAX_EXCESS_TEST_ERROR = 0.005  # of a tree, over that of the best peer
TOLERANCES = (0.5, 0.3, 0.1, 0.03, 0.01, 3e-3, 1e-3, 3e-4)


def add_arguments(parser):
    add_name_selection(parser, PROBLEMS)
    add_shared_options(parser, "--seed", "--plot", "--peer-python")


def read_parameters(problem):
    if problem.path_ratio:
        return datasets.read_path_steps("model.h5")[1].T.toarray()
    with h5py.File("model.h5") as file:
        return np.r_[file["coef"][0], file["cutpoints"]] if "cutpoints" in file else file["coef"][:].T


def make_test_set(problem, seed):
    if problem.dataset == "fashion":
        return datasets.read_fashion("t10k")
    return datasets.GENERATORS[problem.dataset](np.random.default_rng(seed), 200_000)


def measure_mpilin(problem, seed):
    """Return mpilin's result, and the reference for a peer's error: optimal objectives, or LARS coefficients."""
    path = datasets.cache_dataset(problem.dataset, seed)
    job = [path, *problem.build_arguments()]
    if problem.tolerance_arguments:
        X, y = datasets.load_dataset(path)
        run_train(*job, "--tol", ACCURACY / 100)
        reference = problem.compute_objectives(X, y, read_parameters(problem))
    runs = [run_train(*job, *problem.tolerance_arguments, ranks=ranks) for ranks in (1, CORE_COUNT)]
    if get_solve_seconds(runs[0]) < SHORT_RUN_SECONDS:
        runs += [run_train(*job, *problem.tolerance_arguments, ranks=ranks) for ranks in (1, CORE_COUNT)]
    best = min(runs, key=get_solve_seconds)
    result = {"summary": best, "seconds": get_solve_seconds(best), "certified_seconds": get_solve_seconds(best)}
    if problem.model == "tree":
        test_path = datasets.save_dataset("test.h5", *make_test_set(problem, seed))
        return result | {"error": 1 - run_mpilin("predict", "model.h5", test_path)["accuracy"]}, np.zeros(0)
    if problem.model == "lars":
        return result | {"error": 0.0}, read_parameters(problem)[:, 0]
    # Skip every tolerance that an inaccurate iterate already met.
    inaccurate_rows = [row for row in best["history"] if row["objective"] > reference[-1] * (1 + ACCURACY)]
    tolerance_limit = 0.03 if problem.path_ratio else min((row["gap"] or 1 for row in inaccurate_rows), default=0.01)
    for tolerance in [*(value for value in TOLERANCES if value < tolerance_limit), ACCURACY]:
        summary = run_train(*job, "--tol", tolerance, ranks=best["ranks"])
        error = (problem.compute_objectives(X, y, read_parameters(problem)) / reference - 1).max()
        if error <= ACCURACY:
            seconds = get_solve_seconds(summary)
            if seconds < SHORT_RUN_SECONDS:
                seconds = min(seconds, get_solve_seconds(run_train(*job, "--tol", tolerance, ranks=best["ranks"])))
            return result | {"summary": summary, "seconds": min(seconds, result["seconds"]), "error": error}, reference
    raise AssertionError(f"{problem}: relative error {error} exceeds the certified gap {ACCURACY}")


def measure_peer(name, peer, seed, timeout_seconds):
    """Run in the peer's environment. A fit that exceeds `timeout_seconds` ends the process with SIGALRM."""
    problem = PROBLEMS[name]
    reference = np.load("reference.npy")
    X, y = datasets.load_dataset(datasets.cache_dataset(problem.dataset, seed))
    y = np.maximum(y, 0).astype(int) if problem.model == "tree" else y
    fit, settings = ADAPTERS[peer](problem, X, y)

    def fit_with_timeout(setting):
        signal.setitimer(signal.ITIMER_REAL, timeout_seconds)
        solution = fit(setting)
        signal.setitimer(signal.ITIMER_REAL, 0)
        return solution

    def compute_error(solution):
        if problem.model == "tree":
            X_test, y_test = datasets.load_dataset("test.h5")  # written by `measure_mpilin`
            return np.mean(solution.predict(X_test) != np.maximum(y_test, 0))
        if problem.model == "lars":
            return np.abs(solution - reference).max() / np.abs(reference).max()
        return (problem.compute_objectives(X, y, datasets.to_dense(solution)) / reference - 1).max()

    result = find_loosest_setting(fit_with_timeout, settings, compute_error)
    if result["setting"] is not None and not result["error"] <= ACCURACY:
        return {"failure": f"error {result['error']:.0e} at its tightest setting"}
    for _ in range(int(min(3, SHORT_RUN_SECONDS / result["seconds"]))):
        result["seconds"] = min(result["seconds"], time_call(fit_with_timeout, result["setting"])[0])
    return result | {"peer": peer}


def measure_peers(name, arguments):
    """Return the results of the peers that finished, and a note on each of the others."""
    results = []
    notes = []
    for peer in PROBLEMS[name].peers:
        timeout_seconds = min([PEER_TIMEOUT_SECONDS, *(1.2 * result["seconds"] + 0.1 for result in results)])
        python = arguments.peer_python or install_environment("adelie" if peer.startswith("adelie") else "main")
        try:
            result = call_in_subprocess(
                python, measure_peer, name, peer, arguments.seed, timeout_seconds, stderr=subprocess.PIPE
            )
        except subprocess.CalledProcessError as error:
            result = {"failure": f"stopped at {timeout_seconds:.2g} s"}
            if error.returncode != -signal.SIGALRM:
                print(f"{peer} failed on {name}: {error.stderr[-500:]}", file=sys.stderr)
                result = {"failure": f"failed with status {error.returncode}"}
        if "failure" in result:
            notes.append(f"{peer} {result['failure']}")
        else:
            results.append(result)
    return results, notes


def compare_with_peers(name, arguments):
    problem = PROBLEMS[name]
    result, reference = measure_mpilin(problem, arguments.seed)
    np.save("reference.npy", reference)
    peer_results, notes = measure_peers(name, arguments)
    fastest = min(peer_results, key=lambda peer: peer["seconds"], default={"peer": None, "seconds": None, "error": 0})
    if problem.model == "tree" and peer_results:
        min_error = min(peer["error"] for peer in peer_results)
        warning = ", TOO HIGH" * (result["error"] > min_error + MAX_EXCESS_TEST_ERROR)
        notes.insert(0, f"test error {result['error']:.4f} against {min_error:.4f}{warning}")
    elif problem.model == "lars" and fastest["error"] > ACCURACY:
        notes.insert(0, f"last steps differ by {fastest['error']:.0e}")
    summary = result["summary"]
    return {
        "problem": name,
        "solver": summary["solver"],
        "ranks": summary["ranks"],
        **compare_times(result["seconds"], fastest["peer"], fastest["seconds"]),
        "certified_seconds": result["certified_seconds"],
        "certified_ratio": fastest["seconds"] and fastest["seconds"] / result["certified_seconds"],
        "min_seconds": roofline.estimate_min_seconds(summary, datasets.cache_dataset(problem.dataset, arguments.seed)),
        "notes": "; ".join(notes),
    }


def plot_ratios(rows, path):
    names = [row["problem"] for row in rows]
    certified = [row["certified_ratio"] if PROBLEMS[row["problem"]].tolerance_arguments else None for row in rows]
    with create_figure(path, (7, 6)) as figure:
        axes = figure.subplots()
        axes.scatter(np.array([row["ratio"] for row in rows], float), names, label="to the same accuracy", zorder=3)
        axes.scatter(np.array(certified, float), names, marker="|", s=120, label="with it certified", zorder=3)
        for ratio, style in [(1, "-"), (2, ":")]:
            axes.axvline(ratio, color="grey", linestyle=style)
        axes.set(xscale="log", xlabel="speed-up over the fastest peer")
        axes.set_xticks([1, 2, 4, 8, 16], ["1", "2", "4", "8", "16"])
        axes.minorticks_off()
        axes.invert_yaxis()
        axes.grid(axis="y", alpha=0.3)
        figure.legend(loc="outside upper center", ncols=2, frameon=False)


def run(arguments):
    yield roofline.measure_machine()
    rows = []
    for name in arguments.names:
        rows.append(compare_with_peers(name, arguments))
        yield rows[-1]
    yield average_ratios(rows, "ratio", "certified_ratio")
    if arguments.plot:
        plot_ratios(rows, arguments.plot)
