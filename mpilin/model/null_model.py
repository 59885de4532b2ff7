"""The null model, which uses no features and predicts the training data's class frequencies or mean for every row."""

import numpy as np

from mpilin.data.labels import Labels
from mpilin.metrics.scoring import MIN_PROBABILITY, Prediction
from mpilin.model.model import Model
from mpilin.model.training import TrainingStatistics
from mpilin.parallel.communicator import Communicator


def compute_class_shares(comm: Communicator, labels: Labels) -> np.ndarray:
    """Return each class's fraction of the total row weight. Collective.

    Labels that are not among the model's classes count in the total, so the fractions may sum to less than 1.
    """
    assert labels.classes is not None
    totals = comm.allreduce_sum_inplace(
        np.bincount(labels.values + 1, labels.weight, len(labels.classes) + 1).astype(np.float64)
    )
    return totals[1:] / totals.sum()


def compute_null_margin(comm: Communicator, model: Model, labels: Labels, offset: np.ndarray | None) -> float:
    """Return the constant margin for which a regression's predictions and labels have equal sums. Collective."""
    weight = labels.weight
    offset = np.zeros(len(weight)) if offset is None else np.where(weight > 0, offset, 0)
    if model.link == "log":
        return float(np.log(np.divide(*comm.allreduce_sums(weight @ labels.values, weight @ np.exp(offset)))))
    return float(np.divide(*comm.allreduce_sums(weight @ (labels.values - offset), weight.sum())))


def compute_null_class_metrics(train_shares: np.ndarray, test_shares: np.ndarray) -> dict[str, float]:
    """Return the metrics of predicting the probabilities `train_shares` for class frequencies `test_shares`."""
    log_loss = -test_shares @ np.log(np.maximum(train_shares, MIN_PROBABILITY)) - (1 - test_shares.sum()) * np.log(
        MIN_PROBABILITY
    )
    brier = 1 - 2 * test_shares @ train_shares + train_shares @ train_shares
    return {
        "accuracy": float(test_shares[train_shares.argmax()]),
        "log_loss": float(log_loss),
        "brier": float(brier),
        "auc": 0.5,
    }


def compute_null_metrics(
    comm: Communicator, model: Model, training: TrainingStatistics, labels: Labels, offset: np.ndarray | None
) -> dict[str, float]:
    """Return the null model's metrics on `labels`, or {} if `training` defines no null model. Collective."""
    if training.class_shares is not None:
        return compute_null_class_metrics(training.class_shares, compute_class_shares(comm, labels))
    if training.null_margin is None:
        return {}
    margins = np.full(len(labels.values), training.null_margin) + (0 if offset is None else offset)
    means = np.exp(margins) if model.link == "log" else margins
    return model.compute_metrics(comm, labels, Prediction(means, score=margins))
