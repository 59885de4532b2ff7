"""ONNX graphs of decision trees, as a `Loop` that moves every row down one level per iteration.

ONNX's older tree operators compare in float32 and lack splits on sets of levels, and few runtimes have the newer one.
"""

import numpy as np

from mpilin.export import onnx_inputs
from mpilin.export.graph import GraphBuilder, to_tensor_type
from mpilin.model.tree import TreeModel, predict_from_values
from mpilin.trees.tree import Tree

_INT64_TYPE = to_tensor_type(np.int64)


def _build_table_matrix(graph: GraphBuilder, model: TreeModel) -> str:
    """Return the feature matrix of numeric values and level codes, with NaN for missing or unseen values."""
    schema = model.features.schema
    columns = []
    assert schema
    imputes_means = model.get_option("missing") == "mean"
    for column_index, name in enumerate(schema["columns"]):
        if column_index in model.features.levels:
            codes = onnx_inputs.add_categorical_input(
                graph, model, name, model.features.levels[column_index], missing_code=-1, unseen_code=-1
            )
            values = graph.Where(graph.Less(codes, 0), np.nan, onnx_inputs.cast_to_float64(graph, codes))
        else:
            values = onnx_inputs.add_numeric_input(
                graph, model, name, schema["means"][column_index] if imputes_means else None
            )
        columns.append(graph.as_column(values))
    return graph.Concat(*columns, axis=1)


def _build_left_set_test(body: GraphBuilder, tree: Tree, nodes: str, values: str, is_missing: str) -> str:
    """Return whether each row's level is in its node's left set, by a lookup of the (node, code) pair."""
    node_count = len(tree.left)
    node_indices = np.repeat(np.arange(node_count), np.diff(tree.level_starts))
    pair_table = dict.fromkeys((tree.levels.astype(np.int64) * node_count + node_indices).tolist(), 1)
    is_code = body.And(body.Gather(np.diff(tree.level_starts) > 0, nodes), body.Not(is_missing))
    codes = body.Cast(body.Where(is_code, values, 0.0), to=_INT64_TYPE)
    lookup_result = body.add_lookup(body.Add(body.Mul(codes, node_count), nodes), pair_table, 0)
    return body.And(is_code, body.Equal(lookup_result, 1))


def _build_loop_body(tree: Tree, X: str) -> GraphBuilder:
    """Return the `Loop` body, which moves each row to a child node. A row at a leaf stays there."""
    body = GraphBuilder("mpilin/level")
    _ = body.add_loop_input(np.int64, ())
    loop_condition = body.add_loop_input(bool, ())
    nodes = body.add_loop_input(np.int64)
    features = body.Gather(np.maximum(tree.feature, 0).astype(np.int64), nodes)
    values = body.Squeeze(body.GatherElements(X, body.as_column(features), axis=1), [1])
    is_missing = body.IsNaN(values)
    goes_left = body.Or(
        body.LessOrEqual(values, body.Gather(tree.threshold.astype(np.float64), nodes)),
        body.And(is_missing, body.Gather(tree.missing_left.astype(bool), nodes)),
    )
    if len(tree.levels):
        goes_left = body.Or(goes_left, _build_left_set_test(body, tree, nodes, values, is_missing))
    is_internal = tree.left >= 0
    node_indices = np.arange(len(tree.left))
    left, right = (body.Gather(np.where(is_internal, tree.left + side, node_indices), nodes) for side in (0, 1))
    body.add_output(loop_condition, bool, ())
    body.add_output(body.Where(goes_left, left, right), np.int64)
    return body


def _compute_depth(tree: Tree) -> int:
    depth = 0
    nodes = np.array([0])
    while len(left_children := tree.left[nodes][tree.left[nodes] >= 0]):
        depth = depth + 1
        nodes = np.concatenate([left_children, left_children + 1])
    return depth


def build_predictions(graph: GraphBuilder, model: TreeModel, threshold: float | None) -> tuple[str, str | None]:
    """Return the predicted values or class indices, and the class probabilities or None for a regression."""
    X = _build_table_matrix(graph, model) if model.features.schema else onnx_inputs.add_matrix_input(graph, model)
    tree = model.tree
    roots = graph.Expand(0, graph.Gather(graph.Shape(X), [0]))
    leaves = graph.Loop(_compute_depth(tree), True, roots, body=_build_loop_body(tree, X).build_graph("one level"))
    node_predictions = predict_from_values(tree.value.astype(np.float64), model.classes is not None, threshold)
    probability = None if node_predictions.probability is None else graph.Gather(node_predictions.probability, leaves)
    return graph.Gather(node_predictions.values, leaves), probability
