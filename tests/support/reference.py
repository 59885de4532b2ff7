"""A numpy reference for the objective of docs/models.md, and small problems. Nothing here imports mpilin."""

from dataclasses import dataclass

import numpy as np
from scipy.special import expit, huber, logsumexp, softmax, xlogy


def make_dataset(model, row_count=120, feature_count=8, class_count=2, seed=0, density=0.6):
    """Return an uncentred X with some zeros, and noisy labels that depend on it."""
    rng = np.random.default_rng(seed)
    X = (rng.normal(size=(row_count, feature_count)) + 0.5) * (rng.random((row_count, feature_count)) < density)
    z = X @ rng.normal(size=(feature_count, class_count)) / np.sqrt(feature_count * density)
    if model == "poisson":
        return X, rng.poisson(np.exp(z[:, 0] / 2))
    if model == "gamma":
        return X, np.exp(z[:, 0] / 2) * rng.gamma(3, 1 / 3, row_count)
    if model in ("least-squares", "huber"):
        return X, z[:, 0] + 1 + rng.normal(size=row_count)
    noisy_margins = z + rng.gumbel(size=z.shape)
    if model == "ordinal":
        return X, np.argsort(np.argsort(noisy_margins[:, 0])) * class_count // row_count
    return X, np.where(np.arange(row_count) < class_count, np.arange(row_count), noisy_margins.argmax(axis=1))


def _compute_loss(model, y, z, cutpoints, delta):
    """Return the row losses, their derivatives in `z`, and the derivatives in the cutpoints."""
    if model == "ordinal":
        padded_cutpoints = np.r_[-np.inf, cutpoints, np.inf]
        upper = expit(padded_cutpoints[y + 1] - z[:, 0])
        lower = expit(padded_cutpoints[y] - z[:, 0])
        cutpoint_gradients = np.zeros((len(y), len(padded_cutpoints)))
        cutpoint_gradients[np.arange(len(y)), y + 1] = -upper * (1 - upper) / (upper - lower)
        cutpoint_gradients[np.arange(len(y)), y] = lower * (1 - lower) / (upper - lower)
        return -np.log(upper - lower), -cutpoint_gradients.sum(axis=1, keepdims=True), cutpoint_gradients[:, 1:-1]
    empty_gradients = np.zeros((len(y), 0))
    if model == "logistic" and z.shape[1] > 1:
        return (
            logsumexp(z, axis=1) - z[np.arange(len(y)), y],
            softmax(z, axis=1) - np.eye(z.shape[1])[y],
            empty_gradients,
        )
    if model in ("logistic", "svm", "hinge-svm"):
        y = 2 * (y[:, None] == (np.arange(z.shape[1]) if z.shape[1] > 1 else 1)) - 1
    else:
        y = y[:, None]
    hinge_slack = np.maximum(1 - y * z, 0)
    value, loss_derivative = {
        "logistic": lambda: (np.logaddexp(0, -y * z), -y * expit(-y * z)),
        "svm": lambda: (hinge_slack**2, -2 * y * hinge_slack),
        "hinge-svm": lambda: (hinge_slack, -y * (hinge_slack > 0)),
        "least-squares": lambda: ((y - z) ** 2 / 2, z - y),
        "huber": lambda: (huber(delta, z - y), np.clip(z - y, -delta, delta)),
        "gamma": lambda: (y * np.exp(-z) + z - np.log(y) - 1, 1 - y * np.exp(-z)),
        "poisson": lambda: (np.exp(z) - y * z + xlogy(y, y) - y, np.exp(z) - y),
    }[model]()
    return value.sum(axis=1), loss_derivative, empty_gradients


@dataclass(repr=False)
class ReferenceProblem:
    model: str
    X: np.ndarray
    y: np.ndarray
    l1: float = 0.0
    l2: float = 0.0
    intercept: str = "free"
    standardize: bool = False
    weight: np.ndarray | None = None
    offset: np.ndarray | None = None
    factor: np.ndarray | None = None
    delta: float = 1.0

    def to_train_arguments(self):
        """Return the `train` arguments for a file saved with `get_dataset_vectors()`."""
        arguments = ["--model", self.model, "--l1", self.l1, "--l2", self.l2]
        arguments += ["--standardize"] if self.standardize else []
        arguments += ["--intercept", self.intercept] if self.intercept != "free" else []
        arguments += ["--offset", "offset"] if self.offset is not None else []
        arguments += ["--delta", self.delta] if self.delta != 1 else []
        return arguments if self.factor is None else [*arguments, "--penalty-factor", "factor"]

    def get_dataset_vectors(self):
        return {"y": self.y, "weight": self.weight, "offset": self.offset, "factor": self.factor}

    def _compute_objective_and_violation(self, model_datasets):
        X = self.X.astype(float)
        weight = np.ones(len(self.y)) if self.weight is None else self.weight
        scale = np.ones(X.shape[1])
        if self.standardize:
            scale = np.sqrt(np.average((X - np.average(X, 0, weight)) ** 2, 0, weight))
            scale[np.ptp(X[weight > 0], axis=0) == 0] = 1
        factor = np.append(np.ones(X.shape[1]) if self.factor is None else self.factor, self.intercept == "penalized")
        l1_strengths = self.l1 * factor * np.append(scale, 1)
        l2_strengths = self.l2 * factor * np.append(scale, 1) ** 2
        w = np.column_stack([model_datasets["coef"], model_datasets["intercept"]])
        z = (
            X @ model_datasets["coef"].T
            + model_datasets["intercept"]
            + (0 if self.offset is None else self.offset[:, None])
        )
        y = np.unique(self.y, return_inverse=True)[1] if "classes" in model_datasets else self.y
        losses, loss_derivatives, cutpoint_gradients = _compute_loss(
            self.model, y, z, model_datasets.get("cutpoints"), self.delta
        )
        loss_derivatives = weight[:, None] * loss_derivatives
        has_intercept = self.intercept != "none" and self.model != "ordinal"
        gradient = (
            np.column_stack([(X.T @ loss_derivatives).T, loss_derivatives.sum(axis=0) * has_intercept])
            + l2_strengths * w
        )
        kkt_residual = np.where(
            w == 0, np.maximum(abs(gradient) - l1_strengths, 0), gradient + l1_strengths * np.sign(w)
        )
        violation = max(abs(kkt_residual).max(), abs(weight @ cutpoint_gradients).max(initial=0))
        return weight @ losses + (l1_strengths * abs(w) + l2_strengths * w**2 / 2).sum(), violation

    def compute_model_objective(self, model_datasets):
        """Return the objective of a model, given as the datasets of its file."""
        return self._compute_objective_and_violation(model_datasets)[0]

    def compute_kkt_violation(self, model_datasets):
        """Return the largest violation of the optimality conditions."""
        return self._compute_objective_and_violation(model_datasets)[1]
