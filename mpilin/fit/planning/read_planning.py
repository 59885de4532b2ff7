"""Planning between the scan and the read: the expected fit, and whether its data is held in memory or streamed."""

from contextlib import suppress
from dataclasses import replace

import numpy as np

from mpilin.data.labels import MAX_CLASSES, find_unique_labels
from mpilin.data.shard import Shard
from mpilin.errors import InputError
from mpilin.fit.planning import data_dependent_options, memory_estimate, planner
from mpilin.fit.planning.memory_budget import MemoryBudget, estimate_label_matrix_bytes
from mpilin.fit.planning.planner import Plan
from mpilin.io.reading.read_plan import ReadPlan
from mpilin.io.reading.scan import DatasetMetadata
from mpilin.model.model import Model
from mpilin.model.targets import MultiTargetModel
from mpilin.options import rules
from mpilin.options.training import Options
from mpilin.parallel.communicator import Communicator
from mpilin.solvers.method import ProblemSpec

_STREAMED_VALIDATION_FRACTION = 0.25  # of the spare memory; streamed training data can use the rest


def _estimate_class_count(metadata: DatasetMetadata, options: Options) -> int:
    """Return the class count estimated by the scan, or 0 for a regression.

    Fractional labels count as two classes, because the fit rejects them with a more specific message.
    """
    if not rules.is_classifier(options.model):
        return 0
    return 2 if metadata.statistics.has_fractional_labels else max(metadata.statistics.class_count, 2)


def estimate_problem_spec(metadata: DatasetMetadata, options: Options, thread_count: int) -> ProblemSpec:
    """Return a `ProblemSpec` from the scanned statistics, before the data is read. Collective."""
    statistics = metadata.statistics._replace(class_count=_estimate_class_count(metadata, options))
    spec = planner.build_problem_spec(metadata.comm, options, statistics, thread_count, len(options.unpenalized))
    return replace(spec, target_bytes=estimate_label_matrix_bytes(metadata))


def choose_expected_plan(spec: ProblemSpec, budget: MemoryBudget) -> Plan | None:
    """Return the plan for an estimated `spec`, or raise `InputError` if the job cannot fit in `budget`.

    The result is None if no solver supports the problem: the fit reports that, once it has the actual labels.
    """
    try:
        plan = planner.choose_plan(spec)
    except InputError:
        return None
    if plan.method.fitter == "linear" and spec.options.standard_errors and spec.statistics.is_exact:
        from mpilin.inference import covariance

        covariance.check_problem(spec)  # reports the coefficient limit, which the generic memory error would mask
    if spec.statistics.class_count > MAX_CLASSES / memory_estimate.SAMPLING_ERROR_FACTOR:
        with suppress(InputError):
            return budget.validate_plan(plan)
        with suppress(InputError):  # only the exact class count shows whether MAX_CLASSES or memory is exceeded
            binary_spec = replace(spec, statistics=spec.statistics._replace(class_count=2))
            return budget.validate_plan(planner.choose_plan(binary_spec))
    return budget.validate_plan(plan)


def plan_training_read(plan: Plan, budget: MemoryBudget) -> ReadPlan:
    """Return how to read the training data of the expected `plan`."""
    statistics = plan.spec.statistics
    rank_count = plan.spec.rank_count
    estimate = memory_estimate.estimate_peak_memory(plan)
    if statistics.is_streamed:
        return ReadPlan(budget.configure_streaming(estimate, statistics.divide_among(rank_count), "the data"))
    is_fat = statistics.feature_count > statistics.row_count  # a tall file scatters each column
    by_columns = rank_count > 1 and is_fat and plan.split == "columns"
    return ReadPlan(None, budget.compute_max_batch_entries(estimate, statistics), by_columns)


def estimate_validation_working_bytes(metadata: DatasetMetadata, plan: Plan) -> float:
    """Return the bytes per rank, apart from X, that scoring the validation data of `metadata` takes."""
    local_statistics = metadata.statistics.divide_among(metadata.comm.size)._replace(target_count=0)
    output_count = max(plan.spec.statistics.class_count, 1)
    return memory_estimate.estimate_scoring_memory(local_statistics, output_count).working_bytes


def plan_validation_read(metadata: DatasetMetadata, plan: Plan, budget: MemoryBudget, scoring_bytes: float) -> ReadPlan:
    """Return how to read the validation data of `metadata`, which shares `budget` with the fit of `plan`.

    `scoring_bytes` is the result of `estimate_validation_working_bytes`.
    """
    rank_count = metadata.comm.size
    estimate = memory_estimate.estimate_peak_memory(plan)
    label_bytes = 2 * estimate_label_matrix_bytes(metadata) / rank_count
    working_bytes = estimate.working_bytes + scoring_bytes + label_bytes
    return budget.plan_scoring_read(
        estimate._replace(working_bytes=working_bytes),
        metadata.statistics.divide_among(rank_count),
        "the validation data",
        _STREAMED_VALIDATION_FRACTION if plan.spec.statistics.is_streamed else memory_estimate.VALIDATION_FRACTION,
    )


def plan_prediction_read(metadata: DatasetMetadata, model: Model, budget: MemoryBudget) -> ReadPlan:
    """Return how to read the data of `metadata` for `model` to predict."""
    rank_count = metadata.comm.size
    target_count = model.target_count if isinstance(model, MultiTargetModel) else 0
    local_statistics = metadata.statistics.divide_among(rank_count)._replace(target_count=target_count)
    output_count = 1 if model.classes is None else len(model.classes)
    estimate = memory_estimate.estimate_scoring_memory(local_statistics, output_count)
    estimate = estimate._replace(data_bytes=estimate_label_matrix_bytes(metadata) / rank_count)
    return budget.plan_scoring_read(estimate, local_statistics, ", ".join(metadata.paths))


def _count_classes(comm: Communicator, shard: Shard, estimated_count: int) -> int:
    """Return the class count for the memory check: 2 above `MAX_CLASSES`, so that the fit reports that limit."""
    if estimated_count <= 2 or shard.y is None:  # a sample with two classes misses only a few rare ones
        return estimated_count
    y = shard.y if shard.weight is None else shard.y[shard.weight > 0]
    class_count = len(np.unique(np.concatenate(comm.allgather(find_unique_labels(y)[: MAX_CLASSES + 1]))))
    return class_count if 2 < class_count <= MAX_CLASSES else 2


def update_plan_statistics(
    plan: Plan, metadata: DatasetMetadata, shard: Shard, entry_count: int, options: Options
) -> Plan:
    """Return `plan` with the exact counts of `shard` in place of the scan's estimates. Collective.

    `entry_count` is the number of stored entries, summed over all ranks.
    """
    statistics = plan.spec.statistics._replace(
        row_count=shard.row_count,
        feature_count=shard.features.count,
        entry_count=entry_count,
        class_count=_count_classes(metadata.comm, shard, _estimate_class_count(metadata, options)),
    )
    penalty_factors = data_dependent_options.resolve_penalty_factors(shard, options)
    unpenalised_count = data_dependent_options.count_unpenalised(penalty_factors)
    return plan._replace(spec=replace(plan.spec, statistics=statistics, unpenalised_count=unpenalised_count))
