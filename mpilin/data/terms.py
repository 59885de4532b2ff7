"""Model terms: the features that derive from each column of a table."""

from typing import NamedTuple

import numpy as np

from mpilin.data.shard import Features


class Term(NamedTuple):
    """One input column and the indices of the features that encode it."""

    name: str
    indices: np.ndarray
    is_categorical: bool


def list_terms(features: Features) -> list[Term]:
    """Return a term for each table column that has a feature, in order. In other data, each feature is a term."""
    schema = features.schema
    if not schema or features.levels:  # for trees, a categorical column is one feature
        return [
            Term(features.get_name(index), np.array([index]), index in features.levels)
            for index in range(features.count)
        ]
    terms = []
    start = 0
    for name in schema["columns"]:
        is_categorical = name in schema["levels"]
        feature_count = len(schema["levels"][name]) - (name in schema["baseline"]) if is_categorical else 1
        if feature_count:
            terms.append(Term(name, np.arange(start, start + feature_count), is_categorical))
        start += feature_count
    return terms
