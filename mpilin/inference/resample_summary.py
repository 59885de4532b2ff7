"""Selection frequencies and percentiles of coefficients over refits."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from mpilin.model.contrasts import ReferenceLevel
from mpilin.model.linear import ResampleStatistics
from mpilin.problem.coefficients import PathStep
from mpilin.solvers.method import ProblemSpec

_PERCENTILES = (2.5, 97.5)
_BATCH_CELLS = 1 << 20  # refits x coefficients sorted at a time
_MIN_BATCH_COLUMNS = 64  # since each batch loops over the refits in Python
_BATCH_COPIES = 3
_REFIT_OBJECT_BYTES = 2500  # the arrays and keys of one refit, without their data


def _get_batch_size(refit_count: int) -> int:
    return max(_BATCH_CELLS // refit_count, _MIN_BATCH_COLUMNS)


def estimate_refit_bytes(spec: ProblemSpec, refit_count: int) -> float:
    """Return the bytes of all refits' coefficients, which every rank holds, and of summarising them."""
    statistics = spec.statistics
    model_count = spec.output_count * spec.family.count_losses(statistics.class_count)
    # A lasso solution has at most row_count non-zeros.
    is_lasso = spec.has_l1 and not spec.has_l2 and not spec.options.feature_groups
    entry_count = model_count * (
        min(statistics.row_count, statistics.feature_count) if is_lasso else statistics.feature_count
    )
    batch_size = min(_get_batch_size(refit_count), model_count * statistics.feature_count)
    return refit_count * (_REFIT_OBJECT_BYTES + 16 * entry_count + 8 * _BATCH_COPIES * batch_size)


def _densify_columns(indices: list[np.ndarray], values: list[np.ndarray], columns: np.ndarray) -> np.ndarray:
    """Return `columns` of the sparse rows with these ascending `indices` and these `values`."""
    dense = np.zeros((len(indices), len(columns)))
    for dense_row, row_indices, row_values in zip(dense, indices, values, strict=True):
        if len(row_indices):
            positions = np.searchsorted(row_indices, columns).clip(max=len(row_indices) - 1)
            np.copyto(dense_row, row_values[positions], where=row_indices[positions] == columns)
    return dense


def _count_rows(indices: list[np.ndarray], column_count: int) -> np.ndarray:
    """Return the number of sparse rows that store each column."""
    counts = np.zeros(column_count, np.int64)
    for row_indices in indices:
        counts[row_indices] += 1
    return counts


class RefitTable:
    """A view of the coefficients of all refits. `non_estimable` lists the features to exclude for each refit."""

    def __init__(self, steps: list[PathStep], non_estimable: list[np.ndarray], shape: tuple[int, int]) -> None:
        self._shape = shape
        self._indices = [step.indices for step in steps]
        self._get_estimates = partial(_densify_columns, self._indices, [step.values for step in steps])
        self._non_estimable = [np.sort(features) for features in non_estimable]
        self._get_excluded = partial(
            _densify_columns, self._non_estimable, [np.ones(len(row)) for row in non_estimable]
        )

    def compute_summary(self, references: Sequence[ReferenceLevel] = ()) -> ResampleStatistics:
        """Return the selection frequencies and 95% percentile intervals, with levels contrasted to `references`."""
        output_count, feature_count = self._shape
        reference_indices: np.ndarray = np.full(self._shape, -1)
        for term, _, feature_index in references:
            if feature_index is not None:
                reference_indices[:, term.indices] = feature_index + feature_count * np.arange(output_count)[:, None]
        reference_indices = reference_indices.ravel()
        refit_count = len(self._indices)
        counts = np.tile(refit_count - _count_rows(self._non_estimable, feature_count), output_count)
        selection_frequencies = np.zeros(len(counts))
        bounds = np.tile(np.where(counts > 0, 0, np.nan), (2, 1))
        used_indices = np.flatnonzero(
            ((_count_rows(self._indices, len(counts)) > 0) | (reference_indices >= 0)) & (counts > 0)
        )
        batch_size = _get_batch_size(refit_count)
        for batch in (used_indices[start : start + batch_size] for start in range(0, len(used_indices), batch_size)):
            estimates = self._get_estimates(batch)
            is_contrast = reference_indices[batch] >= 0
            estimates[:, is_contrast] -= self._get_estimates(reference_indices[batch[is_contrast]])
            is_excluded = self._get_excluded(batch % feature_count) > 0
            selection_frequencies[batch] = ((estimates != 0) & ~is_excluded).sum(axis=0) / counts[batch]
            estimates[is_excluded] = np.nan
            compute_percentiles = np.nanpercentile if is_excluded.any() else np.percentile
            bounds[:, batch] = compute_percentiles(estimates, _PERCENTILES, axis=0)
        return ResampleStatistics(*(array.reshape(self._shape) for array in (selection_frequencies, *bounds)))
