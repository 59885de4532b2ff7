"""LLVM intrinsics for machine operations that numba does not expose."""

from typing import Any

from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic


def _make_bit_cast(source: Any, target: Any) -> Any:
    def codegen(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.bitcast(arguments[0], context.get_value_type(target))

    return target(source), codegen


@intrinsic
def cast_to_bits(typing_context: Any, number: Any) -> Any:
    """Reinterpret the bits of the float64 `number` as an int64."""
    return _make_bit_cast(types.float64, types.int64)


@intrinsic
def cast_to_float(typing_context: Any, bits: Any) -> Any:
    """Reinterpret the int64 `bits` as a float64."""
    return _make_bit_cast(types.int64, types.float64)


@intrinsic
def prefetch(typing_context: Any, array: Any, index: Any) -> Any:
    """Prefetch the element of `array` at the flat `index` into the CPU cache. An out-of-bounds index is safe."""

    def codegen(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        data = context.make_array(signature.args[0])(context, builder, arguments[0]).data
        address = builder.bitcast(builder.gep(data, [arguments[1]]), cgutils.voidptr_t)
        int32_type = ir.IntType(32)
        function_type = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, int32_type, int32_type, int32_type])
        function = cgutils.get_or_insert_function(builder.module, function_type, "llvm.prefetch.p0")
        builder.call(function, [address, int32_type(0), int32_type(3), int32_type(1)])
        return context.get_dummy_value()

    return types.void(array, types.int64), codegen


LANE_COUNT = 8


@intrinsic
def add_lanes(typing_context: Any, out: Any, out_index: Any, scale: Any, source: Any, source_index: Any) -> Any:
    """Compute `out += scale * source` on `LANE_COUNT` float64s from each flat index, as one SIMD operation."""

    def codegen(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        vector = ir.VectorType(ir.DoubleType(), LANE_COUNT)

        def get_pointer(argument_index: int) -> Any:
            data = context.make_array(signature.args[argument_index])(context, builder, arguments[argument_index]).data
            return builder.bitcast(builder.gep(data, [arguments[argument_index + 1]]), vector.as_pointer())

        scales = ir.Constant(vector, None)
        for lane in range(LANE_COUNT):
            scales = builder.insert_element(scales, arguments[2], ir.IntType(32)(lane))
        product = builder.fmul(scales, builder.load(get_pointer(3), align=8))
        builder.store(builder.fadd(builder.load(get_pointer(0), align=8), product), get_pointer(0), align=8)
        return context.get_dummy_value()

    return types.void(out, types.int64, types.float64, source, types.int64), codegen
