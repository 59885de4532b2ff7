"""Connected components of the graph whose vertices are factor levels, and in which each row links its levels."""

from collections.abc import Sequence

import numpy as np

from mpilin.jit.compile import exact_kernel
from mpilin.linalg.levels import Levels


@exact_kernel
def _join_components(parents: np.ndarray, sources: np.ndarray, targets: np.ndarray) -> None:
    """Add the edges from `sources` to `targets` to the union-find forest `parents`, by Rem's algorithm."""
    for edge in range(len(sources)):
        source = sources[edge]
        target = targets[edge]
        while parents[source] != parents[target]:
            if parents[source] < parents[target]:
                source, target = target, source
            parent = parents[source]
            parents[source] = parents[target]
            source = parent


def find_component_roots(factors: Sequence[Levels], rows: np.ndarray | slice = slice(None)) -> np.ndarray:
    """Return, for each level of `factors`, the lowest level that `rows` connect it to. Collective.

    Levels are numbered consecutively across `factors`.
    """
    first_factor, *other_factors = factors
    comm = first_factor.comm
    vertices = np.arange(sum(factor.level_count for factor in factors))
    parents = vertices.copy()
    first_vertex = first_factor.level_count
    for factor in other_factors:
        _join_components(
            parents, first_factor.gather_global_codes(rows), factor.gather_global_codes(rows) + first_vertex
        )
        first_vertex += factor.level_count
    for bit in range((comm.size - 1).bit_length()):
        received_parents = comm.sendrecv(parents, (comm.rank + 2**bit) % comm.size, (comm.rank - 2**bit) % comm.size)
        _join_components(parents, vertices, received_parents)
    while not np.array_equal(grandparents := parents[parents], parents):
        parents = grandparents
    return parents
