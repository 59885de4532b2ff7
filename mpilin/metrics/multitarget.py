"""Per-target metrics for multi-target models. A missing label excludes its row from that target only."""

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from mpilin.data.labels import Labels
from mpilin.linalg.reshape import slice_minor, to_dense_array
from mpilin.linalg.storage.blocks import Block, get_major_size
from mpilin.linalg.vectors import compute_column_dots, sum_columns
from mpilin.metrics.scoring import MIN_PROBABILITY, Prediction, compute_auc
from mpilin.parallel.communicator import Communicator
from mpilin.problem.family import Family
from mpilin.problem.loss import NO_PARAMETERS, MarginLoss

_CONSTANT_TOLERANCE = 1e-13  # values whose standard deviation is below this fraction of the mean count as constant
_MIN_VARIANCE_RATIO = 1e-12  # predictions with less than this fraction of the labels' variance count as constant


class TargetColumns(NamedTuple):
    """Labels and weights, each rows x targets. A classifier's labels are 0 or 1; a missing label has weight 0."""

    values: np.ndarray
    weight: np.ndarray


def extract_target_columns(labels: Block, targets: slice) -> np.ndarray:
    """Return the columns `targets` of `labels` as a dense rows x targets array, with NaN for missing labels."""
    if labels.is_dense:
        return labels.values[:, targets].astype(np.float64, copy=False)
    return to_dense_array(slice_minor(labels, targets.start, targets.stop), np.arange(get_major_size(labels)))


def _divide_or_default(numerator: np.ndarray, denominator: np.ndarray, default: float = np.nan) -> np.ndarray:
    return np.divide(numerator, denominator, out=np.full(np.shape(numerator), default, float), where=denominator > 0)


def _compute_pair_products(pair: np.ndarray | list[np.ndarray]) -> list[np.ndarray]:
    return [pair[0] * pair[0], pair[1] * pair[1], pair[0] * pair[1]]


def compute_regression_scores(
    mse: np.ndarray, variance: np.ndarray, comoments: Iterable[np.ndarray], constant_correlation: float = np.nan
) -> dict[str, np.ndarray]:
    """Return rmse, r2 relative to `variance`, and correlation, with NaN where the labels are constant.

    `comoments` are the centred sums of squared labels, of squared predictions and of their products. Constant
    predictions have `constant_correlation`.
    """
    label_squares, predicted_squares, products = comoments
    with np.errstate(all="ignore"):
        correlation = products / (np.sqrt(label_squares) * np.sqrt(predicted_squares))
        r2 = np.where(variance > 0, 1 - mse / variance, np.nan)
    correlation = np.where(predicted_squares > _MIN_VARIANCE_RATIO * label_squares, correlation, constant_correlation)
    return {"rmse": np.sqrt(mse), "r2": r2, "correlation": np.where(label_squares > 0, correlation, np.nan)}


class TargetMetricAccumulator:
    """Per-target metrics, accumulated over tiles of rows x targets. A classifier's `classes` is targets x 2."""

    def __init__(self, target_count: int, classes: np.ndarray | None) -> None:
        self._classes = classes
        self._weight = np.zeros(target_count)
        self._sums: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(target_count))
        self._means = np.zeros((2, target_count))  # running means of the labels and of the predictions
        # centred sums of squared labels, squared predictions, and their products
        self._comoments = np.zeros((3, target_count))

    def add_tile(self, targets: slice, y: np.ndarray, weight: np.ndarray, prediction: Prediction) -> None:
        """Accumulate labels `y` and `prediction` of a rows x `targets` tile, with a `weight` per row or per label."""
        weights = np.where(np.isnan(y), 0.0, weight if weight.ndim == 2 else weight[:, None])
        tile_weight = weights.sum(axis=0)

        def sum_weighted(terms: Iterable[np.ndarray]) -> np.ndarray:
            return np.array([np.einsum("ij,ij->j", weights, term) for term in terms])

        if self._classes is None:
            pair = [np.where(weights > 0, values, 0) for values in (y, prediction.values)]
            terms = {"squared_error": (pair[0] - pair[1]) ** 2}
            means = _divide_or_default(sum_weighted(pair), tile_weight, 0)
            previous_weight = self._weight[targets]
            shift = means - self._means[:, targets]
            tile_fraction = _divide_or_default(tile_weight, previous_weight + tile_weight, 0)
            tile_comoments = sum_weighted(_compute_pair_products([pair[0] - means[0], pair[1] - means[1]]))
            self._comoments[:, targets] += tile_comoments + previous_weight * tile_fraction * np.array(
                _compute_pair_products(shift)
            )
            self._means[:, targets] += tile_fraction * shift
        else:
            terms = {"accuracy": prediction.values == y}
            if (second_probability := prediction.probability) is not None:
                classes = self._classes[targets]
                # If a target has only one class, treat it as whichever of the two classes the model predicts.
                is_second = (y == classes[:, 1]) == ((classes[:, 0] != classes[:, 1]) | (second_probability > 0.5))
                likelihood = np.where(is_second, second_probability, 1 - second_probability)
                terms["log_loss"] = -np.log(np.maximum(likelihood, MIN_PROBABILITY))
        self._weight[targets] += tile_weight
        for name, total in zip(terms, sum_weighted(terms.values()), strict=True):
            self._sums[name][targets] += total

    def compute_scores(self, comm: Communicator, reference_variance: np.ndarray | None = None) -> dict[str, np.ndarray]:
        """Return per-target rmse, r2 and correlation, or accuracy and log_loss, with NaN where undefined.

        Collective over `comm`, whose ranks partition the rows. With `reference_variance`, the scores are for selecting
        a model: r2 is relative to it, and constant predictions have correlation 0.
        """
        weight = comm.allreduce_sum_inplace(self._weight.copy())
        names = max(comm.allgather(list(self._sums)), key=len)  # a rank may have no rows
        sums = {name: comm.allreduce_sum_inplace(self._sums[name].copy()) for name in names}
        if self._classes is not None:
            return {name: _divide_or_default(total, weight) for name, total in sums.items()}
        means = _divide_or_default(comm.allreduce_sum_inplace(self._weight * self._means), weight, 0)
        comoments = comm.allreduce_sum_inplace(
            self._comoments + self._weight * np.array(_compute_pair_products(self._means - means))
        )
        comoments[:2] = np.where(comoments[:2] > weight * (_CONSTANT_TOLERANCE * means) ** 2, comoments[:2], 0)
        mse = _divide_or_default(sums["squared_error"], weight)
        if reference_variance is not None:
            return compute_regression_scores(mse, reference_variance, comoments, 0)
        return compute_regression_scores(mse, _divide_or_default(comoments[0], weight), comoments)


def list_score_names(family: Family, selection_metric: str | None) -> list[str]:
    """Return the names of the scores that a fit computes for each target, in storage order."""
    if not family.is_classifier:
        return ["rmse", "loss", "r2", "correlation"]
    return ["accuracy", "log_loss" if family.compute_probabilities else "loss", *{"auc"} & {selection_metric}]


class TargetBlockScorer:
    """The scores of `list_score_names` for a block of targets, from their margins. Every method is collective.

    R squared uses the variance of `reference_columns`, so that the folds' values average to the overall R squared.
    """

    def __init__(
        self, comm: Communicator, family: Family, selection_metric: str | None, reference_columns: TargetColumns
    ) -> None:
        self._comm = comm
        self._family = family
        self._names = list_score_names(family, selection_metric)
        values, weight = reference_columns
        label_sum, weight_sum = comm.allreduce_sums(compute_column_dots(values, weight), sum_columns(weight))
        deviations = values - _divide_or_default(label_sum, weight_sum, 0)
        squares = comm.allreduce_sum_inplace(compute_column_dots(weight, deviations**2))
        self._variance = _divide_or_default(squares, weight_sum)

    def _compute_mean_losses(self, columns: TargetColumns, margins: np.ndarray) -> np.ndarray:
        pointwise_loss = self._family.pointwise_loss
        assert pointwise_loss is not None
        y = 2 * columns.values - 1 if self._family.is_classifier else columns.values
        if self._family.compute_probabilities:  # the log loss limits the probability of the true class
            margins = y * np.maximum(y * margins, np.log(MIN_PROBABILITY))
        by_target = zip(*(np.ascontiguousarray(array.T) for array in (y, columns.weight, margins)), strict=True)
        losses = [
            MarginLoss(pointwise_loss, target_y, weight).compute_derivatives(target_margins, NO_PARAMETERS).value
            for target_y, weight, target_margins in by_target
        ]
        return _divide_or_default(*self._comm.allreduce_sums(np.array(losses), sum_columns(columns.weight)))

    def compute_scores(self, columns: TargetColumns, margins: np.ndarray) -> dict[str, np.ndarray]:
        """Return each score by target, for `margins` (rows x targets) against `columns`."""
        family = self._family
        target_count = margins.shape[1]
        margins = np.where(columns.weight > 0, margins, 0)
        classes = np.tile([0, 1], (target_count, 1)) if family.is_classifier else None
        accumulator = TargetMetricAccumulator(target_count, classes)
        predictions = margins > 0 if family.is_classifier else family.compute_mean(margins)
        accumulator.add_tile(slice(None), *columns, Prediction(predictions))
        scores = accumulator.compute_scores(self._comm, self._variance)
        scores["loss"] = scores["log_loss"] = self._compute_mean_losses(columns, margins)
        if "auc" in self._names:
            by_target = zip(margins.T, columns.values.T, columns.weight.T, strict=True)
            auc_values = [
                compute_auc(self._comm, target_margins, Labels(codes, weight, None))
                for target_margins, codes, weight in by_target
            ]
            scores["auc"] = np.array(auc_values, np.float64)
        return {name: scores[name] for name in self._names}


def average_scores(scores: dict[str, np.ndarray]) -> dict[str, float]:
    """Return the mean of each metric in `scores` over the targets for which it is not NaN."""
    defined_scores = {name: values[~np.isnan(values)] for name, values in scores.items()}
    return {name: float(values.mean()) for name, values in defined_scores.items() if len(values)}
