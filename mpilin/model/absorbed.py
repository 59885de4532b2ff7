"""Absorbed fixed effects of categorical columns."""

from dataclasses import dataclass
from typing import Self

import h5py
import numpy as np

from mpilin.data.labels import encode_labels, format_list
from mpilin.data.shard import Shard
from mpilin.errors import InputError
from mpilin.logger import log
from mpilin.model.components import ModelComponent, read_dataset, write_datasets
from mpilin.parallel.communicator import Communicator

ALL_ZERO_LEVEL_EFFECT = -30.0  # represents minus infinity: a rate 1e-13 times the average level's


@dataclass
class AbsorbedEffects(ModelComponent):
    """The effect of each level of each absorbed column.

    A column's effects have mean 0 over the training rows, so an unseen level gets effect 0.
    """

    required_options = ("absorb",)

    names: list[str]
    levels: list[np.ndarray]  # one sorted array per column
    effects: list[np.ndarray]

    def encode_levels(self, shard: Shard) -> list[np.ndarray]:
        """Return, for each absorbed column, each row's index into `levels`, or -1 for an unseen level.

        If the column names of `shard` differ from `names`, columns are matched by position.
        """
        columns_by_name = shard.absorbed
        if len(columns_by_name) != len(self.names):
            raise InputError(f"this model has absorbed effects, so it needs each row's {format_list(self.names)}")
        columns = [
            columns_by_name[name]
            for name in (self.names if set(columns_by_name) == set(self.names) else columns_by_name)
        ]
        return [encode_labels(column, levels) for column, levels in zip(columns, self.levels, strict=True)]

    def compute_margins(self, shard: Shard) -> np.ndarray:
        """Return the sum of the absorbed effects for each row of `shard`."""
        return self.sum_effects(self.encode_levels(shard))

    def sum_effects(self, level_codes: list[np.ndarray]) -> np.ndarray:
        """Return the sum of the absorbed effects for each row, given the result of `encode_levels`."""
        pairs = zip(level_codes, self.effects, strict=True)
        return np.sum([np.where(codes < 0, 0, effects[codes]) for codes, effects in pairs], axis=0)

    def mask_all_zero_levels(self, level_codes: list[np.ndarray], log_means: np.ndarray) -> np.ndarray:
        """Return `log_means` with a constant for each row of a level that had only zero counts in training.

        A positive count there has an infinite loss under every model, so it must not favour any candidate.
        """
        pairs = zip(level_codes, self.effects, strict=True)
        is_masked = np.any([(codes >= 0) & (effects[codes] == ALL_ZERO_LEVEL_EFFECT) for codes, effects in pairs], 0)
        return np.where(is_masked, ALL_ZERO_LEVEL_EFFECT, log_means)

    def compute_output_columns(self, shard: Shard, margins: np.ndarray) -> dict[str, np.ndarray]:
        """Return the column `unseen_levels`: each row's number of levels that did not occur in training."""
        return {"unseen_levels": np.sum([codes < 0 for codes in self.encode_levels(shard)], axis=0)}

    def warn_of_unseen_values(self, comm: Communicator, shard: Shard) -> None:
        """Log, for each absorbed column, the number of rows whose level did not occur in training. Collective."""
        unseen_counts = comm.allreduce_sum_inplace(
            np.array([np.count_nonzero(codes < 0) for codes in self.encode_levels(shard)])
        )
        for name, row_count in zip(self.names, unseen_counts.tolist(), strict=True):
            if row_count:
                log.warning(
                    f"{row_count:,} rows have a level of {name} never seen in training, and get its average effect"
                )

    def write(self, group: h5py.Group) -> None:
        """Write `names` to `group`, and each column's levels and effects to a subgroup named by its index."""
        write_datasets(group, names=self.names)
        for column_index, (levels, effects) in enumerate(zip(self.levels, self.effects, strict=True)):
            write_datasets(group.create_group(str(column_index)), levels=levels, effects=effects)

    @classmethod
    def read(cls, group: h5py.Group) -> Self:
        """Return the absorbed effects that `write` stored in `group`."""
        names = read_dataset(group["names"]).tolist()
        levels, effects = (
            [read_dataset(group[f"{column_index}/{key}"]) for column_index in range(len(names))]
            for key in ("levels", "effects")
        )
        return cls(names, levels, effects)
