"""Fit a linear model or a decision tree."""

import logging
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from mpilin.cli import command
from mpilin.cli.default_output import DefaultOutput
from mpilin.errors import InputError
from mpilin.options import rules
from mpilin.options.declare import CommandParser
from mpilin.options.training import OPTION_GROUPS, Options

if TYPE_CHECKING:
    from mpilin.parallel.communicator import Communicator

_EXAMPLES = """\
  mpirun -n 16 mpilin train data.h5 --l2 0.1
  mpirun -n 16 mpilin train words.svm --cv 5 -o sparse.h5
  mpilin train flights.csv --y delay --model regression-tree --max-depth 6"""


def parse_arguments(arguments: Sequence[str]) -> tuple[list[str], Options]:
    """Return the data paths and the resolved options from the command-line `arguments` of `train`."""
    parser = CommandParser(
        "train", "DATA... [options]", f"{__doc__} With no argument, fit generated demo data.", _EXAMPLES, OPTION_GROUPS
    )
    parser.add_argument("data", nargs="*", metavar="DATA", help="input files, read as one data set")
    user_options = parser.parse_arguments(arguments)
    paths = user_options.pop("data")
    if arguments and not paths:
        raise InputError("options were given but no DATA; run with no argument at all for a demo")
    return paths, rules.resolve_options(Options(**user_options))


def _get_default_name(paths: list[str]) -> str:
    stem = Path(re.sub(r"\.(gz|bz2|xz)$", "", Path(paths[0]).resolve().name)).stem if paths else "demo"
    return f"{stem}.model.h5"


@command.mark_interruptible
def main(comm: "Communicator", arguments: Sequence[str]) -> int:
    """Run `mpilin train` with `arguments` and return the exit status. Collective."""
    paths, options = parse_arguments(arguments)
    default_output = None
    if not options.output:
        options = replace(options, output=_get_default_name(paths))
        default_output = DefaultOutput(str(options.output))
    if options.quiet:
        command.log.setLevel(logging.ERROR)
    with command.pause_garbage_collection():
        from mpilin.cli.training import run_training  # deferred until after --help and signal setup: a slow import

    return run_training(comm, paths, options, arguments, default_output)
