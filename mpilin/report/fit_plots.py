"""Plots of a fit: convergence, time by phase, the coefficient path and the validation curve."""

from collections.abc import Iterator, Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from mpilin.model.contrasts import ReferenceLevel, subtract_references
from mpilin.model.effects import choose_model_references, get_standard_deviations, list_output_names
from mpilin.model.linear import LinearModel, RegularisationPath
from mpilin.model.model import ValidationCurve
from mpilin.model.table import format_name
from mpilin.problem.coefficients import PathStep
from mpilin.report.coefficients import find_largest_indices, format_term
from mpilin.report.reported_model import ReportedModel
from mpilin.report.svg import FIGURE_INCHES, LIGHT_GREY, SvgPlot, add_legend, render_plot, set_log_scale

_MAX_POINTS = 1500
_MAX_LABELLED_PATHS = 12
_MAX_PATHS = 60
_PHASES = ("read", "compile", "solve", "communicate", "other")


def _downsample_indices(count: int) -> np.ndarray:
    return np.unique(np.linspace(0, count - 1, min(count, _MAX_POINTS)).round().astype(np.int64))


def _extract_history(reported_model: ReportedModel, key: str) -> np.ndarray:
    """Return downsampled (iteration, value) rows of the positive history entries `key`, excluding fold fits."""
    rows = enumerate(reported_model.model.summary.get("history", []), 1)
    history = np.array(
        [(iteration, row[key]) for iteration, row in rows if (row.get(key) or 0) > 0 and "fold" not in row]
    ).reshape(-1, 2)
    return history[_downsample_indices(len(history))]


def _draw_convergence(
    axes: Axes, reported_models: Sequence[ReportedModel], histories: dict[int, np.ndarray], key: str
) -> None:
    lines = [
        axes.plot(*history.T, ".-" if len(history) < 60 else "-", c=f"C{model_index}", lw=1.2)[0]
        for model_index, history in histories.items()
    ]
    axes.set(xlabel="iteration", ylabel="relative duality gap" if key == "gap" else key)
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
    if key == "gap":
        set_log_scale(axes, "y")
    else:
        axes.yaxis.set_major_formatter("{x:.7g}")
    if len(reported_models) > 1:
        add_legend(axes, lines, [reported_models[model_index].title for model_index in histories])


def plot_convergence(reported_models: Sequence[ReportedModel]) -> Iterator[SvgPlot]:
    """Yield plots by iteration of the duality gap for models that have one, and of the objective for the others."""
    remaining_models = dict(enumerate(reported_models))
    for key in ("gap", "objective"):
        histories = {
            model_index: history
            for model_index, reported_model in remaining_models.items()
            if len(history := _extract_history(reported_model, key)) > 1
        }
        if histories:
            history_keys = {
                name for model_index in histories for name in remaining_models[model_index].model.summary["history"][-1]
            }
            has_restarts = key == "gap" and bool(history_keys & {"class", "step"})
            caption = "Convergence, restarting at each penalty or class" if has_restarts else "Convergence"
            yield render_plot(caption, _draw_convergence, reported_models, histories, key)
        remaining_models = {
            model_index: reported_model
            for model_index, reported_model in remaining_models.items()
            if model_index not in histories
        }


def _draw_times(axes: Axes, reported_models: Sequence[ReportedModel]) -> None:
    phase_seconds = np.array(
        [
            [reported_model.model.summary["seconds"][key] for key in (*_PHASES[:-1], "total")]
            for reported_model in reported_models
        ]
    )
    phase_seconds[:, 4] -= phase_seconds[:, :3].sum(axis=1)
    phase_seconds[:, 2] -= phase_seconds[:, 3]  # the solve time includes communication
    phase_seconds = phase_seconds.clip(0)
    positions = np.arange(len(reported_models))
    starts = np.cumsum(phase_seconds, axis=1) - phase_seconds
    colours = ("#76b7b2", "#edc948", "#4e79a7", "#e15759", LIGHT_GREY)
    bars = [
        axes.barh(positions, phase_seconds[:, phase_index], 0.6, starts[:, phase_index], color=colour)
        for phase_index, colour in enumerate(colours)
    ]
    axes.figure.set_size_inches(FIGURE_INCHES[0], 0.9 + 0.4 * len(reported_models))  # type: ignore[union-attr]
    axes.set_yticks(
        positions, [reported_model.title if len(reported_models) > 1 else "" for reported_model in reported_models]
    )
    axes.set(xlabel="seconds", ylim=(len(reported_models) - 0.5, -0.5))
    add_legend(axes, bars, list(_PHASES))


def plot_times(reported_models: Sequence[ReportedModel]) -> Iterator[SvgPlot]:
    """Yield a stacked bar chart of the seconds per phase, for the models that have timings."""
    if timed_models := [
        reported_model for reported_model in reported_models if reported_model.model.summary.get("seconds")
    ]:
        yield render_plot("Time by phase", _draw_times, timed_models)


def _configure_penalty_axis(axes: Axes, name: str, penalties: np.ndarray) -> None:
    """Set a logarithmic x axis with the largest penalty on the left; symlog if the path ends at 0, as LAR's does."""
    if (penalties > 0).all():
        set_log_scale(axes, "x")
    elif (penalties > 0).any():
        linear_threshold = 10 ** np.floor(np.log10(max(penalties[penalties > 0].min(), 1e-5 * penalties.max())))
        axes.set_xscale("symlog", linthresh=linear_threshold, linscale=0.5)
        axes.xaxis.set_major_formatter("{x:g}")
        axes.set_xlim(0, 1.2 * penalties.max())
    axes.set_xlabel(f"{name} penalty")
    axes.invert_xaxis()


def _to_contrasts(step: PathStep, feature_count: int, references: Sequence[ReferenceLevel]) -> PathStep:
    if not references:
        return step
    coefficients = step.to_coefficients(feature_count)
    return PathStep.from_coefficients(coefficients._replace(coef=subtract_references(coefficients.coef, references)))


def _compute_traces(
    model: LinearModel, references: Sequence[ReferenceLevel], path: RegularisationPath, step_indices: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the flat indices of the coefficients to plot, and their standardised values at each of `step_indices`.

    The largest effects in `model` come first. The values have shape (steps, coefficients).
    """
    last_step = _to_contrasts(path.steps[-1], model.features.count, references)
    scale = get_standard_deviations(model)
    scale = np.broadcast_to(1.0 if scale is None else scale, model.coef.shape)
    last_step_indices = last_step.indices[
        find_largest_indices(last_step.values * scale.flat[last_step.indices], _MAX_PATHS)
    ]
    candidate_indices = [
        *find_largest_indices((subtract_references(model.coef, references) * scale).ravel(), _MAX_PATHS // 2),
        *last_step_indices,
    ]
    coefficient_indices = np.array(list(dict.fromkeys(map(int, candidate_indices)))[:_MAX_PATHS], np.int64)
    columns = np.full(model.coef.size, -1, np.int8)
    columns[coefficient_indices] = np.arange(len(coefficient_indices))
    values = np.zeros((len(step_indices), len(coefficient_indices)))
    for row, step_index in zip(values, step_indices, strict=True):
        step = _to_contrasts(path.steps[step_index], model.features.count, references)
        step_columns = columns[step.indices]
        row[step_columns[step_columns >= 0]] = step.values[step_columns >= 0]
    return coefficient_indices, values * scale.flat[coefficient_indices]


def _draw_path(axes: Axes, model: LinearModel, path: RegularisationPath) -> None:
    path_parameter = "l2" if path.l2[0] != path.l2[-1] else "l1"
    step_indices = _downsample_indices(len(path.steps))
    classes = list_output_names(model)
    penalties = getattr(path, path_parameter)
    references = choose_model_references(model)
    coefficient_indices, values = _compute_traces(model, references, path, step_indices)
    labelled_columns = np.argsort(-values[-1, :_MAX_LABELLED_PATHS], kind="stable")
    axes.plot(penalties[step_indices], values[:, _MAX_LABELLED_PATHS:], c=LIGHT_GREY, lw=0.6)
    for label_index, column in enumerate(labelled_columns):
        output, feature = divmod(int(coefficient_indices[column]), model.features.count)
        name = format_term(model.features, references, feature, 26)
        if len(classes) > 1:
            name += f" ({format_name(classes[output], 18)})"
        axes.plot(penalties[step_indices], values[:, column], c=f"C{label_index}", lw=1.4)
        axes.annotate(
            name,
            (penalties[-1], values[-1, column]),
            (1.08, 1 - (label_index + 0.5) / len(labelled_columns)),
            textcoords="axes fraction",
            color=f"C{label_index}",
            size=8.5,
            va="center",
            arrowprops={"arrowstyle": "-", "color": f"C{label_index}", "lw": 0.5, "ls": ":", "relpos": (0, 0.5)},
        )
    if model.curve:
        axes.axvline(model.curve.path_values[model.curve.selected_index], c="k", lw=0.8, ls="--")
    axes.figure.subplots_adjust(right=0.75)
    axes.set_ylabel("coefficient" if get_standard_deviations(model) is None else "coefficient x standard deviation")
    _configure_penalty_axis(axes, path_parameter, penalties)


def plot_coefficient_path(model: LinearModel) -> Iterator[SvgPlot]:
    """Yield a plot of the largest coefficients against the penalty, if `model` has a path of several steps."""
    if model.path and len(model.path.steps) > 1:
        nonzero_count = len(model.path.steps[-1].indices)
        caption = "Coefficient path"
        if nonzero_count > _MAX_PATHS:
            caption += f": {_MAX_PATHS} of the largest among {nonzero_count:,}"
        if model.curve:
            caption += ". The dashed line is the chosen penalty"
        yield render_plot(caption, _draw_path, model, model.path)


def _draw_curve(axes: Axes, curve: ValidationCurve) -> None:
    step_indices = np.union1d(_downsample_indices(len(curve.path_values)), [curve.selected_index])
    path_values = curve.path_values[step_indices]
    mean = curve.mean[step_indices]
    error = curve.error[step_indices]
    axes.fill_between(path_values, mean - error, mean + error, color="C0", alpha=0.2, lw=0)
    axes.plot(path_values, mean, c="C0")
    axes.axvline(curve.path_values[curve.selected_index], c="k", lw=0.8, ls="--")
    axes.plot(curve.path_values[curve.selected_index], curve.mean[curve.selected_index], "o", c="C3")
    axes.set(xlabel=curve.path_parameter, ylabel=f"held-out {curve.score}")
    if curve.path_parameter == "leaves":
        set_log_scale(axes, "x")
    else:
        _configure_penalty_axis(axes, curve.path_parameter, curve.path_values)


def plot_validation_curve(curve: ValidationCurve | None) -> Iterator[SvgPlot]:
    """Yield a plot of the held-out score against the penalty or leaf count, if `curve` has several steps."""
    if curve and len(curve.path_values) > 1:
        method_name = "Cross-validation, with one standard error" if curve.error.any() else "Validation"
        yield render_plot(
            f"{method_name}. Chosen: {curve.path_parameter} = {curve.path_values[curve.selected_index]:.6g}",
            _draw_curve,
            curve,
        )
