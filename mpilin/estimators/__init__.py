"""The Python interface: scikit-learn estimators that share their implementation with the commands."""

from importlib.util import find_spec
from os import PathLike, fspath

if find_spec("sklearn") is None:
    raise ImportError("mpilin's estimators need scikit-learn: pip install 'mpilin[sklearn]'")

from mpilin.estimators.base import Estimator
from mpilin.estimators.linear import LinearClassifier, LinearRegressor
from mpilin.estimators.trees import TreeClassifier, TreeRegressor
from mpilin.model import file
from mpilin.options.rules import is_classifier
from mpilin.registry import TREES

__all__ = ["LinearClassifier", "LinearRegressor", "TreeClassifier", "TreeRegressor", "load"]


def load(path: str | PathLike[str]) -> Estimator:
    """Load a fitted estimator from a model file or a checkpoint. Not collective.

    Parameters
    ----------
    path : str or path-like
        A file written by `mpilin train` or by an estimator's `save` method.

    Returns
    -------
    LinearClassifier, LinearRegressor, TreeClassifier or TreeRegressor
        The estimator of the stored model, with its training parameters except per-feature arrays.
    """
    model = file.load_model(fspath(path))
    estimator_classes = (TreeRegressor, TreeClassifier) if model.name in TREES else (LinearRegressor, LinearClassifier)
    return estimator_classes[is_classifier(model.name)].from_model(model)
