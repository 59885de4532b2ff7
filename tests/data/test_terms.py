"""The mapping from input columns to model terms."""

import pytest

from mpilin.data.shard import Features
from mpilin.data.terms import list_terms
from mpilin.errors import InputError
from mpilin.model.file import load_model
from mpilin.options.data import DataOptions
from tests.support.harness import ROOT
from tests.support.reading import read_local_shard


def list_term_tuples(features):
    return [(term.name, term.indices.tolist(), term.is_categorical) for term in list_terms(features)]


def test_terms_of_tables_and_arrays(tmp_path):
    (path := tmp_path / "a.csv").write_text("a,b,c,y\n1,p,5,0\n2,q,6,1\n3,,7,0\n")
    assert list_term_tuples(read_local_shard(path).features) == [
        ("a", [0], False),
        ("b", [1, 2, 3], True),
        ("c", [4], False),
    ]
    assert list_term_tuples(read_local_shard(path, baseline="b=q").features) == [
        ("a", [0], False),
        ("b", [1, 2], True),
        ("c", [3], False),
    ]
    assert list_term_tuples(read_local_shard(path, for_tree=True).features) == [
        ("a", [0], False),
        ("b", [1], True),
        ("c", [2], False),
    ]
    assert list_term_tuples(Features(2)) == [("x0", [0], False), ("x1", [1], False)]


@pytest.mark.parametrize("name", ["dates", "errors", "tree", "newton"])
def test_terms_of_v1_models_match_feature_names(name):
    features = load_model(str(ROOT / f"tests/stored/v1/{name}.h5")).features
    term_names = [term.name for term in list_terms(features) for _ in term.indices]
    assert term_names == [features.get_name(feature_index).partition("=")[0] for feature_index in range(features.count)]


def test_exposure_and_offset_are_mutually_exclusive():
    with pytest.raises(InputError, match="--exposure or --offset"):
        DataOptions(exposure="a", offset="b")
