"""MPI shared-memory windows. Each function is collective on its mpi4py communicator or window."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

from mpilin.parallel import mpi


def allocate_window(mpi_comm: Any, byte_count: int) -> Any:
    """Return a window whose `byte_count` bytes at rank 0 every rank can address, or None on every rank.

    A library may support no such window, as Open MPI with `osc=ucx`, or may lack the memory for it.
    """
    module = mpi.load_module()
    window = None
    is_mapped = False
    with suppress(module.Exception):
        window = module.Win.Allocate_shared(byte_count if mpi_comm.Get_rank() == 0 else 0, 1, comm=mpi_comm)
        is_mapped = len(window.Shared_query(0)[0]) >= byte_count
    is_allocated_by_rank, is_mapped_by_rank = zip(*mpi_comm.allgather((window is not None, is_mapped)), strict=True)
    if all(is_mapped_by_rank):
        return window
    if window is not None and all(is_allocated_by_rank):
        window.Free()
    return None


def find_domain_leader(mpi_comm: Any) -> int:
    """Return the lowest rank with which this one can share a window: its own, if there is no other."""
    rank: int = mpi_comm.Get_rank()
    node_comm = mpi_comm.Split_type(mpi.load_module().COMM_TYPE_SHARED, rank)
    leader: int = node_comm.bcast(rank)
    probe = allocate_window(node_comm, 1)
    if probe is not None:
        probe.Free()
    node_comm.Free()
    return rank if probe is None else leader


def synchronize_stores(window: Any, barrier: Callable[[], object]) -> None:
    """Make every rank's earlier stores to `window` visible to the others. With no window, only call `barrier`."""
    if window is None:
        barrier()
        return
    window.Lock_all(mpi.load_module().MODE_NOCHECK)
    window.Sync()
    barrier()
    window.Sync()
    window.Unlock_all()
