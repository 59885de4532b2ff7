"""A row-major block that is too large for memory, and is read chunk by chunk in every pass."""

import os
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import groupby, islice, pairwise
from typing import Any, Protocol

import numpy as np

from mpilin.errors import InputError
from mpilin.linalg import products, reshape
from mpilin.linalg.redistribute import to_common_storage
from mpilin.linalg.reshape import compute_starts, stack_blocks, take_major
from mpilin.linalg.storage.blocks import (
    Block,
    compute_balanced_bounds,
    count_bytes,
    count_entries,
    get_major_size,
    get_values,
    make_dense,
    overridable,
)
from mpilin.linalg.storage.scratch import ScratchFile
from mpilin.parallel import threads
from mpilin.parallel.communicator import Communicator

BlockTransform = Callable[[Block], Block]  # may overwrite its input

NO_ROWS = np.zeros(0, np.int64)


class ChunkSource(Protocol):
    """A file or dataset from which chunks can be read repeatedly."""

    def open_row_reader(self) -> AbstractContextManager[Callable[[Any], Block]]:
        """Return a context manager that provides a thread-safe function from a chunk's location to its block."""


@dataclass
class StreamChunk:
    """Consecutive rows of a streamed block: their location in `source`, their size, and any cached copy."""

    source: ChunkSource
    location: Any
    row_count: int
    entry_count: int
    nbytes: int
    transforms: tuple[BlockTransform, ...] = ()  # applied on every read
    cached_block: Block | None = None

    @classmethod
    def from_block(cls, block: Block, source: ChunkSource, location: Any) -> "StreamChunk":
        """Describe `block`, which is stored at `location` in `source`, without keeping a reference to it."""
        return cls(source, location, get_major_size(block), count_entries(block), count_bytes(block))

    def load_block(self, read: Callable[[Any], Block]) -> Block:
        """Return the block from `read` with `transforms` applied, and update `entry_count` and `nbytes`."""
        block = read(self.location)
        for transform in self.transforms:
            block = transform(block)
        self.entry_count = count_entries(block)
        self.nbytes = count_bytes(block)
        return block


@dataclass
class StreamContext:
    """One rank's settings, cache budget, pass count and read error for streaming one data set."""

    scratch_directory: str
    chunk_bytes: int
    cores: Sequence[int]  # CPU affinity of the reader threads
    available_bytes: float = 0  # remaining budget for caching chunks in memory
    column_cache_bytes: float = 0  # budget for a solver's cache of columns
    pass_count: float = 0
    error_message: str | None = None
    # raises if an input file has changed
    check_files: Callable[[], None] = field(default=lambda: None)

    def check_errors(self, comm: Communicator) -> None:
        """Raise `InputError` on all ranks if any had a read error or found an input file changed. Collective.

        A rank whose read fails continues with zeros until this call, so that the other ranks do not deadlock.
        """
        with comm.synchronize_errors():
            self.check_files()
            if self.error_message:
                raise InputError(self.error_message)


def _make_zero_block(template: Block, row_count: int) -> Block:
    if template.is_dense:
        return make_dense(np.zeros((row_count, template.minor_size), template.values.dtype))
    return template._replace(starts=np.zeros(row_count + 1, np.int64))


def _split_block(block: Block, max_bytes: int) -> Iterator[Block]:
    chunk_count = min(-(-count_bytes(block) // max_bytes), get_major_size(block))
    if chunk_count <= 1:
        yield block
        return
    bounds = (
        threads.compute_even_bounds(get_major_size(block), chunk_count)
        if block.is_dense
        else compute_balanced_bounds(block.starts, chunk_count)
    )
    yield from (take_major(block, np.arange(first, last)) for first, last in pairwise(bounds) if first < last)


def _take_masked_rows(packed_mask: np.ndarray, block: Block) -> Block:
    return take_major(block, np.flatnonzero(np.unpackbits(packed_mask)))


class StreamedBlock(Block):
    """A row-major block whose chunks are read on demand, and cached while the context's budget allows.

    Each operation makes at most one pass over the data.
    """

    is_resident = False

    def __init__(self, context: StreamContext, chunks: list[StreamChunk], template: Block) -> None:
        """Keep the nonempty `chunks`. `template` is a block of no rows with their storage format and column count."""
        self.context = context
        self.template = template
        self.minor_size = template.minor_size
        self.is_dense = template.is_dense
        self.is_ones = template.is_ones
        self.chunks = [chunk for chunk in chunks if chunk.row_count]
        self.chunk_starts = compute_starts(np.array([chunk.row_count for chunk in self.chunks], np.int64))

    @classmethod
    def write_to_scratch(cls, context: StreamContext, scratch: ScratchFile, block: Block) -> "StreamedBlock":
        """Write `block` to `scratch` in chunks of about `context.chunk_bytes`, and return a stream of them."""
        chunks = [
            StreamChunk.from_block(chunk_block, scratch, scratch.write_block(chunk_block))
            for chunk_block in _split_block(block, context.chunk_bytes)
        ]
        return cls(context, chunks, take_major(block, NO_ROWS))

    @classmethod
    def concatenate_streams(cls, streams: Sequence["StreamedBlock"]) -> "StreamedBlock":
        """Return one stream of the rows of all `streams`. Each chunk keeps its own storage format."""
        template = stack_blocks(
            [stream.template for stream in [stream for stream in streams if stream.chunks] or streams[:1]]
        )
        return cls(streams[0].context, [chunk for stream in streams for chunk in stream.chunks], template)

    def check_errors(self, comm: Communicator) -> None:
        """Raise `InputError` on all ranks if any had a read error or found an input file changed. Collective."""
        self.context.check_errors(comm)

    def with_transform(self, transform: BlockTransform) -> "StreamedBlock":
        """Return a stream that applies `transform`, which must preserve the row count, to each chunk that it reads.

        This stream's cached chunks are evicted, which frees the budget for the transformed ones.
        """
        for chunk in self.chunks:
            if chunk.cached_block:
                chunk.cached_block, self.context.available_bytes = None, self.context.available_bytes + chunk.nbytes
        chunks = [replace(chunk, transforms=(*chunk.transforms, transform)) for chunk in self.chunks]
        return StreamedBlock(self.context, chunks, transform(take_major(self.template, NO_ROWS)))

    def with_row_transform(self, transform: Callable[[slice, Block], Block]) -> "StreamedBlock":
        """Return a stream whose chunks pass through `transform(rows, block)`, which keeps their shape and storage."""
        chunks = [
            replace(chunk, transforms=(*chunk.transforms, partial(transform, slice(*rows))), cached_block=None)
            for chunk, rows in zip(self.chunks, pairwise(self.chunk_starts.tolist()), strict=True)
        ]
        return StreamedBlock(self.context, chunks, self.template)

    def _prefetch_chunks(self, chunks: list[StreamChunk]) -> Iterator[Block]:
        """Yield the blocks of `chunks`, read ahead by one reader thread per compute thread while the caller works."""
        reader_count = threads.get_thread_count()
        cores = self.context.cores
        for source, group in groupby(chunks, lambda chunk: chunk.source):
            with (
                source.open_row_reader() as read,
                ThreadPoolExecutor(reader_count, "reader", os.sched_setaffinity, (0, cores)) as pool,
            ):
                futures = (pool.submit(chunk.load_block, read) for chunk in group)
                pending = deque(islice(futures, reader_count))
                while pending:
                    block = pending.popleft().result()
                    pending.extend(islice(futures, 1))
                    yield block

    def _read_next_chunk(self, chunk: StreamChunk, blocks: Iterator[Block]) -> Block:
        """Return the next of `blocks`, cached if it fits the budget. On failure, record the error and return zeros."""
        context = self.context
        try:
            block = None if context.error_message else next(blocks)
        except MemoryError:
            raise
        except Exception as error:  # a modified file can cause any exception in a reader
            block = None
            context.error_message = f"cannot re-read the streamed data: {error}"
        if block is None or (get_major_size(block), block.minor_size) != (chunk.row_count, self.minor_size):
            context.error_message = context.error_message or "the shape of the streamed data changed during the job"
            return _make_zero_block(self.template, chunk.row_count)
        if chunk.nbytes <= context.available_bytes:
            chunk.cached_block, context.available_bytes = block, context.available_bytes - chunk.nbytes
        return block

    def iterate_chunks(self, selected_chunks: np.ndarray | None = None) -> Iterator[tuple[slice, Block]]:
        """Yield `(row slice, block)` for `selected_chunks` (default: all). The caller must not modify the blocks."""
        chunk_indices = range(len(self.chunks)) if selected_chunks is None else selected_chunks.tolist()
        cached_blocks = [self.chunks[chunk_index].cached_block for chunk_index in chunk_indices]
        blocks = self._prefetch_chunks(
            [
                self.chunks[chunk_index]
                for chunk_index, cached_block in zip(chunk_indices, cached_blocks, strict=True)
                if not cached_block
            ]
        )
        for chunk_index, cached_block in zip(chunk_indices, cached_blocks, strict=True):
            self.context.pass_count += 1 / len(self.chunks)
            yield (
                slice(int(self.chunk_starts[chunk_index]), int(self.chunk_starts[chunk_index + 1])),
                cached_block or self._read_next_chunk(self.chunks[chunk_index], blocks),
            )
        if not self.chunks:
            yield slice(0, 0), self.template

    def iterate_selected_chunks(self, row_indices: np.ndarray) -> Iterator[tuple[slice, np.ndarray, Block]]:
        """Yield `(slice of row_indices, those rows' indices in the chunk, block)` for each chunk with selected rows.

        `row_indices` must be ascending.
        """
        bounds = np.searchsorted(row_indices, self.chunk_starts)
        chunk_indices = np.flatnonzero(np.diff(bounds))
        for chunk_index, (rows, block) in zip(chunk_indices, self.iterate_chunks(chunk_indices), strict=False):
            output_range = slice(bounds[chunk_index], bounds[chunk_index + 1])
            yield output_range, row_indices[output_range].astype(np.int64) - rows.start, block

    def load_subset(self, row_indices: np.ndarray | None = None, column_indices: np.ndarray | None = None) -> Block:
        """Return an in-memory copy of the ascending `row_indices` and of `column_indices` (default: all of each)."""
        template = reshape.load_subset(self.template, None, column_indices)
        if row_indices is not None:
            selected_chunks = self.iterate_selected_chunks(row_indices)
            return stack_blocks(
                [template, *(reshape.load_subset(block, rows, column_indices) for _, rows, block in selected_chunks)]
            )
        if not self.is_dense:
            return stack_blocks(
                [reshape.load_subset(block, None, column_indices) for _, block in self.iterate_chunks()]
            )
        values = np.empty((self.chunk_starts[-1], template.minor_size), template.values.dtype)  # avoids a second copy
        for rows, block in self.iterate_chunks():
            values[rows] = reshape.load_subset(block, None, column_indices).values
        return make_dense(values)

    def _sum_over_chunks(self, compute_term: Callable[[slice, Block], np.ndarray]) -> np.ndarray:
        """Return the sum of `compute_term(rows, block)` over the chunks."""
        terms = (compute_term(*rows_and_block) for rows_and_block in self.iterate_chunks())
        total = next(terms)
        for term in terms:
            total += term
        return total

    def _concatenate_and_sum(
        self, compute_pair: Callable[[slice, Block], tuple[np.ndarray, np.ndarray]], *row_shape: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """Apply `compute_pair` to each chunk, and return the first results concatenated and the second ones summed.

        `row_shape` is the shape of one row of the first result.
        """
        row_values = np.empty((self.get_major_size(), *row_shape))

        def compute_term(rows: slice, block: Block) -> np.ndarray:
            row_values[rows], chunk_sum = compute_pair(rows, block)
            return chunk_sum

        return row_values, self._sum_over_chunks(compute_term)

    def get_major_size(self) -> int:
        """Return the number of rows."""
        return int(self.chunk_starts[-1])

    def count_entries(self) -> int:
        """Return the number of stored entries, as of each chunk's last read."""
        return sum(chunk.entry_count for chunk in self.chunks)

    def count_bytes(self) -> int:
        """Return the bytes that all chunks would occupy in memory."""
        return sum(chunk.nbytes for chunk in self.chunks)

    def matvec(self, vectors: np.ndarray, use_float32: bool = False) -> np.ndarray:
        """Return `X @ vectors`."""
        out = np.empty((self.get_major_size(), *vectors.shape[1:]))
        vectors = np.ascontiguousarray(vectors)
        for rows, block in self.iterate_chunks():
            out[rows] = products.matvec(block, vectors, use_float32)
        return out

    def transpose_matvec(self, scales: np.ndarray, use_float32: bool = False) -> np.ndarray:
        """Return `X.T @ scales`."""
        return self._sum_over_chunks(lambda rows, block: products.transpose_matvec(block, scales[rows], use_float32))

    def compute_minor_moments(self, scales: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """Return the three moments of each column."""
        return self._sum_over_chunks(
            lambda rows, block: products.compute_minor_moments(block, scales[rows], weights[rows])
        )

    def sum_scaled_majors(self, major_indices: np.ndarray, scales: np.ndarray) -> np.ndarray:
        """Return `X[major_indices].T @ scales`, for ascending `major_indices`."""
        terms = (
            products.sum_scaled_majors(block, chunk_rows, scales[output_range])
            for output_range, chunk_rows, block in self.iterate_selected_chunks(major_indices)
        )
        return sum(terms, np.zeros(self.minor_size))

    def compute_gram_matvec(self, scales: np.ndarray, vector: np.ndarray, shift: float) -> Any:
        """Return `t = X @ vector + shift` and `X.T @ (scales * t)`."""
        return self._concatenate_and_sum(
            lambda rows, block: products.compute_gram_matvec(block, scales[rows], vector, shift)
        )

    def compute_both_products(self, vector: np.ndarray, scales: np.ndarray) -> Any:
        """Return `X @ vector` and `X.T @ scales`."""
        return self._concatenate_and_sum(
            lambda rows, block: products.compute_both_products(block, vector, scales[rows])
        )

    def count_minor_entries(self) -> np.ndarray:
        """Return the number of stored entries in each column."""
        if self.is_dense:
            return np.full(self.minor_size, self.get_major_size())
        return self._sum_over_chunks(lambda _, block: reshape.count_minor_entries(block))

    def to_dense_array(
        self, major_indices: np.ndarray, indices: np.ndarray | None = None, dtype: type = np.float64
    ) -> np.ndarray:
        """Return the rows at the ascending `major_indices` and the columns `indices` (default: all)."""
        out: np.ndarray = np.empty((len(major_indices), self.minor_size if indices is None else len(indices)), dtype)
        for output_range, chunk_rows, block in self.iterate_selected_chunks(major_indices):
            out[output_range] = reshape.to_dense_array(block, chunk_rows, indices, dtype)
        return out

    def take_major(self, major_indices: np.ndarray) -> "StreamedBlock":
        """Return a stream of the rows at the ascending `major_indices`, without reading them."""
        assert (np.diff(major_indices.astype(np.int64)) > 0).all()
        chunks = []
        bounds = np.searchsorted(major_indices, self.chunk_starts)
        for chunk, start, first, last in zip(self.chunks, self.chunk_starts, bounds, bounds[1:], strict=False):
            row_mask = np.zeros(chunk.row_count, bool)
            row_mask[major_indices[first:last] - start] = True
            transforms = chunk.transforms
            if not row_mask.all():
                transforms += (partial(_take_masked_rows, np.packbits(row_mask)),)
            chunks.append(replace(chunk, row_count=int(last - first), transforms=transforms, cached_block=None))
        return StreamedBlock(self.context, chunks, self.template)

    def take_minor(self, minor_indices: np.ndarray) -> Block:
        """Return the columns at `minor_indices` as an in-memory block."""
        return self.load_subset(column_indices=minor_indices)

    def append_ones(self, inplace: bool) -> "StreamedBlock":
        """Return a stream with one more column, whose value is 1 in every row."""
        return self.with_transform(lambda block: reshape.append_ones(block, False))


def as_streamed(block: Block) -> StreamedBlock | None:
    """Return `block` as a `StreamedBlock`, or None if it is in memory."""
    return block if isinstance(block, StreamedBlock) else None


def get_storage_template(block: Block) -> Block:
    """Return an in-memory block with the storage format and `minor_size` of `block`."""
    return stream.template if (stream := as_streamed(block)) else block


@overridable
def iterate_chunks(block: Block) -> Iterator[tuple[slice, Block]]:
    """Iterate over `(major index range, in-memory block)` for each chunk of `block`. There is at least one chunk."""
    return iter([(slice(0, get_major_size(block)), block)])


def rewrite_chunks(comm: Communicator, block: Block, transform: Callable[[slice, Block], Block]) -> Block:
    """Return `block` with `transform(rows, chunk)` applied once, immediately, to each chunk. Collective.

    A streamed result is written to a new scratch file. The input block must not be used afterwards.
    """
    if not (stream := as_streamed(block)):
        return transform(slice(0, get_major_size(block)), block)
    with comm.synchronize_errors():
        scratch = ScratchFile(stream.context.scratch_directory)
        streams = [
            StreamedBlock.write_to_scratch(stream.context, scratch, transform(*rows_and_block))
            for rows_and_block in stream.iterate_chunks()
        ]
    return StreamedBlock.concatenate_streams(streams)


def _convert_storage(template: Block, block: Block) -> Block:
    if type(block) is not type(template):
        block = reshape.to_sparse(block)
    if block.is_ones or (values := get_values(template)) is None:
        return block
    return block._replace(values=block.values.astype(values.dtype, copy=False))


def to_uniform_storage(comm: Communicator, stream: StreamedBlock) -> StreamedBlock:
    """Return a stream whose chunks have the same storage format and dtype on every rank. Collective."""
    return stream.with_transform(partial(_convert_storage, to_common_storage(comm, stream.template)))
