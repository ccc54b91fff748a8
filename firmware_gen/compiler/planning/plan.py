"""The compiler's driver, `compile_model`, and its result: the lowered layers, their schedule and the arena layout."""

from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import Any

from firmware_gen.compiler import lowering as _register_lowerings  # noqa: F401
from firmware_gen.compiler.ir.nodes import Node
from firmware_gen.compiler.ir.program import InputCall, KernelCall, LoweredOp, Region, count_array_bytes
from firmware_gen.compiler.ir.tiling import round_up
from firmware_gen.compiler.isa import OVERREAD_BYTES, InstructionSet
from firmware_gen.compiler.lowering.context import LOWERINGS, LoweringContext
from firmware_gen.compiler.lowering.cost_model import FlashConfig
from firmware_gen.compiler.passes import optimize_graph
from firmware_gen.compiler.planning.memory import MemoryPlan
from firmware_gen.compiler.planning.output_traces import OutputTrace, compute_output_trace
from firmware_gen.compiler.planning.plan_search import (
    PlanConfig,
    compute_scratch_budget,
    select_kernel_variants,
    select_plan_config,
)
from firmware_gen.compiler.planning.schedule import schedule_depth_first, schedule_layer_by_layer
from firmware_gen.model.model import Model
from firmware_gen.tflite.graph import Shape, Tensor
from firmware_gen.utils.errors import UnsupportedModelError

# The tile sizes to try, in bytes. A tile is the part of a tensor that one kernel call processes. With larger tiles, an
# inference executes fewer instructions and needs more RAM. At the largest size, the operands of one call still fit in
# a first-level cache.
DEFAULT_TILE_SIZES = (16384, 4096, 2048, 1024, 512)
# Small enough that each thread gets several calls, even in a small layer.
MAX_THREADED_TILE_BYTES = 2048
# The operators whose lowering depends on the scratch budget (the preferred size of a kernel's temporary buffers).
SCRATCH_DEPENDENT_KINDS = ("CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED")


@dataclass
class Plan:
    """The result of compiling one model for one instruction set, from which `codegen` generates the C source."""

    # The maximum number of bytes that a kernel reads past the end of an operand.
    overread_bytes = OVERREAD_BYTES

    isa: InstructionSet
    threads: int
    tile_bytes: int
    # In execution order.
    calls: list[KernelCall]
    # A pseudo-layer. At each of its calls, inference is suspended until the application supplies one input row.
    input_layer: LoweredOp
    outputs: list[Region]
    memory: MemoryPlan

    @cached_property
    def layers(self) -> list[LoweredOp]:
        """The input layer, and then the other layers in the order of their first calls."""
        return list(dict.fromkeys([self.input_layer, *(call.layer for call in self.calls)]))

    @cached_property
    def calls_by_layer(self) -> dict[LoweredOp, list[KernelCall]]:
        calls_by_layer: dict[LoweredOp, list[KernelCall]] = {layer: [] for layer in self.layers}
        for call in self.calls:
            calls_by_layer[call.layer].append(call)
        return calls_by_layer

    @cached_property
    def traces(self) -> dict[LoweredOp, OutputTrace]:
        """For each layer, the byte ranges of its output for which the device computes a checksum."""
        return {layer: compute_output_trace(layer, calls) for layer, calls in self.calls_by_layer.items()}

    @property
    def peak_call_index(self) -> int:
        """The index of the first call during which the number of live bytes is at its maximum."""
        return self.memory.live_bytes.index(max(self.memory.live_bytes))

    @property
    def scratch_bytes(self) -> int:
        """The size of one thread's scratch buffer."""
        return max(layer.scratch_bytes for layer in self.layers) + _get_guard_bytes(self.threads)

    @property
    def arena_bytes(self) -> int:
        return round_up(self.memory.size, OVERREAD_BYTES) + OVERREAD_BYTES


def compile_model(
    model: Model,
    isa: InstructionSet,
    arena_budget_bytes: int | None = None,
    threads: int = 1,
    fuse: bool = True,
    tile_sizes: tuple[int, ...] = DEFAULT_TILE_SIZES,
    flash: FlashConfig | None = None,
) -> Plan:
    """Return the fastest plan whose arena fits `arena_budget_bytes` or, if none fits, the plan with the smallest arena.

    `tile_sizes` are the candidates in bytes, in descending order. `fuse` enables the optional graph optimizations.
    Kernel variants that trade flash for speed are considered only if `flash` is given.
    """
    graph = optimize_graph(model.graph, fuse, isa.channel_alignment)
    context = LoweringContext(isa, flash, scratch_budget_bytes=0)
    tensor_indices = {tensor: index for index, tensor in enumerate(model.graph.list_tensors())}
    lowered: dict[Node, LoweredOp | None] = {}

    @cache
    def lower_graph(scratch_budget_bytes: int) -> list[LoweredOp]:
        budgeted_context = replace(context, scratch_budget_bytes=scratch_budget_bytes)
        for node in graph.operators:
            if node not in lowered or node.kind in SCRATCH_DEPENDENT_KINDS:
                lowered[node] = _lower_node(node, budgeted_context, tensor_indices)
        return [layer for layer in lowered.values() if layer]

    if threads > 1:
        tile_sizes = (min(MAX_THREADED_TILE_BYTES, tile_sizes[0]),)
    # Lower the graph before looking up buffers, because lowering a reshape makes two tensors share a buffer.
    lower_graph(compute_scratch_budget(tile_sizes[0]))
    input_layer = _create_input_layer(model, context)
    outputs = [context.get_operand(tensor).get_region(0, tensor.size) for tensor in graph.outputs]

    @cache
    def build_plan(config: PlanConfig) -> Plan:
        layers = lower_graph(compute_scratch_budget(config.tile_bytes))
        if flash:
            # The layers at `excluded_indices` keep their default kernel, because the fast one needs too much RAM.
            layers = select_kernel_variants(layers, flash.budget_bytes, config.excluded_indices)
        return _schedule_and_allocate(isa, threads, config.tile_bytes, input_layer, layers, outputs)

    def measure_arena_bytes(config: PlanConfig) -> int:
        return build_plan(config).arena_bytes

    return build_plan(select_plan_config(tile_sizes, lower_graph, measure_arena_bytes, arena_budget_bytes))


def summarize_layers(plan: Plan) -> list[dict[str, Any]]:
    """Return the `layers` entries of report.json. `profile` prints them, and `verify` uses them to locate a mismatch.

    `order` is the layer's index in topological order, and `tensor` is its output's index in the .tflite file.
    `traced_spans` lists the byte ranges of that output for which the device computes a checksum.
    """
    entries: dict[LoweredOp, dict[str, Any]] = {
        layer: {
            "name": layer.name,
            "kernel": layer.kernel or "input",
            "shapes": layer.description,
            "calls": len(plan.calls_by_layer[layer]),
            "flash_bytes": count_array_bytes(layer.parameters),
            "live_ram_bytes": 0,
            "order": layer.graph_index,
            "tensor": layer.tensor_index,
            "traced_spans": plan.traces[layer].spans,
        }
        for layer in plan.layers
    }
    for call, live_bytes in zip(plan.calls, plan.memory.live_bytes, strict=True):
        entry = entries[call.layer]
        entry["live_ram_bytes"] = max(entry["live_ram_bytes"], live_bytes + call.layer.scratch_bytes)
    return list(entries.values())


def _create_input_layer(model: Model, context: LoweringContext) -> LoweredOp:
    row_calls = [
        InputCall(context.get_operand(tensor).get_region(start, row_size))
        for tensor, row_size in model.input_row_sizes.items()
        for start in range(0, tensor.size, row_size)
    ]
    return LoweredOp(
        kernel="",
        header="",
        parameters=None,
        generate_calls=lambda _tile_bytes: row_calls,
        name="input",
        description=" and ".join(_format_shape(tensor.shape) for tensor in model.graph.inputs),
    )


def _schedule_and_allocate(
    isa: InstructionSet,
    threads: int,
    tile_bytes: int,
    input_layer: LoweredOp,
    layers: list[LoweredOp],
    outputs: list[Region],
) -> Plan:
    for index, layer in enumerate(layers):
        layer.graph_index = index
    input_calls = [KernelCall(input_layer, arguments) for arguments in input_layer.generate_calls(tile_bytes)]
    calls = [KernelCall(layer, arguments) for layer in layers for arguments in layer.generate_calls(tile_bytes)]
    guard_bytes = _get_guard_bytes(threads)
    if threads == 1:
        calls = schedule_depth_first(input_calls, calls, outputs)
        times = list(range(len(calls)))
        scratch_bytes = [call.layer.scratch_bytes for call in calls]
    else:
        calls = schedule_layer_by_layer(input_calls, calls, outputs)
        # The calls of one layer run concurrently, so they share one time step in the live ranges.
        # The input layer's `graph_index` is -1.
        times = [1 + call.layer.graph_index for call in calls]
        # Each thread's scratch buffer has a fixed offset, so every call reserves the maximum size.
        scratch_bytes = [threads * (max(call.layer.scratch_bytes for call in calls) + guard_bytes)] * len(calls)
    memory = MemoryPlan(calls, times, outputs, scratch_bytes, isa.alignment, guard_bytes)
    return Plan(isa, threads, tile_bytes, calls, input_layer, outputs, memory)


def _get_guard_bytes(threads: int) -> int:
    """Return the padding between buffers that keeps a kernel's over-read away from another thread's output."""
    return OVERREAD_BYTES if threads > 1 else 0


def _lower_node(node: Node, context: LoweringContext, tensor_indices: dict[Tensor, int]) -> LoweredOp | None:
    """Return the layer that executes `node`, or None if `node` needs no code."""
    try:
        layer = LOWERINGS[node.kind](node, context)
    except UnsupportedModelError as error:
        raise UnsupportedModelError(f"The model cannot be compiled: its {node} {error}.") from error
    if layer:
        _set_report_fields(layer, node, tensor_indices)
        if layer.fast_variant:
            _set_report_fields(layer.fast_variant.layer, node, tensor_indices)
    return layer


def _set_report_fields(layer: LoweredOp, node: Node, tensor_indices: dict[Tensor, int]) -> None:
    layer.tensor_index, layer.name = tensor_indices.get(node.output), node.output.name
    layer.description = f"{_format_shape(node.inputs[0].shape)} to {_format_shape(node.output.shape)}"
    if node.epilogue.lut is not None:
        # An activation was fused as a lookup table. Keep the name of the original operator, such as a convolution.
        layer.name = node.epilogue.unfused_output.name
        layer.description += ", then a table"


def _format_shape(shape: Shape) -> str:
    has_batch_of_one = len(shape) > 1 and shape[0] == 1
    return "x".join(map(str, shape[1:] if has_batch_of_one else shape))
