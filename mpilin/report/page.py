"""The report as a self-contained HTML page, with embedded plots and no scripts or external resources."""

from base64 import b64encode
from collections.abc import Sequence
from html import escape
from importlib.resources import files
from itertools import zip_longest

from mpilin.model.linear import LinearModel
from mpilin.model.table import TextTable
from mpilin.model.tree import TreeModel
from mpilin.report import distribution_plots, fit_plots, held_out_plots, tree_plot
from mpilin.report.overview import Paragraph
from mpilin.report.reported_model import EvaluationScores, ReportedModel
from mpilin.report.sections import PlotRenderer, build_sections
from mpilin.report.svg import SvgPlot

_PIXELS_PER_INCH = 100


def _render_row(tag: str, cells: Sequence[str], name_column_count: int, trailing_html: str = "") -> str:
    opening_tags = (
        f'<{tag} class="name">' if column_index < name_column_count else f"<{tag}>"
        for column_index in range(len(cells))
    )
    cells_html = "".join(
        f"{opening_tag}{escape(cell)}</{tag}>" for opening_tag, cell in zip(opening_tags, cells, strict=True)
    )
    return f"<tr>{cells_html}{trailing_html}</tr>\n"


def _render_table(table: TextTable) -> str:
    bars = [
        f'<td class="bar"><div style="width:{length / max(table.bar_lengths):.1%}"></div></td>'
        for length in table.bar_lengths
    ]
    body = "".join(
        _render_row("td", cells, table.name_column_count, bar)
        for cells, bar in zip_longest(table.rows, bars, fillvalue="")
    )
    head = _render_row("th", table.header, table.name_column_count, "<th></th>" if bars else "")
    note = f"<figcaption>{escape(table.note)}</figcaption>" if table.note else ""
    return f"<figure><div><table><thead>{head}</thead><tbody>{body}</tbody></table></div>{note}</figure>"


def _render_paragraph(paragraph: Paragraph) -> str:
    if paragraph.is_warning:
        return "".join(f'<p class="warning">{escape(sentence)}</p>' for sentence in paragraph.sentences)
    return f"<p>{escape(' '.join(paragraph.sentences))}</p>"


def _render_plot(plot: SvgPlot) -> str:
    """Return a `<figure>` whose image shrinks in a narrow window while its text stays legible, and then scrolls."""
    width = round(plot.width_inches * _PIXELS_PER_INCH)
    caption = escape(plot.caption)
    data_uri = f"data:image/svg+xml;base64,{b64encode(plot.svg).decode()}"
    image = f'<img alt="{caption}" width="{width}" style="min-width:{round(0.55 * width)}px" src="{data_uri}">'
    return f'<figure style="width:{width}px"><figcaption>{caption}</figcaption><div>{image}</div></figure>'


def _render_element(element: Paragraph | TextTable | SvgPlot | str) -> str:
    if isinstance(element, str):
        return f"<pre>{escape(element)}</pre>"
    if isinstance(element, Paragraph):
        return _render_paragraph(element)
    return _render_table(element) if isinstance(element, TextTable) else _render_plot(element)


class _SvgPlotRenderer(PlotRenderer):
    """The renderer for HTML output, which draws each section's plots as SVG."""

    def plot_scores(self, reported_models: Sequence[ReportedModel]) -> list[SvgPlot]:
        return list(held_out_plots.plot_evaluations(reported_models))

    def plot_tree(self, model: TreeModel) -> list[SvgPlot]:
        return [tree_plot.plot_top_levels(model)]

    def plot_targets(self, scores: EvaluationScores) -> list[SvgPlot]:
        return list(distribution_plots.plot_target_scores(scores.target_scores, scores.evaluation_set))

    def plot_resamples(self, model: LinearModel) -> list[SvgPlot]:
        return list(distribution_plots.plot_resample_intervals(model))

    def plot_selection(self, reported_model: ReportedModel) -> list[SvgPlot]:
        path_plots = (
            fit_plots.plot_coefficient_path(reported_model.model)
            if isinstance(reported_model.model, LinearModel)
            else ()
        )
        return [*fit_plots.plot_validation_curve(reported_model.model.curve), *path_plots]

    def plot_fit(self, reported_models: Sequence[ReportedModel]) -> list[SvgPlot]:
        return [*fit_plots.plot_convergence(reported_models), *fit_plots.plot_times(reported_models)]


def render_page(reported_models: Sequence[ReportedModel], top_count: int) -> str:
    """Return the HTML report of `reported_models`, listing about `top_count` entries per table."""
    title = escape(", ".join(reported_model.title for reported_model in reported_models))
    body = "\n".join(
        f"<h2>{escape(heading)}</h2>\n<section>\n" + "\n".join(map(_render_element, elements)) + "\n</section>"
        for heading, elements in build_sections(reported_models, top_count, _SvgPlotRenderer())
    )
    return f"""<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>{title} - mpilin</title>
<style>
{files(__package__).joinpath("page.css").read_text("utf-8")}</style>
</head>
<body>
<h1>{title}</h1>
{body}
</body>
</html>
"""
