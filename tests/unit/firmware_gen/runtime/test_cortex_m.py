"""The cycle counter in cortex_m.h, run on the host against simulated debug registers."""

import platform
import subprocess

import pytest

from firmware_gen.utils.external_tools import run_tool
from firmware_gen.utils.runtime_directory import RUNTIME_DIRECTORY
from tests.support.paths import require_programs

PROGRAM = """
#include <stdio.h>
#include <sys/mman.h>
#include "cortex_m.h"
#define DEMCR REGISTER(0xe000edfc)
#define DWT_CTRL REGISTER(0xe0001000)
#define DWT_CYCCNT REGISTER(0xe0001004)
/* Advances the counter by `duration` if it is enabled, and prints what cycles() measured. */
static void print_measured_cycles(uint32_t duration) {
    uint64_t start = cycles();
    if (DEMCR >> 24 & 1 && DWT_CTRL & 1) DWT_CYCCNT += duration;
    printf("%llu ", (unsigned long long)(cycles() - start));
}
int main(void) {
    void *registers = (void *)0xe0000000;
    if (mmap(registers, 0x10000, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0) != registers) return 1;
    start_counting_cycles();
    print_measured_cycles(100);
    DEMCR = 0; /* pyOCD does this when it disconnects. */
    print_measured_cycles(4000000000u);
    DWT_CTRL = 0;
    print_measured_cycles(3000000000u); /* The counter also wraps around here. */
}
"""


@require_programs("gcc")
@pytest.mark.skipif(platform.system() != "Linux", reason="requires Linux's address space layout")
def test_cycles_are_counted_after_a_debugger_has_stopped_the_counter(tmp_path):
    (tmp_path / "main.c").write_text(PROGRAM)
    run_tool(["gcc", "main.c", f"-I{RUNTIME_DIRECTORY / 'cortex_m'}", f"-I{RUNTIME_DIRECTORY / 'harness'}"], tmp_path)
    assert subprocess.check_output([tmp_path / "a.out"], text=True, timeout=60) == "100 4000000000 3000000000 "
