"""Evaluation of a model on held-out rows, as small weighted aggregates that are summed over ranks."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from mpilin.data.labels import Labels, build_held_out_labels
from mpilin.data.shard import Shard
from mpilin.metrics.binning import compute_quantiles, sum_by_bin, sum_by_quantile
from mpilin.metrics.breakdown import Breakdown, compute_breakdown
from mpilin.model.model import Model
from mpilin.model.null_model import compute_null_metrics
from mpilin.model.target_scoring import MultiTargetScorer
from mpilin.model.targets import MultiTargetModel
from mpilin.parallel.communicator import Communicator

_ROC_POINT_COUNT = 500
_CALIBRATION_BIN_COUNT = 10
_RESIDUAL_BIN_COUNT = 50
_MAX_CLASSES = 20  # in a confusion matrix; rarer classes are pooled


class PlotSeries(NamedTuple):
    """The x and y coordinates of a plotted line."""

    x: np.ndarray
    y: np.ndarray


class ConfusionMatrix(NamedTuple):
    """Sums of row weights by true and predicted class, with the class names."""

    names: list[str]
    weight: np.ndarray  # shape (true classes, predicted classes)


class ResidualHistogram(NamedTuple):
    """A weighted 2-D histogram of predictions and residuals."""

    prediction_edges: np.ndarray
    residual_edges: np.ndarray
    weight: np.ndarray  # shape (prediction bins, residual bins)
    mean: PlotSeries  # mean residual by quantile of the prediction


@dataclass
class HeldOutEvaluation:
    """A model's metrics and plot data on one data set; fields that do not apply are None or empty."""

    row_count: int
    metrics: dict[str, float]
    unseen_count: int = 0  # rows whose label is not among the model's classes
    null_metrics: dict[str, float] = field(default_factory=dict)
    breakdown: Breakdown | None = None
    target_scores: dict[str, np.ndarray] = field(default_factory=dict)
    roc: PlotSeries | None = None
    calibration: PlotSeries | None = None
    confusion: ConfusionMatrix | None = None
    residuals: ResidualHistogram | None = None


def _compute_roc(comm: Communicator, scores: np.ndarray, labels: Labels) -> PlotSeries:
    """Return exact points of the ROC curve, at thresholds that are quantiles of each class's `scores`. Collective."""
    edges = np.union1d(
        *(compute_quantiles(comm, scores[labels.values == code], _ROC_POINT_COUNT // 2) for code in (0, 1))
    )
    # A score equal to an edge gets a separate bin.
    bins = np.searchsorted(edges, scores, "left") + np.searchsorted(edges, scores, "right")
    cumulative_weights = (
        np.cumsum([0, *sum_by_bin(comm, bins, labels.weight * (labels.values == code), 2 * len(edges) + 1)[::-1]])
        for code in (0, 1)
    )
    return PlotSeries(*(weight / weight[-1] for weight in cumulative_weights))


def _compute_binned_means(
    comm: Communicator, x: np.ndarray, y: np.ndarray, weight: np.ndarray, bin_count: int
) -> PlotSeries:
    weight_sum, x_sum, y_sum = sum_by_quantile(comm, x, y, weight, bin_count)
    return PlotSeries(x_sum / weight_sum, y_sum / weight_sum)


def _compute_calibration(comm: Communicator, probability: np.ndarray, labels: Labels) -> PlotSeries:
    """Return the calibration curve of the second of two classes, or else of the most probable class. Collective."""
    class_indices = np.ones(len(probability), np.int64) if probability.shape[1] == 2 else probability.argmax(axis=1)
    confidence = probability[np.arange(len(class_indices)), class_indices]
    return _compute_binned_means(
        comm, confidence, labels.values == class_indices, labels.weight, _CALIBRATION_BIN_COUNT
    )


def _compute_confusion(
    comm: Communicator, predicted: np.ndarray, labels: Labels, classes: np.ndarray
) -> ConfusionMatrix:
    class_weights = sum_by_bin(comm, labels.values + 1, labels.weight, len(classes) + 1)  # unseen labels first
    frequent_classes = np.sort(np.argsort(-class_weights[1:], kind="stable")[:_MAX_CLASSES])
    matrix_indices = np.full(len(classes) + 1, len(frequent_classes))
    matrix_indices[frequent_classes] = np.arange(len(frequent_classes))
    names = list(map(str, classes[frequent_classes]))
    if len(frequent_classes) < len(classes) or class_weights[0]:
        names.append("(others)")
    size = len(frequent_classes) + 1
    weight = sum_by_bin(
        comm, matrix_indices[labels.values] * size + matrix_indices[predicted], labels.weight, size * size
    )
    return ConfusionMatrix(names, weight.reshape(size, size)[: len(names), : len(names)])


def _compute_bin_edges(comm: Communicator, values: np.ndarray) -> np.ndarray:
    """Return histogram edges that exclude the outer 0.1% of `values` at each end. Collective.

    Including those outliers would compress the rest of the plot.
    """
    quantile_values = compute_quantiles(comm, values, 1000)
    padding = (quantile_values[-1] - quantile_values[0]) / _RESIDUAL_BIN_COUNT + 1e-9 * np.abs(
        quantile_values
    ).max() or 1.0
    return np.linspace(quantile_values[0] - padding, quantile_values[-1] + padding, _RESIDUAL_BIN_COUNT + 1)


def _compute_residuals(comm: Communicator, predicted: np.ndarray, labels: Labels) -> ResidualHistogram | None:
    has_weight = (labels.weight > 0) & np.isfinite(predicted)
    if not comm.allreduce_sum(has_weight.sum()):
        return None
    predicted, residual, weight = (
        predicted[has_weight],
        (labels.values - predicted)[has_weight],
        labels.weight[has_weight],
    )
    edges = _compute_bin_edges(comm, predicted), _compute_bin_edges(comm, residual)
    histogram = comm.allreduce_sum_inplace(
        np.ascontiguousarray(np.histogram2d(predicted, residual, edges, weights=weight)[0], np.float64)
    )
    return ResidualHistogram(
        *edges, histogram, _compute_binned_means(comm, predicted, residual, weight, 2 * _CALIBRATION_BIN_COUNT)
    )


def evaluate_model(comm: Communicator, model: Model, shard: Shard) -> HeldOutEvaluation:
    """Return the metrics and plot data of `model` over all ranks' rows of `shard`. Collective."""
    if isinstance(model, MultiTargetModel):
        with comm.synchronize_errors():
            scorer = MultiTargetScorer(model, shard)
        target_scores, metrics = scorer.compute_scores(comm)
        return HeldOutEvaluation(shard.row_count, metrics, target_scores=target_scores)
    labels = build_held_out_labels(comm, shard, model.classes)
    prediction = model.predict(shard)
    has_weight = labels.weight > 0  # a row with no label has weight 0
    evaluation = HeldOutEvaluation(
        int(comm.allreduce_sum(has_weight.sum())), model.compute_metrics(comm, labels, prediction)
    )
    evaluation.breakdown = compute_breakdown(comm, labels, prediction)
    if model.training:
        evaluation.null_metrics = compute_null_metrics(comm, model, model.training, labels, shard.offset)
    if model.classes is None:
        evaluation.residuals = None if model.is_survival else _compute_residuals(comm, prediction.values, labels)
        return evaluation
    evaluation.unseen_count = int(comm.allreduce_sum((labels.values[has_weight] < 0).sum()))
    evaluation.confusion = _compute_confusion(comm, prediction.values, labels, model.classes)
    if "auc" in evaluation.metrics and prediction.score is not None:
        evaluation.roc = _compute_roc(comm, prediction.score, labels)
    if prediction.probability is not None:
        evaluation.calibration = _compute_calibration(comm, prediction.probability, labels)
    return evaluation
