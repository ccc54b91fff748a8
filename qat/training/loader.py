"""Reads training batches onto the training device. A dataset that fits in a GPU's memory is kept there."""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from qat.distributed import copy_to_device

# The tensors of one batch on the training device, before augmentation.
RawBatch = tuple[Tensor, ...]
# A function from a CPU tensor of sample indices to tensors with one row per index.
ReadRows = Callable[[Tensor], Iterable[Tensor]]

# A table is kept on the GPU only if it needs at most this fraction of the free memory. Activations need the rest.
MAX_GPU_MEMORY_FRACTION = 0.25
UPLOAD_ROW_COUNT = 256


class SampleTable:
    """Tensors with one row per sample, such as its pixels and its targets."""

    def __init__(self, read_rows: ReadRows, row_count: int, device: torch.device) -> None:
        self.read_rows, self.row_count, self.device = read_rows, row_count, device
        self.resident_columns: list[Tensor] = []
        if memory_budget := get_resident_memory_budget(device):
            first_rows = list(read_rows(torch.arange(1)))
            if row_count * sum(row.nbytes for row in first_rows) <= memory_budget:
                self._upload(first_rows)

    def read(self, sample_indices: Tensor) -> RawBatch:
        """Return the rows at `sample_indices`, on the device."""
        if not self.resident_columns:
            return tuple(copy_to_device(rows, self.device) for rows in self.read_rows(sample_indices))
        device_indices = copy_to_device(sample_indices, self.device)
        return tuple(column.index_select(0, device_indices) for column in self.resident_columns)

    def _upload(self, first_rows: list[Tensor]) -> None:
        self.resident_columns = [
            row.new_empty(self.row_count, *row.shape[1:], device=self.device) for row in first_rows
        ]
        for start in range(0, self.row_count, UPLOAD_ROW_COUNT):
            stop = min(start + UPLOAD_ROW_COUNT, self.row_count)
            for column, rows in zip(self.resident_columns, self.read_rows(torch.arange(start, stop)), strict=True):
                column[start:stop] = rows


def get_resident_memory_budget(device: torch.device) -> float:
    """Return the bytes that one table may occupy on `device`. On a CPU, the page cache serves the same purpose."""
    return MAX_GPU_MEMORY_FRACTION * torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else 0
