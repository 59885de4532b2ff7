"""Standard errors and bootstrap summaries of each target, equal to those of its single-target fit."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace

import h5py
import numpy as np

from mpilin.data.labels import Labels
from mpilin.data.shard import Shard
from mpilin.errors import InputError
from mpilin.fit.linear.fitter import build_linear_model
from mpilin.fit.linear.identification import CollinearityDetector
from mpilin.fit.linear.model_set import ModelSet, SolverSetup
from mpilin.fit.linear.solution import Solution, find_worst_status
from mpilin.fit.resample import draw_entries, find_non_estimable
from mpilin.fit.run import Arrays
from mpilin.inference import covariance
from mpilin.inference.resample_summary import RefitTable
from mpilin.linalg.columns import zero_columns
from mpilin.linalg.reshape import transpose_block
from mpilin.logger import log
from mpilin.model.contrasts import choose_references
from mpilin.model.linear import ResampleStatistics
from mpilin.model.table import INFERENCE_COLUMNS
from mpilin.model.targets import MultiTargetModel
from mpilin.solvers.path_solver import ModelEntry, build_objectives

_INFERENCE_SCALARS = ("deviance", "aic", "degrees_of_freedom", "rows", "dispersion", "clusters")
_COVARIANCE_TYPES = (b"", b"model", b"robust", b"clustered")  # the first marks a target without standard errors


@contextmanager
def suppress_target_warnings() -> Iterator[None]:
    """Discard the warnings of single-target code, which would repeat for each target without naming it."""

    def is_retained(record: logging.LogRecord) -> bool:
        return record.module not in ("wald", "identification")

    log.addFilter(is_retained)
    try:
        yield
    finally:
        log.removeFilter(is_retained)


class TargetUncertainty:
    """The results of `--standard-errors` and `--resample`, for the targets of one group of ranks.

    Parameters
    ----------
    setup : SolverSetup
        The group's data and solvers.
    shard : Shard
        The training data, whose X is not used.
    is_dropped : ndarray of shape (feature_count,) or None
        The columns that are collinear on all rows; None in a penalised fit.
    clusters, unit_ids : ndarray or None
        Each row's cluster, as `compute_inference` takes it, and its sampling unit, as a row vector of `setup.problem`.
    level_counts : ndarray or None
        `TrainingStatistics.counts`, which determines the reference levels.
    """

    def __init__(
        self,
        setup: SolverSetup,
        shard: Shard,
        is_dropped: np.ndarray | None,
        clusters: np.ndarray | None,
        unit_ids: np.ndarray | None,
        level_counts: np.ndarray | None,
    ) -> None:
        self._setup = setup
        self._options = options = setup.problem.options
        self._shard = shard
        self._is_dropped = is_dropped
        self._clusters = clusters
        self._unit_ids = unit_ids
        references = choose_references(shard.features, level_counts) if options.resample else []
        self._references = [reference for reference in references if reference.feature_index is not None]
        feature_count = shard.features.count
        self.shapes: dict[str, tuple[int, ...]] = {}  # of each result, per target
        if options.standard_errors:
            self.shapes |= dict.fromkeys(INFERENCE_COLUMNS, (feature_count + (options.intercept != "none"),))
            self.shapes |= dict.fromkeys((*_INFERENCE_SCALARS, "kind"), ())
        if options.resample:
            self.shapes["resample"] = (1 + bool(self._references), len(ResampleStatistics._fields), feature_count)

    def _drop_collinear_columns(self, setup: SolverSetup) -> tuple[SolverSetup, np.ndarray]:
        """Return `setup` with zeros in the columns that are collinear on its labelled rows, and their mask."""
        problem = setup.problem
        matrix = problem.matrix
        labels = problem.labels
        if setup.spec.statistics.is_packed:  # the detector takes the rows that this rank read
            first_row = self._shard.first_row
            labels = labels.map_row_vectors(lambda vector: vector[first_row : first_row + self._shard.local_row_count])
        detector = CollinearityDetector(matrix.comm, self._shard, labels, self._options)
        column_mask = detector.find_collinear_columns(matrix)
        if np.array_equal(detector.is_dropped, self._is_dropped):  # type: ignore[arg-type]
            return setup, detector.is_dropped
        block = zero_columns(matrix.get_row_major_block(), column_mask, False)
        block = transpose_block(block) if matrix.is_column_major else block
        matrix = type(matrix)(matrix.comm, block, matrix.layout, matrix.feature_ids, matrix.feature_count)
        return setup._replace(problem=replace(problem, matrix=matrix)), detector.is_dropped

    def _compute_inference(self, setup: SolverSetup, solution: Solution, is_dropped: np.ndarray) -> Arrays:
        problem = setup.problem
        features = self._shard.features
        (objective,) = build_objectives(problem, [ModelEntry(problem.labels.values, problem.labels.weight)])
        coefficients = solution.step.to_coefficients(features.count)
        point = objective.evaluate_point(*problem.to_parameters(coefficients, objective.loss))
        model = build_linear_model(problem, features, solution.step)
        table = covariance.compute_inference(problem, point, model, is_dropped, self._clusters)
        table["kind"] = np.array(_COVARIANCE_TYPES.index(table["kind"].item()))
        return {name: values for name, values in table.items() if name != "term"}

    def _summarise_refits(self, setup: SolverSetup, l1: float, l2: float) -> tuple[np.ndarray, list[Solution]]:
        indices = range(self._options.resample or 0)
        solutions = []
        non_estimable = []
        for start in indices[:: setup.batch_size]:
            entries = [
                draw_entries(setup, self._unit_ids, index)[0] for index in indices[start : start + setup.batch_size]
            ]
            results = ModelSet(setup, entries).solve(dict.fromkeys(range(len(entries)), (l1, l2)))
            for index, entry in enumerate(entries):
                solutions.append(results[index].solution)
                non_estimable.append(find_non_estimable(setup.problem, self._shard, entry.weight, self._references))
        table = RefitTable([solution.step for solution in solutions], non_estimable, (1, self._shard.features.count))
        summaries = [table.compute_summary(), *([table.compute_summary(self._references)] if self._references else [])]
        return np.array(summaries)[:, :, 0], solutions

    def compute_target_results(
        self, values: np.ndarray, weight: np.ndarray, solution: Solution, l1: float, l2: float, is_trivial: bool
    ) -> tuple[Solution, Arrays]:
        """Return one target's solution, and its results by the names in `shapes`. Collective in the group.

        `solution` is refitted if the rows of positive `weight` identify fewer columns, and takes its refits' worst
        status. A result that does not exist is NaN.
        """
        results = {name: np.full(shape, np.nan) for name, shape in self.shapes.items()}
        problem = self._setup.problem
        comm = problem.matrix.row_comm
        if not comm.allreduce_sum(weight.sum()):
            return solution, results
        shared_labels = problem.labels
        frequency_weights = shared_labels.frequency_weights
        labels = Labels(
            values.astype(shared_labels.values.dtype),
            np.ascontiguousarray(weight),
            shared_labels.classes,
            weight_type=shared_labels.weight_type,
            frequency_weights=None if frequency_weights is None else frequency_weights * (weight > 0),
        )
        setup = self._setup._replace(problem=replace(problem, labels=labels))
        is_dropped = self._is_dropped
        # Too few rows or clusters for this target. The error is raised on all ranks of this group only.
        with suppress(InputError):
            if is_dropped is not None and comm.allreduce_max(((weight > 0) != (shared_labels.weight > 0)).any()):
                setup, is_dropped = self._drop_collinear_columns(setup)
                if setup.problem.matrix is not problem.matrix and not is_trivial:
                    solution = ModelSet(setup, [ModelEntry(labels.values, labels.weight)]).solve({0: (l1, l2)})[0][0]
            is_converged = solution.convergence.status == "converged"
            if self._options.resample:
                results["resample"], refits = self._summarise_refits(setup, l1, l2)
                statuses = [item.convergence for item in (solution, *refits)]
                solution = solution._replace(convergence=find_worst_status(statuses))
            if self._options.standard_errors and is_converged and not is_trivial:
                assert is_dropped is not None
                results |= self._compute_inference(setup, solution, is_dropped)
        return solution, results

    def store_results(self, model: MultiTargetModel, results: Arrays) -> None:
        """Set the fields of `model` from all targets' `results`, whose first axis is the targets."""
        if self._options.resample:
            model.resample, *contrasts = (
                ResampleStatistics(*arrays) for arrays in np.moveaxis(results["resample"], 0, 2)
            )
            model.contrast_resample = contrasts[0] if contrasts else None
        if self._options.standard_errors:
            names = ["(intercept)"] * (self._options.intercept != "none")
            names += map(model.features.get_name, range(model.features.count))
            terms = np.array([name.encode() for name in names], np.bytes_)
            model.inference = {
                "term": terms.astype(h5py.string_dtype("utf-8", terms.itemsize)),
                "kind": np.array(_COVARIANCE_TYPES)[np.nan_to_num(results["kind"]).astype(np.int64)],
                **{name: results[name] for name in INFERENCE_COLUMNS},
                **{name: results[name] for name in _INFERENCE_SCALARS if not np.isnan(results[name]).all()},
            }
