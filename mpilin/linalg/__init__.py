"""Storage formats for blocks of X, the kernels that operate on them, and the distributed matrix."""
