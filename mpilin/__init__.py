"""Linear models and decision trees on large data, across MPI ranks."""

from importlib import import_module

from mpilin.version import __version__

_LAZY_EXPORTS = ("LinearClassifier", "LinearRegressor", "TreeClassifier", "TreeRegressor", "load")

__all__ = ["LinearClassifier", "LinearRegressor", "TreeClassifier", "TreeRegressor", "__version__", "load"]


def __getattr__(name: str) -> object:
    """Import the estimators on first use, since numba and scikit-learn take a second to load."""
    if name not in _LAZY_EXPORTS:
        raise AttributeError(f"module 'mpilin' has no attribute {name!r}")
    return getattr(import_module("mpilin.estimators"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *_LAZY_EXPORTS})
