"""The checkpoint file: a model file with an additional HDF5 group.

Only rank 0 opens it, so it need not be on a shared file system.

checkpoint/record    JSON: the fingerprint, and the name, dtype and shape of each array in `arrays`
checkpoint/arrays    the bytes of the finished stages' results, then of the replicated state
checkpoint/by_row/*  state with one entry per row
"""

import json
import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from zlib import crc32

import h5py
import numpy as np

from mpilin.errors import InputError
from mpilin.files import list_variants, make_variant_path, replace_atomically
from mpilin.fit.checkpointing import fingerprint
from mpilin.logger import log
from mpilin.model import file as model_file
from mpilin.model.model import Model
from mpilin.options.declare import format_flag
from mpilin.options.training import Options
from mpilin.parallel.communicator import Communicator
from mpilin.solvers.solver import DistributedState, State

Arrays = dict[str, np.ndarray]


_FORMAT_VERSION = 3
_CHUNK_BYTES = 1 << 22


@dataclass
class LocalRowState:
    """The local part of a restored per-row array, sliced by global row index."""

    values: np.ndarray
    first_row: int
    row_count: int

    def __len__(self) -> int:
        return self.row_count

    def __getitem__(self, rows: slice) -> np.ndarray:
        start, stop, _ = rows.indices(self.row_count)
        assert self.first_row <= start <= stop <= self.first_row + len(self.values), "rows belong to another rank"
        return self.values[start - self.first_row : stop - self.first_row]


def _iterate_byte_chunks(arrays: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
    """Yield the bytes of `arrays` in large chunks, because one write per array is slow for thousands of stages."""
    buffer = bytearray()
    for array in arrays:
        buffer += array.tobytes()
        if len(buffer) >= _CHUNK_BYTES:
            yield np.frombuffer(buffer, np.uint8)
            buffer = bytearray()
    yield np.frombuffer(buffer, np.uint8)


def _write_arrays(group: h5py.Group, array_groups: list[Arrays]) -> dict[str, Any]:
    """Write `array_groups` to one byte dataset in `group`, and return its index, size and CRC-32."""
    index = []
    arrays = list[np.ndarray]()
    for named_arrays in array_groups:
        named_arrays = {name: np.asarray(array) for name, array in named_arrays.items()}
        index.append(
            [(name, np.lib.format.dtype_to_descr(array.dtype), array.shape) for name, array in named_arrays.items()]
        )
        arrays += named_arrays.values()
    dataset = group.create_dataset("arrays", (sum(array.nbytes for array in arrays),), np.uint8)
    start = checksum = 0
    for chunk in _iterate_byte_chunks(arrays):
        dataset[start : start + len(chunk)] = chunk
        start = start + len(chunk)
        checksum = crc32(chunk.data, checksum)
    return {"index": index, "bytes": start, "checksum": checksum}


def _unpack_arrays(packed: np.ndarray, index: list[Any]) -> list[Arrays]:
    array_groups: list[Arrays] = []
    start = 0
    for entries in index:
        array_groups.append({})
        for name, description, shape in entries:
            dtype = np.lib.format.descr_to_dtype(description)
            array_groups[-1][name] = np.frombuffer(packed.data, dtype, math.prod(shape), start).reshape(shape).copy()
            start += array_groups[-1][name].nbytes
    return array_groups


def _build_checkpoint_error(path: str, reason: str) -> InputError:
    return InputError(f"the checkpoint {path} {reason}. To restart, delete it or give another --checkpoint path")


@contextmanager
def _open_checkpoint_group(path: str) -> Iterator[h5py.Group]:
    try:
        with h5py.File(path, "r", locking=False) as file:
            yield file["checkpoint"]
    except (OSError, KeyError, RuntimeError, UnicodeError, json.JSONDecodeError):
        raise _build_checkpoint_error(path, "is damaged, or is not a checkpoint file") from None


def _describe_option_difference(recorded_options: dict[str, Any], current_options: dict[str, Any]) -> str:
    """Describe the first option that differs from its recorded value, or return an empty string."""
    for name, value in current_options.items():
        if (recorded_value := recorded_options.get(name)) != value:
            old_value, new_value = (
                "unset" if option_value is None else option_value for option_value in (recorded_value, value)
            )
            return f"belongs to another fit: {format_flag(name)} was {old_value}, and is now {new_value}"
    return ""


def _extract_identity(record: dict[str, Any]) -> dict[str, Any]:
    """Return the fields of `record` that identify its fit, without the history and the array index."""
    identity = {key: record[key] for key in ("format", "objective", "effort", "data", "schema")}
    return identity | {"has_stages": len(record["index"]) > 1}


class Checkpoint:
    """A checkpoint file that never overwrites or removes the state of another fit.

    Jobs on the same data file share the default path: the first to save uses it, and the others append their model id.
    Every public method is collective.
    """

    def __init__(self, comm: Communicator, path: str, options: Options) -> None:
        self._comm = comm
        self.path = path
        self._requested_path = path
        self._options = options
        self._is_default_path = not options.checkpoint
        self._identity: dict[str, Any] = {
            "objective": fingerprint.extract_objective_options(options),
            "effort": fingerprint.extract_solver_options(options),
        }
        self.record: dict[str, Any] = {}  # empty if there is no checkpoint to resume from
        if not self._is_default_path:  # report an option mismatch before the data is read
            for record in self._read_candidates().values():
                self._check_options(path, record)

    @property
    def model_id(self) -> str:
        """The 8-digit hexadecimal id of the model, valid after `find_matching_record`."""
        return fingerprint.compute_model_id(self._identity, self._options)

    def _read_record(self, path: str) -> dict[str, Any]:
        if not (Path(path).is_file() and Path(path).stat().st_size):
            return {}
        with _open_checkpoint_group(path) as group:
            record = json.loads(group["record"][()])
            if record["format"] > _FORMAT_VERSION:
                raise _build_checkpoint_error(path, "was written by a later version of mpilin")
            record["history"] = json.loads(group.file["summary"][()])["history"]
            record["options"] = json.loads(group.file["origin"][()])["options"]
            record["schema"] = json.loads(group.file["schema"][()]) if "schema" in group.file else None
            return fingerprint.upgrade_record(record, self._options)

    def _read_candidates(self) -> dict[str, dict[str, Any]]:
        """Return the identity records, by path, of the requested file and of a default path's id variants."""
        records = {}
        with self._comm.synchronize_errors():
            if self._comm.rank == 0:
                records[self._requested_path] = self._read_record(self._requested_path)
                for path in list_variants(self._requested_path) if self._is_default_path else []:
                    with suppress(InputError, FileNotFoundError):  # another job's file may be damaged or just removed
                        records[path] = self._read_record(path)
                records = {path: _extract_identity(record) for path, record in records.items() if record}
        return self._comm.broadcast_object(records)

    def _check_options(self, path: str, record: dict[str, Any]) -> None:
        difference = _describe_option_difference(record["objective"], self._identity["objective"])
        if record["has_stages"]:
            difference = difference or _describe_option_difference(record["effort"], self._identity["effort"])
        if difference:
            raise _build_checkpoint_error(path, difference)

    def _describe_mismatch(self, record: dict[str, Any], checksums: list[fingerprint.DataChecksums]) -> str:
        """Describe how the objective or data of `record` differs from this run's, or return an empty string."""
        if difference := _describe_option_difference(record["objective"], self._identity["objective"]):
            return difference
        digests = self._identity["data"]
        if record["format"] < 3:
            digests = [checksum.compute_format_2_digest(record["schema"]) for checksum in checksums]
        return "" if digests == record["data"] else "was written for different data"

    def find_matching_record(self, checksums: list[fingerprint.DataChecksums]) -> None:
        """Set `path` and `record`, given the checksums of the training data and of any validation data."""
        self._identity["data"] = [checksum.compute_digest(self._options) for checksum in checksums]
        candidates = self._read_candidates()
        mismatches = {path: self._describe_mismatch(record, checksums) for path, record in candidates.items()}
        if matches := [path for path, mismatch in mismatches.items() if not mismatch]:
            self.path = max(matches, key=lambda path: candidates[path]["effort"] == self._identity["effort"])
            self._check_options(self.path, candidates[self.path])
            with self._comm.synchronize_errors():
                record = self._read_record(self.path) if self._comm.rank == 0 else None
            self.record = self._comm.broadcast_object(record)
        elif mismatches:
            path, mismatch = next(iter(mismatches.items()))
            if not self._is_default_path:
                raise _build_checkpoint_error(path, mismatch)
            log.info(f"starting from iteration 0: the checkpoint {path} {mismatch}. It is kept")

    def _can_overwrite(self) -> bool:
        """Return whether `path` is unused, or holds the state of this fit or the one that it resumed from."""
        try:
            record = self._read_record(self.path)
        except InputError:
            return False
        if not record:
            return not (self._is_default_path and Path(self.path).exists())
        return any(
            all(record[key] == identity.get(key) for key in self._identity)
            for identity in (self._identity, self.record)
        )

    def _reserve_path(self) -> None:
        """Reserve `path`; if another fit uses it, switch a default path to its id variant, or else raise."""
        if self._is_default_path:
            with suppress(FileExistsError):
                Path(self.path).touch(exist_ok=False)  # atomic: of two jobs that stop together, only one succeeds
                return
        if not self._can_overwrite():
            if not self._is_default_path:
                raise OSError("another fit uses that path")
            self.path = make_variant_path(self._requested_path, self.model_id)

    def read_arrays(self) -> list[Arrays]:
        """Return the result of each finished stage, followed by the replicated state."""
        packed = np.empty(self.record["bytes"], np.uint8)
        with self._comm.synchronize_errors():
            if self._comm.rank == 0:
                with _open_checkpoint_group(self.path) as group:
                    packed = group["arrays"][:]
                if crc32(packed.data) != self.record["checksum"]:
                    raise _build_checkpoint_error(self.path, "is damaged")
        return _unpack_arrays(self._comm.broadcast_array(packed), self.record["index"])

    def read_row_state(self, start: int, stop: int) -> dict[str, LocalRowState]:
        """Return the global rows `start:stop` of each per-row state array, by name."""
        comm = self._comm
        row_state = {}
        row_ranges = comm.allgather((start, stop))
        for array_index, (name, dtype, shape) in enumerate(self.record["by_row"]):
            local_values = empty_rows = np.empty((0, *shape[1:]), dtype)
            if comm.rank == 0:
                with _open_checkpoint_group(self.path) as group:
                    dataset = group[f"by_row/{array_index}"]
                    for rank in range(1, comm.size):
                        comm.sendrecv(dataset[slice(*row_ranges[rank])], rank, rank)
                    local_values = dataset[start:stop]
            else:
                local_values = comm.sendrecv(empty_rows, 0, 0)
            row_state[name] = LocalRowState(local_values, start, shape[0])
        return row_state

    def save_state(
        self, model: Model, record: dict[str, Any], stages: list[Arrays], state: State, row_count: int
    ) -> str | None:
        """Write the checkpoint atomically; return None, or an error message if the file was left unchanged."""
        comm = self._comm
        row_state = {
            name: np.asarray(entry.values) for name, entry in state.items() if isinstance(entry, DistributedState)
        }
        for name, values in row_state.items():
            if comm.allreduce_sum(len(values)) > row_count and comm.rank:  # column split: all rows are replicated
                row_state[name] = values[:0]
        layout = [(name, values.dtype.str, (row_count, *values.shape[1:])) for name, values in row_state.items()]
        chunks = (
            (array_index, chunk)
            for array_index, values in enumerate(row_state.values())
            for chunk in comm.gather_chunks(values)
        )
        error_message = None
        if comm.rank == 0:
            array_groups = [*stages, {name: array for name, array in state.items() if name not in row_state}]
            record = record | self._identity | {"format": _FORMAT_VERSION}
            try:
                self._reserve_path()
                self._write_file(model, record | {"by_row": layout}, array_groups, chunks)
            except OSError as error:
                error_message = f"cannot write {self.path}: {error.strerror or error}"
                if Path(self.path).is_file() and not Path(self.path).stat().st_size:
                    Path(self.path).unlink()
        for _ in chunks:  # the other ranks send, whether or not rank 0 could write
            pass
        self.path, error_message = comm.broadcast_object((self.path, error_message))
        return error_message

    def _write_file(
        self, model: Model, record: dict[str, Any], array_groups: list[Arrays], chunks: Iterator[tuple[int, np.ndarray]]
    ) -> None:
        with (
            replace_atomically(self.path) as temporary_path,
            temporary_path.open("w+b") as stream,
            h5py.File(stream, "w") as file,
        ):
            model_file.write_model(model, file)
            group = file.create_group("checkpoint")
            group["record"] = json.dumps(record | _write_arrays(group, array_groups))
            datasets = [
                group.create_dataset(f"by_row/{array_index}", shape, dtype)
                for array_index, (_, dtype, shape) in enumerate(record["by_row"])
            ]
            written_row_counts = [0] * len(datasets)
            for array_index, chunk in chunks:
                datasets[array_index][
                    written_row_counts[array_index] : written_row_counts[array_index] + len(chunk)
                ] = chunk
                written_row_counts[array_index] += len(chunk)

    def remove_file(self) -> None:
        """Delete the checkpoint file, unless it belongs to another fit."""
        if self._comm.rank == 0 and self._can_overwrite() and Path(self.path).is_file():
            Path(self.path).resolve().unlink(missing_ok=True)
        self._comm.allreduce_sum(0)
