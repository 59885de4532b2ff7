"""Benchmark cases, one per module.

The first line of a module's docstring is its entry in the case list. `add_arguments(parser)` declares its options, and
`run(arguments)` yields result rows as flat dictionaries. `run` is called in a temporary working directory.
"""
