"""Predicted speed-up of `predict` on more ranks: reading, scoring and writing, without start-up."""

import sys
from contextlib import nullcontext
from unittest.mock import patch

from mpilin.cli import predict  # first, because it sets the BLAS thread count before numpy loads

# isort: split
import numpy as np

from bench.datasets import save_dataset
from bench.environments import call_in_subprocess
from bench.options import add_shared_options
from bench.timing import MPIRUN, format_speedup
from mpilin.clock import CLOCK
from mpilin.data.shard import Features, TargetMetadata
from mpilin.model.file import save_model
from mpilin.model.linear import LinearModel
from mpilin.model.targets import MultiTargetModel
from mpilin.parallel.communicator import Communicator
from mpilin.parallel.costs import CLUSTER_LINK

JOBS = {
    "two classes, scores": "binary.model binary.h5",
    "two classes, HDF5": "binary.model binary.h5 -o out.h5",
    "two classes, Parquet": "binary.model binary.h5 -o out.parquet",
    "two classes, CSV": "binary.model binary.h5 -o out.csv",
    "1,000 targets, HDF5": "targets.model targets.h5 -o out.h5",
    "1,000 labels, top 5": "labels.model targets.h5 -o out.h5 --top 5",
}
WARM_UP_JOBS = ("two classes, Parquet", "1,000 labels, top 5")  # they load pyarrow and the kernels


def add_arguments(parser):
    add_shared_options(parser, "--scale", "--ranks")


def write_inputs(scale):
    rng = np.random.default_rng(0)
    X = rng.random((int(4e6 * scale), 40), np.float32)
    coef = rng.normal(size=(1, 40))
    save_dataset("binary.h5", X, (X @ coef[0].astype(np.float32) > rng.logistic(size=len(X))).astype(np.int8))
    model = LinearModel(name="logistic", features=Features(40), classes=np.arange(2), coef=coef, intercept=np.zeros(1))
    save_model(model, "binary.model")
    save_dataset("targets.h5", rng.random((int(1e5 * scale), 200), np.float32))
    fields = dict.fromkeys(("intercept", "l1", "l2"), np.zeros(1000))
    fields |= {"features": Features(200, targets=TargetMetadata(1000, None, {})), "coef": rng.normal(size=(1000, 200))}
    save_model(MultiTargetModel(name="least-squares", **fields), "targets.model")
    classes = np.tile([0.0, 1.0], (1000, 1))
    save_model(MultiTargetModel(name="logistic", target_classes=classes, **fields), "labels.model")


def measure_jobs():
    """Return the predicted seconds of each job on rank 0, and None on the other ranks. Collective."""
    comm = Communicator.create_world()
    predicted_seconds = {}

    def read_counters():
        return np.array([comm.measure_critical_path(), comm.collective_count, comm.shared_bytes + comm.exchanged_bytes])

    for name in [*WARM_UP_JOBS, *JOBS]:
        initial_counters = read_counters()
        with CLOCK.time_phase("solve"), patch.object(CLOCK, "time_phase", nullcontext):  # count reading as work
            predict.main(comm, [*JOBS[name].split(), "--quiet", "--threads", "1"])
        seconds, collective_count, traffic_bytes = comm.allreduce_max_inplace(read_counters() - initial_counters)
        predicted_seconds[name] = seconds + CLUSTER_LINK.estimate_seconds(comm.size, collective_count, traffic_bytes)
    return predicted_seconds if comm.rank == 0 else None


def run(arguments):
    write_inputs(arguments.scale)
    serial, parallel = (
        call_in_subprocess(sys.executable, measure_jobs, launcher=[MPIRUN, "-n", rank_count])
        for rank_count in (1, arguments.ranks)
    )
    for name in JOBS:
        yield {"job": name, **format_speedup(serial[name], parallel[name])}
