"""The size and the pixel format of a camera's frames, as given by --frame-size and --frame-format."""

import re
from dataclasses import dataclass
from typing import Literal, get_args

from firmware_gen.utils.errors import InputError

# In the order of the C enumeration `model_camera_format`. The host executable's --raw accepts the same names.
FrameFormatName = Literal["rgb888", "rgb565", "rgb565be", "yuyv", "uyvy", "grey", "yuv420"]
FRAME_FORMAT_NAMES = get_args(FrameFormatName)
DEFAULT_FRAME_FORMAT: FrameFormatName = "rgb565"
# The maximum width and height that the C front end accepts.
MAX_FRAME_SIZE = 16384


@dataclass(frozen=True)
class FrameSpec:
    """Raises an `InputError` for frames that the C front end would reject."""

    width: int
    height: int
    format: FrameFormatName = DEFAULT_FRAME_FORMAT

    def __post_init__(self) -> None:
        size = f"{self.width}x{self.height}"
        if self.format not in FRAME_FORMAT_NAMES:
            raise InputError(f"--frame-format must be one of {', '.join(FRAME_FORMAT_NAMES)}, not {self.format!r}.")
        if not (1 <= self.width <= MAX_FRAME_SIZE and 1 <= self.height <= MAX_FRAME_SIZE):
            raise InputError(f"--frame-size {size}: the width and the height must be from 1 to {MAX_FRAME_SIZE}.")
        if self.format in ("yuyv", "uyvy", "yuv420") and self.width % 2:
            raise InputError(f"--frame-size {size}: the format {self.format} needs an even width.")
        if self.format == "yuv420" and self.height % 2:
            raise InputError(f"--frame-size {size}: the format {self.format} needs an even height.")

    def __str__(self) -> str:
        return f"{self.width}x{self.height} {self.format}"


def parse_frame_size(text: str) -> tuple[int, int]:
    """Return the (width, height) of `text`, such as "320x240"."""
    if not (match := re.fullmatch(r"(\d{1,9})x(\d{1,9})", text.lower())):
        raise ValueError(f"{text!r} is not a width and a height such as 320x240")
    return int(match[1]), int(match[2])


def resolve_frame_spec(
    size: str | tuple[int, int] | None, format_name: FrameFormatName | None, default: FrameSpec | None
) -> FrameSpec | None:
    """Return the frames for the options `size` and `format_name`. An omitted option takes its value from `default`.

    The size "none" selects no frames, whatever `default` is.
    """
    size = (default.width, default.height) if size is None and default else size
    if size is None or size == "none":
        if format_name:
            raise InputError("--frame-format needs a --frame-size.")
        return None
    try:
        width, height = parse_frame_size("x".join(map(str, size)) if isinstance(size, tuple | list) else str(size))
    except ValueError as error:
        raise InputError(f"--frame-size: {error}.") from error
    return FrameSpec(width, height, format_name or (default.format if default else DEFAULT_FRAME_FORMAT))
