"""Conversion of a table's columns to features, independent of the file format."""
