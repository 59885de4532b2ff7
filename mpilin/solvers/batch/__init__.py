"""Solvers that fit a batch of models on one X, sharing each pass over the data."""
