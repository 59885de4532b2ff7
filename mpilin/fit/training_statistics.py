"""Computation of the training-data statistics that are stored in the model."""

from dataclasses import replace

import numpy as np

from mpilin import registry
from mpilin.data.labels import apply_class_weights, build_held_out_labels
from mpilin.data.shard import Shard
from mpilin.linalg.products import compute_minor_moments
from mpilin.linalg.storage.blocks import make_dense
from mpilin.model import null_model
from mpilin.model.model import Model
from mpilin.model.sample import RowSample
from mpilin.model.scale_check import compute_scale_statistics
from mpilin.model.training import TrainingStatistics
from mpilin.model.training_rows import build_row_filter
from mpilin.options.training import Options
from mpilin.parallel.communicator import Communicator

_SAMPLED_ENTRIES = 1 << 19  # about 10 ms, for any data size
_MAX_UNNAMED_FEATURES = 100_000  # with more unnamed features, the moments would only inflate the model file
_MIN_ENTRIES_PER_FEATURE = 100  # sampled entries; gives a standard deviation within about 10%
_CONSTANT_VARIANCE_TOLERANCE = 1e-14  # variance / mean square, below which a column is constant


def _compute_exact_moments(comm: Communicator, shard: Shard) -> np.ndarray:
    """Return a (3, feature_count) array of sums, weighted means and weighted mean squares. Collective.

    The sums are unweighted, over the rows of positive weight.
    """
    weight = np.asarray(shard.get_weights(), np.float64)
    total_weight = comm.allreduce_sum(weight.sum())
    first_column = shard.first_column or 0
    if shard.is_column_shard:
        weight = comm.allgatherv(weight)
    moments = np.zeros((3, shard.features.count))
    moments[:, first_column : first_column + shard.X.minor_size] = compute_minor_moments(
        shard.X, (weight > 0).astype(np.float64), weight
    )
    return comm.allreduce_sum_inplace(moments) / np.array([[1], [total_weight], [total_weight]])


def compute_feature_statistics(comm: Communicator, shard: Shard, options: Options) -> TrainingStatistics:
    """Return the feature statistics to store in the model. Call it before X is released. Collective.

    Named features of a linear model take one pass over X; other moments are estimated from a row sample.
    """
    features = shard.features
    sample = RowSample(comm, shard, _SAMPLED_ENTRIES)
    training = TrainingStatistics(scale=compute_scale_statistics(comm, sample))
    if features.variants:
        training.row_filter, training.duplicate_share = build_row_filter(comm, shard)
    is_sample_sufficient = sample.has_all_rows or sample.entry_count >= _MIN_ENTRIES_PER_FEATURE * features.count
    if features.names and options.model not in registry.TREES:  # the kernel does not handle missing values
        sums, means, mean_squares = _compute_exact_moments(comm, shard)
        training.counts = sums if features.schema else None
    elif features.names or (is_sample_sufficient and features.count <= _MAX_UNNAMED_FEATURES):
        means, mean_squares = sample.compute_moments()
    else:
        return training
    variances = mean_squares - means**2
    training.means = means
    training.deviations = np.sqrt(np.where(variances > _CONSTANT_VARIANCE_TOLERANCE * mean_squares, variances, 0))
    return training


def drop_features(shard: Shard) -> Shard:
    """Return a copy of `shard` without X, so that its labels, weights and offsets can be kept after X is freed."""
    return replace(shard, X=make_dense(np.empty((shard.local_row_count, 0))), first_column=None)


def add_label_statistics(
    comm: Communicator,
    training: TrainingStatistics,
    model: Model,
    shard: Shard,
    validation: Shard | None,
    options: Options,
) -> None:
    """Add the label distribution and the null model's metrics to `training`. Collective.

    The metrics are computed on `validation` if it is given, like those of the summary, and otherwise on `shard`.
    """
    labels = build_held_out_labels(comm, shard, model.classes)
    training.rows = int(comm.allreduce_sum(np.count_nonzero(labels.weight)))
    if model.classes is None:
        training.label_mean = float(np.divide(*comm.allreduce_sums(labels.weight @ labels.values, labels.weight.sum())))
        training.null_margin = null_model.compute_null_margin(comm, model, labels, shard.offset)
    else:
        training.class_shares = null_model.compute_class_shares(comm, labels)
    scored_shard = validation or shard
    if training.class_shares is None or validation or options.class_weight:
        labels = apply_class_weights(comm, labels, options.class_weight)
        null_statistics = training
        if options.class_weight:
            null_statistics = replace(training, class_shares=null_model.compute_class_shares(comm, labels))
        if validation:
            labels = apply_class_weights(
                comm, build_held_out_labels(comm, validation, model.classes), options.class_weight
            )
        training.null_metrics = null_model.compute_null_metrics(
            comm, model, null_statistics, labels, scored_shard.offset
        )
    else:
        training.null_metrics = null_model.compute_null_class_metrics(training.class_shares, training.class_shares)
