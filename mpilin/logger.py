"""The package's logger. `cli.command` attaches its handler."""

import logging

log = logging.getLogger("mpilin")
