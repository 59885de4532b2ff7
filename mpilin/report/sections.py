"""The report's sections, shared by the text and HTML outputs; only the HTML output has plots."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from mpilin.model.linear import LinearModel
from mpilin.model.table import build_inference_table, format_name
from mpilin.model.targets import MultiTargetModel
from mpilin.model.tree import TreeModel
from mpilin.report import absorbed, coefficients, overview, quality, resamples, summary, targets
from mpilin.report.reported_model import EvaluationScores, ReportedModel


class ReportSection(NamedTuple):
    """A titled section of the report."""

    title: str
    elements: Sequence[Any]  # Paragraph, TextTable, SvgPlot, or preformatted str


class PlotRenderer:
    """The source of each section's plots. This base class, used for text output, returns none."""

    def plot_scores(self, reported_models: Sequence[ReportedModel]) -> list[Any]:
        """Return the performance plots of `reported_models`, such as ROC and calibration curves."""
        return []

    def plot_tree(self, model: TreeModel) -> list[Any]:
        """Return a diagram of the top levels of the tree `model`, as a list of plots."""
        return []

    def plot_targets(self, scores: EvaluationScores) -> list[Any]:
        """Return histograms of the per-target `scores`."""
        return []

    def plot_resamples(self, model: LinearModel) -> list[Any]:
        """Return the plots of the resample intervals of the coefficients of `model`."""
        return []

    def plot_selection(self, reported_model: ReportedModel) -> list[Any]:
        """Return the plots of the validation curve and the coefficient path of `reported_model`."""
        return []

    def plot_fit(self, reported_models: Sequence[ReportedModel]) -> list[Any]:
        """Return the convergence and timing plots of `reported_models`."""
        return []


def _build_overview(reported_models: Sequence[ReportedModel]) -> ReportSection:
    paragraphs = [
        paragraph
        for reported_model in reported_models
        for paragraph in overview.build_paragraphs(reported_model, is_only_model=len(reported_models) == 1)
    ]
    score_table = summary.build_score_table(reported_models)
    return ReportSection("Summary", [*paragraphs, score_table] if score_table.rows else paragraphs)


def _format_sample_note(reported_model: ReportedModel) -> str:
    """Return a note with the sample size if the breakdown covers a sample of the training rows, and otherwise ""."""
    breakdown = reported_model.get_breakdown()
    training = reported_model.model.training
    if reported_model.held_out or reported_model.get_breakdown_set() != "training" or not (breakdown and training):
        return ""
    return (
        f"; on a sample of {breakdown.rows:,} of the {training.rows:,} rows" if breakdown.rows < training.rows else ""
    )


def _build_breakdown_section(reported_models: Sequence[ReportedModel], renderer: PlotRenderer) -> ReportSection:
    evaluation_sets = set()
    tables = []
    for reported_model in reported_models:
        if breakdown := reported_model.get_breakdown():
            evaluation_sets.add(evaluation_set := reported_model.get_breakdown_set())
            title_prefix = f"{reported_model.title}, on {evaluation_set} rows: " if len(reported_models) > 1 else ""
            weighting_note = (
                f"; rows weighted by {format_name(weight_name)}"
                if (weight_name := reported_model.model.get_option("weight"))
                else ""
            )
            tables += [
                table._replace(note=title_prefix + table.note + weighting_note + _format_sample_note(reported_model))
                for table in quality.build_tables(breakdown, reported_model.model.classes)
            ]
    title = f"{evaluation_sets.pop().capitalize()} data" if len(evaluation_sets) == 1 else "Training and held-out data"
    return ReportSection(title, [*tables, *renderer.plot_scores(reported_models)])


def _build_target_sections(
    model: MultiTargetModel, scores: EvaluationScores, top_count: int, renderer: PlotRenderer
) -> Iterator[ReportSection]:
    if model.target_count > targets.MAX_DETAILED_TARGETS:
        quantile_table = targets.build_quantile_table(model, scores.target_scores, scores.evaluation_set)
        yield ReportSection(
            "Over all targets", [quantile_table, *renderer.plot_targets(scores)] if quantile_table.rows else []
        )
    yield ReportSection(
        "By target", [targets.build_target_table(model, scores.target_scores, scores.evaluation_set, top_count)]
    )
    if model.target_count <= targets.MAX_DETAILED_TARGETS:
        for target in range(model.target_count):
            target_model = model.extract_target_model(target)
            name = format_name(model.get_target_name(target))
            if target_model.coef.any():
                yield ReportSection(f"Effects on {name}", [coefficients.build_effect_table(target_model, top_count)])
            if target_model.inference:
                table = build_inference_table(target_model.inference, top_count)
                yield ReportSection(f"Standard errors for {name}", [table])
            if target_model.resample and not np.isnan(target_model.resample.low).all():
                table = resamples.build_stability_table(target_model, top_count)
                yield ReportSection(f"Resamples for {name}", [table])
    elif model.inference or model.resample:
        yield ReportSection("Most certain effects", [targets.build_uncertainty_table(model, top_count)])


def _build_linear_sections(
    model: LinearModel, top_count: int, renderer: PlotRenderer, is_compared: bool
) -> Iterator[ReportSection]:
    if model.inference or not is_compared:
        yield ReportSection("Effects", [coefficients.build_effect_table(model, top_count)])
    if model.inference:
        yield ReportSection("Standard errors", [build_inference_table(model.inference, top_count)])
    yield ReportSection("Absorbed effects", list(absorbed.build_tables(model)))
    if model.resample:
        yield ReportSection(
            "Resamples", [resamples.build_stability_table(model, top_count), *renderer.plot_resamples(model)]
        )


def _build_model_sections(
    reported_model: ReportedModel, top_count: int, renderer: PlotRenderer, is_compared: bool
) -> Iterator[ReportSection]:
    model = reported_model.model
    if isinstance(model, MultiTargetModel):
        yield from _build_target_sections(model, reported_model.select_preferred_scores(), top_count, renderer)
    if importances := coefficients.rank_columns(model, top_count):
        yield ReportSection("Feature importance", [coefficients.build_importance_table(model, importances)])
    if isinstance(model, TreeModel):
        yield ReportSection("Rules", [*renderer.plot_tree(model), model.format_rules(2 * top_count - 1)])
    if isinstance(model, LinearModel):
        yield from _build_linear_sections(model, top_count, renderer, is_compared)
    yield ReportSection("Model selection", renderer.plot_selection(reported_model))


def _iterate_sections(
    reported_models: Sequence[ReportedModel], top_count: int, renderer: PlotRenderer
) -> Iterator[ReportSection]:
    yield _build_overview(reported_models)
    linear_models = {
        reported_model.title: reported_model.model
        for reported_model in reported_models
        if isinstance(reported_model.model, LinearModel)
    }
    if len(linear_models) > 1:
        yield ReportSection(
            "Coefficients compared",
            [coefficients.build_comparison_table(list(linear_models.values()), list(linear_models), top_count)],
        )
    for reported_model in reported_models:
        for title, elements in _build_model_sections(
            reported_model, top_count, renderer, is_compared=len(linear_models) > 1
        ):
            yield ReportSection(f"{reported_model.title}: {title}" if len(reported_models) > 1 else title, elements)
    yield _build_breakdown_section(reported_models, renderer)
    yield ReportSection(
        "Fit statistics", [summary.build_fit_table(reported_models), *renderer.plot_fit(reported_models)]
    )
    origins = {reported_model.title: summary.format_origin(reported_model.model) for reported_model in reported_models}
    yield ReportSection(
        "Command", [f"{title}: {line}" if len(reported_models) > 1 else line for title, line in origins.items() if line]
    )


def build_sections(
    reported_models: Sequence[ReportedModel], top_count: int, renderer: PlotRenderer
) -> list[ReportSection]:
    """Return the non-empty sections in display order, with plots from `renderer`."""
    return [section for section in _iterate_sections(reported_models, top_count, renderer) if section.elements]


def render_text(reported_models: Sequence[ReportedModel], top_count: int) -> str:
    """Return the plain-text report of `reported_models`, listing about `top_count` entries per table."""
    return "\n\n".join(
        f"{title}\n{'-' * len(title)}\n" + "\n\n".join(map(str, elements))
        for title, elements in build_sections(reported_models, top_count, PlotRenderer())
    )
