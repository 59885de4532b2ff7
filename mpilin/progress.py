"""Progress reporting during long phases: a progress bar in a terminal, and periodic lines in a log."""

import logging
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from time import monotonic
from typing import Any, NamedTuple

from mpilin.clock import CLOCK
from mpilin.errors import escape_control_characters
from mpilin.logger import log

_REDRAW_SECONDS = 0.5
_MIN_LOG_INTERVAL_SECONDS = 10


class _ProgressState:
    fraction: float | None = None
    max_fraction = 0.0
    text = ""
    bar: Any = None
    last_log_time = 0.0


_state = _ProgressState()
_terminal_lock = threading.RLock()


class _WarningCapture(NamedTuple):
    warnings: list[str]
    should_log: bool  # whether captured warnings are also logged


_warning_capture: ContextVar[_WarningCapture | None] = ContextVar("notes", default=None)


def _record_warning(record: logging.LogRecord) -> bool:
    if (capture := _warning_capture.get()) is None or record.levelno != logging.WARNING:
        return True
    if (message := escape_control_characters(record.getMessage())) not in capture.warnings:
        capture.warnings.append(message)
    return capture.should_log


log.addFilter(_record_warning)


@contextmanager
def capture_warnings(should_log: bool = True) -> Iterator[list[str]]:
    """Yield a list that collects the distinct warnings logged in the block, even if the log level hides them.

    If `should_log` is false, they are only collected. A nested block shares the outer block's list.
    """
    if capture := _warning_capture.get():
        yield capture.warnings
        return
    level = log.level
    is_quiet = not log.isEnabledFor(logging.WARNING)
    if is_quiet:
        log.setLevel(logging.WARNING)
    token = _warning_capture.set(capture := _WarningCapture([], should_log and not is_quiet))
    try:
        yield capture.warnings
    finally:
        _warning_capture.reset(token)
        log.setLevel(level)


def is_terminal() -> bool:
    """Return whether both standard output and standard error are terminals.

    Open MPI makes standard output a terminal even in a batch job, but never standard error.
    """
    return sys.stdout.isatty() and sys.stderr.isatty()


def report_progress(fraction: float | None, text: str = "") -> float | None:
    """Set the current phase's completed `fraction` (0 to 1, or None if unknown) and its status `text`.

    Returns the fraction that is displayed, which never decreases within a phase.
    """
    if fraction is not None:
        fraction = _state.max_fraction = max(_state.max_fraction, min(fraction, 1.0))
    _state.fraction = fraction
    _state.text = escape_control_characters(text)
    return fraction


def has_bar() -> bool:
    """Return whether a progress bar is currently displayed."""
    return _state.bar is not None


class ProgressLogHandler(logging.StreamHandler):
    """A log handler that writes above the progress bar and escapes control characters that come from the data."""

    def format(self, record: logging.LogRecord) -> str:
        """Return the formatted `record` with control characters escaped."""
        return escape_control_characters(super().format(record))

    def emit(self, record: logging.LogRecord) -> None:
        """Clear the progress bar, write `record`, and store the time of the write."""
        with _terminal_lock:
            if _state.bar is not None:
                _state.bar.clear()
            super().emit(record)
            _state.last_log_time = monotonic()


def _get_activity_name(name: str) -> str:
    return "compiling" if CLOCK.current_phase == "compile" else name


def _draw_bar(name: str, start_time: float) -> None:
    from tqdm import tqdm  # imported lazily, so that short runs skip the import time

    with _terminal_lock:
        if _state.bar is None:
            _state.bar = tqdm(desc=name, total=1, leave=False, dynamic_ncols=True, bar_format="{desc}")
        bar = _state.bar
        fraction = _state.fraction
        meter = "" if fraction is None else "{percentage:3.0f}% |{bar:20}| "
        bar.bar_format = (
            f"{_get_activity_name(name)} " + meter + tqdm.format_interval(monotonic() - start_time) + "{postfix}"
        )
        bar.n = fraction or 0
        bar.set_postfix_str(_state.text)


def _poll_progress(name: str, stop_event: threading.Event) -> None:
    start_time = monotonic()
    use_bar = is_terminal()
    while not stop_event.wait(_REDRAW_SECONDS):
        if use_bar:
            _draw_bar(name, start_time)
        elif monotonic() - max(_state.last_log_time, start_time) > max(
            _MIN_LOG_INTERVAL_SECONDS, (monotonic() - start_time) / 10
        ):
            percent_suffix = "" if _state.fraction is None else f": {_state.fraction:.0%}"
            log.info(f"still {_get_activity_name(name)}{percent_suffix}")


@contextmanager
def show_progress(name: str) -> Iterator[None]:
    """Display the progress of the phase `name`, such as "reading", while the block runs.

    A rank that does not log at INFO level displays nothing. Calls must not nest.
    """
    _state.max_fraction = 0.0
    report_progress(None)
    if not log.isEnabledFor(logging.INFO):
        yield
        return
    stop_event = threading.Event()
    progress_thread = threading.Thread(target=_poll_progress, args=(name, stop_event), daemon=True)
    progress_thread.start()
    try:
        yield
    finally:
        stop_event.set()
        progress_thread.join()
        if _state.bar is not None:
            _state.bar.close()
            _state.bar = None
