"""Runs an integer model in this process. The project measures all int8 accuracies with these classes.

A model runs either in the NumPy reference interpreter or as generated C code, which is called the native engine.
"""

import ctypes

import numpy as np

from firmware_gen.backends.native.backend import compile_engine_objects, compile_for_board
from firmware_gen.backends.options import BuildOptions
from firmware_gen.model.model import Model
from firmware_gen.reference.interpreter import run_graph
from firmware_gen.targets.catalog import load_board
from firmware_gen.targets.toolchain import Toolchain
from firmware_gen.utils.arrays import Array
from firmware_gen.utils.external_tools import run_tool
from firmware_gen.utils.temporary_directories import create_temporary_directory

# With fewer inputs than this, the reference interpreter finishes before the native engine could be compiled.
MIN_INPUTS_FOR_COMPILATION = 32


class IntegerModelRunner:
    """Computes a device's outputs bit-exactly, with whichever implementation is faster for `input_count` inputs."""

    def __init__(self, model: Model, input_count: int) -> None:
        self.model = model
        self.engine = HostEngine(model) if input_count >= MIN_INPUTS_FOR_COMPILATION else None

    def run(self, input_values: Array) -> bytes:
        """Return the concatenated bytes of the output tensors."""
        return self.engine.run(input_values) if self.engine else run_graph(self.model.graph, input_values)


class HostEngine:
    """The native engine, compiled for the host and loaded as a shared library. It is not thread-safe."""

    def __init__(self, model: Model, options: BuildOptions | None = None) -> None:
        self.model = model
        board = load_board("host")
        toolchain = Toolchain(board, "clang")
        plan = compile_for_board(model, board, options or BuildOptions())
        with create_temporary_directory() as build_directory:
            objects = compile_engine_objects(model, plan, toolchain, build_directory, "-fPIC")
            library_path = build_directory / "model.so"
            linker = *toolchain.get_compiler_command(), *toolchain.get_link_flags()
            run_tool([*linker, "-shared", *objects, "-o", library_path])
            self._library = ctypes.CDLL(str(library_path))
        self._library.model_feed_tensor.argtypes = ctypes.c_void_p, ctypes.c_size_t
        self._library.model_output.restype = ctypes.c_void_p

    def run(self, input_values: Array) -> bytes:
        """Return the concatenated bytes of the output tensors."""
        values = np.ascontiguousarray(input_values)
        if self._library.model_begin() or self._library.model_feed_tensor(values.ctypes.data, values.nbytes) != 1:
            raise ValueError(f"input_values has {values.nbytes} bytes, but the model takes {self.model.input_bytes}.")
        outputs = enumerate(self.model.graph.outputs)
        return b"".join(ctypes.string_at(self._library.model_output(index), tensor.nbytes) for index, tensor in outputs)
