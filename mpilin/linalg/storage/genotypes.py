"""Blocks of 2-bit packed genotypes, in variant-major or sample-major order.

The two views share their arrays, so neither transposing nor changing a variant's values copies the genotypes. A generic
kernel can read them like a sparse block that stores every entry, but slowly: `genotype_products` has the fast kernels.
"""

from collections import namedtuple
from types import ModuleType
from typing import Any

import numpy as np

from mpilin.jit.compile import inline, inline_methods
from mpilin.jit.two_bits import CODES_PER_STEP, CODES_PER_WORD
from mpilin.linalg.storage.blocks import Block, make_dense

MISSING_CODE = 1
_CACHE_LINE_BYTES = 64

# words: uint64, one row of codes per stored variant, lowest bits first, zero-padded to a multiple of CODES_PER_STEP
# sources: each feature's row in `words` or, if negative, the bitwise complement of its row in `covariates`
# doses: features x 4, the value of each code; 0 for a covariate
# covariates: float64, covariates x samples
_FIELDS = "words sources doses covariates starts minor_size"


@inline
def _decode_value(block: Any, feature: Any, sample_index: Any) -> float:
    source = block.sources[feature]
    if source < 0:
        return block.covariates[~source, sample_index]
    word = block.words[source, sample_index // CODES_PER_WORD]
    return block.doses[feature, (word >> np.uint64(2 * (sample_index % CODES_PER_WORD))) & np.uint64(3)]


def _import_products() -> ModuleType:
    from mpilin.linalg.storage import genotype_products  # it imports this module, and other data does not need it

    return genotype_products


class PackedGenotypes(Block):
    """The methods that `VariantMajor` and `SampleMajor` share."""

    is_packed = True
    words: np.ndarray
    sources: np.ndarray
    doses: np.ndarray
    covariates: np.ndarray

    def get_span(self, major_index: int) -> tuple[Any, Any]:
        """Return `(0, minor_size)`, since every entry is stored."""
        return np.uint64(0), np.uint64(self.minor_size)

    def seek_index(self, major_index: int, index: int) -> Any:
        """Return `index`, since entry indices equal minor indices."""
        return np.uint64(index)

    def get_slot(self, index: int, output_index: int, output_count: int) -> Any:
        """Return an offset that keeps the outputs of one `index` adjacent, as in sparse storage."""
        return np.uint64(index * output_count + output_index)

    def prefetch_major(self, major_index: int) -> None:
        """Ignore the hint to prefetch slice `major_index`."""

    def prefetch_sequential(self, major_index: int) -> None:
        """Ignore the hint to prefetch the slices after `major_index`."""

    def prefetch_span(self, major_index: int) -> None:
        """Ignore the hint to prefetch the offset of slice `major_index`."""

    def prefetch_target(self, entry_index: int, array: np.ndarray, output_count: int) -> None:
        """Ignore the hint to prefetch an element of `array`."""

    def is_scattered(self) -> bool:
        """Return True, so that generic kernels take the same path as for sparse storage."""
        return True

    def transpose_block(self) -> Block:
        """Return the view with the other major axis, sharing the arrays."""
        view_class = SampleMajor if isinstance(self, VariantMajor) else VariantMajor
        return _make_view(view_class, self.words, self.sources, self.doses, self.covariates)

    def to_dense_array(
        self, major_indices: np.ndarray, indices: np.ndarray | None = None, dtype: type = np.float64
    ) -> np.ndarray:
        """Decode the major slices at `major_indices` and the minor `indices` (default: all)."""
        indices = np.arange(self.minor_size) if indices is None else indices
        if isinstance(self, SampleMajor):
            return np.ascontiguousarray(decode_genotypes(self, indices, major_indices).T, dtype)
        return np.ascontiguousarray(decode_genotypes(self, major_indices, indices), dtype)

    def shift_columns(self, shifts: np.ndarray, inplace: bool) -> Block:
        """Return a block with `shifts[j]` subtracted from each feature j, without copying the packed genotypes."""
        is_covariate = self.sources < 0
        covariates = self.covariates.copy()
        covariates[~self.sources[is_covariate]] -= shifts[is_covariate, None]
        return self._replace(doses=self.doses - np.where(is_covariate, 0, shifts)[:, None], covariates=covariates)

    def zero_columns(self, column_mask: np.ndarray, inplace: bool) -> Block:
        """Return a block with zeros in the features where `column_mask` is true."""
        return self._replace(
            sources=np.where(column_mask, 0, self.sources), doses=np.where(column_mask[:, None], 0.0, self.doses)
        )


@inline_methods
class VariantMajor(namedtuple("VariantMajor", _FIELDS), PackedGenotypes):  # type: ignore[misc]
    """A genotype block whose major slices are features: variants and covariates."""

    def get_entry(self, major_index: int, entry_index: int) -> tuple[Any, Any]:
        """Return the sample index `entry_index`, and that sample's value of feature `major_index`."""
        return entry_index, _decode_value(self, major_index, np.int64(entry_index))

    def matvec(self, vectors: np.ndarray, use_float32: bool = False) -> np.ndarray:
        """Return the product of each feature with `vectors`."""
        return _import_products().multiply_transposed(self, vectors)

    def transpose_matvec(self, scales: np.ndarray, use_float32: bool = False) -> np.ndarray:
        """Return the sum of the features, multiplied by `scales`."""
        return _import_products().multiply_features(self, scales)

    def compute_major_dots(self, major_indices: np.ndarray, vector: np.ndarray) -> np.ndarray:
        """Return the product of each feature in `major_indices` with `vector`."""
        return _import_products().compute_variant_dots(self, major_indices, vector)

    def sum_scaled_majors(self, major_indices: np.ndarray, scales: np.ndarray) -> np.ndarray:
        """Return the sum of the features in `major_indices`, multiplied by `scales`."""
        return _import_products().sum_scaled_variants(self, major_indices, scales)

    def compute_major_moments(self, scales: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """Return the three moments of each feature."""
        return _import_products().compute_feature_moments(self, scales, weights)

    def take_major(self, major_indices: np.ndarray) -> Block:
        """Return a packed block of the features at `major_indices`."""
        return select_features(self, major_indices)

    def take_minor(self, minor_indices: np.ndarray) -> Block:
        """Return a dense block of the samples at `minor_indices`."""
        return make_dense(decode_genotypes(self, slice(None), minor_indices))


@inline_methods
class SampleMajor(namedtuple("SampleMajor", _FIELDS), PackedGenotypes):  # type: ignore[misc]
    """A genotype block whose major slices are samples."""

    def get_entry(self, major_index: int, entry_index: int) -> tuple[Any, Any]:
        """Return the feature index `entry_index`, and that feature's value for sample `major_index`."""
        return entry_index, _decode_value(self, np.int64(entry_index), major_index)

    def matvec(self, vectors: np.ndarray, use_float32: bool = False) -> np.ndarray:
        """Return the sum of the features, multiplied by `vectors`."""
        return _import_products().multiply_features(self.transpose_block(), vectors)

    def transpose_matvec(self, scales: np.ndarray, use_float32: bool = False) -> np.ndarray:
        """Return the product of each feature with `scales`."""
        return _import_products().multiply_transposed(self.transpose_block(), scales)

    def compute_minor_moments(self, scales: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """Return the three moments of each feature."""
        return _import_products().compute_feature_moments(self.transpose_block(), scales, weights)

    def take_major(self, major_indices: np.ndarray) -> Block:
        """Return a block of the samples at `major_indices`: packed if they are ascending, otherwise dense."""
        from mpilin.linalg.storage.genotype_codes import take_samples  # it imports this module

        if (np.diff(major_indices) > 0).all():
            return take_samples(self, major_indices)
        return make_dense(self.to_dense_array(major_indices))

    def take_minor(self, minor_indices: np.ndarray) -> Block:
        """Return a packed block of the features at `minor_indices`."""
        return select_features(self, minor_indices)

    def append_ones(self, inplace: bool) -> Block:
        """Return a block with one more feature, whose value is 1 for every sample."""
        doses = np.vstack([self.doses, np.ones(4)])
        return _make_view(SampleMajor, self.words, np.append(self.sources, 0), doses, self.covariates)


def _make_view(
    view_class: Any, words: np.ndarray, sources: np.ndarray, doses: np.ndarray, covariates: np.ndarray
) -> Any:
    feature_count = len(sources)
    sample_count = covariates.shape[1]
    major_size, minor_size = (
        (feature_count, sample_count) if view_class is VariantMajor else (sample_count, feature_count)
    )
    return view_class(words, sources, doses, covariates, np.arange(major_size + 1) * minor_size, minor_size)


def count_words(sample_count: int) -> int:
    """Return the number of uint64 words per variant, with `sample_count` padded to a multiple of `CODES_PER_STEP`."""
    return -(-sample_count // CODES_PER_STEP) * (CODES_PER_STEP // CODES_PER_WORD)


def make_sample_major(words: np.ndarray, sources: np.ndarray, doses: np.ndarray, covariates: np.ndarray) -> Any:
    """Build a `SampleMajor` block of the variants followed by `covariates`, which may have shape 0 x samples."""
    covariate_count = len(covariates)
    sources = np.append(sources, ~np.arange(covariate_count))
    doses = np.vstack([doses, np.zeros((covariate_count, 4))])
    words = words if len(words) else np.zeros((1, words.shape[1]), np.uint64)  # constant features refer to row 0
    return _make_view(SampleMajor, words, sources, doses, np.ascontiguousarray(covariates))


def select_features(block: PackedGenotypes, features: np.ndarray | slice) -> Any:
    """Return a block of `features` only, without copying the packed genotypes."""
    return _make_view(type(block), block.words, block.sources[features], block.doses[features], block.covariates)


def with_samples(block: PackedGenotypes, words: np.ndarray, sample_indices: np.ndarray) -> Any:
    """Return a block of the samples at `sample_indices`, given their packed genotypes in `words`."""
    return _make_view(type(block), words, block.sources, block.doses, block.covariates.take(sample_indices, axis=1))


def decode_genotypes(block: PackedGenotypes, features: np.ndarray | slice, sample_indices: np.ndarray) -> np.ndarray:
    """Return the values of `features` for `sample_indices`, as a dense array of features x samples."""
    sources = block.sources[features]
    packed_bytes = block.words.view(np.uint8)[np.ix_(sources.clip(0), sample_indices // 4)]
    codes = (packed_bytes >> (2 * (sample_indices % 4)).astype(np.uint8)) & 3
    values = np.take_along_axis(block.doses[features], codes, axis=1)
    values[sources < 0] = block.covariates[np.ix_(~sources[sources < 0], sample_indices)]
    return values


def square_values(block: PackedGenotypes) -> Any:
    """Return a block with every value squared, without copying the packed genotypes."""
    return _make_view(type(block), block.words, block.sources, block.doses**2, block.covariates**2)


def make_aligned_vector(
    block: PackedGenotypes, sample_values: np.ndarray | None = None, dtype: type = np.float64
) -> np.ndarray:
    """Return a copy of `sample_values` (default: zeros), padded and cache-line aligned for the SIMD kernels."""
    length = block.words.shape[1] * CODES_PER_WORD
    item_bytes = np.dtype(dtype).itemsize
    buffer: np.ndarray = np.zeros(length + _CACHE_LINE_BYTES // item_bytes, dtype)
    out = buffer[-buffer.ctypes.data % _CACHE_LINE_BYTES // item_bytes :][:length]
    if sample_values is not None:
        out[: len(sample_values)] = sample_values
    return out
