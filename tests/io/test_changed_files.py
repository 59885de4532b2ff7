"""Detection of files that change between the metadata scan and the end of reading."""

import gzip
import os
import shutil

import numpy as np
import pandas as pd
import pytest

from mpilin.errors import InputError
from mpilin.io.reading.batch_stream import stream_dataset
from mpilin.io.reading.reader import read_shard
from mpilin.io.reading.scan import scan_dataset
from mpilin.parallel.communicator import Communicator
from tests.support.harness import launch_python, save_dataset
from tests.support.reading import make_read_options

FRAME = pd.DataFrame(np.random.default_rng(0).normal(size=(300, 3)), columns=["y", "a", "b"])
SWAPPED_FRAME = FRAME[["y", "b", "a"]]


def format_libsvm(frame):
    return "".join(f"{y} 1:{a} 2:{b}\n" for y, a, b in frame.to_numpy()).encode()


WRITERS = {
    "a.csv": lambda path, frame: frame.to_csv(path, index=False),
    "a.parquet": lambda path, frame: frame.to_parquet(path),
    "a.svm": lambda path, frame: path.write_bytes(format_libsvm(frame)),
    "a.svm.gz": lambda path, frame: path.write_bytes(gzip.compress(format_libsvm(frame))),
    "a.h5": lambda path, frame: save_dataset(path, frame.to_numpy()[:, 1:], frame.y),
    "a.npz": lambda path, frame: np.savez(path, X=frame.to_numpy()[:, 1:], y=frame.y),
}


def replace_file(path):
    """Replace a file with another of the same size and modification time, as a rename can."""
    (replacement_path := path.parent / ".new" / path.name).parent.mkdir()
    WRITERS[path.name](replacement_path, SWAPPED_FRAME)
    shutil.copystat(path, replacement_path)
    replacement_path.replace(path)


CHANGES = {
    "replaced": replace_file,
    "(changed|truncated)": lambda path: WRITERS[path.name](path, SWAPPED_FRAME),
    "truncated": lambda path: os.truncate(path, path.stat().st_size // 2),
    "removed": os.unlink,
}


def assert_change_is_detected(apply_change, expected_message, paths, **options):
    comm = Communicator()
    paths = list(map(str, paths))
    metadata = scan_dataset(comm, paths, make_read_options(**options))
    apply_change()
    with pytest.raises(InputError, match=f"{expected_message} while the job was reading it"):
        read_shard(comm, paths, make_read_options(**options), metadata)


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("file_name", WRITERS)
def test_file_change_is_detected_in_all_formats(tmp_path, file_name, change):
    WRITERS[file_name](path := tmp_path / file_name, FRAME)
    os.utime(path, (0, 0))
    assert_change_is_detected(lambda: CHANGES[change](path), f"{file_name} was {change}", [path])


def test_replaced_label_file_or_directory_member_is_detected(tmp_path):
    (directory := tmp_path / "parts").mkdir()
    for name in ("0.parquet", "a.parquet"):
        FRAME.to_parquet(directory / name)
    assert_change_is_detected(lambda: replace_file(directory / "a.parquet"), "a.parquet was replaced", [directory])
    FRAME.to_csv(labels_path := tmp_path / "a.csv", index=False)
    data_path = save_dataset(tmp_path / "a.h5", FRAME.to_numpy())
    assert_change_is_detected(
        lambda: replace_file(labels_path), "a.csv was replaced", [data_path], labels=str(labels_path)
    )


def test_file_change_is_detected_during_conversion(tmp_path):
    FRAME.to_csv(path := tmp_path / "a.csv", index=False)
    batches = stream_dataset([str(path)], make_read_options())
    next(batches)
    replace_file(path)
    with pytest.raises(InputError, match=r"a\.csv was replaced"):
        list(batches)


REPLACE_AFTER_SCAN_SCRIPT = """
import os, sys
from mpilin import train
from mpilin.cli import command
from mpilin.io.reading.partition import PartitionedReader

def replace_then_read(reader, *arguments, original_read=PartitionedReader.read):
    if reader._comm.rank == 0:
        os.replace("new.csv", "b.csv")
    reader._comm.allreduce_sum(0)
    return original_read(reader, *arguments)

PartitionedReader.read = replace_then_read
sys.exit(command.run(train.main, ["a.csv", "b.csv", "--model", "least-squares"]))
"""


def test_file_change_fails_all_ranks_with_one_message(tmp_path):
    for name, frame in (("a.csv", FRAME), ("b.csv", FRAME), ("new.csv", SWAPPED_FRAME)):
        frame.to_csv(tmp_path / name, index=False)
    result = launch_python(3, "-c", REPLACE_AFTER_SCAN_SCRIPT, cwd=tmp_path)
    assert result.returncode == 2 and result.stderr.count("b.csv was replaced") == 1, result.stderr
    assert not list(tmp_path.glob("*.h5"))
