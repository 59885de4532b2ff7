"""Encoding of a table for a model: level codes for trees, and indicators and imputed numbers for linear models.

Everything fitted on the training rows is stored in `Features.schema`, which alone determines the encoding of new rows.
"""

from typing import Any

import numpy as np

from mpilin.data.column_values import is_boolean_literal, parse_value
from mpilin.data.labels import cast_to_common_dtype, format_list
from mpilin.data.roles import get_role
from mpilin.data.shard import Features, Shard
from mpilin.data.spelling import normalize_level
from mpilin.errors import InputError
from mpilin.io.source import ReadOptions, to_float32_if_exact
from mpilin.io.tables.codebook import get_dense_values, remap_codes
from mpilin.io.tables.imputation import compute_column_means, impute_missing_numbers, reject_missing_values
from mpilin.io.tables.indicators import encode_one_hot
from mpilin.io.tables.levels import MISSING_LEVEL, collect_levels
from mpilin.io.validation import array_checks
from mpilin.io.validation.missing_values import is_missing
from mpilin.io.validation.usable_rows import add_targets_and_attributes, handle_missing_values
from mpilin.linalg.storage.blocks import Block, make_dense
from mpilin.linalg.storage.streamed import rewrite_chunks
from mpilin.logger import log
from mpilin.parallel.communicator import Communicator

Schema = dict[str, Any]


def _clear_zero_weight_rows(comm: Communicator, shard: Shard, read_options: ReadOptions) -> None:
    """Zero the numeric cells and offsets of rows of weight 0, so that they cannot affect a fit. Collective.

    For prediction, only their missing values are imputed.
    """
    if shard.weight is None:
        return
    has_zero_weight = shard.weight == 0
    numeric_columns = [column for column in range(shard.features.count) if column not in shard.features.levels]

    def clear_block(rows: slice, block: Block) -> Block:
        get_dense_values(block)[np.ix_(has_zero_weight[rows], numeric_columns)] = 0
        return block

    if not (read_options.reference_features and read_options.keeps_all_rows):
        shard.X = rewrite_chunks(comm, shard.X, clear_block)
        shard.offset = None if shard.offset is None else np.where(has_zero_weight, 0, shard.offset)
        return
    is_imputed = np.zeros(len(has_zero_weight), bool)
    if shard.offset is not None:
        is_imputed = has_zero_weight & np.isnan(shard.offset)
        shard.offset = np.where(is_imputed, 0, shard.offset)
    means = (read_options.reference_features.schema or {}).get("means", [])

    def impute_block(rows: slice, block: Block) -> Block:
        for column in numeric_columns:
            missing_mask = has_zero_weight[rows] & np.isnan(get_dense_values(block)[:, column])
            get_dense_values(block)[missing_mask, column] = means[column]
            is_imputed[rows] |= missing_mask
        return block

    if means and not read_options.for_tree and comm.allreduce_max(has_zero_weight.any()):
        shard.X = rewrite_chunks(comm, shard.X, impute_block)
    if imputed_count := int(comm.allreduce_sum(is_imputed.sum())):
        log.warning(
            f"{imputed_count:,} rows of weight 0 have a missing number, and are predicted with "
            "the column's training mean, or with an offset of 0"
        )


def _reject_incomplete_rows(comm: Communicator, shard: Shard, read_options: ReadOptions, source: str) -> None:
    """Raise `InputError` for a missing label, weight, offset or role level, which cannot be imputed. Collective.

    Prediction does not require a label.
    """
    assert shard.features.schema is not None
    role_columns = dict(shard.features.schema["roles"])
    if read_options.options.labels:
        role_columns["y"] = f"of labels in {read_options.options.labels}"
    advice = (
        "it is needed to predict" if read_options.keeps_all_rows else "--missing drop excludes such rows from a fit"
    )
    for key, values in shard.get_row_vectors().items():
        role = get_role(key)
        if (
            key in role_columns
            and not role.allows_missing
            and not (role.is_scoring_only and read_options.keeps_all_rows)
        ):
            reject_missing_values(
                comm, shard, is_missing(values) & (shard.get_weights() != 0), source, role_columns[key], advice
            )


def _choose_baselines(levels: dict[str, list[str]], read_options: ReadOptions) -> dict[str, str]:
    default_baselines = {
        name: column_levels[0]
        for name, column_levels in levels.items()
        if column_levels and read_options.needs_baseline
    }
    explicit_levels: dict[str, str] = {}
    for pair in read_options.options.baseline:
        if read_options.for_tree:
            raise InputError("--baseline does not apply to trees")
        name = next((name for name in levels if pair.casefold().startswith(f"{name}=".casefold())), None)
        if name is None:
            raise InputError(
                f"--baseline takes COLUMN=LEVEL, not {pair!r}; the categories are {', '.join(levels) or 'none'}"
            )
        level = normalize_level(pair[len(name) + 1 :])
        if level not in levels[name]:
            raise InputError(
                f"--baseline: {name} has no level {level!r}; its levels are {', '.join(levels[name][:30])}"
            )
        if explicit_levels.setdefault(name, level) != level:
            raise InputError(f"--baseline gives {name} two levels, {explicit_levels[name]!r} and {level!r}; give one")
    return default_baselines | explicit_levels


def _fit_schema(comm: Communicator, shard: Shard, read_options: ReadOptions, means: np.ndarray, source: str) -> Schema:
    assert shard.features.schema is not None
    levels = collect_levels(comm, shard, read_options.for_tree, source)
    if levels:
        descriptions = [f"{name} ({len(column_levels):,} levels)" for name, column_levels in levels.items()]
        log.info(f"categories: {format_list(descriptions, 20)}")
    if time_columns := list(shard.features.schema["times"]):
        log.info(f"dates and durations, in days: {format_list(time_columns, 20)}")
    return shard.features.schema | {
        "levels": levels,
        "baseline": _choose_baselines(levels, read_options),
        "means": means.tolist(),
    }


def _match_levels_by_value(
    unseen_levels: set[str], code_by_level: dict[str, float], verbatim: bool
) -> dict[str, float]:
    """Return codes for the `unseen_levels` that equal a known level in value, such as 1, 1.0 and True.

    If `verbatim`, only boolean levels are matched by value.
    """
    code_by_value = {
        parse_value(level): code
        for level, code in code_by_level.items()
        if level and (not verbatim or is_boolean_literal(level))
    }
    return {level: code_by_value[value] for level in unseen_levels if (value := parse_value(level)) in code_by_value}


def _renumber_levels(
    comm: Communicator, shard: Shard, read_options: ReadOptions, schema: Schema
) -> dict[int, list[str]]:
    """Convert the codes in X to indices into the model's levels, or NaN, and return those levels. Collective.

    X is also narrowed to float32 where that is exact.
    """
    model_levels = {}
    codes = {}
    unseen_examples = {}
    for column, local_levels in shard.features.levels.items():
        name = shard.features.get_name(column)
        baseline = schema["baseline"].get(name)
        model_levels[column] = [level for level in schema["levels"][name] if level != baseline]
        code_by_level = {level: float(code) for code, level in enumerate(model_levels[column])} | {baseline: np.nan}
        if read_options.reference_features and (unseen_levels := set(local_levels) - set(code_by_level)):
            code_by_level |= _match_levels_by_value(
                unseen_levels, code_by_level, name in (shard.features.schema or {})["verbatim"]
            )
        missing_code = np.nan if read_options.for_tree else code_by_level.get(MISSING_LEVEL, -1)
        codes[column] = [code_by_level.get(level, -1) for level in local_levels], missing_code
        unseen_examples[column] = next((level for level in local_levels if level not in code_by_level), MISSING_LEVEL)
    is_included = read_options.keeps_all_rows | (shard.get_weights() > 0)
    unseen_row_counts = dict.fromkeys(codes, 0)

    def renumber_block(rows: slice, block: Block) -> Block:
        for column in codes:
            remap_codes(values := get_dense_values(block)[:, column], *codes[column])
            unseen_row_counts[column] += int(np.count_nonzero((values == -1) & is_included[rows]))
            values[values == -1] = np.nan
        return make_dense(to_float32_if_exact(get_dense_values(block)))

    shard.X = rewrite_chunks(comm, shard.X, renumber_block)
    local_unseen = [
        (shard.features.get_name(column), count, unseen_examples[column])
        for column, count in unseen_row_counts.items()
        if count
    ]
    global_unseen = (
        [entry for entries in comm.allgather(local_unseen) for entry in entries]
        if read_options.reference_features
        else []
    )
    for name in dict.fromkeys(entry[0] for entry in global_unseen):
        _, counts, examples = zip(*(entry for entry in global_unseen if entry[0] == name), strict=True)
        replacement = "missing" if read_options.for_tree else schema["baseline"].get(name, "none of its levels")
        log.warning(
            f"{name}: {sum(counts):,} rows have an unseen level, such as {examples[0]!r}, and count as {replacement}"
        )
    return model_levels


def encode_table(comm: Communicator, shard: Shard, read_options: ReadOptions, source: str) -> Shard:
    """Return `shard` encoded for a model, fitting the schema unless `read_options` has a model's. Collective.

    `shard` must have its row numbers assigned. Its X holds numbers, NaN and codes of this rank's local levels.
    """
    _clear_zero_weight_rows(comm, shard, read_options)
    if not read_options.drops_missing:
        _reject_incomplete_rows(comm, shard, read_options, source)
    shard = handle_missing_values(comm, shard, read_options, source)
    if shard.y is not None and comm.allreduce_max(shard.y.dtype == np.longdouble):
        shard.y = cast_to_common_dtype(comm, shard.y)
    reference_features = read_options.reference_features
    table_features = shard.features
    means, missing_counts = compute_column_means(comm, shard)
    if (
        reference_features
        and not reference_features.schema
        and (table_features.levels or table_features.count != reference_features.count)
    ):
        raise InputError(
            f"{source} has {table_features.count} columns of features, {len(table_features.levels)} of them text, "
            f"but the model takes {reference_features.count} numbers; see --y and --drop"
        )
    schema = (
        (reference_features.schema or {})
        if reference_features
        else _fit_schema(comm, shard, read_options, means, source)
    )
    impute_missing_numbers(comm, shard, read_options, schema, missing_counts, source)
    levels = _renumber_levels(comm, shard, read_options, schema)
    names = [table_features.get_name(column) for column in range(table_features.count)]
    if levels and not read_options.for_tree:
        expanded_names = [
            [f"{name}={level}" for level in levels[column]] if column in levels else [name]
            for column, name in enumerate(names)
        ]
        names = [name for column_names in expanded_names for name in column_names]
        feature_counts = [len(column_names) for column_names in expanded_names]
        array_checks.check_feature_count(len(names), source)
        if not names:
            raise InputError(f"{source}: no feature is left, since every column is a category with one level")
        shard.X = rewrite_chunks(
            comm, shard.X, lambda _, block: encode_one_hot(get_dense_values(block), feature_counts, levels)
        )
        levels = {}
    shard.features = reference_features or Features(len(names), names, levels, schema)
    return add_targets_and_attributes(comm, shard, read_options, source)
