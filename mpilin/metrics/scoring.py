"""The `Prediction` type and the standard weighted metrics: accuracy, log loss, AUC and RMSE."""

from typing import NamedTuple

import numpy as np

from mpilin.data.labels import Labels
from mpilin.parallel import threads
from mpilin.parallel.communicator import Communicator

MIN_PROBABILITY = 1e-15  # keeps the log loss finite if the true class has probability 0

_SORTING_COST = 8  # per row, in memory accesses
_HIGHER_IS_BETTER = ("accuracy", "auc", "concordance", "correlation", "f1", "r2", "precision")


def is_higher_better(metric: str) -> bool:
    """Return whether higher values of the metric named `metric` are better."""
    return metric.startswith(_HIGHER_IS_BETTER)


class Prediction(NamedTuple):
    """A model's predictions for a set of rows."""

    values: np.ndarray  # predicted values, or indices into the model's classes
    probability: np.ndarray | None = None  # rows x classes
    # a linear model's margins; for two classes, any score that is higher for the second class
    score: np.ndarray | None = None


def _aggregate_scores(scores: np.ndarray, weight: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the distinct `scores` in ascending order, and the total `weight` of each."""
    if not len(scores):
        return scores, weight
    if (weight == weight[0]).all():
        scores = np.sort(scores)
    else:
        order = np.argsort(scores)
        scores = scores[order]
        weight = weight[order]
    is_first = np.append(True, scores[1:] != scores[:-1])
    if is_first.all():
        return scores, weight
    return scores[is_first], np.add.reduceat(weight, np.flatnonzero(is_first))


def _aggregate_class_scores(scores: np.ndarray, labels: Labels, class_code: int) -> tuple[np.ndarray, np.ndarray]:
    """Return `_aggregate_scores` for the rows of class `class_code`.

    Each thread sorts a slice of the rows and then merges a range of the scores.
    """

    def aggregate_rows(scores: np.ndarray, y: np.ndarray, weight: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        rows = np.flatnonzero(y == class_code)
        return _aggregate_scores(scores[rows], weight[rows].astype(np.float64, copy=False))

    runs = threads.map_slices(aggregate_rows, (scores, labels.values, labels.weight), cost=_SORTING_COST)
    if len(runs) == 1:
        return runs[0]
    splitters = _choose_splitters(np.concatenate([_sample_scores(run) for run, _ in runs]), len(runs))
    split_runs = [[np.split(array, np.searchsorted(run[0], splitters, "right")) for array in run] for run in runs]

    def merge_partition(partition_index: int) -> tuple[np.ndarray, np.ndarray]:
        return _aggregate_scores(
            *(
                np.concatenate([split_run[array_index][partition_index] for split_run in split_runs])
                for array_index in (0, 1)
            )
        )

    scores, weight = map(np.concatenate, zip(*threads.run_partitions(merge_partition, len(runs)), strict=True))
    return scores, weight


def _sample_scores(scores: np.ndarray) -> np.ndarray:
    return scores[:: max(1, len(scores) // 64)]


def _choose_splitters(sample: np.ndarray, partition_count: int) -> np.ndarray:
    return (
        np.sort(sample)[len(sample) * np.arange(1, partition_count) // partition_count]
        if len(sample)
        else np.zeros(partition_count - 1)
    )


def _redistribute_scores(
    comm: Communicator, scores: np.ndarray, weight: np.ndarray, splitters: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return all ranks' distinct scores in this rank's range of `splitters`, and their weights. Collective."""
    if comm.size == 1:
        return scores, weight
    split_indices = np.searchsorted(scores, splitters, "right")
    return _aggregate_scores(
        *(np.concatenate(comm.alltoall(np.split(array, split_indices))) for array in (scores, weight))
    )


def compute_auc(comm: Communicator, scores: np.ndarray, labels: Labels) -> float | None:
    """Return the exact weighted ROC AUC, with ties counting half, or None if a class has no weight. Collective.

    Each rank processes one range of the scores, so that no rank stores them all.
    """
    splitters = _choose_splitters(comm.allgatherv(_sample_scores(scores)), comm.size)
    (negatives, negative_weight), (positives, positive_weight) = (
        _redistribute_scores(comm, *_aggregate_class_scores(scores, labels, class_code), splitters)
        for class_code in (0, 1)
    )
    rank_negative_weights = comm.allgatherv(np.array([negative_weight.sum()]), [1] * comm.size)
    cumulative_weight = rank_negative_weights[: comm.rank].sum() + np.concatenate([[0], np.cumsum(negative_weight)])

    def sum_concordant_pairs(scores: np.ndarray, weight: np.ndarray) -> float:
        doubled_weight_below = (
            cumulative_weight[np.searchsorted(negatives, scores, "left")]
            + cumulative_weight[np.searchsorted(negatives, scores, "right")]
        )
        return float(weight @ doubled_weight_below / 2)

    local_concordant_weight = sum(
        threads.map_slices(sum_concordant_pairs, (positives, positive_weight), cost=_SORTING_COST)
    )
    concordant_weight, positive_total = comm.allreduce_sums(local_concordant_weight, positive_weight.sum())
    return (
        concordant_weight / (positive_total * rank_negative_weights.sum())
        if positive_total * rank_negative_weights.sum() > 0
        else None
    )


def sum_log_loss(probability: np.ndarray, y: np.ndarray, weight: np.ndarray) -> float:
    """Return the weighted sum of -log `probability` of the class codes `y`; a code of -1 has probability 0."""
    likelihood = np.where(y >= 0, probability[np.arange(len(y)), y], 0)
    return float(-weight @ np.log(np.maximum(likelihood, MIN_PROBABILITY)))


def compute_standard_metrics(comm: Communicator, labels: Labels, prediction: Prediction) -> dict[str, float]:
    """Return rmse for regression, or accuracy and, where available, log_loss and auc. Collective."""
    y = labels.values
    weight = labels.weight
    total_weight = comm.allreduce_sum(weight.sum())
    if labels.classes is None:
        errors = np.where(weight > 0, y - prediction.values, 0)
        return {"rmse": float(np.sqrt(comm.allreduce_sum(weight @ errors**2) / total_weight))}
    correct_weights = threads.map_slices(
        lambda predicted, y, weight: weight @ (predicted == y), (prediction.values, y, weight)
    )
    metrics = {"accuracy": comm.allreduce_sum(sum(correct_weights)) / total_weight}
    if prediction.probability is not None:
        losses = threads.map_slices(sum_log_loss, (prediction.probability, y, weight), cost=_SORTING_COST)
        metrics["log_loss"] = comm.allreduce_sum(sum(losses)) / total_weight
    if len(labels.classes) == 2 and prediction.score is not None:
        auc = compute_auc(comm, prediction.score, labels)
        metrics |= {} if auc is None else {"auc": float(auc)}
    return metrics


def format_metrics(metrics: dict[str, float]) -> str:
    """Return `metrics` as comma-separated "name value" pairs, with 6 significant digits."""
    return ", ".join(f"{name} {value:.6g}" for name, value in metrics.items())
