"""Heuristics for whether an absent Zarr chunk was omitted by its writer because it held only zeros.

A lost chunk is indistinguishable on disk, so the decision is based on the array's stored chunks.
"""

from collections.abc import Callable

import numpy as np

from mpilin.io.formats.stored_array import ContentType

ReadChunk = Callable[[int], np.ndarray]  # by flat chunk index

_SAMPLED_CHUNKS = 8
_FALSE_REJECTION_PROBABILITY = 1e-4  # per array
_MAX_ALL_ZERO_SIZE = 16  # most entries accepted in labels or features that have no stored chunk
_SAMPLED_OFFSETS = 1000


def _sample_chunk_indices(is_stored: np.ndarray) -> list[int]:
    """Return the indices of a few stored chunks, preferring the neighbours of absent ones."""
    is_absent = np.pad(~is_stored, 1)
    stored_indices = np.flatnonzero(is_stored)
    has_absent_neighbour = (is_absent[:-2] | is_absent[2:])[stored_indices]
    return sorted(stored_indices[np.argsort(~has_absent_neighbour, kind="stable")][:_SAMPLED_CHUNKS].tolist())


def _is_zero(values: np.ndarray) -> np.ndarray:
    return values == ("" if values.dtype.kind in "OTU" else np.zeros((), values.dtype))


def _is_one_sorted_block(is_stored: np.ndarray, chunks: dict[int, np.ndarray]) -> bool:
    """Return whether the absent chunks could be part of the single run of zeros in a vector grouped by value."""
    absent_indices = np.flatnonzero(~is_stored)
    first_absent_index = int(absent_indices[0])
    last_absent_index = int(absent_indices[-1])
    if last_absent_index - first_absent_index + 1 != len(absent_indices):
        return False
    preceding_chunks = [chunk for index, chunk in chunks.items() if index < first_absent_index]
    following_chunks = [chunk for index, chunk in chunks.items() if index > last_absent_index]
    values = np.concatenate([*preceding_chunks, np.zeros(1, next(iter(chunks.values())).dtype), *following_chunks])
    zero_indices = np.flatnonzero(_is_zero(values))
    start = zero_indices[0]
    stop = zero_indices[-1] + 1
    interrupts_run = start > 0 and stop < len(values) and values[start - 1] == values[stop]
    return bool(stop - start == len(zero_indices) and not interrupts_run)


def is_omission_plausible(
    is_stored: np.ndarray, read_chunk: ReadChunk, omitted_size: int, is_vector: bool, content_type: ContentType
) -> bool:
    """Return whether an array's absent chunks plausibly hold only zeros.

    `is_stored` has the shape of the chunk grid, and `omitted_size` counts the entries of the largest absent chunk.
    In a matrix, zeros must occur in stored chunks too, unless it is block-sparse. In a vector, a first-order Markov
    model of the stored chunks must give a run of `omitted_size` zeros a non-negligible probability.
    """
    if not is_stored.any():
        return content_type == "any" or (
            content_type != "weights" and omitted_size * is_stored.size <= _MAX_ALL_ZERO_SIZE
        )
    chunks = {index: read_chunk(index).ravel() for index in _sample_chunk_indices(is_stored.ravel())}
    values = np.concatenate(list(chunks.values()))
    is_zero = _is_zero(values)
    if not is_vector:
        is_block_sparse = is_stored.mean() <= 0.5 and is_stored.reshape(len(is_stored), -1).any(axis=1).all()
        return bool(is_zero.any() or is_block_sparse)
    if content_type == "weights" and not is_zero.any():
        return False
    repeat_probability = max(is_zero.mean(), (is_zero[:-1] & is_zero[1:]).sum() / max(is_zero[:-1].sum(), 1))
    if _is_one_sorted_block(is_stored.ravel(), chunks):
        repeat_probability = max(repeat_probability, (values[:-1] == values[1:]).sum() / max(len(values) - 1, 1))
    return bool(repeat_probability**omitted_size * is_stored.size >= _FALSE_REJECTION_PROBABILITY)


def is_empty_prefix_plausible(indptr: np.ndarray, read_indices: Callable[[int], np.ndarray], minor_size: int) -> bool:
    """Return whether zeros can plausibly precede `indptr`, the first stored offsets of a sparse matrix.

    If a chunk of non-zero offsets was lost, the entries of all its rows (columns in CSC) fall in one, which is then too
    long or unsorted. `read_indices(n)` returns the first n indices.
    """
    entry_count = int(indptr[0])
    if entry_count > minor_size:
        return False
    is_typical_length = entry_count <= 2 * np.diff(indptr[:_SAMPLED_OFFSETS].astype(np.int64)).max(initial=0)
    return bool(is_typical_length or (np.diff(read_indices(entry_count).astype(np.int64)) > 0).all())
