"""Mean imputation of a table's numeric columns."""

from typing import Any

import numpy as np

from mpilin.data.shard import Shard
from mpilin.errors import InputError
from mpilin.io.source import ReadOptions
from mpilin.io.tables.codebook import get_dense_values
from mpilin.jit.compile import exact_kernel
from mpilin.linalg.imputed import ImputedCells
from mpilin.linalg.storage.blocks import Block, make_dense
from mpilin.linalg.storage.streamed import iterate_chunks, rewrite_chunks
from mpilin.logger import log
from mpilin.parallel import threads
from mpilin.parallel.communicator import Communicator

_STORED_ZERO = float(np.finfo(np.float32).tiny)  # for a mean of 0, so that a sparse matrix stores the imputed cells


def reject_missing_values(
    comm: Communicator, shard: Shard, is_missing: np.ndarray, source: str, column_name: str, advice: str
) -> None:
    """Raise `InputError` for the first row in which `is_missing` is true. Collective."""
    with comm.synchronize_errors():
        if is_missing.any():
            row = shard.first_row + int(np.argmax(is_missing)) + 1
            raise InputError(f"{source}: row {row} (counting from 1), column {column_name} is missing or NaN; {advice}")


@exact_kernel
def _sum_columns(values: np.ndarray, weight: np.ndarray) -> np.ndarray:
    """Return a (5, columns) array: the observed weighted sum and weight, the NaN count, the minimum and -maximum."""
    sums = np.zeros((5, values.shape[1]))
    sums[3:] = np.inf
    for row in range(len(values)):
        for column in range(values.shape[1]):
            value = np.float64(values[row, column])
            is_observed = (value == value) & (weight[row] > 0)
            sums[0, column] += weight[row] * value if is_observed else 0.0
            sums[1, column] += weight[row] if is_observed else 0.0
            sums[2, column] += value != value
            sums[3, column] = value if is_observed & (value < sums[3, column]) else sums[3, column]
            sums[4, column] = -value if is_observed & (-value < sums[4, column]) else sums[4, column]
    return sums


def compute_column_means(comm: Communicator, shard: Shard) -> tuple[np.ndarray, np.ndarray]:
    """Return each column's weighted mean (0 for a category) and its number of missing values. Collective."""
    weight = shard.get_weights()
    sums = np.zeros((3, shard.features.count))
    extremes = np.full((2, shard.features.count), np.inf)
    for rows, block in iterate_chunks(shard.X):
        for accumulators in threads.map_slices(
            _sum_columns, (get_dense_values(block), weight[rows]), cost=block.minor_size
        ):
            sums += accumulators[:3]
            extremes = np.minimum(extremes, accumulators[3:])
    totals, observed_weights, missing_counts = comm.allreduce_sum_inplace(sums)
    minimums, negated_maximums = comm.allreduce_min_inplace(extremes)
    means = np.divide(totals, observed_weights, out=np.zeros(len(totals)), where=observed_weights > 0)
    means = np.array([float(f"{mean:.11g}") for mean in means])  # later digits vary with the number of ranks
    means = np.where(minimums == -negated_maximums, minimums, means)  # so that a constant column stays constant
    if shard.features.levels:
        means[(means == 0) & (minimums < -negated_maximums) & (missing_counts > 0)] = _STORED_ZERO
    means[list(shard.features.levels)] = 0
    return means, missing_counts


def _locate_imputed_cells(
    shard: Shard, read_options: ReadOptions, schema: dict[str, Any], columns: list[int]
) -> ImputedCells:
    """Return the NaN cells of `columns`, under the feature indices that they have once categories are expanded."""
    feature_counts = np.ones(shard.features.count, np.int64)
    for column in () if read_options.for_tree else shard.features.levels:
        name = shard.features.get_name(column)
        feature_counts[column] = len(schema["levels"][name]) - (name in schema["baseline"])
    masks = [np.packbits(np.isnan(get_dense_values(block))[:, columns], axis=1) for _, block in iterate_chunks(shard.X)]
    return ImputedCells(
        (np.cumsum(feature_counts) - feature_counts)[columns], np.concatenate(masks), shard.get_weights()
    )


def impute_missing_numbers(
    comm: Communicator,
    shard: Shard,
    read_options: ReadOptions,
    schema: dict[str, Any],
    missing_counts: np.ndarray,
    source: str,
) -> None:
    """Replace each NaN in a numeric column by `schema["means"]`, or raise if the options forbid it. Collective."""
    columns = [column for column in np.flatnonzero(missing_counts).tolist() if column not in shard.features.levels]
    if not columns or (read_options.for_tree and read_options.options.missing != "mean"):
        return
    if not read_options.options.missing or "means" not in schema:
        advice = "pass --missing mean" if read_options.keeps_all_rows else "pass --missing mean or --missing drop"
        advice = advice if read_options.reference_features else f"{advice}, or --drop the column"
        advice = advice if "means" in schema else "the model stores no means to impute it with"
        is_missing = np.concatenate(
            [np.isnan(get_dense_values(block)[:, columns[0]]) for _, block in iterate_chunks(shard.X)]
        )
        reject_missing_values(comm, shard, is_missing, source, shard.features.get_name(columns[0]), advice)

    def impute_block(_: slice, block: Block) -> Block:
        values = get_dense_values(block).astype(np.float64, copy=False)
        for column in columns:
            values[np.isnan(values[:, column]), column] = schema["means"][column]
        return make_dense(values)

    if not (read_options.reference_features and read_options.keeps_all_rows):
        shard.imputed_cells = _locate_imputed_cells(shard, read_options, schema, columns)
    shard.X = rewrite_chunks(comm, shard.X, impute_block)
    log.info(f"imputed {int(missing_counts[columns].sum()):,} missing numbers with their columns' training means")
