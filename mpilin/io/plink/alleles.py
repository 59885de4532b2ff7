"""Matching of a model's variants to those of another cohort, by name, alleles and locus."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from typing import NamedTuple, TypeVar

import numpy as np

from mpilin.io.plink.loci import is_placed, normalize_variant_name

UNKNOWN_ALLELES = frozenset({"0", "."})  # PLINK's codes for an allele that no sample has
_COMPLEMENT = str.maketrans("ACGT", "TGCA")
_STRAND_AMBIGUOUS_PAIRS = ("AT", "TA", "CG", "GC")

Key = TypeVar("Key")


class Variant(NamedTuple):
    """The name, alleles and locus of one record of a .bim file."""

    name: str
    counted_allele: str  # the allele whose copies are counted
    other_allele: str
    locus: str  # empty if the model does not store it


class VariantMatch(NamedTuple):
    """The mapping from a model's variants to a cohort's, with counts of the reasons for unmatched variants."""

    cohort_indices: np.ndarray  # per model variant: its index in the cohort, or -1 if it is absent
    is_swapped: np.ndarray  # per model variant: whether the cohort counts the other allele
    other_alleles_count: int  # absent variants whose name occurs in the cohort with different alleles
    other_strand_count: int  # the subset of those whose alleles are the reverse complements
    ambiguous_count: int  # absent variants that are indistinguishable from others of the same name


def is_strand_ambiguous(counted_allele: str, other_allele: str) -> bool:
    """Return whether the alleles are A/T or C/G, so that a change of strand looks like a swap."""
    return (counted_allele + other_allele).upper() in _STRAND_AMBIGUOUS_PAIRS


def _get_alleles(variant: Variant) -> tuple[str, str]:
    return variant.counted_allele.upper(), variant.other_allele.upper()


def _is_compatible_pair(first: tuple[str, str], second: tuple[str, str]) -> bool:
    """Return whether one allele is equal and the other is equal or unknown."""
    known_pairs = [pair for pair in zip(first, second, strict=True) if UNKNOWN_ALLELES.isdisjoint(pair)]
    return first == second or (bool(known_pairs) and all(left == right for left, right in known_pairs))


def _has_same_alleles(first: Variant, second: Variant) -> bool:
    return _get_alleles(first) == _get_alleles(second)


def _has_swapped_alleles(first: Variant, second: Variant) -> bool:
    return _get_alleles(first) == _get_alleles(second)[::-1]


def _has_compatible_alleles(first: Variant, second: Variant) -> bool:
    alleles = _get_alleles(second)
    return _is_compatible_pair(_get_alleles(first), alleles) or _is_compatible_pair(_get_alleles(first), alleles[::-1])


def _is_opposite_strand(first: Variant, second: Variant) -> bool:
    return {allele[::-1].translate(_COMPLEMENT) for allele in _get_alleles(first)} == set(_get_alleles(second))


def _group_indices(keys: Iterable[tuple[int, Key]]) -> dict[Key, list[int]]:
    groups: dict[Key, list[int]] = defaultdict(list)
    for index, key in keys:
        groups[key].append(index)
    return groups


def _match_same_name_records(model: dict[int, Variant], cohort: dict[int, Variant]) -> list[tuple[int, int]]:
    """Return the (model index, cohort index) pairs among variants of one name, and remove them from the arguments.

    Exact matches come first, so that a record with an unknown allele cannot take another record's match.
    """
    pairs = []

    def match_records(
        predicate: Callable[[Variant, Variant], bool], include_monomorphic: bool, require_same_locus: bool
    ) -> None:
        indices_by_candidates = defaultdict[tuple[int, ...], list[int]](list)
        cohort_records = _group_indices(cohort.items())  # thousands of unplaced variants may share a few records
        for variant, indices in _group_indices(model.items()).items():
            if not (include_monomorphic or UNKNOWN_ALLELES.isdisjoint(_get_alleles(variant))):
                continue
            records = [record for record in cohort_records if not require_same_locus or record.locus == variant.locus]
            records = [record for record in records if predicate(variant, record)]
            indices_by_candidates[tuple(sorted(i for record in records for i in cohort_records[record]))] += indices
        group_counts = Counter(index for candidates in indices_by_candidates for index in candidates)
        for candidates, model_indices in indices_by_candidates.items():
            if not candidates or any(group_counts[index] > 1 for index in candidates):
                continue
            is_ordered = len(candidates) == len(model_indices)
            if is_ordered or (
                _is_single_variant([model[index] for index in model_indices])
                and _is_single_variant([cohort[index] for index in candidates])
            ):
                for model_index, cohort_index in zip(sorted(model_indices), candidates, strict=False):
                    pairs.append((model_index, cohort_index))
                    del model[model_index], cohort[cohort_index]

    for include_monomorphic in (False, True):  # a variant that was monomorphic in training has a zero coefficient
        for predicate in (_has_same_alleles, _has_swapped_alleles, _has_compatible_alleles):
            if not (model and cohort):
                return pairs
            match_records(predicate, include_monomorphic, require_same_locus=True)
            match_records(predicate, include_monomorphic, require_same_locus=False)  # e.g. another genome build
    return pairs


def _is_single_variant(variants: list[Variant]) -> bool:
    """Return whether the records all describe one variant, so that it does not matter which is taken."""
    return len(variants) == 1 or (len(set(variants)) == 1 and is_placed(variants[0].locus))


def match_variants(model: list[Variant], cohort: list[Variant]) -> VariantMatch:
    """Match `model` variants to `cohort` variants by name and alleles, breaking ties by locus and then by order."""
    model_groups, cohort_groups = (
        _group_indices((index, normalize_variant_name(variant.name)) for index, variant in enumerate(variants))
        for variants in (model, cohort)
    )
    cohort_indices = np.full(len(model), -1)
    is_swapped = np.zeros(len(model), bool)
    other_alleles_count = 0
    other_strand_count = 0
    ambiguous_count = 0
    for name, model_indices in model_groups.items():
        candidates = cohort_groups.get(name, [])
        if not candidates:
            continue
        first_variant = model[model_indices[0]]
        if len(model_indices) == len(candidates) == 1:  # fast path for a unique name
            if _has_same_alleles(first_variant, cohort[candidates[0]]):
                cohort_indices[model_indices[0]] = candidates[0]
                continue
            if _has_swapped_alleles(first_variant, cohort[candidates[0]]):
                cohort_indices[model_indices[0]] = candidates[0]
                is_swapped[model_indices[0]] = True
                continue
        unmatched_model = {index: model[index] for index in model_indices}
        unmatched_cohort = {index: cohort[index] for index in candidates}
        for model_index, cohort_index in _match_same_name_records(unmatched_model, unmatched_cohort):
            cohort_indices[model_index] = cohort_index
            is_swapped[model_index] = not _is_compatible_pair(
                _get_alleles(model[model_index]), _get_alleles(cohort[cohort_index])
            )
        records = set(unmatched_cohort.values())
        for variant in unmatched_model.values():
            if any(_has_compatible_alleles(variant, record) for record in records):
                ambiguous_count += 1
            elif records:
                other_alleles_count += 1
                other_strand_count += any(_is_opposite_strand(variant, record) for record in records)
    return VariantMatch(cohort_indices, is_swapped, other_alleles_count, other_strand_count, ambiguous_count)
