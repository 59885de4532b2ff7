"""The starting coefficients that `--init` takes from an earlier model."""

from collections.abc import Sequence

import numpy as np

from mpilin.data.labels import Labels, encode_labels
from mpilin.data.shard import Features
from mpilin.errors import InputError
from mpilin.logger import log
from mpilin.model.file import load_model
from mpilin.model.linear import LinearModel
from mpilin.model.targets import MultiTargetModel
from mpilin.parallel.communicator import Communicator
from mpilin.problem.coefficients import Coefficients, PathStep
from mpilin.solvers.method import ProblemSpec


def _match_indices(
    path: str, noun: str, model_names: list[str] | None, model_count: int, names: list[str] | None, count: int
) -> np.ndarray:
    """Return the model's index of each feature or target of the data, or -1: by name if both have names."""
    if model_names and names and model_names != names:
        index_by_name = {name: index for index, name in enumerate(model_names)}
        source_indices = np.array([index_by_name.get(name, -1) for name in names])
        if (source_indices < 0).all():
            raise InputError(f"--init {path} has no {noun} name in common with the data")
    else:
        source_indices = np.arange(count)
        source_indices[model_count:] = -1
    if (shared_count := np.count_nonzero(source_indices >= 0)) < max(model_count, count):
        log.info(f"--init {path} has {shared_count:,} of the data's {count:,} {noun}s; any other starts at 0")
    return source_indices


def _match_features(path: str, model_features: Features, features: Features) -> np.ndarray:
    return _match_indices(path, "feature", model_features.names, model_features.count, features.names, features.count)


def _take_features(coef: np.ndarray, source_indices: np.ndarray) -> np.ndarray:
    """Return the columns of `coef` at `source_indices`, with zeros for an index of -1."""
    aligned_coef = np.zeros((len(coef), len(source_indices)))
    aligned_coef[:, source_indices >= 0] = coef[:, source_indices[source_indices >= 0]]
    return aligned_coef


def _align_classes(path: str, model: LinearModel, coef: np.ndarray, classes: np.ndarray | None) -> Coefficients:
    """Return the coefficients with their outputs in the order of `classes`. A new class starts at 0."""
    if classes is None and model.classes is None:
        return Coefficients(coef, model.intercept)
    if classes is not None and model.classes is not None:
        source_indices = encode_labels(classes, model.classes)
        if np.array_equal(source_indices, np.arange(len(model.classes))):
            return Coefficients(coef, model.intercept, model.cutpoints)
        if len(coef) > 1 and len(classes) > 2 and (is_known := source_indices >= 0).any():
            return Coefficients(coef[source_indices] * is_known[:, None], model.intercept[source_indices] * is_known)
    raise InputError(f"--init {path} has different classes from the data")


def load_initial_targets(
    comm: Communicator, path: str, features: Features, classes: np.ndarray | None, target_range: range
) -> np.ndarray:
    """Return targets x (features + 1): the coefficients and intercept of `target_range` in `path`. Collective.

    `classes` is targets x 2 for a classifier. A target or feature that the model lacks starts at 0.
    """
    assert features.targets is not None
    parameters = np.zeros((len(target_range), features.count + 1))
    with comm.synchronize_errors():
        model = load_model(path)
        if not isinstance(model, MultiTargetModel):
            raise InputError(
                f"--init {path} must be a model of many targets, since the data has {features.targets.size:,}"
            )
        feature_indices = _match_features(path, model.features, features)
        source_indices = _match_indices(
            path, "target", model.names, model.target_count, features.targets.names, features.targets.size
        )
        has_same_classes = classes is None and model.target_classes is None
        if classes is not None and model.target_classes is not None:
            class_pairs = np.array([classes, model.target_classes[source_indices]])
            is_compared = (source_indices >= 0) & (class_pairs[..., 0] < class_pairs[..., 1]).all(axis=0)
            has_same_classes = np.array_equal(*class_pairs[:, is_compared])
        if not has_same_classes:
            raise InputError(f"--init {path} has different classes from the data")
        source_indices = source_indices[target_range.start : target_range.stop]
        for targets, coef in model.iterate_chunks():
            is_in_chunk = (source_indices >= targets.start) & (source_indices < targets.stop)
            parameters[is_in_chunk, :-1] = _take_features(
                coef[source_indices[is_in_chunk] - targets.start], feature_indices
            )
            parameters[is_in_chunk, -1] = model.intercept[source_indices[is_in_chunk]]
    return parameters


def load_initial_steps(
    comm: Communicator, spec: ProblemSpec, features: Features, labels: Labels
) -> Sequence[PathStep | None]:
    """Return the initial coefficients for each loss of `spec`, or None for each without `--init`. Collective."""
    path = spec.options.init
    loss_count = spec.family.count_losses(spec.statistics.class_count)
    if path is None:
        return [None] * loss_count
    with comm.synchronize_errors():
        model = load_model(path)
        if not isinstance(model, LinearModel):
            raise InputError(f"--init {path} must be a linear model of one target")
        coef = _take_features(model.coef, _match_features(path, model.features, features))
        coef, intercept, cutpoints = _align_classes(path, model, coef, labels.classes)
        if len(coef) != (output_count := loss_count * spec.output_count):
            raise InputError(f"--init {path} has {len(coef)} rows of coefficients, and this fit has {output_count}")
    pairs = zip(np.split(coef, loss_count), np.split(intercept, loss_count), strict=True)
    return [PathStep.from_coefficients(Coefficients(*pair, cutpoints)) for pair in pairs]
