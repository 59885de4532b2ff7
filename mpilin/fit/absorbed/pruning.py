"""Removal of the rows that their own fixed effects fit perfectly, which carry no information on other parameters.

These are the singletons and, for count models, the levels with only zeros. As in fixest, removal is iterated, because
removing one row can create another singleton.
"""

from typing import NamedTuple

import numpy as np

from mpilin.linalg.levels import Levels


class RowRemoval(NamedTuple):
    """The local rows that one pass over a factor removed."""

    factor_index: int  # the factor whose levels fit these rows
    rows: np.ndarray


def prune_perfect_fit_rows(
    factors: list[Levels], y: np.ndarray, observation_counts: np.ndarray, is_count_model: bool
) -> tuple[np.ndarray, list[RowRemoval]]:
    """Return the mask of retained rows, and the removals in order. Collective."""
    # A row of frequency 2 is two observations, so it is not a singleton.
    row_counts = [1.0 + (observation_counts > 1), *([y > 0] if is_count_model else [])]
    level_totals = [np.array([levels.sum_by_level(counts) for counts in row_counts]) for levels in factors]
    is_retained = np.ones(len(y), bool)
    removals = list[RowRemoval]()
    unchanged_factor_count = 0
    factor_index = 0
    while unchanged_factor_count < len(factors):
        level_sizes = level_totals[factor_index][0]
        nonzero_counts = level_totals[factor_index][-1]
        is_perfect_fit = (level_sizes == 1) | ((level_sizes > 0) & (nonzero_counts == 0))
        unchanged_factor_count += 1
        if factors[factor_index].comm.allreduce_max(is_perfect_fit.any()):
            rows = np.flatnonzero(factors[factor_index].scatter_to_rows(is_perfect_fit) & is_retained)
            is_retained[rows] = False
            unchanged_factor_count = 1
            removals.append(RowRemoval(factor_index, rows))
            for levels, totals in zip(factors, level_totals, strict=True):
                totals -= [levels.sum_by_level(counts[rows], rows) for counts in row_counts]
        factor_index = (factor_index + 1) % len(factors)
    return is_retained, removals
