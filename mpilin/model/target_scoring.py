"""Prediction and scoring of a multi-target model in one pass, one tile of rows x targets at a time."""

from collections import deque
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from mpilin.data.shard import Shard
from mpilin.linalg.reshape import take_major
from mpilin.linalg.storage.streamed import iterate_chunks
from mpilin.metrics.multilabel import (
    OUTCOME_COUNT,
    PRECISION_CUTOFFS,
    LabelRanking,
    compute_f1,
    compute_label_metrics,
    count_outcomes,
    get_positive_class,
)
from mpilin.metrics.multitarget import TargetMetricAccumulator, average_scores, extract_target_columns
from mpilin.metrics.scoring import Prediction
from mpilin.model.output import OutputField, PredictionOutput, build_top_k_fields
from mpilin.model.targets import CHUNK_CELLS, MultiTargetModel
from mpilin.parallel.communicator import Communicator

_BATCH_CELLS = 1 << 22  # limit on rows x targets per batch, when all targets' predictions are written
_MAX_BATCH_ROWS = 1 << 12  # enough rows that rereading the coefficients is cheap relative to the product
_MAX_CACHED_COEFFICIENTS = 4 * CHUNK_CELLS  # up to this count, the coefficients are read only once


class MultiTargetScorer:
    """Predictions and metrics for this rank's rows. Iterating over `build_output` also accumulates the metrics."""

    def __init__(self, model: MultiTargetModel, shard: Shard, threshold: float | None = None, top_k: int | None = None):
        self._model = (
            model.gather_global_model()
            if model.target_count * model.features.count <= _MAX_CACHED_COEFFICIENTS
            else model
        )
        self._shard = replace(shard, ids=None)
        self._threshold = threshold
        self._top_k = top_k or 0
        self._has_labels = shard.targets is not None
        self._is_finished = False
        self._accumulator = TargetMetricAccumulator(model.target_count, model.target_classes)
        self._positive_class = get_positive_class(model.target_classes)
        self._cutoffs = (
            sorted({*PRECISION_CUTOFFS, top_k or 1}) if self._has_labels and self._positive_class is not None else []
        )
        self._ranking_length = min(max(self._cutoffs, default=0), model.target_count)
        self._hits = np.zeros(self._ranking_length + 1)
        self._outcomes = np.zeros((model.target_count, OUTCOME_COUNT))

    def _iterate_batches(self, batch_rows: int) -> Iterator[Shard]:
        shard = self._shard
        labels = self._shard.targets
        vectors = shard.get_row_vectors()
        for row_slice, block in iterate_chunks(shard.X):
            for start in range(row_slice.start, row_slice.stop, batch_rows):
                rows = np.arange(start, min(start + batch_rows, row_slice.stop))
                batch = replace(
                    shard, X=take_major(block, rows - row_slice.start), targets=labels and take_major(labels, rows)
                )
                yield batch.with_row_vectors({key: values[rows] for key, values in vectors.items()})
        shard.X.check_errors(Communicator())
        self._is_finished = True

    def _predict_tiles(self, batch: Shard) -> Iterator[tuple[slice, Prediction]]:
        model = self._model
        weight = batch.get_weights()
        ranking = LabelRanking(batch.local_row_count, self._ranking_length)
        for targets, coef in model.iterate_chunks(batch.local_row_count):
            margins = model.compute_chunk_margins(batch, targets, coef)
            prediction = model.predict_from_margins(targets, margins, self._threshold)
            if batch.targets is not None:
                self._accumulator.add_tile(
                    targets, y := extract_target_columns(batch.targets, targets), weight, prediction
                )
                if self._positive_class is not None:
                    ranking.add_labels(np.arange(targets.start, targets.stop), margins, y, self._positive_class)
                    self._outcomes[targets] += count_outcomes(y, prediction.values, weight, self._positive_class)
            yield targets, prediction
        if self._cutoffs:
            self._hits += ranking.sum_hits(weight)

    def _predict_top_k(self) -> Iterator[list[np.ndarray]]:
        for batch in self._iterate_batches(_MAX_BATCH_ROWS):
            ranking = LabelRanking(batch.local_row_count, min(self._top_k, self._model.target_count))
            for targets, prediction in self._predict_tiles(batch):
                assert prediction.score is not None
                ranking.add_labels(np.arange(targets.start, targets.stop), prediction.score)
            probability = self._model.compute_probabilities(ranking.margins)
            yield [ranking.targets, ranking.margins if probability is None else probability]

    def _predict_all_targets(self) -> Iterator[list[np.ndarray]]:
        model = self._model
        classes = self._model.target_classes
        for batch in self._iterate_batches(min(_MAX_BATCH_ROWS, max(1, _BATCH_CELLS // model.target_count))):
            shape = (batch.local_row_count, model.target_count)
            values = np.empty(shape, np.float64 if classes is None else np.int32)
            probability = np.empty(shape) if model.family.compute_probabilities else None
            for targets, prediction in self._predict_tiles(batch):
                if classes is None:
                    values[:, targets] = prediction.values
                else:  # indices into the flattened targets x 2 array of classes
                    is_second = prediction.values == classes[targets, 1]
                    values[:, targets] = 2 * np.arange(targets.start, targets.stop) + is_second
                if probability is not None:
                    probability[:, targets] = prediction.probability
            yield [values] if probability is None else [values, probability]

    def build_output(self) -> PredictionOutput:
        """Return a lazily computed output of each row's `top_k` labels, or else of all targets' predictions."""
        model = self._model
        row_count = self._shard.local_row_count
        labels = np.array(model.names) if model.names else np.arange(model.target_count)
        if self._top_k:
            return PredictionOutput(
                row_count,
                build_top_k_fields(labels, self._top_k, bool(model.family.compute_probabilities)),
                self._predict_top_k(),
            )
        names = list(map(str, labels.tolist()))
        classes = model.decode_classes()
        fields = [OutputField("prediction", names, None if classes is None else classes.ravel())]
        if model.family.compute_probabilities:
            fields.append(OutputField("probability", [f"p_{name}" for name in names]))
        return PredictionOutput(row_count, fields, self._predict_all_targets(), {"targets": labels})

    def compute_scores(self, comm: Communicator) -> tuple[dict[str, np.ndarray], dict[str, float]]:
        """Return the per-target metrics and the overall metrics. Collective.

        The overall metrics are a multi-label model's F1 and precisions at k, followed by the means over targets.
        """
        with comm.synchronize_errors():
            if not self._is_finished:
                for batch in self._iterate_batches(_MAX_BATCH_ROWS):
                    deque(self._predict_tiles(batch), maxlen=0)
        target_scores = self._accumulator.compute_scores(comm)
        overall_scores = average_scores(target_scores)
        if self._cutoffs:
            outcomes, hits = comm.allreduce_sums(self._outcomes, self._hits)
            overall_scores = compute_label_metrics(outcomes, hits, self._cutoffs) | overall_scores
            target_scores["f1"] = compute_f1(outcomes)
        return target_scores, overall_scores
