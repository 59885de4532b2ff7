"""Writers of the predictions file. Each rank formats its own rows, so rank 0 mostly copies bytes."""

import csv
import pickle
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, nullcontext, suppress
from functools import partial
from importlib.util import find_spec
from io import StringIO
from pathlib import Path
from tempfile import SpooledTemporaryFile
from typing import Any, TypeVar

import h5py
import numpy as np

from mpilin.errors import InputError
from mpilin.files import replace_atomically
from mpilin.model.output import PredictionOutput
from mpilin.parallel.communicator import Communicator
from mpilin.spreadsheet import escape_formula

T = TypeVar("T")
Writer = Callable[[Communicator, Path | None, PredictionOutput], None]  # collective; only rank 0 has a path

_MAX_SPOOL_MEMORY_BYTES = 1 << 22  # output that a rank buffers in memory; more spills to a temporary file
_TEXT_BATCH_CELLS = 1 << 15  # cells formatted at a time; a cell takes about 100 bytes as Python objects and text

# Suffixes of formats that cannot be written. Any other unknown suffix, as in scores.out, selects CSV.
_UNSUPPORTED_SUFFIXES = """
    h5ad h5mu h5seurat loom zarr nc npy npz mat mtx svm libsvm arff feather arrow ipc orc avro json jsonl ndjson xml
    yaml yml xls xlsx xlsm xlsb ods pkl pickle joblib pt rds rda rdata dta sav sas7bdat xpt fst db sqlite
    sqlite3 duckdb gz bz2 xz zst zstd lz4 zip tar tgz 7z html htm pdf png svg onnx
"""


def _write_in_rank_order(comm: Communicator, items: Iterable[T], write: Callable[[T], object] | None) -> None:
    """Pass every rank's `items` to a `write` function; all ranks produce their items concurrently. Collective.

    A rank whose `write` is None spools its items and then sends them to rank 0, which writes them in rank order. An
    OSError on any rank is raised on rank 0.
    """
    local_error = None
    lengths = []
    with SpooledTemporaryFile(_MAX_SPOOL_MEMORY_BYTES) as spool:
        with comm.synchronize_errors():
            try:
                for item in items:
                    if write:
                        write(item)
                    else:
                        lengths.append(spool.write(pickle.dumps(item, pickle.HIGHEST_PROTOCOL)))
                spool.seek(0)
            except OSError as error:
                local_error = error if write else OSError(f"{error.strerror} in rank {comm.rank}'s temporary directory")
        errors, lengths_by_rank = zip(*comm.allgather((local_error, lengths)), strict=True)
        if first_error := next(filter(None, errors), None):
            if comm.rank == 0:
                raise first_error
            return
        if write and comm.rank == 0:
            for source in (source for source, source_lengths in enumerate(lengths_by_rank) for _ in source_lengths):
                write(pickle.loads(comm.sendrecv(np.empty(0, np.uint8), source, source).data))
        for length in lengths:
            comm.sendrecv(np.frombuffer(spool.read(length), np.uint8), 0, 0)


def _decode_labels(output: PredictionOutput, labels: list[np.ndarray | None]) -> Iterator[list[np.ndarray]]:
    for chunk in output.iterate_chunks():
        yield [
            values if field_labels is None else field_labels[values]
            for values, field_labels in zip(chunk, labels, strict=True)
        ]


def _escape_cells(texts: Iterable[Any]) -> list[Any]:
    return [escape_formula(cell) if isinstance(cell, str) else cell for cell in texts]


def _write_text(comm: Communicator, path: Path | None, output: PredictionOutput, delimiter: str = ",") -> None:
    def format_rows(rows: Iterable[Iterable[Any]]) -> bytes:
        csv.writer(text := StringIO(), delimiter=delimiter, lineterminator="\n").writerows(rows)
        return text.getvalue().encode()

    def format_batches(chunks: Iterable[list[np.ndarray]]) -> Iterator[bytes]:
        batch_rows = max(1, _TEXT_BATCH_CELLS // len(output.build_header()))
        for chunk in chunks:
            for start in range(0, len(chunk[0]), batch_rows):
                fields = (np.atleast_2d(values[start : start + batch_rows].T).tolist() for values in chunk)
                yield format_rows(zip(*(column for field in fields for column in field), strict=True))

    labels = [
        None if field.labels is None else np.array(_escape_cells(field.labels.tolist()), object)
        for field in output.fields
    ]
    with path.open("wb") if path else nullcontext() as stream:
        if stream:
            stream.write(format_rows([_escape_cells(output.build_header())]))
        _write_in_rank_order(comm, format_batches(_decode_labels(output, labels)), stream.write if stream else None)


def _encode_fixed_width(comm: Communicator, labels: np.ndarray) -> np.ndarray:
    """Return string `labels` as UTF-8 of one width on all ranks, so that row offsets are known. Collective."""
    if labels.dtype.kind != "U":
        return labels
    encoded = np.array([text.encode() for text in labels.tolist()], bytes)
    return encoded.astype(h5py.string_dtype(length=int(comm.allreduce_max(encoded.itemsize))))


def _allocate_file(path: Path, output: PredictionOutput, row_count: int, dtypes: list[np.dtype]) -> list[int]:
    """Create the HDF5 file with space for `row_count` rows, and return each field's byte offset in it."""
    creation_properties = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
    creation_properties.set_alloc_time(h5py.h5d.ALLOC_TIME_EARLY)
    with path.open("w+b") as stream, h5py.File(stream, "w") as file:
        for name, values in output.label_datasets.items():
            file[name] = values.astype(h5py.string_dtype()) if values.dtype.kind == "U" else values
        return [
            file.create_dataset(
                field.name, (row_count, *field.row_shape), dtype, dcpl=creation_properties
            ).id.get_offset()
            for field, dtype in zip(output.fields, dtypes, strict=True)
        ]


def _write_hdf5(comm: Communicator, path: Path | None, output: PredictionOutput) -> None:
    """Write `output` as HDF5. Collective.

    Only ranks on rank 0's host write directly: across hosts, NFS could let adjacent writes overwrite each other.
    """
    labels = [None if field.labels is None else _encode_fixed_width(comm, field.labels) for field in output.fields]
    dtypes = [np.dtype(np.float64) if field_labels is None else field_labels.dtype for field_labels in labels]
    row_counts = comm.allgather(output.row_count)
    host_ids = [placement.process.pid_namespace for placement in comm.placements]
    file_name, field_offsets = comm.broadcast_object(
        (str(path), _allocate_file(path, output, sum(row_counts), dtypes)) if path else None
    )

    def iterate_offset_chunks() -> Iterator[tuple[int, np.ndarray]]:
        row = sum(row_counts[: comm.rank])
        for chunk in _decode_labels(output, labels):
            for field_offset, values, dtype in zip(field_offsets, chunk, dtypes, strict=True):
                yield field_offset + row * values[:1].size * dtype.itemsize, np.ascontiguousarray(values, dtype)
            row += len(chunk[0])

    def write_chunk(item: tuple[int, np.ndarray]) -> None:
        assert stream
        stream.seek(item[0])
        remaining = item[1].reshape(-1).view(np.uint8)
        while len(remaining):
            remaining = remaining[stream.write(remaining.data) :]

    with ExitStack() as stack:
        stream = None
        with nullcontext() if path else suppress(OSError):  # a rank in a container may have no access to the file
            if host_ids[comm.rank] == host_ids[0]:
                stream = stack.enter_context(Path(file_name).open("r+b", buffering=0))
        _write_in_rank_order(comm, iterate_offset_chunks(), write_chunk if stream else None)


def _write_parquet(comm: Communicator, path: Path | None, output: PredictionOutput) -> None:
    import pyarrow.parquet  # optional, and slow to import

    header = output.build_header()
    labels = []
    dtypes = []
    for field in output.fields:
        labels.append(field_labels := None if field.labels is None else pyarrow.array(field.labels))
        dtypes += [pyarrow.float64() if field_labels is None else field_labels.type] * len(field.column_names)
    schema = pyarrow.schema(list(zip(header, dtypes, strict=True)))

    def to_table(chunk: list[np.ndarray]) -> pyarrow.Table:
        columns = [
            column if field_labels is None else field_labels.take(column)
            for values, field_labels in zip(chunk, labels, strict=True)
            for column in np.atleast_2d(values.T)
        ]
        return pyarrow.table(columns, schema=schema)

    # Only rank 0 encodes, and compressing floating-point columns would take most of its time.
    dictionary_columns = [
        column
        for field in output.fields
        if field.labels is not None and field.name == "prediction"
        for column in field.column_names
    ]
    with ExitStack() as stack:
        write = None
        if path:
            stream = stack.enter_context(path.open("wb"))
            writer_options = {"use_dictionary": dictionary_columns, "compression": "none", "write_statistics": False}
            write = stack.enter_context(pyarrow.parquet.ParquetWriter(stream, schema, **writer_options)).write_table
        _write_in_rank_order(comm, map(to_table, output.iterate_chunks()), write)


_WRITERS: dict[str, Writer] = {
    **dict.fromkeys(("tsv", "tab"), partial(_write_text, delimiter="\t")),
    **dict.fromkeys(("h5", "hdf5", "hdf", "he5"), _write_hdf5),
    **dict.fromkeys(("parquet", "pq", "parq"), _write_parquet),
}


def select_writer(path: str) -> Writer:
    """Return the writer for the suffix of `path`, or raise InputError if that format cannot be written.

    Call it before any computation, so that the error is reported early.
    """
    suffix = Path(path).suffix.lower().removeprefix(".")
    if suffix in _UNSUPPORTED_SUFFIXES.split():
        raise InputError(f"cannot write {path}: predictions are written as .csv, .tsv, .parquet or .h5, not .{suffix}")
    writer = _WRITERS.get(suffix, _write_text)
    if writer is _write_parquet and find_spec("pyarrow") is None:
        raise InputError("writing Parquet needs pyarrow: pip install 'mpilin[tables]'")
    return writer


def write_predictions(comm: Communicator, path: str, output: PredictionOutput) -> None:
    """Write every rank's `output` to `path` atomically, in the format that its suffix selects. Collective."""
    with replace_atomically(path) if comm.rank == 0 else nullcontext() as partial_path:
        select_writer(path)(comm, partial_path, output)
