"""Contrasts of a categorical column's coefficients with a reference level.

A penalised fit has an indicator for every level, so only differences between a category's coefficients are effects.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from mpilin.data.shard import Features
from mpilin.data.terms import Term, list_terms
from mpilin.model.linear import LinearModel, ResampleStatistics

_MIN_RELATIVE_FREQUENCY = 0.05  # minimum row count of a reference level, relative to the most frequent level's
_MIN_REFERENCE_ROWS = 10  # capped at half the row count of the most frequent level


class ReferenceLevel(NamedTuple):
    """The reference `level` of the category `term`."""

    term: Term
    level: str
    feature_index: int | None  # None for a baseline, which has no indicator


def _choose_level_index(counts: np.ndarray | None) -> int:
    """Return 0, or the index of the largest of `counts` if the first level is rare."""
    if counts is None:
        return 0
    min_count = max(_MIN_RELATIVE_FREQUENCY * counts.max(), min(_MIN_REFERENCE_ROWS, counts.max() / 2))
    return 0 if counts[0] >= min_count else int(counts.argmax())


def choose_references(
    features: Features, counts: np.ndarray | None, preferred_levels: Mapping[str, str] | None = None
) -> list[ReferenceLevel]:
    """Return each category's reference: its baseline, or its entry in `preferred_levels`, or else its first level.

    A rare first level is replaced by the most frequent one. `counts` holds each feature's number of training rows,
    as `TrainingStatistics.counts` does.
    """
    schema = features.schema
    if not schema:
        return []
    references = []
    for term in (term for term in list_terms(features) if term.is_categorical):
        if term.name in schema["baseline"]:
            references.append(ReferenceLevel(term, schema["baseline"][term.name], None))
            continue
        levels = schema["levels"][term.name]
        if (preferred_level := (preferred_levels or {}).get(term.name)) in levels:
            level_index = levels.index(preferred_level)
        else:
            level_index = _choose_level_index(None if counts is None else counts[term.indices])
        references.append(ReferenceLevel(term, levels[level_index], int(term.indices[level_index])))
    return references


def subtract_references(coef: np.ndarray, references: Sequence[ReferenceLevel]) -> np.ndarray:
    """Return `coef`, whose last axis is the features, with each level's coefficient minus its reference's."""
    pairs = [(term.indices, feature_index) for term, _, feature_index in references if feature_index is not None]
    contrasts = coef.copy() if pairs else coef
    for level_indices, feature_index in pairs:
        contrasts[..., level_indices] -= coef[..., [feature_index]]
    return contrasts


def sum_references(coef: np.ndarray, references: Sequence[ReferenceLevel]) -> np.ndarray:
    """Return the part of the margin that `subtract_references` moves from each row of `coef` to its intercept."""
    indices = [reference.feature_index for reference in references if reference.feature_index is not None]
    return coef[..., indices].sum(axis=-1)


def to_reference_coding(model: LinearModel, references: Sequence[ReferenceLevel]) -> LinearModel:
    """Return an equivalent model whose `references` have coefficient 0. Its path and resamples are not converted."""
    coef = subtract_references(model.coef, references)
    shift = sum_references(model.coef, references)
    if model.cutpoints is not None:
        return replace(model, coef=coef, cutpoints=model.cutpoints - shift)
    return replace(model, coef=coef, intercept=model.intercept + shift)


def compute_contrast_resample(model: LinearModel, references: Sequence[ReferenceLevel]) -> ResampleStatistics:
    """Return the resample statistics of the contrasts, shaped like `coef`, with NaN where they are unknown.

    A level's own statistics are those of its contrast only if the reference's coefficient is 0 in every refit.
    """
    assert model.resample is not None
    if model.contrast_resample:
        return model.contrast_resample
    selected, low, high = (values.reshape(model.coef.shape).astype(np.float64) for values in model.resample)
    for term, _, feature_index in references:
        if feature_index is not None:
            unknown_indices = np.ix_(selected[:, feature_index] > 0, term.indices)
            for values in (selected, low, high):
                values[unknown_indices] = np.nan
                values[:, feature_index] = 0
    return ResampleStatistics(selected, low, high)


def get_reference_levels(references: Sequence[ReferenceLevel], feature_indices: np.ndarray) -> np.ndarray:
    """Return the reference level of each of `feature_indices`, or "" for a feature that is not an indicator."""
    levels = np.array([*(reference.level for reference in references), ""], object)
    starts = np.array([reference.term.indices[0] for reference in references], np.int64)
    stops = np.array([*(reference.term.indices[-1] + 1 for reference in references), 0])
    positions = np.searchsorted(starts, feature_indices, "right") - 1
    return levels[np.where(feature_indices < stops[positions], positions, -1)]
