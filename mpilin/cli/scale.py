"""Time a training job at several rank and thread counts, and extrapolate to more ranks."""

import json
import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from itertools import product
from pathlib import Path
from typing import Any
from zlib import crc32

from mpilin import exit_status
from mpilin.cli import command, train
from mpilin.cli.default_output import DefaultOutput
from mpilin.errors import InputError
from mpilin.files import replace_atomically
from mpilin.io.paths.overlap import validate_outputs
from mpilin.logger import log
from mpilin.options.declare import (
    CommandParser,
    OptionGroup,
    define_option,
    format_flag,
    make_integer_parser,
    make_number_parser,
    override_options,
    parse_names,
)
from mpilin.options.training import Options
from mpilin.parallel.communicator import Communicator
from mpilin.scaling import runs
from mpilin.scaling.forecast import ScalingForecast
from mpilin.scaling.study import ScalingStudy, resolve_link

_EXAMPLES = """\
  mpilin scale --ranks 1,2,4,8 -- data.h5 --l2 0.1
  mpilin scale --ranks 1,4,16,64 -- data.h5 --l1 1     # simulated if ranks exceed cores
  mpilin scale --ranks 1,2,4 --threads 1,8 --weak -- data.h5 --solver newton
  mpilin scale --ranks 1,2 --rows 1e9 --predict 256,1024 --latency 2 --bandwidth 3 -- data.h5"""

_PLOT_SUFFIXES = (".png", ".svg", ".pdf")
_DEFAULT_DOUBLING_COUNT = 6  # rank-count doublings to extrapolate without --predict


def _parse_counts(value: Any) -> tuple[int, ...]:
    return tuple(sorted({make_integer_parser(1, 1 << 20)(token) for token in parse_names(value)}))


@dataclass(kw_only=True)
class StudyOptions(OptionGroup):
    """Options of `scale`: the configurations to run, the output files and the extrapolation."""

    help_title = "scaling study"

    ranks: tuple[int, ...] = define_option((1, 2), "the rank counts to run (default 1,2)", "A,B,C", _parse_counts)
    threads: tuple[int, ...] = define_option((1,), "the thread counts per rank (default 1)", "A,B,C", _parse_counts)
    weak: bool = define_option(False, "weak scaling: replicate DATA in proportion to the core count")
    repeat: int = define_option(1, "run each configuration N times, and keep the fastest", "N", make_integer_parser(1))
    launcher: str | None = define_option(
        None, "the MPI launcher (default 'mpirun -n {ranks}'; in a SLURM allocation, srun)", "COMMAND"
    )
    json: str = define_option("scale.json", "the results (default scale.json)", "FILE")
    plot: str | None = define_option(None, "the plot, as .png, .svg or .pdf (default: beside the JSON)", "FILE")
    predict: tuple[int, ...] = define_option(
        (), "the rank counts to predict (default: six doublings)", "A,B,C", _parse_counts
    )
    rows: int | None = define_option(None, "predict for N rows of similar data", "N", make_integer_parser(1))
    latency: float | None = define_option(
        None,
        "predict for this latency (default: as measured between hosts, or 5)",
        "MICROSECONDS",
        make_number_parser(0),
    )
    bandwidth: float | None = define_option(
        None, "predict for this bandwidth per rank", "GBIT/S", make_number_parser(0, is_min_exclusive=True)
    )


def _parse_arguments(arguments: Sequence[str]) -> tuple[StudyOptions, list[str]]:
    separator_index = arguments.index("--") if "--" in arguments else len(arguments)
    parser = CommandParser("scale", "[options] -- TRAIN-ARGS", __doc__, _EXAMPLES, [StudyOptions])
    if separator_index >= len(arguments) - 1 and not {"-h", "--help", "--version"} & set(arguments):
        raise InputError("give the job to time after --, as in: mpilin scale --ranks 1,2,4 -- data.h5")
    return StudyOptions(**parser.parse_arguments(arguments[:separator_index])), list(arguments[separator_index + 1 :])


def _build_weak_scaling_arguments(
    arguments: list[str], paths: list[str], train_options: Options, copy_count: int, base_run: runs.RunMeasurement
) -> list[str]:
    """Return `train` arguments that read `copy_count` copies of the data.

    The penalties are multiplied by `copy_count`, so every size has the same optimum and a similar iteration count.
    """
    if any(argument.startswith("-C") for argument in arguments):
        penalty_arguments = ["-C", repr(1 / (copy_count * (train_options.l2 or 1)))]
    else:
        strengths = {"l1": train_options.l1, "l2": train_options.l2}
        penalty_arguments = [
            argument
            for name, value in strengths.items()
            if value
            for argument in (format_flag(name), repr(copy_count * value))
        ]
    if train_options.penalties:
        penalty_arguments += ["--penalties", ",".join(repr(copy_count * value) for value in train_options.penalties)]
    # An explicit penalty disables automatic scaling, so request the base run's scaling.
    if train_options.standardize is None and base_run.standardize:
        penalty_arguments.append("--auto-scale" if base_run.auto_scale or train_options.auto_scale else "--standardize")
    return [*paths * (copy_count - 1), *override_options(arguments, penalty_arguments)]


def _resolve_plot_path(options: StudyOptions) -> str | None:
    if not find_spec("matplotlib"):
        if options.plot:
            raise InputError("--plot needs matplotlib: pip install 'mpilin[plots]'")
        log.info("there will be no plot without matplotlib: pip install 'mpilin[plots]'")
        return None
    plot_path = options.plot or str(Path(options.json).with_suffix(".png"))
    if Path(plot_path).suffix.lower() not in _PLOT_SUFFIXES:
        raise InputError(f"--plot must end in one of {', '.join(_PLOT_SUFFIXES)}")
    return plot_path


def _compute_study_id(content: bytes) -> str:
    return f"{crc32(content):08x}"


def _read_study_id(path: Path) -> str:
    return _compute_study_id(path.read_bytes() if path.exists() else b"")


def _write_results(
    study: ScalingStudy,
    options: StudyOptions,
    plot_path: str | None,
    arguments: list[str],
    default_outputs: dict[str, DefaultOutput],
) -> None:
    train_command = shlex.join(["mpilin", "train", *arguments])
    results = study.to_json()
    print(study.format_table(), flush=True)
    content = (json.dumps({"command": train_command, **results}, indent=1) + "\n").encode()
    study_id = _compute_study_id(content)
    paths = {name: name for name in (options.json, plot_path) if name}
    paths |= {name: output.get_unique_path(study_id) for name, output in default_outputs.items()}
    with replace_atomically(paths[options.json]) as temporary_path:
        temporary_path.write_bytes(content)
    if plot_path:
        from mpilin.scaling.plot import plot_study

        plot_study(study, f"{results['scaling']} scaling of {train_command[:90]}", paths[plot_path])
    for name, output in reversed(default_outputs.items()):  # the plot first, because its id is read from the JSON file
        paths[name] = output.publish(study_id, lambda _: _read_study_id(Path(options.json)))
    log.info(f"wrote {' and '.join(paths.values())}")


def main(comm: Communicator, arguments: Sequence[str]) -> int:
    """Run `mpilin scale` with `arguments` and return the exit status. Requires a single rank."""
    options, train_arguments = _parse_arguments(arguments)
    if comm.size > 1:
        raise InputError("scale starts the ranks itself; run it without mpirun or srun")
    paths, train_options = train.parse_arguments(train_arguments)
    for name in {"checkpoint", "max_seconds", "dry_run"} & set(train_options.list_non_default_options()):
        raise InputError(
            f"{format_flag(name)} is not supported by scale, which times complete fits; --max-iter shortens them"
        )
    thread_counts = (
        (train_options.threads,)
        if train_options.threads and "threads" not in options.list_non_default_options()
        else options.threads
    )
    configurations = list(product(thread_counts, options.ranks))
    min_worker_count = thread_counts[0] * options.ranks[0]
    if options.weak and any(
        thread_count * rank_count % min_worker_count for thread_count, rank_count in configurations
    ):
        raise InputError(f"--weak needs each ranks x threads to be a multiple of the smallest, {min_worker_count}")
    plot_path = _resolve_plot_path(options)
    input_paths = [*train_options.list_input_paths([*paths, *train_options.validation]), train_options.init]
    validate_outputs([options.json, plot_path], input_paths)
    has_default_names = "json" not in options.list_non_default_options()
    default_outputs = {
        name: DefaultOutput(name)
        for name in (options.json, plot_path)
        if has_default_names and name and name != options.plot
    }
    launcher = options.launcher or runs.choose_default_launcher()
    measurements = list[runs.RunMeasurement]()
    status = exit_status.SUCCESS
    try:
        for thread_count, rank_count in configurations:
            copy_count = thread_count * rank_count // min_worker_count if options.weak else 1
            run_arguments = (
                _build_weak_scaling_arguments(train_arguments, paths, train_options, copy_count, measurements[0])
                if copy_count > 1
                else train_arguments
            )
            repetitions = [
                runs.measure_run(launcher, rank_count, thread_count, run_arguments) for _ in range(options.repeat)
            ]
            fastest_run = min(repetitions, key=lambda run: run.estimate_times()[0])
            measurements.append(fastest_run)
            time_text = (
                f"a critical path of {fastest_run.critical_path:.3f}"
                if fastest_run.oversubscribed
                else f"{fastest_run.seconds:.3f}"
            )
            log.info(f"{rank_count} ranks x {thread_count} threads: {time_text} s")
    except (runs.JobFailedError, InputError) as error:
        if not measurements and isinstance(error, InputError):
            raise
        command.print_error(f"error: {error}")
        status = exit_status.FAILURE  # completed measurements are still written
    if measurements:
        study = ScalingStudy(measurements, options.weak, resolve_link(measurements, options.latency, options.bandwidth))
        if (max_rank_count := max(run.ranks for run in measurements)) > 1:
            rank_counts = options.predict or [
                max_rank_count << power for power in range(1, _DEFAULT_DOUBLING_COUNT + 1)
            ]
            study.predict(ScalingForecast(measurements), rank_counts, options.rows)
        with command.on_rank_0(comm, output_name=options.json):
            _write_results(study, options, plot_path, train_arguments, default_outputs)
    return status
