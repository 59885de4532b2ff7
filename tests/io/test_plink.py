"""Fits on 2-bit packed genotypes match fits on the same dosages as floats."""

import gzip
import tarfile
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from mpilin.linalg import products
from mpilin.linalg.reshape import take_major, to_dense_array, transpose_block
from mpilin.linalg.storage.genotype_codes import SampleSelector
from mpilin.linalg.storage.genotypes import count_words, make_sample_major
from tests.support.filesets import (
    impute_dosages,
    make_genotypes,
    needs_plink2,
    pack_dosages,
    read_table_columns,
    run_plink2,
    write_fileset,
    write_sample_table,
)
from tests.support.harness import require_data_path, save_dataset

LEAST_SQUARES = ("--model", "least-squares")
BOLT_EXAMPLES_PATH = Path("/usr/share/doc/bolt-lmm/examples/examples.tar.xz")


@pytest.mark.parametrize("sample_count", [1, 64, 4301])
def test_products_on_sample_subset_match_numpy(sample_count):
    rng = np.random.default_rng(1)
    dosages = make_genotypes(sample_count + 40, 37)
    sample_indices = np.sort(rng.choice(sample_count + 40, sample_count, replace=False))
    source_words = np.zeros((37, count_words(sample_count + 40)), np.uint64)
    selected_words = np.empty((37, count_words(sample_count)), np.uint64)
    source_words.view(np.uint8)[:, : -(-len(dosages) // 4)] = pack_dosages(dosages)
    SampleSelector(sample_indices, sample_count + 40).copy_codes(source_words, selected_words)
    covariates = rng.normal(size=(2, sample_count))
    block = make_sample_major(selected_words, np.arange(37), np.tile([2, 0.3, 1, 0], (37, 1)), covariates)
    X = np.c_[impute_dosages(dosages[sample_indices], 0.3), covariates.T]
    w = rng.normal(size=(39, 2))
    v = rng.normal(size=sample_count)
    assert np.array_equal(to_dense_array(block, np.arange(sample_count)), X)
    for row_indices in (np.arange(sample_count // 2, sample_count), np.arange(sample_count // 3, sample_count, 7)):
        assert np.array_equal(
            to_dense_array(take_major(block, row_indices), np.arange(len(row_indices))), X[row_indices]
        )
    np.testing.assert_allclose(products.matvec(block, w), X @ w, atol=1e-11)
    np.testing.assert_allclose(products.matvec(transpose_block(block), v), v @ X, atol=1e-11)
    for weights in (v**2, 0.25 * (v > 0)):
        np.testing.assert_allclose(
            products.compute_minor_moments(block, v, weights), [v @ X, weights @ X, weights @ X**2], atol=1e-9
        )


@pytest.fixture
def study_dataset(cli):
    """Write two chromosomes, reordered sample tables with every cause of exclusion, and the equivalent floats."""
    rng = np.random.default_rng(2)
    dosages = make_genotypes(150, 203)
    directory = cli.work_directory
    dosages[:, 7] = 2
    dosages[:, 8] = 0
    age = rng.integers(1940, 1960, 150)
    site = rng.choice(["east", "north", "west"], 150)
    trait = impute_dosages(dosages)[:, [0, 5, 120, 200]] @ [1, -1, 1, 0.7] + 0.1 * (age - 1950) + rng.normal(size=150)
    case_status = 1 + (trait > np.median(trait))
    trait_columns = {"trait": trait.astype(object), "case": case_status.astype(object)}
    trait_columns["trait"][[3, 4]] = ["NA", -9]
    trait_columns["case"][[3, 4]] = [0, -9]
    write_sample_table(directory / "traits", rng.permutation(149), **trait_columns)
    write_sample_table(
        directory / "covariates", rng.permutation(150), age=np.where(np.arange(150) == 70, "NA", age), site=site
    )
    write_sample_table(directory / "keep", range(149, 1, -1))
    used_indices = np.setdiff1d(np.arange(150), [0, 1, 3, 4, 70, 149])
    covariates = np.c_[age, site == "north", site == "west"]
    X = np.c_[impute_dosages(dosages[used_indices]), covariates[used_indices]]
    save_dataset(
        directory / "floats.h5",
        X,
        trait=trait[used_indices],
        case=case_status[used_indices],
        factor=np.arange(206) < 203,
        groups=np.arange(206),
        lower=np.where(np.arange(206) < 203, 0, -np.inf),
    )
    bed_paths = (
        write_fileset(directory / "chr1.bed", dosages[:, :90]),
        write_fileset(directory / "chr2.bed", dosages[:, 90:], range(90, 203)),
    )
    arguments = (*bed_paths, "--labels", "traits", "--covariates", "covariates", "--keep", "keep")
    return SimpleNamespace(line=arguments, doses=dosages, covariates=covariates, means=X.mean(axis=0), trait=trait)


@pytest.mark.parametrize(
    ("ranks", "fit_arguments"),
    [
        (1, (*LEAST_SQUARES, "--y", "trait", "--l1", 9)),
        (2, (*LEAST_SQUARES, "--y", "trait", "--l2", 30)),
        (3, (*LEAST_SQUARES, "--y", "trait", "--cv", 3, "--path", 6, "--path-ratio", 0.2, "--standardize")),
        (4, ("--y", "case", "--path", 4, "--path-ratio", 0.3, "--standardize")),
        (5, ("--y", "case", "--l2", 5)),
        (2, ("--y", "case", "--l1", 3, "--solver", "cd")),
        (3, ("--y", "case", "--l1", 3, "--feature-groups", "columns")),
        (
            2,
            (
                *LEAST_SQUARES,
                "--y",
                "trait",
                "--l1",
                9,
                "--l2",
                3,
                "--intercept",
                "penalized",
                "--solver",
                "block-newton",
            ),
        ),
    ],
)
def test_packed_genotype_fit_matches_float_fit(cli, study_dataset, ranks, fit_arguments):
    float_arguments = ["groups" if argument == "columns" else argument for argument in fit_arguments]
    expected = cli.train("floats.h5", *float_arguments, "--penalty-factor", "factor", "--tol", 1e-9)
    actual = cli.train(*study_dataset.line, *fit_arguments, "--tol", 1e-9, ranks=ranks)
    assert actual.summary["rows"] == 144 and actual.model["feature_names"][-4:].tolist() == [
        "rs202",
        "age",
        "site=north",
        "site=west",
    ]
    assert actual.summary["objective"] == pytest.approx(expected.summary["objective"], rel=1e-8)
    np.testing.assert_allclose(actual.model["coef"], expected.model["coef"], atol=5e-4)


def test_bounds_apply_to_variants_and_not_to_covariates(cli, study_dataset):
    fit_arguments = ("--y", "case", "--l1", 2, "--tol", 1e-10)
    expected = cli.train("floats.h5", *fit_arguments, "--penalty-factor", "factor", "--lower", "lower")
    actual = cli.train(*study_dataset.line, *fit_arguments, "--lower", 0, ranks=2)
    np.testing.assert_allclose(actual.model["coef"], expected.model["coef"], atol=1e-4)


@pytest.mark.parametrize("fit_arguments", [("--standard-errors", "--l2", 0), ("--cv", 3, "--path", 4, "--standardize")])
def test_cox_on_genotypes_matches_float_fit(cli, fit_arguments):
    rng = np.random.default_rng(3)
    dosages = make_genotypes(90, 7)
    X = impute_dosages(dosages)
    columns = {"time": np.ceil(9 * rng.exponential(np.exp(-X[:, 0]))), "event": rng.integers(2, size=90)}
    write_sample_table(cli.work_directory / "traits", range(90), **columns)
    fit_arguments = ("--model", "cox", "--y", "time", "--event", "event", *fit_arguments, "--tol", 1e-10)
    expected = cli.train(save_dataset(cli.work_directory / "floats.h5", X, **columns), *fit_arguments)
    actual = cli.train(
        write_fileset(cli.work_directory / "g.bed", dosages), "--labels", "traits", *fit_arguments, ranks=3
    )
    for name in ("coef", *(name for name in expected.model if name.startswith("inference/") and "err" in name)):
        np.testing.assert_allclose(actual.model[name], expected.model[name], atol=1e-4)


def test_standard_errors_exclude_duplicate_variant(cli):
    dosages = make_genotypes(100, 4)
    y = np.random.default_rng(6).normal(size=100)
    dosages[:, 3] = dosages[:, 0]
    fit_arguments = (*LEAST_SQUARES, "--standard-errors")
    expected = cli.train(save_dataset(cli.work_directory / "floats.h5", impute_dosages(dosages), y), *fit_arguments)
    actual = cli.train(write_fileset(cli.work_directory / "g.bed", dosages, phenotypes=y), *fit_arguments, ranks=5)
    assert actual.summary["not_identified"] == ["rs3"]
    error_keys = [name for name in expected.model if name.startswith("inference/") and "err" in name]
    assert error_keys
    for name in ("coef", *error_keys):
        np.testing.assert_allclose(actual.model[name], expected.model[name], atol=1e-9)


@pytest.mark.parametrize("validation_arguments", [("--cv", 3), ("--validation", "g.bed")])
def test_multiple_traits_fit_as_multiple_targets(cli, validation_arguments):
    dosages = make_genotypes(150, 40, missing_rate=0)
    noise = np.random.default_rng(7).normal(size=(150, 2))
    traits = dosages[:, :2] + noise
    write_fileset(cli.work_directory / "g.bed", dosages)
    write_sample_table(
        cli.work_directory / "traits", range(150), a=traits[:, 0], b=np.where(np.arange(150) < 20, -9, traits[:, 1])
    )
    write_sample_table(cli.work_directory / "keep", range(100))
    arguments = (
        "g.bed",
        "--labels",
        "traits",
        "--keep",
        "keep",
        *LEAST_SQUARES,
        *validation_arguments,
        "--penalties",
        "30,10,3",
        "--tol",
        1e-10,
    )
    joint_fit = cli.train(*arguments, "--y", "a,b", ranks=3)
    for target_index, name in enumerate("ab"):
        np.testing.assert_allclose(
            joint_fit.model["coef"][target_index], cli.train(*arguments, "--y", name).model["coef"][0], atol=1e-4
        )
    cli.run("predict", joint_fit.path, "g.bed", "--labels", "traits", "-o", "scores.csv", ranks=2)
    expected = dosages @ joint_fit.model["coef"][1] + joint_fit.model["intercept"][1]
    np.testing.assert_allclose(
        read_table_columns(cli.work_directory / "scores.csv")["b"].astype(float), expected, atol=1e-10
    )
    cli.run("export", joint_fit.path, "-o", "both.score")
    assert list(read_table_columns(cli.work_directory / "both.score", "\t")) == ["ID", "A1", "a", "b"]


@pytest.mark.parametrize("ranks", [1, 5])
def test_new_cohort_is_matched_by_variant_name_and_alleles(cli, study_dataset, ranks):
    fit = cli.train(*study_dataset.line, *LEAST_SQUARES, "--y", "trait", "--l2", 30, ranks=2)
    dosages = make_genotypes(150, 203, seed=5)
    order = np.random.default_rng(0).permutation(203)[3:]
    is_swapped = order % 3 == 0
    alleles = ["G A" if k % 3 == 0 else "a g" for k in order]
    alleles[0] = "A T"
    write_fileset(
        cli.work_directory / "new.bed", np.where(is_swapped, 2 - dosages[:, order], dosages[:, order]), order, alleles
    )
    arguments = ("predict", fit.path, "new.bed", "--covariates", "covariates", "-o", "scores.csv")
    result = cli.run(*arguments, "--labels", "traits", ranks=ranks)
    assert (
        "4 are absent, 1 of them since their alleles differ" in result.out + result.err
        and "rmse" in result.out + result.err
    )
    X = np.c_[np.where(np.isin(np.arange(203), order[1:]), dosages, np.nan), study_dataset.covariates]
    X[70, 203] = np.nan
    actual = read_table_columns(cli.work_directory / "scores.csv")
    assert list(actual) == ["FID", "IID", "prediction"] and (actual["FID"][149], actual["IID"][149]) == ("F149", "I149")
    expected = impute_dosages(X, study_dataset.means) @ fit.model["coef"][0] + fit.model["intercept"]
    np.testing.assert_allclose(actual["prediction"].astype(float), expected, atol=1e-9)
    assert "--max-absent" in cli.run_expecting_error("predict", fit.path, "chr1.bed", *arguments[3:], ranks=ranks)
    assert "--covariates FILE" in cli.run_expecting_error(*arguments[:3], ranks=ranks)


def test_validation_uses_samples_excluded_by_keep(cli):
    dosages = make_genotypes(200, 30)
    y = np.random.default_rng(3).normal(size=200)
    write_fileset(cli.work_directory / "g.bed", dosages, phenotypes=y)
    write_sample_table(cli.work_directory / "keep", range(120))
    fit = cli.train("g.bed", *LEAST_SQUARES, "--l2", 4, "--keep", "keep", "--validation", "g.bed", ranks=3)
    X = impute_dosages(dosages[120:], np.nanmean(dosages[:120], axis=0))
    errors = X @ fit.model["coef"][0] + fit.model["intercept"] - y[120:]
    assert fit.summary["metrics"]["rmse"] == pytest.approx(np.sqrt(np.mean(errors**2)))


def test_phenotype_file_dialects_give_same_model(cli):
    dosages = make_genotypes(40, 9)
    y = np.random.default_rng(4).normal(size=40).round(3).tolist()
    write_fileset(cli.work_directory / "g.bed", dosages, phenotypes=[-9, *y[1:]])
    expected = cli.train("g.bed", *LEAST_SQUARES, "--l2", 0).model["coef"]
    X = np.c_[impute_dosages(dosages[1:]), np.ones(39)]
    np.testing.assert_allclose(expected[0], np.linalg.lstsq(X, y[1:])[0][:-1], atol=1e-7)
    for header, line_template, missing_marker in [
        ("", "F{0} I{0} {1}\n", "NA"),
        ("## made by hand\n#FID\tIID\tbmi\n", "F{0}\tI{0}\t{1}\n", ""),
        ("#IID bmi\n", "  I{0}   {1} \n", "-9.000"),
        ('\ufeff"FID" "IID" "bmi"\r\n', '"F{0}" "I{0}" {1}\r\n', "nan"),
        ("FID,IID,body mass\n", "F{0},I{0},{1}\n", ""),
    ]:
        text = (
            header + "".join(line_template.format(k, y[k] if k else missing_marker) for k in range(39, -1, -1)) + "\n"
        )
        (cli.work_directory / "traits.gz").write_bytes(gzip.compress(text.encode()))
        np.testing.assert_allclose(
            cli.train("g.bed", "--labels", "traits.gz", *LEAST_SQUARES, "--l2", 0).model["coef"], expected
        )


def test_interrupted_fit_resumes_with_different_rank_count(cli, study_dataset):
    arguments = (*study_dataset.line, "--y", "case", "--l1", 4, "--checkpoint", "state.h5", "--tol", 1e-9)
    cli.train(*arguments, "--max-seconds", 0, status=75, ranks=3)
    resumed_fit = cli.train(*arguments, ranks=2)
    assert "continuing" in resumed_fit.out + resumed_fit.err
    assert resumed_fit.summary["objective"] == pytest.approx(cli.train(*arguments).summary["objective"], rel=1e-8)


def test_invalid_input_is_rejected_with_cause(cli, study_dataset):
    directory = cli.work_directory
    labelled_arguments = ("chr1.bed", "--labels", "traits", "--y", "case")
    write_fileset(directory / "short.bed", study_dataset.doses).write_bytes((directory / "chr1.bed").read_bytes())
    write_fileset(directory / "fewer.bed", study_dataset.doses[1:])
    write_sample_table(directory / "twice", [1, 2, 1], y=[1, 2, 1])
    write_sample_table(directory / "strangers", [500])
    write_sample_table(directory / "typo", range(150), age=["4O", *range(149)])
    for arguments, expected_message in [
        (
            ("short.bed",),
            "3,423 bytes, but the 203 variants in short.bim and the 150 samples in short.fam require 7,717",
        ),
        (("chr1.bed", "fewer.bed"), "same samples"),
        ((*labelled_arguments[:1], "floats.h5", *labelled_arguments[1:]), "not a .bed file"),
        (("chr1.bim",), "give its .bed"),
        (("chr1.bed",), "--labels FILE"),
        (labelled_arguments[:3], "trait, case"),
        ((*labelled_arguments[:4], "cases"), "Did you mean case?"),
        (("chr1.bed", "--labels", "twice"), "lines 2 and 4"),
        ((*labelled_arguments, "--keep", "strangers"), "none of the samples"),
        ((*labelled_arguments, "--covariates", "typo"), "'4O'"),
        ((*labelled_arguments, "--model", "tree"), "2-bit packed genotypes"),
        ((*labelled_arguments, "--model", "hinge-svm"), "2-bit packed genotypes"),
        ((*labelled_arguments, "--solver", "sgd"), "2-bit packed genotypes"),
        ((*labelled_arguments, "-o", "chr1.fam"), "also an input"),
        (("floats.h5", "--y", "case", "--keep", "keep"), "--keep does not apply"),
    ]:
        assert expected_message in cli.run_expecting_error("train", *arguments, ranks=2)


@needs_plink2
def test_predict_matches_plink2_score(cli):
    dosages = make_genotypes(90, 50)
    write_fileset(
        cli.work_directory / "g.bed", dosages, phenotypes=1 + (impute_dosages(dosages)[:, :3].sum(axis=1) > 2)
    )
    fit = cli.train("g.bed", "--l1", 2)
    cli.run("export", fit.path, "-o", "model.score")
    cli.run("predict", fit.path, "g.bed", "-o", "scores.csv", ranks=2)
    run_plink2(cli.work_directory, "--bfile", "g", "--score", "model.score", "header", "cols=+scoresums")
    plink2_scores = read_table_columns(cli.work_directory / "plink2.sscore", "\t")
    predictions = read_table_columns(cli.work_directory / "scores.csv")
    margins = np.log(predictions["p_2"].astype(float) / predictions["p_1"].astype(float))
    np.testing.assert_allclose(plink2_scores["SCORE1_SUM"].astype(float) + fit.model["intercept"], margins, atol=1e-4)
    float_fit = cli.train(save_dataset(cli.work_directory / "floats.h5", impute_dosages(dosages), np.arange(90) % 2))
    assert "alleles" in cli.run_expecting_error("export", float_fit.path, "-o", "floats.score")


@needs_plink2
def test_real_genotype_fit_matches_plink2_exported_dosages(cli):
    with tarfile.open(require_data_path(BOLT_EXAMPLES_PATH)) as archive:
        for extension in ("bed", "bim", "fam", "pheno.covars"):
            (cli.work_directory / f"all.{extension}").write_bytes(archive.extractfile(f"EUR_subset.{extension}").read())
    run_plink2(
        cli.work_directory, "--bfile", "all", "--chr", 21, "--thin-count", 2500, "--seed", 1, "--make-bed", "--out", "g"
    )
    bed_bytes = np.fromfile(cli.work_directory / "g.bed", np.uint8)
    bed_bytes[3::41] = bed_bytes[3::41] & 0b11111100 | 1  # the example data has no missing genotype
    bed_bytes.tofile(cli.work_directory / "g.bed")
    bim_records = [record.split() for record in (cli.work_directory / "g.bim").read_text().splitlines()]
    (cli.work_directory / "counted").write_text("".join(f"{record[1]} {record[4]}\n" for record in bim_records))
    run_plink2(cli.work_directory, "--bfile", "g", "--export", "A", "--export-allele", "counted")
    raw_table = read_table_columns(cli.work_directory / "plink2.raw", "\t")
    phenotype_table = read_table_columns(cli.work_directory / "all.pheno.covars", " ")
    is_complete = ~np.isin(np.array(list(phenotype_table.values())[2:]), ["NA", "-9"]).any(axis=0) & np.isin(
        phenotype_table["IID"], raw_table["IID"]
    )
    rows = [raw_table["IID"].tolist().index(sample_id) for sample_id in phenotype_table["IID"][is_complete]]
    dosages = np.char.replace(np.array(list(raw_table.values())[6:]).T[rows], "NA", "nan").astype(float)
    covariates = np.c_[
        phenotype_table["QCOV1"], phenotype_table["QCOV2"], (phenotype_table["CAT_COV"] == "B").astype(int)
    ][is_complete].astype(float)
    y = phenotype_table["PHENO"][is_complete].astype(float)
    save_dataset(
        cli.work_directory / "floats.h5", np.c_[impute_dosages(dosages), covariates], y, factor=np.arange(2503) < 2500
    )
    fit_arguments = (*LEAST_SQUARES, "--l1", 15, "--l2", 10, "--tol", 1e-9)
    expected = cli.train("floats.h5", "--penalty-factor", "factor", *fit_arguments)
    actual = cli.train(
        "g.bed",
        "--labels",
        "all.pheno.covars",
        "--y",
        "PHENO",
        "--covariates",
        "all.pheno.covars",
        *fit_arguments,
        ranks=3,
    )
    assert np.isnan(dosages).any() and actual.summary["nonzeros"] > 20
    np.testing.assert_allclose(actual.model["coef"], expected.model["coef"], atol=2e-4)
