"""Metrics of predictions, reduced over all ranks."""
