"""Reading LIBSVM, CSV and HDF5 at two sizes, against scikit-learn, pandas and a raw read of the bytes.

Kernels are loaded and the file is in the page cache. mpilin's time includes validation and the checkpoint checksum.
"""

from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv
from sklearn.datasets import dump_svmlight_file, load_svmlight_file

from bench.datasets import make_text, save_dataset
from bench.timing import compare_times, time_best
from mpilin.fit.checkpointing.fingerprint import compute_data_checksums
from mpilin.io.reading.reader import read_shard
from mpilin.io.reading.scan import scan_dataset
from mpilin.io.source import ReadOptions
from mpilin.options.data import DataOptions
from mpilin.parallel import threads
from mpilin.parallel.communicator import Communicator


def add_arguments(parser):
    parser.add_argument("--rows", type=int, default=100_000, help="size parameter of the smaller files")


def write_libsvm(path, rng, row_count, factor):
    """Repeat the rows `factor` times, as `write_csv` does, because formatting text is slow."""
    dump_svmlight_file(*make_text(rng, row_count // 10), str(path))
    path.write_bytes(path.read_bytes() * factor)


def write_csv(path, rng, row_count, factor):
    columns = {f"x{index}": rng.normal(size=row_count).round(6) for index in range(20)}
    columns |= {"count": rng.poisson(40, row_count), "town": rng.choice(["Bern", "Cork", "Graz", "Oslo"], row_count)}
    columns |= {"y": rng.integers(2, size=row_count)}
    pyarrow.csv.write_csv(pa.table(columns), path, pyarrow.csv.WriteOptions(quoting_style="none"))
    header, newline, body = path.read_bytes().partition(b"\n")
    path.write_bytes(header + newline + body * factor)


def write_dense_hdf5(path, rng, row_count, factor):
    save_dataset(path, rng.random((row_count * factor, 100), np.float32), rng.integers(2, size=row_count * factor))


def write_sparse_hdf5(path, rng, row_count, factor):
    save_dataset(path, *make_text(rng, row_count * factor // 3))


FORMATS = {  # the writer, the peer's name and reader, and the target ratio
    "text.svm": (write_libsvm, "load_svmlight_file", load_svmlight_file, 5),
    "table.csv": (write_csv, "pandas.read_csv", pd.read_csv, 1),
    "dense.h5": (write_dense_hdf5, "raw read", partial(np.fromfile, dtype=np.uint8), 1 / 1.3),
    "csr.h5": (write_sparse_hdf5, "raw read", partial(np.fromfile, dtype=np.uint8), 1 / 1.3),
}


def read_with_checksums(comm, paths, read_options):
    compute_data_checksums(comm, read_shard(comm, paths, read_options, scan_dataset(comm, paths, read_options)))


def run(arguments):
    rng = np.random.default_rng(0)
    comm = Communicator()
    for name, (write_file, peer, read_with_peer, target_ratio) in FORMATS.items():
        for factor in (1, 10):
            path = Path(f"{factor}-{name}")
            write_file(path, rng, arguments.rows, factor)
            with threads.use_threads(*comm.allocate_cores(None)):
                seconds = time_best(4, read_with_checksums, comm, [str(path)], ReadOptions(DataOptions()))
            comparison = compare_times(seconds, peer, time_best(3, read_with_peer, str(path)))
            yield {"file": name, "mb": path.stat().st_size / 1e6, **comparison, "target_ratio": target_ratio}
            path.unlink()
