"""The entry point of a fit, shared by the commands and the estimators."""

import numpy as np

from mpilin import progress, registry
from mpilin.clock import CLOCK
from mpilin.data.shard import Shard
from mpilin.fit import driver, training_statistics
from mpilin.fit.run import FitInterruptedError, FitResult, Run
from mpilin.io.source import ReadOptions
from mpilin.options import rules
from mpilin.options.training import Options


def build_read_options(options: Options) -> ReadOptions:
    """Return the options for reading the training data, given resolved `options`."""
    for_tree = options.model in registry.TREES
    return ReadOptions(options, for_tree=for_tree, needs_baseline=not for_tree and not rules.is_penalised(options))


def fit(run: Run, shard: Shard, validation: Shard | None = None) -> FitResult:
    """Fit a model, and attach its summary and training statistics. Collective.

    `run.options` must be resolved. If the run is interrupted, the result holds the best model so far.
    """
    with progress.capture_warnings() as warnings, np.errstate(all="ignore"):  # a trial step may overflow
        training = training_statistics.compute_feature_statistics(run.comm, shard, run.options)
        label_shard = training_statistics.drop_features(shard)
        validation_label_shard = validation and training_statistics.drop_features(validation)
        run.start_fit(shard, validation)
        try:
            with CLOCK.time_phase("solve"):
                result = driver.fit(run, shard, validation, training.counts)
        except FitInterruptedError as stop:
            result = stop.result
        run.costs.attach_summary(result, run.history)
        if result.status != "interrupted" and shard.targets is None:  # after a signal, exit as soon as possible
            training_statistics.add_label_statistics(
                run.comm, training, result.model, label_shard, validation_label_shard, run.options
            )
    training.warnings = list(warnings)
    if result.status == "stalled":
        training.warnings.append(f"not converged: {result.reason}")
    result.model.training = training
    return result
