"""First-order solvers: gradient descent and L-BFGS."""
