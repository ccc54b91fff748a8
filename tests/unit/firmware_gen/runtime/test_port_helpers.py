"""The helper functions that the shipped board ports use are declared under their current names.

A port is the board-specific C code. Users often copy a shipped port, so renaming a helper would break their copies.
That is why the names below are kept. The headers document what each one does.
"""

from firmware_gen.targets.catalog import BOARDS_DIRECTORY
from firmware_gen.utils.external_tools import run_tool
from firmware_gen.utils.runtime_directory import RUNTIME_DIRECTORY
from tests.support.fake_sensors import FAKE_ARDUINO_DIRECTORY
from tests.support.paths import require_programs

HELPERS_BY_HEADER = {
    "cortex_m.h": "boot_word enable_wake_up clear_wake_up wait_for_wake_up synchronize_pipeline "
    "start_counting_cycles cycles enable_m7_caches",
    "qemu_board.h": "board_start uart_poll uart_send read_elapsed_nanoseconds extend_to_64_bits",
    "stm32.h": "wait_until_set poll_until_set enable_clock set_field give_pin_to usart_write serve_usart",
    "serial_port.h": "start_harness serve_harness host_spoke_within",
}
INCLUDE_DIRECTORIES = (
    *(RUNTIME_DIRECTORY / name for name in ("harness", "cortex_m", "qemu")),
    *(BOARDS_DIRECTORY / name for name in ("nucleo-f446re", "nano33ble")),
    FAKE_ARDUINO_DIRECTORY,
)


@require_programs("g++")
def test_headers_declare_the_port_helpers(tmp_path):
    includes = "".join(f'#include "{header}"\n' for header in HELPERS_BY_HEADER)
    references = "".join(f"(void)&{name};\n" for names in HELPERS_BY_HEADER.values() for name in names.split())
    (tmp_path / "port.cc").write_text(f"{includes}void reference_helpers() {{\n{references}}}\n")
    (tmp_path / "harness_settings.h").write_text("#define HARNESS_BAUD 115200\n")
    include_flags = (f"-I{directory}" for directory in (tmp_path, *INCLUDE_DIRECTORIES))
    run_tool(["g++", "-fsyntax-only", *include_flags, "port.cc"], tmp_path)
