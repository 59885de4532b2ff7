"""Encoding of covariates: one feature per numeric or date column, and one indicator per non-baseline level."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from mpilin.data.shard import Features, Shard, Variants, take_rows
from mpilin.errors import InputError
from mpilin.io.plink.missing_number import MissingNumberResolver
from mpilin.io.plink.sample_table import SampleTable
from mpilin.io.source import ReadOptions
from mpilin.io.tables.codebook import get_dense_values
from mpilin.io.tables.empty_columns import drop_empty_columns
from mpilin.io.tables.encoding import encode_table
from mpilin.io.tables.levels import MISSING_LEVEL
from mpilin.options.data import DataOptions
from mpilin.parallel.communicator import Communicator

CovariateLevels = dict[str, list[str] | None]  # by covariate, with the baseline first; None for numbers

_MAX_LEVELS = 1000
# Indicators are unpenalised, so a column that is not in --categorical needs this many samples per level.
_MIN_SAMPLES_PER_LEVEL = 10
_MAX_UNCHECKED_LEVELS = 20


class CovariateEncoding(NamedTuple):
    """The mapping from the columns of a covariate file to features."""

    levels: CovariateLevels
    schema: dict[str, Any]  # as fitted by `encode_table`

    @classmethod
    def from_model(cls, variants: Variants) -> "CovariateEncoding":
        """Return the encoding in a model's `variants`. With no stored schema, it has no dates and only text levels."""
        categories = [name for name, levels in variants.covariates.items() if levels is not None]
        schema = variants.covariate_schema or {"columns": list(variants.covariates), "verbatim": categories}
        return cls(variants.covariates, schema)

    def build_features(self) -> Features:
        """Return features for which the table reader gives each category as an index into its `levels`."""
        categories = {name: levels for name, levels in self.levels.items() if levels is not None}
        return Features(
            len(self.levels), list(self.levels), schema=self.schema | {"levels": categories, "baseline": {}}
        )

    def list_feature_names(self) -> list[str]:
        """Return the feature names: NAME for a numeric covariate, and NAME=LEVEL for each indicator."""
        names: list[str] = []
        for name, levels in self.levels.items():
            names += [name] if levels is None else [f"{name}={level}" for level in levels[1:]]
        return names


def compute_observed_means(features: np.ndarray, weight: np.ndarray) -> np.ndarray:
    """Return the weighted mean of each row of `features` over its values that are not NaN, or 0 if it has none."""
    observed_weights = ~np.isnan(features) @ weight
    means = np.nansum(features * weight, axis=1) / np.where(observed_weights, observed_weights, 1)
    minimums = np.fmin.reduce(features, axis=1)
    return np.where(minimums == np.fmax.reduce(features, axis=1), minimums, means)  # a constant stays constant


def _check_level_count(path: str, name: str, level_count: int, sample_count: int, is_declared: bool) -> None:
    if level_count > _MAX_LEVELS:
        raise InputError(f"{path}: {name} has {level_count:,} levels, and the limit is {_MAX_LEVELS:,}; --drop it")
    max_level_count = min(max(_MAX_UNCHECKED_LEVELS, sample_count // _MIN_SAMPLES_PER_LEVEL), max(sample_count - 1, 1))
    if level_count > max_level_count and not is_declared:
        raise InputError(
            f"{path}: column {name} has {level_count:,} levels in {sample_count:,} samples, like an identifier, and "
            f"each would be an unpenalised indicator; pass --drop {name}, or --categorical {name} if that is intended"
        )


class CovariateReader:
    """A reader of the covariate columns `names` of `table`, or of those in a model's `encoding`."""

    def __init__(
        self,
        table: SampleTable,
        names: list[str],
        options: DataOptions,
        encoding: CovariateEncoding | None,
        resolver: MissingNumberResolver,
    ) -> None:
        self._table = table
        self._options = replace(
            table.options,
            drop=tuple(name for name in table.header if name and name not in names),
            baseline=options.baseline,
            missing=options.missing or "drop",
        )
        self._samples = table.read_samples(
            ReadOptions(self._options, reference_features=encoding and encoding.build_features())
        )
        if encoding is None:
            drop_empty_columns(Communicator(), self._samples)
        features = self._samples.features
        numeric_columns = {}
        for column, values in enumerate(get_dense_values(self._samples.X).T):
            name = features.get_name(column)
            if column not in features.levels and name not in (features.schema or {})["times"]:
                numeric_columns[f"covariates/{name}"] = name, values
        resolver.resolve_columns(table, numeric_columns)

    def _select_samples(self, sample_indices: np.ndarray) -> Shard:
        return take_rows(self._samples, sample_indices).assign_row_numbers(Communicator())

    def find_incomplete_samples(self) -> np.ndarray:
        """Return a mask of the samples that lack a covariate."""
        return np.isnan(get_dense_values(self._samples.X)).any(axis=1)

    def fit_encoding(self, sample_indices: np.ndarray, weight: np.ndarray | None) -> CovariateEncoding:
        """Return the levels and baselines of the training samples `sample_indices`, whose weights are `weight`."""
        shard = replace(self._select_samples(sample_indices), weight=weight)
        read_options = ReadOptions(self._options, needs_baseline=True)
        schema = encode_table(Communicator(), shard, read_options, self._table.path).features.schema
        assert schema is not None
        levels: CovariateLevels = dict.fromkeys(schema["columns"])
        declared_names = schema["declared_categories"]
        for name, column_levels in schema["levels"].items():
            _check_level_count(self._table.path, name, len(column_levels), len(sample_indices), name in declared_names)
            baseline = schema["baseline"].get(name)
            levels[name] = sorted(column_levels, key=lambda level: level != baseline)
        return CovariateEncoding(levels, schema)

    def encode_samples(self, sample_indices: np.ndarray, encoding: CovariateEncoding) -> np.ndarray:
        """Return the covariates as a features x samples array, with NaN where the training mean is to be imputed."""
        read_options = ReadOptions(
            self._table.options, for_tree=True, reference_features=encoding.build_features(), keeps_all_rows=True
        )
        shard = encode_table(Communicator(), self._select_samples(sample_indices), read_options, self._table.path)
        features = [np.zeros((0, len(sample_indices)))]
        for values, levels in zip(get_dense_values(shard.X).T, encoding.levels.values(), strict=True):
            if levels is None:
                features.append(values[None])
                continue
            codes = np.nan_to_num(values, nan=levels.index(MISSING_LEVEL)) if MISSING_LEVEL in levels else values
            features.append(np.where(np.isnan(codes), np.nan, codes == np.arange(1, len(levels))[:, None]))
        return np.concatenate(features)
