"""Reading of events, strata, clusters, absorbed levels, multiple targets and per-feature metadata."""

import json
import tracemalloc
from pathlib import Path

import h5py
import numpy as np
import pandas as pd
import pytest
import scipy.sparse

from mpilin.errors import InputError
from mpilin.linalg.storage.blocks import Ones
from tests.support.harness import launch_python, save_dataset
from tests.support.reading import read_local_shard, to_dense_array, to_dense_targets

ROLE_OPTIONS = {"event": "dead", "strata": "site", "cluster": "firm", "absorb": "firm,year"}
FIRM_IDS = 2**60 + np.array([1, 2, 1, 3, 2, 3])


def make_panel_frame():
    return pd.DataFrame(
        {
            "firm": FIRM_IDS,
            "a": [0.5, 1, 2, 3, 4, 5],
            "y": [3.0, 1, 4, 1, 5, 9],
            "dead": [True, False, True, True, False, True],
            "site": list("nnssne"),
            "year": [2001.0, 2001, 2002, 2002, 2003, 2003],
        }
    )


def write_frame(frame, path):
    if path.suffix == ".csv":
        frame.to_csv(path, index=False)
    elif path.suffix == ".parquet":
        frame.to_parquet(path)
    else:
        vectors = {name: np.array(values.tolist()) for name, values in frame.drop(columns="a").items()}
        np.savez(path, X=frame[["a"]].to_numpy(), **vectors)
    return path


def format_flags(options):
    return [argument for name, value in options.items() for argument in (f"--{name.replace('_', '-')}", value)]


@pytest.mark.parametrize("file_name", ["d.csv", "d.parquet", "d.npz"])
def test_role_columns_are_not_features_and_convert_preserves_them(file_name, tmp_path, cli):
    path = write_frame(make_panel_frame(), tmp_path / file_name)
    cli.run("convert", path, *format_flags(ROLE_OPTIONS), "-o", "c.h5")
    for shard in (read_local_shard(path, **ROLE_OPTIONS), read_local_shard(tmp_path / "c.h5", **ROLE_OPTIONS)):
        assert to_dense_array(shard).ravel().tolist() == [0.5, 1, 2, 3, 4, 5]
        assert shard.event.tolist() == [1, 0, 1, 1, 0, 1] and shard.strata.tolist() == list("nnssne")
        assert shard.cluster.tolist() == shard.absorbed["firm"].tolist() == FIRM_IDS.tolist()
        assert shard.absorbed["year"].dtype == np.int64 and list(shard.absorbed) == ["firm", "year"]


@pytest.mark.parametrize("file_name", ["d.csv", "d.parquet", "d.npz"])
def test_missing_role_values_and_invalid_events_are_rejected(file_name, tmp_path):
    frame = make_panel_frame().assign(w=1.0)
    with pytest.raises(InputError, match=r"(row|line) \d.* is 2.*subtract 1"):
        read_local_shard(write_frame(frame.assign(dead=[1, 1, 2, 1, 2, 2]), tmp_path / file_name), **ROLE_OPTIONS)
    frame.loc[2, "year"] = np.nan
    path = write_frame(frame, tmp_path / file_name)
    with pytest.raises(InputError, match="--missing drop"):
        read_local_shard(path, **ROLE_OPTIONS)
    assert read_local_shard(path, missing="drop", **ROLE_OPTIONS).absorbed["year"].tolist() == [
        2001,
        2001,
        2002,
        2003,
        2003,
    ]
    frame = frame.assign(w=[1, 1, 0, 1, 1, 1], dead=[1, 0, 7, 1, 0, 1])
    assert read_local_shard(write_frame(frame, tmp_path / file_name), weight="w", **ROLE_OPTIONS).event.tolist() == [
        1,
        0,
        0,
        1,
        0,
        1,
    ]


def test_role_levels_become_text_if_any_file_has_text(tmp_path, cli):
    (tmp_path / "1.csv").write_text("g,a,y\n7,1,1\nNA,2,2\n8.0,2,2\n")
    (tmp_path / "2.csv").write_text("g,a,y\n7,1,1\n007,2,2\n1.5,3,3\n")
    paths = [tmp_path / "1.csv", tmp_path / "2.csv"]
    cli.run("convert", *paths, "--cluster", "g", "-o", "c.h5")
    for input_paths in (paths, [tmp_path / "c.h5"]):
        shard = read_local_shard(*input_paths, cluster="g", groups="g", missing="drop")
        assert shard.cluster.tolist() == shard.groups.tolist() == ["7", "8", "7", "007", "1.5"]


def test_feature_bounds_and_groups_are_read_and_validated(tmp_path, cli):
    shard = read_local_shard(
        write_frame(make_panel_frame(), tmp_path / "d.csv"),
        drop="firm,dead",
        feature_groups="columns",
        lower="-2",
        upper="inf",
    )
    assert shard.feature_groups.tolist() == [0, 1, 1, 1, 2]
    assert shard.lower.tolist() == [-2] * 5 and np.isposinf(shard.upper).all()
    np.savez(tmp_path / "d.npz", X=np.eye(3), y=np.ones(3), low=[0, -np.inf, 2], sets=["b", "a", "b"])
    cli.run("convert", "d.npz", "--lower", "low", "--feature-groups", "sets", "-o", "c.h5")
    shard = read_local_shard(tmp_path / "c.h5", lower="low", feature_groups="sets")
    assert shard.lower.tolist() == [0, -np.inf, 2] and shard.feature_groups.tolist() == [1, 0, 1]
    with pytest.raises(InputError, match="x2 has the lower bound 2, which is above its upper bound 1"):
        read_local_shard(tmp_path / "d.npz", lower="low", upper="1")
    with pytest.raises(InputError, match="is a table"):
        read_local_shard(tmp_path / "d.csv", lower="low")


def test_libsvm_rejects_named_roles(tmp_path):
    (tmp_path / "d.svm").write_text("1 1:1\n0 2:1\n")
    for options in ({"event": "e"}, {"absorb": "e"}, {"lower": "e"}):
        with pytest.raises(InputError, match="but no e"):
            read_local_shard(tmp_path / "d.svm", **options)


def test_multiple_targets_are_read_from_arrays(tmp_path, cli):
    Y = np.array([[1, np.nan], [0, 2.5], [3, 4]])
    save_dataset(tmp_path / "d.h5", np.eye(3), Y)
    cli.run("convert", "d.h5", "d.h5", "-o", "c.h5")
    shard = read_local_shard(tmp_path / "c.h5", missing="drop")
    assert shard.y is None and shard.features.targets.size == 2
    np.testing.assert_array_equal(to_dense_targets(shard), np.vstack([Y, Y]))
    save_dataset(tmp_path / "one.h5", np.eye(3), Y[:, :1])
    assert read_local_shard(tmp_path / "one.h5").y.tolist() == [1, 0, 3]
    with pytest.raises(InputError, match="the same targets"):
        read_local_shard(tmp_path / "d.h5", tmp_path / "one.h5")
    with pytest.raises(InputError, match="one label per row"):
        read_local_shard(tmp_path / "one.h5", reference_features=shard.features)


def test_dense_targets_are_not_copied(tmp_path):
    save_dataset(tmp_path / "d.h5", np.eye(200), Y := np.ones((200, 5000), np.float32))
    read_local_shard(tmp_path / "d.h5")  # compiles the kernels
    tracemalloc.start()
    shard = read_local_shard(tmp_path / "d.h5")
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert shard.targets.values.nbytes == Y.nbytes < peak_bytes < 1.2 * Y.nbytes


def test_sparse_targets_must_be_binary(tmp_path):
    labels = scipy.sparse.csr_array(([1.0, 0, 1], [2, 0, 1], [0, 1, 1, 3]), (3, 4))
    save_dataset(tmp_path / "d.h5", labels)
    with h5py.File(tmp_path / "d.h5", "a") as file:
        file.copy("X", "y")
    shard = read_local_shard(tmp_path / "d.h5")
    assert isinstance(shard.targets, Ones) and (to_dense_targets(shard) == labels.toarray()).all()
    with h5py.File(tmp_path / "d.h5", "a") as file:
        file["y/data"][2] = 5
    with pytest.raises(InputError, match=r"row 2, column 1 .* is 5"):
        read_local_shard(tmp_path / "d.h5")


TARGETS_CSV = 'a,p,q,r,"p,q"\n1,0.5,yes,true,1\n2,,yes,false,2\n3,2,,true,3\n4,3,no,true,4\n'


def test_multiple_targets_are_read_from_table(tmp_path, cli):
    (tmp_path / "d.csv").write_text(TARGETS_CSV)
    cli.run("convert", "d.csv", "--y", "p,q,r", "-o", "c.h5")
    for shard in (read_local_shard(tmp_path / "d.csv", y="p,q,r"), read_local_shard(tmp_path / "c.h5")):
        assert shard.y is None and shard.target_names == ["p", "q", "r"] and shard.features.count == 2
        np.testing.assert_array_equal(to_dense_targets(shard), [[0.5, 1, 1], [np.nan, 1, 0], [2, np.nan, 1], [3, 0, 1]])
        assert shard.features.targets.classes["q"] == ["no", "yes"]
    (tmp_path / "new.csv").write_text('q,a,"p,q",p\nyes,1,1,7\n')
    np.testing.assert_array_equal(
        to_dense_targets(read_local_shard(tmp_path / "new.csv", reference_features=shard.features)), [[7, 1, np.nan]]
    )
    assert read_local_shard(tmp_path / "d.csv", y="p,q", drop="p").y.tolist() == [1, 2, 3, 4]
    (tmp_path / "d.csv").write_text(TARGETS_CSV + "5,1,maybe,true,5\n")
    with pytest.raises(InputError, match="q holds maybe, no, yes"):
        read_local_shard(tmp_path / "d.csv", y="q,r", drop="p")


def test_multiple_targets_are_read_from_label_file(tmp_path):
    Y = np.array([[1.0, 0], [0, 1], [1, 1]])
    save_dataset(tmp_path / "d.h5", np.eye(3), ids=np.array([b"u", b"v", b"w"]))
    np.save(tmp_path / "y.npy", Y)
    scipy.sparse.save_npz(tmp_path / "y.npz", scipy.sparse.csr_array(Y))
    for name in ("y.npy", "y.npz"):
        assert (to_dense_targets(read_local_shard(tmp_path / "d.h5", labels=str(tmp_path / name))) == Y).all()
    (tmp_path / "y.csv").write_text("name,p,q\nw,3,yes\nu,1,no\n")
    shard = read_local_shard(tmp_path / "d.h5", labels=str(tmp_path / "y.csv"), y="p,q")
    np.testing.assert_array_equal(to_dense_targets(shard), [[1, 0], [np.nan, np.nan], [3, 1]])


MULTILABEL_LIBSVM = "1:1 2:2\n3,1,3 1:2\n 2:1 # none\n0, 2\n2 qid:4 1:1\n"


def test_libsvm_label_sets_are_read_as_multilabel_targets(tmp_path, cli):
    (tmp_path / "d.svm").write_text(MULTILABEL_LIBSVM)
    cli.run("convert", "d.svm", "-o", "c.h5")
    for shard in (read_local_shard(tmp_path / "d.svm"), read_local_shard(tmp_path / "c.h5")):
        assert [np.flatnonzero(row).tolist() for row in to_dense_targets(shard)] == [[], [1, 3], [], [0, 2], [2]]
        assert to_dense_array(shard).tolist() == [[0, 1, 2], [0, 2, 0], [0, 0, 1], [0, 0, 0], [0, 1, 0]]
    (tmp_path / "new.svm").write_text("1 1:1\n9 2:1\n")
    assert to_dense_targets(read_local_shard(tmp_path / "new.svm", reference_features=shard.features)).tolist() == [
        [0, 1, 0, 0],
        [0, 0, 0, 0],
    ]
    for invalid_labels in ("1,", "1,-2", "1.5", "1,99999999999"):
        (tmp_path / "d.svm").write_text(f"{MULTILABEL_LIBSVM}{invalid_labels}\n")
        with pytest.raises(InputError, match=r"line 6.*not a set of labels"):
            read_local_shard(tmp_path / "d.svm")


def test_distributed_read_matches_single_rank_read(tmp_path):
    (tmp_path / "t.csv").write_text(TARGETS_CSV)
    (tmp_path / "d.svm").write_text(MULTILABEL_LIBSVM)
    (tmp_path / "g.csv").write_text("g,a,y\n" + "7,1,1\n" * 9 + "007,1,1\n")
    save_dataset(tmp_path / "d.h5", np.eye(5), np.arange(15).reshape(5, 3))
    for name in ("d.csv", "d.parquet", "d.npz"):
        write_frame(make_panel_frame(), tmp_path / name)
    jobs = [(["d.csv", "d.parquet"], ROLE_OPTIONS), (["d.npz"], ROLE_OPTIONS), (["g.csv"], {"absorb": "g"})]
    jobs += [(["t.csv"], {"y": "p,q,r"}), (["d.svm"], {}), (["d.h5", "d.h5"], {})]
    jobs = [([str(tmp_path / name) for name in names], options) for names, options in jobs]
    result = launch_python(
        3,
        "-m",
        "mpi4py",
        "-m",
        "tests.support.programs.roles_on_ranks",
        json.dumps(jobs),
        cwd=Path(__file__).parents[2],
    )
    assert result.returncode == 0, result.stderr


def test_categorical_cluster_column_remains_a_feature(cli):
    lines = [f"{row % 3},{row},{10 * (row % 3) + 2 * row + row % 2}\n" for row in range(12)]
    (cli.work_directory / "panel.csv").write_text("person,x,y\n" + "".join(lines))
    arguments = ["--model", "least-squares", "--standard-errors", "--cluster", "person", "--categorical", "person"]
    assert cli.train("panel.csv", *arguments, ranks=2).model["feature_names"].tolist() == ["person=1", "person=2", "x"]
    cli.run("convert", "panel.csv", *arguments[3:], "-o", "panel.h5")
    assert read_local_shard(cli.work_directory / "panel.h5", cluster="person", categorical="person").features.count == 4
