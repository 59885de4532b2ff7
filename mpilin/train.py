"""The entry point of `python -m mpilin.train`."""

import sys

from mpilin.cli import command
from mpilin.cli.train import main

if __name__ == "__main__":
    sys.exit(command.run(main))
