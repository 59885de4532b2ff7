"""The scheduler, which runs queues of models on workers, and owns their signals, history and checkpoints.

A worker is a group of ranks or, if each group is one rank, a thread. A single worker can stop after any iteration.
Several run in timed rounds, and exchange their results after each.
"""

from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from mpilin.clock import WORK_CLOCK
from mpilin.fit.run import Arrays, Run, Snapshot
from mpilin.fit.scheduling.groups import RankGroups
from mpilin.parallel import threads
from mpilin.parallel.communicator import Communicator

T = TypeVar("T")
_ROUND_SECONDS = 5.0  # work between chances to stop or checkpoint; each round ends by waiting for the slowest rank
_MESSAGE_BYTES = 1 << 21  # limit on one allgather, which each rank may exceed by one item. Pickling copies the message


class Progress(NamedTuple):
    """What a worker has done since its previous item."""

    history_rows: Sequence[dict[str, Any]] = ()
    results: Arrays | None = None  # for `Run.results`
    solver_names: Sequence[str] = ()


def _allgather_items(comm: Communicator, local_items: list[Progress]) -> Iterator[Progress]:
    """Yield the `local_items` of all ranks. Collective."""
    pending = deque(local_items)
    while True:
        message = []
        message_bytes = 0
        while pending and message_bytes * comm.size < _MESSAGE_BYTES:
            message.append(pending.popleft())
            message_bytes += sum(array.nbytes for array in (message[-1].results or {}).values())
        messages, pending_counts = zip(*comm.allgather((message, len(pending))), strict=True)
        yield from (item for message in messages for item in message)
        if not any(pending_counts):
            return


class Scheduler:
    """The workers of a fit: `thread_count` in each of `groups`. Every method is collective."""

    def __init__(self, run: Run, groups: RankGroups, thread_count: int) -> None:
        self._run = run
        self.groups = groups
        self.thread_count = thread_count
        self.worker_count = groups.group_count * thread_count

    def assign_tasks(self, tasks: Sequence[T]) -> list[Sequence[T]]:
        """Return the tasks of each of this rank's workers, which take `tasks` in turn. Not collective."""
        worker_indices = range(self.groups.group_index, self.worker_count, self.groups.group_count)
        return [tasks[index :: self.worker_count] for index in worker_indices if index < len(tasks)]

    def _iterate_rounds(self, queues: Sequence[Iterator[Progress]]) -> Iterator[list[Progress]]:
        """Yield all workers' items after each round. The first takes one item each, so a brief run makes progress."""
        world = self.groups.world
        group_comm = self.groups.comm
        round_seconds = 0.0

        def process_queue(queue_index: int) -> list[Progress]:
            items = []
            start_time = WORK_CLOCK.get_seconds()
            with np.errstate(all="ignore"):  # a trial step may overflow
                for item in queues[queue_index]:
                    items.append(item)
                    if group_comm.allreduce_max(WORK_CLOCK.get_seconds() - start_time >= round_seconds):
                        break
            return items

        while True:
            local_items = [item for items in threads.run_partitions(process_queue, len(queues)) for item in items]
            if not (items := list(_allgather_items(world, [] if group_comm.rank else local_items))):
                return
            yield items
            round_seconds = _ROUND_SECONDS

    def run_queues(
        self,
        queues: Sequence[Iterator[Progress]],
        take_snapshot: Callable[[], Snapshot],
        summarise_round: Callable[[], dict[str, Any]] | None = None,
    ) -> None:
        """Exhaust `queues`, one for each of this rank's workers, and add all workers' results to the run.

        `summarise_round` returns one history row to record instead of the items' own.
        """
        run = self._run

        def iterate_history() -> Generator[list[dict[str, Any]], None, None]:
            single_items = ([item] for queue in queues for item in queue)
            for items in self._iterate_rounds(queues) if self.worker_count > 1 else single_items:
                for item in items:
                    run.results.update(item.results or {})
                    for solver_name in item.solver_names:
                        run.record_fallback(solver_name)
                if (
                    rows := [summarise_round()]
                    if summarise_round
                    else [row for item in items for row in item.history_rows]
                ):
                    yield rows

        run.run_iterations(iterate_history(), {}, take_snapshot)
