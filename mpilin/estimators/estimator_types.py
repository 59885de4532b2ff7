"""Classifier and regressor base classes, shared by linear models and trees."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Self

import numpy as np
from sklearn.base import ClassifierMixin, RegressorMixin
from sklearn.utils.metaestimators import available_if

from mpilin import registry
from mpilin.data.labels import MAX_CLASSES, encode_labels
from mpilin.data.shard import Shard
from mpilin.errors import InputError
from mpilin.estimators import inputs
from mpilin.estimators.base import Estimator
from mpilin.model.model import Model
from mpilin.options.training import Options
from mpilin.parallel.communicator import Communicator


def _format_label(label: Any) -> str:
    return str(int(label) if isinstance(label, bool | np.bool_) else label)


def _supports_probabilities(estimator: Any) -> bool:
    model = getattr(estimator, "model", None)
    return model not in registry.LOSSES or registry.get_family(model).compute_probabilities is not None


class Classifier(ClassifierMixin, Estimator):
    """Base class of the classifiers.

    `classes_` is sorted, as scikit-learn's scorers assume; `model_.classes` may be in a different order.
    """

    classes_: np.ndarray

    def _collect_user_options(self) -> dict[str, Any]:
        user_options = super()._collect_user_options()
        if isinstance(class_weights := user_options.get("class_weight"), Mapping):
            user_options["class_weight"] = [
                f"{_format_label(label)}={weight}" for label, weight in class_weights.items()
            ]
        if user_options.get("classes") is not None and not isinstance(user_options["classes"], str):
            user_options["classes"] = list(map(_format_label, user_options["classes"]))
        return user_options

    def _adjust_options(self, comm: Communicator, options: Options, shard: Shard, y: Any) -> Options:
        assert shard.y is not None
        weighted_indices = np.flatnonzero(shard.get_weights())
        first_indices = weighted_indices[np.unique(shard.y[weighted_indices], return_index=True)[1][: MAX_CLASSES + 1]]
        labels_by_rank = [
            rank_labels
            for rank_labels in comm.allgather(np.ravel(np.asarray(inputs.convert_nullable_integers(y)))[first_indices])
            if len(rank_labels)
        ]
        self.classes_ = np.unique(np.concatenate(labels_by_rank or [shard.y[:0]]))
        dtype = getattr(y, "dtype", None)
        if options.model == "ordinal" and options.classes is None and getattr(dtype, "ordered", False):
            present_classes = set(self.classes_.tolist())
            categories = [category for category in dtype.categories if category in present_classes]  # type: ignore[union-attr]
            options = replace(options, classes=tuple(map(_format_label, categories)))
        inputs.check_equal_across_ranks(comm, classes=options.classes)
        has_fractions = self.classes_.dtype.kind == "f" and (self.classes_ % 1).any()
        if len(self.classes_) > 2 and has_fractions and options.classes is None:
            raise InputError("Unknown label type: y is continuous, so use a regressor")
        return options

    def _set_fitted_attributes(self, model: Model) -> None:
        assert model.classes is not None
        self._class_codes = encode_labels(inputs.as_labels(self.classes_, "y", len(self.classes_)), model.classes)
        super()._set_fitted_attributes(model)

    @classmethod
    def from_model(cls, model: Model) -> Self:
        """Return a fitted classifier for `model`, with `classes_` set to its sorted classes."""
        self = cls()
        if model.classes is not None:  # None for a multi-target model
            self.classes_ = np.sort(model.classes)
        return self._restore_model(model)

    def predict(self, X: Any, *, offset: Any = None) -> np.ndarray:
        """Predict the most probable class of each row. Not collective.

        Parameters
        ----------
        X : array-like, sparse matrix or DataFrame of shape (n_samples, n_features)
            Features. Not modified.
        offset : array-like of shape (n_samples,) or str, optional
            For linear models only: added to the margins, and required if the model was fitted with one.
            A string names a column of `X`.

        Returns
        -------
        ndarray of shape (n_samples,)
            Labels from `classes_`.
        """
        codes = self._compute_prediction(X, offset=offset).values
        return self.classes_[np.argsort(self._class_codes)][codes]

    @available_if(_supports_probabilities)
    def predict_proba(self, X: Any, *, offset: Any = None) -> np.ndarray:
        """Predict class probabilities; unavailable for SVMs. Not collective.

        Parameters
        ----------
        X : array-like, sparse matrix or DataFrame of shape (n_samples, n_features)
            Features. Not modified.
        offset : array-like of shape (n_samples,) or str, optional
            For linear models only: added to the margins, and required if the model was fitted with one.
            A string names a column of `X`.

        Returns
        -------
        ndarray of shape (n_samples, n_classes) or (n_samples, n_targets)
            Probabilities in the order of `classes_`; for multiple targets, of each target's second class.
        """
        return np.asarray(self._compute_prediction(X, offset=offset).probability)[:, self._class_codes]


class Regressor(RegressorMixin, Estimator):
    """Base class of the regressors."""

    def predict(self, X: Any, *, offset: Any = None) -> np.ndarray:
        """Predict the expected value of `y` for each row. Not collective.

        Parameters
        ----------
        X : array-like, sparse matrix or DataFrame of shape (n_samples, n_features)
            Features. Not modified.
        offset : array-like of shape (n_samples,) or str, optional
            For linear models only: added to the margins, and required if the model was fitted with one.
            A string names a column of `X`.

        Returns
        -------
        ndarray of shape (n_samples,)
            Predicted means.
        """
        return self._compute_prediction(X, offset=offset).values
