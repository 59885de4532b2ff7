"""Polygenic score files for `plink2 --score`: per line, a variant ID, its counted allele and one weight per output."""

from collections import Counter

import numpy as np

from mpilin.data.labels import format_list
from mpilin.data.shard import Variants
from mpilin.errors import InputError
from mpilin.io.plink.alleles import UNKNOWN_ALLELES, is_strand_ambiguous
from mpilin.io.plink.loci import split_locus
from mpilin.logger import log
from mpilin.model.linear import LinearModel
from mpilin.model.model import Model
from mpilin.model.targets import MultiTargetModel

_HAPLOID_CHROMOSOMES = ("Y", "MT")  # plink2 counts a homozygous .bed call on these as one copy
_FIRST_WEIGHT_COLUMN = 3


def _list_weight_headers(model: LinearModel | MultiTargetModel) -> list[str]:
    if isinstance(model, MultiTargetModel):
        names = [model.get_target_name(target) for target in range(model.target_count)]
    else:
        names = ["WEIGHT"] if len(model.coef) == 1 or model.classes is None else model.classes.tolist()
    return ["_".join(str(name).split()) for name in names]


def _list_variant_ids(names: list[str], variants: Variants) -> list[str]:
    """Return each variant's ID, or for one that has none, the ID that plink2 --set-missing-var-ids @:# gives it."""
    if variants.loci is None or variants.has_id is None:
        return names[: len(variants.counted)]
    return [
        name if has_id else locus for name, locus, has_id in zip(names, variants.loci, variants.has_id, strict=False)
    ]


def _check_scorable(variant_ids: list[str], variants: Variants, indices: list[int]) -> None:
    """Raise `InputError` if plink2 cannot find one of the variants `indices`, or its counted allele."""
    id_counts = Counter(variant_ids)
    if duplicate_ids := list(
        dict.fromkeys(variant_ids[index] for index in indices if id_counts[variant_ids[index]] > 1)
    ):
        raise InputError(
            f"plink2 finds variants by name, and several are named {format_list(duplicate_ids, 5)}; "
            "train on a fileset made with plink2 --set-all-var-ids '@:#:$r:$a' --rm-dup force-first"
        )
    if unknown_allele_indices := [
        index for index in indices if {variants.counted[index], variants.other[index]} <= UNKNOWN_ALLELES
    ]:
        raise InputError(
            f"plink2 finds the counted allele by its code, and the .bim has 0 for both alleles of "
            f"{format_list([variant_ids[index] for index in unknown_allele_indices], 5)}; "
            "train on a fileset that names the alleles"
        )
    if variants.loci and (excluded_indices := [index for index in indices if ":-" in variants.loci[index]]):
        raise InputError(
            f"plink2 skips variants that have a negative position, as "
            f"{format_list([variant_ids[i] for i in excluded_indices], 5)} "
            "do; train on a fileset made with plink2 --make-bed, which removes them"
        )


def _scale_haploid_weights(weights: np.ndarray, variants: Variants, indices: list[int]) -> np.ndarray:
    """Return `weights`, of shape (outputs, len(indices)), doubled for variants that plink2 counts as haploid."""
    if variants.loci is None:
        log.warning(
            "this model stores no chromosomes. plink2 counts variants on Y and MT at half the model's dosage, and "
            "finds none that lacks an ID; if the model has such variants, train it again and export that"
        )
        return weights
    chromosomes = np.array([split_locus(variants.loci[index])[0] for index in indices])
    is_haploid = np.isin(chromosomes, _HAPLOID_CHROMOSOMES)
    if is_haploid.any():
        log.info(
            f"the weights of {is_haploid.sum():,} variant(s) on Y or MT (24 or 26) are doubled, "
            "since plink2 counts them as haploid"
        )
    if (is_on_y := chromosomes == "Y").any():
        offsets = weights[:, is_on_y] @ variants.means[indices][is_on_y]
        log.warning(
            f"plink2 scores {is_on_y.sum():,} variant(s) on Y as 0 unless the .fam says male, but predict imputes "
            f"the training mean for a missing call; add {format_list([f'{offset:.6g}' for offset in offsets])} to the "
            "scores of the other samples"
        )
    return np.where(is_haploid, 2 * weights, weights)


def _log_usage(variant_ids: list[str], variants: Variants, indices: list[int], output_count: int) -> None:
    """Log the plink2 options under which the scores equal the model's, and the cases in which they cannot."""
    arguments = "--score FILE header cols=+scoresums"
    if output_count > 1:
        column_option = f"--score-col-nums {_FIRST_WEIGHT_COLUMN}-{_FIRST_WEIGHT_COLUMN + output_count - 1}"
        arguments = f"--score FILE header-read cols=+scoresums {column_option}"
        log.warning(
            f"the file has {output_count:,} columns of weights, and plink2 scores only one without {column_option}"
        )
    if variants.has_id is not None and (missing_id_count := np.count_nonzero(~variants.has_id[indices])):
        arguments += " --set-missing-var-ids @:#"
        log.warning(
            f"{missing_id_count:,} variant(s) have no ID and are written as CHROMOSOME:POSITION; "
            "plink2 skips them without --set-missing-var-ids @:#"
        )
    if ambiguous_ids := [
        variant_ids[i] for i in indices if is_strand_ambiguous(variants.counted[i], variants.other[i])
    ]:
        log.warning(
            f"{len(ambiguous_ids):,} variant(s) are A/T or C/G ({format_list(ambiguous_ids, 5)}); "
            "in a cohort on the other strand "
            "plink2 counts their other allele and reports nothing, so align strands with the training data first"
        )
    log.info(
        f"run plink2 {arguments}. It imputes a missing call from the scored cohort, but predict from the training "
        "data; for the same scores, add --read-freq with the output of plink2 --freq on the training samples"
    )


def to_score_file(model: Model) -> bytes:
    """Return the contents of the score file of `model`, omitting variants whose weights are all zero."""
    variants = model.features.variants
    names = model.features.names
    if not (variants and names and isinstance(model, LinearModel | MultiTargetModel)):
        raise InputError("a score file needs variant IDs and alleles, which only a model trained on a .bed stores")
    coef = model.load_coef(slice(0, model.target_count)) if isinstance(model, MultiTargetModel) else model.coef
    variant_ids = _list_variant_ids(names, variants)
    indices = np.flatnonzero(coef[:, : len(variant_ids)].any(axis=0)).tolist()
    if not indices:
        raise InputError("all variant weights in this model are 0, so there is no score; use a later --step")
    _check_scorable(variant_ids, variants, indices)
    omitted_terms = format_list(
        [f"the intercept ({format_list([f'{value:.6g}' for value in model.intercept])})", *variants.covariates]
    )
    log.info(
        f"{len(indices):,} of {len(variant_ids):,} variants have non-zero weights. "
        f"A score is their contribution to the margin, without {omitted_terms}"
    )
    weights = _scale_haploid_weights(coef[:, indices], variants, indices)
    _log_usage(variant_ids, variants, indices, len(weights))
    lines = [["ID", "A1", *_list_weight_headers(model)]]
    for index, variant_weights in zip(indices, weights.T.tolist(), strict=True):
        allele = "." if variants.counted[index] in UNKNOWN_ALLELES else variants.counted[index]  # plink2 reads 0 as .
        lines.append([variant_ids[index], allele, *map(repr, variant_weights)])
    return "".join("\t".join(line) + "\n" for line in lines).encode()
