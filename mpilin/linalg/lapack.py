"""SciPy's LAPACK and BLAS, imported on first use: that takes a tenth of a small job, and many need neither."""

from functools import cache
from typing import Any

from mpilin.clock import CLOCK


@cache
def load_scipy_linalg() -> Any:
    """Import and return `scipy.linalg`."""
    with CLOCK.time_phase("compile"):
        import scipy.linalg

    return scipy.linalg
