"""Encoding and validation of class labels, numeric labels and their row weights."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from mpilin.data.column_values import MAX_EXACT_INTEGER, is_boolean_literal, normalize_integer_text, parse_value
from mpilin.data.shard import Shard
from mpilin.data.spelling import normalize_level
from mpilin.errors import InputError
from mpilin.logger import log
from mpilin.parallel import threads
from mpilin.parallel.communicator import Communicator

MAX_CLASSES = 10_000
AMBIGUOUS_LABELS = {"NA", "N/A", "#N/A", "NaN", "nan", "NULL"}
_CLASS_WARNING_THRESHOLD = 50
_SAMPLE_SIZE = 4096
_MAX_LINEAR_SEARCH_CLASSES = 8


@dataclass
class Labels:
    """The encoded labels and weights of one rank's rows.

    Attributes
    ----------
    values : ndarray of shape (row_count,)
        Indices into `classes`, or float64 numbers if `classes` is None. In held-out data, -1 is an unseen class.
    weight : ndarray of shape (row_count,)
        Row weights, multiplied by any class weights.
    classes : ndarray of shape (class_count,) or None
        The original label of each class, the same on every rank. None for regression.
    is_ordered : bool
        Whether the order of `classes` is meaningful: given by --classes, declared by the file, or numeric.
    event : ndarray of shape (row_count,) or None
        If `values` are survival times, 1.0 for an event and 0.0 for censoring.
    strata : ndarray of shape (row_count,) or None
        The stratum of each row in a Cox model.
    weight_type : {"frequency", "sampling", "precision"} or None
        The interpretation of `weight`. None if every weight is 0 or 1.
    frequency_weights : ndarray of shape (row_count,) or None
        The original frequency weights, if `weight` is their product with class weights.
    """

    values: np.ndarray
    weight: np.ndarray
    classes: np.ndarray | None
    is_ordered: bool = False
    event: np.ndarray | None = None
    strata: np.ndarray | None = None
    weight_type: str | None = None
    frequency_weights: np.ndarray | None = None

    def count_observations(self) -> np.ndarray:
        """Return the number of independent observations that each row represents.

        Returns
        -------
        ndarray of shape (row_count,)
            The frequency weights if there are any; otherwise 1 for a row of positive weight and 0 for the others.
        """
        if self.frequency_weights is not None:
            return self.frequency_weights
        return self.weight if self.weight_type in (None, "frequency") else (self.weight > 0).astype(np.float64)

    def map_row_vectors(self, transform: Callable[[np.ndarray], np.ndarray]) -> "Labels":
        """Return a copy with `transform` applied to each per-row array.

        Parameters
        ----------
        transform : callable
            Maps an array of shape (row_count,) to a new array, such as a subset of its rows.

        Returns
        -------
        Labels
        """
        row_vectors = {
            name: getattr(self, name) for name in ("values", "weight", "event", "strata", "frequency_weights")
        }
        new_vectors: dict[str, Any] = {
            name: transform(vector) for name, vector in row_vectors.items() if vector is not None
        }
        return replace(self, **new_vectors)


def _to_integers_if_exact(labels: np.ndarray) -> np.ndarray:
    if labels.dtype.kind != "f":
        return labels
    if (labels == np.round(labels)).all():
        for dtype in (np.int64, np.uint64):
            if ((labels >= np.iinfo(dtype).min) & (labels < float(np.iinfo(dtype).max))).all():
                return labels.astype(dtype)
    return labels.astype(np.float64)


def cast_to_common_dtype(comm: Communicator, labels: np.ndarray) -> np.ndarray:
    """Cast `labels` to int64, uint64 or float64, with the same dtype on all ranks. Collective.

    Labels are read as long doubles where float64 would lose the digits of large integers.
    """
    fractions = labels[labels != np.round(labels)][:1]
    representative_labels = np.append(fractions, [labels.min(initial=0), labels.max(initial=0)])
    return labels.astype(_to_integers_if_exact(np.concatenate(comm.allgather(representative_labels))).dtype)


def sort_levels_naturally(texts: Iterable[str]) -> list[str]:
    """Sort `texts` by value if all are numbers, and otherwise lexicographically."""
    values = {text: parse_value(text) for text in sorted(texts)}
    return (
        list(values)
        if any(isinstance(value, str) for value in values.values())
        else sorted(values, key=values.__getitem__)
    )


def format_list(items: np.ndarray | Sequence[str], max_count: int = 8) -> str:
    """Join the first `max_count` of `items` with commas, followed by "..." if there are more."""
    return ", ".join([*map(str, items[:max_count]), "..."] if len(items) > max_count else map(str, items))


def encode_labels(y: np.ndarray, classes: np.ndarray) -> np.ndarray:
    """Return the index in `classes` of each label in `y`, or -1. Text is parsed if the other array is numeric."""
    if (y.dtype.kind == "U") != (classes.dtype.kind == "U"):
        return _encode_by_key(_parse_label, y, classes)
    if len(classes) <= _MAX_LINEAR_SEARCH_CLASSES:  # faster than binary search, whose branches are unpredictable
        masked_codes = [(y == label) * np.int8(code + 1) for code, label in enumerate(classes)]
        return np.subtract(np.sum(masked_codes, 0, np.int8), 1, dtype=np.int64)
    order = np.argsort(classes)
    codes = order[np.searchsorted(classes[order], y).clip(max=len(classes) - 1)]
    return np.where(classes[codes] == y, codes, -1)


def _encode_by_key(key: Callable[[Any], Any], y: np.ndarray, classes: np.ndarray) -> np.ndarray:
    """Return the index of the class with the same `key` as each label, or -1 unless exactly one class has it."""
    labels, inverse_indices = np.unique(y, return_inverse=True)
    code_by_key: dict[Any, int] = {}
    for code, label in enumerate(map(key, classes.tolist())):
        code_by_key[label] = -1 if label in code_by_key else code
    return np.array([code_by_key.get(key(label), -1) for label in labels.tolist()], np.int64)[inverse_indices]


def _parse_label(label: str | float) -> str | float:
    return parse_value(label.strip()) if isinstance(label, str) else label


def encode_labels_leniently(y: np.ndarray, classes: np.ndarray) -> np.ndarray:
    """Return `encode_labels`, also accepting True or 1.0 for 1, and a trailing full stop as in C4.5 files."""
    is_text = y.dtype.kind == classes.dtype.kind == "U"

    def normalize_label(label: str | float) -> str | float:
        text = normalize_integer_text(normalize_level(str(label)).removesuffix("."))
        if not is_text:
            return parse_value(text)
        return normalize_integer_text(str(parse_value(text))) if is_boolean_literal(text) else text.removeprefix("+")

    codes = encode_labels(y, classes)
    if (is_unseen := codes < 0).any():
        codes[is_unseen] = _encode_by_key(normalize_label, y[is_unseen], classes)
    return codes


def find_unique_labels(y: np.ndarray) -> np.ndarray:
    """Return the sorted distinct values of `y`.

    A sample usually contains every class, and checking that is faster than sorting all of `y`.
    """
    sampled_labels = np.unique(y[:: len(y) // _SAMPLE_SIZE + 1])
    return np.union1d(sampled_labels, y[~np.isin(y, sampled_labels)])


def _sort_by_declared_order(classes: np.ndarray, declared_order: Sequence[str]) -> np.ndarray | None:
    codes = _match_spellings(np.array(declared_order, str), classes)
    codes = codes[codes >= 0]
    return classes[codes] if sorted(codes) == list(range(len(classes))) else None


def _merge_spellings(labels: np.ndarray) -> np.ndarray:
    """Return one of the sorted `labels` for each normal form: that form itself if it occurs, and else the first."""
    by_normal_form: dict[str, str] = {}
    for label in labels.tolist():
        if (normal_form := normalize_level(label)) == label or normal_form not in by_normal_form:
            by_normal_form[normal_form] = label
    return np.sort(np.array(list(by_normal_form.values()), str))


def _match_spellings(y: np.ndarray, classes: np.ndarray) -> np.ndarray:
    """Return `encode_labels`, with text that matches no class exactly matched by its normal form."""
    codes = encode_labels(y, classes)
    if y.dtype.kind == classes.dtype.kind == "U" and (is_unmatched := codes < 0).any():
        codes[is_unmatched] = _encode_by_key(normalize_level, y[is_unmatched], classes)
    return codes


def _find_classes(
    comm: Communicator, y: np.ndarray, user_order: Sequence[str] | None, declared_order: Sequence[str]
) -> tuple[np.ndarray, bool]:
    """Return the classes of all ranks in their final order, and whether that order is meaningful. Collective."""
    classes = _to_integers_if_exact(np.unique(np.concatenate(comm.allgather(find_unique_labels(y)[: MAX_CLASSES + 1]))))
    if classes.dtype.kind == "U" and len(classes) <= MAX_CLASSES:
        classes = _merge_spellings(classes)
    if classes.dtype.kind == "f" and np.abs(classes).max() >= MAX_EXACT_INTEGER:
        raise InputError("labels of magnitude 2^53 or more are not exact as floats; pass their column to --categorical")
    if len(classes) < 2:
        raise InputError(f"every row has the same class ({format_list(classes)}); a classifier needs at least two")
    if len(classes) > 2 and classes.dtype.kind == "f" and not (user_order or declared_order):
        raise InputError(
            f"the labels are not classes but measurements ({format_list(classes, 3)}); "
            "use --model least-squares or regression-tree, or if they are classes, list them in --classes"
        )
    if len(classes) > MAX_CLASSES:
        raise InputError(f"the labels have more than {MAX_CLASSES:,} classes, which is the limit")
    if user_order is not None:
        codes = encode_labels_leniently(np.array(user_order), classes)
        if sorted(codes) != list(range(len(classes))):
            raise InputError(f"--classes must name each class in the data once: {format_list(classes, 30)}")
        return classes[codes], True
    if (ordered_classes := _sort_by_declared_order(classes, declared_order)) is not None:
        return ordered_classes, True
    for ambiguous_label in set(classes.tolist()) & AMBIGUOUS_LABELS:
        raise InputError(
            f"the label {ambiguous_label!r} may be a missing value. "
            f"In a table, --na {ambiguous_label} --missing drop drops "
            "such rows; to keep it as a class, list all classes in --classes"
        )
    if classes.dtype.kind == "U":
        classes = np.array(sort_levels_naturally(classes.tolist()))
    return classes, not declared_order and _has_numeric_classes(classes)


def _has_numeric_classes(classes: np.ndarray) -> bool:
    values = set(map(_parse_label, classes.tolist()))
    return len(values) == len(classes) and not any(isinstance(value, str) for value in values)


def _sum_class_weights(comm: Communicator, labels: Labels, class_count: int) -> np.ndarray:
    """Return each class's total weight, summed in fixed point to be independent of the partitioning. Collective."""
    max_weights = np.zeros(class_count)
    sums = np.zeros(class_count, np.int64)
    np.maximum.at(max_weights, labels.values, labels.weight)
    shifts = (
        62
        - int(comm.allreduce_sum(len(labels.values))).bit_length()
        - np.frexp(comm.allreduce_max_inplace(max_weights))[1]
    )
    np.add.at(sums, labels.values, np.rint(np.ldexp(labels.weight, shifts[labels.values])).astype(np.int64))
    return np.ldexp(comm.allreduce_sum_inplace(sums).astype(np.float64), -shifts)


def _compute_class_factors(
    comm: Communicator, labels: Labels, classes: np.ndarray, class_weight: Sequence[str]
) -> np.ndarray:
    if tuple(class_weight) == ("balanced",):
        totals = _sum_class_weights(comm, labels, len(classes))
        return totals.mean() / np.where(totals > 0, totals, 1)
    factors = np.full(len(classes), np.nan)
    for pair in class_weight:
        name, _, factor = pair.rpartition("=")
        code = encode_labels_leniently(np.array([name.strip()]), classes)[0]
        number = _parse_label(factor)
        if code < 0 or isinstance(number, str) or not 0 < number < np.inf:
            raise InputError(
                f"--class-weight takes balanced, or CLASS=X with X > 0 and CLASS among {format_list(classes)}; "
                f"not {pair!r}"
            )
        if not np.isnan(factors[code]) and factors[code] != number:
            raise InputError(f"--class-weight gives the class {classes[code]} both {factors[code]:g} and {number:g}")
        factors[code] = number
    return np.nan_to_num(factors, nan=1)


def apply_class_weights(comm: Communicator, labels: Labels, class_weight: Sequence[str] | None) -> Labels:
    """Return `labels` with each weight multiplied by its class's factor; an unseen class's is 1. Collective."""
    if not class_weight or labels.classes is None:
        return labels
    is_known = labels.values >= 0
    known_labels = labels if is_known.all() else labels.map_row_vectors(lambda vector: vector[is_known])
    factors = np.append(_compute_class_factors(comm, known_labels, labels.classes, class_weight), 1)
    return replace(labels, weight=labels.weight * factors[labels.values])


def get_declared_order(shard: Shard) -> Sequence[str]:
    """Return the class order that the data file declares, or an empty sequence."""
    schema = shard.features.schema or {}
    return shard.label_order or schema.get("orders", {}).get(schema.get("roles", {}).get("y"), ())


def _validate_weights(comm: Communicator, shard: Shard) -> np.ndarray:
    if shard.weight is not None and comm.allreduce_sum(shard.weight.sum()) == 0:
        raise InputError("every row's weight is zero")
    return shard.get_weights()


def build_class_labels(
    comm: Communicator, shard: Shard, order: Sequence[str] | None = None, class_weight: Sequence[str] | None = None
) -> Labels:
    """Find the classes of `shard.y`, encode the labels and apply `class_weight`. Collective.

    `order` is --classes. A row of weight 0 counts as absent, so its label need not be a class.
    """
    assert shard.y is not None
    weight = _validate_weights(comm, shard)
    weighted_labels = shard.y if shard.weight is None else shard.y[weight > 0]
    classes, is_ordered = _find_classes(comm, weighted_labels, order, get_declared_order(shard))
    codes = threads.map_rows(lambda y: np.maximum(_match_spellings(y, classes), 0), shard.y, cost=2)
    labels = Labels(codes, weight, classes, is_ordered)
    log.info(f"{len(classes):,} classes: {format_list(classes)}")
    if len(classes) > min(_CLASS_WARNING_THRESHOLD, max(shard.row_count / 3, 10)) and _has_numeric_classes(classes):
        log.warning(
            f"if these {len(classes):,} classes are measurements, give --model least-squares or regression-tree"
        )
    return apply_class_weights(comm, labels, class_weight)


def parse_numeric_labels(texts: np.ndarray) -> np.ndarray:
    """Parse `texts` as float64, with NaN for each that is not a finite number."""
    try:
        numbers = texts.astype(np.float64)
    except ValueError:
        numbers = np.array(
            [np.nan if isinstance(value, str) else value for value in map(_parse_label, texts.tolist())], float
        )
    return np.where(np.isfinite(numbers), numbers, np.nan)


def build_numeric_labels(
    comm: Communicator, shard: Shard, min_label: float = -np.inf, is_min_exclusive: bool = False
) -> Labels:
    """Return `shard.y` as float64 labels, or raise `InputError` for one below `min_label`. Collective.

    With `is_min_exclusive`, `min_label` itself is also rejected. A row of weight 0 gets a placeholder that is in range.
    """
    assert shard.y is not None
    numbers = parse_numeric_labels(shard.y) if shard.y.dtype.kind == "U" else np.ascontiguousarray(shard.y, np.float64)
    if shard.weight is not None:
        numbers = np.where(shard.weight > 0, numbers, max(min_label + 1, 0))
    with comm.synchronize_errors():
        if not (is_in_range := numbers > min_label if is_min_exclusive else numbers >= min_label).all():
            row_index = int(np.argmin(is_in_range))
            index_base = 1 if shard.features.schema else 0  # tables count rows from 1, and arrays from 0
            row_description = f"row {shard.first_row + row_index + index_base} (counting from {index_base})"
            if np.isnan(numbers[row_index]):
                raise InputError(f"a regression needs numbers, but {row_description} has {str(shard.y[row_index])!r}")
            requirement = f"above {min_label:g}" if is_min_exclusive else f"of at least {min_label:g}"
            raise InputError(
                f"{row_description} has the label {numbers[row_index]:g}, but this model needs labels {requirement}"
            )
    return Labels(numbers, _validate_weights(comm, shard), None, event=shard.event, strata=shard.strata)


def build_held_out_labels(comm: Communicator, shard: Shard, classes: np.ndarray | None) -> Labels:
    """Encode `shard.y` for scoring a model with these `classes`, with code -1 for an unseen class. Collective."""
    assert shard.y is not None
    if classes is None:
        return build_numeric_labels(comm, shard)
    return Labels(encode_labels_leniently(shard.y, classes), _validate_weights(comm, shard), classes)
