"""Entry point of `python -m mpilin.report`."""

import sys

from mpilin.cli import command
from mpilin.cli.report import main

if __name__ == "__main__":
    sys.exit(command.run(main))
