"""Prediction on named arrays that lack some of the model's features, by imputing each one's training mean."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from mpilin.data.shard import Features
from mpilin.model.effects import compute_feature_importances
from mpilin.model.linear import LinearModel
from mpilin.model.model import Model
from mpilin.model.targets import MultiTargetModel
from mpilin.model.tree import TreeModel


class AbsentFeatures(NamedTuple):
    """The model's features that new data lack, and their importance."""

    names: np.ndarray  # in descending order of importance
    importance_share: float  # their fraction of the total feature importance


def summarize_absent_features(model: Model, is_absent: np.ndarray) -> AbsentFeatures:
    """Return the names and importance share of the features of `model` that the mask `is_absent` selects."""
    importance = compute_feature_importances(model)
    order = np.argsort(-importance[is_absent], kind="stable")
    names = np.array(model.features.names, object)[is_absent][order]
    return AbsentFeatures(names, float(importance[is_absent].sum() / (importance.sum() or 1)))


def _drop_linear_features(model: LinearModel, is_absent: np.ndarray, means: np.ndarray) -> Model:
    intercept = model.intercept + model.coef[:, is_absent] @ means[is_absent]
    return replace(model, coef=np.ascontiguousarray(model.coef[:, ~is_absent]), intercept=intercept, path=None)


def _drop_tree_features(model: TreeModel, is_absent: np.ndarray, means: np.ndarray) -> Model:
    """Return `model` with each split on an absent feature replaced by a constant split in the mean's direction.

    A constant split tests feature 0 against an infinite threshold, so the value of that feature has no effect.
    """
    tree = model.tree
    new_indices = np.where(is_absent, 0, np.cumsum(~is_absent) - 1)
    is_internal = tree.left >= 0
    is_constant_split = is_internal & is_absent[tree.feature]
    goes_left = means[tree.feature] <= tree.threshold
    tree = tree._replace(
        feature=np.where(is_internal, new_indices[tree.feature], -1).astype(tree.feature.dtype),
        threshold=np.where(is_constant_split, np.where(goes_left, np.inf, -np.inf), tree.threshold),
        missing_left=np.where(is_constant_split, goes_left, tree.missing_left),
    )
    return replace(model, tree=tree, importances=model.importances[~is_absent])


def drop_absent_features(model: Model, is_absent: np.ndarray) -> Model:
    """Return a model without the features in the mask `is_absent`, which are fixed at their training means.

    The new data then need no extra columns.
    """
    training = model.training
    means = np.zeros(len(is_absent))
    if training and training.means is not None and training.deviations is not None:
        means = training.means
        training = replace(training, means=means[~is_absent], deviations=training.deviations[~is_absent])
    if isinstance(model, TreeModel):
        model = _drop_tree_features(model, is_absent, means)
    elif isinstance(model, MultiTargetModel):
        model = model.drop_features(is_absent, means)
    else:
        assert isinstance(model, LinearModel)
        model = _drop_linear_features(model, is_absent, means)
    names = [model.features.get_name(feature_index) for feature_index in np.flatnonzero(~is_absent).tolist()]
    return replace(model, features=Features(len(names), names, targets=model.features.targets), training=training)
