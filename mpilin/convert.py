"""The entry point of `python -m mpilin.convert`."""

import sys

from mpilin.cli import command
from mpilin.cli.convert import main

if __name__ == "__main__":
    sys.exit(command.run(main))
