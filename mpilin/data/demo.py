"""The synthetic data set that `train` fits when it has no arguments."""

import numpy as np

from mpilin.data.shard import Features, Shard
from mpilin.jit.random import generate_uniforms
from mpilin.linalg.storage.blocks import make_dense
from mpilin.parallel.communicator import Communicator

_ROW_COUNT = 100_000
_FEATURE_COUNT = 50


def generate_demo_shard(comm: Communicator) -> Shard:
    """Return this rank's rows of a binary logistic data set that is the same for any rank count. Collective."""
    start, stop = (_ROW_COUNT * rank // comm.size for rank in (comm.rank, comm.rank + 1))
    X = (
        2 * generate_uniforms(start * _FEATURE_COUNT, (stop - start) * _FEATURE_COUNT, 1).reshape(-1, _FEATURE_COUNT)
        - 1
    )
    margins = X @ (4 * generate_uniforms(0, _FEATURE_COUNT, 2) - 2)
    y = generate_uniforms(start, stop - start, 3) < 1 / (1 + np.exp(-margins))
    return Shard(make_dense(X.astype(np.float32)), Features(_FEATURE_COUNT), y.astype(np.int64)).assign_row_numbers(
        comm
    )
