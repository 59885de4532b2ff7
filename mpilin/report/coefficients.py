"""Tables of effects and importances, computed in a constant number of passes over the coefficients."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain

import numpy as np

from mpilin.data.shard import Features
from mpilin.data.terms import Term
from mpilin.model import effects
from mpilin.model.contrasts import ReferenceLevel, get_reference_levels, to_reference_coding
from mpilin.model.effects import (
    choose_model_references,
    get_intercept_terms,
    get_standard_deviations,
    list_output_names,
)
from mpilin.model.linear import LinearModel
from mpilin.model.model import Model
from mpilin.model.table import MAX_UNCOLLAPSED_LEVELS, NO_ESTIMATE, TextTable, format_name, format_number
from mpilin.model.targets import MultiTargetModel
from mpilin.model.tree import TreeModel

_MAX_CLASSES = 30
_MIN_TERMS_PER_CLASS = 5
_MAX_VISIBLE_LEVELS = 3  # of a collapsed category
_FORMAT_SPECS = {
    "per_sd": ".3g",
    "coefficient": ".6g",
    "ratio": ".4g",
    "low": ".4g",
    "high": ".4g",
    "ratio_per_sd": ".4g",
    "rows": ",.0f",
}

TermKey = tuple[str, str, str]  # (class, term name, reference level); each is "" if not applicable
TableRow = dict[str, str]  # cells by column


def find_largest_indices(values: np.ndarray, max_count: int) -> np.ndarray:
    """Return the indices of up to `max_count` non-zero `values` by descending magnitude; ties keep index order."""
    magnitudes = np.abs(values)
    indices = np.flatnonzero(magnitudes)
    if len(indices) > max_count:
        threshold = np.partition(magnitudes[indices], -max_count)[-max_count]
        indices = np.concatenate(
            [np.flatnonzero(magnitudes > threshold), np.flatnonzero(magnitudes == threshold)[:max_count]]
        )
    return indices[np.argsort(-magnitudes[indices], kind="stable")[:max_count]]


def format_term(features: Features, references: Sequence[ReferenceLevel], index: int, max_length: int = 60) -> str:
    """Return the display name of feature `index`, followed by its reference level if it is a categorical level."""
    name = format_name(features.get_name(index), max_length)
    level = get_reference_levels(references, np.array([index]))[0]
    return f"{name} vs {format_name(level, max_length)}" if level else name


def compute_standardised_effects(model: LinearModel, output_index: int) -> np.ndarray:
    """Return the coefficients of `output_index` times the features' standard deviations, if those are known.

    Coefficients are ranked by these values.
    """
    standard_deviations = get_standard_deviations(model)
    return model.coef[output_index] if standard_deviations is None else model.coef[output_index] * standard_deviations


def _select_top_features(
    model: LinearModel, references: Sequence[ReferenceLevel], output_index: int, max_count: int
) -> tuple[np.ndarray, list[Term]]:
    """Return the feature indices to show, and the collapsed levels of each category with many levels."""
    max_count = max(max_count // min(len(model.coef), _MAX_CLASSES), min(max_count, _MIN_TERMS_PER_CLASS))
    effect_sizes = compute_standardised_effects(model, output_index)
    large_categories = [
        term for term, *_ in references if np.count_nonzero(effect_sizes[term.indices]) > MAX_UNCOLLAPSED_LEVELS
    ]
    if not large_categories or np.count_nonzero(effect_sizes) <= max_count:
        return find_largest_indices(effect_sizes, max_count), []
    effect_sizes = effect_sizes.copy()
    for category in large_categories:
        effect_sizes[
            np.delete(category.indices, find_largest_indices(effect_sizes[category.indices], _MAX_VISIBLE_LEVELS))
        ] = 0
    top_indices = find_largest_indices(effect_sizes, max_count)
    excluded_indices = [
        *top_indices,
        *(reference.feature_index for reference in references if reference.feature_index is not None),
    ]
    return top_indices, [
        category._replace(indices=np.setdiff1d(category.indices, excluded_indices))
        for category in large_categories[:max_count]
    ]


def _compute_ratio_intervals(model: LinearModel, label: str, names: list[str]) -> dict[str, np.ndarray]:
    if not (model.inference and effects.get_ratio_name(model)):
        return {}
    index_by_term = {term.decode(): index for index, term in enumerate(model.inference["term"])}
    term_indices = [index_by_term.get(f"{label}: {name}" if label else name, -1) for name in names]
    with np.errstate(over="ignore"):
        return {bound: np.exp(np.append(model.inference[bound], np.nan)[term_indices]) for bound in ("low", "high")}


def _format_cell(key: str, value: float) -> str:
    """Format `value` for the column `key`; a ratio near 1 gets enough digits to distinguish it from 1."""
    if key in ("ratio", "low", "high") and 1e-9 < abs(value - 1) < 0.01:
        return f"{value:.{2 - int(np.log10(abs(value - 1)))}f}"
    return format_number(value, _FORMAT_SPECS[key])


def _build_collapsed_row(model: LinearModel, output_index: int, category: Term) -> TableRow:
    effect_columns = effects.compute_effects(model, output_index, category.indices)
    row = {"term": f"{format_name(category.name)}: {len(category.indices):,} more levels"}
    row["reference"] = format_name(effect_columns["reference"][0])
    row |= {
        key: f"{np.nanmin(effect_columns[key]):.3g} to {np.nanmax(effect_columns[key]):.3g}"
        for key in ("coefficient", "ratio")
        if key in effect_columns
    }
    return row | (
        {"rows": format_number(effect_columns["rows"].sum(), _FORMAT_SPECS["rows"])} if "rows" in effect_columns else {}
    )


def _iterate_effect_rows(
    model: LinearModel, references: Sequence[ReferenceLevel], output_index: int, label: str, max_count: int
) -> Iterator[TableRow]:
    for name, value in list(get_intercept_terms(model, output_index).items())[:_MAX_CLASSES]:
        yield {"term": format_name(name), "coefficient": format_number(value, _FORMAT_SPECS["coefficient"])}
    top_indices, collapsed_categories = _select_top_features(model, references, output_index, max_count)
    names = list(map(model.features.get_name, top_indices.tolist()))
    effect_columns = effects.compute_effects(model, output_index, top_indices) | _compute_ratio_intervals(
        model, label, names
    )
    levels = get_reference_levels(references, top_indices)
    for index, name in enumerate(names):
        cells = {key: _format_cell(key, effect_columns[key][index]) for key in _FORMAT_SPECS if key in effect_columns}
        yield {"term": format_name(name), "reference": format_name(levels[index]), **cells}
    yield from (_build_collapsed_row(model, output_index, category) for category in collapsed_categories)
    for feature in effects.find_unidentified_features(model)[:max_count].tolist():
        yield {"term": format_name(model.features.get_name(feature)), "coefficient": NO_ESTIMATE}


def build_effect_table(model: LinearModel, max_count: int) -> TextTable:
    """Return a table of the intercepts and about `max_count` largest effects, with levels as reference contrasts."""
    references = choose_model_references(model)
    model = to_reference_coding(model, references)
    cells_by_row = [
        {"class": format_name(label), **cells}
        for output, label in enumerate(list_output_names(model)[:_MAX_CLASSES])
        for cells in _iterate_effect_rows(model, references, output, label, max_count)
    ]
    headers = {"per_sd": "per SD", "ratio": effects.get_ratio_name(model) or "", "low": "95% CI lower"}
    headers |= {"high": "95% CI upper", "ratio_per_sd": "ratio per SD"}
    keys = [
        key for key in ("class", "term", "reference", *_FORMAT_SPECS) if any(cells.get(key) for cells in cells_by_row)
    ]
    rows = [[cells.get(key, "") for key in keys] for cells in cells_by_row]
    name_count = sum(key not in _FORMAT_SPECS for key in keys)
    return TextTable(
        [headers.get(key, key) for key in keys],
        rows,
        name_column_count=name_count,
        note=_format_note([model], [references]),
    )


def _find_feature_indices(features: Features, names: set[str]) -> dict[str, int]:
    if features.names:
        return {name: index for index, name in enumerate(features.names) if name in names} if names else {}
    parsed_indices = (int(name[1:]) for name in names if name[1:].isdecimal() and len(name) < 12)
    return {features.get_name(index): index for index in parsed_indices if index < features.count}


def _match_coefficients(
    model: LinearModel, references: Sequence[ReferenceLevel], keys: Iterable[TermKey]
) -> dict[TermKey, tuple[str, float]]:
    """Return (formatted coefficient, effect size) for each of `keys` that `model` has with the same reference level."""
    output_by_label = {label: output for output, label in enumerate(list_output_names(model))}
    index_by_name = _find_feature_indices(model.features, {name for _, name, _ in keys})
    standard_deviations = get_standard_deviations(model)
    levels = dict(
        zip(
            index_by_name,
            get_reference_levels(references, np.array(list(index_by_name.values()), np.int64)),
            strict=True,
        )
    )
    unidentified_names = set(model.summary.get("not_identified") or ())
    matches = {}
    for label, name, level in keys:
        if label in output_by_label and levels.get(name) == level:
            coef = float(model.coef[output_by_label[label], index_by_name[name]])
            effect_size = (
                abs(coef) if standard_deviations is None else abs(coef) * standard_deviations[index_by_name[name]]
            )
            matches[label, name, level] = NO_ESTIMATE if name in unidentified_names else f"{coef:.6g}", effect_size
        elif label in output_by_label and name in (
            constant_terms := get_intercept_terms(model, output_by_label[label])
        ):
            matches[label, name, level] = f"{constant_terms[name]:.6g}", np.inf
    return matches


def _choose_common_references(models: Sequence[LinearModel]) -> list[list[ReferenceLevel]]:
    """Return each model's reference levels, preferring any model's baseline and then the earliest model's choice."""
    preferred_levels: dict[str, str] = {}
    candidates = [reference for model in models for reference in choose_model_references(model)]
    for reference in sorted(candidates, key=lambda reference: reference.feature_index is not None):
        preferred_levels.setdefault(reference.term.name, reference.level)
    return [choose_model_references(model, preferred_levels) for model in models]


def build_comparison_table(models: Sequence[LinearModel], headers: Sequence[str], max_count: int) -> TextTable:
    """Return a table of each model's largest effects, with the other models' coefficients matched by name."""
    keys: list[TermKey] = []
    references_by_model = _choose_common_references(models)
    models = list(map(to_reference_coding, models, references_by_model))
    for model, references in zip(models, references_by_model, strict=True):
        for output, label in enumerate(list_output_names(model)[:_MAX_CLASSES]):
            keys += [(label, name, "") for name in list(get_intercept_terms(model, output))[:_MAX_CLASSES]]
            indices = _select_top_features(model, references, output, max_count)[0]
            levels = get_reference_levels(references, indices)
            keys += [
                (label, model.features.get_name(index), level) for index, level in zip(indices, levels, strict=True)
            ]
    columns = [_match_coefficients(*pair, keys) for pair in zip(models, references_by_model, strict=True)]
    effect_sizes = {key: max(column[key][1] for column in columns if key in column) for key in keys}
    label_order = {label: index for index, label in enumerate(dict.fromkeys(label for label, *_ in keys))}
    key_columns = slice(0 if any(label_order) else 1, 3 if any(references_by_model) else 2)
    rows = [
        [
            *map(format_name, key[key_columns]),
            *(column[key][0] if key in column else "" for column in columns),
            format_number(effect_sizes[key], ".3g"),
        ]
        for key in sorted(effect_sizes, key=lambda key: (label_order[key[0]], -effect_sizes[key]))
    ]
    ranking_header = (
        "largest per SD" if any(get_standard_deviations(model) is not None for model in models) else "largest"
    )
    names = ("class", "term", "reference")[key_columns]
    return TextTable(
        [*names, *headers, ranking_header],
        rows,
        name_column_count=len(names),
        note=_format_note(models, references_by_model),
    )


def _format_references(model: LinearModel, references: Sequence[ReferenceLevel]) -> Iterator[str]:
    training = model.training
    for term, level, feature_index in references:
        if training and training.rows and training.counts is not None:
            counts = training.counts
            row_count = training.rows - counts[term.indices].sum() if feature_index is None else counts[feature_index]
            yield f"{term.name}={level} ({row_count:,.0f} rows)"
        else:
            yield f"{term.name}={level}"


def _describe_sign(model: LinearModel) -> str:
    if model.is_survival:
        return "positive values increase the hazard"
    if model.classes is None:
        return ""
    if model.cutpoints is not None:
        return f"positive values favour the higher classes, up to {format_name(model.classes[-1])}"
    if len(model.coef) == 1:
        return f"positive values favour the class {format_name(model.classes[-1])}"
    return f"odds are against the class {format_name(model.classes[0])}" if effects.get_ratio_name(model) else ""


def _format_note(models: Sequence[LinearModel], references_by_model: Sequence[Sequence[ReferenceLevel]]) -> str:
    notes = ["coefficients are in the features' own units"]
    if any(get_standard_deviations(model) is not None for model in models):
        notes.append("ranked by |per SD|, the effect of an increase of one standard deviation")
    else:
        notes.append("ranked by magnitude")
    if any((model.features.schema or {}).get("times") for model in models):
        notes.append("dates and durations are in days")
    if len(directions := set(map(_describe_sign, models))) == 1:
        notes += filter(None, directions)
    if levels := dict.fromkeys(chain.from_iterable(map(_format_references, models, references_by_model))):
        notes.append(f"levels are contrasts with their reference: {format_name(', '.join(levels), 400)}")
    if any(len(model.coef) > _MAX_CLASSES for model in models):
        notes.append(f"for the first {_MAX_CLASSES} classes")
    return "; ".join(notes)


def rank_columns(model: Model, max_count: int) -> dict[str, float]:
    """Return the importance shares of the `max_count` most important columns, by name.

    The result is empty if importances are unavailable, or for a single-output linear model of an array, whose effect
    table gives the same ranking.
    """
    if isinstance(model, LinearModel) and len(model.coef) == 1 and not model.features.schema:
        return {}
    if (importances := effects.compute_column_importances(model)) is None:
        return {}
    get_name, shares = importances
    return {get_name(index): float(shares[index]) for index in find_largest_indices(shares, max_count).tolist()}


def build_importance_table(model: Model, importances: dict[str, float]) -> TextTable:
    """Return a table with bars of `importances`, as returned by `rank_columns`."""
    description = (
        "the total impurity decrease"
        if isinstance(model, TreeModel)
        else "the standard deviations of the columns' contributions to the margin"
    )
    if isinstance(model, MultiTargetModel):
        description += ", with all targets weighted equally"
    rows = [[format_name(name), f"{share:.2%}"] for name, share in importances.items()]
    header = "feature"
    note = f"shares of {description}"
    if model.features.schema:
        header = "column"
        note = f"{note}; a category counts as one"
    return TextTable([header, "importance"], rows, note=note, bar_lengths=list(importances.values()))
