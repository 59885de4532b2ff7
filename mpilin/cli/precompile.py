"""Compile and cache the kernels of common jobs by fitting small data, so that cluster jobs spend no time compiling."""

import logging
from collections.abc import Sequence
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory, TemporaryFile

import h5py
import numpy as np
import scipy.sparse

from mpilin import exit_status, registry
from mpilin.cli import train
from mpilin.errors import InputError
from mpilin.jit.cache import get_cache_directory
from mpilin.logger import log
from mpilin.options.declare import CommandParser, override_options
from mpilin.parallel.communicator import Communicator

_MODELS = (*registry.LOSSES, *registry.TREES)
_DEFAULT_MODELS = ("logistic", "least-squares", "tree")
_STORAGE_FORMATS = ("dense-float32", "dense-float64", "sparse-float32", "sparse-float64", "sparse-ones")
_OPTION_SETS = (
    *(f"--l2 1 --solver {solver} --max-iter 3" for solver in ("auto", "newton", "lbfgs")),
    *(f"--l1 0.1 --solver {solver} --max-iter 3" for solver in ("auto", "lbfgs")),
    "--cv 2 --path 3 --path-ratio 0.5",
    "--local-rows 100",
)
_LABEL_ARRAYS = ("two", "three")  # named by their number of values, which start at 1 and so are valid for every model
_ROW_COUNT = 600
_DENSE_FEATURE_COUNT = 20
# Wide enough that --solver auto treats the data as text.
_SPARSE_FEATURE_COUNT = 100_000

_EXAMPLES = """\
  python -m mpilin.precompile
  python -m mpilin.precompile svm poisson --storage sparse-float32
  python -m mpilin.precompile logistic -- --standardize"""


def _write_sample(path: Path, storage: str) -> None:
    rng = np.random.default_rng(0)
    layout, value_type = storage.split("-")
    with h5py.File(path, "w") as file:
        if layout == "dense":
            X = file["X"] = rng.normal(size=(_ROW_COUNT, _DENSE_FEATURE_COUNT)).astype(value_type)
        else:
            X = scipy.sparse.random_array(
                (_ROW_COUNT, _SPARSE_FEATURE_COUNT), density=1e-3, format="csr", random_state=rng
            )
            values = np.ones(X.nnz) if value_type == "ones" else X.data.astype(value_type)
            file.create_group("X").update(data=values, indices=X.indices, indptr=X.indptr)
            file["X"].attrs.update({"shape": X.shape, "encoding-type": "csr_matrix"})
        noisy_margins = X @ rng.normal(size=X.shape[1]) + rng.normal(size=_ROW_COUNT)
        file["event"] = rng.random(_ROW_COUNT) < 0.5
        file["two"] = 1 + np.digitize(noisy_margins, [0])
        file["three"] = 1 + np.digitize(noisy_margins, [-1, 1])


def _fit_all_option_sets(comm: Communicator, train_arguments: list[str], extra_arguments: Sequence[str]) -> None:
    """Train with every option set and label array. Raise only if the model rejects all combinations."""
    errors = []
    for option_set, label_array in product(_OPTION_SETS, _LABEL_ARRAYS):
        try:
            train.main(
                comm,
                override_options(
                    [*train_arguments, *option_set.split(), "--y", label_array, "--quiet"], extra_arguments
                ),
            )
        except InputError as error:
            errors.append(error)
    log.setLevel(logging.INFO)
    if len(errors) == len(_OPTION_SETS) * len(_LABEL_ARRAYS):
        raise errors[0]


def _check_cache() -> None:
    try:
        get_cache_directory().mkdir(parents=True, exist_ok=True)
        TemporaryFile(dir=get_cache_directory()).close()
    except OSError as error:
        raise InputError(
            f"cannot write to {get_cache_directory()} ({error.strerror}); set NUMBA_CACHE_DIR to a writable directory"
        ) from None


def main(comm: Communicator, arguments: Sequence[str]) -> int:
    """Run `mpilin precompile` with `arguments` and return the exit status. Requires a single rank."""
    parser = CommandParser("precompile", "[MODEL...] [--storage KIND] [-- TRAIN-OPTIONS]", __doc__, _EXAMPLES)
    parser.add_argument("models", nargs="*", metavar="MODEL", help=f"default: {', '.join(_DEFAULT_MODELS)}")
    parser.add_argument(
        "--storage", action="append", choices=_STORAGE_FORMATS, metavar="KIND", help=", ".join(_STORAGE_FORMATS)
    )
    separator_index = arguments.index("--") if "--" in arguments else len(arguments)
    user_options = parser.parse_arguments(arguments[:separator_index])
    if unknown_models := set(user_options["models"]) - set(_MODELS):
        raise InputError(f"{min(unknown_models)} is not one of {', '.join(_MODELS)}")
    if comm.size > 1:
        raise InputError("precompile needs one process; run it without mpirun or srun")
    _check_cache()
    with TemporaryDirectory() as scratch_directory:
        sample_path = Path(scratch_directory) / "sample.h5"
        for storage in user_options["storage"] or _STORAGE_FORMATS:
            _write_sample(sample_path, storage)
            for model in user_options["models"] or _DEFAULT_MODELS:
                log.info(f"compiling {model} for {storage}")
                train_arguments = [str(sample_path), "--model", model, "-o", f"{scratch_directory}/model.h5"]
                _fit_all_option_sets(
                    comm,
                    [*train_arguments, "--event", "event"] if model == "cox" else train_arguments,
                    arguments[separator_index + 1 :],
                )
    log.info(f"the kernels are in {get_cache_directory()}; a job compiles any missing ones without network access")
    return exit_status.SUCCESS
