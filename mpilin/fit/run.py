"""The state of a running fit: options, history, finished stages, signal polling and checkpoint scheduling."""

import signal
from collections.abc import Callable, Generator
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar

import numpy as np

from mpilin.clock import CLOCK, WORK_CLOCK
from mpilin.data.shard import Shard
from mpilin.fit.checkpointing import fingerprint
from mpilin.fit.checkpointing.checkpoint import Arrays, Checkpoint
from mpilin.fit.progress_reporter import ProgressReporter
from mpilin.fit.summary import CostTracker, FitResult
from mpilin.logger import log
from mpilin.model.model import Model
from mpilin.options.training import Options
from mpilin.parallel.communicator import Communicator
from mpilin.solvers.solver import State

T = TypeVar("T")


# Minimum interval between saves, as a multiple of the last save's duration: saving stays under 2% of the run time.
_SAVE_INTERVAL_FACTOR = 75
_FIRST_SAVE_SECONDS = 1
_MAX_BASE_SAVE_INTERVAL_SECONDS = 60
_SHORT_ITERATION_SECONDS = 1e-3  # below this compute time, an allreduce per iteration would be a large overhead
_MAX_SKIPPED_POLLS = 15  # consecutive iterations


class Snapshot(NamedTuple):
    """The data that a checkpoint needs from the stage in progress."""

    model: Model  # the best model so far
    state: State  # the state needed to resume the stage


class FitInterruptedError(Exception):
    """An interruption by a signal or --max-seconds, raised on every rank after the state is saved."""

    def __init__(self, result: FitResult) -> None:
        self.result = result


class CheckpointSaveError(OSError):
    """A failure to write the checkpoint of an interrupted run, raised on every rank."""


class Run:
    """A resumable fit, which keeps finished work in `results` by name, or as a sequence of stages.

    Resuming executes the same code again. It skips the work that `results` holds, finished stages return at once, and
    the interrupted work calls `take_saved_state`. Names and stages must therefore not depend on the rank count.
    """

    def __init__(
        self,
        comm: Communicator,
        options: Options,
        default_checkpoint_path: str | None = None,
        get_signal: Callable[[], int] = lambda: 0,
    ) -> None:
        """Create a run that saves to `options.checkpoint`, or else, if interrupted, to `default_checkpoint_path`.

        `get_signal` returns the number of the signal received, or 0.
        """
        self.comm = comm
        self.options = options
        self.history: list[dict[str, Any]] = []
        self.results: Arrays = {}  # identical on every rank
        self.resumed_state: State = {}  # of the current stage
        self.solvers: list[str] = []  # the planned solver, then its fallbacks
        self.split = ""
        path = options.checkpoint or default_checkpoint_path
        self.checkpoint = Checkpoint(comm, path, options) if path else None
        self._get_signal = get_signal
        self._stages: list[Arrays] = []
        self._next_stage_index = 0
        self._saved_state: Arrays | None = None
        self._resumed_costs = {"seconds": 0.0, "collectives": 0}
        self.progress = ProgressReporter(options)
        self._short_iteration_count = 0  # consecutive polled iterations that were short on all ranks
        self._next_save_time = CLOCK.get_elapsed_seconds() + _FIRST_SAVE_SECONDS

    def start_fit(self, shard: Shard, validation: Shard | None) -> None:
        """Resume from a matching checkpoint and start cost tracking. Call it before X is released. Collective."""
        self._row_count = shard.row_count
        self._local_row_range = (shard.first_row, shard.first_row + shard.local_row_count)
        user_options = self.options
        if self.checkpoint:
            with CLOCK.time_phase("read"):
                data_sets = filter(None, (shard, validation))
                self.checkpoint.find_matching_record(
                    [fingerprint.compute_data_checksums(self.comm, data_set) for data_set in data_sets]
                )
                if self.checkpoint.record:
                    self._resume_from_checkpoint(self.checkpoint)
        self.costs = CostTracker(self.comm, user_options, shard)

    def set_state_partition(self, item_count: int, start: int, stop: int) -> None:
        """Index `DistributedState` by `item_count` items instead of rows; this rank holds `start:stop`."""
        self._row_count = item_count
        self._local_row_range = (start, stop)

    def _resume_from_checkpoint(self, checkpoint: Checkpoint) -> None:
        *self._stages, self._saved_state = checkpoint.read_arrays()
        self.options = replace(self.options, **checkpoint.record["choices"])
        if checkpoint.record.get("has_results"):
            self.results = self._stages.pop()
        self.history = checkpoint.record["history"]
        self._resumed_costs = {name: self.history[-1][name] for name in self._resumed_costs}
        log.info(f"continuing from {checkpoint.path}, after {len(self.history)} iterations")

    def discard_stages_before(self, checkpoint_format: int) -> None:
        """Start from iteration 0 if the run resumed from a checkpoint whose format is below `checkpoint_format`."""
        if not (self.checkpoint and self.checkpoint.record) or self.checkpoint.record["format"] >= checkpoint_format:
            return
        log.info(
            "starting from iteration 0: an earlier release computed this job's held-out scores or resamples incorrectly"
        )
        self._stages = []
        self.results = {}
        self._saved_state = None
        self.history = []

    def upgrade_stages(self, loss_count: int) -> None:
        """Move the solves of a linear model from the stages of an earlier release's checkpoint to `results`."""
        if self.checkpoint and self._saved_state is not None and "has_results" not in self.checkpoint.record:
            from mpilin.fit.checkpointing.positional_stages import convert_stages

            self._stages, self.results, self._saved_state = convert_stages(
                self._stages, self._saved_state, self.checkpoint.record, self.options, loss_count
            )

    def take_saved_state(self) -> State:
        """Return this rank's state of the interrupted work, or nothing after the first call. Collective.

        It needs the plan, which determines the local rows.
        """
        state, self._saved_state = self._saved_state, None
        if self.checkpoint is None or state is None:
            return {}
        row_range = self._local_row_range if self.split == "rows" else (0, self._row_count)
        return state | self.checkpoint.read_row_state(*row_range)

    def record_fallback(self, solver: str) -> None:
        """Record a fallback to `solver`, and log it the first time."""
        self._short_iteration_count = 0
        if solver not in self.solvers:
            log.info(f"{self.solvers[-1]} falls back to {solver}")
            self.solvers.append(solver)

    def build_result(self, model: Model, status: str, reason: str, details: dict[str, Any]) -> FitResult:
        """Return a `FitResult` for `model` with this run's solvers and split."""
        return FitResult(model, self.solvers[0], self.split, status, reason, details | {"solvers": self.solvers})

    def run_stage(self, compute_stage: Callable[[], Arrays]) -> Arrays:
        """Return the result of `compute_stage`, or the stored result if the checkpoint has this stage.

        The result must be identical on every rank and must not be modified later. Stages do not nest.
        """
        if self._next_stage_index == len(self._stages):
            self.resumed_state = self.take_saved_state()
            self._stages.append(compute_stage())
            self.resumed_state = {}
        self._next_stage_index += 1
        return self._stages[self._next_stage_index - 1]

    def run_iterations(
        self,
        steps: Generator[dict[str, Any] | list[dict[str, Any]], None, T],
        history_fields: dict[str, Any],
        take_snapshot: Callable[[], Snapshot],
    ) -> T:
        """Exhaust `steps`, recording the history and polling for signals, and return its value. Collective.

        `steps` yields a history row, or a list of them, at each point where `take_snapshot` can capture a consistent
        state. The entries of `history_fields` are added to each row.
        """
        self._short_iteration_count = skipped_poll_count = 0
        while True:
            start_time = WORK_CLOCK.get_seconds()
            try:
                rows = next(steps)
            except StopIteration as stop:
                return stop.value
            for row in rows if isinstance(rows, list) else [rows]:
                history_row = self._record_iteration(history_fields | row)
            # After n consecutive iterations under 1 ms, skip the signal allreduce for min(n - 1, 15) iterations.
            if skipped_poll_count < min(self._short_iteration_count - 1, _MAX_SKIPPED_POLLS):
                skipped_poll_count += 1
                continue
            was_short = self._poll_signals(history_row, take_snapshot, WORK_CLOCK.get_seconds() - start_time)
            skipped_poll_count = 0
            self._short_iteration_count = self._short_iteration_count + 1 if was_short and self.comm.size > 1 else 0

    def _record_iteration(self, history_row: dict[str, Any]) -> dict[str, Any]:
        history_row = {"iteration": len(self.history) + 1, **history_row}
        current_costs = {"seconds": CLOCK.get_phase_seconds("solve"), "collectives": self.comm.collective_count}
        self.history.append(
            history_row | {name: self._resumed_costs[name] + amount for name, amount in current_costs.items()}
        )
        self.progress.report_iteration(history_row, CLOCK.get_elapsed_seconds())
        return history_row

    def _poll_signals(self, history_row: dict[str, Any], take_snapshot: Callable[[], Snapshot], seconds: float) -> bool:
        """Stop or save a checkpoint if due; return whether the iteration's `seconds` were short on all ranks.

        Collective, as is `take_snapshot`, which is called only if the state must be saved.
        """
        now = CLOCK.get_elapsed_seconds()
        max_seconds = self.options.max_seconds
        is_save_due = bool(self.options.checkpoint) and now >= self._next_save_time
        local_flags = [
            self._get_signal(),
            max_seconds is not None and now >= max_seconds,
            is_save_due,
            int(seconds > _SHORT_ITERATION_SECONDS),
        ]
        signal_number, is_timed_out, is_save_due, is_long = self.comm.allreduce_max_inplace(np.array(local_flags))
        if signal_number or is_timed_out:
            reason = signal.Signals(signal_number).name if signal_number else f"--max-seconds {max_seconds:g}"
            result, error_message = self._save_checkpoint(history_row, take_snapshot, reason)
            raise (
                CheckpointSaveError(f"stopped by {reason}, but {error_message}")
                if error_message
                else FitInterruptedError(result)
            )
        if is_save_due:
            if error_message := self._save_checkpoint(history_row, take_snapshot)[1]:
                log.warning(f"{error_message}; the fit continues, and the previous checkpoint is unchanged")
            save_end_time = CLOCK.get_elapsed_seconds()
            self._next_save_time = save_end_time + max(
                _SAVE_INTERVAL_FACTOR * (save_end_time - now), min(save_end_time / 20, _MAX_BASE_SAVE_INTERVAL_SECONDS)
            )
        return not is_long

    def _save_checkpoint(
        self, history_row: dict[str, Any], take_snapshot: Callable[[], Snapshot], reason: str = ""
    ) -> tuple[FitResult, str | None]:
        """Save the state, and return the partial result and the write error's message or None. Collective."""
        model, state = take_snapshot()
        details: dict[str, Any] = {
            name: history_row[name] for name in ("objective", "gap", "nonzeros", "leaves") if name in history_row
        }
        result = self.build_result(model, "interrupted", reason, details)
        self.costs.attach_summary(result, self.history)
        if self.checkpoint is None:
            return result, None
        record: dict[str, Any] = {"choices": fingerprint.extract_auto_choices(self.options), "solver": result.solver}
        record |= {"has_results": bool(self.results)}
        stages = [*self._stages, self.results] if self.results else self._stages
        return result, self.checkpoint.save_state(model, record, stages, state, self._row_count)

    def remove_checkpoint(self) -> None:
        """Delete the checkpoint after the final model is saved, so that the next run does not resume. Collective."""
        if self.checkpoint:
            self.checkpoint.remove_file()
