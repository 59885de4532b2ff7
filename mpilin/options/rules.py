"""Rules between options: rejection of conflicts, and resolution of implied values."""

from collections.abc import Callable, Iterable
from dataclasses import fields, replace

from mpilin import registry
from mpilin.errors import InputError
from mpilin.options.declare import format_flag
from mpilin.options.training import LinearOptions, Options, SolverOptions, TreeOptions
from mpilin.registry import TREES

_COMMON_SOLVER_OPTIONS = ("solver", "split", "tol", "stop", "max_iter", "init")
_SOLVER_SPECIFIC_OPTIONS = [
    option_field.name for option_field in fields(SolverOptions) if option_field.name not in _COMMON_SOLVER_OPTIONS
]
_LOSS_SPECIFIC_OPTIONS = ["delta", "power", "dispersion"]
_PATH_OPTIONS = ["path", "path_ratio", "path_over", "penalties", "l1_ratio"]
_GROUP_AND_BOUND_OPTIONS = ["feature_groups", "lower", "upper"]
_TREE_INCOMPATIBLE_OPTIONS = [*_GROUP_AND_BOUND_OPTIONS, "offset", "exposure", "penalty_factor", "absorb"]
_ABSORB_INCOMPATIBLE_OPTIONS = ["intercept", "solver", "stop", "init", "preconditioner"]
_DEFAULT_PATH_STEPS = 100


def _reject_options(options: Options, names: Iterable[str], reason: str) -> None:
    """Raise `InputError` with the flag and `reason` if any option in `names` differs from its default."""
    for name in options.list_non_default_options():
        if name in names:
            raise InputError(f"{format_flag(name)} {reason}")


def _reject_inapplicable_options(
    options: Options, names: list[str], selector: str, choices: Iterable[str], get_specific_options: Callable
) -> None:
    """Reject the options in `names` that are specific to another value of the option `selector` (solver or model)."""
    for name in options.list_non_default_options():
        if name in names and name not in get_specific_options(getattr(options, selector)):
            supporting_choices = " or ".join(choice for choice in choices if name in get_specific_options(choice))
            raise InputError(f"{format_flag(name)} is for {format_flag(selector)} {supporting_choices}")


def _get_solver_options(name: str) -> tuple[str, ...]:
    return registry.get_solver_class(registry.DEFAULT_SOLVER if name == "auto" else name).specific_options


def is_classifier(model: str) -> bool:
    """Return whether the --model value `model` predicts classes."""
    return TREES[model] if model in TREES else bool(registry.get_family(model).is_classifier)


def uses_homotopy(options: Options) -> bool:
    """Return whether the solver computes its own regularisation path, as the LAR solvers do."""
    return options.solver != "auto" and registry.get_solver_class(options.solver).defines_path


def is_penalised(options: Options) -> bool:
    """Return whether the fit has any penalty. `options` must come from `resolve_options`."""
    return options.has_l1 or options.has_l2 or uses_homotopy(options)


def should_reimpute(options: Options) -> bool:
    """Return whether each fold or resample imputes missing numbers from its own rows, in a copy of X."""
    return options.missing == "mean" and bool(options.cv or options.resample)


def describe_scale(standardize: bool, auto_scale: bool) -> str:
    """Return the columns that the penalty applies to, as a phrase for logs and reports."""
    if not standardize:
        return "the unscaled columns"
    return "standardised columns" + (", except that indicators and rare values keep their full penalty" * auto_scale)


def resolve_options(options: Options) -> Options:
    """Return `options` with implied values filled in, or raise `InputError` for a conflict.

    Only `standardize=None` and `path_over="auto"` remain to be resolved from the data.
    """
    if not is_classifier(options.model):
        _reject_options(
            options, ["classes", "class_weight", "criterion", "score"], f"is for classifiers, not {options.model}"
        )
    if not (options.cv or options.resample):
        _reject_options(options, ["groups"], "needs --cv or --resample; for standard errors, give --cluster")
    if not options.has_held_out:
        _reject_options(options, ["score", "choose"], "needs --cv or --validation")
    if not options.standard_errors:
        _reject_options(options, ["robust"], "needs --standard-errors")
    if not (options.standard_errors or options.cv or options.resample):
        _reject_options(options, ["cluster"], "needs --standard-errors, --cv or --resample")
    if options.robust and options.cluster:
        raise InputError("give --robust or --cluster, not both: clustered errors are robust too")
    if options.model in TREES or not registry.get_family(options.model).is_survival:
        _reject_options(options, ["event", "strata"], "is for --model cox")
    if options.cv and options.validation:
        raise InputError("--cv and --validation both choose the model; give one")
    if options.choose == "1se" and not options.cv:
        raise InputError("--choose 1se needs --cv, whose folds give the standard error")
    if not options.dry_run:
        _reject_options(
            options, ["ranks"], "needs --dry-run; the launcher sets the number of ranks, as in mpirun -n 16"
        )
    if options.model in TREES:
        linear_names = [
            *options.list_non_default_options(LinearOptions),
            *options.list_non_default_options(SolverOptions),
            *_TREE_INCOMPATIBLE_OPTIONS,
        ]
        # --weight-type describes the data, so it applies to any model.
        linear_names = [name for name in linear_names if name != "weight_type"]
        _reject_options(
            options,
            [name for name in linear_names if (name, options.split) != ("split", "rows")],
            "does not apply to trees",
        )
        return options
    _reject_options(options, options.list_non_default_options(TreeOptions), "is for --model tree and regression-tree")
    return _resolve_linear_options(options)


def _resolve_linear_options(options: Options) -> Options:
    family = registry.get_family(options.model)
    _reject_inapplicable_options(options, _SOLVER_SPECIFIC_OPTIONS, "solver", registry.SOLVERS, _get_solver_options)
    _reject_inapplicable_options(
        options, _LOSS_SPECIFIC_OPTIONS, "model", registry.LOSSES, lambda name: registry.get_family(name).options
    )
    if options.C is not None:
        _reject_options(options, ["l1", "l2"], "and -C both set the penalty; for LIBLINEAR's L1 solvers give --l1 1/C")
        options = replace(options, l2=1 / options.C, C=None)
    if family.is_ordinal:
        _reject_options(options, ["intercept"], f"is not for {options.model}, whose cutpoints replace the intercept")
    if family.is_survival:
        _reject_options(options, ["intercept"], f"is not for {options.model}, whose baseline hazard replaces it")
    has_explicit_penalty = bool(options.l1 or options.l2 or options.penalties)
    is_penalty_unset = options.l1 is None and options.l2 is None
    options = _resolve_homotopy_options(options) if uses_homotopy(options) else _resolve_path_options(options)
    has_many_steps = options.has_path or uses_homotopy(options)
    if is_penalty_unset and not has_many_steps:
        options = replace(options, l2=family.default_l2)
    if options.auto_scale:
        _reject_options(
            options, ["standardize"], "and --auto-scale both set the columns' scale in the penalty; give one"
        )
    allows_auto_scale = is_penalised(options) and (
        options.auto_scale or (not has_explicit_penalty and (options.has_held_out or not has_many_steps))
    )
    standardize = options.standardize if allows_auto_scale else bool(options.standardize)
    options = replace(options, l1=options.l1 or 0.0, l2=options.l2 or 0.0, standardize=standardize)
    _check_groups_and_bounds(options)
    if not family.is_smooth and (options.has_l1 or not options.has_l2):
        raise InputError(f"{options.model} needs l2 > 0 and takes no l1; --model svm takes any penalty")
    if options.stop != "gap":
        _reject_options(options, ["tol"], f"is for --stop gap; --stop {options.stop} has a threshold of its own")
        if options.has_l1 or not options.has_l2 or not family.is_smooth:
            raise InputError(f"--stop {options.stop} is for smooth losses with l2 > 0 and no l1")
    if options.standard_errors and is_penalised(options):
        raise InputError("--standard-errors needs a fit with no penalty (--l2 0): a penalty biases the estimates")
    if not is_penalised(options):
        _reject_options(options, ["penalty_factor", "unpenalized", "auto_scale"], "needs a penalty")
    if options.absorb:
        _check_absorb(options)
    return options


def _check_absorb(options: Options) -> None:
    if options.model not in ("least-squares", "poisson"):
        raise InputError(f"--absorb is for --model least-squares and poisson; for {options.model} use --categorical")
    _reject_options(options, _ABSORB_INCOMPATIBLE_OPTIONS, "does not combine with --absorb")
    if options.split == "columns":
        raise InputError("--split columns does not combine with --absorb, which partitions rows by level")


def _check_groups_and_bounds(options: Options) -> None:
    if not registry.get_family(options.model).is_smooth:
        _reject_options(options, _GROUP_AND_BOUND_OPTIONS, f"is not for {options.model}; --model svm takes it")
    if not options.has_l1:
        _reject_options(options, ["feature_groups"], "groups the l1 penalty, so it needs --l1, --path or --cv")
    if options.has_bounds:
        _reject_options(options, ["feature_groups"], "does not combine with --lower and --upper")
        _reject_options(
            options,
            ["standard_errors"],
            "does not combine with --lower and --upper: they are not valid at an active bound",
        )


def _resolve_homotopy_options(options: Options) -> Options:
    if not registry.get_family(options.model).is_quadratic:
        raise InputError(f"--solver {options.solver} is for --model least-squares; for {options.model} use --path")
    unsupported_names = [*_PATH_OPTIONS, "stop", "init", *(["l2"] if options.l2 else [])]
    _reject_options(
        options, unsupported_names, f"is not for --solver {options.solver}, which follows the exact lasso path"
    )
    return options


def _choose_path_parameter(options: Options) -> str:
    """Return the penalty that the path varies: "l1", "l2", or "auto" to choose from the data."""
    if options.l1_ratio is not None:
        path_parameter = "l1" if options.l1_ratio else "l2"
        if options.l1 or options.l2 or options.path_over not in (None, path_parameter):
            raise InputError("--l1-ratio makes the path vary both penalties; omit --l1, --l2 and --path-over")
        return path_parameter
    if options.path_over in ("l1", "l2"):
        return options.path_over
    if not registry.get_family(options.model).is_smooth and not options.l2:
        return "l2"
    is_default_path = (
        not (options.path or options.penalties or options.path_ratio or options.l2) and options.solver == "auto"
    )
    return "auto" if is_default_path and not options.feature_groups else "l1"


def _resolve_path_options(options: Options) -> Options:
    if options.penalties:
        _reject_options(options, ["path", "path_ratio"], "and --penalties both set the path's steps; give one")
    # --cv with --l1 or --l2 only scores that penalty, unless --path-over names the other one.
    is_penalty_fixed = options.path_over is None and (options.l1 is not None or options.l2 is not None)
    is_path_requested = options.path or options.penalties or options.l1_ratio is not None
    if not (is_path_requested or (options.cv and not is_penalty_fixed) or (options.validation and options.path_over)):
        _reject_options(options, _PATH_OPTIONS, "needs --path")
        return options
    path_parameter = _choose_path_parameter(options)
    if path_parameter == "l2" and options.l2:
        raise InputError("--l2 is the penalty that --path varies; omit it")
    if path_parameter != "l2" and options.l1:
        raise InputError("--l1 is the penalty that --path varies; omit it, or give --path-over l2")
    is_open_ended = options.has_held_out and not options.path_ratio
    step_count = options.path or (None if is_open_ended or options.penalties else _DEFAULT_PATH_STEPS)
    return replace(options, path=step_count, path_over=path_parameter)
