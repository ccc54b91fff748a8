"""SDKs, which build and flash boards. To add one, add a module that assigns its `Sdk` subclass to `SDK`."""

from functools import cache

from firmware_gen.targets.board import Board
from firmware_gen.targets.discovery import collect_module_attributes
from firmware_gen.targets.sdks.base import Sdk


@cache
def discover_sdks() -> dict[str, type[Sdk]]:
    return {subclass.kind: subclass for subclass in collect_module_attributes(__name__, "SDK")}


def get_sdk(board: Board) -> Sdk:
    return discover_sdks()[board.sdk.kind](board)
