"""Distribution to the other ranks of data that only rank 0 reads."""

import pickle
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from mpilin.data.shard import Shard, take_rows
from mpilin.errors import InputError
from mpilin.io.paths.change_detection import FileChangeDetector
from mpilin.io.source import Source
from mpilin.linalg.storage.blocks import get_major_size
from mpilin.parallel.communicator import Communicator


def _send_object(comm: Communicator, item: Any, destination: int) -> None:
    comm.sendrecv(np.frombuffer(pickle.dumps(item, pickle.HIGHEST_PROTOCOL), np.uint8), destination, destination)


def _receive_object(comm: Communicator, source: int) -> Any:
    return pickle.loads(comm.sendrecv(np.zeros(0, np.uint8), source, source).data)  # pickled by a rank, never by a file


def gather_objects(comm: Communicator, item: Any) -> list[Any]:
    """Return every rank's `item` on rank 0, and an empty list on the others. Collective."""
    if comm.rank == 0:
        return [item, *(_receive_object(comm, rank) for rank in range(1, comm.size))]
    _send_object(comm, item, 0)
    return []


def scatter_objects(comm: Communicator, items: Sequence[Any]) -> Any:
    """Return element `comm.rank` of rank 0's `items`. Collective."""
    if comm.rank > 0:
        return _receive_object(comm, 0)
    for rank in range(1, comm.size):
        _send_object(comm, items[rank], rank)
    return items[0]


def _split_batches(source: Source, bounds: Sequence[int]) -> Iterator[tuple[int, Shard]]:
    """Yield `(rank, shard)` pairs that divide the rows of `source` at the positions `bounds`.

    Every rank gets a part of the first batch, even an empty one, so that it knows the features.
    """
    begin = 0
    for batch_index, (shard, end) in enumerate(source.iterate_batches(0, source.size)):
        row_count = get_major_size(shard.X)
        if end > begin:
            row_bounds = np.round(np.clip((np.array(bounds) - begin) / (end - begin), 0, 1) * row_count).astype(
                np.int64
            )
        else:  # the position did not advance, because the decompressor had read ahead
            row_bounds = np.where(np.array(bounds) >= max(end, 1), row_count, 0)
        row_bounds[-1] = row_count
        begin = end
        for rank in range(len(bounds) - 1):
            if row_bounds[rank + 1] > row_bounds[rank] or batch_index == 0:
                yield rank, take_rows(shard, np.arange(row_bounds[rank], row_bounds[rank + 1]))


def scatter_rows(
    comm: Communicator,
    source: Source | None,
    bounds: Sequence[int],
    change_detector: FileChangeDetector,
    store_shard: Callable[[Shard], Shard] = lambda part: part,
) -> list[Shard]:
    """Read `source` on rank 0, and return on rank r the rows from position `bounds[r]` to `bounds[r + 1]`. Collective.

    `store_shard` is applied to each batch as it arrives.
    """
    local_shards = []
    failure = None
    if comm.rank > 0:
        while (shard := _receive_object(comm, 0)) is not None:
            try:
                local_shards.append(store_shard(shard))
            except InputError as error:  # keep receiving, since rank 0 keeps sending
                failure = error
    else:
        assert source is not None
        try:
            with change_detector.check_on_error():
                for rank, shard in _split_batches(source, bounds):
                    if rank == 0:
                        local_shards.append(store_shard(shard))
                    else:
                        _send_object(comm, shard, rank)
        except InputError as error:
            failure = error
        for rank in range(1, comm.size):
            _send_object(comm, None, rank)
    with comm.synchronize_errors():
        if failure:
            raise failure
    return local_shards
