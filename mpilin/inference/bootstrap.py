"""Poisson bootstrap counts, which depend on the seed and the global row or unit index, but not on the rank count."""

import numpy as np
import scipy

from mpilin.data.labels import Labels
from mpilin.jit.compile import kernel
from mpilin.jit.random import hash_integer

_MAX_INVERTED_MEAN = 50  # above it, the Cornish-Fisher expansion is within 1e-3 of every quantile's probability
_MAX_INVERTED_COUNT = 150
_SEED_BITS = 20  # for the resample's index


@kernel
def _draw_uniforms(keys: np.ndarray, seed: int) -> np.ndarray:
    """Return the number that `generate_uniforms` gives at each index in `keys`."""
    out = np.empty(len(keys))
    for index in range(len(keys)):
        out[index] = (hash_integer(keys[index], seed) >> np.uint64(11)) * 2.0**-53
    return out


def _compute_poisson_quantiles(probabilities: np.ndarray, means: np.ndarray) -> np.ndarray:
    counts = np.zeros(len(means))
    if (is_large := means > _MAX_INVERTED_MEAN).any():
        z = scipy.special.ndtri(probabilities[is_large])
        counts[is_large] = np.maximum(np.rint(means[is_large] + np.sqrt(means[is_large]) * z + (z**2 - 1) / 6), 0)
    rows = np.flatnonzero(~is_large)
    pmf = np.exp(-means[rows])
    remainders = probabilities[rows] - pmf
    for count in range(1, _MAX_INVERTED_COUNT):
        if not len(unresolved_indices := np.flatnonzero(remainders > 0)):
            break
        rows = rows[unresolved_indices]
        pmf = pmf[unresolved_indices] * means[rows] / count
        remainders = remainders[unresolved_indices] - pmf
        counts[rows] = count
    return counts


def draw_row_multipliers(
    labels: Labels, unit_ids: np.ndarray | None, first_row: int, seed: int, resample_index: int
) -> np.ndarray:
    """Return the factor on each row's weight in one resample.

    Each sampling unit is drawn Poisson(1) times, as is each observation of a row in no unit (a negative id).
    """
    row_count = len(labels.weight)
    keys = np.arange(first_row, first_row + row_count) if unit_ids is None else unit_ids
    probabilities = _draw_uniforms(keys, (seed << _SEED_BITS) + resample_index)
    means = labels.count_observations()
    if unit_ids is not None:
        means = np.where(unit_ids < 0, means, 1)
    return _compute_poisson_quantiles(probabilities, means) / np.where(means > 0, means, 1)
