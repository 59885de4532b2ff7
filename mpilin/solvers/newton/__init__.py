"""Newton solvers that use preconditioned conjugate gradients."""
