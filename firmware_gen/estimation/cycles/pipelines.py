"""Pipeline models that count the cycles of an instruction sequence on each Cortex-M core, with zero-wait-state memory.

The M0, M0+ and M4 models follow Arm's published cycle counts. The M4 model also includes stalls from published
measurements. Arm publishes no timings for the M33 and the M7, so those models follow published measurements and LLVM's
scheduling model. docs/latency.md lists the sources.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import NamedTuple

from firmware_gen.estimation.cycles.instructions import ACCESS_KINDS, LOAD_KINDS, Instruction, InstructionKind

# A division takes 2 to 12 cycles, depending on its operands.
MEAN_DIVISION_CYCLES = 7
# The M4's prefetch buffer underruns for one cycle after this many consecutive misaligned 32-bit instructions.
M4_MISALIGNED_RUN_LENGTH = 3
SINGLE_ACCESS_KINDS = (InstructionKind.LOAD, InstructionKind.STORE)
MULTIPLE_ACCESS_KINDS = (InstructionKind.LOAD_MULTIPLE, InstructionKind.STORE_MULTIPLE)
# A placeholder for the previous instruction when the pipeline is empty. It causes no stall and pairs with nothing.
NO_INSTRUCTION = Instruction("", 4, InstructionKind.SIMPLE)


class ExecutedInstruction(NamedTuple):
    instruction: Instruction
    # Whether the instruction is the target of a taken branch.
    is_target: bool = False
    # Whether it is a 32-bit instruction that straddles a word boundary.
    is_misaligned: bool = False
    reads_flash: bool = False


# A pipeline model returns the cycles from the start of the first instruction to the end of the last.
Pipeline = Callable[[Sequence[ExecutedInstruction]], int]


def annotate_block(
    instructions: Sequence[Instruction], address: int, flash_loads: Collection[int], is_target: bool
) -> list[ExecutedInstruction]:
    """Describe one execution of the basic block at `address`.

    `flash_loads` are the addresses of the loads that read flash, and `is_target` is whether a taken branch led here.
    """
    executed: list[ExecutedInstruction] = []
    for instruction in instructions:
        is_misaligned = instruction.size == 4 and address % 4 != 0
        reads_flash = address in flash_loads
        executed.append(ExecutedInstruction(instruction, is_target and not executed, is_misaligned, reads_flash))
        address += instruction.size
    return executed


def simulate_cortex_m0(executed: Sequence[ExecutedInstruction], refill_cycles: int) -> int:
    """Return the cycle count, with `refill_cycles` per taken branch. A multiplication takes one cycle."""
    cycles = 0
    for instruction, is_target, *_ in executed:
        cycles += 1 + refill_cycles * is_target
        if instruction.kind in ACCESS_KINDS:
            cycles += instruction.transfer_word_count
        elif instruction.size == 4:
            cycles += 1
    return cycles


def simulate_cortex_m4(executed: Sequence[ExecutedInstruction]) -> int:
    cycles, previous, misaligned_count = 0, ExecutedInstruction(NO_INSTRUCTION), 0
    for current in executed:
        if current.is_target:
            # The target of an indirect branch, such as a return, is known one cycle later than an immediate target.
            # Both pipeline refill times (2 and 3 cycles) include the second fetch that a misaligned target needs.
            cycles += 2 if previous.instruction.is_direct_branch else 3
            previous, misaligned_count = ExecutedInstruction(NO_INSTRUCTION), 0
        is_pipelined = _can_pipeline_on_m4(previous, current)
        cycles += _count_m4_cycles(current.instruction, previous.instruction, is_pipelined)
        # The prefetch buffer refills during a multi-cycle instruction, so `misaligned_count` is reset.
        if _is_multi_cycle_on_m4(previous.instruction) and not is_pipelined:
            misaligned_count = 0
        misaligned_count = misaligned_count + 1 if current.is_misaligned else 0
        cycles += misaligned_count == M4_MISALIGNED_RUN_LENGTH
        previous = current
    return cycles


def _can_pipeline_on_m4(previous: ExecutedInstruction, current: ExecutedInstruction) -> bool:
    """Return whether the access `current` overlaps the data phase of the load `previous`.

    They cannot overlap if only one of them reads flash.
    """
    return (
        previous.instruction.kind is InstructionKind.LOAD
        and current.instruction.kind in SINGLE_ACCESS_KINDS
        and previous.reads_flash == current.reads_flash
        and not _has_address_dependency(current.instruction, previous.instruction)
    )


def _count_m4_cycles(instruction: Instruction, previous: Instruction, is_pipelined: bool) -> int:
    kind = instruction.kind
    if kind in ACCESS_KINDS:
        address_stall = previous.kind not in ACCESS_KINDS and _has_address_dependency(instruction, previous)
        bus_stall = kind in LOAD_KINDS and _is_buffered_store(previous)
        if kind in MULTIPLE_ACCESS_KINDS:
            return 1 + instruction.transfer_word_count + address_stall + bus_stall
        return 2 - is_pipelined - _is_buffered_store(instruction) + address_stall + bus_stall
    if kind is InstructionKind.IF_THEN:
        # IT is folded onto a preceding 16-bit instruction.
        return 0 if previous.size == 2 else 1
    return MEAN_DIVISION_CYCLES if kind is InstructionKind.DIVIDE else 1


def _is_multi_cycle_on_m4(instruction: Instruction) -> bool:
    return instruction.kind in (*ACCESS_KINDS, InstructionKind.DIVIDE) and not _is_buffered_store(instruction)


def _is_buffered_store(instruction: Instruction) -> bool:
    """Return whether `instruction` is a store with an immediate offset. The write buffer hides its second cycle."""
    return instruction.kind is InstructionKind.STORE and len(instruction.early_reads) == 1


def _has_address_dependency(access: Instruction, previous: Instruction) -> bool:
    return any(register in previous.writes + previous.writebacks for register in access.early_reads)


def simulate_cortex_m33(executed: Sequence[ExecutedInstruction]) -> int:
    cycles, previous = 0, NO_INSTRUCTION
    # The cycle at which each register's value becomes available.
    ready_cycles: dict[str, int] = defaultdict(int)
    for instruction, is_target, *_ in executed:
        kind = instruction.kind
        cycles += 2 * is_target
        is_16_bit_pair = instruction.size == previous.size == 2
        if kind in (InstructionKind.IF_THEN, InstructionKind.BRANCH) and is_16_bit_pair and not is_target:
            # This instruction is dual-issued with the previous instruction.
            previous = NO_INSTRUCTION
            continue
        cycles = max([cycles, *(ready_cycles[register] for register in instruction.reads + instruction.early_reads)])
        if kind in MULTIPLE_ACCESS_KINDS:
            cycles += instruction.transfer_word_count
        else:
            cycles += MEAN_DIVISION_CYCLES if kind is InstructionKind.DIVIDE else 1
        has_late_result = kind in (InstructionKind.LOAD, InstructionKind.MULTIPLY) or (
            kind is not InstructionKind.LOAD_MULTIPLE and bool(instruction.early_reads)
        )
        for register in instruction.writes:
            ready_cycles[register] = cycles + has_late_result
        previous = instruction
    return cycles


def simulate_cortex_m7(executed: Sequence[ExecutedInstruction]) -> int:
    """Models in-order dual issue with perfect branch prediction. `CostModel` adds the cost of mispredictions."""
    cycle = 0
    # The instruction in the first issue slot of `cycle`, if the second slot is still free.
    unpaired: Instruction | None = None
    # The first cycle at which each register is available to the ALU stage, to the early stage that precedes the ALU,
    # and to the multiplier. The multiplier has no forwarding path from a load.
    ready_for_alu: dict[str, int] = defaultdict(int)
    ready_for_early_stage: dict[str, int] = defaultdict(int)
    ready_for_multiplier: dict[str, int] = defaultdict(int)
    for instruction, is_target, *_ in executed:
        operand_ready_cycles = ready_for_multiplier if instruction.kind is InstructionKind.MULTIPLY else ready_for_alu
        earliest_cycle = max(
            [
                *(operand_ready_cycles[register] for register in instruction.reads),
                *(ready_for_early_stage[register] for register in instruction.early_reads),
                *(ready_for_alu[register] - 1 for register in instruction.late_reads),
            ],
            default=0,
        )
        if unpaired and not is_target and earliest_cycle <= cycle and _can_dual_issue_on_m7(unpaired, instruction):
            unpaired = None
        else:
            cycle, unpaired = max(cycle + 1, earliest_cycle), instruction
        if instruction.kind in MULTIPLE_ACCESS_KINDS:
            cycle, unpaired = cycle + (instruction.transfer_word_count - 1) // 2, None
        elif instruction.kind is InstructionKind.DIVIDE:
            cycle, unpaired = cycle + MEAN_DIVISION_CYCLES - 1, None
        for register in instruction.writes:
            result_cycle = ready_for_alu[register] = cycle + _get_m7_result_latency(instruction)
            ready_for_early_stage[register] = result_cycle + (not _can_use_m7_early_alu(instruction))
            ready_for_multiplier[register] = cycle + 2 if instruction.kind in LOAD_KINDS else result_cycle
        for register in instruction.writebacks:
            ready_for_alu[register], ready_for_early_stage[register] = cycle, cycle + 1
    return cycle


def _can_dual_issue_on_m7(first: Instruction, second: Instruction) -> bool:
    if second.kind in (InstructionKind.SIMD, InstructionKind.DIVIDE, *MULTIPLE_ACCESS_KINDS):
        return False
    # The core has one multiplier and one store path, and cannot use both in one cycle.
    if {first.kind, second.kind} <= {InstructionKind.MULTIPLY, InstructionKind.STORE}:
        return False
    return not (_uses_m7_shifter(first) and _uses_m7_shifter(second))


def _uses_m7_shifter(instruction: Instruction) -> bool:
    return instruction.kind in (InstructionKind.SIMPLE, InstructionKind.SIMD) and bool(instruction.early_reads)


def _get_m7_result_latency(instruction: Instruction) -> int:
    is_subword_load = instruction.mnemonic.startswith(("ldrb", "ldrh", "ldrs"))
    is_saturating = instruction.mnemonic.startswith(("ssat", "usat", "q", "uq"))
    return 2 if instruction.kind is InstructionKind.MULTIPLY or is_subword_load or is_saturating else 1


def _can_use_m7_early_alu(instruction: Instruction) -> bool:
    is_unshifted_add = instruction.mnemonic.startswith(("add", "sub", "mov")) and not instruction.early_reads
    return is_unshifted_add or instruction.kind is InstructionKind.SHIFT


PIPELINES: dict[str, Pipeline] = {
    "cortex-m0": partial(simulate_cortex_m0, refill_cycles=2),
    "cortex-m0plus": partial(simulate_cortex_m0, refill_cycles=1),
    "cortex-m4": simulate_cortex_m4,
    "cortex-m33": simulate_cortex_m33,
    "cortex-m7": simulate_cortex_m7,
}
# The penalty for a mispredicted branch, on the cores that have a branch predictor.
MISPREDICTION_CYCLES = {"cortex-m7": 6}
