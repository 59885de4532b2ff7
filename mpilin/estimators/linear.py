"""scikit-learn estimators for linear classification and regression."""

import warnings
from dataclasses import replace
from typing import Any, Self

import numpy as np
from sklearn.metrics import r2_score
from sklearn.utils.metaestimators import available_if
from sklearn.utils.validation import check_is_fitted

from mpilin import registry
from mpilin.data.labels import build_held_out_labels
from mpilin.data.shard import Shard
from mpilin.errors import InputError
from mpilin.estimators.estimator_types import Classifier, Regressor
from mpilin.estimators.inspection import InspectableEstimator, make_data_frame
from mpilin.estimators.parameters import TABLE_OPTIONS, define_parameters, list_option_names
from mpilin.linalg.reshape import to_dense_array
from mpilin.model.contrasts import get_reference_levels, subtract_references
from mpilin.model.effects import choose_model_references, compute_effects, get_ratio_name
from mpilin.model.linear import LinearModel
from mpilin.model.model import Model
from mpilin.model.table import INFERENCE_COLUMNS
from mpilin.model.targets import MultiTargetModel
from mpilin.options import rules
from mpilin.options.training import LinearOptions, Options, SolverOptions
from mpilin.parallel.communicator import Communicator

_CLASSIFICATION_MODELS = tuple(filter(rules.is_classifier, registry.LOSSES))
_REGRESSION_MODELS = tuple(name for name in registry.LOSSES if name not in _CLASSIFICATION_MODELS)
_REGRESSION_PARAMETERS = ("delta", "power", "dispersion", "lar_system")
_LINEAR_PARAMETERS = [*list_option_names(LinearOptions, SolverOptions, exclude=_REGRESSION_PARAMETERS), *TABLE_OPTIONS]
_RATIO_COLUMNS = {"ratio": "estimate", "ratio_low": "low", "ratio_high": "high"}
_PER_FEATURE_PARAMETERS = {
    "penalty_factor": (None, "an array of per-feature penalty multipliers; 0 leaves a feature unpenalised"),
    "feature_groups": (None, "group lasso: an array of each feature's group, or 'columns' for a data frame's columns"),
    "lower": (None, "a lower bound on the coefficients: a number, or an array"),
    "upper": (None, "an upper bound on the coefficients: a number, or an array"),
}


def _compute_true_and_predicted(model: MultiTargetModel, shard: Shard) -> tuple[np.ndarray, np.ndarray]:
    assert shard.targets is not None
    return to_dense_array(shard.targets, np.arange(shard.local_row_count)), model.predict(shard).values


class _LinearEstimator(InspectableEstimator):
    model_: LinearModel | MultiTargetModel
    coef_: Any
    intercept_: Any
    l1_: Any
    l2_: Any

    def _set_fitted_attributes(self, model: Model) -> None:
        super()._set_fitted_attributes(model)
        self.coef_names_ = model.features.names
        if isinstance(model, MultiTargetModel):
            self.coef_ = model.coef
            self.intercept_ = model.intercept
            self.l1_ = model.l1
            self.l2_ = model.l2
            self.target_names_ = model.names
        else:
            self.l1_ = model.summary.get("l1")
            self.l2_ = model.summary.get("l2")
            self.target_names_ = None

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags

    def coefficients(self) -> Any:
        """Return the coefficients and effect sizes, one row per feature and class or target. Not collective.

        With a single output, positive values favour the last of `model_.classes`.

        Returns
        -------
        pandas.DataFrame
            Indexed by ``term``, preceded by ``class`` or ``target`` if there are several. The columns are
            ``coefficient`` and, where applicable, ``contrast``, ``reference``, ``per_sd`` (the effect of one standard
            deviation), ``ratio``, ``ratio_per_sd`` and ``rows``; with `resample`, also ``selected``, ``low`` and
            ``high``.
        """
        check_is_fitted(self)
        model = self.model_
        feature_indices = np.arange(self.model_.features.count)
        term_names = np.array(list(map(model.features.get_name, feature_indices.tolist())), object)
        if isinstance(model, MultiTargetModel):
            target_names = np.array(model.names or range(model.target_count), object)
            columns = {
                "target": np.repeat(target_names, len(term_names)),
                "term": np.tile(term_names, model.target_count),
            }
            columns["coefficient"] = np.ravel(self.coef_)
            if references := choose_model_references(model):
                columns["reference"] = np.tile(get_reference_levels(references, feature_indices), model.target_count)
                columns["contrast"] = subtract_references(self.coef_, references).ravel()
            if model.resample:
                columns |= {key: values.ravel() for key, values in model.resample._asdict().items()}
            return make_data_frame(columns, ["target", "term"])
        effects_by_output = [compute_effects(model, output, feature_indices) for output in range(len(model.coef))]
        columns = {
            key: np.concatenate([output_effects[key] for output_effects in effects_by_output])
            for key in effects_by_output[0]
        }
        if model.resample:
            columns |= {key: values.ravel() for key, values in model.resample._asdict().items()}
        columns["term"] = np.tile(term_names, len(effects_by_output))
        if len(effects_by_output) == 1 or model.classes is None:
            return make_data_frame(columns, ["term"])
        return make_data_frame(columns | {"class": np.repeat(model.classes, len(feature_indices))}, ["class", "term"])

    def inference(self) -> Any:
        """Return the Wald inference table of a fit with ``standard_errors=True``. Not collective.

        Returns
        -------
        pandas.DataFrame
            Indexed by ``term``. The columns are ``estimate``, ``error``, ``statistic``, ``p_value``, the 95%
            confidence limits ``low`` and ``high`` and, where applicable, ``ratio``, ``ratio_low`` and ``ratio_high``.
            Its ``attrs`` holds scalars such as the covariance type ``kind``, ``deviance`` and ``aic``.
            For multiple targets, the index starts with ``target``, and each of `attrs` is a list by target.
        """
        check_is_fitted(self)
        model = self.model_
        if not (inference := model.inference):
            raise InputError("this model has no standard errors; fit it with standard_errors=True and no penalty")
        columns = {key: inference[key].ravel() for key in INFERENCE_COLUMNS}
        if get_ratio_name(model.extract_target_model(0) if isinstance(model, MultiTargetModel) else model):
            with np.errstate(over="ignore"):
                columns |= {name: np.exp(columns[key]) for name, key in _RATIO_COLUMNS.items()}
        terms = [term.decode() for term in inference["term"]]
        if isinstance(model, MultiTargetModel):
            target_names = np.repeat(np.array(model.names or range(model.target_count), object), len(terms))
            frame = make_data_frame(
                {"target": target_names, "term": terms * model.target_count, **columns}, ["target", "term"]
            )
            frame.attrs = {key: value.tolist() for key, value in inference.items() if value.ndim == 1 and key != "term"}
            frame.attrs["kind"] = [kind.decode() for kind in frame.attrs["kind"]]
            return frame
        frame = make_data_frame({"term": terms, **columns}, ["term"])
        frame.attrs = {key: np.asarray(value).item() for key, value in inference.items() if np.ndim(value) == 0}
        frame.attrs["kind"] = frame.attrs.get("kind", b"model").decode()
        return frame


@define_parameters(
    *_LINEAR_PARAMETERS,
    "classes",
    "class_weight",
    "choose_by",
    model=("logistic", ", ".join(_CLASSIFICATION_MODELS)),
    **_PER_FEATURE_PARAMETERS,
)
class LinearClassifier(Classifier, _LinearEstimator):
    """Logistic, softmax and ordinal regression, and linear SVMs.

    Minimises, over the coefficients w and the intercept b::

        sum_i weight_i * loss(y_i, x_i . w + b + offset_i) + sum_j factor_j * (l1 * |w_j| + l2 / 2 * w_j^2)

    where weight is `sample_weight`, factor is `penalty_factor` and `model` selects the loss. The loss is summed
    over rows, not averaged, so `C` is the reciprocal of the penalty.

    Attributes
    ----------
    classes_ : ndarray of shape (n_classes,) or (n_targets,)
        Sorted class labels; for a 2-D `y`, the target indices.
    target_classes_ : ndarray of shape (n_targets, 2) or None
        The two classes of each target of a 2-D `y`.
    coef_ : ndarray of shape (n_outputs, n_features)
        Coefficients in the units of `X`. n_outputs is 1 for a binary or ordinal model, and otherwise the number of
        classes or targets.
    intercept_ : ndarray of shape (n_outputs,)
        Intercepts.
    cutpoints_ : ndarray of shape (n_classes - 1,) or None
        Cutpoints of an ordinal model, in the order of `model_.classes`.
    coef_names_ : list of str or None
        Name of each coefficient; a categorical level is named ``column=level``.
    l1_, l2_ : float or None, or ndarray of shape (n_targets,)
        The penalties used, whether given or selected.
    target_names_ : list of str or None
        Target names of a 2-D `y`, if it has any.
    model_ : LinearModel or MultiTargetModel
        The underlying model, including the regularisation path of a single target.
    """

    _supported_models = _CLASSIFICATION_MODELS
    _label_dtype: np.dtype | None = None  # of a multi-target y
    target_classes_: np.ndarray | None
    model: str

    def fit(
        self,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        *,
        offset: Any = None,
        groups: Any = None,
        cluster: Any = None,
        validation: Any = None,
    ) -> Self:
        """Fit the classifier to `X` and `y`.

        Collective under `comm`: every rank passes its own rows, and all ranks get the same model.
        A string given for `offset`, `groups` or `cluster` names a column of `X`, which is then not a feature.

        Parameters
        ----------
        X : array-like, sparse matrix or DataFrame of shape (n_samples, n_features)
            This rank's training rows. A DataFrame may have text, categorical and date columns. Not modified.
        y : array-like of shape (n_samples,) or (n_samples, n_targets)
            Class labels. A 2-D `y` has two classes per target and NaN where missing; it may be a sparse 0/1 matrix.
        sample_weight : array-like of shape (n_samples,), optional
            Non-negative row weights. A row of weight 0 is ignored.
        offset : array-like of shape (n_samples,) or str, optional
            Added to each row's margin.
        groups : array-like of shape (n_samples,) or str, optional
            Rows with equal values stay in the same cross-validation fold.
        cluster : array-like of shape (n_samples,) or str, optional
            Cluster labels; `standard_errors` then allow for correlation within a cluster.
        validation : tuple, optional
            ``(X, y)`` or ``(X, y, sample_weight)``: held-out rows on which to select the penalty. A final dictionary
            gives their `offset`.

        Returns
        -------
        self
            The fitted estimator.
        """
        return self._fit(X, y, sample_weight, validation, offset=offset, groups=groups, cluster=cluster)

    def _adjust_options(self, comm: Communicator, options: Options, shard: Shard, y: Any) -> Options:
        if shard.targets is None:
            return super()._adjust_options(comm, options, shard, y)
        dtypes = set(y.dtypes) if hasattr(y, "dtypes") else {getattr(y, "dtype", None)}
        dtype = dtypes.pop() if len(dtypes) == 1 else None
        self._label_dtype = dtype if isinstance(dtype, np.dtype) and dtype.kind in "biuf" else None
        return options

    def _reorder_classes(self, output_values: np.ndarray) -> np.ndarray:
        """Reorder the first axis of `output_values` from the order of `model_.classes` to that of `classes_`."""
        if self.cutpoints_ is not None or (np.diff(self._class_codes) > 0).all():
            return output_values
        return -output_values if len(output_values) == 1 else output_values[self._class_codes]

    def _set_fitted_attributes(self, model: Model) -> None:
        if isinstance(model, MultiTargetModel):
            _LinearEstimator._set_fitted_attributes(self, model)
            self.classes_ = np.arange(model.target_count)
            self.cutpoints_ = None
            self._class_codes, self.target_classes_ = (
                self.classes_,
                np.asarray(model.decode_classes(), self._label_dtype),
            )
            return
        assert isinstance(model, LinearModel)
        super()._set_fitted_attributes(model)
        self.cutpoints_ = model.cutpoints
        self.target_classes_ = None
        self.coef_, self.intercept_ = self._reorder_classes(model.coef), self._reorder_classes(model.intercept)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = True
        return tags

    def predict(self, X: Any, *, offset: Any = None) -> np.ndarray:
        """Predict the most probable class of each row, or of each row and target. Not collective.

        Parameters
        ----------
        X : array-like, sparse matrix or DataFrame of shape (n_samples, n_features)
            Features. Not modified.
        offset : array-like of shape (n_samples,) or str, optional
            Added to the margins; required if the model was fitted with one. A string names a column of `X`.

        Returns
        -------
        ndarray of shape (n_samples,) or (n_samples, n_targets)
            Labels from `classes_`, or from `target_classes_` for multiple targets.
        """
        check_is_fitted(self)
        if self.target_classes_ is None:
            return super().predict(X, offset=offset)
        is_positive = np.asarray(self._compute_prediction(X, offset=offset).score) > 0
        return np.where(is_positive, self.target_classes_[:, 1], self.target_classes_[:, 0])

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Return the accuracy of the predictions for `X`. Not collective: only the given rows are scored.

        Parameters
        ----------
        X : array-like, sparse matrix or DataFrame of shape (n_samples, n_features)
            Features. Not modified.
        y : array-like of shape (n_samples,) or (n_samples, n_targets)
            True labels.
        sample_weight : array-like of shape (n_samples,), optional
            Non-negative row weights. A row of weight 0 is ignored.

        Returns
        -------
        float
            Accuracy. For multiple targets, the share of rows in which every non-missing target is correct.
        """
        check_is_fitted(self)
        if not isinstance(self.model_, MultiTargetModel):
            return super().score(X, y, sample_weight)
        with self._open_prediction_shard(X, y, sample_weight, offset=None) as shard:
            y_true, y_pred = _compute_true_and_predicted(self.model_, shard)
        return float(np.average(((y_true == y_pred) | np.isnan(y_true)).all(axis=1), weights=shard.weight))

    @available_if(lambda self: self.model != "ordinal")
    def decision_function(self, X: Any, *, offset: Any = None) -> np.ndarray:
        """Compute the margins ``X @ coef_.T + intercept_ + offset``; unavailable for ordinal models. Not collective.

        Parameters
        ----------
        X : array-like, sparse matrix or DataFrame of shape (n_samples, n_features)
            Features. Not modified.
        offset : array-like of shape (n_samples,) or str, optional
            Added to the margins; required if the model was fitted with one. A string names a column of `X`.

        Returns
        -------
        ndarray of shape (n_samples,), (n_samples, n_classes) or (n_samples, n_targets)
            Margins in the order of `classes_`; for two classes, the margin of the second class.
        """
        with self._open_prediction_shard(X, offset=offset) as shard:
            margins = self.model_.compute_margins(shard)
        return self._reorder_classes(margins[None])[0] if margins.ndim == 1 else self._reorder_classes(margins.T).T


@define_parameters(
    *_LINEAR_PARAMETERS,
    *_REGRESSION_PARAMETERS,
    model=("least-squares", ", ".join(_REGRESSION_MODELS)),
    **_PER_FEATURE_PARAMETERS,
)
class LinearRegressor(Regressor, _LinearEstimator):
    """Least squares (including ridge, the lasso and LAR), Huber, generalised linear and Cox regression.

    Minimises, over the coefficients w and the intercept b::

        sum_i weight_i * loss(y_i, x_i . w + b + offset_i) + sum_j factor_j * (l1 * |w_j| + l2 / 2 * w_j^2)

    where weight is `sample_weight`, factor is `penalty_factor` and `model` selects the loss. The loss is summed
    over rows, not averaged. For ``model="cox"``, the first sum is the negative log partial likelihood.

    Attributes
    ----------
    coef_ : ndarray of shape (n_features,) or (n_targets, n_features)
        Coefficients in the units of `X`.
    intercept_ : float or ndarray of shape (n_targets,)
        Intercept.
    dispersion_ : float or None
        Dispersion of a negative binomial model.
    coef_names_ : list of str or None
        Name of each coefficient; a categorical level is named ``column=level``.
    l1_, l2_ : float or None, or ndarray of shape (n_targets,)
        The penalties used, whether given or selected.
    target_names_ : list of str or None
        Target names of a 2-D `y`, if it has any.
    model_ : LinearModel or MultiTargetModel
        The underlying model, including the regularisation path of a single target.
    """

    _supported_models = _REGRESSION_MODELS
    l1: float | None
    l2: float | None

    def fit(
        self,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        *,
        offset: Any = None,
        groups: Any = None,
        cluster: Any = None,
        absorb: Any = None,
        event: Any = None,
        strata: Any = None,
        validation: Any = None,
    ) -> Self:
        """Fit the regression model to `X` and `y`.

        Collective under `comm`: every rank passes its own rows, and all ranks get the same model.
        A string given for a per-row argument other than `sample_weight` names a column of `X`, which is then not a
        feature.

        Parameters
        ----------
        X : array-like, sparse matrix or DataFrame of shape (n_samples, n_features)
            This rank's training rows. A DataFrame may have text, categorical and date columns. Not modified.
        y : array-like of shape (n_samples,) or (n_samples, n_targets)
            Target values; a 2-D `y` has NaN where missing. For Cox, the times, or a scikit-survival structured array
            of events and times.
        sample_weight : array-like of shape (n_samples,), optional
            Non-negative row weights. A row of weight 0 is ignored.
        offset : array-like of shape (n_samples,) or str, optional
            Added to each row's margin.
        groups : array-like of shape (n_samples,) or str, optional
            Rows with equal values stay in the same cross-validation fold.
        cluster : array-like of shape (n_samples,) or str, optional
            Cluster labels; `standard_errors` then allow for correlation within a cluster.
        absorb : array-like, DataFrame, dict, str or list, optional
            One or more categorical columns to absorb as fixed effects; for least squares and Poisson.
        event : array-like of shape (n_samples,) or str, optional
            For Cox: 1 for an observed event and 0 for a censored time.
        strata : array-like of shape (n_samples,) or str, optional
            For Cox: stratum labels; each stratum has its own baseline hazard.
        validation : tuple, optional
            ``(X, y)`` or ``(X, y, sample_weight)``: held-out rows on which to select the penalty. A final dictionary
            gives their `offset`, `event`, `strata` or `absorb`.

        Returns
        -------
        self
            The fitted estimator.
        """
        arrays = {"offset": offset, "groups": groups, "cluster": cluster, "event": event, "strata": strata}
        return self._fit(X, y, sample_weight, validation, absorb=absorb, **arrays)

    def _adjust_options(self, comm: Communicator, options: Options, shard: Shard, y: Any) -> Options:
        """Set l2=1, with a warning, if no penalty is given and features outnumber rows. Collective.

        `train` rejects this case, but scikit-learn expects default parameters to fit data of any shape.
        """
        is_penalty_unset = self.l1 is None and self.l2 is None
        if (
            not is_penalty_unset
            or rules.is_penalised(options)
            or options.standard_errors
            or options.absorb
            or options.has_bounds
        ):
            return options
        if 0 < (row_count := int(comm.allreduce_sum(np.count_nonzero(shard.get_weights())))) < shard.features.count:
            message = f"{row_count:,} rows cannot determine {shard.features.count:,} coefficients, so l2=1 is used"
            warnings.warn(f"{message}; choose l1 or l2 yourself, or give folds", stacklevel=4)
            return replace(options, l2=1.0)
        return options

    def _set_fitted_attributes(self, model: Model) -> None:
        super()._set_fitted_attributes(model)
        self.dispersion_ = self.model_.parameters.get("dispersion")
        if isinstance(model, LinearModel):
            self.coef_ = model.coef[0]
            self.intercept_ = float(model.intercept[0])

    def predict(self, X: Any, *, offset: Any = None, absorb: Any = None) -> np.ndarray:
        """Predict the expected value of `y` for each row, or for each row and target. Not collective.

        Parameters
        ----------
        X : array-like, sparse matrix or DataFrame of shape (n_samples, n_features)
            Features. Not modified.
        offset : array-like of shape (n_samples,) or str, optional
            Added to the margins; required if the model was fitted with one. A string names a column of `X`.
        absorb : array-like, DataFrame, dict, str or list, optional
            The rows' levels of the absorbed columns; required if the model was fitted with `absorb`.

        Returns
        -------
        ndarray of shape (n_samples,) or (n_samples, n_targets)
            Predicted means. For Cox, the log relative hazard, as `mpilin predict` writes.
        """
        return self._compute_prediction(X, offset=offset, absorb=absorb).values

    def score(
        self,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        *,
        offset: Any = None,
        absorb: Any = None,
        event: Any = None,
        strata: Any = None,
    ) -> float:
        """Return R^2, or the concordance index for Cox. Not collective: only the given rows are scored.

        Parameters
        ----------
        X : array-like, sparse matrix or DataFrame of shape (n_samples, n_features)
            Features. Not modified.
        y : array-like of shape (n_samples,) or (n_samples, n_targets)
            True values, or times for Cox.
        sample_weight : array-like of shape (n_samples,), optional
            Non-negative row weights. A row of weight 0 is ignored.
        offset : array-like of shape (n_samples,) or str, optional
            Added to the margins; required if the model was fitted with one. A string names a column of `X`.
        absorb : array-like, DataFrame, dict, str or list, optional
            The rows' levels of the absorbed columns; required if the model was fitted with `absorb`.
        event, strata : array-like of shape (n_samples,) or str, optional
            For Cox, as in `fit`; each is required if the model was fitted with it.

        Returns
        -------
        float
            The score. For multiple targets, the mean of the targets' R^2, each over its non-missing rows.
        """
        check_is_fitted(self)
        model = self.model_
        if model.family.is_survival:
            return self._compute_concordance(X, y, sample_weight, offset=offset, event=event, strata=strata)
        if event is not None or strata is not None:
            raise InputError("event and strata are for model='cox'")
        if isinstance(model, LinearModel):
            return float(r2_score(y, self.predict(X, offset=offset, absorb=absorb), sample_weight=sample_weight))
        with self._open_prediction_shard(X, y, sample_weight, offset=offset) as shard:
            y_true, y_pred = _compute_true_and_predicted(model, shard)
        weights = shard.get_weights()[:, None] * ~np.isnan(y_true)
        is_scored = weights.any(axis=0)
        columns = zip(np.nan_to_num(y_true).T[is_scored], y_pred.T[is_scored], weights.T[is_scored], strict=True)
        return float(np.mean([r2_score(*pair, sample_weight=weight) for *pair, weight in columns]))

    def _compute_concordance(self, X: Any, y: Any, weight: Any, **arrays: Any) -> float:
        with self._open_prediction_shard(X, y, weight, **arrays) as shard:
            for role in ("event", "strata"):
                if self.model_.get_option(role) and getattr(shard, role) is None:
                    raise InputError(f"the concordance needs the rows' {role}; pass it as {role}=")
            comm = Communicator()
            metrics = self.model_.compute_metrics(
                comm, build_held_out_labels(comm, shard, None), self.model_.predict(shard)
            )
        return metrics.get("concordance", np.nan)
