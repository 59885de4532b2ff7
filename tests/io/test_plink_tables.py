"""Phenotype, covariate and --keep files get the table reader's types, missing values and options."""

from types import SimpleNamespace

import numpy as np
import pytest

from tests.support.filesets import (
    downgrade_model,
    make_genotypes,
    read_table_columns,
    write_fileset,
    write_sample_table,
)

LEAST_SQUARES = ("--model", "least-squares")
SAMPLE_COUNT = 60
SAMPLE_INDICES = range(SAMPLE_COUNT)
TRAIN_ARGUMENTS = ("g.bed", "--labels", "traits", *LEAST_SQUARES, "--l2", 0, "--tol", 1e-12)


def solve_least_squares(y, *columns):
    return np.linalg.lstsq(np.column_stack([*columns, np.ones(len(y))]), y)[0][:-1]


def write_rows(path, header, rows, delimiter="\t", encoding="utf-8"):
    path.write_text("".join(delimiter.join(map(str, row)) + "\n" for row in [header, *rows]), encoding)


@pytest.fixture
def cohort(cli):
    rng = np.random.default_rng(0)
    dosages = make_genotypes(SAMPLE_COUNT, 4, missing_rate=0)
    age = rng.integers(30, 70, SAMPLE_COUNT)
    pc = rng.normal(size=SAMPLE_COUNT).round(3)
    site = rng.choice(["Bern", "New York", "Zürich"], SAMPLE_COUNT)
    y = (dosages[:, 0] + 0.1 * age + pc + rng.normal(size=SAMPLE_COUNT)).round(2)
    write_fileset(cli.work_directory / "g.bed", dosages)
    write_sample_table(cli.work_directory / "traits", SAMPLE_INDICES, height=y)
    return SimpleNamespace(doses=dosages, age=age, pc=pc, site=site, y=y)


def test_covariate_file_dialects_give_same_coefficients(cli, cohort):
    expected = solve_least_squares(cohort.y, cohort.doses, cohort.age, cohort.pc)
    header = ["FID", "IID", "age", "PC1"]
    rows = [(f"F{k}", f"I{k}", cohort.age[k], cohort.pc[k]) for k in reversed(SAMPLE_INDICES)]
    comma_rows = [(*row[:3], str(row[3]).replace(".", ",")) for row in rows]
    dates = [(np.datetime64("1970-01-01") + int(row[2])).item() for row in rows]
    cases = [
        (header, comma_rows, "\t", ()),
        (header, comma_rows, " ", ("--decimal", "comma")),
        (header, comma_rows, ";", ()),
        (header, rows, "|", ("--delimiter", "|")),
        (["IID", "FID", *header[2:]], [(row[1], row[0], *row[2:]) for row in rows], "\t", ()),
        (["#FID", "IID", "SID", "age", "PC1"], [(*row[:2], f"S{row[1]}", *row[2:]) for row in rows], "\t", ()),
        (["age", "iid", "PC1"], [(row[2], row[1], row[3]) for row in rows], ",", ()),
        (["family", "person", "age", "PC1"], rows, " ", ()),
        (["FID IID", "age", "PC1"], [(f"{row[0]}  {row[1]}", *row[2:], "") for row in rows], "\t", ()),
        (header, [(*row[:2], date, row[3]) for row, date in zip(rows, dates, strict=True)], "\t", ()),
        (
            header,
            [(*row[:2], f"{date:%d/%m/%Y}", row[3]) for row, date in zip(rows, dates, strict=True)],
            "\t",
            ("--date-order", "dmy"),
        ),
    ]
    for index, (names, cells, delimiter, options) in enumerate(cases):
        write_rows(cli.work_directory / "covariates", names, cells, delimiter)
        fit = cli.train(*TRAIN_ARGUMENTS, "--covariates", "covariates", *options, ranks=1 + index % 3)
        np.testing.assert_allclose(fit.model["coef"][0], expected, atol=1e-6, err_msg=str(names))
    cli.run("predict", fit.path, "g.bed", "--covariates", "covariates", "-o", "scores.csv", ranks=2)
    margins = np.c_[cohort.doses, cohort.age, cohort.pc] @ expected + fit.model["intercept"]
    np.testing.assert_allclose(
        read_table_columns(cli.work_directory / "scores.csv")["prediction"].astype(float), margins, atol=1e-4
    )


def test_missing_markers_drop_or_impute_a_covariate(cli, cohort):
    markers = ["#N/A", "?", "", "NULL", "-9", "unknown"]
    rows = [(f"F{k}", f"I{k}", age) for k, age in enumerate([*markers, *cohort.age[6:]])]
    write_rows(cli.work_directory / "covariates", ["FID", "IID", "age"], rows)
    arguments = (*TRAIN_ARGUMENTS, "--covariates", "covariates")
    assert "covariates: line 7, column age: 'unknown' is not a number" in cli.run_expecting_error(
        "train", *arguments, ranks=2
    )
    drop_fit = cli.train(*arguments, "--na", "unknown", ranks=2)
    expected = solve_least_squares(cohort.y[6:], cohort.doses[6:], cohort.age[6:])
    np.testing.assert_allclose(drop_fit.model["coef"][0], expected, atol=1e-6)
    impute_fit = cli.train(*arguments, "--na", "unknown", "--missing", "mean", ranks=3)
    age = np.r_[[cohort.age[6:].mean()] * 6, cohort.age[6:]]
    np.testing.assert_allclose(impute_fit.model["coef"][0], solve_least_squares(cohort.y, cohort.doses, age), atol=1e-6)


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_categorical_covariate_supports_baseline_encoding_and_unseen_levels(cli, cohort, encoding):
    header = ["FID", "IID", "site"]
    rows = [(f"F{k}", f"I{k}", cohort.site[k]) for k in SAMPLE_INDICES]
    write_rows(cli.work_directory / "covariates", header, rows, encoding=encoding)
    fit = cli.train(
        *TRAIN_ARGUMENTS, "--covariates", "covariates", "--baseline", "site=New York", "--encoding", encoding
    )
    assert fit.model["feature_names"][4:].tolist() == ["site=Bern", "site=Zürich"]
    indicators = (cohort.site[:, None] == ["Bern", "Zürich"]).astype(float)
    expected = solve_least_squares(cohort.y, cohort.doses, indicators)
    np.testing.assert_allclose(fit.model["coef"][0], expected, atol=1e-6)
    write_rows(cli.work_directory / "new", header, [("F0", "I0", "Oslo"), ("F1", "I1", "NA"), *rows[3:]])
    cli.run("predict", fit.path, "g.bed", "--covariates", "new", "-o", "scores.csv", ranks=2)
    indicators[:3] = indicators.mean(axis=0)
    margins = np.c_[cohort.doses, indicators] @ fit.model["coef"][0] + fit.model["intercept"]
    np.testing.assert_allclose(
        read_table_columns(cli.work_directory / "scores.csv")["prediction"].astype(float), margins
    )


@pytest.mark.parametrize("samples_per_level", [1, 2])
def test_identifier_covariate_is_rejected(cli, cohort, samples_per_level):
    write_sample_table(
        cli.work_directory / "covariates", SAMPLE_INDICES, well=[f"W{k // samples_per_level}" for k in SAMPLE_INDICES]
    )
    message = cli.run_expecting_error("train", *TRAIN_ARGUMENTS, "--covariates", "covariates", ranks=2)
    assert "well" in message and "--drop" in message


@pytest.mark.parametrize("classes", [("1", "2"), ("case", "control")])
def test_question_mark_in_a_trait_is_missing(cli, cohort, classes):
    write_sample_table(
        cli.work_directory / "traits",
        SAMPLE_INDICES,
        status=["?"] * 5 + [classes[k % 2] for k in range(5, SAMPLE_COUNT)],
    )
    fit = cli.train("g.bed", "--labels", "traits", ranks=2)
    assert fit.summary["rows"] == SAMPLE_COUNT - 5 and len(fit.model["classes"]) == 2


@pytest.mark.parametrize("labels", [(), ("--labels", "traits")])
def test_zero_is_missing_only_for_a_classifier(cli, cohort, labels):
    score = np.arange(SAMPLE_COUNT) % 3
    write_fileset(cli.work_directory / "g.bed", cohort.doses, phenotypes=score)
    write_sample_table(cli.work_directory / "traits", SAMPLE_INDICES, score=score)
    fit = cli.train("g.bed", *labels, *LEAST_SQUARES, "--l2", 0, ranks=2)
    np.testing.assert_allclose(fit.model["coef"][0], solve_least_squares(score, cohort.doses), atol=1e-6)
    assert cli.train("g.bed", *labels).summary["rows"] == 40


@pytest.mark.parametrize("labels", [(), ("--labels", "traits")])
def test_plausible_minus_nine_requires_na_option(cli, cohort, labels):
    change = np.arange(SAMPLE_COUNT) % 20 - 12
    write_fileset(cli.work_directory / "g.bed", cohort.doses, phenotypes=change)
    write_sample_table(cli.work_directory / "traits", SAMPLE_INDICES, change=change)
    arguments = ("g.bed", *labels, *LEAST_SQUARES, "--l2", 0)
    assert "holds -9 for 3 sample(s)" in cli.run_expecting_error("train", *arguments, ranks=2)
    for option, rows in [("--na=NA", slice(None)), ("--na=-9", change != -9)]:
        fit = cli.train(*arguments, option)
        expected = solve_least_squares(change[rows], cohort.doses[rows])
        np.testing.assert_allclose(fit.model["coef"][0], expected, atol=1e-6)
        errors = cohort.doses[rows] @ expected + fit.model["intercept"] - change[rows]
        assert cli.predict(fit.path, "g.bed", *labels).summary["rmse"] == pytest.approx(np.sqrt(np.mean(errors**2)))


def test_release_0_2_model_preserves_levels_and_missing_codes(cli, cohort):
    """Release 0.2 read ? and dates as levels, and -9 as missing in any column."""
    codes = np.arange(SAMPLE_COUNT) % 3
    pc = 10 * cohort.pc
    write_sample_table(cli.work_directory / "covariates", SAMPLE_INDICES, pc=pc, batch=np.array(["a", "b", "c"])[codes])
    fit = cli.train(*TRAIN_ARGUMENTS, "--covariates", "covariates")
    levels = ["2020-01-01", "2020-01-02", "?"]
    downgrade_model(fit.path, covariates={"pc": None, "batch": levels})
    write_sample_table(
        cli.work_directory / "covariates", SAMPLE_INDICES, pc=[-9, *pc[1:]], batch=np.array(levels)[codes]
    )
    cli.run("predict", fit.path, "g.bed", "--covariates", "covariates", "-o", "scores.csv", ranks=2)
    X = np.c_[cohort.doses, [pc.mean(), *pc[1:]], codes == 1, codes == 2]
    expected = X @ fit.model["coef"][0] + fit.model["intercept"]
    np.testing.assert_allclose(
        read_table_columns(cli.work_directory / "scores.csv")["prediction"].astype(float), expected
    )


def test_keep_file_dialects_select_the_same_samples(cli, cohort):
    expected = solve_least_squares(cohort.y[:40], cohort.doses[:40])
    for header, line_template in [
        ("", "I{0}\n"),
        ("IID;FID\r\n", "I{0};F{0}\r\n"),
        ("F0 I0\n", "F{0} I{0} 0 0 1 -9\n"),
    ]:
        (cli.work_directory / "keep").write_text(header + "".join(map(line_template.format, range(40))))
        np.testing.assert_allclose(cli.train(*TRAIN_ARGUMENTS, "--keep", "keep").model["coef"][0], expected, atol=1e-6)


def test_covariate_fit_matches_equivalent_csv_fit(cli, cohort):
    """With thousands separators, an empty column, a no-break space, NA as a level, and imputation in each fold."""
    income = [
        f"{100 * age + pc:,.2f}" if k % 7 else "NA"
        for k, age, pc in zip(SAMPLE_INDICES, cohort.age, cohort.pc, strict=True)
    ]
    site = [name.replace(" ", "\xa0" if k % 2 else " ") if k % 9 else "#N/A" for k, name in enumerate(cohort.site)]
    columns = {"site": site, "income": income, "empty": [""] * SAMPLE_COUNT, "region": ["EU", "NA"] * 30}
    columns["w"] = 1 + np.arange(SAMPLE_COUNT) % 4
    rows = list(zip(*columns.values(), strict=True))
    write_rows(
        cli.work_directory / "covariates", ["#IID", *columns], [(f"I{k}", *rows[k]) for k in reversed(SAMPLE_INDICES)]
    )
    header = ["y", "rs0", "rs1", "rs2", "rs3", *columns]
    dosages = cohort.doses.copy()
    dosages[::5, 1] = np.nan
    write_fileset(cli.work_directory / "g.bed", dosages)
    write_rows(cli.work_directory / "all.tsv", header, [(cohort.y[k], *dosages[k], *rows[k]) for k in SAMPLE_INDICES])
    options = ("--missing", "mean", "--literal", "region", "--weight", "w", "--cv", 3)
    expected = cli.train("all.tsv", *TRAIN_ARGUMENTS[3:], *options)
    actual = cli.train(*TRAIN_ARGUMENTS, "--covariates", "covariates", *options, ranks=3)
    assert actual.model["feature_names"].tolist() == expected.model["feature_names"].tolist()
    assert actual.model["feature_names"][-3:].tolist() == ["site=(missing)", "income", "region=NA"]
    np.testing.assert_allclose(actual.model["coef"], expected.model["coef"], atol=1e-6)
    assert actual.summary["metrics"]["rmse"] == pytest.approx(expected.summary["metrics"]["rmse"], rel=1e-7)


def test_categorical_option_applies_to_traits_and_covariates(cli, cohort):
    write_sample_table(cli.work_directory / "traits", SAMPLE_INDICES, stage=["1", "3", "3b"] * 20)
    write_sample_table(cli.work_directory / "covariates", SAMPLE_INDICES, batch=np.arange(SAMPLE_COUNT) % 2 + 7)
    arguments = ("g.bed", "--labels", "traits", "--covariates", "covariates", "--categorical")
    fit = cli.train(*arguments, "stage,batch")
    assert fit.model["classes"].tolist() == ["1", "3", "3b"] and fit.model["feature_names"][-1] == "batch=8"
    assert "Did you mean batch?" in cli.run_expecting_error("train", *arguments, "bach", ranks=2)
