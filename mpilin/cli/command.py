"""Shared command infrastructure: logging from rank 0, error reporting and termination of all ranks."""

import atexit
import gc
import logging
import os
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, redirect_stdout
from io import StringIO
from typing import TYPE_CHECKING

# Set before numpy loads, or each rank starts one BLAS thread per core of its node. Commands import this module first.
os.environ["OPENBLAS_NUM_THREADS"] = "1"

from mpilin import exit_status, progress, signals
from mpilin.clock import CLOCK
from mpilin.errors import InputError, escape_control_characters
from mpilin.logger import log

if TYPE_CHECKING:
    from mpilin.parallel.communicator import Communicator


Command = Callable[["Communicator", Sequence[str]], int]

_INTERRUPTIBLE_COMMANDS: set[Command] = set()


def mark_interruptible(command: Command) -> Command:
    """Register `command` as polling `signals.get_received_signal`, so signals are caught before MPI starts."""
    _INTERRUPTIBLE_COMMANDS.add(command)
    return command


class _ElapsedTimeFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return f"[{CLOCK.get_elapsed_seconds():7.2f} s] {record.getMessage()}"


def print_error(message: str) -> None:
    """Print `message` to standard error, with the prefix "mpilin: " and control characters escaped."""
    print(f"mpilin: {escape_control_characters(message)}", file=sys.stderr, flush=True)


@contextmanager
def _restrict_output_to_root(comm: "Communicator") -> Iterator[None]:
    """Discard standard output, and log records below ERROR, on every rank except rank 0."""
    with redirect_stdout(sys.stdout if comm.rank == 0 else StringIO()):
        handler = progress.ProgressLogHandler(sys.stdout)
        handler.setFormatter(_ElapsedTimeFormatter())
        log.handlers = [handler]
        log.propagate = False
        log.setLevel(logging.INFO if comm.rank == 0 else logging.ERROR)
        yield


@contextmanager
def pause_garbage_collection() -> Iterator[None]:
    """Skip cycle collection during slow imports, and exempt their objects, which live until exit, from later ones."""
    gc.disable()
    try:
        yield
    finally:
        if not gc.get_freeze_count():  # only a process's first command imports much
            gc.freeze()
        gc.enable()


def run(command: Command, arguments: Sequence[str] | None = None) -> int:
    """Run `command` on `arguments` (default: `sys.argv[1:]`) and return the exit status. Collective.

    The status is the same on every rank.
    """
    CLOCK.restart_timing()
    atexit.register(gc.freeze)  # collecting numba's objects at exit takes as long as a small fit
    with signals.catch_stop_signals() if command in _INTERRUPTIBLE_COMMANDS else nullcontext():
        return _run_command(command, sys.argv[1:] if arguments is None else arguments)


def _run_command(command: Command, arguments: Sequence[str]) -> int:
    # Deferred: it imports numpy, which is too slow to load before signals are caught.
    from mpilin.parallel.communicator import Communicator

    comm = Communicator()
    try:
        comm = Communicator.create_world()
        with _restrict_output_to_root(comm):
            return command(comm, arguments)
    except InputError as error:
        if comm.rank == 0:
            print_error(f"error: {error}")
        # Barrier: once another rank exits, a launcher may kill rank 0 before its message is delivered.
        comm.allreduce_sum(0)
        return exit_status.BAD_INPUT
    except MemoryError as error:
        print_error(f"rank {comm.rank} ran out of memory ({error}); use more nodes")
        comm.abort(exit_status.FAILURE)
    except Exception:
        print_error(f"rank {comm.rank} failed:\n{traceback.format_exc()}")
        comm.abort(exit_status.FAILURE)
    finally:
        comm.close()


@contextmanager
def on_rank_0(comm: "Communicator", output_name: str | None = None) -> Iterator[bool]:
    """Yield whether this is rank 0, then synchronise and raise any `InputError` on all ranks. Collective.

    An `OSError` is reported as a failure to write `output_name`, and aborts the job.
    """
    with comm.synchronize_errors():
        try:
            yield comm.rank == 0
        except OSError as error:
            print_error(f"error: cannot write {output_name}: {error.strerror or error}")
            comm.abort(exit_status.FAILURE)
