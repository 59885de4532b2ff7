"""Disambiguation of -9 in a numeric column: PLINK's missing-value code, or a measurement."""

from collections.abc import Collection, Mapping

import numpy as np

from mpilin.data.column_values import parse_float
from mpilin.errors import InputError
from mpilin.io.plink.sample_table import MISSING_NUMBER, SampleTable
from mpilin.logger import log

_MAX_DEVIATIONS = 2  # standard deviations beyond a column's range, within which -9 is a plausible measurement


def _is_plausible_value(values: np.ndarray) -> bool:
    observed_values = values[~np.isnan(values)]
    if not len(observed_values) or observed_values.min() >= 0:
        return False
    margin = max(_MAX_DEVIATIONS * observed_values.std(), 1)
    return bool(observed_values.min() - margin <= MISSING_NUMBER <= observed_values.max() + margin)


class MissingNumberResolver:
    """A resolver that treats -9 as missing except in signed columns, where --na must decide.

    A column is signed if it has other negative values and its range comes close to -9. `trained_columns` has the keys
    of a model's signed columns, so that new data is interpreted by the range of the training data.
    """

    def __init__(self, na: Collection[str], trained_columns: Collection[str] | None) -> None:
        self._na = na
        self._is_training = trained_columns is None
        self.signed_columns = list(trained_columns or ())

    def resolve_columns(self, table: SampleTable, columns: Mapping[str, tuple[str, np.ndarray]]) -> None:
        """Restore -9, in place, where it is a measurement.

        `columns` maps a key to the name of a column of `table` and its values, which have NaN for -9.
        """
        if self._is_training:
            self.signed_columns += [key for key, (_, values) in columns.items() if _is_plausible_value(values)]
        candidates = [
            (name, values)
            for key, (name, values) in columns.items()
            if key in self.signed_columns and np.isnan(values).any()
        ]
        if not candidates or MISSING_NUMBER in map(parse_float, self._na):
            return
        masks = table.find_missing_number(list(dict.fromkeys(name for name, _ in candidates)))
        for name, values in candidates:
            if not (count := np.count_nonzero(masks[name])):
                continue
            if not self._na:
                raise InputError(
                    f"{table.path}: column {name} holds -9 for {count:,} sample(s). That is PLINK's code for a missing "
                    "value, but also a plausible value of this column; pass --na=-9 if it is missing, or --na NA if it "
                    "is a value"
                )
            log.info(
                f"{table.path}: -9 in column {name} is a value for {count:,} sample(s), since --na does not list it"
            )
            values[masks[name]] = MISSING_NUMBER
