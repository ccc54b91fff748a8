"""Runs models in the two reference runtimes: TFLite Micro (TFLM, the `tflite-micro` wheel) and ONNX Runtime."""

import multiprocessing
import platform
from concurrent.futures import ProcessPoolExecutor
from functools import cache
from importlib.util import find_spec

import pytest

from firmware_gen.tflite.graph import split_tensor_bytes

DEFAULT_ARENA_BYTES = 64 * 2**20


def require_tflm():
    """If the TFLM wheel is missing, fail the test on x86-64 Linux, and skip it on platforms that have no such wheel."""
    if find_spec("tflite_micro"):
        return
    if (platform.system(), platform.machine()) == ("Linux", "x86_64"):
        pytest.fail("The tflite-micro wheel is not installed, so outputs cannot be compared with TFLM's.")
    pytest.skip("the tflite-micro wheel exists only for x86-64 Linux")


def run_tflm_reference(model, inputs, arena_bytes=DEFAULT_ARENA_BYTES, content=None):
    """Return TFLM's concatenated output bytes for each of `inputs`. If given, `content` replaces `model.content`."""
    require_tflm()
    tensors = model.graph.inputs
    input_arrays = [
        [
            array.reshape(tensor.shape)
            for tensor, array in zip(tensors, split_tensor_bytes(values.tobytes(), tensors), strict=True)
        ]
        for values in inputs
    ]
    arguments = content or model.content, input_arrays, len(model.graph.outputs), arena_bytes
    try:
        return _get_tflm_process().submit(_invoke_tflm, *arguments).result()
    except Exception:
        # The process may have aborted, so the next call starts a new one.
        _get_tflm_process.cache_clear()
        raise


@cache
def _get_tflm_process():
    """TFLM runs in a subprocess, because it calls `abort` on inputs that it does not support."""
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def _invoke_tflm(content, input_arrays, output_count, arena_bytes):
    from tflite_micro.python.tflite_micro import runtime

    interpreter = runtime.Interpreter.from_bytes(content, arena_size=arena_bytes)
    results = []
    for arrays in input_arrays:
        for index, array in enumerate(arrays):
            interpreter.set_input(array, index)
        interpreter.invoke()
        results.append(b"".join(interpreter.get_output(index).tobytes() for index in range(output_count)))
    return results


def describe_output_mismatches(model, expected, actual):
    """Describe the producer of each output tensor that differs between the byte strings `expected` and `actual`."""
    producers = model.graph.find_producers()
    outputs = zip(model.graph.outputs, model.split_outputs(expected), model.split_outputs(actual), strict=True)
    return [
        f"{producers[tensor]} {producers[tensor].inputs} {producers[tensor].options}"
        for tensor, expected_values, actual_values in outputs
        if expected_values.tobytes() != actual_values.tobytes()
    ]


def run_onnx(content, image, all_outputs=False):
    """Run the ONNX model `content` on `image`. Return its first output or, with `all_outputs`, all its outputs."""
    # Imported here so that the TFLM subprocess, which imports this module, starts faster.
    import onnxruntime

    options = onnxruntime.SessionOptions()
    # Without this option, the int8 kernels saturate on processors that lack VNNI.
    options.add_session_config_entry("session.x64quantprecision", "1")
    if all_outputs:
        # The graph optimizer fuses layers, and fails on a graph whose intermediate tensors are all outputs.
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    outputs = onnxruntime.InferenceSession(content, options).run(None, {"image": image})
    return outputs if all_outputs else outputs[0]
