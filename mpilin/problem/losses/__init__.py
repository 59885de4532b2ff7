"""Losses, one per module. `mpilin.registry` maps model names to them."""
