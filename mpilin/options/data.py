"""Options for reading the input data."""

from dataclasses import dataclass

from mpilin.errors import InputError
from mpilin.options.declare import OptionGroup, define_option, parse_names

DATE_ORDERS = ("dmy", "mdy", "ymd")


def _parse_delimiter(raw_value: str) -> str:
    delimiter = "\t" if raw_value in ("tab", "\\t") else raw_value
    if len(delimiter.encode()) != 1 or delimiter in '"\r\n':
        raise ValueError(f"takes one character, or tab; not {raw_value!r}")
    return delimiter


@dataclass(kw_only=True)
class DataOptions(OptionGroup):
    """Options that assign roles to columns or arrays and control how the input files are parsed."""

    help_title = "data"

    x: str | None = define_option(None, "HDF5 path of the feature matrix (default X)", "NAME")
    y: str | None = define_option(None, "label column or HDF5 path (default y); A,B,C for many targets", "NAME")
    weight: str | None = define_option(None, "row weights (default, in HDF5: weight)", "NAME")
    offset: str | None = define_option(None, "a term added to each row's margin", "NAME")
    exposure: str | None = define_option(None, "exposure; its logarithm is used as the offset", "NAME")
    groups: str | None = define_option(None, "rows that share this value stay in one fold of --cv", "NAME")
    event: str | None = define_option(None, "cox: event indicator, 1 for an event and 0 for censoring", "NAME")
    strata: str | None = define_option(None, "cox: rows that share this value share a baseline hazard", "NAME")
    cluster: str | None = define_option(None, "cluster IDs, for cluster-robust standard errors", "NAME")
    absorb: tuple[str, ...] = define_option(
        (), "least-squares, poisson: absorb these columns as fixed effects", "A,B", parse_names
    )
    feature_groups: str | None = define_option(
        None, "group lasso: an array of group IDs by feature, or the word columns", "NAME"
    )
    lower: str | None = define_option(None, "lower bound on the coefficients: a number or an array name", "X")
    upper: str | None = define_option(None, "upper bound on the coefficients: a number or an array name", "X")
    covariates: str | None = define_option(None, "PLINK: a file of unpenalised features", "FILE")
    keep: str | None = define_option(None, "PLINK: a file that lists the samples to use", "FILE")
    penalty_factor: str | None = define_option(None, "penalty multiplier for each feature; 0 means unpenalised", "NAME")
    labels: str | None = define_option(None, "read the labels from this separate file", "FILE")
    drop: tuple[str, ...] = define_option((), "tables: columns to exclude", "A,B", parse_names)
    categorical: tuple[str, ...] = define_option(
        (), "tables: columns of numbers, dates or identifiers to treat as categorical", "A,B", parse_names
    )
    baseline: tuple[str, ...] = define_option(
        (), "tables: the reference level, which gets no indicator", "COLUMN=LEVEL", repeat=True
    )
    missing: str | None = define_option(
        None, "tables: impute a missing number with the mean, or drop its row", choices=("mean", "drop")
    )
    na: tuple[str, ...] = define_option((), "tables: additional missing-value markers", "A,B", parse_names)
    literal: tuple[str, ...] = define_option(
        (), "text columns in which markers such as NA are levels", "A,B", parse_names
    )
    date_order: str | None = define_option(None, "tables: field order of a date such as 04/03/24", choices=DATE_ORDERS)
    header: str | None = define_option(None, "CSV: whether the first row names the columns", choices=("yes", "no"))
    decimal: str | None = define_option(None, "CSV: the decimal mark", choices=("point", "comma"))
    delimiter: str | None = define_option(
        None, "CSV: the field delimiter (default: detected)", "MARK", _parse_delimiter
    )
    encoding: str | None = define_option(None, "CSV: the text encoding (default utf-8)", "NAME")

    def list_input_paths(self, paths: list[str]) -> list[str | None]:
        """Return `paths`, the .bim and .fam of each .bed, and --labels, --covariates and --keep (None if unset)."""
        companion_paths = [
            path.removesuffix("bed") + extension
            for path in paths
            if path.endswith(".bed")
            for extension in ("bim", "fam")
        ]
        return [*paths, *companion_paths, self.labels, self.covariates, self.keep]

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.exposure and self.offset:
            raise InputError("give --exposure or --offset, not both: --exposure sets the offset to its logarithm")
