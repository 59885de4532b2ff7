"""Convert any supported input to HDF5, the fastest format to read."""

import logging
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from mpilin import exit_status, signals
from mpilin.cli import command
from mpilin.errors import InputError
from mpilin.io.paths.overlap import validate_outputs
from mpilin.io.reading.batch_stream import stream_dataset
from mpilin.io.source import ReadOptions
from mpilin.io.validation.feature_attributes import FEATURE_ATTRIBUTES, get_array_names
from mpilin.io.writer import write_data
from mpilin.logger import log
from mpilin.options.data import DataOptions
from mpilin.options.declare import CommandParser, OptionGroup, define_option, format_flag, make_integer_parser
from mpilin.parallel import threads
from mpilin.parallel.communicator import Communicator

_EXAMPLES = """\
  mpilin convert words.svm.gz -o words.h5
  mpilin convert flights/ --y delay --drop tailnum -o flights.h5"""


@dataclass(kw_only=True)
class ConvertOutputOptions(OptionGroup):
    """Output, thread and verbosity options of `convert`."""

    help_title = "execution"

    output: str | None = define_option(None, "the HDF5 file to write", "FILE", flags=("-o", "--output"))
    threads: int | None = define_option(
        None, "threads for parsing text (default: the node's cores)", "N", make_integer_parser(1, 4096)
    )
    quiet: bool = define_option(False, "print nothing but errors")


@dataclass(kw_only=True)
class ConvertOptions(ConvertOutputOptions, DataOptions):
    """All options of `convert`."""


def _convert_files(paths: list[str], output_path: str, options: ConvertOptions) -> None:
    validate_outputs([output_path], options.list_input_paths(paths))
    read_options = ReadOptions(options, needs_labels=False, for_tree=True, reads_row_names=len(paths) == 1)
    free_bytes = shutil.disk_usage(Path(output_path).resolve().parent).free
    with threads.use_threads(Communicator().allocate_cores(options.threads)[0]):
        data_description = write_data(output_path, stream_dataset(paths, read_options, free_bytes), options)
    log.info(f"wrote {data_description} to {output_path}")


def main(comm: Communicator, arguments: Sequence[str]) -> int:
    """Run `mpilin convert` with `arguments` and return the exit status. Collective."""
    parser = CommandParser(
        "convert", "DATA... -o FILE.h5 [options]", __doc__, _EXAMPLES, [ConvertOutputOptions, DataOptions]
    )
    parser.add_argument("data", nargs="+", metavar="DATA", help="input files, read as one data set")
    user_options = parser.parse_arguments(arguments)
    paths = user_options.pop("data")
    options = ConvertOptions(**user_options)
    if options.quiet:
        log.setLevel(logging.ERROR)
    if not options.output:
        raise InputError("convert requires an output file: -o FILE.h5")
    if options.output.lower().endswith((".csv", ".tsv", ".parquet", ".npz", ".npy", ".svm", ".zarr")):
        raise InputError(f"convert writes HDF5, but -o {options.output} has another format's extension; use .h5")
    if options.missing or options.baseline:
        raise InputError("--missing and --baseline are for train: convert keeps every level and every missing value")
    for name in {*FEATURE_ATTRIBUTES}.intersection(options.list_non_default_options()).difference(
        get_array_names(options, has_columns=True)
    ):
        raise InputError(
            f"{format_flag(name)} {getattr(options, name)} is for train: convert accepts only an array name"
        )
    status = exit_status.SUCCESS
    with signals.terminate_on_signals(comm.rank == 0), comm.synchronize_errors():
        if comm.rank == 0:  # HDF5 allows one writer, so rank 0 converts alone, using the idle ranks' cores
            try:
                _convert_files(paths, options.output, options)
            except OSError as error:
                command.print_error(f"error: cannot write {options.output}: {error.strerror or error}")
                status = exit_status.FAILURE
    return comm.broadcast_object(status)
