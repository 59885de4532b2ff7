"""F1 and precision at k for multi-label models, using the row weights and excluding missing labels."""

from collections.abc import Iterable

import numpy as np

from mpilin.jit.compile import exact_kernel

PRECISION_CUTOFFS = (1, 3, 5)  # the conventional values of k for multi-label models
OUTCOME_COUNT = 3  # columns of `count_outcomes`

_EMPTY_CODE = np.iinfo(np.int32).max - 1  # even, so that it never counts as a hit


def get_positive_class(classes: np.ndarray | None) -> float | None:
    """Return the class value that marks a label as present, or None if `classes` (targets x 2) are not labels.

    It is 1, or the greater of two other values that all targets share, such as PLINK's 1 and 2.
    """
    if classes is None:
        return None
    values = np.unique(classes)
    if np.isin(values, (-1, 0, 1)).all():
        return 1.0
    return float(values[1]) if len(values) == 2 else None


@exact_kernel
def _insert_sorted(margins: np.ndarray, codes: np.ndarray, top_margins: np.ndarray, top_codes: np.ndarray) -> None:
    """Insert each row's entries into its top list, by descending margin and then ascending code. Skip NaN margins."""
    last_position = top_margins.shape[1] - 1
    for row in range(len(margins)):
        for column in range(margins.shape[1]):
            margin = margins[row, column]
            code = codes[row, column]
            for position in range(last_position, -1, -1):
                other_margin = top_margins[row, position]
                if not (margin > other_margin or (margin == other_margin and code < top_codes[row, position])):
                    break
                if position < last_position:
                    top_margins[row, position + 1] = other_margin
                    top_codes[row, position + 1] = top_codes[row, position]
                top_margins[row, position] = margin
                top_codes[row, position] = code


class LabelRanking:
    """Each row's `length` labels with the highest margins. Ties go to the lower index, whatever the insertion order."""

    def __init__(self, row_count: int, length: int) -> None:
        self.margins = np.full((row_count, length), -np.inf)
        # 2 * target index, plus 1 if the row has that label
        self.codes = np.full((row_count, length), _EMPTY_CODE, np.int32)

    @property
    def targets(self) -> np.ndarray:
        """The ranked target indices, with shape (rows, length)."""
        return (self.codes // 2).astype(np.int64)

    def merge_labels(self, margins: np.ndarray, codes: np.ndarray) -> None:
        """Insert the `margins` and `codes` of other labels for the same rows."""
        margins = np.ascontiguousarray(margins, np.float64)
        _insert_sorted(margins, np.ascontiguousarray(codes, np.int32), self.margins, self.codes)

    def add_labels(
        self, targets: np.ndarray, margins: np.ndarray, y: np.ndarray | None = None, positive_class: float = 1
    ) -> None:
        """Insert `margins` (rows x `targets`). With true labels `y`, record the hits and skip missing labels."""
        codes = 2 * targets.astype(np.int32)
        if y is None:
            self.merge_labels(np.fmax(margins, -np.inf), np.tile(codes, (len(margins), 1)))
        else:
            self.merge_labels(np.where(np.isnan(y), np.nan, margins), codes + (y == positive_class))

    def sum_hits(self, weight: np.ndarray) -> np.ndarray:
        """Return the total `weight` of the rows with a hit at each position, then that of rows with a known label."""
        return np.append(weight @ (self.codes % 2), weight @ (self.codes[:, 0] != _EMPTY_CODE))


def count_outcomes(y: np.ndarray, predicted: np.ndarray, weight: np.ndarray, positive_class: float) -> np.ndarray:
    """Return targets x 3: the `weight` of true positives, of errors and of known labels, from rows x targets."""
    is_known = ~np.isnan(y)
    is_true = y == positive_class
    is_predicted = (predicted == positive_class) & is_known
    masks = is_true & is_predicted, is_true != is_predicted, is_known
    return np.column_stack([weight @ mask.astype(np.float64) for mask in masks])


def compute_f1(outcomes: np.ndarray) -> np.ndarray:
    """Return each target's F1 from its `outcomes`: 0 if it has no true positives, NaN if no label is known."""
    true_positives, errors, known_weight = outcomes.T
    f1 = np.where(known_weight > 0, 0.0, np.nan)
    return np.divide(2 * true_positives, 2 * true_positives + errors, out=f1, where=true_positives > 0)


def compute_label_metrics(outcomes: np.ndarray, hits: np.ndarray, cutoffs: Iterable[int]) -> dict[str, float]:
    """Return F1 and the precision at each of `cutoffs`, from `count_outcomes` and `sum_hits` over all rows."""
    hits, total_weight = hits[:-1], hits[-1]
    if not total_weight:
        return {}
    metrics = {
        "f1_micro": float(compute_f1(outcomes.sum(axis=0, keepdims=True))[0]),
        "f1_macro": float(np.nanmean(compute_f1(outcomes))),
    }
    return metrics | {
        f"precision_at_{k}": float(hits[:k].sum() / (k * total_weight)) for k in cutoffs if k <= len(hits)
    }
