"""Runs functions of a linked Cortex-M firmware in the Unicorn emulator, and records sampled execution traces."""

import ctypes
import gc
import mmap
import random
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import unicorn
from elftools.elf.constants import SH_FLAGS
from elftools.elf.elffile import ELFFile
from unicorn import arm_const

# A start address and an exclusive end address.
AddressRange = tuple[int, int]
# The address and the size in bytes of a sequence of instructions in which only the last can branch.
BasicBlock = tuple[int, int]

PAGE_BYTES = 4096
# The emulator's own memory is at addresses that no firmware uses.
STACK_RANGE = 0x9F000000, 0x9F004000
INPUT_BUFFER_ADDRESS = 0xA0000000
# The address and the machine code of a function that only returns (BX LR).
EMPTY_FUNCTION_ADDRESS, EMPTY_FUNCTION_CODE = 0x9F100000, b"\x70\x47"
# Emulation stops when a call returns to this address.
RETURN_ADDRESS = 0x9F100004
# Bit 0 of a branch target selects the Thumb instruction set.
THUMB_BIT = 1

# Tracing is much slower than running, so a long call is traced only in segments of this many instructions.
SEGMENT_INSTRUCTIONS = 4096
# Each segment except the first starts with this many instructions that only warm up the caches. A kernel reuses a
# block of weights after thousands of instructions, so a shorter warm-up would count cache hits as misses.
WARM_UP_INSTRUCTIONS = 2560
# `count_instructions` overestimates a count by at most max(COUNT_TOLERANCE * count, MIN_COUNT_INCREMENT).
COUNT_TOLERANCE, MIN_COUNT_INCREMENT = 1 / 8, 512
# Unicorn's own instruction limit for "no limit" is 0. It is not used, because code that Unicorn translates during such
# a run ignores the limits of all later runs.
UNLIMITED_INSTRUCTIONS = 2**62
# Unicorn's default is 1 GiB per core (Unicorn instance). A full buffer is flushed, so its size only affects speed.
TRANSLATION_BUFFER_BYTES = 32 * 2**20
# Unicorn's other allocations for one core.
CORE_OVERHEAD_BYTES = 16 * 2**20
# With less free address space than this, unreferenced cores are collected before another is created.
GC_THRESHOLD_BYTES = 512 * 2**20

# The high byte of an IT instruction, and the bits of the CPSR that hold the state of an IT block.
IT_OPCODE, IT_STATE_MASK = 0xBF, 0x0600FC00
# The mask field of an IT instruction. It is zero in the hint instructions, such as NOP, which have the same high byte.
IT_MASK_FIELD = 0x000F
# An IT block has up to four instructions, so the last one starts at most this many bytes after the IT.
MAX_IT_DISTANCE_BYTES = 14

# The registers, other than the PC, that are copied from the fast core to the tracing core. See `Emulator`.
COPIED_REGISTERS = [
    *range(arm_const.UC_ARM_REG_R0, arm_const.UC_ARM_REG_R12 + 1),
    *(arm_const.UC_ARM_REG_CPSR, arm_const.UC_ARM_REG_SP, arm_const.UC_ARM_REG_LR),
    *range(arm_const.UC_ARM_REG_D0, arm_const.UC_ARM_REG_D15 + 1),
]


@dataclass(frozen=True)
class ExecutionTrace:
    blocks: list[BasicBlock] = field(default_factory=list)
    # The address of each data read from flash. Instruction fetches are not included.
    flash_reads: list[int] = field(default_factory=list)
    # For each entry of `blocks`, the addresses of the instructions that read flash in that execution of the block.
    flash_loads: list[tuple[int, ...]] = field(default_factory=list)


class TraceSegment(NamedTuple):
    measured: ExecutionTrace
    # The trace immediately before `measured`, which determines the initial contents of the caches.
    warm_up: ExecutionTrace = ExecutionTrace()
    # (instructions in `measured`, instructions of the call that this sample represents).
    # None for the last segment of a call, because that segment is traced in full.
    instruction_counts: tuple[int, int] | None = None


class Symbol(NamedTuple):
    address: int
    size: int


class EmulationError(Exception):
    pass


class _Snapshot(NamedTuple):
    context: Any
    ram_contents: list[bytes]


class _Core:
    """A Unicorn instance with a private copy of the firmware's memory. Snapshots include only `ram_ranges`."""

    def __init__(self, cpu: str, read_only_ranges: list[AddressRange], ram_ranges: list[AddressRange]) -> None:
        _require_address_space(TRANSLATION_BUFFER_BYTES + CORE_OVERHEAD_BYTES)
        # The M7's instruction set includes those of the M0 and the M4.
        cpu_model = arm_const.UC_CPU_ARM_CORTEX_M33 if cpu == "cortex-m33" else arm_const.UC_CPU_ARM_CORTEX_M7
        self.unicorn: Any = unicorn.Uc(unicorn.UC_ARCH_ARM, unicorn.UC_MODE_THUMB, cpu_model)
        self.unicorn.ctl_set_tcg_buffer_size(TRANSLATION_BUFFER_BYTES)
        for start, end in read_only_ranges:
            self.unicorn.mem_map(start, end - start)
        self._ram_buffers = [ctypes.create_string_buffer(end - start) for start, end in ram_ranges]
        for (start, end), buffer in zip(ram_ranges, self._ram_buffers, strict=True):
            self.unicorn.mem_map_ptr(start, end - start, unicorn.UC_PROT_ALL, buffer)

    @property
    def program_counter(self) -> int:
        return int(self.unicorn.reg_read(arm_const.UC_ARM_REG_PC))

    @property
    def has_returned(self) -> bool:
        return self.program_counter == RETURN_ADDRESS

    def run(self, max_instructions: int) -> None:
        """Continue until the current call returns or `max_instructions` have been executed."""
        try:
            self.unicorn.emu_start(self.program_counter | THUMB_BIT, RETURN_ADDRESS, count=max_instructions)
        except unicorn.UcError as error:
            raise EmulationError(f"{error}, near address {self.program_counter:#x}") from error

    def take_snapshot(self) -> _Snapshot:
        return _Snapshot(self.unicorn.context_save(), [bytes(buffer) for buffer in self._ram_buffers])

    def restore_snapshot(self, snapshot: _Snapshot) -> None:
        """Restore a `snapshot` of this core."""
        self.unicorn.context_restore(snapshot.context)
        self._restore_ram(snapshot)

    def import_snapshot(self, snapshot: _Snapshot) -> None:
        """Load another core's `snapshot`. A saved context has pointers into its core, so each register is copied."""
        for register in COPIED_REGISTERS:
            self.unicorn.reg_write(register, snapshot.context.reg_read(register))
        self.unicorn.reg_write(arm_const.UC_ARM_REG_PC, snapshot.context.reg_read(arm_const.UC_ARM_REG_PC) | THUMB_BIT)
        self._restore_ram(snapshot)

    def _restore_ram(self, snapshot: _Snapshot) -> None:
        for buffer, content in zip(self._ram_buffers, snapshot.ram_contents, strict=True):
            ctypes.memmove(buffer, content, len(content))


class Emulator:
    """Loads the ELF file `binary`, and maps at least `input_buffer_bytes` at `INPUT_BUFFER_ADDRESS`.

    There are two emulated cores. The fast core has no hooks, and runs each call in full. The tracing core has hooks,
    and replays segments of the call from the fast core's snapshots.
    """

    def __init__(self, binary: Path, cpu: str, input_buffer_bytes: int = 0) -> None:
        with binary.open("rb") as file:
            elf = ELFFile(file)
            symbol_table: Any = elf.get_section_by_name(".symtab")
            self.symbols = {
                symbol.name: Symbol(symbol["st_value"], symbol["st_size"]) for symbol in symbol_table.iter_symbols()
            }
            sections = [section for section in elf.iter_sections() if section["sh_flags"] & SH_FLAGS.SHF_ALLOC]
            section_contents = {section["sh_addr"]: section.data() for section in sections if section["sh_size"]}
        self._mapped_ranges = _compute_mapped_ranges(section_contents)
        # A range is RAM if it contains a zero-initialized section, and flash otherwise.
        bss_addresses = [section["sh_addr"] for section in sections if section["sh_type"] == "SHT_NOBITS"]
        ram_ranges = [
            (start, end) for start, end in self._mapped_ranges if any(start <= bss < end for bss in bss_addresses)
        ]
        flash_ranges = [address_range for address_range in self._mapped_ranges if address_range not in ram_ranges]
        read_only_ranges = [
            *flash_ranges,
            (INPUT_BUFFER_ADDRESS, INPUT_BUFFER_ADDRESS + (input_buffer_bytes // PAGE_BYTES + 2) * PAGE_BYTES),
            (EMPTY_FUNCTION_ADDRESS, EMPTY_FUNCTION_ADDRESS + PAGE_BYTES),
        ]
        try:
            self._fast_core = _Core(cpu, read_only_ranges, [*ram_ranges, STACK_RANGE])
            self._tracing_core = _Core(cpu, read_only_ranges, [*ram_ranges, STACK_RANGE])
        except (unicorn.UcError, MemoryError) as error:
            raise EmulationError(f"cannot allocate the firmware's memory ({error})") from error
        for address, content in [*section_contents.items(), (EMPTY_FUNCTION_ADDRESS, EMPTY_FUNCTION_CODE)]:
            self.write_memory(address, content)
        self._trace, self._random = ExecutionTrace(), random.Random(0)
        self._may_be_conditional = cache(self._has_nearby_it_instruction)
        self._tracing_core.unicorn.hook_add(unicorn.UC_HOOK_BLOCK, self._record_block)
        for start, end in flash_ranges:
            self._tracing_core.unicorn.hook_add(unicorn.UC_HOOK_MEM_READ, self._record_read, begin=start, end=end - 1)

    def read_memory(self, address: int, size: int) -> bytes:
        return bytes(self._fast_core.unicorn.mem_read(address, size))

    def write_memory(self, address: int, content: bytes) -> None:
        for core in (self._fast_core, self._tracing_core):
            core.unicorn.mem_write(address, content)

    def trace_call(self, function: int, *arguments: int, sample_interval: int = 0) -> list[TraceSegment]:
        """Run the function at address `function` with up to four `arguments`, and return its trace segments.

        One segment is traced per `sample_interval` instructions. An interval of 0 traces every instruction.
        """
        self._prepare_call(function, arguments)
        segments = list(self._sample_segments(sample_interval))
        self._tracing_core.import_snapshot(self._fast_core.take_snapshot())
        remainder = self._record_trace(UNLIMITED_INSTRUCTIONS)
        self._fast_core.run(UNLIMITED_INSTRUCTIONS)
        return [*segments, TraceSegment(remainder)]

    def count_instructions(self, function: int, *arguments: int) -> int:
        """Run `function` without tracing, and return an upper bound on its instruction count."""
        self._prepare_call(function, arguments)
        instruction_count = 0
        while not self._fast_core.has_returned:
            increment = max(MIN_COUNT_INCREMENT, round(instruction_count * COUNT_TOLERANCE))
            self._fast_core.run(increment)
            instruction_count += increment
        return instruction_count

    def _prepare_call(self, function: int, arguments: tuple[int, ...]) -> None:
        write_register = self._fast_core.unicorn.reg_write
        for index, argument in enumerate(arguments):
            write_register(arm_const.UC_ARM_REG_R0 + index, argument)
        write_register(arm_const.UC_ARM_REG_SP, STACK_RANGE[1])
        write_register(arm_const.UC_ARM_REG_LR, RETURN_ADDRESS | THUMB_BIT)
        write_register(arm_const.UC_ARM_REG_PC, function | THUMB_BIT)

    def _sample_segments(self, interval: int) -> Iterator[TraceSegment]:
        """Advance the fast core, and yield one segment per `interval` instructions.

        `interval` is halved whenever it exceeds the rest of the call. `trace_call` traces the last few thousand
        instructions itself.
        """
        if interval <= 2 * SEGMENT_INSTRUCTIONS or not (snapshot := self._try_advance(SEGMENT_INSTRUCTIONS, 0)):
            return
        self._tracing_core.import_snapshot(snapshot)
        first_trace = self._record_measured_trace(SEGMENT_INSTRUCTIONS)
        yield TraceSegment(first_trace, instruction_counts=(SEGMENT_INSTRUCTIONS, SEGMENT_INSTRUCTIONS))
        measured_count = SEGMENT_INSTRUCTIONS - WARM_UP_INSTRUCTIONS
        while interval > SEGMENT_INSTRUCTIONS:
            # A fixed offset could alias with a loop's period.
            if snapshot := self._try_advance(interval, self._random.randrange(interval - SEGMENT_INSTRUCTIONS)):
                self._tracing_core.import_snapshot(snapshot)
                warm_up = self._record_trace(WARM_UP_INSTRUCTIONS)
                yield TraceSegment(self._record_measured_trace(measured_count), warm_up, (measured_count, interval))
            else:
                interval //= 2

    def _try_advance(self, instruction_count: int, snapshot_offset: int) -> _Snapshot | None:
        """Run the fast core for `instruction_count` instructions, and return its state after `snapshot_offset` of them.

        If the call returns before `instruction_count` is reached, roll back and return None, because Unicorn does not
        report how many instructions ran.
        """
        core = self._fast_core
        initial_snapshot = snapshot = core.take_snapshot()
        if snapshot_offset:
            core.run(snapshot_offset)
            snapshot = core.take_snapshot()
        if not core.has_returned:
            core.run(instruction_count - snapshot_offset)
        if core.has_returned:
            core.restore_snapshot(initial_snapshot)
            return None
        return snapshot

    def _record_trace(self, max_instructions: int) -> ExecutionTrace:
        self._trace = ExecutionTrace()
        self._tracing_core.run(max_instructions)
        return self._trace

    def _record_measured_trace(self, instruction_count: int) -> ExecutionTrace:
        trace = self._record_trace(instruction_count)
        # The trace may end inside a basic block, but `CostModel` simulates whole blocks. Run the rest of that block to
        # find all of its flash loads.
        _, last_block_bytes = trace.blocks[-1]
        trace.flash_loads[-1] += self._record_trace(last_block_bytes // 2).flash_loads[0]
        return trace

    def _record_block(self, _unicorn: object, address: int, size: int, _user_data: object) -> None:
        self._trace.blocks.append((address, size))
        self._trace.flash_loads.append(())

    def _record_read(self, core: Any, _access: int, address: int, _size: int, _value: int, _user_data: object) -> None:
        self._trace.flash_reads.append(address)
        self._trace.flash_loads[-1] += (core.reg_read(arm_const.UC_ARM_REG_PC),)
        # Unicorn writes the IT state to the CPSR before calling this hook, and never clears that state. A stale state
        # would make the core skip later instructions. The translated code does not need the state, so clear it.
        if self._may_be_conditional(self._trace.blocks[-1]):
            core.reg_write(arm_const.UC_ARM_REG_CPSR, core.reg_read(arm_const.UC_ARM_REG_CPSR) & ~IT_STATE_MASK)

    def _has_nearby_it_instruction(self, block: BasicBlock) -> bool:
        """Return whether an IT instruction may cover part of `block`.

        Data, or half of a 32-bit instruction, can give a false positive, which only costs time.
        """
        address, size = block
        range_start = max(start for start, _ in self._mapped_ranges if start <= address)
        lookback_bytes = min(MAX_IT_DISTANCE_BYTES, address - range_start)
        halfwords = memoryview(self.read_memory(address - lookback_bytes, lookback_bytes + size)).cast("H")
        return any(halfword >> 8 == IT_OPCODE and halfword & IT_MASK_FIELD for halfword in halfwords)


def _require_address_space(size: int) -> None:
    """Test that `size` bytes can be mapped, because Unicorn exits the process if it cannot map its buffers."""
    if not _can_map(GC_THRESHOLD_BYTES):
        # Unicorn's hooks form reference cycles, so only the garbage collector frees a core.
        gc.collect()
    if not _can_map(size):
        raise EmulationError(f"cannot allocate {size // 2**20} MiB of address space")


def _can_map(size: int) -> bool:
    try:
        mmap.mmap(-1, size).close()
    except OSError:
        return False
    return True


def _compute_mapped_ranges(section_contents: dict[int, bytes]) -> list[AddressRange]:
    """Return page-aligned ranges that cover the sections, with an extra page for kernels that over-read operands."""
    ranges: list[AddressRange] = []
    for address, content in sorted(section_contents.items()):
        start = address // PAGE_BYTES * PAGE_BYTES
        end = ((address + len(content)) // PAGE_BYTES + 2) * PAGE_BYTES
        if ranges and start <= ranges[-1][1]:
            start = ranges.pop()[0]
        ranges.append((start, end))
    return ranges
