"""Groups of ranks that each hold all of X, and so fit different models without communication between groups.

With G groups, every G consecutive ranks form a pool and allgather their rows; each group has one rank of every pool.
A pool on one host stores a single copy of its rows, in shared memory.
"""

from contextlib import ExitStack
from dataclasses import replace

import numpy as np

from mpilin.data.shard import Shard
from mpilin.fit.planning.memory_estimate import estimate_spare_bytes
from mpilin.linalg.matrix import Layout
from mpilin.linalg.redistribute import redistribute_by_minor
from mpilin.linalg.reshape import compute_starts, transpose_block
from mpilin.linalg.storage.blocks import (
    Block,
    get_major_lengths,
    get_values,
    make_dense,
    make_sparse,
)
from mpilin.parallel import threads
from mpilin.parallel.communicator import Communicator, get_shared_memory_capacity
from mpilin.problem.problem import Problem
from mpilin.solvers.method import ProblemSpec

_X_MEMORY_FRACTION = 0.3  # of a rank's spare memory
_MIN_BATCH_BYTES_PER_ROW = 1000  # memory of the smallest batch of models
# Below this many entries per rank, distributing one model costs more in communication than it saves.
_SMALL_SHARD_ENTRIES = 2_000_000


def convert_to_row_shard(comm: Communicator, shard: Shard) -> None:
    """Redistribute `shard.X` by rows, in place, if it is split by columns. Collective."""
    if shard.is_column_shard:
        bounds = compute_starts(np.array(comm.allgather(shard.local_row_count))).tolist()
        shard.X = transpose_block(redistribute_by_minor(comm, [transpose_block(shard.release_matrix())], bounds))
        shard.first_column = None
        shard.owns_matrix = True


def is_small_problem(spec: ProblemSpec) -> bool:
    """Return whether X has too few entries per rank to be worth distributing one model over all ranks."""
    return spec.statistics.entry_count < _SMALL_SHARD_ENTRIES * spec.rank_count


def choose_group_count(comm: Communicator, spec: ProblemSpec, model_count: int) -> int:
    """Return the largest divisor of `comm.size` for which every group's copy of X fits in memory. Collective.

    Unless the problem is small, the result is at most `model_count`, so that no group is idle.
    """
    statistics = spec.statistics
    hosts = comm.shared_memory_domains
    shared_capacity_bytes = -comm.allreduce_max(-get_shared_memory_capacity())
    shard_bytes = (statistics.entry_count * statistics.bytes_per_entry) / comm.size
    spare_bytes = estimate_spare_bytes(spec)

    def has_memory_for(group_count: int) -> bool:
        pools = [hosts[start : start + group_count] for start in range(0, len(hosts), group_count)]
        sharing_rank_count = min(pool.count(host) for pool in pools for host in set(pool))
        host_bytes = shard_bytes * group_count * max(map(hosts.count, set(hosts))) / sharing_rank_count
        # --memory bounds a rank's RSS, including shared pages.
        is_shared = host_bytes <= shared_capacity_bytes and not spec.options.memory
        rank_bytes = (
            shard_bytes * group_count / (sharing_rank_count if is_shared else 1)
            + spec.thread_count * _MIN_BATCH_BYTES_PER_ROW * statistics.row_count * group_count / comm.size
        )
        return rank_bytes <= _X_MEMORY_FRACTION * spare_bytes

    max_group_count = comm.size if is_small_problem(spec) else min(model_count, comm.size)
    return next(
        (
            group_count
            for group_count in range(max_group_count, 1, -1)
            if comm.size % group_count == 0 and has_memory_for(group_count)
        ),
        1,
    )


class RankGroups:
    """A partition of `world` into `group_count` groups, each with a copy of the data.

    The constructor and the methods that exchange data are collective on all ranks. The communicators and the shared
    arrays are valid until `stack` closes.
    """

    def __init__(self, world: Communicator, group_count: int, stack: ExitStack) -> None:
        self.world = world
        self.group_count = group_count
        self.group_index = world.rank % group_count
        self._stack = stack
        self.pool_comm = (
            stack.enter_context(world.split(world.rank // group_count)) if group_count > 1 else Communicator()
        )
        self.comm = stack.enter_context(world.split(self.group_index)) if group_count > 1 else world

    @property
    def thread_count(self) -> int:
        """The number of threads that can fit separate models on every rank. Collective."""
        return int(-self.world.allreduce_max(-threads.get_thread_count())) if self.comm.size == 1 else 1

    def format_description(self) -> str:
        """Return a phrase for the log that says how the work is divided among the ranks."""
        if self.group_count == 1:
            return "split by rows"
        return f"divided among {self.group_count} " + (
            "ranks" if self.comm.size == 1 else f"groups of {self.comm.size} ranks"
        )

    def allgather_rows(self, row_values: np.ndarray) -> np.ndarray:
        """Return the concatenation of `row_values` over this rank's pool. Collective."""
        return self.pool_comm.allgatherv(row_values)

    def allgather_shared(self, array: np.ndarray) -> np.ndarray:
        """Return the concatenation of `array` over this rank's pool, in shared memory if possible. Collective."""
        return self._stack.enter_context(self.pool_comm.allgatherv_shared(array))

    def allgather_block(self, block: Block) -> Block:
        """Return the concatenation of `block` over this rank's pool, along the major axis. Collective."""
        if self.group_count == 1:
            return block
        if block.is_dense:
            return make_dense(self.allgather_shared(block.values))
        starts = compute_starts(self.allgather_rows(get_major_lengths(block)))
        values = get_values(block)
        return make_sparse(
            starts,
            self.allgather_shared(block.indices),
            None if values is None else self.allgather_shared(values),
            block.minor_size,
        )

    def build_group_problem(self, problem: Problem, layout: Layout) -> Problem:
        """Return the group's copy of `problem`, with `layout`. Collective.

        `problem` must be split by rows, with its columns in their input order.
        """
        matrix = problem.matrix
        layout = Layout(layout.split, layout.is_column_major)
        if self.group_count == 1 and layout == matrix.layout:
            return problem
        if layout.is_column_major and self.comm.size == 1:
            block = self.allgather_block(matrix.gather_full_columns()[0])
        else:
            block = self.allgather_block(matrix.get_row_major_block())
            block = transpose_block(block) if layout.is_column_major else block
        return replace(
            problem,
            matrix=type(matrix)(self.comm, block, layout, matrix.feature_ids, matrix.feature_count),
            labels=problem.labels.map_row_vectors(self.allgather_rows),
            offset=None if problem.offset is None else self.allgather_rows(problem.offset),
            design=self.allgather_rows(problem.design),
            imputed_cells=problem.imputed_cells and problem.imputed_cells.map_rows(self.allgather_rows),
        )
