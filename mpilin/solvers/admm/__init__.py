"""Consensus ADMM, with its per-rank subproblem and Anderson acceleration."""
