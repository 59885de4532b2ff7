"""A common numbering of levels across the batches of a table."""

from dataclasses import replace

import numpy as np

from mpilin.data.shard import Features, Shard
from mpilin.errors import InputError
from mpilin.linalg.storage.blocks import Block

MAX_LEVELS = 10_000_000  # codes must stay exact in float32


def get_dense_values(block: Block) -> np.ndarray:
    """Return the array of a table's block, which is dense until its categories are expanded."""
    assert block.is_dense
    return block.values


def check_level_limit(level_count: int, column_name: str) -> None:
    """Raise `InputError` if `level_count` exceeds `MAX_LEVELS`."""
    if level_count > MAX_LEVELS:
        raise InputError(f"column {column_name} has more than {MAX_LEVELS:,} levels, which is the limit; --drop it")


def as_codes(column: np.ndarray, level_count: int) -> np.ndarray:
    """Convert a float `column` of level codes to integers, with NaN mapped to `level_count`."""
    return np.fmin(column, level_count).astype(np.intp)


def remap_codes(column: np.ndarray, codes: list[float], missing_code: float = np.nan) -> None:
    """Replace each code k in `column` by `codes[k]`, and NaN by `missing_code`, in place."""
    column[:] = np.array([*codes, missing_code], column.dtype)[as_codes(column, len(codes))]


class Codebook:
    """A mapping from levels to codes for each categorical column, in order of first occurrence."""

    def __init__(self, features: Features) -> None:
        self._features = features
        self._codes: dict[int, dict[str, int]] = {column: {} for column in features.levels}

    def remap_batch(self, shard: Shard) -> Block:
        """Convert the batch-local codes in `shard.X` to common codes in place, adding new levels, and return it."""
        assert shard.X.is_dense
        for column, codes in self._codes.items():
            remap_codes(
                shard.X.values[:, column],
                [codes.setdefault(level, len(codes)) for level in shard.features.levels[column]],
            )
            check_level_limit(len(codes), self._features.get_name(column))
        return shard.X

    def build_features(self) -> Features:
        """Return the features with all levels seen so far, in code order."""
        return replace(self._features, levels={column: list(codes) for column, codes in self._codes.items()})
