"""Short iterations skip the signal allreduce, with a bounded delay after a signal or a slow iteration."""

import signal

import pytest

from mpilin.clock import WORK_CLOCK
from mpilin.fit.run import Run
from mpilin.options.training import Options
from mpilin.parallel.communicator import Communicator


class FakeTwoRankCommunicator(Communicator):
    """A two-rank communicator whose other rank always contributes the same values."""

    def __init__(self):
        super().__init__()
        self.size = 2

    def allreduce_max_inplace(self, array):
        self.collective_count += 1
        return array


class SignalHandledError(Exception):
    pass


def run_until_signal(monkeypatch, tick_seconds, signal_iteration, fallback_iteration=None):
    """Return the iteration count at which the signal was detected, and the number of collectives used."""

    def take_snapshot():
        raise SignalHandledError

    def iterate_steps():
        while True:
            if len(run.history) == fallback_iteration:
                run.record_fallback("block-newton")
            yield {}

    run = Run(
        FakeTwoRankCommunicator(),
        Options(),
        get_signal=lambda: signal.SIGUSR1 if len(run.history) >= signal_iteration else 0,
    )
    run.solvers = ["lbfgs"]
    clock_ticks = iter(range(10**6))
    monkeypatch.setattr(WORK_CLOCK, "get_seconds", lambda: tick_seconds * next(clock_ticks))
    with pytest.raises(SignalHandledError):
        run.run_iterations(iterate_steps(), {}, take_snapshot)
    return len(run.history), run.comm.collective_count


def test_signals_are_polled_after_every_slow_iteration(monkeypatch):
    assert run_until_signal(monkeypatch, 0.1, signal_iteration=300) == (300, 300)


def test_fast_iterations_poll_signals_at_least_every_16_iterations(monkeypatch):
    iteration_count, collective_count = run_until_signal(monkeypatch, 1e-5, signal_iteration=300)
    assert 300 <= iteration_count < 316 and collective_count < 40


def test_signals_are_polled_in_first_iteration_after_fallback(monkeypatch):
    assert run_until_signal(monkeypatch, 1e-5, signal_iteration=300, fallback_iteration=299)[0] == 300
