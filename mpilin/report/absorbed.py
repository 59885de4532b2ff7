"""Summaries of a model's absorbed fixed effects, whose size is independent of the number of levels."""

from collections.abc import Iterator

import numpy as np

from mpilin.data.labels import format_list
from mpilin.model.absorbed import AbsorbedEffects
from mpilin.model.linear import LinearModel
from mpilin.model.model import Model
from mpilin.model.table import TextTable, format_count, format_name

_QUANTILES = {"5%": 0.05, "25%": 0.25, "median": 0.5, "75%": 0.75, "95%": 0.95}


def _get_absorbed(model: Model) -> AbsorbedEffects | None:
    absorbed = model.components.get("absorbed") if isinstance(model, LinearModel) else None
    return absorbed if isinstance(absorbed, AbsorbedEffects) else None


def describe_effects(model: Model) -> Iterator[str]:
    """Yield a sentence that lists the absorbed columns and their level counts, if `model` has any."""
    if absorbed := _get_absorbed(model):
        pairs = zip(absorbed.names, absorbed.levels, strict=True)
        columns = [f"{format_name(name)} ({format_count(len(levels), 'level')})" for name, levels in pairs]
        yield f"It absorbs the effects of {format_list(columns)}, which are included in its scores."


def build_tables(model: Model) -> Iterator[TextTable]:
    """Yield a table of the quantiles of each absorbed column's effects, if `model` has any."""
    if not (absorbed := _get_absorbed(model)):
        return
    rows = []
    for name, effects in zip(absorbed.names, absorbed.effects, strict=True):
        # No interpolation: an effect may be -inf.
        quantiles = np.quantile(effects, [*_QUANTILES.values()], method="inverted_cdf")
        rows.append([format_name(name), f"{len(effects):,}", *(f"{quantile:.3g}" for quantile in quantiles)])
    note = "quantiles of the levels' effects on the margin; each column's effects have mean 0 over the training rows"
    yield TextTable(["column", "levels", *_QUANTILES], rows, note=note)
