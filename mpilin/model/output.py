"""The contents of the predictions file, independent of its format."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from mpilin.metrics.scoring import Prediction

_CHUNK_CELLS = 1 << 19  # cells that are formatted or sent at a time


class OutputField(NamedTuple):
    """One field of the output: a dataset in an HDF5 file, or one or more columns in a table."""

    name: str
    headers: str | Sequence[str]  # one header for a vector, or one per column of a matrix
    labels: np.ndarray | None = None  # if set, the values are indices into this array; otherwise they are float64

    @property
    def column_names(self) -> Sequence[str]:
        """The field's column headers, as a sequence even for a vector."""
        return [self.headers] if isinstance(self.headers, str) else self.headers

    @property
    def row_shape(self) -> tuple[int, ...]:
        """The shape of one row of the field: () for a vector, or (columns,) for a matrix."""
        return () if isinstance(self.headers, str) else (len(self.headers),)


class PredictionOutput(NamedTuple):
    """One rank's rows of the predictions file."""

    row_count: int
    fields: list[OutputField]
    # Batches of consecutive rows, with one array per field. They may be computed lazily.
    batches: Iterable[Sequence[np.ndarray]]
    label_datasets: Mapping[str, np.ndarray] = {}  # datasets that name the columns of the matrix fields

    def build_header(self) -> list[str]:
        """Return the column names of all fields, in order."""
        return [column_name for field in self.fields for column_name in field.column_names]

    def iterate_chunks(self) -> Iterator[list[np.ndarray]]:
        """Yield the rows in chunks of about `_CHUNK_CELLS` cells or fewer, with one array per field."""
        chunk_rows = max(1, _CHUNK_CELLS // len(self.build_header()))
        for batch in self.batches:
            for start in range(0, len(batch[0]), chunk_rows):
                yield [values[start : start + chunk_rows] for values in batch]

    def with_ids(self, ids: np.ndarray | None, id_column_name: str) -> "PredictionOutput":
        """Return the output with the row `ids` as its first column, or unchanged if `ids` is None.

        Two-column `ids` are PLINK's FID and IID. If `id_column_name` is already in use, it is prefixed with "id_".
        """

        def iterate_indexed_batches() -> Iterator[list[np.ndarray]]:
            start = 0
            for batch in self.batches:
                yield [np.arange(start, start := start + len(batch[0]))] * len(id_fields) + list(batch)

        if ids is None:
            return self
        used_names = set(self.build_header())
        while id_column_name in used_names:
            id_column_name = f"id_{id_column_name}"
        id_fields = [OutputField("id", id_column_name, ids.astype(str, copy=False))]
        if ids.ndim == 2:
            id_fields = [OutputField(name, name, column) for name, column in zip(("FID", "IID"), ids.T, strict=True)]
        return self._replace(fields=[*id_fields, *self.fields], batches=iterate_indexed_batches())


def build_single_target_output(
    prediction: Prediction, classes: np.ndarray | None, extra_columns: Mapping[str, np.ndarray]
) -> PredictionOutput:
    """Return the output with the predicted values, any class probabilities, and `extra_columns`."""
    fields = [OutputField("prediction", "prediction", classes)]
    arrays = [prediction.values]
    label_datasets = {}
    if classes is not None and prediction.probability is not None:
        fields.append(OutputField("probability", [f"p_{label}" for label in classes.tolist()]))
        arrays.append(prediction.probability)
        label_datasets["classes"] = classes
    fields += [OutputField(name, name) for name in extra_columns]
    return PredictionOutput(len(prediction.values), fields, [[*arrays, *extra_columns.values()]], label_datasets)


def build_top_k_fields(labels: np.ndarray, top_k: int, has_probability: bool) -> list[OutputField]:
    """Return the fields for each row's `top_k` labels, and for their probabilities or else their margins."""
    name, prefix = ("probability", "p") if has_probability else ("score", "score")
    positions = range(1, top_k + 1)
    return [
        OutputField("prediction", [f"prediction_{position}" for position in positions], labels),
        OutputField(name, [f"{prefix}_{position}" for position in positions]),
    ]


def build_top_k_output(prediction: Prediction, classes: np.ndarray, top_k: int) -> PredictionOutput:
    """Return the output with each row's `top_k` most likely `classes`, and their probabilities or else margins."""
    scores = prediction.score if prediction.probability is None else prediction.probability
    assert scores is not None
    if scores.ndim == 1:
        scores = np.column_stack([-scores, scores])
    top_indices = np.argsort(-scores, axis=1, kind="stable")[:, :top_k]
    fields = build_top_k_fields(classes, top_k, prediction.probability is not None)
    return PredictionOutput(len(top_indices), fields, [[top_indices, np.take_along_axis(scores, top_indices, axis=1)]])
