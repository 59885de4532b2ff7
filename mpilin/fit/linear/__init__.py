"""Fitting linear models with an iterative solver."""
