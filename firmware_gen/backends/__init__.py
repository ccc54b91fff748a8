"""Inference backends. Each generates one engine: the on-device code that runs a model behind the generated C API.

`--engine` selects the backend by name.
"""

from firmware_gen.backends.base import Backend
from firmware_gen.backends.native.backend import NativeBackend
from firmware_gen.backends.options import EngineName
from firmware_gen.backends.tflm.backend import TflmBackend
from firmware_gen.utils.errors import InputError

__all__ = ["DEFAULT_BACKEND", "Backend", "EngineName", "get_backend", "get_backend_by_protocol_id"]

DEFAULT_BACKEND: Backend = NativeBackend()
BACKENDS: dict[str, Backend] = {backend.name: backend for backend in (DEFAULT_BACKEND, TflmBackend())}


def get_backend(engine: str) -> Backend:
    if engine not in BACKENDS:
        raise InputError(f"engine must be one of {', '.join(BACKENDS)}, not {engine!r}.")
    return BACKENDS[engine]


def get_backend_by_protocol_id(protocol_id: int) -> Backend:
    """Return the backend that a device reports in its handshake."""
    for backend in BACKENDS.values():
        if backend.protocol_id == protocol_id:
            return backend
    raise InputError(f"The device reports the unknown engine ID {protocol_id}. Flash it again.")
