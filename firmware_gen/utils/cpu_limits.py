"""Counts the CPUs that this process may use. A container or a batch job may allow fewer CPUs than the host has."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath

CGROUP_ROOT = Path("/sys/fs/cgroup")
CGROUP_MEMBERSHIP_FILE = Path("/proc/self/cgroup")


def count_usable_cpus() -> int:
    """Return the number of CPUs in the affinity mask, limited by every cgroup CPU quota. Quotas are rounded up."""
    quotas = (_read_cpu_quota(directory) for directory in _list_cgroup_directories())
    return min([os.process_cpu_count() or 1, *(math.ceil(quota) for quota in quotas if quota)])


def _list_cgroup_directories() -> Iterator[Path]:
    """Yield the process's CPU cgroup and its ancestors, whose quotas apply too.

    A container may have its own cgroup mounted as the root, in which case only that directory exists.
    """
    try:
        memberships = os.fsdecode(CGROUP_MEMBERSHIP_FILE.read_bytes()).splitlines()
    except OSError:
        return
    for membership in memberships:
        controllers, _, name = membership.partition(":")[2].partition(":")
        # cgroup v2 has one hierarchy, with no controller list. v1 mounts one for each controller.
        if not controllers or "cpu" in controllers.split(","):
            cgroup = PurePosixPath(name.lstrip("/"))
            for mount_name in {controllers, "cpu" if controllers else ""}:
                yield from (CGROUP_ROOT / mount_name / path for path in (cgroup, *cgroup.parents))


def _read_cpu_quota(directory: Path) -> float | None:
    """Return the quota in CPUs, or None if there is no limit ("max" in cgroup v2, and -1 in v1)."""
    for file_names in (("cpu.max",), ("cpu.cfs_quota_us", "cpu.cfs_period_us")):
        with suppress(OSError, ValueError):
            quota, period = (int(field) for name in file_names for field in (directory / name).read_text().split())
            if quota > 0 and period > 0:
                return quota / period
    return None
