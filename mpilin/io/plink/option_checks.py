"""Rejection of options that 2-bit packed genotypes do not support, before the genotypes are read."""

from mpilin import registry
from mpilin.errors import InputError
from mpilin.io.source import ReadOptions
from mpilin.io.validation.feature_attributes import get_array_names
from mpilin.options.declare import format_flag
from mpilin.options.training import Options

_UNSUPPORTED_OPTIONS = ("x", "absorb")
_SAMPLE_TABLE_OPTIONS = ("date_order", "header", "decimal", "delimiter", "encoding")
_SUPPORTED_SOLVERS = (
    "auto",
    "newton",
    "trust-region",
    "block-newton",
    "prox-newton",
    "active-set",
    "cd",
    "gd",
    "lbfgs",
    "lar",
    "lars",
    "stagewise",
)
_STORAGE_REASON = "2-bit packed genotypes are partitioned across ranks by variant"


def _check_fit_options(options: Options) -> None:
    if options.model in registry.TREES:
        raise InputError(f"a tree needs each sample's row, but {_STORAGE_REASON}; write a table with plink2 --export A")
    if not registry.get_family(options.model).is_smooth:
        raise InputError(f"{options.model} is solved one sample at a time, but {_STORAGE_REASON}; use --model svm")
    if options.split == "rows":
        raise InputError(f"--split rows does not apply: {_STORAGE_REASON}")
    if options.solver not in _SUPPORTED_SOLVERS:
        raise InputError(
            f"--solver {options.solver} needs rows or a floating-point copy of X, but {_STORAGE_REASON}; "
            f"supported solvers: {', '.join(_SUPPORTED_SOLVERS)}"
        )


def check_options(path: str, read_options: ReadOptions) -> None:
    """Raise `InputError` for an option, solver or model that does not apply to the genotype file `path`."""
    options = read_options.options
    if isinstance(options, Options):
        _check_fit_options(options)
    for name in (
        *(name for name in options.list_non_default_options() if name in _UNSUPPORTED_OPTIONS),
        *get_array_names(options, has_columns=True),
    ):
        raise InputError(f"{format_flag(name)} does not apply to {path}, which holds genotypes")
    if not (options.labels or options.covariates or options.keep):
        for name in (name for name in options.list_non_default_options() if name in _SAMPLE_TABLE_OPTIONS):
            raise InputError(f"{format_flag(name)} does not apply to {path}, but to --labels, --covariates and --keep")
    if read_options.id_column:
        raise InputError(f"--id does not apply to {path}: predictions for genotypes always have FID and IID")
    if read_options.reference_features and read_options.reference_features.variants is None:
        raise InputError(f"{path} holds genotypes, but the model was not trained on a .bed, so it stores no alleles")
