"""The entry point of `python -m mpilin.scale`."""

import sys

from mpilin.cli import command
from mpilin.cli.scale import main

if __name__ == "__main__":
    sys.exit(command.run(main))
