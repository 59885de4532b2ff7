"""Survival probabilities of a Cox model at given times."""

from collections.abc import Sequence

import numpy as np

from mpilin.data.labels import encode_labels
from mpilin.data.shard import Shard
from mpilin.model.baseline import BaselineHazard

_TIME_TOLERANCE = float(np.finfo(np.float32).eps)  # relative; an event at 0.7 plus rounding error has occurred by 0.7


def compute_survival_columns(
    baseline: BaselineHazard, shard: Shard, margins: np.ndarray, times: Sequence[float]
) -> dict[str, np.ndarray]:
    """Return a column `survival_T` of each row's survival probability, for each time T in `times`.

    The probability is NaN for a stratum that had no event in training, and constant after a stratum's last event.
    """
    step_strata = np.zeros(len(baseline.time), np.int64)
    row_strata = np.zeros(len(margins), np.int64)
    stratum_count = 1
    if baseline.stratum is not None:
        assert shard.strata is not None
        levels, step_strata = np.unique(baseline.stratum, return_inverse=True)
        row_strata = encode_labels(shard.strata, levels)
        stratum_count = len(levels)
    columns = {}
    for time in times:
        log_hazard = np.append(np.full(stratum_count, -np.inf), np.nan)
        has_occurred = baseline.time <= time * (1 + _TIME_TOLERANCE)
        np.maximum.at(log_hazard, step_strata[has_occurred], baseline.log_cumulative_hazard[has_occurred])
        with np.errstate(over="ignore"):
            columns[f"survival_{time:.15g}"] = np.exp(-np.exp(log_hazard[row_strata] + margins))
    return columns
