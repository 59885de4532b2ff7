"""The fixed effects as unpenalised parameters, whose Newton step is a weighted projection of the working response."""

import numpy as np

from mpilin.linalg.cholesky import Cholesky
from mpilin.parallel.communicator import Communicator
from mpilin.problem.absorbed.design import AbsorbedDesign, AbsorbedParameters
from mpilin.problem.family import Family
from mpilin.problem.loss import Loss, LossDerivatives
from mpilin.problem.unpenalised import NewtonStep, UnpenalisedParameters

_MIN_CURVATURE = 1e-100
_JITTER = 1e-15
_IMPLICIT_INVERSE = np.zeros((0, 0))  # the projection applies the inverse Hessian, which is never formed


class EffectParameters(UnpenalisedParameters):
    """The fixed effects and the coefficients of the unpenalised features. Treat every method as collective.

    A `values` vector has those coefficients, which are replicated, and then this rank's effects. The unpenalised
    features stay in X, with w = 0. The effects include the intercept.
    """

    def __init__(
        self,
        comm: Communicator,
        family: Family,
        loss: Loss,
        offset: np.ndarray | None,
        absorbed_design: AbsorbedDesign,
        feature_indices: np.ndarray,
    ) -> None:
        """`feature_indices` are the unpenalised features."""
        super().__init__(comm, loss, np.zeros((len(loss.y), 0)), has_intercept=True)
        self.absorbed_design = absorbed_design
        self.feature_indices = feature_indices
        self._family = family
        self._offset = offset
        zeros = absorbed_design.make_zero_parameters()
        self._bounds = np.cumsum([len(feature_indices), len(zeros.of_groups), len(zeros.of_others)])
        self.local_size = int(self._bounds[-1])
        self.size = len(feature_indices) + int(comm.allreduce_sum(self.local_size - len(feature_indices)))
        self.is_intercept_only = False
        self._cached_step: tuple[LossDerivatives, NewtonStep] | None = None  # under the design's current weights

    def get_auxiliary(self, values: np.ndarray) -> np.ndarray:
        """Return an empty vector, since the loss has no auxiliary parameters."""
        return values[:0]

    def unpack_values(self, values: np.ndarray, w: np.ndarray | None = None) -> AbsorbedParameters:
        """Return the effects in `values`, with the coefficients of all features: `w` and the unpenalised ones."""
        coef = np.zeros(len(self.absorbed_design.is_dropped)) if w is None else w.copy()
        coef[self.feature_indices], group_effects, other_effects = np.split(values, self._bounds[:-1])
        return AbsorbedParameters(coef, group_effects, other_effects)

    def _pack_values(self, parameters: AbsorbedParameters) -> np.ndarray:
        return np.concatenate([parameters.coef[self.feature_indices], parameters.of_groups, parameters.of_others])

    def gather_values(self, values: np.ndarray) -> np.ndarray:
        """Return all ranks' `values` in an order that does not depend on the rank count."""
        coef, *effects = np.split(values, self._bounds[:-1])
        return np.concatenate([coef, *map(self.comm.allgatherv, effects)])

    def scatter_values(self, global_values: np.ndarray) -> np.ndarray:
        """Return this rank's part of the result of `gather_values`."""
        start = len(self.feature_indices)
        parts = [global_values[:start]]
        for lengths in np.transpose(self.comm.allgather(np.diff(self._bounds))):
            parts.append(global_values[start + lengths[: self.comm.rank].sum() :][: lengths[self.comm.rank]])
            start += lengths.sum()
        return np.concatenate(parts)

    def add_to_margins(self, margins: np.ndarray, values: np.ndarray) -> np.ndarray:
        """Return `margins` plus each row's effects and unpenalised terms."""
        terms = self.absorbed_design.matvec(self.unpack_values(values))
        terms += margins
        return terms

    def _changes_values(self, values: np.ndarray, step: np.ndarray) -> bool:
        return bool(self.comm.allreduce_max(super()._changes_values(values, step)))

    def compute_initial_response(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the working weights and margins at means near the labels, a more robust start than a constant."""
        y = self.loss.y
        weight = self.loss.weight
        if self._family.is_quadratic:
            return weight, y
        exposure = np.ones(len(y)) if self._offset is None else np.exp(self._offset)
        mean = (y + exposure * np.divide(*self.comm.allreduce_sums(weight @ y, weight @ exposure))) / 2
        return weight * mean, np.log(mean) + (y - mean) / mean

    def identify_columns(self) -> np.ndarray:
        """Return the Gram matrix under the initial weights, which determines the design's `is_dropped`."""
        design = self.absorbed_design
        if design.initial_gram is not None:
            return design.initial_gram
        self._cached_step = None
        design.set_weights(self.compute_initial_response()[0])
        return design.compute_gram()

    def _solve_features(self, rhs: np.ndarray) -> np.ndarray:
        """Return the solution of the unpenalised features' normal equations for `rhs`, with 0 for other features."""
        gram = self.absorbed_design.compute_gram()
        indices = self.feature_indices[~self.absorbed_design.is_dropped[self.feature_indices]]
        solution = np.zeros(rhs.shape)
        if len(indices):
            root = Cholesky(gram[np.ix_(indices, indices)], _JITTER).compute_inverse_factor()
            solution[indices] = root @ (root.T @ rhs[indices])
        return self.comm.broadcast_if_heterogeneous(solution)

    def fit_response(self, weight: np.ndarray, response: np.ndarray) -> NewtonStep:
        """Return the values that fit `response` by least squares, and make `weight` that of the Hessian."""
        design = self.absorbed_design
        self._cached_step = None
        design.set_weights(weight)
        projection = design.projection.fit(lambda _: response, 1)
        step = np.concatenate([np.zeros(self._bounds[0]), projection.group_effects[0], projection.other_effects[0]])
        decrement = float(projection.explained_squares[0])
        if len(self.feature_indices):
            rhs = design.multiply_residuals(weight * response)
            coef = self._solve_features(rhs)
            step += self._pack_values(design.compensate_coef(coef))
            decrement += float(coef @ rhs)
        return NewtonStep(step, self.comm.broadcast_if_heterogeneous(decrement), _IMPLICIT_INVERSE)

    def compute_initial_values(self, margins: np.ndarray) -> np.ndarray:
        """Return the fit of `compute_initial_response` minus `margins`."""
        weight, response = self.compute_initial_response()
        return self.fit_response(weight, response - margins).step

    def compute_newton_step(self, derivatives: LossDerivatives) -> NewtonStep | None:
        """Return the Newton step at `derivatives`, or None if the loss is not finite. The latest one is cached."""
        if not (self._cached_step and self._cached_step[0] is derivatives):
            self._cached_step = None
            if not np.isfinite(self.comm.allreduce_sum(derivatives.value)):
                return None
            is_constant = self._family.is_quadratic
            weight = self.loss.weight if is_constant else np.maximum(derivatives.curvature, _MIN_CURVATURE)
            self._cached_step = (derivatives, self.fit_response(weight, -derivatives.loss_derivative / weight))
        return self._cached_step[1]

    def compute_profiled_system(self, loss_derivative: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the Hessian and gradient in w with these parameters profiled out, under the latest weights."""
        gram = self.absorbed_design.compute_gram()
        gradient = self.absorbed_design.multiply_residuals(loss_derivative)
        if not len(self.feature_indices):
            return gram, gradient
        response = self._solve_features(gram)[self.feature_indices]
        return gram - response.T @ gram[self.feature_indices], gradient - gradient[self.feature_indices] @ response

    def propagate_coef_change(self, change: np.ndarray) -> np.ndarray:
        """Return the change of the values that keeps them optimal for a `change` of w, without a projection."""
        coef = change - self._solve_features(self.absorbed_design.compute_gram() @ change)
        return self._pack_values(self.absorbed_design.compensate_coef(coef))
