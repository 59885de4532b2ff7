"""Products of X with the vectors of several models, in which one read of an entry serves a cache line of vectors.

An array has the shape (models, length) or (models, length, outputs), so that each model's part is contiguous. Each
(model, output) pair is one SIMD lane, and a lane group is `LANE_COUNT` of them, interleaved.
"""

from typing import Any

import numpy as np

from mpilin.jit.compile import inline, kernel
from mpilin.jit.simd import add_vectors, allocate_aligned_zeros, load_vector, multiply_vector, store_vector
from mpilin.linalg.matrix import Matrix
from mpilin.linalg.products import sum_partials
from mpilin.linalg.storage.blocks import Block, compute_thread_bounds, get_major_size
from mpilin.parallel import threads

LANE_COUNT = 8  # float64 values per cache line
_TILE_SIZE = 4  # dense slices that share each load of a vector; their independent sums hide the latency of an addition
_PREFETCH_DISTANCE = 4 * _TILE_SIZE
_CHUNK_SIZE = 64  # major slices that stay in cache while every lane group reads them
_MAX_DENSE_LANES = 32  # above this, BLAS is faster


@inline
def _load_lanes(array: np.ndarray, index: int) -> Any:
    return load_vector(array, np.int64(index) * LANE_COUNT, LANE_COUNT)


@inline
def _store_lanes(array: np.ndarray, index: int, lanes: Any) -> None:
    store_vector(array, np.int64(index) * LANE_COUNT, lanes)


@inline
def _add_scaled_lanes(total: Any, block: Block, major_index: int, entry_index: int, lanes: Any) -> Any:
    return add_vectors(total, multiply_vector(block.get_entry(major_index, entry_index)[1], lanes))


@inline
def _prefetch_tile(block: Block, tile_start: int, index: int) -> None:
    """Prefetch part `index` of a later tile: the hardware does not follow several short, interleaved slices."""
    block.prefetch_entry(tile_start + _PREFETCH_DISTANCE, index * _TILE_SIZE)


@inline
def _get_tile(first: int, stop: int) -> tuple[int, int, int, int]:
    return first, min(first + 1, stop - 1), min(first + 2, stop - 1), min(first + 3, stop - 1)


@kernel
def _gather_products(block: Block, first: int, last: int, groups: np.ndarray, first_lane: int, out: np.ndarray) -> None:
    """Write the products of the major slices `first:last` with the lane `groups` to `out`, from `first_lane` on."""
    chunk = np.zeros((_CHUNK_SIZE, LANE_COUNT))
    zero = _load_lanes(chunk, 0)
    for chunk_start in range(first, last, _CHUNK_SIZE):
        chunk_stop = min(chunk_start + _CHUNK_SIZE, last)
        for group_index in range(len(groups)):
            vectors = groups[group_index]
            if block.is_scattered():
                for major_index in range(chunk_start, chunk_stop):
                    total = zero
                    start, stop = block.get_span(major_index)
                    for entry_index in range(start, stop):
                        lanes = _load_lanes(vectors, block.get_entry(major_index, entry_index)[0])
                        total = _add_scaled_lanes(total, block, major_index, entry_index, lanes)
                    _store_lanes(chunk, major_index - chunk_start, total)
            else:
                for tile_start in range(chunk_start, chunk_stop, _TILE_SIZE):
                    tile = _get_tile(tile_start, chunk_stop)
                    totals = (zero, zero, zero, zero)
                    for index in range(np.uint64(block.minor_size)):
                        _prefetch_tile(block, tile_start, index)
                        lanes = _load_lanes(vectors, index)
                        totals = (
                            _add_scaled_lanes(totals[0], block, tile[0], index, lanes),
                            _add_scaled_lanes(totals[1], block, tile[1], index, lanes),
                            _add_scaled_lanes(totals[2], block, tile[2], index, lanes),
                            _add_scaled_lanes(totals[3], block, tile[3], index, lanes),
                        )
                    for offset in range(_TILE_SIZE):
                        _store_lanes(chunk, tile_start - chunk_start + offset, totals[offset])
            group_lane = first_lane + group_index * LANE_COUNT
            for lane in range(min(LANE_COUNT, len(out) * out.shape[2] - group_lane)):
                model_index, output = divmod(np.uint64(group_lane + lane), np.uint64(out.shape[2]))
                for offset in range(np.uint64(chunk_stop - chunk_start)):
                    out[model_index, np.uint64(chunk_start) + offset, output] = chunk[offset, lane]


@kernel
def _scatter_products(
    block: Block, first: int, last: int, scales: np.ndarray, first_lane: int, groups: np.ndarray
) -> None:
    """Add the major slices `first:last`, times the lanes of `scales` from `first_lane` on, to the lane `groups`."""
    chunk = np.zeros((_CHUNK_SIZE, LANE_COUNT))
    for chunk_start in range(first, last, _CHUNK_SIZE):
        chunk_stop = min(chunk_start + _CHUNK_SIZE, last)
        if chunk_stop == last:  # the last tile may extend past the end
            chunk.fill(0.0)
        for group_index in range(len(groups)):
            sums = groups[group_index]
            group_lane = first_lane + group_index * LANE_COUNT
            for lane in range(min(LANE_COUNT, len(scales) * scales.shape[2] - group_lane)):
                model_index, output = divmod(np.uint64(group_lane + lane), np.uint64(scales.shape[2]))
                for offset in range(np.uint64(chunk_stop - chunk_start)):
                    chunk[offset, lane] = scales[model_index, np.uint64(chunk_start) + offset, output]
            if block.is_scattered():
                for major_index in range(chunk_start, chunk_stop):
                    lanes = _load_lanes(chunk, major_index - chunk_start)
                    start, stop = block.get_span(major_index)
                    for entry_index in range(start, stop):
                        index = block.get_entry(major_index, entry_index)[0]
                        total = _add_scaled_lanes(_load_lanes(sums, index), block, major_index, entry_index, lanes)
                        _store_lanes(sums, index, total)
                continue
            for tile_start in range(chunk_start, chunk_stop, _TILE_SIZE):
                tile = _get_tile(tile_start, chunk_stop)
                row = tile_start - chunk_start
                tile_scales = (
                    _load_lanes(chunk, row),
                    _load_lanes(chunk, row + 1),
                    _load_lanes(chunk, row + 2),
                    _load_lanes(chunk, row + 3),
                )
                for column in range(np.uint64(block.minor_size)):
                    _prefetch_tile(block, tile_start, column)
                    total = _add_scaled_lanes(_load_lanes(sums, column), block, tile[0], column, tile_scales[0])
                    total = _add_scaled_lanes(total, block, tile[1], column, tile_scales[1])
                    total = _add_scaled_lanes(total, block, tile[2], column, tile_scales[2])
                    _store_lanes(sums, column, _add_scaled_lanes(total, block, tile[3], column, tile_scales[3]))


@kernel
def _copy_lanes(vectors: np.ndarray, first_lane: int, groups: np.ndarray, is_packing: bool) -> None:
    """Copy the lanes of `vectors` from `first_lane` on to the lane `groups` or, unless `is_packing`, back."""
    length = vectors.shape[1]
    for start in range(0, length, _CHUNK_SIZE):
        for lane in range(min(len(groups) * LANE_COUNT, len(vectors) * vectors.shape[2] - first_lane)):
            model_index, output = divmod(np.uint64(first_lane + lane), np.uint64(vectors.shape[2]))
            group_index, offset = divmod(np.uint64(lane), np.uint64(LANE_COUNT))
            for index in range(np.uint64(start), np.uint64(min(start + _CHUNK_SIZE, length))):
                if is_packing:
                    groups[group_index, index, offset] = vectors[model_index, index, output]
                else:
                    vectors[model_index, index, output] = groups[group_index, index, offset]


def pack_lanes(vectors: np.ndarray, first_lane: int = 0, group_count: int = 1) -> np.ndarray:
    """Return `group_count` lane groups of `vectors` (models x length x outputs), padded with zeros."""
    groups = allocate_aligned_zeros((group_count, vectors.shape[1], LANE_COUNT))
    _copy_lanes(vectors, first_lane, groups, True)
    return groups


def _multiply_block(block: Block, vectors: np.ndarray, is_transposed: bool) -> np.ndarray:
    """Return the product of `block`, or of its transpose, with each lane of `vectors`."""
    lane_count = len(vectors) * vectors.shape[2]
    out = np.empty((len(vectors), block.minor_size if is_transposed else get_major_size(block), vectors.shape[2]))
    # Sparse entries address the vectors at random, so a second lane group would only displace the first from cache.
    group_count = 1 if block.is_scattered() else -(-lane_count // LANE_COUNT)
    cost = 1.5 if block.is_scattered() else group_count / 2  # per entry, in memory accesses
    bounds = compute_thread_bounds(block, is_transposed * block.minor_size * LANE_COUNT, cost)

    def gather_groups(first_lane: int) -> None:
        groups = pack_lanes(vectors, first_lane, group_count)
        threads.map_ranges(bounds, lambda first, last: _gather_products(block, first, last, groups, first_lane, out))

    def scatter_groups(first_lane: int) -> None:
        def compute_partial(first: int, last: int) -> np.ndarray:
            groups = allocate_aligned_zeros((group_count, block.minor_size, LANE_COUNT))
            _scatter_products(block, first, last, vectors, first_lane, groups)
            return groups

        _copy_lanes(out, first_lane, sum_partials(threads.map_ranges(bounds, compute_partial)), False)

    for first_lane in range(0, lane_count, group_count * LANE_COUNT):
        (scatter_groups if is_transposed else gather_groups)(first_lane)
    return out


def _multiply_models(matrix: Matrix, vectors: np.ndarray, is_transposed: bool) -> np.ndarray:
    model_count, length = vectors.shape[:2]
    output_shape = vectors.shape[2:]
    vectors = np.ascontiguousarray(vectors).reshape(model_count, length, int(np.prod(output_shape)))
    lane_count = model_count * vectors.shape[2]
    if lane_count > 1 and matrix.has_local_products and not (matrix.is_dense and lane_count > _MAX_DENSE_LANES):
        product = _multiply_block(matrix.stored_block, vectors, is_transposed != matrix.is_column_major)
        if is_transposed:
            matrix.row_comm.allreduce_sum_inplace(product)
    else:
        columns = vectors.swapaxes(0, 1).reshape((length, lane_count) if lane_count > 1 else length)
        product = (matrix.transpose_matvec if is_transposed else matrix.matvec)(columns)
        product = np.ascontiguousarray(product.reshape(len(product), model_count, vectors.shape[2]).swapaxes(0, 1))
    return product.reshape(*product.shape[:2], *output_shape)


def multiply_models(matrix: Matrix, w: np.ndarray) -> np.ndarray:
    """Return `X @ w[model]` for each model. Collective."""
    return _multiply_models(matrix, w, False)


def multiply_models_transposed(matrix: Matrix, row_values: np.ndarray) -> np.ndarray:
    """Return `X.T @ row_values[model]` for each model. Collective."""
    return _multiply_models(matrix, row_values, True)
