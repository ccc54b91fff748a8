"""Measures the RAM and flash usage of an ELF file."""

from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from elftools.common.exceptions import ELFError
from elftools.elf.constants import SH_FLAGS
from elftools.elf.elffile import ELFFile

from firmware_gen.utils.errors import InputError

# The linker script's output section for the tensor arena, if the arena is in a separate RAM bank.
ARENA_SECTION = ".arena"


@dataclass(frozen=True)
class Footprint:
    ram_bytes: int
    flash_bytes: int


class _Section(NamedTuple):
    name: str
    address: int
    size: int
    is_writable: bool
    # False for a section such as .bss, which occupies no space in the file or in flash.
    has_content: bool


def measure_section_sizes(binary: Path, stack_bytes: int) -> Footprint:
    """Return the footprint as the sum of the section sizes. The stack is not a section, so `stack_bytes` is added."""
    sections = _read_allocated_sections(binary)
    return Footprint(
        ram_bytes=stack_bytes + sum(section.size for section in sections if section.is_writable),
        flash_bytes=sum(section.size for section in sections if section.has_content),
    )


def measure_address_ranges(binary: Path, ram_origin: int, flash_origin: int) -> Footprint:
    """Return the footprint from each memory region's origin to the end of its last section.

    Like the linker's own count, this includes alignment gaps.
    """
    ram_end, flash_end, initializer_bytes, separate_arena_bytes = ram_origin, flash_origin, 0, 0
    for section in _read_allocated_sections(binary):
        section_end = section.address + section.size
        region_origin = max(
            (origin for origin in (ram_origin, flash_origin) if origin <= section.address), default=None
        )
        if section.name == ARENA_SECTION:
            separate_arena_bytes += section.size
        elif not section.has_content or region_origin == ram_origin:
            ram_end = max(ram_end, section_end)
            # The initial values of .data are stored in flash.
            initializer_bytes += section.size if section.has_content else 0
        elif region_origin == flash_origin:
            flash_end = max(flash_end, section_end)
    return Footprint(ram_end - ram_origin + separate_arena_bytes, flash_end - flash_origin + initializer_bytes)


def read_section_address(binary: Path, section_name: str) -> int:
    try:
        return {section.name: section.address for section in _read_allocated_sections(binary)}[section_name]
    except (ELFError, KeyError) as error:
        raise InputError(f"{binary} is corrupt, or was not linked by this tool. Generate it again.") from error


def _read_allocated_sections(binary: Path) -> list[_Section]:
    with binary.open("rb") as file:
        return [
            _Section(
                section.name,
                section["sh_addr"],
                section["sh_size"],
                is_writable=bool(section["sh_flags"] & SH_FLAGS.SHF_WRITE),
                has_content=section["sh_type"] != "SHT_NOBITS",
            )
            for section in ELFFile(file).iter_sections()
            if section["sh_flags"] & SH_FLAGS.SHF_ALLOC
        ]
