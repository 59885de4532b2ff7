"""Fits with --absorb, and the equivalent designs with explicit indicator columns."""

import numpy as np
import pandas as pd


def train_absorbed(cli, table, model, absorb, *extra_arguments, **run_kwargs):
    table.to_parquet(path := cli.work_directory / "panel.parquet")
    return cli.train(path, "--model", model, "--absorb", absorb, *extra_arguments, **run_kwargs)


def build_indicator_design(table, absorbed_names):
    """Return a full-rank design: columns a and b, and a basis of the indicators of `absorbed_names`."""
    indicators = pd.get_dummies(table[absorbed_names].astype(str)).to_numpy(float)
    left_vectors, singular_values, _ = np.linalg.svd(indicators, full_matrices=False)
    return np.column_stack([table[["a", "b"]], left_vectors[:, singular_values > 1e-8]])
