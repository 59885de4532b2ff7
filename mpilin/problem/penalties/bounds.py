"""The elastic net with box constraints on the coefficients."""

from typing import NoReturn, Self

import numpy as np

from mpilin.linalg import vectors
from mpilin.options.training import Options
from mpilin.parallel.communicator import Communicator
from mpilin.problem.penalties.elastic_net import ElasticNet
from mpilin.problem.penalty import PenaltyStructure


class BoundedElasticNet(ElasticNet):
    """The penalty sum_j lasso_j |w_j| + ridge_j w_j^2 / 2 for lower <= w <= upper, and infinity elsewhere.

    Either bound may be infinite.
    """

    lower: np.ndarray  # shaped like w
    upper: np.ndarray
    _has_infinite_bound: bool  # on any rank, and before any `select_features`

    @classmethod
    def matches_options(cls, options: Options) -> bool:
        """Return whether `options` set a lower or an upper bound."""
        return options.has_bounds

    @classmethod
    def from_scales(cls, lasso_scale: np.ndarray, ridge_scale: np.ndarray, structure: PenaltyStructure) -> Self:
        """Build the penalty with l1 = l2 = 0 and the bounds of `structure`, broadcast over the outputs."""
        penalty = cls(0, 0, lasso_scale, ridge_scale)
        assert structure.lower is not None and structure.upper is not None
        penalty.lower = np.broadcast_to(vectors.align_rows(structure.lower, lasso_scale), lasso_scale.shape)
        penalty.upper = np.broadcast_to(vectors.align_rows(structure.upper, lasso_scale), lasso_scale.shape)
        is_infinite = np.isinf(structure.upper - structure.lower).any()
        penalty._has_infinite_bound = bool(structure.comm.allreduce_max(is_infinite) if structure.comm else is_infinite)
        return penalty

    def select_features(self, features: np.ndarray) -> Self:
        """Return the penalty with its scales and bounds restricted to `features`."""
        subset = super().select_features(features)
        subset.lower = self.lower[features]
        subset.upper = self.upper[features]
        return subset

    def allgather_features(self, comm: Communicator) -> Self:
        """Return the penalty with the scales and bounds of all ranks of `comm`. Collective."""
        penalty = super().allgather_features(comm)
        penalty.lower = comm.allgatherv(np.ascontiguousarray(self.lower))
        penalty.upper = comm.allgatherv(np.ascontiguousarray(self.upper))
        return penalty

    @property
    def has_finite_conjugate(self) -> bool:
        """Whether l2 is positive or every bound is finite."""
        return self.l2 > 0 or not self._has_infinite_bound

    def project_feasible(self, w: np.ndarray) -> np.ndarray:
        """Return `w` clipped to the bounds."""
        return np.clip(w, self.lower, self.upper)

    def find_active_bounds(self, w: np.ndarray, gradient: np.ndarray) -> np.ndarray:
        """Return a mask of the entries at `lower` with `gradient >= 0`, or at `upper` with `gradient <= 0`."""
        return ((w <= self.lower) & (gradient >= 0)) | ((w >= self.upper) & (gradient <= 0))

    def compute_value(self, w: np.ndarray) -> float:
        """Return the elastic net's value, or infinity if `w` violates a bound."""
        return np.inf if ((w < self.lower) | (w > self.upper)).any() else super().compute_value(w)

    def prox(self, w: np.ndarray, gradient: np.ndarray, curvature: np.ndarray) -> np.ndarray:
        """Return the elastic net's proximal step, clipped to the bounds."""
        return self.project_feasible(super().prox(w, gradient, curvature))

    def _minimize_without_ridge(self, gradient: np.ndarray) -> np.ndarray:
        """Return the feasible minimiser of the lasso term plus `gradient . w`.

        Where `-gradient` points toward an infinite bound, its magnitude must not exceed `lasso`.
        """
        bound = np.where(gradient < 0, self.upper, self.lower)
        return self.project_feasible(np.where((np.abs(gradient) > self.lasso) & np.isfinite(bound), bound, 0))

    def compute_conjugate(self, gradient: np.ndarray, scale: float) -> float:
        """Return the convex conjugate of the bounded lasso term at `scale * gradient`."""
        minimiser = self._minimize_without_ridge(-scale * gradient)
        return float(np.sum(scale * gradient * minimiser - self.lasso * np.abs(minimiser)))

    def compute_fenchel_gap(self, w: np.ndarray, loss_gradient: np.ndarray) -> float:
        """Return the decrease of P(v) + loss_gradient . v from v = `w` to its feasible minimiser."""
        zeros = np.zeros(w.shape)
        minimiser = self.prox(zeros, loss_gradient, zeros) if self.l2 else self._minimize_without_ridge(loss_gradient)
        return -self.compute_change(w, minimiser - w) - float(np.vdot(loss_gradient, minimiser - w))

    def project_gradient(self, w: np.ndarray, loss_gradient: np.ndarray) -> np.ndarray:
        """Return `loss_gradient` with 0 in the entries whose bound is active."""
        return np.where(self.find_active_bounds(w, loss_gradient), 0, loss_gradient)

    def project_subdifferential(self, w: np.ndarray, loss_gradient: np.ndarray) -> np.ndarray:
        """Return the elastic net's projection, but keep `loss_gradient` where an active bound absorbs the excess."""
        unbounded_projection = super().project_subdifferential(w, loss_gradient)
        return np.where(
            self.find_active_bounds(w, loss_gradient - unbounded_projection), loss_gradient, unbounded_projection
        )

    def find_breakpoints(self, w: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the elastic net's breakpoints below and above `w`, limited to the bounds."""
        low, high = super().find_breakpoints(w)
        return np.maximum(low, self.lower), np.minimum(high, self.upper)

    def make_entry_penalty(self, entry_indices: np.ndarray) -> NoReturn:
        """Raise `NotImplementedError`: the coordinate-wise kernels do not support bounds."""
        raise NotImplementedError("coordinate-wise solvers do not support bounds")
