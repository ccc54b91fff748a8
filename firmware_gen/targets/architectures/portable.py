"""The architecture for any processor with a C99 compiler.

The user compiles the generated C library for that processor. `firmware_gen verify` runs the same source on the host.
"""

from pathlib import Path

from firmware_gen.targets.architectures.host import Host
from firmware_gen.targets.footprint import Footprint, measure_section_sizes
from firmware_gen.utils.external_tools import get_clang_command, run_tool
from firmware_gen.utils.temporary_directories import create_temporary_directory
from firmware_gen.utils.threads import map_in_threads

# The footprint is measured for a typical 32-bit microcontroller, because the host's code size is not representative.
RV32_FLAGS = ("-target", "riscv32-freestanding", "-mcpu=generic_rv32+m+c", "-O2", "-g0", "-fno-unwind-tables")


class Portable(Host):
    name = "portable"
    supports_python = False
    system_ram_bytes = 0

    def find_board_error(self) -> str | None:
        return None if self.board.isa == "portable" else 'is for any processor, so it needs isa = "portable"'

    def get_max_threads(self) -> int:
        return 1

    def measure_footprint(self, binary: Path, arena_bytes: int) -> Footprint:
        """Return the footprint of the library alone.

        `binary` is the host executable, in the firmware's `emulated/` directory. Its path is used only to find the
        library's sources.
        """
        with create_temporary_directory() as object_directory:

            def measure_source(source: Path) -> Footprint:
                object_path = object_directory / f"{source.stem}.o"
                run_tool([*get_clang_command(), *RV32_FLAGS, "-c", source, "-o", object_path])
                return measure_section_sizes(object_path, stack_bytes=0)

            footprints = list(map_in_threads(measure_source, binary.parents[1].glob("library/src/*.c")))
        return Footprint(
            ram_bytes=self.board.stack_bytes + sum(footprint.ram_bytes for footprint in footprints),
            flash_bytes=sum(footprint.flash_bytes for footprint in footprints),
        )


ARCHITECTURE = Portable
