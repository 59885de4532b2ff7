"""`report --data` distinguishes training samples from held-out samples of one PLINK fileset."""

import numpy as np

from tests.support.filesets import downgrade_model, make_genotypes, write_fileset, write_sample_table
from tests.support.harness import save_dataset

RIDGE_ARGUMENTS = ("--model", "least-squares", "--l2", 5)


def is_reported_as_training(cli, fit, *arguments, ranks=1):
    text = cli.run("report", fit.path, "--data", *arguments, ranks=ranks).out
    assert ("Training data" in text) != ("Held-out data" in text)
    return "Training data" in text


def test_genotypes_are_training_rows_only_with_the_same_samples(cli):
    traits = np.random.default_rng(0).normal(size=200)
    write_fileset(cli.work_directory / "g.bed", make_genotypes(200, 20))
    write_sample_table(cli.work_directory / "traits", range(200), y=traits)
    write_sample_table(cli.work_directory / "train", range(100))
    write_sample_table(cli.work_directory / "test", range(100, 200))
    write_sample_table(cli.work_directory / "subset", range(30))
    fit = cli.train("g.bed", "--labels", "traits", "--keep", "train", *RIDGE_ARGUMENTS, ranks=3)
    data_arguments = ("g.bed", "--labels", "traits")
    assert is_reported_as_training(cli, fit, *data_arguments, "--keep", "subset")
    assert (
        "were training rows, and the others are held out" in cli.run("report", fit.path, "--data", *data_arguments).out
    )
    for _ in ("by the row filter", "by the names of the files"):
        assert is_reported_as_training(cli, fit, *data_arguments, "--keep", "train", ranks=2)
        assert is_reported_as_training(cli, fit, *data_arguments)
        assert not is_reported_as_training(cli, fit, *data_arguments, "--keep", "test", ranks=2)
        if "training/row_filter" in fit.model:
            downgrade_model(fit.path)
            del fit.model["training/row_filter"]


def test_model_file_does_not_leak_table_rows_or_traits(cli):
    rng = np.random.default_rng(1)
    traits = rng.normal(size=(2, 100))
    assert (
        "training/row_filter"
        not in cli.train(save_dataset(cli.work_directory / "data.h5", traits.T, traits[0]), *RIDGE_ARGUMENTS).model
    )
    write_fileset(cli.work_directory / "g.bed", make_genotypes(100, 20))
    filters = []
    for trait in traits:
        write_sample_table(cli.work_directory / "traits", range(100), y=trait)
        write_sample_table(cli.work_directory / "covariates", range(100), age=trait**2)
        fit = cli.train("g.bed", "--labels", "traits", "--covariates", "covariates", *RIDGE_ARGUMENTS)
        filters.append(fit.model["training/row_filter"])
    np.testing.assert_array_equal(*filters)
