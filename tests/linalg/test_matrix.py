"""Every storage and split of X satisfies the same matrix interface."""

import inspect

import pytest

from mpilin.linalg import columns, products, reshape
from mpilin.linalg.storage import blocks, genotypes
from tests.support.harness import PROGRAMS, launch_python


@pytest.mark.parametrize("rank_count", [1, 3])
def test_all_storages_and_layouts_match_numpy(rank_count, tmp_path):
    # With -m mpi4py, an exception on one rank aborts all ranks.
    process = launch_python(rank_count, "-m", "mpi4py", PROGRAMS / "matrix_on_ranks.py", tmp_path)
    assert process.stdout.count("agreed") == rank_count, process.stderr


@pytest.mark.parametrize("storage", [genotypes.VariantMajor, genotypes.SampleMajor])
def test_genotype_methods_override_functions_with_same_parameters(storage):
    # A misnamed method would silently leave its operation to the slow generic kernel.
    functions = vars(columns) | vars(products) | vars(reshape)
    for name, method in inspect.getmembers(storage, inspect.isfunction):
        if not (name.startswith("_") or name in storage.kernel_methods or hasattr(blocks.Block, name)):
            assert hasattr(functions[name], "__wrapped__"), name
            assert [*inspect.signature(method).parameters][1:] == [*inspect.signature(functions[name]).parameters][1:]
