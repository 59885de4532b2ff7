"""The entry point of `python -m mpilin.precompile`."""

import sys

from mpilin.cli import command
from mpilin.cli.precompile import main

if __name__ == "__main__":
    sys.exit(command.run(main))
