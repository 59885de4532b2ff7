"""Memory limits that force a job to stream its data."""

import json


def build_tight_memory_option(cli, *arguments, ranks=1, extra_bytes=200_000):
    """Return a --memory option of `extra_bytes` above the minimum that `--dry-run` reports."""
    cli.run("train", *arguments, "--dry-run", "--json", "plan.json", ranks=ranks)
    return [
        "--memory",
        f"{(json.loads((cli.work_directory / 'plan.json').read_text())['least_memory'] + extra_bytes) // 1024}K",
    ]
