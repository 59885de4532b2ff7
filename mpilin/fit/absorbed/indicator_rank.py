"""The number of parameters that absorbed effects add: the matrix rank of their indicator columns."""

from itertools import combinations

import numpy as np
import scipy.sparse
from scipy.linalg import lapack
from scipy.sparse.csgraph import minimum_spanning_tree

from mpilin.linalg.components import find_component_roots
from mpilin.linalg.levels import Levels
from mpilin.linalg.reshape import compute_starts

_MAX_DENSE_LEVELS = 1500  # total over all factors but the largest; their Gram matrix takes 18 MB
_MIN_PIVOT = 1e-11  # in that Gram matrix, scaled to a unit diagonal
_CHUNK_ROWS = 1 << 16


def _add_difference_gram(gram: np.ndarray, groups: np.ndarray, columns: np.ndarray, group_count: int) -> np.ndarray:
    """Add D'D to `gram`, where a row of D is a row's indicators minus those of one reference row of its group.

    `columns` holds each row's indicator indices. Return those of each group's reference row, or -1 if it is empty.
    """
    reference_rows = np.full(group_count, -1)
    reference_rows[groups] = np.arange(len(groups))
    references = np.full((group_count, columns.shape[1]), -1, columns.dtype)
    references[reference_rows >= 0] = columns[reference_rows[reference_rows >= 0]]
    signs = np.repeat([1.0, -1.0], columns.shape[1])
    for start in range(0, len(groups), _CHUNK_ROWS):
        chunk = slice(start, start + _CHUNK_ROWS)
        indices = np.hstack([columns[chunk], references[groups[chunk]]])
        arrays = np.tile(signs, len(indices)), indices.ravel(), np.arange(len(indices) + 1) * len(signs)
        differences = scipy.sparse.csr_array(arrays, (len(indices), len(gram)))
        product = (differences.T @ differences).tocoo()
        gram[product.coords] += product.data
    return references


def _compute_within_rank(largest_factor: Levels, other_factors: list[Levels], row_mask: np.ndarray) -> int:
    """Return the rank of the indicators of `other_factors` after eliminating those of `largest_factor`."""
    starts = compute_starts(np.array([factor.level_count for factor in other_factors]))
    columns = np.column_stack(
        [
            (factor.gather_global_codes(row_mask) + start).astype(np.int32)
            for factor, start in zip(other_factors, starts, strict=False)
        ]
    )
    gram = np.zeros((starts[-1], starts[-1]))
    exchange = largest_factor.exchange
    references = exchange.send_to_owners(
        _add_difference_gram(gram, largest_factor.codes[row_mask], columns, largest_factor.local_level_count)
    )
    has_reference = references[:, 0] >= 0  # a level's owner connects the reference rows that the ranks chose for it
    _add_difference_gram(gram, exchange.owned_indices[has_reference], references[has_reference], exchange.owned_count)
    scale = np.sqrt(np.maximum(largest_factor.comm.allreduce_sum_inplace(gram).diagonal(), 1))
    gram /= scale
    gram /= scale[:, None]
    return largest_factor.comm.broadcast_if_heterogeneous(
        int(lapack.dpstrf(gram.T, tol=_MIN_PIVOT, overwrite_a=True)[2])
    )


def compute_indicator_rank(factors: list[Levels], level_counts: list[int], row_mask: np.ndarray) -> int:
    """Return the matrix rank of the indicators of `factors` on the rows in `row_mask`. Collective.

    `level_counts` is the number of levels of each factor on those rows. A factor that another determines is dropped.
    The result is exact if at most two remain, or if all but the largest have at most `_MAX_DENSE_LEVELS` levels in
    total. Otherwise it is the least upper bound that pairs of factors give.
    """
    component_counts = np.zeros((len(factors), len(factors)), np.int64)
    remaining_indices = sorted(range(len(factors)), key=lambda index: -level_counts[index])
    for finer_index, coarser_index in combinations(tuple(remaining_indices), 2):
        if finer_index in remaining_indices and coarser_index in remaining_indices:
            roots = find_component_roots([factors[finer_index], factors[coarser_index]], row_mask)
            edge_count = np.count_nonzero(roots != np.arange(len(roots)))  # of a spanning forest
            component_counts[finer_index, coarser_index] = (
                level_counts[finer_index] + level_counts[coarser_index] - edge_count
            )
            if component_counts[finer_index, coarser_index] == level_counts[coarser_index]:
                remaining_indices.remove(coarser_index)
    largest_factor, *other_factors = (factors[index] for index in remaining_indices)
    if len(other_factors) > 1 and sum(factor.level_count for factor in other_factors) <= _MAX_DENSE_LEVELS:
        return level_counts[remaining_indices[0]] + _compute_within_rank(largest_factor, other_factors, row_mask)
    # Two factors share one dimension per component, and those shared along a spanning tree are independent.
    redundant_count = -minimum_spanning_tree(-component_counts[np.ix_(remaining_indices, remaining_indices)]).sum()
    return sum(level_counts[index] for index in remaining_indices) - int(redundant_count)
