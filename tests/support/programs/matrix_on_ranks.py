"""Run under mpirun by test_matrix.py: every matrix operation, in every storage and layout, against numpy."""

import os
import sys
from functools import partial
from itertools import product

import numpy as np
import scipy.sparse

from mpilin.jit.two_bits import CODES_PER_WORD
from mpilin.linalg import arrange
from mpilin.linalg.column_statistics import compute_statistics
from mpilin.linalg.matrix import Layout
from mpilin.linalg.reshape import to_dense_array
from mpilin.linalg.storage import genotypes
from mpilin.linalg.storage.blocks import INDEX_DTYPE, make_dense, make_sparse
from mpilin.linalg.storage.scratch import ScratchFile
from mpilin.linalg.storage.streamed import StreamContext, StreamedBlock
from mpilin.linalg.streamed_matrix import StreamedMatrix
from mpilin.parallel.communicator import Communicator

comm = Communicator.create_world()
assert_close = partial(np.testing.assert_allclose, rtol=1e-11, atol=1e-11)
ROW_COUNT = 23
FEATURE_COUNT = 14
arrange.CACHE_RESIDENT_FEATURES = 1  # so that even this small matrix is compacted and partitioned


def as_dense(X):
    return make_dense(X)


def as_sparse(X):
    X = scipy.sparse.csr_array(X)
    return make_sparse(X.indptr.astype(np.int64), X.indices.astype(INDEX_DTYPE), X.data, X.shape[1])


def as_ones(X):
    return make_sparse(*as_sparse(X)[:2], None, X.shape[1])


def make_streamed(as_block, X):
    """Return a streamed block with a few rows per chunk."""
    return StreamedBlock.write_to_scratch(
        StreamContext(sys.argv[1], 300, sorted(os.sched_getaffinity(0))), ScratchFile(sys.argv[1]), as_block(X)
    )


def as_genotypes(X):
    codes = np.zeros((X.shape[1], genotypes.count_words(len(X)), CODES_PER_WORD), np.uint64)
    codes[:, 0, : len(X)] = X.T
    words = (codes << np.arange(0, 2 * CODES_PER_WORD, 2, np.uint64)).sum(axis=2)
    dosages = np.tile([0.0, 1, 2, 0], (len(words), 1))
    return genotypes.make_sample_major(words, np.arange(len(words)), dosages, np.zeros((0, len(X))))


def build_matrix(X, as_block, layout, shard_rows):
    if as_block is not as_genotypes:
        return arrange.build_matrix(comm, [as_block(X[shard_rows])], layout, False, None, seed=0)
    local_columns = np.array_split(np.arange(FEATURE_COUNT), comm.size)[comm.rank]
    return arrange.build_matrix(comm, [as_block(X[:, local_columns])], layout, False, local_columns[0], seed=0)


def list_layouts(storage):
    if storage == "genotypes":
        return [Layout("columns", is_column_major=True)]
    return [Layout("rows"), Layout("rows", splits_vectors=True)] if storage.startswith("streamed") else LAYOUTS


def draw_values(rng):
    return rng.normal(size=(ROW_COUNT, FEATURE_COUNT)) * (rng.random((ROW_COUNT, FEATURE_COUNT)) < 0.4)


# For each storage: the function that draws values, and the one that converts a rank's rows to a block.
STORAGES = {
    "dense": (draw_values, as_dense),
    "dense float32": (lambda rng: draw_values(rng).astype(np.float32), as_dense),
    "sparse": (draw_values, as_sparse),
    "sparse float32": (lambda rng: draw_values(rng).astype(np.float32), as_sparse),
    "streamed dense": (draw_values, partial(make_streamed, as_dense)),
    "streamed sparse": (draw_values, partial(make_streamed, as_sparse)),
    "genotypes": (lambda rng: rng.integers(3, size=(ROW_COUNT, FEATURE_COUNT)), as_genotypes),
    "ones": (lambda rng: (draw_values(rng) != 0) * 1.0, as_ones),
}
LAYOUTS = [
    *(Layout(split, *flags) for split in ("rows", "columns") for flags in product([False, True], repeat=3)),
    Layout("rows", is_shuffled=True),
]


def check_products(matrix, X, rows, rng):
    feature_ids = matrix.feature_ids
    for shape in ((), (3,)):
        w = rng.normal(size=(FEATURE_COUNT, *shape))
        u = rng.normal(size=(ROW_COUNT, *shape))
        assert_close(matrix.matvec(w[feature_ids]), (X @ w)[rows])
        assert_close(matrix.transpose_matvec(u[rows]), (X.T @ u)[feature_ids])
        assert_close(matrix.matvec(w[feature_ids], use_float32=True), (X @ w)[rows], atol=1e-5)
        assert_close(matrix.transpose_matvec(u[rows], use_float32=True), (X.T @ u)[feature_ids], atol=1e-5)
        assert_close(matrix.gather_global_vector(w[feature_ids])[X.any(axis=0)], w[X.any(axis=0)])
    w = rng.normal(size=FEATURE_COUNT)
    u = rng.normal(size=ROW_COUNT)
    scales = rng.random(ROW_COUNT)
    assert_close(
        matrix.compute_moments(u[rows], scales[rows]), np.array([u @ X, scales @ X, scales @ X**2])[:, feature_ids]
    )
    margins = X @ w + 0.5
    for actual, expected in zip(
        matrix.gram_matvec(scales[rows], w[feature_ids], 0.5),
        (margins[rows], (scales * margins @ X)[feature_ids]),
        strict=True,
    ):
        assert_close(actual, expected)
    for actual, expected in zip(
        matrix.compute_both_products(w[feature_ids], u[rows]), ((X @ w)[rows], (u @ X)[feature_ids]), strict=True
    ):
        assert_close(actual, expected)


def check_submatrices_and_statistics(matrix, X, rows, rng):
    feature_ids = matrix.feature_ids
    weight = rng.random(ROW_COUNT)
    coefficients = rng.normal(size=(FEATURE_COUNT, 3))
    column_indices = np.flatnonzero(feature_ids % 3 == 1)
    row_indices = np.flatnonzero(rows % 2)
    expected_submatrix = X[1::2][:, matrix.vector_comm.allgatherv(feature_ids[column_indices])]
    submatrix = matrix.extract_submatrix(column_indices, row_indices)
    centre = np.average(expected_submatrix, 0, weight[1::2])
    assert_close(submatrix.compute_means(weight[rows]), centre)
    assert_close(
        submatrix.compute_gram(weight[rows], centre),
        (expected_submatrix - centre).T * weight[1::2] @ (expected_submatrix - centre),
    )
    assert_close(
        matrix.select_rows(row_indices).matmat(coefficients[feature_ids]), (X @ coefficients)[rows[row_indices]]
    )
    statistics = compute_statistics(matrix, weight[rows])
    mean = np.average(X, 0, weight)
    expected = [mean, np.average((X - mean) ** 2, 0, weight), X.min(axis=0), X.max(axis=0), (X != 0).sum(axis=0)]
    expected += [weight @ is_equal for is_equal in (X != 0, X.min(axis=0) == X, X.max(axis=0) == X)]
    assert_close(np.array(statistics[: len(expected)])[:, matrix.local_entries], np.array(expected)[:, feature_ids])
    local_rows = to_dense_array(matrix.get_row_major_block(), np.arange(matrix.local_row_count))
    assert_close(local_rows[:, matrix.local_entries], X[rows][:, feature_ids])
    if not isinstance(matrix, StreamedMatrix):
        assert_close(
            to_dense_array(matrix.get_column_major_block(), np.arange(matrix.local_column_count)), local_rows.T
        )


CASES = [(storage, layout) for storage in STORAGES for layout in list_layouts(storage)]
for (name, layout), is_local in product(CASES, [False, True]):
    (draw, as_block) = STORAGES[name]
    rng = np.random.default_rng(0)
    X = draw(rng)
    X[4] = 0
    X[:, 5] = 0
    if is_local:  # so that ranks hold only the columns that they use
        X[:9, 8:] = 0
        X[9:, :4] = 0
    # With three ranks, one has no rows.
    shard_rows = np.split(np.arange(ROW_COUNT), [9, 9, 20, 21][: comm.size - 1])[comm.rank]
    try:
        matrix = build_matrix(X, as_block, layout, shard_rows)
        assert (matrix.row_count, matrix.feature_count) == (ROW_COUNT, FEATURE_COUNT)
        for check in (check_products, check_submatrices_and_statistics):
            check(matrix, X.astype(float), matrix.from_shard(shard_rows), rng)
    except Exception as error:
        error.add_note(f"{name}, {layout}")
        raise
print("agreed")
