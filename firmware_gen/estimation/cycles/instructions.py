"""Decodes Thumb instructions into the properties that determine their timing: kind, size and register operands."""

import re
from enum import Enum, auto
from functools import cache
from typing import NamedTuple

import capstone


class InstructionKind(Enum):
    SIMPLE = auto()
    SHIFT = auto()
    # Extension, packing, saturation, bit-field and packed 8-bit or 16-bit operations.
    SIMD = auto()
    MULTIPLY = auto()
    DIVIDE = auto()
    LOAD = auto()
    STORE = auto()
    LOAD_MULTIPLE = auto()
    STORE_MULTIPLE = auto()
    BRANCH = auto()
    IF_THEN = auto()


LOAD_KINDS = (InstructionKind.LOAD, InstructionKind.LOAD_MULTIPLE)
ACCESS_KINDS = (*LOAD_KINDS, InstructionKind.STORE, InstructionKind.STORE_MULTIPLE)

# The first pattern that matches the start of a mnemonic gives its kind. A condition and a width suffix may follow.
MNEMONIC_PATTERNS = {
    InstructionKind.LOAD_MULTIPLE: r"v?ldm|v?pop|ldrd",
    InstructionKind.STORE_MULTIPLE: r"v?stm|v?push|strd",
    InstructionKind.LOAD: r"v?ldr",
    InstructionKind.STORE: r"v?str",
    InstructionKind.DIVIDE: r"[suv]div|vsqrt",
    InstructionKind.MULTIPLY: r"mul|ml[as]|[su]m[ulma]",
    InstructionKind.SIMD: r"[su](xt|sat|bfx)|([su][qh]?|qd?)(add|sub|asx|sax)|pkh|sel|rev|rbit|bf[ic]|clz|usad",
    InstructionKind.SHIFT: r"ls[lr]|asr|ror|rrx",
    InstructionKind.IF_THEN: r"it",
    InstructionKind.BRANCH: r"b(?!ic)|cbn?z|tb[bh]",
}
REGISTER = re.compile(r"\b(?:[rsd]\d+|sb|sl|fp|ip|sp|lr|pc)\b")
SHIFTED_OPERAND = re.compile(r", (lsl|lsr|asr|ror) ")
# The following patterns match mnemonics.
HAS_NO_RESULT = re.compile(r"cm[pn]|tst|teq|nop|pld")
HAS_TWO_RESULTS = re.compile(r"[su]m(ull|aal|lal|lsld)")
HAS_ACCUMULATOR = re.compile(r"ml[as]|smm?l[as]")
ALWAYS_USES_SHIFTER = re.compile(r"[su](sat|bfx|xta)|pkh|rev|rbit")
# Every two-operand instruction that does not match this pattern, such as `add r0, r1`, reads its destination too.
DOES_NOT_READ_DESTINATION = re.compile(r"v?mov(?!t)|mvn|[su]xt|rev|rbit|clz|adr")


class Instruction(NamedTuple):
    mnemonic: str
    # In bytes: 2 or 4.
    size: int
    kind: InstructionKind
    # The remaining fields are register names.
    writes: tuple[str, ...] = ()
    reads: tuple[str, ...] = ()
    # Read one pipeline stage early: the registers of an address, and an operand that passes through the shifter.
    early_reads: tuple[str, ...] = ()
    # Read one pipeline stage late: the data of a store, and the accumulator of a multiply.
    late_reads: tuple[str, ...] = ()
    # The base register of a load or a store with writeback.
    writebacks: tuple[str, ...] = ()

    @property
    def transfer_word_count(self) -> int:
        """The number of registers that a load or a store transfers."""
        return len(self.writes or self.late_reads)

    @property
    def is_direct_branch(self) -> bool:
        """Whether it is a branch to an immediate target. CBZ and CBNZ read a register only for their condition."""
        return self.kind is InstructionKind.BRANCH and (not self.reads or self.mnemonic in ("cbz", "cbnz"))


_DISASSEMBLER = capstone.Cs(capstone.CS_ARCH_ARM, capstone.CS_MODE_THUMB | capstone.CS_MODE_MCLASS)


def decode_instructions(code: bytes) -> list[Instruction]:
    disassembly = _DISASSEMBLER.disasm_lite(code, 0)
    return [_parse_instruction(mnemonic, operands, size) for _, size, mnemonic, operands in disassembly]


@cache
def _parse_instruction(mnemonic: str, operands: str, size: int) -> Instruction:
    kind, registers = _classify_mnemonic(mnemonic), tuple(REGISTER.findall(operands))
    instruction = Instruction(mnemonic, size, kind)
    if kind in ACCESS_KINDS:
        return _parse_access_operands(instruction, operands)
    if kind is InstructionKind.BRANCH:
        return instruction._replace(reads=registers)
    result_count = 0 if HAS_NO_RESULT.match(mnemonic) else 2 if HAS_TWO_RESULTS.match(mnemonic) else 1
    writes, reads = registers[:result_count], registers[result_count:]
    if operands.count(",") == 1 and not DOES_NOT_READ_DESTINATION.match(mnemonic):
        reads = registers
    if result_count == 2:
        return instruction._replace(writes=writes, reads=reads, late_reads=() if "mull" in mnemonic else writes)
    if HAS_ACCUMULATOR.match(mnemonic):
        return instruction._replace(writes=writes, reads=reads[:-1], late_reads=reads[-1:])
    if ALWAYS_USES_SHIFTER.match(mnemonic) or (kind is InstructionKind.SIMPLE and SHIFTED_OPERAND.search(operands)):
        return instruction._replace(writes=writes, reads=reads[:-1], early_reads=reads[-1:])
    return instruction._replace(writes=writes, reads=reads)


@cache
def _classify_mnemonic(mnemonic: str) -> InstructionKind:
    kinds = (kind for kind, pattern in MNEMONIC_PATTERNS.items() if re.match(pattern, mnemonic))
    return next(kinds, InstructionKind.SIMPLE)


def _parse_access_operands(instruction: Instruction, operands: str) -> Instruction:
    """Return the load or store `instruction` with its register fields set from the text `operands`."""
    if "{" in operands:
        address_text, data_text = operands.split("{")
        # PUSH and POP have an implicit base register.
        address_text = address_text or "sp!"
    else:
        data_text, address_text = operands.split("[")
    address_registers, data_registers = tuple(REGISTER.findall(address_text)), tuple(REGISTER.findall(data_text))
    writebacks = address_registers[:1] if "!" in address_text or "]," in address_text else ()
    instruction = instruction._replace(early_reads=address_registers, writebacks=writebacks)
    if instruction.kind in LOAD_KINDS:
        return instruction._replace(writes=data_registers)
    return instruction._replace(late_reads=data_registers)
