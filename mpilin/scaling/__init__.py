"""Scaling studies: timed runs, extrapolation to more ranks, and plots."""
