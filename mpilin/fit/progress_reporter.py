"""Progress lines of a fit, built from the rows of its history."""

import math
from typing import Any

import numpy as np

from mpilin import progress
from mpilin.logger import log
from mpilin.options.training import Options
from mpilin.solvers.solver import DEFAULT_TOL

_ALWAYS_LOGGED_ITERATIONS = 10
_BAR_INTERVAL_SECONDS = 0.2
_MAX_FRACTION = 0.99  # held-out scores may extend a path beyond its nominal length


def _format_value(name: str, value: Any) -> str:
    return f"{value:.{10 if name == 'objective' else 3}g}" if isinstance(value, float) else str(value)


class ProgressReporter:
    """Reporter of the current penalty, the current fold and the completed fraction of a fit.

    Penalties and folds are numbered from 1 in the log, and from 0 in the history.
    """

    def __init__(self, options: Options) -> None:
        self._options = options
        self._last_report_time = -math.inf
        self._steps = range(0)
        self._penalty_count = 0
        self._step_by_fold: dict[int | None, int] = {}  # the latest step; None is the fit on all rows

    def start_penalties(self, steps: range, penalty_count: int) -> None:
        """Record that the path continues with `steps`, of a nominal `penalty_count`."""
        self._steps = steps
        self._penalty_count = penalty_count if penalty_count > 1 else 0

    def finish_path(self) -> None:
        """Record that later iterations, such as those of resamples, belong to no penalty."""
        self._penalty_count = 0

    def _format_position(self, history_row: dict[str, Any]) -> dict[str, str]:
        """Return the texts that stand for the entries `step` and `fold` of `history_row`."""
        fold_count = self._options.cv
        position = {}
        if self._penalty_count and "step" in history_row:
            total = f"/{self._penalty_count}" if self._steps.stop <= self._penalty_count else ""
            position["penalty"] = f"{history_row['step'] + 1}{total}"
        if "fold" in history_row:
            position["fold"] = f"{history_row['fold'] + 1}/{fold_count}"
        return position

    def _estimate_fraction(self, history_row: dict[str, Any]) -> float | None:
        """Return the completed fraction of the fit, or None if it is unknown."""
        options = self._options
        path_count = (options.cv or 0) + 1
        if self._penalty_count:
            step_count = sum(self._step_by_fold.values()) / path_count
            return min(max(step_count, self._steps.start) / self._penalty_count, _MAX_FRACTION)
        if "fold" in history_row:
            return (history_row["fold"] + 1) / path_count
        if options.has_path or options.cv or "class" in history_row or not history_row.get("gap"):
            return None
        return float(np.log(history_row["gap"]) / np.log(min(options.tol or DEFAULT_TOL, 0.5)))

    def report_iteration(self, history_row: dict[str, Any], now: float) -> None:
        """Log `history_row` or show it beside the progress bar, unless the last report was too recent."""
        if "step" in history_row:
            self._step_by_fold[history_row.get("fold")] = history_row["step"]
        is_early = history_row["iteration"] <= _ALWAYS_LOGGED_ITERATIONS
        interval_seconds = _BAR_INTERVAL_SECONDS if progress.has_bar() else max(1, now / 50)
        if not is_early and now - self._last_report_time < interval_seconds:
            return
        self._last_report_time = now
        position = self._format_position(history_row)
        entries = {"iteration": None} | position | history_row | position  # in this order, with the position's texts
        if "penalty" in position:
            del entries["step"]
        text = "  ".join(f"{name} {_format_value(name, value)}" for name, value in entries.items() if value is not None)
        fraction = progress.report_progress(self._estimate_fraction(history_row), text)
        if is_early or not progress.has_bar():
            log.info(f"{text}  ({fraction:.0%})" if position and fraction is not None else text)
