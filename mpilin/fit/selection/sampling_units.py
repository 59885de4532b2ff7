"""Sampling units: the sets of rows that folds and resamples never split.

Two rows are in one unit if a chain of shared groups, clusters or small strata links them.
"""

import numpy as np

from mpilin.data.labels import Labels
from mpilin.data.shard import Shard
from mpilin.errors import InputError
from mpilin.linalg.components import find_component_roots
from mpilin.linalg.levels import Levels, factorize_values
from mpilin.logger import log
from mpilin.options.training import Options
from mpilin.parallel.communicator import Communicator

# A Cox model compares rows within a stratum, so a stratum is split only if each fold gets several of its rows.
_MIN_DIVIDED_ROWS = 10
_MIN_ROWS_PER_FOLD = 5
_MIN_ASSUMED_FOLDS = 10  # lower bound on the fold count in that threshold
_MAX_UNDIVIDED_SHARE = 0.05  # fraction of the rows; larger unsplit strata would leave few units, of unequal sizes


def _encode_in_text_order(comm: Communicator, values: np.ndarray) -> np.ndarray:
    """Return keys that sort like the text of `values`, so that a table column gives the same folds in any role."""
    if values.dtype.kind == "U":
        return values
    unique_values, codes = factorize_values(values)
    return Levels(comm, np.array(list(map(str, unique_values.tolist())), str)).gather_global_codes()[codes]


def _split_large_strata(
    comm: Communicator, strata: np.ndarray, sizes: np.ndarray, options: Options
) -> np.ndarray | None:
    """Return a key that rows share only within a small stratum, or None if no stratum is small. Collective.

    A stratum's size is the sum of its rows' `sizes`. Rows of large strata get negative keys.
    """
    levels = Levels(comm, strata)
    min_rows = _MIN_ROWS_PER_FOLD * max(options.cv or 0, _MIN_ASSUMED_FOLDS)
    min_rows = max(min(min_rows, int(_MAX_UNDIVIDED_SHARE * comm.allreduce_sum(sizes.sum()))), _MIN_DIVIDED_ROWS)
    is_small = levels.scatter_to_rows(levels.sum_by_level(sizes)) < min_rows
    if not comm.allreduce_max(is_small.any()):
        return None
    row_indices = sum(comm.allgather_counts(len(strata))[: comm.rank]) + np.arange(len(strata))
    return np.where(is_small, levels.gather_global_codes(), ~row_indices)


def _find_components(comm: Communicator, factors: list[Levels]) -> Levels:
    """Return the connected components of rows that share a level of any factor. Collective."""
    if len(factors) == 1:
        return factors[0]
    return Levels(comm, find_component_roots(factors)[factors[0].gather_global_codes()])


def find_sampling_units(comm: Communicator, shard: Shard, labels: Labels, options: Options) -> np.ndarray | None:
    """Return each row's unit id (0 for a row of weight 0), or None if no two rows are linked. Collective.

    A row that only a large stratum links to others has a unique negative id.
    """
    if not (options.cv or options.resample):
        return None
    has_weight = labels.weight > 0
    columns = {
        f"--groups {options.groups}": shard.groups,
        f"--cluster {options.cluster}": shard.cluster,
        f"the small strata of {options.strata}": shard.strata,
    }
    keys = {name: values[has_weight] for name, values in columns.items() if values is not None}
    if shard.features.schema:
        keys = {name: _encode_in_text_order(comm, values) for name, values in keys.items()}
    if shard.strata is not None:
        name, strata = keys.popitem()
        # A fold cannot split the observations of one frequency-weighted row.
        sizes = np.ones(len(strata)) if options.cv else labels.count_observations()[has_weight]
        if (small_strata := _split_large_strata(comm, strata, sizes, options)) is not None:
            keys[name] = small_strata
    if not keys:
        return None
    components = _find_components(comm, [Levels(comm, values) for values in keys.values()])
    description = f"{components.level_count:,} groups of rows, from {' and '.join(keys)}"
    if components.level_count < (min_group_count := options.cv or 2):
        procedure = f"--cv {options.cv}" if options.cv else "--resample"
        advice = "; rows that share a value of any of these are one group" if len(keys) > 1 else ""
        raise InputError(f"{procedure} needs at least {min_group_count} groups, and there are {description}{advice}")
    log.info(f"{'folds' if options.cv else 'resamples'} do not split the {description}")
    unit_ids = np.zeros(len(has_weight), np.int64)
    has_only_strata = shard.groups is None and shard.cluster is None
    unit_ids[has_weight] = next(iter(keys.values())) if has_only_strata else components.gather_global_codes()
    return unit_ids
