"""A set of linear models on one X, which advance together along their penalties.

Folds, targets, classes and resamples only generate the entries, and a single fit is a set of one. A `PathSolver` takes
them in batches, if the plan has one. A `SolverLoop` takes each model that it leaves unsolved.
"""

import math
from collections.abc import Generator, Iterator, Sequence
from dataclasses import replace
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np

from mpilin import registry
from mpilin.fit.linear.dispersion import choose_solver_loop_class
from mpilin.fit.linear.solution import CONVERGED, Solution
from mpilin.fit.linear.solver_loop import SolverConfig, SolverLoop
from mpilin.problem.coefficients import PathStep
from mpilin.problem.objective import Objective
from mpilin.problem.problem import Problem
from mpilin.solvers.method import ProblemSpec
from mpilin.solvers.path_solver import ModelEntry, PathSolver, Strengths, build_objectives
from mpilin.solvers.solver import DEFAULT_TOL, State

_MIN_MEAN = 1e-10  # replaces the mean of all-zero counts, whose logarithm is infinite


class SolverSetup(NamedTuple):
    """The data and the solvers with which a group of ranks fits its models."""

    problem: Problem
    spec: ProblemSpec
    config: SolverConfig
    path_solver: str | None = None  # a key of registry.PATH_SOLVERS
    batch_size: int = 1
    loop_class: type[SolverLoop] | None = None  # by default, the one that the loss needs

    @property
    def solver_name(self) -> str:
        """The name of the path solver or, if there is none, of the single-model solver."""
        return self.path_solver or self.config.solver

    @property
    def tol(self) -> float:
        """The tolerance on the relative duality gap."""
        return self.config.tol or DEFAULT_TOL


class EntryResult(NamedTuple):
    """The solution of one entry."""

    solution: Solution
    margins: np.ndarray | None  # on this rank's rows; None if the gap was not computed from X itself
    held_out_scores: dict[str, float] | None = None


class EntryProgress(NamedTuple):
    """An iteration of one entry, its result, or both."""

    entry_index: int
    history_row: dict[str, Any] | None
    result: EntryResult | None = None
    solver_loop: SolverLoop | None = None  # which can save its state until the set continues


def find_trivial_intercept(problem: Problem, values: np.ndarray, weight: np.ndarray) -> float | None:
    """Return the intercept of a model that needs no coefficients, or None for any other model. Collective.

    That is the case if no row has positive `weight`, or if the labels `values` are constant and leave the features
    nothing to explain.
    """
    weighted_labels = values[weight > 0].astype(np.float64)
    family = problem.family
    comm = problem.matrix.row_comm
    max_label, negated_min_label = comm.allreduce_max_inplace(
        np.array([weighted_labels.max(initial=-np.inf), -weighted_labels.min(initial=np.inf)])
    )
    if max_label > -negated_min_label:
        return None
    if max_label == -np.inf or (family.is_classifier and problem.options.intercept == "none"):
        return 0.0
    if family.is_classifier:  # log odds with a pseudocount of 0.5 for each class
        return (2 * max_label - 1) * (
            math.log(2 * comm.allreduce_sum(len(weighted_labels)) + 1) if family.has_asymptote else 1.0
        )
    if not problem.has_free_intercept:
        return None
    if family.link == "log" and max_label == 0:
        return math.log(_MIN_MEAN)
    if problem.offset is not None:
        return None
    return math.log(max_label) if family.link == "log" else float(max_label)


class ModelSet:
    """Models that are solved at successive penalties, each from its previous solution. Every method is collective."""

    def __init__(self, setup: SolverSetup, entries: Sequence[ModelEntry]) -> None:
        self.setup = setup
        self.entries = list(entries)
        self._fallback_indices: set[int] = set()  # entries that the path solver has failed on
        self.release_state()

    def release_state(self) -> None:
        """Free the solvers and any imputed copies of X. Only the latest coefficients remain, as warm starts."""
        self._problems: dict[int, Problem] = {}
        self._objectives: dict[int, Objective] = {}
        self._path_solvers: dict[int, PathSolver] = {}
        self._solver_loops: dict[int, SolverLoop] = {}

    @property
    def fallback_count(self) -> int:
        """The number of entries that have fallen back from the path solver to their own `SolverLoop`."""
        return len(self._fallback_indices)

    def get_problem(self, entry_index: int) -> Problem:
        """Return the problem of an entry, whose imputed values and absorbed levels come from its own rows."""
        row_counts = self.entries[entry_index].row_counts
        if id(row_counts) not in self._problems:
            self._problems[id(row_counts)] = self.setup.problem.select_rows(row_counts)
        return self._problems[id(row_counts)]

    def _get_aligned_entry(self, entry_index: int) -> ModelEntry:
        """Return an entry with its labels and weights in the row order of its problem."""
        entry = self.entries[entry_index]
        problem = self.get_problem(entry_index)
        if problem.is_reordered:
            return entry._replace(values=problem.labels.values, weight=problem.labels.weight)
        return entry

    def _iterate_runs(self) -> Iterator[list[int]]:
        """Yield the indices of consecutive entries that share X."""
        indices = range(len(self.entries))
        return (list(run) for _, run in groupby(indices, lambda index: id(self.entries[index].row_counts)))

    def get_objective(self, entry_index: int) -> Objective:
        """Return the objective of an entry. The entries that share X are built together, to share penalty scales."""
        if entry_index not in self._objectives:
            run = next(run for run in self._iterate_runs() if entry_index in run)
            if self.setup.path_solver and self.setup.problem.options.standardize:  # few of them will fall back
                run = [index for index in run if self.entries[index].weight is self.entries[entry_index].weight]
            objectives = build_objectives(self.get_problem(entry_index), list(map(self._get_aligned_entry, run)))
            self._objectives.update(zip(run, objectives, strict=True))
        return self._objectives[entry_index]

    def _record_step(self, entry_index: int, step: PathStep) -> None:
        self.entries[entry_index] = self.entries[entry_index]._replace(initial_step=step)

    def _solve_batches(self, strengths: Strengths) -> Iterator[EntryProgress]:
        """Yield the result of each entry on which the path solver converges."""
        setup = self.setup
        solver_class = registry.get_path_solver_class(setup.solver_name)
        for run in self._iterate_runs():
            indices = [index for index in run if self.entries[index].trivial_intercept is None]
            for batch in (
                indices[start : start + setup.batch_size] for start in range(0, len(indices), setup.batch_size)
            ):
                batch_strengths = {
                    position: strengths[index]
                    for position, index in enumerate(batch)
                    if index in strengths and (solver_class.can_recover or index not in self._fallback_indices)
                }
                if not batch_strengths:
                    continue
                if batch[0] not in self._path_solvers:
                    entries = [self.entries[index] for index in batch]
                    self._path_solvers[batch[0]] = solver_class(
                        self.get_problem(batch[0]), entries, setup.spec, setup.tol
                    )
                results = self._path_solvers[batch[0]].solve(batch_strengths)
                for position in batch_strengths:
                    if result := results.get(position):
                        self._record_step(batch[position], result.step)
                        self._solver_loops.pop(batch[position], None)
                    if result and result.gap <= setup.tol:
                        solution = Solution(result.step, result.value, result.divisor, result.gap, CONVERGED)
                        history_row = {"objective": result.value, "gap": result.gap} if result.has_iterated else None
                        yield EntryProgress(
                            batch[position], history_row, EntryResult(solution, result.margins, result.held_out_scores)
                        )
                    else:
                        self._fallback_indices.add(batch[position])

    def _solve_trivial(self, entry_index: int) -> EntryResult:
        entry = self.entries[entry_index]
        problem = replace(self.setup.problem, labels=replace(self.setup.problem.labels, values=entry.values))
        margins = np.full(len(entry.weight), entry.trivial_intercept) + (
            0 if problem.offset is None else problem.offset
        )
        (loss,) = problem.build_losses(entry.weight, entry.loss_index)
        value = problem.matrix.row_comm.allreduce_sum(loss.compute_derivatives(margins, loss.initial_auxiliary).value)
        step = PathStep(np.zeros(0, np.int64), np.zeros(0), np.array([entry.trivial_intercept]))
        return EntryResult(Solution(step, value, value, 0.0, CONVERGED), margins)

    def _iterate_entry(self, entry_index: int, l1: float, l2: float, state: State) -> Iterator[EntryProgress]:
        entry = self._get_aligned_entry(entry_index)
        problem = self.get_problem(entry_index)
        if entry_index not in self._solver_loops:
            problem = replace(problem, labels=replace(problem.labels, values=entry.values))
            self._solver_loops[entry_index] = (self.setup.loop_class or choose_solver_loop_class(problem))(
                problem, self.get_objective(entry_index), self.setup.config, entry.initial_step
            )
        solver_loop = self._solver_loops[entry_index]
        iterations = solver_loop.iterate(l1, l2, state)
        try:
            while True:
                yield EntryProgress(entry_index, next(iterations), None, solver_loop)
        except StopIteration as stop:
            solution = stop.value
        self._record_step(entry_index, solution.step)
        margins = None if problem.is_reordered else solver_loop.evaluate_stored_point().margins
        yield EntryProgress(entry_index, None, EntryResult(solution, margins), solver_loop)

    def iterate(
        self, strengths: Strengths, states: dict[int, State] | None = None
    ) -> Generator[list[EntryProgress], None, None]:
        """Solve each entry that `strengths` names, and yield the progress at each point where a fit may be stopped.

        `states` has the result of `SolverLoop.get_state` for an entry that was interrupted.
        """
        states = states or {}
        batched_strengths = {index: pair for index, pair in strengths.items() if index not in states}
        items = list(self._solve_batches(batched_strengths)) if self.setup.path_solver else []
        trivial_indices = [index for index in strengths if self.entries[index].trivial_intercept is not None]
        items += [EntryProgress(index, None, self._solve_trivial(index)) for index in trivial_indices]
        if items:
            yield items
        for index in sorted(strengths.keys() - {item.entry_index for item in items}):
            yield from ([progress] for progress in self._iterate_entry(index, *strengths[index], states.get(index, {})))

    def solve(self, strengths: Strengths) -> dict[int, EntryResult]:
        """Return the results of `iterate` by entry index, without stopping.

        Entries with imputed values are solved one at a time, so that there is at most one more copy of X.
        """
        if self.setup.problem.reimputed_bytes and len(strengths) > 1:
            return {index: self.solve({index: pair})[index] for index, pair in strengths.items()}
        results = {item.entry_index: item.result for items in self.iterate(strengths) for item in items if item.result}
        if self.setup.problem.reimputed_bytes:
            self.release_state()
        return results
