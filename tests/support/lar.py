"""Helpers that fit and check the paths of the LAR solvers."""

import numpy as np
import pandas as pd
import scipy.linalg
import scipy.sparse
from sklearn.linear_model import lars_path

from tests.support.harness import require_public_file, save_dataset

SHAPES = {"tall": (150, 12), "fat": (20, 70), "square": (36, 34)}


def train_lar(cli, X, y, *options, solver="lars", storage="dense", ranks=1, status=0, **vectors):
    path = save_dataset(cli.work_directory / "data.h5", X, y, storage, **vectors)
    return cli.train(path, "--model", "least-squares", "--solver", solver, *options, ranks=ranks, status=status)


def extract_path(fit):
    """Return the path's l1 penalties and its coefficients, one row per penalty."""
    model = fit.model
    csr_arrays = tuple(model[f"path/coef/{name}"] for name in ("data", "indices", "indptr"))
    shape = len(model["path/l1"]), model["coef"].shape[1]
    return model["path/l1"], scipy.sparse.csr_matrix(csr_arrays, shape).toarray()


def compute_correlations(fit, X, y):
    return (y - extract_path(fit)[1] @ X.T - fit.model["path/intercept"]) @ X


def assert_matches_scikit_learn(fit, X, y, max_steps=500):
    alphas, _, coefs = lars_path(X - X.mean(0), y - y.mean(), method="lasso", max_iter=max_steps)
    l1, coef = extract_path(fit)
    np.testing.assert_allclose(l1, alphas * len(y), rtol=1e-7, atol=1e-9)
    np.testing.assert_allclose(coef, coefs.T, rtol=1e-7, atol=1e-7)
    np.testing.assert_allclose(fit.model["path/intercept"][:, 0], y.mean() - X.mean(0) @ coefs, rtol=1e-7, atol=1e-6)


def load_diabetes():
    table = pd.read_csv(require_public_file("tables/diabetes_std.csv"))
    return table.drop(columns="y").to_numpy(), table["y"].to_numpy(float)
