"""Loading and initialization of MPI. This is the only module that imports mpi4py."""

from functools import cache
from typing import Any

from mpilin.parallel import launcher


@cache
def load_module() -> Any:
    """Import and return `mpi4py.MPI`."""
    from mpi4py import MPI  # by default, the import initializes MPI

    return MPI


def get_library_version() -> str:
    """Return the MPI library's vendor and version, such as "MPICH 4.2.0"."""
    name, version = load_module().get_vendor()
    return f"{name} {'.'.join(map(str, version))}"


def initialize_world() -> Any:
    """Initialize MPI and return COMM_WORLD, or raise if the library does not match the launcher. Collective.

    The vendor is checked first, because under Open MPI's launcher any other library crashes in MPI_Init.
    """
    import mpi4py

    mpi4py.rc.initialize = False
    mpi4py.rc.finalize = True
    try:
        mpi = load_module()
    except (ImportError, RuntimeError) as error:
        raise launcher.build_launch_error(
            f"no MPI library can be loaded ({str(error).splitlines()[0]}). Load the site's MPI module, "
            "name its libmpi.so in MPI4PY_LIBMPI, or pip install mpich"
        ) from None
    if launcher.is_open_mpi() and mpi.get_vendor()[0] != "Open MPI":
        raise launcher.build_mismatch_error(get_library_version())
    if not mpi.Is_initialized():
        mpi.Init_thread(mpi.THREAD_FUNNELED)
    if launcher.get_process_count() > 1 and mpi.COMM_WORLD.Get_size() == 1:
        raise launcher.build_mismatch_error(get_library_version())
    return mpi.COMM_WORLD
