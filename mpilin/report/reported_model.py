"""A model together with its title and evaluation results in a report."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np

from mpilin.metrics.breakdown import Breakdown
from mpilin.model.model import Model
from mpilin.model.table import format_name
from mpilin.model.targets import MultiTargetModel
from mpilin.report.held_out import HeldOutEvaluation


class EvaluationScores(NamedTuple):
    """The metrics of a model and of the null model on one evaluation set."""

    evaluation_set: str  # cross-validated, validation, held-out or training
    metrics: dict[str, float]
    null_metrics: dict[str, float]  # of the null model, on the same rows
    target_scores: dict[str, np.ndarray]
    has_class_weights: bool = False


@dataclass
class ReportedModel:
    """A model with its display title and, if `--data` was given, its evaluation on that data."""

    title: str
    model: Model
    held_out: HeldOutEvaluation | None = None
    data_names: str = ""  # file names of --data
    has_training_overlap: bool = False  # whether --data contains training rows
    warnings: list[str] = field(default_factory=list)  # from reading --data

    def get_breakdown(self) -> Breakdown | None:
        """Return the breakdown on `--data` if it was given, and otherwise the one stored by the fit, if any."""
        if self.held_out:
            return self.held_out.breakdown
        return self.model.training.breakdown if self.model.training else None

    def get_breakdown_set(self) -> str:
        """Return which rows `get_breakdown` describes: "training", "validation" or "held-out"."""
        if self.held_out:
            return "training" if self.has_training_overlap else "held-out"
        return "validation" if self.model.get_option("validation") else "training"

    def select_preferred_scores(self) -> EvaluationScores:
        """Return the last of `list_scores` that is not on training rows, or the last one if all are."""
        return min(reversed(self.list_scores()), key=lambda scores: scores.evaluation_set == "training")

    def list_scores(self) -> list[EvaluationScores]:
        """Return the scores stored by the fit, followed by those on `--data` if it was given."""
        model = self.model
        evaluation_set = (
            "cross-validated"
            if model.get_option("cv")
            else "validation"
            if model.get_option("validation")
            else "training"
        )
        null_metrics = model.training.null_metrics if model.training else {}
        target_scores = model.scores if isinstance(model, MultiTargetModel) else {}
        # Earlier releases, whose summary has no `class_weighted`, did not weight validation rows by class.
        has_class_weights = model.summary.get(
            "class_weighted", bool(model.get_option("class_weight")) and not null_metrics
        )
        all_scores = [
            EvaluationScores(
                evaluation_set, model.summary.get("metrics") or {}, null_metrics, target_scores, has_class_weights
            )
        ]
        if held_out := self.held_out:
            all_scores.append(
                EvaluationScores(
                    self.get_breakdown_set(), held_out.metrics, held_out.null_metrics, held_out.target_scores
                )
            )
        return all_scores


def make_unique_titles(paths: Sequence[str]) -> list[str]:
    """Return a distinct title for each of `paths`: file stems, or else full paths, or else numbered stems."""
    names = [Path(path).name.removesuffix(".h5").removesuffix(".model") for path in paths]
    if len(set(names)) < len(names):
        names = (
            list(paths)
            if len(set(paths)) == len(paths)
            else [f"{number}: {name}" for number, name in enumerate(names, 1)]
        )
    return [format_name(name, 40) for name in names]
