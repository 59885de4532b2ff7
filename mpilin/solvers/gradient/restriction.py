"""Restriction of the objective to the active columns under l1, or to the rows where the loss has curvature."""

import math
import sys
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from mpilin.parallel import threads
from mpilin.problem.loss import MarginLoss, get_curvature_growth
from mpilin.problem.objective import Objective, Point
from mpilin.solvers.dual.sweep import mark_active_rows
from mpilin.solvers.working_set import WorkingSetRule

MAX_COPY_FRACTION = 0.35  # of X; copying costs several passes, which a larger submatrix would not recover
_WORKING_SET_RULE = WorkingSetRule(threshold=0.8, base_size=sys.maxsize, growth=0)  # `MAX_COPY_FRACTION` is the limit
_MAX_OVERSIZE_FACTOR = 2  # the submatrix is rebuilt if it has more than this multiple of the required columns


class Restriction(NamedTuple):
    """An objective over a subset of the features or rows of X; None means all of them."""

    objective: Objective
    features: np.ndarray | None = None  # indices into w
    rows: np.ndarray | None = None


def restrict_to_columns(point: Point, previous_features: np.ndarray | None) -> Restriction:
    """Return the objective over the active and nearly active features, or all if there are too many. Collective.

    `previous_features` is reused while it includes every active or violating feature and is not oversized.
    """
    objective = point.objective
    matrix = point.objective.matrix
    screening_scores = objective.compute_screening_scores(point.w, point.loss_gradient) / objective.penalty.l1
    features = _WORKING_SET_RULE.select_indices(screening_scores, 1.0)
    if previous_features is not None:
        missing_count = np.count_nonzero(screening_scores > 1) - np.count_nonzero(
            screening_scores[previous_features] > 1
        )
        missing_count, excess_count = point.vector_comm.allreduce_sums(
            missing_count, len(previous_features) - _MAX_OVERSIZE_FACTOR * len(features)
        )
        features = features if missing_count or excess_count > 0 else previous_features
    if point.vector_comm.allreduce_sum(matrix.column_lengths[features].sum()) > MAX_COPY_FRACTION * matrix.entry_count:
        return Restriction(objective)
    return Restriction(objective.restrict_features(features), features)


def restrict_to_rows(point: Point, margin_radius: float) -> Restriction:
    """Return the objective over the rows whose loss derivative varies within `margin_radius`. Collective.

    There is no restriction if the loss has no linear segment, or if more than `MAX_COPY_FRACTION` of the rows qualify.
    """
    objective = point.objective
    loss = point.objective.loss
    if not (
        isinstance(loss, MarginLoss)
        and math.isinf(get_curvature_growth(loss.pointwise_loss))
        and math.isfinite(margin_radius)
    ):
        return Restriction(objective)
    is_active = np.empty(len(loss.y), bool)
    threads.map_slices(
        mark_active_rows,
        (loss.y, loss.weight, point.derivatives.loss_derivative, point.margins, is_active),
        loss.pointwise_loss,
        margin_radius,
    )
    rows = np.flatnonzero(is_active)
    if objective.matrix.row_comm.allreduce_sum(len(rows)) > MAX_COPY_FRACTION * objective.matrix.row_count:
        return Restriction(objective)
    offset = None if objective.offset is None else objective.offset[rows]
    restricted_objective = replace(
        objective, matrix=objective.matrix.with_rows(rows), loss=loss.select_rows(rows), offset=offset
    )
    return Restriction(restricted_objective, rows=rows)
