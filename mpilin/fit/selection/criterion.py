"""Selection among candidates of increasing complexity by their held-out scores."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from mpilin import registry
from mpilin.errors import InputError
from mpilin.logger import log
from mpilin.model.model import ValidationCurve
from mpilin.options.training import Options
from mpilin.parallel.communicator import Communicator

Scores = dict[str, float]
ScoresByFold = Sequence[Sequence[Scores]]  # indexed by fold, then by step; validation data is a single fold

_LOSS_METRICS = ("brier", "log_loss", "loss", "rmse")  # a model's loss metric is the first of these that it reports
_HIGHER_IS_BETTER = ("accuracy", "auc")
_TIE_TOLERANCE = 1e-12  # relative; ties select the simpler model


def check_options(options: Options, classes: np.ndarray | None) -> None:
    """Raise `InputError` if --shared-penalty or --score is invalid, before any model is fitted."""
    if options.shared_penalty and not (options.has_held_out and options.has_path):
        raise InputError("--shared-penalty needs penalties to choose from: give --cv, or --validation with --path")
    if options.score == "auc" and (classes is None or len(classes) != 2):
        raise InputError("--score auc needs two classes")


class ScoreTables(NamedTuple):
    """Held-out scores by metric, fold and step.

    With multiple targets, every array in this module has an additional last axis of targets.
    """

    by_name: dict[str, np.ndarray]  # folds x steps; a fold that lacks the metric is all NaN
    fold_weights: np.ndarray  # total row weight of each fold

    @classmethod
    def from_scores(cls, scores: ScoresByFold, weights: Sequence[float]) -> "ScoreTables":
        """Build the tables from `scores[fold][step][metric]` and the folds' `weights`."""
        names = dict.fromkeys(name for fold in scores for step in fold for name in step)
        tables = {name: np.array([[step.get(name, np.nan) for step in fold] for fold in scores]) for name in names}
        return cls(tables, np.array(weights))

    def resolve_metric_name(self, score: str) -> str:
        """Return the metric that the --score value `score` denotes; "loss" is the model's loss metric."""
        if score != "loss" and score not in self.by_name:
            raise InputError(f"the held-out rows have one class only, so they give no {score}")
        return score if score != "loss" else next(name for name in _LOSS_METRICS if name in self.by_name)

    def _compute_weights(self, name: str) -> np.ndarray:
        return np.where(np.isnan(self.by_name[name]).all(axis=1), 0, self.fold_weights)[:, None]

    def _average_folds(self, name: str, table: np.ndarray) -> np.ndarray:
        weights = self._compute_weights(name)
        return np.where(weights > 0, weights * table, 0).sum(axis=0) / weights.sum(axis=0)

    def compute_mean(self, name: str) -> np.ndarray:
        """Return the weighted mean of metric `name` over folds, by step; RMSE is averaged as squares."""
        table = self.by_name[name]
        return np.sqrt(self._average_folds(name, table**2)) if name == "rmse" else self._average_folds(name, table)

    def compute_standard_error(self, name: str, baseline: np.ndarray | float = 0) -> np.ndarray:
        """Return the standard error over folds of metric `name` minus `baseline`, by step."""
        table = self.by_name[name] - baseline
        fold_count = np.count_nonzero(self._compute_weights(name), axis=0)
        return np.sqrt(
            self._average_folds(name, (table - self._average_folds(name, table)) ** 2) / np.maximum(fold_count - 1, 1)
        )

    def compute_cost(self, name: str) -> np.ndarray:
        """Return the mean of metric `name` by step, signed so that lower is better, with NaN as infinity."""
        mean = self.compute_mean(name)
        return np.nan_to_num(-mean if name in _HIGHER_IS_BETTER else mean, nan=np.inf, posinf=np.inf)


def check_comparable(options: Options, tables: ScoreTables) -> None:
    """Raise `InputError` if held-out survival times give every candidate the same score."""
    is_survival = options.model in registry.LOSSES and registry.get_family(options.model).is_survival
    if is_survival and "concordance" not in tables.by_name:
        advice = f"use fewer folds than --cv {options.cv}" if options.cv else "give more validation rows"
        raise InputError(
            f"no held-out event has another row at risk in its stratum, so no model can be scored; {advice}"
        )


def take_step(values_by_step: np.ndarray, step_index: np.ndarray) -> np.ndarray:
    """Return `values_by_step` at `step_index`, which has one entry per target if there are several."""
    return np.take_along_axis(values_by_step, step_index[None], axis=0)[0]


def compute_cost_curves(options: Options, tables: ScoreTables) -> tuple[np.ndarray, np.ndarray]:
    """Return the costs by step, and the standard errors of their paired differences from the best step.

    Each array has one row for the loss, and a second for --score if that is another metric.
    """
    costs = []
    errors = []
    for name in dict.fromkeys(map(tables.resolve_metric_name, ("loss", options.score))):
        costs.append(tables.compute_cost(name))
        best_step_scores = np.take_along_axis(tables.by_name[name], costs[-1].argmin(axis=0)[None, None], axis=1)
        errors.append(tables.compute_standard_error(name, best_step_scores))
    return np.array(costs), np.array(errors)


def select_step(options: Options, tables: ScoreTables) -> np.ndarray:
    """Return the index of the first step whose cost ties the minimum, or is within one standard error for 1se."""
    cost = tables.compute_cost(name := tables.resolve_metric_name(options.score))
    best_index = cost.argmin(axis=0)
    min_cost = cost.min(axis=0)
    tolerance = (
        take_step(tables.compute_standard_error(name), best_index)
        if options.choose == "1se"
        else _TIE_TOLERANCE * np.abs(min_cost)
    )
    return np.argmax(cost <= min_cost + tolerance, axis=0)


def select_candidate(
    comm: Communicator, options: Options, path_parameter: str, path_values: np.ndarray, tables: ScoreTables
) -> tuple[ValidationCurve, Scores]:
    """Return the validation curve with the selected step, and that step's mean held-out metrics. Collective."""
    name = tables.resolve_metric_name(options.score)
    selected_index = comm.broadcast_if_heterogeneous(int(select_step(options, tables)))
    means = {metric_name: tables.compute_mean(metric_name) for metric_name in tables.by_name}
    if len(path_values) > 1:
        score_text = f"held-out {name} {means[name][selected_index]:.6g}"
        log.info(
            f"chose step {selected_index} of 0 to {len(path_values) - 1} "
            f"({path_parameter} {path_values[selected_index]:.6g}): {score_text}"
        )
    curve = ValidationCurve(
        name, path_parameter, path_values, means[name], tables.compute_standard_error(name), selected_index
    )
    return curve, {metric_name: float(means[metric_name][selected_index]) for metric_name in means}
