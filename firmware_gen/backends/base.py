"""The `Backend` interface. A backend generates an engine: the on-device code that implements the C API (`model.h`)."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

from firmware_gen.backends.options import BuildOptions, EngineName
from firmware_gen.compiler.planning.plan import Plan
from firmware_gen.imaging.preprocessing import LETTERBOX_FILL
from firmware_gen.model.model import Model
from firmware_gen.targets.architectures.base import Compiler
from firmware_gen.targets.board import Board, MemoryRegion
from firmware_gen.targets.source_tree import ExternalLibrary, SourceTree
from firmware_gen.utils.runtime_directory import RUNTIME_DIRECTORY


@dataclass(frozen=True)
class EngineLayout:
    """The result of adding a backend's engine to a source tree."""

    arena_bytes: int
    # The RAM bank that holds the arena, or None for the board's main RAM.
    arena_bank: MemoryRegion | None
    # The compiled schedule, or None if the backend interprets the model at run time.
    plan: Plan | None = None


class Backend(ABC):
    """Generates one kind of engine. Instances have no state."""

    # The value of `--engine`, and of `engine` in report.json.
    name: ClassVar[EngineName]
    # The ID by which a device reports this backend to the host, in the serial protocol's handshake.
    protocol_id: ClassVar[int]
    default_compiler: ClassVar[Compiler]
    # Appended to the name of the default output directory.
    directory_suffix: ClassVar[str] = ""
    # Whether the engine reports each layer's time and output checksum.
    supports_profiling: ClassVar[bool] = False
    supports_latency_estimate: ClassVar[bool] = False
    # Whether the engine has no dependencies. Only such an engine can be packaged as a C library and a Python module.
    is_self_contained: ClassVar[bool] = False

    @abstractmethod
    def validate_options(self, board: Board, options: BuildOptions) -> None:
        """Raise an `InputError` if this backend cannot build for `board` with `options`."""

    def configure_build(self, board: Board, options: BuildOptions) -> tuple[Board, ExternalLibrary | None]:
        """Return `board` adjusted to this backend's requirements, and the library that the engine links, if any."""
        return board, None

    @abstractmethod
    def add_engine(self, tree: SourceTree, model: Model, board: Board, options: BuildOptions) -> EngineLayout:
        """Add the engine for `model` to the build in `tree`, and choose the size and the RAM bank of its arena."""


def add_api_headers(tree: SourceTree, model: Model, name: str, arena_bytes: int) -> None:
    """Write `include/<name>.h`, which declares the C API, and copy the headers that all backends share."""
    tree.add_component("include", *RUNTIME_DIRECTORY.glob("api/*.h"))
    tree.write_template(f"include/{name}.h", "model.h", model=model, name=name, arena_bytes=arena_bytes)


def add_camera_front_end(tree: SourceTree, model: Model, name: str) -> None:
    """Write the code that converts and resizes camera frames to `camera/`, and add it to the build."""
    tree.write_template(f"camera/{name}_camera.h", "camera.h", model=model, name=name, letterbox_fill=LETTERBOX_FILL)
    tree.include_directories.append("camera")
    tree.sources.append(tree.write_template(f"camera/{name}_camera.c", "camera.c", model=model, name=name))
