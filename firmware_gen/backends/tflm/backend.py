"""The TFLite Micro (TFLM) backend. It writes the .tflite file as a C array, and a C++ adapter that runs it with TFLM.

The adapter implements the firmware's generated C API. The alternative to TFLM is this project's own "native" engine.
"""

from firmware_gen.backends.base import Backend, EngineLayout
from firmware_gen.backends.options import BuildOptions
from firmware_gen.backends.tflm.arena import estimate_tflm_arena_bytes
from firmware_gen.backends.tflm.library import find_tflm_library
from firmware_gen.model.model import Model
from firmware_gen.targets.board import Board
from firmware_gen.targets.ram_budget import select_arena_bank
from firmware_gen.targets.sdks import get_sdk
from firmware_gen.targets.source_tree import ExternalLibrary, SourceTree
from firmware_gen.tflite.supported_operators import SIGNATURES
from firmware_gen.utils.errors import InputError
from firmware_gen.utils.runtime_directory import RUNTIME_DIRECTORY

MIN_STACK_BYTES = 8192


class TflmBackend(Backend):
    name = "tflm"
    # The engine ID that the firmware reports to the host in the serial handshake.
    protocol_id = 1
    # TFLM's Makefile builds the library with GCC.
    default_compiler = "gcc"
    directory_suffix = "-tflm"

    def validate_options(self, board: Board, options: BuildOptions) -> None:
        if options.threads != 1:
            raise InputError(f"--threads must be 1 with --engine tflm, not {options.threads}.")
        # If the board's SDK links the firmware with its own build system, the TFLM library cannot be added to it.
        if get_sdk(board).links_binary:
            raise InputError(
                f"{board.name} supports only the native engine. To use TFLM, add the generated directory tflm/ to "
                "your own project."
            )
        if options.compiler == "clang":
            raise InputError("--engine tflm must link with GCC, which TFLM's Makefile uses. Omit --compiler clang.")

    def configure_build(self, board: Board, options: BuildOptions) -> tuple[Board, ExternalLibrary]:
        library = find_tflm_library(options.tflm_dir, board)
        stack_bytes = max(board.stack_bytes, MIN_STACK_BYTES)
        return board.model_copy(update={"hard_float": library.hard_float, "stack_bytes": stack_bytes}), library

    def add_engine(self, tree: SourceTree, model: Model, board: Board, options: BuildOptions) -> EngineLayout:
        """Add the model array and the adapter to the build. `write_tflm_sources` writes those files separately."""
        tree.sources += _get_source_paths(options.name)
        # TF_LITE_STATIC_MEMORY must match the library's build. TF_LITE_STRIP_ERROR_STRINGS lets the adapter link
        # with a release build of the library, which has no logging.
        tree.defines |= {"TF_LITE_STATIC_MEMORY": 1, "TF_LITE_STRIP_ERROR_STRINGS": 1}
        arena_bytes = estimate_tflm_arena_bytes(model.graph)
        return EngineLayout(arena_bytes, select_arena_bank(model, board, lambda _bank: arena_bytes))


def write_tflm_sources(tree: SourceTree, model: Model, name: str, arena_bytes: int) -> None:
    """Write the model array and the adapter to `tflm/`, without adding them to the build."""
    array_path, adapter_path = _get_source_paths(name)
    operators = sorted({SIGNATURES[operator.kind].resolver_name for operator in model.graph.operators})
    tree.add_component("tflm", RUNTIME_DIRECTORY / "tflm/tflm_engine.h")
    tree.write_template(f"tflm/{name}_tflite.h", "tflite.h", model=model, name=name, arena_bytes=arena_bytes)
    tree.write_template(array_path, "tflite.c", model=model, name=name)
    tree.write_template(adapter_path, "tflm.cc", model=model, name=name, operators=operators)


def _get_source_paths(name: str) -> tuple[str, str]:
    return f"tflm/{name}_tflite.c", f"tflm/{name}_tflm.cc"
