"""The options of a firmware build."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from firmware_gen.compiler.planning.plan import DEFAULT_TILE_SIZES
from firmware_gen.imaging.frame_spec import FrameSpec
from firmware_gen.targets.architectures.base import Compiler

EngineName = Literal["native", "tflm"]


@dataclass(frozen=True)
class BuildOptions:
    # The inference runtime: C code that is generated for the model, or the TensorFlow Lite Micro interpreter.
    engine: EngineName = "native"
    # The C compiler. None selects `Backend.default_compiler`.
    compiler: Compiler | None = None
    # The prefix of the generated C symbols and file names.
    name: str = "model"
    # The limit on the firmware's total RAM, in bytes.
    ram: int | None = None
    threads: int = 1
    # A tflite-micro checkout with a built library.
    tflm_dir: Path | None = None
    # The input normalization that the model was trained with, in the syntax of --normalize.
    normalize: str | None = None
    labels: list[str] | None = None
    # The resize mode, which overrides the model's metadata.
    resize: str | None = None
    # The camera's frames. If set, the build's totals and limits include the camera front end.
    frame: FrameSpec | None = None
    # The total RAM that the engine is planned for if `ram` is None. Unlike with `ram`, exceeding it is not an error.
    ram_budget: int | None = None
    # Whether the model compiler interleaves layers, so that each computes one tile (a part of its output) at a time.
    fuse: bool = True
    # The tile sizes in bytes that the model compiler may choose from.
    tiles: tuple[int, ...] = DEFAULT_TILE_SIZES
    # For host tests under AddressSanitizer: abort if a kernel call accesses the tensor arena outside its operands.
    check_arena: bool = False
