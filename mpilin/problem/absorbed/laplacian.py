"""Approximate Cholesky factorisation of a graph Laplacian, after Kyng and Sachdeva (2016).

Eliminating a vertex joins its neighbours in a clique. A random tree that equals the clique in expectation replaces it,
so there is no fill-in. The factor is exact on path graphs, where Jacobi preconditioning needs one iteration per edge.
"""

import heapq

import numpy as np
import scipy.sparse
from scipy.sparse.csgraph import connected_components

from mpilin.jit.compile import exact_kernel
from mpilin.jit.random import hash_integer


@exact_kernel
def _sample_clique_tree(
    vertices: np.ndarray, weights: np.ndarray, seed: int, endpoints: np.ndarray, edge_weights: np.ndarray
) -> None:
    """Write to `endpoints` and `edge_weights` a random tree on `vertices` that approximates their clique.

    In order of increasing weight, each vertex is joined to a heavier one, drawn in proportion to its weight.
    """
    order = np.argsort(weights)
    cumulative_weights = np.cumsum(weights[order])
    for index in range(len(order) - 1):
        remaining_weight = cumulative_weights[-1] - cumulative_weights[index]
        sampled_weight = cumulative_weights[index] + remaining_weight * (
            (hash_integer(index, seed) >> np.uint64(11)) * 2.0**-53
        )
        partner_index = min(max(np.searchsorted(cumulative_weights, sampled_weight), index + 1), len(order) - 1)
        endpoints[index, 0] = vertices[order[index]]
        endpoints[index, 1] = vertices[order[partner_index]]
        edge_weights[index] = weights[order[index]] * remaining_weight / cumulative_weights[-1]


@exact_kernel
def eliminate_stars(starts: np.ndarray, vertices: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the endpoints and weights of the random trees that replace the star graphs.

    Star i has the leaves `vertices[starts[i]:starts[i + 1]]`, and must not be empty.
    """
    star_count = len(starts) - 1
    endpoints = np.empty((len(vertices) - star_count, 2), np.int64)
    edge_weights = np.empty(len(vertices) - star_count)
    for star in range(star_count):
        start = starts[star]
        stop = starts[star + 1]
        _sample_clique_tree(
            vertices[start:stop], weights[start:stop], star, endpoints[start - star :], edge_weights[start - star :]
        )
    return endpoints, edge_weights


@exact_kernel
def _factorize_laplacian(endpoints: np.ndarray, edge_weights: np.ndarray, vertex_count: int) -> tuple[np.ndarray, ...]:
    """Eliminate vertices by minimum degree, and return `(order, pivots, starts, neighbours, multipliers)`.

    Step i eliminates vertex `order[i]`; its neighbours and their multipliers are at `starts[i]:starts[i + 1]`.
    """
    # Each vertex's edges form a linked list. Edges to eliminated vertices are skipped.
    list_heads = np.full(vertex_count, -1)
    degree = np.zeros(vertex_count, np.int64)
    is_eliminated = np.zeros(vertex_count, np.bool_)
    edges = [(0, 0, 0.0)]
    queue = [vertex for vertex in range(vertex_count)]
    order = np.empty(vertex_count, np.int64)
    pivots = np.zeros(vertex_count)
    starts = np.zeros(vertex_count + 1, np.int64)
    all_neighbours = [0][:0]
    multipliers = [0.0][:0]
    neighbour_weights = np.zeros(vertex_count)
    neighbours = np.empty(vertex_count, np.int64)
    for step in range(vertex_count):
        for index in range(len(edge_weights)):
            for side in range(2):
                endpoint = endpoints[index, side]
                edges.append((endpoints[index, 1 - side], list_heads[endpoint], edge_weights[index]))
                list_heads[endpoint] = len(edges) - 1
                degree[endpoint] += 1
        while True:
            queued_degree, vertex = divmod(heapq.heappop(queue), vertex_count)
            if not is_eliminated[vertex] and queued_degree >= degree[vertex]:
                break
            if not is_eliminated[vertex]:
                heapq.heappush(queue, degree[vertex] * vertex_count + vertex)
        is_eliminated[vertex] = True
        index = list_heads[vertex]
        neighbour_count = 0
        while index >= 0:
            neighbour, index, weight = edges[index]
            if not is_eliminated[neighbour]:
                degree[neighbour] -= 1
                if weight > 0 and neighbour_weights[neighbour] == 0:
                    neighbours[neighbour_count] = neighbour
                    neighbour_count += 1
                neighbour_weights[neighbour] += weight
        weights = neighbour_weights[neighbours[:neighbour_count]]
        order[step] = vertex
        pivots[step] = weights.sum()
        starts[step + 1] = starts[step] + neighbour_count
        for index in range(neighbour_count):
            all_neighbours.append(neighbours[index])
            multipliers.append(weights[index] / pivots[step])
            neighbour_weights[neighbours[index]] = 0
        endpoints = np.empty((max(neighbour_count - 1, 0), 2), np.int64)
        edge_weights = np.empty(max(neighbour_count - 1, 0))
        _sample_clique_tree(neighbours[:neighbour_count], weights, step, endpoints, edge_weights)
    return order, pivots, starts, np.array(all_neighbours), np.array(multipliers)


@exact_kernel
def _solve_factored(
    order: np.ndarray,
    inverse_pivots: np.ndarray,
    starts: np.ndarray,
    neighbours: np.ndarray,
    multipliers: np.ndarray,
    x: np.ndarray,
) -> None:
    """Solve in place in `x` by forward and backward substitution."""
    for step in range(len(order)):
        for entry_index in range(starts[step], starts[step + 1]):
            x[neighbours[entry_index]] += multipliers[entry_index] * x[order[step]]
    for step in range(len(order) - 1, -1, -1):
        value = x[order[step]] * inverse_pivots[step]
        for entry_index in range(starts[step], starts[step + 1]):
            value += multipliers[entry_index] * x[neighbours[entry_index]]
        x[order[step]] = value


def merge_parallel_edges(
    endpoints: np.ndarray, weights: np.ndarray, vertex_count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the endpoints and weights with one edge per vertex pair, summing the weights of duplicates."""
    pairs = scipy.sparse.csr_array(
        (weights, (endpoints.min(axis=1), endpoints.max(axis=1))), (vertex_count, vertex_count)
    ).tocoo()
    return np.column_stack(pairs.coords).astype(np.int64), pairs.data


class LaplacianInverse:
    """An approximate pseudo-inverse of a graph Laplacian, for use as a preconditioner.

    As with Jacobi preconditioning, its solutions have mean 0 in each connected component, weighted by `diagonal`.
    """

    def __init__(self, endpoints: np.ndarray, weights: np.ndarray, diagonal: np.ndarray, min_pivot: float) -> None:
        vertex_count = len(diagonal)
        order, pivots, starts, neighbours, multipliers = _factorize_laplacian(endpoints, weights, vertex_count)
        self._factor = order, np.where(pivots > 0, 1 / (pivots + min_pivot), 0), starts, neighbours, multipliers
        graph = scipy.sparse.csr_array((np.ones(len(endpoints)), tuple(endpoints.T)), (vertex_count, vertex_count))
        self._component_labels = connected_components(graph, directed=False)[1].astype(np.int64)
        component_totals = np.bincount(self._component_labels, diagonal)[self._component_labels]
        self._mean_weights = np.divide(
            diagonal, component_totals, out=np.zeros(vertex_count), where=component_totals > 0
        )

    def matvec(self, rhs: np.ndarray) -> np.ndarray:
        """Return the approximate solution x of `L @ x = rhs`."""
        x = rhs - self._mean_weights * np.bincount(self._component_labels, rhs)[self._component_labels]
        _solve_factored(*self._factor, x)
        return x - np.bincount(self._component_labels, self._mean_weights * x)[self._component_labels]
