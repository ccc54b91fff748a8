"""The training process's environment: its device, its torchrun process group, and its CPU and memory limits."""

import ctypes
import os
import platform
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, cast

import torch
from torch import Tensor, distributed, nn

from firmware_gen.utils.cpu_limits import count_usable_cpus
from firmware_gen.utils.errors import ToolError
from qat.devices import select_device

# The timeout is long because the other ranks wait while rank 0 decodes the whole dataset.
PROCESS_GROUP_TIMEOUT = timedelta(hours=12)
# The parameter numbers of glibc's mallopt.
M_TRIM_THRESHOLD, M_MMAP_MAX = -1, -4


@dataclass(frozen=True)
class DistributedContext:
    """A process's device and rank. With a `world_size` of 1, no method communicates or needs a process group."""

    device: torch.device
    rank: int = 0
    world_size: int = 1

    def __str__(self) -> str:
        return self.device.type + (f", in {self.world_size} processes" if self.world_size > 1 else "")

    @property
    def is_main_process(self) -> bool:
        return self.rank == 0

    def autocast_bfloat16(self) -> AbstractContextManager[object]:
        """Return a context that computes activations in bfloat16 if the GPU supports it. Weights stay in float32."""
        return torch.autocast("cuda", torch.bfloat16) if has_bfloat16_gpu(self.device) else nullcontext()

    def get_local_shard(self, sample_indices: Tensor) -> Tensor:
        """Return the subset of `sample_indices` that this rank processes."""
        return sample_indices[self.rank :: self.world_size]

    def all_reduce_mean(self, values: Tensor) -> Tensor:
        """Return the elementwise mean of `values` over all ranks."""
        if self.world_size > 1:
            values = values.to(self.device, copy=True)
            distributed.all_reduce(values)
        return values / self.world_size

    def run_on_main_process[Result](self, function: Callable[[], Result]) -> Result:
        """Call `function` on rank 0 while the other ranks wait.

        The return value of `function`, or the ToolError that it raises, is broadcast and delivered on every rank.
        """
        broadcast_objects: list[Any] = [None]
        if self.is_main_process:
            try:
                broadcast_objects = [function()]
            except ToolError as error:
                broadcast_objects = [error]
        if self.world_size > 1:
            distributed.broadcast_object_list(broadcast_objects)
        (result,) = broadcast_objects
        if isinstance(result, ToolError):
            raise result
        return cast(Result, result)

    def wait_for_all_processes(self) -> None:
        if self.world_size > 1:
            distributed.barrier()

    def broadcast_buffers(self, network: nn.Module) -> None:
        """Copy the buffers of `network` from rank 0. Unlike the weights, BatchNorm statistics differ between ranks."""
        if self.world_size > 1:
            for buffer in network.buffers():
                distributed.broadcast(buffer, 0)

    def wrap_data_parallel(self, network: nn.Module) -> nn.Module:
        """Return `network` wrapped in DistributedDataParallel, or unchanged if there is only one process."""
        if self.world_size == 1:
            return network
        # The stride of a depthwise weight's length-1 axis is arbitrary, and triggers this warning spuriously.
        warnings.filterwarnings("ignore", "Grad strides do not match bucket view strides")
        # A user-supplied network can have parameters that receive no gradient, such as those of an auxiliary head.
        has_unused_parameters = any(getattr(module, "has_unused_parameters", False) for module in network.modules())
        return nn.parallel.DistributedDataParallel(network, find_unused_parameters=has_unused_parameters)


@contextmanager
def open_distributed_context(requested_device: str | None = None) -> Iterator[DistributedContext]:
    """Configure this process for training, select its device, and join the process group if torchrun launched it."""
    _configure_allocator()
    _limit_cpu_threads()
    device = select_device(requested_device)
    if device.type == "cuda":
        torch.cuda.set_device(device)
        torch.backends.cudnn.benchmark = True
    if not distributed.is_torchelastic_launched():
        yield DistributedContext(device)
        return
    distributed.init_process_group("nccl" if device.type == "cuda" else "gloo", timeout=PROCESS_GROUP_TIMEOUT)
    try:
        yield DistributedContext(device, distributed.get_rank(), distributed.get_world_size())
    finally:
        distributed.destroy_process_group()


@contextmanager
def allow_bfloat16_matmul(device: torch.device) -> Iterator[None]:
    """Let float32 matmuls round their inputs to bfloat16 if that is faster on `device`. They accumulate in float32."""
    previous_precision = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("medium" if device.type == "cuda" or has_bfloat16_cpu() else previous_precision)
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(previous_precision)


def copy_to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Return `tensor` on `device`.

    A copy to a GPU is asynchronous, because a blocking copy would wait for all queued GPU kernels to finish.
    """
    if device.type == "cuda" and tensor.is_cpu:
        return tensor.contiguous().pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def has_bfloat16_gpu(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)


def has_bfloat16_cpu() -> bool:
    """Return whether the CPU has bfloat16 instructions. Emulated bfloat16 is many times slower than float32."""
    return torch.cpu._is_avx512_bf16_supported()


def _limit_cpu_threads() -> None:
    """Limit PyTorch's threads to this process's CPUs.

    The default is one thread per host core, and a container's CPU quota would throttle that many threads.
    """
    max_threads = max(1, count_usable_cpus() // int(os.getenv("LOCAL_WORLD_SIZE", "1")))
    if not {"OMP_NUM_THREADS", "MKL_NUM_THREADS"} & os.environ.keys() and torch.get_num_threads() > max_threads:
        torch.set_num_threads(max_threads)


def _configure_allocator() -> None:
    """Make glibc reuse freed memory. By default it unmaps large blocks, so every training step has page faults."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(M_MMAP_MAX, 0)
        mallopt(M_TRIM_THRESHOLD, 2**30)
