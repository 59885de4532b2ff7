"""Minimal cost-complexity pruning (Breiman et al. 1984).

For each complexity parameter alpha, it selects the subtree that minimises impurity + alpha * leaf count.
"""

from heapq import heapify, heappop, heappush

import numpy as np

from mpilin.jit.compile import exact_kernel
from mpilin.linalg.reshape import compute_starts
from mpilin.trees.tree import Tree

_MAX_PRUNING_STEPS = 100
DEFAULT_MAX_LEAVES = 200
_MAX_ALPHA_NOISE_RATIO = 1 / 8  # cap on alpha / noise; without it, a tree of very few rows would never be split


def compute_gains(tree: Tree) -> np.ndarray:
    """Return the decrease in the tree's weighted mean impurity from each node's split; 0 at a leaf."""
    risk = tree.impurity * (tree.weight / tree.weight[0])
    left = np.maximum(tree.left, 0)
    return np.where(tree.left >= 0, np.maximum(risk - risk[left] - risk[np.minimum(left + 1, len(left) - 1)], 0), 0)


def compute_importances(tree: Tree, feature_count: int) -> np.ndarray:
    """Return each feature's fraction of the total impurity decrease of `tree`."""
    is_internal = tree.left >= 0
    feature_gains = np.bincount(tree.feature[is_internal], compute_gains(tree)[is_internal], feature_count)
    return feature_gains / (feature_gains.sum() or 1)


@exact_kernel
def _compute_ccp_alphas(left: np.ndarray, gain: np.ndarray, max_splits: int) -> np.ndarray:
    """Return each node's `ccp_alpha`, by greedily merging groups of splits. `gain` is modified.

    The group with the highest mean gain is pruned together with its parent group, so it is merged into that group. If
    it has no parent group left, its mean gain is its `ccp_alpha`.
    """
    parent = np.full(len(left), -1)
    group_root = np.arange(len(left))
    split_counts = np.ones(len(left))
    ccp_alpha = np.full(len(left), -1.0)
    heap = [(-gain[node], node) for node in range(len(left)) if left[node] >= 0]
    for _, node in heap:
        parent[left[node]] = parent[left[node] + 1] = node
    heapify(heap)
    assigned_split_count = 0.0
    while heap and assigned_split_count < max_splits:
        negated_mean_gain, node = heappop(heap)
        if group_root[node] != node or ccp_alpha[node] >= 0 or -negated_mean_gain != gain[node] / split_counts[node]:
            continue
        ancestor = parent[node]
        while ancestor >= 0 and group_root[ancestor] != ancestor:
            group_root[ancestor] = group_root[group_root[ancestor]]
            ancestor = group_root[ancestor]
        if ancestor < 0 or ccp_alpha[ancestor] >= 0:
            ccp_alpha[node] = -negated_mean_gain if ancestor < 0 else min(-negated_mean_gain, ccp_alpha[ancestor])
            assigned_split_count += split_counts[node]
        else:
            group_root[node] = ancestor
            gain[ancestor] += gain[node]
            split_counts[ancestor] += split_counts[node]
            heappush(heap, (-(gain[ancestor] / split_counts[ancestor]), ancestor))
    for node in range(len(left)):
        ccp_alpha[node] = ccp_alpha[group_root[node]]
    return ccp_alpha


def compute_ccp_alphas(tree: Tree, max_splits: int | None = None) -> np.ndarray:
    """Return the largest alpha at which each node is still split, or -1 at a leaf.

    A child's value never exceeds its parent's. Only the `max_splits` largest values are guaranteed to be correct: every
    rank repeats this computation, and a deep tree has a thousand times as many splits.
    """
    return _compute_ccp_alphas(tree.left, compute_gains(tree), max_splits or len(tree.left))


def compute_alpha_path(ccp_alpha: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the descending alphas of the pruning steps, from the root alone to the full tree.

    The two arrays hold each step's largest alpha and the geometric midpoint of its alpha interval.
    """
    max_alphas = np.append(np.inf, np.unique(ccp_alpha[ccp_alpha >= 0])[::-1])
    midpoint_alphas = np.concatenate([[np.inf], np.sqrt(max_alphas[1:]) * np.sqrt(np.append(max_alphas[2:], 0))])
    steps = np.arange(len(max_alphas))
    if len(steps) > _MAX_PRUNING_STEPS:  # keep all the smallest trees, and space the rest geometrically
        steps = np.unique(np.geomspace(_MAX_PRUNING_STEPS // 4, len(steps), _MAX_PRUNING_STEPS).round().astype(int) - 1)
        steps = np.append(np.arange(steps[0]), steps)
    return max_alphas[steps], midpoint_alphas[steps]


def choose_default_alpha(tree: Tree, ccp_alpha: np.ndarray, feature_count: int) -> float:
    """Return the alpha to use without held-out data, at which a split must gain more than noise would.

    The best of m uninformative splits removes about 2 log(m) times one row's share of the noise, and m is about rows x
    features. The noise is estimated as the remaining impurity, so alpha is lowered until the tree stops growing. For
    readability, the tree has at most `DEFAULT_MAX_LEAVES` leaves.
    """
    gain = compute_gains(tree)
    row_count = tree.rows[0]
    sorted_alphas = np.sort(ccp_alpha)[::-1]
    min_alpha = np.nextafter(
        max(sorted_alphas[DEFAULT_MAX_LEAVES - 1], 0) if len(sorted_alphas) >= DEFAULT_MAX_LEAVES else 0, np.inf
    )
    alpha = np.inf
    while True:
        noise = tree.impurity[0] - gain[ccp_alpha >= alpha].sum()
        next_alpha = max(
            min_alpha, noise * min(2 * np.log(row_count * max(feature_count, 1)) / row_count, _MAX_ALPHA_NOISE_RATIO)
        )
        if next_alpha >= alpha:
            return alpha
        alpha = next_alpha


def list_remaining_nodes(tree: Tree, is_split: np.ndarray) -> np.ndarray:
    """Return the indices of the nodes that remain if only the nodes in the mask `is_split` are split."""
    return np.append(0, np.column_stack([tree.left[is_split], tree.left[is_split] + 1]))


def prune_tree(tree: Tree, is_split: np.ndarray) -> Tree:
    """Return the subtree of `tree` in which only the nodes in the mask `is_split` are split."""
    nodes = list_remaining_nodes(tree, is_split)
    level_counts = np.diff(tree.level_starts)
    is_internal = is_split[nodes]
    return Tree(
        np.where(is_internal, 2 * np.cumsum(is_internal) - 1, -1),
        np.where(is_internal, tree.feature[nodes], -1),
        np.where(is_internal, tree.threshold[nodes], np.nan),
        is_internal & tree.missing_left[nodes],
        compute_starts(is_internal * level_counts[nodes]),
        tree.levels[np.repeat(is_split, level_counts)],
        *(node_values[nodes] for node_values in (tree.rows, tree.weight, tree.value, tree.impurity)),
    )
