"""Storage formats of a rank's block of X: dense, sparse, genotype and streamed."""
