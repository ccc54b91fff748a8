"""Processor architectures. To add one, add a module that assigns its `Architecture` subclass to `ARCHITECTURE`."""

from functools import cache

from firmware_gen.targets.architectures.base import Architecture
from firmware_gen.targets.board import Board
from firmware_gen.targets.discovery import collect_module_attributes


@cache
def discover_architectures() -> dict[str, type[Architecture]]:
    return {subclass.name: subclass for subclass in collect_module_attributes(__name__, "ARCHITECTURE")}


def get_architecture(board: Board) -> Architecture:
    return discover_architectures()[board.architecture](board)
