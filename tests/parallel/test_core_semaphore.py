"""A rank releases the core semaphore while it waits for other ranks."""

import os

import numpy as np
import pytest

from tests.support.harness import launch_python, read_datasets, save_dataset


def test_shared_matrix_with_core_semaphore_does_not_deadlock(tmp_path):
    X = np.random.default_rng(0).normal(size=(300, 8))
    path = save_dataset(tmp_path / "data.h5", X, (X[:, :6] > 0).astype(float))
    for rank_count in (1, 5):
        arguments = ["-m", "mpilin.train", path, "--l2", "1", "--tol", "1e-10", "-o", f"{rank_count}.h5"]
        assert (
            launch_python(rank_count, *arguments, cwd=tmp_path, env=os.environ | {"MPILIN_TURNS": "1"}).returncode == 0
        )
    assert read_datasets(tmp_path / "5.h5")["coef"] == pytest.approx(read_datasets(tmp_path / "1.h5")["coef"], abs=1e-3)
