"""Conversion of the arguments of `fit` and `predict` to a `Shard`, with scikit-learn's and mpilin's checks."""

from dataclasses import replace
from typing import Any

import scipy.sparse
from sklearn.base import BaseEstimator
from sklearn.utils import get_tags
from sklearn.utils.validation import check_array, column_or_1d, validate_data

from mpilin.data.shard import Features, Shard
from mpilin.errors import InputError
from mpilin.estimators import inputs, targets
from mpilin.estimators.parameters import TABLE_OPTIONS
from mpilin.estimators.row_arguments import RowArguments, with_row_arrays
from mpilin.io.formats.frame import build_frame_shard
from mpilin.io.reading.targets import assemble_targets
from mpilin.io.source import ReadOptions
from mpilin.linalg.redistribute import to_common_storage
from mpilin.options.data import DataOptions
from mpilin.parallel.communicator import Communicator

_TABLE_ONLY_OPTIONS = set(TABLE_OPTIONS)


def _from_array(estimator: BaseEstimator, comm: Communicator, read_options: ReadOptions, X: Any, weight: Any) -> Shard:
    reference_features = read_options.reference_features
    min_row_count = 0 if comm.size > 1 else 1 if reference_features else 2
    check_arguments = {"accept_sparse": "csr", "ensure_all_finite": False, "ensure_min_samples": min_row_count}
    with inputs.synchronize_errors(comm):
        if not reference_features and (
            table_options := _TABLE_ONLY_OPTIONS.intersection(read_options.options.list_non_default_options())
        ):
            raise InputError(f"{min(table_options)} is for data frames")
        should_check_names = not reference_features or inputs.is_frame(X)
        X = (
            validate_data(estimator, X, reset=not reference_features, **check_arguments)
            if should_check_names
            else check_array(X, **check_arguments)
        )
        if reference_features and X.shape[1] != reference_features.count:
            hint = (
                ". The model was fitted to a table, so it also takes a data frame" if reference_features.schema else ""
            )
            raise InputError(
                f"X has {X.shape[1]} features, but {type(estimator).__name__} is expecting "
                f"{reference_features.count} features as input{hint}"
            )
        weight = inputs.as_numbers(weight, "sample_weight", X.shape[0], allow_negative=False)
        block = inputs.as_block(comm, inputs.zero_unweighted_nonfinite(X, weight), allow_missing=read_options.for_tree)
    feature_names = getattr(estimator, "feature_names_in_", None)
    features = reference_features or Features(
        block.minor_size, None if feature_names is None else feature_names.tolist()
    )
    inputs.check_equal_across_ranks(
        comm, features=block.minor_size, columns=None if reference_features else features.names
    )
    return Shard(to_common_storage(comm, block), features, weight=weight, owns_matrix=False)


def _from_table(estimator: BaseEstimator, comm: Communicator, read_options: ReadOptions, X: Any, weight: Any) -> Shard:
    inputs.check_equal_across_ranks(comm, **{"whether X is a data frame": inputs.is_frame(X)})
    if not read_options.reference_features:
        validate_data(estimator, X, skip_check_array=True)
    with inputs.synchronize_errors(comm):
        weight = inputs.as_numbers(weight, "sample_weight", len(X), allow_negative=False)
    options = DataOptions(**{name: getattr(read_options.options, name) for name in (*TABLE_OPTIONS, "na")})
    feature_read_options = replace(
        read_options, options=options, needs_labels=False, default_y="", default_weight=None, default_event=None
    )
    return build_frame_shard(comm, X, feature_read_options, weight)


def build_unlabelled_shard(
    estimator: BaseEstimator, comm: Communicator, read_options: ReadOptions, X: Any, weight: Any = None
) -> Shard:
    """Return a shard of this rank's `X` and `weight`, encoded as a table if any rank requires it. Collective.

    Without `read_options.reference_features`, also sets `n_features_in_` and `feature_names_in_` on `estimator`.
    """
    if not inputs.is_frame(X):
        is_table = False
    elif read_options.reference_features:
        is_table = bool(read_options.reference_features.schema)
    else:
        is_table = bool(
            _TABLE_ONLY_OPTIONS.intersection(read_options.options.list_non_default_options())
        ) or not inputs.is_numeric_frame(X)
    return (_from_table if comm.allreduce_max(is_table) else _from_array)(
        estimator, comm, read_options, X, weight
    ).assign_row_numbers(comm)


def with_labels(estimator: BaseEstimator, comm: Communicator, read_options: ReadOptions, shard: Shard, y: Any) -> Shard:
    """Return `shard` with the validated `y` as its labels or, if `y` has several columns, its targets. Collective."""
    with inputs.synchronize_errors(comm):
        if y is None:
            raise InputError(f"{type(estimator).__name__} requires y to be passed, but the target y is None")
        target_count = targets.count_targets(y) if get_tags(estimator).target_tags.multi_output else 0
    inputs.check_equal_across_ranks(comm, **{"the number of targets": target_count or 1})
    if target_count:
        return targets.with_targets(comm, read_options, shard, y)
    with inputs.synchronize_errors(comm):
        y = y.toarray() if scipy.sparse.issparse(y) and y.shape[1:] == (1,) else inputs.convert_nullable_integers(y)
        labels = inputs.as_labels(column_or_1d(y, warn=True), "y", shard.local_row_count, shard.weight)
    shard.y = inputs.cast_to_common_dtype(comm, labels, "y", has_weighted_rows=bool(shard.get_weights().any()))
    assemble_targets(comm, shard, read_options, "y")  # raises if the options require several targets
    return shard


def build_labelled_shard(
    estimator: BaseEstimator, comm: Communicator, read_options: ReadOptions, rows: RowArguments
) -> Shard:
    """Return a shard of this rank's features, labels, weights and per-row arrays in `rows`. Collective."""
    inputs.check_equal_across_ranks(comm, **{"whether sample_weight is given": rows.weight is not None})
    shard = build_unlabelled_shard(estimator, comm, read_options, rows.X, rows.weight)
    if not shard.row_count:
        raise InputError("there are no rows")
    return with_row_arrays(comm, with_labels(estimator, comm, read_options, shard, rows.y), rows.arrays)
