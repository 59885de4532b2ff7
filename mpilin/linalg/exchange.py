"""Exchange of array entries between the rank that owns each entry and the ranks that use it."""

from typing import NamedTuple

import numpy as np

from mpilin.jit.compile import kernel
from mpilin.parallel.communicator import Communicator

CODE_DTYPE = np.uint32


@kernel
def scatter_add_rows(codes: np.ndarray, values: np.ndarray, out: np.ndarray) -> None:
    """Add row i of the 2-D array `values` to `out[codes[i]]`, for every i."""
    if values.shape[1] == 1:  # an inner loop of length 1 would cost more than the addition
        for row in range(len(codes)):
            out[codes[row], 0] += values[row, 0]
        return
    for row in range(len(codes)):
        for column in range(values.shape[1]):
            out[codes[row], column] += values[row, column]


def sum_by_code(codes: np.ndarray, values: np.ndarray, code_count: int) -> np.ndarray:
    """Return, for each code below `code_count`, the float64 sum of the rows of `values` that have that code."""
    values, column_count = np.ascontiguousarray(values, np.float64), int(np.prod(values.shape[1:]))
    out = np.zeros((code_count, *values.shape[1:]))
    scatter_add_rows(codes, values.reshape(len(values), column_count), out.reshape(code_count, column_count))
    return out


class OwnerExchange(NamedTuple):
    """Communication pattern between the entries that a rank uses and those that it owns. Methods are collective.

    A local array has one row per used entry, ordered by owner rank. An owned array has `owned_count` rows.
    """

    comm: Communicator
    send_counts: list[int]
    receive_counts: list[int]
    owned_indices: np.ndarray  # for each entry that some rank uses, in rank order: its index in an owned array
    owned_count: int

    @classmethod
    def from_indices(cls, comm: Communicator, global_indices: np.ndarray, bounds: np.ndarray) -> "OwnerExchange":
        """Build the exchange for ascending `global_indices`, where rank r owns `bounds[r]` to `bounds[r + 1] - 1`."""
        send_counts, receive_counts, requested_indices = send_keys_to_owners(
            comm, global_indices, count_per_bucket(global_indices, bounds[1:-1])
        )
        first, last = bounds[comm.rank : comm.rank + 2]
        return cls(comm, send_counts, receive_counts, (requested_indices - first).astype(CODE_DTYPE), int(last - first))

    def send_to_owners(self, local_values: np.ndarray) -> np.ndarray:
        """Send `local_values` to their owners, and return the received values, aligned with `owned_indices`."""
        return self.comm.alltoallv(local_values, self.send_counts, self.receive_counts)

    def reduce_to_owners(self, local_values: np.ndarray) -> np.ndarray:
        """Return, for each owned entry, the sum of `local_values` over the ranks that use it."""
        return sum_by_code(self.owned_indices, self.send_to_owners(local_values), self.owned_count)

    def scatter_from_owners(self, owned_values: np.ndarray) -> np.ndarray:
        """Return, for each entry that this rank uses, its row of the owner's `owned_values`."""
        return self.comm.alltoallv(owned_values.take(self.owned_indices, axis=0), self.receive_counts, self.send_counts)


def count_per_bucket(sorted_values: np.ndarray, splitters: np.ndarray) -> np.ndarray:
    """Count the `sorted_values` in each of the `len(splitters) + 1` intervals that `splitters` delimit."""
    return np.diff(np.searchsorted(sorted_values, splitters), prepend=0, append=len(sorted_values))


def send_keys_to_owners(
    comm: Communicator, keys: np.ndarray, send_counts: np.ndarray
) -> tuple[list[int], list[int], np.ndarray]:
    """Send the next `send_counts[r]` of `keys` to each rank r. Collective.

    Return the send counts, the receive counts and the received keys.
    """
    ones = [1] * comm.size
    receive_counts = comm.alltoallv(send_counts, ones, ones).tolist()
    return send_counts.tolist(), receive_counts, comm.alltoallv(keys, send_counts.tolist(), receive_counts)
