"""Reading of input files into per-rank shards, and writing of converted data files."""
