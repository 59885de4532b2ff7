"""Run under mpirun by test_roles.py: the ranks' shards must match a single-process read."""

import json
import sys

import numpy as np
from mpi4py import MPI

from mpilin.data.shard import take_rows
from mpilin.io.reading.reader import read_shard
from mpilin.parallel.communicator import Communicator
from tests.support.reading import make_read_options, read_local_shard, to_dense_array, to_dense_targets

comm = Communicator(MPI.COMM_WORLD)
for paths, options in json.loads(sys.argv[1]):
    local_shard = read_shard(comm, paths, make_read_options(**options))
    global_shard = read_local_shard(*paths, **options)
    expected_shard = take_rows(global_shard, local_shard.first_row + np.arange(local_shard.local_row_count))
    assert (
        local_shard.row_count == global_shard.row_count
        and local_shard.features.targets == global_shard.features.targets
    )
    np.testing.assert_array_equal(to_dense_array(local_shard), to_dense_array(expected_shard))
    np.testing.assert_equal(local_shard.get_row_vectors(), expected_shard.get_row_vectors())
    if global_shard.targets is not None:
        np.testing.assert_array_equal(to_dense_targets(local_shard), to_dense_targets(expected_shard))
