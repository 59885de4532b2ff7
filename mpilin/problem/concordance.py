"""Harrell's concordance index: the fraction of comparable pairs in which the earlier event has the higher margin."""

import numpy as np

from mpilin.data.labels import Labels
from mpilin.jit.compile import exact_kernel
from mpilin.parallel.communicator import Communicator
from mpilin.problem.risk_sets import encode_strata


@exact_kernel
def _sum_weights_below(
    margin_ranks: np.ndarray,
    weight: np.ndarray,
    survivor_counts: np.ndarray,
    rank_bounds: np.ndarray,
    event_weight: np.ndarray,
) -> np.ndarray:
    """Return, for each column of `rank_bounds`, the weight of the (event, survivor) pairs below that bound.

    The survivors of event e are the first `survivor_counts[e]` rows. A pair counts if the survivor's entry of
    `margin_ranks` is less than the event's bound.
    """
    # Fenwick tree of the survivors' weights, indexed by margin rank.
    tree = np.zeros(len(margin_ranks) + 1)
    totals = np.zeros(rank_bounds.shape[1])
    inserted_count = 0
    for event in range(len(rank_bounds)):
        for row in range(inserted_count, survivor_counts[event]):
            node = margin_ranks[row] + 1
            while node < len(tree):
                tree[node] += weight[row]
                node += node & -node
        inserted_count = survivor_counts[event]
        for bound_index in range(rank_bounds.shape[1]):
            node = rank_bounds[event, bound_index]
            prefix_sum = 0.0
            while node > 0:
                prefix_sum += tree[node]
                node -= node & -node
            totals[bound_index] += event_weight[event] * prefix_sum
    return totals


def compute_concordance(comm: Communicator, labels: Labels, margins: np.ndarray) -> float | None:
    """Return the weighted concordance within strata, or None if no pair is comparable. Collective.

    Tied margins count 1/2. Each rank sends its rows to every other rank in turn.
    """
    assert labels.event is not None
    weighted_rows = np.flatnonzero(labels.weight > 0)
    time = labels.values[weighted_rows]
    weight = labels.weight[weighted_rows]
    is_event = labels.event[weighted_rows] > 0
    # Complex numbers sort lexicographically: by stratum, then by margin.
    keys = encode_strata(comm, labels.strata, len(margins))[weighted_rows] + 1j * margins[weighted_rows]
    # A row censored at the time of an event counts as surviving that event.
    exit_times = np.where(is_event, time, np.nextafter(time, np.inf))
    key_order = np.argsort(keys)
    time_order = np.argsort(-exit_times)
    margin_ranks = np.empty(len(keys))
    margin_ranks[key_order] = np.arange(len(keys))
    records = np.column_stack([-exit_times[time_order], margin_ranks[time_order], weight[time_order]])
    event_rows = time_order[is_event[time_order]]
    event_keys = keys[event_rows]
    strata = keys[event_rows].real
    totals = np.zeros(4)
    for destination, source in comm.iterate_peer_pairs():
        remote_keys = comm.sendrecv(keys[key_order], destination, source)
        negated_times, remote_margin_ranks, remote_weights = comm.sendrecv(records, destination, source).T
        remote_strata = np.ascontiguousarray(remote_keys.real)
        rank_bounds = [
            np.searchsorted(remote_strata, strata, "left"),
            np.searchsorted(remote_keys, event_keys, "left"),
            np.searchsorted(remote_keys, event_keys, "right"),
            np.searchsorted(remote_strata, strata, "right"),
        ]
        survivor_counts = np.searchsorted(negated_times, -time[event_rows], "left")
        totals += _sum_weights_below(
            remote_margin_ranks.astype(np.int64),
            remote_weights.copy(),
            survivor_counts,
            np.column_stack(rank_bounds),
            weight[event_rows],
        )
    stratum_start_weight, lower_weight, lower_or_tied_weight, stratum_end_weight = comm.allreduce_sum_inplace(
        totals
    ).tolist()
    pair_weight = stratum_end_weight - stratum_start_weight
    return ((lower_weight + lower_or_tied_weight) / 2 - stratum_start_weight) / pair_weight if pair_weight > 0 else None
