"""Decision trees: binning, growing and pruning."""
