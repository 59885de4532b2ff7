"""The report's opening paragraphs: target, inputs, scores, penalty and warnings."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from mpilin import registry
from mpilin.data.labels import format_list
from mpilin.model.model import Model
from mpilin.model.table import format_count, format_name
from mpilin.model.targets import MultiTargetModel
from mpilin.model.tree import TreeModel
from mpilin.options import rules
from mpilin.report import absorbed, targets
from mpilin.report.reported_model import EvaluationScores, ReportedModel

_MAX_LISTED_CLASSES = 5  # classes whose base rates are listed individually
_MAX_WARNING_LENGTH = 600
_STATUS_WARNINGS = {
    "interrupted": "the fit was interrupted, and this is its best model so far",
    "max-iter": "the fit reached its iteration limit before converging",
    "stalled": "the fit did not converge",
}
_EVALUATION_SET_PHRASES = {
    "cross-validated": "In cross-validation",
    "validation": "On the validation rows",
    "held-out": "On the held-out rows",
    "training": "On the training rows (an optimistic estimate)",
}


class Paragraph(NamedTuple):
    """Sentences that are rendered together, as ordinary text or as warnings."""

    sentences: list[str]
    is_warning: bool = False

    def __str__(self) -> str:
        return "\n".join(self.sentences)


def _describe_target(model: Model) -> str:
    if isinstance(model, MultiTargetModel):
        names = f" ({format_name(format_list(model.names, targets.MAX_DETAILED_TARGETS), 200)})" if model.names else ""
        return format_count(model.target_count, "label" if model.is_multilabel else "target") + names
    roles = (model.features.schema or {}).get("roles", {})
    return format_name(roles.get("y") or model.get_option("y") or "y")


def _describe_model(model: Model, name: str) -> str:
    input_description = format_count(model.features.count, "feature")
    if schema := model.features.schema:
        input_description = format_count(len(schema["columns"]), "column")
    model_description = (
        f"tree of {format_count(model.count_leaves(), 'leaf', 'leaves')}"
        if isinstance(model, TreeModel)
        else f"{model.name} model"
    )
    row_count = model.training.rows if model.training and model.training.rows else model.summary.get("rows")
    training_clause = f", and was fitted to {format_count(row_count, 'row')}" if row_count else ""
    sentence_prefix = f"{name}, the {model_description}," if name else f"This {model_description}"
    target_description = _describe_target(model)
    if model.is_survival:
        target_description = f"the hazard of {format_name(model.get_option('event'))} over {target_description}"
    return f"{sentence_prefix} predicts {target_description} from {input_description}{training_clause}."


def _describe_base_rate(model: Model) -> Iterator[str]:
    training = model.training
    if training and training.class_shares is not None and model.classes is not None:
        frequent_classes = np.argsort(-training.class_shares, kind="stable")[:_MAX_LISTED_CLASSES]
        shares = [
            f"{100 * training.class_shares[class_index]:.3g}% are {format_name(model.classes[class_index])}"
            for class_index in frequent_classes
        ]
        if remaining_count := len(model.classes) - len(frequent_classes):
            shares.append(f"and the rest are of {format_count(remaining_count, 'rarer class', 'rarer classes')}")
        yield f"Base rates: {', '.join(shares)}."
    elif training and training.label_mean is not None and not model.is_survival:
        yield f"The mean of {_describe_target(model)} is {training.label_mean:.4g}."


def _describe_scores(model: Model, scores: EvaluationScores) -> Iterator[str]:
    metrics = scores.metrics
    null_metrics = scores.null_metrics
    sentence_prefix = _EVALUATION_SET_PHRASES[scores.evaluation_set]
    if isinstance(model, MultiTargetModel):
        if metrics.get("f1_micro") is not None:
            yield (
                f"{sentence_prefix} its micro-averaged F1 is {metrics['f1_micro']:.3f} "
                f"(macro-averaged: {metrics['f1_macro']:.3f})."
            )
            sentence_prefix = "Among the labels,"
        yield from targets.describe_scores(scores.target_scores, sentence_prefix)
        if metrics.get("precision_at_1") is not None:
            yield f"Its top-ranked label is correct for {metrics['precision_at_1']:.1%} of the rows."
    elif metrics.get("concordance") is not None:
        yield f"{sentence_prefix} its concordance is {metrics['concordance']:.3f}, where chance gives 0.5."
    elif metrics.get("accuracy") is not None:
        null_comparison = (
            f", against {null_metrics['accuracy']:.1%} for the null model" if "accuracy" in null_metrics else ""
        )
        weighting_note = " (with its class weights)" if scores.has_class_weights else ""
        yield f"{sentence_prefix} its accuracy is {metrics['accuracy']:.1%}{weighting_note}{null_comparison}."
        if metrics.get("auc") is not None:
            yield f"Its AUC is {metrics['auc']:.3f}, where chance gives 0.5."
    elif metrics.get("rmse") is not None:
        null_comparison = f", against {null_metrics['rmse']:.4g} for the null model" if null_metrics.get("rmse") else ""
        yield f"{sentence_prefix} its RMSE is {metrics['rmse']:.4g}{null_comparison}."
        if model.link == "log" and null_metrics.get("loss") and metrics.get("loss") is not None:
            unexplained_share = metrics["loss"] / null_metrics["loss"]
            # Such a model's loss is a negative log likelihood, not a deviance.
            is_likelihood = registry.get_family(model.name).compute_constant is not None
            yield (
                f"McFadden's pseudo R squared is {1 - unexplained_share:.3f}."
                if is_likelihood
                else _describe_explained_share(unexplained_share, "deviance")
            )
        elif null_metrics.get("rmse"):
            yield _describe_explained_share((metrics["rmse"] / null_metrics["rmse"]) ** 2, "variance")


def _describe_explained_share(unexplained_share: float, quantity: str) -> str:
    return (
        f"It explains {1 - unexplained_share:.1%} of the {quantity}."
        if unexplained_share < 1
        else "It does no better than the null model."
    )


def _format_range(name: str, values: np.ndarray) -> str:
    minimum = values.min()
    maximum = values.max()
    return f"{name} = {maximum:.4g}" if minimum == maximum else f"{name} from {minimum:.4g} to {maximum:.4g} by target"


def _describe_penalty(model: Model) -> Iterator[str]:
    if isinstance(model, MultiTargetModel):
        penalties = [_format_range(name, getattr(model, name)) for name in ("l1", "l2") if getattr(model, name).any()]
    else:
        penalties = [f"{name} = {model.summary[name]:.4g}" for name in ("l1", "l2") if model.summary.get(name)]
    if penalties:
        is_standardised = model.summary.get("standardize", model.get_option("standardize"))
        auto_scale = model.summary.get("auto_scale", False)
        scale_description = (
            rules.describe_scale(True, auto_scale) if is_standardised else "the columns in their own units"
        )
        selection_note = ", chosen on held-out rows" if model.curve and len(model.curve.path_values) > 1 else ""
        yield f"The penalty, {' and '.join(penalties)}{selection_note}, applied to {scale_description}."


def _collect_warnings(model: Model) -> list[str]:
    messages = list(model.training.warnings) if model.training else []
    status_warning = _STATUS_WARNINGS.get(model.summary.get("status", ""))
    if status_warning and not any(message.startswith("not converged") for message in messages):
        messages.append(status_warning)
    if (names := model.summary.get("not_identified")) and not any(
        "identif" in message and names[0] in message for message in messages
    ):
        messages.append(f"the data do not identify {format_list(np.array(names))}, so there is no estimate")
    return [f"Warning: {format_name(message, _MAX_WARNING_LENGTH)}" for message in messages]


def build_paragraphs(reported_model: ReportedModel, is_only_model: bool) -> Iterator[Paragraph]:
    """Yield a paragraph that describes `reported_model`, and another with its warnings if it has any."""
    model = reported_model.model
    name = "" if is_only_model else reported_model.title
    yield Paragraph(
        [
            _describe_model(model, name),
            *absorbed.describe_effects(model),
            *_describe_base_rate(model),
            *_describe_scores(model, reported_model.select_preferred_scores()),
            *_describe_penalty(model),
        ]
    )
    if warnings := [
        *_collect_warnings(model),
        *(f"Warning: {format_name(message, _MAX_WARNING_LENGTH)}" for message in reported_model.warnings),
    ]:
        yield Paragraph(warnings, is_warning=True)
