"""Metrics of a linear model on a subset of the training matrix's rows."""

from dataclasses import replace
from functools import cached_property

import numpy as np

from mpilin.fit.selection.criterion import Scores
from mpilin.metrics.scoring import MIN_PROBABILITY, sum_log_loss
from mpilin.model.linear import compute_linear_metrics, predict_from_margins
from mpilin.problem.coefficients import PathStep
from mpilin.problem.loss import NO_PARAMETERS, Loss
from mpilin.problem.problem import Problem


def _can_clip_probabilities(margins: np.ndarray) -> bool:
    """Return whether some class may have less than `MIN_PROBABILITY`, so that the log loss differs from the loss."""
    spread = margins.max(initial=0) - margins.min(initial=0)
    return bool(spread + np.log1p(np.prod(margins.shape[1:])) > -np.log(MIN_PROBABILITY))


class MarginScorer:
    """A scorer of margins on the rows of positive `weight`. Every method is collective."""

    def __init__(self, problem: Problem, weight: np.ndarray) -> None:
        self._rows = None if weight.all() else np.flatnonzero(weight != 0)
        self._problem = replace(problem, labels=replace(problem.labels, weight=weight).map_row_vectors(self._take_rows))
        self._comm = problem.matrix.row_comm

    def _take_rows(self, row_values: np.ndarray) -> np.ndarray:
        return row_values if self._rows is None else row_values.take(self._rows, axis=0)

    @property
    def has_cheap_loss(self) -> bool:
        """Whether `compute_loss` applies: the loss has no parameters besides the margins. Not collective."""
        family = self._problem.family
        return not (family.is_ordinal or family.list_estimated_parameters(vars(self._problem.options)))

    @cached_property
    def _losses(self) -> tuple[list[Loss], float, float]:
        """The losses, the constant that their reported sum includes, and the total weight."""
        weight = self._problem.labels.weight
        losses = self._problem.build_losses(weight)
        return losses, self._problem.compute_objective_constant(losses[0]), self._comm.allreduce_sum(weight.sum())

    def compute_loss(self, margins_by_loss: list[np.ndarray]) -> Scores:
        """Return only the loss metric, which takes a fraction of the time of the others since it sorts nothing."""
        losses, constant, total_weight = self._losses
        family = self._problem.family
        value = 0.0
        for loss, all_margins in zip(losses, margins_by_loss, strict=True):
            margins = self._take_rows(all_margins)
            if family.compute_probabilities and _can_clip_probabilities(margins):
                labels = self._problem.labels
                value += sum_log_loss(family.compute_probabilities(margins, None), labels.values, labels.weight)
            else:
                value += loss.compute_derivatives(margins, NO_PARAMETERS).value
        name = "log_loss" if family.compute_probabilities else "loss"
        return {name: (self._comm.allreduce_sum(value) + constant) / total_weight}

    def compute_scores(self, margins: np.ndarray, step: PathStep, parameters: dict[str, float] | None = None) -> Scores:
        """Return every metric of the `margins` of `step`, given any estimated loss `parameters`."""
        problem = self._problem
        family = problem.family.with_parameters(parameters or {})
        cutpoints = step.cutpoints
        if cutpoints is not None and problem.shifts is not None:  # the margins are computed from shifted columns
            cutpoints = (cutpoints - problem.compute_margin_shift(step.to_dense_coef(len(problem.shifts)))).astype(
                float
            )
        prediction = predict_from_margins(family, self._take_rows(margins), cutpoints)
        return compute_linear_metrics(self._comm, family, problem.labels, prediction)
