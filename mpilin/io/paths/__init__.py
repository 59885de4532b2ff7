"""Checks on input paths: visibility from each rank, modification during a job and overlap with outputs."""
