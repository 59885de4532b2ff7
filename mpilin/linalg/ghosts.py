"""Ghost exchange: each rank stores and sends only the features that its rows use.

On very sparse data these are a small fraction of all features. Each feature is owned by one of the ranks that use it,
and is a ghost on the others. Each rank has its own column numbering: owned features first, then ghosts by owner rank.
"""

import numpy as np

from mpilin.linalg.exchange import CODE_DTYPE, OwnerExchange, scatter_add_rows, send_keys_to_owners
from mpilin.parallel.communicator import Communicator

_MAX_GHOST_FRACTION = 0.5  # of the entries that exchanging full feature vectors would send


def should_use_ghosts(comm: Communicator, local_count: int, feature_count: int) -> bool:
    """Return whether a ghost exchange sends at most `_MAX_GHOST_FRACTION` of full vectors' entries. Collective.

    `local_count` features are used on this rank, and `feature_count` on at least one rank.
    """
    return comm.allreduce_sum(local_count) - feature_count <= _MAX_GHOST_FRACTION * feature_count * (comm.size - 1)


def assign_owners(comm: Communicator, local_features: np.ndarray, feature_count: int) -> np.ndarray:
    """Return the owner rank of each of `local_features`, the features that this rank uses. Collective.

    The ranks' priority order rotates with the feature index, so that shared features are divided evenly.
    """
    ranks = np.arange(comm.size, dtype=np.min_scalar_type(2 * comm.size))
    rotations = (local_features.astype(CODE_DTYPE) % CODE_DTYPE(comm.size)).astype(ranks.dtype)
    priorities = np.zeros(feature_count, ranks.dtype)
    priorities[local_features] = np.roll(ranks, -comm.rank)[rotations]
    return np.tile(ranks, 2)[comm.allreduce_max_inplace(priorities)[local_features] + (comm.size - rotations)]


class GhostExchange:
    """Exchange between vectors over a rank's owned features and over all its columns. Methods are collective."""

    def __init__(self, comm: Communicator, feature_ids: np.ndarray, counts: np.ndarray, index_map: np.ndarray) -> None:
        """Set up the exchange for the local columns `feature_ids`, of which rank r owns `counts[r]`.

        `index_map` maps a feature id to its local column.
        """
        self.owned_count = int(counts[comm.rank])
        ghost_counts = counts * (np.arange(comm.size) != comm.rank)
        send_counts, receive_counts, requested_ids = send_keys_to_owners(
            comm, feature_ids[self.owned_count :].astype(CODE_DTYPE), ghost_counts
        )
        self._exchange = OwnerExchange(comm, send_counts, receive_counts, index_map[requested_ids], self.owned_count)

    def append_ghosts(self, vector: np.ndarray) -> np.ndarray:
        """Return `vector`, which covers the owned features, followed by the owners' values of the ghosts."""
        return np.concatenate([vector, self._exchange.scatter_from_owners(vector)])

    def reduce_sum(self, local_sums: np.ndarray) -> np.ndarray:
        """Return, for each owned feature, the float64 sum of `local_sums` over the ranks that use it."""
        owned_sums = local_sums[: self.owned_count].astype(np.float64)
        ghost_sums = self._exchange.send_to_owners(local_sums[self.owned_count :])
        output_count = int(np.prod(owned_sums.shape[1:]))
        scatter_add_rows(
            self._exchange.owned_indices,
            ghost_sums.reshape(len(ghost_sums), output_count),
            owned_sums.reshape(len(owned_sums), output_count),
        )
        return owned_sums

    def reduce_min(self, local_minima: np.ndarray) -> np.ndarray:
        """Return, for each owned feature, the minimum of `local_minima` over the ranks that use it."""
        owned_minima = local_minima[: self.owned_count].copy()
        np.minimum.at(
            owned_minima, self._exchange.owned_indices, self._exchange.send_to_owners(local_minima[self.owned_count :])
        )
        return owned_minima
