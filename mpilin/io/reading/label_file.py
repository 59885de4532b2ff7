"""Reading of the --labels file, and matching of its labels to the data's rows."""

import numpy as np

from mpilin.data.column_values import CodedColumn
from mpilin.data.labels import cast_to_common_dtype, get_declared_order
from mpilin.data.shard import Shard
from mpilin.errors import InputError
from mpilin.io.formats.detect import open_source
from mpilin.io.reading.label_targets import attach_targets, concatenate_targets, take_targets
from mpilin.io.reading.scatter import gather_objects, scatter_objects
from mpilin.io.source import ReadOptions, Source
from mpilin.io.tables.cells import decode_levels
from mpilin.io.validation.input_types import LABEL_FILE_OPTIONS
from mpilin.io.validation.missing_values import fill_with_zero, is_missing, mark_missing
from mpilin.logger import log
from mpilin.options.data import DataOptions
from mpilin.parallel.communicator import Communicator


def _decode_text_column(shards: list[Shard], column: int) -> np.ndarray:
    def decode_shard(shard: Shard) -> np.ndarray:
        assert shard.X.is_dense
        codes = np.nan_to_num(shard.X.values[:, column], nan=-1).astype(np.int64)
        return decode_levels(CodedColumn(codes, shard.features.levels[column]))

    return np.concatenate([decode_shard(shard) for shard in shards])


def open_label_source(read_options: ReadOptions) -> Source:
    """Open the file of --labels, with the options that apply to it."""
    options = DataOptions(**{name: getattr(read_options.options, name) for name in ("y", *LABEL_FILE_OPTIONS)})
    stored_levels = {**read_options.stored_levels, "y": read_options.get_known_levels("y")}
    label_read_options = ReadOptions(
        options, is_label_file=True, stored_levels=stored_levels, change_detector=read_options.change_detector
    )
    return open_source(str(read_options.options.labels), label_read_options)


class LabelFile:
    """The contents of the --labels file, joined to rows by name if both files have row names, else by position."""

    def __init__(self, read_options: ReadOptions) -> None:
        self._path = str(read_options.options.labels)
        source = open_label_source(read_options)
        shards = [batch.shard for batch in source.iterate_batches(0, source.size)]
        self.label_order = tuple(get_declared_order(shards[0]))
        self._targets = concatenate_targets(shards) if shards[0].y is None else None
        # With multiple targets, `_labels` holds row indices into `_targets`.
        self._labels = (
            np.arange(self._targets.local_row_count) if self._targets else np.concatenate([shard.y for shard in shards])
        )
        if self._labels.dtype == np.longdouble:
            missing_mask = is_missing(self._labels)
            self._labels = mark_missing(
                cast_to_common_dtype(Communicator(), fill_with_zero(self._labels, missing_mask)), missing_mask
            )
        columns = [_decode_text_column(shards, column) for column in shards[0].features.levels]
        columns += [shard.ids for shard in shards if shard.ids is not None]
        self._candidate_keys = [names for names in columns if len(np.unique(names)) == len(names) > 0]
        self._join_key: tuple[np.ndarray, np.ndarray] | None = None  # (row names shared with the data, their argsort)

    def choose_join_key(self, ids: np.ndarray | None) -> None:
        """Choose the column of unique names that matches most of the data's `ids`, or else join by position.

        Raises `InputError` if both files have row names but none match.
        """
        ids = np.zeros(0, str) if ids is None else ids
        match_counts = [np.isin(ids, names).sum() for names in self._candidate_keys]
        nonnumeric_ids = ids[np.char.strip(ids, "0123456789") != ""]  # AnnData numbers rows that have no names
        if any(match_counts):
            names = self._candidate_keys[int(np.argmax(match_counts))]
            self._join_key = names, np.argsort(names)
        elif self._candidate_keys and len(nonnumeric_ids):
            raise InputError(
                f"{self._path} has row names such as {str(self._candidate_keys[0][0])!r}, "
                f"but none matches the data's row names, such as {str(nonnumeric_ids[0])!r}; "
                "spell them identically, or remove the names to match rows by position"
            )
        log.info(f"took the labels from {self._path}, matching rows by {'name' if self._join_key else 'position'}")

    def lookup_labels(self, ids: np.ndarray | None, first_row: int, row_count: int) -> np.ndarray | Shard:
        """Return the labels, or a shard of targets, for the rows named `ids` or the `row_count` from `first_row`."""
        values = self._lookup_values(ids, first_row, row_count)
        if self._targets is None:
            return values
        missing_mask = is_missing(values)
        return take_targets(self._targets, fill_with_zero(values, missing_mask), missing_mask, self._path)

    def _lookup_values(self, ids: np.ndarray | None, first_row: int, row_count: int) -> np.ndarray:
        """Return `_labels` for the given rows, marked as missing where an id is not in the file."""
        if self._join_key is None:
            return self._labels[first_row : first_row + row_count]
        assert ids is not None
        names, order = self._join_key
        indices = order[np.searchsorted(names, ids, sorter=order).clip(max=len(names) - 1)]
        return mark_missing(self._labels[indices], names[indices] != ids)

    def check_row_count(self, row_count: int) -> None:
        """Raise `InputError` if rows are joined by position and the label count differs from `row_count`."""
        if self._join_key is None and len(self._labels) != row_count:
            raise InputError(f"{self._path} holds {len(self._labels):,} labels, but the data has {row_count:,} rows")


def attach_labels(
    shard: Shard, labels: np.ndarray | Shard, label_order: tuple[str, ...], read_options: ReadOptions
) -> None:
    """Set `shard`'s labels or targets from `labels`, and discard its row names unless --id was given.

    For data that is not a table, raises `InputError` for a missing label that `read_options` does not allow.
    """
    if isinstance(labels, Shard):
        attach_targets(shard, labels)
        shard.y, shard.ids = None, shard.ids if read_options.id_column else None
        return
    missing_mask = is_missing(labels)
    if shard.features.schema:  # `encode_table` handles missing labels later, and expects NaN for numeric ones
        if labels.dtype.kind in "iu" and missing_mask.any():
            labels = np.where(missing_mask, np.nan, labels.astype(np.longdouble))
    elif not read_options.allows_missing_labels and (is_invalid := missing_mask & (shard.get_weights() != 0)).any():
        row_index = int(np.argmax(is_invalid))
        name = "" if shard.ids is None else f", named {shard.ids[row_index]},"
        raise InputError(
            f"{read_options.options.labels}: the label of the data's row {shard.first_row + row_index + 1} "
            f"(counting from 1){name} is missing; --missing drop leaves such rows out of a fit"
        )
    shard.y, shard.label_order, shard.ids = labels, label_order, shard.ids if read_options.id_column else None


def scatter_labels(comm: Communicator, shard: Shard, read_options: ReadOptions) -> None:
    """Read the --labels file on rank 0, and attach to each rank's `shard` the labels of its rows. Collective."""
    rank_rows = gather_objects(comm, (shard.ids, shard.first_row, shard.local_row_count))
    rank_labels = []
    with comm.synchronize_errors(), read_options.change_detector.check_on_error():
        if comm.rank == 0:
            label_file = LabelFile(read_options)
            label_file.choose_join_key(None if shard.ids is None else np.concatenate([ids for ids, _, _ in rank_rows]))
            label_file.check_row_count(shard.row_count)
            rank_labels = [(label_file.lookup_labels(*row_info), label_file.label_order) for row_info in rank_rows]
    labels, label_order = scatter_objects(comm, rank_labels)
    with comm.synchronize_errors():
        attach_labels(shard, labels, label_order, read_options)
