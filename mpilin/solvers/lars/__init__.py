"""Least angle regression, the exact lasso path and forward stagewise, after Dubois and Levy, "Distributed Lasso"."""
