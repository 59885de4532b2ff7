"""Choosing a solver and a layout, and keeping the job within its memory limit."""
