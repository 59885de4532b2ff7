"""The read options that make new data match a fitted model's training data."""

from dataclasses import replace
from typing import Any

import numpy as np

from mpilin import registry
from mpilin.data.roles import TARGETS_KEY
from mpilin.io.source import ReadOptions
from mpilin.model.linear import LinearModel
from mpilin.model.model import Model
from mpilin.options.data import DataOptions

_INHERITED_OPTIONS = ("offset", "exposure", "missing", "na", "literal")
_OFFSET_OPTIONS = {"offset", "exposure"}  # both specify the offset, so setting either overrides both


def _get_stored_levels(model: Model) -> dict[str, list[str]]:
    """Return the model's string-valued classes, strata and absorbed levels, by role key."""
    levels: dict[str, np.ndarray | None] = {"y": model.classes}
    # Typed as Any, because importing BaselineHazard loads kernels.
    components: dict[str, Any] = model.components if isinstance(model, LinearModel) else {}
    if absorbed := components.get("absorbed"):
        levels |= {f"absorbed/{name}": values for name, values in zip(absorbed.names, absorbed.levels, strict=True)}
    if (baseline := components.get("baseline")) and baseline.stratum is not None:
        levels["strata"] = np.unique(baseline.stratum)
    target_classes = model.features.targets.classes if model.features.targets else {}
    return {f"{TARGETS_KEY}/{name}": classes for name, classes in target_classes.items()} | {
        key: values.tolist() for key, values in levels.items() if values is not None and values.dtype.kind == "U"
    }


def build_read_options(model: Model, options: DataOptions) -> ReadOptions:
    """Return read options that match the training data of `model`, except where `options` overrides them."""
    training_options = model.origin.get("options", {})
    user_options = set(options.list_non_default_options())
    if user_options & _OFFSET_OPTIONS:
        user_options |= _OFFSET_OPTIONS
    components = model.components.values() if isinstance(model, LinearModel) else ()
    inheritable_names = (
        *_INHERITED_OPTIONS,
        *(name for component in components for name in component.required_options),
    )
    inherited_values = {
        name: training_options[name]
        for name in inheritable_names
        if name in training_options and name not in user_options
    }
    return ReadOptions(
        replace(options, **inherited_values),
        needs_labels=options.y is not None,
        for_tree=model.name in registry.TREES,
        reference_features=model.features,
        default_x=training_options.get("x", "X"),
        default_y=training_options.get("y", "y"),
        default_weight=training_options.get("weight"),
        default_event=training_options.get("event"),
        keeps_all_rows=True,
        stored_levels=_get_stored_levels(model),
        inherited_options=frozenset(inherited_values),
    )
