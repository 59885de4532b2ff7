"""Metrics computed by multiple threads of one rank."""

import numpy as np
import pytest
from scipy.special import expit
from sklearn.metrics import log_loss, roc_auc_score

from tests.support.harness import save_dataset


@pytest.mark.parametrize("is_weighted", [False, True])
def test_multithreaded_metrics_match_scikit_learn(cli, is_weighted):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(150_000, 2)).round(2)  # so that scores tie
    y = np.sort(X[:, 0] + rng.normal(size=len(X)) > 0)
    weight = rng.random(len(X)) if is_weighted else np.ones(len(X))
    X[:, 1] += y
    fit = cli.train(save_dataset(cli.work_directory / "data.h5", X, y, weight=weight), "--threads", 5)
    margins = X @ fit.model["coef"][0] + fit.model["intercept"]
    actual = fit.summary["metrics"]
    assert actual["auc"] == pytest.approx(roc_auc_score(y, margins, sample_weight=weight), abs=1e-7)
    assert actual["log_loss"] == pytest.approx(log_loss(y, expit(margins), sample_weight=weight))
    assert actual["accuracy"] == pytest.approx(np.average((margins > 0) == y, weights=weight))
