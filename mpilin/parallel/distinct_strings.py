"""Distinct strings across ranks, with traffic and memory proportional to the number of distinct strings."""

import pickle
from collections import Counter
from collections.abc import Mapping
from zlib import crc32

import numpy as np

from mpilin.parallel.communicator import Communicator


def allreduce_counts(comm: Communicator, local_counts: Mapping[str, int]) -> dict[str, int]:
    """Return the sum of `local_counts` over ranks, with keys in the same order on every rank. Collective.

    Each key is summed on the rank that its hash selects, so the final allgather carries it once.
    """
    if comm.size == 1:
        return dict(local_counts)
    partitions: list[dict[str, int]] = [{} for _ in range(comm.size)]
    for key, count in local_counts.items():
        partitions[crc32(key.encode(errors="surrogatepass")) % comm.size][key] = count
    owned_counts = Counter[str]()
    for message in comm.alltoall([np.frombuffer(pickle.dumps(partition), np.uint8) for partition in partitions]):
        owned_counts.update(pickle.loads(message.data))
    return {key: count for partition in comm.allgather(owned_counts) for key, count in partition.items()}
