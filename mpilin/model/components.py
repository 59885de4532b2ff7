"""Optional components of a linear model, such as absorbed effects or a baseline hazard."""

from dataclasses import dataclass, fields
from pkgutil import resolve_name
from typing import ClassVar, Self

import h5py
import numpy as np

from mpilin.data.shard import Shard
from mpilin.parallel.communicator import Communicator

# The "module:class" in mpilin.model of each component, by its HDF5 group name.
_COMPONENT_CLASSES = {"absorbed": "absorbed:AbsorbedEffects", "baseline": "baseline:BaselineHazard"}


def write_datasets(group: h5py.Group, **arrays: np.ndarray | list[str] | None) -> None:
    """Write each of the numeric or string `arrays` to `group` as a dataset, skipping those that are None."""
    for name, values in arrays.items():
        if values is not None:
            is_text = isinstance(values, list) or np.asarray(values).dtype.kind == "U"
            group[name] = np.array(values, dtype=h5py.string_dtype()) if is_text else values


def read_dataset(dataset: h5py.Dataset) -> np.ndarray:
    """Return the contents of `dataset`, with strings decoded to a Unicode array."""
    return np.array(dataset.asstr()[()], str) if h5py.check_string_dtype(dataset.dtype) else dataset[()]


@dataclass
class ModelComponent:
    """The base class of a linear model's optional components.

    Array and numeric fields are stored as datasets, and None is omitted. A subclass with other field types overrides
    `write` and `read`.
    """

    required_options: ClassVar[tuple[str, ...]] = ()  # data options from training that also apply to new data

    def compute_margins(self, shard: Shard) -> np.ndarray | float:
        """Return this component's contribution to the margins of the rows of `shard`."""
        return 0.0

    def compute_output_columns(self, shard: Shard, margins: np.ndarray) -> dict[str, np.ndarray]:
        """Return this component's extra columns for the predictions file, by name."""
        return {}

    def warn_of_unseen_values(self, comm: Communicator, shard: Shard) -> None:
        """Log a warning if rows of `shard` have values that did not occur in training. Collective."""

    def write(self, group: h5py.Group) -> None:
        """Write each field that is not None to `group` as a dataset."""
        write_datasets(group, **{field.name: getattr(self, field.name) for field in fields(self)})

    @classmethod
    def read(cls, group: h5py.Group) -> Self:
        """Return the component whose fields are the datasets of `group`."""
        return cls(**{name: read_dataset(dataset) for name, dataset in group.items()})


def read_components(file: h5py.File) -> dict[str, ModelComponent]:
    """Return the components stored in the model `file`, by group name."""
    component_classes = {
        name: resolve_name(f"mpilin.model.{component_class}")
        for name, component_class in _COMPONENT_CLASSES.items()
        if name in file
    }
    return {name: component_class.read(file[name]) for name, component_class in component_classes.items()}
