"""Writers and readers of PLINK filesets and sample tables."""

import csv
import json
import shutil
import subprocess
from pathlib import Path

import h5py
import numpy as np
import pytest

needs_plink2 = pytest.mark.skipif(not shutil.which("plink2"), reason="plink2 is absent")


def run_plink2(directory, *arguments):
    command = ["plink2", "--threads", "1", "--memory", "700", *map(str, arguments)]
    subprocess.run(command, cwd=directory, check=True, capture_output=True)


def read_table_columns(path, delimiter=","):
    """Return the columns of a delimited text file as string arrays, keyed by header."""
    header, *rows = csv.reader(Path(path).read_text().splitlines(), delimiter=delimiter)
    return dict(zip(header, np.array(rows).T, strict=True))


def downgrade_model(path, **overrides):
    """Remove the metadata that release 0.2.0 did not store, and apply `overrides` to the variant metadata."""
    with h5py.File(path, "r+") as file:
        metadata = json.loads(file["variants/facts"][()])
        for name in ("variants/facts", "variants/loci", "variants/has_id", "training/row_filter"):
            del file[name]
        metadata = {name: metadata[name] for name in ("covariates", "case_control", "labels_from_fam")}
        file["variants/facts"] = json.dumps(metadata | overrides)


def make_genotypes(sample_count, variant_count, seed=0, missing_rate=0.03):
    """Return dosages of the counted allele, with NaN for a missing genotype."""
    rng = np.random.default_rng(seed)
    dosages = rng.binomial(2, rng.uniform(0.05, 0.6, variant_count), (sample_count, variant_count)).astype(float)
    return np.where(rng.random(dosages.shape) < missing_rate, np.nan, dosages)


def impute_dosages(dosages, means=None):
    """Replace NaN with `means`, which defaults to the column means."""
    return np.where(np.isnan(dosages), np.nanmean(dosages, axis=0) if means is None else means, dosages)


def pack_dosages(dosages):
    """Return 2-bit packed genotypes in .bed layout, of shape (variants, bytes)."""
    codes = np.select([dosages.T == 2, dosages.T == 1, dosages.T == 0], [0, 2, 3], 1).astype(np.uint8)
    codes = np.pad(codes, [(0, 0), (0, -len(dosages) % 4)])
    return codes[:, 0::4] | codes[:, 1::4] << 2 | codes[:, 2::4] << 4 | codes[:, 3::4] << 6


def write_fileset(path, dosages, variants=None, alleles=None, phenotypes=None, bim_lines=None, sexes=None):
    """Write a PLINK fileset in which sample k has FID Fk and IID Ik, and variant k is named rsk."""
    path = Path(path)
    (sample_count, variant_count) = dosages.shape
    path.write_bytes(b"l\x1b\x01" + pack_dosages(dosages).tobytes())
    variant_alleles = zip(
        range(variant_count) if variants is None else variants, alleles or ["A\tG"] * variant_count, strict=True
    )
    path.with_suffix(".bim").write_text(
        "".join(f"1\trs{k}\t0\t{k + 1}\t{allele_pair}\n" for k, allele_pair in variant_alleles)
    )
    if bim_lines:
        path.with_suffix(".bim").write_text("".join(f"{line}\n" for line in bim_lines))
    phenotypes = [-9] * sample_count if phenotypes is None else phenotypes
    sexes = [1] * sample_count if sexes is None else sexes
    fam_lines = (f"F{k} I{k} 0 0 {sexes[k]} {phenotype}\n" for k, phenotype in enumerate(phenotypes))
    path.with_suffix(".fam").write_text("".join(fam_lines))
    return path


def write_sample_table(path, sample_indices, **columns):
    """Write a table with one line for each of `sample_indices`, in that order."""
    lines = [
        ["FID", "IID", *columns],
        *([f"F{k}", f"I{k}", *(values[k] for values in columns.values())] for k in sample_indices),
    ]
    Path(path).write_text("".join(" ".join(map(str, line)) + "\n" for line in lines))
    return path
