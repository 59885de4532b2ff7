"""X as a distributed linear operator whose rows are streamed from disk."""

from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy as np

from mpilin.errors import InputError
from mpilin.linalg.gram import compute_gram
from mpilin.linalg.matrix import Layout, Matrix
from mpilin.linalg.reshape import count_minor_entries, load_subset, stack_blocks
from mpilin.linalg.storage.blocks import INDEX_DTYPE, Block, count_bytes, get_major_size, get_values
from mpilin.linalg.storage.streamed import as_streamed
from mpilin.linalg.submatrix import Submatrix
from mpilin.parallel.communicator import Communicator

_MAX_GATHERED_CHUNKS = 2  # a submatrix of at most this many chunks is loaded into memory, so it is read only once


class _StreamedSubmatrix(Submatrix):
    def _iterate_submatrices(self, first: int, last: int) -> Iterator[Submatrix]:
        """Yield the rows `first:last` as in-memory submatrices, all but the last with at least `column_count` rows.

        With fewer rows, accumulating a Gram matrix would cost more than computing it.
        """
        rows = self.rows[first:last]
        start = 0
        blocks: list[Block] = []
        for output_range, chunk_rows, block in self.block.iterate_selected_chunks(self.block_rows[first:last]):
            blocks.append(load_subset(block, chunk_rows, self.block_columns))
            if output_range.stop - start >= self.column_count or output_range.stop == len(rows):
                yield Submatrix(
                    self.comm,
                    stack_blocks(blocks),
                    np.arange(output_range.stop - start),
                    None,
                    rows[start : output_range.stop],
                )
                start = output_range.stop

    def compute_gram(
        self, weight: np.ndarray, centre: np.ndarray | None = None, use_float32: bool = False
    ) -> np.ndarray:
        total = np.zeros((self.column_count, self.column_count))
        for chunk in self._iterate_submatrices(0, len(self.block_rows)):
            total += compute_gram(chunk.block, chunk.block_rows, weight[chunk.rows], None, centre, use_float32)
        return self.comm.allreduce_sum_inplace(total)

    def iterate_dense_chunks(self, first: int, last: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        for chunk in self._iterate_submatrices(first, last):
            yield from chunk.iterate_dense_chunks(0, len(chunk.block_rows))


class StreamedMatrix(Matrix):
    """A `Matrix` over a streamed block. After each product, the ranks check collectively for read errors."""

    cached_columns: Matrix | None = None  # the in-memory result of the last `cache_columns`

    def __init__(self, comm: Communicator, block: Block, layout: Layout, *args: Any) -> None:
        assert layout.split == "rows" and not (layout.is_column_major or layout.is_shuffled)
        super().__init__(comm, block, layout, *args)

    def _set_block(self, block: Block) -> None:
        super()._set_block(block)
        stream = as_streamed(block)
        assert stream is not None
        self.stream = stream
        self.stream_context = stream.context
        self.nbytes = 0  # solvers size their memory budgets from this

    def get_column_major_block(self) -> Block:
        """Raise `InputError`, because a streamed block can only be read by rows."""
        raise InputError(
            "this fit needs X in column-major order, so it cannot stream; increase --memory or the node count"
        )

    def gather_full_columns(self) -> tuple[Block, int]:
        """Raise `InputError`, because a streamed block can only be read by rows."""
        return self.get_column_major_block(), 0

    def extract_submatrix(self, feature_indices: np.ndarray | None, rows: np.ndarray) -> Submatrix:
        """Return the submatrix in memory if it takes at most `_MAX_GATHERED_CHUNKS` chunks, otherwise streamed."""
        submatrix = super().extract_submatrix(feature_indices, rows)
        size_bytes = count_bytes(submatrix.block) * len(rows) / max(get_major_size(submatrix.block), 1)
        if self.is_dense:
            size_bytes *= submatrix.column_count / submatrix.block.minor_size
        if size_bytes > _MAX_GATHERED_CHUNKS * self.stream_context.chunk_bytes:
            return _StreamedSubmatrix(*submatrix)
        return Submatrix(
            submatrix.comm, self.stream.load_subset(rows, submatrix.block_columns), np.arange(len(rows)), None, rows
        )

    @cached_property
    def _column_bytes(self) -> np.ndarray:
        values = get_values(self.stream.template)
        entry_bytes = (0 if values is None else values.itemsize) + (
            0 if self.is_dense else np.dtype(INDEX_DTYPE).itemsize
        )
        return entry_bytes * count_minor_entries(self._block)

    def compute_cumulative_bytes(self, columns: np.ndarray) -> np.ndarray:
        """Return the in-memory bytes of each prefix of `columns`, as the maximum over the ranks. Collective."""
        return self.comm.allreduce_max_inplace(np.cumsum(self._column_bytes[columns]))

    def cache_columns(self, columns: np.ndarray) -> Matrix:
        """Load `columns` into an in-memory matrix, which replaces `cached_columns`, and return it. Collective."""
        if self.cached_columns is None or not np.array_equal(columns, self.cached_columns.feature_ids):
            self.cached_columns = None
            self.cached_columns = Matrix(
                self.comm, self.stream.load_subset(column_indices=columns), Layout(), columns, len(columns)
            )
        return self.cached_columns

    def matvec(self, vector: np.ndarray, use_float32: bool = False) -> np.ndarray:
        """Return `X @ vector`, or raise `InputError` if any rank had a read error. Collective."""
        product = super().matvec(vector, use_float32)
        self.stream_context.check_errors(self.comm)
        return product

    def reduce_features(self, local_sums: np.ndarray) -> np.ndarray:
        """Sum `local_sums` into a feature vector, or raise `InputError` if any rank had a read error. Collective."""
        self.stream_context.check_errors(self.comm)
        return super().reduce_features(local_sums)


def get_matrix_class(block: Block) -> type[Matrix]:
    """Return `StreamedMatrix` if `block` is streamed, otherwise `Matrix`."""
    return Matrix if block.is_resident else StreamedMatrix
