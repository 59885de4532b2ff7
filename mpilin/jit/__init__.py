"""JIT compilation of kernels with numba, and the numerical primitives that kernels share."""
