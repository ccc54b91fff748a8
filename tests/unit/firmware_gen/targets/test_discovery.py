"""Adding support for a processor architecture or a vendor SDK takes only one new module."""

import pytest

from firmware_gen import api
from firmware_gen.harness.flash import flash_firmware
from firmware_gen.targets import architectures, sdks
from tests.support.firmware import build_firmware, write_board_file
from tests.support.small_models import build_small_model

ARCHITECTURE_MODULE = """
from firmware_gen.targets.architectures.base import Architecture, EmulatorCommand

class Custom(Architecture):
    name = "custom"
    def get_target_flags(self, compiler): return []
    def create_emulator_command(self, binary, transport, work_directory):
        return EmulatorCommand([binary, "--stdio"], "a custom machine")
    def get_elf_machine(self): return "x64"
    def get_tflm_make_variables(self): return []

ARCHITECTURE = Custom
"""
SDK_MODULE = """
from firmware_gen.targets.sdks.base import Sdk

class VendorSdk(Sdk):
    kind, output_description = "vendor", "a vendor project"
    def add_build_files(self, tree, **values): tree.copy_files("vendor", *self.board.sources)
    def flash_firmware(self, directory, binary, target): (directory / "flashed").write_text(target)

SDK = VendorSdk
"""


def clear_discovery_caches():
    architectures.discover_architectures.cache_clear()
    sdks.discover_sdks.cache_clear()


@pytest.fixture
def add_module(tmp_path, monkeypatch):
    """A function that adds a module with the given source text to a package."""

    def add_module_to_package(package, text):
        (tmp_path / "added.py").write_text(text)
        monkeypatch.setattr(package, "__path__", [*package.__path__, str(tmp_path)])
        clear_discovery_caches()

    yield add_module_to_package
    clear_discovery_caches()


def test_new_architecture_module_is_discovered_and_used(add_module, tmp_path):
    add_module(architectures, ARCHITECTURE_MODULE)
    board = write_board_file(tmp_path, 'extends = "host"\narchitecture = "custom"\nisa = "portable"')
    result = api.verify(build_firmware(build_small_model(), board, tmp_path), limit=2)
    assert (result.passed, result.figures["device"]) == (True, "a custom machine")


def test_new_sdk_module_is_discovered_and_used(add_module, tmp_path):
    add_module(sdks, SDK_MODULE)
    board = write_board_file(tmp_path, 'extends = "pico2"\nsdk = { kind = "vendor", board = "kit" }')
    firmware = build_firmware(build_small_model(), board, tmp_path)
    flash_firmware(firmware, "probe")
    assert (firmware.directory / "vendor/pico_port.c").exists()
    assert (firmware.directory / "flashed").read_text() == "probe"
    assert api.verify(firmware, limit=2).passed
