"""Packages the native engine (the model, compiled to C) for other programs: as a C library and as a Python module."""

import os
import re
from pathlib import Path

from firmware_gen.backends import get_backend
from firmware_gen.backends.base import add_api_headers
from firmware_gen.backends.native.backend import add_native_sources
from firmware_gen.backends.options import BuildOptions
from firmware_gen.compiler.isa import INSTRUCTION_SETS
from firmware_gen.compiler.planning.plan import compile_model
from firmware_gen.imaging.camera_frames import FrameFormat
from firmware_gen.model.model import Model
from firmware_gen.project.project import Project, SharedLibrary
from firmware_gen.storage.files import write_json
from firmware_gen.targets.architectures import get_architecture
from firmware_gen.targets.board import Board
from firmware_gen.targets.sdks.base import LIBRARY_DIRECTORY
from firmware_gen.targets.source_tree import SourceTree
from firmware_gen.utils.temporary_directories import create_temporary_directory

# Matches `#include "file"` (group 1) and `#include ISA_MACRO` (group 2).
INCLUDE_PATTERN = re.compile(r'^#include (?:"(.+)"|(ISA_\w+))\n', re.MULTILINE)
ISA_MACRO_PATTERN = re.compile(r'^#define (ISA_\w+) "(.+)"$', re.MULTILINE)


def add_c_library(project: Project, name: str, thread_count: int) -> None:
    """Write `library/`, which CMake, Zephyr, ESP-IDF, PlatformIO and Arduino can all use as a dependency."""
    _write_library_sources(project, name)
    _write_library_manifests(project, name, thread_count)


def add_host_engine(firmware_directory: Path, model: Model, board: Board, options: BuildOptions) -> None:
    """Add the model, compiled with portable kernels, to a `library/` whose own kernels cannot run on the host.

    This is separate from `add_c_library`, so that builds that only measure the firmware compile the model once.
    """
    if not (get_backend(options.engine).is_self_contained and _get_target_condition(board)):
        return
    name, plan = options.name, compile_model(model, INSTRUCTION_SETS["portable"])
    with create_temporary_directory() as root:
        tree = SourceTree(root)
        add_api_headers(tree, model, name, plan.arena_bytes)
        add_native_sources(tree, model, name, plan)
        include_directories = [root / "native", root / "include"]
        text = _inline_includes(root / f"native/{name}.c", include_directories, [root / f"include/{name}.h"])
    (firmware_directory / LIBRARY_DIRECTORY / f"src/{name}_host.inc").write_text(text, encoding="utf-8", newline="\n")


def add_python_module(project: Project, model: Model, name: str, thread_count: int) -> None:
    """Write the ctypes bindings and their example to `python/`, and add their shared library to the build."""
    library = f"lib{name}{get_architecture(project.board).shared_library_suffix}"
    values = {"model": model, "name": name, "board": project.board, "library": library, "formats": FrameFormat}
    project.write_template(f"python/{name}.py", "module.py", **values)
    project.write_template("python/watch_camera.py", "watch_camera.py", **values)
    sources = [f"native/{name}.c", f"camera/{name}_camera.c"]
    project.shared_library = SharedLibrary(f"python/{library}", sources, uses_threads=thread_count > 1)


def _get_target_condition(board: Board) -> str | None:
    """Return the preprocessor condition under which the board's kernels are used, or None if they always are."""
    architecture = get_architecture(board)
    return architecture.target_condition if architecture.get_instruction_set().compiler_macro else None


def _write_library_sources(project: Project, name: str) -> None:
    """Write `library/src/`, with the kernel and API headers inlined into the engine's source file.

    The user's build system puts all of `src/` on the include path, where a generic header name would shadow another
    library's header. Only the headers whose names start with the model's name remain separate files.
    """
    root, board, source_directory = project.directory, project.board, f"{LIBRARY_DIRECTORY}/src"
    model_headers = [root / f"include/{name}.h", root / f"native/{name}_weights.h", root / f"native/{name}_schedule.h"]
    project.copy_files(source_directory, *model_headers, root / f"camera/{name}_camera.h")
    engine_path = f"native/{name}.c"
    engine_text = _inline_includes(root / engine_path, [root / "native", root / "include"], model_headers)
    camera_text = (root / f"camera/{name}_camera.c").read_text(encoding="utf-8")
    for file_name, text, precompiled_for, condition in (
        (f"{name}.c", engine_text, board.sdk.precompiled_for, _get_target_condition(board)),
        (f"{name}_camera.c", camera_text, None, None),
    ):
        values = {"name": name, "source": text, "precompiled_for": precompiled_for, "cpu": board.cpu}
        project.write_template(
            f"{source_directory}/{file_name}", "library_source.c", target_condition=condition, **values
        )
    if board.sdk.precompiled_for:
        project.static_libraries[f"{source_directory}/{board.cpu}/lib{name}_engine.a"] = [engine_path]


def _write_library_manifests(project: Project, name: str, thread_count: int) -> None:
    board, directory = project.board, project.directory / LIBRARY_DIRECTORY
    architecture = get_architecture(board)
    project.write_template(
        f"{LIBRARY_DIRECTORY}/CMakeLists.txt",
        "library.CMakeLists.txt",
        name=name,
        flags=architecture.get_cmake_library_flags(),
        target_condition=architecture.target_condition,
        threads=thread_count,
    )
    project.write_template(f"{LIBRARY_DIRECTORY}/library.properties", "library.properties", name=name, board=board)
    write_json(directory / "library.json", {"name": name, "version": "1.0.0", "frameworks": "*", "platforms": "*"})
    # JSON is valid YAML.
    write_json(directory / "idf_component.yml", {"version": "1.0.0", "description": "An int8 model, compiled to C"})
    write_json(directory / "zephyr/module.yml", {"name": name, "build": {"cmake": "."}})


def _inline_includes(source: Path, include_directories: list[Path], excluded_headers: list[Path]) -> str:
    """Return the text of `source` with every quoted include, except `excluded_headers`, expanded once."""
    source_text = source.read_text(encoding="utf-8")
    isa_headers = dict(ISA_MACRO_PATTERN.findall(source_text))
    inlined_headers: set[Path] = set()

    def expand_text(text: str, directory: Path) -> str:
        def expand_include(match: re.Match[str]) -> str:
            header_name = match[1] or isa_headers[match[2]]
            candidates = (parent / header_name for parent in (directory, *include_directories))
            header = Path(os.path.normpath(next(path for path in candidates if path.exists())))
            if header in excluded_headers:
                return match[0]
            if header in inlined_headers:
                return ""
            inlined_headers.add(header)
            return expand_text(header.read_text(encoding="utf-8"), header.parent)

        return INCLUDE_PATTERN.sub(expand_include, text)

    return expand_text(source_text, source.parent)
