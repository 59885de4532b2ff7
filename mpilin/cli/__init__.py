"""Command-line interface: argument parsing, dispatch and console output."""
