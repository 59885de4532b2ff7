"""A phenotype, covariate, --keep or .fam file: a table whose rows are matched to the samples of the .fam."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from mpilin.data.labels import format_list
from mpilin.data.roles import is_target
from mpilin.data.shard import Features, Shard
from mpilin.errors import InputError, format_suggestion
from mpilin.io.formats.csv_header import make_encoding_error
from mpilin.io.formats.delimited import DelimitedSource
from mpilin.io.plink.sample_text import SampleText
from mpilin.io.reading.concatenation import concatenate_shards
from mpilin.io.source import ReadOptions
from mpilin.io.tables.codebook import Codebook, get_dense_values
from mpilin.io.tables.names import ColumnNames
from mpilin.io.validation.missing_values import mark_missing
from mpilin.linalg.storage.blocks import make_dense
from mpilin.options.data import DataOptions
from mpilin.parallel.communicator import Communicator

SampleId = tuple[str, str]  # FID and IID

MISSING_NUMBER = -9
_PLINK_MISSING_MARKERS = (".", "NA", "na", "NaN", "nan", "NONE")
_PEDIGREE_COLUMNS = ("FID", "IID", "SID", "PAT", "MAT")  # plink2 never reads these as phenotypes or covariates
_PARSING_OPTIONS = ("na", "date_order", "decimal")


def _normalize_column_name(name: str) -> str:
    return name.lstrip("#").upper()


class SampleTable:
    """A text table that is read with one row per entry of `sample_ids`, and missing values for absent samples.

    The header is a first row that contains IID. In a file with none, the first two columns are FID and IID, and the
    others are named by `prefix` and a number, or ignored if it is None.
    """

    def __init__(self, path: str, options: DataOptions, sample_ids: Sequence[SampleId], prefix: str | None) -> None:
        self.path = path
        self._sample_ids = sample_ids
        self._text = SampleText(path, options.encoding, options.delimiter)
        if any("\0" in cell for cell in self._text.first_row):
            raise make_encoding_error(path)
        self.header = self._read_header(options.header, prefix)
        self._columns = ColumnNames(path, self.header, len(self.header))
        normalized_names = {_normalize_column_name(name): name for name in self.header}
        has_iid = "IID" in normalized_names
        self._id_columns = (
            [normalized_names[name] for name in ("FID", "IID") if name in normalized_names]
            if has_iid
            else self.header[:2]
        )
        self.names = [
            name
            for name in self.header
            if name and name not in self._id_columns and _normalize_column_name(name) not in _PEDIGREE_COLUMNS
        ]
        self.options = DataOptions(
            **{name: getattr(options, name) for name in _PARSING_OPTIONS},
            categorical=tuple(filter(self.find_column, options.categorical)),
            literal=tuple(filter(self.find_column, options.literal)),
            header="yes",
            delimiter=self._text.dialect.delimiter,
        )
        if self._text.has_decimal_points and options.decimal:  # --decimal comma is then meant for another file
            self.options = replace(self.options, decimal="point")

    def _read_header(self, header_option: str | None, prefix: str | None) -> list[str]:
        """Return the column names, and insert generated ones if the file has no header."""
        first_row = self._text.first_row
        has_iid = "IID" in map(_normalize_column_name, first_row)
        if first_row and (header_option == "yes" or (has_iid and header_option is None)):
            return first_row
        if prefix is None:
            self._text.truncate_rows_to_ids()
            first_row = self._text.first_row
        id_columns = ["FID", "IID"] if len(first_row) > 1 else ["IID"]
        names = [*id_columns, *(f"{prefix}{number}" for number in range(1, len(first_row) - 1))]
        first_id = tuple(first_row[:2])
        # The row of an unknown sample is never used, and it may be a header that has other names for FID and IID.
        is_known = any(sample_id[-len(id_columns) :] == first_id for sample_id in self._sample_ids)
        self._text.insert_header(names, skip_first_row=not is_known)
        return names

    def find_column(self, name: str) -> str | None:
        """Return the header's spelling of `name`, or None."""
        index = self._columns.find_index(name)
        return None if index is None else self.header[index]

    def require_column(self, name: str, flag: str) -> str:
        """Return the header's spelling of `name`, or raise an `InputError` that names the option `flag`."""
        if column_name := self.find_column(name):
            return column_name
        hint = format_suggestion(name, self.names) or " A header must contain IID; for any other, pass --header yes."
        raise InputError(
            f"{flag} names {name!r}, but the columns of {self.path} are {format_list(self.names, 20)}.{hint}"
        )

    def _read_rows(self, read_options: ReadOptions) -> Shard:
        """Return the rows in file order, as numbers and level codes."""
        source = DelimitedSource(self._text, replace(read_options, needs_labels=False, default_y=""))
        chunks = [batch.shard for batch in source.iterate_batches(0, source.size)]
        codebook = Codebook(chunks[0].features)
        for chunk in chunks:
            chunk.X = codebook.remap_batch(chunk)
        return concatenate_shards(Communicator(), chunks, codebook.build_features())

    def _read_id_column(self, name: str) -> list[str]:
        ids = self._read_rows(
            ReadOptions(self.options, reference_features=Features(0, []), is_label_file=True, id_column=name)
        ).ids
        assert ids is not None
        return np.char.strip(ids).tolist()

    @cached_property
    def _row_ids(self) -> list[tuple[str, ...]]:
        return list(zip(*map(self._read_id_column, self._id_columns), strict=True))

    @cached_property
    def _sample_indices(self) -> np.ndarray:
        """For each row of the file, the index of its sample, or -1."""
        index_by_id: dict[tuple[str, ...], int] = {}
        for index, sample_id in enumerate(self._sample_ids):
            key = sample_id[-len(self._id_columns) :]
            if index_by_id.setdefault(key, index) != index:
                raise InputError(
                    f"{self.path} cannot be matched to the .fam, in which two samples have the ID {' '.join(key)}"
                )
        return np.array([index_by_id.get(row_id, -1) for row_id in self._row_ids], np.int64)

    def find_listed_samples(self, allow_none: bool = False) -> np.ndarray:
        """Return a mask of the samples that have a row. Raise `InputError` if none has, unless `allow_none`."""
        is_listed = np.isin(np.arange(len(self._sample_ids)), self._sample_indices)
        if not (allow_none or is_listed.any()):
            example = " ".join(self._row_ids[0] if self._row_ids else self._text.first_row[:2]) or "no samples"
            raise InputError(
                f"{self.path} has none of the samples in the .fam: for example, it lists {example}, and the .fam lists "
                f"{' '.join(self._sample_ids[0])}. Its lines must begin with FID and IID, or its header contain IID"
            )
        return is_listed

    @cached_property
    def _row_indices(self) -> np.ndarray:
        """For each sample, the index of its row, or -1."""
        self.find_listed_samples()
        rows = np.flatnonzero(self._sample_indices >= 0)
        samples = self._sample_indices[rows]
        row_indices = np.full(len(self._sample_ids), -1)
        row_indices[samples] = rows
        if len(duplicates := samples[row_indices[samples] != rows]):
            first_row, second_row = rows[samples == duplicates[0]][:2]
            line_numbers = self._text.list_row_line_numbers()
            raise InputError(
                f"{self.path}: lines {line_numbers[first_row]} and {line_numbers[second_row]} both describe sample "
                f"{' '.join(self._row_ids[first_row])}"
            )
        return row_indices

    def read_samples(self, read_options: ReadOptions, keep_missing_number: bool = False) -> Shard:
        """Return the columns that `read_options` selects. Its options must derive from `self.options`.

        PLINK's missing-value markers are added to --na, and so is -9 unless `keep_missing_number`.
        """
        na = (
            *read_options.options.na,
            *_PLINK_MISSING_MARKERS,
            *(() if keep_missing_number else (str(MISSING_NUMBER),)),
        )
        row_indices = self._row_indices
        is_absent = row_indices < 0
        rows = self._read_rows(replace(read_options, options=replace(read_options.options, na=na)))
        values = get_dense_values(rows.X).astype(np.float64, copy=False)[row_indices]
        values[is_absent] = np.nan
        vectors = {key: mark_missing(vector[row_indices], is_absent) for key, vector in rows.get_row_vectors().items()}
        return Shard(make_dense(values), rows.features).with_row_vectors(vectors)

    def read_roles(self, names: dict[str, str], stored_levels: Mapping[str, Sequence[str]]) -> dict[str, np.ndarray]:
        """Return the columns `names`, by role key. See `ReadOptions` for `stored_levels`."""
        role_options: dict[str, Any] = {key: name for key, name in names.items() if not is_target(key)}
        if target_names := [name for key, name in names.items() if is_target(key)]:
            role_options["y"] = ",".join(target_names)
        options = replace(self.options, **role_options)
        read_options = ReadOptions(
            options, reference_features=Features(0, []), is_label_file=True, stored_levels=stored_levels
        )
        return self.read_samples(read_options).get_row_vectors()

    def find_missing_number(self, names: list[str]) -> dict[str, np.ndarray]:
        """Return, for each of the numeric columns `names`, a mask of the samples that have -9. It parses the file."""
        read_options = ReadOptions(self.options, reference_features=Features(len(names), names))
        values = get_dense_values(self.read_samples(read_options, keep_missing_number=True).X)
        return dict(zip(names, values.T == MISSING_NUMBER, strict=True))


class FamTable(SampleTable):
    """The .fam file as a sample table. Of `options`, only --na applies."""

    PHENOTYPE = "phenotype"

    def __init__(self, path: str, options: DataOptions, sample_ids: Sequence[SampleId]) -> None:
        super().__init__(path, DataOptions(na=options.na, delimiter=" "), sample_ids, None)

    def _read_header(self, header_option: str | None, prefix: str | None) -> list[str]:
        names = ["FID", "IID", "PAT", "MAT", "SEX", self.PHENOTYPE]
        self._text.insert_header(names, skip_first_row=False)
        return names

    @cached_property
    def _sample_indices(self) -> np.ndarray:
        return np.arange(len(self._sample_ids))
