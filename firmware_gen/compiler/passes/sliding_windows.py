"""Computes the window geometry of convolutions and pooling, and folds padding and strides into convolutions."""

import math
from dataclasses import replace

from firmware_gen.compiler.ir.nodes import NodeGraph, SlidingWindowNode, WindowDim
from firmware_gen.tflite.graph import SAME, Operator

CONVOLUTION_KINDS = ("CONV_2D", "DEPTHWISE_CONV_2D")
POOL_KINDS = ("MAX_POOL_2D", "AVERAGE_POOL_2D")
BATCH_AXIS, HEIGHT_AXIS, WIDTH_AXIS, CHANNEL_AXIS = range(4)


def compute_window_dims(operator: Operator) -> tuple[WindowDim, WindowDim]:
    """Return the window geometry of `operator` along the height and along the width."""
    options = operator.options
    if operator.kind in POOL_KINDS:
        kernel_height, kernel_width = options["filterHeight"], options["filterWidth"]
    else:
        _, kernel_height, kernel_width, _ = operator.inputs[1].shape
    return (
        _compute_dim(operator, HEIGHT_AXIS, kernel_height, options["strideH"], options.get("dilationHFactor", 1)),
        _compute_dim(operator, WIDTH_AXIS, kernel_width, options["strideW"], options.get("dilationWFactor", 1)),
    )


def _compute_dim(operator: Operator, axis: int, kernel_size: int, stride: int, dilation: int) -> WindowDim:
    unpadded = WindowDim(kernel_size, stride, dilation if kernel_size > 1 else 1, padding=0)
    if operator.options["padding"] != SAME:
        return unpadded
    # SAME's total padding is how far the last window extends past the unpadded input. The leading padding is half of
    # the total, rounded down.
    last_input_index = unpadded.get_input_indices(operator.output.shape[axis] - 1)[-1]
    total_padding = last_input_index + 1 - operator.inputs[0].shape[axis]
    return replace(unpadded, padding=max(total_padding, 0) // 2)


def fold_padding(graph: NodeGraph) -> None:
    """Fold a PAD of the spatial axes into each convolution that consumes it."""
    producers = graph.find_producers()
    for convolution in _list_convolutions(graph):
        pad = producers.get(convolution.inputs[0])
        if not (pad and pad.kind == "PAD"):
            continue
        source, paddings = pad.inputs[0], pad.inputs[1].values
        has_same_qparams = (source.scale, source.zero_point) == (pad.output.scale, pad.output.zero_point)
        if has_same_qparams and not paddings[[BATCH_AXIS, CHANNEL_AXIS]].any():
            top, left = int(paddings[HEIGHT_AXIS, 0]), int(paddings[WIDTH_AXIS, 0])
            convolution.inputs[0] = source
            convolution.y_dim = replace(convolution.y_dim, padding=convolution.y_dim.padding + top)
            convolution.x_dim = replace(convolution.x_dim, padding=convolution.x_dim.padding + left)


def fold_strides(graph: NodeGraph) -> None:
    """Where a convolution reads only every nth pixel, make the preceding convolution compute only those pixels.

    For example, a 3x3 convolution with stride 2, dilation 2 and padding 2 reads the indices -2, 0, 2, then 0, 2, 4, and
    so on. It reads no odd row or column, so three quarters of its input need not be computed.
    """
    producers, consumer_counts = graph.find_producers(), graph.count_consumers()
    for consumer in reversed(_list_convolutions(graph)):
        source = consumer.inputs[0]
        producer = producers.get(source)
        if not (isinstance(producer, SlidingWindowNode) and producer.kind in CONVOLUTION_KINDS):
            continue
        if consumer_counts[source] != 1:
            continue
        batch_size, height, width, channel_count = source.shape
        producer.y_dim, consumer.y_dim, height = _fold_stride(producer.y_dim, consumer.y_dim, height)
        producer.x_dim, consumer.x_dim, width = _fold_stride(producer.x_dim, consumer.x_dim, width)
        if (shape := (batch_size, height, width, channel_count)) != source.shape:
            consumer.inputs[0] = producer.outputs[0] = source.derive_activation(source.name, shape)


def _fold_stride(producer: WindowDim, consumer: WindowDim, size: int) -> tuple[WindowDim, WindowDim, int]:
    """Return the new `producer`, the new `consumer`, and the new `size` of the tensor between them, on one axis."""
    factor = math.gcd(consumer.stride, *consumer.get_input_indices(0))
    new_consumer = WindowDim(
        consumer.kernel_size, consumer.stride // factor, max(consumer.dilation // factor, 1), consumer.padding // factor
    )
    return replace(producer, stride=producer.stride * factor), new_consumer, math.ceil(size / factor)


def _list_convolutions(graph: NodeGraph) -> list[SlidingWindowNode]:
    return [node for node in graph.operators if isinstance(node, SlidingWindowNode) and node.kind in CONVOLUTION_KINDS]
