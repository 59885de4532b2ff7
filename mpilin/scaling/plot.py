"""Plots of solve time, speed-up, efficiency and communication share against the core count."""

from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import NullFormatter, PercentFormatter, StrMethodFormatter

from mpilin.files import replace_atomically
from mpilin.scaling.study import ScalingPoint, ScalingStudy

_PANEL_TITLES = {
    "seconds": "seconds solving",
    "speedup": "speed-up",
    "efficiency": "efficiency",
    "communication_share": "share spent communicating",
}


def _plot_series(axes: Any, points: list[ScalingPoint], metric: str, label: str, **style: Any) -> None:
    if points:
        core_counts, values = zip(
            *sorted((point["ranks"] * point["threads"], point[metric]) for point in points), strict=True
        )
        axes.plot(core_counts, values, label=label, **style)


def _plot_runs(axes: Any, points: list[ScalingPoint], metric: str, colour: str) -> None:
    """Plot `points`, which have one thread count. Simulated runs get hollow markers and a dashed line."""
    thread_count = points[0]["threads"]
    thread_label = "1 thread per rank" if thread_count == 1 else f"{thread_count} threads per rank"
    measured_points = [point for point in points if not point["predicted"]]
    if len(measured_points) < len(points):
        hollow_style = {"marker": "o", "markerfacecolor": "white", "linestyle": "--"}
        _plot_series(axes, points, metric, f"predicted by simulated run, {thread_label}", color=colour, **hollow_style)
    _plot_series(axes, measured_points, metric, f"measured, {thread_label}", color=colour, marker="o")


def plot_study(study: ScalingStudy, title: str, path: str) -> None:
    """Write the four-panel plot of `study` to `path`, in the format of its extension."""
    figure = Figure(figsize=(10, 7), layout="constrained")
    figure.suptitle(title, parse_math=False)
    core_counts = sorted(
        point["ranks"] * point["threads"] for point in study.measured_points + study.extrapolated_points
    )
    for axes, (metric, panel_title) in zip(figure.subplots(2, 2).flat, _PANEL_TITLES.items(), strict=True):
        for colour_index, thread_count in enumerate(sorted({point["threads"] for point in study.measured_points})):
            _plot_runs(
                axes,
                [point for point in study.measured_points if point["threads"] == thread_count],
                metric,
                f"C{colour_index}",
            )
        _plot_series(
            axes,
            study.extrapolated_points,
            metric,
            "predicted by extrapolation",
            marker=".",
            linestyle="--",
            color="dimgray",
        )
        if metric == "speedup":
            axes.plot(
                core_counts,
                [core_count / core_counts[0] for core_count in core_counts],
                ":",
                color="silver",
                label="ideal",
            )
        axes.set_xscale("log", base=2)
        axes.xaxis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))
        if metric in ("seconds", "speedup"):
            axes.set_yscale("log", base=2)
            axes.yaxis.set(
                major_formatter=lambda x, _: f"{x:,.0f}" if x >= 1 else f"{x:.3g}", minor_formatter=NullFormatter()
            )
        else:
            axes.set_ylim(0, max(1.05, axes.get_ylim()[1]))
            axes.yaxis.set_major_formatter(PercentFormatter(1))
        axes.set(title=panel_title, xlabel="ranks x threads")
        axes.grid(alpha=0.3)
    figure.legend(*figure.axes[1].get_legend_handles_labels(), loc="outside lower center", ncols=3, frameon=False)
    with replace_atomically(path) as temporary_path:
        figure.savefig(temporary_path, format=Path(path).suffix[1:].lower(), dpi=110)
