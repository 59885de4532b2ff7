"""The proximal Newton solvers `prox-newton` and `active-set`, with their working sets and subproblem solvers."""
