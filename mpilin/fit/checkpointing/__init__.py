"""Checkpoint files, and the fingerprint that matches a checkpoint to its data and objective."""
