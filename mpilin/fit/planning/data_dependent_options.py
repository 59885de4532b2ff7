"""Resolution and validation of the options that depend on the data: labels, penalty scale, factors and bounds."""

from dataclasses import replace

import numpy as np

from mpilin import registry
from mpilin.data import labels as labelling
from mpilin.data.labels import Labels
from mpilin.data.shard import Shard
from mpilin.data.terms import list_terms
from mpilin.errors import InputError, format_suggestion
from mpilin.linalg.imputed import compute_imputed_statistics
from mpilin.logger import log
from mpilin.options import rules
from mpilin.options.training import Options
from mpilin.parallel.communicator import Communicator
from mpilin.problem.penalty_scale import compute_auto_variance, has_common_scale
from mpilin.problem.problem import wrap_shard_block

_MAX_OFFSET_RANGE = 100  # on the log scale: no two real exposures differ by a factor of e^100


def _check_offset(comm: Communicator, offset: np.ndarray, options: Options) -> None:
    offset = offset if options.intercept == "free" else np.append(offset, 0)
    min_offset = -comm.allreduce_max(-offset.min(initial=np.inf))
    max_offset = comm.allreduce_max(offset.max(initial=-np.inf))
    if max_offset - min_offset > _MAX_OFFSET_RANGE:
        raise InputError(
            f"the offset runs from {min_offset:g} to {max_offset:g}, "
            f"but {options.model} adds it to the logarithm of the mean. "
            "Take its log first, or give the column as --exposure"
        )


def _check_events(comm: Communicator, labels: Labels, options: Options) -> None:
    if labels.event is None:
        raise InputError(f"{options.model} needs --event, which is 1 for an observed event and 0 for a censored time")
    if not comm.allreduce_sum(labels.weight @ labels.event):
        raise InputError(f"every time is censored ({options.event or 'event'} is 0), so there is nothing to fit")


def check_bounds(shard: Shard, labels: Labels, options: Options) -> None:
    """Raise `InputError` for bounds on an unpenalised feature, or on a softmax model without a penalty."""
    if not options.has_bounds:
        return
    feature_count = shard.features.count
    class_count = 0 if labels.classes is None else len(labels.classes)
    lower = np.full(feature_count, -np.inf) if shard.lower is None else shard.lower
    upper = np.full(feature_count, np.inf) if shard.upper is None else shard.upper
    if (factors := shard.penalty_factor) is not None:
        for feature_index in np.flatnonzero((factors == 0) & (np.isfinite(lower) | np.isfinite(upper)))[:1]:
            raise InputError(
                f"{shard.features.get_name(feature_index)} is unpenalised, and so takes no bounds; "
                "give it -inf and inf in their arrays, or a small --penalty-factor"
            )
    if registry.get_family(options.model).count_outputs(class_count) > 1 and not rules.is_penalised(options):
        raise InputError("bounds on softmax need a penalty; without one, only class differences are identified")


def build_labels(comm: Communicator, shard: Shard, options: Options) -> Labels:
    """Return the class or numeric labels of `shard`, validated for `options.model`. Collective."""
    family = registry.get_family(options.model) if options.model in registry.LOSSES else None
    if rules.is_classifier(options.model):
        labels = labelling.build_class_labels(comm, shard, options.classes, options.class_weight)
        assert labels.classes is not None
        if family and family.is_ordinal and not labels.is_ordered:
            class_list = labelling.format_list(labels.classes)
            raise InputError(f"{options.model} needs --classes, to put these labels in order: {class_list}")
        return labels
    if family is None:
        return labelling.build_numeric_labels(comm, shard)
    labels = labelling.build_numeric_labels(comm, shard, family.min_label, is_min_exclusive=family.is_min_exclusive)
    if family.is_survival:
        _check_events(comm, labels, options)
    if family.link == "log" and shard.offset is not None:
        _check_offset(comm, shard.offset[labels.weight > 0], options)
    return labels


def resolve_penalty_factors(shard: Shard, options: Options) -> np.ndarray | None:
    """Return the shard's penalty factors, with 0 for the features and columns that --unpenalized names."""
    if not options.unpenalized:
        return shard.penalty_factor
    features = shard.features
    indices_by_name = {features.get_name(feature_index): [feature_index] for feature_index in range(features.count)}
    indices_by_name |= {term.name: term.indices.tolist() for term in (list_terms(features) if features.schema else [])}
    factors = np.ones(features.count) if shard.penalty_factor is None else shard.penalty_factor.copy()
    for name in options.unpenalized:
        if name not in indices_by_name:
            hint = (
                format_suggestion(name, indices_by_name)
                if features.names
                else f" They run from x0 to x{features.count - 1}."
            )
            raise InputError(f"--unpenalized names {name!r}, which is no feature or column.{hint}")
        factors[indices_by_name[name]] = 0
    return factors


def count_unpenalised(factors: np.ndarray | None) -> int:
    """Return the number of features whose penalty factor is 0."""
    return 0 if factors is None else int(np.count_nonzero(factors == 0))


def _choose_scale(comm: Communicator, shard: Shard, weight: np.ndarray) -> tuple[bool, bool]:
    """Return `standardize` and `auto_scale`; the latter only where it differs from standardising. Collective."""
    matrix = wrap_shard_block(comm, shard, shard.X)
    if matrix.is_ones:
        return False, False
    cells = shard.imputed_cells and shard.imputed_cells.map_rows(matrix.from_shard)
    statistics = compute_imputed_statistics(matrix, matrix.from_shard(weight), cells)
    max_variance = comm.allreduce_max(statistics.variance.max(initial=0))
    if not comm.allreduce_max(not has_common_scale(statistics, max_variance)):
        return False, False
    return True, bool(comm.allreduce_max((compute_auto_variance(statistics) != statistics.variance).any()))


def resolve_penalty_scale(comm: Communicator, shard: Shard, labels: Labels, options: Options) -> Options:
    """Return `options` with `standardize` and `auto_scale` chosen from the data if unset. Collective."""
    if not rules.is_penalised(options):
        return options
    reason = ""
    if options.standardize is None:
        standardize, auto_scale = _choose_scale(comm, shard, labels.weight)
        options = replace(options, standardize=standardize, auto_scale=auto_scale)
        reason = (
            " (--standardize or --no-standardize overrides that)" if standardize else ", since all lie within [-1, 1]"
        )
    log.info(f"the penalty is on {rules.describe_scale(bool(options.standardize), options.auto_scale)}{reason}")
    return options
