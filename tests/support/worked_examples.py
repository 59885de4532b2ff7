"""Input files for the manual's two worked examples."""

import anndata
import numpy as np
import pandas as pd

from tests.support.filesets import impute_dosages, make_genotypes, write_fileset, write_sample_table


def write_genotypes(directory):
    rng = np.random.default_rng(0)
    dosages = make_genotypes(120, 12)
    write_fileset(directory / "chr1.bed", dosages[:, :5])
    write_fileset(directory / "chr2.bed", dosages[:, 5:], range(5, 12))
    write_fileset(directory / "cohort.bed", dosages)
    write_sample_table(
        directory / "traits.txt", range(120), height=170 + 4 * impute_dosages(dosages)[:, 6] + rng.normal(size=120)
    )
    write_sample_table(directory / "covariates.txt", range(120), age=rng.integers(40, 70, 120))
    write_sample_table(directory / "train.txt", range(90))


def write_cells(directory):
    rng = np.random.default_rng(0)
    cell_type_codes = np.arange(90) % 3
    obs = {
        "cell_type": np.array(["B", "NK", "T"])[cell_type_codes],
        "donor": [f"donor{cell % 5}" for cell in range(90)],
    }
    cells = anndata.AnnData(
        np.log1p(rng.poisson(1 + 2 * (np.arange(9) % 3 == cell_type_codes[:, None]))),
        pd.DataFrame(obs, [f"cell{cell}" for cell in range(90)]),
        pd.DataFrame(index=[f"gene{gene}" for gene in range(9)]),
    )
    cells.write_h5ad(directory / "reference.h5ad")
    cells.write_h5ad(directory / "query.h5ad")
