"""Weighted Gram matrices over a block's minor indices."""

import numpy as np

from mpilin.jit.compile import kernel
from mpilin.linalg import costs
from mpilin.linalg.products import sum_partials
from mpilin.linalg.storage.blocks import Block, count_entries, get_major_size
from mpilin.parallel import threads

_CHUNK_ENTRIES = 1 << 18
# Number of BLAS multiply-adds that take as long as one scattered multiply-add.
_BLAS_SPEEDUP = costs.SPARSE_ENTRY_SECONDS / (2 * costs.BLAS_FLOP_SECONDS)


@kernel
def _fill_weighted_chunk(
    block: Block,
    major_indices: np.ndarray,
    weights: np.ndarray,
    index_map: np.ndarray | None,
    centre: np.ndarray,
    out: np.ndarray,
) -> None:
    for row in range(len(major_indices)):
        block.prefetch_major(major_indices[min(row + 4, len(major_indices) - 1)])
        sqrt_weight = np.sqrt(weights[row])
        if block.is_scattered() or index_map is not None:
            for column in range(len(centre)):
                out[row, column] = -sqrt_weight * centre[column]
        start, stop = block.get_span(major_indices[row])
        for entry_index in range(start, stop):
            index, value = block.get_entry(major_indices[row], entry_index)
            if index_map is None:
                out[row, index] = sqrt_weight * (value - centre[index])
            elif index_map[index] >= 0:
                out[row, index_map[index]] = sqrt_weight * (value - centre[index_map[index]])


@kernel
def _add_outer_products(
    block: Block, major_indices: np.ndarray, weights: np.ndarray, index_map: np.ndarray, out: np.ndarray
) -> None:
    """Add the weighted outer products to `out`, such that `out + out.T` is the Gram matrix.

    The last row and column of `out` belong to an implicit column of ones.
    """
    columns = np.empty(len(out), np.uint64)
    values = np.empty(len(out))
    for row in range(len(major_indices)):
        columns[0] = len(out) - 1
        values[0] = 1.0
        entry_count = 1
        start, stop = block.get_span(major_indices[row])
        for entry_index in range(start, stop):
            index, value = block.get_entry(major_indices[row], entry_index)
            if index_map[index] >= 0:
                columns[entry_count] = index_map[index]
                values[entry_count] = value
                entry_count += 1
        for first in range(entry_count):
            scale = weights[row] * values[first]
            for second in range(first):
                out[columns[first], columns[second]] += scale * values[second]
            out[columns[first], columns[first]] += scale * values[first] / 2


def compute_gram(
    block: Block,
    major_indices: np.ndarray,
    weights: np.ndarray,
    indices: np.ndarray | None = None,
    centre: np.ndarray | None = None,
    use_float32: bool = False,
) -> np.ndarray:
    """Return the sum of `weight * outer(x - centre, x - centre)` over the major slices x at `major_indices`.

    x is restricted to the minor `indices` (default: all). `weights` is aligned with `major_indices`, and `centre` with
    `indices`. With `use_float32` the result may have only float32 accuracy.
    """
    column_count = block.minor_size if indices is None else len(indices)
    offsets = np.zeros(column_count) if centre is None else np.ascontiguousarray(centre)
    index_map = np.full(block.minor_size, -1)
    index_map[slice(None) if indices is None else indices] = np.arange(column_count)
    dtype = np.result_type(block.values, np.float32) if use_float32 and block.is_dense else np.dtype(np.float64)

    def compute_with_blas(first: int, last: int) -> np.ndarray:
        out = np.zeros((column_count, column_count))
        buffer = np.empty(
            (min(max(_CHUNK_ENTRIES // max(column_count, 64), column_count), last - first), column_count), dtype
        )
        for start in range(first, last, max(len(buffer), 1)):
            rows = slice(start, min(start + len(buffer), last))
            chunk = buffer[: rows.stop - start]
            _fill_weighted_chunk(
                block, major_indices[rows], weights[rows], None if indices is None else index_map, offsets, chunk
            )
            out += chunk.T @ chunk
        return out

    def compute_with_outer_products(first: int, last: int) -> np.ndarray:
        half_gram = np.zeros((column_count + 1, column_count + 1))
        _add_outer_products(block, major_indices[first:last], weights[first:last], index_map, half_gram)
        full_gram = half_gram + half_gram.T
        correction = np.outer(full_gram[-1, :-1] - full_gram[-1, -1] / 2 * offsets, offsets)
        return full_gram[:-1, :-1] - correction - correction.T

    mean_major_length = min(count_entries(block) / max(get_major_size(block), 1), column_count)
    use_outer_products = not block.is_dense and mean_major_length**2 * _BLAS_SPEEDUP < column_count**2
    cost = mean_major_length + (mean_major_length**2 if use_outer_products else column_count**2 / _BLAS_SPEEDUP)
    partition_count = threads.choose_partition_count(
        len(major_indices) * cost, max(threads.GRAIN_SIZE, 2 * column_count**2)
    )
    return sum_partials(
        threads.map_ranges(
            threads.compute_even_bounds(len(major_indices), partition_count),
            compute_with_outer_products if use_outer_products else compute_with_blas,
        )
    )
