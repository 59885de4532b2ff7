"""A persistent rank that runs commands in sequence, so that tests avoid the startup time of MPI and numba."""

import json
import os
import sys
from contextlib import redirect_stderr, redirect_stdout
from importlib import import_module
from io import StringIO
from pathlib import Path

from mpilin.cli import command
from mpilin.parallel.communicator import Communicator

pipe_directory = Path(sys.argv[1])
rank = Communicator.create_world().rank
with (
    open(pipe_directory / f"jobs{rank}") as job_pipe,
    open(pipe_directory / f"results{rank}", "w", buffering=1) as result_pipe,
):
    for line in job_pipe:
        directory, name, *arguments = json.loads(line)
        os.chdir(directory)
        with (
            redirect_stdout(StringIO()) as out,
            open(pipe_directory / f"errors{rank}", "w") as err,
            redirect_stderr(err),
        ):
            try:
                status = command.run(import_module(f"mpilin.cli.{name}").main, arguments)
            except SystemExit as exit:
                status = exit.code
        print(json.dumps([status, out.getvalue()]), file=result_pipe)
