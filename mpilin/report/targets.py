"""Text and tables for a multi-target model, whose coefficients are loaded one target at a time."""

from collections.abc import Iterator, Mapping

import numpy as np

from mpilin.metrics.scoring import is_higher_better
from mpilin.model.contrasts import subtract_references
from mpilin.model.effects import choose_model_references, get_standard_deviations
from mpilin.model.table import INFERENCE_COLUMNS, TextTable, format_count, format_name, format_number
from mpilin.model.targets import MultiTargetModel
from mpilin.report.coefficients import find_largest_indices, format_term

MAX_DETAILED_TARGETS = 5  # up to this many targets get an effect table each, and no quantile table

_QUANTILES = {"min": 0, "5%": 0.05, "25%": 0.25, "median": 0.5, "75%": 0.75, "95%": 0.95, "max": 1}
# Unitless metrics come first.
_METRIC_PRIORITY = ("r2", "correlation", "f1", "auc", "log_loss", "accuracy", "loss", "rmse")
_MAX_LISTED_FEATURES = 3

ScoresByTarget = Mapping[str, np.ndarray]


def select_available_scores(scores: ScoresByTarget) -> dict[str, np.ndarray]:
    """Return the `scores` that are finite for at least one target, in `_METRIC_PRIORITY` order."""
    names = dict.fromkeys([*(name for name in _METRIC_PRIORITY if name in scores), *scores])
    return {name: scores[name] for name in names if np.isfinite(scores[name]).any()}


def describe_scores(scores: ScoresByTarget, sentence_prefix: str) -> Iterator[str]:
    """Yield sentences on the median and range, over the targets, of the highest-priority metric."""
    for name, values in list(select_available_scores(scores).items())[:1]:
        minimum, median, maximum = np.quantile(values[np.isfinite(values)], [0, 0.5, 1])
        yield (
            f"{sentence_prefix} the median target's {name} is {median:.3g}, "
            f"in a range from {minimum:.3g} to {maximum:.3g}."
        )
        if name == "r2" and (nonpositive_count := np.count_nonzero(values <= 0)):
            yield f"For {format_count(int(nonpositive_count), 'target')} it does no better than the null model."


def _get_nonzero_penalties(model: MultiTargetModel) -> dict[str, np.ndarray]:
    return {name: values for name, values in (("l1", model.l1), ("l2", model.l2)) if values.any()}


def build_quantile_table(model: MultiTargetModel, scores: ScoresByTarget, evaluation_set: str) -> TextTable:
    """Return a table of the quantiles, over the targets, of each score and non-zero penalty."""
    rows = []
    for name, values in select_available_scores({**scores, **_get_nonzero_penalties(model)}).items():
        finite_values = values[np.isfinite(values)]
        rows.append(
            [
                name,
                f"{len(finite_values):,}",
                *(f"{quantile:.4g}" for quantile in np.quantile(finite_values, [*_QUANTILES.values()])),
            ]
        )
    note = f"quantiles over the targets of {evaluation_set} scores; a constant target has no r2 or correlation"
    return TextTable(["", "targets", *_QUANTILES], rows, note=note if "r2" in scores else note.partition(";")[0])


def build_target_table(
    model: MultiTargetModel, scores: ScoresByTarget, evaluation_set: str, max_rows: int
) -> TextTable:
    """Return a table of every target's scores or, with more than `max_rows` targets, of the best and the worst."""
    scores = select_available_scores(scores)
    target_indices = np.arange(min(model.target_count, max_rows))
    note = f"{evaluation_set} scores"
    if model.target_count > max_rows and scores:
        name, values = next(iter(scores.items()))
        order = np.argsort(-values if is_higher_better(name) else values, kind="stable")
        target_indices = order[: np.count_nonzero(~np.isnan(values))]
        if len(target_indices) > max_rows:
            target_indices = np.delete(
                target_indices, np.s_[max_rows - max_rows // 2 : len(target_indices) - max_rows // 2]
            )
        note += f"; the best and the worst of {model.target_count:,} targets, by {name}"
    elif model.target_count > max_rows:
        note = f"the first {max_rows} of {model.target_count:,} targets"
    standard_deviations = get_standard_deviations(model)
    columns = scores | _get_nonzero_penalties(model)
    rows = []
    references = choose_model_references(model)
    for target in target_indices.tolist():
        coef = model.load_coef(slice(target, target + 1))[0]
        contrasts = subtract_references(coef, references)
        top_indices = find_largest_indices(
            contrasts if standard_deviations is None else contrasts * standard_deviations, _MAX_LISTED_FEATURES
        ).tolist()
        top_terms = ", ".join(
            ("+" if contrasts[index] > 0 else "-") + format_term(model.features, references, index, 24)
            for index in top_indices
        )
        cells = [format_number(values[target], ".4g") for values in columns.values()]
        rows.append([format_name(model.get_target_name(target)), *cells, f"{np.count_nonzero(coef):,}", top_terms])
    return TextTable(["target", *columns, "non-zeros", "top features"], rows, note=note)


def build_uncertainty_table(model: MultiTargetModel, max_rows: int) -> TextTable:
    """Return a table of the coefficients, over all targets, that are furthest from 0 relative to their intervals."""
    if model.inference:
        columns = {name: model.inference[name][:, -model.features.count :] for name in INFERENCE_COLUMNS}
        note = "95% confidence intervals; p-values are not adjusted for multiple tests"
    else:
        assert model.resample is not None
        columns = (model.contrast_resample or model.resample)._asdict()
        note = "how often a coefficient is non-zero over the resamples, and its 95% percentile interval"
    with np.errstate(all="ignore"):
        ratios = np.nan_to_num((columns["high"] + columns["low"]) / (columns["high"] - columns["low"]))
    references = choose_model_references(model)
    rows = []
    for flat_index in find_largest_indices(ratios.ravel(), max_rows).tolist():
        target, feature_index = divmod(flat_index, model.features.count)
        cells = [format_number(values[target, feature_index], ".4g") for values in columns.values()]
        term = format_term(model.features, [] if model.inference else references, feature_index, 40)
        rows.append([format_name(model.get_target_name(target)), term, *cells])
    return TextTable(["target", "term", *columns], rows, note=note)
