"""Fingerprints of a fit's data and objective, independent of the rank count, thread count and storage format."""

import json
from dataclasses import dataclass, fields
from hashlib import sha256
from typing import Any

import numpy as np

from mpilin.data.labels import get_declared_order
from mpilin.data.shard import Shard
from mpilin.data.terms import list_terms
from mpilin.jit.compile import exact_kernel
from mpilin.jit.random import hash_integer
from mpilin.jit.two_bits import CODES_PER_WORD
from mpilin.linalg.reshape import compute_starts
from mpilin.linalg.storage.blocks import INDEX_DTYPE, Block, compute_thread_bounds, make_dense, make_sparse
from mpilin.linalg.storage.genotypes import PackedGenotypes
from mpilin.linalg.storage.streamed import iterate_chunks
from mpilin.options import rules
from mpilin.options.training import HeldOutOptions, LinearOptions, ModelOptions, Options, SolverOptions, TreeOptions
from mpilin.parallel import threads
from mpilin.parallel.communicator import Communicator
from mpilin.version import __version__

# Options that no saved stage depends on, or that the data's digest covers.
_IGNORED_OPTIONS = ("standard_errors", "robust", "all_steps", "local_rows", "validation", "split", "init")
_OBJECTIVE_OPTION_GROUPS = (ModelOptions, LinearOptions, TreeOptions, HeldOutOptions)
_MASK_CHUNK_BYTES = 1 << 15


@exact_kernel
def _hash_major_range(block: Block, major_start: int, major_stop: int, first_row: int, first_column: int) -> np.uint64:
    """Return the checksum of `block` over the major indices `major_start:major_stop`.

    It is a sum over entries, so it does not depend on how they are partitioned. A stored zero contributes 0.
    """
    checksum = np.uint64(0)
    for major_index in range(major_start, major_stop):
        start, stop = block.get_span(major_index)
        row_checksum = np.uint64(0)
        for entry_index in range(start, stop):
            index, value = block.get_entry(major_index, entry_index)
            bits = np.float64(np.float64(value) + 0.0).view(np.uint64)
            bits ^= bits >> np.uint64(32)  # multiplication alone would lose changes confined to the highest bits
            odd_multiplier = np.uint64(2) * (np.uint64(first_column) + np.uint64(index)) + np.uint64(1)
            mixed_bits = bits * (odd_multiplier * np.uint64(0x9E3779B97F4A7C15))
            row_checksum += mixed_bits ^ (mixed_bits >> np.uint64(31))
        checksum += row_checksum * (hash_integer(first_row + major_index, 0) | np.uint64(1))
    return checksum


def _hash_block(block: Block, first_row: int, first_column: int = 0) -> int:
    # Hash the packed words: ranks partition the samples at word boundaries, and one rank holds the covariates.
    if isinstance(block, PackedGenotypes):
        genotype_checksum = _hash_block(
            make_dense(block.words.view(np.uint32)), first_column, 2 * first_row // CODES_PER_WORD
        )
        return genotype_checksum + _hash_block(make_dense(block.covariates), 0, first_row)

    def hash_chunk(rows: slice, chunk: Block) -> int:
        global_offset = first_row + rows.start, first_column
        return sum(
            map(
                int,
                threads.map_ranges(
                    compute_thread_bounds(chunk),
                    lambda start, stop: _hash_major_range(chunk, start, stop, *global_offset),
                ),
            )
        )

    return sum(hash_chunk(*rows_and_chunk) for rows_and_chunk in iterate_chunks(block))


def _hash_vector(vector: np.ndarray | None, first_row: int) -> int:
    if vector is None or not len(vector):
        return 0
    numbers = np.ascontiguousarray(vector).view(np.uint32) if vector.dtype.kind == "U" else vector.astype(np.float64)
    return _hash_block(make_dense(numbers.reshape(len(vector), -1)), first_row)


def _hash_imputed_cells(shard: Shard, value_by_feature: np.ndarray) -> int:
    """Return the contribution of this rank's imputed cells to the checksum of X, filled from `value_by_feature`."""
    cells = shard.imputed_cells
    assert cells is not None
    checksum = 0
    chunk_row_count = max(_MASK_CHUNK_BYTES // cells.mask.shape[1], 1)
    for start in range(0, len(cells.mask), chunk_row_count):
        is_imputed = np.unpackbits(cells.mask[start : start + chunk_row_count], axis=1, count=len(cells.features))
        indices = cells.features[is_imputed.nonzero()[1]].astype(INDEX_DTYPE)
        starts = compute_starts(is_imputed.sum(axis=1, dtype=np.int64))
        block = make_sparse(starts, indices, value_by_feature[indices], shard.features.count)
        checksum += _hash_block(block, shard.first_row + start)
    return checksum


def _hash_imputed_means(shard: Shard, schema: dict[str, Any] | None) -> int:
    """Return `_hash_imputed_cells` for `schema["means"]`, which has one entry per table column."""
    if shard.imputed_cells is None or not schema:
        return 0
    mean_by_name = dict(zip(schema["columns"], schema["means"], strict=True))
    means = np.zeros(shard.features.count)
    for term in list_terms(shard.features):
        means[term.indices] = mean_by_name.get(term.name, 0.0)
    return _hash_imputed_cells(shard, means)


@dataclass
class DataChecksums:
    """One rank's checksums of X, without its imputed cells, and of each row vector.

    Imputed values are excluded, because the last digits of a mean depend on the summation order.
    """

    _comm: Communicator
    _shard: Shard
    _local_sums: list[int]

    def _compute_digest(self, local_sums: list[int], *metadata: Any) -> str:
        shard = self._shard
        sums = [sum(rank_sums) % 2**64 for rank_sums in zip(*self._comm.allgather(local_sums), strict=True)]
        feature_metadata = (
            shard.features.count,
            sorted(shard.features.levels.items()),
            _hash_vector(shard.penalty_factor, 0) % 2**64,
        )
        feature_vectors = {"groups": shard.feature_groups, "lower": shard.lower, "upper": shard.upper}
        vector_checksums = [
            (name, _hash_vector(vector, 0) % 2**64) for name, vector in feature_vectors.items() if vector is not None
        ]
        return self._comm.broadcast_object(
            sha256(repr((shard.row_count, sums, feature_metadata, *vector_checksums, *metadata)).encode()).hexdigest()
        )

    def compute_digest(self, options: Options) -> str:
        """Return a digest that is the same at any rank count, thread count and storage. Collective."""
        shard = self._shard
        roles = [key.partition("/")[0] for key in shard.get_row_vectors() if key != "ids"]
        label_order = [str(label) for label in get_declared_order(shard)]
        names = shard.features.names if options.unpenalized else None  # they select the unpenalised features
        target_count = None if shard.targets is None else shard.targets.minor_size
        imputed_positions = _hash_imputed_cells(shard, np.ones(shard.features.count)) if shard.imputed_cells else 0
        return self._compute_digest([*self._local_sums, imputed_positions], roles, label_order, names, target_count)

    def compute_format_2_digest(self, schema: dict[str, Any] | None) -> str:
        """Return the digest of formats 1 and 2, in which imputed cells hold the means of `schema`. Collective."""
        return self._compute_digest(
            [self._local_sums[0] + _hash_imputed_means(self._shard, schema), *self._local_sums[1:]]
        )


def compute_data_checksums(comm: Communicator, shard: Shard) -> DataChecksums:
    """Return this rank's checksums over every entry of X and of the row vectors, without sampling."""
    global_offset = (shard.first_row, 0) if shard.first_column is None else (0, shard.first_column)
    vectors = [shard.y, shard.weight, shard.offset, shard.groups]
    optional_vectors = (shard.event, shard.strata, shard.cluster, *shard.absorbed.values())
    vectors += [vector for vector in optional_vectors if vector is not None]
    local_sums = [_hash_block(shard.X, *global_offset) - _hash_imputed_means(shard, shard.features.schema)]
    local_sums += [_hash_vector(vector, shard.first_row) for vector in vectors]
    if shard.targets is not None:
        local_sums.append(_hash_block(shard.targets, shard.first_row))
    return DataChecksums(comm, shard, local_sums)


def _extract_option_values(options: Options, *groups: type) -> dict[str, Any]:
    names = [field.name for group in groups for field in fields(group) if field.name not in _IGNORED_OPTIONS]
    values = {name: None if getattr(options, name) == () else getattr(options, name) for name in names}
    return json.loads(json.dumps(values))  # normalise to the types that are read back from JSON


def extract_objective_options(options: Options) -> dict[str, Any]:
    """Return the resolved options that define the objective, by name."""
    option_values = _extract_option_values(options, *_OBJECTIVE_OPTION_GROUPS)
    solver_defines_path = rules.uses_homotopy(options)
    option_values |= {
        "solver": options.solver if solver_defines_path else None,
        "step": options.step if solver_defines_path else None,
    }
    return option_values | {"seed": options.seed, "weight_type": options.weight_type if options.resample else None}


def extract_solver_options(options: Options) -> dict[str, Any]:
    """Return the options that control the solver and its accuracy; they are fixed once a stage has finished."""
    # --standard-errors tightens --tol.
    return _extract_option_values(options, SolverOptions) | {"standard_errors": options.standard_errors}


def compute_model_id(identity: dict[str, Any], options: Options) -> str:
    """Return 8 hex digits that are equal for two runs only if they write the same model.

    `identity` holds the data's digests, `extract_objective_options` and `extract_solver_options`.
    """
    stored_content = options.robust, options.weight_type, options.all_steps, options.init, __version__
    return sha256(json.dumps([identity, stored_content], sort_keys=True).encode()).hexdigest()[:8]


def extract_auto_choices(options: Options) -> dict[str, Any]:
    """Return the options that may have been chosen automatically at the start, which a resumed run reuses."""
    return {name: getattr(options, name) for name in ("standardize", "auto_scale", "path", "path_over")}


def upgrade_record(record: dict[str, Any], options: Options) -> dict[str, Any]:
    """Convert a checkpoint's `record` to the current format, with defaults for the options added since.

    Formats 1 and 2 may lack `seed` and `standard_errors`, which `record["options"]`, from the model's origin, supplies.
    """
    saved_options = record["options"]
    record["objective"] = _extract_option_values(Options(), *_OBJECTIVE_OPTION_GROUPS) | record["objective"]
    record["objective"]["seed"] = saved_options.get("seed", 0)
    if record["format"] < 3:
        record["objective"]["weight_type"] = extract_objective_options(options)["weight_type"]
    record["effort"] = extract_solver_options(Options()) | record["effort"]
    record["effort"]["standard_errors"] = saved_options.get("standard_errors", False)
    return record if record["format"] > 1 else _add_auto_choices(record, options)


def _add_auto_choices(record: dict[str, Any], options: Options) -> dict[str, Any]:
    """Return a format 1 `record` with `choices`, taken from its options, which hold that release's defaults."""
    recorded_options = dict(record["objective"])
    auto_choices = {name: recorded_options[name] for name in extract_auto_choices(options)}
    if not recorded_options["path"]:
        auto_choices["path_over"] = recorded_options["path_over"] = None
    is_auto_by_name = {
        "standardize": options.standardize is None,
        "path": options.has_path and options.path is None,
        "path_over": options.path_over == "auto",
    }
    recorded_options |= {name: getattr(options, name) for name, is_auto in is_auto_by_name.items() if is_auto}
    return record | {"objective": recorded_options, "choices": auto_choices}
