"""Least-squares and Poisson regression with absorbed fixed effects, which need no indicator columns in X."""
