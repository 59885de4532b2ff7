"""The benchmark runner: `python -m bench NAME [case options]`."""

import argparse
import ast
import json
import math
import platform
import re
import sys
from contextlib import chdir
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory

from bench.options import to_absolute_path
from bench.timing import CORE_COUNT
from mpilin.version import __version__

CASE_PATHS = {path.stem.replace("_", "-"): path for path in sorted(Path(__file__).parent.glob("cases/[!_]*.py"))}


def format_usage():
    """List the cases without importing them, since their dependencies may be missing."""
    lines = ["usage: python -m bench NAME [--help] [--json FILE] [case options]\n"]
    for name, path in CASE_PATHS.items():
        lines.append(f"  {name:20}{ast.get_docstring(ast.parse(path.read_text())).splitlines()[0]}")
    return "\n".join(lines)


def get_processor_name():
    cpu_info = Path("/proc/cpuinfo")
    match = cpu_info.exists() and re.search(r"^model name\s*: (.*)", cpu_info.read_text(), re.MULTILINE)
    return match[1] if match else platform.machine()


def to_json_value(value):
    """Convert a numpy scalar to a Python one, and NaN or infinity to None."""
    value = value.item() if hasattr(value, "item") else value
    return None if isinstance(value, float) and not math.isfinite(value) else value


def format_cell(value):
    if isinstance(value, float):
        return f"{value:.0f}" if 1e3 <= abs(value) < 1e9 else f"{value:.4g}"
    return "" if value is None else str(value)


def print_rows(rows):
    """Print `rows` in Markdown as they arrive, starting a new table when the keys change, and return them."""
    results = []
    for row in rows:
        if not results or list(row) != list(results[-1]):
            print(f"\n| {' | '.join(row)} |\n|" + " --- |" * len(row))
        results.append({key: to_json_value(value) for key, value in row.items()})
        print(f"| {' | '.join(map(format_cell, results[-1].values()))} |", flush=True)
    return results


def main():
    name, *case_options = sys.argv[1:] or ["--help"]
    if name in ("-h", "--help"):
        return print(format_usage())
    if name not in CASE_PATHS:
        sys.exit(f"unknown case {name!r}\n{format_usage()}")
    case = import_module(f"bench.cases.{CASE_PATHS[name].stem}")
    parser = argparse.ArgumentParser(
        f"python -m bench {name}", description=case.__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    case.add_arguments(parser)
    parser.add_argument("--json", metavar="FILE", type=to_absolute_path, help="also write the results to FILE")
    parser.add_argument("--directory", type=to_absolute_path, help="for temporary files (default: TMPDIR)")
    arguments = parser.parse_args(case_options)
    results = {
        "case": name,
        "arguments": vars(arguments),
        "mpilin_version": __version__,
        "processor": get_processor_name(),
        "core_count": CORE_COUNT,
    }
    print(f"mpilin {__version__} on {CORE_COUNT} cores of {results['processor']}", flush=True)
    if arguments.json:
        arguments.json.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(dir=arguments.directory) as directory, chdir(directory):
        results["rows"] = print_rows(case.run(arguments))
    if arguments.json:
        arguments.json.write_text(json.dumps(results, indent=2, default=str) + "\n")


if __name__ == "__main__":
    main()
