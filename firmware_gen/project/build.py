"""Compiles and links a generated C project, and checks that it fits the board's memory.

A port is the board-specific code of a firmware. A project has one for the real board, and may have one for an emulator.
"""

import shutil
from pathlib import Path

from firmware_gen.project.project import Port, Project, SharedLibrary
from firmware_gen.targets.architectures import get_architecture
from firmware_gen.targets.footprint import Footprint
from firmware_gen.targets.source_tree import get_object_path
from firmware_gen.targets.toolchain import Toolchain
from firmware_gen.utils.errors import BuildError, DoesNotFitError
from firmware_gen.utils.external_tools import get_archiver_command, run_tool
from firmware_gen.utils.temporary_directories import create_temporary_directory

# Linker region sizes that are large enough for any firmware. They are used to measure a firmware that does not fit.
UNLIMITED_RAM_BYTES = 2**28
UNLIMITED_FLASH_BYTES = 2**27


def build_project(project: Project, ports: list[Port], toolchain: Toolchain, ram_limit_bytes: int | None) -> Footprint:
    """Build the project's libraries, and one binary per port. Return the footprint of the first binary.

    All binaries link the same object files for inference, so a test of the emulator's binary also tests the inference
    code of the real board's binary.
    """
    with create_temporary_directory() as object_directory:
        pic_flags = ["-fPIC"] if project.shared_library else []
        common_objects = project.compile_sources(project.sources, toolchain, object_directory, *pic_flags)
        footprints = []
        for port in ports:
            port_flags = f"-I{port.directory}", *(f"-D{name}={value}" for name, value in port.defines.items())
            port_objects = project.compile_sources(port.sources, toolchain, object_directory, *port_flags)
            footprints.append(_link_binary(project, port, toolchain, common_objects + port_objects, ram_limit_bytes))
        for path, sources in project.static_libraries.items():
            (project.directory / path).parent.mkdir(parents=True, exist_ok=True)
            objects = (get_object_path(source, object_directory) for source in sources)
            run_tool([*get_archiver_command(), path, *objects], project.directory)
        if project.shared_library:
            _link_shared_library(project, project.shared_library, toolchain, object_directory)
    return footprints[0]


def _link_shared_library(
    project: Project, library: SharedLibrary, toolchain: Toolchain, object_directory: Path
) -> None:
    """Link `library` from the executable's objects, which must already be in `object_directory`."""
    architecture = toolchain.architecture
    objects = [get_object_path(source, object_directory) for source in library.sources]
    # Multithreaded inference code calls libc, so that code must be recompiled against the system's libc headers.
    if library.uses_threads and (libc_flags := architecture.get_system_libc_flags(toolchain.compiler)):
        objects = project.compile_sources(library.sources, toolchain, object_directory, *libc_flags, "-fPIC")
    # The Windows linker writes extra files beside its output, so the library is linked outside the project.
    linked_path = object_directory / Path(library.path).name
    flags = architecture.get_shared_link_flags(toolchain.compiler, toolchain.get_target_flags())
    run_tool([*toolchain.get_compiler_command(), *flags, "-O2", *objects, "-o", linked_path], project.directory)
    shutil.copyfile(linked_path, project.directory / library.path)


def _link_binary(
    project: Project, port: Port, toolchain: Toolchain, objects: list[Path], ram_limit_bytes: int | None
) -> Footprint:
    """Link `objects` into `port.binary`. Raise a `DoesNotFitError` if it exceeds the RAM limit or the flash size."""
    architecture = get_architecture(port.board)
    flash_limit_bytes = port.board.flash.size if port.board.flash else None
    script_flags = ["-T", port.linker_script] if architecture.uses_linker_script else []
    libraries = [project.external_library.path] if project.external_library else []

    def link_and_measure(ram_bytes: int | None, flash_bytes: int | None) -> Footprint:
        if architecture.uses_linker_script:
            assert ram_bytes is not None and flash_bytes is not None
            port.write_linker_script(project, ram_bytes, flash_bytes)
        linker = *toolchain.get_compiler_command(is_cpp=bool(libraries)), *toolchain.get_link_flags(), *script_flags
        inputs: list[str | Path] = [*objects, *libraries, *architecture.get_system_libraries()]
        run_tool([*linker, *inputs, "-o", port.binary], project.directory)
        footprint = architecture.measure_footprint(project.directory / port.binary, project.arena_bytes)
        if front_end := project.front_end_footprint:
            footprint = Footprint(
                footprint.ram_bytes + front_end.ram_bytes, footprint.flash_bytes + front_end.flash_bytes
            )
        _require_fit(footprint, ram_limit_bytes, flash_limit_bytes, project)
        return footprint

    try:
        return link_and_measure(ram_limit_bytes, flash_limit_bytes)
    except BuildError:
        if architecture.uses_linker_script:
            # Link again without size limits. If the error was a region overflow, this link succeeds, and `_require_fit`
            # raises an error that states the excess in bytes.
            link_and_measure(UNLIMITED_RAM_BYTES, UNLIMITED_FLASH_BYTES)
        raise


def _require_fit(
    footprint: Footprint, ram_limit_bytes: int | None, flash_limit_bytes: int | None, project: Project
) -> None:
    shortfalls = [
        f"{used_bytes:,} bytes of {memory_name} and has {limit_bytes:,}: {used_bytes - limit_bytes:,} bytes short"
        for memory_name, used_bytes, limit_bytes in (
            ("RAM", footprint.ram_bytes, ram_limit_bytes),
            ("flash", footprint.flash_bytes, flash_limit_bytes),
        )
        if limit_bytes is not None and used_bytes > limit_bytes
    ]
    if shortfalls:
        subject = "With the camera front end, it" if project.front_end_footprint else "It"
        raise DoesNotFitError(
            f"The model does not fit {project.board.name}. {subject} needs {'; and '.join(shortfalls)}."
        )
