"""Fast products with 2-bit packed genotypes, which the methods of `VariantMajor` and `SampleMajor` call."""

from collections.abc import Callable

import numpy as np

from mpilin.jit.compile import inline, kernel
from mpilin.jit.intrinsics import prefetch
from mpilin.jit.two_bits import CODES_PER_STEP, CODES_PER_WORD, add_codes, compute_codes_dot
from mpilin.linalg import products
from mpilin.linalg.storage.genotype_codes import count_codes
from mpilin.linalg.storage.genotypes import (
    PackedGenotypes,
    VariantMajor,
    make_aligned_vector,
    square_values,
)
from mpilin.parallel import threads

WORDS_PER_STEP = CODES_PER_STEP // CODES_PER_WORD
# A vector's entries for the samples in this many words stay in the L1 cache while a group of variants uses them.
_TILE_WORDS = 128
_VARIANT_GROUP_SIZE = 16
WORDS_PER_CACHE_LINE = 8


@inline
def _locate_tile(block: PackedGenotypes, features: np.ndarray, index: int, word_index: int) -> tuple[int, int]:
    """Return a tile's first word index and SIMD step count, and prefetch that tile of `features[index + 2]`."""
    words_per_variant = block.words.shape[1]
    word_count = min(_TILE_WORDS, words_per_variant - word_index)
    prefetch_row = block.sources[features[min(index + 2, len(features) - 1)]]
    for offset in range(0, word_count, WORDS_PER_CACHE_LINE):
        prefetch(block.words, prefetch_row * words_per_variant + word_index + offset)
    return max(block.sources[features[index]], 0) * words_per_variant + word_index, word_count // WORDS_PER_STEP


@inline
def make_dose_table(
    block: PackedGenotypes, feature: int, scale: float, centre: float
) -> tuple[float, float, float, float]:
    """Return `scale * (dose - centre)` for each of the four genotype codes of `feature`."""
    doses = block.doses
    return (
        scale * (doses[feature, 0] - centre),
        scale * (doses[feature, 1] - centre),
        scale * (doses[feature, 2] - centre),
        scale * (doses[feature, 3] - centre),
    )


@kernel
def _add_tiled_dots(features: np.ndarray, out: np.ndarray, block: VariantMajor, vector: np.ndarray) -> None:
    for group_start in range(0, len(features), _VARIANT_GROUP_SIZE):
        for word_index in range(0, block.words.shape[1], _TILE_WORDS):
            for index in range(group_start, min(group_start + _VARIANT_GROUP_SIZE, len(features))):
                first_word, step_count = _locate_tile(block, features, index, word_index)
                table = make_dose_table(block, features[index], 1.0, 0.0)
                out[index] += compute_codes_dot(
                    block.words, first_word, step_count, table, word_index * CODES_PER_WORD, vector
                )


@kernel
def _add_scaled_variants(features: np.ndarray, scales: np.ndarray, block: VariantMajor, out: np.ndarray) -> None:
    for group_start in range(0, len(features), _VARIANT_GROUP_SIZE):
        for word_index in range(0, block.words.shape[1], _TILE_WORDS):
            for index in range(group_start, min(group_start + _VARIANT_GROUP_SIZE, len(features))):
                first_word, step_count = _locate_tile(block, features, index, word_index)
                table = make_dose_table(block, features[index], scales[index], 0.0)
                add_codes(block.words, first_word, step_count, table, word_index * CODES_PER_WORD, out)


def _select_covariates(block: PackedGenotypes, features: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the positions of the covariates within `features`, and their values as covariates x samples."""
    covariate_indices = np.flatnonzero(block.sources[features] < 0)
    return covariate_indices, block.covariates[~block.sources[features[covariate_indices]]]


def compute_variant_dots(block: VariantMajor, major_indices: np.ndarray, vector: np.ndarray) -> np.ndarray:
    """Return `block[major_indices] @ vector`."""
    out = np.zeros(len(major_indices))
    (covariate_indices, covariates) = _select_covariates(block, major_indices)
    threads.map_slices(
        _add_tiled_dots, (major_indices, out), block, make_aligned_vector(block, vector), cost=block.words.shape[1]
    )
    out[covariate_indices] = covariates @ vector
    return out


def sum_scaled_variants(block: VariantMajor, major_indices: np.ndarray, scales: np.ndarray) -> np.ndarray:
    """Return `block[major_indices].T @ scales`."""

    def compute_partial(features: np.ndarray, scales: np.ndarray) -> np.ndarray:
        _add_scaled_variants(features, scales, block, out := make_aligned_vector(block))
        return out[: block.minor_size]

    covariate_indices, covariates = _select_covariates(block, major_indices)
    total = products.sum_partials(
        threads.map_slices(compute_partial, (major_indices, scales), cost=block.words.shape[1])
    )
    return total + scales[covariate_indices] @ covariates if len(covariate_indices) else total


def _apply_to_columns(multiply: Callable[[np.ndarray], np.ndarray], vectors: np.ndarray) -> np.ndarray:
    return multiply(vectors) if vectors.ndim == 1 else np.column_stack([multiply(vector) for vector in vectors.T])


def multiply_transposed(block: VariantMajor, sample_values: np.ndarray) -> np.ndarray:
    """Return `X.T @ sample_values`, where X is samples x features."""
    all_features = np.arange(len(block.sources))
    return _apply_to_columns(lambda vector: compute_variant_dots(block, all_features, vector), sample_values)


def multiply_features(block: VariantMajor, vectors: np.ndarray) -> np.ndarray:
    """Return `X @ vectors`, where X is samples x features."""

    def multiply_vector(vector: np.ndarray) -> np.ndarray:
        support = np.flatnonzero(vector != 0)
        return sum_scaled_variants(block, support, vector[support])

    return _apply_to_columns(multiply_vector, vectors)


def _compute_sums_and_squares(block: VariantMajor, weights: np.ndarray) -> np.ndarray:
    """Return `X.T @ weights` and `(X * X).T @ weights`, from code counts if the nonzero weights are equal."""
    common_weight = weights.max(initial=0)
    if ((weights != 0) & (weights != common_weight)).any():
        return np.array([multiply_transposed(operand, weights) for operand in (block, square_values(block))])
    totals = common_weight * count_codes(block.words, block.sources, weights != 0) * block.doses
    moments = np.array([totals.sum(axis=1), (totals * block.doses).sum(axis=1)])
    covariate_indices, covariates = _select_covariates(block, np.arange(len(block.sources)))
    moments[:, covariate_indices] = covariates @ weights, covariates**2 @ weights
    return moments


def compute_feature_moments(block: VariantMajor, scales: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return `X.T @ scales`, `X.T @ weights` and `(X * X).T @ weights`, as 3 x features."""
    sums, squares = _compute_sums_and_squares(block, weights)
    return np.array([sums if np.array_equal(scales, weights) else multiply_transposed(block, scales), sums, squares])
