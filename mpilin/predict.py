"""The entry point of `python -m mpilin.predict`."""

import sys

from mpilin.cli import command
from mpilin.cli.predict import main

if __name__ == "__main__":
    sys.exit(command.run(main))
