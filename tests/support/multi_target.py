"""A fixed multi-target model, its test data and its reference scores."""

import numpy as np
from sklearn import metrics

from mpilin.data.shard import Features, TargetMetadata
from mpilin.model.targets import MultiTargetModel

TARGET_NAMES = ["a", "=b", "温度", "d", "e", "f", "g"]
RNG = np.random.default_rng(0)
X = RNG.normal(size=(90, 4))
COEF = RNG.normal(size=(7, 4))
INTERCEPT = RNG.normal(size=7)
MARGINS = X @ COEF.T + INTERCEPT
NOISE = RNG.logistic(size=(90, 7))
WEIGHT = RNG.uniform(0.5, 2, 90)
MISSING_MASK = RNG.random((90, 7)) < 0.2


def make_targets_model(name, string_labels=None, **overrides):
    features = Features(4, targets=TargetMetadata(7, TARGET_NAMES, string_labels or {}))
    classes = None if name == "least-squares" else np.tile([0.0, 1.0], (7, 1))
    defaults = {"coef": COEF, "intercept": INTERCEPT, "l1": np.zeros(7), "l2": np.ones(7), "target_classes": classes}
    return MultiTargetModel(name=name, features=features, names=TARGET_NAMES, **defaults | overrides)


def compute_reference_scores(y):
    by_target = [
        (y[is_observed, target_index], MARGINS[is_observed, target_index], WEIGHT[is_observed])
        for target_index, is_observed in enumerate(~np.isnan(y.T))
    ]
    covariances = [np.cov(y_true, y_pred, aweights=weight) for y_true, y_pred, weight in by_target]
    return {
        "r2": [metrics.r2_score(y_true, y_pred, sample_weight=weight) for y_true, y_pred, weight in by_target],
        "correlation": [covariance[0, 1] / np.sqrt(covariance[0, 0] * covariance[1, 1]) for covariance in covariances],
    }
