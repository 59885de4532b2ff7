"""A diagram of the top levels of a tree, drawn left to right so that a narrow window only makes it scroll."""

from textwrap import fill

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.colors import to_rgb

from mpilin.model.table import format_name
from mpilin.model.tree import TreeModel
from mpilin.report.svg import LIGHT_GREY, SvgPlot, render_plot

_MAX_NODES = 25
_MAX_DEPTH = 4
_COLUMN_INCHES = 2.3
_ROW_INCHES = 0.72
_MAX_LINE_LENGTH = 30


def _compute_node_colour(model: TreeModel, node: int, visible_nodes: list[int]) -> np.ndarray:
    """Return the fill colour of `node`, which is darker for a purer node or a higher predicted value."""
    value = model.tree.value[node]
    if model.classes is None:
        low = model.tree.value[visible_nodes].min()
        high = model.tree.value[visible_nodes].max()
        return np.array(colormaps["Oranges"](0.55 * (value[0] - low) / (high - low or 1)))
    saturation = 0.08 + 0.45 * (value.max() * len(value) - 1) / (len(value) - 1)
    return 1 - saturation * (1 - np.array(to_rgb(f"C{value.argmax()}")))


def _format_node_label(model: TreeModel, node: int, condition: str, is_truncated: bool) -> str:
    statistics_text = model.format_node_summary(node).removeprefix(model.format_prediction(node))[2:-1]
    lines = fill(format_name(condition, 200), _MAX_LINE_LENGTH, max_lines=2, placeholder=" ...")
    return (
        f"{lines}\n\N{RIGHTWARDS ARROW} {format_name(model.format_prediction(node), 24)}"
        f"{' ...' if is_truncated else ''}\n{statistics_text}"
    )


def _draw_tree(axes: Axes, model: TreeModel, expanded_nodes: set[int]) -> None:
    visible_nodes = [0, *(child for node in expanded_nodes for child in model.get_children(node))]
    terminal_depths: list[int] = []  # depth of the terminal node in each plot row

    def draw_subtree(node: int, depth: int, condition: str) -> float:
        if node in expanded_nodes:
            branches = zip(model.get_children(node), (True, False), strict=True)
            child_rows = [
                draw_subtree(child, depth + 1, model.format_condition(node, is_left, 4)) for child, is_left in branches
            ]
            row = sum(child_rows) / 2
            for child_row in child_rows:
                axes.plot(
                    depth + np.array([0, 0.93, 0.93, 1.05]), [row, row, child_row, child_row], c=LIGHT_GREY, lw=1.2
                )
        else:
            row = len(terminal_depths)
            terminal_depths.append(depth)
        label = _format_node_label(
            model, node, condition, node not in expanded_nodes and bool(model.get_children(node))
        )
        box_style = {
            "boxstyle": "round,pad=0.35",
            "fc": _compute_node_colour(model, node, visible_nodes),
            "ec": LIGHT_GREY,
        }
        axes.text(depth, row, label, size=8.5, va="center", bbox=box_style)
        return row

    draw_subtree(0, 0, "all rows")
    plot_width = max(terminal_depths) + 0.9
    axes.figure.set_size_inches(_COLUMN_INCHES * plot_width, _ROW_INCHES * len(terminal_depths))  # type: ignore[union-attr]
    axes.set(position=(0, 0, 1, 1), xlim=(-0.03, plot_width), ylim=(len(terminal_depths) - 0.5, -0.5))
    axes.set_axis_off()


def plot_top_levels(model: TreeModel) -> SvgPlot:
    """Return a diagram of at most `_MAX_NODES` nodes of `model`, down to depth `_MAX_DEPTH`."""
    expanded_nodes = model.select_expanded_nodes(_MAX_NODES, _MAX_DEPTH)
    leaf_count = model.count_leaves()
    is_complete = len(expanded_nodes) + 1 == leaf_count
    caption = (
        "The tree"
        if is_complete
        else f"The top of the tree, which has {leaf_count:,} leaves. Three dots mark a subtree"
    )
    return render_plot(caption, _draw_tree, model, expanded_nodes)
