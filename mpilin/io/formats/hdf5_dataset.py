"""HDF5 datasets, with detection of absent data, which HDF5 silently reads as zeros."""

import math
import os
from collections import Counter
from collections.abc import Iterator
from functools import cached_property
from importlib import import_module
from itertools import chain
from pathlib import Path
from typing import Any

import h5py
import numpy as np
from h5py import h5d, h5s, h5t, h5z

from mpilin.errors import InputError
from mpilin.io.formats.stored_array import DataGap, StoredArray
from mpilin.io.paths.change_detection import FileChangeDetector

_UNWRITTEN_MESSAGE = "it was never written. If zeros are meant there, create the dataset with fillvalue=0"
_MAX_VIRTUAL_DEPTH = 16  # nesting limit for virtual datasets; HDF5 crashes on a cycle


def _is_unlimited(space: Any) -> bool:
    """Return whether `space` is an unlimited hyperslab selection, which grows with its source."""
    if space.get_select_type() != h5s.SEL_HYPERSLABS or not space.is_regular_hyperslab():
        return False
    _, _, counts, blocks = space.get_regular_hyperslab()
    return h5s.UNLIMITED in (*counts, *blocks)


class Hdf5Array(StoredArray):
    """An HDF5 dataset. Its external files and virtual sources are added to `change_detector`."""

    def __init__(self, name: str, dataset: h5py.Dataset, change_detector: FileChangeDetector, depth: int = 0) -> None:
        super().__init__(name, dataset.shape or (), dataset.dtype, dataset.chunks)
        self._dataset = dataset
        self._change_detector = change_detector
        self._depth = depth
        self._properties = dataset.id.get_create_plist()
        self.supports_direct_read = not (self._properties.get_nfilters() or dataset.is_virtual)
        self._load_filters()

    def _load_filters(self) -> None:
        for filter_id, *_ in map(self._properties.get_filter, range(self._properties.get_nfilters())):
            if not h5z.filter_avail(filter_id):
                import_module("hdf5plugin")  # the import registers its filters
            if not h5z.filter_avail(filter_id):
                raise InputError(
                    f"{self.name} is compressed with HDF5 filter {filter_id}, which is not installed; "
                    "add its directory to HDF5_PLUGIN_PATH, or save the data with gzip"
                )

    def _read_slices(self, slices: tuple[slice, ...]) -> np.ndarray:
        return self._dataset[slices]

    def locate_in_file(self, dtype: np.dtype) -> tuple[int, int] | None:
        """Return `(descriptor, byte_offset)` if the dataset is contiguous in its own file as `dtype`, else None."""
        dataset = self._dataset
        if dataset.id.get_type() != h5t.py_create(dtype) or dataset.id.get_storage_size() != dataset.nbytes:
            return None
        offset = None if dataset.external else dataset.id.get_offset()
        return None if offset is None else (dataset.file.id.get_vfd_handle(), offset)

    def find_gap(self, start: int, stop: int) -> DataGap | None:
        """Return the first gap in rows `start` to `stop` from unwritten, external or virtual storage, or None."""
        gaps = chain(self._direct_gaps, self._find_source_gaps(start, stop))
        return next((gap for gap in gaps if gap.start < stop and start < gap.stop), None)

    @cached_property
    def _direct_gaps(self) -> list[DataGap]:
        dataset = self._dataset
        row_count = self.shape[self.row_axis]
        if dataset.external:
            return list(self._find_external_gaps())
        if not dataset.size or self._has_intended_fill_value():
            return []
        if dataset.is_virtual:
            return list(self._find_unmapped_gaps())
        if self.chunks:
            return list(self._find_unwritten_chunks(self.chunks))
        return [] if dataset.id.get_storage_size() else [DataGap(0, row_count, _UNWRITTEN_MESSAGE)]

    def _has_intended_fill_value(self) -> bool:
        """Return whether the writer set a fill value, except in netCDF, which sets one to mark missing data."""
        dataset = self._dataset
        is_netcdf = "_FillValue" in dataset.attrs or "_NCProperties" in dataset.file.attrs
        return self._properties.fill_value_defined() == h5d.FILL_VALUE_USER_DEFINED and not is_netcdf

    def _find_unwritten_chunks(self, chunk_shape: tuple[int, ...]) -> Iterator[DataGap]:
        grid_shape = [
            math.ceil(length / chunk_length) for length, chunk_length in zip(self.shape, chunk_shape, strict=True)
        ]
        if self._dataset.id.get_num_chunks() == math.prod(grid_shape):
            return
        axis = self.row_axis
        starts = list[int]()
        self._dataset.id.chunk_iter(lambda chunk_info: starts.append(chunk_info.chunk_offset[axis]))
        chunks_per_band = math.prod(grid_shape) // grid_shape[axis]
        complete_starts = sorted(start for start, count in Counter(starts).items() if count == chunks_per_band)
        expected_start = 0
        for start in (*complete_starts, self.shape[axis]):
            if start > expected_start:
                yield DataGap(expected_start, start, _UNWRITTEN_MESSAGE)
            expected_start = start + chunk_shape[axis]

    def _find_external_gaps(self) -> Iterator[DataGap]:
        """Yield the gaps from missing or truncated external raw files, which HDF5 finds from the working directory."""
        total_bytes = self._dataset.nbytes
        row_count = self.shape[self.row_axis]
        preceding_bytes = 0
        for name, offset, expected_bytes in self._dataset.external:
            file = Path(os.fsdecode(self._dataset.id.get_access_plist().get_efile_prefix()), name)
            self._change_detector.add_path(str(file))
            expected_bytes = min(expected_bytes, total_bytes - preceding_bytes)
            stored_bytes = max(0, file.stat().st_size - offset) if file.is_file() else 0
            if stored_bytes < expected_bytes:
                cause = f"it is stored in {file}, which is {'truncated' if file.is_file() else 'missing'}"
                if self.row_axis:
                    yield DataGap(0, row_count, cause)
                else:
                    yield DataGap(
                        (preceding_bytes + stored_bytes) * row_count // total_bytes,
                        math.ceil((preceding_bytes + expected_bytes) * row_count / total_bytes),
                        cause,
                    )
            preceding_bytes += expected_bytes

    def _make_selection_gap(self, space: Any, cause: str = "") -> DataGap:
        lower_bounds, upper_bounds = space.get_select_bounds()
        return DataGap(lower_bounds[self.row_axis], upper_bounds[self.row_axis] + 1, cause)

    @cached_property
    def _virtual_sources(self) -> list[Any]:
        sources = self._dataset.virtual_sources() if self._dataset.is_virtual else []
        for source in sources:
            if _is_unlimited(source.vspace):
                source.vspace.select_hyperslab((0,) * len(self.shape), self.shape, op=h5s.SELECT_AND)
        return sources

    def _find_unmapped_gaps(self) -> Iterator[DataGap]:
        unmapped_space = self._dataset.id.get_space()
        unmapped_space.select_hyperslab((0,) * len(self.shape), self.shape)
        for source in self._virtual_sources:
            if source.vspace.get_select_type() == h5s.SEL_ALL:
                return
            if source.vspace.get_select_npoints() and unmapped_space.get_select_npoints():
                unmapped_space.modify_select(source.vspace, h5s.SELECT_NOTB)
        if unmapped_space.get_select_npoints():
            yield self._make_selection_gap(unmapped_space, "the virtual dataset maps no source there")

    def _find_source_gaps(self, start: int, stop: int) -> Iterator[DataGap]:
        """Yield the gaps from faulty virtual sources, opening only those that map to rows `start` to `stop`.

        A faulty source is a gap even if the dataset has a fill value.
        """
        for source in self._virtual_sources:
            # With numbered sources ("%b"), the dataset ends at the first absent one.
            if "%b" in source.file_name + source.dset_name:
                import_module("hdf5plugin")
            elif source.vspace.get_select_npoints():
                row_range = self._make_selection_gap(source.vspace)
                if row_range.start < stop and start < row_range.stop and (cause := self._find_source_error(source)):
                    yield row_range._replace(cause=cause)

    def _resolve_source_path(self, name: str) -> Path | None:
        """Return the path of the virtual source file `name`, following HDF5's search order, or None."""
        dataset_path = Path(self._dataset.file.filename)
        if name == ".":
            return dataset_path
        source_path = Path(name.replace("%%", "%"))
        prefixes = os.environ.get("HDF5_VDS_PREFIX", "").replace("${ORIGIN}", str(dataset_path.parent)).split(":")
        directories = [*map(Path, filter(None, prefixes)), dataset_path.parent, Path(), dataset_path.resolve().parent]
        if source_path.is_absolute():
            candidates = [source_path, *(Path(directory, source_path.name) for directory in directories)]
        else:
            candidates = [Path(directory, source_path) for directory in directories]
        return next((candidate for candidate in candidates if candidate.is_file()), None)

    def _find_source_error(self, source: Any) -> str | None:
        """Return why the virtual `source` cannot supply its data, or None if it can."""
        if (path := self._resolve_source_path(source.file_name)) is None:
            return f"its source {source.file_name} is missing"
        if self._depth > _MAX_VIRTUAL_DEPTH:
            raise InputError(f"{self.name} is a virtual dataset that is its own source")
        self._change_detector.add_path(str(path))
        try:
            file = h5py.File(path, "r", locking=False)
        except OSError as error:
            return f"its source {path} cannot be read: {error}"
        with file:
            if not isinstance(dataset := file.get(source.dset_name), h5py.Dataset):
                return f"its source {path} has no dataset {source.dset_name}"
            array = Hdf5Array(f"{path}: {source.dset_name}", dataset, self._change_detector, self._depth + 1)
            if source.src_space.get_select_type() == h5s.SEL_ALL or _is_unlimited(source.src_space):
                row_range = DataGap(0, array.shape[0] if array.shape else 0, "")
                mapped_count = source.vspace.get_select_npoints()
                shape_matches = (
                    dataset.size >= mapped_count if _is_unlimited(source.src_space) else dataset.size == mapped_count
                )
            else:
                row_range = array._make_selection_gap(source.src_space)
                upper_bounds = source.src_space.get_select_bounds()[1]
                shape_matches = len(upper_bounds) == len(array.shape) and all(np.less(upper_bounds, array.shape))
            if not shape_matches:
                return f"its source {array.name} has the shape {array.shape}, which does not match the mapping"
            if array.shape and (gap := array.find_gap(row_range.start, row_range.stop)):
                return f"its source {array.name} lacks rows {gap.start} to {gap.stop - 1}: {gap.cause}"
        return None
