"""Parsing of LIBSVM text files."""

import bz2
import gzip
import io
import lzma

import numpy as np
import pytest
import scipy.sparse
from sklearn.datasets import dump_svmlight_file, load_svmlight_file

from mpilin.io.formats import text
from mpilin.io.formats.detect import open_source
from mpilin.linalg.storage.blocks import Ones
from tests.support.harness import require_public_file, save_dataset
from tests.support.reading import make_read_options, read_local_shard, to_dense_array


@pytest.fixture
def problem():
    rng = np.random.default_rng(0)
    X = scipy.sparse.random(200, 12, 0.3, "csr", random_state=0)
    y = np.where(X @ rng.normal(size=12) + 0.3 * rng.normal(size=200) > 0, 1, -1)
    stream = io.BytesIO()
    dump_svmlight_file(X, y, stream)
    return X, y, stream.getvalue()


@pytest.mark.parametrize(
    "name", ["heart_scale", "w8a", "dna.scale", "housing_scale.crlf_blanklines", "mq2008_test.txt"]
)
def test_public_files_match_scikit_learn_reader(name):
    path = require_public_file(f"libsvm/{name}")
    X, y = load_svmlight_file(str(path), zero_based=True)
    shard = read_local_shard(path)
    assert np.array_equal(to_dense_array(shard), X.toarray()) and np.array_equal(shard.y, y)


def test_numbers_are_correctly_rounded(tmp_path):
    rng = np.random.default_rng(1)
    doubles = rng.integers(1, 0x7FE << 52, 20_000).view(np.float64).tolist() + rng.normal(size=20_000).tolist()
    tokens = [number_format % value for value in doubles for number_format in ("%r", "%.18e", "%.7g", "%.25g")]
    # Integers near a rounding tie.
    tokens += [str(2**power + 2 ** (power - 53) + delta) for power in range(53, 90) for delta in (-1, 0, 1)]
    tokens += [
        "4.9e-324",
        "2.2250738585072011e-308",
        "1.7976931348623157e308",
        "0." + "0" * 40 + "1",
        "+.5",
        "5.",
        "1E3",
    ]
    (tmp_path / "a").write_text("".join(f"{token} 0:{token}\n" for token in tokens))
    shard = read_local_shard(tmp_path / "a")
    assert shard.y.tolist() == to_dense_array(shard)[:, 0].tolist() == list(map(float, tokens))


def test_parser_handles_comments_qid_duplicates_and_line_endings(tmp_path):
    file_contents = b"\xef\xbb\xbf# title\n+1 qid:7 3:2 1:.5 3:1 # 9:9\r\n\n  \t\n-1\r2\t0:1e0 7:0 8:1e-999"
    (tmp_path / "a").write_bytes(file_contents)
    shard = read_local_shard(tmp_path / "a")
    assert to_dense_array(shard).tolist() == [[0, 0.5, 0, 3], [0, 0, 0, 0], [1, 0, 0, 0]]
    assert shard.y.tolist() == [1, -1, 2]


def test_values_are_narrowed_only_where_exact(tmp_path):
    for value, dtype in [("0.5", np.float32), ("0.1", np.float64), ("1", None)]:
        (tmp_path / "a").write_text(f"1 1:1\n0 2:{value}\n")
        block = read_local_shard(tmp_path / "a").X
        assert isinstance(block, Ones) if dtype is None else block.values.dtype == dtype


@pytest.mark.parametrize("line_terminator", [b"\n", b"\r\n", b"\r"])
def test_split_at_any_byte_reads_each_row_once(tmp_path, line_terminator):
    (tmp_path / "a").write_bytes(line_terminator.join([b"1 1:1", b"", b"2 2:1 # c", b"3", b"4 4:1"]))
    source = open_source(str(tmp_path / "a"), make_read_options())
    for split_offset in range(source.size + 1):
        batches = [*source.iterate_batches(0, split_offset), *source.iterate_batches(split_offset, source.size)]
        assert np.concatenate([batch.shard.y for batch in batches]).tolist() == [1, 2, 3, 4]


@pytest.mark.parametrize(
    "ranks, compress", [(1, bytes), (2, gzip.compress), (3, bz2.compress), (3, lzma.compress), (4, bytes), (5, bytes)]
)
def test_libsvm_fit_matches_hdf5_fit(cli, problem, ranks, compress):
    X, y, libsvm_bytes = problem
    (cli.work_directory / "a").write_bytes(compress(libsvm_bytes))
    expected = cli.train(save_dataset(cli.work_directory / "a.h5", X, y), "--tol", 1e-12).model["coef"]
    fit = cli.train("a", "--tol", 1e-12, ranks=ranks)
    assert fit.summary["rows"] == 200
    np.testing.assert_allclose(fit.model["coef"], expected, atol=1e-5)


def test_predict_accepts_fewer_features_extra_features_and_no_labels(cli, problem):
    (cli.work_directory / "a").write_bytes(problem[2])
    fit = cli.train("a")
    margin = fit.model["intercept"][0] + 2 * fit.model["coef"][0, 3]
    for line in ("1 3:2", "1 3:2 99:5", "3:2"):
        (cli.work_directory / "b").write_text(line + "\n")
        cli.predict(fit.path, "b", "-o", "p.csv", ranks=2)
        assert np.loadtxt(cli.work_directory / "p.csv", delimiter=",", skiprows=1)[2] == pytest.approx(
            1 / (1 + np.exp(-margin))
        )


@pytest.mark.parametrize(
    "token", ["3:1O4", "3:", ":1", "-3:1", "3:nan", "3:1e999", "3", "3.5:1", "4000000000:1", "3:1:2"]
)
def test_invalid_token_is_reported_with_line_number(cli, problem, token):
    (cli.work_directory / "a").write_bytes(problem[2] + f"\n1 1:1 {token}\n".encode() + problem[2] + b"x\n")
    message = cli.run_expecting_error("train", "a", ranks=3)
    assert "line 202" in message and token.removeprefix("3:") in message


def test_truncated_archive_is_rejected(cli, problem):
    (cli.work_directory / "a.gz").write_bytes(gzip.compress(problem[2])[:-200])
    assert "cannot read a.gz" in cli.run_expecting_error("train", "a.gz", ranks=2)


def test_line_over_length_limit_is_rejected(tmp_path, monkeypatch):
    monkeypatch.setattr(text, "MAX_LINE_BYTES", 1000)
    (tmp_path / "a.svm").write_text("1 " + "1:1 " * 1000)
    with pytest.raises(ValueError, match="limit"):
        read_local_shard(tmp_path / "a.svm")
