"""Per-node totals of the labels and weights of the rows that reach each node."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy.special import entr

from mpilin.data.labels import Labels
from mpilin.parallel.communicator import Communicator
from mpilin.trees.fixed_point import ENTROPY, GINI, compute_group_maxima, compute_group_sums
from mpilin.trees.tree import Tree


class NodeTotals(NamedTuple):
    """Totals over all ranks' rows, with one entry per node."""

    row_counts: np.ndarray
    weight: np.ndarray
    class_weights: np.ndarray  # nodes x (classes + 1); the last column is for labels that are not among the classes
    mean: np.ndarray  # regression only
    squared_deviations: np.ndarray  # regression only: weighted sum of squared deviations from `mean`


def iterate_internal_levels(left: np.ndarray) -> Iterator[np.ndarray]:
    """Yield the internal nodes at each depth, from the root down; `left` must be in level order."""
    start = 0
    stop = 1
    while len(internal_nodes := start + np.flatnonzero(left[start:stop] >= 0)):
        yield internal_nodes
        start = stop
        stop = stop + 2 * len(internal_nodes)


def _divide_safely(numerator: np.ndarray, denominator: np.ndarray) -> np.ndarray:
    return numerator / np.where(denominator > 0, denominator, 1)


def _compute_leaf_totals(
    comm: Communicator, leaves: np.ndarray, labels: Labels, node_count: int, is_weighted: bool, row_count: int
) -> NodeTotals:
    y = labels.values
    weight = labels.weight

    def count_rows(groups: np.ndarray, group_count: int) -> np.ndarray:
        return comm.allreduce_sum_inplace(np.bincount(groups, minlength=group_count))

    def sum_weights(groups: np.ndarray, group_count: int) -> np.ndarray:
        return (
            compute_group_sums(comm, groups, weight, group_count, row_count)
            if is_weighted
            else count_rows(groups, group_count).astype(float)
        )

    if labels.classes is not None:
        column_count = len(labels.classes) + 1
        leaf_class_indices = np.multiply(leaves, column_count, dtype=np.int64)
        leaf_class_indices += y
        leaf_class_indices[y < 0] += column_count
        class_weights = sum_weights(leaf_class_indices, node_count * column_count).reshape(node_count, column_count)
        node_weight = class_weights.sum(axis=1)
        row_counts = count_rows(leaves, node_count) if is_weighted else node_weight.astype(np.int64)
        return NodeTotals(row_counts, node_weight, class_weights, np.zeros(node_count), np.zeros(node_count))
    # Summing offsets from one of the leaf's own labels makes the mean of a pure leaf exact.
    node_weight = sum_weights(leaves, node_count)
    max_label = compute_group_maxima(comm, leaves, y, node_count, -np.inf)
    mean_offset = _divide_safely(
        compute_group_sums(comm, leaves, weight * (y - max_label[leaves]), node_count, row_count), node_weight
    )
    mean = np.where(node_weight > 0, max_label + mean_offset, 0)
    squared_deviations = compute_group_sums(comm, leaves, weight * (y - mean[leaves]) ** 2, node_count, row_count)
    return NodeTotals(count_rows(leaves, node_count), node_weight, np.zeros((node_count, 0)), mean, squared_deviations)


def compute_node_totals(
    comm: Communicator, left: np.ndarray, leaves: np.ndarray, labels: Labels, is_weighted: bool, row_count: int
) -> NodeTotals:
    """Return the totals of every node, given each row's leaf index in `leaves`. Collective.

    Rows of weight 0 are excluded. `row_count` is an upper bound on the number of rows on all ranks.
    """
    if not (has_weight := labels.weight > 0).all():
        leaves = leaves[has_weight]
        labels = Labels(labels.values[has_weight], labels.weight[has_weight], labels.classes)
    totals = _compute_leaf_totals(comm, leaves, labels, len(left), is_weighted, row_count)
    for internal_nodes in reversed(list(iterate_internal_levels(left))):
        left_children = left[internal_nodes]
        right_children = left[internal_nodes] + 1
        for sums in (totals.row_counts, totals.weight, totals.class_weights, totals.squared_deviations):
            sums[internal_nodes] = sums[left_children] + sums[right_children]
        mean_difference = totals.mean[right_children] - totals.mean[left_children]
        right_fraction = _divide_safely(totals.weight[right_children], totals.weight[internal_nodes])
        totals.mean[internal_nodes] = totals.mean[left_children] + right_fraction * mean_difference
        totals.squared_deviations[internal_nodes] += totals.weight[left_children] * right_fraction * mean_difference**2
    return totals


def build_tree(splits: dict[str, np.ndarray], totals: NodeTotals, criterion: int) -> Tree:
    """Return the `Tree` with the arrays `splits`, and with node values and impurities computed from `totals`."""
    value = _divide_safely(totals.class_weights[:, :-1], totals.weight[:, None])
    if criterion == GINI:
        impurity = (value * (1 - value)).sum(axis=1)
    elif criterion == ENTROPY:
        impurity = entr(value).sum(axis=1) / np.log(2)
    else:
        value = totals.mean[:, None].copy()
        impurity = _divide_safely(totals.squared_deviations, totals.weight)
    return Tree(**splits, rows=totals.row_counts, weight=totals.weight, value=value, impurity=impurity)
