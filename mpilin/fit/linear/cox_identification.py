"""Collinearity detection for the Cox model, which identifies only columns that vary within the events' risk sets."""

from dataclasses import replace

import numpy as np

from mpilin import registry
from mpilin.data.labels import Labels
from mpilin.data.shard import Shard
from mpilin.fit.linear.identification import CollinearityDetector, compute_pivots
from mpilin.linalg.matrix import Matrix
from mpilin.options.training import Options
from mpilin.parallel.communicator import Communicator
from mpilin.problem.hessian import compute_exact_hessian
from mpilin.problem.objective import Objective, Point
from mpilin.problem.unpenalised import UnpenalisedParameters

# Variance within risk sets, relative to the column's total variance, below which it is rounding error.
_CANCELLATION_TOLERANCE = 1e-11
# Relative residual variance above which a preconditioner that ignores risk sets is sufficient.
_NEAR_COLLINEAR_THRESHOLD = 1e-3


class RiskSetCollinearityDetector(CollinearityDetector):
    """A collinearity detector that uses the Hessian of the Cox partial likelihood instead of the Gram matrix."""

    def __init__(self, comm: Communicator, shard: Shard, labels: Labels, options: Options) -> None:
        super().__init__(comm, shard, labels, options)
        self._labels = labels

    def find_collinear_columns(self, matrix: Matrix) -> np.ndarray:
        """Return the base class's result, with the labels in the row layout of `matrix`. Collective."""
        self._labels = self._labels.map_row_vectors(matrix.from_shard)
        return super().find_collinear_columns(matrix)

    def _build_probe_objective(self, matrix: Matrix) -> Objective:
        make_coupled_loss = registry.get_family(self._options.model).make_coupled_loss
        assert make_coupled_loss is not None
        loss = make_coupled_loss(matrix.row_comm, self._labels, self._row_indicator)
        empty_unpenalised = UnpenalisedParameters(matrix.row_comm, loss, np.ones((matrix.local_row_count, 0)), False)
        return replace(super()._build_probe_objective(matrix), loss=loss, unpenalised=empty_unpenalised)

    def _detect_by_cholesky(self, point: Point, order: np.ndarray) -> None:
        comm = point.objective.matrix.comm
        hessian = compute_exact_hessian(point, np.arange(len(point.w)))
        total_curvature = point.vector_comm.allgatherv(point.compute_column_moments().curvature)
        self.is_dropped = (total_curvature == 0) | (hessian.diagonal() <= _CANCELLATION_TOLERANCE * total_curvature)
        order = order[~self.is_dropped[order]]
        pivots = comm.broadcast_if_heterogeneous(compute_pivots(hessian[np.ix_(order, order)]))
        self.is_dropped[order] = pivots == 0
        residual_fractions = (pivots * hessian.diagonal()[order] / total_curvature[order])[pivots > 0]
        self.is_nearly_collinear = bool(comm.allreduce_max((residual_fractions < _NEAR_COLLINEAR_THRESHOLD).any()))
