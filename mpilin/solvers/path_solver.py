"""The entries of a set of models, and the interface of methods that advance several along their penalties."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from typing import ClassVar, NamedTuple

import numpy as np

from mpilin.parallel.memory import retain_heap
from mpilin.problem.coefficients import PathStep
from mpilin.problem.objective import Objective
from mpilin.problem.penalty import Penalty
from mpilin.problem.problem import Problem
from mpilin.solvers.method import ProblemSpec

Strengths = dict[int, tuple[float, float]]  # (l1, l2) by the index of a model


class ModelEntry(NamedTuple):
    """One model of a set: the labels and row weights that a fold, target, class or resample gives it."""

    values: np.ndarray  # as in Labels.values
    weight: np.ndarray
    loss_index: int = 0  # index of the problem's loss, in a one-vs-rest fit
    trivial_intercept: float | None = None  # set if the model has only an intercept
    row_counts: np.ndarray | None = None  # each row's count in the fold or resample, to recompute imputed values
    initial_step: PathStep | None = None
    row_folds: np.ndarray | None = None  # each row's fold, if the entries differ only in the fold that they omit
    fold_index: int | None = None


def build_objectives(problem: Problem, entries: Sequence[ModelEntry]) -> list[Objective]:
    """Return the objective of each of `entries`, with l1 = l2 = 0. Collective."""
    penalties: dict[int, Penalty] = {}
    objectives = []
    for entry in entries:
        key = id(entry.weight) if problem.options.standardize else 0
        if key not in penalties:
            penalties[key] = problem.build_penalty(entry.weight)
        entry_problem = replace(problem, labels=replace(problem.labels, values=entry.values))
        objectives += entry_problem.build_objectives(entry.weight, penalties[key], entry.loss_index)
    return objectives


class PathResult(NamedTuple):
    """A model's last iterate at one penalty. It has converged if `gap` is at most the tolerance."""

    step: PathStep
    value: float
    divisor: float  # absolute gap = gap * divisor
    gap: float
    margins: np.ndarray | None = None  # on this rank's rows; None if the gap was not computed from X itself
    held_out_scores: dict[str, float] | None = None  # on the entry's fold, if they come at no cost
    has_iterated: bool = True  # False if the starting point was already optimal


class PathSolver(ABC):
    """Base class of methods that solve a batch of models on one X at successive penalties, with warm starts.

    The caller continues a model that does not converge with a `Solver`. The class attributes and class methods describe
    the method to the planner. The constructor and `solve` are collective.

    Parameters
    ----------
    problem : Problem
        The data. Unless the method is a homotopy, it is split by rows, with every column in its input order.
    entries : sequence of ModelEntry
        The models.
    spec : ProblemSpec
        The options and resources.
    tol : float
        Target relative duality gap.

    Attributes
    ----------
    max_batch_size : int
        The largest number of models.
    has_fixed_cost : bool
        Whether one model takes as long as `max_batch_size`, so that a smaller batch would save only memory.
    is_serial : bool
        Whether the method runs on one thread, whose rank must store every row.
    is_column_major : bool
        The storage order that the method reads.
    can_recover : bool
        Whether a model that did not converge at one penalty is worth trying at the next.
    """

    max_batch_size: ClassVar[int]
    has_fixed_cost: ClassVar[bool] = False
    is_serial: ClassVar[bool] = False
    is_column_major: ClassVar[bool] = False
    can_recover: ClassVar[bool] = False

    def __init__(self, problem: Problem, entries: Sequence[ModelEntry], spec: ProblemSpec, tol: float) -> None:
        retain_heap()  # each pass allocates and frees several row vectors per model
        self.problem = problem
        self.entries = entries
        self.spec = spec
        self.tol = tol

    @classmethod
    def supports_problem(cls, spec: ProblemSpec) -> bool:
        """Return whether the planner may compare the method's cost on `spec`, which has a smooth loss and a penalty."""
        return False

    @classmethod
    def estimate_seconds(cls, spec: ProblemSpec) -> float:
        """Estimate the time of one model of a full batch at one penalty, on one core."""
        return math.inf

    @classmethod
    def estimate_model_bytes(cls, spec: ProblemSpec) -> float:
        """Return the peak bytes that each model takes besides its row and feature vectors."""
        return 0

    @abstractmethod
    def solve(self, strengths: Strengths) -> dict[int, PathResult]:
        """Solve each model that `strengths` names. The result may omit those on which the method has failed."""
