"""Collection and validation of the levels of a table's categorical columns across ranks."""

from collections.abc import Mapping, Sequence

import numpy as np

from mpilin.data.labels import sort_levels_naturally
from mpilin.data.roles import get_role
from mpilin.data.shard import Shard
from mpilin.data.spelling import normalize_level, warn_of_near_duplicates
from mpilin.errors import InputError
from mpilin.io.tables.codebook import as_codes, check_level_limit, get_dense_values
from mpilin.linalg.storage.streamed import iterate_chunks
from mpilin.parallel.communicator import Communicator
from mpilin.parallel.distinct_strings import allreduce_counts

MISSING_LEVEL = "(missing)"

# A column is an identifier if its singletons, the levels that occur in one row, reach all three thresholds. Uniformly
# drawn levels reach the second only with fewer than 0.2 rows per possible level, and Zipf's law stays below it.
_MIN_SINGLETON_COUNT = 10
_MIN_SINGLETON_FRACTION_OF_LEVELS = 0.9
_MIN_SINGLETON_FRACTION_OF_ROWS = 0.25
_ROW_BATCH_SIZE = 1 << 16


def _sort_levels(levels: set[str], declared_order: Sequence[str]) -> list[str]:
    declared_levels = [level for level in dict.fromkeys(declared_order) if level in levels and level != MISSING_LEVEL]
    missing_levels = [MISSING_LEVEL] if MISSING_LEVEL in levels else []
    return [
        *declared_levels,
        *sort_levels_naturally(levels.difference(declared_levels, missing_levels)),
        *missing_levels,
    ]


def _is_identifier(row_counts: Mapping[str, int]) -> bool:
    counts = [count for level, count in row_counts.items() if level != MISSING_LEVEL]
    return counts.count(1) >= max(
        _MIN_SINGLETON_COUNT,
        _MIN_SINGLETON_FRACTION_OF_LEVELS * len(counts),
        _MIN_SINGLETON_FRACTION_OF_ROWS * sum(counts),
    )


def _count_local_rows(shard: Shard) -> dict[int, np.ndarray]:
    """Return each category's number of rows with positive weight, by code. The last entry counts missing values."""
    has_weight = shard.get_weights() > 0
    counts = {column: np.zeros(len(levels) + 1, np.int64) for column, levels in shard.features.levels.items()}
    for rows, block in iterate_chunks(shard.X) if counts else ():
        for column, row_counts in counts.items():
            codes = as_codes(get_dense_values(block)[:, column], len(row_counts) - 1)[has_weight[rows]]
            np.add.at(row_counts, codes, 1)
    return counts


def collect_levels(comm: Communicator, shard: Shard, for_tree: bool, source: str) -> dict[str, list[str]]:
    """Return each category's sorted levels in rows of positive weight, and reject identifier columns. Collective."""
    schema = shard.features.schema
    assert schema is not None
    levels = {}
    identifiers = []
    for column, code_counts in _count_local_rows(shard).items():
        name = shard.features.get_name(column)
        local_counts = dict(zip(shard.features.levels[column], code_counts.tolist(), strict=False))
        if not for_tree:
            local_counts[MISSING_LEVEL] = local_counts.get(MISSING_LEVEL, 0) + int(code_counts[-1])
        row_counts = allreduce_counts(comm, {level: count for level, count in local_counts.items() if count})
        check_level_limit(len(row_counts), name)
        if name not in schema["declared_categories"] and _is_identifier(row_counts):
            identifiers.append((name, f"{len(row_counts):,} levels in {sum(row_counts.values()):,} rows"))
            continue
        levels[name] = _sort_levels(set(row_counts), schema["orders"].get(name, []))
        if comm.rank == 0:
            warn_of_near_duplicates(name, levels[name])
    if identifiers:
        names = ",".join(name for name, _ in identifiers[:40])
        descriptions = ", ".join(f"{name} ({size})" for name, size in identifiers[:40])
        raise InputError(
            f"{source}: nearly every level of {descriptions} occurs once, as in an identifier or free text; "
            f"pass --drop {names}, or --categorical {names} to fit every level"
        )
    return levels


def warn_of_near_duplicate_roles(comm: Communicator, shard: Shard) -> None:
    """Warn of near-duplicates among text labels, groups, clusters, strata and absorbed levels. Collective."""
    schema = shard.features.schema or {}
    checked_names = set(schema.get("levels", ()))
    for key, values in shard.get_row_vectors().items():
        name = schema.get("roles", {}).get(key, key)
        is_numeric_column = key in schema.get("roles", ()) and name not in schema["verbatim"]
        if (
            values.dtype.kind != "U"
            or get_role(key).value_type == "names"
            or is_numeric_column
            or name in checked_names
        ):
            continue
        checked_names.add(name)
        local_levels: dict[str, int] = {}
        for start in range(0, len(values), _ROW_BATCH_SIZE):
            local_levels |= dict.fromkeys(values[start : start + _ROW_BATCH_SIZE].tolist(), 1)
        levels = allreduce_counts(comm, local_levels)
        if comm.rank == 0:
            warn_of_near_duplicates(name, set(map(normalize_level, levels)) if key == "y" else levels)
