"""PLINK 1 filesets: variant-major genotype calls in a .bed, variants in a .bim and samples in a .fam."""

from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import NoReturn

import numpy as np

from mpilin.errors import InputError
from mpilin.io.formats.text import TextFile
from mpilin.io.source import DataStatistics, ReadOptions, RowBatch, Source
from mpilin.linalg.storage.genotypes import count_words

_MAGIC = b"l\x1b\x01"
_FIELD_COUNT = 6  # per line of a .bim or .fam


class PlinkFileset(Source):
    """The variant and sample metadata of one fileset. `GenotypeSet` reads its genotypes."""

    holds_genotypes = True

    def __init__(self, path: str, read_options: ReadOptions) -> None:
        self.path = path
        self.size = Path(path).stat().st_size
        if read_options.keeps_missing:
            self._raise_unsupported()
        with open(path, "rb") as stream:
            magic = stream.read(len(_MAGIC))
        if magic != _MAGIC:
            description = "a sample-major .bed" if magic.endswith(b"\0") else "in PLINK 2's format"
            raise InputError(f"{path} is {description}; convert it with plink2 --make-bed")
        self.bim_path, self.fam_path = (str(Path(path).with_suffix(suffix)) for suffix in (".bim", ".fam"))
        for sidecar_path in (self.bim_path, self.fam_path):
            read_options.change_detector.add_path(sidecar_path)
            if not Path(sidecar_path).is_file():
                raise InputError(f"{path} needs {sidecar_path} beside it")
        self.variant_names = []
        self.counted_alleles = []
        self.other_alleles = []
        self.sample_ids = []
        self.chromosomes: list[str] = []
        self.positions: list[str] = []
        self.has_id: list[bool] = []
        for chromosome, name, _, position, counted_allele, other_allele in _iterate_records(self.bim_path):
            self.chromosomes.append(chromosome)
            self.positions.append(position)
            self.has_id.append(name != ".")
            self.variant_names.append(f"{chromosome}:{position}" if name == "." else name)
            self.counted_alleles.append(counted_allele)
            self.other_alleles.append(other_allele)
        for family_id, individual_id, *_ in _iterate_records(self.fam_path):
            self.sample_ids.append((family_id, individual_id))
        expected_bytes = len(_MAGIC) + len(self.variant_names) * -(-len(self.sample_ids) // 4)
        if self.size != expected_bytes or not (self.variant_names and self.sample_ids):
            raise InputError(
                f"{path} has {self.size:,} bytes, but the {len(self.variant_names):,} variants in {self.bim_path} "
                f"and the {len(self.sample_ids):,} samples in {self.fam_path} "
                + (f"require {expected_bytes:,}" if self.size != expected_bytes else "give an empty matrix")
            )

    def _raise_unsupported(self) -> NoReturn:
        raise InputError(
            f"{self.path} holds genotypes, which train and predict read directly; "
            "they cannot be converted or combined with data in another format"
        )

    def estimate_statistics(self) -> DataStatistics:
        """Raise `InputError`: only `GenotypeSet` provides the statistics of genotypes."""
        self._raise_unsupported()

    def iterate_batches(self, start: int, stop: int) -> Iterator[RowBatch]:
        """Raise `InputError`: genotypes cannot be read in batches of rows."""
        self._raise_unsupported()


def _iterate_records(path: str) -> Iterator[list[str]]:
    text_file = TextFile(path)
    lines = chain.from_iterable(block.text.splitlines() for block in text_file.iterate_blocks(0, text_file.size))
    for line_number, line in enumerate(lines, 1):
        if not (fields := line.decode(errors="replace").split()):
            continue
        if len(fields) != _FIELD_COUNT:
            raise InputError(
                f"{path}: line {line_number:,} has {len(fields)} fields, but PLINK requires {_FIELD_COUNT}"
            )
        yield fields


def read_genotypes(path: str, sample_count: int, variant_indices: np.ndarray) -> np.ndarray:
    """Return the 2-bit packed genotypes of the ascending `variant_indices`, one row of uint64 words per variant."""
    variant_bytes = -(-sample_count // 4)
    packed_bytes = np.empty((len(variant_indices), variant_bytes), np.uint8)
    run_starts = np.flatnonzero(np.diff(variant_indices) != 1) + 1
    try:
        with open(path, "rb") as stream:
            for first_variant, run in zip(
                variant_indices[np.append(0, run_starts)].tolist(), np.split(packed_bytes, run_starts), strict=True
            ):
                stream.seek(len(_MAGIC) + first_variant * variant_bytes)
                if stream.readinto(run.data) < run.size:
                    raise InputError(f"{path} was truncated while the job was reading it")
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    words = np.zeros((len(variant_indices), count_words(sample_count)), np.uint64)
    words.view(np.uint8)[:, :variant_bytes] = packed_bytes
    return words
