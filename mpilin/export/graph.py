"""An ONNX graph builder with expression syntax: `graph.Add(graph.MatMul(x, weights), 1.0)`."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import count
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from mpilin.errors import InputError

ROW_DIMENSION = "rows"
ML_DOMAIN = "ai.onnx.ml"
_MAX_CONSTANT_BYTES = 2**31 - 2**24  # the protocol buffer size limit, minus 16 MiB reserved for the nodes


def to_tensor_type(dtype: Any) -> int:
    """Return the ONNX `TensorProto` element type of the NumPy `dtype`."""
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


class GraphBuilder:
    """A builder of ONNX graphs, whose undefined attributes are ONNX operators that add a node when called.

    A string operand is the name of a graph value. Any other operand, such as a number or an array, becomes a constant.
    """

    def __init__(self, scope: str = "mpilin") -> None:
        self._scope = scope
        self._name_counter = count()
        self._nodes: list[onnx.NodeProto] = []
        self._constants: list[onnx.TensorProto] = []
        self._inputs: dict[str, onnx.ValueInfoProto] = {}
        self._outputs: list[onnx.ValueInfoProto] = []
        self._constant_bytes = 0

    def __getattr__(self, operator: str) -> Callable[..., str]:
        return partial(self._add_node, operator)

    def _generate_name(self, prefix: str) -> str:
        return f"{self._scope}/{prefix}/{next(self._name_counter)}"

    def _add_node(self, operator: str, *operands: Any, **attributes: Any) -> str:
        inputs = [operand if isinstance(operand, str) else self.add_constant(operand) for operand in operands]
        self._nodes.append(
            helper.make_node(operator, inputs, [output_name := self._generate_name(operator)], **attributes)
        )
        return output_name

    def check_capacity(self, extra_bytes: int) -> None:
        """Raise `InputError` if `extra_bytes` more of constants would exceed the 2 GB limit of an ONNX file."""
        if self._constant_bytes + extra_bytes > _MAX_CONSTANT_BYTES:
            raise InputError("this model needs more than the 2 GB that an ONNX file can hold")

    def add_constant(self, value: Any) -> str:
        """Add `value` as an initializer and return its generated name."""
        array = np.asarray(value)
        self.check_capacity(array.nbytes)
        self._constant_bytes += array.nbytes
        array = array.astype(object) if array.dtype.kind == "U" else array
        self._constants.append(numpy_helper.from_array(array, self._generate_name("constant")))
        return self._constants[-1].name

    def add_input(self, name: str, dtype: Any, shape: Sequence[Any] = (ROW_DIMENSION,), doc: str = "") -> str:
        """Declare the graph input `name` and return its name.

        Repeated declarations of one name and type, as for a column that is also the offset, give a single input.
        """
        value_info = helper.make_tensor_value_info(name, to_tensor_type(dtype), shape, doc)
        if self._inputs.setdefault(name, value_info).type != value_info.type:
            raise InputError(f"ONNX cannot represent this model: it takes two different inputs named {name}")
        return name

    def add_loop_input(self, dtype: Any, shape: Sequence[Any] = (ROW_DIMENSION,)) -> str:
        """Declare the next input of a `Loop` body and return its generated name."""
        return self.add_input(self._generate_name("carried"), dtype, shape)

    def add_output(self, value: str, dtype: Any, shape: Sequence[Any] = (ROW_DIMENSION,), name: str = "") -> None:
        """Declare `value` as a graph output, under `name` or a generated name."""
        if name in self._inputs:
            raise InputError(
                f"ONNX cannot represent this model: its column {name} has the name of an output. "
                "Rename it, and train again"
            )
        self._nodes.append(helper.make_node("Identity", [value], [name := name or self._generate_name("result")]))
        self._outputs.append(helper.make_tensor_value_info(name, to_tensor_type(dtype), shape))

    def add_lookup(self, keys: str, table: Mapping[Any, int], default: int) -> str:
        """Add a hash-table lookup of the string or integer `keys` in `table`; absent keys give `default`."""
        key_attribute = "keys_strings" if isinstance(next(iter(table)), str) else "keys_int64s"
        attributes = {key_attribute: list(table), "values_int64s": list(table.values())}
        return self.LabelEncoder(keys, domain=ML_DOMAIN, default_int64=default, **attributes)

    def as_column(self, vector: str) -> str:
        """Return `vector` reshaped from (rows,) to (rows, 1)."""
        return self.Unsqueeze(vector, [1])

    def build_graph(self, name: str) -> onnx.GraphProto:
        """Return a `GraphProto` called `name` with the nodes, inputs, outputs and constants added so far."""
        return helper.make_graph(self._nodes, name, list(self._inputs.values()), self._outputs, self._constants)
