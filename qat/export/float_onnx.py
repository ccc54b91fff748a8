"""Exports the float network as float.onnx, so that `firmware_gen verify` can run the network without PyTorch."""

import io
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from firmware_gen.imaging.input_spec import InputSpec
from qat.layers import compute_adaptive_pool_windows
from qat.models.reparametrization import copy_for_export

OPSET = 17


def export_float_onnx(network: nn.Module, input_spec: InputSpec) -> bytes:
    """Return `network` as a serialized ONNX model.

    Its input `image` is [1, height, width, channels], with the values (pixel - 128) / 128. Its output is `logits`.
    """
    buffer = io.BytesIO()
    # On a failure, the exporter prints the whole graph if `_jit_is_onnx_log_enabled` is truthy. It tests the function
    # object instead of calling it, so the function itself is replaced with False.
    disabled_log = patch.object(torch._C, "_jit_is_onnx_log_enabled", False)
    with warnings.catch_warnings(action="ignore"), disabled_log, _DecompositionMode():
        # The TorchScript exporter takes about 1 s. The dynamo exporter takes about 15 s, and needs another package.
        torch.onnx.export(
            copy_for_export(network),
            (torch.zeros(1, *input_spec.shape),),
            buffer,  # type: ignore[arg-type]
            input_names=["image"],
            output_names=["logits"],
            opset_version=OPSET,
            dynamo=False,
        )
    return buffer.getvalue()


def _decompose_adaptive_pool(reduction: Callable[..., Tensor], x: Tensor, output_size: Any, **_unused: bool) -> Tensor:
    output_sizes = [output_size] * 2 if isinstance(output_size, int) else output_size
    for axis, size in zip((2, 3), output_sizes, strict=True):
        if size is not None:
            windows = compute_adaptive_pool_windows(int(x.shape[axis]), int(size))
            x = torch.cat([reduction(x.narrow(axis, start, end - start), axis, True) for start, end in windows], axis)
    return x


def _decompose_channel_shuffle(x: Tensor, groups: int) -> Tensor:
    return x.reshape(1, groups, int(x.shape[1]) // groups, -1).transpose(1, 2).reshape(x.shape)


def _decompose_squeeze(
    x: Tensor, dim: int | Sequence[int] | None = None, *other_axes: int, axis: int | None = None
) -> Tensor:
    """Squeeze with a reshape.

    The exporter's own squeeze accepts only one axis per call, and writes an If node for an axis of unknown size.
    """
    dim = axis if dim is None else dim
    axes = range(x.ndim) if dim is None else [dim, *other_axes] if isinstance(dim, int) else dim
    removed_axes = {index % x.ndim for index in axes} if x.ndim else set()
    return x.reshape([int(size) for index, size in enumerate(x.shape) if size != 1 or index not in removed_axes])


# An equivalent of each function that the exporter does not fully support.
DECOMPOSITIONS: dict[Any, Callable[..., Tensor]] = {
    functional.adaptive_avg_pool2d: partial(_decompose_adaptive_pool, torch.mean),
    functional.adaptive_max_pool2d: partial(_decompose_adaptive_pool, torch.amax),
    torch.channel_shuffle: _decompose_channel_shuffle,
    Tensor.mT.__get__: lambda x: x.transpose(-2, -1),  # type: ignore[attr-defined]
    functional.threshold: lambda x, threshold, value, inplace=False: torch.where(x > threshold, x, value),
    torch.squeeze: _decompose_squeeze,
    Tensor.squeeze: _decompose_squeeze,
}


class _DecompositionMode(TorchFunctionMode):
    """Applies `DECOMPOSITIONS`. Like any `TorchFunctionMode`, it also disables PyTorch's fused attention kernels."""

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        return DECOMPOSITIONS.get(function, function)(*arguments, **keywords or {})
