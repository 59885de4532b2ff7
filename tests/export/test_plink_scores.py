"""`predict` and exported score files against plink2 --score."""

import numpy as np
import pytest

from mpilin.io.plink.alleles import Variant, match_variants
from tests.support.filesets import (
    downgrade_model,
    make_genotypes,
    needs_plink2,
    read_table_columns,
    run_plink2,
    write_fileset,
    write_sample_table,
)

RIDGE_ARGUMENTS = ("--model", "least-squares", "--l2", 5)
SAMPLE_COUNT = 80


def train_model(cli, dosages, bim_lines, scale=1, sexes=None):
    y = scale * np.random.default_rng(0).normal(size=len(dosages))
    write_fileset(cli.work_directory / "g.bed", dosages, phenotypes=y, bim_lines=bim_lines, sexes=sexes)
    return cli.train("g.bed", *RIDGE_ARGUMENTS, ranks=2)


def predict_scores(cli, fit, bed_path):
    """Return the variants' contribution to the margins, and the log."""
    result = cli.run("predict", fit.path, bed_path, "-o", "scores.csv", "--max-absent", 1, ranks=3)
    return read_table_columns(cli.work_directory / "scores.csv")["prediction"].astype(float) - fit.model[
        "intercept"
    ], result.out + result.err


def export_scores(cli, fit):
    result = cli.run("export", fit.path, "-o", "model.score")
    return result.out + result.err


def score_with_plink2(cli, prefix, *arguments):
    run_plink2(cli.work_directory, "--bfile", prefix, "--score", "model.score", "header", "cols=+scoresums", *arguments)
    return read_table_columns(cli.work_directory / "plink2.sscore", "\t")["SCORE1_SUM"].astype(float)


@needs_plink2
@pytest.mark.parametrize("scale", [1, 1e-12])
def test_sex_chromosomes_and_unnamed_variants_score_as_in_plink2(cli, scale):
    bim_lines = [
        "chr1 . 0 5 A G",
        "1 rs1 0 6 0 G",
        "23 . 0 7 A G",
        "24 rs3 0 8 A G",
        "XY rs4 0 9 A G",
        "chrM m 0 9 A G",
    ]
    dosages = make_genotypes(SAMPLE_COUNT, 6, missing_rate=0)
    is_male = np.arange(SAMPLE_COUNT) % 2 == 0
    dosages[:, [3, 5]] = 2 * (dosages[:, [3, 5]] > 0)
    dosages[is_male, 2] = 2 * (dosages[is_male, 2] > 0)
    dosages[~is_male, 3] = np.nan
    fit = train_model(cli, dosages, bim_lines, scale, sexes=2 - is_male)
    message = export_scores(cli, fit)
    offset = fit.model["coef"][0, 3] * dosages[is_male, 3].mean()
    assert "--set-missing-var-ids @:#" in message and f"add {offset:.6g} to" in message
    expected = score_with_plink2(cli, "g", "--set-missing-var-ids", "@:#") + offset * ~is_male
    np.testing.assert_allclose(predict_scores(cli, fit, "g.bed")[0], expected, atol=1e-5 * scale)
    downgrade_model(fit.path)
    assert "stores no chromosomes" in export_scores(cli, fit)


@needs_plink2
def test_new_cohort_with_missing_calls_matches_plink2_with_training_frequencies(cli):
    fit = train_model(cli, make_genotypes(SAMPLE_COUNT, 4), [f"1 rs{k} 0 {k + 1} A G" for k in range(4)])
    assert "--read-freq" in export_scores(cli, fit)
    dosages = make_genotypes(SAMPLE_COUNT, 4, seed=1, missing_rate=0.2)
    dosages[:, 2:] = 0
    bim_lines = ["1 rs0 0 1 A G", "1 rs1 0 2 G A", "1 rs2 0 3 0 G", "1 rs3 0 4 0 A"]
    write_fileset(cli.work_directory / "new.bed", dosages, bim_lines=bim_lines)
    run_plink2(cli.work_directory, "--bfile", "g", "--freq", "--out", "training")
    actual, message = predict_scores(cli, fit, "new.bed")
    np.testing.assert_allclose(actual, score_with_plink2(cli, "new", "--read-freq", "training.afreq"), atol=1e-5)
    assert f"{np.isnan(dosages).sum()} missing calls" in message


@needs_plink2
def test_several_traits_score_with_the_logged_options(cli):
    dosages = make_genotypes(SAMPLE_COUNT, 5, missing_rate=0)
    traits = np.random.default_rng(1).normal(size=(2, SAMPLE_COUNT))
    write_fileset(cli.work_directory / "g.bed", dosages)
    write_sample_table(cli.work_directory / "traits", range(SAMPLE_COUNT), a=traits[0], b=traits[1])
    fit = cli.train("g.bed", "--labels", "traits", "--y", "a,b", *RIDGE_ARGUMENTS)
    arguments = export_scores(cli, fit).partition("run plink2 ")[2].partition(". ")[0]
    run_plink2(cli.work_directory, "--bfile", "g", *arguments.replace("FILE", "model.score").split())
    scores = read_table_columns(cli.work_directory / "plink2.sscore", "\t")
    actual = np.array([scores["a_SUM"], scores["b_SUM"]], float)
    np.testing.assert_allclose(actual, fit.model["coef"] @ dosages.T, atol=1e-5)


@needs_plink2
def test_strand_ambiguous_variants_score_as_in_plink2_with_a_warning(cli):
    dosages = np.random.default_rng(2).binomial(2, 0.15, (SAMPLE_COUNT, 2)).astype(float)
    fit = train_model(cli, dosages, ["1 rs0 0 1 A T", "1 rs1 0 2 A G"])
    assert "1 variant(s) are A/T or C/G (rs0)" in export_scores(cli, fit)
    assert "strand" not in predict_scores(cli, fit, "g.bed")[1]
    for alleles, first_dosages, expected_warning in [
        ("T A", dosages[:, 0], "have the allele frequency of the other strand (rs0)"),
        ("A T", 2 - dosages[:, 0], "have the allele frequency of the other strand (rs0)"),
        ("T A", 2 - dosages[:, 0], "have their alleles swapped, or are on the other strand (rs0)"),
    ]:
        bim_lines = [f"1 rs0 0 1 {alleles}", "1 rs1 0 2 A G"]
        write_fileset(cli.work_directory / "new.bed", np.c_[first_dosages, dosages[:, 1]], bim_lines=bim_lines)
        actual, message = predict_scores(cli, fit, "new.bed")
        np.testing.assert_allclose(actual, score_with_plink2(cli, "new"), atol=1e-5)
        assert expected_warning in message
    write_fileset(cli.work_directory / "new.bed", dosages, bim_lines=["1 rs0 0 1 A T", "1 rs1 0 2 T C"])
    assert "may be on the other strand too (rs0)" in predict_scores(cli, fit, "new.bed")[1]


@pytest.mark.parametrize(
    ("bim_lines", "cause"),
    [
        (["1 rs0 0 1 A G", "1 rs0 0 2 A G"], "several are named rs0"),
        (["1 . 0 1 A G", "chr1 . 0 1 T G"], "several are named 1:1"),
        (["1 rs0 0 1 0 0", "1 rs1 0 2 A G"], "both alleles of rs0"),
        (["1 rs0 0 -1 A G", "1 rs1 0 2 A G"], "negative position"),
    ],
)
def test_export_rejects_variants_that_plink2_cannot_identify(cli, bim_lines, cause):
    dosages = make_genotypes(SAMPLE_COUNT, 2, missing_rate=0)
    fit = train_model(cli, dosages, bim_lines)
    assert cause in cli.run_expecting_error("export", fit.path, "-o", "model.score")
    np.testing.assert_allclose(predict_scores(cli, fit, "g.bed")[0], dosages @ fit.model["coef"][0], atol=1e-12)


@pytest.mark.parametrize(
    ("model_variants", "cohort_variants", "expected"),
    [
        (["s A G 1:1"], ["s 0 G 1:1", "s A G 1:1"], [1]),
        (["s 0 G 1:1", "s T G 1:1"], ["s T G 1:1", "s C G 1:1"], [1, 0]),
        (["s A G 1:1", "s 0 G 1:1"], ["s 0 G 1:1", "s T G 1:1"], [0, 1]),
        (["s A G 1:1", "s T G 1:1"], ["s 0 G 1:1", "s A G 1:1"], [1, 0]),
        (["s A G 1:1", "s T G 1:1"], ["s 0 G 1:1"], [-1, -1]),
        (["s A AT 1:1", "s AT A 1:1"], ["s AT A 1:1", "s A AT 1:1"], [1, 0]),
        (["s A G 1:1", "s A G 1:2"], ["s A G 1:2"], [-1, 0]),
        (["s A G 1:1", "s A G 1:2"], ["s A G 1:7", "s A G 1:8"], [0, 1]),
        (["s A G 1:1"], ["s A G 1:1", "s A G 1:1"], [0]),
        (["0:0 A G 0:0", "0:0 A G 0:0"], ["0:0 A G 0:0"], [-1, -1]),
        (["chr1:5 A G 1:5", "23:5 A G X:5"], ["X:5 A G X:5", "1:5 A G 1:5"], [1, 0]),
    ],
)
def test_duplicate_variant_names_are_matched_by_alleles_and_locus(model_variants, cohort_variants, expected):
    match = match_variants(*([Variant(*line.split()) for line in lines] for lines in (model_variants, cohort_variants)))
    assert match.cohort_indices.tolist() == expected and not match.is_swapped.any()


def test_absent_fraction_counts_only_missing_record_of_multiallelic_site(cli):
    dosages = make_genotypes(SAMPLE_COUNT, 2, missing_rate=0)
    y = 5 * dosages[:, 0]
    write_fileset(cli.work_directory / "g.bed", dosages, phenotypes=y, bim_lines=["1 . 0 1 A G", "1 . 0 1 T G"])
    fit = cli.train("g.bed", *RIDGE_ARGUMENTS)
    write_fileset(cli.work_directory / "new.bed", dosages[:, :1], bim_lines=["1 . 0 1 A G"])
    result = cli.run("predict", fit.path, "new.bed", "-o", "scores.csv")
    assert "lacks 1 of the model's 2 features" in result.out + result.err
