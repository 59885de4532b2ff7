"""SIMD vectors that a kernel keeps in registers. LLVM splits a vector that is wider than the CPU's registers."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import types
from numba.extending import intrinsic, models, register_model

_CACHE_LINE_BYTES = 64


def allocate_aligned_zeros(shape: tuple[int, ...], dtype: type = np.float64) -> np.ndarray:
    """Return a zero-filled array that is aligned to a cache line, so that no SIMD vector spans two cache lines."""
    size_bytes = int(np.prod(shape)) * np.dtype(dtype).itemsize
    buffer = np.zeros(size_bytes + _CACHE_LINE_BYTES, np.uint8)
    start = -buffer.ctypes.data % _CACHE_LINE_BYTES
    return buffer[start : start + size_bytes].view(dtype).reshape(shape)


class _SimdVectorType(types.Type):
    def __init__(self, dtype: Any, lane_count: int) -> None:
        self.dtype = dtype
        self.lane_count = lane_count
        super().__init__(f"Vector({dtype}, {lane_count})")


@register_model(_SimdVectorType)
class _SimdVectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector_type: _SimdVectorType) -> None:
        super().__init__(
            manager,
            vector_type,
            ir.VectorType(manager.lookup(vector_type.dtype).get_value_type(), vector_type.lane_count),
        )


def _get_vector_pointer(context: Any, builder: Any, signature: Any, arguments: Any, vector: _SimdVectorType) -> Any:
    data = context.make_array(signature.args[0])(context, builder, arguments[0]).data
    return builder.bitcast(builder.gep(data, [arguments[1]]), context.get_value_type(vector).as_pointer())


@intrinsic(prefer_literal=True)
def load_vector(typing_context: Any, array: Any, index: Any, lane_count: Any) -> Any:
    """Load `lane_count` elements of `array` from the flat `index`. `lane_count` must be a compile-time constant."""
    if not isinstance(lane_count, types.IntegerLiteral):
        return None
    vector = _SimdVectorType(array.dtype, lane_count.literal_value)

    def codegen(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.load(_get_vector_pointer(context, builder, signature, arguments, vector), align=1)

    return vector(array, types.int64, lane_count), codegen


@intrinsic
def store_vector(typing_context: Any, array: Any, index: Any, vector: Any) -> Any:
    """Store `vector` in `array`, starting at the flat `index`."""

    def codegen(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        builder.store(arguments[2], _get_vector_pointer(context, builder, signature, arguments, vector), align=1)
        return context.get_dummy_value()

    return types.void(array, types.int64, vector), codegen


@intrinsic
def multiply_vector(typing_context: Any, factor: Any, vector: Any) -> Any:
    """Return `factor * vector` elementwise, where `factor` is a scalar or a vector of the same type."""

    def codegen(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        factors = arguments[0]
        if factor != vector:
            scalar = context.cast(builder, arguments[0], factor, vector.dtype)
            factors = ir.Constant(context.get_value_type(vector), None)
            for lane in range(vector.lane_count):
                factors = builder.insert_element(factors, scalar, ir.IntType(32)(lane))
        return builder.fmul(factors, arguments[1], flags=["contract"])

    return vector(factor, vector), codegen


@intrinsic
def add_vectors(typing_context: Any, first: Any, second: Any) -> Any:
    """Return the elementwise sum of the vectors `first` and `second`, which have the same type."""

    def codegen(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.fadd(*arguments, flags=["contract"])

    return first(first, first), codegen
