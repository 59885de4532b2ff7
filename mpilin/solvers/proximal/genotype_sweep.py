"""The equivalent of `column_sweep.sweep_columns` for 2-bit packed genotypes.

Each variant is centred through its table of four doses, at no additional cost.
"""

from typing import Any

import numpy as np

from mpilin.jit.compile import kernel
from mpilin.jit.intrinsics import prefetch
from mpilin.jit.two_bits import add_scaled_codes, compute_codes_dot
from mpilin.linalg.storage.genotype_products import WORDS_PER_CACHE_LINE, WORDS_PER_STEP, make_dose_table
from mpilin.linalg.storage.genotypes import VariantMajor, make_aligned_vector
from mpilin.problem.penalty import EntryPenalty
from mpilin.solvers.proximal.column_sweep import CENTRED_SQUARES, GRADIENT, SCALE, SUM
from mpilin.solvers.proximal.working_set import MIN_CURVATURE

_PREFETCH_WORDS = 512  # words of the next variant to prefetch; the hardware prefetcher loads the remainder


@kernel
def _sweep_variants(
    block: VariantMajor,
    order: np.ndarray,
    columns: np.ndarray,
    entries: np.ndarray,
    penalty: EntryPenalty,
    w: np.ndarray,
    derivative_change: np.ndarray,
    curvature: np.ndarray,
    parameters: tuple[float, float, float],
) -> float:
    derivative_scale, sigma, curvature_sum = parameters
    words = block.words
    word_count = block.words.shape[1]
    max_violation = 0.0
    for order_index in range(len(order)):
        k = order[order_index]
        next_variant = block.sources[columns[order[min(order_index + 1, len(order) - 1)]]]
        for word_index in range(0, min(word_count, _PREFETCH_WORDS), WORDS_PER_CACHE_LINE):
            prefetch(words, next_variant * word_count + word_index)
        column = columns[k]
        word_start = block.sources[columns[k]] * word_count
        step_count = word_count // WORDS_PER_STEP
        is_new = entries[k, CENTRED_SQUARES] < 0
        if is_new:
            entries[k, SUM] = compute_codes_dot(
                words, word_start, step_count, make_dose_table(block, column, 1.0, 0.0), 0, curvature
            )
        mean = entries[k, SUM] / curvature_sum
        centred_doses = make_dose_table(block, column, 1.0, mean)
        if is_new:
            squares = centred_doses[0] ** 2, centred_doses[1] ** 2, centred_doses[2] ** 2, centred_doses[3] ** 2
            entries[k, CENTRED_SQUARES] = compute_codes_dot(words, word_start, step_count, squares, 0, curvature)
        gradient = entries[k, GRADIENT] + derivative_scale * compute_codes_dot(
            words, word_start, step_count, centred_doses, 0, derivative_change
        )
        hessian_diagonal = sigma * entries[k, CENTRED_SQUARES] + MIN_CURVATURE * entries[k, SCALE] ** 2
        new_value = penalty.minimize_entry(k, w[k], gradient, hessian_diagonal)
        change = new_value - w[k]
        w[k] = new_value
        if change != 0:
            max_violation = max(
                max_violation, abs(change) * (hessian_diagonal + penalty.table[k, 1]) / entries[k, SCALE]
            )
            step_table = make_dose_table(block, column, sigma * change / derivative_scale, mean)
            add_scaled_codes(words, word_start, step_count, step_table, 0, curvature, derivative_change)
    return max_violation


def supports_block(block: object) -> bool:
    """Return whether `block` is variant-major packed genotypes without covariate columns.

    Covariates are unpenalised, so they have usually been removed from X already.
    """
    return isinstance(block, VariantMajor) and bool((block.sources >= 0).all())


def sweep_columns(block: Any, *arguments: Any) -> tuple[float, float]:
    """Sweep packed genotypes, with the arguments and results of `column_sweep.sweep_columns`.

    Every update is centred, so the mean margin is constant and the `centre` parameter is ignored.
    """
    (
        order,
        columns,
        entries,
        penalty,
        w,
        derivative_change,
        curvature,
        _,
        out,
        (derivative_scale, sigma, curvature_sum, _),
    ) = arguments
    padded_change = make_aligned_vector(block, derivative_change, np.float32)
    padded_curvature = make_aligned_vector(block, curvature, np.float32)
    max_violation = _sweep_variants(
        block,
        order,
        columns,
        entries,
        penalty,
        w,
        padded_change,
        padded_curvature,
        (derivative_scale, sigma, curvature_sum),
    )
    np.divide(padded_change[: block.minor_size] - derivative_change, sigma, out=out)
    margins = np.divide(out, curvature, out=np.zeros(len(out)), where=curvature > 0)
    return max_violation, derivative_scale**2 * float(margins @ out)
