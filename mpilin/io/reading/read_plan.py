"""The decisions about a read that are made between scanning the files and reading them."""

import sys
from typing import TYPE_CHECKING, NamedTuple

from mpilin.linalg.storage.streamed import StreamContext

if TYPE_CHECKING:
    from mpilin.io.reading.scan import DatasetMetadata
    from mpilin.io.source import Source

_CHUNKS_PER_BATCH = 4  # for a source that is read only once; some formats have a high cost per batch


class ReadPlan(NamedTuple):
    """How `read_shard` reads a data set. The defaults load row shards into memory.

    Attributes
    ----------
    streaming : StreamContext or None
        If given, X stays on disk.
    max_batch_entries : int
        The number of entries that a reader may decode at a time. With `streaming`, the chunk size sets it instead.
    by_columns : bool
        Whether the fit will split X by columns. The ranks then read column shards if the file allows it.
    """

    streaming: StreamContext | None = None
    max_batch_entries: int = sys.maxsize
    by_columns: bool = False

    def compute_batch_limit(self, source: "Source", metadata: "DatasetMetadata") -> int:
        """Return the `max_batch_entries` for `source`, one of the files of `metadata`."""
        if self.streaming is None:
            return self.max_batch_entries
        batch_bytes = self.streaming.chunk_bytes * (1 if source.can_be_reopened else _CHUNKS_PER_BATCH)
        return max(int(batch_bytes / metadata.statistics.bytes_per_entry), 1)


DEFAULT_READ_PLAN = ReadPlan()
