"""Absorbed fixed effects as a block of unpenalised parameters, and the projection on them."""
