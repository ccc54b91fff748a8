"""The CPU pipeline models reproduce published Cortex-M instruction timings. docs/latency.md lists the publications."""

import pytest

from firmware_gen.estimation.cycles.cost_model import CostModel
from firmware_gen.estimation.cycles.emulator import INPUT_BUFFER_ADDRESS, THUMB_BIT
from firmware_gen.estimation.cycles.instructions import decode_instructions
from firmware_gen.estimation.cycles.pipelines import PIPELINES, ExecutedInstruction
from firmware_gen.targets.board import Timing
from tests.support.assembly import assemble_cortex_m4

ZERO_WAIT_STATES = Timing(mhz=1)
# Instruction sequences that are decoded but never run.
SEQUENCES = {
    "independent_loads": "ldr r1, [r0]; ldr r2, [r0, #4]; ldr r3, [r0, #8]",
    "dependent_loads": "ldr r1, [r0]; ldr r2, [r1]",
    "load_double": "ldrd r2, r3, [r0]",
    "load_multiple": "ldm r0, {r1-r4}",
    "load_and_use": "ldr r1, [r0]; add r2, r1",
    "independent_adds": "add r1, r0; add r2, r0; add r3, r0; add r4, r0",
    "chained_macs": "smlad r2, r0, r1, r2; smlad r2, r0, r1, r2; smlad r2, r0, r1, r2",
    "macs_and_loads": "smlad r2, r0, r1, r2; ldr r4, [r6]; smlad r3, r0, r1, r3; ldr r5, [r6, #4]",
    "sign_extensions": "sxtb16 r1, r0; sxtb16 r2, r0, ror #8",
}
ADD_32_BIT = "add.w r2, r2, #1; "
# A 16-bit instruction, after which 32-bit instructions straddle word boundaries.
MISALIGN = "add.n r3, r3; "
# Function bodies, which receive two addresses in r0 and r1.
FUNCTIONS = {
    "empty": "",
    "two_loads": "ldr r2, [r0]; ldr r3, [r1]",
    "load_and_store": "ldr r2, [r0]; str r2, [r1]",
    "store_and_ldm": "str r2, [r0]; ldm r1, {r1-r3}",
    "ldrd_after_address": "adds r0, #4; ldrd r2, r3, [r0]",
    "aligned_3": 3 * ADD_32_BIT,
    "misaligned_2": MISALIGN + 2 * ADD_32_BIT,
    "misaligned_3": MISALIGN + 3 * ADD_32_BIT,
    "misaligned_9": MISALIGN + 9 * ADD_32_BIT,
    "two_misaligned_runs": MISALIGN + 3 * ADD_32_BIT + "ldrd r2, r3, [r0]; " + 3 * ADD_32_BIT,
    "aligned_loads": 4 * "ldr.w r2, [r0]; ",
    "misaligned_loads": MISALIGN + 4 * "ldr.w r2, [r0]; ",
    "taken_b": "movs r2, #0; b 1f; nop; 1:",
    "taken_cbz": "movs r2, #0; cbz r2, 1f; nop; 1:",
    "taken_cbnz": "movs r2, #1; cbnz r2, 1f; nop; 1:",
    "untaken_cbz": "movs r2, #1; cbz r2, 1f; nop; 1:",
    "taken_bx": "adr.w r2, 1f + 1; bx r2; nop; 1:",
    # The first load alternates between the two addresses.
    "alternating_loop": "movs r3, #100; 1: ldr r2, [r0]; ldr r2, [sp, #-4]; mov r2, r0; mov r0, r1; mov r1, r2; "
    "subs r3, #1; bne 1b",
    "long_block_loop": "movw r3, #500; 1: .rept 200; ldr r2, [r0]; ldr r2, [r1]; .endr; subs r3, #1; bne.w 1b",
}


@pytest.fixture(scope="module")
def emulator(tmp_path_factory):
    functions = {name: f"{body}; bx lr" for name, body in FUNCTIONS.items()}
    return assemble_cortex_m4(SEQUENCES | functions, tmp_path_factory.mktemp("assembly"))


def count_cycles(emulator, name, memories=("ram", "ram"), cpu="cortex-m4", sample_interval=0):
    """Return the cycles of function `name` minus those of an empty function.

    `memories` gives the memory, "ram" or "flash", that each of the function's two pointer arguments points to.
    """
    arguments = [
        emulator.symbols["table"].address if memory == "flash" else INPUT_BUFFER_ADDRESS for memory in memories
    ]

    def estimate_cycles(symbol):
        segments = emulator.trace_call(emulator.symbols[symbol].address, *arguments, sample_interval=sample_interval)
        return CostModel(emulator, cpu).estimate_cost(segments, ZERO_WAIT_STATES).cycles

    return estimate_cycles(name) - estimate_cycles("empty")


# The M0+ and M4 values are from Arm's manuals, and the others from published measurements of silicon.
@pytest.mark.parametrize(
    ("name", "expected"),
    {
        "independent_loads": {"cortex-m0plus": 6, "cortex-m4": 4, "cortex-m33": 3, "cortex-m7": 2},
        "dependent_loads": {"cortex-m0plus": 4, "cortex-m4": 4, "cortex-m33": 3, "cortex-m7": 3},
        "load_double": {"cortex-m4": 3, "cortex-m33": 2, "cortex-m7": 1},
        "load_multiple": {"cortex-m0plus": 5, "cortex-m4": 5, "cortex-m33": 4, "cortex-m7": 2},
        "load_and_use": {"cortex-m4": 3, "cortex-m33": 3, "cortex-m7": 2},
        "independent_adds": {"cortex-m0plus": 4, "cortex-m4": 4, "cortex-m33": 4, "cortex-m7": 2},
        "chained_macs": {"cortex-m4": 3, "cortex-m33": 3, "cortex-m7": 3},
        "macs_and_loads": {"cortex-m4": 6, "cortex-m33": 4, "cortex-m7": 2},
        "sign_extensions": {"cortex-m4": 2, "cortex-m7": 2},
    }.items(),
)
def test_pipeline_matches_published_timings(emulator, name, expected):
    address, size = emulator.symbols[name]
    instructions = decode_instructions(emulator.read_memory(address & ~THUMB_BIT, size))
    executed = [ExecutedInstruction(instruction) for instruction in instructions]
    assert {cpu: PIPELINES[cpu](executed) for cpu in expected} == expected


@pytest.mark.parametrize(
    ("name", "memories", "expected"),
    [
        ("two_loads", ("ram", "ram"), 3),
        ("two_loads", ("flash", "flash"), 3),
        ("two_loads", ("flash", "ram"), 4),
        ("two_loads", ("ram", "flash"), 4),
        ("load_and_store", ("ram", "ram"), 2),
        ("load_and_store", ("flash", "ram"), 3),
    ],
)
def test_m4_overlaps_consecutive_accesses_only_to_the_same_memory(emulator, name, memories, expected):
    assert count_cycles(emulator, name, memories) == expected


def test_m4_load_cost_depends_on_the_memory_that_each_execution_reads(emulator):
    ram_only_cycles = count_cycles(emulator, "alternating_loop")
    # In 50 of the 100 iterations, the first load reads flash, so the RAM load after it takes one more cycle.
    assert count_cycles(emulator, "alternating_loop", ("flash", "ram")) == ram_only_cycles + 50


def test_sampled_trace_that_splits_a_basic_block_matches_the_full_trace(emulator):
    traced_cycles = count_cycles(emulator, "long_block_loop", ("flash", "ram"))
    sampled_cycles = count_cycles(emulator, "long_block_loop", ("flash", "ram"), sample_interval=20_000)
    # The loop has 500 iterations of 400 loads, and each load takes 2 cycles.
    assert traced_cycles == pytest.approx(500 * 400 * 2, rel=0.01)
    assert sampled_cycles == pytest.approx(traced_cycles, rel=0.005)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("aligned_3", 3),
        ("misaligned_2", 3),
        ("misaligned_3", 4 + 1),
        ("misaligned_9", 10 + 1),
        ("two_misaligned_runs", 10 + 2),
        ("aligned_loads", 5),
        ("misaligned_loads", 6 + 1),
    ],
)
def test_m4_stalls_once_per_sequence_of_three_or_more_misaligned_instructions(emulator, name, expected):
    assert count_cycles(emulator, name) == expected


@pytest.mark.parametrize(("name", "expected"), [("store_and_ldm", 2 + 4), ("ldrd_after_address", 1 + 1 + 3)])
def test_m4_ldm_and_ldrd_have_the_same_stalls_as_ldr(emulator, name, expected):
    assert count_cycles(emulator, name) == expected


@pytest.mark.parametrize(
    ("name", "expected"),
    [("taken_b", 1 + 3), ("taken_cbz", 1 + 3), ("taken_cbnz", 1 + 3), ("untaken_cbz", 1 + 1 + 1), ("taken_bx", 1 + 4)],
)
def test_m4_branch_takes_3_cycles_to_an_immediate_target_and_4_to_a_register(emulator, name, expected):
    assert count_cycles(emulator, name) == expected


def test_m4_stalls_do_not_apply_to_m33(emulator):
    assert count_cycles(emulator, "misaligned_3", cpu="cortex-m33") == 4
    ram_only_cycles = count_cycles(emulator, "two_loads", cpu="cortex-m33")
    assert count_cycles(emulator, "two_loads", ("flash", "ram"), "cortex-m33") == ram_only_cycles
