"""Validation of the arrays, rows and options that a reader receives."""
