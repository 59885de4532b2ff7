"""Incremental writing of a data set to HDF5, one batch of rows at a time."""

import json
from collections.abc import Iterable

import h5py
import numpy as np

from mpilin.data.roles import TARGETS_KEY, get_role_names
from mpilin.data.shard import Features, Shard, take_rows
from mpilin.errors import InputError
from mpilin.files import DeferredErrorFile, replace_atomically
from mpilin.io.formats.hdf5_tables import LEVELS_ATTRIBUTE, ROLES_ATTRIBUTE, SCHEMA_ATTRIBUTE
from mpilin.io.formats.hierarchy import LABEL_ORDER
from mpilin.io.formats.store import TARGET_NAMES
from mpilin.io.reading.concatenation import cast_vector
from mpilin.io.validation.feature_attributes import FEATURE_ATTRIBUTES, get_array_names
from mpilin.linalg.reshape import to_sparse
from mpilin.linalg.storage.blocks import Block, get_major_size
from mpilin.options.data import DataOptions

_CHUNK_BYTES = 1 << 20


def _to_hdf5_array(values: np.ndarray | list[str]) -> np.ndarray:
    if isinstance(values, np.ndarray) and values.dtype.kind != "U":
        return values
    if any("\0" in text for text in values):
        raise InputError("HDF5 cannot store text that holds a NUL character")
    return np.array(values, h5py.string_dtype())


def _cast_for_storage(values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    if dtype.kind != "O":
        return cast_vector(values, dtype)
    return _to_hdf5_array(
        values if values.dtype.kind == "U" else cast_vector(values, np.promote_types(values.dtype, str))
    )


def _append_array(file: h5py.File, name: str, values: np.ndarray) -> None:
    """Append `values` to the dataset `name`, first copying the dataset to a wider dtype if `values` needs one."""
    old_dataset = file.get(name)
    if values.dtype.kind == "U" or (old_dataset is not None and old_dataset.dtype.kind == "O"):
        dtype = h5py.string_dtype()
    else:
        dtype = values.dtype if old_dataset is None else np.promote_types(old_dataset.dtype, values.dtype)
    if old_dataset is None or dtype != old_dataset.dtype:
        chunk_rows = max(
            1, min(_CHUNK_BYTES // dtype.itemsize // int(np.prod(values.shape[1:])), max(len(values), 1024))
        )
        row_shape = values.shape[1:]
        if old_dataset is not None:
            del file[name]
        file.create_dataset(name, (0, *row_shape), dtype, chunks=(chunk_rows, *row_shape), maxshape=(None, *row_shape))
        for start in range(0, 0 if old_dataset is None else len(old_dataset), 16 * chunk_rows):
            _append_array(file, name, old_dataset[start : start + 16 * chunk_rows])
    dataset = file[name]
    dataset.resize(len(dataset) + len(values), axis=0)
    dataset[len(dataset) - len(values) :] = _cast_for_storage(values, dtype)


def _append_block(file: h5py.File, name: str, block: Block) -> None:
    if block.is_dense and not isinstance(file.get(name), h5py.Group):
        _append_array(file, name, block.values)
    elif isinstance(file.get(name), h5py.Dataset):
        raise InputError("a dense file is followed by a sparse one; name the sparse one first")
    else:
        block = to_sparse(block)
        starts = block.starts[1:] + len(file[f"{name}/data"]) if name in file else block.starts
        _append_array(file, f"{name}/indptr", starts)
        _append_array(file, f"{name}/indices", block.indices.view(np.int32))
        _append_array(file, f"{name}/data", block.values)
        shape = len(file[f"{name}/indptr"]) - 1, max(block.minor_size, file[name].attrs.get("shape", (0, 0))[1])
        file[name].attrs.update({"shape": shape, "encoding-type": "csr_matrix"})


def _append_rows(file: h5py.File, shard: Shard) -> None:
    _append_block(file, "X", shard.X)
    if shard.targets is not None:
        if shard.features.schema:
            raise InputError("a converted table holds targets only as columns; give these --labels to train instead")
        _append_block(file, "y", shard.targets)
    for key, values in shard.get_row_vectors().items():
        _append_array(file, key, values)


def _write_table_metadata(file: h5py.File, first_shard: Shard, features: Features) -> None:
    assert features.schema is not None
    roles = {key: key for key in first_shard.get_row_vectors()} | features.schema["roles"]
    if roles.get("cluster") in features.schema["columns"]:  # X already stores it, as a categorical column
        del roles["cluster"]
    schema = {key: features.schema[key] for key in ("times", "verbatim", "orders", "declared_categories")}
    if first_shard.label_order:
        schema["orders"] = schema["orders"] | {roles["y"]: first_shard.label_order}
    file["X"].attrs.update(
        {LEVELS_ATTRIBUTE: "levels", ROLES_ATTRIBUTE: json.dumps(roles), SCHEMA_ATTRIBUTE: json.dumps(schema)}
    )
    file.create_group("levels").update(
        {str(column_index): _to_hdf5_array(levels) for column_index, levels in features.levels.items()}
    )


def _write_array_metadata(file: h5py.File, first_shard: Shard, options: DataOptions) -> None:
    """Write the label order, target names and feature attributes of data that is not a table.

    Each array is stored under its role key and linked under its original name, so the same options read the new file.
    """
    if first_shard.label_order:
        file[LABEL_ORDER] = _to_hdf5_array(list(first_shard.label_order))
        file["y"].attrs[LABEL_ORDER] = LABEL_ORDER
    if target_names := first_shard.target_names or list(first_shard.target_columns):
        file[TARGET_NAMES] = _to_hdf5_array(target_names)
    file.update({field: values for field in FEATURE_ATTRIBUTES if (values := getattr(first_shard, field)) is not None})
    names = (
        get_role_names(options)
        | get_array_names(options)
        | {f"{TARGETS_KEY}/{name}": name for name in first_shard.target_columns}
    )
    if options.exposure:
        file.move("offset", "exposure")
        names["exposure"] = options.exposure
    for key, name in names.items():
        if key != "y" and key in file and name.split("/")[0] not in ("X", "y") and name not in file:
            file[name] = file[key]


def write_data(path: str, shards: Iterable[Shard], options: DataOptions | None = None) -> str:
    """Write `shards` to the HDF5 file `path` atomically, and return a description of the data for the log.

    With --exposure, `Shard.offset` holds the exposures themselves, not their logarithms.
    """
    row_count = 0
    features = Features(0)
    first_shard = None
    with (
        replace_atomically(path) as temporary_path,
        DeferredErrorFile(temporary_path) as stream,
        h5py.File(stream, "w") as file,
    ):
        for shard in shards:
            _append_rows(file, shard)
            stream.raise_deferred_error()
            row_count += get_major_size(shard.X)
            features = shard.features if shard.features.count >= features.count else features
            first_shard = first_shard or take_rows(shard, np.arange(0))
        assert first_shard is not None
        if features.names:
            file["feature_names"] = _to_hdf5_array(features.names)
        if features.schema:
            _write_table_metadata(file, first_shard, features)
        else:
            _write_array_metadata(file, first_shard, options or DataOptions())
        has_labels = "y" in file or TARGETS_KEY in file
        return f"{row_count:,} rows x {features.count:,} columns, {'with' if has_labels else 'without'} labels,"
