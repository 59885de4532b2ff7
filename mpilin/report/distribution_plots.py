"""Plots of the distribution of scores over targets, and of coefficients over resamples."""

from collections.abc import Iterator

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from mpilin.model.effects import get_standard_deviations
from mpilin.model.linear import LinearModel
from mpilin.report import targets
from mpilin.report.resamples import CoefficientStability, rank_by_stability
from mpilin.report.svg import FIGURE_INCHES, LIGHT_GREY, SvgPlot, render_plot

_MAX_BINS = 40
_MAX_PLOTTED_METRICS = 2
_MAX_INTERVALS = 25
_LINE_INCHES = 0.2


def _draw_scores(axes: Axes, name: str, values: np.ndarray) -> None:
    """Draw a histogram of `values` without outliers, which would compress the other targets into one bin."""
    low = np.quantile(values, 0.05, method="lower")
    high = np.quantile(values, 0.95, method="higher")
    padding = high - low if high - low > 1e-9 * abs(high) else 0.5  # the values may all be equal
    value_range = max(low - padding, values.min() - padding / 100), min(high + padding, values.max() + padding / 100)
    counts, edges = np.histogram(values, min(_MAX_BINS, 5 + int(len(values) ** 0.5)), value_range)
    axes.stairs(counts, edges, fill=True, alpha=0.8)
    axes.axvline(float(np.median(values)), c="k", lw=0.8, ls="--")
    axes.set(xlabel=name, ylabel="targets")
    axes.yaxis.set_major_locator(MaxNLocator(6, integer=True))


def plot_target_scores(scores: targets.ScoresByTarget, evaluation_set: str) -> Iterator[SvgPlot]:
    """Yield a histogram over the targets for each of the highest-priority metrics in `scores`."""
    for name, values in list(targets.select_available_scores(scores).items())[:_MAX_PLOTTED_METRICS]:
        caption = f"Targets by their {evaluation_set} {name}, excluding outliers. The dashed line is the median"
        yield render_plot(caption, _draw_scores, name, values[np.isfinite(values)])


def _draw_intervals(axes: Axes, stabilities: list[CoefficientStability], label: str) -> None:
    positions = np.arange(len(stabilities))
    coef, low, high = np.array(
        [
            np.multiply([stability.coefficient, stability.low, stability.high], stability.standard_deviation)
            for stability in stabilities
        ]
    ).T
    axes.figure.set_size_inches(0.8 * FIGURE_INCHES[0], 0.9 + _LINE_INCHES * len(stabilities))  # type: ignore[union-attr]
    axes.axvline(0, c=LIGHT_GREY, lw=0.8)
    axes.hlines(positions, low, high, "C0")
    axes.plot(coef, positions, "o", c="C0", ms=4)
    axes.set_yticks(positions, [stability.name for stability in stabilities])
    axes.set(xlabel=label, ylim=(len(stabilities) - 0.5, -0.5))


def plot_resample_intervals(model: LinearModel) -> Iterator[SvgPlot]:
    """Yield a plot of the most stable coefficients with their 95% resample intervals, if `model` has resamples."""
    if model.resample and (stabilities := rank_by_stability(model, _MAX_INTERVALS, 26)):
        label = "coefficient" if get_standard_deviations(model) is None else "coefficient x standard deviation"
        yield render_plot(
            "Coefficients, with 95% percentile intervals over resamples", _draw_intervals, stabilities, label
        )
