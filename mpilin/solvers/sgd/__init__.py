"""Parallel stochastic gradient descent with variance reduction (SVRG)."""
