"""The `mpilin COMMAND ...` entry point, which is equivalent to `python -m mpilin.COMMAND ...`."""

import sys
from importlib import import_module

from mpilin import exit_status
from mpilin.cli import command
from mpilin.errors import escape_control_characters, format_suggestion
from mpilin.version import __version__

COMMANDS = {
    "train": "fit a model",
    "predict": "score rows, and print metrics if they have labels",
    "convert": "store any readable input as HDF5",
    "report": "show coefficients, rules and plots",
    "export": "write a model as ONNX",
    "scale": "time a job at several rank counts",
    "precompile": "compile kernels before the first job",
}


def main() -> int:
    """Run the command named by the first command-line argument and return its exit status."""
    name, *arguments = sys.argv[1:] or ["--help"]
    if name in COMMANDS:
        return command.run(import_module(f"mpilin.cli.{name}").main, arguments)
    if name == "--version":
        print(f"mpilin {__version__}")
    elif name in ("-h", "--help"):
        print(
            "usage: mpilin COMMAND [--help] ...\n",
            *(f"  {name:12}{description}" for name, description in COMMANDS.items()),
            sep="\n",
        )
    else:
        command.print_error(
            f"error: {escape_control_characters(name)} is not one of {', '.join(COMMANDS)}."
            f"{format_suggestion(name, COMMANDS)}"
        )
        return exit_status.BAD_INPUT
    return exit_status.SUCCESS


if __name__ == "__main__":
    sys.exit(main())
