"""Rewrites convolutions that the C runtime does not implement directly, using ordinary convolutions and a gather.

A transposed convolution is decomposed into its polyphase components. Along one axis, with stride 2 and kernel size 3,
input i contributes to the outputs 2i, 2i + 1 and 2i + 2:

    output[2q]     = w0 * x[q] + w2 * x[q - 1]      phase 0: a convolution with kernel size 2
    output[2q + 1] = w1 * x[q]                      phase 1: a convolution with kernel size 1

This avoids multiplying by inserted zeros. Phases with the same kernel size are concatenated along the output channels
of one convolution, so two axes need at most four convolutions. A gather then interleaves their outputs.
"""

from dataclasses import dataclass
from itertools import groupby, product

import numpy as np

from firmware_gen.compiler.ir.nodes import GatherNode, Node, NodeGraph, SlidingWindowNode, WindowDim
from firmware_gen.compiler.passes.filters import replace_weights
from firmware_gen.tflite.graph import SAME, make_constant
from firmware_gen.utils.arrays import Array

MIN_CHANNELS_TO_EXPAND = 8


@dataclass(frozen=True)
class PhaseGroup:
    """The phases along one axis that have the same kernel size."""

    # Each phase's indices into the original kernel, in input order, with shape [phases, kernel size].
    # An index one past the end of the original kernel selects a zero weight.
    kernel_indices: Array
    # The indices in the transposed convolution's output that these phases compute.
    output_indices: Array
    # For each of `output_indices`, the index of its phase within this group.
    phase_indices: Array
    # For each of `output_indices`, its index in the output of its phase (q in the module docstring).
    result_indices: Array

    @property
    def window_dim(self) -> WindowDim:
        kernel_size = self.kernel_indices.shape[1]
        return WindowDim(kernel_size, stride=1, dilation=1, padding=kernel_size - 1)

    @property
    def result_size(self) -> int:
        """The output size of the phases' convolution along this axis."""
        return int(self.result_indices.max()) + 1


def decompose_transposed_convolutions(graph: NodeGraph) -> None:
    nodes: list[Node] = []
    for node in graph.operators:
        nodes += _decompose_into_phases(node) if node.kind == "TRANSPOSE_CONV" else [node]
    graph.operators = nodes


def _decompose_into_phases(node: Node) -> list[Node]:
    _, weights, source, *biases = node.inputs
    batch_size, _, _, output_channels = node.output.shape
    # Append a zero weight along each spatial axis, for the phases that no weight contributes to.
    padded_weights = np.pad(weights.values, [(0, 0), (0, 1), (0, 1), (0, 0)])
    convolutions: list[Node] = []
    source_indices = np.empty(node.output.shape, np.intp)
    for y, x in product(_group_phases(node, 1, "strideH"), _group_phases(node, 2, "strideW")):
        # The axes are [y phase, x phase, output channel, kernel row, kernel column, input channel].
        filters = padded_weights[:, y.kernel_indices][:, :, :, x.kernel_indices].transpose(1, 3, 0, 2, 4, 5)
        channel_count = len(y.kernel_indices) * len(x.kernel_indices) * output_channels
        scales = np.resize(weights.scales, channel_count)
        inputs = [source, replace_weights(weights, filters.reshape(channel_count, *filters.shape[3:]), scales)]
        inputs += [make_constant(bias.name, np.resize(bias.values, channel_count)) for bias in biases]
        result_shape = batch_size, y.result_size, x.result_size, channel_count
        result = node.output.derive_activation(node.output.name, result_shape)

        first_index = sum(convolution.output.size for convolution in convolutions)
        # The axes are [batch, row, column, y phase, x phase, output channel].
        indices = first_index + np.arange(result.size).reshape(*result.shape[:3], *filters.shape[:3])
        source_indices[:, y.output_indices[:, None], x.output_indices] = indices[
            :, y.result_indices[:, None], x.result_indices, y.phase_indices[:, None], x.phase_indices
        ]
        options = {"fusedActivationFunction": node.options["fusedActivationFunction"]}
        convolutions.append(
            SlidingWindowNode("CONV_2D", inputs, [result], options, y_dim=y.window_dim, x_dim=x.window_dim)
        )
    results = [convolution.output for convolution in convolutions]
    return [*convolutions, GatherNode("MOVE", results, node.outputs, source_indices=source_indices.ravel())]


def _group_phases(node: Node, axis: int, stride_option: str) -> list[PhaseGroup]:
    _, weights, source, *_ = node.inputs
    kernel_size, stride, output_size = weights.shape[axis], node.options[stride_option], node.output.shape[axis]
    total_padding = (source.shape[axis] - 1) * stride + kernel_size - output_size
    padding = max(total_padding, 0) // 2 if node.options["padding"] == SAME else 0
    result_indices, output_phases = np.divmod(np.arange(output_size) + padding, stride)
    kernel_indices = {
        phase: range(phase, kernel_size, stride)[::-1] or [kernel_size] for phase in np.unique(output_phases).tolist()
    }
    groups = []
    for _, group in groupby(kernel_indices, key=lambda phase: len(kernel_indices[phase])):
        phases = list(group)
        output_indices = np.flatnonzero(np.isin(output_phases, phases))
        groups.append(
            PhaseGroup(
                kernel_indices=np.array([kernel_indices[phase] for phase in phases]),
                output_indices=output_indices,
                phase_indices=np.searchsorted(phases, output_phases[output_indices]),
                result_indices=result_indices[output_indices],
            )
        )
    return groups


def expand_depth_multipliers(graph: NodeGraph) -> None:
    """Reduce the depth multiplier of each depthwise convolution to 1, by repeating its input channels.

    With fewer than `MIN_CHANNELS_TO_EXPAND` input channels, the node is left for lowering, which runs it as a dense
    convolution whose weights are mostly zero.
    """
    for node in [node for node in graph.operators if node.kind == "DEPTHWISE_CONV_2D"]:
        source, output_channels = node.inputs[0], node.output.shape[3]
        if MIN_CHANNELS_TO_EXPAND <= source.shape[3] < output_channels:
            repeated = source.derive_activation(f"{node.output.name}/repeated", (*source.shape[:3], output_channels))
            source_indices = np.arange(source.size).repeat(output_channels // source.shape[3])
            gather = GatherNode("MOVE", [source], [repeated], source_indices=source_indices)
            graph.operators.insert(graph.operators.index(node), gather)
            node.inputs[0] = repeated
