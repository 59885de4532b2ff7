"""Log messages about matching a model's variants to another cohort."""

import numpy as np

from mpilin.data.labels import format_list
from mpilin.data.shard import Features
from mpilin.io.plink.alleles import VariantMatch, is_strand_ambiguous
from mpilin.logger import log

# A strand flip is suspected if a mean dosage is closer to 2 - training mean than to the training mean by more than
# this constant plus this many standard errors.
_MIN_DOSAGE_DIFFERENCE = 0.2
_MIN_STANDARD_ERRORS = 6
_MAX_DOSAGE_VARIANCE = 0.5


def log_variant_match(match: VariantMatch) -> None:
    """Log the numbers of matched, swapped and absent variants, and warn of ambiguous or opposite-strand ones."""
    variant_count = len(match.cohort_indices)
    absent_count = np.count_nonzero(match.cohort_indices < 0)
    log.info(
        f"of the model's {variant_count:,} variants, {variant_count - absent_count:,} are present, "
        f"{np.count_nonzero(match.is_swapped):,} of them with their alleles swapped; {absent_count:,} are absent"
        + (f", {match.other_alleles_count:,} of them since their alleles differ" if match.other_alleles_count else "")
    )
    if match.ambiguous_count:
        log.warning(
            f"{match.ambiguous_count:,} variant(s) count as absent, since several records share their name and neither "
            "alleles nor position tell them apart; give each its own ID with plink2 --set-all-var-ids"
        )
    if match.other_strand_count:
        log.warning(
            f"{match.other_strand_count:,} variant(s) count as absent, since they are on the other strand; "
            "align strands with the training data, as plink --flip does"
        )


def log_call_diagnostics(
    features: Features, match: VariantMatch, missing_count: int, call_counts: np.ndarray, dosage_sums: np.ndarray
) -> None:
    """Log the missing calls, and warn of A/T and C/G variants that may be on the other strand.

    `call_counts` and `dosage_sums` are over the observed calls of each of the model's variants.
    """
    variants = features.variants
    assert variants
    if missing_count:
        log.info(
            f"{missing_count:,} missing calls take their variant's training mean; "
            "plink2 --score takes this cohort's mean, unless it is given --read-freq"
        )
    is_ambiguous = np.array(list(map(is_strand_ambiguous, variants.counted, variants.other))) & (call_counts > 0)
    call_counts = np.maximum(call_counts, 1)
    means = dosage_sums / call_counts
    training_means = variants.means[: len(means)]
    threshold = _MIN_DOSAGE_DIFFERENCE + _MIN_STANDARD_ERRORS * np.sqrt(_MAX_DOSAGE_VARIANCE / call_counts)
    has_inverted_frequency = np.abs(means - training_means) - np.abs(2 - means - training_means) > threshold
    for is_suspect, evidence in (
        (has_inverted_frequency, "have the allele frequency of the other strand"),
        (match.other_strand_count > 0, "may be on the other strand too"),
        (match.is_swapped, "have their alleles swapped, or are on the other strand"),
    ):
        if len(indices := np.flatnonzero(is_ambiguous & is_suspect)):
            names = format_list([features.get_name(index) for index in indices.tolist()], 5)
            log.warning(
                f"{len(indices):,} A/T or C/G variant(s) {evidence} ({names}). Their alleles cannot show the strand, "
                "so they are counted as the .bim names them, as in plink2 --score"
            )
            return
