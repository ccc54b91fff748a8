"""The limit on PyTorch's threads, against a mock of a container's CPU quota."""

import pytest
import torch

from qat import distributed
from qat.distributed import open_distributed_context


@pytest.mark.parametrize(("omp_num_threads", "expected_calls"), [(None, [2]), ("64", [])])
def test_cpu_threads_respect_quota_unless_set_by_user(omp_num_threads, expected_calls, monkeypatch):
    monkeypatch.setattr(distributed, "count_usable_cpus", lambda: 2)
    for variable in ("OMP_NUM_THREADS", "MKL_NUM_THREADS"):
        monkeypatch.delenv(variable, raising=False)
    if omp_num_threads:
        monkeypatch.setenv("OMP_NUM_THREADS", omp_num_threads)
    calls = []
    monkeypatch.setattr(torch, "get_num_threads", lambda: 64)
    monkeypatch.setattr(torch, "set_num_threads", calls.append)
    with open_distributed_context("cpu"):
        assert calls == expected_calls
