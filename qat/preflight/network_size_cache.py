"""Caches the sizes of the built-in networks. This module does not import PyTorch, so a cache hit is fast."""

import hashlib
from pathlib import Path
from typing import Any

import firmware_gen
import qat
from firmware_gen.storage.files import read_record, write_record
from firmware_gen.utils.app_directories import get_or_create_cache_entry
from firmware_gen.utils.terminal import track_progress


def get_network_sizes(class_count: int) -> list[dict[str, Any]]:
    """Return the `measure_network` record of every built-in network, cached until a source file changes."""

    def write_sizes(directory: Path) -> None:
        from qat.models import ARCHITECTURES
        from qat.preflight.network_size import measure_network

        sizes = [measure_network(name, class_count) for name in track_progress(ARCHITECTURES, "Compiling each network")]
        write_record(directory / "sizes.json", {"networks": sizes})

    source_paths = sorted(
        path for init_path in (qat.__file__, firmware_gen.__file__) for path in Path(init_path).parent.rglob("*.py")
    )
    source_hash = hashlib.sha256(b"".join(map(Path.read_bytes, source_paths))).hexdigest()[:24]
    cache_directory = get_or_create_cache_entry("networks", f"{source_hash}-{class_count}", write_sizes)
    return list(read_record(cache_directory / "sizes.json")["networks"])
