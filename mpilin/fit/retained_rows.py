"""Rows retained through the fit, so that the model can store its metrics on them and reports need no data."""

import numpy as np

from mpilin.data.labels import build_held_out_labels
from mpilin.data.shard import Shard, take_rows
from mpilin.metrics.breakdown import compute_breakdown
from mpilin.model.model import Model
from mpilin.model.sample import RowSample
from mpilin.parallel.communicator import Communicator

_SAMPLED_ENTRIES = 1 << 19  # about 4 MB over all ranks, for any data size
_MIN_SAMPLED_ROWS = 500  # in a smaller sample, the metrics by decile and by class are mostly noise
_MAX_PREDICTION_CELLS = 1 << 21  # rows x classes


def select_retained_rows(comm: Communicator, shard: Shard, validation: Shard | None) -> Shard | None:
    """Return the validation rows, else a sample of the training rows, or None if neither is usable. Collective."""
    if shard.y is None or validation:
        return validation if shard.y is not None else None
    # Wide data may be read by columns, and every model overfits it. Genotypes are always read by columns.
    if shard.features.count > shard.row_count or shard.is_column_shard:
        return None
    sample = RowSample(comm, shard, _SAMPLED_ENTRIES)
    sample_shard = sample.to_shard()
    return sample_shard if sample.has_all_rows or sample_shard.row_count >= _MIN_SAMPLED_ROWS else None


def add_breakdown(comm: Communicator, model: Model, retained_shard: Shard | None) -> None:
    """Set `model.training.breakdown` from the predictions on `retained_shard`, subsampled if large. Collective."""
    if retained_shard is None or model.training is None:
        return
    if (
        row_stride := retained_shard.row_count
        * (1 if model.classes is None else len(model.classes))
        // _MAX_PREDICTION_CELLS
        + 1
    ) > 1:
        retained_shard = take_rows(
            retained_shard,
            np.arange(-retained_shard.first_row % row_stride, retained_shard.local_row_count, row_stride),
        ).assign_row_numbers(comm)
    model.training.breakdown = compute_breakdown(
        comm, build_held_out_labels(comm, retained_shard, model.classes), model.predict(retained_shard)
    )
