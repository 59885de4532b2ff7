"""The interface of a file format's reader: `ReadOptions` in, `Source` out."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from mpilin.data.shard import Features, Shard
from mpilin.errors import InputError
from mpilin.io.paths.change_detection import FileChangeDetector
from mpilin.io.validation.input_types import InputType
from mpilin.io.validation.missing_values import is_missing
from mpilin.linalg.storage.blocks import Block
from mpilin.options.data import DataOptions
from mpilin.parallel.communicator import Communicator

BATCH_ENTRIES = 1 << 22  # stored entries per batch of rows


@dataclass(frozen=True)
class ReadOptions:
    """Options that determine how a data set is read, and what it must contain.

    Attributes
    ----------
    options : DataOptions
        The user's data options.
    needs_labels : bool
        Whether data without labels is an error.
    for_tree : bool
        Whether categories are kept as codes and missing values as NaN, for a tree model.
    needs_baseline : bool
        Whether one level of each category must be omitted, as an unpenalised fit requires.
    reference_features : Features or None
        The features of a model or of the training data, which the data must match.
    default_x : str
        Name of the feature matrix to read if the file has it and `options` names no other.
    default_y : str
        Default name of the labels, used as `default_x` is; "" for none.
    default_weight : str or None
        Default name of the weights. In a file of arrays, None stands for "weight".
    default_event : str or None
        Default name of the event indicators.
    id_column : str or None
        Name of the column to read into `Shard.ids`.
    reads_row_names : bool
        Whether `Shard.ids` falls back to the file's own row names, if it has any.
    keeps_all_rows : bool
        Whether no row may be dropped, as in prediction.
    is_label_file : bool
        Whether the input is the --labels file.
    keeps_missing : bool
        Whether missing values are preserved for a later job to drop or reject, as in conversion.
    inherited_options : frozenset of str
        Names of the options taken from a model, which need not apply to this data.
    stored_levels : mapping of str to sequence of str
        A model's text levels, by role key.
    change_detector : FileChangeDetector
        Tracks every file that is opened with these options.
    """

    options: DataOptions
    needs_labels: bool = True
    for_tree: bool = False
    needs_baseline: bool = False
    reference_features: Features | None = None
    default_x: str = "X"
    default_y: str = "y"
    default_weight: str | None = None
    default_event: str | None = None
    id_column: str | None = None
    reads_row_names: bool = False
    keeps_all_rows: bool = False
    is_label_file: bool = False
    keeps_missing: bool = False
    inherited_options: frozenset[str] = frozenset()
    stored_levels: Mapping[str, Sequence[str]] = field(default_factory=dict)
    change_detector: FileChangeDetector = field(default_factory=FileChangeDetector, compare=False)

    @property
    def drops_missing(self) -> bool:
        """Whether rows with a missing value are dropped: --missing drop, unless `keeps_all_rows`."""
        return self.options.missing == "drop" and not self.keeps_all_rows

    @property
    def allows_missing_labels(self) -> bool:
        """Whether a missing label is accepted, to be preserved, dropped or left unscored."""
        return self.keeps_missing or self.drops_missing or self.keeps_all_rows

    def get_known_levels(self, role_key: str) -> Sequence[str]:
        """Return the model's text levels for `role_key`; for "y", --classes takes precedence."""
        if role_key == "y" and (classes := getattr(self.options, "classes", None)):
            return classes
        return self.stored_levels.get(role_key, ())


class DataStatistics(NamedTuple):
    """The size and storage of a data set once it is read, for planning.

    Attributes
    ----------
    row_count, feature_count : int
        The shape of X.
    entry_count : int
        Number of stored entries of X.
    is_dense : bool
        Whether X is stored densely.
    bytes_per_entry : float
        Bytes per stored entry, including its index if X is sparse.
    is_exact : bool
        False if the sizes are estimated from a sample.
    class_count : int
        Number of distinct labels, estimated from a sample.
    has_fractional_labels : bool
        Whether the labels are continuous: more than two distinct numbers, not all of them integers.
    target_count : int
        Number of targets of multi-target data; 0 for a single y.
    is_streamed : bool
        Whether X stays on disk.
    is_packed : bool
        Whether X holds 2-bit packed genotypes, which are split by columns and never copied or streamed.
    is_table : bool
        Whether the data is read from a table.
    """

    row_count: int
    feature_count: int
    entry_count: int
    is_dense: bool
    bytes_per_entry: float
    is_exact: bool
    class_count: int = 0
    has_fractional_labels: bool = False
    target_count: int = 0
    is_streamed: bool = False
    is_packed: bool = False
    is_table: bool = False

    @property
    def nbytes(self) -> float:
        """The size of X in bytes, including the row offsets of sparse storage."""
        return self.entry_count * self.bytes_per_entry + (0 if self.is_dense else 8 * self.row_count)

    @property
    def has_feature_names(self) -> bool:
        """Whether the features are table columns or variants, which always have names.

        Memory estimates also take this to mean that Arrow and DuckDB are loaded.
        """
        return self.is_table or self.is_packed

    @property
    def is_dense_binary_table(self) -> bool:
        """Whether numeric columns are decoded in batches, as Parquet's are, and then concatenated."""
        return self.is_table and self.is_exact and self.is_dense

    def divide_among(self, rank_count: int) -> "DataStatistics":
        """Return the statistics of one of `rank_count` equal row shards, with counts rounded up."""
        return self._replace(row_count=-(-self.row_count // rank_count), entry_count=-(-self.entry_count // rank_count))

    def with_labels(self, sample: np.ndarray | None) -> "DataStatistics":
        """Return a copy with `class_count` and `has_fractional_labels` estimated from the labels in `sample`."""
        if sample is None:
            return self
        labels, counts = np.unique(sample[~is_missing(sample)], return_counts=True)
        has_fractional_labels = (
            labels.dtype.kind == "f" and len(labels) > 2 and bool((labels != np.round(labels)).any())
        )
        singleton_count = int(np.sum(counts == 1))
        doubleton_count = int(np.sum(counts == 2))
        # Chao's estimator of the number of classes that the sample missed
        unseen_count = min(
            singleton_count * (singleton_count - 1) // (2 * doubleton_count + 2), max(self.row_count - len(sample), 0)
        )
        if unseen_count and labels.dtype.kind != "U" and not has_fractional_labels:
            unseen_count = min(unseen_count, int(labels[-1]) - int(labels[0]) + 1 - len(labels))
        return self._replace(class_count=len(labels) + unseen_count, has_fractional_labels=has_fractional_labels)


class RowBatch(NamedTuple):
    """Consecutive rows that a `Source` yields, and its read position after them."""

    shard: Shard
    end: int  # position in the source, from 0 to `Source.size`


class UnsplittableError(InputError):
    """An error for a range that may start inside a row, so that one rank must read the file from its start."""


class Source(ABC):
    """A reader of one input file or directory.

    A format's reader is called with `(path, read_options)`. It reads little data and calls no collective.
    Ranges of rows are given as positions from 0 to `size`; a row belongs to the range in which it starts.
    Only `read` and `read_columns` are collective.

    Attributes
    ----------
    input_type : InputType
        The description of the input, and the data options that apply to it.
    size : int
        The cost of reading the input, in any unit comparable to one stored entry.
    is_splittable : bool
        Whether reading can start at any position.
    holds_genotypes : bool
        If True, the source yields no batches, and `plink.genotype_set` reads it.
    declared_bytes : int
        A lower bound on the memory that the rows need, from the shapes that the file declares.
    columns : Features or None
        The columns of a table, whose batches still have to be encoded; None for a matrix.
    max_batch_entries : int
        Limit on the stored entries per batch. Callers lower it when memory is scarce.
    can_be_reopened : bool
        Whether rereading rows from the input is as fast as reading them from a scratch copy.
    """

    input_type: InputType
    size: int
    is_splittable = True
    holds_genotypes = False
    declared_bytes = 0
    columns: Features | None = None
    max_batch_entries = sys.maxsize
    can_be_reopened = False

    @abstractmethod
    def estimate_statistics(self) -> DataStatistics:
        """Return the statistics of the whole input, from its declared shapes or a small sample."""

    @abstractmethod
    def iterate_batches(self, start: int, stop: int) -> Iterator[RowBatch]:
        """Yield the rows that start between positions `start` and `stop`, in bounded batches.

        Parameters
        ----------
        start, stop : int
            A half-open range of positions, from 0 to `size`.

        Yields
        ------
        RowBatch
            Consecutive rows, in file order. There is at least one batch, even for an empty range.
        """

    def read_independently(self, start: int, stop: int) -> Iterator[RowBatch]:
        """Yield the rows of `iterate_batches` in batches of any size, for a rank that keeps them all in memory."""
        return self.iterate_batches(start, stop)

    def open_row_reader(self) -> AbstractContextManager[Callable[[tuple[int, int]], Block]]:
        """Return a context manager for a thread-safe function that rereads X's rows `(start, stop)`.

        Required if `can_be_reopened`. Each batch's `Shard.first_row` must then be its row index in the file.
        """
        raise NotImplementedError

    def should_read_collectively(self, rank_count: int) -> bool:
        """Return whether `read` is cheaper than `read_independently` on `rank_count` ranks."""
        return False

    def read(self, comm: Communicator, start: int, stop: int) -> list[Shard]:
        """Return this rank's rows, from position `start` to `stop`. Collective.

        Parameters
        ----------
        comm : Communicator
            The ranks that read the input together.
        start, stop : int
            This rank's range of positions. The ranks' ranges must partition 0 to `size`.

        Returns
        -------
        list of Shard
            Consecutive batches of rows, in file order.
        """
        with comm.synchronize_errors():
            return [batch.shard for batch in self.read_independently(start, stop)]

    def read_columns(self, comm: Communicator) -> Shard | None:
        """Return this rank's column shard, or None if column ranges cannot be read independently. Collective."""
        return None


def compute_batch_bounds(start: int, stop: int, step: int) -> list[int]:
    """Return the bounds of batches of size `step` from `start` to `stop`; an empty range gives one batch."""
    return [start, *range(start + step, stop, step), stop]


def to_float32_if_exact(values: np.ndarray) -> np.ndarray:
    """Return float64 `values` as float32 if the cast is lossless, and otherwise unchanged."""
    if values.dtype != np.float64:
        return values
    with np.errstate(over="ignore"):
        for subset in (values[:100], values):
            float32_values = subset.astype(np.float32)
            if not ((float32_values == subset) | (subset != subset)).all():
                return values
    return float32_values
