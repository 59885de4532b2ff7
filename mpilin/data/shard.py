"""The `Shard`, one rank's partition of a data set, and the metadata of its features and targets."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from mpilin.data.roles import ROLES
from mpilin.linalg.imputed import ImputedCells
from mpilin.linalg.reshape import take_major
from mpilin.linalg.storage.blocks import Block, get_major_size
from mpilin.parallel.communicator import Communicator


class TargetMetadata(NamedTuple):
    """JSON-serializable metadata of the columns of `Shard.targets`."""

    size: int
    names: list[str] | None
    classes: dict[str, list[str]]  # for text targets, by name: the strings that are encoded as 0 and 1


class Variants(NamedTuple):
    """Metadata of features read from PLINK files, which are the variants followed by the covariates."""

    counted: list[str]  # per variant: the allele whose copies are counted
    other: list[str]
    means: np.ndarray  # per feature: the value imputed for a missing one
    covariates: dict[str, list[str] | None]  # by name: the levels, or None if the covariate is numeric
    case_control: list[str]  # role keys of the labels in PLINK's case/control coding, where 0 is missing
    labels_from_fam: bool
    # Release 0.2.0 stored none of the following fields.
    loci: list[str] | None = None  # per variant: CHROMOSOME:POSITION
    has_id: np.ndarray | None = None  # per variant: False if its ID in the .bim is "."
    covariate_schema: dict[str, Any] | None = None  # the equivalent of `Features.schema`
    signed_columns: Sequence[str] = ()  # the columns in which -9 is a plausible value


@dataclass
class Features:
    """Metadata of the columns of X. A model stores it, so that new data is read like the training data."""

    count: int
    names: list[str] | None = None
    levels: dict[int, list[str]] = field(default_factory=dict)  # for trees: the levels of each categorical column
    schema: dict[str, Any] | None = None  # JSON-serializable mapping from a table's columns to features
    targets: TargetMetadata | None = None  # for multiple targets
    variants: Variants | None = None

    def get_name(self, index: int) -> str:
        """Return the name of feature `index`, or "x{index}" if the features have no names."""
        return self.names[index] if self.names else f"x{index}"


@dataclass
class Shard:
    """One rank's consecutive rows of a data set. Lower ranks hold earlier rows.

    A column shard differs only in `X`, which has the rows of all ranks but only consecutive columns from
    `first_column`. In the shapes below, n is `local_row_count` and p is `features.count`.

    Attributes
    ----------
    X : Block of shape (n, p)
        The feature matrix, row-major, with sorted indices in each row.
    features : Features
        The metadata of all p features.
    y : ndarray of shape (n,) or None
        Labels, as numbers or numpy strings.
    weight, offset : ndarray of shape (n,) or None
        Row weights, and the terms added to the margins.
    groups, strata, cluster : ndarray of shape (n,) or None
        The values of --groups, --strata and --cluster, as numbers or numpy strings.
    ids : ndarray or None
        One identifier per row, for the predictions. With genotypes, it has shape (n, 2): FID and IID.
    event : ndarray of shape (n,) or None
        1.0 for an event and 0.0 for censoring.
    absorbed : dict of str to ndarray of shape (n,)
        The levels of each column in --absorb, as numbers or numpy strings.
    targets : Block of shape (n, target_count) or None
        Multiple targets, instead of `y`: `Dense` with NaN for missing values, or `Ones` for multilabel data.
    target_names : list of str or None
        The names of the columns of `targets`.
    target_columns : dict of str to ndarray of shape (n,)
        Targets that were read as separate vectors. Used only while reading.
    penalty_factor, feature_groups, lower, upper : ndarray of shape (p,) or None
        The penalty factor, group and coefficient bounds of every feature.
    imputed_cells : ImputedCells or None
        The cells of `X` that were imputed, in training and validation data.
    first_row : int
        The global index of this rank's first row.
    first_column : int or None
        The global index of the first column of `X` in a column shard, and otherwise None.
    row_count : int
        The number of rows on all ranks together.
    owns_matrix : bool
        Whether a fit may overwrite or free the memory of `X`.
    label_order : tuple of str
        The class order that an array or a label file declares. A table's is in `features.schema`.
    """

    X: Block
    features: Features
    y: np.ndarray | None = None
    weight: np.ndarray | None = None
    offset: np.ndarray | None = None
    groups: np.ndarray | None = None
    ids: np.ndarray | None = None
    event: np.ndarray | None = None
    strata: np.ndarray | None = None
    cluster: np.ndarray | None = None
    absorbed: dict[str, np.ndarray] = field(default_factory=dict)
    targets: Block | None = None
    target_names: list[str] | None = None
    target_columns: dict[str, np.ndarray] = field(default_factory=dict)
    penalty_factor: np.ndarray | None = None
    feature_groups: np.ndarray | None = None
    lower: np.ndarray | None = None
    upper: np.ndarray | None = None
    imputed_cells: ImputedCells | None = None
    first_row: int = 0
    first_column: int | None = None
    row_count: int = 0
    owns_matrix: bool = True
    label_order: tuple[str, ...] = ()

    @property
    def is_column_shard(self) -> bool:
        """Whether `X` is partitioned across ranks by columns rather than by rows."""
        return self.first_column is not None

    @property
    def local_row_count(self) -> int:
        """The number of rows that this rank owns, which is the length of its row vectors."""
        if not self.is_column_shard:
            return get_major_size(self.X)
        row_vector = next(iter(self.get_row_vectors().values()), None)
        return (
            len(row_vector)
            if row_vector is not None
            else get_major_size(self.X if self.targets is None else self.targets)
        )

    def assign_row_numbers(self, comm: Communicator) -> "Shard":
        """Set `first_row` and `row_count` from every rank's `local_row_count`, and return `self`. Collective."""
        counts = comm.allgather(self.local_row_count)
        self.first_row = sum(counts[: comm.rank])
        self.row_count = sum(counts)
        return self

    def get_weights(self) -> np.ndarray:
        """Return `weight`, or ones of shape (local_row_count,) if there is none."""
        return np.ones(self.local_row_count) if self.weight is None else self.weight

    def get_row_vectors(self) -> dict[str, np.ndarray]:
        """Return the per-row arrays other than `X` and `targets`.

        Returns
        -------
        dict of str to ndarray
            Each array that is present, by role key (see `mpilin.data.roles`).
        """
        vectors: dict[str, np.ndarray] = {}
        for key, role in ROLES.items():
            if role.is_multi_column:
                vectors |= {f"{key}/{name}": values for name, values in getattr(self, key).items()}
            elif (values := getattr(self, key)) is not None:
                vectors[key] = values
        return vectors

    def with_row_vectors(self, vectors: dict[str, np.ndarray]) -> "Shard":
        """Return a shallow copy in which `vectors` are added or replace the existing ones.

        Parameters
        ----------
        vectors : dict of str to ndarray
            Per-row arrays, by role key.

        Returns
        -------
        Shard
            A shard that shares its arrays with this one and with `vectors`.
        """
        fields: dict[str, Any] = {key: dict(getattr(self, key)) for key, role in ROLES.items() if role.is_multi_column}
        for key, values in vectors.items():
            field_name, _, name = key.partition("/")
            if name:
                fields[field_name][name] = values
            else:
                fields[key] = values
        return replace(self, **fields)

    def release_matrix(self) -> Block:
        """Remove `X` from the shard and return it, so that the caller can free it after rearranging it."""
        block = self.X
        del self.X
        return block


def take_rows(shard: Shard, rows: np.ndarray) -> Shard:
    """Return a copy of the local `rows` of `shard`, without `imputed_cells`."""
    targets = None if shard.targets is None else take_major(shard.targets, rows)
    subset = replace(shard, X=take_major(shard.X, rows), targets=targets, imputed_cells=None)
    return subset.with_row_vectors({key: values[rows] for key, values in shard.get_row_vectors().items()})
