"""Feature and column importances, and effect sizes derived from a linear model's coefficients."""

from collections.abc import Callable, Mapping

import numpy as np

from mpilin.data.terms import Term, list_terms
from mpilin.model.contrasts import ReferenceLevel, choose_references, get_reference_levels, subtract_references
from mpilin.model.linear import LinearModel
from mpilin.model.model import Model
from mpilin.model.targets import MultiTargetModel
from mpilin.model.tree import TreeModel

INTERCEPT = "(intercept)"


def list_output_names(model: LinearModel) -> list[str]:
    """Return the class name of each row of `model.coef`, or [""] for a single-output model."""
    return [""] if len(model.coef) == 1 or model.classes is None else list(map(str, model.classes))


def get_intercept_terms(model: LinearModel, output_index: int) -> dict[str, float]:
    """Return the intercept of output `output_index`, or an ordinal model's cutpoints, by term name.

    A survival model has neither, since its baseline hazard replaces them.
    """
    if model.is_survival:
        return {}
    if model.cutpoints is None or model.classes is None:
        return {INTERCEPT: float(model.intercept[output_index])}
    pairs = zip(model.classes[:-1], model.classes[1:], model.cutpoints.tolist(), strict=True)
    return {f"{low}|{high}": cutpoint for low, high, cutpoint in pairs}


def get_standard_deviations(model: Model) -> np.ndarray | None:
    """Return the features' standard deviations in the training data, or None if they are unknown.

    Release 0.1 stored those of a table in its schema.
    """
    if model.training and model.training.deviations is not None:
        return model.training.deviations
    rounded = (model.features.schema or {}).get("spreads")
    return None if rounded is None else np.array(rounded, np.float64)


def choose_model_references(model: Model, preferred_levels: Mapping[str, str] | None = None) -> list[ReferenceLevel]:
    """Return the reference level of each of a linear `model`'s categories."""
    counts = model.training.counts if model.training else None
    if counts is None and model.features.schema and (scale := get_standard_deviations(model)) is not None:
        counts = scale**2 * model.summary.get("rows", 0)  # a rare level's frequency is about its indicator's variance
    return choose_references(model.features, counts, preferred_levels)


def find_unidentified_features(model: Model) -> np.ndarray:
    """Return the indices of the features that have no estimate, for which `coef` stores 0."""
    names = set(model.summary.get("not_identified") or ())
    feature_count = model.features.count if names else 0
    return np.array(
        [feature_index for feature_index in range(feature_count) if model.features.get_name(feature_index) in names],
        np.int64,
    )


def get_ratio_name(model: LinearModel) -> str | None:
    """Return the name of exp(coefficient), such as "odds ratio", or None if it has no such interpretation.

    In a multiclass model, it is an odds ratio only if the first class is a baseline with all-zero coefficients.
    """
    if model.link == "logit" and (len(model.coef) == 1 or not model.coef[0].any()):
        return "odds ratio"
    if model.is_survival:
        return "hazard ratio"
    if model.link == "log":
        return "ratio of means" if model.name in ("gamma", "tweedie") else "rate ratio"
    return None


def _centre_over_classes(coef: np.ndarray) -> np.ndarray:
    """Subtract the mean over classes from `coef`, since a shift common to all classes changes no prediction."""
    return coef - coef.mean(axis=0) if len(coef) > 1 else coef


def _average_over_targets(
    model: MultiTargetModel, compute_magnitudes: Callable[[np.ndarray], np.ndarray]
) -> np.ndarray:
    """Return the mean over targets of `compute_magnitudes(coef)`.

    Targets have different units, so each target's magnitudes are first normalised to sum to 1.
    """
    total = np.zeros(1)
    for _, coef in model.iterate_chunks():
        magnitudes = compute_magnitudes(coef)
        total = total + (magnitudes / np.maximum(magnitudes.sum(axis=1, keepdims=True), np.finfo(float).tiny)).sum(
            axis=0
        )
    return total / model.target_count


def compute_feature_importances(model: Model) -> np.ndarray:
    """Return the importance of each feature of `model`.

    For a linear model, it is the standard deviation of the feature's contribution to the margin, or the coefficient's
    magnitude if the features' standard deviations are unknown.
    """
    if isinstance(model, TreeModel):
        return model.importances
    scale = get_standard_deviations(model)
    if isinstance(model, MultiTargetModel):
        return _average_over_targets(model, lambda coef: np.abs(coef if scale is None else coef * scale))
    assert isinstance(model, LinearModel)
    magnitudes = np.sqrt((_centre_over_classes(model.coef) ** 2).mean(axis=0))
    return magnitudes if scale is None else magnitudes * scale


def _compute_column_deviations(model: Model, columns: list[Term], scale: np.ndarray) -> np.ndarray:
    """Return the standard deviation of each column's contribution to the margin.

    `scale` holds the features' standard deviations.
    """
    references = choose_model_references(model)
    means = model.training.means if model.training else None

    def compute_variances(coef: np.ndarray, column: Term) -> np.ndarray:
        coef = coef[:, column.indices]
        if not column.is_categorical or means is None:
            return coef**2 @ scale[column.indices] ** 2
        frequencies = means[column.indices]  # the mean of an indicator
        return np.maximum(coef**2 @ frequencies - (coef @ frequencies) ** 2, 0)

    def compute_magnitudes(coef: np.ndarray) -> np.ndarray:
        contrasts = subtract_references(coef, references)
        return np.sqrt(np.column_stack([compute_variances(contrasts, column) for column in columns]))

    if isinstance(model, MultiTargetModel):
        return _average_over_targets(model, compute_magnitudes)
    assert isinstance(model, LinearModel)
    return np.sqrt((compute_magnitudes(_centre_over_classes(model.coef)) ** 2).mean(axis=0))


def compute_column_importances(model: Model) -> tuple[Callable[[int], str], np.ndarray] | None:
    """Return a function from source column index to name, and each column's fraction of the total importance.

    Return None for a linear model whose features' standard deviations are unknown.
    """
    get_name: Callable[[int], str] = model.features.get_name
    if isinstance(model, TreeModel):
        magnitudes = compute_feature_importances(model)
    elif (scale := get_standard_deviations(model)) is None:
        return None
    elif model.features.schema:
        columns = list_terms(model.features)
        get_name = [column.name for column in columns].__getitem__
        magnitudes = _compute_column_deviations(model, columns, scale)
    else:
        magnitudes = compute_feature_importances(model)
    return get_name, magnitudes / (magnitudes.sum() or 1)


def compute_effects(model: LinearModel, output_index: int, feature_indices: np.ndarray) -> dict[str, np.ndarray]:
    """Return the effect sizes of `feature_indices` for output `output_index`, as arrays by column name.

    `coefficient` is the stored value. `contrast` is that minus the coefficient of the `reference` level, and is the
    basis of `per_sd`, `ratio` and `ratio_per_sd`. `rows` is the level's training row count. Columns that are unknown
    are omitted, and a model without categories has no `contrast`, `reference` or `rows`.
    """
    references = choose_model_references(model)
    is_unidentified = np.isin(feature_indices, find_unidentified_features(model))
    contrast = np.where(
        is_unidentified, np.nan, subtract_references(model.coef[output_index], references)[feature_indices]
    )
    columns = {"coefficient": np.where(is_unidentified, np.nan, model.coef[output_index, feature_indices])}
    if references:
        columns |= {"contrast": contrast, "reference": get_reference_levels(references, feature_indices)}
    if (scale := get_standard_deviations(model)) is not None:
        columns["per_sd"] = contrast * scale[feature_indices]
    if get_ratio_name(model):
        with np.errstate(over="ignore"):
            columns["ratio"] = np.exp(contrast)
            if scale is not None:
                columns["ratio_per_sd"] = np.exp(columns["per_sd"])
    if references and model.training and model.training.counts is not None:
        columns["rows"] = np.where(columns["reference"] != "", model.training.counts[feature_indices], np.nan)
    return columns
