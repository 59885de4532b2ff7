"""Sources for files of named arrays: a matrix with its row vectors, a table, or labels."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from itertools import pairwise

import numpy as np

from mpilin.data.labels import MAX_CLASSES, find_unique_labels
from mpilin.data.roles import TARGETS_KEY, get_role, get_role_names, is_target, parse_label_names
from mpilin.data.shard import Features, Shard, take_rows
from mpilin.data.spelling import build_aliases, is_normalized_ascii, resolve_level
from mpilin.errors import InputError
from mpilin.io.formats.matrices import StoredMatrix
from mpilin.io.formats.store import TARGET_NAMES, ArrayStore, StoredTable, StoredVector, StoreOpener
from mpilin.io.formats.stored_array import AbsentDataError
from mpilin.io.reading.targets import as_targets, check_target_count
from mpilin.io.source import BATCH_ENTRIES, DataStatistics, ReadOptions, RowBatch, Source, compute_batch_bounds
from mpilin.io.tables.layout import TableLayout
from mpilin.io.tables.markers import AMBIGUOUS_MARKERS, MISSING_MARKERS
from mpilin.io.validation import array_checks, feature_attributes
from mpilin.io.validation.input_types import MATRIX, STORED_TABLE
from mpilin.io.validation.missing_values import fill_with_zero, is_missing, mark_missing
from mpilin.io.validation.usable_rows import allows_missing_values
from mpilin.linalg.redistribute import redistribute_by_minor, to_common_storage
from mpilin.linalg.reshape import compute_starts, count_minor_entries, to_dense_array, transpose_block
from mpilin.linalg.storage.blocks import Block, make_dense
from mpilin.options.declare import format_flag
from mpilin.parallel import threads
from mpilin.parallel.communicator import Communicator

# Labels are sampled in evenly spaced ranges, since rows are often sorted by label.
_SAMPLE_RANGE_COUNT = 16
_SAMPLE_ROWS = 1 << 13
_MAX_COUNTED_ROWS = 1 << 26  # one rank reads this many labels in about a second


def _add_label_statistics(statistics: DataStatistics, labels: StoredVector) -> DataStatistics:
    """Return `statistics` with the class count estimated from sampled ranges of `labels`.

    If there are at least as many classes as ranges, others may lie between the ranges, so all labels are counted, up to
    `_MAX_COUNTED_ROWS` rows.
    """
    starts = range(0, statistics.row_count, max(_SAMPLE_ROWS, statistics.row_count // _SAMPLE_RANGE_COUNT))
    statistics = statistics.with_labels(
        np.concatenate([labels.read(slice(start, start + _SAMPLE_ROWS)) for start in starts])
    )
    may_have_more = (
        starts.step > _SAMPLE_ROWS
        and _SAMPLE_RANGE_COUNT <= statistics.class_count <= MAX_CLASSES
        and not statistics.has_fractional_labels
    )
    if not may_have_more or statistics.row_count > _MAX_COUNTED_ROWS:
        return statistics
    batch_labels = [
        find_unique_labels(labels.read(slice(*bounds)))
        for bounds in pairwise(compute_batch_bounds(0, statistics.row_count, BATCH_ENTRIES))
    ]
    return statistics._replace(class_count=int(np.sum(~is_missing(np.unique(np.concatenate(batch_labels))))))


def _get_label_order(labels: StoredVector) -> tuple[str, ...]:
    return () if labels.order is None else tuple(labels.order.astype(str).tolist())


def _normalize_levels(values: np.ndarray, key: str, read_options: ReadOptions) -> np.ndarray:
    """Return a text vector with its levels normalised as in a table. Numbers and labels are unchanged."""
    if values.dtype.kind != "U" or get_role(key).value_type == "labels":
        return values
    levels = find_unique_labels(values)
    aliases = build_aliases(read_options.get_known_levels(key))
    if not aliases and is_normalized_ascii(levels.tolist()):
        return values
    return np.array([resolve_level(level, aliases) for level in levels.tolist()], str)[np.searchsorted(levels, values)]


def _list_candidate_paths(name: str) -> list[str]:
    """Return the paths to try for `name`: an AnnData column may be given without its "obs/" prefix."""
    return [name, f"obs/{name}"]


def _find_vector(store: ArrayStore, *paths: str) -> StoredVector | None:
    return next(filter(None, map(store.find_vector, paths)), None)


def _find_row_vector(store: ArrayStore, name: str) -> StoredVector | None:
    """Return the vector or one-column sparse matrix `name` as a vector, or None if there is neither."""
    if (
        (vector := _find_vector(store, *_list_candidate_paths(name)))
        or not (matrix := store.find_matrix(name))
        or matrix.shape[1] != 1
    ):
        return vector

    def read(row_slice: slice) -> np.ndarray:
        row_start, row_stop, _ = row_slice.indices(matrix.shape[0])
        return to_dense_array(matrix.read_rows(row_start, row_stop), np.arange(row_stop - row_start))[:, 0]

    return StoredVector(matrix.shape[:1], read)


def _find_role_vector(store: ArrayStore, key: str, name: str) -> StoredVector | None:
    """Return the vector `name` or None, setting its array's `content_type` from the role `key`."""
    vector = _find_row_vector(store, name)
    if vector and vector.array and key != "offset":
        vector.array.content_type = "weights" if key == "weight" else "varying"
    return vector


def _has_array(store: ArrayStore, name: str) -> bool:
    return bool(_find_vector(store, *_list_candidate_paths(name)) or store.find_matrix(name))


def _resolve_label_names(store: ArrayStore, y_name: str) -> dict[str, str]:
    """Return the array names for `y_name` by role key: one for y or a target matrix, or one per target vector."""
    # `convert` writes target vectors in this layout.
    if y_name == "y" and not _has_array(store, y_name) and (target_names := store.find_vector(TARGET_NAMES)):
        return {f"{TARGETS_KEY}/{name}": f"{TARGETS_KEY}/{name}" for name in target_names.read(slice(None)).astype(str)}
    return parse_label_names(y_name, partial(_has_array, store))


class _StoredTargets:
    """A stored y of shape (rows, targets), with its target names."""

    def __init__(self, store: ArrayStore, matrix: StoredMatrix) -> None:
        check_target_count(matrix.shape[1], matrix.name)
        self.matrix = matrix
        matrix.allow_missing = True
        target_names = store.find_vector(TARGET_NAMES)
        self._names = target_names if target_names and target_names.shape == matrix.shape[1:] else None

    @classmethod
    def from_store(cls, store: ArrayStore, name: str | None) -> "_StoredTargets | None":
        if name is None or ((vector := _find_row_vector(store, name)) and len(vector.shape) != 2):
            return None
        return cls(store, matrix) if (matrix := store.find_matrix(name)) else None

    def attach_to_shard(self, shard: Shard, row_start: int, row_stop: int) -> Shard:
        block = as_targets(
            self.matrix.read_rows(row_start, row_stop), array_checks.BlockLocator(self.matrix.name, row_start)
        )
        names = self._names.read(slice(None)).astype(str).tolist() if self._names else None
        return replace(shard, targets=block, target_names=names)


class MatrixSource(Source):
    """A source for a dense or sparse matrix and its row vectors, in an `ArrayStore`."""

    input_type = MATRIX

    def __init__(self, opener: StoreOpener, store: ArrayStore, x_name: str, read_options: ReadOptions) -> None:
        self._opener = opener
        self._x_name = x_name
        self._read_options = read_options
        self._vector_names: dict[str, str] = {}  # array names, by role key
        self._targets_name: str | None = None
        self._dense_target_count = 0
        matrix = self._open_matrix(store)
        self.size = matrix.size
        self._shape = matrix.shape
        self._statistics = matrix.compute_statistics()
        self.declared_bytes = int(matrix.entry_count * self._statistics.bytes_per_entry) + matrix.shape[0]
        self.can_be_reopened = matrix.supports_direct_read
        if not matrix.shape[1]:
            raise InputError(f"{matrix.name} has no features")
        self._vector_names = self._resolve_vector_names(store)
        if targets := _StoredTargets.from_store(store, self._vector_names.get("y")):
            self._targets_name = self._vector_names.pop("y")
            if targets.matrix.shape[0] != self._shape[0]:
                raise self._make_shape_error(store, self._targets_name, targets.matrix.shape, self._shape[0], "rows")
            target_statistics = targets.matrix.compute_statistics()
            self.declared_bytes += int(target_statistics.entry_count * target_statistics.bytes_per_entry)
            self._dense_target_count = target_statistics.feature_count if target_statistics.is_dense else 0
        target_count = targets.matrix.shape[1] if targets else sum(map(is_target, self._vector_names))
        self._statistics = self._statistics._replace(target_count=target_count)
        for key in self._vector_names:
            self._open_vector(store, key)

    def _resolve_vector_names(self, store: ArrayStore) -> dict[str, str]:
        read_options = self._read_options
        options = self._read_options.options
        default_names = {"weight": read_options.default_weight or "weight", "event": read_options.default_event}
        names = {
            key: name
            for key, name in default_names.items()
            if name and _find_vector(store, *_list_candidate_paths(name))
        }
        names |= get_role_names(options, read_options.id_column)
        if y_name := names.pop("y", None):
            return names | _resolve_label_names(store, y_name)
        for y_name in (read_options.default_y, "y") if read_options.default_y and not options.labels else ():
            if labels := {
                key: name for key, name in _resolve_label_names(store, y_name).items() if _has_array(store, name)
            }:
                return names | labels
        return names | {"y": "y"} if read_options.needs_labels else names

    def _open_matrix(self, store: ArrayStore) -> StoredMatrix:
        if (matrix := store.find_matrix(self._x_name)) is None:
            raise store.make_lookup_error(f"{self._x_name} of rows x features", "--x")
        read_options = self._read_options
        matrix.allow_missing = read_options.for_tree or read_options.drops_missing
        if "weight" in self._vector_names and not read_options.keeps_all_rows:
            matrix.is_row_ignored = partial(self._has_zero_weight, store)
        return matrix

    def _has_zero_weight(self, store: ArrayStore, rows: np.ndarray) -> np.ndarray:
        row_start = int(rows.min())
        return self._open_vector(store, "weight").read(slice(row_start, int(rows.max()) + 1))[rows - row_start] == 0

    def _open_vector(self, store: ArrayStore, key: str) -> StoredVector:
        name = self._vector_names[key]
        return self._require_vector(
            store, _find_role_vector(store, key, name), name, get_role(key).flag, self._shape[0]
        )

    def _require_vector(
        self, store: ArrayStore, vector: StoredVector | None, name: str, option: str, length: int
    ) -> StoredVector:
        if vector is None:
            raise store.make_lookup_error(name, option)
        if vector.shape != (length,):
            raise self._make_shape_error(store, name, vector.shape, length, "entries")
        return vector

    def _make_shape_error(
        self, store: ArrayStore, name: str, shape: tuple[int, ...], length: int, unit: str
    ) -> InputError:
        return InputError(
            f"{store.path}: {name} has shape {shape}, but {self._x_name}, which is {self._shape}, needs {length} {unit}"
        )

    def estimate_statistics(self) -> DataStatistics:
        """Return the exact sizes from the declared shapes, with the class count estimated from the labels."""
        if "y" in self._vector_names and self._shape[0]:
            # Planning needs only the shapes, so absent data is reported later, when it is read.
            with self._opener() as store, suppress(AbsentDataError):
                return _add_label_statistics(self._statistics, self._open_vector(store, "y"))
        return self._statistics

    def iterate_batches(self, start: int, stop: int) -> Iterator[RowBatch]:
        """Yield the rows from position `start` to `stop`, with `first_row` set to each batch's index in the file."""
        with self._opener() as store:
            matrix = self._open_matrix(store)
            template = self._read_shard_template(store)
            for begin, end in pairwise(
                compute_batch_bounds(start, stop, min(self._choose_batch_size(matrix), self.max_batch_entries))
            ):
                row_start = matrix.find_row_index(begin)
                row_stop = matrix.find_row_index(end)
                shard = self._build_shard(store, matrix.read_rows(row_start, row_stop), row_start, row_stop, template)
                yield RowBatch(replace(shard, first_row=row_start), end)

    def _choose_batch_size(self, matrix: StoredMatrix) -> int:
        """Return the positions per batch, reduced to allow for dense targets, which may far outnumber the features."""
        entries_per_row = max(self.size // max(self._shape[0], 1), 1)
        return max(
            matrix.choose_batch_size() * entries_per_row // (entries_per_row + self._dense_target_count),
            entries_per_row,
        )

    def read_independently(self, start: int, stop: int) -> Iterator[RowBatch]:
        """Yield the rows from position `start` to `stop` as one batch, which avoids a copy to concatenate them."""
        with self._opener() as store:
            matrix = self._open_matrix(store)
            row_start = matrix.find_row_index(start)
            row_stop = matrix.find_row_index(stop)
            yield RowBatch(
                self._build_shard(
                    store, matrix.read_rows(row_start, row_stop), row_start, row_stop, self._read_shard_template(store)
                ),
                stop,
            )

    @contextmanager
    def open_row_reader(self) -> Iterator[Callable[[tuple[int, int]], Block]]:
        """Keep the store open, and yield a function that reads the matrix rows `(start, stop)`."""
        with self._opener() as store:
            matrix = self._open_matrix(store)
            yield lambda bounds: matrix.read_rows(*bounds)

    def should_read_collectively(self, rank_count: int) -> bool:
        """Return whether the matrix's layout favours reading by columns on `rank_count` ranks."""
        with self._opener() as store:
            return self._open_matrix(store).should_read_by_columns(rank_count)

    def read(self, comm: Communicator, start: int, stop: int) -> list[Shard]:
        """Return this rank's rows, reading column ranges and redistributing them if that is cheaper. Collective."""
        with comm.synchronize_errors(), self._opener() as store:
            matrix = self._open_matrix(store)
            local_blocks = (
                [matrix.read_columns(comm.rank, comm.size)] if matrix.should_read_by_columns(comm.size) else []
            )
        if not local_blocks:
            return super().read(comm, start, stop)
        local_blocks = [to_common_storage(comm, local_blocks.pop())]  # in a list, so redistribution can free it
        if local_blocks[0].is_dense:
            row_start = matrix.find_row_index(start)
        else:
            row_start = int(
                np.searchsorted(
                    compute_starts(comm.allreduce_sum_inplace(count_minor_entries(local_blocks[0])) + 1), start
                )
            )
        bounds = [*(min(bound, self._shape[0]) for bound in comm.allgather(row_start)), self._shape[0]]
        block = transpose_block(redistribute_by_minor(comm, local_blocks, bounds))
        with comm.synchronize_errors(), self._opener() as store:
            return [
                self._build_shard(
                    store, block, bounds[comm.rank], bounds[comm.rank + 1], self._read_shard_template(store)
                )
            ]

    def read_columns(self, comm: Communicator) -> Shard | None:
        """Return this rank's column shard, or None if the layout or the options rule one out. Collective."""
        # A column shard takes its local row count from its labels, and cannot drop rows.
        if "y" not in self._vector_names or self._read_options.drops_missing:
            return None
        with comm.synchronize_errors(), self._opener() as store:
            matrix = self._open_matrix(store)
            shard = None
            if matrix.has_column_shards(comm.size):
                row_start, row_stop = threads.compute_even_bounds(self._shape[0], comm.size)[comm.rank : comm.rank + 2]
                shard = self._build_shard(
                    store,
                    matrix.read_column_shard(comm.rank, comm.size),
                    row_start,
                    row_stop,
                    self._read_shard_template(store),
                )
        if shard:
            shard.first_column = sum(comm.allgather(shard.X.minor_size)[: comm.rank])
        return shard

    def _read_shard_template(self, store: ArrayStore) -> Shard:
        """Return a shard with no rows that holds the features and, for training data, the feature attributes."""
        feature_count = self._shape[1]
        names = store.find_feature_names(self._x_name)
        if names and names.shape != (feature_count,):
            raise InputError(
                f"{store.path}: the feature names have shape {names.shape}, "
                f"but {self._x_name} has {feature_count} features"
            )
        features = Features(feature_count, names.read(slice(None)).astype(str).tolist() if names else None)
        shard = Shard(make_dense(np.zeros((0, 0))), features)
        if not self._read_options.reference_features:
            for field, name in feature_attributes.get_array_names(self._read_options.options).items():
                setattr(shard, field, self._read_feature_attribute(store, field, name))
        return shard

    def _read_feature_attribute(self, store: ArrayStore, field: str, name: str) -> np.ndarray:
        vector = self._require_vector(
            store, _find_vector(store, name, f"var/{name}"), name, format_flag(field), self._shape[1]
        )
        return feature_attributes.validate_attribute(
            field, vector.read(slice(None)), lambda index: f"{store.path}: {name}: feature {index}"
        )

    def _build_shard(self, store: ArrayStore, block: Block, row_start: int, row_stop: int, template: Shard) -> Shard:
        row_slice = slice(row_start, row_stop)
        vectors = dict[str, np.ndarray]()
        for key in sorted(self._vector_names, key=lambda key: key != "weight"):
            values = self._open_vector(store, key).read(row_slice)
            if key == "ids":
                vectors[key] = np.where(is_missing(values), "", values.astype(str))
            else:
                name = f"{store.path}: {self._vector_names[key]}"
                values = _normalize_levels(values, key, self._read_options)
                self._reject_missing_markers(values, key, name, row_start)
                vectors[key] = self._validate_vector(values, key, vectors.get("weight"), name, row_start)
        shard = replace(template, X=block).with_row_vectors(vectors)
        if "y" in self._vector_names:
            shard.label_order = _get_label_order(self._open_vector(store, "y"))
        if self._read_options.reads_row_names and shard.ids is None and (names := store.find_row_names(self._x_name)):
            shard.ids = names.read(row_slice).astype(str) if names.shape == self._shape[:1] else None
        if not (targets := _StoredTargets.from_store(store, self._targets_name)):
            return shard
        if "weight" in self._vector_names:
            targets.matrix.is_row_ignored = partial(self._has_zero_weight, store)
        return targets.attach_to_shard(shard, row_start, row_stop)

    def _reject_missing_markers(self, values: np.ndarray, key: str, name: str, row_start: int) -> None:
        """Raise `InputError` if a training row's group, cluster, stratum or absorbed level is a word such as NA."""
        read_options = self._read_options
        is_level = get_role(key).value_type in ("groups", "levels") and values.dtype.kind == "U"
        if not is_level or read_options.reference_features or self._vector_names[key] in read_options.options.literal:
            return
        if (is_marker := np.isin(values, list(MISSING_MARKERS | AMBIGUOUS_MARKERS))).any():
            index = int(np.argmax(is_marker))
            raise InputError(
                f"{name}: row {row_start + index} (counting from 0) is {str(values[index])!r}, "
                "which could be a missing value or a level. Store a missing value as empty text, or pass "
                f"--literal {self._vector_names[key]} if it is a level"
            )

    def _validate_vector(
        self, values: np.ndarray, key: str, weight: np.ndarray | None, name: str, row_start: int
    ) -> np.ndarray:
        """Return the checked `values` of the role `key`, keeping missing-value markers where they are allowed.

        In a row whose `weight` is 0, non-finite values and invalid events are marked as missing instead of rejected.
        """
        read_options = self._read_options
        role = get_role(key)
        missing_mask = is_missing(values)

        def format_location(index: int) -> str:
            return f"{name}: row {row_start + index} (counting from 0)"

        may_ignore_rows = weight is not None and (
            role.is_scoring_only or role.allows_missing or not read_options.keeps_all_rows
        )
        has_zero_weight = weight == 0 if may_ignore_rows else np.zeros(len(values), bool)
        if role.value_type == "events":
            missing_mask |= has_zero_weight
        if values.dtype.kind == "f":
            missing_mask |= has_zero_weight & np.isinf(values)
        if not allows_missing_values(read_options, key) and (missing_mask & ~has_zero_weight).any():
            index = int(np.argmax(missing_mask & ~has_zero_weight))
            hint = "" if read_options.keeps_all_rows else "; --missing drop leaves such rows out of a fit"
            raise InputError(f"{format_location(index)} is {'NaN' if values.dtype.kind == 'f' else 'missing'}{hint}")
        values = array_checks.validate_role_vector(fill_with_zero(values, missing_mask), key, format_location)
        return mark_missing(values, missing_mask) if missing_mask.any() else values


class StoredTableSource(Source):
    """A source for a table in an `ArrayStore`, with one position per cell."""

    input_type = STORED_TABLE

    def __init__(
        self, opener: StoreOpener, path: str, x_name: str, table: StoredTable, read_options: ReadOptions
    ) -> None:
        self._opener = opener
        self._path = path
        self._x_name = x_name
        self._row_count = table.row_count
        array_checks.check_shape((table.row_count, len(table.names)), path)
        self._layout = TableLayout(path, read_options, table.names, table.column_types, table.roles)
        self._column_count = len(table.names)
        self.size = table.row_count * self._column_count
        self.columns = self._layout.features
        self.declared_bytes = 4 * table.row_count * len(self._layout.feature_columns)

    def estimate_statistics(self) -> DataStatistics:
        """Return statistics from the stored row count and a sample of the first rows."""
        sample = next(self.iterate_batches(0, min(self.size, BATCH_ENTRIES // 64))).shard
        return self._layout.estimate_statistics(sample, self._row_count, is_exact=True)

    def iterate_batches(self, start: int, stop: int) -> Iterator[RowBatch]:
        """Yield the rows from position `start` to `stop`, parsed but not yet encoded."""
        with self._opener() as store:
            table = store.find_table(self._x_name)
            assert table is not None
            for begin, end in pairwise(compute_batch_bounds(start, stop, min(BATCH_ENTRIES, self.max_batch_entries))):
                row_start, row_stop = (-(-position // self._column_count) for position in (begin, end))
                yield RowBatch(
                    self._layout.parse_row_range(table.read(slice(row_start, row_stop)), row_start, row_stop), end
                )


class LabelSource(Source):
    """A source for a --labels file of arrays: one vector, one vector per target, or a target matrix."""

    input_type = MATRIX

    def __init__(self, store: ArrayStore, name: str, read_options: ReadOptions) -> None:
        self._read_options = read_options
        self._shard = Shard(make_dense(np.zeros((0, 0))), Features(0))
        if targets := _StoredTargets.from_store(store, name):
            self.size = targets.matrix.shape[0]
            self._shard = targets.attach_to_shard(self._shard, 0, self.size)
        else:
            self._read_vectors(store, _resolve_label_names(store, name))
        self._shard.X = make_dense(np.zeros((self.size, 0)))
        if (names := store.find_row_names(name)) and names.shape == (self.size,):
            self._shard.ids = names.read(slice(None)).astype(str)

    def _read_vectors(self, store: ArrayStore, names: dict[str, str]) -> None:
        vectors = {}
        for key, name in names.items():
            if (vector := _find_role_vector(store, key, name)) is None or len(vector.shape) != 1:
                raise store.make_lookup_error(f"{name} with one label per row", "--y")
            values = _normalize_levels(vector.read(slice(None)), key, self._read_options)
            missing_mask = is_missing(values)
            labels = array_checks.validate_labels(
                fill_with_zero(values, missing_mask), lambda index: f"{store.path}: label {index} (counting from 0)"
            )
            vectors[key] = mark_missing(labels, missing_mask)
            self.size = len(labels)
            self._shard.label_order = _get_label_order(vector) if key == "y" else ()
        if any(len(labels) != self.size for labels in vectors.values()):
            raise InputError(f"{store.path}: the targets {', '.join(names.values())} differ in length")
        self._shard = self._shard.with_row_vectors(vectors)

    def estimate_statistics(self) -> DataStatistics:
        """Return statistics with the number of labelled rows and no features."""
        return DataStatistics(self.size, 0, 0, True, 0, True)

    def iterate_batches(self, start: int, stop: int) -> Iterator[RowBatch]:
        """Yield the labels of rows `start` to `stop`, which are already in memory, as one batch."""
        yield RowBatch(
            self._shard if stop - start == self.size else take_rows(self._shard, np.arange(start, stop)), stop
        )


def open_arrays(opener: StoreOpener, read_options: ReadOptions) -> Source:
    """Return the table, label or matrix source for the store that `opener` opens."""
    with opener() as store:
        x_name = read_options.options.x or store.find_default_name() or "X"
        if not read_options.options.x and read_options.default_x != "X" and store.find_matrix(read_options.default_x):
            x_name = read_options.default_x
        if table := store.find_table(x_name):
            return StoredTableSource(opener, store.path, x_name, table, read_options)
        if read_options.is_label_file:
            is_only_array = _has_array(store, x_name) and (len(store.list_contents()) == 1 or store.is_single_matrix)
            return LabelSource(store, read_options.options.y or (x_name if is_only_array else "y"), read_options)
        return MatrixSource(opener, store, x_name, read_options)
