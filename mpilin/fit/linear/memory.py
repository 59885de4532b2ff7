"""The memory that a linear fit takes besides its solver's."""

from mpilin.fit.linear.identification import MAX_FACTORED_COLUMNS
from mpilin.fit.selection.penalty_grid import LASSO_STEPS
from mpilin.inference import covariance
from mpilin.options import rules
from mpilin.problem.problem import MAX_UNPENALISED_FEATURES
from mpilin.solvers.method import MemoryEstimate, ProblemSpec

_SOLVER_LOOP_VECTORS = 4  # row vectors besides the solver's: labels, weights, the design and the stored point
_SCORING_VECTORS_PER_CLASS = 3
# Estimating a dispersion by root finding takes these row vectors, and imports scipy.optimize.
_ESTIMATION_VECTORS = 10
_SCIPY_OPTIMIZE_BYTES = 20e6
_DESIGN_COPIES = 3  # of the unpenalised columns, which are dense
_IDLE_LOOP_VECTORS = 8  # row vectors, and as many feature vectors, per inactive solver loop
_TYPICAL_RIDGE_STEPS = 30  # in a ridge path with early stopping on held-out data
_PATH_ENTRY_BYTES = 16  # an index and a value


def _estimate_identification_bytes(spec: ProblemSpec) -> float:
    """Return the peak bytes of the Gram matrix and pivots that find collinear columns when there is no penalty."""
    if spec.has_l1 or spec.has_l2 or spec.options.has_bounds or spec.statistics.feature_count > MAX_FACTORED_COLUMNS:
        return 0
    return 8 * spec.statistics.feature_count**2 * (3 + 3 * spec.thread_count)


def _estimate_solution_bytes(spec: ProblemSpec) -> float:
    """Return the bytes of the stored solutions: the model's, each fold's latest, and a path's steps."""
    options = spec.options
    statistics = spec.statistics
    model_count = spec.output_count * spec.family.count_losses(statistics.class_count)
    path_count = 1 + (options.cv or 0)
    entry_count: float = statistics.feature_count * path_count  # a fold holds its penalty's scales too
    if options.path_over == "l2":  # no step is sparse
        entry_count = statistics.feature_count * path_count * (options.path or _TYPICAL_RIDGE_STEPS)
    elif options.has_path:  # the support grows to at most min(rows, features), so half of that on average
        entry_count += (
            min(statistics.row_count, statistics.feature_count)
            / 2
            * (options.path or len(options.penalties or ()) or LASSO_STEPS)
        )
    return _PATH_ENTRY_BYTES * entry_count * model_count


def estimate_fit_memory(spec: ProblemSpec, method_estimate: MemoryEstimate) -> MemoryEstimate:
    """Add the memory for idle solver loops, scoring, stored solutions and inference to `method_estimate`."""
    options = spec.options
    output_count = spec.output_count
    loss_count = spec.family.count_losses(spec.statistics.class_count)
    live_loop_count = loss_count * (2 if options.cv else 1)  # the model's, and those of the fold being fitted
    idle_vectors = _IDLE_LOOP_VECTORS * output_count * (live_loop_count - 1)
    row_vectors = (method_estimate.row_vectors + _SOLVER_LOOP_VECTORS) * output_count + idle_vectors
    if loss_count > 1 or spec.family.is_ordinal:  # scoring takes dense rows x classes arrays
        row_vectors += _SCORING_VECTORS_PER_CLASS * spec.statistics.class_count
    estimate = MemoryEstimate(
        row_vectors + _DESIGN_COPIES * min(spec.unpenalised_count, MAX_UNPENALISED_FEATURES),
        method_estimate.feature_vectors * (1 + output_count) / 2
        + idle_vectors
        + output_count * (spec.thread_count - 1),
        method_estimate.copies_of_x + rules.should_reimpute(options),
        max(method_estimate.other_bytes, _estimate_identification_bytes(spec)) + _estimate_solution_bytes(spec),
    )
    if spec.family.list_estimated_parameters(vars(options)):
        estimate = estimate.add(row_vectors=_ESTIMATION_VECTORS, other_bytes=_SCIPY_OPTIMIZE_BYTES)
    return covariance.add_inference_memory(spec, estimate) if options.standard_errors else estimate
