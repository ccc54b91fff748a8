"""ONNX operators without weights, as PyTorch functions of one image's tensors.

A builder takes a node's attributes and returns the function that computes the node. That function takes a tensor for
each input that depends on the image, and a NumPy array for each constant or shape. An unsupported variant raises
NotImplementedError.

`attributes.export_batch_size` is the batch size that the file was exported with. Shape constants in the file can
include that size, so some functions remove it.
"""

import math
import operator
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from firmware_gen.utils.arrays import Array
from qat.models.from_onnx.attributes import NodeAttributes
from qat.models.from_onnx.fusion import STANDARDIZATION
from qat.models.from_onnx.graph import FLOAT_TYPES
from qat.models.from_onnx.pooling import build_pool

type Function = Callable[..., Any]
type Builder = Callable[[NodeAttributes], Function]

# The default attributes of ONNX's Selu, which are also the constants of PyTorch's `selu`.
SELU_ALPHA, SELU_GAMMA = 1.6732632423543772, 1.0507009873554805


def _convert_to_tensors(values: Sequence[Any]) -> list[Tensor]:
    device = next(value.device for value in values if isinstance(value, Tensor))
    return [
        value if isinstance(value, Tensor) else torch.tensor(value, dtype=torch.float32, device=device)
        for value in values
        if value is not None
    ]


def _wrap_function(function: Function) -> Builder:
    """Return a builder for an operator that has no attributes. Its constant inputs are converted to tensors."""
    return lambda _attributes: lambda *values: function(*_convert_to_tensors(values))


def _build_scalar_clamp(clamp: Function, _attributes: NodeAttributes) -> Function:
    """Build Max or Min of a tensor and a scalar, which is how TensorFlow's exporter writes ReLU6."""

    def apply_bounds(*values: Any) -> Tensor:
        x, *bounds = sorted(values, key=lambda value: not isinstance(value, Tensor))
        if any(isinstance(bound, Tensor) or bound.size > 1 for bound in bounds):
            raise NotImplementedError("it must compare a tensor with a scalar constant")
        clamped: Tensor = reduce(clamp, (bound.item() for bound in bounds), x)
        return clamped

    return apply_bounds


def _build_clip(attributes: NodeAttributes) -> Function:
    def clip(x: Tensor, minimum: Array | None = None, maximum: Array | None = None) -> Tensor:
        inputs = {"min": minimum, "max": maximum}
        bounds = [attributes.get(name) if bound is None else bound.item() for name, bound in inputs.items()]
        return x if bounds == [None, None] else x.clamp(*bounds)

    return clip


def _build_hard_sigmoid(attributes: NodeAttributes) -> Function:
    slope, offset = attributes.get("alpha", 0.2), attributes.get("beta", 0.5)
    if math.isclose(slope, 1 / 6, rel_tol=1e-6) and offset == 0.5:
        return functional.hardsigmoid
    return lambda x: (x * slope + offset).clamp(0, 1)


def _build_selu(attributes: NodeAttributes) -> Function:
    alpha, gamma = attributes.get("alpha", SELU_ALPHA), attributes.get("gamma", SELU_GAMMA)
    if np.allclose([alpha, gamma], [SELU_ALPHA, SELU_GAMMA], rtol=1e-6):
        return functional.selu
    return lambda x: functional.elu(x, alpha) * gamma


def _build_swish(attributes: NodeAttributes) -> Function:
    alpha = attributes.get("alpha", 1.0)
    return functional.silu if alpha == 1 else lambda x: x * (x * alpha).sigmoid()


def _build_dropout(_attributes: NodeAttributes) -> Function:
    def dropout(x: Tensor, ratio: Array | None = None, training_mode: Array | None = None) -> Tensor:
        if training_mode and (ratio is None or ratio):
            raise NotImplementedError("it was exported in training mode")
        return x

    return dropout


def _build_cast(attributes: NodeAttributes) -> Function:
    if attributes.get("to") not in FLOAT_TYPES:
        raise NotImplementedError("it converts to a type that is not float16, float32 or float64")
    return lambda x: x


def _raise_to_power(x: Tensor, exponent: Array) -> Tensor:
    if exponent.size != 1:
        raise NotImplementedError("its exponent must be a scalar")
    power: Tensor = x ** exponent.item()
    return power


def _build_reduction(function: Function, attributes: NodeAttributes) -> Function:
    def apply_reduction(x: Tensor, axes_input: Array | None = None) -> Any:
        axes = attributes.resolve("axes", axes_input)
        if not axes and attributes.get("noop_with_empty_axes"):
            return x
        return function(x, axes or list(range(x.ndim)), bool(attributes.get("keepdims", 1)))

    return apply_reduction


def _build_gemm(attributes: NodeAttributes) -> Function:
    def gemm(*values: Any) -> Tensor:
        left, right, *addends = _convert_to_tensors(values)
        left = left.transpose(-1, -2) if attributes.get("transA") and left.ndim > 1 else left
        product = left @ (right.t() if attributes.get("transB") else right)
        product = product if attributes.get("alpha", 1) == 1 else product * attributes.get("alpha")
        return product + addends[0] * attributes.get("beta", 1) if addends else product

    return gemm


def _build_softmax(attributes: NodeAttributes) -> Function:
    if attributes.opset >= 13:
        return lambda x: x.softmax(attributes.get("axis", -1))
    return lambda x: x.flatten(attributes.get("axis", 1)).softmax(-1).reshape(x.shape)


def _build_attention(attributes: NodeAttributes) -> Function:
    supported_names = ("scale", "q_num_heads", "kv_num_heads", "softmax_precision", "qk_matmul_output_mode")
    defaults = {"is_causal": 0, "softcap": 0, "left_window_size": -1, "right_window_size": -1}
    for name, value in attributes.values.items():
        if name not in supported_names and value != defaults.get(name):
            raise NotImplementedError(f"its attribute {name}={value} is not supported")

    def attend(*values: Any) -> Tensor:
        query, key, value, *other_inputs = _convert_to_tensors(values)
        if other_inputs or query.ndim != 4 or query.shape[1] != key.shape[1]:
            raise NotImplementedError("it must take only a 4-D query, key and value with equal head counts")
        scale: float = attributes.get("scale", int(query.shape[-1]) ** -0.5)
        return (query * scale @ key.transpose(-1, -2)).softmax(-1) @ value

    return attend


def _build_standardization(attributes: NodeAttributes) -> Function:
    def standardize(x: Tensor) -> Tensor:
        if attributes.get("rank", x.ndim) != x.ndim:
            raise NotImplementedError("it normalizes over more than one axis")
        x = x.transpose(attributes.get("axis"), -1)
        x = functional.layer_norm(x, [int(x.shape[-1])], eps=attributes.get("epsilon"))
        return x.transpose(attributes.get("axis"), -1)

    return standardize


def _get_shape(x: Tensor) -> list[int]:
    """Return the shape as Python integers. While `torch.onnx.export` traces, the elements of `x.shape` are tensors."""
    return list(map(int, x.shape))


def _build_shape(attributes: NodeAttributes) -> Function:
    return lambda x: np.array(_get_shape(x), np.int64)[attributes.get("start") : attributes.get("end")]


def _build_reshape(attributes: NodeAttributes) -> Function:
    def reshape(x: Tensor, shape: Array) -> Tensor:
        sizes = shape.tolist()
        if not attributes.get("allowzero"):
            sizes = [size or int(x.shape[axis]) for axis, size in enumerate(sizes)]
        if attributes.export_batch_size > 1:
            sizes = _remove_export_batch(sizes, _get_shape(x), attributes.export_batch_size)
        # A target of [1, N] becomes [1, -1], because N can be the class count of a classifier that has been replaced.
        return x.reshape([1, -1] if len(sizes) == 2 and sizes[0] == 1 else sizes)

    return reshape


def _remove_export_batch(sizes: list[int], input_shape: list[int], batch_size: int) -> list[int]:
    """Return a Reshape's target for one image, given `sizes` for `batch_size` images.

    The file does not say which axis holds the batch. If this function chooses the wrong axis, the import fails later,
    when the network is compared with ONNX Runtime.
    """
    if math.prod(sizes) == math.prod(input_shape) or (-1 in sizes and sizes[0] in (-1, 1)):
        return sizes
    axes = [axis for axis, size in enumerate(sizes) if size % batch_size == 0]
    # Skip leading axes that are the same as the input's, such as the token axis of [tokens, batch * heads, width].
    axis = min(axes, key=lambda axis: sizes[: axis + 1] == input_shape[: axis + 1], default=None)
    return [size // batch_size if index == axis else size for index, size in enumerate(sizes)]


def _build_flatten(attributes: NodeAttributes) -> Function:
    return lambda x: x.reshape(math.prod(_get_shape(x)[: attributes.get("axis", 1)]), -1)


def _build_squeeze(attributes: NodeAttributes) -> Function:
    def squeeze(x: Tensor, axes_input: Array | None = None) -> Tensor:
        shape = _get_shape(x)
        # A batch axis that was longer than 1 at export is not squeezed.
        unit_axes = [axis for axis in range(attributes.export_batch_size > 1, x.ndim) if shape[axis] == 1]
        axes = {axis % x.ndim for axis in attributes.resolve("axes", axes_input) or unit_axes}
        return x.reshape([size for axis, size in enumerate(shape) if axis not in axes])

    return squeeze


def _build_unsqueeze(attributes: NodeAttributes) -> Function:
    def unsqueeze(x: Tensor, axes_input: Array | None = None) -> Tensor:
        axes = np.ravel(attributes.resolve("axes", axes_input)).tolist()
        return reduce(torch.unsqueeze, sorted(axis % (x.ndim + len(axes)) for axis in axes), x)

    return unsqueeze


def _build_transpose(attributes: NodeAttributes) -> Function:
    return lambda x: x.permute(attributes.get("perm") or list(reversed(range(x.ndim))))


def _expand(x: Tensor, shape: Array) -> Tensor:
    return x.expand(np.broadcast_shapes(tuple(_get_shape(x)), tuple(shape.tolist())))


def _select_indices(x: Tensor, axis: int, indices: Sequence[int]) -> Tensor:
    size = int(x.shape[axis])
    return x.index_select(axis, torch.tensor([index % size for index in indices], dtype=torch.int64, device=x.device))


def _build_slice(attributes: NodeAttributes) -> Function:
    def take_slice(x: Tensor, *inputs: Array | None) -> Tensor:
        names = "starts", "ends", "axes", "steps"
        starts, ends, axes, steps = map(attributes.resolve, names, [*inputs, *[None] * len(names)], strict=False)
        for index, axis in enumerate(axes or range(len(starts))):
            size, step = int(x.shape[axis]), steps[index] if steps else 1
            start, end, _ = slice(max(starts[index], -size), ends[index], step).indices(size)
            if step < 0:
                x = _select_indices(x, axis, range(start, end, step))
            else:
                x = x[(*[slice(None)] * (axis % x.ndim), slice(start, end, step))]
        return x

    return take_slice


def _build_gather(attributes: NodeAttributes) -> Function:
    def gather(x: Tensor, indices: Array) -> Tensor:
        axis, shape = attributes.get("axis", 0) % x.ndim, _get_shape(x)
        selected = _select_indices(x, axis, indices.ravel().tolist())
        return selected.reshape([*shape[:axis], *indices.shape, *shape[axis + 1 :]])

    return gather


def _build_split(attributes: NodeAttributes) -> Function:
    def split(x: Tensor, sizes_input: Array | None = None) -> Sequence[Tensor]:
        axis, sizes = attributes.get("axis", 0), attributes.resolve("split", sizes_input)
        return torch.split(x, sizes, axis) if sizes else x.chunk(attributes.output_count, axis)

    return split


def _build_concat(attributes: NodeAttributes) -> Function:
    def concatenate(*values: Any) -> Tensor:
        axis, parts = attributes.get("axis"), _convert_to_tensors(values)
        # An exporter repeats a class token for each image of a fixed batch.
        if attributes.export_batch_size > 1 and axis % parts[0].ndim:
            parts = [part[: min(map(len, parts))] for part in parts]
        return torch.cat(parts, axis)

    return concatenate


def _build_pad(attributes: NodeAttributes) -> Function:
    if attributes.get("mode", "constant") != "constant":
        raise NotImplementedError("only padding with zeros is supported")

    def pad(x: Tensor, pads: Array | None = None, value: Array | None = None, axes: Array | None = None) -> Tensor:
        widths, padded_axes = attributes.resolve("pads", pads), attributes.resolve("axes", axes, range(x.ndim))
        by_axis = {axis % x.ndim: widths[index :: len(padded_axes)] for index, axis in enumerate(padded_axes)}
        flat_widths = [width for axis in reversed(range(x.ndim)) for width in by_axis.get(axis, (0, 0))]
        return functional.pad(x, flat_widths, value=attributes.get("value", 0) if value is None else value.item())

    return pad


def _build_resize(attributes: NodeAttributes) -> Function:
    """Support only a Resize that keeps the size. Keras exports one for a Resizing layer that changes nothing."""

    def resize(x: Tensor, *inputs: Array | None) -> Tensor:
        # Opset 10 has no region of interest.
        scales, sizes = [*inputs[attributes.opset >= 11 :], None, None][:2]
        shape = [_get_shape(x)[axis] for axis in attributes.get("axes", range(x.ndim))]
        if sizes is not None and sizes.size:
            is_identity = _remove_export_batch(sizes.tolist(), shape, attributes.export_batch_size) == shape
        else:
            is_identity = scales is not None and bool((scales == 1).all())
        if not is_identity or attributes.get("coordinate_transformation_mode") == "tf_crop_and_resize":
            raise NotImplementedError(f"it changes the size of its input, {_get_shape(x)}, which has no int8 lowering")
        return x

    return resize


def _build_space_to_depth(attributes: NodeAttributes) -> Function:
    def space_to_depth(x: Tensor) -> Tensor:
        (image_count, channels, height, width), block = _get_shape(x), attributes.get("blocksize")
        blocks = x.reshape(image_count, channels, height // block, block, width // block, block)
        order = (0, 1, 3, 5, 2, 4) if attributes.get("mode") == "CRD" else (0, 3, 5, 1, 2, 4)
        return blocks.permute(order).reshape(image_count, -1, height // block, width // block)

    return space_to_depth


# These operators treat the entries along the first axis independently, so a batch can be stacked along that axis.
BATCH_INDEPENDENT_OPERATORS: dict[str, Builder] = {
    "Abs": _wrap_function(torch.abs),
    "AveragePool": partial(build_pool, is_average=True),
    "Cast": _build_cast,
    "Celu": lambda attributes: partial(functional.celu, alpha=attributes.get("alpha", 1.0)),
    "Clip": _build_clip,
    "Dropout": _build_dropout,
    "Elu": lambda attributes: partial(functional.elu, alpha=attributes.get("alpha", 1.0)),
    "Erf": _wrap_function(torch.erf),
    "Gelu": lambda attributes: partial(functional.gelu, approximate=attributes.get("approximate", "none")),
    "GlobalAveragePool": _wrap_function(lambda x: x.mean(list(range(2, x.ndim)), keepdim=True)),
    "GlobalMaxPool": _wrap_function(lambda x: x.amax(list(range(2, x.ndim)), keepdim=True)),
    "HardSigmoid": _build_hard_sigmoid,
    "HardSwish": _wrap_function(functional.hardswish),
    "Identity": _wrap_function(lambda x: x),
    "LeakyRelu": lambda attributes: partial(functional.leaky_relu, negative_slope=attributes.get("alpha", 0.01)),
    "MaxPool": partial(build_pool, is_average=False),
    "Mish": _wrap_function(functional.mish),
    "Neg": _wrap_function(torch.neg),
    "Pow": lambda _attributes: _raise_to_power,
    "Relu": _wrap_function(torch.relu),
    "Selu": _build_selu,
    "Sigmoid": _wrap_function(torch.sigmoid),
    "Softplus": _wrap_function(functional.softplus),
    "Swish": _build_swish,
    "Tanh": _wrap_function(torch.tanh),
}
# Any input of these operators may depend on the image. For all other operators, only the first input may.
MULTI_INPUT_OPERATORS: dict[str, Builder] = {
    "Add": _wrap_function(operator.add),
    "Attention": _build_attention,
    "Concat": _build_concat,
    "Div": _wrap_function(operator.truediv),
    "Gemm": _build_gemm,
    "MatMul": _wrap_function(torch.matmul),
    "Max": partial(_build_scalar_clamp, torch.clamp_min),
    "Mean": _wrap_function(lambda *terms: reduce(operator.add, terms) / len(terms)),
    "Min": partial(_build_scalar_clamp, torch.clamp_max),
    "Mul": _wrap_function(operator.mul),
    "PRelu": _wrap_function(lambda x, slopes: x.relu() - slopes * (-x).relu()),
    "Sub": _wrap_function(operator.sub),
    "Sum": _wrap_function(lambda *terms: reduce(operator.add, terms)),
}
# These operators return NumPy arrays, which are the same for every image.
SHAPE_OPERATORS: dict[str, Builder] = {
    "Shape": _build_shape,
    "Size": lambda _attributes: lambda x: np.array(math.prod(_get_shape(x)), np.int64),
}
OPERATORS: dict[str, Builder] = {
    **BATCH_INDEPENDENT_OPERATORS,
    **MULTI_INPUT_OPERATORS,
    **SHAPE_OPERATORS,
    "Expand": lambda _attributes: _expand,
    "Flatten": _build_flatten,
    "Gather": _build_gather,
    "Pad": _build_pad,
    "ReduceMax": partial(_build_reduction, torch.amax),
    "ReduceMean": partial(_build_reduction, torch.mean),
    "ReduceSum": partial(_build_reduction, torch.sum),
    "Reshape": _build_reshape,
    "Resize": _build_resize,
    "Slice": _build_slice,
    "Softmax": _build_softmax,
    "SpaceToDepth": _build_space_to_depth,
    "Split": _build_split,
    "Squeeze": _build_squeeze,
    STANDARDIZATION: _build_standardization,
    "Transpose": _build_transpose,
    "Unsqueeze": _build_unsqueeze,
}
