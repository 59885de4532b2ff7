"""The coefficient table as CSV: one row per term of a linear model, or per feature of a tree."""

import csv
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from mpilin.data.shard import Features
from mpilin.model.contrasts import (
    ReferenceLevel,
    compute_contrast_resample,
    get_reference_levels,
    subtract_references,
    sum_references,
    to_reference_coding,
)
from mpilin.model.effects import (
    INTERCEPT,
    choose_model_references,
    find_unidentified_features,
    get_intercept_terms,
    list_output_names,
)
from mpilin.model.linear import LinearModel
from mpilin.model.table import INFERENCE_COLUMNS
from mpilin.model.targets import MultiTargetModel
from mpilin.model.tree import TreeModel
from mpilin.report.coefficients import find_largest_indices
from mpilin.report.reported_model import ReportedModel
from mpilin.spreadsheet import escape_formula

_CHUNK_ROWS = 1 << 16
_STANDARD_ERROR_COLUMNS = INFERENCE_COLUMNS[1:]
_RESAMPLE_COLUMNS = ("selected", "resample_low", "resample_high")
_CONTRAST_RESAMPLE_COLUMNS = ("contrast_selected", "contrast_low", "contrast_high")
_TEXT_COLUMNS = ("model", "target", "class", "term", "reference")
_COLUMN_ORDER = (
    *("model", "target", "class", "term", "coefficient", *_STANDARD_ERROR_COLUMNS, *_RESAMPLE_COLUMNS, "importance"),
    *("reference", "contrast", *_CONTRAST_RESAMPLE_COLUMNS),
)

CsvChunk = dict[str, list[Any]]  # consecutive rows, as lists keyed by column name


def _to_cells(values: np.ndarray) -> list[Any]:
    """Return `values` as a list, with "" for NaN (no estimate)."""
    cells = values.astype(object)
    cells[np.isnan(values)] = ""
    return cells.tolist()


def _iterate_feature_chunks(
    features: Features, columns: dict[str, np.ndarray], max_count: int | None, references: Sequence[ReferenceLevel] = ()
) -> Iterator[CsvChunk]:
    """Yield the rows of all features, or of the `max_count` of largest magnitude in the first of `columns`."""
    ranking_column = next(iter(columns.values()))
    feature_indices = (
        np.arange(len(ranking_column))
        if max_count is None
        else find_largest_indices(np.nan_to_num(ranking_column), max_count)
    )
    for start in range(0, len(feature_indices), _CHUNK_ROWS):
        chunk_indices = feature_indices[start : start + _CHUNK_ROWS]
        chunk = {name: _to_cells(values[chunk_indices]) for name, values in columns.items()}
        if references:
            chunk["reference"] = get_reference_levels(references, chunk_indices).tolist()
        yield {"term": list(map(features.get_name, chunk_indices.tolist())), **chunk}


def _build_coefficient_columns(
    coef: np.ndarray, references: Sequence[ReferenceLevel], has_contrasts: bool
) -> dict[str, np.ndarray]:
    """Return the columns for `_iterate_feature_chunks`, with `contrast` first for ranking if `has_contrasts`."""
    if has_contrasts:
        return {"contrast": subtract_references(coef, references), "coefficient": coef}
    return {"coefficient": coef}


def _get_inference_references(model: LinearModel, references: Sequence[ReferenceLevel], names: list[str]) -> list[str]:
    """Return the reference level of each of the inference table's term `names`, or "" if it has none."""
    levels = {
        (f"{label}: " if label else "") + model.features.get_name(index): reference.level
        for label in list_output_names(model)
        for reference in references
        for index in reference.term.indices.tolist()
    }
    return [levels.get(name, "") for name in names]


def _iterate_linear_chunks(model: LinearModel, max_count: int | None, has_contrasts: bool) -> Iterator[CsvChunk]:
    references = choose_model_references(model)
    if inference := model.inference:
        term_indices = (
            slice(None) if max_count is None else find_largest_indices(np.nan_to_num(inference["statistic"]), max_count)
        )
        chunk = {
            "term": [term.decode() for term in inference["term"][term_indices]],
            "coefficient": _to_cells(inference["estimate"][term_indices]),
        }
        chunk["contrast"] = chunk["coefficient"]  # without a penalty, every category has a baseline
        chunk["reference"] = _get_inference_references(model, references, chunk["term"])
        yield chunk | {key: _to_cells(inference[key][term_indices]) for key in _STANDARD_ERROR_COLUMNS}
        return
    recoded_model = to_reference_coding(model, references)
    resample_columns = dict(zip(_RESAMPLE_COLUMNS, model.resample, strict=True)) if model.resample else {}
    if model.resample and has_contrasts:
        resample_columns |= zip(_CONTRAST_RESAMPLE_COLUMNS, compute_contrast_resample(model, references), strict=True)
    for output, label in enumerate(list_output_names(model)):
        constant_terms = get_intercept_terms(model, output)
        chunk = {
            "class": [label] * len(constant_terms),
            "term": list(constant_terms),
            "coefficient": list(constant_terms.values()),
        }
        yield chunk | {"contrast": list(get_intercept_terms(recoded_model, output).values())}
        coef = model.coef[output].copy()
        coef[find_unidentified_features(model)] = np.nan
        columns = _build_coefficient_columns(coef, references, has_contrasts)
        columns |= {name: values.reshape(model.coef.shape)[output] for name, values in resample_columns.items()}
        for chunk in _iterate_feature_chunks(model.features, columns, max_count, references):
            yield {"class": [label] * len(chunk["term"]), **chunk}


def _iterate_target_chunks(model: MultiTargetModel, max_count: int | None, has_contrasts: bool) -> Iterator[CsvChunk]:
    references = choose_model_references(model)
    if model.inference or model.resample:
        for target in range(model.target_count):
            for chunk in _iterate_linear_chunks(model.extract_target_model(target), max_count, has_contrasts):
                row_count = len(chunk["term"])
                yield chunk | {"target": [model.get_target_name(target)] * row_count, "class": [""] * row_count}
        return
    for targets, coefs in model.iterate_chunks():
        for target, coef in enumerate(coefs, targets.start):
            name = [model.get_target_name(target)]
            intercept = float(model.intercept[target])
            contrast = intercept + float(sum_references(coef, references))
            yield {"target": name, "term": [INTERCEPT], "coefficient": [intercept], "contrast": [contrast]}
            columns = _build_coefficient_columns(coef, references, has_contrasts)
            for chunk in _iterate_feature_chunks(model.features, columns, max_count, references):
                yield {"target": name * len(chunk["term"]), **chunk}


def _iterate_chunks(reported_model: ReportedModel, max_count: int | None, has_contrasts: bool) -> Iterator[CsvChunk]:
    """Return an iterator over the CSV chunks of `reported_model`.

    `has_contrasts` is whether the file has a `contrast` column, as it does if any model has a categorical column.
    """
    if isinstance(model := reported_model.model, TreeModel):
        return _iterate_feature_chunks(model.features, {"importance": model.importances}, max_count)
    if isinstance(model, MultiTargetModel):
        return _iterate_target_chunks(model, max_count, has_contrasts)
    assert isinstance(model, LinearModel)
    return _iterate_linear_chunks(model, max_count, has_contrasts)


def _list_columns(reported_model: ReportedModel) -> list[str]:
    model = reported_model.model
    if not isinstance(model, LinearModel | MultiTargetModel):
        return ["importance"]
    has_categories = bool(choose_model_references(model))
    columns = ["coefficient", "reference", "contrast"] if has_categories else ["coefficient"]
    if isinstance(model, MultiTargetModel):
        columns.append("target")
    if model.inference:
        return [*columns, *_STANDARD_ERROR_COLUMNS]
    if model.resample:
        columns += _RESAMPLE_COLUMNS + _CONTRAST_RESAMPLE_COLUMNS if has_categories else _RESAMPLE_COLUMNS
    return ["class", *columns] if isinstance(model, LinearModel) and len(model.coef) > 1 else columns


def write_csv(path: Path, reported_models: Sequence[ReportedModel], max_count: int | None) -> None:
    """Write the coefficient table of `reported_models` to `path`; `max_count` limits the features per output."""
    used_columns = {"term", *(name for reported_model in reported_models for name in _list_columns(reported_model))}
    if len(reported_models) > 1:
        used_columns.add("model")
    header = [name for name in _COLUMN_ORDER if name in used_columns]
    with path.open("w", newline="", encoding="utf-8") as stream:
        writer = csv.writer(stream)
        writer.writerow(header)
        for reported_model in reported_models:
            for chunk in _iterate_chunks(reported_model, max_count, "contrast" in used_columns):
                row_count = len(chunk["term"])
                chunk["model"] = [reported_model.title] * row_count
                chunk |= {
                    name: list(map(escape_formula, chunk[name]))
                    for name in _TEXT_COLUMNS
                    if name in used_columns & set(chunk)
                }
                writer.writerows(zip(*(chunk.get(name, [""] * row_count) for name in header), strict=True))
