"""Scanning a data set's files, partitioning them among ranks and reading a shard."""
