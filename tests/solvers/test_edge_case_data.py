"""Valid edge-case data for the solvers and readers."""

import h5py
import numpy as np
import pytest
import scipy.sparse

from tests.support.harness import save_dataset
from tests.support.reference import ReferenceProblem, make_dataset

TIGHT_TOLERANCE = ["--tol", 1e-13]


def assert_same_coefficients(first, second, tolerance=1e-5):
    for name in ("coef", "intercept"):
        assert first.model[name] == pytest.approx(second.model[name], rel=tolerance, abs=tolerance)


def test_fits_are_optimal_and_bitwise_reproducible_at_any_rank_count(cli):
    X, y = make_dataset("logistic", 400, 30)
    path = save_dataset(cli.work_directory / "data.h5", X, y, "csr")
    optimal_objective = cli.train(path, *TIGHT_TOLERANCE).summary["objective"]
    for rank_count in (1, 2, 3, 4, 5):
        for split in ("rows", "columns"):
            first, second = (cli.train(path, "--split", split, ranks=rank_count) for _ in range(2))
            assert -1e-12 <= first.summary["objective"] / optimal_objective - 1 <= 1e-6
            assert first.model["coef"].tobytes() == second.model["coef"].tobytes()


@pytest.mark.parametrize(
    "penalty", [["--solver", "newton"], ["--solver", "lbfgs"], ["--solver", "dual-cd"], ["--l1", 0.3]]
)
def test_long_vectors_on_several_threads_and_ranks(cli, penalty):
    X = scipy.sparse.random_array((4000, 60_000), density=0.003, rng=0, format="csr", dtype=np.float32)
    y = X @ np.random.default_rng(0).normal(size=X.shape[1]) > 0
    path = save_dataset(cli.work_directory / "data.h5", X, y)
    serial_fit = cli.train(path, *penalty, "--threads", 1)
    column_split_cases = [] if "dual-cd" in penalty else [(2, "columns")]
    for rank_count, split in [(1, "rows"), (3, "rows"), *column_split_cases]:
        first, second = (
            cli.train(path, *penalty, "--threads", 3, "--split", split, ranks=rank_count) for _ in range(2)
        )
        assert first.summary["objective"] == pytest.approx(serial_fit.summary["objective"], rel=1e-6)
        assert first.model["coef"].tobytes() == second.model["coef"].tobytes()


@pytest.mark.parametrize("storage", ["dense", "csr", "csc"])
@pytest.mark.parametrize("split", ["rows", "columns"])
@pytest.mark.parametrize("penalty", ["--l1", "--l2"])
def test_more_ranks_than_rows_or_columns(cli, storage, split, penalty):
    path = save_dataset(cli.work_directory / "data.h5", np.array([[1.0, 0], [0, 2], [3, 1]]), [0, 1, 1], storage)
    assert_same_coefficients(
        cli.train(path, penalty, 0.1, *TIGHT_TOLERANCE),
        cli.train(path, penalty, 0.1, *TIGHT_TOLERANCE, "--split", split, ranks=5),
    )


def test_ranks_with_one_class_or_only_empty_rows(cli):
    X, y = make_dataset("logistic")
    X = np.vstack([X[np.argsort(y)], np.zeros((600, 8))])
    y = np.r_[np.sort(y), np.ones(600, int)]
    fit = cli.train(save_dataset(cli.work_directory / "data.h5", X, y, "csr"), "--l2", 1, *TIGHT_TOLERANCE, ranks=5)
    assert ReferenceProblem("logistic", X, y, l2=1).compute_kkt_violation(fit.model) < 1e-4


@pytest.mark.parametrize("dtype", [">f4", ">f8", "<f2", ">i2", "u1", "?"])
def test_numeric_dtypes(cli, dtype):
    X, y = make_dataset("logistic")
    X = np.round(np.abs(X) * 9).astype(dtype)
    fit = cli.train(
        save_dataset(cli.work_directory / "data.h5", X, y.astype(">i4")), "--l2", 1, *TIGHT_TOLERANCE, ranks=2
    )
    assert ReferenceProblem("logistic", X, y, l2=1).compute_kkt_violation(fit.model) < 1e-4


@pytest.mark.parametrize("storage", ["csr", "csc"])
def test_unsorted_duplicate_indices_are_summed(cli, storage):
    rng = np.random.default_rng(0)
    sparse_arrays = np.ones(600), rng.integers(30, size=600), np.arange(31) * 20
    X = getattr(scipy.sparse, f"{storage}_matrix")(sparse_arrays, (30, 30))
    y = np.arange(30) % 2
    fit = cli.train(save_dataset(cli.work_directory / "data.h5", X, y), "--standardize", *TIGHT_TOLERANCE, ranks=3)
    assert ReferenceProblem("logistic", X.toarray(), y, l2=1, standardize=True).compute_kkt_violation(fit.model) < 1e-4


def test_row_pointers_beyond_int32_range(tmp_path):
    """Read only the last rows, as the last rank would; the preceding entries are unallocated on disk."""
    from mpilin.io.formats.detect import open_source
    from mpilin.io.source import ReadOptions
    from mpilin.options.data import DataOptions
    from mpilin.parallel.communicator import Communicator

    skipped_entry_count = 2**32
    row_count = 2**12
    with h5py.File(tmp_path / "data.h5", "w") as file:
        X = file.create_group("X")
        X.attrs.update({"shape": (row_count + 2, 2**20), "encoding-type": "csr_matrix"})
        X["indptr"] = np.r_[np.arange(row_count + 1) * 2**20, skipped_entry_count + 1, skipped_entry_count + 3]
        X.create_dataset("indices", (skipped_entry_count + 3,), "i4", chunks=(1024,))[skipped_entry_count:] = [7, 2, 9]
        X.create_dataset("data", (skipped_entry_count + 3,), "f4", chunks=(1024,))[skipped_entry_count:] = [
            1.5,
            2.5,
            3.5,
        ]
        file["y"] = np.arange(row_count + 2)
    source = open_source(str(tmp_path / "data.h5"), ReadOptions(DataOptions()))
    (shard,) = source.read(Communicator(), source.size - 5, source.size)
    assert shard.y.tolist() == [row_count, row_count + 1]
    assert [array.tolist() for array in shard.X[:3]] == [[0, 1, 3], [7, 2, 9], [1.5, 2.5, 3.5]]


@pytest.mark.parametrize("model", ["logistic", "svm", "least-squares"])
@pytest.mark.parametrize("standardize", [[], ["--standardize"]])
def test_integer_weights_match_repeated_rows(cli, model, standardize):
    X, y = make_dataset(model)
    counts = np.random.default_rng(0).integers(4, size=len(y))
    X[counts == 0] *= 1e6
    weighted_path = save_dataset(cli.work_directory / "weighted.h5", X, np.where(counts, y, 7), weight=counts)
    repeated_path = save_dataset(cli.work_directory / "copied.h5", X.repeat(counts, axis=0), y.repeat(counts))
    first, second = (
        cli.train(path, "--model", model, "--l2", 2, *standardize, *TIGHT_TOLERANCE, ranks=2)
        for path in (weighted_path, repeated_path)
    )
    assert_same_coefficients(first, second)
    assert first.summary["metrics"] == pytest.approx(second.summary["metrics"], rel=1e-5)


@pytest.mark.parametrize("intercept", ["free", "none"])
@pytest.mark.parametrize("storage", ["dense", "csr"])
def test_standardize_does_not_scale_constant_column(cli, storage, intercept):
    X, y = make_dataset("logistic")
    X[:, 3] = 0.1
    weight = np.random.default_rng(0).uniform(0.1, 3, len(y))
    problem = ReferenceProblem("logistic", X, y, l2=1, intercept=intercept, standardize=True, weight=weight)
    fit = cli.train(
        save_dataset(cli.work_directory / "data.h5", X, storage=storage, **problem.get_dataset_vectors()),
        *problem.to_train_arguments(),
        *TIGHT_TOLERANCE,
        ranks=3,
    )
    assert problem.compute_kkt_violation(fit.model) < 1e-4
    assert intercept == "none" or fit.model["coef"][0, 3] == 0


@pytest.mark.parametrize("penalty", ["--l1", "--l2"])
@pytest.mark.parametrize(("storage", "split"), [("dense", "rows"), ("csr", "columns")])
def test_column_with_large_mean_and_small_variance(cli, storage, split, penalty):
    X, y = make_dataset("logistic", density=1)
    shifted_X = X.copy()
    shifted_X[:, 0] = 1e6 + 1e-3 * X[:, 0]
    arguments = [penalty, 1, "--standardize", "--split", split, "--tol", 1e-11]
    baseline_fit = cli.train(save_dataset(cli.work_directory / "plain.h5", X, y), *arguments)
    fit = cli.train(save_dataset(cli.work_directory / "moved.h5", shifted_X, y, storage), *arguments, ranks=3)
    assert fit.model["coef"] * np.r_[1e-3, np.ones(7)] == pytest.approx(baseline_fit.model["coef"], abs=1e-4)
    assert cli.predict(fit.path, cli.work_directory / "moved.h5").summary["metrics"] == pytest.approx(
        baseline_fit.summary["metrics"], rel=1e-4
    )


@pytest.mark.parametrize("solver", ["auto", "trust-region", "lbfgs", "gd", "prox-newton", "dual-cd"])
@pytest.mark.parametrize("model", ["logistic", "svm", "least-squares"])
def test_scales_that_differ_by_1e5_converge_by_default(cli, model, solver):
    X, y = make_dataset(model, 500, 20)
    path = save_dataset(cli.work_directory / "data.h5", X * np.geomspace(1, 1e5, 20), y)
    assert cli.train(path, "--model", model, "--l2", 1, "--solver", solver, ranks=2).summary["status"] == "converged"


@pytest.mark.parametrize(("class_count", "penalty"), [(2, "--l2"), (3, "--l2"), (2, "--l1")])
def test_tight_tolerance_on_float32(cli, class_count, penalty):
    X, y = make_dataset("logistic", 20_000, 60, class_count)
    fit = cli.train(
        save_dataset(cli.work_directory / "data.h5", X.astype(np.float32), y), penalty, 1, "--tol", 1e-11, ranks=2
    )
    problem = ReferenceProblem("logistic", X.astype(np.float32), y, **{penalty[2:]: 1})
    assert fit.summary["gap"] <= 1e-11
    assert problem.compute_model_objective(fit.model) == pytest.approx(fit.summary["objective"], rel=1e-12)


@pytest.mark.parametrize("solver", ["auto", "trust-region", "lbfgs", "gd"])
@pytest.mark.parametrize("is_completely_separable", [True, False])
def test_separable_classes_have_no_optimum(cli, solver, is_completely_separable):
    X, y = make_dataset("logistic")
    X[:, 0] = 2 * y - 1 if is_completely_separable else y * (np.arange(len(y)) < 20)
    fit = cli.train(
        save_dataset(cli.work_directory / "data.h5", X, y), "--l2", 0, "--solver", solver, ranks=2, status=3
    )
    assert "no finite optimum" in fit.err and fit.summary["status"] == "stalled" and fit.model


def test_zero_residual_fit_converges(cli):
    X, _ = make_dataset("least-squares")
    X[:, 7] = X[:, 6]
    fit = cli.train(
        save_dataset(cli.work_directory / "data.h5", X, X[:, :7] @ np.arange(7) + 3),
        "--model",
        "least-squares",
        ranks=2,
    )
    assert np.r_[fit.model["coef"][0, :6], fit.model["coef"][0, 6:].sum()] == pytest.approx(np.arange(7), abs=1e-8)


def test_multiple_files_match_single_file(cli):
    X, y = make_dataset("logistic")
    X[:30, -1] = 0
    partitions = [(X[:30, :-1], y[:30], "csr"), (X[30:100], y[30:100], "dense"), (X[100:], y[100:], "csc")]
    paths = [
        save_dataset(cli.work_directory / f"part{index}.h5", *partition) for index, partition in enumerate(partitions)
    ]
    single_file_fit = cli.train(save_dataset(cli.work_directory / "whole.h5", X, y), *TIGHT_TOLERANCE)
    for rank_count in (1, 2, 5):
        assert_same_coefficients(cli.train(*paths, *TIGHT_TOLERANCE, ranks=rank_count), single_file_fit)


@pytest.mark.parametrize("intercept", ["free", "none"])
def test_poisson_does_not_overflow_from_a_poor_start(cli, intercept):
    X, _ = make_dataset("poisson")
    y = np.random.default_rng(0).poisson(np.exp(14 + X[:, 0]))
    X[:, 1:3] = np.column_stack([np.ones(len(y)), 1000 * X[:, 2]])
    problem = ReferenceProblem(
        "poisson", X, y, l2=1e-3, intercept=intercept, offset=np.full(len(y), 800.0 * (intercept == "free"))
    )
    fit = cli.train(
        save_dataset(cli.work_directory / "data.h5", X, **problem.get_dataset_vectors()),
        *problem.to_train_arguments(),
        ranks=2,
    )
    assert fit.model["coef"][0, 0] == pytest.approx(1, abs=1e-3)


@pytest.mark.parametrize(("model", "class_count"), [("logistic", 2), ("logistic", 3), ("ordinal", 3), ("poisson", 2)])
def test_unpenalised_collinear_columns_are_not_reported_separable(cli, model, class_count):
    for seed in range(4):
        X, y = make_dataset(model, 200, 4, class_count, seed)
        baseline_fit, collinear_fit = (
            cli.train(
                save_dataset(cli.work_directory / "data.h5", design, y), "--model", model, "--l2", 0, ranks=1 + seed
            )
            for design in (X, np.c_[X, X[:, 0] - 2 * X[:, 2] + 0.3])
        )
        assert collinear_fit.summary["objective"] == pytest.approx(baseline_fit.summary["objective"], rel=1e-10)
        assert abs(collinear_fit.model["coef"]).max() < 3 * abs(baseline_fit.model["coef"]).max()
