"""Builds firmware for tests."""

from functools import cache

from firmware_gen.backends.options import BuildOptions
from firmware_gen.project import generate as generator
from firmware_gen.storage.model_files import find_model
from firmware_gen.targets.catalog import load_board
from firmware_gen.targets.footprint import Footprint
from tests.support.small_models import build_small_model


def build_firmware(model, board, directory, **options):
    """Build firmware under `directory`, and return its `Firmware`.

    `model` is a `Model` or any value of --model, and `board` is a `Board` or a board name.
    """
    if hasattr(model, "content"):
        directory.mkdir(parents=True, exist_ok=True)
        (directory / "source.tflite").write_bytes(model.content)
        model = directory / "source.tflite"
    board = load_board(board) if isinstance(board, str) else board
    output_directory = directory / f"firmware-{board.name}"
    return generator.generate_firmware(find_model(model), board, output_directory, BuildOptions(**options))


def get_small_firmware(board_name, tmp_path_factory):
    """Return the firmware of `build_small_model()`, built once per board and process. Tests must not modify it."""
    return _build_small_firmware(board_name, tmp_path_factory.getbasetemp() / f"small-{board_name}")


@cache
def _build_small_firmware(board_name, directory):
    return build_firmware(build_small_model(), board_name, directory)


def write_board_file(directory, text):
    """Write `text` to a board file in `directory`, and return its path as a value for --board."""
    (directory / "custom.toml").write_text(text)
    return str(directory / "custom.toml")


def skip_compilation(monkeypatch):
    """Make builds skip the C compiler. They write the sources, and a placeholder binary derived from the model."""

    def write_placeholder_binary(project, ports, *_arguments):
        (project.directory / ports[0].binary).write_bytes((project.directory / "model.tflite").read_bytes()[::-1])
        return Footprint(ram_bytes=1, flash_bytes=1)

    monkeypatch.setattr(generator, "build_project", write_placeholder_binary)
    monkeypatch.setattr(generator, "estimate_latency", lambda *_arguments: None)


def edit_before_building(monkeypatch, path, edit):
    """Apply the function `edit` to the text of the generated file `path` before the project is compiled."""
    original_build = generator.build_project

    def edit_and_build(project, *arguments):
        source_path = project.directory / path
        original_text = source_path.read_text()
        source_path.write_text(edit(original_text))
        assert source_path.read_text() != original_text
        return original_build(project, *arguments)

    monkeypatch.setattr(generator, "build_project", edit_and_build)
