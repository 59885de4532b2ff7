"""The linear fitter for --absorb, which adds the fixed effects to the model and has its own standard errors."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from typing import Any, cast

import numpy as np

from mpilin.data.labels import Labels, format_list
from mpilin.data.shard import Shard
from mpilin.errors import InputError
from mpilin.fit.absorbed.problem import AbsorbingProblem, PanelProblem, find_absorbed_columns
from mpilin.fit.absorbed.solver_loop import AbsorbedSolverLoop
from mpilin.fit.linear.fitter import LinearFitter
from mpilin.fit.linear.identification import warn_of_dropped_columns
from mpilin.fit.linear.model_set import SolverSetup
from mpilin.fit.linear.path_results import FULL_DATA
from mpilin.fit.linear.solution import Solution
from mpilin.fit.linear.solver_loop import SolverConfig
from mpilin.fit.planning import data_dependent_options
from mpilin.fit.planning.memory_estimate import estimate_spare_bytes
from mpilin.fit.planning.planner import Plan
from mpilin.fit.run import Run
from mpilin.fit.scheduling.groups import RankGroups
from mpilin.fit.scheduling.scheduler import Scheduler
from mpilin.fit.selection.criterion import Scores
from mpilin.inference import covariance, sandwich
from mpilin.inference.wald import WaldTest, compute_inverse_root, compute_unscaled_errors
from mpilin.linalg.matrix import Matrix
from mpilin.logger import log
from mpilin.metrics.scoring import Prediction
from mpilin.model.absorbed import AbsorbedEffects
from mpilin.model.linear import LinearModel, compute_linear_metrics, predict_from_margins
from mpilin.options import rules
from mpilin.parallel.communicator import Communicator
from mpilin.parallel.memory import format_bytes
from mpilin.problem.coefficients import PathStep
from mpilin.problem.objective import Point
from mpilin.solvers.method import MemoryEstimate, ProblemSpec
from mpilin.solvers.solver import DEFAULT_TOL, State

_PANEL_ROW_VECTORS = 16  # of a fold or resample: its labels, level codes, weights and latest point
_RETAINED_MEMORY_FRACTION = 0.5  # of the spare memory, for the folds' panels between two batches of penalties


def build_absorbed_setup(
    comm: Communicator,
    shard: Shard,
    labels: Labels,
    spec: ProblemSpec,
    find_excluded_columns: Callable[[Matrix], np.ndarray] | None = None,
) -> SolverSetup:
    """Return the setup in which all ranks fit each model of `shard` with its own absorbed effects. Collective."""
    options = spec.options
    tol = options.tol or DEFAULT_TOL
    if not rules.is_penalised(options):
        tol = min(tol, covariance.INFERENCE_TOL)
    problem = AbsorbingProblem.from_shard(comm, shard, labels, options, find_excluded_columns)
    return SolverSetup(problem, spec, SolverConfig("absorb", options, tol, True), loop_class=AbsorbedSolverLoop)


class AbsorbedFitter(LinearFitter):
    """A `LinearFitter` whose models have absorbed fixed effects."""

    def __init__(
        self, run: Run, shard: Shard, labels: Labels, plan: Plan, fold_indices: np.ndarray | None = None
    ) -> None:
        options = run.options
        self._run = run
        self._features = shard.features
        self._stack = ExitStack()
        if list(shard.absorbed) != list(dict.fromkeys(options.absorb)):
            raise InputError(f"--absorb needs data with the columns {format_list(options.absorb)}")
        data_dependent_options.check_bounds(shard, labels, options)
        setup = build_absorbed_setup(run.comm, shard, labels, replace(plan.spec, options=options))
        self._problem = setup.problem
        self._panel_problem = cast(PanelProblem, setup.problem.select_rows(None))
        self._effects = effects = self._panel_problem.effects
        if effects.removed_row_count:
            log.info(
                f"the effects fit {effects.removed_row_count:,} rows perfectly (each is {effects.removal_reason}); "
                f"{effects.row_count:,} rows remain"
            )
        log.info(
            "absorbing "
            + ", ".join(f"{name} ({level_count:,} levels)" for name, level_count in effects.get_level_counts().items())
        )
        scheduler = Scheduler(run, RankGroups(run.comm, 1, self._stack), 1)
        self._prepare_path(setup, scheduler, fold_indices, [None], self._check_memory(plan.spec))

    @classmethod
    def estimate_memory(cls, spec: ProblemSpec, method_estimate: MemoryEstimate) -> MemoryEstimate:
        """Add the Gram matrices and one fold or resample. The level means are checked once levels are counted."""
        is_refitted = bool(spec.options.cv or spec.options.resample)
        return method_estimate.add(
            row_vectors=is_refitted * _PANEL_ROW_VECTORS,
            copies_of_x=2 * is_refitted + rules.should_reimpute(spec.options),
            other_bytes=covariance.estimate_bytes_per_entry(spec) * spec.statistics.feature_count**2,
        )

    def _check_memory(self, spec: ProblemSpec) -> bool:
        """Return whether all folds fit in memory together; raise `InputError` if the level means do not. Collective."""
        panel = self._effects.panel
        feature_count = self._features.count
        fold_count = spec.options.cv or 0
        level_count = self._run.comm.allreduce_max(len(panel.is_mover) + 2 * len(panel.all_groups.level_ids))
        mean_bytes = 8 * level_count * feature_count
        matrix_bytes = spec.statistics.nbytes / spec.rank_count
        # The copy of X that redistribution needs has been freed.
        available_bytes = estimate_spare_bytes(spec) + matrix_bytes
        if (required_bytes := mean_bytes * (2 if fold_count else 1)) > available_bytes:
            raise InputError(
                f"--absorb needs {format_bytes(required_bytes)} per rank for the means of {feature_count:,} features "
                f"in every level, but {format_bytes(available_bytes)} is available. Absorb the large categories too"
            )
        fold_bytes = mean_bytes + matrix_bytes * (1 + rules.should_reimpute(spec.options))
        fold_bytes += 8 * (_PANEL_ROW_VECTORS * spec.statistics.row_count / spec.rank_count + 2 * feature_count**2)
        return fold_count * fold_bytes <= _RETAINED_MEMORY_FRACTION * available_bytes

    def _take_saved_state(self) -> State:
        """Return the saved state, converted if an earlier release stored the effects of unshifted columns."""
        state = super()._take_saved_state()
        if "of_groups" not in state:
            return state
        shift = float(self._problem.compute_margin_shift(state["coef"][None])[0])
        return {
            "entry": np.array([0, FULL_DATA, 0]),
            "solver": np.array("absorb"),
            "w": state["coef"],
            "free": np.append(state["of_groups"] + shift, state["of_others"]),
            "iteration": state["iteration"],
        }

    def _build_model(self, step: PathStep, parameters: dict[str, float] | None = None) -> LinearModel:
        coefficients, effects, _ = self._panel_problem.recover_effects(step.to_coefficients(self._features.count))
        model = super()._build_model(PathStep.from_coefficients(coefficients))
        model.components["absorbed"] = effects
        return model

    def _predict_validation(self, model: LinearModel, validation: Shard) -> Prediction:
        margins = model.compute_margins(validation)
        if model.family.link == "log":
            effects = cast(AbsorbedEffects, model.components["absorbed"])
            margins = effects.mask_all_zero_levels(effects.encode_levels(validation), margins)
        return predict_from_margins(model.family, margins, None)

    def _compute_metrics(self, margins: np.ndarray, removed_margins: np.ndarray) -> Scores:
        """Return the training metrics including the removed rows, so that they match those of `predict`."""
        labels = self._effects.labels
        family = self._problem.family
        removed_labels = self._effects.removed_labels
        if len(removed_labels.values):
            labels = Labels(
                np.append(labels.values, removed_labels.values), np.append(labels.weight, removed_labels.weight), None
            )
            margins = np.append(margins, removed_margins)
        return compute_linear_metrics(self._run.comm, family, labels, predict_from_margins(family, margins, None))

    def _compute_inference(self, point: Point) -> dict[str, np.ndarray]:
        comm = self._run.comm
        effects = self._effects
        design = self._panel_problem.parameters.absorbed_design
        gram = design.compute_gram()
        is_used = ~design.is_dropped
        parameter_count = int(is_used.sum()) + effects.parameter_count
        wald = WaldTest(comm, self._problem.family, self._run.options, effects.labels, point.margins, parameter_count)
        with comm.synchronize_errors():
            root = compute_inverse_root(gram[np.ix_(is_used, is_used)])

        def compute_scores(rows: np.ndarray) -> np.ndarray:
            residuals = design.compute_residuals(rows)
            residuals *= point.derivatives.loss_derivative.take(rows)[:, None]
            return residuals

        score_products = None
        cluster_count = 0
        errors = np.full(len(is_used), np.nan)
        if effects.clusters is not None:
            score_products, cluster_count = sandwich.sum_cluster_products(
                comm, compute_scores, effects.clusters, len(is_used)
            )
        elif wald.covariance_type == "robust":
            score_products = sandwich.sum_row_products(
                comm, compute_scores, effects.labels.count_observations(), len(is_used)
            )
        errors[is_used] = compute_unscaled_errors(
            root, None if score_products is None else root.T @ score_products[np.ix_(is_used, is_used)] @ root
        )
        estimates = np.where(is_used, point.w, np.nan)
        return wald.build_table(
            self._panel_problem.get_feature_names(np.ones(len(is_used), bool)),
            estimates,
            errors,
            2 * point.loss_value,
            cluster_count,
            effects.nested_parameter_count,
        )

    def _complete_model(
        self,
        model: LinearModel,
        solution: Solution,
        margins: np.ndarray | None,
        needs_metrics: bool,
        needs_inference: bool,
    ) -> dict[str, Any]:
        """Add any standard errors to `model`, and return its level counts, dropped columns and training metrics."""
        problem = self._panel_problem
        design = problem.parameters.absorbed_design
        is_absorbed = find_absorbed_columns(problem.parameters.identify_columns(), design.total_squares)
        warn_of_dropped_columns(problem.get_feature_names(is_absorbed), "absorbed by the effects")
        warn_of_dropped_columns(
            problem.get_feature_names(design.is_dropped & ~is_absorbed),
            "a combination of other columns and the effects",
        )
        details: dict[str, Any] = {"not_identified": problem.get_feature_names(design.is_dropped)}
        details["absorbed"] = {
            "levels": self._effects.get_level_counts(),
            "columns": problem.get_feature_names(is_absorbed),
            "removed_rows": self._effects.removed_row_count,
        }
        coefficients = solution.step.to_coefficients(self._features.count)
        if needs_inference:
            model.inference = self._compute_inference(problem.evaluate_solution(coefficients))
        if needs_metrics:
            details["metrics"] = self._compute_metrics(
                problem.evaluate_solution(coefficients).margins, problem.recover_effects(coefficients).removed_margins
            )
        return details
