"""Multithreaded arithmetic on long float64 vectors."""

import numpy as np

from mpilin.jit.compile import kernel
from mpilin.parallel import threads
from mpilin.parallel.communicator import Communicator


@kernel
def _compute_axpby(
    out: np.ndarray, first: np.ndarray, second: np.ndarray, first_scale: float, second_scale: float
) -> None:
    for index in range(len(out)):
        out[index] = first_scale * first[index] + second_scale * second[index]


@kernel
def _add_scaled(out: np.ndarray, other: np.ndarray, out_scale: float, scale: float) -> None:
    for index in range(len(out)):
        out[index] = out_scale * out[index] + scale * other[index]


@kernel
def _add_product(out: np.ndarray, first: np.ndarray, second: np.ndarray) -> None:
    for index in range(len(out)):
        out[index] += first[index] * second[index]


def add_product(out: np.ndarray, first: np.ndarray, second: np.ndarray) -> None:
    """Add the elementwise product `first * second` to `out`, in place."""
    assert out.flags.c_contiguous
    threads.map_slices(_add_product, (out.ravel(), first.ravel(), second.ravel()), cost=0.5)


@kernel
def _sum_weighted_squares(weights: np.ndarray, values: np.ndarray) -> float:
    total = 0.0
    for index in range(len(values)):
        total += weights[index] * values[index] * values[index]
    return total


def sum_weighted_squares(weights: np.ndarray, values: np.ndarray) -> float:
    """Return the sum of `weights * values**2` over all elements."""
    return sum(threads.map_slices(_sum_weighted_squares, (weights.ravel(), values.ravel()), cost=0.25))


def dot(first: np.ndarray, second: np.ndarray) -> float:
    """Return the inner product of the flattened arrays, without reducing over ranks."""
    return float(sum(threads.map_slices(np.dot, (first.ravel(), second.ravel()), cost=0.25)))


def copy(source: np.ndarray, out: np.ndarray | None = None) -> np.ndarray:
    """Copy `source` into `out` (default: a new float64 array), and return `out`."""
    out = np.empty(source.shape) if out is None else out
    threads.map_slices(np.copyto, (out, source), cost=source[:1].size / 2)
    return out


def add_scaled(
    first: np.ndarray, scale: float, second: np.ndarray, first_scale: float = 1.0, out: np.ndarray | None = None
) -> np.ndarray:
    """Return `first_scale * first + scale * second`, in the contiguous `out` or else in a new array."""
    out = np.empty(first.shape) if out is None else out
    threads.map_slices(
        _compute_axpby, (out.ravel(), first.ravel(), second.ravel()), float(first_scale), float(scale), cost=0.5
    )
    return out


def add_scaled_inplace(out: np.ndarray, scale: float, other: np.ndarray, out_scale: float = 1.0) -> None:
    """Set `out` to `out_scale * out + scale * other`."""
    assert out.flags.c_contiguous
    threads.map_slices(_add_scaled, (out.ravel(), other.ravel()), float(out_scale), float(scale), cost=0.5)


@kernel
def _add_to_rows(out: np.ndarray, array: np.ndarray, row: np.ndarray) -> None:
    for index in range(len(array)):
        for column in range(len(row)):
            out[index, column] = array[index, column] + row[column]


def add_to_rows(array: np.ndarray, row: np.ndarray) -> np.ndarray:
    """Return `array + row` for one or two axes. NumPy's broadcasting is several times slower if `row` is short."""
    if array.ndim == 1:
        return array + row
    out = np.empty(array.shape)
    threads.map_slices(_add_to_rows, (out, array), row, cost=len(row) / 2)
    return out


def scale_rows(factors: np.ndarray, array: np.ndarray) -> np.ndarray:
    """Return a new array whose row i is `factors[i] * array[i]`."""
    out = np.empty(array.shape)
    threads.map_slices(np.multiply, (align_rows(factors, array), array, out), cost=array[:1].size / 2)
    return out


@kernel
def _divide_or_zero(out: np.ndarray, numerator: np.ndarray, denominator: np.ndarray, scale: float) -> None:
    for index in range(len(out)):
        out[index] = scale * numerator[index] / denominator[index] if denominator[index] > 0 else 0.0


def divide_or_zero(numerator: np.ndarray, denominator: np.ndarray, scale: float = 1.0) -> np.ndarray:
    """Return `scale * numerator / denominator`, with 0 where `denominator` is not positive."""
    out = np.empty(denominator.shape)
    threads.map_slices(_divide_or_zero, (out.ravel(), numerator.ravel(), denominator.ravel()), float(scale))
    return out


def align_rows(factors: np.ndarray, array: np.ndarray) -> np.ndarray:
    """Return `factors`, reshaped to broadcast along the first axis of `array`."""
    return factors if array.ndim == 1 else factors[:, None]


def mask_top_k(comm: Communicator, values: np.ndarray, k: int) -> np.ndarray:
    """Return a mask of the local `values` that are among the `k` largest over all ranks. Collective."""
    local_indices = np.argpartition(-values, k)[:k] if len(values) > k else np.arange(len(values))
    counts = comm.allgather_counts(len(local_indices))
    top_indices = np.argsort(-comm.allgatherv(values[local_indices], counts), kind="stable")[:k] - sum(
        counts[: comm.rank]
    )
    mask = np.zeros(len(values), bool)
    mask[local_indices[top_indices[(top_indices >= 0) & (top_indices < len(local_indices))]]] = True
    return comm.broadcast_if_heterogeneous(mask) if comm.size == 1 else mask


def compute_column_dots(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return the dot product of each column of `first` with the same column of `second`."""
    return np.einsum("ik,ik->k", first, second)


def sum_columns(values: np.ndarray) -> np.ndarray:
    """Return the sum of each column of `values`."""
    return np.ones(len(values)) @ values  # values.sum(axis=0) is slow if the last axis is short
