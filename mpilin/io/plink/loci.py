"""Variant loci in the form CHROMOSOME:POSITION, with chromosomes spelt as plink2 prints them."""

from collections.abc import Sequence
from functools import cache

_HUMAN_CODES = {"23": "X", "24": "Y", "25": "XY", "26": "MT"}
_NAMED_CHROMOSOMES = {"X": "X", "Y": "Y", "XY": "XY", "M": "MT", "MT": "MT"}
_MAX_HUMAN_CODE = 26


@cache
def _normalize_chromosome(chromosome: str, is_human: bool) -> str:
    code = chromosome.upper().removeprefix("CHR")
    if code.isdecimal():
        code = str(int(code))
        return _HUMAN_CODES.get(code, code) if is_human else code
    return _NAMED_CHROMOSOMES.get(code, chromosome)


def build_loci(chromosomes: Sequence[str], positions: Sequence[str]) -> list[str]:
    """Return CHROMOSOME:POSITION for each variant, with normalized chromosome names.

    Codes 23 to 26 become X, Y, XY and MT, unless a higher code shows that the species has more autosomes.
    """
    codes = {_normalize_chromosome(chromosome, False) for chromosome in set(chromosomes)}
    is_human = all(int(code) <= _MAX_HUMAN_CODE for code in codes if code.isdecimal())
    pairs = zip(chromosomes, positions, strict=True)
    return [f"{_normalize_chromosome(chromosome, is_human)}:{position}" for chromosome, position in pairs]


def normalize_variant_name(name: str) -> str:
    """Return `name`, with the chromosome normalized if it has the form CHROMOSOME:POSITION."""
    chromosome, _, position = name.partition(":")
    return f"{_normalize_chromosome(chromosome, True)}:{position}" if position.isdecimal() else name


def split_locus(locus: str) -> tuple[str, str]:
    """Split CHROMOSOME:POSITION at its last colon into the chromosome and the position."""
    chromosome, _, position = locus.rpartition(":")
    return chromosome, position


def is_placed(locus: str) -> bool:
    """Return whether the chromosome and position are known. PLINK writes 0 for an unknown one."""
    return not {"", "0"} & set(split_locus(locus))
