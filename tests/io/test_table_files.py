"""The cost of opening table files, and their size limits."""

import os
import pickle
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

from mpilin.errors import InputError
from mpilin.io.formats import csv_header, parquet, text
from mpilin.io.formats.detect import open_source
from tests.support.harness import ROOT
from tests.support.reading import make_read_options, read_local_shard, to_dense_array

TABLE = pd.DataFrame({"a": np.arange(60) / 4, "town": ["p", "q, r"] * 30, "y": np.arange(60.0)})


def record_calls(monkeypatch, module, name):
    calls = []
    original = getattr(module, name)
    monkeypatch.setattr(module, name, lambda *arguments: calls.append(arguments) or original(*arguments))
    return calls


def test_reading_tables_limits_threads_and_does_not_import_pandas(tmp_path):
    table = TABLE.assign(a=TABLE.a.where(TABLE.a > 1), when=pd.date_range("2024-03-04", periods=60))
    table.to_csv(tmp_path / "a.csv", index=False)
    table.to_parquet(tmp_path / "a.parquet")
    code = "import os, sys; from tests.support.reading import read_local_shard; "
    code += "[read_local_shard(path, missing='mean') for path in sys.argv[1:]]; "
    code += "print(len(os.listdir('/proc/self/task')), 'pandas' in sys.modules)"
    environment = os.environ | {"SLURM_CPUS_ON_NODE": "128", "OMP_NUM_THREADS": "128", "OPENBLAS_NUM_THREADS": "1"}
    command = [sys.executable, "-c", code, tmp_path / "a.csv", tmp_path / "a.parquet"]
    thread_count, is_pandas_imported = subprocess.check_output(
        command, cwd=ROOT, env=environment, text=True, timeout=200
    ).split()
    assert int(thread_count) < 10 and is_pandas_imported == "False"


@pytest.mark.parametrize("csv_options", [{}, {"sep": ";", "decimal": ","}, {"header": False}])
def test_csv_dialect_is_sniffed_at_most_once(tmp_path, monkeypatch, csv_options):
    paths = [tmp_path / f"{file_index}.csv" for file_index in range(3)]
    for file_index, path in enumerate(paths):
        TABLE[20 * file_index : 20 * file_index + 20].to_csv(path, index=False, **csv_options)
    sniff_calls = record_calls(monkeypatch, csv_header, "_detect_dialect")
    shard = read_local_shard(*paths, y="y" if csv_options.get("header", True) else "-1")
    # Comma-separated files need no dialect detection.
    assert to_dense_array(shard)[:, 0].tolist() == TABLE.a.tolist() and len(sniff_calls) == ("sep" in csv_options)


def test_rank_opens_only_its_files_of_parquet_directory(tmp_path, monkeypatch):
    for file_index in range(30):
        TABLE[2 * file_index : 2 * file_index + 2].to_parquet(tmp_path / f"{file_index:02}.parquet")
    # As when one rank sends it to the others.
    source = pickle.loads(pickle.dumps(open_source(str(tmp_path), make_read_options())))
    open_calls = record_calls(monkeypatch, parquet, "open_parquet_file")
    labels = []
    for rank in range(10):
        open_calls.clear()
        batches = source.iterate_batches(source.size * rank // 10, source.size * (rank + 1) // 10)
        labels += [label for batch in batches for label in batch.shard.y]
        assert len(open_calls) == 3
    assert labels == TABLE.y.tolist()


def test_parquet_files_may_be_empty_or_differ_in_types_but_not_columns(tmp_path):
    TABLE[:0].to_parquet(tmp_path / "0.parquet")
    TABLE.assign(town=None).to_parquet(tmp_path / "1.parquet")
    TABLE.to_parquet(tmp_path / "2.parquet")
    assert read_local_shard(tmp_path).features.names == ["a", "town=p", "town=q, r", "town=(missing)"]
    TABLE.assign(a="none").to_parquet(tmp_path / "3.parquet")
    assert "a=none" in read_local_shard(tmp_path, categorical="a").features.names
    TABLE.drop(columns="a").to_parquet(tmp_path / "3.parquet")
    with pytest.raises(InputError, match="differ in their columns: a"):
        read_local_shard(tmp_path)


@pytest.mark.parametrize("preceding_row_count", [0, 60_000])
def test_line_just_over_length_limit_is_rejected(tmp_path, monkeypatch, preceding_row_count):
    monkeypatch.setattr(text, "MAX_LINE_BYTES", 1 << 20)
    (tmp_path / "a.csv").write_text(
        "a,b,y\n" + "2,c,1\n" * preceding_row_count + "1," + "x" * (1 << 20) + ",0\n2,c,1\n"
    )
    with pytest.raises(InputError, match="a line of more than 1 MB"):
        read_local_shard(tmp_path / "a.csv", drop="b")
