"""Device selection, against mocks of the CUDA runtime."""

import os
import subprocess
import sys

import pytest
import torch

from firmware_gen.utils.errors import InputError
from qat.distributed import open_distributed_context

# The GPU architectures that the mocked PyTorch build has kernels for.
ARCHITECTURES = ["sm_75", "sm_80", "sm_86", "sm_90", "sm_100", "sm_120"]
# The compute capabilities of two GPU generations. ARCHITECTURES includes Ampere, but not Pascal.
PASCAL, AMPERE = (6, 1), (8, 6)


@pytest.fixture
def mock_gpus(monkeypatch):
    def install_mocks(*capabilities, architectures=ARCHITECTURES, is_available=True):
        monkeypatch.setattr(torch.version, "cuda", "13.2")
        monkeypatch.setattr(torch.cuda, "is_available", lambda: is_available)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: len(capabilities))
        monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: architectures)
        monkeypatch.setattr(torch.cuda, "get_device_capability", capabilities.__getitem__)
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda index: f"Mock GPU {index}")
        monkeypatch.setattr(torch.cuda, "set_device", lambda device: None)
        monkeypatch.setattr(torch.backends.cudnn, "benchmark", False)

    return install_mocks


def get_device_name(requested=None):
    with open_distributed_context(requested) as context:
        return str(context.device)


@pytest.mark.parametrize(
    ("capability", "architectures", "expected_device"),
    [
        (PASCAL, ARCHITECTURES, "cpu"),
        ((7, 0), ARCHITECTURES, "cpu"),
        ((7, 5), ARCHITECTURES, "cuda:0"),
        ((8, 9), ARCHITECTURES, "cuda:0"),
        ((13, 0), ARCHITECTURES, "cpu"),
        ((13, 0), [*ARCHITECTURES, "compute_120"], "cuda:0"),
        (PASCAL, [*ARCHITECTURES, "compute_120"], "cpu"),
        ((9, 0), ["sm_90a"], "cuda:0"),
        ((10, 3), ["sm_100a", "compute_90a"], "cpu"),
        ((10, 3), ["sm_100f"], "cuda:0"),
    ],
)
def test_default_device_is_a_gpu_only_if_pytorch_has_kernels_for_it(
    capability, architectures, expected_device, mock_gpus, capsys
):
    mock_gpus(capability, architectures=architectures)
    assert get_device_name() == expected_device
    assert ("has no kernels" in capsys.readouterr().out) == (expected_device == "cpu")


@pytest.mark.parametrize("requested", ["cuda", "cuda:0"])
def test_requested_gpu_without_kernels_is_rejected_with_cause(requested, mock_gpus):
    mock_gpus(PASCAL)
    with pytest.raises(InputError, match=r"no kernels for cuda:0 \(Mock GPU 0, compute capability 6\.1\).* sm_75"):
        get_device_name(requested)


def test_gpu_without_kernels_is_skipped_for_each_rank(mock_gpus, monkeypatch):
    mock_gpus(PASCAL, AMPERE, AMPERE)
    assert [get_device_name(name) for name in (None, "cuda", "cuda:2", "cpu")] == ["cuda:1", "cuda:1", "cuda:2", "cpu"]
    monkeypatch.setenv("LOCAL_RANK", "1")
    assert get_device_name() == "cuda:2"
    monkeypatch.setenv("LOCAL_RANK", "2")
    with pytest.raises(InputError, match="--nproc-per-node"):
        get_device_name()


def test_gpu_with_outdated_driver_is_rejected_with_cause(mock_gpus):
    mock_gpus(AMPERE, is_available=False)
    assert get_device_name() == "cpu"
    with pytest.raises(InputError, match="Update the GPU driver"):
        get_device_name("cuda")


def test_importing_quantizers_prints_no_cuda_warning(tmp_path):
    environment = os.environ | {"CUDA_HOME": str(tmp_path), "CUDA_VISIBLE_DEVICES": ""}
    arguments = [sys.executable, "-c", "import qat.quantization.quantizers"]
    process = subprocess.run(arguments, env=environment, capture_output=True, text=True, check=True)
    assert "CUDA" not in process.stdout + process.stderr
