"""Helpers that train with --standard-errors and read the inference datasets."""

from tests.support.harness import save_dataset

# ranks, storage, split, solver
SETUPS = [
    (1, "dense", "rows", "newton"),
    (3, "csr", "rows", "lbfgs"),
    (2, "dense", "columns", "newton"),
    (5, "csr", "columns", "cd"),
]


def prepare_arguments(cli, model, X, y, storage=None, **datasets):
    path = save_dataset(cli.work_directory / "data.h5", X, y, storage, **datasets)
    return [path, "--model", model, "--l2", 0, "--standard-errors", *["--offset", "offset"] * ("offset" in datasets)]


def run_inference(cli, model, X, y, *extra_arguments, setup=SETUPS[0], **datasets):
    rank_count, storage, split, solver = setup
    options = ["--split", split, "--solver", solver, "--tol", 1e-13]
    fit = cli.train(
        *prepare_arguments(cli, model, X, y, storage, **datasets), *options, *extra_arguments, ranks=rank_count
    )
    return {name.removeprefix("inference/"): values for name, values in fit.model.items() if "inference/" in name}
