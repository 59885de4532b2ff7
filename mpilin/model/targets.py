"""Multi-target linear models, whose targets x features coefficients may exceed one rank's memory."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple, Self

import h5py
import numpy as np

from mpilin import registry
from mpilin.data.shard import Shard
from mpilin.errors import InputError
from mpilin.linalg.products import matvec
from mpilin.metrics.multilabel import get_positive_class
from mpilin.metrics.scoring import Prediction
from mpilin.model.components import read_dataset, write_datasets
from mpilin.model.linear import LinearModel, ResampleStatistics, read_uncertainty, write_uncertainty
from mpilin.model.model import Model
from mpilin.parallel.communicator import Communicator
from mpilin.problem.family import Family

CHUNK_CELLS = 1 << 20  # 8 MB: large enough for full throughput in matrix products and messages


class StoredCoef(NamedTuple):
    """A reference to the `coef` dataset of a model file, which is read on demand."""

    path: Path
    mtime_ns: int  # the file's modification time when the model was loaded
    feature_selection: np.ndarray | slice = slice(None)  # the features in use

    def read_rows(self, targets: slice) -> np.ndarray:
        """Return the coefficients of `targets`, or raise InputError if the file is unreadable or has changed."""
        try:
            with self.path.open("rb") as stream, h5py.File(stream) as file:
                if self.path.stat().st_mtime_ns != self.mtime_ns:
                    raise InputError(f"the model {self.path} changed while it was in use")
                return file["coef"][targets][:, self.feature_selection]
        except OSError as error:
            raise InputError(f"cannot read the model {self.path}: {error}") from None


@dataclass(kw_only=True)
class MultiTargetModel(Model):
    """One linear model per target, with the coefficients distributed over ranks or stored in a file.

    After a fit, `coef` holds this rank's range of targets; ranges may coincide across ranks or be empty. Every other
    array has one entry per target on every rank. `curve` is the mean over the targets.
    """

    coef: np.ndarray | StoredCoef  # targets x features
    first_target: int = 0  # index of the target in the first row of `coef`
    intercept: np.ndarray
    l1: np.ndarray
    l2: np.ndarray
    names: list[str] | None = None
    target_classes: np.ndarray | None = None  # targets x 2, for a classifier; a target with one class repeats it
    scores: dict[str, np.ndarray] = field(default_factory=dict)  # by metric; on held-out data, if there were any
    parameters: dict[str, float] = field(default_factory=dict)  # parameters of the loss
    # As in `LinearModel`, with a leading targets axis on all but `term`. A target without errors has an empty `kind`.
    inference: dict[str, np.ndarray] = field(default_factory=dict)
    resample: ResampleStatistics | None = None
    contrast_resample: ResampleStatistics | None = None

    @property
    def target_count(self) -> int:
        """The total number of targets, over all ranks."""
        return len(self.intercept)

    @property
    def family(self) -> Family:
        """The `Family` of the model's loss, with `parameters` applied."""
        return registry.get_family(self.name).with_parameters(self.parameters)

    @property
    def format_version(self) -> int:
        """The file format version, which is always 2 for a multi-target model."""
        return 2

    @property
    def is_multilabel(self) -> bool:
        """Whether the targets are binary label indicators with a common positive class."""
        return get_positive_class(self.target_classes) is not None

    def decode_classes(self) -> np.ndarray | None:
        """Return `target_classes` as in the training data: numbers, or strings if any target had string labels."""
        if self.target_classes is None:
            return None
        classes = self.target_classes
        target_metadata = self.features.targets
        if (classes == np.round(classes)).all():
            classes = classes.astype(np.int64)
        if not (target_metadata and target_metadata.classes):
            return classes
        class_names_by_target = (
            target_metadata.classes.get(self.get_target_name(target)) for target in range(self.target_count)
        )
        pairs = zip(classes.tolist(), class_names_by_target, strict=True)
        return np.array(
            [
                [class_names[min(int(code), len(class_names) - 1)] if class_names else str(code) for code in codes]
                for codes, class_names in pairs
            ]
        )

    def get_target_name(self, target: int) -> str:
        """Return the name of the target with index `target`, or that index as a string if there are no names."""
        return self.names[target] if self.names else str(target)

    def _get_local_targets(self) -> range:
        return (
            range(self.target_count)
            if isinstance(self.coef, StoredCoef)
            else range(self.first_target, self.first_target + len(self.coef))
        )

    def _split_targets(self, targets: range, row_count: int = 0) -> Iterator[slice]:
        chunk_size = max(1, CHUNK_CELLS // max(self.features.count, row_count, 1))
        return (slice(start, min(start + chunk_size, targets.stop)) for start in targets[::chunk_size])

    def load_coef(self, targets: slice) -> np.ndarray:
        """Return the float64 coefficients of `targets`, which must be in the file or in this rank's range."""
        if isinstance(self.coef, StoredCoef):
            return self.coef.read_rows(targets)
        return np.asarray(self.coef[targets.start - self.first_target : targets.stop - self.first_target], np.float64)

    def iterate_chunks(self, row_count: int = 0) -> Iterator[tuple[slice, np.ndarray]]:
        """Return an iterator of (target slice, coefficients) over this rank's targets.

        A chunk's coefficients, and its margins for `row_count` rows, are each limited to about `CHUNK_CELLS` values.
        """
        return (
            (targets, self.load_coef(targets)) for targets in self._split_targets(self._get_local_targets(), row_count)
        )

    def _iterate_chunk_owners(self, comm: Communicator) -> Iterator[tuple[int, slice]]:
        """Yield (rank, target slice) once for each chunk, with the lowest rank that stores it. Collective."""
        ranges = comm.allgather(self._get_local_targets())
        next_target = 0
        for rank in sorted(range(comm.size), key=lambda rank: ranges[rank].start):
            rank_targets = ranges[rank]
            if rank_targets and rank_targets.stop > next_target:
                assert rank_targets.start <= next_target, "no rank stores the coefficients of some targets"
                yield from ((rank, targets) for targets in self._split_targets(range(next_target, rank_targets.stop)))
                next_target = rank_targets.stop
        assert next_target == self.target_count, "no rank stores the coefficients of some targets"

    def broadcast_chunks(self, comm: Communicator) -> Iterator[tuple[slice, np.ndarray]]:
        """Yield (target slice, coefficients) for all targets on every rank, one chunk at a time. Collective."""
        for rank, targets in self._iterate_chunk_owners(comm):
            shape = (targets.stop - targets.start, self.features.count)
            buffer = np.ascontiguousarray(self.load_coef(targets)) if rank == comm.rank else np.empty(shape)
            yield targets, comm.broadcast_array(buffer, rank)

    def gather_global_model(self, comm: Communicator | None = None) -> Self:
        """Return the model with all of `coef` in memory. Collective if `coef` is distributed, as after a fit."""
        coef = np.empty((self.target_count, self.features.count))
        for targets, chunk in self.broadcast_chunks(comm or Communicator()):
            coef[targets] = chunk
        return replace(self, coef=coef, first_target=0)

    def _extract_inference(self, target: int) -> dict[str, np.ndarray]:
        if not (self.inference and self.inference["kind"][target]):
            return {}
        table = {name: values if name == "term" else values[target] for name, values in self.inference.items()}
        return {name: values for name, values in table.items() if values.ndim or name == "kind" or not np.isnan(values)}

    def extract_target_model(self, target: int) -> LinearModel:
        """Return the `LinearModel` of the target with index `target`, which must be available on this rank."""
        classes = self.decode_classes()
        target_slice = slice(target, target + 1)
        resample, contrast_resample = (
            statistics and ResampleStatistics(*(array[target_slice] for array in statistics))
            for statistics in (self.resample, self.contrast_resample)
        )
        return LinearModel(
            name=self.name,
            features=self.features,
            classes=None if classes is None else classes[target],
            coef=self.load_coef(target_slice),
            intercept=self.intercept[target_slice],
            parameters=self.parameters,
            training=self.training,
            origin=self.origin,
            inference=self._extract_inference(target),
            resample=resample,
            contrast_resample=contrast_resample,
        )

    def drop_features(self, is_absent: np.ndarray, means: np.ndarray) -> Self:
        """Return the model without the `is_absent` coefficients, whose effect at `means` moves to the intercepts."""
        shifts = np.concatenate([coef[:, is_absent] @ means[is_absent] for _, coef in self.iterate_chunks()])
        coef = (
            self.coef._replace(feature_selection=~is_absent)
            if isinstance(self.coef, StoredCoef)
            else self.coef[:, ~is_absent]
        )
        return replace(self, coef=coef, intercept=self.intercept + shifts)

    def compute_chunk_margins(self, shard: Shard, targets: slice, coef: np.ndarray) -> np.ndarray:
        """Return the rows x `targets` margins of `shard`, given those targets' coefficients `coef`."""
        margins = matvec(shard.X, coef.T)
        margins += self.intercept[targets]
        if shard.offset is not None:
            margins += shard.offset[:, None]
        return margins

    def compute_probabilities(self, margins: np.ndarray) -> np.ndarray | None:
        """Return the probability of each target's second class at `margins`, or None if the loss has none."""
        compute_class_probabilities = self.family.compute_probabilities
        return (
            None
            if compute_class_probabilities is None
            else compute_class_probabilities(margins.ravel(), None)[:, 1].reshape(margins.shape)
        )

    def predict_from_margins(self, targets: slice, margins: np.ndarray, threshold: float | None = None) -> Prediction:
        """Return the predictions for the rows x `targets` array `margins`.

        For a classifier, `values` holds class values, not indices, and `probability` is that of the second class.
        """
        if self.target_classes is None:
            return Prediction(self.family.compute_mean(margins), score=margins)
        probability = self.compute_probabilities(margins)
        is_second_class = (
            margins > (threshold or 0.0) if probability is None or threshold is None else probability > threshold
        )
        classes = self.target_classes[targets]
        return Prediction(np.where(is_second_class, classes[:, 1], classes[:, 0]), probability, margins)

    def compute_margins(self, shard: Shard) -> np.ndarray:
        """Return the rows x targets margins of `shard`. All targets must be available on this rank."""
        assert len(self._get_local_targets()) == self.target_count
        return np.hstack([self.compute_chunk_margins(shard, *chunk) for chunk in self.iterate_chunks()])

    def predict(self, shard: Shard, threshold: float | None = None) -> Prediction:
        """Return the predictions for all rows of `shard` and all targets, as rows x targets arrays."""
        return self.predict_from_margins(slice(None), self.compute_margins(shard), threshold)

    def gather_chunks(self, comm: Communicator) -> Iterator[tuple[str, slice, np.ndarray]]:
        """Yield on rank 0 the chunks of `coef` that only other ranks store. Collective."""
        for rank, targets in self._iterate_chunk_owners(comm):
            if comm.rank == 0 and rank:
                yield "coef", targets, comm.sendrecv(np.empty((0, 0)), rank, rank)
            elif comm.rank == rank and rank:
                comm.sendrecv(self.load_coef(targets), 0, 0)

    def write(self, file: h5py.File) -> None:
        """Write the per-target arrays and this rank's rows of `coef`; mark `file` incomplete if rows are missing."""
        coef = file.create_dataset("coef", (self.target_count, self.features.count), np.float64)
        for targets, chunk in self.iterate_chunks():
            coef[targets] = chunk
        if len(self._get_local_targets()) < self.target_count:
            file.attrs["incomplete"] = True
        file.update(intercept=self.intercept, l1=self.l1, l2=self.l2)
        write_datasets(targets := file.create_group("targets"), names=self.names, classes=self.target_classes)
        write_datasets(targets.create_group("scores"), **self.scores)
        write_uncertainty(file, self.inference, self.resample, self.contrast_resample)
        if self.parameters:
            file.create_group("parameters").attrs.update(self.parameters)

    @classmethod
    def read(cls, file: h5py.File, **base_fields: Any) -> Self:
        """Return the multi-target model stored in `file`, with `coef` as a `StoredCoef` that is read on demand."""
        path = Path(file.filename).resolve()
        group = file["targets"]
        return cls(
            coef=StoredCoef(path, path.stat().st_mtime_ns),
            **{name: file[name][:] for name in ("intercept", "l1", "l2")},
            names=read_dataset(group["names"]).tolist() if "names" in group else None,
            target_classes=read_dataset(group["classes"]) if "classes" in group else None,
            scores={name: values[:] for name, values in group["scores"].items()},
            parameters=dict(file["parameters"].attrs) if "parameters" in file else {},
            **read_uncertainty(file),
            **base_fields,
        )
