"""Report a model's metrics, feature importances, coefficients or rules, and fit statistics."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

from mpilin import exit_status, progress
from mpilin.cli import command
from mpilin.cli.new_data import FeatureMatchingOptions, NewDataOptions, read_for_model
from mpilin.data.shard import Shard
from mpilin.errors import InputError
from mpilin.files import declare_outputs, replace_atomically
from mpilin.io.paths.overlap import validate_outputs
from mpilin.logger import log
from mpilin.model.file import load_model
from mpilin.model.model import Model
from mpilin.model.targets import MultiTargetModel
from mpilin.model.training_rows import RowFilter, estimate_training_share
from mpilin.options.data import DataOptions
from mpilin.options.declare import CommandParser, OptionGroup, define_option, format_flag, make_integer_parser
from mpilin.parallel import threads
from mpilin.parallel.communicator import Communicator
from mpilin.report import sections
from mpilin.report.coefficient_file import write_csv
from mpilin.report.held_out import evaluate_model
from mpilin.report.reported_model import ReportedModel, make_unique_titles

_EXAMPLES = """\
  mpilin report data.model.h5
  mpilin report lasso.h5 ridge.h5 tree.h5 --data test.h5 -o compared.html
  mpilin report data.model.h5 -o coefficients.csv"""

_DEFAULT_TOP_COUNT = 25
_MIN_TRAINING_SHARE = 0.1  # --data is reported as training data if at least this share of its rows were fitted
_HTML_SUFFIXES = (".html", ".htm")


@dataclass(kw_only=True)
class ReportOutputOptions(OptionGroup):
    """Output, held-out data, thread and verbosity options of `report`."""

    help_title = "the report"

    output: str | None = define_option(
        None, "write an HTML report (.html) or the coefficient table (.csv)", "FILE", flags=("-o", "--output")
    )
    data: tuple[str, ...] = define_option(
        (), "held-out rows to score each model on; may be repeated", "DATA", repeat=True
    )
    top: int | None = define_option(
        None, f"coefficients or leaves to list (default {_DEFAULT_TOP_COUNT}; in CSV, all)", "N", make_integer_parser(1)
    )
    threads: int | None = define_option(
        None, "threads per rank (default: its share of the cores)", "N", make_integer_parser(1, 4096)
    )
    quiet: bool = define_option(False, "with -o, print nothing but errors")


@dataclass(kw_only=True)
class ReportOptions(ReportOutputOptions, NewDataOptions):
    """All options of `report`, checked for conflicts on construction."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.output is not None and self.output_suffix not in (*_HTML_SUFFIXES, ".csv"):
            raise InputError(f"-o takes a name that ends in .html or .csv, not {self.output}")
        if self.output_suffix in _HTML_SUFFIXES and find_spec("matplotlib") is None:
            raise InputError("an HTML report needs matplotlib: pip install 'mpilin[plots]'")
        if self.output_suffix == ".csv" and self.data:
            raise InputError("--data adds nothing to the coefficient table; predict -o FILE.csv writes predictions")
        if (changed_options := self.list_non_default_options(NewDataOptions)) and not self.data:
            raise InputError(f"{format_flag(changed_options[0])} says how to read held-out rows, so it needs --data")
        if self.quiet and not self.output:
            raise InputError("--quiet needs -o, or there would be no report")

    @property
    def output_suffix(self) -> str:
        """The lower-case extension of `output`, or "" if there is none."""
        return Path(self.output or "").suffix.lower()


def _uses_training_files(model: Model, options: ReportOptions) -> bool:
    """Return whether `options` select training rows, judged by file paths only."""
    for name in ("keep", "labels") if model.features.variants else ():  # these options select samples of a fileset
        paths = model.get_option(name), getattr(options, name)
        if all(paths) and Path(paths[0]).resolve() != Path(paths[1]).resolve():
            return False
    training_paths = {Path(path).resolve() for path in model.origin.get("data", ())}
    return any(Path(path).resolve() in training_paths for path in options.data)


def _has_training_rows(comm: Communicator, model: Model, shard: Shard, options: ReportOptions) -> bool:
    """Return whether `shard` has too many training rows for its scores to count as held-out. Collective."""
    training = model.training
    training_share = None
    if training and training.row_filter is not None and shard.X.is_packed:
        row_filter = RowFilter(training.row_filter, training.duplicate_share)
        training_share = estimate_training_share(comm, row_filter, training.rows or model.summary["rows"], shard)
    if training_share is None:
        return _uses_training_files(model, options)
    if 0 < training_share < 1 - _MIN_TRAINING_SHARE:
        log.warning(f"about {training_share:.0%} of the rows of --data were training rows, and the others are held out")
    return training_share >= _MIN_TRAINING_SHARE


def _score_held_out(comm: Communicator, reported_model: ReportedModel, options: ReportOptions) -> None:
    with progress.capture_warnings(should_log=bool(options.output)) as reported_model.warnings:
        model, shard = read_for_model(comm, reported_model.model, options.data, options)
        model.warn_of_unseen_values(comm, shard)
        if (shard.targets if isinstance(model, MultiTargetModel) else shard.y) is None:
            raise InputError(f"{options.data[0]} has no labels to score against; name them with --y or --labels")
        reported_model.has_training_overlap = _has_training_rows(comm, reported_model.model, shard, options)
    reported_model.held_out = evaluate_model(comm, model, shard)
    reported_model.data_names = ", ".join(Path(path).name for path in options.data)
    if reported_model.held_out.unseen_count == reported_model.held_out.row_count:
        raise InputError(
            f"no label in {options.data[0]} is among the classes of {reported_model.title}; use the same label values"
        )


def _write_report(reported_models: Sequence[ReportedModel], options: ReportOptions, path: Path) -> None:
    if options.output_suffix in _HTML_SUFFIXES:
        from mpilin.report.page import render_page  # matplotlib is optional, and slow to import

        path.write_text(render_page(reported_models, options.top or _DEFAULT_TOP_COUNT), "utf-8")
    else:
        write_csv(path, reported_models, options.top)


def main(comm: Communicator, arguments: Sequence[str]) -> int:
    """Run `mpilin report` with `arguments` and return the exit status. Collective."""
    parser = CommandParser(
        "report", "MODEL... [options]", __doc__, _EXAMPLES, [ReportOutputOptions, FeatureMatchingOptions, DataOptions]
    )
    parser.add_argument("models", nargs="+", metavar="MODEL", help="models or checkpoints, to show side by side")
    user_options = parser.parse_arguments(arguments)
    model_paths = user_options.pop("models")
    options = ReportOptions(**user_options)
    if options.quiet:
        log.setLevel(logging.ERROR)
    declare_outputs([options.output])
    with comm.synchronize_errors():
        if comm.rank == 0:
            validate_outputs([options.output], [*model_paths, *options.list_input_paths(list(options.data))])
        needs_models = comm.rank == 0 or options.data
        reported_models = (
            list(map(ReportedModel, make_unique_titles(model_paths), map(load_model, model_paths)))
            if needs_models
            else []
        )
    if options.data:
        with threads.use_threads(*comm.allocate_cores(options.threads)):
            for reported_model in reported_models:
                _score_held_out(comm, reported_model, options)
    with command.on_rank_0(comm, output_name=options.output or "the report") as is_root:
        if is_root and options.output:
            with replace_atomically(options.output) as temporary_path:
                _write_report(reported_models, options, temporary_path)
            log.info(f"wrote {options.output}")
        elif is_root:
            print(sections.render_text(reported_models, options.top or _DEFAULT_TOP_COUNT), flush=True)
    return exit_status.SUCCESS
