"""Cost model for a run with one core per thread: its critical path plus its communication time."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from mpilin.clock import WORK_CLOCK
from mpilin.parallel.transport import Transport

MAX_BUFFERED_SUPERSTEPS = 1 << 12  # reducing the buffer across ranks costs one extra allreduce


class NetworkLink(NamedTuple):
    """The latency and bandwidth of the interconnect between ranks."""

    latency: float  # seconds
    bandwidth: float  # bytes per second per rank

    def estimate_seconds(self, rank_count: int, collective_count: float, traffic_bytes: float) -> float:
        """Return the time of `collective_count` collectives whose busiest rank transfers `traffic_bytes` in total."""
        return collective_count * self.latency * math.log2(rank_count) + traffic_bytes / self.bandwidth


CLUSTER_LINK = NetworkLink(5e-6, 3e9)  # one rank's share of a fast network


def predict_seconds(summary: Mapping[str, Any], link: NetworkLink = CLUSTER_LINK) -> float:
    """Predict the time on `link` of the fit that `summary` describes, ignoring memory bandwidth and congestion."""
    communication_seconds = link.estimate_seconds(
        summary["ranks"], summary["collectives"], sum(summary["traffic"].values())
    )
    return float(summary["seconds"]["critical_path"] + communication_seconds)


class CriticalPath:
    """The sum of the slowest rank's work time in each superstep, which is an interval between collectives."""

    def __init__(self, transport: Transport) -> None:
        self._transport = transport
        self._superstep_seconds: list[float] = []
        self._total_seconds = 0.0
        self.superstep_start = WORK_CLOCK.get_seconds()  # on this rank's work clock

    def finish_superstep(self, now: float) -> None:
        """End the current superstep at work-clock time `now`. Collective, but sends only when the buffer is full."""
        self._superstep_seconds.append(now - self.superstep_start)
        self.superstep_start = now
        if len(self._superstep_seconds) == MAX_BUFFERED_SUPERSTEPS:
            self.compute_seconds()

    def compute_seconds(self) -> float:
        """Return the critical-path time of all finished supersteps. Collective."""
        max_seconds = np.array(self._superstep_seconds)
        self._transport.allreduce(max_seconds, "MAX")
        self._superstep_seconds.clear()
        self._total_seconds += float(max_seconds.sum())
        return self._total_seconds
