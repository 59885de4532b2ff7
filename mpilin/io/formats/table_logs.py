"""Rejection of table formats with a transaction log, in which only the log lists the current Parquet files."""

from collections.abc import Iterable
from pathlib import Path

from mpilin.errors import InputError

# By format: a pattern that matches in the table's root directory, and a way to export its current rows.
_TABLE_FORMATS = {
    "a Delta Lake table": ("_delta_log", "deltalake.DeltaTable(path).to_pyarrow_table()"),
    "an Iceberg table": ("metadata/*.metadata.json*", "pyiceberg's table.scan().to_arrow()"),
    "a Hudi table": (".hoodie", 'spark.read.format("hudi")'),
    "a Paimon table": ("snapshot/snapshot-[0-9]*", 'spark.read.format("paimon")'),
    "the output of a Spark stream": ("_spark_metadata", "spark.read.parquet"),
    "a Lance dataset": ("_versions/*.manifest", "lance.dataset(path).to_table()"),
}


def reject_logged_table(path: str, files: Iterable[Path]) -> None:
    """Raise `InputError` if `path` or one of its `files` lies under the root of a table in `_TABLE_FORMATS`."""
    leaves = {Path(path).resolve(), *(directory.resolve() for directory in {file.parent for file in files})}
    for directory in sorted({parent for leaf in leaves for parent in (leaf, *leaf.parents)}):
        for description, (pattern, reader) in _TABLE_FORMATS.items():
            if any(directory.glob(pattern)):
                raise InputError(
                    f"cannot read {path}: {directory} is {description} (it has {pattern}), whose Parquet files include "
                    f"removed and uncommitted rows. Read it with {reader}, and write plain Parquet to another directory"
                )
