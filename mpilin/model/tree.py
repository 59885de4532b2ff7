"""The fitted decision tree model, with its predictions and its rules as text."""

from dataclasses import dataclass
from heapq import heappop, heappush
from typing import Any, Self

import h5py
import numpy as np

from mpilin.data.shard import Shard
from mpilin.errors import InputError
from mpilin.metrics.scoring import Prediction
from mpilin.model.model import Model
from mpilin.model.table import format_count, format_name
from mpilin.parallel import threads
from mpilin.trees.tree import Tree, find_leaves

_MAX_DISPLAY_DEPTH = 40
_MAX_PRINTED_NODES = 41
_MAX_PRINTED_FEATURES = 10
_MAX_NAME_LENGTH = 200  # characters; long enough that a name in a rule remains usable


def predict_from_values(value: np.ndarray, is_classifier: bool, threshold: float | None = None) -> Prediction:
    """Return the predictions of the nodes whose rows of `Tree.value` are `value`. Ties go to the first class."""
    if not is_classifier:
        return Prediction(value[:, 0])
    predicted_classes = value.argmax(axis=1) if threshold is None else (value[:, 1] > threshold).astype(np.int64)
    return Prediction(predicted_classes, value, value[:, 1] if value.shape[1] == 2 else None)


def _gather_leaf_values(node_values: np.ndarray, leaves: np.ndarray) -> np.ndarray:
    row_values = np.empty((len(leaves), *node_values.shape[1:]), node_values.dtype)
    threads.map_slices(
        lambda leaf_chunk, out: node_values.take(leaf_chunk, 0, out, "clip"),
        (leaves, row_values),
        cost=node_values[0].size,
    )
    return row_values


@dataclass(kw_only=True)
class TreeModel(Model):
    """A fitted classification or regression tree."""

    tree: Tree
    importances: np.ndarray  # each feature's fraction of the total impurity decrease

    def count_leaves(self) -> int:
        """Return the number of leaves of `tree`."""
        return (len(self.tree.left) + 1) // 2

    def get_children(self, node: int) -> tuple[int, ...]:
        """Return the (left, right) child indices of `node`, or () for a leaf."""
        left = int(self.tree.left[node])
        return () if left < 0 else (left, left + 1)

    def predict(self, shard: Shard, threshold: float | None = None) -> Prediction:
        """Return the prediction of the leaf that each row of `shard` reaches."""
        leaves = find_leaves(self.tree, shard.X)
        node_prediction = predict_from_values(self.tree.value, self.classes is not None, threshold)
        values = _gather_leaf_values(np.ascontiguousarray(node_prediction.values), leaves)
        if self.classes is None:
            return Prediction(values)
        probability = _gather_leaf_values(self.tree.value, leaves)
        return Prediction(values, probability, None if node_prediction.score is None else probability[:, 1])

    def format_condition(self, node: int, is_left: bool = True, max_levels: int = 12) -> str:
        """Return the condition under which the internal `node` sends a row left, or right if not `is_left`.

        At most `max_levels` levels of a categorical split are listed.
        """
        tree = self.tree
        feature = int(tree.feature[node])
        threshold = float(tree.threshold[node])
        name = format_name(self.features.get_name(feature), _MAX_NAME_LENGTH)
        if len(codes := tree.get_left_levels(node)):
            level_names = [
                format_name(self.features.levels[feature][code], _MAX_NAME_LENGTH) for code in codes[:max_levels]
            ]
            if len(codes) > max_levels:
                level_names.append(f"and {len(codes) - max_levels:,} more")
            return f"{name} {'in' if is_left else 'not in'} {{{', '.join(level_names)}}}"
        if threshold == np.inf:
            return f"{name} is {'present' if is_left else 'missing'}"
        # Missing values go to the heavier child by default, so show their direction only if it differs.
        left_weight, right_weight = tree.weight[list(self.get_children(node))]
        should_show_missing = tree.missing_left[node] == is_left and is_left != (left_weight >= right_weight)
        threshold_text = f"{threshold:.6g}" if abs(threshold) < 1e5 else f"{threshold:.15g}"
        comparison = f"{name} {'<=' if is_left else '>'} {threshold_text}"
        return f"{comparison} or missing" if should_show_missing else comparison

    def format_prediction(self, node: int) -> str:
        """Return the predicted class or value of `node` as text."""
        value = self.tree.value[node]
        return (
            f"{value[0]:.6g}" if self.classes is None else format_name(self.classes[value.argmax()], _MAX_NAME_LENGTH)
        )

    def format_node_summary(self, node: int) -> str:
        """Return the prediction of `node` as text, with its size and its purity or standard deviation."""
        tree = self.tree
        size_text = format_count(tree.rows[node], "row")
        if tree.weight[0] != tree.rows[0]:
            size_text += f", weight {tree.weight[node]:.6g}"
        if self.classes is None:
            return f"{self.format_prediction(node)} ({size_text}, sd {np.sqrt(tree.impurity[node]):.3g})"
        return f"{self.format_prediction(node)} ({size_text}, {tree.value[node].max():.1%} pure)"

    def select_expanded_nodes(self, max_nodes: int, max_depth: int = _MAX_DISPLAY_DEPTH) -> set[int]:
        """Return the internal nodes to expand, heaviest first, in a display of at most `max_nodes` nodes."""
        expanded_nodes: set[int] = set()
        heap = [(0.0, 0, 0)]
        while heap and 2 * len(expanded_nodes) + 3 <= max_nodes:
            _, node, depth = heappop(heap)
            if depth < max_depth:
                for child in self.get_children(node):
                    expanded_nodes.add(node)
                    heappush(heap, (-self.tree.weight[child], child, depth + 1))
        return expanded_nodes

    def format_rules(self, max_nodes: int = 2001) -> str:
        """Return the rules as text, one line per node and indented by depth, for at most `max_nodes` nodes.

        A leaf ends in "*", and a node whose subtree is omitted ends in "...".
        """
        expanded_nodes = self.select_expanded_nodes(max_nodes)
        lines = []
        stack = [(0, 0, "all")]
        while stack:
            node, depth, condition = stack.pop()
            suffix = "" if node in expanded_nodes else " ..." if self.get_children(node) else " *"
            lines.append(f"{'  ' * depth}{condition}: {self.format_node_summary(node)}{suffix}")
            if node in expanded_nodes:
                left, right = self.get_children(node)
                stack += [
                    (right, depth + 1, self.format_condition(node, False)),
                    (left, depth + 1, self.format_condition(node)),
                ]
        if hidden_count := len(self.tree.left) - len(lines):
            lines.append(f"({hidden_count:,} smaller or deeper nodes are not shown)")
        return "\n".join(lines)

    def rank_features(self) -> list[tuple[str, float]]:
        """Return (name, importance) for each feature with non-zero importance, in descending order."""
        used_features = np.flatnonzero(self.importances)
        ranking = used_features[np.argsort(-self.importances[used_features], kind="stable")]
        return [(self.features.get_name(feature), float(self.importances[feature])) for feature in ranking]

    def format_description(self) -> str:
        """Return the rules of the heaviest nodes, followed by the most important features."""
        top_features = self.rank_features()[:_MAX_PRINTED_FEATURES]
        lines = [self.format_rules(_MAX_PRINTED_NODES)]
        if top_features:
            lines.append("feature importances:")
            lines += [
                f"  {importance:6.1%}  {format_name(name, _MAX_NAME_LENGTH)}" for name, importance in top_features
            ]
        return "\n".join(lines)

    def write(self, file: h5py.File) -> None:
        """Write the node arrays to the group `tree` of `file`, and the feature importances beside it."""
        file.create_group("tree").update(self.tree._asdict())
        file["importances"] = self.importances

    @classmethod
    def read(cls, file: h5py.File, **base_fields: Any) -> Self:
        """Return the tree model stored in `file`, or raise InputError if its node arrays are inconsistent."""
        tree = Tree(*(file["tree"][name][:] for name in Tree._fields))
        if not _is_valid_tree(tree, base_fields["features"].count):
            raise InputError(f"the tree in {file.filename} is damaged")
        return cls(tree=tree, importances=file["importances"][:], **base_fields)


def _is_valid_tree(tree: Tree, feature_count: int) -> bool:
    """Return whether all indices in `tree` are in bounds, since the kernels do no bounds checking."""
    node_count = len(tree.left)
    internal_nodes = np.flatnonzero(tree.left >= 0)
    node_arrays = (tree.feature, tree.threshold, tree.missing_left, tree.level_starts[1:], tree.value)
    return bool(
        node_count
        and all(len(array) == node_count for array in node_arrays)
        and ((internal_nodes < tree.left[internal_nodes]) & (tree.left[internal_nodes] < node_count - 1)).all()
        and ((tree.feature[internal_nodes] >= 0) & (tree.feature[internal_nodes] < feature_count)).all()
        and ((tree.level_starts >= 0) & (tree.level_starts <= len(tree.levels))).all()
    )
