"""The rule by which every sparse solver chooses the features to work on."""

from typing import NamedTuple

import numpy as np


class WorkingSetRule(NamedTuple):
    """A rule that selects the active features, and the inactive ones that are closest to becoming active.

    Solvers differ in how much a spare feature costs, compared with selecting again, and so in these parameters.
    """

    threshold: float  # fraction of l1 that a screening score must exceed
    base_size: int
    growth: float  # the size is at most base_size + growth * active count

    def select_indices(self, scores: np.ndarray, l1: float) -> np.ndarray:
        """Return ascending indices into `scores`, the result of `Penalty.compute_screening_scores`.

        Equal scores, such as those of a group's features, are selected together. Without l1 there is no size limit.
        """
        indices = np.flatnonzero(scores > self.threshold * l1)
        scores = scores[indices]
        max_size = self.base_size + int(self.growth * np.count_nonzero(scores == np.inf))
        if l1 and len(indices) > max_size:
            return indices[scores >= np.partition(scores, -max_size)[-max_size]]
        return indices
