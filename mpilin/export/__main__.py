"""Entry point of `python -m mpilin.export`."""

import sys

from mpilin.cli import command
from mpilin.cli.export import main

if __name__ == "__main__":
    sys.exit(command.run(main))
