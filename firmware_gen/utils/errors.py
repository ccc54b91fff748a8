"""Exceptions that the commands report as a message, without a traceback. The type identifies the cause."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pydantic import ValidationError


class ToolError(Exception):
    """The base class. `exit_status` is the exit status of a command that fails with this error."""

    exit_status = 2


class InputError(ToolError):
    """A file, directory or option from the user is invalid."""


class DamagedFileError(InputError):
    """A stored file is corrupt, or was written by another program."""


class UnsupportedModelError(InputError):
    """The model is valid, but uses a feature that this tool cannot run bit-exactly."""


class DoesNotFitError(InputError):
    """The firmware needs more RAM or flash than the board has."""


class MissingToolError(ToolError):
    """A required program or package is not installed."""


class BuildError(ToolError):
    """The C compiler or linker failed."""


class DeviceError(ToolError):
    """The board or its emulator sent no response, or an invalid one."""

    exit_status = 1


class WrongFirmwareError(DeviceError):
    """The board responds, but does not run the expected firmware."""


def format_validation_error(error: ValidationError) -> str:
    """Return one line with the field path and the message of each failure in `error`."""
    return "; ".join(f"{'.'.join(map(str, failure['loc']))}: {failure['msg']}" for failure in error.errors()) + "."
