"""Converts the trace segments of one function call to cycles: pipeline cycles plus flash wait states.

A long call is traced only in samples, called segments. Each segment has a warm-up part, which only fills the caches,
and a measured part, whose cost is scaled up to the number of instructions that the segment represents.
"""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from itertools import pairwise

from firmware_gen.estimation.cycles.caches import LruCache, get_line_indices
from firmware_gen.estimation.cycles.emulator import BasicBlock, Emulator, ExecutionTrace, TraceSegment
from firmware_gen.estimation.cycles.instructions import Instruction, decode_instructions
from firmware_gen.estimation.cycles.pipelines import (
    MISPREDICTION_CYCLES,
    PIPELINES,
    ExecutedInstruction,
    annotate_block,
)
from firmware_gen.targets.board import Timing

# In every pipeline model, an instruction's timing depends on at most this many preceding instructions.
CONTEXT_INSTRUCTION_COUNT = 6
# One execution of a basic block, with the addresses of those load instructions that read flash.
BlockExecution = tuple[BasicBlock, tuple[int, ...]]
# The predecessor of the first block of a function call.
NO_EXECUTION: BlockExecution = (0, 0), ()


@dataclass
class Cost:
    instructions: float = 0
    cycles: float = 0


class CostModel:
    """Estimates the cost on the core `cpu` of code that ran in `emulator`."""

    def __init__(self, emulator: Emulator, cpu: str) -> None:
        self._emulator, self._pipeline = emulator, PIPELINES[cpu]
        self._misprediction_cycles = MISPREDICTION_CYCLES.get(cpu, 0)
        self._get_instructions = cache(self._decode_block)
        self._get_block_cycles = cache(self._simulate_block)

    def estimate_cost(self, segments: Sequence[TraceSegment], timing: Timing) -> Cost:
        """Return the cost of the function call from which `segments` were sampled. The caches start empty."""
        cost, line_bytes = Cost(), timing.line_bytes
        code_cache = LruCache(timing.effective_code_cache_bytes // line_bytes)
        data_cache = LruCache(timing.data_cache_bytes // line_bytes)
        for measured, warm_up, instruction_counts in segments:
            executions = [NO_EXECUTION, *zip(measured.blocks, measured.flash_loads, strict=True)]
            if warm_up.blocks:
                # The measured trace starts inside the last block of the warm-up, so that block serves as context.
                executions[:2] = [(warm_up.blocks[-1], warm_up.flash_loads[-1] + measured.flash_loads[0])]
            transitions = Counter(pairwise(executions))
            # This counts entire blocks, so it can differ from the number of instructions that were measured.
            simulated_count = sum(
                count * len(self._get_instructions(block)) for (_, (block, _)), count in transitions.items()
            )
            if not simulated_count:
                continue
            measured_count, represented_count = instruction_counts or (simulated_count, simulated_count)
            weight = represented_count / simulated_count
            cost.instructions += represented_count
            cost.cycles += weight * sum(count * self._get_block_cycles(*pair) for pair, count in transitions.items())
            if self._misprediction_cycles:
                cost.cycles += weight * self._misprediction_cycles * _count_mispredictions(transitions)
            if not timing.flash_wait_states:
                continue
            if not timing.code_in_ram:
                for block in warm_up.blocks:
                    code_cache.access(get_line_indices(*block, line_bytes))
                cost.cycles += weight * self._count_fetch_stall_cycles(executions, code_cache, timing)
            data_cache.access(_list_data_lines(warm_up, line_bytes))
            miss_count = len(data_cache.access(_list_data_lines(measured, line_bytes)))
            cost.cycles += represented_count / measured_count * miss_count * timing.flash_wait_states
        return cost

    def _count_fetch_stall_cycles(
        self, executions: list[BlockExecution], code_cache: LruCache, timing: Timing
    ) -> float:
        stall_cycles, wait_states, line_bytes = 0.0, timing.flash_wait_states, timing.line_bytes
        for previous, current in pairwise(executions):
            address, size = current[0]
            lines = get_line_indices(address, size, line_bytes)
            if not (missed_lines := code_cache.access(lines)):
                continue
            # A prefetcher reads the next line while the current one executes, but cannot prefetch a branch target.
            is_target_miss = missed_lines[0] == lines[0] and _is_branch_taken(previous, current)
            cycles_per_line = self._get_block_cycles(previous, current) * line_bytes / size if timing.prefetch else 1
            sequential_stall = max(wait_states + 1 - cycles_per_line, 0)
            stall_cycles += is_target_miss * wait_states + (len(missed_lines) - is_target_miss) * sequential_stall
        return stall_cycles

    def _decode_block(self, block: BasicBlock) -> list[Instruction]:
        address, size = block
        return decode_instructions(self._emulator.read_memory(address, size)) if size else []

    def _simulate_block(self, previous: BlockExecution, current: BlockExecution) -> int:
        """Return the pipeline cycles that `current` adds when it follows `previous`."""
        context = self._annotate_execution(previous, is_target=False)[-CONTEXT_INSTRUCTION_COUNT:]
        executed = self._annotate_execution(current, is_target=_is_branch_taken(previous, current))
        return self._pipeline([*context, *executed]) - self._pipeline(context)

    def _annotate_execution(self, execution: BlockExecution, is_target: bool) -> list[ExecutedInstruction]:
        block, flash_loads = execution
        return annotate_block(self._get_instructions(block), block[0], flash_loads, is_target)


def _is_branch_taken(previous: BlockExecution, current: BlockExecution) -> bool:
    (previous_address, previous_size), (address, _) = previous[0], current[0]
    return previous_address + previous_size != address


def _count_mispredictions(transitions: Counter[tuple[BlockExecution, BlockExecution]]) -> int:
    """Return the number of mispredictions, assuming that the core predicts each block's most frequent successor."""
    successor_counts: dict[BasicBlock, Counter[BasicBlock]] = defaultdict(Counter)
    for ((block, _), (successor, _)), count in transitions.items():
        successor_counts[block][successor] += count
    return transitions.total() - sum(max(counts.values()) for counts in successor_counts.values())


def _list_data_lines(trace: ExecutionTrace, line_bytes: int) -> list[int]:
    return [address // line_bytes for address in trace.flash_reads]
