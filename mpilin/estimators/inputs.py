"""Validation and conversion of estimator inputs. X is copied only if the kernels cannot read its memory layout."""

from collections.abc import Iterator
from contextlib import contextmanager
from numbers import Integral
from typing import Any

import numpy as np
import scipy.sparse

from mpilin.data.column_values import to_days
from mpilin.errors import InputError
from mpilin.io.validation import array_checks, feature_attributes
from mpilin.linalg.storage.blocks import Block
from mpilin.parallel import threads
from mpilin.parallel.communicator import Communicator


@contextmanager
def synchronize_errors(comm: Communicator) -> Iterator[None]:
    """Extend `comm.synchronize_errors` to scikit-learn's `ValueError` and `TypeError`. Collective.

    Raised on one rank only, they would deadlock the other ranks.
    """
    with comm.synchronize_errors():
        try:
            yield
        except (ValueError, TypeError) as error:
            if comm.size == 1:
                raise
            raise InputError(f"rank {comm.rank}: {error}") from error


def check_equal_across_ranks(comm: Communicator, **local_values: object) -> None:
    """Raise `InputError`, naming the keyword, if any of `local_values` differs between ranks. Collective."""
    root_values, *other_ranks_values = comm.allgather(local_values)
    for rank, rank_values in enumerate(other_ranks_values, 1):
        for name in (name for name in root_values if root_values[name] != rank_values[name]):
            raise InputError(
                f"ranks 0 and {rank} differ in {name}: {root_values[name]!s:.200} and {rank_values[name]!s:.200}"
            )


class _WriteableView:
    """A view of a read-only array that is flagged writeable; no fit writes to it.

    numba would otherwise compile every kernel again for the read-only array type.
    """

    def __init__(self, array: np.ndarray) -> None:
        self._base_array = array
        self.__array_interface__ = array.__array_interface__ | {"data": (array.ctypes.data, False)}


def _as_kernel_array(array: np.ndarray) -> np.ndarray:
    array = np.require(array, requirements=["C", "A"])
    return array if array.flags.writeable else np.asarray(_WriteableView(array))


def zero_unweighted_nonfinite(X: Any, weight: np.ndarray | None) -> Any:
    """Return `X`, or a copy with the zero-weight rows set to 0 if any of them has a non-finite value."""
    if weight is None or weight.all():
        return X
    has_zero_weight = weight == 0
    if scipy.sparse.issparse(X):
        if not np.isfinite(X[has_zero_weight].data).all():
            X = X.copy()
            X.data[: X.nnz][np.repeat(has_zero_weight, np.diff(X.indptr))] = 0
        return X
    return X if np.isfinite(X[has_zero_weight]).all() else np.where(has_zero_weight[:, None], X.dtype.type(0), X)


def validate_block(X: Any, name: str, allow_missing: bool) -> Block:
    """Validate the numeric array or CSR matrix `X` and return it as a `Block`; errors refer to it as `name`."""
    location = array_checks.BlockLocator(name)
    if not scipy.sparse.issparse(X):
        return array_checks.validate_dense(_as_kernel_array(X), location, allow_missing)
    indptr = _as_kernel_array(X.indptr)
    indices = _as_kernel_array(X.indices[: X.nnz])
    values = _as_kernel_array(X.data[: X.nnz])
    array_checks.check_indices(indptr, indices, X.shape[1], location)
    return array_checks.validate_sparse(indptr, indices, values, X.shape[1], location, allow_missing)


def as_block(comm: Communicator, X: Any, allow_missing: bool) -> Block:
    """Return the feature matrix `X` as a validated `Block`, cast to float64 if it is small and on a single rank."""
    array_checks.check_feature_count(X.shape[1], "X")
    if comm.size == 1 and X.size < threads.GRAIN_SIZE:
        X = X.astype(np.float64, copy=False)  # far cheaper than compiling kernels for another dtype
    return validate_block(X, "X", allow_missing)


def convert_nullable_integers(values: Any) -> Any:
    """Return pandas nullable integers as an object array, and any other `values` unchanged.

    NumPy's own conversion would turn them into floats.
    """
    dtype = getattr(values, "dtype", None)
    if isinstance(dtype, np.dtype) or getattr(dtype, "kind", "O") not in "iu":
        return values
    return values.to_numpy(object, na_value=np.nan)


def _as_vector(values: Any, name: str, length: int) -> np.ndarray:
    values = np.asarray(convert_nullable_integers(values))
    if values.shape != (length,):
        raise InputError(f"{name} must have the shape ({length},), not {values.shape}")
    return values


def validate_feature_array(values: Any, field: str, feature_count: int) -> np.ndarray:
    """Return a validated copy of the per-feature parameter `field`, of shape (feature_count,)."""
    values = _as_vector(values, field, feature_count)
    if values.dtype.kind == "O":
        values = as_labels(values, field, feature_count) if field == "feature_groups" else values.astype(np.float64)
    return feature_attributes.validate_attribute(
        field, values.copy(), lambda feature_index: f"{field}[{feature_index}]"
    )


def as_numbers(
    values: Any, name: str, length: int, allow_negative: bool = True, weight: np.ndarray | None = None
) -> np.ndarray | None:
    """Return `values` as a validated float64 vector of `length` entries, with 0 where `weight` is 0, or None."""
    if values is None:
        return None
    values = _as_vector(values, name, length)
    numbers = np.array(values if weight is None else np.where(weight > 0, values, 0), np.float64)
    return array_checks.validate_numbers(numbers, lambda row_index: f"{name}[{row_index}]", allow_negative)


def as_labels(values: Any, name: str, length: int, weight: np.ndarray | None = None) -> np.ndarray:
    """Return `values` as a validated vector of str, int64 or float64 labels; dates and durations become days.

    The label of a zero-weight row is replaced by that of another row, so it may be invalid.
    """
    values = _as_vector(values, name, length).copy()
    if weight is not None and length:
        values[weight == 0] = values[weight.argmax()] if weight.any() else 0
    if values.dtype.kind in "mM":
        values = to_days(values)
    if values.dtype.kind == "O":
        is_text = np.array([isinstance(value, str) for value in values], bool)
        if is_text.any() and not is_text.all():
            raise InputError(f"{name}[{is_text.argmin()}] is {values[is_text.argmin()]!r}, among labels that are text")
        if all(isinstance(value, Integral) for value in values):
            values = values.astype(np.int64 if all(-(2**63) <= value < 2**63 for value in values) else str)
        else:
            values = values.astype(str if is_text.any() else np.float64)
    return array_checks.validate_labels(
        values.astype(str) if values.dtype.kind in "ST" else values, lambda row_index: f"{name}[{row_index}]"
    )


def is_frame(X: Any) -> bool:
    """Return whether `X` is a data frame of any library, judged by its `columns` attribute."""
    return hasattr(X, "columns") and not isinstance(X, np.ndarray)


def is_numeric_frame(frame: Any) -> bool:
    """Return whether `frame` is a pandas frame of only numeric columns. Other libraries' frames are read as tables."""
    return all(getattr(dtype, "kind", "O") in "biuf" for dtype in getattr(frame, "dtypes", [None]))


def cast_to_common_dtype(comm: Communicator, labels: np.ndarray, name: str, has_weighted_rows: bool) -> np.ndarray:
    """Cast `labels` to one dtype on all ranks, ignoring ranks without `has_weighted_rows`. Collective."""
    dtype_kinds = {
        dtype_kind for dtype_kind in comm.allgather(labels.dtype.kind if has_weighted_rows else None) if dtype_kind
    }
    if "U" in dtype_kinds and len(dtype_kinds) > 1:
        raise InputError(f"{name} holds text on some ranks and numbers on others")
    return labels.astype(str if "U" in dtype_kinds else np.float64 if "f" in dtype_kinds else np.int64, copy=False)
