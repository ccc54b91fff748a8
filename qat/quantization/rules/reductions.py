"""Lowering rules for mean, sum, maximum and pooling."""

from itertools import pairwise

from qat.layers import compute_adaptive_pool_windows
from qat.quantization.lowering import Lowering, UnsupportedOperatorError, register_rule, to_negative_axis
from qat.quantization.nodes import make_reduction
from qat.quantization.pooling import Pool
from qat.quantization.rules.data_movement import (
    add_concatenation,
    add_slice,
    isolate_axis,
    make_zero_padding,
    replace_element,
)
from qat.quantization.rules.linear import CHANNELS_LAST, to_size_pair
from qat.quantization.tracing import Call
from qat.quantization.views import View


def _get_reduced_axes(call: Call, source: View) -> list[int]:
    """Return the axes that `call` reduces, as sorted negative indices."""
    axes, rank = call.arguments.get("dim"), len(source.shape)
    axes = sorted(to_negative_axis(axis, rank) for axis in ([axes] if isinstance(axes, int) else axes or range(rank)))
    if axes[0] == -rank and source.shape[0] == 1:
        raise UnsupportedOperatorError("it reduces over the batch axis")
    return axes


@register_rule("mean", "sum")
def _lower_mean_or_sum(lowering: Lowering, call: Call) -> View:
    source = lowering.get_input_view()
    return _add_reduction(lowering, source, call.op_name, _get_reduced_axes(call, source), call.arguments["keepdim"])


def _add_reduction(lowering: Lowering, source: View, kind: str, axes: list[int], keepdim: bool) -> View:
    """Add a "mean" or "sum" over `axes`, which are negative indices."""
    (node,), axis_order = lowering.materialize_operands([source])
    node_axes = sorted(axis_order.index(len(axis_order) + axis) for axis in axes)
    output_order = [axis for index, axis in enumerate(axis_order) if keepdim or index not in node_axes]
    return lowering.add_result(make_reduction(lowering.current_call.name, node, kind, node_axes, keepdim), output_order)


@register_rule("amax", "max")
def _lower_maximum(lowering: Lowering, call: Call) -> View | list[View]:
    """Lower a maximum to one MAX_POOL_2D for each axis, because every TFLite Micro release has that operator."""
    if "other" in call.arguments:
        raise UnsupportedOperatorError("it compares two tensors")
    view = lowering.get_input_view()
    for axis in _get_reduced_axes(call, view):
        (node,), axis_order = lowering.materialize_operands([view])
        node = isolate_axis(lowering, node, axis_order.index(len(axis_order) + axis))
        pool = Pool(call.name, node, "max", kernel_size=(1, node.shape[2]), stride=(1, 1))
        view = lowering.add_result(pool, axis_order, replace_element(view.shape, axis, 1))
    # `max` returns (values, indices), and only the values are lowered.
    return [view.reshape(call.shape)] if call.op_name == "max" else view.reshape(call.shape)


@register_rule("max_pool2d", "avg_pool2d")
def _lower_pool(lowering: Lowering, call: Call) -> View:
    kind, arguments = call.op_name.partition("_")[0], call.arguments
    if max(arguments.get("dilation", [1])) > 1 or arguments.get("divisor_override"):
        raise UnsupportedOperatorError("`dilation` and `divisor_override` are not supported")
    node = lowering.materialize_view(lowering.get_input_view(), CHANNELS_LAST)
    kernel_size, symmetric_padding = to_size_pair(arguments["kernel_size"]), to_size_pair(arguments["padding"])
    stride = to_size_pair(arguments["stride"] or kernel_size)
    # The (before, after) padding that the windows cover. With `ceil_mode`, `after` can exceed PyTorch's `padding`.
    padding = []
    for axis, before in enumerate(symmetric_padding):
        covered_size = (call.shape[2 + axis] - 1) * stride[axis] + kernel_size[axis]
        padding.append((before, max(0, covered_size - before - node.shape[1 + axis])))
    if arguments.get("count_include_pad") and any(symmetric_padding):
        # `Pool` excludes its own padding from the average, so a PAD adds the zeros that the average must include.
        counted_padding = [(before, min(before, after)) for before, after in padding]
        node = lowering.add_node(make_zero_padding(f"{call.name}/pad", node, [(0, 0), *counted_padding, (0, 0)]))
        padding = [(0, max(0, after - before)) for before, after in padding]
    pool = Pool(call.name, node, kind, kernel_size, stride, padding)
    if kind == "avg" and pool.padding_mode is None:
        raise UnsupportedOperatorError(
            "TFLite cannot exclude this padding from an average. Set count_include_pad=True and ceil_mode=False"
        )
    return lowering.add_result(pool, CHANNELS_LAST)


@register_rule("adaptive_avg_pool2d", "adaptive_max_pool2d")
def _lower_adaptive_pool(lowering: Lowering, call: Call) -> View | list[View]:
    view, kind = lowering.get_input_view(), call.op_name.split("_")[1]
    pooled_axes = [axis for axis in (-2, -1) if view.shape[axis] != call.shape[axis]]
    if kind == "avg" and pooled_axes and all(call.shape[axis] == 1 for axis in pooled_axes):
        return _add_reduction(lowering, view, "mean", pooled_axes, keepdim=True)
    for axis in pooled_axes:
        view = _add_adaptive_pool_on_axis(lowering, view, kind, axis, call.shape[axis])
    return [view] if kind == "max" else view


@register_rule("adaptive_avg_pool1d")
def _lower_global_pool_1d(lowering: Lowering, call: Call) -> View:
    if call.shape[-1] != 1:
        raise UnsupportedOperatorError(f"its output_size must be 1, not {call.shape[-1]}")
    return _add_reduction(lowering, lowering.get_input_view(), "mean", [-1], keepdim=True)


def _add_adaptive_pool_on_axis(lowering: Lowering, source: View, kind: str, axis: int, output_size: int) -> View:
    """Pool the NCHW view `source` to `output_size` along `axis`, which is -2 or -1.

    Windows of equal size and spacing become one pool. Otherwise each window is sliced and pooled separately.
    """

    def add_pool(view: View, window_size: int, window_stride: int) -> View:
        kernel_size, stride = replace_element((1, 1), axis, window_size), replace_element((1, 1), axis, window_stride)
        node = lowering.materialize_view(view, CHANNELS_LAST)
        pool = Pool(lowering.current_call.name, node, kind, kernel_size, stride)
        return lowering.add_result(pool, CHANNELS_LAST, (1, pool.shape[3], *pool.shape[1:3]))

    windows = compute_adaptive_pool_windows(source.shape[axis], output_size)
    window_sizes = {end - start for start, end in windows}
    window_strides = {next_start - start for (start, _), (next_start, _) in pairwise(windows)} or {1}
    if len(window_sizes) == len(window_strides) == 1 and window_strides != {0}:
        return add_pool(source, *window_sizes, *window_strides)
    outputs = [add_pool(add_slice(lowering, source, axis, slice(start, end)), end - start, 1) for start, end in windows]
    return add_concatenation(lowering, outputs, axis)
