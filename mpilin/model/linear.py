"""Fitted linear models and their regularisation paths."""

from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

import h5py
import numpy as np

from mpilin import registry
from mpilin.data.labels import Labels
from mpilin.data.shard import Shard
from mpilin.errors import InputError
from mpilin.linalg.products import matvec
from mpilin.linalg.reshape import compute_starts
from mpilin.logger import log
from mpilin.metrics.scoring import Prediction, compute_standard_metrics
from mpilin.model.components import ModelComponent, read_components
from mpilin.model.model import Model
from mpilin.model.table import format_inference
from mpilin.parallel import threads
from mpilin.parallel.communicator import Communicator
from mpilin.problem.coefficients import PathStep
from mpilin.problem.family import Family
from mpilin.problem.loss import NO_PARAMETERS, ROW_COST

_ENTRY_BYTES = 16  # per non-zero coefficient of a path: an index and a value
_LARGE_PATH_BYTES = 32_000_000  # larger than an email attachment may be
# fraction of non-zero coefficients; a lasso path, whose steps show which features enter, stays below it
_MIN_DENSE_FRACTION = 0.25
_VERSION_1_MODELS = ("logistic", "ordinal", "svm", "hinge-svm", "least-squares", "poisson", "huber")


def predict_from_margins(
    family: Family, margins: np.ndarray, cutpoints: np.ndarray | None, threshold: float | None = None
) -> Prediction:
    """Return the predictions of a model of `family` from `margins`, of shape (rows,) or (rows, classes).

    `threshold` applies to the second class's probability, or to the margin if `family` has no probabilities.
    """
    if not family.is_classifier:
        return Prediction(family.compute_mean(margins), score=margins)
    probability = None
    compute_probabilities = family.compute_probabilities
    if compute_probabilities:
        probability = threads.map_rows(
            lambda chunk: compute_probabilities(chunk, cutpoints), margins, ROW_COST * margins[:1].size
        )
    if margins.ndim == 2:
        return Prediction(margins.argmax(axis=1), probability, margins)
    if probability is not None and probability.shape[1] > 2:
        return Prediction(probability.argmax(axis=1), probability, margins)
    if probability is not None and (threshold is not None or cutpoints is not None):
        is_second_class = probability[:, 1] > (0.5 if threshold is None else threshold)
    else:
        is_second_class = margins > (threshold or 0.0)
    return Prediction(is_second_class.astype(np.int64), probability, margins)


def compute_linear_metrics(
    comm: Communicator, family: Family, labels: Labels, prediction: Prediction
) -> dict[str, float]:
    """Return the metrics of `prediction` for a model of `family`, by name. Collective.

    If there is no `log_loss`, the metric `loss` is the weighted mean of the model's own loss function.
    """
    if family.metrics:
        return family.metrics(comm, labels, prediction.score)
    metrics = compute_standard_metrics(comm, labels, prediction)
    if family.pointwise_loss is not None and prediction.probability is None and prediction.score is not None:
        output_margins = np.ascontiguousarray(np.atleast_2d(prediction.score.T))
        losses = family.build_margin_losses(
            labels.values, labels.weight, 0 if labels.classes is None else len(labels.classes)
        )
        total_loss = sum(
            loss.compute_derivatives(margins, NO_PARAMETERS).value
            for loss, margins in zip(losses, output_margins, strict=True)
        )
        metrics["loss"] = float(np.divide(*comm.allreduce_sums(total_loss, labels.weight.sum())))
    return metrics


@dataclass
class RegularisationPath:
    """The penalties and coefficients at each step of a path, in descending order of penalty."""

    l1: np.ndarray
    l2: np.ndarray
    steps: list[PathStep]

    def write(self, group: h5py.Group, feature_count: int) -> None:
        """Write the path to `group`, with the coefficients as a CSR matrix that has one row per step."""
        steps = self.steps
        group.update(l1=self.l1, l2=self.l2, intercept=[step.intercept for step in steps])
        if steps[0].cutpoints is not None:
            group["cutpoints"] = [step.cutpoints for step in steps]
        coef = group.create_group("coef")
        coef["indptr"] = compute_starts(np.array([len(step.indices) for step in steps]))
        coef["indices"] = np.concatenate([step.indices for step in steps], dtype=np.int64)
        coef["data"] = np.concatenate([step.values for step in steps], dtype=np.float64)
        coef.attrs.update(
            {"shape": (len(steps), len(steps[0].intercept) * feature_count), "encoding-type": "csr_matrix"}
        )

    @classmethod
    def read(cls, group: h5py.Group) -> "RegularisationPath":
        """Return the path that `write` stored in `group`."""
        step_bounds = group["coef/indptr"][1:-1]
        step_fields = [np.split(group["coef/indices"][:], step_bounds), np.split(group["coef/data"][:], step_bounds)]
        step_fields += [group[name][:] for name in ("intercept", "cutpoints") if name in group]
        return cls(group["l1"][:], group["l2"][:], [PathStep(*step) for step in zip(*step_fields, strict=True)])


class ResampleStatistics(NamedTuple):
    """Coefficient statistics over refits on resamples of the rows, each with the shape of `coef`."""

    selected: np.ndarray  # fraction of the refits in which the coefficient is non-zero
    low: np.ndarray  # 2.5th percentile
    high: np.ndarray  # 97.5th percentile


def _read_resample(group: h5py.Group | None) -> ResampleStatistics | None:
    return None if group is None else ResampleStatistics(*(group[name][:] for name in ResampleStatistics._fields))


def read_uncertainty(file: h5py.File) -> dict[str, Any]:
    """Return a model's fields `inference`, `resample` and `contrast_resample` from `file`."""
    return {
        "inference": {name: values[()] for name, values in file.get("inference", {}).items()},
        "resample": _read_resample(file.get("resample")),
        "contrast_resample": _read_resample(file.get("resample/contrasts")),
    }


def write_uncertainty(
    file: h5py.File,
    inference: dict[str, np.ndarray],
    resample: ResampleStatistics | None,
    contrast_resample: ResampleStatistics | None,
) -> None:
    """Write the groups that `read_uncertainty` reads."""
    if inference:
        file.create_group("inference").update(inference)
    if resample:
        file.create_group("resample").update(resample._asdict())
    if contrast_resample:
        file.create_group("resample/contrasts").update(contrast_resample._asdict())


@dataclass(kw_only=True)
class LinearModel(Model):
    """A fitted linear model, whose predictions are a function of the margins `X @ coef.T + intercept + offset`.

    The `components` add their own terms to the margins. Every rank stores the full model. See `Model` for the
    inherited attributes.

    Attributes
    ----------
    coef : ndarray of shape (outputs, features)
        The coefficients. A multiclass model has one output per class; binary, ordinal and regression models have one.
    intercept : ndarray of shape (outputs,)
        The intercept of each output.
    cutpoints : ndarray of shape (classes - 1,) or None
        An ordinal model's thresholds between consecutive classes.
    path : RegularisationPath or None
        The coefficients at every step, if a path was fitted and kept.
    inference : dict of str to ndarray
        The results of `--standard-errors`; empty without that option.
    parameters : dict of str to float
        The parameters of the loss, such as `delta`, `power` or `dispersion`.
    resample : ResampleStatistics or None
        The statistics of `coef` over the refits of `--resample`.
    contrast_resample : ResampleStatistics or None
        The same statistics for each level's difference from its category's reference level.
    components : dict of str to ModelComponent
        Absorbed effects or a baseline hazard, by HDF5 group name.
    """

    coef: np.ndarray
    intercept: np.ndarray
    cutpoints: np.ndarray | None = None
    path: RegularisationPath | None = None
    inference: dict[str, np.ndarray] = field(default_factory=dict)
    parameters: dict[str, float] = field(default_factory=dict)
    resample: ResampleStatistics | None = None
    contrast_resample: ResampleStatistics | None = None
    components: dict[str, ModelComponent] = field(default_factory=dict)

    @property
    def format_version(self) -> int:
        """The file format version: 2 if the model has components or a loss that version 1 lacks, else 1."""
        return 2 if self.components or self.name not in _VERSION_1_MODELS else 1

    @property
    def family(self) -> Family:
        """The `Family` of the model's loss, with `parameters` applied."""
        return registry.get_family(self.name).with_parameters(self.parameters)

    def compute_margins(self, shard: Shard) -> np.ndarray:
        """Compute the margins of this rank's rows, including the components' terms and the offset.

        Not collective.

        Parameters
        ----------
        shard : Shard
            The rows, with all of the model's features.

        Returns
        -------
        ndarray of shape (rows,) or (rows, outputs)
            `X @ coef.T + intercept + offset` plus the components' terms; one-dimensional for a single output.
        """
        is_single_output = len(self.coef) == 1
        margins = matvec(shard.X, self.coef[0] if is_single_output else self.coef.T) + self.intercept
        for component in self.components.values():
            margins += component.compute_margins(shard)
        return (
            margins if shard.offset is None else margins + (shard.offset if is_single_output else shard.offset[:, None])
        )

    def predict(self, shard: Shard, threshold: float | None = None) -> Prediction:
        """Return the predictions for the rows of `shard`, with the margins as `score`.

        `threshold` applies to the second class's probability, or to the margin if the model has no probabilities.
        """
        return predict_from_margins(self.family, self.compute_margins(shard), self.cutpoints, threshold)

    def compute_extra_columns(self, shard: Shard, margins: np.ndarray) -> dict[str, np.ndarray]:
        """Return the columns that the `components` add to the predictions file, by name."""
        return {
            name: values
            for component in self.components.values()
            for name, values in component.compute_output_columns(shard, margins).items()
        }

    def compute_metrics(self, comm: Communicator, labels: Labels, prediction: Prediction) -> dict[str, float]:
        """Return the metrics of `prediction` that apply to this model's family, by name. Collective."""
        return compute_linear_metrics(comm, self.family, labels, prediction)

    def warn_of_unseen_values(self, comm: Communicator, shard: Shard) -> None:
        """Log each component's warnings about values of `shard` that did not occur in training. Collective."""
        for component in self.components.values():
            component.warn_of_unseen_values(comm, shard)

    def format_description(self) -> str:
        """Return the table of standard errors as text, or "" if the model has none."""
        return format_inference(self.inference) if self.inference else ""

    def to_stored_model(self) -> Self:
        """Return the model without its path if that is dense and large and held-out data have selected a step.

        `--all-steps` keeps the path in every case.
        """
        if not (self.path and self.curve) or self.get_option("all_steps"):
            return self
        steps = self.path.steps
        entry_count = sum(len(step.indices) for step in steps)
        is_dense = not self.path.l1.any() or entry_count > _MIN_DENSE_FRACTION * len(steps) * self.coef.size
        if len(steps) == 1 or not is_dense or entry_count * _ENTRY_BYTES <= _LARGE_PATH_BYTES:
            return self
        log.info(
            f"storing only the selected step and the validation curve: all {len(steps)} steps would take "
            f"{entry_count * _ENTRY_BYTES / 1e6:,.0f} MB; --all-steps keeps them"
        )
        return replace(self, path=None)

    def _require_path(self) -> RegularisationPath:
        if self.path is None and self.curve and len(self.curve.path_values) > 1:
            curve = self.curve
            raise InputError(
                f"this model stores only step {curve.selected_index} "
                f"({curve.path_parameter} {curve.path_values[curve.selected_index]:g}) of its path, "
                "which was dense and large; fit it again with --all-steps"
            )
        if self.path is None:
            raise InputError("this model has no path; fit one with --path or --solver lars")
        return self.path

    def select_step(self, step_index: int) -> Self:
        """Return the model with the coefficients of one step of its path.

        Parameters
        ----------
        step_index : int
            The index into `path.steps`. A negative index counts from the end.

        Returns
        -------
        LinearModel
            The model with that step's `coef`, `intercept` and `cutpoints`.

        Raises
        ------
        InputError
            If `step_index` is out of range, or that step is not stored.
        """
        if self.path is None and self.curve and step_index == self.curve.selected_index:
            return self
        steps = self._require_path().steps
        if not -len(steps) <= step_index < len(steps):
            raise InputError(f"step {step_index} is out of range: the path has steps 0 to {len(steps) - 1}")
        if "absorbed" in self.components:
            stored_index = self.curve.selected_index if self.curve else len(steps) - 1
            if step_index % len(steps) != stored_index:
                raise InputError(
                    f"this model stores the absorbed effects of step {stored_index} only; "
                    f"to predict at step {step_index}, fit it again with that step's --l1 and --l2"
                )
            return self
        step = steps[step_index]
        return replace(
            self, coef=step.to_dense_coef(self.features.count), intercept=step.intercept, cutpoints=step.cutpoints
        )

    def interpolate_at_penalty(self, name: str, penalty: float) -> Self:
        """Return the model at `penalty`, interpolated linearly between the two adjacent steps of its path.

        The interpolation is exact on the paths of the LAR family of solvers.

        Parameters
        ----------
        name : {"l1", "l2"}
            The penalty that varies along the path.
        penalty : float
            The value of that penalty.

        Returns
        -------
        LinearModel
            The model with interpolated `coef`, `intercept` and `cutpoints`.

        Raises
        ------
        InputError
            If the model has no path, or `penalty` is outside the path's range.
        """
        penalties = getattr(self._require_path(), name)
        # If the first step has w = 0, so does every larger l1.
        starts_at_zero = name == "l1" and not len(self._require_path().steps[0].indices)
        if not penalties[-1] * (1 - 1e-9) <= penalty <= (np.inf if starts_at_zero else penalties[0]):
            raise InputError(
                f"{name} {penalty:g} is out of range: the path has {name} from {penalties[0]:g} to {penalties[-1]:g}"
            )
        next_index = min(int(np.searchsorted(-penalties, -penalty)), len(penalties) - 1)
        if next_index == 0 or penalties[next_index] >= penalty:
            return self.select_step(next_index)
        low_model = self.select_step(next_index)
        high_model = self.select_step(next_index - 1)
        fraction = (penalty - penalties[next_index]) / (penalties[next_index - 1] - penalties[next_index])
        field_names = ["coef", "intercept", *(["cutpoints"] if self.cutpoints is not None else [])]
        return replace(
            self,
            **{
                field_name: (1 - fraction) * getattr(low_model, field_name) + fraction * getattr(high_model, field_name)
                for field_name in field_names
            },
        )

    def write(self, file: h5py.File) -> None:
        """Write the coefficients and intercepts to `file`, with each optional attribute that is set."""
        file.update(coef=self.coef, intercept=self.intercept)
        if self.cutpoints is not None:
            file["cutpoints"] = self.cutpoints
        if self.path:
            self.path.write(file.create_group("path"), self.features.count)
        write_uncertainty(file, self.inference, self.resample, self.contrast_resample)
        if self.parameters:
            file.create_group("parameters").attrs.update(self.parameters)
        for name, component in self.components.items():
            component.write(file.create_group(name))

    @classmethod
    def read(cls, file: h5py.File, **base_fields: Any) -> Self:
        """Return the linear model stored in `file`, given the `Model` attributes in `base_fields`."""
        return cls(
            coef=file["coef"][:],
            intercept=file["intercept"][:],
            cutpoints=file["cutpoints"][:] if "cutpoints" in file else None,
            path=RegularisationPath.read(file["path"]) if "path" in file else None,
            parameters=dict(file["parameters"].attrs) if "parameters" in file else {},
            components=read_components(file),
            **read_uncertainty(file),
            **base_fields,
        )
