"""scikit-learn's `clone` keeps metadata requests, and shares the communicator."""

import threading

import numpy as np
import sklearn
from sklearn.base import clone
from sklearn.pipeline import make_pipeline

from mpilin import LinearRegressor
from tests.support.reference import make_dataset


def test_cloned_pipeline_routes_sample_weight():
    X, y = make_dataset("least-squares", 100)
    weight = np.arange(100.0)
    with sklearn.config_context(enable_metadata_routing=True):
        pipeline = clone(make_pipeline(LinearRegressor().set_fit_request(sample_weight=True)))
        pipeline.fit(X, y, sample_weight=weight)
    design = np.sqrt(weight)[:, None] * np.column_stack([X, np.ones(100)])
    expected = np.linalg.lstsq(design, np.sqrt(weight) * y)[0][:-1]
    np.testing.assert_allclose(pipeline[-1].coef_, expected, atol=1e-6)


def test_clone_shares_uncopyable_communicator():
    estimator = LinearRegressor(comm=threading.Lock(), l2=3)
    cloned_estimator = clone(estimator)
    assert cloned_estimator.comm is estimator.comm is not None and cloned_estimator.l2 == 3
