"""Cox proportional hazards: the negative log partial likelihood, with Efron ties and weights as in R's `survival`.

Let R be the sum of weight * exp(z) over a time's risk set, and E the same sum over its d events. For each
f = 0, 1/d, ..., (d - 1)/d, that time adds the events' mean weight times log(R - f E). Each event subtracts weight * z.
"""

from dataclasses import replace
from typing import NamedTuple, NoReturn

import numpy as np

from mpilin.data.labels import Labels
from mpilin.jit.compile import kernel
from mpilin.jit.elementary import exp, log
from mpilin.parallel.communicator import Communicator
from mpilin.problem.concordance import compute_concordance
from mpilin.problem.family import Family, Likelihood
from mpilin.problem.loss import NO_PARAMETERS, Loss, LossDerivatives, RowSelection
from mpilin.problem.risk_sets import MIN_MARGIN, RiskSets
from mpilin.problem.tied_times import merge_near_ties

_MAX_COMMON_SHIFT = 30  # range of the margins up to which exponentials need no separate shift for each risk set


@kernel
def _compute_risk(weight: np.ndarray, margins: np.ndarray, out: np.ndarray) -> None:
    for row in range(len(out)):
        out[row] = weight[row] * exp(margins[row])


@kernel
def _compute_efron_sums(
    event_counts: np.ndarray, mean_weight: np.ndarray, risk_sums: np.ndarray, event_sums: np.ndarray, out: np.ndarray
) -> float:
    """Return the weighted sum of log q, where q = R - f E.

    The five rows of `out` receive each cell's weighted sums of 1/q, f/q, 1/q^2, f/q^2 and f^2/q^2.
    """
    total = 0.0
    for cell in range(len(event_counts)):  # the term of f = 0, in a loop that vectorises
        inverse = 1 / risk_sums[cell] if event_counts[cell] else 0.0
        total += mean_weight[cell] * log(risk_sums[cell])
        out[0, cell] = mean_weight[cell] * inverse
        out[2, cell] = mean_weight[cell] * inverse * inverse
    for cell in range(len(event_counts)):
        for event in range(1, event_counts[cell]):
            fraction = event / event_counts[cell]
            denominator = risk_sums[cell] - fraction * event_sums[cell]
            inverse_term = mean_weight[cell] / denominator
            inverse_square_term = inverse_term / denominator
            total += mean_weight[cell] * log(denominator)
            out[0, cell] += inverse_term
            out[1, cell] += fraction * inverse_term
            out[2, cell] += inverse_square_term
            out[3, cell] += fraction * inverse_square_term
            out[4, cell] += fraction * fraction * inverse_square_term
    return total


@kernel
def _sum_interpolation_slack(
    event_counts: np.ndarray, weight: np.ndarray, risk_sums: np.ndarray, event_sums: np.ndarray, scale: float
) -> float:
    """Return the amount by which linear interpolation in `scale` overstates the Fenchel gaps of untied events.

    Such a term is a softmax loss in which the event has probability p. Scaling its derivative moves that to
    q = 1 - scale (1 - p), and its gap is the divergence between the two distributions instead of -(1 - scale) log p.
    """
    total = 0.0
    for cell in range(len(event_counts)):
        p = event_sums[cell] / risk_sums[cell] if event_counts[cell] == 1 else 1.0
        q = (1 - scale) + scale * p
        total += weight[cell] * (scale * p * log(p) - q * log(q) - scale * (1 - p) * log(scale))
    return total


class _CoxIntermediates(NamedTuple):
    """Values that `Cox.compute_derivatives` saves. Exponentials are relative to a bound on each risk set's margins."""

    margins: np.ndarray
    risk: np.ndarray  # weight * exp(z), per row
    max_margins: np.ndarray  # per cell, as are the following fields
    rescale_factors: np.ndarray
    efron_sums: np.ndarray  # 5 x cells x 1
    cumulative_hazard: np.ndarray
    risk_sums: np.ndarray
    event_sums: np.ndarray


class Cox(Loss):
    """The loss sum_t m_t sum_f log(R_t - f E_t) - sum over events of weight * z, in the module's notation.

    m_t is the mean weight of the events at time t.
    """

    couples_rows = True

    def __init__(self, risk_sets: RiskSets, time: np.ndarray, weight: np.ndarray) -> None:
        self.risk_sets = risk_sets
        self.y = time
        self.weight = weight
        self._has_weight = weight > 0
        self._event_weight = weight * risk_sets.is_event
        event_counts, self._cell_weight = risk_sets.sum_by_cell(np.column_stack([self._has_weight, weight]))[1].T
        self._event_counts = event_counts.astype(np.int64)
        self._mean_weight = self._cell_weight / np.maximum(event_counts, 1)
        # Weights below 1 can make a time's term negative, but Jensen's inequality gives this lower bound on it.
        log_factorials = np.cumsum(np.log(np.arange(event_counts.max(initial=0) + 1).clip(1)))
        lower_bounds = self._cell_weight * np.log(np.where(event_counts > 0, self._mean_weight, 1))
        lower_bounds += self._mean_weight * log_factorials[self._event_counts]
        self.constant_shift = -float(np.minimum(lower_bounds, 0).sum())

    def compute_derivatives(self, margins: np.ndarray, auxiliary: np.ndarray = NO_PARAMETERS) -> LossDerivatives:
        """Return this rank's part of the loss and its derivatives at `margins`. Collective.

        `curvature` is each row's expected event count, which is an upper bound on the Hessian's diagonal.
        """
        risk_sets = self.risk_sets
        risk = np.empty(len(margins))
        common_shift = risk_sets.comm.allreduce_max(margins.max(initial=MIN_MARGIN))
        if risk_sets.comm.allreduce_max(common_shift - margins.min(initial=common_shift)) <= _MAX_COMMON_SHIFT:
            relative_margins = margins - common_shift
            rescale_factors = risk_sets.stratum_factors
            max_margins = np.broadcast_to(common_shift, rescale_factors.shape)
        else:
            masked_margins = np.where(self._has_weight, margins, MIN_MARGIN)
            row_max_margins, max_margins, rescale_factors = risk_sets.compute_max_margins(masked_margins)
            relative_margins = masked_margins - row_max_margins
        _compute_risk(self.weight, relative_margins, risk)
        cell_sums, event_sums = risk_sets.sum_by_cell(risk[:, None])
        risk_sums = risk_sets.compute_cumulative_sums(rescale_factors, cell_sums)
        efron_sums = np.zeros((5, len(rescale_factors)))
        event_sums = event_sums.flatten()
        value = _compute_efron_sums(self._event_counts, self._mean_weight, risk_sums.ravel(), event_sums, efron_sums)
        efron_sums = efron_sums[:, :, None]
        hazard = risk_sets.compute_cumulative_sums(rescale_factors, efron_sums[0], is_reversed=True)
        expected_events = risk * risk_sets.scatter_to_rows(hazard, hazard - efron_sums[1]).ravel()
        value += self.constant_shift - self._event_weight @ relative_margins
        intermediates = _CoxIntermediates(
            margins, risk, max_margins, rescale_factors, efron_sums, hazard.ravel(), risk_sums.ravel(), event_sums
        )
        return LossDerivatives(
            float(value), expected_events - self._event_weight, expected_events, intermediates=intermediates
        )

    def _compute_risk_sums(
        self, intermediates: _CoxIntermediates, columns: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the sums of `risk * columns` over each cell's risk set, and over its events."""
        cell_sums, event_sums = self.risk_sets.sum_by_cell(intermediates.risk[:, None] * columns)
        return self.risk_sets.compute_cumulative_sums(intermediates.rescale_factors, cell_sums), event_sums

    def hessian_matvec(
        self, derivatives: LossDerivatives, margins: np.ndarray, auxiliary: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Multiply the exact Hessian by `margins`, one change per row or a matrix of such columns. Collective."""
        risk_sets = self.risk_sets
        intermediates = derivatives.intermediates
        columns = margins[:, None] if margins.ndim == 1 else margins
        risk_sums, event_sums = self._compute_risk_sums(intermediates, columns)
        inverse_square_sums, fraction_sums, squared_fraction_sums = intermediates.efron_sums[2:]
        means = risk_sets.compute_cumulative_sums(
            intermediates.rescale_factors,
            inverse_square_sums * risk_sums - fraction_sums * event_sums,
            is_reversed=True,
        )
        means = risk_sets.scatter_to_rows(
            means, means - (fraction_sums * risk_sums - squared_fraction_sums * event_sums)
        )
        change = derivatives.curvature[:, None] * columns - intermediates.risk[:, None] * means
        return change.reshape(margins.shape), NO_PARAMETERS

    def compute_score_residuals(self, derivatives: LossDerivatives, columns: np.ndarray) -> np.ndarray:
        """Return each row's weighted contribution to the log-likelihood gradient of the dense `columns`.

        Collective.
        """
        risk_sums, event_sums = self._compute_risk_sums(derivatives.intermediates, columns)
        means = (
            derivatives.intermediates.efron_sums[0] * risk_sums - derivatives.intermediates.efron_sums[1] * event_sums
        )
        means /= np.where(self._event_counts > 0, self._cell_weight, 1)[:, None]
        observed = self._event_weight[:, None] * (columns - self.risk_sets.scatter_to_rows(means, means))
        return observed - self.hessian_matvec(derivatives, columns, NO_PARAMETERS)[0]

    def compute_baseline_hazard(self, derivatives: LossDerivatives) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the stratum, time and log cumulative hazard at z = 0 of each owned cell that has events."""
        cells = np.flatnonzero(self._event_counts)
        intermediates = derivatives.intermediates
        log_hazard = np.log(intermediates.cumulative_hazard[cells]) - intermediates.max_margins[cells]
        return self.risk_sets.strata[cells], self.risk_sets.times[cells], log_hazard

    def compute_dual_value(self, derivatives: LossDerivatives, scale: float) -> float:
        """Return a lower bound on the dual value, by linear interpolation in `scale`.

        The conjugate is convex, is known at `derivatives.loss_derivative`, and is at most 0 at 0. The terms of
        untied events are then tightened to second order.
        """
        intermediates = derivatives.intermediates
        cell_arrays = self._event_counts, self._mean_weight, intermediates.risk_sums, intermediates.event_sums
        interpolated_value = scale * (derivatives.value - float(derivatives.loss_derivative @ intermediates.margins))
        return interpolated_value + _sum_interpolation_slack(*cell_arrays, float(scale))

    def compute_hessian(self, derivatives: LossDerivatives, rows: RowSelection, design: np.ndarray) -> NoReturn:
        """Raise `NotImplementedError`: the Hessian is not a sum over rows, so use `hessian_matvec`."""
        raise NotImplementedError("the partial likelihood is not a sum over rows")

    def make_row_loss(self, auxiliary: np.ndarray) -> NoReturn:
        """Raise `NotImplementedError`: a row's derivative depends on the other rows of its risk sets."""
        raise NotImplementedError("the partial likelihood is not a sum over rows")


def _make_loss(comm: Communicator, labels: Labels, weight: np.ndarray) -> Cox:
    assert labels.event is not None
    time = merge_near_ties(comm, labels.values, weight)
    return Cox(RiskSets(comm, time, labels.event, labels.strata), time, weight)


def _compute_metrics(family: Family, comm: Communicator, labels: Labels, margins: np.ndarray) -> dict[str, float]:
    """Return the mean loss and the concordance, with risk sets formed from the scored rows only. Collective."""
    if labels.event is None:
        return {}
    loss = _make_loss(comm, labels, labels.weight)
    total_loss, total_weight = comm.allreduce_sums(
        loss.compute_derivatives(margins).value - loss.constant_shift, labels.weight.sum()
    )
    concordance = compute_concordance(comm, replace(labels, values=loss.y), margins)
    return {"loss": total_loss / total_weight} | ({} if concordance is None else {"concordance": concordance})


FAMILY = Family(
    None,
    min_label=0,
    has_asymptote=True,
    likelihood=Likelihood(),
    make_coupled_loss=_make_loss,
    extra_metrics=_compute_metrics,
)
