"""Corrupted files are read correctly or rejected. Running this module as a program starts the fuzzer."""

import math
import os
import random
import re
import subprocess
import sys
from collections import Counter
from pathlib import Path

import h5py
import numpy as np
import scipy.sparse

from mpilin.errors import InputError
from tests.support.harness import ROOT, TIMEOUT_SECONDS, save_dataset
from tests.support.reading import read_local_shard, to_dense_array

NUMBER_PATTERN = r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?"
MUTATION_TOKENS = [*"0123456789 \t\n\r:.-+e#\0\xff", "qid:", "e400", "e-400", "9" * 25, "nan", ""]


def parse_libsvm_reference(text):
    """Return the labels and entries from a minimal reference parser, or None if the text is invalid."""
    labels = []
    entries = Counter()
    for line in re.split("[\r\n]", text):
        tokens = re.findall("[^ \t]+", line.split("#")[0])
        if not tokens:
            continue
        if not re.fullmatch(NUMBER_PATTERN, tokens[0]) or math.isinf(float(tokens[0])):
            return None
        for token in tokens[1:]:
            index, _, value = token.partition(":")
            if not re.fullmatch(rf"(qid|\d+):{NUMBER_PATTERN}", token):
                return None
            if index != "qid":
                if int(index) >= 500_000_000 or math.isinf(float(value)):
                    return None
                entries[len(labels), int(index)] += float(value)
        labels.append(float(tokens[0]))
    return (labels, {coordinates: value for coordinates, value in entries.items() if value}) if labels else None


def try_read(path):
    try:
        return read_local_shard(path)
    except InputError:
        return None


def check_mutated_libsvm(path, rng):
    text = "+1 1:0.5 12:-3e2\n-1 qid:4 3:1 7:1.25 # note\r\n\n2.5\n0 9:0.12345678901234567890123 2:0"
    for _ in range(rng.randint(1, 3)):
        offset = rng.randrange(len(text) + 1)
        text = text[:offset] + rng.choice(MUTATION_TOKENS) + text[offset + rng.choice([0, 1, 1, 5]) :]
    path.write_bytes(text.encode("latin-1"))
    shard = try_read(path)
    expected = parse_libsvm_reference(text)
    assert (shard is None) == (expected is None), repr(text)
    if shard:
        block = shard.X
        rows = np.repeat(np.arange(shard.row_count), np.diff(block.starts)).tolist()
        values = getattr(block, "values", np.ones(len(rows))).tolist()
        entries = {
            (row, index): value for row, index, value in zip(rows, block.indices.tolist(), values, strict=True) if value
        }
        assert (shard.y.tolist(), entries) == expected, repr(text)
    return shard is None


def check_mutated_hdf5(path, rng):
    storage = rng.choice(["csr", "csc"])
    X = scipy.sparse.random(7, 5, 0.5, storage, random_state=rng.randrange(99))
    arrays = {"data": X.data, "indices": X.indices.astype(np.int64), "indptr": X.indptr.astype(np.int64)}
    arrays["shape"] = np.array(X.shape)
    mutated_name = rng.choice(list(arrays))
    mutation_type = rng.randrange(6)
    if mutation_type < 4:
        arrays[mutated_name][rng.randrange(len(arrays[mutated_name]))] = rng.choice(
            [-1, 0, 1, 2, 3, 4, 6, 17, 2**32 + 1, 2**62, -(2**63)]
        )
    else:
        arrays[mutated_name] = arrays[mutated_name][:-1] if mutation_type == 4 else arrays[mutated_name][:, None]
    save_dataset(path, X, np.arange(7))
    with h5py.File(path, "r+") as file:
        for array_name in ("data", "indices", "indptr"):
            del file["X"][array_name]
            file["X"][array_name] = arrays[array_name]
        file["X"].attrs["shape"] = arrays["shape"]
    if shard := try_read(path):
        expected = type(X)((arrays["data"], arrays["indices"], arrays["indptr"]), tuple(arrays["shape"]))
        expected.check_format(full_check=True)
        np.testing.assert_allclose(to_dense_array(shard), expected.toarray())
    return shard is None


def check_truncated_hdf5(path, rng):
    file_contents = save_dataset(path, np.eye(7), np.arange(7), rng.choice(["dense", "csr"])).read_bytes()
    path.write_bytes(file_contents[: rng.randrange(len(file_contents))])
    assert try_read(path) is None


def test_fuzzing_with_bounds_checks(tmp_path):
    environment = os.environ | {"NUMBA_BOUNDSCHECK": "1"}
    command = [sys.executable, "-m", "tests.io.test_fuzz", tmp_path]
    result = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True, timeout=TIMEOUT_SECONDS)
    assert result.returncode == 0, result.stderr


if __name__ == "__main__":
    directory = Path(sys.argv[1])
    rng = random.Random(0)
    # Both valid and invalid mutations must be common.
    assert 300 < sum(check_mutated_libsvm(directory / "a.svm", rng) for _ in range(3000)) < 2700
    assert 30 < sum(check_mutated_hdf5(directory / "a.h5", rng) for _ in range(300)) < 270
    for _ in range(40):
        check_truncated_hdf5(directory / "a.h5", rng)
