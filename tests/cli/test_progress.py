"""A long phase shows a progress bar in a terminal, and plain lines in a log."""

import logging
import re
import time

import numpy as np
import pytest

from mpilin import progress
from tests.support.harness import save_dataset
from tests.support.reference import make_dataset


@pytest.mark.parametrize("is_terminal", [True, False])
def test_long_phase_reports_progress(is_terminal, monkeypatch, capsys):
    monkeypatch.setattr(progress, "is_terminal", lambda: is_terminal)
    monkeypatch.setattr(progress, "_REDRAW_SECONDS", 0.01)
    monkeypatch.setattr(progress, "_MIN_LOG_INTERVAL_SECONDS", 0.02)
    monkeypatch.setattr(progress, "log", logging.Logger("test", logging.INFO))
    progress.log.addHandler(progress.ProgressLogHandler())
    output = ""
    deadline = time.monotonic() + 60
    with progress.show_progress("reading"):
        progress.report_progress(0.4)
        while "40%" not in output and time.monotonic() < deadline:
            time.sleep(0.02)
            output += capsys.readouterr().err
    assert ("\rreading  40% |" if is_terminal else "still reading: 40%\n") in output
    assert ("\r" in output) == is_terminal


def test_fraction_never_decreases_within_a_phase():
    with progress.show_progress("fitting"):
        fractions = [progress.report_progress(fraction) for fraction in (0.5, 0.2, None, 0.3, 1.5)]
    assert fractions == [0.5, 0.5, None, 0.5, 1]
    with progress.show_progress("reading"):
        assert progress.report_progress(0.1) == 0.1


def test_cross_validation_log_names_penalty_and_fold(cli):
    path = save_dataset(cli.work_directory / "data.h5", *make_dataset("logistic"))
    log = cli.train(path, "--cv", 3, "--path", 2, "--path-ratio", 0.5, ranks=2).out
    assert re.search(r"penalty 2/2  objective", log)
    assert re.search(r"penalty 2/2  fold 1/3  objective", log)
    percentages = list(map(int, re.findall(r"\((\d+)%\)", log)))
    assert percentages == sorted(percentages) and percentages[0] < percentages[-1] < 100


def test_history_and_summary_keys_do_not_depend_on_size(cli):
    key_sets = []
    for shape in ((40, 3), (20_000, 20), (30, 3000)):
        X = np.random.default_rng(0).normal(size=shape)
        path = save_dataset(cli.work_directory / "data.h5", X, X[:, 0] + np.random.default_rng(1).normal(size=len(X)))
        fit = cli.train(path, "--model", "least-squares", "--cv", 3)
        assert re.search(r"penalty \d+/100  .*\(\d+%\)", fit.out)
        key_sets.append((set(fit.summary), set().union(*fit.summary["history"])))
    assert key_sets[0] == key_sets[1] == key_sets[2]
