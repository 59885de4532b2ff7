"""The registry of losses, penalties, solvers and fitters by name, each of which is imported on first use."""

from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any

from mpilin.clock import CLOCK

if TYPE_CHECKING:
    from mpilin.fit.fitter import Fitter
    from mpilin.problem.family import Family
    from mpilin.solvers.method import Method
    from mpilin.solvers.path_solver import PathSolver

# Each module of mpilin.problem.losses defines FAMILY.
LOSSES = {
    "logistic": "logistic",
    "ordinal": "ordinal",
    "svm": "squared_hinge",
    "hinge-svm": "hinge",
    "least-squares": "squares",
    "poisson": "poisson",
    "gamma": "gamma",
    "tweedie": "tweedie",
    "negative-binomial": "negative_binomial",
    "huber": "huber",
    "cox": "cox",
}
TREES = {"tree": True, "regression-tree": False}  # True for a classifier

# Classes in mpilin.problem.penalties. A fit uses the first whose `matches_options` is true.
PENALTIES = ("group_lasso:GroupLasso", "bounds:BoundedElasticNet", "elastic_net:ElasticNet")

# Classes in mpilin.solvers.
SOLVERS = {
    "newton": "newton.truncated:Newton",
    "trust-region": "newton.trust_region:TrustRegion",
    "row-newton": "newton.row_newton:RowNewton",
    "block-newton": "newton.block_newton:BlockNewton",
    "gd": "gradient.gd:GradientDescent",
    "lbfgs": "gradient.lbfgs:Lbfgs",
    "prox-newton": "proximal.prox_newton:ProxNewton",
    "screening": "screening:BatchScreening",
    "active-set": "proximal.active_set:ActiveSetNewton",
    "dual-cd": "dual.dual_cd:DualCd",
    "multipliers": "dual.multipliers:AugmentedLagrangian",
    "interior-point": "dual.interior_point:InteriorPoint",
    "cd": "coordinate.cd:CoordinateDescent",
    "bundle-cd": "coordinate.bundle_cd:BundleCd",
    "shotgun": "coordinate.shotgun:Shotgun",
    "sgd": "sgd.svrg:Sgd",
    "admm": "admm.consensus:Admm",
    "lar": "lars.least_angle:LeastAngle",
    "lars": "lars.least_angle:LassoHomotopy",
    "stagewise": "lars.stagewise:Stagewise",
}
_IMPLIED_SOLVERS = {"absorb": "absorbed:AbsorbedNewton"}  # selected by another option, and never by --solver
# `--solver auto` selects the first of these that supports the problem and reports that it is the fastest for it.
AUTO_SOLVERS = (
    "lbfgs",
    "newton",
    "row-newton",
    "dual-cd",
    "multipliers",
    "lars",
    "block-newton",
    "prox-newton",
    "active-set",
)
DEFAULT_SOLVER = "newton"  # used if none of `AUTO_SOLVERS` is selected

# Solvers that access X only through matrix products and so can stream it, in ascending order of passes over X.
STREAMING_SOLVERS = ("screening", "lbfgs", "newton", "multipliers", "trust-region", "block-newton", "gd", "active-set")

# Classes in mpilin.solvers that advance several models together. The names appear in the summary of many targets.
PATH_SOLVERS = {
    "gram": "batch.gram_solver:GramSolver",
    "quasi-newton-lanes": "batch.quasi_newton:BatchQuasiNewton",
    "prox-newton-lanes": "batch.sweeps:BatchSweepNewton",
    "newton-lanes": "batch.truncated:BatchTruncatedNewton",
    "dual-lanes": "batch.dual_cd:BatchDualCd",
    "lars": "lars.grid:GridHomotopy",
}
AUTO_PATH_SOLVERS = tuple(name for name in PATH_SOLVERS if name not in SOLVERS)  # compared by their estimated cost

# Classes in mpilin.fit.
FITTERS = {
    "linear": "linear.fitter:LinearFitter",
    "lar": "lar.fitter:LarFitter",
    "tree": "tree:TreeFitter",
    "absorbed": "absorbed.fitter:AbsorbedFitter",
}


def _resolve_component(name: str) -> Any:
    with CLOCK.time_phase("compile"):  # importing a component loads the source of its kernels
        return resolve_name(f"mpilin.{name}")


def get_family(model: str) -> "Family":
    """Import and return the `Family` of the loss named `model`, a key of `LOSSES`."""
    return resolve_name(f"mpilin.problem.losses.{LOSSES[model]}:FAMILY")


def get_penalty_class(options: Any) -> Any:
    """Import and return the first class in `PENALTIES` that matches `options`."""
    penalty_classes = (_resolve_component(f"problem.penalties.{name}") for name in PENALTIES)
    return next(penalty_class for penalty_class in penalty_classes if penalty_class.matches_options(options))


def get_solver_class(name: str) -> Any:
    """Import and return the solver class for `name`, a key of `SOLVERS`."""
    return _resolve_component(f"solvers.{(SOLVERS | _IMPLIED_SOLVERS)[name]}")


def get_path_solver_class(name: str) -> "type[PathSolver]":
    """Import and return the class for `name`, a key of `PATH_SOLVERS`."""
    return _resolve_component(f"solvers.{PATH_SOLVERS[name]}")


def get_tree_method() -> "type[Method]":
    """Import and return the method class that fits decision trees."""
    return _resolve_component("fit.tree:HistogramMethod")


def get_absorbing_method() -> "type[Method]":
    """Import and return the method class that fits models with absorbed effects."""
    return get_solver_class("absorb")


def get_fitter_class(name: str) -> "type[Fitter]":
    """Import and return the fitter class for `name`, a key of `FITTERS`."""
    return _resolve_component(f"fit.{FITTERS[name]}")


def get_model_class(model: str) -> Any:
    """Import and return `TreeModel` if `model` is a key of `TREES`, and otherwise `LinearModel`."""
    return resolve_name("mpilin.model.tree:TreeModel" if model in TREES else "mpilin.model.linear:LinearModel")
