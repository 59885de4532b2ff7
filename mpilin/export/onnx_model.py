"""ONNX export of a model, with the same float64 predictions as the `predict` command."""

import numpy as np
from onnx import helper

from mpilin.errors import InputError
from mpilin.export import onnx_linear, onnx_tree
from mpilin.export.graph import ML_DOMAIN, ROW_DIMENSION, GraphBuilder
from mpilin.model.file import to_json
from mpilin.model.linear import LinearModel
from mpilin.model.model import Model
from mpilin.model.targets import MultiTargetModel
from mpilin.model.tree import TreeModel
from mpilin.version import __version__

# The oldest versions that have every operator used, so that old runtimes can run the graphs.
_OPSETS = {"": 16, ML_DOMAIN: 2}
_IR_VERSION = 8


def _get_classes(model: Model) -> np.ndarray | None:
    return model.decode_classes() if isinstance(model, MultiTargetModel) else model.classes


def _build_graph(model: Model, threshold: float | None) -> GraphBuilder:
    graph = GraphBuilder()
    classes = _get_classes(model)
    shape = list[int | str]([ROW_DIMENSION])
    if isinstance(model, MultiTargetModel):
        values, probability = onnx_linear.build_target_predictions(graph, model, threshold)
        shape.append(model.target_count)
    elif isinstance(model, LinearModel):
        values, probability = onnx_linear.build_predictions(graph, model, threshold)
    elif isinstance(model, TreeModel):
        values, probability = onnx_tree.build_predictions(graph, model, threshold)
    else:
        raise InputError(f"ONNX export does not support {model.name} models")
    if classes is None:
        graph.add_output(values, np.float64, shape, name="prediction")
        return graph
    dtype = object if classes.dtype.kind == "U" else classes.dtype
    graph.add_output(graph.Gather(classes.ravel(), values), dtype, shape, name="prediction")
    if probability:
        graph.add_output(probability, np.float64, (ROW_DIMENSION, len(classes)), name="probability")
    return graph


def to_onnx(model: Model, threshold: float | None = None) -> bytes:
    """Return `model` as a serialised ONNX model; `threshold` is a binary classifier's decision threshold."""
    model_proto = helper.make_model(
        _build_graph(model, threshold).build_graph(model.name),
        opset_imports=[helper.make_opsetid(*opset) for opset in _OPSETS.items()],
        ir_version=_IR_VERSION,
        producer_name="mpilin",
        producer_version=__version__,
    )
    properties = {
        "classes": _get_classes(model),
        "feature_names": None if model.features.schema else model.features.names,
    }
    if isinstance(model, MultiTargetModel):
        properties["targets"] = model.names
    helper.set_model_props(model_proto, {key: to_json(value) for key, value in properties.items() if value is not None})
    return model_proto.SerializeToString()
