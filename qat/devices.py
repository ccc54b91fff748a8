"""Selects the device to train on."""

import os
import warnings

import torch
from torch import distributed

from firmware_gen.utils.errors import InputError
from firmware_gen.utils.terminal import print_status

PYTORCH_INSTALL_URL = "https://pytorch.org/get-started/locally/"


def select_device(requested: str | None) -> torch.device:
    """Return the `requested` device. The default is a GPU that PyTorch has kernels for, or else the CPU.

    Apple's MPS is used only on request, because PyTorch has computed incorrect gradients on it.
    """
    if requested == "cpu":
        return torch.device("cpu")
    gpu_errors = _check_gpus()
    usable_gpus = [name for name, error in gpu_errors.items() if error is None]
    if requested in (None, "cuda"):
        local_rank = int(os.getenv("LOCAL_RANK", "0"))
        if local_rank < len(usable_gpus):
            return torch.device(usable_gpus[local_rank])
    causes = list(filter(None, gpu_errors.values()))
    if requested is None and not usable_gpus:
        for cause in causes:
            print_status(f"Using the CPU. {cause}")
        return torch.device("cpu")
    available_devices = ["cpu", *usable_gpus]
    if torch.backends.mps.is_available() and not distributed.is_torchelastic_launched():
        available_devices.append("mps")
    if requested is not None and requested in available_devices:
        return torch.device(requested)
    summary = f"--device {requested or 'cuda'} is not available. This machine has: {', '.join(available_devices)}."
    if requested in (None, "cuda") and usable_gpus:
        causes.insert(0, "Each process needs its own GPU: lower torchrun's --nproc-per-node.")
    raise InputError(" ".join([summary, *causes]))


def _check_gpus() -> dict[str, str | None]:
    """Return, by device name, the reason that each GPU is unusable, or None if it is usable."""
    indices = range(torch.cuda.device_count())
    # device_count() queries the driver, and so includes GPUs that the CUDA runtime cannot initialize.
    if indices and not torch.cuda.is_available():
        return {
            "cuda": f"PyTorch {torch.__version__} cannot initialize CUDA. Update the GPU driver, or install a build "
            f"for an earlier CUDA version: {PYTORCH_INSTALL_URL}"
        }
    return {f"cuda:{index}": _check_kernels(index) for index in indices}


def _check_kernels(index: int) -> str | None:
    """Return an error message if this PyTorch build has no kernels for the GPU at `index`, and otherwise None."""
    architectures = torch.cuda.get_arch_list()
    # ROCm builds name their architectures by another scheme.
    if torch.version.hip or not architectures:
        return None
    with warnings.catch_warnings():
        # Initializing CUDA emits two multi-line warnings about the problem that the message below reports.
        warnings.filterwarnings("ignore", r"(?s).*(compute|CUDA) capability")
        major, minor = torch.cuda.get_device_capability(index)
    if any(_is_compatible(architecture, 10 * major + minor) for architecture in architectures):
        return None
    return (
        f"PyTorch {torch.__version__} has no kernels for cuda:{index} ({torch.cuda.get_device_name(index)}, compute "
        f"capability {major}.{minor}): it was built for {', '.join(architectures)}. "
        f"Install a build that supports this GPU: {PYTORCH_INSTALL_URL}"
    )


def _is_compatible(architecture: str, capability: int) -> bool:
    """Return whether code for `architecture` runs on a GPU of compute `capability`, where 86 means 8.6.

    `architecture` names either machine code ("sm_80") or PTX ("compute_80").
    """
    kind, _, version = architecture.partition("_")
    built_capability = int(version.rstrip("af"))
    # The suffix "a" marks code for exactly one architecture, and "f" marks code for one family of architectures.
    if version.endswith("a"):
        return capability == built_capability
    if kind == "compute" and not version.endswith("f"):
        # The driver compiles PTX for any later GPU.
        return capability >= built_capability
    # Machine code normally runs on a GPU with the same major version and an equal or higher minor version. Some GPUs,
    # such as Jetson's, follow other rules. `_code_compatible_with_device` covers both cases.
    return bool(torch.cuda._code_compatible_with_device(capability, built_capability))
