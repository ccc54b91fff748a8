import os

import pytest

from firmware_gen.utils import cpu_limits

# The quota period of cgroup v1. In the cases below, `membership` is the content of /proc/self/cgroup.
V1_PERIOD = {"cpu/cpu.cfs_period_us": "100000\n"}


@pytest.mark.parametrize(
    ("membership", "files", "expected_count"),
    [
        ("0::/", {"cpu.max": "200000 100000\n"}, 2),
        ("0::/", {"cpu.max": "250000 100000\n"}, 3),
        ("0::/", {"cpu.max": "10000 100000\n"}, 1),
        ("0::/", {"cpu.max": "max 100000\n"}, 64),
        ("0::/", {"cpu.max": "12800000 100000\n"}, 64),
        ("0::/", {"cpu.max": ""}, 64),
        ("0::/slurm/job:1", {"slurm/cpu.max": "400000 100000", "slurm/job:1/cpu.max": "800000 100000"}, 4),
        ("0::/slurm/job:1", {"slurm/cpu.max": "max 100000", "slurm/job:1/cpu.max": "800000 100000"}, 8),
        ("4:cpu,cpuacct:/docker/abc\n0::/", V1_PERIOD | {"cpu/cpu.cfs_quota_us": "300000\n"}, 3),
        ("1:cpu:/", V1_PERIOD | {"cpu/cpu.cfs_quota_us": "-1\n"}, 64),
        ("3:cpuset:/other\n0::/", {"other/cpu.max": "100000 100000"}, 64),
        (None, {}, 64),
    ],
)
def test_cpu_count_respects_cgroup_quota(membership, files, expected_count, tmp_path, monkeypatch):
    for name, content in (files | ({"membership": membership} if membership else {})).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content)
    monkeypatch.setattr(cpu_limits, "CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(cpu_limits, "CGROUP_MEMBERSHIP_FILE", tmp_path / "membership")
    monkeypatch.setattr(os, "process_cpu_count", lambda: 64)
    assert cpu_limits.count_usable_cpus() == expected_count
