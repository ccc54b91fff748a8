"""The Arduino SDK: adds example sketches to the generated C library, and uploads one of them with arduino-cli.

The Classify sketch runs the model, the Harness sketch serves `firmware_gen verify`, and a Camera sketch does both.
"""

import json
from pathlib import Path

from firmware_gen.model.model import Model
from firmware_gen.targets.sdks.base import LIBRARY_DIRECTORY, Sdk, run_flash_tool
from firmware_gen.targets.source_tree import SourceTree
from firmware_gen.targets.usb import AUTO_PORT, find_ports_by_usb_id
from firmware_gen.utils.errors import InputError
from firmware_gen.utils.external_tools import find_tool, run_tool

EXAMPLES_DIRECTORY = f"{LIBRARY_DIRECTORY}/examples"


class ArduinoSdk(Sdk):
    kind = "arduino"
    output_description = "an Arduino library"

    def add_build_files(self, tree: SourceTree, **values: object) -> None:
        harness_files, camera, model = sorted(tree.directory.glob("harness/*")), self.board.camera, values["model"]
        tree.write_template(f"{EXAMPLES_DIRECTORY}/Classify/Classify.ino", "Classify.ino", **values)
        tree.write_template(f"{EXAMPLES_DIRECTORY}/Classify/print_result.h", "print_result.h", **values)
        tree.copy_files(f"{EXAMPLES_DIRECTORY}/Harness", *harness_files, *self.board.sources)
        if not (camera and isinstance(model, Model) and model.takes_pixels):
            return
        board_files = [source for source in self.board.sources if source.suffix != ".ino"]
        for sensor in camera.sensors:
            sketch = _get_camera_sketch_name(sensor)
            directory = f"{EXAMPLES_DIRECTORY}/{sketch}"
            tree.copy_files(directory, *harness_files, *board_files, camera.driver)
            tree.write_template(f"{directory}/print_result.h", "print_result.h", **values)
            tree.write_template(f"{directory}/{sketch}.ino", "Camera.ino", sensor=sensor, camera=camera, **values)

    def flash_firmware(self, directory: Path, binary: Path, target: str | None) -> None:
        """Upload the Harness sketch. `target` is a port that `arduino-cli board list` shows."""
        self._upload_sketch(directory, "Harness", target, self._format_core_hint())

    def flash_camera_example(self, directory: Path, sensor: str, target: str | None) -> None:
        assert self.board.camera
        hints = [self._format_core_hint()]
        hints += [f"The camera needs: arduino-cli lib install {name}" for name in self.board.camera.libraries]
        self._upload_sketch(directory, _get_camera_sketch_name(sensor), target, "\n".join(hints))

    def _upload_sketch(self, directory: Path, sketch: str, target: str | None, hint: str) -> None:
        arduino_cli, library = find_tool("arduino-cli"), directory.resolve() / LIBRARY_DIRECTORY
        port = self._find_single_port(arduino_cli) if target is None or target == AUTO_PORT else target
        options = ["--fqbn", self.board.sdk.board, "--port", port, "--library", _quote_csv_field(str(library))]
        run_flash_tool([arduino_cli, "compile", "--upload", *options, library / "examples" / sketch], hint)

    def _find_single_port(self, arduino_cli: str) -> str:
        board = self.board
        ports = find_ports_by_usb_id(board.usb_ids + board.loader_usb_ids) or self._find_non_serial_ports(arduino_cli)
        if len(ports) > 1:
            raise InputError(f"Several ports could be {board.name}: {', '.join(ports)}. Select one with --target.")
        if not ports:
            raise InputError(
                f"No {board.name} was found. Check that it is connected with a data cable. --target accepts any port "
                f"that `arduino-cli board list` shows. {self._format_core_hint()}"
            )
        return ports[0]

    def _find_non_serial_ports(self, arduino_cli: str) -> list[str]:
        """Ask arduino-cli for the board's ports. A new Teensy, or a board in DFU mode, has no serial port."""
        response = json.loads(run_tool([arduino_cli, "board", "list", "--format", "json"]))
        # Before version 1.0, arduino-cli returned the list without an enclosing object.
        detected_ports = response if isinstance(response, list) else response.get("detected_ports") or []
        fqbn = ":".join(self.board.sdk.board.split(":")[:3])
        return [
            detected["port"]["address"]
            for detected in detected_ports
            if any(match.get("fqbn") == fqbn for match in detected.get("matching_boards", []))
        ]

    def _format_core_hint(self) -> str:
        sdk = self.board.sdk
        core = ":".join(sdk.board.split(":")[:2])
        index_option = f" --additional-urls {sdk.index_url}" if sdk.index_url else ""
        return f"If the board's core is not installed, run: arduino-cli core install {core}{index_option}"


def _quote_csv_field(text: str) -> str:
    """Quote `text` for --library, whose value arduino-cli parses as a CSV list and would split at a comma."""
    return '"' + text.replace('"', '""') + '"' if {",", '"'} & set(text) else text


def _get_camera_sketch_name(sensor: str) -> str:
    return f"Camera{sensor.upper()}"


SDK = ArduinoSdk
