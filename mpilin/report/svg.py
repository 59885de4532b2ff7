"""Rendering of matplotlib figures as SVG, with user-supplied names treated as literal text."""

import warnings
from collections.abc import Callable
from io import BytesIO
from typing import Any, NamedTuple

import matplotlib.style
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import NullFormatter

FIGURE_INCHES = (4.8, 3.5)  # two fit side by side on a wide page, and one is legible on a phone
LIGHT_GREY = "#b8bec6"

_STYLE: dict[Any, Any] = {
    "text.parse_math": False,
    "svg.fonttype": "none",  # the browser renders the text, in any writing system
    "svg.hashsalt": "mpilin",
    "font.size": 9.5,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.formatter.useoffset": False,
    "legend.frameon": False,
    "legend.fontsize": 8.5,
}


class SvgPlot(NamedTuple):
    """A rendered SVG image with its caption and width."""

    caption: str
    svg: bytes
    width_inches: float


def render_plot(caption: str, draw: Callable[..., None], *arguments: Any) -> SvgPlot:
    """Render `draw(axes, *arguments)` as SVG, ignoring the user's matplotlib settings; `draw` may resize the figure."""
    with matplotlib.style.context(["default", _STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # matplotlib's font is used only for layout
        figure = Figure(FIGURE_INCHES)
        draw(figure.subplots(), *arguments)
        bounding_box = figure.get_tightbbox().padded(0.08)
        figure.savefig(
            buffer := BytesIO(), format="svg", bbox_inches=bounding_box, metadata={"Date": None, "Creator": None}
        )
    return SvgPlot(caption, buffer.getvalue(), bounding_box.width)


def set_log_scale(axes: Axes, axis_name: str) -> None:
    """Make the axis `axis_name` ("x" or "y") logarithmic, with plain tick labels because mathtext is disabled."""
    axes.set(**{f"{axis_name}scale": "log"})
    axis = getattr(axes, f"{axis_name}axis")
    axis.set_major_formatter("{x:g}")
    low, high = sorted(axis.get_view_interval())
    axis.set_minor_formatter("{x:g}" if high < 8 * low else NullFormatter())


def add_legend(axes: Axes, handles: list[Any], labels: list[str]) -> None:
    """Add a legend above `axes`, where it covers no data."""
    column_count = max(1, min(len(labels), 50 // (7 + max(map(len, labels)))))
    legend = axes.legend(handles, ["."] * len(labels), loc="lower left", bbox_to_anchor=(0, 1), ncols=column_count)
    for text, label in zip(legend.get_texts(), labels, strict=True):
        text.set_text(label)  # `legend` would drop a label that begins with an underscore
