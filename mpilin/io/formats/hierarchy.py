"""Hierarchical array stores (HDF5 and Zarr), including the AnnData and Cell Ranger layouts."""

import posixpath
from abc import abstractmethod
from functools import cache
from typing import Any

import numpy as np

from mpilin.errors import InputError
from mpilin.io.formats.matrices import StoredDense, StoredMatrix, StoredSparse
from mpilin.io.formats.store import (
    ArrayStore,
    StoredTable,
    StoredVector,
    as_strings,
    make_array_vector,
    make_structured_table,
)
from mpilin.io.formats.stored_array import StoredArray
from mpilin.io.validation.missing_values import mark_missing

SPARSE_MEMBERS = ("data", "indices", "indptr")
LABEL_ORDER = "label_order"  # attribute of converted labels: the name of the array with their declared order
_MAX_LISTED_ITEMS = 1000
_MAX_LISTED_DEPTH = 8  # links may form a cycle


def is_array(item: Any) -> bool:
    """Return whether `item` is an h5py dataset or a Zarr array."""
    return hasattr(item, "shape")


def is_group(item: Any) -> bool:
    """Return whether `item` is an h5py or Zarr group, or another mapping."""
    return hasattr(item, "keys")


def has_arrays(group: Any, *names: str) -> bool:
    """Return whether `group` is a group with an array under each of `names`."""
    return is_group(group) and all(is_array(group.get(name)) for name in names)


def get_attribute(item: Any, name: str) -> str:
    """Return the attribute `name` of `item` as text, or "" if it is absent."""
    value = item.attrs.get(name, "")
    return value.decode() if isinstance(value, bytes) else str(value)


class HierarchicalStore(ArrayStore):
    """A store of nested groups and arrays with attributes, addressed by slash-separated names."""

    def __init__(self, path: str, root: Any) -> None:
        self.path = path
        self._root = root
        self._arrays: dict[str, StoredArray] = {}

    @abstractmethod
    def _find_item(self, name: str) -> Any:
        """Return the h5py or Zarr group or array at the path `name`, or None."""

    @abstractmethod
    def _open_array(self, name: str) -> StoredArray: ...

    def _get_array(self, name: str) -> StoredArray:
        if name not in self._arrays:
            self._arrays[name] = self._open_array(name)
        return self._arrays[name]

    def _has_arrays(self, group: str, *names: str) -> bool:
        return all(is_array(self._find_item(f"{group}/{name}")) for name in names)

    def _describe_item(self, item: Any) -> str | None:
        """Return the text that follows `item` in `list_contents`, or None to list a group's members instead."""
        if is_array(item):
            return str(item.shape)
        for member in ("codes", "mask"):
            if has_arrays(item, member):
                return str(item[member].shape)
        if has_arrays(item, *SPARSE_MEMBERS) and "shape" in item.attrs:
            return str(tuple(np.ravel(item.attrs["shape"]).tolist()))
        return None

    def list_contents(self) -> list[str]:
        """Return the paths and shapes of the arrays, breadth first, skipping internal groups and "uns"."""
        descriptions: list[str] = []
        queue = [("", self._root)]
        visited_count = 0
        while queue and visited_count < _MAX_LISTED_ITEMS:
            prefix, group = queue.pop(0)
            for name in sorted(group.keys()):
                item = group.get(name)
                visited_count = visited_count + 1
                if name.startswith(("#", "__")) or name == "uns" or not (is_array(item) or is_group(item)):
                    continue
                if description := self._describe_item(item):
                    descriptions.append(f"{prefix}{name} {description}")
                elif prefix.count("/") < _MAX_LISTED_DEPTH:
                    queue.append((f"{prefix}{name}/", item))
        return descriptions

    def _is_standalone_dataset(self, item: Any) -> bool:
        return has_arrays(item, "barcodes", *SPARSE_MEMBERS)

    def find_default_name(self) -> str | None:
        """Return "X" if it exists, else the name of the only self-contained matrix or table at the root, or None."""
        if self._find_item("X") is not None:
            return "X"
        items = {name: self._root.get(name) for name in sorted(self._root.keys())}
        candidates = [
            name
            for name, item in items.items()
            if self._is_standalone_dataset(item) or (len(items) == 1 and is_array(item) and item.dtype.names)
        ]
        return candidates[0] if len(candidates) == 1 else None

    def _has_fields(self, name: str) -> bool:
        item = self._find_item(name)
        return is_array(item) and bool(item.dtype.names) and len(item.shape or ()) == 1

    def find_table(self, name: str) -> StoredTable | None:
        """Return the 1-D structured array `name` as a table, or None."""
        return make_structured_table(self._get_array(name)) if self._has_fields(name) else None

    def find_matrix(self, name: str) -> StoredMatrix | None:
        """Return the dense array, or the AnnData or Cell Ranger sparse group, `name` as a matrix, or None."""
        X = self._find_item(name)
        display_name = f"{self.path}: {name}"
        if is_array(X):
            return StoredDense(display_name, self._get_array(name)) if len(X.shape or ()) >= 2 else None
        if not is_group(X) or not any(member in X for member in SPARSE_MEMBERS):
            return None
        # Cell Ranger: genes x cells in CSC, which is cells x genes in CSR
        if self._has_arrays(name, "barcodes", "shape"):
            shape = self._get_array(f"{name}/shape")[:3][::-1]
            layout = "csr"
        else:  # AnnData before 0.7 used h5sparse's attribute names
            shape = X.attrs.get("shape", X.attrs.get("h5sparse_shape"))
            layout = get_attribute(X, "encoding-type").removesuffix("_matrix") or get_attribute(X, "h5sparse_format")
        if not self._has_arrays(name, *SPARSE_MEMBERS) or shape is None or layout not in ("csr", "csc"):
            raise InputError(
                f"{display_name} must hold data, indices and indptr, and have the attributes shape and "
                "encoding-type (csr_matrix or csc_matrix)"
            )
        data, indices, indptr = (self._get_array(f"{name}/{member}") for member in SPARSE_MEMBERS)
        return StoredSparse(display_name, shape, data, indices, indptr, is_column_major=layout == "csc")

    def find_vector(self, name: str) -> StoredVector | None:
        """Return the array, structured field, or AnnData categorical or nullable column `name`, or None."""
        frame, column = posixpath.split(name)
        if frame and self._has_fields(frame):
            return self._find_field_vector(frame, column)
        item = self._find_item(name)
        if is_array(item):
            values = make_array_vector(self._get_array(name))
            if LABEL_ORDER in item.attrs and (order := self.find_vector(get_attribute(item, LABEL_ORDER))):
                return values._replace(order=order.read(slice(None)))
            if "categories" not in item.attrs:
                return values
            levels_name = posixpath.join(frame, "__categories", column)  # AnnData 0.7
            return self._make_categorical_vector(name, values, levels_name, order_item_name=levels_name)
        if is_group(item) and self._has_arrays(name, "codes"):
            codes = make_array_vector(self._get_array(f"{name}/codes"))
            return self._make_categorical_vector(name, codes, f"{name}/categories", order_item_name=name)
        if is_group(item) and self._has_arrays(name, "values", "mask"):
            values, mask = (make_array_vector(self._get_array(f"{name}/{member}")) for member in ("values", "mask"))
            return StoredVector(
                values.shape, lambda row_slice: mark_missing(values.read(row_slice), mask.read(row_slice))
            )
        return None

    def _find_field_vector(self, frame: str, column: str) -> StoredVector | None:
        """Return the field `column` of the structured array `frame`, or None.

        Before 0.7, AnnData stored a data frame as a structured array, and its categories in "uns".
        """
        records = self._get_array(frame)
        levels_name = f"uns/{column}_categories"
        if column not in (records.dtype.names or ()):
            return None
        values = StoredVector(records.shape, lambda row_slice: as_strings(records[row_slice][column]))
        return (
            self._make_categorical_vector(f"{frame}/{column}", values, levels_name)
            if is_array(self._find_item(levels_name))
            else values
        )

    def _make_categorical_vector(
        self, name: str, codes: StoredVector, levels_name: str, order_item_name: str | None = None
    ) -> StoredVector:
        """Return a vector that decodes `codes` with the array `levels_name`; the code -1 marks a missing value."""
        if (level_vector := self.find_vector(levels_name)) is None:
            raise InputError(f"{self.path}: {name} has codes but no categories")
        read_levels = cache(lambda: level_vector.read(slice(None)))

        def read(row_slice: slice) -> np.ndarray:
            code_values = codes.read(row_slice)
            if code_values.dtype.kind not in "iu" or ((code_values < -1) | (code_values >= len(read_levels()))).any():
                raise InputError(f"{self.path}: {name} has a code outside its {len(read_levels())} categories")
            return mark_missing(
                np.append(read_levels(), np.zeros(1, read_levels().dtype))[code_values], code_values < 0
            )

        is_ordered = order_item_name is not None and bool(self._find_item(order_item_name).attrs.get("ordered", False))
        return StoredVector(codes.shape, read, read_levels() if is_ordered else None)

    def _find_index_vector(self, name: str) -> StoredVector | None:
        """Return the index of the AnnData data frame `name`, or None."""
        frame = self._find_item(name)
        if self._has_fields(name):
            return self._find_field_vector(name, frame.dtype.names[0])
        return self.find_vector(f"{name}/{get_attribute(frame, '_index')}") if is_group(frame) else None

    def find_feature_names(self, x_name: str) -> StoredVector | None:
        """Return Cell Ranger's gene names, "feature_names" or AnnData's var index for `x_name`, or None."""
        if has_arrays(self._find_item(x_name), "barcodes"):
            return self.find_vector(f"{x_name}/features/name") or self.find_vector(f"{x_name}/gene_names")
        parent_group = posixpath.dirname(x_name.strip("/"))
        frame = (
            "raw.var"
            if x_name == "raw.X"
            else "var"
            if parent_group == "layers"
            else posixpath.join(parent_group, "var")
        )
        return self.find_vector(posixpath.join(parent_group, "feature_names")) or self._find_index_vector(frame)

    def find_row_names(self, x_name: str) -> StoredVector | None:
        """Return Cell Ranger's barcodes, AnnData's obs index or the array "ids", or None."""
        if has_arrays(self._find_item(x_name), "barcodes"):
            return self.find_vector(f"{x_name}/barcodes")
        return self._find_index_vector("obs") or self.find_vector("ids")
