"""Reading data in the test's own process."""

from dataclasses import replace

import numpy as np

from mpilin.io.reading.reader import read_shard
from mpilin.io.source import ReadOptions
from mpilin.linalg.storage.blocks import Dense, get_values
from mpilin.options.data import DataOptions
from mpilin.parallel.communicator import Communicator


def make_read_options(for_tree=False, needs_labels=True, reference_features=None, **options):
    return ReadOptions(DataOptions(**options), needs_labels, for_tree, reference_features=reference_features)


def read_local_shard(*paths, **options):
    return read_shard(Communicator(), list(map(str, paths)), make_read_options(**options))


def to_dense_array(shard):
    block = shard.X
    if isinstance(block, Dense):
        return block.values
    X = np.zeros((len(block.starts) - 1, block.minor_size))
    values = get_values(block)
    X[np.repeat(np.arange(len(X)), np.diff(block.starts)), block.indices] = 1 if values is None else values
    return X


def to_dense_targets(shard):
    return to_dense_array(replace(shard, X=shard.targets))
