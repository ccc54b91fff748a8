"""Compares each stage of the export with the PyTorch network, and names the first node that differs.

The stages are the traced graph of ATen calls, the lowered graph of exportable nodes, the optimized graph, and
float.onnx. All are evaluated without quantization.
"""

from collections.abc import Callable, Iterable
from contextlib import ExitStack
from functools import cache, partial
from typing import NoReturn

import onnx
import torch
from torch import Tensor, nn

from firmware_gen.imaging.input_spec import InputSpec
from firmware_gen.utils.errors import InputError
from qat.export.float_onnx import export_float_onnx
from qat.models.probing import compute_relative_error, describe_exception, run_onnx_model
from qat.quantization.activations import UnaryOp
from qat.quantization.convolution import ConvNode
from qat.quantization.lowering import lower_calls
from qat.quantization.network import QuantizedNetwork
from qat.quantization.nodes import Node
from qat.quantization.quantizers import ActivationQuantizer
from qat.quantization.rules.attention import is_long_softmax
from qat.quantization.tracing import Call, trace_with_values
from qat.quantization.views import View

# All errors are relative RMS errors. This limit allows for the floating-point rounding that folding layers changes.
MAX_LOGITS_ERROR = 0.002
# Replaces MAX_LOGITS_ERROR if the export drops a LayerNorm's small epsilon. int8 quantization causes a similar error.
MAX_EPSILON_ERROR = 0.03
# The limit for each node. A small LayerScale factor can hide a node's error from the logits until training increases
# that factor.
MAX_NODE_ERROR = 0.1
# A tensor with a smaller RMS may be only the floating-point error of a subtraction.
MIN_NODE_RMS = 1e-4
# These operators are lowered together with their consumer, so they have no lowered value of their own to compare.
DEFERRED_OPERATORS = ("expand", "expand_as", "log_softmax")
IN_PLACE_WRITE_HINT = (
    "The usual cause is an in-place write to a slice of its input, as in `x[:, :4] *= 2`: compute the parts "
    "separately and join them with `torch.cat`. Another cause is the use of random numbers in evaluation mode."
)
DROPOUT_HINT = "This dropout is active in evaluation mode: pass `training=self.training`, or use `nn.Dropout`."
EPSILON_HINT = (
    "The variance of this LayerNorm's input is near its epsilon, and the export drops that epsilon. "
    "Use an epsilon of 1e-4 or more, which is exported."
)
HINTS = {"dropout": DROPOUT_HINT, "feature_dropout": DROPOUT_HINT, "layer_norm": EPSILON_HINT}


@torch.no_grad()
def require_equivalent_export(network: nn.Module, images: Tensor, model_name: str, bits: int) -> None:
    """Raise InputError if an export stage differs from `network` on `images`.

    `network` must be in evaluation mode, and `images` must hold at least two images.
    """
    check = _ExportCheck(network, images, model_name)
    check.check_lowering()
    check.check_tracing()
    check.check_batch_independence()
    check.check_rewrites(bits)
    check.check_float_onnx()


class _ExportCheck:
    def __init__(self, network: nn.Module, images: Tensor, model_name: str) -> None:
        self.network, self.images, self.model_name = network, images, model_name
        _, height, width, channels = images.shape
        self.image, self.input_spec = images[:1], InputSpec(height, width, channels)
        self.logits, self.module_outputs = _record_module_outputs(network, self.image)
        self.calls, self.values = trace_with_values(network, self.image)
        self.max_lowered_error = MAX_LOGITS_ERROR

    def raise_mismatch(self, stage: str, error: float, node_name: str, hint: str = "") -> NoReturn:
        raise InputError(
            f"{self.model_name} cannot be exported correctly: {stage} differs from the network by "
            f"{error:.1%} without quantization. The first node that differs is {node_name}. {hint}".rstrip()
        )

    def check_lowering(self) -> None:
        lowering = lower_calls(self.calls)
        evaluate_node = _make_evaluator(self.image)
        errors = {
            call: compute_relative_error(self.values[call], _read_view(view, evaluate_node(view.node)), MIN_NODE_RMS)
            for call, view in lowering.results.items()
            if isinstance(view, View) and call.op_name not in DEFERRED_OPERATORS and not is_long_softmax(call)
        }
        logits_error = _compute_logits_error(self.values[self.calls[-1]], evaluate_node(lowering.nodes[-1]))
        first_mismatch = next((call for call, error in errors.items() if error > MAX_LOGITS_ERROR), self.calls[-1])
        if first_mismatch.op_name == "layer_norm":
            self.max_lowered_error = MAX_EPSILON_ERROR
        if logits_error > self.max_lowered_error or max(errors.values()) > MAX_NODE_ERROR:
            error = max(logits_error, errors.get(first_mismatch, 0))
            self.raise_mismatch(
                "the lowered graph",
                error,
                _describe_call(first_mismatch),
                HINTS.get(first_mismatch.op_name, IN_PLACE_WRITE_HINT),
            )

    def check_tracing(self) -> None:
        if (error := _compute_logits_error(self.logits, self.values[self.calls[-1]])) <= MAX_LOGITS_ERROR:
            return

        def is_missing(name: str, output: Tensor) -> bool:
            values = [value for call, value in self.values.items() if f"{call.module_path}.".startswith(f"{name}.")]
            return bool(values) and not _contains_tensor(values, output)

        name = next((name for name, output in self.module_outputs if is_missing(name, output)), "")
        hint = "`forward` must not use random numbers, keep state between calls, or test whether it is being traced."
        self.raise_mismatch("the traced graph", error, self.describe_module(name), hint)

    def check_batch_independence(self) -> None:
        logits, module_outputs = _record_module_outputs(self.network, self.images)
        if (error := _compute_logits_error(self.logits, logits[:1])) <= MAX_LOGITS_ERROR:
            return
        names = (
            name
            for (name, single), (_, batched) in zip(self.module_outputs, module_outputs, strict=False)
            if single.shape[:1] == (1,) and compute_relative_error(single, batched[:1]) > MAX_LOGITS_ERROR
        )
        hint = "An operation in or before that node mixes the images of a batch, or depends on the batch size."
        self.raise_mismatch("the graph for one image", error, self.describe_module(next(names, "")), hint)

    def check_rewrites(self, bits: int) -> None:
        quantized = QuantizedNetwork(self.network, self.input_spec, bits)
        quantized.enable_fake_quant(False)
        if (error := _compute_logits_error(self.network(self.images), quantized(self.images))) > self.max_lowered_error:
            values = [value[:1] for _, value in quantized.run_nodes(self.images)]
            self.raise_mismatch("the optimized graph", error, _describe_call(self.find_first_missing_call(values)))

    def check_float_onnx(self) -> None:
        try:
            model = onnx.load_from_string(export_float_onnx(self.network, self.input_spec))
            (logits,) = run_onnx_model(model.SerializeToString(), self.image)
        except Exception as error:  # The exporter and ONNX Runtime raise many types.
            raise InputError(
                f"{self.model_name} cannot be written as float.onnx, which evaluation needs: "
                f"{describe_exception(error)}."
            ) from error
        if (logits_error := _compute_logits_error(self.logits, logits)) > MAX_LOGITS_ERROR:
            names = {name for node in model.graph.node for name in node.output} - {model.graph.output[0].name, ""}
            model.graph.output.extend(map(onnx.helper.make_empty_tensor_value_info, names))
            call = self.find_first_missing_call([self.image, *run_onnx_model(model.SerializeToString(), self.image)])
            self.raise_mismatch("float.onnx", logits_error, _describe_call(call))

    def find_first_missing_call(self, values: list[Tensor]) -> Call:
        """Return the first call whose value is not in `values`.

        A call does not count as missing if `values` has the value of a later call that depends on it. The two calls
        were then fused.
        """
        correct_calls: set[Call] = set()
        for call in reversed(self.calls):
            if call in correct_calls or (call in self.values and _contains_tensor(values, self.values[call])):
                correct_calls.update([call, *call.operands])
        return next((call for call in self.calls if call not in correct_calls), self.calls[-1])

    def describe_module(self, name: str) -> str:
        layer_type = type(self.network.get_submodule(name)).__name__
        return f"{name.partition('.')[2] or 'the output'} ({layer_type})"


def _describe_call(call: Call) -> str:
    return f"{call.name} ({call.module_type or call.op_name})"


def _compute_logits_error(expected: Tensor, actual: Tensor) -> float:
    """Return the relative error after subtracting each image's mean logit. The softmax ignores that mean."""
    return compute_relative_error(expected - expected.mean(1, keepdim=True), actual - actual.mean(1, keepdim=True))


def _contains_tensor(values: Iterable[Tensor], expected: Tensor) -> bool:
    """Return whether one of `values` has the elements of `expected`, in any layout."""
    elements = expected.flatten().sort().values
    return any(
        compute_relative_error(elements, value.flatten().sort().values) <= MAX_LOGITS_ERROR
        for value in values
        if value.numel() == expected.numel()
    )


def _record_module_outputs(network: nn.Module, images: Tensor) -> tuple[Tensor, list[tuple[str, Tensor]]]:
    """Return the logits, and each module's name and output in the order in which the modules return."""
    outputs: list[tuple[str, Tensor]] = []

    def record_output(name: str, _module: nn.Module, _inputs: object, output: object) -> None:
        if isinstance(output, Tensor):
            outputs.append((name, output.clone()))

    with ExitStack() as hooks:
        for name, module in network.named_modules():
            hooks.enter_context(module.register_forward_hook(partial(record_output, name)))
        return network(images.clone()), outputs


def _make_evaluator(image: Tensor) -> Callable[[Node], Tensor]:
    """Return a cached function that gives a lowered node's float value. Call it in graph order."""

    @cache
    def evaluate_node(node: Node) -> Tensor:
        inputs = [evaluate_node(source) for source in node.inputs] or [image]
        # Average pools and long-sequence attention apply fake quantization inside `compute`.
        for quantizer in node.modules():
            if isinstance(quantizer, ActivationQuantizer):
                quantizer.tensor_quant.observer_only = True
        if isinstance(node, ConvNode):
            return node.params.apply(inputs[0], node.params.weight, node.params.bias)
        return node.function(inputs[0]) if isinstance(node, UnaryOp) else node.compute(*inputs)

    return evaluate_node


def _read_view(view: View, node_value: Tensor) -> Tensor:
    sizes, strides = [dim.size for dim in view.dims], [dim.stride for dim in view.dims]
    return node_value.contiguous().as_strided(sizes, strides).reshape(view.shape)
