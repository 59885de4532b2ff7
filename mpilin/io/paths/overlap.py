"""Rejection of an output that would overwrite an input, or that the next run would read as part of one."""

import os
from collections.abc import Sequence
from pathlib import Path

from mpilin.errors import InputError
from mpilin.files import check_outputs, declare_outputs, get_declared_outputs, is_same_file
from mpilin.io.formats import PARQUET_SUFFIXES, ZARR_METADATA
from mpilin.io.paths.visibility import list_files

_TABLE_METADATA = ("_delta_log", "_metadata", "_common_metadata")


def _is_zarr(directory: Path) -> bool:
    return any(os.path.exists(directory / name) for name in ZARR_METADATA)


def _is_dataset_member(output: Path, directory: Path) -> bool:
    """Return whether a reader of `directory` would read `output` as part of it. Both paths must be resolved."""
    if _is_zarr(directory):  # its arrays may be symbolic links into another store
        return any(map(_is_zarr, output.parents))
    if not output.is_relative_to(directory):
        return False
    components = output.relative_to(directory).parts
    if components[0] in _TABLE_METADATA:
        return True
    if any(name.startswith((".", "_")) and "=" not in name for name in components):
        return False
    if output.suffix in PARQUET_SUFFIXES:
        return True
    return not any(file.suffix in PARQUET_SUFFIXES for file in list_files(str(directory)))


def reject_overlapping_outputs(input_path: str) -> None:
    """Raise `InputError` if one of the running command's outputs would change the file or directory `input_path`."""
    is_directory = os.path.isdir(input_path)
    outputs = get_declared_outputs()
    files = list_files(input_path) if any(output.exists() for output in outputs) else []
    if is_directory:  # `_is_dataset_member` covers the directory's other files
        files = [file for file in files if file.suffix in PARQUET_SUFFIXES or file.is_symlink()]
    for output in outputs:
        if is_directory and _is_dataset_member(output.resolve(), Path(input_path).resolve()):
            raise InputError(
                f"cannot write {output}: it would be part of the input directory {input_path}; name a file outside it"
            )
        for file in files if output.exists() else []:
            if is_same_file(output, file):
                raise InputError(f"cannot write {output}: it is also an input, {file}")


def validate_outputs(outputs: Sequence[str | None], inputs: Sequence[str | None]) -> None:
    """Declare `outputs` and apply `check_outputs`, also rejecting outputs that would join an input directory.

    Files that `inputs` refer to are checked later, when they are opened.
    """
    declare_outputs(outputs)
    for directory in filter(os.path.isdir, filter(None, inputs)):
        reject_overlapping_outputs(directory)
    check_outputs(outputs, inputs)
