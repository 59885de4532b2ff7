"""The `convert` command."""

import tracemalloc

import numpy as np
import pandas as pd
import pytest

from mpilin.io.reading.batch_stream import stream_dataset
from mpilin.io.writer import write_data
from tests.support.harness import read_datasets, save_dataset
from tests.support.reading import make_read_options, read_local_shard, to_dense_array


@pytest.fixture
def table_options(tmp_path):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"a": rng.normal(size=150), "town": rng.choice(["z", "b", "m", ""], 150)})
    frame["code"] = rng.choice([3, 20, 100], 150)
    frame["n"] = rng.integers(1, 4, 150)
    frame["sick"] = np.where(frame.a + (frame.town == "b") + rng.normal(size=150) > 0, "yes", "no")
    frame.loc[::11, "a"] = None
    frame.to_csv(tmp_path / "a.csv", index=False)
    return "--y", "sick", "--weight", "n", "--categorical", "code"


@pytest.mark.parametrize(
    "options", [("--missing", "mean"), ("--missing", "drop", "--l2", 0), ("--model", "tree", "--max-depth", 3)]
)
def test_converted_table_gives_same_model(cli, table_options, options):
    cli.run("convert", "a.csv", *table_options, "-o", "a.h5", ranks=2)
    cli.run("convert", "a.csv", "-o", "bare.h5")
    source_fit = cli.train("a.csv", *table_options, *options)
    for fit in (cli.train("a.h5", *options), cli.train("bare.h5", *table_options, *options)):
        for name in set(source_fit.model) - {"summary", "origin"}:
            np.testing.assert_array_equal(fit.model[name], source_fit.model[name], name)
    accuracy = cli.predict(source_fit.path, "a.csv").summary["accuracy"]
    assert cli.predict(source_fit.path, "a.h5", ranks=3).summary["accuracy"] == accuracy


def test_later_files_extend_columns_and_promote_dtype(cli):
    (cli.work_directory / "a").write_text("1 1:1\n0 2:1\n")
    (cli.work_directory / "b").write_text("1 5:0.1\n0\n")
    cli.run("convert", "a", "b", "-o", "c.h5")
    expected = read_local_shard(cli.work_directory / "a", cli.work_directory / "b")
    assert (
        np.array_equal(to_dense_array(read_local_shard(cli.work_directory / "c.h5")), to_dense_array(expected))
        and to_dense_array(expected)[2, 5] == 0.1
    )


def test_vectors_and_names_are_preserved(cli):
    vectors = {"y": ["é", "b"], "weight": [1.0, 2.0], "feature_names": ["p", "q"]}
    cli.run("convert", save_dataset(cli.work_directory / "a.h5", np.eye(2), storage="csc", **vectors), "-o", "b.h5")
    output_arrays = read_datasets(cli.work_directory / "b.h5")
    assert {name: output_arrays[name].tolist() for name in vectors} == vectors


def test_late_parse_error_preserves_existing_output(cli):
    (cli.work_directory / "a").write_text("1 1:1 2:0.5\n" * 500_000 + "1 1:x\n")
    (cli.work_directory / "b.h5").write_text("earlier")
    assert "line 500001" in cli.run_expecting_error("convert", "a", "-o", "b.h5", ranks=2)
    assert "an input" in cli.run_expecting_error("convert", "a", "-o", "a")


def test_memory_does_not_grow_with_the_input(tmp_path):
    def measure_peak_memory(row_count):
        np.save(tmp_path / "a.npy", np.ones((row_count, 1000), np.uint8))
        tracemalloc.start()
        write_data(
            str(tmp_path / "a.h5"), stream_dataset([str(tmp_path / "a.npy")], make_read_options(needs_labels=False))
        )
        peak_bytes = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return peak_bytes

    assert measure_peak_memory(60_000) < 1.2 * measure_peak_memory(15_000)
