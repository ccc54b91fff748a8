"""Reference kernels for operators that rearrange elements without changing their values."""

import numpy as np

from firmware_gen.reference.registry import register_kernel, require_same_qparams
from firmware_gen.tflite.graph import REFLECT, Operator
from firmware_gen.utils.arrays import Array


@register_kernel("RESHAPE", "SQUEEZE", "EXPAND_DIMS")
def run_reshape(operator: Operator, x: Array, *_shape: Array) -> Array:
    return x.reshape(operator.output.shape)


@register_kernel("CAST")
def run_cast(operator: Operator, x: Array) -> Array:
    return x.astype(operator.output.dtype)


@register_kernel("GATHER")
def run_gather(operator: Operator, x: Array, indices: Array) -> Array:
    _require_non_negative(indices)
    return np.asarray(x.take(indices, operator.options["axis"]))


@register_kernel("GATHER_ND")
def run_gather_nd(_operator: Operator, x: Array, indices: Array) -> Array:
    _require_non_negative(indices)
    return np.asarray(x[tuple(np.moveaxis(indices, -1, 0))])


def _require_non_negative(indices: Array) -> None:
    if indices.min() < 0:
        raise IndexError(f"it has a negative index, {indices.min()}")


@register_kernel("BROADCAST_TO")
def run_broadcast_to(_operator: Operator, x: Array, shape: Array) -> Array:
    return np.broadcast_to(x, shape.tolist())


@register_kernel("REVERSE_V2")
def run_reverse(_operator: Operator, x: Array, axes: Array) -> Array:
    return np.flip(x, tuple(axes.ravel()))


@register_kernel("DEPTH_TO_SPACE")
def run_depth_to_space(operator: Operator, x: Array) -> Array:
    (batch_size, height, width, _), block_size = x.shape, operator.options["blockSize"]
    blocks = x.reshape(batch_size, height, width, block_size, block_size, -1)
    return blocks.swapaxes(2, 3).reshape(batch_size, height * block_size, width * block_size, -1)


@register_kernel("SPACE_TO_DEPTH")
def run_space_to_depth(operator: Operator, x: Array) -> Array:
    (batch_size, height, width, channel_count), block_size = x.shape, operator.options["blockSize"]
    blocks = x.reshape(batch_size, height // block_size, block_size, width // block_size, block_size, channel_count)
    return blocks.swapaxes(2, 3).reshape(batch_size, height // block_size, width // block_size, -1)


@register_kernel("TRANSPOSE")
def run_transpose(_operator: Operator, x: Array, permutation: Array) -> Array:
    return x.transpose(permutation)


@register_kernel("PAD", "PADV2")
def run_pad(operator: Operator, x: Array, paddings: Array, pad_value: Array | None = None) -> Array:
    # Check the size first, so that a corrupt file cannot cause a huge allocation.
    if np.prod(paddings.sum(1, dtype=np.float64) + x.shape) != operator.output.size:
        raise ValueError(f"its paddings {paddings.tolist()} do not give the output shape {list(operator.output.shape)}")
    return np.pad(x, paddings, constant_values=operator.output.zero_point if pad_value is None else pad_value.item())


@register_kernel("MIRROR_PAD")
def run_mirror_pad(operator: Operator, x: Array, paddings: Array) -> Array:
    excludes_edge = operator.options["mode"] == REFLECT
    if (paddings.max(1) + excludes_edge > x.shape).any():
        raise ValueError(f"its paddings {paddings.tolist()} are too large for the input shape {list(x.shape)}")
    return np.pad(x, paddings, "reflect") if excludes_edge else np.pad(x, paddings, "symmetric")


@register_kernel("CONCATENATION")
def run_concatenation(operator: Operator, *inputs: Array) -> Array:
    require_same_qparams(*operator.inputs, operator.output)
    return np.concatenate(inputs, operator.options["axis"])


@register_kernel("PACK")
def run_pack(operator: Operator, *inputs: Array) -> Array:
    return np.stack(inputs, operator.options["axis"])


@register_kernel("UNPACK")
def run_unpack(operator: Operator, x: Array) -> list[Array]:
    return [np.asarray(output) for output in np.moveaxis(x, operator.options["axis"], 0)]


@register_kernel("SPLIT_V")
def run_split_v(_operator: Operator, x: Array, sizes: Array, axis: Array) -> list[Array]:
    # One size may be -1, which means the remainder of the axis.
    remainder = x.shape[axis.item()] - sizes[sizes >= 0].sum()
    return np.split(x, np.where(sizes < 0, remainder, sizes).cumsum()[:-1], axis.item())


@register_kernel("SPLIT")
def run_split(operator: Operator, axis: Array, x: Array) -> list[Array]:
    return np.split(x, len(operator.outputs), axis.item())


@register_kernel("SLICE")
def run_slice(_operator: Operator, x: Array, begins: Array, sizes: Array) -> Array:
    return x[tuple(slice(begin, None if size < 0 else begin + size) for begin, size in zip(begins, sizes, strict=True))]


@register_kernel("STRIDED_SLICE")
def run_strided_slice(operator: Operator, x: Array, begins: Array, ends: Array, strides: Array) -> Array:
    indexer: list[slice | int] = []
    for axis, (begin, end, stride) in enumerate(zip(begins, ends, strides, strict=True)):
        ignores_begin, ignores_end, drops_axis = (
            operator.options[name] >> axis & 1 for name in ("beginMask", "endMask", "shrinkAxisMask")
        )
        if drops_axis:
            indexer.append(0 if ignores_begin else begin)
        else:
            indexer.append(slice(None if ignores_begin else begin, None if ignores_end else end, stride))
    return np.asarray(x[tuple(indexer)])
