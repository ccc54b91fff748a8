"""Runs the .tflite models that `qat` exports, using TFLite Micro (TFLM), the native engine and other runtimes.

The native engine is the C code generated for a model. `HostEngine` runs that code on the host. UtVAA and
Swift-Lite-CvT are built-in vision transformers. Swift-Lite-CvT is a reduced form of CvT.
"""

from functools import cache

import numpy as np
import pytest
import torch
from torch import nn

from firmware_gen.backends.native.host_engine import HostEngine
from firmware_gen.backends.tflm.arena import estimate_tflm_arena_bytes
from firmware_gen.compiler.isa import INSTRUCTION_SETS
from firmware_gen.compiler.planning.plan import compile_model, summarize_layers
from firmware_gen.harness.connect import connect_device
from firmware_gen.harness.samples import generate_random_input
from firmware_gen.reference.interpreter import run_graph
from qat.export.qdq_onnx import export_qdq_onnx
from qat.layers import BatchNorm, Conv
from qat.models import cvt
from qat.preflight.board_fit import build_dummy_quantized_network
from qat.runs.recipe import Recipe
from tests.support.export_checks import count_operators, export_model, make_random_images, quantize_and_calibrate
from tests.support.firmware import build_firmware
from tests.support.layer_errors import assert_within_one_lsb, measure_brevitas_errors, measure_onnx_errors
from tests.support.oracle import run_onnx, run_tflm_reference


@cache
def export_untrained_network(class_count=5, **settings):
    """Return the calibrated, untrained network for the recipe `settings`, and its .tflite model."""
    network = build_dummy_quantized_network(Recipe(**settings), class_count)
    return network, export_model(network)


@pytest.mark.parametrize(
    "settings",
    [
        {"model": "swift-lite-cvt", "size": 52},
        {"model": "swift-lite-cvt", "size": 32, "bits": 4},
        {"model": "utvaa-large", "size": 32, "without": "coordinate-attention"},
        {"model": "utvaa-medium", "size": 32, "without": "affix"},
    ],
    ids=str,
)
def test_built_in_network_is_bit_exact_with_tflm(settings):
    network, model = export_untrained_network(**settings)
    inputs, engine = [generate_random_input(model, seed) for seed in range(3)], HostEngine(model)
    expected = run_tflm_reference(model, inputs, estimate_tflm_arena_bytes(model.graph))
    assert len(set(expected)) > 1
    assert [engine.run(model_input) for model_input in inputs] == expected
    assert [run_graph(model.graph, model_input) for model_input in inputs] == expected
    assert_within_one_lsb(measure_brevitas_errors(network, model, inputs[0]), min_layer_count=30)
    assert_within_one_lsb(measure_onnx_errors(export_qdq_onnx(model.graph), model, inputs[0]), min_layer_count=30)


@pytest.mark.parametrize(("bits", "activation"), [(2, "silu"), (4, "relu6"), (6, "hardswish")])
def test_low_bit_utvaa_has_expected_size_and_is_bit_exact_with_tflm(bits, activation):
    _, model = export_untrained_network(class_count=3, size=32, bits=bits, activation=activation)
    weights = [operator.inputs[1] for operator in model.graph.operators if "CONV" in operator.kind]
    assert max(np.abs(tensor.data).max() for tensor in weights) == 2 ** (bits - 1) - 1
    assert {tensor.is_int4 for tensor in weights} == {bits <= 4}
    # Without SiLU, the only LOGISTIC operators are the four gates of coordinate attention.
    assert (count_operators(model)["LOGISTIC"] == 4) == (activation != "silu")
    flash_bytes = sum(layer["flash_bytes"] for layer in summarize_layers(compile_model(model, INSTRUCTION_SETS["dsp"])))
    assert (flash_bytes < 160_000) == (len(model.content) < 250_000) == (bits <= 4)
    model_input = np.random.default_rng(0).integers(-128, 128, model.input.shape, np.int8)
    expected = run_tflm_reference(model, [model_input], estimate_tflm_arena_bytes(model.graph))
    assert [HostEngine(model).run(model_input)] == expected


class LongAttentionNetwork(nn.Module):
    """A network with three constructs that UtVAA lacks.

    They are attention over 256 tokens, a LayerNorm that cannot be folded, and a concatenation of a sigmoid's output.
    """

    def __init__(self):
        super().__init__()
        self.embed = nn.Sequential(Conv(3, 8, 5, stride=2, padding=2), BatchNorm(8), nn.ReLU6(), nn.LayerNorm(8))
        self.query, self.key, self.classifier = nn.Linear(8, 4), nn.Linear(8, 4), nn.Linear(16, 5)

    def forward(self, images):
        tokens = self.embed(images).flatten(1, 2)
        attended = (self.query(tokens) @ self.key(tokens).transpose(1, 2)).softmax(-1) @ tokens
        return self.classifier(torch.cat([(tokens - attended).relu(), attended.sigmoid()], 2).sum(1))


def test_custom_int16_attention_is_bit_exact_with_tflm_and_close_to_float():
    torch.manual_seed(0)
    network, integers = LongAttentionNetwork().eval(), torch.randint(-128, 128, (8, 32, 32, 3), dtype=torch.int8)
    images, model_input = integers / 128, integers[:1].numpy()
    model = export_model(quantize_and_calibrate(network, images))
    (expected,) = run_tflm_reference(model, [model_input])
    assert "int16" in {tensor.dtype.name for tensor in model.graph.list_tensors()}
    assert HostEngine(model).run(model_input) == expected
    output_tensor = model.graph.outputs[0]
    for logits in (network(images[:1]).detach(), run_onnx(export_qdq_onnx(model.graph), images[:1].numpy())):
        levels = np.asarray(logits).ravel() / output_tensor.scale + output_tensor.zero_point
        assert np.abs(levels - np.frombuffer(expected, np.int8)).max() < 4


def test_last_cvt_stage_with_197_tokens_is_bit_exact_with_tflm():
    """At 224 px, this stage of the full CvT has a 28x28 input, and attends over 14x14 tokens and the class token.

    Swift-Lite-CvT's last stage has one layer, whose only query is the class token. The stage in this test has two
    layers, and the first has all 197 tokens as queries.
    """
    torch.manual_seed(0)
    # The full CvT has six heads. Using two keeps each head's shapes, and the model compiles faster.
    head_count = 2
    stage = cvt.Stage(3, head_count, depth=2, embedding=cvt.EMBEDDINGS[-1], is_last=True)
    network = nn.Sequential(stage, nn.Flatten(), nn.Linear(head_count * cvt.HEAD_DIM, 5)).eval()
    images = make_random_images(28, count=1)
    quantized, model_input = quantize_and_calibrate(network, images), (128 * images).numpy().astype(np.int8)
    model = export_model(quantized)
    softmax_outputs = [operator.output for operator in model.graph.operators if operator.kind == "SOFTMAX"]
    assert [(tensor.dtype.name, tensor.shape) for tensor in softmax_outputs] == [
        ("int16", (1, head_count, 197, 197)),
        ("int16", (1, head_count, 1, 197)),
    ]
    expected = run_tflm_reference(model, [model_input], estimate_tflm_arena_bytes(model.graph))
    assert len(set(expected[0])) > 1
    assert [HostEngine(model).run(model_input)] == expected
    assert_within_one_lsb(measure_brevitas_errors(quantized, model, model_input), min_layer_count=30)


def test_int16_attention_runs_in_desktop_litert():
    litert = pytest.importorskip("ai_edge_litert.interpreter")
    _, model = export_untrained_network(model="swift-lite-cvt", size=52)
    interpreter, model_input = litert.Interpreter(model_content=model.content), generate_random_input(model, 0)
    interpreter.allocate_tensors()
    interpreter.set_tensor(interpreter.get_input_details()[0]["index"], model_input)
    interpreter.invoke()
    actual = interpreter.get_tensor(interpreter.get_output_details()[0]["index"]).ravel().astype(int)
    expected = np.frombuffer(run_graph(model.graph, model_input), np.int8).astype(int)
    # LiteRT rounds differently from TFLM, so the outputs are close but not bit-exact.
    assert np.abs(actual - expected).max() < np.ptp(expected) / 10


def test_layer_profile_counts_input_independent_calls_once(tmp_path):
    """Copying CvT's class token into RAM is such a kernel call: it runs before the first input row arrives."""
    _, model = export_untrained_network(class_count=2, model="swift-lite-cvt", size=32)
    firmware, input_bytes = build_firmware(model, "mps2-an500", tmp_path), generate_random_input(model, 0).tobytes()
    with connect_device(firmware) as device:
        total_ticks = device.infer(input_bytes).ticks
        layer_ticks = device.profile_layers(input_bytes, len(firmware.report.layers))
    assert sum(layer_ticks) == pytest.approx(total_ticks, rel=0.01)
