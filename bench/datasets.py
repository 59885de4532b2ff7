"""Data sets, generated from a seed or converted from public files, and their HDF5 cache."""

import gzip
import os
from functools import partial
from pathlib import Path

import h5py
import numpy as np
import scipy.sparse

PUBLIC_DIRECTORY = Path(os.environ.get("MPILIN_DATA", Path(__file__).parents[2] / "shared" / "data")).absolute()
CACHE_DIRECTORY = Path(os.environ.get("MPILIN_BENCH", Path.home() / ".cache" / "mpilin-bench")).absolute()
FASHION_DIRECTORY = Path("/usr/share/datasets/fashion-mnist")  # Debian's dataset-fashion-mnist


def _draw_zipf(rng, size, level_count):
    """Draw integers below `level_count`, where k has a probability about proportional to 1 / (k + 10)."""
    return (10 * (level_count / 10 + 1) ** rng.random(size, np.float32) - 10).astype(np.int32).clip(0, level_count - 1)


def draw_sparse_coef(rng, feature_count, density):
    return rng.normal(size=feature_count) * (rng.random(feature_count) < density)


def draw_signs(rng, margins, strength, bias=0.0):
    """Draw labels -1 and +1 from a logistic model, with `margins` rescaled to mean `bias` and deviation `strength`."""
    margins = strength * (margins - margins.mean()) / margins.std() + bias
    return np.where(rng.logistic(size=len(margins)) < margins, 1.0, -1.0)


def draw_correlated(rng, row_count, column_count):
    X = rng.standard_normal((row_count, column_count), np.float32)
    X += rng.standard_normal((row_count, 10), np.float32) @ (0.2 * rng.standard_normal((10, column_count), np.float32))
    return X


def _count_tokens(tokens, indptr, column_count):
    X = scipy.sparse.csr_matrix((np.ones(len(tokens), np.float32), tokens, indptr), (len(indptr) - 1, column_count))
    X.sum_duplicates()
    return X


def make_text(rng, row_count=300_000, column_count=100_000):
    """TF-IDF of Zipf-distributed words, half of them from the document's topic. Rows have unit norm."""
    lengths = np.maximum(5, rng.lognormal(4.42, 0.55, row_count).astype(np.int64))
    words = _draw_zipf(rng, lengths.sum(), column_count)
    topics = np.repeat(rng.integers(50, size=row_count, dtype=np.int32), lengths)
    words = np.where(rng.random(len(words), np.float32) < 0.5, words, (words + 200 + 397 * topics) % column_count)
    words = rng.permutation(column_count).astype(np.int32)[words]
    X = _count_tokens(words, np.r_[0, lengths.cumsum()], column_count)
    X.data *= np.log(row_count / (1 + np.bincount(X.indices, minlength=column_count)))[X.indices].astype(np.float32) + 1
    X.data /= np.repeat(np.sqrt(np.add.reduceat(X.data**2, X.indptr[:-1])), np.diff(X.indptr))
    return X, draw_signs(rng, X @ draw_sparse_coef(rng, column_count, 0.1), 4)


def _make_indicators(rng, tokens, column_count):
    X = _count_tokens(tokens.ravel(), np.arange(len(tokens) + 1) * tokens.shape[1], column_count)
    X.data[:] = 1
    return X, draw_signs(rng, X @ draw_sparse_coef(rng, column_count, 0.3), 1.5, -1.5)


def make_clicks(rng, row_count=1_000_000, column_count=2_000_000):
    """24 categorical fields of 4 to a million Zipf-distributed levels, hashed into indicator columns."""
    fields = [
        rng.integers(column_count, size=level_count, dtype=np.int32)[_draw_zipf(rng, row_count, level_count)]
        for level_count in np.geomspace(4, 1e6, 24).astype(int)
    ]
    return _make_indicators(rng, np.stack(fields, 1), column_count)


def make_crosses(rng, row_count=1_000_000, column_count=2**20):
    """24 hashed tokens per row from one Zipf law. Unlike in `make_clicks`, no set of columns sums to 1 in every row."""
    hashes = rng.integers(column_count, size=4 * column_count, dtype=np.int32)
    return _make_indicators(rng, hashes[_draw_zipf(rng, (row_count, 24), 4 * column_count)], column_count)


def make_dense_logistic(rng, row_count):
    X = draw_correlated(rng, row_count, 300)
    return X, draw_signs(rng, X @ rng.standard_normal(300, np.float32), 4)


def make_independent_logistic(rng):
    X = rng.standard_normal((1_000_000, 100), np.float32)
    return X, X @ rng.normal(size=100) / 5 > rng.logistic(size=len(X))


def make_embeddings(rng, class_count=300, shape=(60_000, 384)):
    """Gaussian rows around class centres, on axes whose variances decay as 1 / k."""
    row_count, column_count = shape
    y = rng.integers(class_count, size=row_count)
    X = 0.35 * rng.standard_normal((class_count, column_count), np.float32)[y] + rng.standard_normal(shape, np.float32)
    axes = np.linalg.qr(rng.normal(size=(column_count, column_count)))[0] * 3 / np.sqrt(np.arange(1, column_count + 1))
    return X @ axes.T.astype(np.float32) + rng.standard_normal(column_count, np.float32) / 2, y


def make_regression(rng, row_count, column_count, support_size):
    X = draw_correlated(rng, row_count, column_count)
    signal = X[:, rng.choice(column_count, support_size, replace=False)] @ rng.normal(size=support_size)
    return X, signal + rng.normal(size=row_count) * signal.std() / 2


def make_ordinal(rng, row_count=200_000):
    X = draw_correlated(rng, row_count, 40)
    latent = X @ rng.normal(size=40).astype(np.float32) / 4 + rng.logistic(size=row_count)
    return X, np.digitize(latent, [-2, -0.5, 0.5, 2])


def make_events(rng, row_count=2_000_000):
    """28 features, some skewed, and two classes that depend on them non-linearly."""
    loadings = 0.2 * rng.standard_normal((10, 28), np.float32)  # drawn first, to be independent of `row_count`
    rng = np.random.default_rng([rng.integers(2**32), row_count])
    X = rng.standard_normal((row_count, 28), np.float32) + rng.standard_normal((row_count, 10), np.float32) @ loadings
    signal = X[:, 0] * X[:, 1] + np.abs(X[:, 2] + X[:, 3]) + np.sin(2 * X[:, 4]) + X[:, 5:12].sum(axis=1) / 4
    X[:, ::3] = np.exp(X[:, ::3])
    return X, draw_signs(rng, signal, 2.5)


def read_public_matrix(name, label="y"):
    with np.load(PUBLIC_DIRECTORY / "sparse" / f"{name}.npz") as file:
        return _read_csr(file, file["shape"]), file[label]


def read_imdb_stars():
    X, stars = read_public_matrix("imdb_train", "rating")
    return X, stars - stars.mean()


def read_fashion(split="train"):
    def read_array(name, header_bytes):
        content = gzip.decompress((FASHION_DIRECTORY / f"{split}-{name}-ubyte.gz").read_bytes())
        return np.frombuffer(content, np.uint8, offset=header_bytes)

    return read_array("images-idx3", 16).reshape(-1, 784) / np.float32(255), read_array("labels-idx1", 8)


def read_shirts():
    X, y = read_fashion()
    return X, np.where(y == 6, 1.0, -1.0)


GENERATORS = {  # each maps a random generator to (X, y)
    "text": make_text,
    "documents": partial(make_text, row_count=150_000),
    "large_text": partial(make_text, row_count=1_500_000, column_count=200_000),
    "clicks": make_clicks,
    "large_clicks": partial(make_clicks, row_count=5_000_000),
    "crosses": make_crosses,
    "million": make_independent_logistic,
    "large_dense": partial(make_dense_logistic, row_count=3_000_000),
    "embeddings": make_embeddings,
    "fat": lambda rng: make_regression(rng, 1_000, 50_000, 50),
    "tall": lambda rng: make_regression(rng, 200_000, 500, 100),
    "large_tall": lambda rng: make_regression(rng, 700_000, 1_000, 300),
    "ordinal": make_ordinal,
    "large_ordinal": partial(make_ordinal, row_count=12_000_000),
    "events": make_events,
    "imdb": lambda rng: read_public_matrix("imdb_train"),
    "imdb_stars": lambda rng: read_imdb_stars(),
    "news": lambda rng: read_public_matrix("news20_train"),
    "fashion": lambda rng: read_fashion(),
    "shirts": lambda rng: read_shirts(),
}


def save_dataset(path, X, y=None, **extra_arrays):
    """Write dense or CSR `X` and the other arrays as HDF5, and return `path`."""
    with h5py.File(path, "w") as file:
        if scipy.sparse.issparse(X):
            file.create_group("X").update(data=X.data, indices=X.indices, indptr=X.indptr)
            file["X"].attrs.update({"shape": X.shape, "encoding-type": "csr_matrix"})
        else:
            file["X"] = X
        file.update(extra_arrays if y is None else {"y": y, **extra_arrays})
    return path


def _read_csr(group, shape):
    return scipy.sparse.csr_matrix((group["data"][:], group["indices"][:], group["indptr"][:]), tuple(shape))


def load_dataset(path):
    with h5py.File(path) as file:
        X = file["X"]
        return _read_csr(X, X.attrs["shape"]) if isinstance(X, h5py.Group) else X[:], file["y"][:]


def cache_dataset(name, seed=0):
    """Return the HDF5 path of the data set `name`, which is generated on first use."""
    path = CACHE_DIRECTORY / f"{name}-{seed}.h5"
    if not path.exists():
        CACHE_DIRECTORY.mkdir(parents=True, exist_ok=True)
        save_dataset(path.with_suffix(".partial"), *GENERATORS[name](np.random.default_rng(seed))).rename(path)
    return path


def read_path_steps(model_path):
    """Return the l1 penalties, sparse coefficients (steps x features) and intercepts of a stored path."""
    with h5py.File(model_path) as file:
        coef = _read_csr(file["path/coef"], file["path/coef"].attrs["shape"])
        return file["path/l1"][:], coef, file["path/intercept"][:, 0]


def to_dense(array):
    return array.toarray() if scipy.sparse.issparse(array) else array
