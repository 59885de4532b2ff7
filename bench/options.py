"""Command-line options that several cases share."""

import argparse
from pathlib import Path


def to_absolute_path(text):
    """Anchor a path option, because cases run in a temporary working directory."""
    return Path(text).absolute()


_SHARED_OPTIONS = {
    "--seed": {"type": int, "default": 0, "help": "seed of the generated data"},
    "--scale": {"type": float, "default": 1.0, "help": "factor on the size of the data"},
    "--ranks": {"type": int, "default": 16, "help": "rank count of the simulated run (default: %(default)s)"},
    "--plot": {"type": to_absolute_path, "metavar": "FILE", "help": "write the plot to FILE"},
    "--peer-python": {
        "type": to_absolute_path,
        "metavar": "FILE",
        "help": "an interpreter with h5py and the peers (default: a virtual environment created on first use)",
    },
}


def add_shared_options(parser, *flags):
    for flag in flags:
        parser.add_argument(flag, **_SHARED_OPTIONS[flag])


def add_name_selection(parser, choices, default=None):
    """Add the positional `names`, a subset of `choices` that defaults to `default`, or else to all of them."""
    choice_list = ", ".join(choices)

    def check_name(name):
        if name not in choices:
            raise argparse.ArgumentTypeError(f"{name!r} is not one of {choice_list}")
        return name

    default = list(default or choices)
    parser.add_argument("names", nargs="*", metavar="NAME", type=check_name, default=default, help=choice_list)
