"""Data loading for `train`: scan the files, plan the read within the memory budget, and read."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

from mpilin import progress
from mpilin.data.demo import generate_demo_shard
from mpilin.data.shard import Shard
from mpilin.errors import InputError
from mpilin.fit import job
from mpilin.fit.planning import read_planning
from mpilin.fit.planning.memory_budget import MemoryBudget
from mpilin.fit.planning.planner import Plan
from mpilin.io.reading.read_plan import DEFAULT_READ_PLAN
from mpilin.io.reading.reader import read_shard
from mpilin.io.reading.scan import scan_dataset
from mpilin.linalg.storage.blocks import count_bytes, count_entries
from mpilin.linalg.storage.streamed import StreamContext
from mpilin.logger import log
from mpilin.options.training import Options
from mpilin.parallel.communicator import Communicator
from mpilin.parallel.memory import trim_heap


class TrainingData(NamedTuple):
    """A rank's training and validation shards, with the stream contexts of those that stay on disk."""

    shard: Shard
    streaming: StreamContext | None = None
    validation: Shard | None = None
    validation_streaming: StreamContext | None = None

    def _check_streams_unchanged(self, comm: Communicator) -> None:
        for streaming in filter(None, (self.streaming, self.validation_streaming)):
            streaming.check_errors(comm)

    @contextmanager
    def detect_changes(self, comm: Communicator) -> Iterator[None]:
        """Raise `InputError` on exit if a streamed file changed during the enclosed fit. Collective.

        That error takes precedence over any `InputError` from the fit.
        """
        try:
            yield
        except InputError:
            self._check_streams_unchanged(comm)
            raise
        self._check_streams_unchanged(comm)

    def build_summary(self, comm: Communicator) -> dict[str, Any]:
        """Return the summary entries `streamed` and `passes`; the initial read counts as a pass. Collective."""
        if self.streaming is None:
            return {"streamed": False}
        return {"streamed": True, "passes": 1 + round(comm.allreduce_max(self.streaming.pass_count))}


def _count_total_entries(comm: Communicator, shard: Shard) -> int:
    return int(comm.allreduce_sum(count_entries(shard.X)))


def _log_shape(shard: Shard, entry_count: int) -> None:
    storage = "dense" if shard.X.is_dense else f"{entry_count:,} non-zeros"
    if shard.features.variants:
        storage = "2-bit packed genotypes"
    log.info(f"read {shard.row_count:,} rows x {shard.features.count:,} features, {storage}")


def _load_training_shard(
    comm: Communicator, paths: list[str], options: Options, budget: MemoryBudget, thread_count: int
) -> tuple[TrainingData, Plan | None]:
    """Return the training data, and the expected plan if there is one."""
    if not paths:
        log.info("no DATA given, so this is a demo on generated data")
        shard = generate_demo_shard(comm)
        _log_shape(shard, _count_total_entries(comm, shard))
        return TrainingData(shard), None
    read_options = job.build_read_options(options)
    metadata = scan_dataset(comm, paths, read_options)
    plan = read_planning.choose_expected_plan(
        read_planning.estimate_problem_spec(metadata, options, thread_count), budget
    )
    read_plan = read_planning.plan_training_read(plan, budget) if plan else DEFAULT_READ_PLAN
    shard = read_shard(comm, paths, read_options, metadata, read_plan)
    entry_count = _count_total_entries(comm, shard)
    _log_shape(shard, entry_count)
    if plan:
        plan = read_planning.update_plan_statistics(plan, metadata, shard, entry_count, options)
        if not read_plan.streaming:
            budget.check_loaded_data(comm, plan, shard)
    return TrainingData(shard, read_plan.streaming), plan


def _add_validation_shard(
    comm: Communicator, data: TrainingData, options: Options, budget: MemoryBudget, plan: Plan | None
) -> tuple[TrainingData, float]:
    """Return `data` with its validation shard, and the bytes per rank needed to store and score that."""
    # A phenotype file is keyed by sample ID, so it also labels the validation genotypes.
    labels_path = options.labels if data.shard.features.variants else None
    read_options = replace(
        job.build_read_options(options),
        options=replace(options, penalty_factor=None, labels=labels_path),
        reference_features=data.shard.features,
    )
    metadata = scan_dataset(comm, options.validation, read_options)
    working_bytes = read_planning.estimate_validation_working_bytes(metadata, plan) if plan else 0
    read_plan = read_planning.plan_validation_read(metadata, plan, budget, working_bytes) if plan else DEFAULT_READ_PLAN
    shard = read_shard(comm, options.validation, read_options, metadata, read_plan)
    data_bytes = 0 if read_plan.streaming else comm.allreduce_max(count_bytes(shard.X))
    return data._replace(validation=shard, validation_streaming=read_plan.streaming), working_bytes + data_bytes


def load_training_data(
    comm: Communicator, paths: list[str], options: Options, budget: MemoryBudget, thread_count: int
) -> TrainingData:
    """Return the data of `paths` and `--validation`: in memory if it fits `budget`, and else streamed. Collective."""
    with progress.show_progress("reading"):
        data, plan = _load_training_shard(comm, paths, options, budget, thread_count)
    validation_bytes = 0.0
    if options.validation:
        with progress.show_progress("reading the validation data"):
            data, validation_bytes = _add_validation_shard(comm, data, options, budget, plan)
    if data.shard.features.schema:
        import pyarrow

        pyarrow.default_memory_pool().release_unused()
    trim_heap()  # the readers' buffers have been freed, and the solver's memory estimate excludes them
    if plan and data.streaming:
        budget.allocate_spare_memory(data.streaming, plan, validation_bytes)
    return data
