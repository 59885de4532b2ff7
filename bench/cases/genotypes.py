"""A lasso path on genotypes against adelie's snp_unphased.

10,000 samples x 50,000 variants, and 50 penalties down to 0.1 of the first. Each tool runs at its loosest setting at
which every step is within 1e-4 of the optimum, and is timed with the genotypes in memory in its own format.
"""

from functools import partial
from itertools import product
from pathlib import Path

import numpy as np
import scipy.sparse

from bench import timing
from bench.datasets import read_path_steps
from bench.environments import call_in_subprocess, install_environment
from bench.options import add_shared_options
from bench.peers import find_loosest_setting
from bench.timing import ACCURACY, CORE_COUNT, run_train

STEP_COUNT = 50
PATH_ARGUMENTS = ("--model", "least-squares", "--path", STEP_COUNT, "--path-ratio", 0.1)
CAUSAL_FRACTION = 0.01  # of the variants
HERITABILITY = 0.5
LINKAGE_PROBABILITY = 0.7  # that a haplotype continues from the previous variant
MISSING_RATE = 0.01
MISSING_DOSAGE = -9
DOSAGE_BY_CODE = np.array([2, MISSING_DOSAGE, 1, 0], np.int8)
BED_PATH = Path("genotypes.bed")


def add_arguments(parser):
    add_shared_options(parser, "--scale", "--seed", "--ranks", "--peer-python")


def generate_fileset(bed_path, sample_count, variant_count, seed):
    """Write a PLINK fileset with the phenotype in its .fam, and return the phenotype."""
    from tests.support.filesets import pack_dosages, write_fileset  # needs pytest, which adelie's environment lacks

    rng = np.random.default_rng(seed)
    genetic = np.zeros(sample_count)
    packed_variants = []
    haplotypes = rng.integers(0, 256, (2, sample_count), np.uint8)
    for frequency in rng.uniform(0.02, 0.5, variant_count):
        new_haplotypes, draws = np.frombuffer(rng.bytes(4 * sample_count), np.uint8).reshape(2, 2, sample_count)
        haplotypes += (new_haplotypes - haplotypes) * (draws >= 256 * LINKAGE_PROBABILITY)
        dosages = (haplotypes < 256 * frequency).sum(axis=0, dtype=np.int8)
        if rng.random() < CAUSAL_FRACTION:
            genetic += rng.normal() * dosages
        dosages[rng.integers(0, sample_count, int(MISSING_RATE * sample_count))] = MISSING_DOSAGE
        packed_variants.append(pack_dosages(dosages[:, None]).tobytes())
    y = (genetic - genetic.mean()) / genetic.std() + rng.normal(size=sample_count) * np.sqrt(1 / HERITABILITY - 1)
    write_fileset(bed_path, np.zeros((sample_count, 0)), range(variant_count), ["A G"] * variant_count, y)
    with bed_path.open("ab") as stream:
        stream.writelines(packed_variants)
    return y


def read_dosages(sample_count, variant_indices=slice(None)):
    """Return an array of variants x samples."""
    packed = np.memmap(BED_PATH, np.uint8, "r", 3).reshape(-1, -(-sample_count // 4))[variant_indices]
    dosages_by_byte = DOSAGE_BY_CODE[np.arange(256)[:, None] >> np.arange(0, 8, 2) & 3].view(np.uint32).ravel()
    return dosages_by_byte[packed].view(np.int8)[:, :sample_count]


def compute_objectives(y, penalties, coef):
    """Return F at each step of `coef` (steps x variants), with the optimal intercepts."""
    coef = scipy.sparse.csc_matrix(coef, dtype=float)
    fitted = np.zeros((len(penalties), len(y)))
    support = np.flatnonzero(np.diff(coef.indptr))
    for chunk in np.array_split(support, len(support) // 500 + 1):
        dosages = read_dosages(len(y), chunk)
        means = dosages.mean(axis=1, where=dosages >= 0, keepdims=True)
        fitted += coef[:, chunk].toarray() @ np.where(dosages >= 0, dosages, means)
    return len(y) * (y - fitted).var(axis=1) / 2 + penalties * np.ravel(abs(coef).sum(axis=1))


def compute_error(y, penalties, optimum, coef):
    return (compute_objectives(y, penalties, coef) / optimum - 1).max() if coef.shape[0] == STEP_COUNT else np.inf


def measure_adelie():
    """Run in adelie's environment. Return its best time over data types and thread counts, and that setting."""
    import adelie

    y, penalties, optimum = np.load("reference.npz").values()
    storage = adelie.io.snp_unphased("genotypes.snpdat")
    storage.write(np.asfortranarray(read_dosages(len(y)).T), impute_method="mean", n_threads=CORE_COUNT)

    def fit_path(matrix, dtype, thread_count, tol):
        options = {"lmda_path": (penalties / len(y)).astype(dtype), "early_exit": False, "progress_bar": False}
        glm = adelie.glm.gaussian(y.astype(dtype))
        return adelie.grpnet(matrix, glm, tol=tol, n_threads=thread_count, **options).betas

    results = []
    for dtype, thread_count in product((np.float32, np.float64), sorted({1, CORE_COUNT})):
        matrix = adelie.matrix.snp_unphased(storage, n_threads=thread_count, dtype=dtype)
        fit = partial(fit_path, matrix, dtype, thread_count)
        result = find_loosest_setting(
            fit, 10.0 ** np.arange(-2, -11, -1), partial(compute_error, y, penalties, optimum)
        )
        if result["error"] <= ACCURACY:
            results.append((result["seconds"], f"{dtype.__name__}, {thread_count} threads, tol {result['setting']:g}"))
    return min(results)


def run(arguments):
    sample_count, variant_count = (int(count * arguments.scale**0.5) for count in (10_000, 50_000))
    y = generate_fileset(BED_PATH, sample_count, variant_count, arguments.seed)
    generate_fileset(Path("tiny.bed"), 2100, 2100, arguments.seed)
    job = [BED_PATH, *PATH_ARGUMENTS]
    run_train(*job, "--tol", ACCURACY / 100, "--threads", CORE_COUNT)
    penalties, coef, _ = read_path_steps("model.h5")
    optimum = compute_objectives(y, penalties, coef)
    baseline, certified = (
        run_train(path, *PATH_ARGUMENTS, "--tol", ACCURACY, "--threads", CORE_COUNT) for path in ("tiny.bed", BED_PATH)
    )
    excess_bytes = certified["peak_memory"][0] - baseline["peak_memory"][0]
    yield {
        "samples": sample_count,
        "variants": variant_count,
        "nonzeros": coef[-1].nnz,
        "mb_above_tiny_job": excess_bytes / 1e6,
        "ratio_to_bed_size": excess_bytes / BED_PATH.stat().st_size,
        "certified_seconds": timing.get_solve_seconds(certified),
        **timing.predict_speedup(*timing.simulate_scaling(*job, "--tol", ACCURACY, ranks=arguments.ranks)),
    }
    best_seconds = np.inf
    for ranks, threads in dict.fromkeys([(1, CORE_COUNT), (CORE_COUNT, 1)]):
        for tol in (100 * ACCURACY, 10 * ACCURACY, ACCURACY):
            seconds = run_train(*job, "--tol", tol, "--threads", threads, ranks=ranks)["seconds"]
            if compute_error(y, penalties, optimum, read_path_steps("model.h5")[1]) <= ACCURACY:
                break
        best_seconds = min(best_seconds, seconds["solve"])
        phase_seconds = {f"{phase}_seconds": seconds[phase] for phase in ("read", "solve")}
        yield {"ranks": ranks, "threads": threads, "tol": tol, **phase_seconds}
    np.savez("reference.npz", y, penalties, optimum)
    peer_seconds, setting = call_in_subprocess(arguments.peer_python or install_environment("adelie"), measure_adelie)
    yield timing.compare_times(best_seconds, f"adelie ({setting})", peer_seconds)
