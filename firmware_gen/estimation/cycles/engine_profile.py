"""Estimates the latency of the native engine (the C code generated for a model) from a sample of its kernel calls.

Calls that differ only in their operands' addresses and values cost the same. Such calls form a group, and only one
call of each group is emulated.
"""

import random
import struct
from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass
from functools import cache, partial
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple

import numpy as np

from firmware_gen.compiler.ir.program import ARITHMETIC_ONLY_FIELDS, KernelCall, LoweredOp, Region, Struct
from firmware_gen.compiler.planning.plan import Plan
from firmware_gen.estimation.cycles.cost_model import Cost, CostModel
from firmware_gen.estimation.cycles.emulator import (
    EMPTY_FUNCTION_ADDRESS,
    INPUT_BUFFER_ADDRESS,
    THUMB_BIT,
    Emulator,
    TraceSegment,
)
from firmware_gen.estimation.cycles.large_caches import LargeCacheModel, list_code_pages
from firmware_gen.targets.board import Timing

# A long call is not traced in full: short segments of it are sampled at intervals. Each segment represents at most
# 1 / MIN_SEGMENT_COUNT of an inference's instructions.
MIN_SEGMENT_COUNT = 256


@dataclass(frozen=True)
class LatencyEstimate:
    instructions: int
    cycles: int
    milliseconds: float
    # In the order of `Plan.layers`. The first entry, for the input layer, includes the engine's dispatch loop.
    layer_cycles: list[int]


class CallGroupSample(NamedTuple):
    """A group of calls with equal cost, and the trace of one of them."""

    calls: list[KernelCall]
    segments: list[TraceSegment]


class EngineProfile:
    """Execution traces of the engine in `binary`, which give a latency estimate for any memory timing.

    `plan` is the model compiler's schedule of kernel calls. `binary` must have been generated from `plan`, with `name`
    as the symbol prefix. With `trace_everything`, each group's emulated call is traced in full rather than in segments.
    """

    def __init__(self, binary: Path, plan: Plan, cpu: str, name: str = "model", trace_everything: bool = False) -> None:
        self._plan = plan
        input_bytes = sum(call.output_region.size for call in plan.calls_by_layer[plan.input_layer])
        self.emulator = emulator = Emulator(binary, cpu, input_buffer_bytes=input_bytes)
        self._get_cost_model = cache(partial(CostModel, emulator))
        arena, layer_table, program = (emulator.symbols[symbol] for symbol in ("arena", "layers", "program"))
        # Table lookups and a few branches depend on the data, so the arena must not be all zeros.
        emulator.write_memory(arena.address, random.Random(0).randbytes(arena.size))
        entry_bytes = layer_table.size // len(plan.layers)
        entry_addresses = {layer: layer_table.address + index * entry_bytes for index, layer in enumerate(plan.layers)}
        # In `program`, each call is a layer index followed by the call's arguments.
        *word_offsets, word_count = accumulate((1 + len(call.argument_values) for call in plan.calls), initial=0)
        call_offsets, word_bytes = dict(zip(plan.calls, word_offsets, strict=True)), program.size // word_count

        invocations = []
        for calls in _group_equivalent_calls(plan):
            call = calls[len(calls) // 2]
            # The first two members of an entry of `layers` are pointers to the kernel and to its parameters.
            kernel, parameters = struct.unpack("<II", emulator.read_memory(entry_addresses[call.layer], 8))
            arguments, scratch = program.address + (call_offsets[call] + 1) * word_bytes, arena.address
            invocations.append((calls, (kernel, parameters, arguments, scratch)))
        instruction_count = sum(
            len(calls) * emulator.count_instructions(*invocation) for calls, invocation in invocations
        )
        # Copying the input takes about one instruction per byte.
        interval = 0 if trace_everything else (instruction_count + input_bytes) // MIN_SEGMENT_COUNT
        self.samples = [
            CallGroupSample(calls, emulator.trace_call(*invocation, sample_interval=interval // len(calls)))
            for calls, invocation in invocations
        ]

        # With every kernel replaced by an empty function, an inference consists of the input copy and the dispatch.
        for address in entry_addresses.values():
            emulator.write_memory(address, struct.pack("<I", EMPTY_FUNCTION_ADDRESS | THUMB_BIT))
        self._overhead_segments = _trace_engine(emulator, name, input_bytes, interval)

    def estimate_latency(self, cpu: str, timing: Timing) -> LatencyEstimate:
        plan, cost_model, large_caches = self._plan, self._get_cost_model(cpu), LargeCacheModel(self._plan, timing)
        overhead = cost_model.estimate_cost(self._overhead_segments, large_caches.get_residual_timing(plan.input_layer))
        cycles: dict[LoweredOp, float] = defaultdict(float, {plan.input_layer: overhead.cycles})
        instruction_count = overhead.instructions
        code_pages: dict[KernelCall, list[int]] = {}
        for calls, segments in self.samples:
            cost = cost_model.estimate_cost(segments, large_caches.get_residual_timing(calls[0].layer))
            instruction_count += len(calls) * cost.instructions
            for call in calls:
                cycles[call.layer] += cost.cycles
            code_pages |= dict.fromkeys(calls, list_code_pages(segments))
        for call in plan.calls:
            cycles[call.layer] += large_caches.count_stall_cycles(call, code_pages.get(call, []))
        layer_cycles = [round(cycles[layer]) for layer in plan.layers]
        total_cycles = sum(layer_cycles)
        return LatencyEstimate(round(instruction_count), total_cycles, total_cycles / (timing.mhz * 1000), layer_cycles)


def trace_inference(binary: Path, cpu: str, timing: Timing, input_tensor: bytes, name: str = "model") -> Cost:
    """Return the cost of every instruction of one inference, as a reference for the sampled estimate.

    This function models separate code and data caches, and ignores `timing.ram_wait_states`.
    """
    emulator = Emulator(binary, cpu, input_buffer_bytes=len(input_tensor))
    emulator.write_memory(INPUT_BUFFER_ADDRESS, input_tensor)
    segments = _trace_engine(emulator, name, len(input_tensor), sample_interval=0)
    return CostModel(emulator, cpu).estimate_cost(segments, timing)


def _trace_engine(emulator: Emulator, name: str, input_bytes: int, sample_interval: int) -> list[TraceSegment]:
    """Trace one inference of the model `name`, on the content of the emulator's input buffer."""
    begin, feed_tensor = (emulator.symbols[f"{name}_{function}"].address for function in ("begin", "feed_tensor"))
    segments = emulator.trace_call(begin)
    return segments + emulator.trace_call(
        feed_tensor, INPUT_BUFFER_ADDRESS, input_bytes, sample_interval=sample_interval
    )


def _group_equivalent_calls(plan: Plan) -> list[list[KernelCall]]:
    """Group the calls of `plan` by everything that affects their control flow. The input layer's calls are omitted."""
    layer_keys = {
        layer: (layer.kernel, layer.specialization, _get_control_flow_key(layer.parameters)) for layer in plan.layers
    }
    groups: dict[Hashable, list[KernelCall]] = defaultdict(list)
    for call in plan.calls:
        if call.layer is not plan.input_layer:
            groups[layer_keys[call.layer], *map(_get_control_flow_key, call.argument_values)].append(call)
    return list(groups.values())


def _get_control_flow_key(value: object) -> Hashable:
    """Return a key for a kernel parameter or argument that ignores array contents and operand addresses."""
    if isinstance(value, Struct):
        fields = (field for name, field in vars(value).items() if name not in ARITHMETIC_ONLY_FIELDS)
        return tuple(map(_get_control_flow_key, fields))
    if isinstance(value, Region):
        return value.size, value.buffer.constant is None
    return value.shape if isinstance(value, np.ndarray) else value
