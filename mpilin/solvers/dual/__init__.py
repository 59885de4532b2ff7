"""Dual and primal-dual solvers, which maintain one dual variable per row."""
