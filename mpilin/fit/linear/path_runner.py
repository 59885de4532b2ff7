"""The folds and classes of one target, as sets of models that the scheduler advances along a path.

The (fold, class) pairs are split into sets, which are divided among the workers. If workers outnumber the sets, the
steps of each set are assigned round-robin too.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from mpilin.fit.linear.model_set import EntryProgress, EntryResult, ModelSet, SolverSetup
from mpilin.fit.linear.path_results import (
    FULL_DATA,
    LATEST_STEP,
    PathResults,
    format_solution_key,
    serialize_scores,
)
from mpilin.fit.linear.solution import concatenate_solutions, serialize_solution
from mpilin.fit.run import Arrays, Run, Snapshot
from mpilin.fit.scheduling.scheduler import Progress, Scheduler
from mpilin.fit.selection.folds import Fold
from mpilin.fit.selection.penalty_grid import PenaltySchedule
from mpilin.fit.selection.scorer import MarginScorer
from mpilin.model.model import Model
from mpilin.problem.coefficients import PathStep, concatenate_steps
from mpilin.solvers.path_solver import ModelEntry
from mpilin.solvers.solver import State

_COMMON_STATE_KEYS = ("w", "free", "iteration", "parameters")  # what any solver can resume from
# A fold's solution with at most this many nonzeros is stored, and its slower metrics computed only if it is selected.
_MAX_STORED_NONZEROS = 4096


@dataclass
class _Task:
    """A set of models, at the steps that equal `step_offset` modulo the runner's stride."""

    members: list[tuple[int, int]]  # the fold and the loss index of each entry
    step_offset: int
    model_set: ModelSet | None = None
    scorers: dict[int, MarginScorer] = field(default_factory=dict)


class PathRunner:
    """The solver of a path's steps for the full data and for `folds`. Every public method is collective."""

    def __init__(
        self,
        run: Run,
        scheduler: Scheduler,
        setup: SolverSetup,
        results: PathResults,
        folds: list[Fold],
        initial_steps: Sequence[PathStep | None],
        retains_state: bool,
        saved_state: State,
    ) -> None:
        """`folds` cover this rank's own rows, and `initial_steps` has the start of each one-vs-rest class."""
        self._run = run
        self._scheduler = scheduler
        self._setup = setup
        self._results = results
        self._initial_steps = initial_steps
        self._retains_state = retains_state
        row_folds = scheduler.groups.allgather_rows(folds[0].row_folds) if folds else None
        self._folds = {fold.fold_index: fold._replace(row_folds=row_folds) for fold in folds}  # type: ignore[arg-type]
        self._row_folds = row_folds
        member_sets = self._partition_members()
        self._step_stride = max(scheduler.worker_count // len(member_sets), 1)
        self._tasks = [_Task(members, offset) for offset in range(self._step_stride) for members in member_sets]
        self._saved_state = saved_state
        self._interrupted: tuple[int, tuple[int, int], EntryProgress] | None = None  # the solve in progress
        self._latest_margins: dict[int, np.ndarray | None] = {}  # of the full data, by loss index

    def _partition_members(self) -> list[list[tuple[int, int]]]:
        """Split the (fold, loss index) pairs into sets. A fold's classes stay together, since scoring needs all."""
        loss_count = len(self._initial_steps)
        members = [(fold, loss_index) for fold in (FULL_DATA, *self._folds) for loss_index in range(loss_count)]
        size = 1 if self._setup.problem.depends_on_rows else self._setup.batch_size
        if self._folds or self._scheduler.worker_count == 1:
            size = loss_count * max(size // loss_count, 1)
        return [members[start : start + size] for start in range(0, len(members), size)]

    def _build_model_set(self, members: list[tuple[int, int]], step: int) -> ModelSet:
        problem = self._setup.problem
        fold_entries = {}
        for fold_index in dict(members):
            entry = ModelEntry(problem.labels.values, problem.labels.weight, row_folds=self._row_folds)
            if fold := self._folds.get(fold_index):
                row_counts = fold.is_training_row if problem.depends_on_rows else None
                weight = fold.compute_train_weight(entry.weight)
                entry = entry._replace(weight=weight, row_counts=row_counts, fold_index=fold_index)
            fold_entries[fold_index] = entry
        # Other workers' results arrive in rounds whose timing varies, and must not affect a run that was not stopped.
        uses_results = self._scheduler.worker_count == 1 or step >= self._step_stride
        entries = []
        for fold_index, loss_index in members:
            initial_step = self._results.find_latest_step(step, fold_index, loss_index) if uses_results else None
            initial_step = initial_step or self._initial_steps[loss_index]
            entries.append(fold_entries[fold_index]._replace(loss_index=loss_index, initial_step=initial_step))
        return ModelSet(self._setup, entries)

    def _take_states(self, step: int, members: list[tuple[int, int]]) -> dict[int, State]:
        """Return the saved state by entry index, if the solve that a checkpoint interrupted is among `members`."""
        state = self._saved_state
        if (
            not state
            or "entry" not in state
            or (entry := state["entry"].tolist())[0] != step
            or tuple(entry[1:]) not in members
        ):
            return {}
        self._saved_state = {}
        if (
            str(state["solver"]) != self._setup.config.solver
            or self._setup.path_solver
            or self._scheduler.worker_count > 1
        ):
            state = {name: state[name] for name in _COMMON_STATE_KEYS if name in state}
        return {members.index(tuple(entry[1:])): state}

    def _score_fold(self, task: _Task, step: int, fold: Fold, entry_index: int, results: list[EntryResult]) -> Arrays:
        """Return the held-out scores of a fold, given the `results` of its classes, and any solutions to store."""
        assert task.model_set is not None
        problem = task.model_set.get_problem(entry_index)
        solution = concatenate_solutions([result.solution for result in results], problem.feature_count)
        arrays: Arrays = {}
        if (scores := results[0].held_out_scores) is None:
            if fold.fold_index not in task.scorers:
                task.scorers[fold.fold_index] = MarginScorer(
                    self._setup.problem, fold.compute_test_weight(self._setup.problem.labels.weight)
                )
            scorer = task.scorers[fold.fold_index]
            margins = [
                problem.compute_margins(result.solution.step.to_coefficients(problem.feature_count))
                if result.margins is None
                else result.margins
                for result in results
            ]
            is_small = len(solution.step.indices) <= _MAX_STORED_NONZEROS
            if step and is_small and scorer.has_cheap_loss and problem.options.score == "loss":
                scores = scorer.compute_loss(margins)
                for loss_index, result in enumerate(results):
                    arrays |= serialize_solution(
                        format_solution_key(step, fold.fold_index, loss_index), result.solution
                    )
            else:
                stacked_margins = margins[0] if len(margins) == 1 else np.column_stack(margins)
                scores = scorer.compute_scores(stacked_margins, solution.step, solution.parameters)
        return arrays | serialize_scores(step, fold.fold_index, scores, solution.convergence)

    def _build_history_row(self, step: int, member: tuple[int, int], row: dict[str, Any]) -> dict[str, Any]:
        options = self._run.options
        fold, loss_index = member
        fields = {"fold": fold} if fold != FULL_DATA else {}
        fields |= {"step": step} if options.has_path and len(self._grid.path_values) > 1 else {}
        fields |= {"class": loss_index} if len(self._initial_steps) > 1 else {}
        if options.solver == "auto" and (options.has_path or options.cv or len(self._initial_steps) > 1):
            row = {name: row[name] for name in ("objective", "gap")}  # the other keys would depend on the data's size
        return fields | row

    def _iterate_step(self, task: _Task, step: int) -> Iterator[Progress]:
        members = task.members
        l1, l2 = map(float, self._grid.get_penalties(step))
        scales = {
            index: self._folds[fold].penalty_scale if fold != FULL_DATA else 1.0
            for index, (fold, _) in enumerate(members)
        }
        strengths = {
            index: (scales[index] * l1, scales[index] * l2)
            for index, member in enumerate(members)
            if not self._results.is_finished(step, *member)
        }
        if not strengths:
            return
        task.model_set = task.model_set or self._build_model_set(members, step)
        is_single_worker = self._scheduler.worker_count == 1
        loss_count = len(self._initial_steps)
        fold_results: dict[int, dict[int, EntryResult]] = {}
        rows = []
        arrays: Arrays = {}
        solver_names: list[str] = []
        for items in task.model_set.iterate(strengths, self._take_states(step, members)):
            for item in items:
                fold, loss_index = member = members[item.entry_index]
                rows += [self._build_history_row(step, member, item.history_row)] if item.history_row else []
                if item.solver_loop:
                    solver_names += item.solver_loop.solver_names[not self._setup.path_solver :]
                self._interrupted = (step, member, item) if is_single_worker and not item.result else None
                if item.result and fold == FULL_DATA:
                    arrays |= serialize_solution(format_solution_key(step, fold, loss_index), item.result.solution)
                    if is_single_worker and not self._run.options.has_held_out:
                        self._latest_margins[loss_index] = item.result.margins
                elif item.result:
                    if is_single_worker:
                        arrays |= serialize_solution(
                            format_solution_key(LATEST_STEP, fold, loss_index), item.result.solution
                        )
                    fold_results.setdefault(fold, {})[loss_index] = item.result
                    if len(fold_results[fold]) == loss_count:
                        results = [result for _, result in sorted(fold_results.pop(fold).items())]
                        arrays |= self._score_fold(task, step, self._folds[fold], item.entry_index, results)
            if is_single_worker:
                yield Progress(rows, arrays, solver_names)
                rows, arrays, solver_names = [], {}, []
        if not is_single_worker:
            yield Progress(rows, arrays, list(dict.fromkeys(solver_names)))

    def _iterate_tasks(self, tasks: Sequence[_Task], steps: range) -> Iterator[Progress]:
        options = self._run.options
        for task in tasks:
            for step in steps:
                if step % self._step_stride == task.step_offset:
                    yield from self._iterate_step(task, step)
            if task.model_set and not (self._retains_state and options.has_held_out and options.has_path):
                task.scorers.clear()
                task.model_set.release_state()

    def _take_snapshot(self, build_model: Callable[[PathStep], Model]) -> Snapshot:
        """Return the latest coefficients for the full data, and the state of any solve in progress."""
        last_step = len(self._grid.path_values) - 1
        output_count = self._setup.spec.output_count
        zero_step = PathStep(np.zeros(0, np.int64), np.zeros(0), np.zeros(output_count))
        steps = [
            self._results.find_latest_step(last_step, FULL_DATA, index) or zero_step
            for index in range(len(self._initial_steps))
        ]
        state: State = {}
        if self._interrupted:
            step, (fold, loss_index), item = self._interrupted
            assert item.solver_loop is not None
            names = {"entry": np.array([step, fold, loss_index]), "solver": np.array(self._setup.config.solver)}
            state = {**item.solver_loop.get_state(), **names}
            if fold == FULL_DATA:
                steps[loss_index] = item.solver_loop.compute_current_step()
        return Snapshot(build_model(concatenate_steps(steps, self._setup.problem.feature_count)), state)

    def solve_steps(self, steps: range, grid: PenaltySchedule, build_model: Callable[[PathStep], Model]) -> None:
        """Add the solutions and held-out scores at `steps` of `grid` to the run's results, unless they are there."""
        self._grid = grid
        queues = [self._iterate_tasks(tasks, steps) for tasks in self._scheduler.assign_tasks(self._tasks)]
        self._scheduler.run_queues(queues, lambda: self._take_snapshot(build_model))

    def stack_latest_margins(self) -> np.ndarray | None:
        """Return the full data's margins at the last step, or None if this rank did not compute them all."""
        margins = [self._latest_margins.get(loss_index) for loss_index in range(len(self._initial_steps))]
        if any(class_margins is None for class_margins in margins):
            return None
        return margins[0] if len(margins) == 1 else np.column_stack(margins)  # type: ignore[arg-type]

    def release_state(self) -> None:
        """Free every solver. No step may follow."""
        self._tasks = []
        self._latest_margins = {}
        self._interrupted = None
