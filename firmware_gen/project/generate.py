"""Generates a firmware directory: writes the C project for a model and a board, builds it, and installs it.

The engine is the inference runtime. The harness is the code that serves the host's test requests over a serial link.
A port is the board-specific code that the harness needs.
"""

import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from firmware_gen.backends import Backend, get_backend
from firmware_gen.backends.base import add_api_headers, add_camera_front_end
from firmware_gen.backends.options import BuildOptions
from firmware_gen.backends.tflm.arena import estimate_tflm_arena_bytes
from firmware_gen.backends.tflm.backend import write_tflm_sources
from firmware_gen.compiler.planning.plan import summarize_layers
from firmware_gen.datasets.leakage_index import read_leakage_index
from firmware_gen.datasets.manifest import read_bit_depth, read_manifest, write_manifest
from firmware_gen.estimation.front_end import estimate_front_end
from firmware_gen.estimation.latency import estimate_latency
from firmware_gen.model.model import Model
from firmware_gen.project.build import build_project
from firmware_gen.project.firmware import BuildReport, Firmware
from firmware_gen.project.install import compute_file_hashes, install_firmware, require_replaceable
from firmware_gen.project.library import add_c_library, add_host_engine, add_python_module
from firmware_gen.project.project import Port, Project, add_harness, add_port
from firmware_gen.project.source_run import read_source_run
from firmware_gen.storage.model_files import ModelFiles
from firmware_gen.targets.architectures import get_architecture
from firmware_gen.targets.board import Board
from firmware_gen.targets.catalog import get_emulation_target
from firmware_gen.targets.footprint import Footprint
from firmware_gen.targets.ram_budget import compute_ram_limit
from firmware_gen.targets.sdks import get_sdk
from firmware_gen.targets.toolchain import Toolchain
from firmware_gen.utils.errors import InputError
from firmware_gen.utils.runtime_directory import RUNTIME_DIRECTORY
from firmware_gen.utils.temporary_directories import create_temporary_directory

# `--name` names a C header and a Python module, so it must not be any of these names.
RESERVED_NAMES = {
    # The runtime's headers. The glob omits the kernel and ISA headers, whose directories are not on the include path.
    *(path.stem for path in RUNTIME_DIRECTORY.glob("*/*.h")),
    *("stddef", "stdint", "stdio", "stdlib", "string", "time"),
    *("firmware", "harness_settings", "executable", "camera", "camera_driver"),
    # `#include <binary.h>` in an Arduino sketch would find the Teensy core's header instead of the model's.
    "binary",
    # `python/copy.py` would shadow the standard library's `copy` for every module that the camera example imports.
    "copy",
}


def generate_firmware(
    files: ModelFiles, board: Board, output_directory: Path, options: BuildOptions | None = None
) -> Firmware:
    """Build the firmware of the model in `files` for `board`, and install it in `output_directory`.

    The build runs in a temporary directory, so a failure leaves any existing firmware unchanged.
    """
    require_replaceable(output_directory)
    options = options or BuildOptions()
    model = Model.load(files.tflite, options.normalize, options.labels, options.resize)
    source_run = read_source_run(files).model_dump()
    with create_temporary_directory() as build_directory:
        with _translate_os_errors(f"Could not build in {build_directory.parent}"):
            report = build_firmware(model, board, build_directory, options)
            add_host_engine(build_directory, model, board, options)
            _copy_sidecar_files(files, ModelFiles(build_directory), output_directory)
            hashes = compute_file_hashes(build_directory)
            replace(report, files=list(hashes), file_sha256=hashes, source_run=source_run).write(build_directory)
        with _translate_os_errors(f"Could not write {output_directory}"):
            install_firmware(build_directory, output_directory)
    return Firmware(output_directory)


def build_firmware(model: Model, board: Board, directory: Path, options: BuildOptions) -> BuildReport:
    """Write and build the C project in `directory`. The returned report does not list the files yet."""
    name, backend = options.name, get_backend(options.engine)
    _validate_name(name)
    backend.validate_options(board, options)
    board, external_library = backend.configure_build(board, options)
    toolchain = Toolchain(board, options.compiler or backend.default_compiler)

    project = Project(directory, board=board, external_library=external_library)
    front_end = estimate_front_end(model, options.frame, toolchain) if options.frame else None
    if front_end:
        project.front_end_footprint = Footprint(front_end["ram_bytes"], front_end["flash_bytes"])
    engine = backend.add_engine(
        project, model, *_reserve_ram(board, options, front_end["ram_bytes"] if front_end else 0)
    )
    plan, arena_bank = engine.plan, engine.arena_bank
    project.arena_bytes, project.arena_bank = engine.arena_bytes, arena_bank
    if arena_bank:
        project.defines[f"{name.upper()}_ARENA_SECTION"] = '".bss.arena"'
    add_api_headers(project, model, name, engine.arena_bytes)
    tflm_arena_bytes = estimate_tflm_arena_bytes(model.graph)
    write_tflm_sources(project, model, name, tflm_arena_bytes)
    add_camera_front_end(project, model, name)
    add_harness(project, model, name, backend, layer_count=len(plan.layers) if plan else 1)
    real_port, emulated_port = _add_ports_and_build_files(project, model, backend, options)
    ModelFiles(directory).tflite.write_bytes(model.content)

    is_linked_by_sdk = get_sdk(board).links_binary
    ports = [port for port in (None if is_linked_by_sdk else real_port, emulated_port) if port]
    ram_limit_bytes = compute_ram_limit(board, options.ram, engine.arena_bytes if arena_bank else 0)
    footprint = build_project(project, ports, toolchain, ram_limit_bytes)

    latency = estimate_latency(directory / ports[0].binary, plan, board, name, arena_bank) if plan else None
    layers = summarize_layers(plan) if plan else []
    for layer, cycles in zip(layers, latency.layer_cycles if latency else (), strict=False):
        layer["estimated_cycles"] = cycles
    total_cycles = latency.cycles if latency else None
    if front_end and total_cycles:
        # A total without the front end would be misleading, so there is none if the front end's estimate failed.
        total_cycles = front_end["estimated_cycles"] and front_end["estimated_cycles"] + total_cycles
    return BuildReport(
        board=board.name,
        engine=backend.name,
        compiler=toolchain.compiler,
        isa=toolchain.architecture.get_instruction_set().name,
        threads=options.threads,
        binary=None if is_linked_by_sdk else real_port.binary,
        # The binary that runs in an emulator when there is no hardware.
        stand_in_binary=emulated_port.binary if emulated_port else None,
        model_sha256=model.digest.hex(),
        ram_bytes=footprint.ram_bytes,
        flash_bytes=footprint.flash_bytes,
        arena_bytes=engine.arena_bytes,
        stack_bytes=board.stack_bytes,
        ram_limit_bytes=compute_ram_limit(board, options.ram, arena_bank.size if arena_bank else 0),
        flash_limit_bytes=board.flash.size if board.flash else None,
        tflm_arena_bytes=tflm_arena_bytes,
        layers=layers,
        board_description=_serialize_board(board, real_port.directory),
        files=[],
        normalize=options.normalize,
        labels=options.labels,
        arena_origin=arena_bank.origin if arena_bank else None,
        estimated_cycles=total_cycles,
        estimated_ms=total_cycles / (board.timing.mhz * 1000) if total_cycles and board.timing else None,
        resize=options.resize,
        front_end=front_end,
    )


def _reserve_ram(board: Board, options: BuildOptions, reserved_bytes: int) -> tuple[Board, BuildOptions]:
    """Return the board and the options to plan the engine for, with `reserved_bytes` less of the main RAM."""
    total_bytes = options.ram_budget if options.ram is None else options.ram
    options = replace(options, ram=None if total_bytes is None else total_bytes - reserved_bytes)
    if not board.ram:
        return board, options
    ram = board.ram.model_copy(update={"size": board.ram.size - reserved_bytes})
    ram_banks = tuple(ram if bank == board.ram else bank for bank in board.ram_banks)
    return board.model_copy(update={"ram": ram, "ram_banks": ram_banks}), options


def _validate_name(name: str) -> None:
    if not re.fullmatch(r"[a-z][a-z0-9_]{0,39}", name) or name in RESERVED_NAMES:
        raise InputError(
            f"--name {name!r} must be a lower-case C identifier of at most 40 characters, and must not be the name of "
            "a header or a module that the generated code depends on."
        )


def _add_ports_and_build_files(
    project: Project, model: Model, backend: Backend, options: BuildOptions
) -> tuple[Port, Port | None]:
    """Return the port of the real board, and the port of the board that substitutes for it in emulation, if any."""
    board, architecture = project.board, get_architecture(project.board)
    real_port = add_port(project, board, "port", architecture.binary_name)
    if backend.is_self_contained:
        add_c_library(project, options.name, options.threads)
        if architecture.supports_python and model.takes_pixels:
            add_python_module(project, model, options.name, options.threads)
    get_sdk(board).add_build_files(project, model=model, name=options.name, port=real_port)
    if not (emulation_target := get_emulation_target(board)):
        return real_port, None
    emulated_binary = f"emulated/{get_architecture(emulation_target).binary_name}"
    return real_port, add_port(project, emulation_target, "emulated", emulated_binary)


def _serialize_board(board: Board, port_directory: str) -> dict[str, Any]:
    """Return the fields of `board` for report.json. Paths refer to the files' copies in the firmware directory."""
    return board.model_dump(mode="json") | {
        "sources": [f"{port_directory}/{source.name}" for source in board.sources],
        "camera": board.camera and board.camera.model_dump(mode="json") | {"driver": board.camera.driver.name},
        "renode": board.renode and f"{port_directory}/{board.renode.name}",
    }


def _copy_sidecar_files(source: ModelFiles, target: ModelFiles, output_directory: Path) -> None:
    """Copy the files that `verify` needs.

    They are the float model, the list of test images (manifest), and the hashes of the run's images (leakage index).
    """
    if source.float_onnx in source.list_sidecar_files():
        shutil.copyfile(source.float_onnx, target.float_onnx)
    if source.manifest in source.list_sidecar_files():
        test_images = (image for image in read_manifest(source.manifest) if image.split == "test")
        write_manifest(target.manifest, test_images, output_directory, read_bit_depth(source.manifest))
    if leakage_index := read_leakage_index(source):
        leakage_index.write(target.leakage_index)


@contextmanager
def _translate_os_errors(message: str) -> Iterator[None]:
    """Convert an `OSError` into a one-line `InputError` that starts with `message`."""
    try:
        yield
    except OSError as error:
        # `shutil.Error` lists a (source, target, reason) tuple for every file that failed. One reason is enough.
        reason = error.args[0][0][2] if isinstance(error, shutil.Error) else error
        raise InputError(f"{message}: {reason}. Any existing firmware is unchanged.") from error
