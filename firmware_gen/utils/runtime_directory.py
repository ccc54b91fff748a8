"""Locates the C sources that are copied into generated firmware."""

from pathlib import Path

RUNTIME_DIRECTORY = Path(__file__).parent.parent / "runtime"
