"""Plots of model performance on held-out rows."""

from collections.abc import Iterator, Sequence

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm

from mpilin.metrics.breakdown import DecileTotals, RiskGroups
from mpilin.model.table import format_name
from mpilin.report.held_out import ConfusionMatrix, PlotSeries, ResidualHistogram
from mpilin.report.quality import make_risk_group_names
from mpilin.report.reported_model import ReportedModel
from mpilin.report.svg import LIGHT_GREY, SvgPlot, add_legend, render_plot

_CELL_INCHES = 0.42


def _draw_rates(
    axes: Axes, series_by_model: dict[int, tuple[str, PlotSeries]], style: str, xlabel: str, ylabel: str
) -> None:
    axes.plot([0, 1], [0, 1], c=LIGHT_GREY, lw=0.8, ls="--")
    handles = [
        axes.plot(*line, style, c=f"C{model_index}", lw=1.4, ms=4)[0]
        for model_index, (_, line) in series_by_model.items()
    ]
    axes.set(xlabel=xlabel, ylabel=ylabel)
    add_legend(axes, handles, [label for label, _ in series_by_model.values()])


def _compute_gains(deciles: DecileTotals) -> PlotSeries:
    return PlotSeries(*(np.cumsum([0, *sums[::-1]]) / sums.sum() for sums in (deciles.weight, deciles.actual)))


def _draw_actual_and_expected(axes: Axes, deciles_by_model: dict[int, tuple[str, DecileTotals]]) -> None:
    handles = []
    for model_index, (_, deciles) in deciles_by_model.items():
        expected = deciles.expected / deciles.weight
        actual = deciles.actual / deciles.weight
        axes.plot(expected[[0, -1]], expected[[0, -1]], c=LIGHT_GREY, lw=0.8, ls="--")
        handles += axes.plot(expected, actual, "o-", c=f"C{model_index}", lw=1.4, ms=4)
    axes.set(xlabel="expected", ylabel="actual")
    add_legend(axes, handles, [title for title, _ in deciles_by_model.values()])


def _draw_survival(axes: Axes, groups: RiskGroups) -> None:
    times = np.append(0, groups.times)
    colours = colormaps["viridis"](np.linspace(0.8, 0, len(groups.weight)))
    handles = [
        axes.step(times, np.append(1, survival), where="post", c=colour, lw=1.4)[0]
        for survival, colour in zip(groups.survival, colours, strict=True)
    ]
    axes.set(xlabel="time", ylabel="survival probability", ylim=(0, 1.02), xlim=(0, None))
    add_legend(axes, handles, make_risk_group_names(len(handles)))


def _draw_confusion(axes: Axes, confusion: ConfusionMatrix) -> None:
    weight = confusion.weight
    names = [format_name(name, 32) for name in confusion.names]
    shares = weight / np.maximum(weight.sum(axis=1, keepdims=True), np.finfo(float).tiny)
    side_inches = max(2.6, _CELL_INCHES * len(names) * max(1, len(f"{weight.max():,.0f}") / 5))
    axes.figure.set_size_inches(side_inches, side_inches)  # type: ignore[union-attr]
    axes.set_position((0, 0, 1, 1))
    positions = np.arange(len(names))
    axes.pcolormesh(positions, positions, shares, cmap="Blues", vmin=0, vmax=1)
    for true_index, predicted_index in np.argwhere(weight > 0):
        cell = weight[true_index, predicted_index]
        colour = "w" if shares[true_index, predicted_index] > 0.55 else "k"
        axes.text(
            predicted_index,
            true_index,
            f"{cell:,.0f}" if cell >= 10 else f"{cell:.2g}",
            ha="center",
            va="center",
            c=colour,
        )
    should_rotate = max(map(len, names)) * len(names) > 10 * side_inches
    rotation, alignment = (40, "right") if should_rotate else (0, "center")
    axes.set_xticks(positions, names, rotation=rotation, ha=alignment, rotation_mode="anchor")
    axes.set_yticks(positions, names)
    axes.set(xlabel="predicted", ylabel="true", ylim=(len(names) - 0.5, -0.5))


def _draw_residuals(axes: Axes, residuals: ResidualHistogram) -> None:
    cells = np.ma.masked_equal(residuals.weight.T, 0)
    colour_norm = LogNorm(cells.min() / 4, cells.max()) if cells.count() else None
    (left, right) = residuals.prediction_edges[[0, -1]]
    (low, high) = residuals.residual_edges[[0, -1]]
    axes.imshow(cells, "Blues", colour_norm, aspect="auto", origin="lower", extent=(left, right, low, high))
    axes.axhline(0, c="k", lw=0.6)
    axes.plot(*residuals.mean, ".-", c="C3", lw=1.2)
    axes.set(xlabel="prediction", ylabel="label - prediction", xlim=(left, right), ylim=(low, high))


def _draw_residual_histogram(axes: Axes, residuals: ResidualHistogram) -> None:
    axes.stairs(residuals.weight.sum(axis=0), residuals.residual_edges, fill=True, alpha=0.8)
    axes.set(xlabel="label - prediction", ylabel="rows")


def plot_evaluations(reported_models: Sequence[ReportedModel]) -> Iterator[SvgPlot]:
    """Yield the ROC, calibration, survival, decile, lift, confusion and residual plots that apply to the models."""
    evaluations = [
        (model_index, reported_model.title, reported_model.held_out)
        for model_index, reported_model in enumerate(reported_models)
        if reported_model.held_out
    ]
    positive_classes = {
        format_name(evaluation.confusion.names[1], 32)
        for _, _, evaluation in evaluations
        if evaluation.roc and evaluation.confusion
    }
    class_suffix = f" for the class {positive_classes.pop()}" if len(positive_classes) == 1 else ""
    if rocs := {
        model_index: (f"{title}: AUC {evaluation.metrics['auc']:.4f}", evaluation.roc)
        for model_index, title, evaluation in evaluations
        if evaluation.roc
    }:
        yield render_plot(f"ROC{class_suffix}", _draw_rates, rocs, "-", "false positive rate", "true positive rate")
    if calibrations := {
        model_index: (title, evaluation.calibration)
        for model_index, title, evaluation in evaluations
        if evaluation.calibration
    }:
        caption = "Calibration" + (class_suffix if rocs else " of the most probable class") + ", by decile"
        yield render_plot(caption, _draw_rates, calibrations, "o-", "predicted probability", "observed frequency")
    breakdowns = [
        (model_index, reported_model.title, breakdown)
        for model_index, reported_model in enumerate(reported_models)
        if (breakdown := reported_model.get_breakdown())
    ]
    for _, title, breakdown in breakdowns:
        if breakdown.risk_groups:
            title_suffix = f", for {title}" if len(reported_models) > 1 else ""
            yield render_plot(
                f"Survival by risk group (Kaplan-Meier){title_suffix}", _draw_survival, breakdown.risk_groups
            )
    if groups := {
        model_index: (title, breakdown.tenths) for model_index, title, breakdown in breakdowns if breakdown.tenths
    }:
        yield render_plot("Actual against expected, by decile", _draw_actual_and_expected, groups)
    if gains := {
        model_index: (title, _compute_gains(deciles))
        for model_index, (title, deciles) in groups.items()
        if deciles.has_lift
    }:
        axis_labels = "share of the rows, highest predictions first", "share of the actual total"
        yield render_plot("Lift", _draw_rates, gains, "o-", *axis_labels)
    for _, title, evaluation in evaluations:
        title_suffix = f" of {title}" if len(reported_models) > 1 else ""
        if evaluation.confusion:
            yield render_plot(f"Confusion matrix{title_suffix}", _draw_confusion, evaluation.confusion)
        if evaluation.residuals:
            yield render_plot(f"Residuals{title_suffix}, and their mean in red", _draw_residuals, evaluation.residuals)
            yield render_plot(
                f"Histogram of the residuals{title_suffix}, excluding outliers",
                _draw_residual_histogram,
                evaluation.residuals,
            )
