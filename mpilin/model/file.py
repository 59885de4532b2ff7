"""Reading and writing the model file: plain HDF5 that h5py can read, as specified in docs/files.md."""

import json
import math
from collections import deque
from dataclasses import fields
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from mpilin import registry
from mpilin.data.shard import Features, TargetMetadata, Variants
from mpilin.errors import InputError
from mpilin.files import replace_atomically
from mpilin.metrics.breakdown import Breakdown
from mpilin.model.components import read_dataset, write_datasets
from mpilin.model.model import Model, ValidationCurve
from mpilin.model.targets import MultiTargetModel
from mpilin.model.training import ScaleStatistics, TrainingStatistics
from mpilin.parallel.communicator import Communicator

FORMAT = "mpilin-model"
VERSION = 2
_VARIANT_TEXT_FIELDS = ("counted", "other", "loci")
_VARIANT_ARRAY_FIELDS = ("means", "has_id")


def _to_json_value(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _to_json_value(member) for key, member in value.items()}
    if isinstance(value, list | tuple):
        return [_to_json_value(member) for member in value]
    if isinstance(value, np.ndarray | np.generic):
        return _to_json_value(value.tolist())
    return None if isinstance(value, float) and not math.isfinite(value) else value


def to_json(value: Any) -> str:
    """Return `value` as strict JSON, with NaN and infinity converted to null."""
    return json.dumps(_to_json_value(value))


def save_json(value: Any, path: str | Path) -> None:
    """Write `value` to `path` atomically, as strict JSON."""
    with replace_atomically(path) as partial_path:
        partial_path.write_text(to_json(value) + "\n")


def _write_training(training: TrainingStatistics, file: h5py.File) -> None:
    field_values = {name: value for name, value in vars(training).items() if value is not None and name != "breakdown"}
    arrays = {name: value for name, value in field_values.items() if isinstance(value, np.ndarray)}
    metadata = {
        name: value._asdict() if name == "scale" else value
        for name, value in field_values.items()
        if name not in arrays
    }
    file.create_group("training").update(arrays, facts=to_json(metadata))
    if training.breakdown:
        training.breakdown.write(file.create_group("training/breakdown"))


def _read_training(group: h5py.Group) -> TrainingStatistics:
    """Return the training statistics in `group`, ignoring unknown fields that a later release may add."""
    field_values = json.loads(group["facts"][()]) | {
        name: group[name][:] for name in group if name not in ("facts", "breakdown")
    }
    if "breakdown" in group:
        field_values["breakdown"] = Breakdown.read(group["breakdown"])
    if scale := field_values.get("scale"):
        field_values["scale"] = ScaleStatistics(*(scale[name] for name in ScaleStatistics._fields))
    return TrainingStatistics(
        **{field.name: field_values[field.name] for field in fields(TrainingStatistics) if field.name in field_values}
    )


def _write_variants(variants: Variants, group: h5py.Group) -> None:
    metadata = variants._asdict()
    write_datasets(group, **{name: metadata.pop(name) for name in (*_VARIANT_TEXT_FIELDS, *_VARIANT_ARRAY_FIELDS)})
    group["facts"] = to_json(metadata)


def _read_variants(group: h5py.Group) -> Variants:
    texts = {name: group[name].asstr()[:].tolist() for name in _VARIANT_TEXT_FIELDS if name in group}
    arrays = {name: group[name][:] for name in _VARIANT_ARRAY_FIELDS if name in group}
    return Variants(**texts, **arrays, **json.loads(group["facts"][()]))


def write_model(model: Model, file: h5py.File) -> None:
    """Write the common attributes and the type-specific data of `model` to the open HDF5 `file`."""
    features = model.features
    file.attrs.update(format=FORMAT, version=model.format_version, model=model.name, features=features.count)
    write_datasets(file, classes=model.classes, feature_names=features.names)
    if features.variants:
        _write_variants(features.variants, file.create_group("variants"))
    if model.curve:
        curve = model.curve
        group = file.create_group("curve")
        group.update(at=curve.path_values, mean=curve.mean, error=curve.error)
        group.attrs.update(score=curve.score, over=curve.path_parameter, chosen=curve.selected_index)
    records = {"levels": features.levels, "schema": features.schema, "summary": model.summary, "origin": model.origin}
    records["targets_read"] = features.targets._asdict() if features.targets else None
    file.update({name: to_json(record) for name, record in records.items() if record})
    if model.training:
        _write_training(model.training, file)
    model.write(file)


def save_model(model: Model, path: str | Path, comm: Communicator | None = None) -> None:
    """Write `model` to `path` atomically.

    Collective if `comm` is given: rank 0 writes the file and receives the other ranks' data one chunk at a time.
    """
    chunks = model.gather_chunks(comm := comm or Communicator())
    try:
        if comm.rank == 0:
            # Write through a Python file, so that a full disk raises one OSError and not many from HDF5's clean-up.
            with (
                replace_atomically(path) as partial_path,
                partial_path.open("w+b") as stream,
                h5py.File(stream, "w") as file,
            ):
                write_model(model.to_stored_model(), file)
                for name, rows, values in chunks:
                    file[name][rows] = values
                file.attrs.pop("incomplete", None)
    finally:
        deque(chunks, maxlen=0)  # the other ranks send their chunks here; rank 0 receives them even after a failure


def _read_model(file: h5py.File) -> Model:
    def read_record(name: str) -> dict[str, Any]:
        return json.loads(file[name][()]) if name in file else {}

    names = file["feature_names"].asstr()[:].tolist() if "feature_names" in file else None
    levels = {int(feature): levels for feature, levels in read_record("levels").items()}
    targets = TargetMetadata(**targets_record) if (targets_record := read_record("targets_read")) else None
    curve = None
    if group := file.get("curve"):
        path_values, mean, error = (group[name][:] for name in ("at", "mean", "error"))
        curve = ValidationCurve(
            group.attrs["score"], group.attrs["over"], path_values, mean, error, int(group.attrs["chosen"])
        )
    model_class = MultiTargetModel if "targets" in file else registry.get_model_class(file.attrs["model"])
    model = model_class.read(
        file,
        name=file.attrs["model"],
        features=Features(int(file.attrs["features"]), names, levels, read_record("schema") or None, targets),
        classes=read_dataset(file["classes"]) if "classes" in file else None,
        curve=curve,
        summary=read_record("summary"),
        origin=read_record("origin"),
        training=_read_training(file["training"]) if "training" in file else None,
    )
    if "variants" in file:
        model.features.variants = _read_variants(file["variants"])
    return model


def load_model(path: str | Path) -> Model:
    """Return the model stored at `path`, or raise InputError if it is unreadable, incomplete or too new."""
    if not Path(path).exists():
        raise InputError(f"{path} does not exist")
    try:
        with h5py.File(path, "r", locking=False) as file:
            if file.attrs.get("format") != FORMAT:
                raise InputError(f"{path} is not an mpilin model")
            if file.attrs["version"] > VERSION:
                raise InputError(f"{path} is a model of format version {file.attrs['version']}; upgrade mpilin")
            if file.attrs.get("incomplete"):
                raise InputError(f"{path} contains only some of its targets; finish the fit first")
            return _read_model(file)
    except (OSError, KeyError) as error:
        raise InputError(f"cannot read the model {path}: {error}") from None
