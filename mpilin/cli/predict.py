"""Predict with a fitted model, and print metrics if the rows have labels."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from mpilin import exit_status, signals
from mpilin.cli import command
from mpilin.cli.new_data import FeatureMatchingOptions, NewDataOptions, check_stream_unchanged, read_for_model
from mpilin.cli.predictor_options import PredictorOptions, select_predictor
from mpilin.data.labels import build_held_out_labels, format_list
from mpilin.data.shard import Shard
from mpilin.errors import InputError
from mpilin.files import declare_outputs
from mpilin.fit.planning.memory_budget import MemoryBudget
from mpilin.io.paths.overlap import validate_outputs
from mpilin.logger import log
from mpilin.metrics.scoring import Prediction, format_metrics
from mpilin.model.file import load_model, save_json
from mpilin.model.linear import LinearModel
from mpilin.model.model import Model
from mpilin.model.output import PredictionOutput, build_single_target_output, build_top_k_output
from mpilin.model.predictions import select_writer, write_predictions
from mpilin.model.target_scoring import MultiTargetScorer
from mpilin.model.targets import MultiTargetModel
from mpilin.options.data import DataOptions
from mpilin.options.declare import (
    CommandParser,
    OptionGroup,
    define_option,
    make_integer_parser,
    make_number_parser,
    parse_names,
)
from mpilin.options.memory import MemoryOptions
from mpilin.parallel import threads
from mpilin.parallel.communicator import Communicator

_EXAMPLES = """\
  mpilin predict data.model.h5 test.h5
  mpirun -n 16 mpilin predict data.model.h5 new.h5 -o scores.csv --threshold 0.2"""


def _parse_times(value: Any) -> tuple[float, ...]:
    return tuple(map(make_number_parser(0), parse_names(value)))


@dataclass(kw_only=True)
class ScoringOptions(OptionGroup):
    """Output, thread and verbosity options of `predict`."""

    help_title = "scoring"

    output: str | None = define_option(
        None, "write predictions, as .csv, .tsv, .parquet or .h5", "FILE", flags=("-o", "--output")
    )
    id: str | None = define_option(None, "copy this column to the predictions", "NAME")
    top: int | None = define_option(
        None, "output the K highest-scoring labels or classes per row", "K", make_integer_parser(1)
    )
    times: tuple[float, ...] = define_option(
        (), "cox: output survival probabilities at these times", "A,B", _parse_times
    )
    json: str | None = define_option(None, "write the metrics as JSON", "FILE")
    threads: int | None = define_option(
        None, "threads per rank (default: its share of the cores)", "N", make_integer_parser(1, 4096)
    )
    quiet: bool = define_option(False, "print nothing but errors")


@dataclass(kw_only=True)
class PredictOptions(ScoringOptions, PredictorOptions, NewDataOptions):
    """All options of `predict`."""


def _score_predictions(
    comm: Communicator, model: Model, shard: Shard, prediction: Prediction, options: PredictOptions
) -> dict[str, float]:
    assert shard.y is not None
    labels = build_held_out_labels(comm, shard, model.classes)
    scored_count = int(comm.allreduce_sum(np.count_nonzero(labels.weight)))
    if model.classes is not None:
        is_unseen = (labels.values < 0) & (labels.weight > 0)
        unseen_count = int(comm.allreduce_sum(np.count_nonzero(is_unseen)))
        unseen_examples = np.unique(np.concatenate(comm.allgather(np.unique(shard.y[is_unseen])[:8])))
        if unseen_count == scored_count:
            mismatch_message = (
                f"none of the labels ({format_list(unseen_examples)}) is among the model's classes "
                f"({format_list(model.classes)})"
            )
            if not options.output:
                raise InputError(
                    f"{mismatch_message}; use the same label values, or give -o FILE to predict without scoring"
                )
            log.warning(f"{mismatch_message}, so nothing is scored")
            return {}
        if unseen_count:
            log.warning(
                f"{unseen_count:,} rows have a label never seen in training ({format_list(unseen_examples)}), "
                "and count as misclassified"
            )
    metrics = model.compute_metrics(comm, labels, prediction)
    log.info(f"{scored_count:,} rows: {format_metrics(metrics)}")
    return metrics


def _check_top_option(model: Model, options: PredictOptions) -> None:
    if options.top is None:
        return
    class_count = 0 if model.classes is None else len(model.classes)
    if isinstance(model, MultiTargetModel):
        class_count = model.target_count if model.is_multilabel else 0
    if not class_count:
        raise InputError("--top needs a classifier, or a multi-label model with labels 0 and 1")
    if options.top > class_count:
        raise InputError(f"--top {options.top} exceeds the model's {class_count:,} classes or labels")
    if options.threshold is not None:
        raise InputError("give --top or --threshold, not both: --top selects by rank, regardless of probability")
    if not (options.output or isinstance(model, MultiTargetModel)):
        raise InputError("--top needs -o FILE, to write the classes to")


def _check_times_option(model: Model, options: PredictOptions) -> None:
    if not options.times:
        return
    if not (isinstance(model, LinearModel) and "baseline" in model.components):
        raise InputError("--times needs a finished cox model")
    if not options.output:
        raise InputError("--times needs -o FILE, to write the survival probabilities to")
    if (options.step, options.l1, options.l2) != (None, None, None):
        raise InputError("--times needs the baseline hazard, which is stored only for the path's selected step")


def _compute_extra_columns(
    model: Model, shard: Shard, margins: np.ndarray | None, times: Sequence[float]
) -> dict[str, np.ndarray]:
    if not isinstance(model, LinearModel) or margins is None:
        return {}
    if not times:
        return model.compute_extra_columns(shard, margins)
    from mpilin.model.survival import compute_survival_columns  # deferred: it loads the Cox kernels

    return compute_survival_columns(model.components["baseline"], shard, margins, times)  # type: ignore[arg-type]


def _write_output(comm: Communicator, output: PredictionOutput, shard: Shard, options: PredictOptions) -> None:
    with command.on_rank_0(comm, output_name=options.output), signals.terminate_on_signals(comm.rank == 0):
        write_predictions(comm, str(options.output), output.with_ids(shard.ids, options.id or "id"))
    log.info(f"wrote {shard.row_count:,} predictions to {options.output}")


def _predict_single_target(comm: Communicator, model: Model, shard: Shard, options: PredictOptions) -> dict[str, Any]:
    prediction = model.predict(shard, options.threshold)
    check_stream_unchanged(comm, shard)
    metrics = {} if shard.y is None else _score_predictions(comm, model, shard, prediction, options)
    if options.top and model.classes is not None:
        _write_output(comm, build_top_k_output(prediction, model.classes, options.top), shard, options)
    elif options.output:
        extra_columns = _compute_extra_columns(model, shard, prediction.score, options.times)
        _write_output(comm, build_single_target_output(prediction, model.classes, extra_columns), shard, options)
    return {"metrics": metrics, **metrics}


def _predict_multi_target(
    comm: Communicator, model: MultiTargetModel, shard: Shard, options: PredictOptions
) -> dict[str, Any]:
    with comm.synchronize_errors():
        scorer = MultiTargetScorer(model, shard, options.threshold, options.top)
    if options.output:
        _write_output(comm, scorer.build_output(), shard, options)
    if shard.targets is None:
        return {"metrics": {}}
    target_scores, metrics = scorer.compute_scores(comm)
    log.info(f"{shard.row_count:,} rows, over {model.target_count:,} targets: {format_metrics(metrics)}")
    return {"metrics": metrics, **metrics, "targets": {"names": model.names, **target_scores}}


def main(comm: Communicator, arguments: Sequence[str]) -> int:
    """Run `mpilin predict` with `arguments` and return the exit status. Collective."""
    option_groups = [ScoringOptions, PredictorOptions, FeatureMatchingOptions, MemoryOptions, DataOptions]
    parser = CommandParser("predict", "MODEL DATA... [options]", __doc__, _EXAMPLES, option_groups)
    parser.add_argument("model", metavar="MODEL", help="a model or a checkpoint")
    parser.add_argument("data", nargs="+", metavar="DATA", help="input files, read as one data set")
    user_options = parser.parse_arguments(arguments)
    model_path = user_options.pop("model")
    paths = user_options.pop("data")
    options = PredictOptions(**user_options)
    if options.quiet:
        log.setLevel(logging.ERROR)
    if options.id and not options.output:
        raise InputError("--id needs -o FILE, to copy the column to")
    if options.output:
        select_writer(options.output)
    output_paths = [options.output, options.json]
    declare_outputs(output_paths)
    with comm.synchronize_errors():
        if comm.rank == 0:
            validate_outputs(output_paths, [model_path, *options.list_input_paths(paths)])
        model = select_predictor(load_model(model_path), options)
        _check_top_option(model, options)
        _check_times_option(model, options)
    thread_count, cores = comm.allocate_cores(options.threads)
    budget = MemoryBudget(comm, options, thread_count, cores)
    with threads.use_threads(thread_count, cores):
        model, shard = read_for_model(comm, model, paths, options, options.id, budget)
        has_labels = (shard.targets if isinstance(model, MultiTargetModel) else shard.y) is not None
        if not has_labels and not options.output:
            raise InputError(
                f"{paths[0]} has no labels to score against; name them with --y or --labels, or give -o FILE"
            )
        model.warn_of_unseen_values(comm, shard)
        if isinstance(model, MultiTargetModel):
            scores = _predict_multi_target(comm, model, shard, options)
        else:
            scores = _predict_single_target(comm, model, shard, options)
    with command.on_rank_0(comm, output_name=options.json) as is_root:
        if is_root and options.json:
            save_json({"model": model.name, "rows": shard.row_count, **scores}, options.json)
    return exit_status.SUCCESS
