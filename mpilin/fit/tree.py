"""The decision tree fitter: histogram-based growth, then cost-complexity pruning."""

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from mpilin.data.labels import Labels
from mpilin.data.shard import Shard
from mpilin.fit.fitter import Fitter
from mpilin.fit.planning.planner import Plan
from mpilin.fit.run import Arrays, FitResult, Run, Snapshot
from mpilin.fit.selection.criterion import Scores
from mpilin.fit.selection.folds import Fold
from mpilin.linalg.imputed import reimpute_block
from mpilin.linalg.matrix import Layout
from mpilin.linalg.storage.blocks import count_bytes, get_major_size
from mpilin.logger import log
from mpilin.metrics.scoring import Prediction, compute_auc, compute_standard_metrics
from mpilin.model.model import ValidationCurve
from mpilin.model.tree import TreeModel
from mpilin.options import rules
from mpilin.options.training import Options
from mpilin.parallel.communicator import Communicator
from mpilin.solvers.method import MemoryEstimate, Method, ProblemSpec
from mpilin.trees import prune
from mpilin.trees.bins import bin_matrix, make_codes
from mpilin.trees.edges import BYTE_BINS, DEFAULT_MAX_TOTAL_BINS, find_edges
from mpilin.trees.fixed_point import (
    ENTROPY,
    GINI,
    VARIANCE,
    SplitRule,
    compute_exponent_bound,
    compute_fraction_bits,
    quantize_targets,
)
from mpilin.trees.grow import grow_tree
from mpilin.trees.histogram import WINDOW_BYTES, compute_histogram_shape
from mpilin.trees.local import MAX_SLOTS, GrowthContext
from mpilin.trees.nodes import NodeTable
from mpilin.trees.totals import NodeTotals, build_tree, compute_node_totals
from mpilin.trees.tree import Tree, find_leaves

_DEFAULT_MAX_DEPTH = 30
_DEFAULT_MIN_LEAF = 20
_MIN_LEAF_ROW_DIVISOR = 500  # the default --min-leaf is row_count / this, up to _DEFAULT_MIN_LEAF
_UNLIMITED = 2**62
_SPARSE_CODE_BYTES = 4
# per sampled value
_EDGE_VALUE_BYTES = 32
# sampled values in one group of `find_edges`
_MAX_EDGE_VALUES = 1 << 20
# Bytes per node, and per node and class: the split and totals, including their copies during pruning.
_NODE_BYTES = 190
_NODE_CLASS_BYTES = 32


def _get_min_leaf(options: Options, row_count: int) -> int:
    return int(min(options.min_leaf or np.clip(row_count // _MIN_LEAF_ROW_DIVISOR, 1, _DEFAULT_MIN_LEAF), _UNLIMITED))


def _estimate_node_bytes(spec: ProblemSpec) -> float:
    """Return the bytes of the largest tree that the options allow, doubled with --cv. Every rank holds it."""
    options = spec.options
    statistics = spec.statistics
    leaf_count = statistics.row_count / _get_min_leaf(options, statistics.row_count)
    if options.max_depth is not None:
        leaf_count = min(leaf_count, 2 ** min(options.max_depth, 62))
    return 2 * leaf_count * (_NODE_BYTES + _NODE_CLASS_BYTES * statistics.class_count) * (2 if options.cv else 1)


def _build_split_rule(
    options: Options, labels: Labels, is_weighted: bool, row_count: int, weighted_row_count: int
) -> SplitRule:
    class_count = 0 if labels.classes is None else len(labels.classes)
    default_max_depth = _UNLIMITED if options.min_leaf else _DEFAULT_MAX_DEPTH
    return SplitRule(
        criterion=VARIANCE if not class_count else GINI if options.criterion == "gini" else ENTROPY,
        class_count=class_count,
        channel_count=class_count + is_weighted if class_count else 4,
        low_unit=2.0 ** -compute_fraction_bits(row_count),
        min_leaf=_get_min_leaf(options, weighted_row_count),
        max_depth=int(default_max_depth if options.max_depth is None else min(options.max_depth, _UNLIMITED)),
    )


def _find_weighted_rows(weight: np.ndarray) -> np.ndarray:
    return np.flatnonzero(weight > 0).astype(np.uint32)


class _TreeGrower:
    """A builder of trees on one binning of the data.

    Regression labels are scaled into [-1, 1] by a power of two, so that their squares cannot overflow.
    """

    def __init__(self, run: Run, shard: Shard, labels: Labels, binning_weight: np.ndarray) -> None:
        comm = run.comm
        options = run.options
        self.run = run
        self.features = shard.features
        self.row_count = shard.row_count
        self.label_exponent = 0
        if labels.classes is None:
            labels = replace(labels, values=np.where(labels.weight > 0, labels.values, 0))
            self.label_exponent = int(compute_exponent_bound(comm.allreduce_max(np.abs(labels.values).max(initial=0))))
        self.labels = self.scale_labels(labels)
        self.is_weighted = bool(comm.allreduce_max(((labels.weight != 1) & (labels.weight != 0)).any()))
        weighted_rows = _find_weighted_rows(labels.weight)
        stream = None if shard.X.is_resident else shard.X  # `bin_matrix` may release `shard.X`
        weighted_row_count, matrix_bytes = map(
            int, comm.allreduce_sums(len(weighted_rows), 0 if stream else count_bytes(shard.X))
        )
        rule = _build_split_rule(options, labels, self.is_weighted, shard.row_count, weighted_row_count)
        block, bins = bin_matrix(
            shard, find_edges(comm, shard, _find_weighted_rows(binning_weight), options.bins, options.seed)
        )
        if stream:
            stream.check_errors(comm)
        targets = quantize_targets(comm, self.labels, self.is_weighted, shard.row_count)
        budget_bytes = max(2 * WINDOW_BYTES, matrix_bytes // comm.size // 4)
        self.context = GrowthContext(
            comm, block, bins, targets, rule, compute_histogram_shape(bins, rule, shard.row_count), budget_bytes
        )

    def scale_labels(self, labels: Labels) -> Labels:
        return replace(labels, values=np.ldexp(labels.values, -self.label_exponent)) if self.label_exponent else labels

    def grow_nodes(
        self, weight: np.ndarray, history_fields: dict[str, int], build_partial_tree: Callable[[NodeTable], Tree]
    ) -> NodeTable:
        """Grow a tree on the rows with positive `weight`, and return its nodes. Collective."""
        nodes = NodeTable(**{name: np.array(array) for name, array in self.run.resumed_state.items()})
        levels = grow_tree(self.context, nodes, _find_weighted_rows(weight), self.run.options.local_rows)
        self.run.run_iterations(
            levels, history_fields, lambda: Snapshot(self.build_model(build_partial_tree(nodes)), nodes.get_arrays())
        )
        return nodes

    def build_tree_with_totals(self, nodes: NodeTable, *weights: np.ndarray) -> tuple[Tree, list[NodeTotals]]:
        """Return the tree with node values from `weights[0]`, and the node totals for each weight. Collective."""
        context = self.context
        nodes = nodes.to_level_order()
        splits = nodes.build_split_arrays(context.bins)
        leaves = nodes.find_leaves(make_codes(context.binned, context.bins), get_major_size(context.binned))
        totals = [
            compute_node_totals(
                context.comm,
                splits["left"],
                leaves,
                replace(self.labels, weight=weight),
                self.is_weighted,
                self.row_count,
            )
            for weight in weights
        ]
        return build_tree(splits, totals[0], context.rule.criterion), totals

    def build_model(self, tree: Tree) -> TreeModel:
        return TreeModel(
            name=self.run.options.model,
            features=self.features,
            classes=self.labels.classes,
            tree=tree._replace(
                value=np.ldexp(tree.value, self.label_exponent),
                impurity=np.ldexp(tree.impurity, 2 * self.label_exponent),
            ),
            importances=prune.compute_importances(tree, self.features.count),
        )

    def compute_scores(self, tree: Tree, totals: NodeTotals, is_split: np.ndarray) -> Scores:
        """Return the metrics of the rows in `totals` for `tree` pruned to the splits in the mask `is_split`."""
        leaves = (nodes := prune.list_remaining_nodes(tree, is_split))[~is_split[nodes]]
        value = tree.value[leaves]
        classes = self.labels.classes
        if classes is None:
            squares = (
                totals.squared_deviations[leaves] + totals.weight[leaves] * (totals.mean[leaves] - value[:, 0]) ** 2
            )
            return {"rmse": float(np.ldexp(np.sqrt(squares.sum() / totals.weight[0]), self.label_exponent))}
        # All rows of one class in one leaf have the same score, so each such group is one weighted row.
        leaf, label = np.nonzero(totals.class_weights[leaves])
        weight = totals.class_weights[leaves[leaf], label]
        probability = np.pad(value, ((0, 0), (0, 1)))[leaf, label]
        error_prediction = Prediction(value.argmax(axis=1)[leaf] != label, probability[:, None])
        scores = compute_standard_metrics(
            Communicator(), Labels(np.zeros_like(label), weight, classes[:1]), error_prediction
        )
        scores["brier"] = np.average(1 - 2 * probability + (value**2).sum(axis=1)[leaf], weights=weight)
        auc = compute_auc(Communicator(), value[leaf, 1], Labels(label, weight, classes)) if len(classes) == 2 else None
        return {name: float(score) for name, score in (scores | {"auc": auc}).items() if score is not None}


class HistogramMethod(Method):
    """The planner's description of histogram-based tree growth."""

    fitter = "tree"
    splits = ("rows",)

    @classmethod
    def choose_layout(cls, spec: ProblemSpec, split: str) -> Layout:
        """Return the default row-major layout."""
        return Layout(split)

    @classmethod
    def estimate_memory(cls, spec: ProblemSpec, layout: Layout) -> MemoryEstimate:
        """Estimate the memory for the bin codes, histograms and nodes."""
        statistics = spec.statistics
        requested_bin_count = spec.options.bins
        shard_bytes = statistics.entry_count * statistics.bytes_per_entry / spec.rank_count
        code_bytes = (
            statistics._replace(bytes_per_entry=1 if statistics.is_dense else _SPARSE_CODE_BYTES).nbytes
            / spec.rank_count
        )
        if not (statistics.is_streamed or (statistics.is_dense and statistics.bytes_per_entry > 1)):
            code_bytes = 0  # the codes overwrite X's values or indices
        bin_count = min(
            statistics.feature_count * (requested_bin_count or BYTE_BINS),
            statistics.entry_count,
            math.inf if requested_bin_count else DEFAULT_MAX_TOTAL_BINS,
        )
        bin_count = max(bin_count, statistics.feature_count)
        histogram_bytes = min(bin_count * (4 * statistics.class_count or 32), WINDOW_BYTES)
        subtraction_bytes = max(2 * WINDOW_BYTES, shard_bytes / 4) + 2 * spec.thread_count * histogram_bytes
        growing_bytes = min(MAX_SLOTS * spec.thread_count * histogram_bytes, subtraction_bytes) + _estimate_node_bytes(
            spec
        )
        binning_bytes = _EDGE_VALUE_BYTES * min(statistics.entry_count / spec.rank_count, _MAX_EDGE_VALUES)
        return MemoryEstimate(
            row_vectors=8 if statistics.class_count else 12,
            feature_vectors=5,
            copies_of_x=3 if rules.should_reimpute(spec.options) else 1,  # X, a fold's copy, and the bins of both
            other_bytes=code_bytes + 24 * bin_count + max(growing_bytes, binning_bytes),
        )


class TreeFitter(Fitter):
    """A fitter whose candidates are the subtrees of one tree under Breiman's cost-complexity pruning."""

    path_parameter = "leaves"

    def __init__(self, run: Run, shard: Shard, labels: Labels, plan: Plan) -> None:
        self._run = run
        self._labels = labels
        self._imputed_shard = None
        if shard.imputed_cells and run.options.cv:
            shard.owns_matrix = False
            self._imputed_shard = replace(shard)
        self._grower = _TreeGrower(run, shard, labels, labels.weight)
        self.weight = labels.weight
        self.row_comm = run.comm

    def extend_candidates(self) -> None:
        """Grow the full tree and, with held-out data, compute its pruning sequence."""
        grower = self._grower
        weight = self.weight

        def build_partial_tree(nodes: NodeTable) -> Tree:
            return grower.build_tree_with_totals(nodes, weight)[0]

        node_arrays = self._run.run_stage(lambda: grower.grow_nodes(weight, {}, build_partial_tree).get_arrays())
        self._tree, (self._totals,) = grower.build_tree_with_totals(NodeTable(**node_arrays), weight)
        if self._run.options.has_held_out:
            self._ccp_alpha = prune.compute_ccp_alphas(self._tree)
            self._max_alphas, self._representative_alphas = prune.compute_alpha_path(self._ccp_alpha)
            self.path_values = np.array([1 + np.count_nonzero(self._ccp_alpha >= alpha) for alpha in self._max_alphas])

    def _create_fold_grower(self, fold: Fold) -> _TreeGrower:
        """Return the grower for `fold`, rebinned if values were imputed, because each fold has its own means."""
        shard = self._imputed_shard
        if shard is None or shard.imputed_cells is None:
            return self._grower
        cells = shard.imputed_cells.reweight(fold.is_training_row)
        block = reimpute_block(self.row_comm, shard.X, np.arange(shard.features.count), cells)
        return _TreeGrower(self._run, replace(shard, X=block), self._labels, fold.compute_train_weight(self.weight))

    def score_fold(self, fold: Fold, steps: range) -> list[Scores]:
        """Grow a tree without the rows of `fold`, and score it on them at each alpha of the pruning sequence."""

        def compute_stage() -> Arrays:
            grower = self._create_fold_grower(fold)
            train_weight = fold.compute_train_weight(self.weight)
            nodes = grower.grow_nodes(train_weight, {"fold": fold.fold_index}, lambda _: self._tree)
            tree, (_, test_totals) = grower.build_tree_with_totals(
                nodes, train_weight, fold.compute_test_weight(self.weight)
            )
            ccp_alpha = prune.compute_ccp_alphas(tree)
            scores = [
                grower.compute_scores(tree, test_totals, ccp_alpha >= alpha) for alpha in self._representative_alphas
            ]
            return {"names": np.array(list(scores[0])), "scores": np.array([list(step.values()) for step in scores])}

        stage_result = self._run.run_stage(compute_stage)
        return [
            dict(zip(stage_result["names"].tolist(), step, strict=True)) for step in stage_result["scores"].tolist()
        ]

    def score_validation(self, validation: Shard, labels: Labels, steps: range) -> list[Scores]:
        """Return the scores of every pruned subtree on `validation`, from one pass over its rows."""
        tree = self._tree
        grower = self._grower
        leaves = find_leaves(tree, validation.X)
        totals = compute_node_totals(
            self._run.comm, tree.left, leaves, grower.scale_labels(labels), True, validation.row_count
        )
        return [grower.compute_scores(tree, totals, self._ccp_alpha >= alpha) for alpha in self._max_alphas]

    def _compute_default_split_mask(self) -> np.ndarray:
        """Return the mask of the nodes that remain split when there is no held-out data."""
        options = self._run.options
        tree = self._tree
        if options.max_depth is not None or options.min_leaf is not None:
            return tree.left >= 0
        log.info("pruned by the default rule; --cv, --validation, --max-depth or --min-leaf replace it")
        ccp_alpha = prune.compute_ccp_alphas(tree, prune.DEFAULT_MAX_LEAVES)
        return ccp_alpha >= prune.choose_default_alpha(tree, ccp_alpha, self._grower.features.count)

    def build_result(self, curve: ValidationCurve | None) -> FitResult:
        """Return the tree pruned at the alpha that `curve` selects, or by the default rule if it is None."""
        is_split = self._run.comm.broadcast_if_heterogeneous(
            self._ccp_alpha >= self._max_alphas[curve.selected_index] if curve else self._compute_default_split_mask()
        )
        model = self._grower.build_model(prune.prune_tree(self._tree, is_split))
        metrics = {} if curve else self._grower.compute_scores(self._tree, self._totals, is_split)
        return self._run.build_result(model, "converged", "", {"leaves": model.count_leaves(), "metrics": metrics})
