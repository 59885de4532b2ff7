"""Multithreaded products with a block. Sums are float64 unless the caller passes `use_float32`."""

from collections.abc import Callable, Iterator

import numpy as np

from mpilin.jit.compile import exact_inline, inline, kernel
from mpilin.linalg.storage.blocks import (
    Block,
    compute_subset_bounds,
    compute_thread_bounds,
    count_entries,
    get_major_size,
    overridable,
    view_by_output,
)
from mpilin.parallel import threads

_CAST_CHUNK_ENTRIES = 1 << 16  # entries of a dense block that are cast to another dtype at a time
_MAX_CHUNK_SLICES = 512
# Small enough to stay in cache for the second product, large enough to amortise a call from Python.
_FUSED_CHUNK_ENTRIES = 1 << 18
_MIN_REUSE_COUNT = 32  # uses per chunk of each entry of a long vector, since the input and output evict each other

# Maps a slice of major indices and their dot products to one scale each, and an array to be summed over the calls.
# Several threads may call it concurrently.
ScaleCallback = Callable[[slice, np.ndarray], tuple[np.ndarray, np.ndarray]]


@exact_inline
def _compute_unrolled_dot(
    block: Block, major_index: int, array: np.ndarray, output_count: int, is_sequential: bool, zero: float
) -> float:
    """Return a sparse dot product with two scalar accumulators, which is faster than the compiler's SIMD gathers."""
    entry_index, stop = block.get_span(major_index)
    even = odd = zero
    while entry_index + np.uint64(1) < stop:
        if is_sequential:
            block.prefetch_target(entry_index, array, output_count)
            block.prefetch_target(entry_index + np.uint64(1), array, output_count)
        index, value = block.get_entry(major_index, entry_index)
        even += value * array[block.get_slot(index, 0, output_count)]
        index, value = block.get_entry(major_index, entry_index + np.uint64(1))
        odd += value * array[block.get_slot(index, 0, output_count)]
        entry_index += np.uint64(2)
    if entry_index < stop:
        index, value = block.get_entry(major_index, entry_index)
        even += value * array[block.get_slot(index, 0, output_count)]
    return even + odd


@inline
def compute_strided_dot(
    block: Block, major_index: int, array: np.ndarray, output_count: int, is_sequential: bool
) -> float:
    """Return the dot product of slice `major_index` with output 0 of `array`, laid out by `block.get_slot`.

    `is_sequential` enables prefetching for a caller that reads the following major slice next.
    """
    total = array.dtype.type(0)
    if is_sequential:
        block.prefetch_sequential(major_index)
    if block.is_scattered():
        return _compute_unrolled_dot(block, major_index, array, output_count, is_sequential, total)
    start, stop = block.get_span(major_index)
    for entry_index in range(start, stop):
        total += block.get_entry(major_index, entry_index)[1] * array[entry_index]
    return total


@inline
def compute_major_dot(block: Block, major_index: int, vector: np.ndarray) -> float:
    """Return the dot product of slice `major_index` of `block` with `vector`."""
    return compute_strided_dot(block, major_index, vector, 1, False)


@inline
def add_scaled_major(block: Block, major_index: int, scale: float, vector: np.ndarray) -> None:
    """Add `scale` times slice `major_index` of `block` to `vector`, in place."""
    start, stop = block.get_span(major_index)
    for entry_index in range(start, stop):
        index, value = block.get_entry(major_index, entry_index)
        block.prefetch_target(entry_index, vector, 1)
        vector[index] += scale * value


@kernel
def _compute_matvec(block: Block, first: int, last: int, vector: np.ndarray, out: np.ndarray) -> None:
    for major_index in range(first, last):
        out[major_index] = compute_strided_dot(block, major_index, vector, 1, True)


@kernel
def _add_transpose_matvec(block: Block, first: int, last: int, scales: np.ndarray, out: np.ndarray) -> None:
    for major_index in range(first, last):
        block.prefetch_sequential(major_index)
        if scales[major_index] != 0:
            add_scaled_major(block, major_index, scales[major_index], out)


@kernel
def _compute_matmat(block: Block, first: int, last: int, vectors: np.ndarray, out: np.ndarray) -> None:
    for major_index in range(first, last):
        start, stop = block.get_span(major_index)
        for entry_index in range(start, stop):
            index, value = block.get_entry(major_index, entry_index)
            for output_index in range(out.shape[1]):
                out[major_index, output_index] += value * vectors[index, output_index]


@kernel
def _add_transpose_matmat(block: Block, first: int, last: int, scales: np.ndarray, out: np.ndarray) -> None:
    for major_index in range(first, last):
        start, stop = block.get_span(major_index)
        for entry_index in range(start, stop):
            index, value = block.get_entry(major_index, entry_index)
            for output_index in range(out.shape[1]):
                out[index, output_index] += value * scales[major_index, output_index]


@kernel
def _compute_gram_matvec(
    block: Block,
    first: int,
    last: int,
    scales: np.ndarray,
    vector: np.ndarray,
    shift: float,
    dots: np.ndarray,
    out: np.ndarray,
) -> None:
    """Fill `dots`, and store a copy of `vector` in output 0 of `out` and the product in output 1."""
    for index in range(block.minor_size):
        out[block.get_slot(index, 0, 2)] = vector[index]
        out[block.get_slot(index, 1, 2)] = 0.0
    for major_index in range(first, last):
        dots[major_index] = compute_strided_dot(block, major_index, out, 2, True) + shift
        scaled_dot = scales[major_index] * dots[major_index]
        if scaled_dot != 0:
            start, stop = block.get_span(major_index)
            for entry_index in range(start, stop):
                index, value = block.get_entry(major_index, entry_index)
                out[block.get_slot(index, 1, 2)] += scaled_dot * value


@kernel
def _compute_both_products(
    block: Block, first: int, last: int, scales: np.ndarray, vector: np.ndarray, dots: np.ndarray, out: np.ndarray
) -> None:
    for major_index in range(first, last):
        dots[major_index] = compute_strided_dot(block, major_index, vector, 1, True)
        if scales[major_index] != 0:
            add_scaled_major(block, major_index, scales[major_index], out)


@kernel
def _add_minor_moments(
    block: Block, first: int, last: int, scales: np.ndarray, weights: np.ndarray, out: np.ndarray
) -> None:
    for major_index in range(first, last):
        block.prefetch_sequential(major_index)
        scale = scales[major_index]
        weight = weights[major_index]
        if scale == 0 and weight == 0:
            continue
        start, stop = block.get_span(major_index)
        for entry_index in range(start, stop):
            index, value = block.get_entry(major_index, entry_index)
            block.prefetch_target(entry_index, out, 3)
            out[block.get_slot(index, 0, 3)] += scale * value
            out[block.get_slot(index, 1, 3)] += weight * value
            out[block.get_slot(index, 2, 3)] += weight * value * value


@kernel
def _compute_major_moments(
    block: Block, first: int, last: int, scales: np.ndarray, weights: np.ndarray, out: np.ndarray
) -> None:
    for major_index in range(first, last):
        block.prefetch_sequential(major_index)
        scaled_sum = weighted_sum = square_sum = 0.0
        start, stop = block.get_span(major_index)
        for entry_index in range(start, stop):
            index, value = block.get_entry(major_index, entry_index)
            scaled_sum += scales[index] * value
            weighted_sum += weights[index] * value
            square_sum += weights[index] * value * value
        out[0, major_index] = scaled_sum
        out[1, major_index] = weighted_sum
        out[2, major_index] = square_sum


@kernel
def _add_scaled_majors(block: Block, major_indices: np.ndarray, scales: np.ndarray, out: np.ndarray) -> None:
    for index in range(len(major_indices)):
        add_scaled_major(block, major_indices[index], scales[index], out)


@kernel
def _compute_major_dots(block: Block, major_indices: np.ndarray, vector: np.ndarray, out: np.ndarray) -> None:
    for index in range(len(major_indices)):
        out[index] = compute_major_dot(block, major_indices[index], vector)


def sum_partials(partials: list[np.ndarray]) -> np.ndarray:
    """Add the per-thread arrays `partials` into the first one, and return it."""

    def add_range(start: int, stop: int) -> None:
        for partial in partials[1:]:
            partials[0][start:stop] += partial[start:stop]

    if len(partials) > 1:
        threads.map_even_ranges(len(partials[0]), add_range, cost=(len(partials) - 1) * partials[0][:1].size / 2)
    return partials[0]


def _accumulate_partials(
    block: Block, shape: tuple[int, ...], add_range: Callable[[int, int, np.ndarray], None]
) -> np.ndarray:
    def compute_partial(first: int, last: int) -> np.ndarray:
        out = np.zeros(shape)
        add_range(first, last, out)
        return out

    output_count = int(np.prod(shape)) // max(block.minor_size, 1)
    return sum_partials(
        threads.map_ranges(
            compute_thread_bounds(block, overhead=2 * block.minor_size * output_count, cost=output_count),
            compute_partial,
        )
    )


def _iterate_dense_chunks(
    block: Block, first: int, last: int, dtype: np.dtype, vector_count: int
) -> Iterator[tuple[slice, np.ndarray]]:
    # BLAS repacks the vectors for each chunk, so with many of them a chunk must be longer than the cache suggests.
    chunk_size = max(16, _CAST_CHUNK_ENTRIES // max(block.minor_size, 1), min(4 * vector_count, _MAX_CHUNK_SLICES))
    for start in range(first, last, chunk_size):
        major_range = slice(start, min(start + chunk_size, last))
        yield major_range, block.values[major_range].astype(dtype, copy=False)


def _choose_dtype(block: Block, use_float32: bool) -> np.dtype:
    return np.result_type(block.values, np.float32 if use_float32 else np.float64)


@overridable
def matvec(block: Block, vectors: np.ndarray, use_float32: bool = False) -> np.ndarray:
    """Return `block @ vectors`, where `vectors` is a vector or a matrix of column vectors."""
    out = np.zeros((get_major_size(block), *vectors.shape[1:]))
    vectors = np.ascontiguousarray(vectors)

    def multiply_range(first: int, last: int) -> None:
        if vectors.ndim == 1:
            _compute_matvec(block, first, last, vectors, out)
        elif block.is_dense:
            cast_vectors = vectors.astype(_choose_dtype(block, use_float32), copy=False)
            for major_range, chunk in _iterate_dense_chunks(block, first, last, cast_vectors.dtype, vectors.shape[1]):
                out[major_range] = chunk @ cast_vectors
        else:
            _compute_matmat(block, first, last, vectors, out)

    threads.map_ranges(compute_thread_bounds(block), multiply_range)
    return out


@overridable
def transpose_matvec(block: Block, scales: np.ndarray, use_float32: bool = False) -> np.ndarray:
    """Return `block.T @ scales`, where `scales` is a vector or a matrix of column vectors."""
    scales = np.ascontiguousarray(scales)

    def add_range(first: int, last: int, out: np.ndarray) -> None:
        if scales.ndim == 1:
            _add_transpose_matvec(block, first, last, scales, out)
        elif block.is_dense:
            for major_range, chunk in _iterate_dense_chunks(
                block, first, last, _choose_dtype(block, use_float32), scales.shape[1]
            ):
                out += chunk.T @ scales[major_range].astype(chunk.dtype, copy=False)
        else:
            _add_transpose_matmat(block, first, last, scales, out)

    return _accumulate_partials(block, (block.minor_size, *scales.shape[1:]), add_range)


@overridable
def sum_scaled_majors(block: Block, major_indices: np.ndarray, scales: np.ndarray) -> np.ndarray:
    """Return `block[major_indices].T @ scales`, a vector of length `block.minor_size`."""

    def compute_partial(first: int, last: int) -> np.ndarray:
        out = np.zeros(block.minor_size)
        _add_scaled_majors(block, major_indices[first:last], scales[first:last], out)
        return out

    return sum_partials(
        threads.map_ranges(compute_subset_bounds(block, major_indices, overhead=block.minor_size), compute_partial)
    )


@overridable
def compute_major_dots(block: Block, major_indices: np.ndarray, vector: np.ndarray) -> np.ndarray:
    """Return `block[major_indices] @ vector`."""
    out = np.empty(len(major_indices))
    threads.map_ranges(
        compute_subset_bounds(block, major_indices),
        lambda first, last: _compute_major_dots(block, major_indices[first:last], vector, out[first:last]),
    )
    return out


@overridable
def compute_gram_matvec(
    block: Block, scales: np.ndarray, vector: np.ndarray, shift: float
) -> tuple[np.ndarray, np.ndarray]:
    """Return `t = block @ vector + shift` and `block.T @ (scales * t)`, in one pass."""
    dots = np.empty(get_major_size(block))

    def compute_partial(first: int, last: int) -> np.ndarray:
        slots = np.empty(2 * block.minor_size)
        _compute_gram_matvec(block, first, last, scales, vector, shift, dots, slots)
        return np.ascontiguousarray(view_by_output(block, slots, 2)[1])

    return dots, sum_partials(
        threads.map_ranges(compute_thread_bounds(block, overhead=3 * block.minor_size), compute_partial)
    )


def _slice_major(block: Block, first: int, last: int) -> Block:
    """Return a view of the major slices `first:last`. Only kernels may use it: its `starts` do not begin at 0."""
    if block.is_dense:
        return block._replace(values=block.values[first:last])
    return block._replace(starts=block.starts[first : last + 1])


def compute_fused_matvec(
    block: Block, vectors: np.ndarray, callback: ScaleCallback, use_float32: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Return `block.T @ scales` and the total `sums`, for `scales, sums = callback(rows, block[rows] @ vectors)`.

    A block that `has_fast_entries` is read from memory once; any other block twice.
    """
    if not block.has_fast_entries:
        scales, callback_sums = callback(slice(0, get_major_size(block)), matvec(block, vectors, use_float32))
        return transpose_matvec(block, scales, use_float32), callback_sums
    output_count = vectors[:1].size or 1
    uses_blas = block.is_dense and vectors.ndim > 1
    vectors = np.ascontiguousarray(vectors, _choose_dtype(block, use_float32) if uses_blas else None)
    forward_kernel, transpose_kernel = (
        (_compute_matvec, _add_transpose_matvec) if vectors.ndim == 1 else (_compute_matmat, _add_transpose_matmat)
    )
    chunk_entries = (
        _FUSED_CHUNK_ENTRIES if uses_blas else max(2 * _FUSED_CHUNK_ENTRIES, _MIN_REUSE_COUNT * vectors.size)
    )
    chunk_size = max(
        chunk_entries // (count_entries(block) // max(get_major_size(block), 1) + 4 * output_count),
        128 if uses_blas else 1,
    )

    def compute_partial(first: int, last: int) -> tuple[np.ndarray, np.ndarray]:
        out = np.zeros(vectors.shape)
        callback_sums = []
        for start in range(first, max(last, first + 1), chunk_size):
            stop = min(start + chunk_size, last)
            chunk = _slice_major(block, start, stop)
            if uses_blas:
                values = chunk.values.astype(vectors.dtype, copy=False)
                scales, chunk_sums = callback(slice(start, stop), (values @ vectors).astype(np.float64, copy=False))
                out += values.T @ scales.astype(vectors.dtype, copy=False)
            else:
                dots = np.zeros((stop - start, *vectors.shape[1:]))
                forward_kernel(chunk, 0, len(dots), vectors, dots)
                scales, chunk_sums = callback(slice(start, stop), dots)
                transpose_kernel(chunk, 0, len(dots), scales, out)
            callback_sums.append(chunk_sums)
        return out, np.sum(callback_sums, axis=0)

    partials, callback_sums = zip(
        *threads.map_ranges(compute_thread_bounds(block, 2 * vectors.size, output_count), compute_partial), strict=True
    )
    return sum_partials(list(partials)), np.sum(callback_sums, axis=0)


@overridable
def compute_both_products(block: Block, vector: np.ndarray, scales: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return `block @ vector` and `block.T @ scales`, in one pass."""
    dots = np.empty(get_major_size(block))

    def add_range(first: int, last: int, out: np.ndarray) -> None:
        _compute_both_products(block, first, last, scales, vector, dots, out)

    return dots, _accumulate_partials(block, (block.minor_size,), add_range)


@overridable
def compute_minor_moments(block: Block, scales: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return `block.T @ scales`, `block.T @ weights` and `(block**2).T @ weights`, as 3 x `minor_size`."""
    slots = _accumulate_partials(
        block,
        (3 * block.minor_size,),
        lambda first, last, out: _add_minor_moments(block, first, last, scales, weights, out),
    )
    return view_by_output(block, slots, 3)


@overridable
def compute_major_moments(block: Block, scales: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return `block @ scales`, `block @ weights` and `block**2 @ weights`, as 3 x major size."""
    out = np.empty((3, get_major_size(block)))
    threads.map_ranges(
        compute_thread_bounds(block),
        lambda first, last: _compute_major_moments(block, first, last, scales, weights, out),
    )
    return out
