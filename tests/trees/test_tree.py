"""Trees in one process, against exhaustive search and scikit-learn."""

from itertools import combinations

import numpy as np
import pytest
import scipy.sparse
from hypothesis import given
from hypothesis import strategies as st
from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor

from mpilin.data.labels import build_held_out_labels
from mpilin.data.shard import Features, Shard
from mpilin.errors import InputError
from mpilin.fit import job
from mpilin.fit.run import Run
from mpilin.io.validation.array_checks import validate_sparse
from mpilin.linalg.storage.blocks import make_dense
from mpilin.model.file import load_model, save_model
from mpilin.options.training import Options
from mpilin.parallel import threads
from mpilin.parallel.communicator import Communicator
from mpilin.trees import grow, histogram, prune
from mpilin.trees.edges import find_edges
from mpilin.trees.totals import iterate_internal_levels
from tests.support.trees import make_mixed_data


def make_shard(X, y=None, weight=None, levels=None):
    """Return a shard; `levels` maps each categorical column's index to its level count."""
    is_sparse = scipy.sparse.issparse(X)
    block = validate_sparse(X.indptr, X.indices, X.data, X.shape[1], str, True) if is_sparse else make_dense(X)
    level_names = {
        column: [f"L{code}" for code in range(level_count)] for column, level_count in (levels or {}).items()
    }
    return Shard(block, Features(X.shape[1], levels=level_names), y, weight, owns_matrix=False).assign_row_numbers(
        Communicator()
    )


def fit_tree(X, y, weight=None, levels=None, validation=None, **options):
    options = Options(**{"model": "regression-tree" if y.dtype.kind == "f" else "tree", **options})
    options.validation = ("given",) if validation else ()
    return job.fit(Run(Communicator(), options), make_shard(X, y, weight, levels), validation).model


def predict_values(model, X):
    values = model.predict(make_shard(X)).values
    return values if model.classes is None else model.classes[values]


def assert_same_tree(tree, other):
    for name, array in tree._asdict().items():
        np.testing.assert_array_equal(array, getattr(other, name), name)


def compute_risk(y, weight, criterion):
    if criterion == "variance":
        return weight @ (y - np.average(y, weights=weight)) ** 2
    proportions = (class_weights := np.bincount(y, weight))[class_weights > 0] / weight.sum()
    return weight.sum() * (
        1 - proportions @ proportions if criterion == "gini" else -proportions @ np.log2(proportions)
    )


def enumerate_splits(X, levels):
    for feature, column in enumerate(X.T):
        is_missing = np.isnan(column)
        values = np.unique(column[~np.isnan(column)])
        if feature in levels:
            left_masks = [
                np.isin(column, subset) for size in range(len(values)) for subset in combinations(values, size + 1)
            ]
        else:
            left_masks = [column <= value for value in values]
        yield from (*left_masks, *(left_mask | is_missing for left_mask in left_masks))


def assert_exact_cart(model, X, y, weight, levels, criterion, min_leaf, max_depth):
    tree = model.tree
    stack = [(0, np.flatnonzero(weight), 0)]
    while stack:
        node, rows, depth = stack.pop()

        def compute_split_risk(left_mask, rows=rows):
            return sum(
                compute_risk(y[child_rows], weight[child_rows], criterion)
                for child_rows in (rows[left_mask], rows[~left_mask])
            )

        assert tree.rows[node] == len(rows)
        assert tree.impurity[node] * tree.weight[node] == pytest.approx(compute_risk(y[rows], weight[rows], criterion))
        valid_splits = [
            left_mask
            for left_mask in enumerate_splits(X[rows], levels)
            if min(left_mask.sum(), (~left_mask).sum()) >= min_leaf
        ]
        assert (tree.left[node] >= 0) == (bool(valid_splits) and depth < max_depth and len(set(y[rows])) > 1)
        if tree.left[node] >= 0:
            column = X[rows, tree.feature[node]]
            left_mask = np.isin(column, tree.get_left_levels(node)) | (column <= tree.threshold[node])
            left_mask |= np.isnan(column) & tree.missing_left[node]
            assert min(left_mask.sum(), (~left_mask).sum()) >= min_leaf
            assert compute_split_risk(left_mask) == pytest.approx(min(map(compute_split_risk, valid_splits)), abs=1e-9)
            stack += [(tree.left[node], rows[left_mask], depth + 1), (tree.left[node] + 1, rows[~left_mask], depth + 1)]


@pytest.mark.parametrize("criterion, class_count", [("gini", 2), ("gini", 4), ("entropy", 3), ("variance", 0)])
@given(seed=st.integers(0, 999), is_weighted=st.booleans(), min_leaf=st.sampled_from([1, 4]))
def test_splits_match_exhaustive_search(criterion, class_count, seed, is_weighted, min_leaf):
    rng = np.random.default_rng(seed)
    X, y = make_mixed_data(rng, 50, class_count)
    weight = rng.exponential(size=50) * (rng.random(50) < 0.9) if is_weighted else np.ones(50)
    # min_leaf can exclude the best ordered subset of levels.
    levels = {3: 5, 4: 5} if min_leaf == 1 or class_count > 2 else {}
    options = {"min_leaf": min_leaf, "max_depth": 3} | ({"criterion": criterion} if class_count else {})
    model = fit_tree(X, y, weight, levels, **options)
    if class_count and len(model.classes) < class_count:
        return
    assert_exact_cart(model, X, y, weight, levels, criterion, min_leaf, 3)
    assert_same_tree(model.tree, fit_tree(scipy.sparse.csr_array(X), y, weight, levels, local_rows=10, **options).tree)


@pytest.mark.parametrize("class_count", [0, 3])
@pytest.mark.parametrize("storage", [np.array, scipy.sparse.csr_array])
def test_tree_is_invariant_to_threads_storage_and_batching(class_count, storage, monkeypatch):
    rng = np.random.default_rng(1)
    X, y = make_mixed_data(rng, 40_000, class_count)
    X[:, 2] += rng.normal(size=len(X)) * (X[:, 2] != 0)
    options = {"levels": {3: 5, 4: 5}, "min_leaf": 60}
    expected = fit_tree(X, y, **options).tree
    original_X = X.copy()
    for thread_count, local_rows in [(1, 0), (3, 500), (2, 10**6)]:
        with threads.use_threads(thread_count):
            assert_same_tree(expected, fit_tree(storage(X), y, local_rows=local_rows, **options).tree)
    monkeypatch.setattr(histogram, "WINDOW_BYTES", 200)
    monkeypatch.setattr(grow, "_BATCH_BYTES", 200_000)
    assert_same_tree(expected, fit_tree(storage(X), y, **options).tree)
    np.testing.assert_array_equal(X, original_X)


def test_pruning_matches_scikit_learn():
    rng = np.random.default_rng(2)
    X = rng.normal(size=(400, 4)).astype(np.float32).astype(float)
    y = np.sin(2 * X[:, 0]) + X[:, 1] * X[:, 2] + rng.normal(size=400) / 3
    model = fit_tree(X, y, min_leaf=5, bins=1000)
    reference_estimator = DecisionTreeRegressor(min_samples_leaf=5).fit(X, y)
    np.testing.assert_allclose(predict_values(model, X), reference_estimator.predict(X))
    np.testing.assert_allclose(model.importances, reference_estimator.feature_importances_)
    ccp_alpha = prune.compute_ccp_alphas(model.tree)
    np.testing.assert_allclose(
        np.unique(ccp_alpha[ccp_alpha >= 0]), reference_estimator.cost_complexity_pruning_path(X, y).ccp_alphas[1:]
    )
    for alpha in (0.002, 0.01, 0.05):
        pruned_tree = prune.prune_tree(model.tree, ccp_alpha >= alpha)
        leaves = reference_estimator.set_params(ccp_alpha=alpha).fit(X, y).apply(X)
        assert sorted(pruned_tree.rows[pruned_tree.left < 0]) == sorted(np.unique(leaves, return_counts=True)[1])


@pytest.mark.parametrize("class_count", [0, 2, 3])
def test_validation_metrics_match_predict(class_count):
    rng = np.random.default_rng(3)
    (X, y) = make_mixed_data(rng, 2000, class_count)
    (validation_X, validation_y) = make_mixed_data(rng, 700, class_count)
    validation_y[:5] = 9  # for a classifier, a class absent from the training data
    validation_shard = make_shard(validation_X, validation_y, rng.random(700))
    levels = {3: 5, 4: 5}
    model = fit_tree(X, y, levels=levels, validation=validation_shard, min_leaf=2)
    assert (
        2
        < model.count_leaves()
        == model.curve.path_values[model.curve.selected_index]
        < model.curve.path_values[-1] / 2
    )
    for name, value in model.compute_metrics(
        Communicator(),
        build_held_out_labels(Communicator(), validation_shard, model.classes),
        model.predict(validation_shard),
    ).items():
        assert model.summary["metrics"][name] == pytest.approx(value)


def test_row_weights_match_repeated_rows_and_class_weights():
    rng = np.random.default_rng(4)
    X, y = make_mixed_data(rng, 300, 3)
    repeat_counts = rng.integers(4, size=300)
    limits = {"min_leaf": 1, "max_depth": 5}
    repeated_tree = fit_tree(X.repeat(repeat_counts, axis=0), y.repeat(repeat_counts), **limits).tree
    assert_same_tree(
        repeated_tree, fit_tree(X, y, repeat_counts.astype(float), **limits).tree._replace(rows=repeated_tree.rows)
    )
    assert_same_tree(
        fit_tree(X, y, 1 + 4.0 * (y == 2), **limits).tree, fit_tree(X, y, class_weight=("2=5",), **limits).tree
    )


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_thresholds_separate_any_two_floats(dtype):
    max_value = np.finfo(dtype).max
    tiny = np.finfo(dtype).smallest_subnormal
    one = dtype(1)
    below_max = np.nextafter(max_value, one)
    values = [
        -max_value,
        -below_max,
        -tiny,
        0,
        tiny,
        2 * tiny,
        1,
        np.nextafter(one, max_value),
        1 + 2 * np.finfo(dtype).eps,
        below_max,
        max_value,
    ]
    X = np.array(values, dtype)[:, None]
    y = np.arange(len(values)) % 2
    model = fit_tree(X, y, min_leaf=1)
    assert (predict_values(model, X) == y).all() and (predict_values(model, X.astype(float)) == y).all()
    assert np.isfinite(model.tree.threshold[model.tree.left >= 0]).all()


@pytest.mark.parametrize("labels", [[-1.7e308, 1.7e308, 1e308, 0], [1e-300, 3e-300, 0, 2e-300], [1e12, 1e-3, 2e-3, 0]])
def test_labels_of_any_magnitude_are_recovered(labels):
    X = np.arange(40.0)[:, None] // 10
    y = np.repeat(labels, 10)
    model = fit_tree(X, y, min_leaf=1)
    assert model.count_leaves() == 4 and (predict_values(model, X) == y).all()


@pytest.mark.parametrize("X", [np.ones((6, 2)), np.full((6, 1), np.nan), scipy.sparse.csr_array([[0, 2.0]] * 6)])
def test_constant_features_give_one_leaf(X):
    model = fit_tree(X, np.arange(6.0), cv=2)
    assert model.count_leaves() == 1 and (predict_values(model, X) == 2.5).all() and not model.importances.any()


def test_bin_edges_isolate_rare_values_and_balance_counts():
    rng = np.random.default_rng(5)
    X = np.zeros((300_000, 3))
    X[:, 0] = rng.lognormal(size=len(X))
    X[:30_000, 2] = 1 + rng.random(30_000)
    X[[7, 70_000, 299_999], 1] = 1, 2, 3
    edges = find_edges(Communicator(), make_shard(X), np.arange(len(X), dtype=np.uint32), 32, 0)
    continuous_cuts, rare_cuts, sparse_cuts = np.split(edges.cuts, np.cumsum(edges.cut_counts)[:-1])
    assert rare_cuts.tolist() == [0.5, 1.5, 2.5] and len(continuous_cuts) == len(sparse_cuts) == 31
    np.testing.assert_allclose(np.bincount(np.searchsorted(continuous_cuts, X[:, 0])), len(X) / 32, rtol=0.15)
    np.testing.assert_allclose(np.bincount(np.searchsorted(sparse_cuts, X[:, 2]))[1:], 30_000 / 31, rtol=0.4)


def test_very_wide_data_gets_fewer_bins_for_rare_features(monkeypatch):
    monkeypatch.setattr("mpilin.trees.edges.DEFAULT_MAX_TOTAL_BINS", 2000)
    rng = np.random.default_rng(0)
    rare_features = scipy.sparse.random_array((200_000, 500), density=5e-5, rng=rng)
    shard = make_shard(scipy.sparse.hstack([rng.random((200_000, 1)), rare_features], "csr"))
    default_edges, explicit_edges = (
        find_edges(Communicator(), shard, np.arange(200_000, dtype=np.uint32), bins, 0) for bins in (None, 256)
    )
    assert (
        default_edges.cut_counts[0] > 250
        and default_edges.cut_counts.sum() < 3000
        and default_edges.cut_counts.min() == 1
    )
    assert explicit_edges.cut_counts[1:].sum() == rare_features.nnz


@pytest.mark.parametrize("class_count", [2, 7])
def test_thousands_of_levels_split_as_sets(class_count):
    rng = np.random.default_rng(6)
    class_by_level = rng.integers(class_count, size=3000)
    codes = rng.integers(3000, size=20_000)
    X = np.column_stack([rng.random(len(codes)), codes])
    model = fit_tree(X, class_by_level[codes], levels={1: 3000})
    assert model.count_leaves() == class_count and (predict_values(model, X) == class_by_level[codes]).all()
    assert "more}" in model.format_rules() and len(model.format_rules()) < 2000


@pytest.mark.parametrize("levels", [None, {0: 3}])
@pytest.mark.parametrize("majority_class", [0, 1])
def test_unseen_values_go_to_child_with_larger_weight(levels, majority_class):
    y = np.array([majority_class] * 7 + [1 - majority_class] * 3)
    model = fit_tree(y[:, None].astype(float), y, levels=levels, min_leaf=1)
    assert (predict_values(model, np.array([[np.nan], [2.0 if levels else np.nan]])) == majority_class).all()


@pytest.mark.parametrize("local_rows", [0, None])
def test_very_deep_tree_is_saved_and_predicts(local_rows, tmp_path):
    X = np.arange(2500.0)[:, None]
    y = np.arange(2500) % 2
    save_model(fit_tree(X, y, min_leaf=1, bins=2500, local_rows=local_rows), tmp_path / "deep.h5")
    model = load_model(tmp_path / "deep.h5")
    assert DecisionTreeClassifier().fit(X, y).get_depth() == 2499 == len(list(iterate_internal_levels(model.tree.left)))
    assert (predict_values(model, X) == y).all() and len(model.format_rules()) < 10_000


def test_default_pruning_removes_noise_and_limits_leaf_count():
    rng = np.random.default_rng(7)
    X = rng.random((30_000, 4))
    assert fit_tree(X, rng.integers(2, size=len(X))).count_leaves() == 1
    assert fit_tree(X, (X[:, 0] > 0.3) + rng.normal(size=len(X))).count_leaves() <= 4
    assert 100 < fit_tree(X, X.sum(axis=1)).count_leaves() <= prune.DEFAULT_MAX_LEAVES


def test_saved_tree_formats_rules_and_detects_corruption(tmp_path):
    X = np.array([[1, 0], [2, 1], [3, 2], [np.nan, 0], [8, 0], [8, 1], [9, 1], [9, 1], [9, 2], [9, 0]])
    model = fit_tree(X, np.array(list("aaaabcccbb")), levels={1: 3}, min_leaf=1)
    save_model(model, tmp_path / "model.h5")
    assert load_model(tmp_path / "model.h5").format_rules().splitlines() == [
        "all: a (10 rows, 40.0% pure)",
        "  x0 <= 5.5 or missing: a (4 rows, 100.0% pure) *",
        "  x0 > 5.5: b (6 rows, 50.0% pure)",
        "    x1 in {L0, L2}: b (3 rows, 100.0% pure) *",
        "    x1 not in {L0, L2}: c (3 rows, 100.0% pure) *",
    ]
    model.tree.left[2] = 0
    save_model(model, tmp_path / "model.h5")
    with pytest.raises(InputError, match="damaged"):
        load_model(tmp_path / "model.h5")


@pytest.mark.parametrize("level_count", [400, 3000])
@pytest.mark.parametrize("scenario", ["gini", "entropy", "many classes", "regression"])
def test_high_cardinality_noise_feature_is_not_selected(level_count, scenario):
    rng = np.random.default_rng(8)
    X = np.column_stack([rng.normal(size=3000), rng.permutation(3000) % level_count])
    z = X[:, 0] + rng.logistic(size=3000)
    y = 50 + z if scenario == "regression" else np.digitize(z, [-1, 0, 1] if scenario == "many classes" else [0])
    model = fit_tree(X, y, levels={1: level_count}, **({"criterion": scenario} if scenario == "entropy" else {}))
    assert model.count_leaves() > 1 and model.importances[1] == 0
