"""Selection of the coordinates that a sweep updates, and construction of their records."""

from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from mpilin.linalg.column_statistics import ColumnStatistics
from mpilin.linalg.matrix import Matrix
from mpilin.linalg.reshape import to_dense_array
from mpilin.linalg.storage.blocks import Block, get_major_lengths, get_major_size, get_value_dtype, make_dense
from mpilin.problem.objective import Direction, Point
from mpilin.problem.penalty import EntryPenalty
from mpilin.solvers.coordinate.update import COORDINATE_DTYPE


class CoordinateGroup(NamedTuple):
    """The active coordinates of one output whose columns are stored in one block."""

    block: Block
    features: np.ndarray
    coordinates: np.ndarray
    penalty: EntryPenalty
    lengths: np.ndarray  # stored entries per column


_DENSE_COLUMN_CACHE: WeakKeyDictionary[Matrix, tuple[np.ndarray, Block]] = WeakKeyDictionary()


def _extract_dense_columns(matrix: Matrix) -> tuple[np.ndarray, Block]:
    """Return the indices of the columns that are at least half full, and a dense block of them for centring.

    No sparser column can be nearly collinear with the intercept, and the copy is no larger than the sparse form.
    """
    block = matrix.get_column_major_block()
    if matrix.is_dense:
        return np.arange(get_major_size(block)), block
    if matrix not in _DENSE_COLUMN_CACHE:
        columns = np.flatnonzero(2 * get_major_lengths(block) >= block.minor_size)
        _DENSE_COLUMN_CACHE[matrix] = columns, make_dense(to_dense_array(block, columns, dtype=get_value_dtype(block)))
    return _DENSE_COLUMN_CACHE[matrix]


def to_output_major(array: np.ndarray) -> np.ndarray:
    """Return a view of `array` with shape (outputs, n), given shape (n,) or (n, outputs)."""
    return array[None] if array.ndim == 1 else array.T


def build_working_set(
    point: Point, statistics: ColumnStatistics, last_direction: Direction | None
) -> list[list[CoordinateGroup]]:
    """Return the groups of active coordinates for each output. Collective.

    Shrinking excludes each zero coefficient that neither the gradient nor the momentum `last_direction` would change.
    """
    objective = point.objective
    centres = point.compute_column_moments().centre
    matrix = objective.matrix
    penalty = objective.penalty
    total_weight = objective.loss.weight.sum()

    def build_group(
        block: Block, columns: np.ndarray, features: np.ndarray, output: int, is_centred: bool
    ) -> CoordinateGroup:
        mean, variance, low, high = (statistic[features] for statistic in statistics[:4])
        coordinates = np.zeros(len(features), COORDINATE_DTYPE)
        centre = np.clip(centres[features], low, high) if is_centred else 0.0  # clipping centres a constant to 0
        coordinates["column"] = columns
        coordinates["centre"] = centre
        coordinates["max_deviation"] = np.maximum(high - centre, centre - low)
        coordinates["centred_squares"] = np.where(
            coordinates["max_deviation"] > 0, total_weight * (variance + (mean - centre) ** 2), 0
        )
        coordinates["penalty_index"] = np.arange(len(features))
        entry_penalty = penalty.make_entry_penalty(features * objective.loss.output_count + output)
        return CoordinateGroup(block, features, coordinates, entry_penalty, get_major_lengths(block, columns))

    is_active = (point.w != 0) | (np.abs(point.loss_gradient) > penalty.lasso)
    if last_direction:
        is_active |= last_direction.w != 0
    groups_by_output: list[list[CoordinateGroup]] = []
    for output, output_mask in enumerate(to_output_major(is_active)):
        groups = []
        if objective.is_centred:
            dense_features, block = _extract_dense_columns(matrix)
            columns = np.flatnonzero(output_mask[dense_features])
            groups.append(build_group(block, columns, dense_features[columns], output, is_centred=True))
            output_mask[dense_features] = False
        other_features = np.flatnonzero(output_mask)
        groups.append(
            build_group(matrix.get_column_major_block(), other_features, other_features, output, is_centred=False)
        )
        groups_by_output.append([group for group in groups if len(group.features)])
    return groups_by_output
