"""Roles: the per-row vectors of a data set other than its features, such as labels, weights and offsets.

A vector's role key is the name of the `Shard` field that stores it, or FIELD/NAME if that field is a dict of vectors.
"""

from collections.abc import Callable
from typing import Literal, NamedTuple

from mpilin.errors import InputError
from mpilin.options.data import DataOptions
from mpilin.options.declare import parse_names

TARGETS_KEY = "target_columns"


class Role(NamedTuple):
    """The command-line flag, value type and missing-value rules of one role."""

    flag: str
    value_type: Literal["labels", "numbers", "events", "groups", "levels", "names"]
    is_multi_column: bool = False
    is_scoring_only: bool = False  # not required for prediction
    allows_missing: bool = False  # even in a training row


ROLES = {
    "y": Role("--y", "labels", is_scoring_only=True),
    "weight": Role("--weight", "numbers"),
    "offset": Role("--offset", "numbers"),
    "groups": Role("--groups", "groups"),
    "event": Role("--event", "events", is_scoring_only=True),
    "strata": Role("--strata", "levels"),
    "cluster": Role("--cluster", "levels"),
    "absorbed": Role("--absorb", "levels", is_multi_column=True),
    TARGETS_KEY: Role("--y", "labels", is_multi_column=True, allows_missing=True),
    "ids": Role("--id", "names", allows_missing=True),
}


def get_role(key: str) -> Role:
    """Return the role for a `key` of the form FIELD or FIELD/NAME."""
    return ROLES[key.partition("/")[0]]


def is_target(key: str) -> bool:
    """Return whether the role `key` denotes one of multiple target columns."""
    return key.startswith(f"{TARGETS_KEY}/")


def _build_role_keys(field: str, column_names: tuple[str, ...]) -> dict[str, str]:
    if "" in column_names or len({name.casefold() for name in column_names}) < len(column_names):
        raise InputError(f"{ROLES[field].flag} takes a list of different names, not {','.join(column_names)!r}")
    return {f"{field}/{name}": name for name in column_names}


def get_role_names(options: DataOptions, ids: str | None = None) -> dict[str, str]:
    """Return the column or array names in `options`, by role key. `ids` is the value of --id.

    The name for "y" may still be a comma-separated list; see `parse_label_names`.
    """
    role_names = {key: getattr(options, key, None) for key, role in ROLES.items() if not role.is_multi_column} | {
        "ids": ids
    }
    return {key: name for key, name in role_names.items() if name} | _build_role_keys("absorbed", options.absorb)


def parse_label_names(y: str, has_column: Callable[[str], bool]) -> dict[str, str]:
    """Return the column names in the --y value `y`, by role key: one label column, or one target per list item.

    `y` is not split at commas if a column has exactly that name.
    """
    return {"y": y} if "," not in y or has_column(y) else _build_role_keys(TARGETS_KEY, parse_names(y))
