"""SIMD loops over 2-bit packed codes, each of which indexes a lookup table of four values.

One shift and one permutation decode a full register of codes; numba does not generate this itself. Each loop starts at
the flat index `first_word` of the 64-bit `words` and runs `step_count` steps of `CODES_PER_STEP` codes. It computes in
the dtype of its vectors, float32 or float64, starting at their index `vector_offset`.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic

CODES_PER_WORD = 32
CODES_PER_STEP = 2 * CODES_PER_WORD  # enough independent accumulator registers to hide the latency of addition
_REGISTER_BITS = 512  # a CPU with narrower registers uses several
_CONTRACT_FLAGS = ("contract",)


class _CodeLoopBuilder:
    """An LLVM IR builder for intrinsics with arguments (words, first_word, step_count, table, vector_offset, ...).

    The remaining arguments are the vectors.
    """

    def __init__(self, context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        self._builder = builder
        self._step_count = arguments[2]
        dtype = signature.args[-1].dtype
        self._element_bits = dtype.bitwidth
        self.lane_count = _REGISTER_BITS // dtype.bitwidth
        self.register_type = ir.VectorType(context.get_value_type(dtype), self.lane_count)

        def get_pointer(argument_index: int, index: Any) -> Any:
            return builder.gep(
                context.make_array(signature.args[argument_index])(context, builder, arguments[argument_index]).data,
                [index],
            )

        self._words = builder.bitcast(get_pointer(0, arguments[1]), cgutils.int32_t.as_pointer())
        self._vectors = [get_pointer(argument_index, arguments[4]) for argument_index in range(5, len(arguments))]
        numbers = (
            context.cast(builder, value, types.float64, dtype) for value in cgutils.unpack_tuple(builder, arguments[3])
        )
        # Permutations of 32-bit limbs are fastest. The table holds the values' first limbs, then any second ones.
        self._limb_count = self._element_bits // 32
        limbs = builder.bitcast(self._pack_vector(list(numbers)), ir.VectorType(cgutils.int32_t, 4 * self._limb_count))
        order = [code * self._limb_count + limb for limb in range(self._limb_count) for code in range(4)]
        self._table = builder.shuffle_vector(limbs, limbs, ir.Constant(limbs.type, order))

    def _pack_vector(self, elements: list[Any]) -> Any:
        vector = ir.Constant(ir.VectorType(elements[0].type, len(elements)), None)
        for lane, element in enumerate(elements):
            vector = self._builder.insert_element(vector, element, cgutils.int32_t(lane))
        return vector

    def extract_elements(self, vector: Any) -> list[Any]:
        return [self._builder.extract_element(vector, cgutils.int32_t(lane)) for lane in range(vector.type.count)]

    def _decode_word(self, word: Any, first_code: int) -> Any:
        """Emit the table lookup for one register of codes, starting at code `first_code` of the 32-bit `word`."""
        builder = self._builder
        copies = self._pack_vector([word] * (self.lane_count * self._limb_count))
        lanes, limbs = zip(*(divmod(index, self._limb_count) for index in range(copies.type.count)), strict=True)
        shifted = builder.lshr(copies, ir.Constant(copies.type, [2 * (first_code + lane) for lane in lanes]))
        codes = builder.and_(shifted, ir.Constant(copies.type, [3] * len(lanes)))
        table_indices = builder.or_(codes, ir.Constant(copies.type, [4 * limb for limb in limbs]))
        values = self._pack_vector(
            [builder.extract_element(self._table, table_index) for table_index in self.extract_elements(table_indices)]
        )
        return builder.bitcast(values, self.register_type)

    def emit_loop(self, body: Callable[..., None]) -> None:
        """Emit the loop over steps, calling `body(register_index, values, *addresses)` for each register."""
        builder = self._builder
        codes_per_word = CODES_PER_WORD // 2

        def get_pointer(pointer: Any, step: Any, per_step: int, offset: int) -> Any:
            return builder.gep(pointer, [builder.add(builder.mul(step, step.type(per_step)), step.type(offset))])

        with cgutils.for_range(builder, self._step_count) as loop:
            words = [
                builder.load(get_pointer(self._words, loop.index, CODES_PER_STEP // codes_per_word, word_index))
                for word_index in range(CODES_PER_STEP // codes_per_word)
            ]
            for register_index, code in enumerate(range(0, CODES_PER_STEP, self.lane_count)):
                pointers = (get_pointer(vector, loop.index, CODES_PER_STEP, code) for vector in self._vectors)
                addresses = [builder.bitcast(pointer, self.register_type.as_pointer()) for pointer in pointers]
                body(
                    register_index, self._decode_word(words[code // codes_per_word], code % codes_per_word), *addresses
                )

    def load_register(self, address: Any) -> Any:
        return self._builder.load(address, align=self._element_bits // 8)

    def add_to(self, address: Any, values: Any) -> None:
        self._builder.store(
            self._builder.fadd(self.load_register(address), values, flags=_CONTRACT_FLAGS),
            address,
            align=self._element_bits // 8,
        )


def _make_signature(return_type: Any, words: Any, *vectors: Any) -> Any:
    return return_type(words, types.int64, types.int64, types.UniTuple(types.float64, 4), types.int64, *vectors)


@intrinsic
def compute_codes_dot(
    typing_context: Any, words: Any, first_word: Any, step_count: Any, table: Any, vector_offset: Any, vector: Any
) -> Any:
    """Return `sum(table[codes] * vector)` as a float64."""

    def codegen(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        loop = _CodeLoopBuilder(context, builder, signature, arguments)
        sums = [
            cgutils.alloca_once_value(builder, ir.Constant(loop.register_type, None))
            for _ in range(CODES_PER_STEP // loop.lane_count)
        ]
        loop.emit_loop(
            lambda register_index, values, address: loop.add_to(
                sums[register_index], builder.fmul(values, loop.load_register(address), flags=_CONTRACT_FLAGS)
            )
        )

        def sum_pairwise(terms: list[Any]) -> Any:
            half = len(terms) // 2
            return (
                builder.fadd(sum_pairwise(terms[:half]), sum_pairwise(terms[half:]), flags=("reassoc",))
                if half
                else terms[0]
            )

        total = sum_pairwise(
            loop.extract_elements(sum_pairwise([loop.load_register(accumulator) for accumulator in sums]))
        )
        return context.cast(builder, total, vector.dtype, types.float64)

    return _make_signature(types.float64, words, vector), codegen


@intrinsic
def add_codes(
    typing_context: Any, words: Any, first_word: Any, step_count: Any, table: Any, vector_offset: Any, out: Any
) -> Any:
    """Compute `out += table[codes]`."""

    def codegen(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        loop = _CodeLoopBuilder(context, builder, signature, arguments)
        loop.emit_loop(lambda _, values, address: loop.add_to(address, values))
        return context.get_dummy_value()

    return _make_signature(types.void, words, out), codegen


@intrinsic
def add_scaled_codes(
    typing_context: Any,
    words: Any,
    first_word: Any,
    step_count: Any,
    table: Any,
    vector_offset: Any,
    scales: Any,
    out: Any,
) -> Any:
    """Compute `out += table[codes] * scales` elementwise."""

    def codegen(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        loop = _CodeLoopBuilder(context, builder, signature, arguments)
        loop.emit_loop(
            lambda _, values, scale_address, out_address: loop.add_to(
                out_address, builder.fmul(values, loop.load_register(scale_address), flags=_CONTRACT_FLAGS)
            )
        )
        return context.get_dummy_value()

    return _make_signature(types.void, words, scales, out), codegen


@intrinsic
def count_bits(typing_context: Any, word: Any) -> Any:
    """Return the number of set bits in the uint64 `word`."""
    return types.int64(types.uint64), lambda context, builder, signature, arguments: builder.ctpop(arguments[0])
