"""Execution of `train` after option parsing, in a separate module so that `--help` does not import numba."""

import json
import shlex
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any
from zlib import crc32

import h5py

from mpilin import exit_status, progress, signals
from mpilin.cli import command
from mpilin.cli.default_output import DefaultOutput
from mpilin.cli.loading import load_training_data
from mpilin.clock import CLOCK
from mpilin.errors import InputError
from mpilin.files import check_outputs, declare_outputs
from mpilin.fit import job, retained_rows
from mpilin.fit.planning import memory_estimate, planner, read_planning
from mpilin.fit.planning.memory_budget import MemoryBudget, choose_streaming_plan
from mpilin.fit.planning.memory_messages import build_dry_run_report
from mpilin.fit.run import CheckpointSaveError, FitResult, Run
from mpilin.io.paths.overlap import validate_outputs
from mpilin.io.reading.scan import scan_dataset
from mpilin.logger import log
from mpilin.metrics.scoring import format_metrics
from mpilin.model.file import save_json, save_model
from mpilin.model.model import Model
from mpilin.options.training import Options
from mpilin.parallel import threads
from mpilin.parallel.communicator import Communicator
from mpilin.parallel.contention import ContentionMeter
from mpilin.parallel.memory import format_bytes
from mpilin.version import __version__


def _log_environment(comm: Communicator, thread_count: int) -> dict[str, Any]:
    """Log the hosts, cores and network link, and return them as summary entries.

    These lines reveal a slow transport or incorrect core binding.
    """
    ranks_by_host = Counter(placement.host for placement in comm.placements)
    cores_by_host = {
        host: len(frozenset().union(*(placement.cores for placement in comm.placements if placement.host == host)))
        for host in ranks_by_host
    }
    host_description = ", ".join(
        f"{host} ({ranks_by_host[host]} on {cores_by_host[host]} cores)" for host in list(ranks_by_host)[:4]
    )
    if len(ranks_by_host) > 4:
        host_description += f" and {len(ranks_by_host) - 4} more hosts"
    log.info(
        f"mpilin {__version__}, {comm.get_library_version()}: "
        f"{comm.size} ranks x {thread_count} threads on {host_description}"
    )
    link = comm.link if comm.size > 1 else None
    if link:
        log.info(f"between ranks: latency {1e6 * link.latency:,.0f} us, {8e-9 * link.bandwidth:.3g} Gbit/s")
    oversubscribed_hosts = [host for host in ranks_by_host if ranks_by_host[host] * thread_count > cores_by_host[host]]
    for host in oversubscribed_hosts[:1]:
        log.info(
            f"oversubscribed: {ranks_by_host[host] * thread_count} threads share {cores_by_host[host]} cores on {host}"
        )
    return {"hosts": len(ranks_by_host), "oversubscribed": comm.is_oversubscribed, "link": link and link._asdict()}


def _log_result(result: FitResult, options: Options, model_path: str) -> None:
    summary: dict[str, Any] = result.model.summary
    format_specs = {"objective": ".10g", "gap": ".2g", "nonzeros": ",", "leaves": ","}
    statistics_text = ", ".join(
        f"{name} {summary[name]:{format_spec}}"
        for name, format_spec in format_specs.items()
        if summary.get(name) is not None
    )
    if description := result.model.format_description():
        log.info(description)
    log.info(f"{result.status} after {summary['iterations']} iterations: {statistics_text}")
    if summary.get("metrics"):
        weighting_note = " (with class weights)" if options.class_weight else ""
        log.info(
            f"{'held-out' if options.has_held_out else 'training'} {format_metrics(summary['metrics'])}{weighting_note}"
        )
    if summary["streamed"]:
        log.info(f"streamed in {summary['passes']:,} passes over X")
    log.info(f"wrote {model_path}")
    log.info("seconds: " + ", ".join(f"{phase} {seconds:.2f}" for phase, seconds in summary["seconds"].items()))


def _resolve_checkpoint_path(comm: Communicator, paths: list[str], options: Options) -> str | None:
    """Validate the output paths and return the checkpoint path. Collective.

    Returns None if the model is written to a device and `--checkpoint` is not given.
    """
    output_path = str(options.output)
    checkpoint_path = options.checkpoint
    with command.on_rank_0(comm) as is_root:
        if is_root:
            if not checkpoint_path and (Path(output_path).is_file() or not Path(output_path).exists()):
                checkpoint_path = f"{output_path.removesuffix('.h5')}.checkpoint.h5"
            input_paths = options.list_input_paths([*paths, *options.validation])
            validate_outputs([output_path, options.json, checkpoint_path], input_paths)
            check_outputs([options.json, checkpoint_path], [options.init])
    checkpoint_path = comm.broadcast_object(checkpoint_path)
    declare_outputs([output_path, options.json, checkpoint_path])
    return checkpoint_path


def _read_model_id(path: Path) -> str:
    """Return the id in the model's origin, or a checksum of the file's size and modification time if it has none."""
    with suppress(OSError, KeyError, ValueError), h5py.File(path, "r", locking=False) as file:
        return str(json.loads(file["origin"][()])["id"])
    return f"{crc32(repr((path.stat().st_size, path.stat().st_mtime_ns)).encode()):08x}"


def _save_model(run: Run, model: Model, default_output: DefaultOutput | None) -> str:
    """Save `model` and return, on rank 0, the path to which it was written. Collective."""
    path = str(run.options.output)
    with command.on_rank_0(run.comm, output_name=path) as is_root:
        if default_output is None or run.checkpoint is None:  # no checkpoint: the output path is a device
            save_model(model, path, run.comm)
        else:
            model_id = run.checkpoint.model_id
            model.origin["id"] = model_id
            save_model(model, default_output.get_unique_path(model_id), run.comm)
            if is_root:
                path = default_output.publish(model_id, _read_model_id)
    return path


def _report_interruption(run: Run, result: FitResult) -> None:
    message = f"stopped by {result.reason} after {len(run.history)} iterations"
    if run.checkpoint:
        command.print_error(f"{message}. The state is in {run.checkpoint.path}; run the same command again to continue")
    else:
        command.print_error(f"{message}. Nothing was saved; give --checkpoint FILE to be able to continue")


def _execute_dry_run(
    comm: Communicator, paths: list[str], options: Options, budget: MemoryBudget, thread_count: int
) -> int:
    metadata = scan_dataset(comm, paths, job.build_read_options(options))
    rank_count = options.ranks or comm.size
    thread_count = options.threads or max(1, int(comm.allreduce_sum(thread_count)) // rank_count)
    spec = read_planning.estimate_problem_spec(metadata, options, thread_count)
    in_memory_plan = planner.choose_plan(replace(spec, rank_count=rank_count))
    is_for_other_nodes = options.ranks and not options.memory
    summary, lines = build_dry_run_report(
        in_memory_plan if is_for_other_nodes else budget.adjust_plan(in_memory_plan)[0], budget.limit
    )
    with suppress(InputError):
        streamed_plan = choose_streaming_plan(in_memory_plan.spec)
        summary["least_memory"] = round(
            budget.compute_required_bytes(
                memory_estimate.estimate_peak_memory(streamed_plan), streamed_plan.spec.statistics
            )
        )
        lines.append(f"minimum memory per rank, with X streamed: {format_bytes(summary['least_memory'])}")
    print(*lines, sep="\n", flush=True)
    with command.on_rank_0(comm, output_name=options.json) as is_root:
        if is_root and options.json:
            save_json(summary, options.json)
    return exit_status.SUCCESS


def run_training(
    comm: Communicator,
    paths: list[str],
    options: Options,
    arguments: Sequence[str],
    default_output: DefaultOutput | None,
) -> int:
    """Load the data, fit and save the model, and return the exit status. Collective.

    `default_output` is None if the user gave `--output`.
    """
    checkpoint_path = _resolve_checkpoint_path(comm, paths, options)
    thread_count, cores = comm.allocate_cores(options.threads)
    environment_summary = _log_environment(comm, thread_count)
    budget = MemoryBudget(comm, options, thread_count, cores)
    if options.dry_run:
        return _execute_dry_run(comm, paths, options, budget, thread_count)
    run = Run(comm, options, checkpoint_path, signals.get_received_signal)
    with threads.use_threads(thread_count, cores), progress.capture_warnings():
        data = load_training_data(comm, paths, options, budget, thread_count)
        retained_shard = retained_rows.select_retained_rows(comm, data.shard, data.validation)
        contention_meter = ContentionMeter()
        try:
            with progress.show_progress("fitting"), data.detect_changes(comm):
                result = job.fit(run, data.shard, data.validation)
                if result.status != "interrupted":
                    retained_rows.add_breakdown(comm, result.model, retained_shard)
        except CheckpointSaveError as error:
            with command.on_rank_0(comm) as is_root:
                if is_root:
                    command.print_error(f"error: {error}")
            return exit_status.FAILURE
    result.model.origin |= {"command": shlex.join(["mpilin", "train", *arguments]), "data": paths}
    result.model.summary |= (
        environment_summary
        | data.build_summary(comm)
        | {"cpu_wait_fraction": contention_meter.measure_wait_fraction(comm)}
    )
    is_finished = result.status != "interrupted"
    if is_finished:
        result.model.summary["output"] = _save_model(run, result.model, default_output)
        run.remove_checkpoint()
    with command.on_rank_0(comm, output_name=options.json) as is_root:
        if is_root:
            result.model.summary["seconds"]["total"] = CLOCK.get_elapsed_seconds()
            if options.json:
                save_json(result.model.summary, options.json)
            if is_finished:
                _log_result(result, options, result.model.summary["output"])
            else:
                _report_interruption(run, result)
            if result.status == "stalled":
                command.print_error(f"not converged: {result.reason}")
    if not paths:
        log.info(f"that was a demo. For your own data: mpirun -n {comm.size} python -m mpilin.train data.h5")
    return {"stalled": exit_status.NOT_CONVERGED, "interrupted": exit_status.INTERRUPTED}.get(
        result.status, exit_status.SUCCESS
    )
