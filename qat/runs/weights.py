"""Reads and writes tensors in the safetensors format. Unlike a pickle, such a file cannot execute code on loading."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import load, save
from torch import Tensor

from firmware_gen.storage.files import write_bytes
from firmware_gen.storage.formats import decode_record, encode_record
from firmware_gen.utils.errors import InputError

METADATA_KEY = "qat"
HEADER_LENGTH_BYTES = 8


def save_tensors(path: Path, tensors: Mapping[str, Tensor], metadata: dict[str, Any]) -> None:
    """Write `tensors` atomically to `path`, with the JSON-serializable `metadata` in the file's header."""
    cpu_tensors = {name: tensor.detach().cpu().contiguous().clone() for name, tensor in tensors.items()}
    write_bytes(path, save(cpu_tensors, {METADATA_KEY: encode_record(metadata)}))


def load_tensors(path: Path) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """Return the tensors and the metadata that `save_tensors` wrote to `path`."""
    # Python reads the file, because safetensors itself can open only paths that are valid UTF-8.
    content = path.read_bytes()
    try:
        tensors = load(content)
    except SafetensorError as error:
        raise InputError(f"{path} is damaged: {error}") from error
    # `load` has validated the length-prefixed JSON header, but does not return it.
    header_length = int.from_bytes(content[:HEADER_LENGTH_BYTES], "little")
    header = json.loads(content[HEADER_LENGTH_BYTES : HEADER_LENGTH_BYTES + header_length])
    return tensors, decode_record(header.get("__metadata__", {}).get(METADATA_KEY, ""), path)


def add_key_prefix(prefix: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {f"{prefix}/{name}": tensor for name, tensor in tensors.items()}


def select_by_prefix(prefix: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return the tensors to which `add_key_prefix` added `prefix`, under their original keys."""
    key_start = f"{prefix}/"
    return {name.removeprefix(key_start): tensor for name, tensor in tensors.items() if name.startswith(key_start)}
