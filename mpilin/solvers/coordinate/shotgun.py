"""Shotgun (Bradley et al. 2011): simultaneous coordinate updates from the same margins, without a line search.

Each step alone would decrease the objective, but on correlated columns their sum overshoots. If a sweep achieves much
less than the predicted decrease, the bundle size is halved. A sweep that increases the objective is also discarded.
"""

from collections import Counter

import numpy as np

from mpilin.options.training import Options
from mpilin.solvers.coordinate.bundle_cd import choose_bundle_size, sweep_in_bundles
from mpilin.solvers.coordinate.sweeper import CoordinateSolver
from mpilin.solvers.coordinate.update import RowState
from mpilin.solvers.coordinate.working_set import CoordinateGroup

_MIN_DECREASE_RATIO = 0.2  # actual over predicted decrease; a single safe step achieves at least 3 - e


class Shotgun(CoordinateSolver):
    """The `shotgun` solver: bundles of coordinate steps, with an adaptive bundle size."""

    specific_options = ("bundle_size",)

    def __init__(self, options: Options, tol: float | None) -> None:
        super().__init__(options, tol)
        self._max_bundle_size = np.iinfo(np.int64).max
        self._used_bundle_sizes: set[int] = set()  # on this rank, since the last reduction

    def sweep_group(self, group: CoordinateGroup, order: np.ndarray, rows: RowState) -> Counter[str]:
        """Sweep `group` in bundles without a line search, and return the counters of `sweep_in_bundles`."""
        bundle_size = min(
            self.options.bundle_size or choose_bundle_size(group.lengths), len(order), self._max_bundle_size
        )
        self._used_bundle_sizes.add(bundle_size)
        return sweep_in_bundles(group, order, rows, bundle_size, use_line_search=False)

    def _allreduce_bundle_size(self) -> int:
        return int(self.objective.matrix.vector_comm.allreduce_max(max(self._used_bundle_sizes, default=1)))

    def reduce_parallelism(self, decrease: float, counts: Counter[str]) -> bool:
        """Halve the bundle size if `decrease` is far below the prediction; return whether it shrank. Collective."""
        if decrease >= _MIN_DECREASE_RATIO * self.objective.matrix.vector_comm.allreduce_sum(
            counts["predicted_decrease"]
        ):
            return False
        bundle_size = self._allreduce_bundle_size()
        self._max_bundle_size = max(bundle_size // 2, 1)
        self._used_bundle_sizes.clear()
        return bundle_size > 1

    def collect_diagnostics(self) -> dict[str, float]:
        """Return "parallel", the largest bundle size on any rank since the last reduction. Collective."""
        return {"parallel": self._allreduce_bundle_size()}
