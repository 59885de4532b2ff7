"""scikit-learn estimators for decision trees."""

from typing import Any, Self

from sklearn.utils.validation import check_is_fitted

from mpilin.estimators.estimator_types import Classifier, Regressor
from mpilin.estimators.inspection import InspectableEstimator
from mpilin.estimators.parameters import define_parameters, list_option_names
from mpilin.model.model import Model
from mpilin.model.tree import TreeModel
from mpilin.options.training import TreeOptions

_TREE_PARAMETERS = [*list_option_names(TreeOptions, exclude=["criterion"]), "categorical", "drop", "date_order"]


class _TreeEstimator(InspectableEstimator):
    model_: TreeModel

    def _collect_user_options(self) -> dict[str, Any]:
        return super()._collect_user_options() | {"model": self._supported_models[0]}

    def fit(self, X: Any, y: Any, sample_weight: Any = None, *, groups: Any = None, validation: Any = None) -> Self:
        """Grow and prune the tree on `X` and `y`.

        Collective under `comm`: every rank passes its own rows, and all ranks get the same model.

        Parameters
        ----------
        X : array-like, sparse matrix or DataFrame of shape (n_samples, n_features)
            This rank's training rows. A DataFrame may have text, categorical and date columns. Not modified.
        y : array-like of shape (n_samples,)
            Class labels or target values.
        sample_weight : array-like of shape (n_samples,), optional
            Non-negative row weights. A row of weight 0 is ignored.
        groups : array-like of shape (n_samples,) or str, optional
            Rows with equal values stay in the same cross-validation fold. A string names a column of `X`.
        validation : tuple, optional
            ``(X, y)`` or ``(X, y, sample_weight)``: held-out rows on which to select the pruning.

        Returns
        -------
        self
            The fitted estimator.
        """
        return self._fit(X, y, sample_weight, validation, groups=groups)

    def _set_fitted_attributes(self, model: Model) -> None:
        super()._set_fitted_attributes(model)
        self.feature_importances_, self.n_leaves_ = self.model_.importances, self.model_.count_leaves()

    def rules(self, max_leaves: int = 1000) -> str:
        """Format the tree as indented text, one line per node. Not collective.

        Parameters
        ----------
        max_leaves : int, default=1000
            Maximum number of leaves to show. Of a larger tree, the branches with the most weight are shown.

        Returns
        -------
        str
            The rules. A leaf ends in ``*``, and a node whose subtree is omitted ends in ``...``.
        """
        check_is_fitted(self)
        return self.model_.format_rules(2 * max_leaves - 1)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags


# No class_weight: scikit-learn's checks require it to change predictions, but no weight changes a pure leaf.
@define_parameters(*_TREE_PARAMETERS, "criterion", "choose_by")
class TreeClassifier(Classifier, _TreeEstimator):
    """A single decision tree for classification.

    Each split greedily minimises the weighted impurity (`criterion`) of the child nodes. Cost-complexity
    pruning selects the subtree T that minimises ``impurity(T) + alpha * n_leaves(T)``; `folds` or `validation` choose
    alpha on held-out rows. NaN is a missing value. Text and categorical columns of a DataFrame are split into sets of
    levels.

    Attributes
    ----------
    classes_ : ndarray of shape (n_classes,)
        Sorted class labels.
    feature_importances_ : ndarray of shape (n_features,)
        Each feature's share of the total impurity decrease.
    n_leaves_ : int
        Number of leaves.
    model_ : TreeModel
        The underlying model.
    """

    _supported_models = ("tree",)


@define_parameters(*_TREE_PARAMETERS)
class TreeRegressor(Regressor, _TreeEstimator):
    """A single decision tree for regression.

    Each split greedily minimises the weighted variance of `y` in the child nodes. Cost-complexity
    pruning selects the subtree T that minimises ``impurity(T) + alpha * n_leaves(T)``; `folds` or `validation` choose
    alpha on held-out rows. NaN is a missing value. Text and categorical columns of a DataFrame are split into sets of
    levels.

    Attributes
    ----------
    feature_importances_ : ndarray of shape (n_features,)
        Each feature's share of the total impurity decrease.
    n_leaves_ : int
        Number of leaves.
    model_ : TreeModel
        The underlying model.
    """

    _supported_models = ("regression-tree",)
