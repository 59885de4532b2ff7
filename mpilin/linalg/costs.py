"""Cost model in seconds on one core. The planner compares these estimates and never times an operation."""

import math

from mpilin.parallel.costs import NetworkLink

# Per stored entry, in one pass over X.
SPARSE_ENTRY_SECONDS = 1e-9
DENSE_ENTRY_SECONDS = 0.25e-9
VECTOR_ENTRY_SECONDS = 4e-9  # per vector entry, for all the vector operations that accompany a pass
BLAS_FLOP_SECONDS = SPARSE_ENTRY_SECONDS / 80
CHOLESKY_FLOP_SECONDS = SPARSE_ENTRY_SECONDS / 30
PASS_OVERHEAD_SECONDS = 1e-4  # Python interpreter overhead per pass


def estimate_read_seconds(entry_count: float, is_dense: bool, output_count: int = 1) -> float:
    """Estimate the seconds for one pass over `entry_count` entries. Outputs share each entry's memory load."""
    return entry_count * (DENSE_ENTRY_SECONDS if is_dense else SPARSE_ENTRY_SECONDS) * math.sqrt(output_count)


def estimate_gram_seconds(row_count: float, row_length: float, column_count: float) -> float:
    """Estimate the seconds to compute and factorise a Gram matrix, from rows that have `row_length` entries."""
    row_seconds = min(2 * column_count**2 * BLAS_FLOP_SECONDS, row_length**2 * SPARSE_ENTRY_SECONDS)
    row_seconds += row_length * VECTOR_ENTRY_SECONDS / 2
    return row_count * row_seconds + column_count**3 * CHOLESKY_FLOP_SECONDS / 3 + 3 * PASS_OVERHEAD_SECONDS


def estimate_allreduce_seconds(link: NetworkLink, rank_count: int, value_count: float) -> float:
    """Estimate the seconds for an allreduce of `value_count` float64 values among `rank_count` ranks."""
    return link.estimate_seconds(rank_count, 1, 16 * value_count * (1 - 1 / rank_count))
