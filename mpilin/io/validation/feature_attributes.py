"""Per-feature attributes of a data set: penalty factors, groups and coefficient bounds."""

from collections.abc import Callable

import numpy as np

from mpilin.data.column_values import parse_float
from mpilin.data.shard import Shard
from mpilin.data.terms import list_terms
from mpilin.errors import InputError
from mpilin.io.validation import array_checks
from mpilin.io.validation.missing_values import is_missing
from mpilin.options.data import DataOptions
from mpilin.options.declare import format_flag

FEATURE_ATTRIBUTES = ("penalty_factor", "feature_groups", "lower", "upper")  # fields of `DataOptions` and `Shard`
GROUP_BY_COLUMNS = "columns"
_INFEASIBLE_BOUNDS = {"lower": np.inf, "upper": -np.inf}


def _parse_scalar_bounds(options: DataOptions) -> dict[str, float]:
    bounds = {side: parse_float(text) for side in _INFEASIBLE_BOUNDS if (text := getattr(options, side))}
    return {side: bound for side, bound in bounds.items() if bound is not None}


def get_array_names(options: DataOptions, has_columns: bool = False) -> dict[str, str]:
    """Return the array name for each feature attribute whose option names an array rather than an inline value."""
    inline_fields = [*_parse_scalar_bounds(options)]
    if has_columns and options.feature_groups == GROUP_BY_COLUMNS:
        inline_fields.append("feature_groups")
    return {
        field: name for field in FEATURE_ATTRIBUTES if (name := getattr(options, field)) and field not in inline_fields
    }


def _validate_groups(values: np.ndarray, format_location: Callable[[int], str]) -> np.ndarray:
    if (missing_mask := is_missing(values)).any():
        raise InputError(f"{format_location(int(np.argmax(missing_mask)))} has no group; assign it a separate one")
    if values.dtype.kind == "U":
        return np.unique(values, return_inverse=True)[1].astype(np.int64)
    numbers = array_checks.validate_numbers(values, format_location)
    if (is_fractional := numbers != np.round(numbers)).any():
        index = int(np.argmax(is_fractional))
        raise InputError(f"{format_location(index)} is {numbers[index]:g}, but a group must be an integer")
    return values.astype(np.int64)


def _validate_bounds(side: str, values: np.ndarray, format_location: Callable[[int], str]) -> np.ndarray:
    if values.dtype.kind != "f":
        return array_checks.validate_numbers(values, format_location)
    if (is_invalid := np.isnan(values) | (values == _INFEASIBLE_BOUNDS[side])).any():
        index = int(np.argmax(is_invalid))
        raise InputError(
            f"{format_location(index)} is {array_checks.format_nonfinite(values[index])}; "
            f"for no {side} bound, give {-_INFEASIBLE_BOUNDS[side]}"
        )
    return values.astype(np.float64)


def validate_attribute(field: str, values: np.ndarray, format_location: Callable[[int], str]) -> np.ndarray:
    """Return the checked `values` of the feature attribute `field`: int64 for groups, otherwise float64."""
    if field == "penalty_factor":
        return array_checks.validate_numbers(values, format_location, allow_negative=False)
    return (
        _validate_groups(values, format_location)
        if field == "feature_groups"
        else _validate_bounds(field, values, format_location)
    )


def fill_feature_attributes(shard: Shard, options: DataOptions) -> None:
    """Set the attributes that `options` gives inline, and check all lengths and that lower <= upper.

    Call this once `shard.features` is final.
    """
    features = shard.features
    for side, bound in _parse_scalar_bounds(options).items():
        setattr(shard, side, np.repeat(_validate_bounds(side, np.array([bound]), lambda _: "a bound"), features.count))
        if features.variants:  # covariates are unbounded, as they are unpenalised
            getattr(shard, side)[len(features.variants.counted) :] = -_INFEASIBLE_BOUNDS[side]
    if options.feature_groups == GROUP_BY_COLUMNS and shard.feature_groups is None:
        group_sizes = [len(term.indices) for term in list_terms(features)]
        shard.feature_groups = np.repeat(np.arange(len(group_sizes)), group_sizes)
    for field in FEATURE_ATTRIBUTES:
        if (values := getattr(shard, field)) is not None and len(values) != features.count:
            raise InputError(
                f"{format_flag(field)} has {len(values):,} entries, but there are {features.count:,} features"
            )
    if shard.lower is not None and shard.upper is not None and (is_inverted := shard.lower > shard.upper).any():
        index = int(np.argmax(is_inverted))
        raise InputError(
            f"feature {features.get_name(index)} has the lower bound {shard.lower[index]:g}, "
            f"which is above its upper bound {shard.upper[index]:g}"
        )
