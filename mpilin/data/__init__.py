"""A rank's shard of a data set: its matrix, labels, roles and feature metadata."""
