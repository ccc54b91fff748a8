"""Models with several inputs or an ARG_MAX output work through the Python API and the commands."""

import json
import os
from pathlib import Path

import numpy as np
import pytest

from firmware_gen import api
from firmware_gen.reference.interpreter import run_graph
from firmware_gen.tflite.graph import Tensor, make_activation, make_int32_constant, split_tensor_bytes
from firmware_gen.utils.errors import InputError
from tests.support.commands import run_command
from tests.support.firmware import build_firmware
from tests.support.oracle import run_tflm_reference
from tests.support.random_graphs import INT32, RandomGraphBuilder, generate_test_inputs
from tests.support.small_models import build_small_graph


@pytest.fixture(scope="module")
def three_input_model():
    """A model whose inputs are an int8 image, a float vector and a taller int8 image. Its first input is read last."""
    builder = RandomGraphBuilder(2, extreme=False)
    left, right = make_activation("left", (1, 6, 5, 3), 0.05, 9), make_activation("right", (1, 9, 2, 3), 0.04, -3)
    factors = Tensor("factors", (1, 3), np.dtype(np.float32))
    quantized_factors = builder.add_operator("QUANTIZE", [factors], (1, 3), (0.01, 5))
    scaled = builder.add_operator("MUL", [right, quantized_factors], right.shape, (0.03, 0))
    outputs = [builder.add_convolution(scaled), builder.add_convolution(left)]
    return builder.build_model(left, outputs, other_inputs=[factors, right])


@pytest.mark.parametrize(("board", "threads"), [("mps2-an386", 1), ("host", 2)])
def test_device_api_takes_several_inputs(three_input_model, board, threads, tmp_path):
    firmware = build_firmware(three_input_model, board, tmp_path, threads=threads)
    values = generate_test_inputs(three_input_model, 1)[0]
    arrays = split_tensor_bytes(values.tobytes(), three_input_model.graph.inputs)
    (expected,) = run_tflm_reference(three_input_model, [values])
    with api.open_device(firmware) as device:
        for arguments in (arrays, [values.tobytes()]):
            assert b"".join(output.tobytes() for output in device.run(*arguments).outputs) == expected
        assert device.verify(limit=3).passed
        with pytest.raises(InputError, match="3, not 2 inputs"):
            device.run(*arrays[:2])
        with pytest.raises(InputError, match=r"factors.*takes 12"):
            device.run(arrays[0], arrays[2], arrays[1])
        with pytest.raises(InputError, match="several inputs"):
            device.classify("image.jpg")
    header = (firmware.folder / "include/model.h").read_text()
    for line in ("INPUTS 3", "INPUT_BYTES 156", 'INPUT1_NAME "factors"', "INPUT2_BYTES 54", "INPUT2_ZERO_POINT (-3)"):
        assert f"#define MODEL_{line}\n" in header


@pytest.mark.skipif("TFLM_DIR" not in os.environ, reason="set TFLM_DIR to a tflite-micro built for Cortex-M7")
def test_tflm_engine_takes_several_inputs(three_input_model, tmp_path):
    tflm_directory = Path(os.environ["TFLM_DIR"])
    firmware = build_firmware(three_input_model, "mps2-an500", tmp_path, engine="tflm", tflm_dir=tflm_directory)
    assert api.verify(firmware, limit=3).passed


def test_run_command_takes_one_file_per_input(three_input_model, tmp_path):
    values, options = generate_test_inputs(three_input_model, 1)[0], ["--json", tmp_path / "result.json"]
    for index, array in enumerate(split_tensor_bytes(values.tobytes(), three_input_model.graph.inputs)):
        array.tofile(tmp_path / f"{index}.bin")
        options += ["--input", tmp_path / f"{index}.bin"]
    run_command("firmware_gen", "run", build_firmware(three_input_model, "host", tmp_path).folder, *options)
    expected = three_input_model.split_outputs(run_tflm_reference(three_input_model, [values])[0])
    assert json.loads((tmp_path / "result.json").read_text())["outputs"] == [output.tolist() for output in expected]


def test_arg_max_output_is_reported_as_the_class(tmp_path):
    graph, builder = build_small_graph(class_count=5), RandomGraphBuilder(0, extreme=False)
    builder.operators += graph.operators
    arg_max_inputs = [graph.outputs[0], make_int32_constant("axis", -1)]
    model = builder.build_model(
        graph.input, [builder.add_int32_operator("ARG_MAX", arg_max_inputs, (1,), outputType=INT32)]
    )
    inputs = generate_test_inputs(model, 6)
    expected = [int(np.frombuffer(run_graph(graph, values), np.int8).argmax()) for values in inputs]
    with api.open_device(build_firmware(model, "host", tmp_path)) as device:
        assert [device.run(values).index for values in inputs] == expected
    assert max(expected) > 1
    assert model.postprocessor.class_count == 5


@pytest.mark.parametrize("board_options", [["--board", "host"], []])
def test_onnx_model_is_rejected_with_the_qat_command_that_converts_it(board_options, tmp_path):
    (tmp_path / "my net.onnx").touch()
    output = run_command("firmware_gen", "--model", "my net.onnx", *board_options, status=2, cwd=tmp_path)
    assert "qat train --model 'my net.onnx' --data DATASET" in output
