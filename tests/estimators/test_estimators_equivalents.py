"""The equivalents that docs/migrating.md gives for LIBLINEAR and glmnet, where those are installed."""

import shutil
import subprocess

import numpy as np
import pytest

from mpilin import LinearClassifier, LinearRegressor

RNG = np.random.default_rng(0)
ROW_COUNT = 200
X = RNG.normal(size=(ROW_COUNT, 5)) * [1, 2, 1, 0.5, 3] + 0.3
Z = X @ [1, -0.5, 0, 2, 0.1] + RNG.logistic(size=ROW_COUNT)
BINARY_Y = (Z > 0).astype(int)
MULTICLASS_Y = np.digitize(Z, [-1, 1.5])
POISSON_Y = RNG.poisson(np.exp(Z / 8))
WEIGHT = RNG.uniform(0.5, 3, ROW_COUNT)

LIBLINEAR_EQUIVALENTS = {
    "-s 0 -c 0.25": LinearClassifier(C=0.25, intercept="none"),
    "-s 7 -c 0.25 -B 1": LinearClassifier(C=0.25, intercept="penalized"),
    "-s 0 -c 0.25 -B 1 -R": LinearClassifier(C=0.25),
    "-s 0 -w1 3": LinearClassifier(C=1, class_weight={1: 3}, intercept="none"),
    "-s 1 -c 0.25": LinearClassifier(model="svm", C=0.25, intercept="none"),
    "-s 2 -c 0.25": LinearClassifier(model="svm", C=0.25, intercept="none"),
    "-s 3 -c 0.01": LinearClassifier(model="hinge-svm", C=0.01, intercept="none"),
    "-s 5 -c 0.25": LinearClassifier(model="svm", l1=4, intercept="none"),
    "-s 6 -c 0.25": LinearClassifier(l1=4, intercept="none"),
    "-s 11 -c 0.25 -p 0": LinearRegressor(l2=2, intercept="none"),
}


@pytest.mark.parametrize("flags", LIBLINEAR_EQUIVALENTS)
def test_coefficients_match_liblinear(flags):
    liblinear = pytest.importorskip("liblinear.liblinearutil")
    estimator = LIBLINEAR_EQUIVALENTS[flags].set_params(tol=1e-10)
    y = Z if isinstance(estimator, LinearRegressor) else BINARY_Y
    reference = liblinear.train(y, X, f"{flags} -e 1e-8 -q")
    coef, intercept = reference.get_decfun(0 if y is Z else reference.get_labels().index(1))
    assert np.append(estimator.fit(X, y).coef_, estimator.intercept_) == pytest.approx([*coef, intercept], abs=3e-4)


N = ROW_COUNT
GLMNET_EQUIVALENTS = {
    "z, lambda=0.1": (Z, LinearRegressor(l1=0.1 * N)),
    "z, lambda=0.1, alpha=0.6": (Z, LinearRegressor(l1=0.06 * N, l2=0.04 * N / Z.std())),
    "z, lambda=0.1, weights=weight": (Z, LinearRegressor(l1=0.1 * WEIGHT.sum())),
    "z, lambda=0.1, penalty.factor=c(0,1,1,2,4)": (
        Z,
        LinearRegressor(l1=0.1 * N, penalty_factor=np.array([0, 1, 1, 2, 4]) * 5 / 8),
    ),
    "sign, 'binomial', lambda=0.05, alpha=0.6": (BINARY_Y, LinearClassifier(l1=0.03 * N, l2=0.02 * N)),
    "level, 'multinomial', lambda=0.05, alpha=0.6": (MULTICLASS_Y, LinearClassifier(l1=0.03 * N, l2=0.02 * N)),
    "count, 'poisson', lambda=0.05, alpha=0.6": (POISSON_Y, LinearRegressor(model="poisson", l1=0.03 * N, l2=0.02 * N)),
}


@pytest.fixture(scope="module")
def glmnet_results(tmp_path_factory):
    """Return the coefficients of each glmnet call, followed by the penalties of glmnet's default path."""
    rscript = shutil.which("Rscript") or pytest.skip("R is absent")
    if subprocess.run([rscript, "-e", "library(glmnet)"], capture_output=True, timeout=120).returncode:
        pytest.skip("glmnet is absent")
    directory = tmp_path_factory.mktemp("glmnet")
    np.savetxt(directory / "data.txt", np.column_stack([X, Z, BINARY_Y, MULTICLASS_Y, POISSON_Y, WEIGHT]))
    script = """library(glmnet); glmnet.control(fdev=0); d <- read.table('data.txt'); x <- as.matrix(d[1:5])
        z <- d[[6]]; sign <- d[[7]]; level <- d[[8]]; count <- d[[9]]; weight <- d[[10]]
        show <- function(fit) cat(sapply(c(coef(fit)), as.vector), '\\n')\n"""
    script += (
        "".join(f"show(glmnet(x, {call}, thresh=1e-14))\n" for call in GLMNET_EQUIVALENTS)
        + "cat(glmnet(x, z)$lambda)\n"
    )
    (directory / "fit.R").write_text(script)
    stdout = subprocess.run(
        [rscript, "fit.R"], cwd=directory, capture_output=True, text=True, timeout=120, check=True
    ).stdout
    return dict(
        zip([*GLMNET_EQUIVALENTS, "path"], (np.array(line.split(), float) for line in stdout.splitlines()), strict=True)
    )


@pytest.mark.parametrize("call", GLMNET_EQUIVALENTS)
def test_coefficients_match_glmnet(glmnet_results, call):
    y, estimator = GLMNET_EQUIVALENTS[call]
    estimator.set_params(standardize=True, tol=1e-10).fit(X, y, WEIGHT if "weights" in call else None)
    assert np.column_stack([estimator.model_.intercept, estimator.model_.coef]).ravel() == pytest.approx(
        glmnet_results[call], abs=3e-4
    )


def test_default_path_matches_glmnet(glmnet_results):
    path = LinearRegressor(standardize=True, path=100).fit(X, Z).model_.path
    assert path.l1 / ROW_COUNT == pytest.approx(glmnet_results["path"], rel=1e-5)
