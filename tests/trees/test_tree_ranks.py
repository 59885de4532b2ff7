"""Trees under mpirun: independence of the rank count, resuming, and published error rates."""

import numpy as np
import pytest
import scipy.sparse

from mpilin.model.file import load_model
from mpilin.trees import prune
from tests.support.harness import require_public_file, save_dataset
from tests.support.trees import make_mixed_data


def extract_tree_bytes(result):
    return {name: array.tobytes() for name, array in result.model.items() if name.startswith(("tree/", "imp", "curve"))}


def write_train_input(directory, class_count, storage, row_count=3000, seed=0):
    rng = np.random.default_rng(seed)
    X, y = make_mixed_data(rng, row_count, class_count)
    X[:, 2] += rng.normal(size=row_count) * (X[:, 2] != 0)
    weight = None if class_count == 2 else rng.exponential(size=row_count) * (rng.random(row_count) < 0.9)
    path = save_dataset(directory / f"data{seed}.h5", X, y, storage, weight=weight)
    return [path, "--model", "tree" if class_count else "regression-tree"]


@pytest.mark.parametrize("class_count, storage", [(2, "dense"), (0, "dense"), (4, "csr"), (0, "csr")])
def test_tree_is_invariant_to_rank_and_thread_count(cli, class_count, storage):
    arguments = [*write_train_input(cli.work_directory, class_count, storage, 40_000), "--min-leaf", 40, "--bins", 32]
    arguments += ["--class-weight", "balanced", "--criterion", "entropy"] * (class_count == 4)
    expected = cli.train(*arguments)
    assert expected.summary["leaves"] > 300
    for rank_count, thread_count, local_rows in [(2, 2, 1000), (3, 1, 200), (4, 1, 10**6), (5, 3, 5000)]:
        actual = cli.train(*arguments, "--threads", thread_count, "--local-rows", local_rows, ranks=rank_count)
        assert extract_tree_bytes(actual) == extract_tree_bytes(expected)
    for name, value in cli.predict(actual.path, arguments[0], ranks=2).summary["metrics"].items():
        assert "balanced" in arguments or actual.summary["metrics"][name] == pytest.approx(value)
    assert extract_tree_bytes(cli.train(*arguments, "--seed", 1)) != extract_tree_bytes(expected)


@pytest.mark.parametrize("class_count", [0, 2])
def test_pruning_is_invariant_to_rank_count(cli, class_count):
    arguments = write_train_input(cli.work_directory, class_count, "dense")
    for extra_arguments in (
        ["--cv", 3, "--choose", "1se"],
        ["--validation", write_train_input(cli.work_directory, class_count, "dense", 900, 1)[0]],
        [],
    ):
        serial_fit, distributed_fit = (
            cli.train(*arguments, *extra_arguments, ranks=rank_count) for rank_count in (1, 3)
        )
        assert (
            extract_tree_bytes(serial_fit) == extract_tree_bytes(distributed_fit)
            and serial_fit.summary["metrics"] == distributed_fit.summary["metrics"]
        )
        assert 3 < serial_fit.summary["leaves"] < 100 and "feature importances" in distributed_fit.out


@pytest.mark.parametrize("storage", ["dense", "csr"])
def test_more_ranks_than_rows(cli, storage):
    path = save_dataset(
        cli.work_directory / "xor.h5", np.array([[0, 0], [0, 2], [2, 0], [2, 2.0]]), list("abba"), storage
    )
    for local_rows in (0, 9):
        result = cli.train(path, "--model", "tree", "--local-rows", local_rows, ranks=5)
        assert result.summary["leaves"] == 4 and result.summary["metrics"]["accuracy"] == 1
    assert cli.train(path, "--model", "tree", "--max-depth", 0, ranks=2).summary["leaves"] == 1


@pytest.mark.parametrize("storage", ["dense", "csr"])
def test_uint8_and_binary_values_are_binned_in_place(cli, storage):
    X = (np.random.default_rng(0).random((500, 6)) < 0.4).astype(np.uint8) * (7 if storage == "dense" else 1)
    path = save_dataset(cli.work_directory / "bytes.h5", X, (X[:, 1] > 0) & (X[:, 4] == 0), storage)
    result = cli.train(path, "--model", "tree", ranks=2)
    assert result.summary["leaves"] == 3 and cli.predict(result.path, path).summary["accuracy"] == 1


def test_wide_sparse_data_stays_sparse(cli):
    rng = np.random.default_rng(0)
    columns = np.column_stack([rng.integers(3, size=4000), rng.integers(3, 1_000_000, (4000, 5))])
    X = scipy.sparse.csr_matrix((np.full(columns.size, 2.0), columns.ravel(), np.arange(4001) * 6), (4000, 1_000_000))
    result = cli.train(
        save_dataset(cli.work_directory / "wide.h5", X, columns[:, 0]), "--model", "tree", "--local-rows", 3000, ranks=2
    )
    assert result.summary["leaves"] == 3 and result.summary["metrics"]["accuracy"] == 1


def test_resuming_every_iteration_gives_same_tree(cli):
    arguments = [
        *write_train_input(cli.work_directory, 0, "dense", 600),
        "--cv",
        2,
        "--local-rows",
        200,
        "--max-depth",
        6,
    ]
    expected = cli.train(*arguments)
    arguments += ["--checkpoint", "state.h5"]
    for iteration in range(expected.summary["iterations"] - 1):
        cli.run("train", *arguments, "--max-seconds", 0, ranks=1 + iteration % 3, status=75)
        assert cli.predict("state.h5", arguments[0]).summary["rmse"] > 0
    assert extract_tree_bytes(cli.train(*arguments, ranks=2)) == extract_tree_bytes(expected)


@pytest.mark.parametrize("extra_arguments", [[], ["--cv", 10], ["--cv", 10, "--criterion", "entropy"]])
def test_spam_matches_published_error(cli, extra_arguments):
    """Hastie, Tibshirani and Friedman give 9.3%, and a first split on $ near 0.055."""
    names = require_public_file("tables/spam.csv").read_text().partition("\n")[0].split(",")
    table = np.loadtxt(require_public_file("tables/spam.csv"), delimiter=",", skiprows=1)
    train_path, test_path = (
        save_dataset(cli.work_directory / f"spam{is_test}.h5", rows[:, 1:-1], rows[:, -1], feature_names=names[1:-1])
        for is_test in (0, 1)
        for rows in [table[table[:, 0] == is_test]]
    )
    result = cli.train(train_path, "--model", "tree", *extra_arguments, ranks=2)
    assert "$" in names[1 + result.model["tree/feature"][0]] and 0.04 < result.model["tree/threshold"][0] < 0.06
    assert 1 - cli.predict(result.path, test_path).summary["accuracy"] < 0.093 + 0.01
    assert result.summary["leaves"] < 100


@pytest.mark.parametrize("extra_arguments", [[], ["--cv", 5]])
def test_adult_matches_published_error(cli, extra_arguments):
    """Kohavi and Becker give 14.46% for a tuned C4.5, on complete rows."""
    lines = require_public_file("tables/adult.test").read_text().splitlines()[1:]
    (cli.work_directory / "test.csv").write_text(
        "".join(line[:-1] + "\n" for line in lines if line and "?" not in line)
    )
    (cli.work_directory / "train.csv").write_text(require_public_file("tables/adult.data").read_text())
    result = cli.train("train.csv", "--model", "tree", "--y", "column15", "--na", "?", *extra_arguments, ranks=3)
    assert len(result.model["tree/levels"]) and result.summary["features"] == 14 and result.summary["leaves"] < 200
    assert 1 - cli.predict(result.path, "test.csv").summary["accuracy"] < 0.1446 + 0.01


def test_truncated_ccp_alphas_give_same_pruning(cli):
    tree = load_model(cli.train(*write_train_input(cli.work_directory, 0, "dense", 20_000), "--min-leaf", 3).path).tree
    all_alphas = prune.compute_ccp_alphas(tree)
    largest_alphas = prune.compute_ccp_alphas(tree, prune.DEFAULT_MAX_LEAVES)
    assert np.count_nonzero(largest_alphas >= 0) < np.count_nonzero(all_alphas >= 0) / 4
    retained_masks = [
        ccp_alpha >= prune.choose_default_alpha(tree, ccp_alpha, 6) for ccp_alpha in (all_alphas, largest_alphas)
    ]
    assert retained_masks[0].any() and (retained_masks[0] == retained_masks[1]).all()
    np.testing.assert_array_equal(
        *(np.sort(alphas)[-prune.DEFAULT_MAX_LEAVES :] for alphas in (all_alphas, largest_alphas))
    )
