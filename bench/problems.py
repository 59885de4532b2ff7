"""The benchmark problems and their objectives, which are computed independently of mpilin and of every peer."""

from dataclasses import dataclass

import numpy as np
from scipy.special import expit, logsumexp

from bench.timing import ACCURACY

PATH_STEPS = 100
LARS_STEPS = 400
TREE_DEPTH = 12
MIN_LEAF = 20
TREE_ARGUMENTS = ("--model", "tree", "--max-depth", TREE_DEPTH, "--min-leaf", MIN_LEAF)


@dataclass(frozen=True)
class BenchmarkProblem:
    dataset: str
    model: str  # a value of --model, or "lars"
    peers: tuple[str, ...] = ()  # the probably fastest first, since its time limits that of the others
    l1: float = 0.0
    l2: float = 0.0
    path_ratio: float | None = None

    @property
    def tolerance_arguments(self):
        """The arguments that certify `ACCURACY`. Trees and LARS have no tolerance."""
        return [] if self.model in ("tree", "lars") else ["--tol", ACCURACY]

    def build_arguments(self):
        """Return the arguments of `mpilin train`."""
        if self.model == "tree":
            return TREE_ARGUMENTS
        if self.model == "lars":
            return ["--model", "least-squares", "--intercept", "none", "--solver", "lars", "--max-iter", LARS_STEPS]
        arguments = ["--model", self.model, *["--intercept", "none"] * (self.model != "ordinal")]
        if self.path_ratio:
            return [*arguments, "--path", PATH_STEPS, "--path-ratio", self.path_ratio]
        return [*arguments, "--l1", self.l1, "--l2", self.l2]

    def compute_penalties(self, X, y):
        return np.abs(X.T @ y).max() * np.geomspace(1, self.path_ratio, PATH_STEPS)

    def compute_objectives(self, X, y, w):
        """Return F of a fit, or of each path step. `w` is features x (outputs or steps), then any ordinal cutpoints."""
        w = np.asarray(w, np.float64).reshape(len(w), -1)
        w, cutpoints = w[: X.shape[1]], w[X.shape[1] :, 0]
        z = np.vstack([X[start : start + 20_000].astype(np.float64) @ w for start in range(0, len(y), 20_000)])
        if self.path_ratio:
            return ((y[:, None] - z) ** 2).sum(axis=0) / 2 + self.compute_penalties(X, y) * np.abs(w).sum(axis=0)
        if self.model == "ordinal":
            edges = np.r_[-np.inf, cutpoints, np.inf]
            loss = -np.log(expit(edges[y + 1] - z[:, 0]) - expit(edges[y] - z[:, 0]))
        elif z.shape[1] > 1:
            loss = logsumexp(z, axis=1) - z[np.arange(len(y)), np.unique(y, return_inverse=True)[1]]
        elif self.model == "logistic":
            loss = np.logaddexp(0, -y * z[:, 0])
        else:
            loss = np.maximum(0, 1 - y * z[:, 0]) ** (2 if self.model == "svm" else 1)
        return np.array([loss.sum() + self.l1 * np.abs(w).sum() + self.l2 / 2 * (w**2).sum()])


_SPARSE_L2_PEERS = ("liblinear-dual", "snapml-dual", "cyanure", "liblinear-newton")
_L1_PEERS = ("snapml-primal", "liblinear-l1")
_DUAL_PEERS = ("snapml-dual", "liblinear-dual")
_PATH_PEERS = ("adelie-float32", "adelie", "sklearn-path")
_TREE_PEERS = ("snapml-tree", "xgboost", "sklearn-tree")

PROBLEMS = {
    "l2-imdb": BenchmarkProblem("imdb", "logistic", _SPARSE_L2_PEERS, l2=1 / 16),
    "l2-text": BenchmarkProblem("text", "logistic", _SPARSE_L2_PEERS, l2=1 / 16),
    "l2-clicks": BenchmarkProblem("clicks", "logistic", (*_DUAL_PEERS, "liblinear-newton"), l2=10),
    "l2-shirts": BenchmarkProblem("shirts", "logistic", ("cyanure", "onedal", "liblinear-newton"), l2=1),
    "l1-imdb": BenchmarkProblem("imdb", "logistic", ("liblinear-l1", "snapml-primal", "skglm"), l1=1 / 4),
    "l1-text": BenchmarkProblem("text", "logistic", _L1_PEERS, l1=1),
    "l1-clicks": BenchmarkProblem("clicks", "logistic", _L1_PEERS, l1=4),
    "l1-crosses": BenchmarkProblem("crosses", "logistic", _L1_PEERS, l1=4),
    "l1-shirts": BenchmarkProblem("shirts", "logistic", ("liblinear-l1", "cyanure"), l1=4),
    "svm-text": BenchmarkProblem("text", "svm", _DUAL_PEERS, l2=1),
    "hinge-text": BenchmarkProblem("text", "hinge-svm", _DUAL_PEERS, l2=1),
    "softmax-fashion": BenchmarkProblem("fashion", "logistic", ("cyanure", "onedal"), l2=10),
    "softmax-news": BenchmarkProblem("news", "logistic", ("cyanure",), l2=1 / 16),
    "ordinal": BenchmarkProblem("ordinal", "ordinal", ("scipy-lbfgs",)),
    "path-fat": BenchmarkProblem("fat", "least-squares", _PATH_PEERS, path_ratio=0.01),
    "path-imdb": BenchmarkProblem("imdb_stars", "least-squares", _PATH_PEERS, path_ratio=0.01),
    "path-tall": BenchmarkProblem("tall", "least-squares", ("sklearn-path-float32", "sklearn-path"), path_ratio=0.001),
    "lars-tall": BenchmarkProblem("tall", "lars", ("sklearn-lars",)),
    "lars-fat": BenchmarkProblem("fat", "lars", ("sklearn-lars",)),
    "tree-events": BenchmarkProblem("events", "tree", ("lightgbm", *_TREE_PEERS)),
    "tree-fashion": BenchmarkProblem("fashion", "tree", _TREE_PEERS),  # LightGBM would grow one tree per class
}
