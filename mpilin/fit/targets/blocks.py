"""Fitting and held-out scoring of a block of targets, at given penalties, in one group of ranks."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

from mpilin.data.labels import Labels
from mpilin.errors import InputError
from mpilin.fit.linear.model_set import ModelSet, SolverSetup, find_trivial_intercept
from mpilin.fit.linear.solution import CONVERGED, Solution
from mpilin.fit.scheduling.groups import RankGroups
from mpilin.fit.selection import folds, penalty_grid
from mpilin.fit.targets.normal_equations import compute_gram_lambda_max
from mpilin.linalg.products import matvec
from mpilin.linalg.storage.blocks import Block
from mpilin.linalg.vectors import compute_column_dots, sum_columns
from mpilin.metrics.multitarget import TargetBlockScorer, TargetColumns, compute_regression_scores
from mpilin.parallel import threads
from mpilin.parallel.memory import trim_heap
from mpilin.problem.coefficients import Coefficients, PathStep
from mpilin.problem.problem import Problem
from mpilin.solvers.batch.gram import (
    FoldColumnSums,
    FoldLabelSums,
    HeldOutSums,
    LabelSums,
    NormalEquations,
    Spectrum,
    compute_held_out_forms,
    compute_ridge_sums,
)
from mpilin.solvers.path_solver import ModelEntry

_MIN_DIVISOR_FRACTION = 1e-9  # of the objective at w = 0; bounds the relative gap's divisor, so exact fits converge
_MAX_CLOSE_PAIRS_PER_EIGENVALUE = 20  # up to this, the matrix of close eigenvalue pairs is stored as sparse

Scores = dict[str, np.ndarray]


class ValidationTargets(NamedTuple):
    """The validation set's features, offsets and labels for a block of targets."""

    X: Block
    offset: np.ndarray | None
    columns: TargetColumns


class GramAccuracyError(Exception):
    """Gram matrices are too inaccurate for the targets in `target_mask`. Raised on all ranks of a group."""

    def __init__(self, target_mask: np.ndarray) -> None:
        self.target_mask = target_mask


class TargetBlock(ABC):
    """A block of targets that one group of ranks fits together.

    Held-out scoring takes penalties as steps x targets, and returns scores as folds x steps x targets. Every method is
    collective in the group.
    """

    fallback_count = 0  # models that fell back to their own SolverLoop

    def __init__(
        self,
        setup: SolverSetup,
        columns: TargetColumns,
        validation: ValidationTargets | None,
        initial_parameters: np.ndarray | None,
    ) -> None:
        self._initial_parameters = initial_parameters  # of --init, as `load_initial_targets` returns them
        self.setup = setup
        self.problem = setup.problem
        self.columns = columns
        self._validation = validation
        self.target_count = columns.values.shape[1]
        self.comm = setup.problem.matrix.row_comm

    @property
    def is_trivial(self) -> np.ndarray:
        """A mask of the targets whose models have only an intercept."""
        return np.zeros(self.target_count, bool)

    def compute_objective_constant(self, target: int) -> float:
        """Return the constant by which the reported objective of `target` exceeds the minimised one."""
        compute_constant = self.problem.family.compute_constant
        return (
            self.comm.allreduce_sum(
                compute_constant(self.problem.family, *(array[:, target] for array in self.columns))
            )
            if compute_constant
            else 0.0
        )

    @abstractmethod
    def compute_lambda_max(self) -> np.ndarray:
        """Return the first penalty of each target's path."""

    @abstractmethod
    def fit(self, l1: np.ndarray, l2: np.ndarray, is_requested: np.ndarray) -> tuple[list[Solution | None], np.ndarray]:
        """Fit all rows at one `l1` and `l2` per target; return the solutions and the margins (rows x targets).

        Only the solutions of the targets in `is_requested` are valid.
        """

    @abstractmethod
    def _compute_fold_weights(self) -> np.ndarray: ...

    @abstractmethod
    def _compute_fold_scores(self, l1: np.ndarray, l2: np.ndarray, is_requested: np.ndarray) -> Scores: ...

    @cached_property
    def scorer(self) -> TargetBlockScorer:
        """The scorer whose reference labels are the validation set's or, without one, the training set's."""
        columns = self._validation.columns if self._validation else self.columns
        return TargetBlockScorer(self.comm, self.problem.family, self.problem.options.score, columns)

    @cached_property
    def held_out_weights(self) -> np.ndarray:
        """The total held-out weight, as folds x targets. A validation set counts as one fold."""
        return (
            self.comm.allreduce_sum_inplace(sum_columns(self._validation.columns.weight))[None]
            if self._validation
            else self._compute_fold_weights()
        )

    def compute_validation_margins(self, coef: np.ndarray, intercept: np.ndarray) -> np.ndarray:
        """Return the margins (validation rows x targets) for `coef` (targets x features) and `intercept`."""
        assert self._validation is not None
        X, offset, _ = self._validation
        margins = matvec(X, coef.T) + intercept + (0 if offset is None else offset[:, None])
        return self.problem.matrix.column_comm.allgatherv(margins)

    def _fit_coefficients(
        self, l1: np.ndarray, l2: np.ndarray, is_requested: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        coef = np.zeros((self.target_count, self.problem.feature_count))
        intercept = np.zeros(self.target_count)
        for target, solution in enumerate(self.fit(l1, l2, is_requested)[0]):
            if solution:
                coef[target, solution.step.indices] = solution.step.values
                intercept[target] = solution.step.intercept[0]
        return coef, intercept

    def score_held_out(self, l1: np.ndarray, l2: np.ndarray, is_requested: np.ndarray) -> Scores:
        """Return each held-out score as folds x steps x targets, with NaN for targets outside `is_requested`."""
        if validation := self._validation:
            step_scores = defaultdict(list)
            for penalties in zip(l1, l2, strict=True):
                margins = self.compute_validation_margins(*self._fit_coefficients(*penalties, is_requested))
                for name, values in self.scorer.compute_scores(validation.columns, margins).items():
                    step_scores[name].append(values)
            scores = {name: np.array([steps]) for name, steps in step_scores.items()}
        else:
            scores = self._compute_fold_scores(l1, l2, is_requested)
        return {
            name: self.comm.broadcast_if_heterogeneous(np.where(is_requested, table, np.nan))
            for name, table in scores.items()
        }


class IterativeBlock(TargetBlock):
    """A block fitted by iterative solvers. Each target has the same folds as in a single-target fit."""

    # Classifiers only: targets x rows at the last cross-validated step, and NaN for a row in no fold.
    out_of_fold_margins: np.ndarray

    def __init__(
        self,
        setup: SolverSetup,
        columns: TargetColumns,
        validation: ValidationTargets | None,
        initial_parameters: np.ndarray | None,
        groups: np.ndarray | None,
    ) -> None:
        super().__init__(setup, columns, validation, initial_parameters)
        self._groups = groups
        dtype = np.int64 if self.problem.family.is_classifier else np.float64
        self._values = columns.values.T.astype(dtype, order="C")
        self._weights = list(columns.weight.T.copy())
        has_shared_weight = self.comm.allreduce_min_inplace(
            (columns.weight == self.problem.labels.weight[:, None]).all(axis=0).astype(np.int64)
        )
        for target in np.flatnonzero(has_shared_weight):  # one array object, so that they share cached penalty scales
            self._weights[target] = self.problem.labels.weight
        self._full_set = ModelSet(setup, list(map(self._build_entry, range(self.target_count), self._weights)))

    def _build_entry(self, target: int, weight: np.ndarray) -> ModelEntry:
        values = self._values[target]
        entry = ModelEntry(values, weight, trivial_intercept=find_trivial_intercept(self.problem, values, weight))
        if self._initial_parameters is None or not (parameters := self._initial_parameters[target]).any():
            return entry
        coefficients = Coefficients(parameters[None, :-1], parameters[-1:])
        return entry._replace(initial_step=PathStep.from_coefficients(coefficients))

    @property
    def is_trivial(self) -> np.ndarray:
        """A mask of the targets for which `find_trivial_intercept` found an intercept-only model."""
        return np.array([member.trivial_intercept is not None for member in self._full_set.entries])

    def compute_lambda_max(self) -> np.ndarray:
        """Return the first penalty of each target's path, or 0 for an intercept-only target."""

        def compute_target_lambda_max(target: int) -> float:
            return penalty_grid.compute_lambda_max([self._full_set.get_objective(target)], self.problem.options)

        return np.array(
            [
                0.0 if is_trivial else compute_target_lambda_max(target)
                for target, is_trivial in enumerate(self.is_trivial)
            ]
        )

    def _solve_set(
        self, model_set: ModelSet, l1: np.ndarray, l2: np.ndarray, is_requested: np.ndarray
    ) -> tuple[list[Solution | None], np.ndarray]:
        previous_fallback_count = model_set.fallback_count
        results = model_set.solve(
            {index: (float(l1[index]), float(l2[index])) for index in np.flatnonzero(is_requested).tolist()}
        )
        self.fallback_count += model_set.fallback_count - previous_fallback_count
        margins = np.zeros((len(model_set.entries), len(self.columns.values)))
        for index, result in results.items():
            margins[index] = result.margins
        return [results[index].solution if index in results else None for index in range(len(margins))], margins.T

    def fit(self, l1: np.ndarray, l2: np.ndarray, is_requested: np.ndarray) -> tuple[list[Solution | None], np.ndarray]:
        """Solve the targets in `is_requested` as a `ModelSet`; the others get None and zero margins."""
        return self._solve_set(self._full_set, l1, l2, is_requested)

    @cached_property
    def _fold_indices(self) -> np.ndarray:
        """Each row's fold, as targets x rows.

        A target with fewer rows than folds has -1 throughout, and is fitted at its largest penalty.
        """
        options = self.problem.options
        fold_indices = np.full(self._values.shape, -1, np.int16)
        for target, (values, weight) in enumerate(zip(self._values, self._weights, strict=True)):
            labels = Labels(values, weight, self.problem.labels.classes)
            with suppress(InputError):
                fold_indices[target] = folds.assign_folds(
                    self.comm, self._groups, labels, options.cv or 0, options.seed
                )
        return fold_indices

    def _compute_fold_weights(self) -> np.ndarray:
        pairs = zip(self._fold_indices, self._weights, strict=True)
        fold_count = self.problem.options.cv or 0
        weights_by_target = [
            np.bincount(fold_indices + 1, weight, fold_count + 1)[1:] for fold_indices, weight in pairs
        ]
        return self.comm.allreduce_sum_inplace(np.array(weights_by_target, np.float64)).T

    @cached_property
    def _fold_set(self) -> ModelSet:
        """The batch of all fold models. A target's folds are adjacent, because their solutions are similar."""
        members = []
        shared_weights = dict[int, np.ndarray]()
        for target, (weight, fold_indices) in enumerate(zip(self._weights, self._fold_indices, strict=True)):
            can_share_weight = weight is self.problem.labels.weight and not self.problem.family.is_classifier
            for fold in range(len(self.held_out_weights)):
                train_weight = np.where(fold_indices == fold, 0, weight)
                member = self._build_entry(
                    target, shared_weights.setdefault(fold, train_weight) if can_share_weight else train_weight
                )
                members.append(
                    member._replace(row_counts=fold_indices != fold) if self.problem.imputed_cells else member
                )
        return ModelSet(self.setup, members)

    def _compute_fold_scores(self, l1: np.ndarray, l2: np.ndarray, is_requested: np.ndarray) -> Scores:
        fold_count = len(self.held_out_weights)
        scores = defaultdict(list)
        penalty_scales = np.nan_to_num(1 - self.held_out_weights / self.held_out_weights.sum(axis=0), nan=1).T
        is_requested = np.repeat(is_requested & self.held_out_weights.any(axis=0), fold_count)
        for penalties in zip(l1, l2, strict=True):
            fold_l1, fold_l2 = ((penalty[:, None] * penalty_scales).ravel() for penalty in penalties)
            margins = self._solve_set(self._fold_set, fold_l1, fold_l2, is_requested)[1]
            for fold in range(fold_count):
                test_columns = self.columns._replace(
                    weight=np.where(fold == self._fold_indices.T, self.columns.weight, 0)
                )
                for name, values in self.scorer.compute_scores(
                    test_columns, np.ascontiguousarray(margins[:, fold::fold_count])
                ).items():
                    scores[name].append(values)
        if self.problem.family.is_classifier:
            margins_by_fold = margins.T.reshape(self.target_count, fold_count, len(margins))
            held_out_margins = np.take_along_axis(margins_by_fold, self._fold_indices[:, None], axis=1)[:, 0]
            self.out_of_fold_margins = np.where(self._fold_indices >= 0, held_out_margins, np.nan)
        return {name: np.reshape(rows, (len(l1), fold_count, -1)).swapaxes(0, 1) for name, rows in scores.items()}


class SharedGrams(NamedTuple):
    """The Gram matrices and factorisations shared by all targets that have no missing value."""

    fold_sums: FoldColumnSums
    fold_indices: np.ndarray  # of the group's rows
    full_system: NormalEquations
    fold_systems: list[NormalEquations]  # one per fold, on its training rows
    held_out_forms: list[tuple[np.ndarray, np.ndarray | csr_array]]  # ridge only: each fold's `compute_held_out_forms`


def build_shared_grams(
    groups: RankGroups, problem: Problem, fold_indices: np.ndarray | None, stack: ExitStack
) -> SharedGrams | None:
    """Compute the `SharedGrams` of `problem`, which is distributed over all ranks. Collective.

    Returns None if centring the columns of a fold would lose too much precision.
    """
    comm = groups.world
    fold_count = problem.options.cv or 0
    feature_count = problem.matrix.feature_count
    fold_indices = np.zeros(problem.matrix.local_row_count, np.int64) if fold_indices is None else fold_indices
    fold_sums = FoldColumnSums(problem, fold_indices, max(fold_count, 1))
    *fold_systems, full_system = all_systems = [
        *map(fold_sums.build_system, range(fold_count)),
        fold_sums.build_system(None),
    ]
    if comm.allreduce_max(not all(system.is_accurate for system in all_systems)):
        return None
    forms: list[tuple[np.ndarray, np.ndarray | csr_array]] = []
    if not problem.options.has_l1:  # the ranks divide the eigendecompositions, and each host stores one copy
        start, stop = threads.compute_even_bounds(len(all_systems), comm.size)[comm.rank : comm.rank + 2]
        local_factors = np.zeros((stop - start, 2 * feature_count + 1, feature_count))
        sparse_forms: dict[int, csr_array] = {}
        dense_forms: dict[int, np.ndarray] = {}

        def release_grams(fold: int) -> None:
            if fold < fold_count:  # ridge needs only a fold's factors
                fold_sums.release_gram(fold)
                fold_systems[fold].gram = np.zeros((0, 0))
            trim_heap()

        fold_sums.release_gram(None)
        for fold in (*range(start), *range(stop, fold_count)):
            release_grams(fold)

        def factorize_system(index: int) -> None:
            spectrum = all_systems[start + index].spectrum
            del all_systems[start + index].spectrum
            local_factors[index, -1], local_factors[index, :feature_count] = spectrum
            if start + index < fold_count:
                separated_form, close_form = compute_held_out_forms(spectrum, fold_sums.by_fold[start + index])
                local_factors[index, feature_count:-1] = separated_form
                if np.count_nonzero(close_form) <= _MAX_CLOSE_PAIRS_PER_EIGENVALUE * feature_count:
                    sparse_forms[start + index] = csr_array(close_form)
                else:
                    dense_forms[start + index] = close_form
            release_grams(start + index)

        threads.run_partitions(factorize_system, len(local_factors))
        all_factors = stack.enter_context(comm.allgatherv_shared(local_factors))
        sparse_forms = {fold: form for rank_forms in comm.allgather(sparse_forms) for fold, form in rank_forms.items()}
        local_forms = np.empty((len(dense_forms), feature_count, feature_count))
        for index, fold in enumerate(sorted(dense_forms)):
            local_forms[index] = dense_forms.pop(fold)
        shared_forms = iter(stack.enter_context(comm.allgatherv_shared(local_forms)))
        for system, factors in zip(all_systems, all_factors, strict=True):
            system.spectrum = Spectrum(factors[-1], factors[:feature_count])
        forms = [
            (all_factors[fold, feature_count:-1], sparse_forms[fold] if fold in sparse_forms else next(shared_forms))
            for fold in range(fold_count)
        ]
    return SharedGrams(fold_sums, groups.allgather_rows(fold_indices), full_system, fold_systems, forms)


class GramBlock(TargetBlock):
    """A block solved from Gram matrices: least squares on non-constant targets with no missing value."""

    def __init__(
        self,
        setup: SolverSetup,
        columns: TargetColumns,
        validation: ValidationTargets | None,
        initial_parameters: np.ndarray | None,
        grams: SharedGrams,
    ) -> None:
        super().__init__(setup, columns, validation, initial_parameters)
        self._grams = grams
        self._fold_label_sums = FoldLabelSums(grams.fold_sums, self.problem, grams.fold_indices, columns.values)
        self._full_sums = grams.full_system.center_label_sums(self._fold_label_sums.compute_train_sums(None))
        initial_w = np.zeros(self._full_sums.cross.shape)
        if initial_parameters is not None:  # a penalised intercept is the last feature
            initial_w += initial_parameters.T[: len(initial_w)] * (grams.full_system.gram.diagonal() > 0)[:, None]
        self._latest_w: dict[int | None, np.ndarray] = defaultdict(initial_w.copy)

    def _require_accuracy(self, is_accurate: np.ndarray) -> None:
        if not (is_accurate := self.comm.broadcast_if_heterogeneous(is_accurate)).all():
            raise GramAccuracyError(~is_accurate)

    def compute_lambda_max(self) -> np.ndarray:
        """Return the first penalty of each target's path, without reading X."""
        return self.comm.broadcast_if_heterogeneous(
            compute_gram_lambda_max(self.problem.options, self._grams.full_system, self._full_sums)
        )

    def _solve_full_system(self, l1: np.ndarray, l2: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return `w` (features x targets) and the intercepts, fitted to all rows."""
        system = self._grams.full_system
        label_sums = self._full_sums
        if l1.any():
            w = self._latest_w[None] = system.solve(label_sums, self._latest_w[None], l1, l2, self.setup.tol / 2).w
        else:
            self._require_accuracy(system.spectrum.is_accurate(l2))
            w = system.spectrum.solve(label_sums.cross, l2)
        return self.comm.broadcast_if_heterogeneous(w), self.comm.broadcast_if_heterogeneous(
            self._fold_label_sums.compute_intercepts(w, label_sums.sums - system.means @ w)
        )

    def _fit_coefficients(
        self, l1: np.ndarray, l2: np.ndarray, is_requested: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        if l1.any() or self.problem.options.intercept == "penalized":
            return super()._fit_coefficients(l1, l2, is_requested)
        w, intercept = self._solve_full_system(l1, l2)
        return w.T, (intercept - self.problem.compute_margin_shift(w.T)).astype(np.float64)

    def fit(self, l1: np.ndarray, l2: np.ndarray, is_requested: np.ndarray) -> tuple[list[Solution | None], np.ndarray]:
        """Solve the normal equations, and verify the duality gap on X; raise `GramAccuracyError` if it is too large."""
        system = self._grams.full_system
        problem = self.problem
        (w, intercept) = self._solve_full_system(l1, l2)
        weight = problem.labels.weight
        shift = problem.compute_margin_shift(w.T)
        intercept = ((intercept - shift).astype(np.float64) + shift).astype(np.float64)  # as it will be stored
        margins = problem.matrix.matvec(w)
        margins += intercept if problem.offset is None else intercept + problem.offset[:, None]
        loss_derivative = margins - self.columns.values
        derivative_sum, weight_sum = self.comm.allreduce_sums(weight @ loss_derivative, weight.sum())
        # With a free intercept, the dual point must have mean 0.
        mean_residual = derivative_sum / weight_sum if problem.has_free_intercept else np.zeros(self.target_count)
        loss_derivative -= mean_residual
        loss = self.comm.allreduce_sum_inplace(np.einsum("i,ik,ik->k", weight, loss_derivative, loss_derivative)) / 2
        loss_derivative *= weight[:, None]
        gradient = problem.matrix.transpose_matvec(loss_derivative)
        intercept_gap = weight_sum * mean_residual**2 / 2
        value, gap = system.compute_value_and_gap(w, gradient, loss, l1, l2)
        # The Newton decrement gives the exact suboptimality for least squares.
        if not (is_penalised := bool(l1.any() or l2.any())):
            gap = compute_column_dots(gradient, system.spectrum.solve(gradient, l2)) / 2
        value, divisor = (
            value + intercept_gap,
            np.maximum(value + intercept_gap, _MIN_DIVISOR_FRACTION * self._full_sums.squares / 2),
        )
        gap = (np.maximum(gap, 0) + intercept_gap) / divisor
        self._require_accuracy((gap <= self.setup.tol) | ~is_requested)
        steps = (
            problem.make_step(problem.matrix.feature_ids, target_w, values[: problem.has_free_intercept])
            for target_w, values in zip(w.T.copy(), intercept[:, None], strict=True)
        )
        solution_fields = zip(steps, value.tolist(), divisor.tolist(), gap.tolist(), strict=True)
        return [
            Solution(*fields[:3], fields[3] if is_penalised else None, CONVERGED) for fields in solution_fields
        ], margins

    def _compute_fold_weights(self) -> np.ndarray:
        return np.outer(
            [column_sums.weight_sum for column_sums in self._grams.fold_sums.by_fold], np.ones(self.target_count)
        )

    @cached_property
    def _train_sums(self) -> list[LabelSums]:
        return [
            system.center_label_sums(self._fold_label_sums.compute_train_sums(fold))
            for fold, system in enumerate(self._grams.fold_systems)
        ]

    @cached_property
    def _ridge_sum_functions(self) -> list[Callable[[np.ndarray], np.ndarray]]:
        """For each fold, `compute_ridge_sums` with every argument but `l2` bound."""
        functions = list[Callable[[np.ndarray], np.ndarray]]()
        grams = self._grams
        for fold, (system, (separated_form, close_form)) in enumerate(
            zip(grams.fold_systems, grams.held_out_forms, strict=True)
        ):
            eigenvalues, eigenvectors = system.spectrum
            u = eigenvectors.T @ self._train_sums[fold].cross
            means = np.array([grams.fold_sums.by_fold[fold].sums, system.means]) @ eigenvectors
            cross = eigenvectors.T @ self._fold_label_sums.by_fold[fold].cross
            functions.append(
                partial(compute_ridge_sums, eigenvalues, u, separated_form @ u, close_form @ u, cross, means)
            )
        return functions

    def _compute_held_out_sums(
        self, fold: int, l1: np.ndarray, l2: np.ndarray, is_requested: np.ndarray
    ) -> HeldOutSums:
        system = self._grams.fold_systems[fold]
        label_sums = self._train_sums[fold]
        tol = self.setup.tol
        if not l1.any():
            self._require_accuracy(system.spectrum.is_accurate(l2).all(axis=0) | ~is_requested)
            squares, cross, prediction_sum, mean = self._ridge_sum_functions[fold](l2)
            return self._fold_label_sums.assemble_held_out_sums(
                fold, squares, cross, prediction_sum, label_sums.sums - mean
            )
        step_sums = []
        for penalties in zip(l1, l2, strict=True):
            solution = system.solve(label_sums, self._latest_w[fold], *penalties, tol)
            self._require_accuracy((solution.gap <= tol * solution.value) | ~is_requested)
            self._latest_w[fold] = solution.w
            step_sums.append(self._fold_label_sums.compute_held_out_sums(fold, solution.w, solution.intercept))
        return step_sums[0]._replace(
            **{name: np.array([getattr(sums, name) for sums in step_sums]) for name in ("p", "pp", "yp")}
        )

    def _compute_fold_scores(self, l1: np.ndarray, l2: np.ndarray, is_requested: np.ndarray) -> Scores:
        weight_sum = self.held_out_weights[:, 0].sum()
        label_sums = self._fold_label_sums.compute_train_sums(None)
        fold_scores = []
        variance = label_sums.squares / weight_sum - (label_sums.sums / weight_sum) ** 2
        for fold, penalty_scale in enumerate(1 - self.held_out_weights[:, 0] / weight_sum):
            held_out_sums = self._compute_held_out_sums(fold, penalty_scale * l1, penalty_scale * l2, is_requested)
            mse = held_out_sums.mean_squared_error
            fold_scores.append(compute_regression_scores(mse, variance, held_out_sums.comoments, 0) | {"loss": mse / 2})
        return {name: np.array([scores[name] for scores in fold_scores]) for name in fold_scores[0]}
