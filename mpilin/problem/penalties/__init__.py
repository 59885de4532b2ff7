"""Penalties, one per module. `mpilin.registry` lists them."""
