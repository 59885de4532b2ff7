"""A few columns of X, distributed by rows among all ranks whatever the split of X itself."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from mpilin.linalg.gram import compute_gram
from mpilin.linalg.products import sum_scaled_majors
from mpilin.linalg.reshape import to_dense_array
from mpilin.linalg.storage.blocks import Block
from mpilin.parallel.communicator import Communicator

_CHUNK_ENTRIES = 1 << 18


class Submatrix(NamedTuple):
    """Selected rows and columns of a row-major block, with the columns ordered by the rank that selected them.

    Each `weight` argument is a row vector of the parent matrix.
    """

    comm: Communicator
    block: Block
    block_rows: np.ndarray  # selected row indices in `block`
    block_columns: np.ndarray | None  # selected column indices in `block`; None selects all
    rows: np.ndarray  # index of each of `block_rows` in a row vector of the parent matrix

    @property
    def column_count(self) -> int:
        """The number of selected columns."""
        return self.block.minor_size if self.block_columns is None else len(self.block_columns)

    def compute_means(self, weight: np.ndarray) -> np.ndarray:
        """Return the mean of each column under `weight`. Collective."""
        sums = sum_scaled_majors(self.block, self.block_rows, weight[self.rows])
        sums, total_weight = self.comm.allreduce_sums(
            sums if self.block_columns is None else sums[self.block_columns], weight[self.rows].sum()
        )
        return sums / max(total_weight, np.finfo(float).tiny)

    def compute_gram(
        self, weight: np.ndarray, centre: np.ndarray | None = None, use_float32: bool = False
    ) -> np.ndarray:
        """Return `(X - centre).T @ diag(weight) @ (X - centre)` for this submatrix X. Collective."""
        return self.comm.allreduce_sum_inplace(
            compute_gram(self.block, self.block_rows, weight[self.rows], self.block_columns, centre, use_float32)
        )

    def iterate_dense_chunks(self, first: int, last: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield `(row indices in the parent matrix, dense values)` for chunks of the local rows `first:last`."""
        chunk_size = max(self.column_count, _CHUNK_ENTRIES // max(self.column_count, 1))
        for start in range(first, last, chunk_size):
            chunk = slice(start, min(start + chunk_size, last))
            yield self.rows[chunk], to_dense_array(self.block, self.block_rows[chunk], self.block_columns)
