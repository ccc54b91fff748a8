"""Exports the integer graph as int8.onnx, in ONNX's quantize-dequantize (QDQ) format.

The file has the integers and scales of the .tflite model. Each operator runs in float, between a DequantizeLinear and
a QuantizeLinear node. float.onnx, which is mentioned below, is the export of the same network before quantization.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from firmware_gen.tflite.graph import RELU, RELU6, Graph, Operator, Tensor
from firmware_gen.tflite.supported_operators import get_data_inputs
from firmware_gen.utils.arrays import Array

# int16 tensors are exported as float. Quantizing them would need opset 21, and at that opset ONNX Runtime's optimizer
# breaks int8 graphs.
OPSET = 19
IR_VERSION = 9
NHWC_TO_NCHW, NCHW_TO_NHWC = [0, 3, 1, 2], [0, 2, 3, 1]


def export_qdq_onnx(graph: Graph) -> bytes:
    """Return `graph` as a serialized ONNX model with the same input and output as float.onnx: `image` and `logits`."""
    builder = _OnnxBuilder()
    builder.define_tensor(graph.input, "image")
    for operator in replace(graph, outputs=graph.outputs[:1]).prune_dead_operators().operators:
        inputs = map(builder.read_tensor, get_data_inputs(operator))
        value = CONVERTERS[operator.kind](builder, operator, *inputs)
        builder.define_tensor(operator.output, _add_fused_activation(builder, operator, value))
    builder.add_node("Identity", builder.read_tensor(graph.outputs[0]), output="logits")
    image, logits = (
        helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, tensor.shape)
        for name, tensor in (("image", graph.input), ("logits", graph.outputs[0]))
    )
    onnx_graph = helper.make_graph(builder.nodes, "int8", [image], [logits], builder.initializers)
    model = helper.make_model(onnx_graph, opset_imports=[helper.make_opsetid("", OPSET)], ir_version=IR_VERSION)
    onnx.checker.check_model(model)
    return bytes(model.SerializeToString())


class _OnnxBuilder:
    """Collects ONNX nodes and initializers. Its methods take and return the names of ONNX values."""

    def __init__(self) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.initializers: list[onnx.TensorProto] = []
        self._dequantized_names: dict[Tensor, str] = {}

    def add_constant(self, values: Array) -> str:
        self.initializers.append(numpy_helper.from_array(np.asarray(values), f"constant{len(self.initializers)}"))
        return str(self.initializers[-1].name)

    def add_int64_constant(self, values: object) -> str:
        return self.add_constant(np.array(values, np.int64))

    def add_qparams(self, tensor: Tensor) -> tuple[str, str]:
        """Add the scale and the zero point of `tensor` as constants."""
        return self.add_constant(np.array(tensor.scale)), self.add_constant(np.array(tensor.zero_point, tensor.dtype))

    def add_node(self, op_type: str, *inputs: str, output: str | None = None, **attributes: Any) -> str:
        output = output or f"value{len(self.nodes)}"
        self.nodes.append(helper.make_node(op_type, inputs, [output], **attributes))
        return output

    def add_per_channel_constant(self, values: Array, tensor: Tensor) -> str:
        """Add the integers `values`, dequantized along axis 0 with the per-channel scales of `tensor`."""
        inputs = values, tensor.scales, tensor.zero_points.astype(values.dtype)
        return self.add_node("DequantizeLinear", *map(self.add_constant, inputs), axis=0)

    def define_tensor(self, tensor: Tensor, value: str) -> None:
        """Record the float `value` as the contents of `tensor`. An int8 tensor gets a pair of QDQ nodes."""
        if tensor.dtype == np.int8:
            qparams = self.add_qparams(tensor)
            quantized = self.add_node("QuantizeLinear", value, *qparams, output=f"{tensor.name}/quantized")
            value = self.add_node("DequantizeLinear", quantized, *qparams)
        self._dequantized_names[tensor] = value

    def read_tensor(self, tensor: Tensor) -> str:
        """Return the dequantized value of `tensor`. The tensor must be a constant, or defined by `define_tensor`."""
        if tensor.data is None:
            return self._dequantized_names[tensor]
        constant = self.add_constant(tensor.data)
        return (
            self.add_node("DequantizeLinear", constant, *self.add_qparams(tensor)) if len(tensor.scales) else constant
        )


def _add_fused_activation(builder: _OnnxBuilder, operator: Operator, x: str) -> str:
    activation = operator.options.get("fusedActivationFunction")
    if activation == RELU6:
        return builder.add_node("Clip", x, *(builder.add_constant(np.array(bound, np.float32)) for bound in (0, 6)))
    return builder.add_node("Relu", x) if activation == RELU else x


def _convert_convolution(builder: _OnnxBuilder, operator: Operator, x: str) -> str:
    _, weights, bias = operator.inputs
    options, is_depthwise = operator.options, operator.kind == "DEPTHWISE_CONV_2D"
    dilations = [options["dilationHFactor"], options["dilationWFactor"]]
    dilated_kernel = [dilation * (size - 1) + 1 for dilation, size in zip(dilations, weights.shape[1:3], strict=True)]
    oihw_weights = weights.values.transpose((3, 0, 1, 2) if is_depthwise else (0, 3, 1, 2))
    output = builder.add_node(
        "Conv",
        builder.add_node("Transpose", x, perm=NHWC_TO_NCHW),
        builder.add_per_channel_constant(oihw_weights, weights),
        builder.add_per_channel_constant(bias.values, bias),
        strides=[options["strideH"], options["strideW"]],
        dilations=dilations,
        pads=_compute_pads(operator, dilated_kernel),
        group=operator.inputs[0].shape[3] // (1 if is_depthwise else weights.shape[3]),
    )
    return builder.add_node("Transpose", output, perm=NCHW_TO_NHWC)


def _convert_pool(builder: _OnnxBuilder, operator: Operator, x: str) -> str:
    options = operator.options
    kernel_size = [options["filterHeight"], options["filterWidth"]]
    output = builder.add_node(
        "MaxPool" if operator.kind == "MAX_POOL_2D" else "AveragePool",
        builder.add_node("Transpose", x, perm=NHWC_TO_NCHW),
        kernel_shape=kernel_size,
        strides=[options["strideH"], options["strideW"]],
        pads=_compute_pads(operator, kernel_size),
    )
    return builder.add_node("Transpose", output, perm=NCHW_TO_NHWC)


def _compute_pads(operator: Operator, kernel_size: list[int]) -> list[int]:
    """Return the implicit padding of `operator` as [top, left, bottom, right]. `kernel_size` includes any dilation."""
    strides = operator.options["strideH"], operator.options["strideW"]
    axes = zip(operator.inputs[0].shape[1:3], operator.output.shape[1:3], strides, kernel_size, strict=True)
    totals = [
        max(0, (output_size - 1) * stride + kernel - input_size) for input_size, output_size, stride, kernel in axes
    ]
    return [total // 2 for total in totals] + [total - total // 2 for total in totals]


def _convert_concatenation(builder: _OnnxBuilder, operator: Operator, *inputs: str) -> str:
    return builder.add_node("Concat", *inputs, axis=operator.options["axis"])


def _convert_gather(builder: _OnnxBuilder, operator: Operator, indices: str) -> str:
    return builder.add_node("Gather", builder.read_tensor(operator.inputs[0]), indices)


def _convert_leaky_relu(builder: _OnnxBuilder, operator: Operator, x: str) -> str:
    return builder.add_node("LeakyRelu", x, alpha=operator.options["alpha"])


def _convert_pad(builder: _OnnxBuilder, operator: Operator, x: str) -> str:
    pad_widths, *pad_value = operator.inputs[1:]
    pads = builder.add_int64_constant(pad_widths.values.T.ravel())
    return builder.add_node("Pad", x, pads, *map(builder.read_tensor, pad_value))


def _convert_reduction(builder: _OnnxBuilder, operator: Operator, x: str) -> str:
    axes = builder.add_int64_constant(operator.inputs[1].values)
    return builder.add_node(f"Reduce{operator.kind.title()}", x, axes, keepdims=int(operator.options["keepDims"]))


def _convert_reshape(builder: _OnnxBuilder, operator: Operator, x: str) -> str:
    return builder.add_node("Reshape", x, builder.add_int64_constant(operator.output.shape))


def _convert_slice(builder: _OnnxBuilder, operator: Operator, x: str) -> str:
    begin = operator.inputs[1].values
    return builder.add_node("Slice", x, *map(builder.add_int64_constant, (begin, begin + operator.output.shape)))


def _convert_strided_slice(builder: _OnnxBuilder, operator: Operator, x: str) -> str:
    begin, end, strides = (builder.add_int64_constant(tensor.values) for tensor in operator.inputs[1:])
    axes = builder.add_int64_constant(range(len(operator.output.shape)))
    return builder.add_node("Slice", x, begin, end, axes, strides)


def _convert_cast(builder: _OnnxBuilder, operator: Operator, x: str) -> str:
    """CAST reads the stored integers of its input, so the dequantized value is quantized again."""
    integers = builder.add_node("QuantizeLinear", x, *builder.add_qparams(operator.inputs[0]))
    return builder.add_node("Cast", integers, to=onnx.TensorProto.INT32)


def _convert_softmax(builder: _OnnxBuilder, operator: Operator, x: str) -> str:
    beta = builder.add_constant(np.array(operator.options["beta"], np.float32))
    return builder.add_node("Softmax", builder.add_node("Mul", x, beta), axis=-1)


def _convert_transpose(builder: _OnnxBuilder, operator: Operator, x: str) -> str:
    return builder.add_node("Transpose", x, perm=operator.inputs[1].values.tolist())


def _make_direct_converter(op_type: str, **attributes: Any) -> Callable[..., str]:
    """Return the converter for an operator that is one ONNX node with the same inputs and fixed `attributes`."""
    return lambda builder, _operator, *inputs: builder.add_node(op_type, *inputs, **attributes)


# Each converter takes the builder, the operator and its dequantized data inputs, and returns its float output.
CONVERTERS: dict[str, Callable[..., str]] = {
    "ADD": _make_direct_converter("Add"),
    "AVERAGE_POOL_2D": _convert_pool,
    "BATCH_MATMUL": _make_direct_converter("MatMul"),
    "CAST": _convert_cast,
    "CONCATENATION": _convert_concatenation,
    "CONV_2D": _convert_convolution,
    "DEPTHWISE_CONV_2D": _convert_convolution,
    "GATHER": _convert_gather,
    "HARD_SWISH": _make_direct_converter("HardSwish"),
    "L2_NORMALIZATION": _make_direct_converter("LpNormalization", axis=-1, p=2),
    "LEAKY_RELU": _convert_leaky_relu,
    "LOGISTIC": _make_direct_converter("Sigmoid"),
    "MAX_POOL_2D": _convert_pool,
    "MEAN": _convert_reduction,
    "MUL": _make_direct_converter("Mul"),
    "PAD": _convert_pad,
    "PADV2": _convert_pad,
    "QUANTIZE": _make_direct_converter("Identity"),
    "RELU": _make_direct_converter("Relu"),
    "RESHAPE": _convert_reshape,
    "SLICE": _convert_slice,
    "SOFTMAX": _convert_softmax,
    "STRIDED_SLICE": _convert_strided_slice,
    "SUB": _make_direct_converter("Sub"),
    "SUM": _convert_reduction,
    "TANH": _make_direct_converter("Tanh"),
    "TRANSPOSE": _convert_transpose,
}
