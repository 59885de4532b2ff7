"""Predicted speed-up of trees on more ranks, for inputs that take one core about ten seconds."""

import numpy as np

from bench.datasets import make_events, save_dataset
from bench.options import add_name_selection, add_shared_options
from bench.problems import TREE_ARGUMENTS
from bench.timing import predict_speedup, simulate_scaling


def make_pixels(rng, row_count):
    """784 bytes per row and ten classes, so that a node's histogram takes 8 MB."""
    patterns = rng.integers(0, 32, (10, 784), np.uint8)
    y = rng.integers(10, size=row_count)
    return rng.integers(0, 224, (row_count, 784), np.uint8) + patterns[y], y


JOBS = {
    "events": (make_events, 20_000_000, TREE_ARGUMENTS),
    "events-deep": (make_events, 7_000_000, ("--model", "tree")),
    "pixels": (make_pixels, 750_000, TREE_ARGUMENTS),
}


def add_arguments(parser):
    add_name_selection(parser, JOBS)
    add_shared_options(parser, "--scale", "--ranks")


def run(arguments):
    for name in arguments.names:
        make_data, row_count, options = JOBS[name]
        path = save_dataset("data.h5", *make_data(np.random.default_rng(0), int(row_count * arguments.scale)))
        serial, parallel = simulate_scaling(path, *options, ranks=arguments.ranks)
        yield {
            "job": name,
            **predict_speedup(serial, parallel),
            "critical_path": parallel["seconds"]["critical_path"],
            "collectives": parallel["collectives"],
            "traffic_mb": sum(parallel["traffic"].values()) / 1e6,
            "leaves": parallel["leaves"],
        }
