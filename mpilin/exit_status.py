"""The exit statuses of the commands."""

SUCCESS = 0
FAILURE = 1
BAD_INPUT = 2
NOT_CONVERGED = 3
INTERRUPTED = 75  # EX_TEMPFAIL: the same command resumes from its checkpoint
