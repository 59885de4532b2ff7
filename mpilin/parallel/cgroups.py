"""Resource limits that Linux control groups (cgroups) set on this process, as containers and SLURM use them."""

import os
from collections.abc import Iterator
from pathlib import Path

MEMBERSHIP_PATH = Path("/proc/self/cgroup")
ROOT = Path("/sys/fs/cgroup")


def read_settings(
    controller: str, v1_file_names: list[str], v2_file_names: list[str]
) -> Iterator[tuple[str, list[str]]]:
    """Yield the path and the tokens of the named files for this process's cgroup and each of its ancestors.

    The limits of every ancestor apply to the process. A cgroup whose files are not all readable is skipped.
    """
    for line in MEMBERSHIP_PATH.read_text().splitlines() if MEMBERSHIP_PATH.exists() else []:
        _, controllers, group = line.split(":", 2)
        if controllers and controller not in controllers.split(","):  # cgroup v2 lists no controllers
            continue
        for ancestor in (Path(group), *Path(group).parents):
            directory = ROOT / controllers / ancestor.relative_to("/")
            files = [directory / name for name in (v1_file_names if controllers else v2_file_names)]
            if all(os.access(file, os.R_OK) for file in files):
                yield str(ancestor), [token for file in files for token in file.read_text().split()]


def read_cpu_quotas() -> dict[str, float]:
    """Return the CPU quota in cores, by cgroup path, for each cgroup that has one."""
    settings = read_settings("cpu", ["cpu.cfs_quota_us", "cpu.cfs_period_us"], ["cpu.max"])
    return {group: int(quota) / int(period) for group, (quota, period) in settings if quota.isdigit()}
