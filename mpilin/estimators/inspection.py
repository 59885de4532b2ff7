"""Results of a fitted estimator as pandas data frames, and the scale check on prediction inputs."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from sklearn.utils.validation import check_is_fitted

from mpilin.data.shard import Shard
from mpilin.errors import InputError
from mpilin.estimators.base import Estimator
from mpilin.logger import log
from mpilin.model.effects import compute_column_importances
from mpilin.model.scale_check import detect_scale_mismatch
from mpilin.model.targets import MultiTargetModel
from mpilin.parallel.communicator import Communicator


def make_data_frame(columns: Mapping[str, Any], index: list[str]) -> Any:
    """Return a pandas data frame of `columns`, indexed by those named in `index`."""
    import pandas  # an optional dependency, needed only here

    return pandas.DataFrame(columns).set_index(index)


class InspectableEstimator(Estimator):
    """An estimator that reports importances and its validation curve, and warns if `X` differs in scale."""

    def importances(self) -> Any:
        """Return each input column's share of the total importance, in descending order. Not collective.

        A categorical column counts as one. Multi-target models are not supported.

        Returns
        -------
        pandas.DataFrame
            Indexed by ``column``, with the single column ``importance``.
        """
        check_is_fitted(self)
        if isinstance(self.model_, MultiTargetModel):
            raise InputError("importances are for one target; see coefficients()")
        importances = compute_column_importances(self.model_)
        if importances is None:
            raise InputError("this model does not store its features' standard deviations, so they cannot be compared")
        get_name, importance_shares = importances
        frame = make_data_frame(
            {"column": list(map(get_name, range(len(importance_shares)))), "importance": importance_shares}, ["column"]
        )
        return frame.sort_values("importance", ascending=False, kind="stable")

    def curve(self) -> Any:
        """Return the held-out score at each penalty or pruning step, simplest model first. Not collective.

        Requires a fit with `folds` or `validation`.

        Returns
        -------
        pandas.DataFrame
            Indexed by ``step``. The columns are the penalty or ``leaves``, the score, its standard ``error`` and
            the boolean ``chosen``.
        """
        check_is_fitted(self)
        if (curve := self.model_.curve) is None:
            raise InputError("this model has no held-out curve; fit it with folds=K or validation=(X, y)")
        steps = range(len(curve.path_values))
        columns = {
            "step": steps,
            curve.path_parameter: curve.path_values,
            curve.score: curve.mean,
            "error": curve.error,
        }
        return make_data_frame(columns | {"chosen": [step == curve.selected_index for step in steps]}, ["step"])

    @contextmanager
    def _open_prediction_shard(self, *arguments: Any, **keyword_arguments: Any) -> Iterator[Shard]:
        with super()._open_prediction_shard(*arguments, **keyword_arguments) as shard:
            if scale_mismatch := detect_scale_mismatch(Communicator(), self.model_.training, shard):
                log.warning(f"X is on another scale than the training data: {scale_mismatch}")
            yield shard
