"""Conversion of the --absorb columns to a `Panel`, and of the fitted parameters to the stored effects."""

from itertools import compress
from typing import NamedTuple

import numpy as np

from mpilin.data.labels import Labels
from mpilin.data.shard import Shard
from mpilin.errors import InputError
from mpilin.fit.absorbed.indicator_rank import compute_indicator_rank
from mpilin.fit.absorbed.pruning import prune_perfect_fit_rows
from mpilin.inference import sandwich
from mpilin.linalg.exchange import CODE_DTYPE
from mpilin.linalg.levels import Levels
from mpilin.linalg.products import matvec
from mpilin.linalg.reshape import take_major
from mpilin.model.absorbed import ALL_ZERO_LEVEL_EFFECT, AbsorbedEffects
from mpilin.parallel.communicator import Communicator
from mpilin.problem.absorbed.design import AbsorbedParameters
from mpilin.problem.absorbed.panel import Panel, RowRedistributor
from mpilin.problem.family import Family


class _LocalFactor(NamedTuple):
    """The levels of one factor that this rank owns."""

    local_range: slice
    levels: np.ndarray
    weights: np.ndarray  # total weight of each level's rows in the panel
    removed_row_levels: np.ndarray  # global level code of each removed row


class FixedEffects:
    """The absorbed factors, and the data redistributed by level without the perfectly fitted rows.

    `X`, `labels`, `offset` and `clusters` are in the panel's row order. Construction and `build_stored_effects` are
    collective.
    """

    def __init__(
        self, comm: Communicator, shard: Shard, labels: Labels, family: Family, should_count_parameters: bool
    ) -> None:
        """Take ownership of `shard.X` and of the absorbed columns.

        With `should_count_parameters`, `parameter_count` is the rank of the effects' indicators, and
        `nested_parameter_count` is that of the factors nested in the clusters, minus 1 for the intercept. Otherwise
        both are 0.
        """
        self._comm = comm
        self._family = family
        self._names = list(shard.absorbed)
        weighted_rows = None if labels.weight.all() else np.flatnonzero(labels.weight)
        row_selector = slice(None) if weighted_rows is None else weighted_rows
        y = labels.values[row_selector]
        weight = labels.weight[row_selector]
        factors = [Levels(comm, shard.absorbed.pop(name)[row_selector]) for name in self._names]
        is_retained, removals = prune_perfect_fit_rows(
            factors, y, labels.count_observations()[row_selector], is_count_model=family.link == "log"
        )
        removed_rows = np.concatenate([np.zeros(0, np.int64), *(removal.rows for removal in removals)])
        self._removals = [(removal.factor_index, len(removal.rows)) for removal in removals]
        row_count, self.removed_row_count = map(
            int, comm.allreduce_sums(len(is_retained) - len(removed_rows), len(removed_rows))
        )
        self.row_count = row_count
        if not row_count:
            raise InputError(
                f"--absorb {','.join(self._names)} leaves nothing to fit: every training row is removed in turn as "
                f"{self.removal_reason}"
            )
        self._factors = [self._build_local_factor(levels, weight * is_retained, removed_rows) for levels in factors]
        self.level_counts = comm.allreduce_sum_inplace(
            np.array([np.count_nonzero(factor.weights) for factor in self._factors])
        ).tolist()
        removed_shard_rows = removed_rows if weighted_rows is None else weighted_rows[removed_rows]
        self.removed_labels = Labels(y[removed_rows], weight[removed_rows], None)
        self._removed_x = take_major(shard.X, removed_shard_rows)
        self._removed_offset = 0 if shard.offset is None else shard.offset[removed_shard_rows]

        largest_index = int(np.argmax(self.level_counts))
        redistributor = RowRedistributor(factors[largest_index], is_retained, weighted_rows)
        self.parameter_count = (
            compute_indicator_rank(factors, self.level_counts, is_retained) if should_count_parameters else 0
        )
        self.clusters = None
        self.nested_parameter_count = 0
        if shard.cluster is not None:
            clusters = sandwich.encode_clusters(comm, shard.cluster[row_selector], weight)
            if should_count_parameters:
                self.nested_parameter_count = self._count_nested_parameters(factors, clusters, is_retained)
            self.clusters = redistributor.redistribute_vector(clusters.astype(CODE_DTYPE))
            del clusters
        # Redistribution holds two copies of X, so it precedes the other allocations.
        self.X = redistributor.redistribute_block([shard.release_matrix()])
        self.panel = Panel(factors, largest_index, redistributor)
        del factors
        self.labels = Labels(
            redistributor.redistribute_vector(y),
            redistributor.redistribute_vector(weight),
            None,
            weight_type=labels.weight_type,
        )
        self.offset = None if shard.offset is None else redistributor.redistribute_vector(shard.offset[row_selector])

    @property
    def removal_reason(self) -> str:
        """The phrase that describes a removed row, for messages."""
        return "a singleton in a level" + (", or in a level with only zeros" if self._family.link == "log" else "")

    def _build_local_factor(self, levels: Levels, weight: np.ndarray, removed_rows: np.ndarray) -> _LocalFactor:
        local_range = slice(*levels.bounds[self._comm.rank : self._comm.rank + 2])
        return _LocalFactor(
            local_range, levels.owned_levels, levels.sum_by_level(weight), levels.gather_global_codes(removed_rows)
        )

    def _count_nested_parameters(self, factors: list[Levels], clusters: np.ndarray, is_retained: np.ndarray) -> int:
        is_nested = [levels.is_constant_within_levels(clusters[is_retained], is_retained) for levels in factors]
        if not any(is_nested):
            return 0
        level_counts = list(compress(self.level_counts, is_nested))
        return compute_indicator_rank(list(compress(factors, is_nested)), level_counts, is_retained) - 1

    def get_level_counts(self) -> dict[str, int]:
        """Return the number of levels that remain in the panel, by factor name."""
        return dict(zip(self._names, self.level_counts, strict=True))

    def compute_mean_effects(self, parameters: AbsorbedParameters) -> tuple[list[np.ndarray], list[float]]:
        """Return each factor's effects for this rank's levels, and their means over the panel's rows. Collective."""
        comm = self._comm
        panel = self.panel
        other_effects = np.split(comm.allgatherv(parameters.of_others), panel.level_offsets[1:-1])
        local_effects = {
            factor_index: global_effects[self._factors[factor_index].local_range]
            for factor_index, global_effects in zip(panel.other_indices, other_effects, strict=False)
        }
        local_effects[panel.largest_index] = parameters.of_groups
        effects = [local_effects[factor_index] for factor_index in range(len(self._factors))]
        return effects, [
            float(np.divide(*comm.allreduce_sums(factor.weights @ factor_effects, factor.weights.sum())))
            for factor, factor_effects in zip(self._factors, effects, strict=True)
        ]

    def build_stored_effects(self, parameters: AbsorbedParameters) -> tuple[AbsorbedEffects, float, np.ndarray]:
        """Return the effects centred over the panel's rows, the intercept, and the removed rows' margins."""
        comm = self._comm
        local_effects, means = self.compute_mean_effects(parameters)
        effects = [
            comm.allgatherv(np.where(factor.weights > 0, factor_effects - mean, 0))
            for factor, factor_effects, mean in zip(self._factors, local_effects, means, strict=True)
        ]
        intercept = sum(means)
        margins = matvec(self._removed_x, parameters.coef) + intercept + self._removed_offset
        self._fit_removed_rows(effects, margins)
        levels = [comm.allgatherv(factor.levels) for factor in self._factors]
        return AbsorbedEffects(self._names, levels, effects), intercept, margins

    def _fit_removed_rows(self, effects: list[np.ndarray], margins: np.ndarray) -> None:
        """Solve for the removed rows' effects, updating `effects` and `margins` in place.

        In reverse order of removal, all other effects of each row are already known.
        """
        stop = len(margins)
        y = self.removed_labels.values
        for factor_index, row_count in reversed(self._removals):
            rows = slice(stop - row_count, stop)
            stop = stop - row_count
            for factor, factor_effects in zip(self._factors, effects, strict=True):
                margins[rows] += factor_effects[factor.removed_row_levels[rows]]
            row_effects = y[rows] - margins[rows]
            if self._family.link == "log":
                row_effects = np.where(y[rows] > 0, np.log(y[rows]) - margins[rows], ALL_ZERO_LEVEL_EFFECT)
            margins[rows] += row_effects
            effects[factor_index][self._comm.allgatherv(self._factors[factor_index].removed_row_levels[rows])] = (
                self._comm.allgatherv(row_effects)
            )
