"""The schema of a board file. The field names are its TOML keys, which docs/boards.md documents.

The engine is the generated code that runs the model. The harness is the firmware code that serves the host's requests.
"""

from itertools import pairwise
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, TypeAdapter, model_validator

from firmware_gen.utils.byte_size import ByteSize

DEFAULT_BAUD = 921600

Identifier = Annotated[str, Field(pattern=r"^[A-Za-z_][A-Za-z0-9_]*$")]
NonNegativeInt = Annotated[int, Field(ge=0)]
# A USB vendor ID and product ID, as "vvvv:pppp".
UsbId = Annotated[str, Field(pattern=r"^[0-9a-fA-F]{4}:[0-9a-fA-F]{4}$")]


class _StrictModel(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)


class MemoryRegion(_StrictModel):
    origin: NonNegativeInt = 0
    size: ByteSize


class Timing(_StrictModel):
    """The clock and the memory system, for latency estimates. The defaults describe memory with no wait states."""

    mhz: Annotated[float, Field(gt=0, allow_inf_nan=False)]
    # The core's stall cycles when a flash read misses the caches.
    flash_wait_states: NonNegativeInt = 0
    # The number of bytes that such a read fetches.
    line_bytes: Literal[4, 8, 16, 32, 64] = 4
    # Whether the next line of code is fetched while the current one executes.
    prefetch: bool = False
    code_cache_bytes: NonNegativeInt = 0
    data_cache_bytes: NonNegativeInt = 0
    # Whether the data cache is a unified cache that also holds code.
    shared_cache: bool = False
    code_in_ram: bool = False
    # The core's stall cycles when a RAM access misses the data cache.
    ram_wait_states: NonNegativeInt = 0

    @property
    def effective_code_cache_bytes(self) -> int:
        return self.data_cache_bytes if self.shared_cache else self.code_cache_bytes


class QemuConfig(_StrictModel):
    machine: str
    # Each instruction takes 2**icount_shift ns of emulated time, so that the board's timer resolves one instruction.
    icount_shift: int
    arguments: tuple[str, ...] = ()


class SdkConfig(_StrictModel):
    kind: str
    # PICO_BOARD, or Arduino's fully qualified board name.
    board: str = ""
    # The Board-ID that the board's UF2 bootloader reports on its USB drive.
    drive: str = ""
    # The Boards Manager URL of a third-party Arduino core.
    index_url: str = ""
    # The macro that identifies this board in its Arduino core. Set it if that core's compiler is too old to optimize
    # the engine. The generated Arduino library then includes a precompiled engine for builds that define the macro.
    precompiled_for: Identifier | None = None


class CameraConfig(_StrictModel):
    # A header that initializes the sensor and reads frames from it.
    driver: Path
    # The sensors that the driver supports. An example sketch is generated for each one.
    sensors: Annotated[tuple[Identifier, ...], Field(min_length=1)]
    # The size of the frame buffer, plus the workspace for converting and resizing a frame.
    ram: ByteSize
    # The Arduino libraries that the driver needs and that the Arduino core does not include.
    libraries: tuple[str, ...] = ()


class Board(_StrictModel):
    """A board's description. It is only data: its `Architecture` and its `Sdk` implement the behavior."""

    name: str
    description: str = ""
    architecture: str
    cpu: Annotated[str, Field(pattern=r"^[\w.-]+$")] = "native"
    # The instruction set. Only the board "host" (this computer) may omit it, in which case it is detected.
    isa: str | None = None
    cores: Annotated[int, Field(ge=1)] = 1
    hard_float: bool = False
    sources: tuple[Path, ...]
    defines: dict[Identifier, int] = Field(default_factory=dict)
    flash: MemoryRegion | None = None
    # The main RAM, which holds the stack and the variables. If the board file lists banks, this is the largest.
    ram: MemoryRegion | None = None
    # All the banks that the board file lists, fastest first.
    ram_banks: tuple[MemoryRegion, ...] = ()
    # The address of the vector table, or None for the start of flash.
    vectors: int | None = None
    stack_bytes: Annotated[int, Field(ge=256, multiple_of=8)] = 2048
    baud: Annotated[int, Field(gt=0)] = DEFAULT_BAUD
    # The maximum payload of one message between the host and the harness.
    payload_bytes: Annotated[int, Field(ge=32, le=2**16)] = 1024
    # Required for latency estimates.
    timing: Timing | None = None
    qemu: QemuConfig | None = None
    # The name of a QEMU board with the same kind of processor. It runs the engine when no hardware is connected.
    stand_in: str | None = None
    # A Renode platform description.
    renode: Path | None = None
    sdk: SdkConfig = SdkConfig(kind="none")
    pyocd_target: Annotated[str, Field(pattern=r"^\w+$")] | None = None
    usb_ids: tuple[UsbId, ...] = ()
    # The board's USB IDs while it runs its bootloader. In that state it can be flashed, but does not run the harness.
    loader_usb_ids: tuple[UsbId, ...] = ()
    camera: CameraConfig | None = None
    # How the board was tested, as text for users.
    tested: str = "Not by this project"

    @model_validator(mode="before")
    @classmethod
    def _expand_ram_banks(cls, fields: dict[str, Any]) -> dict[str, Any]:
        """If `ram` is a list, move it to `ram_banks` and make the largest bank the main RAM."""
        if not isinstance(fields.get("ram"), list):
            return fields
        banks = TypeAdapter(Annotated[list[MemoryRegion], Field(min_length=1)]).validate_python(fields["ram"])
        for lower, upper in pairwise(sorted(banks, key=lambda bank: bank.origin)):
            if lower.origin + lower.size > upper.origin:
                raise ValueError(f"the RAM banks at {lower.origin:#x} and {upper.origin:#x} overlap")
        return fields | {"ram": max(banks, key=lambda bank: bank.size), "ram_banks": banks}
