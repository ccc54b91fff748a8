"""The errors that the Python API raises."""

from firmware_gen.utils.errors import (
    BuildError,
    DeviceError,
    DoesNotFitError,
    InputError,
    MissingToolError,
    ToolError,
    UnsupportedModelError,
    WrongFirmwareError,
)

__all__ = [
    "BuildError",
    "DeviceError",
    "DoesNotFitError",
    "InputError",
    "MissingToolError",
    "ToolError",
    "UnsupportedModelError",
    "WrongFirmwareError",
]
