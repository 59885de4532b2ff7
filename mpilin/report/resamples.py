"""Stability of the coefficients over resamples of the rows."""

from typing import NamedTuple

import numpy as np

from mpilin.model.contrasts import compute_contrast_resample, subtract_references
from mpilin.model.effects import choose_model_references, get_standard_deviations, list_output_names
from mpilin.model.linear import LinearModel
from mpilin.model.table import TextTable, format_name, format_number
from mpilin.report.coefficients import format_term


class CoefficientStability(NamedTuple):
    """Resample statistics of one coefficient, or of its contrast for a categorical level.

    `selection_frequency`, `low` and `high` are NaN if unknown.
    """

    name: str  # for display
    selection_frequency: float
    coefficient: float
    low: float
    high: float
    standard_deviation: float  # of the feature; 1 if unknown


def rank_by_stability(model: LinearModel, max_count: int, max_name_length: int = 60) -> list[CoefficientStability]:
    """Return up to `max_count` coefficients by descending selection frequency, with ties broken by effect size."""
    scale = get_standard_deviations(model)
    classes = list_output_names(model)
    scale = np.broadcast_to(1.0 if scale is None else scale, model.coef.shape)
    references = choose_model_references(model)
    coef = subtract_references(model.coef, references)
    frequencies, low, high = compute_contrast_resample(model, references)
    indices = np.flatnonzero(np.where(np.isnan(frequencies), coef, frequencies))
    order = np.lexsort((-np.abs(coef.flat[indices] * scale.flat[indices]), -np.nan_to_num(frequencies.flat[indices])))
    stabilities = []
    for index in indices[order[:max_count]].tolist():
        output, feature = divmod(index, model.features.count)
        name = format_term(model.features, references, feature, max_name_length)
        name += f" ({format_name(classes[output], max_name_length)})" if len(classes) > 1 else ""
        stabilities.append(
            CoefficientStability(name, *(float(values.flat[index]) for values in (frequencies, coef, low, high, scale)))
        )
    return stabilities


def build_stability_table(model: LinearModel, max_count: int) -> TextTable:
    """Return a table of the selection frequencies and 95% percentile intervals of up to `max_count` coefficients."""
    stabilities = rank_by_stability(model, max_count)
    rows = [
        [name, format_number(frequency, ".0%"), *(format_number(value, ".4g") for value in values)]
        for name, frequency, *values, _ in stabilities
    ]
    resample_count = model.get_option("resample")
    note = (
        f"over {resample_count or 'the'} refits on resamples of the rows: how often a coefficient is non-zero, "
        "and its 2.5th and 97.5th percentiles, which a penalty shrinks toward 0"
    )
    if any(np.isnan(row.selection_frequency) for row in stabilities):
        note += "; this model file stores no intervals for contrasts between levels"
    return TextTable(["term", "selected", "coefficient", "2.5%", "97.5%"], rows, note=note)
