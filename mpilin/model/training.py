"""Statistics of the training data, which a model stores for reports and for checking new data."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from mpilin.metrics.breakdown import Breakdown


class ScaleStatistics(NamedTuple):
    """Statistics of the non-zero values in a sample of rows, pooled over all features."""

    values: int  # number of values
    whole: float  # fraction that are integers
    negative: float  # fraction that are negative
    upper_quartile: float  # 75th percentile of the magnitudes, to within 20%
    top_percentile: float  # 99th percentile of the magnitudes, to within 20%
    largest: float


@dataclass(kw_only=True)
class TrainingStatistics:
    """Weighted statistics of the training data. Checkpoints and models of release 0.1 have none."""

    rows: int = 0  # number of rows with positive weight
    class_shares: np.ndarray | None = None
    label_mean: float | None = None
    null_margin: float | None = None  # the constant that, added to the offset, predicts the labels' mean
    # the null model's, on the same rows as the summary's metrics
    null_metrics: dict[str, float] = field(default_factory=dict)
    means: np.ndarray | None = None  # per feature
    deviations: np.ndarray | None = None  # standard deviation per feature
    counts: np.ndarray | None = None  # per feature of a table: for an indicator, the number of rows with its level
    scale: ScaleStatistics | None = None
    row_filter: np.ndarray | None = None  # `RowFilter.bits`
    duplicate_share: float = 0.0  # `RowFilter.duplicate_share`
    breakdown: Breakdown | None = None  # on the validation rows, or else on a sample of the training rows
    warnings: list[str] = field(default_factory=list)
