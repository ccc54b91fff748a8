"""Captures images with a board's camera, and saves them in a class directory of a dataset."""

import io
import struct
import time
from collections.abc import Iterator
from datetime import UTC, datetime
from pathlib import Path

from PIL import Image

from firmware_gen.datasets.directories import is_hidden
from firmware_gen.datasets.image_record import SPLIT_NAMES
from firmware_gen.harness.connect import open_serial_port
from firmware_gen.harness.link import MAX_ATTEMPTS, FrameType, Handshake, Link, ProtocolResetError
from firmware_gen.imaging.camera_frames import FrameFormat, FrameLayout
from firmware_gen.imaging.preprocessing import Pixels
from firmware_gen.project.firmware import find_firmware
from firmware_gen.storage.files import write_bytes
from firmware_gen.targets.board import DEFAULT_BAUD
from firmware_gen.targets.usb import AUTO_PORT, find_single_port
from firmware_gen.utils.errors import DeviceError, InputError
from firmware_gen.utils.portable_names import escape_file_name

# The frame's format, width, height, stride and size in bytes.
CAPTURE_REPLY = struct.Struct("<IIIII")
# Higher levels take several times as long, and save only a few percent.
PNG_COMPRESSION_LEVEL = 1


class Camera:
    """A board's camera. Capturing works with any model, so existing firmware can collect data for a new model."""

    def __init__(self, link: Link) -> None:
        self.link = link
        self.payload_bytes = Handshake.request(link).max_payload_bytes

    def capture_frame(self) -> Pixels:
        """Return a new frame as RGB pixels, at the sensor's resolution."""
        for _ in range(MAX_ATTEMPTS):
            try:
                return self._download_frame()
            except ProtocolResetError:
                continue
            except (ValueError, struct.error) as error:
                raise DeviceError("The board's frame does not have the format and size that it reports.") from error
        raise DeviceError(
            f"Capturing a frame failed after {MAX_ATTEMPTS} attempts: the device lost its protocol state each time. "
            "Check for a hard fault or a brown-out."
        )

    def _download_frame(self) -> Pixels:
        reply = self.link.request(FrameType.CAPTURE, b"", CAPTURE_REPLY.size)
        frame_format, width, height, stride, byte_count = CAPTURE_REPLY.unpack(reply)
        layout, content = FrameLayout(FrameFormat(frame_format), width, height, stride), bytearray()
        if not 0 < byte_count == layout.byte_count:
            raise ValueError(byte_count)
        for offset in range(0, byte_count, self.payload_bytes):
            reply_bytes = min(self.payload_bytes, byte_count - offset)
            content += self.link.request(FrameType.PIXELS, offset.to_bytes(4, "little"), reply_bytes)
        return layout.convert_to_rgb(bytes(content))


def get_class_directory(dataset_directory: Path, label: str) -> Path:
    """Return the directory for class `label`. Raise an `InputError` if a dataset scan would not read it as a class."""
    if not label or escape_file_name(label) != label or is_hidden(label) or label.lower() in SPLIT_NAMES:
        raise InputError(
            f"--label {label!r} cannot name a class directory. Use a valid file name that is not the name of a split, "
            "such as healthy."
        )
    return dataset_directory / label


def resolve_port(port: str, baud: int | None, firmware_directory: Path | None) -> tuple[str, int]:
    """Return the pyserial URL and the baud rate to use.

    The board of the firmware in `firmware_directory` provides the default baud rate, and the USB IDs for port "auto".
    """
    if port != AUTO_PORT and not firmware_directory:
        return port, baud or DEFAULT_BAUD
    board = find_firmware(firmware_directory).board
    return find_single_port(board) if port == AUTO_PORT else port, baud or board.baud


def capture_images(
    url: str, baud: int, timeout: float, output_directory: Path, count: int, interval_seconds: float
) -> Iterator[tuple[Path, Pixels]]:
    """Capture `count` frames, and yield the path and the pixels of each after it is saved.

    Frames are saved losslessly and are not resized, so training sees the same pixels as the device.
    """
    with open_serial_port(url, baud) as port:
        camera, next_capture_time = Camera(Link(port, timeout, can_reopen=True)), time.monotonic()
        for _ in range(count):
            time.sleep(max(0.0, next_capture_time - time.monotonic()))
            next_capture_time = time.monotonic() + interval_seconds
            pixels, png_buffer = camera.capture_frame(), io.BytesIO()
            Image.fromarray(pixels).save(png_buffer, "PNG", compress_level=PNG_COMPRESSION_LEVEL)
            path = output_directory / f"{datetime.now(UTC):%Y%m%d-%H%M%S-%f}.png"
            write_bytes(path, png_buffer.getvalue())
            yield path, pixels
