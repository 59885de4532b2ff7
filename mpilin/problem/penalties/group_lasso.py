"""The group lasso penalty, with an optional ridge term.

As in Yuan and Lin, "Model Selection and Estimation in Regression with Grouped Variables" (2006). With several outputs,
a group contains all outputs of its features. Every rank stores all of w, so no group is split across ranks.
"""

from collections.abc import Callable
from functools import cached_property
from typing import NoReturn, Self

import numpy as np

from mpilin.options.training import Options
from mpilin.parallel.communicator import Communicator
from mpilin.problem.face import Face
from mpilin.problem.penalty import Penalty, PenaltyStructure

_MAX_NEWTON_STEPS = 50  # for a group's norm in `prox`; far more than convergence needs
_NEWTON_TOLERANCE = 4 * np.finfo(float).eps


def _divide_or_zero(numerator: np.ndarray, denominator: np.ndarray) -> np.ndarray:
    return np.divide(numerator, denominator, out=np.zeros(denominator.shape), where=denominator > 0)


class GroupLasso(Penalty):
    """The group lasso: P(w) = l1 sum_g sqrt(size_g) ||(lasso_scale * w)_g||_2 + sum_j ridge_j w_j^2 / 2.

    With a column split, a group may span ranks. `sum_by_group` then reduces over them, so every method is collective.
    """

    group_indices: np.ndarray  # shaped like w, with the groups numbered from 0
    sqrt_sizes: np.ndarray  # square root of each group's feature count
    _group_ids: np.ndarray  # the ID of each group, which is the same on every rank
    _local_fractions: np.ndarray  # this rank's fraction of each group's features, and so of its term in a sum
    _spanning_ids: np.ndarray  # ascending IDs of all groups that span ranks
    _comm: Communicator | None = None  # None if no group spans ranks

    @classmethod
    def matches_options(cls, options: Options) -> bool:
        """Return whether `options` define feature groups."""
        return options.feature_groups is not None

    @classmethod
    def from_scales(cls, lasso_scale: np.ndarray, ridge_scale: np.ndarray, structure: PenaltyStructure) -> Self:
        """Build the penalty with l1 = l2 = 0 and the groups of `structure`, renumbered from 0."""
        assert structure.groups is not None
        penalty = cls(0, 0, lasso_scale, ridge_scale)
        group_ids, group_indices, local_sizes = np.unique(structure.groups, return_inverse=True, return_counts=True)
        penalty.group_indices = np.repeat(group_indices, lasso_scale[:1].size).reshape(lasso_scale.shape)
        penalty._group_ids = group_ids
        if comm := structure.comm:
            all_ids, rank_counts = np.unique(comm.allgatherv(group_ids), return_counts=True)
            penalty._spanning_ids = all_ids[rank_counts > 1]
            penalty._comm = comm if len(penalty._spanning_ids) else None
        sizes = penalty._reduce_group_sums(local_sizes.astype(np.float64))
        penalty.sqrt_sizes = np.sqrt(sizes)
        penalty._local_fractions = local_sizes / sizes
        return penalty

    def select_features(self, features: np.ndarray) -> Self:
        """Return the penalty restricted to `features`. Groups are renumbered, but keep their original sizes."""
        subset = super().select_features(features)
        group_indices = self.group_indices[features]
        groups, new_indices = np.unique(group_indices, return_inverse=True)
        subset.group_indices = new_indices.reshape(group_indices.shape)
        subset.sqrt_sizes = self.sqrt_sizes[groups]
        subset._group_ids = self._group_ids[groups]
        subset._local_fractions = self._local_fractions[groups]
        return subset

    def allgather_features(self, comm: Communicator) -> Self:
        """Return the penalty on the features of all ranks of `comm`, in which no group spans ranks. Collective."""
        penalty = super().allgather_features(comm)
        entry_ids = comm.allgatherv(self._group_ids[self.group_indices])
        penalty._group_ids, first_entries, indices = np.unique(entry_ids, return_index=True, return_inverse=True)
        penalty.group_indices = indices.reshape(entry_ids.shape)
        penalty.sqrt_sizes = comm.allgatherv(self.sqrt_sizes[self.group_indices]).ravel()[first_entries]
        penalty._local_fractions = np.ones(len(first_entries))
        penalty._comm = None
        return penalty

    @cached_property
    def _spanning_indices(self) -> tuple[np.ndarray, np.ndarray]:
        """The indices of the groups that span ranks, among this rank's groups and in `_spanning_ids`."""
        return np.intersect1d(self._group_ids, self._spanning_ids, assume_unique=True, return_indices=True)[1:]

    def _reduce_group_sums(self, sums: np.ndarray) -> np.ndarray:
        """Add the other ranks' terms to the per-group `sums` in place, and return them."""
        if self._comm:
            local_indices, buffer_indices = self._spanning_indices
            buffer = np.zeros(len(self._spanning_ids))
            buffer[buffer_indices] = sums[local_indices]
            sums[local_indices] = self._comm.allreduce_sum_inplace(buffer)[buffer_indices]
        return sums

    @cached_property
    def thresholds(self) -> np.ndarray:
        """The multiplier of each group's norm, `l1 * sqrt_sizes`."""
        return self.l1 * self.sqrt_sizes

    def sum_by_group(self, entries: np.ndarray) -> np.ndarray:
        """Return the sum of `entries`, which has the shape of w, over each group."""
        return self._reduce_group_sums(np.bincount(self.group_indices.ravel(), entries.ravel(), len(self.sqrt_sizes)))

    def compute_group_norms(self, entries: np.ndarray) -> np.ndarray:
        """Return the Euclidean norm of `entries`, which has the shape of w, over each group."""
        return np.sqrt(self.sum_by_group(entries * entries))

    def compute_value(self, w: np.ndarray) -> float:
        """Return the weighted sum of the scaled group norms of `w`, plus the ridge term."""
        ridge_value = np.vdot(self.ridge * w, w) / 2 if self.l2 else 0.0
        norms = self.compute_group_norms(self.lasso_scale * w)
        return float(self.thresholds @ (self._local_fractions * norms) + ridge_value)

    def compute_change(self, w: np.ndarray, step: np.ndarray) -> float:
        """Return P(w + step) - P(w), using differences of squared norms to avoid cancellation."""
        scaled_w = self.lasso_scale * w
        scaled_step = self.lasso_scale * step
        norm_changes = _divide_or_zero(
            self.sum_by_group(scaled_step * (2 * scaled_w + scaled_step)),
            self.compute_group_norms(scaled_w) + self.compute_group_norms(scaled_w + scaled_step),
        )
        return float(
            self.thresholds @ (self._local_fractions * norm_changes) + np.vdot(self.ridge * step, w + step / 2)
        )

    def prox(self, w: np.ndarray, gradient: np.ndarray, curvature: np.ndarray) -> np.ndarray:
        """Return the proximal step, finding each group's scaled norm t by Newton's method.

        A scaled entry of the result is `t * linear_term / (t * hessian_diagonal + threshold)`.
        """
        scale = self.lasso_scale
        thresholds = self.thresholds[self.group_indices]
        hessian_diagonal = (curvature + self.ridge) / scale**2
        linear_term = np.where(hessian_diagonal > 0, curvature * w - gradient, 0) / scale
        if not self.l1:
            return _divide_or_zero(linear_term, hessian_diagonal) / scale
        norms = np.zeros(len(self.sqrt_sizes))
        # Newton's method on 1 / norm(linear_term / divisor) - 1, which is concave and nearly linear in t.
        for _ in range(_MAX_NEWTON_STEPS):
            divisor = norms[self.group_indices] * hessian_diagonal + thresholds
            squares = (linear_term / divisor) ** 2
            squared_norms = self.sum_by_group(squares)
            excess = np.sqrt(squared_norms) - 1
            has_excess = (excess > _NEWTON_TOLERANCE).any()
            if not (self._comm.allreduce_max(has_excess) if self._comm else has_excess):
                break
            norms += _divide_or_zero(
                np.maximum(excess, 0) * squared_norms, self.sum_by_group(squares * hessian_diagonal / divisor)
            )
        return norms[self.group_indices] * linear_term / divisor / scale

    def compute_fenchel_gap(self, w: np.ndarray, loss_gradient: np.ndarray) -> float:
        """Return the decrease of P(v) + loss_gradient . v from v = `w` to its minimiser. It requires l2 > 0."""
        zeros = np.zeros(w.shape)
        step = self.prox(zeros, loss_gradient, zeros) - w
        return -self.compute_change(w, step) - float(np.vdot(loss_gradient, step))

    def _compute_group_dual_norms(self, loss_gradient: np.ndarray) -> np.ndarray:
        return self.compute_group_norms(loss_gradient / self.lasso_scale) / self.sqrt_sizes

    def compute_dual_norm(self, loss_gradient: np.ndarray) -> float:
        """Return the maximum over the groups of `norm(loss_gradient / lasso_scale) / sqrt_sizes`."""
        return float(self._compute_group_dual_norms(loss_gradient).max(initial=0))

    def compute_screening_scores(self, w: np.ndarray, loss_gradient: np.ndarray) -> np.ndarray:
        """Return, for each entry, the l1 below which its group becomes nonzero; infinity if it already is."""
        group_scores = self._compute_group_dual_norms(loss_gradient)
        group_scores[self.sum_by_group(w != 0) > 0] = np.inf
        return group_scores[self.group_indices]

    def project_subdifferential(self, w: np.ndarray, loss_gradient: np.ndarray) -> np.ndarray:
        """Return minus the penalty's gradient in nonzero groups, else `loss_gradient` scaled to dual norm <= l1."""
        norms = self.compute_group_norms(self.lasso_scale * w)
        active_gradient = (
            -(_divide_or_zero(self.thresholds, norms)[self.group_indices] * self.lasso_scale**2 + self.ridge) * w
        )
        shrink_factors = np.minimum(
            _divide_or_zero(np.array(self.l1), self._compute_group_dual_norms(loss_gradient)), 1
        )
        return np.where(
            norms[self.group_indices] > 0, active_gradient, shrink_factors[self.group_indices] * loss_gradient
        )

    def make_face(self, w: np.ndarray) -> Face:
        """Return the face of the nonzero groups of `w`, or the unrestricted face if l1 is 0."""
        return _GroupLassoFace(self, w) if self.l1 else super().make_face(w)

    def make_entry_penalty(self, entry_indices: np.ndarray) -> NoReturn:
        """Raise `NotImplementedError`: the group lasso is not separable by entry."""
        raise NotImplementedError("coordinate-wise solvers do not support feature groups")


class _GroupLassoFace(Face):
    """The face of the nonzero groups.

    A norm is linear along its argument, so each group's Hessian is `diag(_hessian_diagonal)` minus the outer product of
    `_rank_one_term` with itself.
    """

    def __init__(self, penalty: GroupLasso, w: np.ndarray) -> None:
        self._penalty = penalty
        self._group_indices = penalty.group_indices
        self.w = w
        self._norms = penalty.compute_group_norms(penalty.lasso_scale * w)
        self.mask = self._norms[self._group_indices] > 0
        group_curvature = _divide_or_zero(penalty.thresholds, self._norms)[self._group_indices]
        self._norm_gradient = _divide_or_zero(penalty.lasso_scale**2 * w, self._norms[self._group_indices])
        self._hessian_diagonal = group_curvature * penalty.lasso_scale**2
        self._rank_one_term = np.sqrt(group_curvature) * self._norm_gradient

    def compute_max_step_lengths(self, step: np.ndarray) -> np.ndarray:
        """Return, per entry, the step length at which its group's component along the current w reaches 0."""
        shrink_rates = -self._penalty.sum_by_group(self._norm_gradient * step)
        return np.where(shrink_rates > 0, _divide_or_zero(self._norms, shrink_rates), np.inf)[self._group_indices]

    def apply_step(self, step: np.ndarray, step_length: float) -> np.ndarray:
        return np.where(self.compute_max_step_lengths(step) <= step_length, 0, self.w + step_length * step)

    def hessian_matvec(self, change: np.ndarray) -> np.ndarray:
        return (
            self._hessian_diagonal * change
            - self._rank_one_term * self._penalty.sum_by_group(self._rank_one_term * change)[self._group_indices]
        )

    def add_hessian(self, hessian: np.ndarray) -> None:
        groups = self._group_indices[self.mask]
        rank_one_term = self._rank_one_term[self.mask]
        hessian -= np.where(groups[:, None] == groups, np.outer(rank_one_term, rank_one_term), 0)
        hessian[np.diag_indices_from(hessian)] += self._hessian_diagonal[self.mask]

    def make_preconditioner(self, diagonal: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
        """Return the inverse by the Sherman-Morrison formula, with a denominator that avoids cancellation."""
        sum_by_group = self._penalty.sum_by_group
        factors = _divide_or_zero(self.mask & (diagonal > 0), diagonal + self._hessian_diagonal)
        scaled_rank_one = factors * self._rank_one_term
        divisor = sum_by_group(
            _divide_or_zero(self._rank_one_term**2, self._hessian_diagonal)
            * np.where(diagonal > 0, factors * diagonal, 1)
        )
        return lambda residual: (
            factors * residual
            + scaled_rank_one * _divide_or_zero(sum_by_group(scaled_rank_one * residual), divisor)[self._group_indices]
        )
