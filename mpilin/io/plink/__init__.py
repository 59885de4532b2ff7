"""Reading of PLINK 1 filesets and their phenotype, covariate and sample files."""
