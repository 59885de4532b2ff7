"""Model performance by class, by decile of the prediction or by risk group, using the row weights."""

from dataclasses import replace
from typing import Any, NamedTuple

import h5py
import numpy as np

from mpilin.data.labels import Labels
from mpilin.metrics.binning import compute_quantiles, sum_by_bin, sum_by_quantile
from mpilin.metrics.scoring import Prediction
from mpilin.parallel.communicator import Communicator
from mpilin.problem.tied_times import merge_near_ties

_RISK_GROUP_COUNT = 4
_MAX_TIME_POINTS = 400  # per survival curve; a step is then narrower than the plotted line


class ClassTotals(NamedTuple):
    """The total row weight per class, for actual labels, predicted labels and correct predictions (`right`)."""

    actual: np.ndarray
    predicted: np.ndarray
    right: np.ndarray


class DecileTotals(NamedTuple):
    """Weighted sums per decile of the prediction, in ascending order. Tied predictions share a decile."""

    weight: np.ndarray
    expected: np.ndarray  # weighted sum of the predictions
    actual: np.ndarray  # weighted sum of the labels
    # whether the labels are non-negative amounts, such as counts or costs, so that shares are meaningful
    has_lift: bool


class RiskGroups(NamedTuple):
    """Weights, events and survival curves per quartile of predicted risk, in ascending order."""

    weight: np.ndarray
    events: np.ndarray
    times: np.ndarray
    survival: np.ndarray  # groups x times, Kaplan-Meier estimates; NaN once a group has no rows at risk


class Breakdown(NamedTuple):
    """The row count and at most one of the three breakdowns, depending on the model type."""

    rows: int
    by_class: ClassTotals | None = None
    tenths: DecileTotals | None = None
    risk_groups: RiskGroups | None = None

    def write(self, group: h5py.Group) -> None:
        """Write the row count as an attribute of `group`, and each breakdown that is present as a subgroup."""
        group.attrs["rows"] = self.rows
        for name in _SECTION_CLASSES:
            if section := getattr(self, name):
                group.create_group(name).update(section._asdict())

    @classmethod
    def read(cls, group: h5py.Group) -> "Breakdown":
        """Return the breakdown that `write` stored in `group`."""
        sections = {
            name: section_class(*(group[name][field][()] for field in section_class._fields))
            for name, section_class in _SECTION_CLASSES.items()
            if name in group
        }
        return cls(int(group.attrs["rows"]), **sections)


_SECTION_CLASSES: dict[str, Any] = {"by_class": ClassTotals, "tenths": DecileTotals, "risk_groups": RiskGroups}


def _compute_class_totals(comm: Communicator, predicted: np.ndarray, labels: Labels, class_count: int) -> ClassTotals:
    actual = sum_by_bin(comm, labels.values + 1, labels.weight, class_count + 1)[1:]
    weights = (labels.weight, labels.weight * (predicted == labels.values))
    return ClassTotals(actual, *(sum_by_bin(comm, predicted, weight, class_count) for weight in weights))


def _compute_decile_totals(comm: Communicator, predicted: np.ndarray, labels: Labels) -> DecileTotals:
    has_lift = not comm.allreduce_sum((labels.values < 0).sum()) and comm.allreduce_sum(labels.values.sum()) > 0
    weight, expected, actual = sum_by_quantile(comm, predicted, labels.values, labels.weight, 10)
    return DecileTotals(weight, expected, actual, has_lift)


def _compute_risk_groups(comm: Communicator, risk: np.ndarray, labels: Labels) -> RiskGroups:
    """Return the Kaplan-Meier curves per quartile of `risk`. Collective.

    If there are very many distinct times, each is rounded up to one of `_MAX_TIME_POINTS` quantiles.
    """
    assert labels.event is not None
    labels = replace(labels, values=merge_near_ties(comm, labels.values, labels.weight))
    risk_edges = compute_quantiles(comm, risk, _RISK_GROUP_COUNT)
    max_time = comm.allreduce_max(labels.values.max(initial=0))
    times = np.union1d(compute_quantiles(comm, labels.values, _MAX_TIME_POINTS), [max_time])
    shape = (len(risk_edges) + 1, len(times))
    cells = np.searchsorted(risk_edges, risk) * len(times) + np.searchsorted(times, labels.values)
    exit_weight, events = (
        sum_by_bin(comm, cells, weight, shape[0] * shape[1]).reshape(shape)
        for weight in (labels.weight, labels.weight * labels.event)
    )
    at_risk = np.cumsum(exit_weight[:, ::-1], axis=1)[:, ::-1]
    survival = np.cumprod(1 - events / np.where(at_risk > 0, at_risk, np.nan), axis=1)
    is_nonempty = at_risk[:, 0] > 0
    return RiskGroups(at_risk[is_nonempty, 0], events[is_nonempty].sum(axis=1), times, survival[is_nonempty])


def compute_breakdown(comm: Communicator, labels: Labels, prediction: Prediction) -> Breakdown:
    """Return the breakdown that applies to `labels`, over rows with weight and a finite prediction. Collective."""
    is_included = (labels.weight > 0) & np.isfinite(prediction.values)
    row_count = int(comm.allreduce_sum(is_included.sum()))
    labels = labels.map_row_vectors(lambda values: values[is_included])
    predicted = prediction.values[is_included]
    if not row_count:
        return Breakdown(0)
    if labels.classes is not None:
        return Breakdown(row_count, by_class=_compute_class_totals(comm, predicted, labels, len(labels.classes)))
    if labels.event is not None:
        return Breakdown(row_count, risk_groups=_compute_risk_groups(comm, predicted, labels))
    return Breakdown(row_count, tenths=_compute_decile_totals(comm, predicted, labels))
