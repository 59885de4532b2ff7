"""Counting and selection of 2-bit genotype codes, one 64-bit word (32 codes) at a time."""

from typing import Any

import numpy as np

from mpilin.jit.compile import kernel
from mpilin.jit.two_bits import CODES_PER_STEP, CODES_PER_WORD, count_bits
from mpilin.linalg.storage.genotypes import SampleMajor, count_words, with_samples
from mpilin.parallel import threads

_SHIFT_STAGE_COUNT = 5  # shifts by 1, 2, 4, 8 and 16 codes, which combine to any distance within a word


def _build_sample_mask(sample_indices: np.ndarray, sample_count: int) -> np.ndarray:
    """Return uint64 words in which the low bit of the code of each of `sample_indices` is set."""
    bits = np.zeros(2 * CODES_PER_WORD * count_words(sample_count), bool)
    bits[2 * sample_indices] = True
    return np.packbits(bits, bitorder="little").view(np.uint64)


@kernel
def _count_codes(sources: np.ndarray, out: np.ndarray, words: np.ndarray, mask: np.ndarray, sample_count: int) -> None:
    for variant_index in range(len(sources)):
        row = words[max(sources[variant_index], 0)]
        low_count = 0
        high_count = 0
        both_count = 0
        for word_index in range(len(mask)):
            low_bits = row[word_index] & mask[word_index]
            high_bits = (row[word_index] >> np.uint64(1)) & mask[word_index]
            low_count += count_bits(low_bits)
            high_count += count_bits(high_bits)
            both_count += count_bits(low_bits & high_bits)
        out[variant_index, 0] = sample_count - low_count - high_count + both_count
        out[variant_index, 1] = low_count - both_count
        out[variant_index, 2] = high_count - both_count
        out[variant_index, 3] = both_count


def count_codes(words: np.ndarray, sources: np.ndarray, sample_mask: np.ndarray) -> np.ndarray:
    """Count the samples in `sample_mask` that have each code, as an array of `len(sources)` x 4.

    `sources` are row indices into `words`.
    """
    sample_indices = np.flatnonzero(sample_mask)
    out = np.empty((len(sources), 4))
    threads.map_slices(
        _count_codes,
        (sources, out),
        words,
        _build_sample_mask(sample_indices, len(sample_mask)),
        len(sample_indices),
        cost=words.shape[1],
    )
    return out


@kernel
def _compress_codes(
    words: np.ndarray, out: np.ndarray, selection_masks: np.ndarray, shift_masks: np.ndarray, bit_offsets: np.ndarray
) -> None:
    compressed_words = np.empty(len(selection_masks), np.uint64)
    output_words = np.zeros(len(selection_masks) + 2, np.uint64)
    for variant_index in range(len(words)):
        row = words[variant_index]
        for word_index in range(len(selection_masks)):
            word = row[word_index] & selection_masks[word_index]
            for stage in range(_SHIFT_STAGE_COUNT):
                shifted_bits = word & shift_masks[stage, word_index]
                word = (word ^ shifted_bits) | (shifted_bits >> np.uint64(2 << stage))
            compressed_words[word_index] = word
        pending_bits = np.uint64(0)
        for word_index in range(len(selection_masks)):
            output_index = bit_offsets[word_index] >> np.uint64(6)
            shift = bit_offsets[word_index] & np.uint64(63)
            output_words[output_index] = pending_bits = pending_bits | (compressed_words[word_index] << shift)
            overflow_bits = compressed_words[word_index] >> np.uint64(1) >> (np.uint64(63) - shift)
            pending_bits = overflow_bits if bit_offsets[word_index + 1] >> np.uint64(6) > output_index else pending_bits
        output_words[bit_offsets[-1] >> np.uint64(6)] = pending_bits
        for word_index in range(out.shape[1]):
            out[variant_index, word_index] = output_words[word_index]


class SampleSelector:
    """A compaction of the codes of selected samples, in order. Its shift masks serve every variant."""

    def __init__(self, sample_indices: np.ndarray, sample_count: int) -> None:
        """Precompute the masks for `sample_indices`, which must be ascending and less than `sample_count`."""
        starts = np.searchsorted(sample_indices, CODES_PER_WORD * np.arange(count_words(sample_count) + 1))
        distances = sample_indices % CODES_PER_WORD - (
            np.arange(len(sample_indices)) - starts[sample_indices // CODES_PER_WORD]
        )
        code_indices = sample_indices
        shift_masks = []
        for stage in range(_SHIFT_STAGE_COUNT):
            shift = distances & (1 << stage)
            shift_masks.append(_build_sample_mask(code_indices[shift > 0], sample_count))
            code_indices = code_indices - shift
        both_bits = np.uint64(3)
        self._masks_and_offsets = (
            _build_sample_mask(sample_indices, sample_count) * both_bits,
            np.array(shift_masks) * both_bits,
            (2 * starts).astype(np.uint64),
        )
        self._selects_all = len(sample_indices) == sample_count

    def copy_codes(self, words: np.ndarray, out: np.ndarray) -> None:
        """Pack the selected samples' codes from each row of `words` into the same row of `out`."""
        if self._selects_all:
            np.bitwise_and(words, self._masks_and_offsets[0], out=out)
        else:
            _compress_codes(words, out, *self._masks_and_offsets)


def take_samples(block: SampleMajor, sample_indices: np.ndarray) -> Any:
    """Return a copy of the samples at `sample_indices`, which must be ascending."""
    words = np.zeros((len(block.words), count_words(len(sample_indices))), np.uint64)
    if len(sample_indices):
        first_sample = sample_indices[0] // CODES_PER_STEP * CODES_PER_STEP
        source_words = np.ascontiguousarray(
            block.words[:, count_words(first_sample) : count_words(sample_indices[-1] + 1)]
        )
        SampleSelector(sample_indices - first_sample, sample_indices[-1] + 1 - first_sample).copy_codes(
            source_words, words
        )
    return with_samples(block, words, sample_indices)
