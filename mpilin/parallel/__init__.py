"""MPI collectives, thread pools, launcher detection and the placement of ranks on cores."""
