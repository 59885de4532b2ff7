"""The row draws of `--resample`, so that a reference implementation can refit the same resamples."""

import numpy as np

from mpilin.data.labels import Labels
from mpilin.inference.bootstrap import draw_row_multipliers


def draw_counts(frequencies, resample_index, unit_ids=None):
    """Return how many copies of each row a resample holds, under the default seed."""
    labels = Labels(np.zeros(len(frequencies)), np.asarray(frequencies, float), None)
    return np.rint(draw_row_multipliers(labels, unit_ids, 0, 0, resample_index) * frequencies).astype(int)
