"""Results of a scaling study, as a text table and as JSON.

A point is measured, simulated (run oversubscribed, and timed by its critical path) or extrapolated (not run).
"""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from mpilin.parallel.costs import CLUSTER_LINK, NetworkLink
from mpilin.scaling.forecast import ScalingForecast
from mpilin.scaling.runs import RunMeasurement

ScalingPoint = dict[str, Any]

_MAX_RANKS = 1 << 16  # upper limit of the search for the fastest rank count


def resolve_link(
    runs: Sequence[RunMeasurement], latency_microseconds: float | None, bandwidth_gigabits: float | None
) -> NetworkLink:
    """Return the network latency and bandwidth to assume in predictions.

    User values take precedence, then a link measured between hosts, then `CLUSTER_LINK`, a fast network. A link
    measured within one host is ignored, because it does not involve the network.
    """
    measured_links = [run.link for run in runs if run.link and run.hosts > 1 and not run.oversubscribed]
    latency, bandwidth = measured_links[-1] if measured_links else CLUSTER_LINK
    return NetworkLink(
        latency if latency_microseconds is None else latency_microseconds / 1e6,
        bandwidth_gigabits * 1e9 / 8 if bandwidth_gigabits else bandwidth,
    )


def _build_time_fields(seconds: float, communication_seconds: float) -> ScalingPoint:
    return {
        "seconds": seconds,
        "communicate": communication_seconds,
        "communication_share": communication_seconds / seconds,
    }


class ScalingStudy:
    """The points of a scaling study, with speed-up and efficiency relative to the smallest run.

    Speed-up is a ratio of rows per second, so it applies to both strong and weak scaling. A wall time is compared with
    the smallest run's wall time, and a predicted time with that run's critical path plus communication cost.
    """

    def __init__(
        self, measured_points: Sequence[RunMeasurement], is_weak: bool, link: NetworkLink = CLUSTER_LINK
    ) -> None:
        self._base_run = min(measured_points, key=lambda run: run.worker_count)
        self._is_weak = is_weak
        self._link = link
        self._predicted_base_throughput = self._base_run.rows / self._base_run.predict_times(link)[0]
        self.measured_points = [self._build_measured_point(run) for run in measured_points]
        self.extrapolated_points: list[ScalingPoint] = []
        self.fastest_point: ScalingPoint | None = None
        self.model_parameters: dict[str, float] | None = None

    def _build_measured_point(self, run: RunMeasurement) -> ScalingPoint:
        seconds, communication_seconds = run.estimate_times(self._link)
        point = asdict(run) | {"link": run.link and run.link._asdict()}
        point |= {"predicted": run.oversubscribed, "elapsed": run.seconds, "disturbed": run.is_disturbed}
        if run.oversubscribed or self._base_run.oversubscribed:
            speedup_fields = self._compute_speedup_fields(
                run.worker_count, run.rows / run.predict_times(self._link)[0], self._predicted_base_throughput
            )
        else:
            speedup_fields = self._compute_speedup_fields(
                run.worker_count, run.rows / run.seconds, self._base_run.rows / self._base_run.seconds
            )
        return point | _build_time_fields(seconds, communication_seconds) | speedup_fields

    def _compute_speedup_fields(self, worker_count: int, throughput: float, base_throughput: float) -> ScalingPoint:
        speedup = throughput / base_throughput
        return {"speedup": speedup, "efficiency": speedup * self._base_run.worker_count / worker_count}

    def predict(self, forecast: ScalingForecast, rank_counts: Sequence[int], row_count: int | None) -> None:
        """Set `forecast` to points extrapolated to `rank_counts`, for `row_count` rows (None: the smallest run's).

        Also sets `model_parameters` and, for strong scaling, `fastest_point`.
        """
        thread_count = forecast.reference_run.threads
        base_run = self._base_run
        link = self._link
        # With `row_count`, the baseline is the predicted time for that many rows in the smallest configuration.
        base_throughput = (
            row_count / forecast.predict(base_run.ranks, base_run.threads, row_count, link)[0]
            if row_count
            else self._predicted_base_throughput
        )

        def predict_point(rank_count: int) -> ScalingPoint:
            scaled_row_count = (row_count or base_run.rows) * (
                rank_count * thread_count // base_run.worker_count if self._is_weak else 1
            )
            seconds, communication_seconds = forecast.predict(rank_count, thread_count, scaled_row_count, link)
            configuration = {"ranks": rank_count, "threads": thread_count, "rows": scaled_row_count, "predicted": True}
            return (
                configuration
                | _build_time_fields(seconds, communication_seconds)
                | self._compute_speedup_fields(rank_count * thread_count, scaled_row_count / seconds, base_throughput)
            )

        self.extrapolated_points = [predict_point(rank_count) for rank_count in rank_counts]
        self.model_parameters = {
            "serial": forecast.serial_seconds,
            "seconds_per_row": forecast.seconds_per_row,
            **link._asdict(),
        }
        if not self._is_weak:
            candidates = (predict_point(1 << power) for power in range(_MAX_RANKS.bit_length()))
            self.fastest_point = min(candidates, key=lambda candidate: candidate["seconds"])

    def to_json(self) -> dict[str, Any]:
        """Return the scaling type, measured points and predictions as a JSON-serialisable dictionary."""
        scaling_type = "weak" if self._is_weak else "strong"
        prediction = (
            {"model": self.model_parameters, "points": self.extrapolated_points, "best": self.fastest_point}
            if self.model_parameters
            else None
        )
        return {"scaling": scaling_type, "measured": self.measured_points, "prediction": prediction}

    def format_table(self) -> str:
        """Return a text table with one line per point, followed by notes on its interpretation."""
        lines = ["ranks threads           rows   seconds  speed-up  efficiency  communicating"]
        for point in self.measured_points:
            plan_text = f"{point['solver']} by {point['split']}, {point['iterations']} iterations"
            plan_text = ", ".join([plan_text, *(flag for flag in ("streamed", "disturbed") if point[flag])])
            lines.append(
                _format_row(point, f"predicted by simulated run: {plan_text}" if point["predicted"] else plan_text)
            )
        lines += [_format_row(point, "predicted by extrapolation") for point in self.extrapolated_points]
        return "\n".join(lines + self._build_notes())

    def _build_notes(self) -> list[str]:
        notes = []
        if any(point["predicted"] for point in self.measured_points):
            notes.append("A simulated run is oversubscribed; its time is its critical path plus communication cost.")
            notes.append("A predicted speed-up is relative to the smallest run's critical path, not its wall time.")
        if any(point["disturbed"] for point in self.measured_points):
            notes.append(
                "A disturbed run waited for cores that other processes were using, so speed-ups that use its wall "
                "time are unreliable; repeat the study on idle hosts."
            )
        if len({point["streamed"] for point in self.measured_points}) > 1:
            notes.append("Only some runs streamed X from disk, so the speed-up includes the gain from more memory.")
        if self.model_parameters:
            link_text = f"{1e6 * self._link.latency:,.1f} us and {8e-9 * self._link.bandwidth:.3g} Gbit/s per rank"
            notes.append(f"Predictions assume {link_text}; give --latency and --bandwidth for another network.")
            if (
                self.model_parameters["seconds_per_row"] * self._base_run.rows / self._base_run.worker_count
                < self.model_parameters["serial"]
            ):
                notes.append("Most of this job's time is serial; predict from a larger job if possible.")
        if self.fastest_point:
            limit_suffix = " or more" if self.fastest_point["ranks"] == _MAX_RANKS else ""
            notes.append(
                f"Predicted to be fastest: {self.fastest_point['ranks']:,} ranks{limit_suffix}, "
                f"in {self.fastest_point['seconds']:.3g} s."
            )
        return notes


def _format_row(point: ScalingPoint, note: str) -> str:
    template = (
        "{ranks:5} {threads:7} {rows:14,} {seconds:9.3f} {speedup:9.2f} {efficiency:11.0%} {communication_share:14.0%}"
    )
    return f"{template.format(**point)}  {note}"
