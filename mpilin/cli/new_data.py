"""Reading of new data for a fitted model, with checks for absent features and for a scale mismatch."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from mpilin.data.labels import format_list
from mpilin.data.shard import Shard
from mpilin.errors import InputError
from mpilin.fit.planning.memory_budget import MemoryBudget
from mpilin.fit.planning.read_planning import plan_prediction_read
from mpilin.io.reading.read_plan import DEFAULT_READ_PLAN
from mpilin.io.reading.reader import read_shard
from mpilin.io.reading.scan import DatasetMetadata, scan_dataset
from mpilin.logger import log
from mpilin.model.absent_features import drop_absent_features, summarize_absent_features
from mpilin.model.model import Model
from mpilin.model.reading import build_read_options
from mpilin.model.scale_check import detect_scale_mismatch
from mpilin.options.data import DataOptions
from mpilin.options.declare import OptionGroup, define_option, make_number_parser
from mpilin.options.memory import MemoryOptions
from mpilin.parallel.communicator import Communicator


@dataclass(kw_only=True)
class FeatureMatchingOptions(OptionGroup):
    """Tolerances for differences between new data and the training data."""

    help_title = "new data"

    max_absent: float = define_option(
        0.2,
        "named arrays: the maximum share of feature importance that may be absent (default 0.2)",
        "SHARE",
        make_number_parser(0, 1),
    )
    ignore_scale: bool = define_option(False, "skip the check that the data have the same scale as in training")


@dataclass(kw_only=True)
class NewDataOptions(FeatureMatchingOptions, MemoryOptions, DataOptions):
    """All options for reading new data, shared by `predict` and `report`."""


def _find_common_feature_names(comm: Communicator, metadata: DatasetMetadata) -> set[str] | None:
    """Return the feature names common to all files, or None for tables or unnamed features. Collective."""
    name_sets: list[set[str]] = []
    with comm.synchronize_errors():
        array_sources = [source for source in metadata.local_sources if source.columns is None]
        names_by_file = [next(source.iterate_batches(0, 0)).shard.features.names or () for source in array_sources]
        if names_by_file:
            name_sets = [set.intersection(*map(set, names_by_file))]
    name_sets = [names for rank_name_sets in comm.allgather(name_sets) for names in rank_name_sets]
    return set.intersection(*name_sets) if name_sets and all(name_sets) else None


def _describe_absent_features(names: np.ndarray, feature_count: int, source_name: str) -> str:
    return f"{source_name} lacks {len(names):,} of the model's {feature_count:,} features ({format_list(names, 5)})"


def _check_absent_share(model: Model, is_absent: np.ndarray, source_name: str, max_share: float) -> None:
    """Warn about the features in the mask `is_absent`, or raise if their importance share exceeds `max_share`."""
    if not is_absent.any():
        return
    names, absent_share = summarize_absent_features(model, is_absent)
    absence_message = _describe_absent_features(names, len(is_absent), source_name)
    if absent_share and (model.training is None or model.training.means is None):
        raise InputError(f"{absence_message}, and this model stores no training means to impute them; train it again")
    if absent_share > max_share:
        raise InputError(
            f"{absence_message}, which have {absent_share:.1%} of the feature importance. "
            f"That exceeds --max-absent {max_share:g}; "
            "increase it, or train on the common features"
        )
    log.warning(
        f"{absence_message}, which have {absent_share:.1%} of the feature importance; their training means are imputed"
    )


def _restrict_to_present(model: Model, present_names: set[str], source_name: str, max_share: float) -> Model:
    is_absent = np.array([name not in present_names for name in model.features.names or ()])
    if is_absent.all():
        absence_message = _describe_absent_features(
            summarize_absent_features(model, is_absent).names, len(is_absent), source_name
        )
        raise InputError(f"{absence_message}; its features have names such as {', '.join(sorted(present_names)[:3])}")
    _check_absent_share(model, is_absent, source_name, max_share)
    return drop_absent_features(model, is_absent) if is_absent.any() else model


def check_stream_unchanged(comm: Communicator, shard: Shard) -> None:
    """Raise `InputError` if the files of a streamed `shard.X` changed during any pass. Collective."""
    shard.X.check_errors(comm)


def read_for_model(
    comm: Communicator,
    model: Model,
    paths: Sequence[str],
    options: NewDataOptions,
    id_column: str | None = None,
    budget: MemoryBudget | None = None,
) -> tuple[Model, Shard]:
    """Read `paths`, and return `model` adapted to the features present and this rank's shard. Collective.

    With a `budget`, X may be streamed; the caller must then call `check_stream_unchanged` before it outputs any result.
    """
    read_options = replace(build_read_options(model, options), id_column=id_column, reads_row_names=True)
    source_name = ", ".join(paths)
    metadata = None
    if model.features.names and not model.features.schema:
        metadata = scan_dataset(comm, paths, read_options)
        if metadata.genotypes:  # the reader imputes the training means, and dosages cannot differ in scale
            _check_absent_share(model, metadata.genotypes.absent_features, source_name, options.max_absent)
            if budget:
                plan_prediction_read(metadata, model, budget)  # raises if they do not fit
            return model, read_shard(comm, paths, read_options, metadata)
        if present_names := _find_common_feature_names(comm, metadata):
            model = _restrict_to_present(model, present_names, source_name, options.max_absent)
    read_options = replace(read_options, reference_features=model.features)
    read_plan = DEFAULT_READ_PLAN
    if budget:
        metadata = metadata or scan_dataset(comm, paths, read_options)
        read_plan = plan_prediction_read(metadata, model, budget)
    shard = read_shard(comm, paths, read_options, metadata, read_plan)
    if not options.ignore_scale and (scale_mismatch := detect_scale_mismatch(comm, model.training, shard)):
        raise InputError(
            f"{source_name} is on another scale than the training data: {scale_mismatch}. "
            "Apply the same preprocessing, or give --ignore-scale"
        )
    return model, shard
