"""X as a distributed linear operator, independent of its split among ranks and its local storage format."""

from copy import copy
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from mpilin.linalg import products, vectors
from mpilin.linalg.ghosts import GhostExchange
from mpilin.linalg.redistribute import redistribute_by_minor
from mpilin.linalg.reshape import compute_starts, count_minor_entries, take_major, take_minor, transpose_block
from mpilin.linalg.shuffle import RowShuffle
from mpilin.linalg.storage.blocks import (
    CACHE_RESIDENT_SIZE,
    INDEX_DTYPE,
    Block,
    compute_balanced_bounds,
    count_bytes,
    count_entries,
    get_major_lengths,
    get_major_size,
)
from mpilin.linalg.storage.streamed import iterate_chunks
from mpilin.linalg.submatrix import Submatrix
from mpilin.parallel import threads
from mpilin.parallel.communicator import Communicator


@dataclass(frozen=True)
class Layout:
    """The distribution of X among the ranks, and its storage order on each."""

    split: str = "rows"  # the axis that is partitioned among ranks: "rows" or "columns"
    is_column_major: bool = False  # whether the major slices of a rank's block are columns
    # With a row split: whether long feature vectors are distributed among the ranks instead of replicated.
    splits_vectors: bool = False
    is_compact: bool = False  # whether to drop empty columns and, if row-major, number the most frequent first
    output_count: int = 1  # entries per feature in a feature vector
    replicated: bool = False  # whether every rank stores all of X and computes without communication
    is_shuffled: bool = False  # with a row split: whether rows are first shuffled across ranks


def compute_column_bounds(comm: Communicator, block: Block) -> list[int]:
    """Return `comm.size + 1` bounds of column ranges with about equal entry counts. Collective."""
    if block.is_dense:
        return threads.compute_even_bounds(block.minor_size, comm.size)
    return compute_balanced_bounds(
        compute_starts(comm.allreduce_sum_inplace(count_minor_entries(block)) + 1), comm.size
    )


class Matrix:
    """The distributed matrix X: each rank stores one block, and the matching entries of row and feature vectors.

    A *row vector* has one entry per local row. A *feature vector* has one entry per element of `feature_ids`. Either
    may have a second axis of outputs. Methods are collective unless they say otherwise.

    Parameters
    ----------
    comm : Communicator
        The ranks that share X.
    block : Block
        This rank's part of X, in the storage order of `layout`.
    layout : Layout
        The split and the storage order.
    feature_ids : ndarray of shape (local_column_count,)
        The original feature index of each column of `block`.
    feature_count : int
        The number of features in the data, including dropped columns.
    partition_sizes : list of int, optional
        With a row split: distribute feature vectors in contiguous partitions of these sizes, one per rank.
    ghosts : GhostExchange, optional
        With a row split: distribute feature vectors by the ownership that this exchange defines.

    Attributes
    ----------
    row_comm, column_comm, vector_comm : Communicator
        The communicators for reductions over rows, over columns and over the entries of a feature vector. Each is
        `comm` if that axis is distributed, and otherwise `comm.replica_comm`.
    feature_ids : ndarray
        The original feature index of each local entry of a feature vector.
    local_entries : slice
        The columns of the block that correspond to the local entries of a feature vector.
    local_row_count, local_column_count : int
        The shape of this rank's block.
    row_counts : list of int
        The number of rows on each rank of `row_comm`.
    first_row : int
        The global index of this rank's first row.
    row_count, entry_count, nbytes : int
        The rows, stored entries and bytes of X over all ranks.
    shuffle : RowShuffle or None
        The permutation that was applied to the rows, if any.
    reader_comm : Communicator or None
        For a replicated layout, the ranks that read the rows before each gathered all of them.
    """

    shuffle: RowShuffle | None = None
    _cached_column_subset: "tuple[np.ndarray, Matrix] | None" = None
    reader_comm: Communicator | None = None

    def __init__(
        self,
        comm: Communicator,
        block: Block,
        layout: Layout,
        feature_ids: np.ndarray,
        feature_count: int,
        partition_sizes: list[int] | None = None,
        ghosts: GhostExchange | None = None,
    ) -> None:
        self._partition_sizes = partition_sizes
        self._ghosts = ghosts
        self.comm = comm
        self.layout = layout
        self.feature_count = feature_count
        self.is_column_major = layout.is_column_major
        self.is_dense = block.stores_every_entry
        self.is_ones = block.is_ones
        self.row_comm, self.column_comm = (
            (comm, comm.replica_comm) if layout.split == "rows" else (comm.replica_comm, comm)
        )
        self.local_column_count = len(feature_ids)
        self._set_block(block)
        self.vector_comm = comm if partition_sizes or ghosts else self.column_comm
        self.local_entries = slice(0, ghosts.owned_count if ghosts else self.local_column_count)
        if partition_sizes:
            self.local_entries = slice(sum(partition_sizes[: comm.rank]), sum(partition_sizes[: comm.rank + 1]))
        self.feature_ids = feature_ids[self.local_entries].copy()

    def _set_block(self, block: Block) -> None:
        self._block, comm = block, self.row_comm
        self.local_row_count = block.minor_size if self.is_column_major else get_major_size(block)
        self.row_counts = comm.allgather_counts(self.local_row_count)
        self.row_count, self.first_row = sum(self.row_counts), sum(self.row_counts[: comm.rank])
        self.entry_count, self.nbytes = map(int, self.comm.allreduce_sums(count_entries(block), count_bytes(block)))

    @classmethod
    def from_local_block(cls, row_block: Block, is_column_major: bool = False) -> "Matrix":
        """Wrap the row-major `row_block` as a complete matrix on a single-rank communicator. Not collective."""
        block = transpose_block(row_block) if is_column_major else row_block
        return cls(
            Communicator(),
            block,
            Layout(is_column_major=is_column_major),
            np.arange(row_block.minor_size),
            row_block.minor_size,
        )

    @property
    def stored_block(self) -> Block:
        """The local block, whose major slices are columns if `is_column_major` and otherwise rows."""
        return self._block

    def get_row_major_block(self) -> Block:
        """Return this rank's block in row-major order, transposing it if necessary. Not collective."""
        return transpose_block(self._block) if self.is_column_major else self._block

    def get_column_major_block(self) -> Block:
        """Return this rank's block in column-major order, transposing it if necessary. Not collective."""
        return self._block if self.is_column_major else transpose_block(self._block)

    def gather_full_columns(self) -> tuple[Block, int]:
        """Return a column-major block of this rank's share of the columns, over all rows, and its column offset.

        With a row split the block is a redistributed copy. Otherwise it is the local block, and the offset is 0.
        """
        if self.row_comm.size == 1:
            return self.get_column_major_block(), 0
        bounds = compute_column_bounds(self.comm, row_block := self.get_row_major_block())
        return transpose_block(redistribute_by_minor(self.comm, [row_block], bounds)), bounds[self.comm.rank]

    def _locate_columns(self, feature_indices: np.ndarray) -> tuple[Block, np.ndarray, list[int] | None]:
        """Return a block, its columns for the feature vector entries `feature_indices`, and each rank's count.

        If feature vectors are distributed, the columns cover every rank's `feature_indices`, in rank order. Otherwise
        the counts are None.
        """
        comm = self.comm
        block = self._block
        if not (self._partition_sizes or self._ghosts):
            return block, feature_indices, None
        counts = comm.allgather_counts(len(feature_indices))
        if not self._ghosts:
            return block, comm.allgatherv(feature_indices + self.local_entries.start, counts), counts
        local_order = np.full(len(self.feature_ids), -1, np.int32)
        local_order[feature_indices] = sum(counts[: comm.rank]) + np.arange(len(feature_indices))
        order = self.scatter_features(local_order)
        columns = np.full(sum(counts), block.minor_size)
        local_columns = np.flatnonzero(order >= 0)
        columns[order[local_columns]] = local_columns
        # An appended empty column represents the features that this rank's rows do not use.
        return (
            block._replace(minor_size=block.minor_size + 1),
            columns,
            counts,
        )

    def extract_submatrix(self, feature_indices: np.ndarray | None, rows: np.ndarray) -> Submatrix:
        """Return the local `rows` of the columns that every rank's `feature_indices` select (None selects all).

        `feature_indices` index the local entries of a feature vector.
        """
        comm = self.column_comm
        block = self._block
        if feature_indices is not None or self._ghosts:
            block, feature_indices, _ = self._locate_columns(
                np.arange(len(self.feature_ids)) if feature_indices is None else feature_indices
            )
        if comm.size == 1 and not self.is_column_major:
            return Submatrix(self.row_comm, block, rows, feature_indices, rows)
        if feature_indices is not None:
            block = take_major(block, feature_indices) if self.is_column_major else take_minor(block, feature_indices)
        columns = take_minor(block, rows) if self.is_column_major else transpose_block(take_major(block, rows))
        bounds = threads.compute_even_bounds(len(rows), comm.size)
        local_rows = rows[bounds[comm.rank] : bounds[comm.rank + 1]]
        return Submatrix(
            self.comm,
            transpose_block(redistribute_by_minor(comm, [columns], bounds)),
            np.arange(len(local_rows)),
            None,
            local_rows,
        )

    def select_rows(self, rows: np.ndarray) -> "RowSubset":
        """Return the local `rows` as a subset on which to score many models. Not collective."""
        return RowSubset(self, self._block if self.is_column_major else take_major(self._block, rows), rows)

    @cached_property
    def column_lengths(self) -> np.ndarray:
        """The number of stored entries in each column, as a feature vector."""
        return self.reduce_features(
            get_major_lengths(self._block) if self.is_column_major else count_minor_entries(self._block)
        )

    def sync_feature_vector(self, vector: np.ndarray) -> np.ndarray:
        """Return the feature vector `vector`, made bitwise identical on all ranks if it is replicated."""
        return vector if self.vector_comm is self.comm else self.comm.broadcast_if_heterogeneous(vector)

    def sync_row_vector(self, row_values: np.ndarray) -> np.ndarray:
        """Return the row vector `row_values`, made bitwise identical on all ranks if it is replicated."""
        return row_values if self.row_comm is self.comm else self.comm.broadcast_if_heterogeneous(row_values)

    def scatter_features(self, vector: np.ndarray) -> np.ndarray:
        """Expand the feature vector `vector` to one entry per column of this rank's block."""
        if self._ghosts:
            return self._ghosts.append_ghosts(vector)
        return (
            self.comm.allgatherv(vector, self._partition_sizes)
            if self._partition_sizes
            else self.sync_feature_vector(vector)
        )

    def reduce_features(self, local_sums: np.ndarray) -> np.ndarray:
        """Sum `local_sums`, one entry per block column, over the ranks' rows into a feature vector.

        `local_sums` may be overwritten.
        """
        local_sums = np.ascontiguousarray(local_sums)
        if self._ghosts:
            return self._ghosts.reduce_sum(local_sums)
        if self._partition_sizes:
            return self.comm.reduce_scatter(local_sums, self._partition_sizes)
        return self.comm.allreduce_sum_inplace(local_sums) if self.row_comm is self.comm else local_sums

    def allreduce_column_sums(self, local_sums: np.ndarray) -> np.ndarray:
        """Return, for each column of this rank's block, the sum of `local_sums` over the ranks that store it."""
        return (
            self.scatter_features(self.reduce_features(local_sums))
            if self._ghosts
            else self.row_comm.allreduce_sum_inplace(local_sums)
        )

    def allreduce_column_minima(self, local_minima: np.ndarray) -> np.ndarray:
        """Return, for each column of this rank's block, the minimum of `local_minima` over the ranks that store it."""
        return (
            self.scatter_features(self._ghosts.reduce_min(local_minima))
            if self._ghosts
            else self.row_comm.allreduce_min_inplace(local_minima)
        )

    def matvec(self, vector: np.ndarray, use_float32: bool = False) -> np.ndarray:
        """Return the row vector `X @ vector`. With `use_float32` it may have only float32 accuracy."""
        multiply = products.transpose_matvec if self.is_column_major else products.matvec
        local_sums = multiply(self._block, self.scatter_features(vector), use_float32)
        return self.comm.allreduce_sum_inplace(local_sums) if self.column_comm is self.comm else local_sums

    def transpose_matvec(self, row_values: np.ndarray, use_float32: bool = False) -> np.ndarray:
        """Return the feature vector `X.T @ row_values`. With `use_float32` it may have only float32 accuracy."""
        multiply = products.matvec if self.is_column_major else products.transpose_matvec
        return self.reduce_features(multiply(self._block, row_values, use_float32))

    def compute_moments(self, scales: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """Return `X.T @ scales`, `X.T @ weights` and `(X * X).T @ weights` as 3 x features, usually in one pass."""
        # With many columns, three accumulators per column would miss the cache and enlarge the messages.
        is_wide = self._ghosts or self.local_column_count > CACHE_RESIDENT_SIZE
        if self.is_ones and not self.is_column_major and is_wide:
            sums = self.transpose_matvec(weights)
            return np.array([sums if scales is weights else self.transpose_matvec(scales), sums, sums])
        compute_block_moments = (
            products.compute_major_moments if self.is_column_major else products.compute_minor_moments
        )
        return np.ascontiguousarray(self.reduce_features(compute_block_moments(self._block, scales, weights).T).T)

    @property
    def _has_full_rows(self) -> bool:
        return not self.is_column_major and self.column_comm.size == 1

    def gram_matvec(self, scales: np.ndarray, vector: np.ndarray, shift: float) -> tuple[np.ndarray, np.ndarray]:
        """Return `t = X @ vector + shift` and `X.T @ (scales * t)`. Reads X once if the rank stores whole rows."""
        if not self._has_full_rows:
            dots = self.matvec(vector) + shift
            return dots, self.transpose_matvec(scales * dots)
        dots, local_sums = products.compute_gram_matvec(
            self._block, scales, self.scatter_features(vector), float(shift)
        )
        return dots, self.reduce_features(local_sums)

    def compute_both_products(self, vector: np.ndarray, row_values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return `X @ vector` and `X.T @ row_values`. Reads X once if the rank stores whole rows."""
        if not self._has_full_rows:
            return self.matvec(vector), self.transpose_matvec(row_values)
        dots, local_sums = products.compute_both_products(self._block, self.scatter_features(vector), row_values)
        return dots, self.reduce_features(local_sums)

    def fused_matvec(
        self, vector: np.ndarray, callback: products.ScaleCallback, use_float32: bool = False
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return `X.T @ scales`, where `callback` computes `scales` from `X @ vector`.

        Reads X once if the rank stores whole rows.

        Parameters
        ----------
        vector : ndarray
            A feature vector.
        callback : callable
            `callback(rows, X[rows] @ vector)` returns `(scales, sums)` for a slice of local rows. Several threads may
            call it concurrently.
        use_float32 : bool
            Whether float32 accuracy is sufficient.

        Returns
        -------
        product : ndarray
            The feature vector `X.T @ scales`.
        callback_sums : ndarray
            The total of `sums` over this rank's calls. It is not reduced over ranks.
        """
        if not self._has_full_rows:
            scales, callback_sums = callback(slice(0, self.local_row_count), self.matvec(vector, use_float32))
            return self.transpose_matvec(scales, use_float32), callback_sums
        vector = self.scatter_features(vector)
        totals = None
        for rows, block in iterate_chunks(self._block):

            def call_with_offset(
                chunk_rows: slice, dots: np.ndarray, first_row: int = rows.start
            ) -> tuple[np.ndarray, np.ndarray]:
                return callback(slice(first_row + chunk_rows.start, first_row + chunk_rows.stop), dots)

            local_sums, callback_sums = products.compute_fused_matvec(block, vector, call_with_offset, use_float32)
            totals = (
                (local_sums, callback_sums)
                if totals is None
                else (products.sum_partials([totals[0], local_sums]), totals[1] + callback_sums)
            )
        assert totals is not None
        return self.reduce_features(totals[0]), totals[1]

    @property
    def supports_subsetting(self) -> bool:
        """Whether `with_columns` and `with_rows` apply, and need no more memory than the selected part of X."""
        return self._has_full_rows and self._block.has_fast_entries

    @property
    def has_local_products(self) -> bool:
        """Whether kernels can read the block directly, and it has every column of the rank's rows."""
        return self._block.has_fast_entries and self.vector_comm.size == 1

    def with_columns(self, feature_indices: np.ndarray) -> "Matrix":
        """Return a copy of the columns that every rank's `feature_indices` select from a feature vector.

        The last result is cached, and is reused if `feature_indices` is the same array object.
        """
        if self._cached_column_subset is None or self._cached_column_subset[0] is not feature_indices:
            self._cached_column_subset = None  # free the old copy before allocating the new one
            self._cached_column_subset = feature_indices, self.copy_columns(feature_indices)
        return self._cached_column_subset[1]

    def copy_columns(self, feature_indices: np.ndarray) -> "Matrix":
        """Return the result of `with_columns` without caching it."""
        block, columns, partition_sizes = self._locate_columns(feature_indices)
        feature_ids = (
            self.comm.allgatherv(self.feature_ids[feature_indices], partition_sizes)
            if partition_sizes
            else self.feature_ids[feature_indices]
        )
        block = take_major(block, columns) if self.is_column_major else take_minor(block, columns)
        return Matrix(self.comm, block, self.layout, feature_ids, self.feature_count, partition_sizes)

    def with_rows(self, rows: np.ndarray) -> "Matrix":
        """Return a copy that contains only each rank's local `rows`."""
        return self.with_block(take_major(self._block, rows))

    def with_block(self, block: Block) -> "Matrix":
        """Return a matrix with the same layout and columns whose local block is `block`."""
        matrix = copy(self)
        for attribute_name in ("column_lengths", "_cached_column_subset", "cached_columns"):
            vars(matrix).pop(attribute_name, None)
        matrix._set_block(block)
        return matrix

    def gather_global_vector(self, vector: np.ndarray) -> np.ndarray:
        """Return all entries of the feature vector `vector` in the original order. Dropped columns get 0."""
        if not self.layout.is_compact and self.vector_comm.size == 1:
            return vectors.copy(vector)
        out = np.zeros((self.feature_count, *vector.shape[1:]))
        feature_ids = self.feature_ids
        is_nonzero = vector != 0 if vector.ndim == 1 else vector.any(axis=1)
        if 2 * np.count_nonzero(is_nonzero) < len(feature_ids):
            feature_ids = feature_ids[is_nonzero]
            vector = vector[is_nonzero]
        comm = self.vector_comm
        counts = comm.allgather_counts(len(feature_ids))
        out[comm.allgatherv(feature_ids.astype(INDEX_DTYPE), counts)] = comm.allgatherv(vector, counts)
        return out

    def from_shard(self, row_values: np.ndarray) -> np.ndarray:
        """Convert `row_values`, which has one entry per row that this rank read, to a row vector of this layout."""
        return (
            self.shuffle.shuffle_vector(row_values)
            if self.shuffle
            else (self.reader_comm or self.column_comm).allgatherv(row_values)
        )


class RowSubset(NamedTuple):
    """A subset of a rank's rows, on which to score many models."""

    matrix: Matrix
    block: Block
    rows: np.ndarray

    def matmat(self, models: np.ndarray) -> np.ndarray:
        """Return `X[rows] @ models` as rows x models, where `models` is features x models. Collective."""
        models = self.matrix.scatter_features(models)
        if not self.matrix.is_column_major:
            return self.matrix.column_comm.allreduce_sum_inplace(products.matvec(self.block, models))
        supports = [np.flatnonzero(vector) for vector in models.T]
        sums = [
            products.sum_scaled_majors(self.block, columns, models[columns, model_index])[self.rows]
            for model_index, columns in enumerate(supports)
        ]
        return self.matrix.column_comm.allreduce_sum_inplace(np.column_stack(sums))
