"""The recorded steps of a homotopy, on the original scale of X."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Self

import numpy as np

from mpilin.fit.linear.solution import ConvergenceStatus
from mpilin.fit.run import Arrays
from mpilin.linalg.reshape import compute_starts
from mpilin.parallel.communicator import Communicator
from mpilin.problem.coefficients import PathStep
from mpilin.solvers.solver import State


def _interpolate_steps(first: PathStep, second: PathStep, fraction: float) -> PathStep:
    """Return `(1 - fraction) * first + fraction * second`."""
    indices, inverse_indices = np.unique(np.concatenate([first.indices, second.indices]), return_inverse=True)
    values = np.bincount(
        inverse_indices, np.concatenate([(1 - fraction) * first.values, fraction * second.values]), len(indices)
    )
    return PathStep(indices, values, (1 - fraction) * first.intercept + fraction * second.intercept)


@dataclass
class Knots:
    """The penalties and coefficients along a path.

    A path to k features has about k^2 / 2 coefficients. If that is too large to replicate, as it is unless the active
    system is `local`, only rank 0 stores it.
    """

    comm: Communicator
    l1: list[float] = field(default_factory=list)
    # every step, or only the last on ranks that do not store the path
    steps: list[PathStep] = field(default_factory=list)
    unconverged_indices: list[int] = field(default_factory=list)
    convergence: ConvergenceStatus = field(default=ConvergenceStatus("converged"))
    system_name: str = ""

    @property
    def _is_root_only(self) -> bool:
        return self.system_name not in ("", "local")

    def append(self, l1: float, step: PathStep) -> None:
        """Record `step` at penalty `l1`; ranks that do not store the path discard the previous step."""
        if self._is_root_only and self.comm.rank:
            self.steps.clear()
        self.l1.append(l1)
        self.steps.append(step)

    def replace_step(self, step_index: int, step: PathStep) -> None:
        """Replace the step at `step_index` on the ranks that store the whole path."""
        if len(self.steps) == len(self.l1):
            self.steps[step_index] = step

    def to_arrays(self) -> Arrays:
        """Return the path as flat arrays, for a checkpoint."""
        indices, values, intercepts, _ = zip(*self.steps, strict=True)
        return {
            "path_l1": np.array(self.l1),
            "path_starts": compute_starts(np.array([len(step_indices) for step_indices in indices])),
            "path_indices": np.concatenate(indices),
            "path_values": np.concatenate(values),
            "path_intercepts": np.array(intercepts),
            "path_ending": np.array([*self.convergence, self.system_name]),
            "path_unproved": np.array(self.unconverged_indices, np.int64),
        }

    @classmethod
    def from_arrays(cls, comm: Communicator, arrays: State) -> Self:
        """Rebuild the path from the `arrays` that `to_arrays` returned."""
        indices, values = (
            np.split(arrays[name], arrays["path_starts"][1:-1]) for name in ("path_indices", "path_values")
        )
        steps = [PathStep(*step) for step in zip(indices, values, arrays["path_intercepts"], strict=True)]
        status, reason, system_name = arrays["path_ending"].tolist()
        unconverged_indices = arrays.get("path_unproved", np.zeros(0)).tolist()
        return cls(
            comm, arrays["path_l1"].tolist(), steps, unconverged_indices, ConvergenceStatus(status, reason), system_name
        )

    def fetch_step(self, step_index: int) -> PathStep:
        """Return the step at `step_index`, broadcast from rank 0 if necessary. Collective."""
        if self._is_root_only or self.comm.is_heterogeneous:
            return self.comm.broadcast_object(None if self.comm.rank else self.steps[step_index])
        return self.steps[step_index]

    def interpolate_path(self, penalties: np.ndarray) -> Iterator[PathStep]:
        """Yield the step at each of `penalties`, linear between knots and clamped at the path's ends. Collective."""
        l1 = np.array(self.l1)
        for penalty in np.clip(penalties, l1[-1], l1[0]):
            next_index = int(np.searchsorted(-l1, -penalty))
            if l1[next_index] == penalty:
                yield self.fetch_step(next_index)
            else:
                yield _interpolate_steps(
                    self.fetch_step(next_index),
                    self.fetch_step(next_index - 1),
                    (penalty - l1[next_index]) / (l1[next_index - 1] - l1[next_index]),
                )
