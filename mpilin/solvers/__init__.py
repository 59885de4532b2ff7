"""Solvers for linear models, with one subpackage per family of methods.

`mpilin.registry` maps solver names to classes. Throughout, F is the objective (loss plus penalty), the margins are the
linear predictors of the rows, and a pass is one read of X.
"""
