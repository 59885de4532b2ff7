"""Resolution of the weight type: frequency, sampling (inverse probability) or precision (inverse variance)."""

from dataclasses import replace

import numpy as np

from mpilin.data.labels import Labels
from mpilin.data.shard import Shard
from mpilin.errors import InputError
from mpilin.logger import log
from mpilin.options.training import Options
from mpilin.parallel.communicator import Communicator


def _infer_weight_type(comm: Communicator, weight: np.ndarray | None, options: Options) -> str | None:
    """Infer the weight type without --weight-type; return None if all weights are 0 or 1. Collective."""
    affects_result = bool(options.standard_errors or options.resample)
    has_fractions = weight is not None and comm.allreduce_max((weight != np.round(weight)).any())
    if weight is not None and not has_fractions and comm.allreduce_max(weight.max(initial=0)) > 1:
        if affects_result:
            affected_output = "standard errors" if options.standard_errors else "resamples"
            raise InputError(
                f"the weights in {options.weight or 'weight'!r} are integers, "
                f"whose meaning changes the {affected_output}. "
                "Give --weight-type frequency if a weight counts identical rows, --weight-type sampling for survey or "
                "propensity weights, or --weight-type precision for inverse variances"
            )
        return "frequency"
    if not (has_fractions or options.class_weight):
        return None
    if affects_result:
        weight_description = "fractional weights" if has_fractions else "class weights"
        log.info(f"{weight_description} are taken as sampling weights; --weight-type overrides that")
    return "sampling"


def resolve_weight_type(comm: Communicator, shard: Shard, labels: Labels, options: Options) -> Labels:
    """Return `labels` with `weight_type` and `frequency_weights` set. Collective.

    Combined with row weights, class weights are always sampling weights, so they add no observations.
    """
    if options.weight_type and shard.weight is None and not options.class_weight:
        raise InputError(f"--weight-type {options.weight_type} describes --weight, but the data has no weights")
    weight_type = options.weight_type or _infer_weight_type(comm, shard.weight, options)
    if options.class_weight and shard.weight is not None:
        return replace(
            labels, weight_type="sampling", frequency_weights=shard.weight if weight_type == "frequency" else None
        )
    return replace(labels, weight_type=weight_type)
