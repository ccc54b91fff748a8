"""Tests that a sample table returns the same rows from device memory as from its source."""

from unittest.mock import Mock

import pytest
import torch

from qat.training import loader
from qat.training.loader import SampleTable

ROW_COUNT, ROW_BYTES = 600, 12 + 4
GENERATOR = torch.Generator().manual_seed(0)
PIXELS = torch.randint(256, (ROW_COUNT, 2, 2, 3), dtype=torch.uint8, generator=GENERATOR)
TARGETS = torch.rand(ROW_COUNT, generator=GENERATOR)


@pytest.mark.parametrize(
    ("memory_budget", "is_resident"), [(0, False), (ROW_COUNT * ROW_BYTES - 1, False), (ROW_COUNT * ROW_BYTES, True)]
)
def test_table_is_resident_only_within_its_memory_budget(memory_budget, is_resident, monkeypatch):
    monkeypatch.setattr(loader, "get_resident_memory_budget", lambda device: memory_budget)
    read_rows = Mock(side_effect=lambda indices: (PIXELS[indices], TARGETS[indices]))
    table, indices = SampleTable(read_rows, ROW_COUNT, torch.device("cpu")), torch.tensor([599, 0, 256, 255, 0])
    read_rows.reset_mock()
    torch.testing.assert_close(table.read(indices), (PIXELS[indices], TARGETS[indices]), rtol=0, atol=0)
    assert read_rows.called != is_resident
