"""Extrapolation of the solve time to rank counts that were not run.

The critical path is modelled as `serial + parallel * rows / workers`, fitted to the runs by non-negative least squares.
Communication is scaled from the run with the most ranks, so a solver whose iteration count grows with the rank count
will be slower than predicted.
"""

from collections.abc import Sequence

import numpy as np

from mpilin.parallel.costs import NetworkLink
from mpilin.scaling.runs import RunMeasurement


def _estimate_traffic_bytes(run: RunMeasurement, rank_count: int, row_count: float) -> float:
    """Return the bytes that `run` would communicate with `rank_count` ranks and `row_count` rows."""
    row_ratio = row_count / run.rows
    remote_ratio = (1 - 1 / rank_count) / (1 - 1 / run.ranks)
    shared_bytes = run.traffic["shared"] * (row_ratio if run.split == "columns" else 1)
    swapped_bytes = run.traffic["swapped"] * row_ratio * run.ranks / rank_count  # proportional to one shard of X
    return remote_ratio * (shared_bytes + swapped_bytes)


class ScalingForecast:
    """A model of the solve time as a function of the rank, thread and row counts."""

    def __init__(self, runs: Sequence[RunMeasurement]) -> None:
        """Fit the model to `runs`, at least one of which must have more than one rank."""
        from scipy.optimize import nnls  # slow to import

        self.reference_run = max(runs, key=lambda run: run.ranks)
        comparable_runs = [
            run
            for run in runs
            if (run.solver, run.streamed) == (self.reference_run.solver, self.reference_run.streamed)
        ]
        rows_per_worker = np.array([run.rows / run.worker_count for run in comparable_runs])
        seconds = np.array([run.critical_path for run in comparable_runs])
        if np.ptp(rows_per_worker) < 1e-9 * rows_per_worker.max():  # the serial term is not identifiable
            self.serial_seconds = 0.0
            self.seconds_per_row = float(seconds.mean() / rows_per_worker[0])
        else:
            design_matrix = (
                np.column_stack([np.ones(len(rows_per_worker)), rows_per_worker / rows_per_worker.max()])
                / seconds[:, None]
            )
            self.serial_seconds, self.seconds_per_row = (
                nnls(design_matrix, np.ones(len(rows_per_worker)))[0] / [1, rows_per_worker.max()]
            ).tolist()

    def predict(self, rank_count: int, thread_count: int, row_count: float, link: NetworkLink) -> tuple[float, float]:
        """Return the predicted total seconds and the communication seconds included in that total."""
        communication_seconds = link.estimate_seconds(
            rank_count,
            self.reference_run.collectives,
            _estimate_traffic_bytes(self.reference_run, rank_count, row_count),
        )
        return self.serial_seconds + self.seconds_per_row * row_count / (
            rank_count * thread_count
        ) + communication_seconds, communication_seconds
