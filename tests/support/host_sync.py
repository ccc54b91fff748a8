"""Detects, without a GPU, the operations that a CUDA graph cannot capture."""

from contextlib import ExitStack, contextmanager
from functools import partial
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode

aten = torch.ops.aten
# On a CPU tensor, these methods dispatch no operator. They are patched, because `backward` suspends a
# TorchFunctionMode.
HOST_READ_METHODS = ("tolist", "numpy", "cpu")
# `lift_fresh` marks a tensor that is built from host data, as by `torch.tensor`, `new_tensor` or `from_numpy`. The
# others read an error code or their probabilities on the host.
SYNCHRONIZING_OPERATORS = (aten.lift_fresh, aten._linalg_check_errors, aten.multinomial)
INDEXING_OPERATORS = (aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_)
DATA_DEPENDENT_TAGS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


class HostSynchronizationError(AssertionError):
    pass


@contextmanager
def forbid_host_synchronization():
    """Raise HostSynchronizationError at any operation that would transfer data between a GPU and the host.

    `constant.to(device)` is a no-op on the CPU. To detect that too, run the code on the `meta` device.
    """
    with ExitStack() as stack:
        for name in HOST_READ_METHODS:
            stack.enter_context(mock.patch.object(torch.Tensor, name, partial(_reject_operation, f"Tensor.{name}")))
        stack.enter_context(_SynchronizationDetector())
        yield


class _SynchronizationDetector(TorchDispatchMode):
    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if _is_synchronizing(operator, args, kwargs or {}):
            _reject_operation(operator)
        return operator(*args, **(kwargs or {}))


def _is_synchronizing(operator, args, kwargs):
    if operator.overloadpacket in INDEXING_OPERATORS:
        return any(
            index.dtype == torch.bool or index.device != args[0].device for index in args[1] if index is not None
        )
    if operator is aten._to_copy.default:
        return kwargs.get("device", args[0].device) != args[0].device
    if operator is aten.copy_.default:
        return args[0].device != args[1].device
    if kwargs.get("output_size") is not None:
        return False
    return operator.overloadpacket in SYNCHRONIZING_OPERATORS or not DATA_DEPENDENT_TAGS.isdisjoint(operator.tags)


def _reject_operation(operation, *_args, **_kwargs):
    raise HostSynchronizationError(f"{operation} would transfer data between a GPU and the host.")
