"""Run by test_batched_fits.py on five ranks, which simulate three hosts."""

import numpy as np

from mpilin.parallel.communicator import Communicator

comm = Communicator.create_world()
hosts = "ababc"
comm.placements = [
    placement._replace(process=placement.process._replace(pid_namespace=host))
    for placement, host in zip(comm.placements, hosts, strict=True)
]
with comm.allgatherv_shared(np.full((comm.rank, 3), comm.rank, np.float32)) as gathered:
    assert gathered.tolist() == [[rank] * 3 for rank in range(5) for _ in range(rank)]
    assert comm.exchanged_bytes == gathered.nbytes - 12 * comm.rank
    comm.allreduce_sum(0)
    if comm.rank == 0:
        gathered[0, 0] = -1
    comm.allreduce_sum(0)
    assert (gathered[0, 0] == -1) == (hosts[comm.rank] == "a")
comm.close()
