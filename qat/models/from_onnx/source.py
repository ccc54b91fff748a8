"""Loads an ONNX file, and describes its image input."""

from dataclasses import dataclass
from pathlib import Path

import onnx
from onnx.inliner import inline_local_functions

from firmware_gen.utils.errors import InputError
from qat.models.from_onnx.graph import get_attributes, get_opsets, sort_nodes

MIN_OPSET = 7
QUANTIZED_OPERATORS = ("QuantizeLinear", "DequantizeLinear", "DynamicQuantizeLinear", "QLinearConv", "ConvInteger")


@dataclass(frozen=True)
class ImageInput:
    """The graph's image input. A dimension that the file leaves dynamic is None."""

    name: str
    element_type: int
    channels_first: bool
    batch_size: int | None
    height: int | None
    width: int | None
    channel_count: int = 3

    @property
    def fixed_size(self) -> tuple[int, int] | None:
        """The (width, height), or None if both are dynamic. One dynamic axis gets the length of the other."""
        length = self.width or self.height
        return (self.width or length, self.height or length) if length else None


def load_model(path: str) -> onnx.ModelProto:
    """Return the model with its external weights loaded, its functions inlined and its nodes sorted."""
    if not Path(path).is_file():
        raise InputError(f"{path} does not exist.")
    try:
        model = onnx.load(path)
        if not model.graph.node:
            raise ValueError("it has no nodes")
        model = inline_local_functions(model) if model.functions else model
        sort_nodes(model.graph)
    except Exception as error:  # ONNX and Protocol Buffers have no common exception type.
        raise InputError(f"{path} is corrupt, or is not an ONNX file: {error}") from error
    if get_opsets(model).get("", 0) < MIN_OPSET:
        raise InputError(f"{path} is older than opset {MIN_OPSET}. Export it again.")
    if any(node.op_type in QUANTIZED_OPERATORS for node in model.graph.node):
        raise InputError(f"{path} is already quantized. Pass the float model that it was converted from.")
    return model


def get_image_input(model: onnx.ModelProto, path: str) -> ImageInput:
    initializer_names = {tensor.name for tensor in model.graph.initializer}
    inputs = [value for value in model.graph.input if value.name not in initializer_names]
    if len(inputs) != 1 or len(model.graph.output) != 1:
        input_names, output_names = ([value.name for value in values] for values in (inputs, model.graph.output))
        raise InputError(
            f"{path} has the inputs {input_names} and the outputs {output_names}. A classifier has one of each."
        )
    tensor_type = inputs[0].type.tensor_type
    # A dynamic dimension has a name, no value, or the value -1.
    shape = [dimension.dim_value if dimension.dim_value > 0 else None for dimension in tensor_type.shape.dim]
    channel_axis = _find_channel_axis(model.graph, shape) if len(shape) == 4 else None
    if channel_axis is None or tensor_type.elem_type not in (onnx.TensorProto.FLOAT, onnx.TensorProto.FLOAT16):
        type_name = onnx.TensorProto.DataType.Name(tensor_type.elem_type).lower()
        raise InputError(
            f"{path} takes {type_name} [{', '.join(str(size or '?') for size in shape)}]. "
            "It must take a float32 RGB or grayscale image, as in [1, 3, 224, 224] or [1, 1, 96, 96]."
        )
    batch_size, height, width = (size for axis, size in enumerate(shape) if axis != channel_axis)
    channel_count = shape[channel_axis] or _find_stem_channel_count(model.graph)
    return ImageInput(
        inputs[0].name, tensor_type.elem_type, channel_axis == 1, batch_size, height, width, channel_count
    )


def _find_channel_axis(graph: onnx.GraphProto, shape: list[int | None]) -> int | None:
    """Return 1 or 3, or None if the input has neither three channels nor one."""
    for channel_count in (3, 1):
        if channel_count in (shape[1], shape[3]):
            return 1 if shape[1] == channel_count else 3
    # The channel count may be dynamic, as in Hugging Face's exports. Conv takes NCHW, so NHWC needs a Transpose first.
    node = next((node for node in graph.node if node.op_type in ("Conv", "Transpose")), None)
    if node is None:
        return None
    axis = 3 if get_attributes(node).get("perm") == [0, 3, 1, 2] else 1
    return axis if shape[axis] is None else None


def _find_stem_channel_count(graph: onnx.GraphProto) -> int:
    """Return the channel count of an input whose channel axis is dynamic: 1 if the first Conv takes 1, and else 3."""
    stem = next((node for node in graph.node if node.op_type == "Conv"), None)
    weight = next((tensor for tensor in graph.initializer if stem and tensor.name in stem.input[1:2]), None)
    return 1 if stem and weight and list(weight.dims[1:2]) == [1] and get_attributes(stem).get("group", 1) == 1 else 3
