"""The option groups of `train` and the estimators."""

from dataclasses import dataclass
from typing import Any

from mpilin.options.data import DataOptions
from mpilin.options.declare import OptionGroup, define_option, make_integer_parser, make_number_parser, parse_names
from mpilin.options.memory import MemoryOptions
from mpilin.registry import LOSSES, SOLVERS, TREES

_MODELS = (*LOSSES, *TREES)
_SOLVERS = ("auto", *SOLVERS)
_parse_positive = make_number_parser(0, is_min_exclusive=True)


def _parse_penalties(raw_value: Any) -> tuple[float, ...]:
    """Parse a list of positive penalties, and return the distinct values in descending order."""
    values = sorted({_parse_positive(item) for item in parse_names(raw_value)}, reverse=True)
    if not values:
        raise ValueError("takes at least one number")
    return tuple(values)


def _parse_tweedie_power(raw_value: Any) -> float:
    if not 1 < (value := _parse_positive(raw_value)) < 2:
        raise ValueError(f"takes a number between 1 and 2, which are poisson and gamma; not {raw_value}")
    return float(value)


@dataclass(kw_only=True)
class ModelOptions(OptionGroup):
    """The model type, class order and class weights."""

    help_title = "model"

    model: str = define_option("logistic", f"{', '.join(_MODELS)} (default logistic)", "NAME", choices=_MODELS)
    classes: tuple[str, ...] | None = define_option(None, "the order of the classes", "A,B,C", parse_names)
    class_weight: tuple[str, ...] | None = define_option(
        None, "balanced, or a weight for each class", "A=X,B=Y", parse_names
    )


@dataclass(kw_only=True)
class LinearOptions(OptionGroup):
    """Options of linear models: penalties, loss parameters, standard errors, paths and resampling."""

    help_title = "linear models"

    l1: float | None = define_option(None, "the penalty on |w|", "X", make_number_parser(0))
    l2: float | None = define_option(
        None, "the penalty on w^2 / 2 (classifiers: 1 if no penalty is given)", "X", make_number_parser(0)
    )
    C: float | None = define_option(None, "LIBLINEAR's cost: the same as --l2 1/X", "X", _parse_positive, flags=("-C",))
    intercept: str = define_option(
        "free", "free (default), penalized or none", "KIND", choices=("free", "penalized", "none")
    )
    standardize: bool | None = define_option(
        None,
        "penalise as if every column had variance 1, or penalise the unscaled columns (default: --auto-scale, or "
        "unscaled for an explicit penalty)",
        convert=bool,
    )
    auto_scale: bool = define_option(False, "as --standardize, but indicators and rare counts keep their full penalty")
    unpenalized: tuple[str, ...] = define_option(
        (), "features or table columns to exclude from the penalty", "A,B", parse_names
    )
    delta: float | None = define_option(
        None, "huber: the residual at which the loss becomes linear (default 1)", "X", _parse_positive
    )
    power: float | None = define_option(
        None, "tweedie: the variance grows as mean^P, for 1 < P < 2", "P", _parse_tweedie_power
    )
    dispersion: float | None = define_option(
        None, "negative-binomial: a fixed dispersion (default: estimated)", "X", _parse_positive
    )
    standard_errors: bool = define_option(
        False, "with no penalty: standard errors, p-values, confidence intervals, deviance and AIC"
    )
    robust: bool = define_option(False, "heteroskedasticity-robust (sandwich) standard errors")
    weight_type: str | None = define_option(
        None, "what --weight means in standard errors and resamples", choices=("frequency", "sampling", "precision")
    )
    path: int | None = define_option(
        None, "fit N penalties, decreasing from the smallest that gives w = 0", "N", make_integer_parser(1, 100_000)
    )
    path_ratio: float | None = define_option(
        None, "ratio of the path's last penalty to its first", "R", make_number_parser(0, 1, is_min_exclusive=True)
    )
    path_over: str | None = define_option(None, "the penalty that the path varies", choices=("l1", "l2", "auto"))
    penalties: tuple[float, ...] | None = define_option(
        None, "explicit penalty values for the path", "A,B,C", _parse_penalties
    )
    l1_ratio: float | None = define_option(None, "a path on which l1 / (l1 + l2) = R", "R", make_number_parser(0, 1))
    all_steps: bool = define_option(False, "store every step of a path, however large")
    shared_penalty: bool = define_option(False, "many targets: choose one penalty for all on held-out data")
    resample: int | None = define_option(
        None, "refit one target on N resamples, for selection frequencies", "N", make_integer_parser(2, 100_000)
    )


@dataclass(kw_only=True)
class SolverOptions(OptionGroup):
    """The choice of solver, its stopping rule and the solver-specific options."""

    help_title = "solvers"

    solver: str = define_option("auto", ", ".join(_SOLVERS), "NAME", choices=_SOLVERS)
    split: str = define_option(
        "auto", "partition X across ranks by rows or by columns", "HOW", choices=("auto", "rows", "columns")
    )
    tol: float | None = define_option(
        None,
        "stop once the relative duality gap, a bound on (F - F*) / F, is at most X (default 1e-6)",
        "X",
        _parse_positive,
    )
    stop: str = define_option(
        "gap", "stopping rule: gap (default), gradient or liblinear", "RULE", choices=("gap", "gradient", "liblinear")
    )
    max_iter: int | None = define_option(None, "stop after N iterations", "N", make_integer_parser(0))
    init: str | None = define_option(None, "warm-start from this model's coefficients", "MODEL")
    preconditioner: str = define_option(
        "auto", "newton, trust-region: auto, diagonal or none", "KIND", choices=("auto", "diagonal", "none")
    )
    step: float | None = define_option(None, "gd, stagewise: a fixed step length", "X", _parse_positive)
    bundle_size: int | None = define_option(
        None, "bundle-cd, shotgun: features updated at once", "N", make_integer_parser(1)
    )
    no_bound: bool = define_option(False, "cd: always run the line search, without first testing the cheap bound")
    local_solver: str = define_option(
        "auto", "admm: auto, newton, cd, dual-cd or sgd", "NAME", choices=("auto", "newton", "cd", "dual-cd", "sgd")
    )
    rho: float | None = define_option(None, "admm: a fixed weight on the proximal term", "X", _parse_positive)
    epochs: int | None = define_option(None, "sgd: the number of epochs in the schedule", "N", make_integer_parser(1))
    average_every: float | None = define_option(
        None, "sgd: epochs between averages; 0 is once, at the end", "X", make_number_parser(0)
    )
    lar_system: str = define_option(
        "auto", "lar, lars: auto, local, distributed or sgd", "HOW", choices=("auto", "local", "distributed", "sgd")
    )


@dataclass(kw_only=True)
class TreeOptions(OptionGroup):
    """The split criterion, size limits and histogram options of decision trees."""

    help_title = "trees"

    criterion: str = define_option("gini", "impurity measure for classification splits", choices=("gini", "entropy"))
    max_depth: int | None = define_option(None, "maximum depth of a leaf", "N", make_integer_parser(0))
    min_leaf: int | None = define_option(None, "minimum number of rows in a leaf", "N", make_integer_parser(1))
    bins: int | None = define_option(None, "maximum number of bins per feature", "N", make_integer_parser(2))
    local_rows: int | None = define_option(
        None, "build a subtree of at most N rows on one rank", "N", make_integer_parser(0)
    )


@dataclass(kw_only=True)
class HeldOutOptions(OptionGroup):
    """Options for model selection by cross-validation or on validation data."""

    help_title = "held-out data"

    cv: int | None = define_option(
        None, "choose a penalty, or prune a tree, by K-fold cross-validation", "K", make_integer_parser(2, 10_000)
    )
    validation: tuple[str, ...] = define_option((), "choose, prune and score on this data", "DATA", repeat=True)
    score: str = define_option(
        "loss", "selection metric: loss, accuracy or auc", "NAME", choices=("loss", "accuracy", "auc")
    )
    choose: str = define_option(
        "best", "select the best score, or the simplest model within one standard error of it", choices=("best", "1se")
    )


@dataclass(kw_only=True)
class RunOptions(OptionGroup):
    """Options for output files, threads, the random seed, checkpoints and dry runs."""

    help_title = "the run"

    output: str | None = define_option(
        None, "the model file to write (default NAME.model.h5)", "FILE", flags=("-o", "--output")
    )
    json: str | None = define_option(None, "write a JSON summary", "FILE")
    threads: int | None = define_option(
        None, "threads per rank (default: its share of the cores)", "N", make_integer_parser(1, 4096)
    )
    seed: int = define_option(
        0, "random seed for folds, sampling and shuffling (default 0)", "N", make_integer_parser(0, 2**32 - 1)
    )
    checkpoint: str | None = define_option(
        None, "save state periodically; rerunning the same command resumes from it", "FILE"
    )
    max_seconds: float | None = define_option(
        None, "save state and exit with status 75 after S seconds", "S", make_number_parser(0)
    )
    dry_run: bool = define_option(False, "print the plan and its memory estimate, then exit")
    ranks: int | None = define_option(None, "--dry-run: plan for this many ranks", "N", make_integer_parser(1))
    quiet: bool = define_option(False, "print nothing but errors")


OPTION_GROUPS = (
    ModelOptions,
    LinearOptions,
    TreeOptions,
    HeldOutOptions,
    DataOptions,
    SolverOptions,
    MemoryOptions,
    RunOptions,
)


@dataclass(kw_only=True)
class Options(
    ModelOptions, LinearOptions, TreeOptions, HeldOutOptions, DataOptions, SolverOptions, MemoryOptions, RunOptions
):
    """All options of `train` and the estimators.

    The penalty properties apply after `rules.resolve_options` has filled in the values that other options imply.
    """

    @property
    def has_path(self) -> bool:
        """Whether the fit is a regularisation path over `path_over`."""
        return self.path_over is not None

    @property
    def has_l1(self) -> bool:
        """Whether the fit has an l1 penalty, either fixed or on a path; true for `path_over="auto"`."""
        return bool(self.l1) or self.path_over in ("l1", "auto")

    @property
    def has_l2(self) -> bool:
        """Whether the fit has an l2 penalty, either fixed or on a path."""
        return bool(self.l2) or self.path_over == "l2" or (self.l1_ratio is not None and self.l1_ratio < 1)

    @property
    def has_bounds(self) -> bool:
        """Whether --lower or --upper constrains the coefficients."""
        return self.lower is not None or self.upper is not None

    @property
    def has_held_out(self) -> bool:
        """Whether --cv or --validation provides held-out data."""
        return bool(self.cv or self.validation)
