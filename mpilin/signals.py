"""Handling of the signals that request a run to save a checkpoint and stop.

Only the commands install handlers. Used as a library, mpilin leaves the application's handlers unchanged.
"""

import atexit
import os
import signal
from collections.abc import Iterator
from contextlib import contextmanager
from time import monotonic, sleep

_STOP_SIGNALS = (signal.SIGUSR1, signal.SIGTERM, signal.SIGINT)
_DEBOUNCE_SECONDS = 1  # launchers may deliver one signal twice
_GRACE_SECONDS = 2  # time for rank 0 to delete its partial files

_receipt_times: dict[int, float] = {}


def get_received_signal() -> int:
    """Return the number of the first stop signal received, or 0 if there was none."""
    return next(iter(_receipt_times), 0)


def _record_signal(signal_number: int, _: object) -> None:
    first_receipt_time = _receipt_times.setdefault(signal_number, monotonic())
    # A second Ctrl-C terminates the process immediately.
    if signal_number == signal.SIGINT and monotonic() - first_receipt_time > _DEBOUNCE_SECONDS:
        signal.signal(signal_number, signal.SIG_DFL)
        os.kill(os.getpid(), signal_number)


def _ignore_signals() -> None:
    for signal_number in _STOP_SIGNALS:
        signal.signal(signal_number, signal.SIG_IGN)


@contextmanager
def catch_stop_signals() -> Iterator[None]:
    """Record SIGUSR1, SIGTERM and SIGINT for `get_received_signal` instead of terminating the process."""
    _receipt_times.clear()
    previous_handlers = {signal_number: signal.signal(signal_number, _record_signal) for signal_number in _STOP_SIGNALS}
    atexit.unregister(_ignore_signals)
    atexit.register(_ignore_signals)  # a signal while MPI shuts down must not change the exit status
    try:
        yield
    finally:
        for signal_number, handler in previous_handlers.items():
            signal.signal(signal_number, signal.SIG_IGN if _receipt_times else handler)


def _terminate_after_delay(signal_number: int, _: object) -> None:
    sleep(_GRACE_SECONDS)
    signal.signal(signal_number, signal.SIG_DFL)
    signal.raise_signal(signal_number)


@contextmanager
def terminate_on_signals(is_rank_0: bool) -> Iterator[None]:
    """Make the stop signals terminate the process without a traceback, rank 0 first.

    The other ranks wait `_GRACE_SECONDS`, because the launcher kills rank 0 as soon as another rank exits.
    """
    enabled_signals = [
        signal_number for signal_number in _STOP_SIGNALS if signal.getsignal(signal_number) != signal.SIG_IGN
    ]
    previous_handlers = {
        signal_number: signal.signal(signal_number, signal.SIG_DFL if is_rank_0 else _terminate_after_delay)
        for signal_number in enabled_signals
    }
    try:
        yield
    finally:
        for signal_number, handler in previous_handlers.items():
            signal.signal(signal_number, handler)
