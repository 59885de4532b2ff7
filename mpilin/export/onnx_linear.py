"""ONNX graphs of linear models, which mirror `mpilin.model.linear.predict_from_margins`."""

from functools import reduce

import numpy as np

from mpilin.data.terms import list_terms
from mpilin.errors import InputError
from mpilin.export import onnx_inputs
from mpilin.export.graph import GraphBuilder, to_tensor_type
from mpilin.io.tables.encoding import MISSING_LEVEL
from mpilin.model.absorbed import AbsorbedEffects
from mpilin.model.linear import LinearModel
from mpilin.model.targets import MultiTargetModel

AnyLinearModel = LinearModel | MultiTargetModel


def _build_categorical_term(graph: GraphBuilder, model: AnyLinearModel, name: str, coef: np.ndarray) -> str:
    """Return the contribution of the categorical column `name` to the margins.

    Each code selects a row of a coefficient table, whose last row is zero for the baseline and for unseen levels.
    """
    assert model.features.schema
    baseline = model.features.schema["baseline"].get(name)
    levels = [level for level in model.features.schema["levels"][name] if level != baseline]
    zero_row_index = len(levels)
    missing_code = levels.index(MISSING_LEVEL) if MISSING_LEVEL in levels else zero_row_index
    codes = onnx_inputs.add_categorical_input(
        graph, model, name, levels if baseline is None else [*levels, baseline], missing_code, zero_row_index
    )
    return graph.Gather(np.vstack([coef.T, np.zeros(len(coef))]), codes)


def _build_table_terms(graph: GraphBuilder, model: AnyLinearModel, coef: np.ndarray) -> list[str]:
    """Return the terms that sum to `X @ coef.T` for a table.

    Every column is declared as an input, even a single-level category that produced no feature.
    """
    schema = model.features.schema
    assert schema
    indices_by_column = {term.name: term.indices for term in list_terms(model.features)}
    margin_terms = []
    columns = []
    numeric_indices = []
    for name, mean in zip(schema["columns"], schema["means"], strict=True):
        if name in schema["levels"]:
            margin_terms.append(_build_categorical_term(graph, model, name, coef[:, indices_by_column.get(name, [])]))
        else:
            columns.append(graph.as_column(onnx_inputs.add_numeric_input(graph, model, name, mean)))
            numeric_indices.append(indices_by_column[name][0])
    if columns:
        margin_terms.append(graph.MatMul(graph.Concat(*columns, axis=1), coef[:, numeric_indices].T))
    return margin_terms


def _build_absorbed_term(
    graph: GraphBuilder, model: LinearModel, name: str, levels: np.ndarray, effects: np.ndarray
) -> str:
    """Return the fixed effect of the absorbed column `name` for each row; an unseen level gives 0."""
    unseen_code = len(levels)
    if levels.dtype.kind == "U":
        codes = onnx_inputs.add_categorical_input(graph, model, name, levels.tolist(), unseen_code, unseen_code)
    elif (levels == np.round(levels)).all() and np.abs(levels).max() < 2**63:
        lookup_table = {int(level): code for code, level in enumerate(levels.tolist())}
        codes = graph.add_lookup(graph.add_input(name, np.int64), lookup_table, unseen_code)
    else:
        raise InputError(f"ONNX lookups require text or 64-bit integers, and the levels of {name} are neither")
    return graph.as_column(graph.Gather(np.append(effects, 0), codes))


def _build_margins(graph: GraphBuilder, model: AnyLinearModel, coef: np.ndarray) -> str:
    """Return the margins, of shape (rows, outputs)."""
    if model.features.schema:
        margin_terms = _build_table_terms(graph, model, coef)
    else:
        margin_terms = [graph.MatMul(onnx_inputs.add_matrix_input(graph, model), coef.T)]
    if isinstance(model, LinearModel) and isinstance(absorbed := model.components.get("absorbed"), AbsorbedEffects):
        margin_terms += [
            _build_absorbed_term(graph, model, *absorbed_column)
            for absorbed_column in zip(absorbed.names, absorbed.levels, absorbed.effects, strict=True)
        ]
    if offset := onnx_inputs.add_offset_input(graph, model):
        margin_terms.append(graph.as_column(offset))
    return graph.Add(reduce(graph.Add, margin_terms), model.intercept)


def _build_sigmoid(graph: GraphBuilder, values: str) -> str:
    """Return `1 / (1 + exp(-values))`. Runtimes approximate the Sigmoid operator and lose small probabilities."""
    return graph.Div(1.0, graph.Add(1.0, graph.Exp(graph.Neg(values))))


def _build_probabilities(graph: GraphBuilder, model: LinearModel, margins: str) -> str:
    if model.cutpoints is not None:
        upper_cdf = _build_sigmoid(graph, graph.Sub(np.append(model.cutpoints, np.inf), margins))
        lower_cdf = _build_sigmoid(graph, graph.Sub(np.append(-np.inf, model.cutpoints), margins))
        return graph.Sub(upper_cdf, lower_cdf)
    if len(model.coef) > 1:
        return graph.Softmax(margins, axis=1)
    return _build_sigmoid(graph, graph.Mul(margins, [-1.0, 1.0]))


def _build_means(graph: GraphBuilder, model: AnyLinearModel, margins: str) -> str:
    if model.link not in ("identity", "log"):
        raise InputError(f"ONNX export does not support regression with a {model.link} link")
    return graph.Exp(margins) if model.link == "log" else margins


def build_target_predictions(
    graph: GraphBuilder, model: MultiTargetModel, threshold: float | None
) -> tuple[str, str | None]:
    """Return the predictions and second-class probabilities (or None), each of shape (rows, targets).

    A classifier's predictions are indices into the flattened (targets, 2) array of classes.
    """
    graph.check_capacity(8 * model.target_count * model.features.count)
    margins = _build_margins(graph, model, model.load_coef(slice(0, model.target_count)))
    if model.target_classes is None:
        return _build_means(graph, model, margins), None
    probability = _build_sigmoid(graph, margins) if model.link == "logit" else None
    is_positive = graph.Greater(probability if probability and threshold is not None else margins, threshold or 0.0)
    return graph.Add(
        graph.Cast(is_positive, to=to_tensor_type(np.int64)), 2 * np.arange(model.target_count)
    ), probability


def build_predictions(graph: GraphBuilder, model: LinearModel, threshold: float | None) -> tuple[str, str | None]:
    """Return the predicted means or class indices, and the class probabilities or None if the model has none."""
    margins = _build_margins(graph, model, model.coef)
    if model.classes is None:
        return graph.Squeeze(_build_means(graph, model, margins), [1]), None
    probability = _build_probabilities(graph, model, margins) if model.link == "logit" else None
    if len(model.classes) > 2:
        return graph.ArgMax(margins if len(model.coef) > 1 else probability, axis=1, keepdims=0), probability
    if probability and (threshold is not None or model.cutpoints is not None):
        is_positive = graph.Greater(graph.Gather(probability, 1, axis=1), 0.5 if threshold is None else threshold)
    else:
        is_positive = graph.Greater(graph.Squeeze(margins, [1]), threshold or 0.0)
    return graph.Cast(is_positive, to=to_tensor_type(np.int64)), probability
