"""Migration of linear fits from checkpoint formats 1 and 2, which identify a solve by its position among the stages."""

from collections import deque
from collections.abc import Iterator
from itertools import product
from typing import Any

import numpy as np

from mpilin import registry
from mpilin.fit.checkpointing.checkpoint import Arrays
from mpilin.fit.linear.path_results import FULL_DATA, format_score_key, format_solution_key
from mpilin.fit.selection.penalty_grid import PenaltySchedule
from mpilin.options import rules
from mpilin.options.training import Options


def _pack_step(batch: Arrays, index: int, history_row: dict[str, Any]) -> Arrays:
    """Return step `index` of `batch` as the stage of one solve, with the objective and gap of `history_row`."""
    entries = slice(*batch["path_starts"][index : index + 2])
    return {
        "indices": batch["path_indices"][entries].astype(np.int64),
        "values": batch["path_values"][entries],
        "intercept": batch["path_intercepts"][index],
        "figures": np.array([history_row["objective"], history_row["objective"], history_row["gap"]], np.float64),
        "ending": batch["path_ending"][:2],
    }


def _convert_homotopy_stages(stages: list[Arrays], state: Arrays, history: list[dict[str, Any]]) -> Iterator[Arrays]:
    """Yield one stage for each solved step, and after each step of a fold one for its held-out scores.

    The homotopy has one stage for a batch of steps, then one for each step that needed an iterative solver and, in a
    fold, one for the batch's scores. `state` is the unfinished stage. The steps of a fold without scores are omitted.
    """
    pending_stages = deque([*stages, state])
    step_rows = deque(history_row for history_row in history if "step" in history_row and "l1" in history_row)
    while pending_stages and "path_l1" in pending_stages[0]:
        batch = pending_stages.popleft()
        history_rows = [step_rows.popleft() for _ in batch["path_l1"]]
        step_stages = [_pack_step(batch, index, history_row) for index, history_row in enumerate(history_rows)]
        for index in batch.get("path_unproved", np.zeros(0)).tolist():
            if not (pending_stages and "figures" in pending_stages[0]):
                del step_stages[index:]
                pending_stages.clear()
                break
            step_stages[index] = pending_stages.popleft()
        if "fold" not in history_rows[0]:
            yield from step_stages
        elif pending_stages:
            scores = pending_stages.popleft()
            for stage, values in zip(step_stages, np.column_stack(list(scores.values())), strict=True):
                yield stage
                yield {"names": np.array(list(scores)), "scores": values}


def _iterate_fold_steps(options: Options) -> Iterator[tuple[int, int]]:
    """Yield (fold, step) in the order of the stages: for each batch of steps, the full data and then each fold."""
    schedule = PenaltySchedule(options, is_wide=False)
    while steps := schedule.add_batch():
        yield from product((FULL_DATA, *range(options.cv or 0)), steps)


def _name_sequential_stages(stages: list[Arrays], options: Options, loss_count: int) -> tuple[Arrays, Arrays]:
    """Return the results in `stages` by name, and the additional state of the solve that follows them.

    Each class has a stage, and a fold's classes are followed by one of scores. If a loss parameter is estimated, each
    solve is followed by a stage with the estimate, and is repeated until that has converged.
    """
    pending = deque(stages)
    results: Arrays = {}
    parameter_names = registry.get_family(options.model).list_estimated_parameters(vars(options))
    for fold, step in _iterate_fold_steps(options):
        for loss_index in range(loss_count):
            key = format_solution_key(step, fold, loss_index)
            estimate: Arrays = {}
            while True:
                if not (pending and "figures" in pending[0]):
                    return results, {"entry": np.array([step, fold, loss_index])} | estimate
                stage = pending.popleft()
                if not (pending and "settled" in pending[0]):
                    break
                estimate = {"parameters": pending[0]["values"]}
                if pending.popleft()["settled"]:
                    stage = stage | estimate | {"parameter names": np.array(parameter_names)}
                    break
            results |= {key if name == "figures" else f"{key} {name}": array for name, array in stage.items()}
        if fold != FULL_DATA and pending:
            scores = pending.popleft()
            key = format_score_key(step, fold)
            results |= {key: scores["scores"], f"{key} names": scores["names"]}
    return results, {}


def convert_stages(
    stages: list[Arrays], state: Arrays, record: dict[str, Any], options: Options, loss_count: int
) -> tuple[list[Arrays], Arrays, Arrays]:
    """Return the stages that remain positional, the named results, and the state of the interrupted solve."""
    is_resampling = "batches" in record["history"][-1]
    results = state if is_resampling else {}  # resamples and batched folds had named results already
    if rules.uses_homotopy(options):
        return stages, results, {} if is_resampling else state
    if record["solver"] == "lanes":
        return [], {name: array for stage in (*stages, state) for name, array in stage.items()}, {}
    if record["solver"] == "lars":
        stages = list(_convert_homotopy_stages(stages, state, record["history"]))
    named_results, entry_state = _name_sequential_stages(stages, options, loss_count)
    has_entry = "w" in state and "entry" in entry_state and record["solver"] != "lars"
    return (
        [],
        results | named_results,
        state | entry_state | {"solver": np.array(record["solver"])} if has_entry else {},
    )
