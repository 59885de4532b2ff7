"""Plain-text tables of model statistics."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

import numpy as np

from mpilin.errors import escape_control_characters

INFERENCE_COLUMNS = ("estimate", "error", "statistic", "p_value", "low", "high")
NO_ESTIMATE = "not identified"
MAX_UNCOLLAPSED_LEVELS = 10  # a category with more indicators is collapsed to one row if not all terms fit


def format_name(name: object, max_length: int = 60) -> str:
    """Return `name` for display on one line: truncated to `max_length`, with control characters escaped."""
    text = str(name)
    text = text if len(text) <= max_length else text[: max_length - 13] + "..." + text[-10:]
    return escape_control_characters(text).replace("\n", "\\n")


def format_number(value: float, format_spec: str) -> str:
    """Return `value` formatted with `format_spec`, or "" if it is NaN or infinite."""
    return format(value, format_spec) if np.isfinite(value) else ""


def format_count(count: int, singular: str, plural: str = "") -> str:
    """Return `count` followed by the `singular` or `plural` noun, such as "1 row" or "2,000 rows"."""
    return f"1 {singular}" if count == 1 else f"{count:,} {plural or singular + 's'}"


class TextTable(NamedTuple):
    """A table of formatted cells, which `str` renders as aligned columns."""

    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    name_column_count: int = 1  # leading columns of left-aligned names; the rest are right-aligned numbers
    note: str = ""
    bar_lengths: Sequence[float] = ()  # one per row, drawn as a bar in the HTML report

    def __str__(self) -> str:
        rows = [self.header, *self.rows]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]

        def format_row(cells: Sequence[str]) -> str:
            justifiers = (
                str.ljust if column_index < self.name_column_count else str.rjust for column_index in range(len(cells))
            )
            return "  ".join(
                justify(cell, width) for justify, cell, width in zip(justifiers, cells, widths, strict=True)
            ).rstrip()

        return "\n".join(filter(None, [*map(format_row, rows), self.note]))


def _find_long_runs(names: list[str]) -> Iterator[tuple[str, list[int]]]:
    """Yield (column, indices) for each run of more than `MAX_UNCOLLAPSED_LEVELS` consecutive COLUMN=LEVEL names."""
    for (column, separator), run in groupby(range(len(names)), lambda term_index: names[term_index].partition("=")[:2]):
        if separator and len(term_indices := list(run)) > MAX_UNCOLLAPSED_LEVELS:
            yield column, term_indices


def _format_inference_row(inference: dict[str, np.ndarray], name: str, term_index: int) -> list[str]:
    column_formats = zip(INFERENCE_COLUMNS, (".6g", ".4g", ".2f", ".2g", ".4g", ".4g"), strict=True)
    estimate, *other_cells = (
        format_number(inference[key][term_index], format_spec) for key, format_spec in column_formats
    )
    return [format_name(name), estimate or NO_ESTIMATE, *other_cells]


def build_inference_table(inference: dict[str, np.ndarray], max_terms: int) -> TextTable:
    """Return the table of each term's estimate, standard error, test and 95% confidence interval, in order.

    With more than `max_terms` terms, each category with many levels is collapsed to one row, and then the terms with
    the smallest absolute test statistic are omitted.
    """
    names = [term.decode() for term in inference["term"]]
    degrees_of_freedom = float(inference["degrees_of_freedom"])
    runs = list(_find_long_runs(names)) if len(names) > max_terms else []
    uncollapsed_indices = np.setdiff1d(
        np.arange(len(names)), [term_index for _, term_indices in runs for term_index in term_indices]
    )
    displayed_indices = uncollapsed_indices[
        np.argsort(-np.abs(inference["statistic"][uncollapsed_indices]), kind="stable")[:max_terms]
    ]
    rows = {
        term_index: _format_inference_row(inference, names[term_index], term_index)
        for term_index in displayed_indices.tolist()
    }
    for column, term_indices in runs[:max_terms]:
        estimates = inference["estimate"][term_indices]
        range_text = f"{np.fmin.reduce(estimates):.3g} to {np.fmax.reduce(estimates):.3g}"
        cell = NO_ESTIMATE if np.isnan(estimates).all() else range_text
        rows[term_indices[0]] = [
            f"{format_name(column)}: {len(term_indices):,} levels",
            cell,
            *[""] * (len(INFERENCE_COLUMNS) - 1),
        ]
    statistic = "t" if np.isfinite(degrees_of_freedom) else "z"
    note = f"deviance {float(inference['deviance']):.8g}, AIC {float(inference['aic']):.8g}"
    if statistic == "t":
        note += f", {degrees_of_freedom:,.10g} degrees of freedom"
    if "clusters" in inference:
        note += f"; errors clustered in {int(inference['clusters']):,} groups"
    elif inference.get("kind") == b"robust":
        note += "; robust errors"
    if "dispersion" in inference:
        note += f"; dispersion {float(inference['dispersion']):.4g}"
    if len(uncollapsed_indices) > max_terms:
        note += f"; the {max_terms} of {len(uncollapsed_indices):,} terms with the largest |{statistic}|"
    header = ["term", "coefficient", "std. error", statistic, "p", "95% CI lower", "95% CI upper"]
    return TextTable(header, [rows[term_index] for term_index in sorted(rows)], note=note)


def format_inference(inference: dict[str, np.ndarray], max_terms: int = 40) -> str:
    """Return the table of `build_inference_table` as text."""
    return str(build_inference_table(inference, max_terms))
