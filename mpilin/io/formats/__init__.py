"""The file formats, in detection order. A reader is imported only when an input may be in its format."""

from typing import NamedTuple

PARQUET_SUFFIXES = (".parquet", ".parq", ".pq")
ZARR_METADATA = ("zarr.json", ".zgroup", ".zarray")


class FileFormat(NamedTuple):
    """A format's reader, and the file signatures or directory entries that select it.

    `reader` is called with `(path, read_options)` and returns a `Source`, or None if the input has another format.
    """

    reader: str  # MODULE:NAME in this package
    signatures: tuple[bytes, ...] = (b"",)  # a file must start with one of these
    directory_patterns: tuple[str, ...] = ()  # a directory must have an entry that matches one of these globs
    is_text: bool = False  # whether the reader takes a `TextFile` instead of the path
    extra: str = ""  # the mpilin extra that installs the reader's dependencies


FORMATS = (
    FileFormat("zarr_store:open_zarr", signatures=(), directory_patterns=ZARR_METADATA, extra="zarr"),
    FileFormat("parquet:ParquetSource", signatures=(b"PAR1",), directory_patterns=("*",), extra="tables"),
    FileFormat("npz:open_numpy", signatures=(b"\x93NUMPY", b"PK\3\4")),
    FileFormat("plink:PlinkFileset", signatures=(b"l\x1b",)),
    FileFormat("hdf5:open_hdf5"),
    FileFormat("unsupported:reject_unsupported_format"),
    FileFormat("libsvm:open_libsvm", is_text=True),
    FileFormat("delimited:DelimitedSource", is_text=True, extra="tables"),
)
