"""Cycle estimates for small Thumb loops, with and without flash wait states."""

import pytest

from firmware_gen.estimation.cycles.cost_model import CostModel
from firmware_gen.targets.board import Timing
from tests.support.assembly import assemble_cortex_m4

ZERO_WAIT_STATES = Timing(mhz=1)
# Each loop has 100 iterations.
FUNCTIONS = {
    "empty_loop": "movs r1, #100; 1: subs r1, #1; bne 1b; bx lr",
    "sequential_reads": "ldr r0, =table; movs r1, #100; 1: ldr r2, [r0], #4; subs r1, #1; bne 1b; bx lr; .ltorg",
    "repeated_read": "ldr r0, =table; movs r1, #100; 1: ldr r2, [r0]; subs r1, #1; bne 1b; bx lr; .ltorg",
    "conditional_reads": "ldr r0, =table; movs r1, #100; 1: cmp r1, #50; ite hi; ldrhi r2, [r0]; ldrls r3, [r0]; "
    "b 2f; 2: subs r1, #1; bne 1b; bx lr; .ltorg",
    "long_loop": "movs r1, #100; 1: .rept 128; add.w r2, r2, #1; .endr; subs r1, #1; bne 1b; bx lr",
}


@pytest.fixture(scope="module")
def emulator(tmp_path_factory):
    return assemble_cortex_m4(FUNCTIONS, tmp_path_factory.mktemp("assembly"))


def estimate_cycles(emulator, name, timing=ZERO_WAIT_STATES, cpu="cortex-m4"):
    return CostModel(emulator, cpu).estimate_cost(emulator.trace_call(emulator.symbols[name].address), timing).cycles


@pytest.mark.parametrize(("cpu", "cycles_per_iteration"), [("cortex-m0", 4), ("cortex-m0plus", 3), ("cortex-m4", 4)])
def test_taken_branch_refills_the_pipeline(emulator, cpu, cycles_per_iteration):
    assert estimate_cycles(emulator, "empty_loop", cpu=cpu) == pytest.approx(100 * cycles_per_iteration, abs=4)


def test_flash_read_in_an_it_block_does_not_skip_later_instructions(emulator):
    (segment,) = emulator.trace_call(emulator.symbols["conditional_reads"].address)
    assert CostModel(emulator, "cortex-m4").estimate_cost([segment], ZERO_WAIT_STATES).instructions == 3 + 100 * 7
    assert len(segment.measured.flash_reads) == 1 + 100


def test_each_cache_miss_costs_the_flash_wait_states(emulator):
    def count_misses(name, **cache_settings):
        timing = Timing(mhz=1, flash_wait_states=5, line_bytes=16, **cache_settings)
        return (estimate_cycles(emulator, name, timing) - estimate_cycles(emulator, name)) / 5

    # The first miss is the literal that holds the address of `table`.
    assert count_misses("sequential_reads", code_in_ram=True, data_cache_bytes=128) == 1 + 400 / 16
    assert count_misses("repeated_read", code_in_ram=True, data_cache_bytes=128) == 1 + 1
    # The loop spans 33 cache lines. They miss once if the loop fits in the cache, and otherwise in every iteration.
    assert count_misses("long_loop", code_cache_bytes=1024) == 33
    assert count_misses("long_loop", code_cache_bytes=256) == 100 * 33
    # Prefetching a line takes 6 cycles, and overlaps the execution of the previous 16-byte line. One iteration executes
    # 516 bytes of code in 132 cycles. The first line of each iteration is a branch target, so it is not prefetched.
    stall_cycles_per_line = 6 - 16 * 132 / 516
    expected_misses = 100 * (1 + 32 * stall_cycles_per_line / 5)
    assert count_misses("long_loop", code_cache_bytes=256, prefetch=True) == pytest.approx(expected_misses, rel=0.01)
