"""Tables of model performance by class, by prediction decile and by risk group."""

from collections.abc import Iterator

import numpy as np

from mpilin.metrics.breakdown import Breakdown, ClassTotals, DecileTotals, RiskGroups
from mpilin.model.table import TextTable, format_name, format_number

_MAX_CLASSES = 30


def _format_weight(weight: float) -> str:
    return f"{weight:,.0f}" if weight >= 10 else f"{weight:.2g}"


def _build_precision_recall_table(class_totals: ClassTotals, classes: np.ndarray) -> TextTable:
    with np.errstate(invalid="ignore"):
        precision = class_totals.right / class_totals.predicted
        recall = class_totals.right / class_totals.actual
        f1 = 2 * class_totals.right / (class_totals.predicted + class_totals.actual)
    rows = [
        [
            format_name(classes[class_index]),
            _format_weight(class_totals.actual[class_index]),
            *(format_number(values[class_index], ".3f") for values in (precision, recall, f1)),
        ]
        for class_index in np.sort(np.argsort(-class_totals.actual, kind="stable")[:_MAX_CLASSES])
    ]
    note = "precision: correct / predicted rows of a class; recall: correct / actual rows of a class"
    if len(classes) > _MAX_CLASSES:
        note += f"; the {_MAX_CLASSES} most frequent of {len(classes):,} classes"
    return TextTable(["class", "rows", "precision", "recall", "F1"], rows, note=note)


def _build_decile_table(deciles: DecileTotals) -> TextTable:
    weight, expected, actual = (np.append(sums[::-1], sums.sum()) for sums in deciles[:3])
    names = [*map(str, range(1, len(weight))), "all"]
    with np.errstate(invalid="ignore", divide="ignore"):
        columns = {"expected": (expected / weight, ".4g"), "actual": (actual / weight, ".4g")}
        if deciles.has_lift:
            columns["actual / expected"] = actual / expected, ".2f"
            columns["lift"] = actual / weight / (actual[-1] / weight[-1]), ".2f"
    rows = [
        [
            name,
            _format_weight(weight[group_index]),
            *(format_number(values[group_index], format_spec) for values, format_spec in columns.values()),
        ]
        for group_index, name in enumerate(names)
    ]
    note = "means by decile of the prediction, highest first"
    if deciles.has_lift:
        note += "; lift: a group's actual mean divided by that of all rows"
    return TextTable(["group", "rows", *columns], rows, note=note)


def make_risk_group_names(group_count: int) -> list[str]:
    """Return display names for `group_count` risk groups, from the lowest risk to the highest."""
    if group_count == 1:
        return ["all"]
    return ["1 (lowest)", *map(str, range(2, group_count)), f"{group_count} (highest)"]


def _build_risk_table(groups: RiskGroups) -> TextTable:
    rows = []
    for group_index, name in enumerate(make_risk_group_names(len(groups.weight))):
        times_past_median = groups.times[groups.survival[group_index] <= 0.5 + 1e-12]
        median = f"{times_past_median[0]:.4g}" if len(times_past_median) else "not reached"
        rows.append(
            [name, _format_weight(groups.weight[group_index]), _format_weight(groups.events[group_index]), median]
        )
    note = "by quartile of the predicted risk; the median is the time by which half have had the event"
    return TextTable(["risk group", "rows", "events", "median time"], rows, note=note)


def build_tables(breakdown: Breakdown, classes: np.ndarray | None) -> Iterator[TextTable]:
    """Yield the precision and recall, decile and risk-group tables for which `breakdown` has data."""
    if breakdown.by_class and classes is not None:
        yield _build_precision_recall_table(breakdown.by_class, classes)
    if breakdown.tenths:
        yield _build_decile_table(breakdown.tenths)
    if breakdown.risk_groups:
        yield _build_risk_table(breakdown.risk_groups)
