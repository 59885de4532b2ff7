"""The abstract base class of fitted models, and their validation curve."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import h5py
import numpy as np

from mpilin import registry
from mpilin.data.labels import Labels
from mpilin.data.shard import Features, Shard
from mpilin.metrics.scoring import Prediction, compute_standard_metrics
from mpilin.model.training import TrainingStatistics
from mpilin.parallel.communicator import Communicator


class ValidationCurve(NamedTuple):
    """Held-out scores along a path or a sequence of prunings, from the simplest model to the most complex."""

    score: str  # name of the metric
    path_parameter: str  # the quantity in `path_values`: "l1", "l2" or "leaves"
    path_values: np.ndarray
    mean: np.ndarray
    error: np.ndarray  # standard error of `mean`
    selected_index: int


@dataclass(kw_only=True)
class Model(ABC):
    """The abstract base class of fitted models.

    A subclass implements `predict`, `write` and `read`. `mpilin.model.file` stores the attributes below.

    Attributes
    ----------
    name : str
        The value of `--model`.
    features : Features
        The count, names and encoding of the input features.
    classes : ndarray of shape (classes,) or None
        A single-target classifier's class labels.
    curve : ValidationCurve or None
        The held-out scores of the candidate models, if there were held-out data.
    summary : dict
        The summary of the fit; docs/files.md lists its keys.
    origin : dict
        The version, command, data and options that produced the model.
    training : TrainingStatistics or None
        Statistics of the training data; None in checkpoints and in models of release 0.1.
    """

    name: str
    features: Features
    classes: np.ndarray | None = None
    curve: ValidationCurve | None = None
    summary: dict[str, Any] = field(default_factory=dict)
    origin: dict[str, Any] = field(default_factory=dict)
    training: TrainingStatistics | None = None

    @property
    def link(self) -> str:
        """The name of the link function that maps the mean to the margin: "identity", "log" or "logit"."""
        if self.name in registry.TREES:
            return "identity"
        return registry.get_family(self.name).link

    @property
    def is_survival(self) -> bool:
        """Whether the model's loss is a survival loss, such as Cox."""
        return self.name in registry.LOSSES and registry.get_family(self.name).is_survival

    @property
    def format_version(self) -> int:
        """The lowest file format version whose readers interpret this model correctly."""
        return 1

    def get_option(self, name: str) -> Any:
        """Return the value of the training option `name`, or None if `origin` does not record it."""
        return self.origin.get("options", {}).get(name)

    @abstractmethod
    def predict(self, shard: Shard, threshold: float | None = None) -> Prediction:
        """Compute the predictions for this rank's rows.

        Not collective.

        Parameters
        ----------
        shard : Shard
            The rows, with all of the model's features.
        threshold : float, optional
            For two classes, the probability above which the second class is predicted (default 0.5). For a model
            without probabilities, it applies to the margin (default 0).

        Returns
        -------
        Prediction
            The predicted values or class indices, with probabilities and scores if the model provides them.
        """

    def compute_metrics(self, comm: Communicator, labels: Labels, prediction: Prediction) -> dict[str, float]:
        """Compute the weighted metrics of `prediction` over all ranks' rows. Collective.

        Parameters
        ----------
        comm : Communicator
            The ranks that partition the rows.
        labels : Labels
            The true labels and the weights of this rank's rows.
        prediction : Prediction
            The result of `predict` for the same rows.

        Returns
        -------
        dict of str to float
            The value of each metric that applies to the model, by name.
        """
        return compute_standard_metrics(comm, labels, prediction)

    def warn_of_unseen_values(self, comm: Communicator, shard: Shard) -> None:  # noqa: B027
        """Log a warning if rows of `shard` have values that did not occur in training. Collective."""

    def format_description(self) -> str:
        """Return the text that `train` prints about the fitted model, or "" if there is none."""
        return ""

    def to_stored_model(self) -> Self:
        """Return the model to save, without optional data that would take too much space in the file."""
        return self

    def gather_chunks(self, comm: Communicator) -> Iterator[tuple[str, slice, np.ndarray]]:
        """Gather on rank 0 the data of the model file that only other ranks store. Collective.

        Parameters
        ----------
        comm : Communicator
            The ranks that store the model. Every rank must exhaust the iterator.

        Returns
        -------
        iterator of (str, slice, ndarray)
            On rank 0, a dataset name, a slice of its rows and their values. Empty on the other ranks.
        """
        return iter(())

    @abstractmethod
    def write(self, file: h5py.File) -> None:
        """Write the attributes that the subclass adds. Not collective.

        Parameters
        ----------
        file : h5py.File
            The open model file, to which `write_model` has written the attributes of `Model`.
        """

    @classmethod
    @abstractmethod
    def read(cls, file: h5py.File, **base_fields: Any) -> Self:
        """Read a model of this subclass. Not collective.

        Parameters
        ----------
        file : h5py.File
            The open model file.
        **base_fields
            The attributes of `Model`, already read from `file`.

        Returns
        -------
        Model
            An instance of `cls`.
        """
