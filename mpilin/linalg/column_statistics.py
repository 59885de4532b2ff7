"""Weighted statistics of X's columns."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from mpilin.jit.compile import exact_kernel
from mpilin.linalg import products
from mpilin.linalg.matrix import Matrix
from mpilin.linalg.storage import genotypes
from mpilin.linalg.storage.blocks import Block, compute_thread_bounds, make_dense
from mpilin.linalg.storage.genotype_codes import count_codes
from mpilin.linalg.storage.genotypes import PackedGenotypes
from mpilin.linalg.storage.streamed import iterate_chunks
from mpilin.parallel import threads

# Slices of the kernel's 8 accumulators per column. The maximum is stored negated, so that one min-reduction gives
# both extremes.
_SUMS = slice(0, 4)
_EXTREMES = slice(4, 6)
_EXTREME_WEIGHTS = slice(6, 8)
_INITIAL_ACCUMULATORS = (0, 0, 0, 0, np.inf, np.inf, 0, 0)


class ColumnStatistics(NamedTuple):
    """Statistics of each column of a rank's block, over the rows of positive weight."""

    mean: np.ndarray
    variance: np.ndarray  # exactly 0 for a constant column
    minimum: np.ndarray
    maximum: np.ndarray
    nonzero_count: np.ndarray  # number of rows with a nonzero value
    nonzero_weight: np.ndarray
    minimum_weight: np.ndarray  # total weight of the rows that equal `minimum`
    maximum_weight: np.ndarray
    imputed_weight: np.ndarray  # total weight of the imputed cells; 0 if they are not tracked
    total_weight: float


@exact_kernel
def _accumulate_major_range(
    block: Block, first: int, last: int, is_column_major: bool, weight: np.ndarray, centre: np.ndarray, out: np.ndarray
) -> None:
    for major_index in range(first, last):
        if not is_column_major and weight[major_index] <= 0:
            continue
        block.prefetch_sequential(major_index)
        start, stop = block.get_span(major_index)
        for entry_index in range(start, stop):
            index, value = block.get_entry(major_index, entry_index)
            row, column = (np.int64(index), major_index) if is_column_major else (major_index, np.int64(index))
            if weight[row] > 0 and value != 0:
                deviation = value - centre[column]
                out[column, 0] += 1
                out[column, 1] += weight[row]
                out[column, 2] += weight[row] * deviation
                out[column, 3] += weight[row] * deviation * deviation
                for extreme_index, signed_value in ((4, np.float64(value)), (5, -np.float64(value))):
                    if signed_value <= out[column, extreme_index]:
                        out[column, extreme_index + 2] = weight[row] + (
                            out[column, extreme_index + 2] if signed_value == out[column, extreme_index] else 0
                        )
                        out[column, extreme_index] = signed_value


def _merge_extremes(values: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the minimum of `values` over axis 0, and the sum of `weights` where that minimum is attained."""
    minimum = values.min(axis=0)
    return minimum, np.where(values == minimum, weights, 0).sum(axis=0)


def sum_code_weights(block: PackedGenotypes, weight: np.ndarray, counts: np.ndarray | None = None) -> np.ndarray:
    """Return the total weight of each genotype code, as features x 4. A covariate's row is arbitrary.

    `counts`, the `count_codes` of the rows of positive `weight`, saves a pass if those weights are equal.
    """
    max_weight = weight.max(initial=0)
    if ((weight == 0) | (weight == max_weight)).all():
        return max_weight * (count_codes(block.words, block.sources, weight != 0) if counts is None else counts)
    variants = block if isinstance(block, genotypes.VariantMajor) else block.transpose_block()
    indicators = (np.tile(row, (len(block.sources), 1)) for row in np.eye(4))
    return np.column_stack([products.matvec(variants._replace(doses=doses), weight) for doses in indicators])


def _compute_genotype_statistics(block: PackedGenotypes, weight: np.ndarray) -> ColumnStatistics:
    """Return the statistics of a block that holds every sample of its variants and covariates."""
    doses = block.doses
    total_weight = weight.sum()
    counts = count_codes(block.words, block.sources, weight > 0)
    code_weights = sum_code_weights(block, weight, counts)
    mean = (code_weights * doses).sum(axis=1) / total_weight
    minimum, minimum_weight = _merge_extremes(np.where(code_weights > 0, doses, np.inf).T, code_weights.T)
    negated_maximum, maximum_weight = _merge_extremes(np.where(code_weights > 0, -doses, np.inf).T, code_weights.T)
    variance = (code_weights * (doses - mean[:, None]) ** 2).sum(axis=1) / total_weight
    statistics = ColumnStatistics(
        mean=mean,
        variance=np.where(minimum == -negated_maximum, 0, variance),
        minimum=minimum,
        maximum=-negated_maximum,
        nonzero_count=(counts * (doses != 0)).sum(axis=1),
        nonzero_weight=(code_weights * (doses != 0)).sum(axis=1),
        minimum_weight=minimum_weight,
        maximum_weight=maximum_weight,
        imputed_weight=code_weights[:, genotypes.MISSING_CODE].copy(),
        total_weight=total_weight,
    )
    if len(covariates := np.flatnonzero(block.sources < 0)):
        values = make_dense(block.covariates[~block.sources[covariates]].T)
        for array, covariate_values in zip(
            statistics[:-1], compute_statistics(Matrix.from_local_block(values), weight), strict=False
        ):
            array[covariates] = covariate_values
    return statistics


def _accumulate_block(matrix: Matrix, block: Block, weight: np.ndarray, centre: np.ndarray) -> np.ndarray:
    """Return this rank's accumulators, as columns x 8."""
    thread_accumulators: dict[int, np.ndarray] = {}

    def accumulate_partition(chunk: Block, chunk_weight: np.ndarray, bounds: Sequence[int], thread_index: int) -> None:
        if thread_index not in thread_accumulators:
            thread_accumulators[thread_index] = np.tile(_INITIAL_ACCUMULATORS, (matrix.local_column_count, 1))
        first, last = bounds[thread_index : thread_index + 2]
        _accumulate_major_range(
            chunk, first, last, matrix.is_column_major, chunk_weight, centre, thread_accumulators[thread_index]
        )

    for major_range, chunk in iterate_chunks(block):
        bounds = compute_thread_bounds(chunk, len(_INITIAL_ACCUMULATORS) * matrix.local_column_count)
        threads.run_partitions(
            partial(accumulate_partition, chunk, weight if matrix.is_column_major else weight[major_range], bounds),
            len(bounds) - 1,
        )
    merged = thread_accumulators.pop(0)
    for thread_index in sorted(thread_accumulators):
        other = thread_accumulators.pop(thread_index)
        merged[:, _SUMS] += other[:, _SUMS]
        merged[:, _EXTREMES], merged[:, _EXTREME_WEIGHTS] = _merge_extremes(
            *(np.array([merged[:, field], other[:, field]]) for field in (_EXTREMES, _EXTREME_WEIGHTS))
        )
    return merged


def compute_statistics(matrix: Matrix, weight: np.ndarray) -> ColumnStatistics:
    """Return the column statistics under `weight`, in two passes to avoid cancellation. Collective."""
    block = matrix.stored_block
    if isinstance(block, PackedGenotypes):
        return _compute_genotype_statistics(block, weight)
    row_count, total_weight = matrix.row_comm.allreduce_sums(np.count_nonzero(weight), weight.sum())
    centre = matrix.scatter_features(matrix.transpose_matvec(weight)) / total_weight
    accumulators = _accumulate_block(matrix, block, weight, centre)
    extremes = matrix.allreduce_column_minima(accumulators[:, _EXTREMES].copy())
    accumulators[:, _EXTREME_WEIGHTS] *= accumulators[:, _EXTREMES] == extremes
    sums = matrix.allreduce_column_sums(np.hstack([accumulators[:, _SUMS], accumulators[:, _EXTREME_WEIGHTS]])).T
    del accumulators
    nonzero_count, nonzero_weight, first_moment, second_moment = sums[_SUMS]
    has_zeros = nonzero_count < row_count
    zero_weight = np.where(has_zeros, np.maximum(total_weight - nonzero_weight, 0), 0)
    implicit_zero = np.where(has_zeros, 0, np.inf)
    (minimum, minimum_weight), (negated_maximum, maximum_weight) = (
        _merge_extremes(np.array([extreme, implicit_zero]), np.array([extreme_weight, zero_weight]))
        for extreme, extreme_weight in zip(extremes.T, sums[_SUMS.stop :], strict=True)
    )
    mean_error = (first_moment - zero_weight * centre) / total_weight
    variance = np.maximum((second_moment + zero_weight * centre**2) / total_weight - mean_error**2, 0)
    variance[minimum == -negated_maximum] = 0
    mean = centre + mean_error
    weights = nonzero_weight, minimum_weight, maximum_weight, np.zeros(len(mean))
    return ColumnStatistics(mean, variance, minimum, -negated_maximum, nonzero_count, *weights, total_weight)


def merge_statistics(subsets: Sequence[ColumnStatistics]) -> ColumnStatistics:
    """Return the statistics of the union of disjoint sets of rows."""
    stacked = ColumnStatistics(*map(np.array, zip(*subsets, strict=True)))  # type: ignore[arg-type]
    total_weight = float(np.sum(stacked.total_weight))
    weight_fractions = np.divide(stacked.total_weight, total_weight)
    mean = weight_fractions @ stacked.mean
    minimum, minimum_weight = _merge_extremes(stacked.minimum, stacked.minimum_weight)
    negated_maximum, maximum_weight = _merge_extremes(-stacked.maximum, stacked.maximum_weight)
    variance = np.where(
        minimum == -negated_maximum, 0, weight_fractions @ (stacked.variance + (stacked.mean - mean) ** 2)
    )
    nonzero_count = stacked.nonzero_count.sum(axis=0)
    weights = stacked.nonzero_weight.sum(axis=0), minimum_weight, maximum_weight, stacked.imputed_weight.sum(axis=0)
    return ColumnStatistics(mean, variance, minimum, -negated_maximum, nonzero_count, *weights, total_weight)
