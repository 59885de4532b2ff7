"""Standard errors, Wald tests and bootstrap summaries."""
